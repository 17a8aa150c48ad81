/* How cells.c, workload.c and sweep.c time a cell, report it, and end the job on wrong data.
 * Include this first. */
#pragma once
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SAMPLES = 15 };

static int rank, ranks;
/* The steps that this rank has taken in the current cell, timed or not. */
static long steps;
static const char *cell_name;
/* The cores that the launcher allowed. */
static cpu_set_t all_cores;

/* Test hosts share this machine's cores, so no launcher can keep the ranks apart. */
static inline void take_own_core(void) {
    cpu_set_t one;
    sched_getaffinity(0, sizeof all_cores, &all_cores);
    if (CPU_COUNT(&all_cores) < ranks) return;
    CPU_ZERO(&one);
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &all_cores) && seen++ == rank) CPU_SET(cpu, &one);
    sched_setaffinity(0, sizeof one, &one);
}

/* Call after MPI_Init, so that the library's own threads stay free to use any core. */
static inline void join_job(void) {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    take_own_core();
}

static inline int skew_from_seed(void) {
    const char *seed = getenv("SHAPE_SEED");
    return seed ? atoi(seed) % 8 : 0;
}

static inline void require(int holds) {
    if (holds) return;
    fprintf(stderr, "%s: wrong data on rank %d\n", cell_name, rank);
    MPI_Abort(MPI_COMM_WORLD, 3);
}

/* Prints the cell's time, once every rank has checked its data. */
static inline void report(double us) {
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) printf("%s %.4f\n", cell_name, us), fflush(stdout);
}

static inline double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static inline int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static inline double median(double *sample, int n) {
    qsort(sample, n, sizeof *sample, ascending);
    return sample[n / 2];
}

/* Ranks that step together all get rank 0's time, and so take the same decisions. */
static inline double batch(void (*step)(void), long n, int together) {
    double start = now();
    for (long i = 0; i < n; i++, steps++) step();
    double spent = now() - start;
    if (together) MPI_Bcast(&spent, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    return spent;
}

/* The microseconds of a step: the median of batches of at least 2 ms each, within about 100 ms. */
static inline double measure(void (*step)(void), int together) {
    double sample[SAMPLES], total = 0;
    long n = 1;
    int taken = 0;
    batch(step, 1, together);
    while (batch(step, n, together) < 2e3) n *= 2;
    while (taken < SAMPLES && (taken < 3 || total < 1e5)) {
        double spent = batch(step, n, together);
        sample[taken++] = spent / n, total += spent;
    }
    return median(sample, taken);
}
