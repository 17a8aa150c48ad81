/* A correct program with three bad habits, each on a window of its own. It prints what its own clock has seen. */
#include <time.h>

#include "check.h"

enum { OPERATIONS = 1200, COLUMN = 512, ROUNDS = 20 };

static double slept;

static void compute(long milliseconds) {
    double start = MPI_Wtime();
    nanosleep(&(struct timespec){0, milliseconds * 1000000}, NULL);
    slept += MPI_Wtime() - start;
}

static MPI_Win allocate(const char *name) {
    MPI_Win win;
    long *base;
    MPI_Win_allocate(sizeof *base, sizeof *base, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    MPI_Win_set_name(win, name);
    return win;
}

/* Ranks 0 and 1 are neighbours. */
static void expose_memory_from_malloc(void) {
    static double column[2 * COLUMN];
    double *memory = calloc(COLUMN, sizeof *memory);
    MPI_Datatype strided;
    MPI_Win win;
    MPI_Type_vector(COLUMN, 1, 2, MPI_DOUBLE, &strided);
    MPI_Type_commit(&strided);
    MPI_Win_create(memory, COLUMN * sizeof *memory, sizeof *memory, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    MPI_Win_set_name(win, "field");
    MPI_Win_fence(0, win);
    for (int i = 0; i < OPERATIONS && rank == 0; i++) MPI_Accumulate(column, 1, strided, 1, 0, COLUMN, MPI_DOUBLE, MPI_SUM, win);
    MPI_Win_fence(0, win);
    MPI_Win_free(&win);
    MPI_Type_free(&strided);
    free(memory);
}

static void flush_after_every_put(void) {
    MPI_Win win = allocate("flags");
    MPI_Win_lock_all(0, win);
    for (long i = 0; i < OPERATIONS && rank == 0; i++) {
        MPI_Put(&i, 1, MPI_LONG, size - 1, 0, 1, MPI_LONG, win);
        MPI_Win_flush(size - 1, win);
    }
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
}

/* Only the last rank queues, from another host if there is one. */
static void compute_under_a_lock(void) {
    MPI_Win win = allocate("queue");
    for (int round = 0; round < ROUNDS; round++) {
        if (rank == 0) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 0) compute(50);
        if (rank == size - 1) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
        if (rank == 0 || rank == size - 1) MPI_Win_unlock(0, win);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_Win_free(&win);
}

/* Rank 0 waits for ranks 1 and 2 by a call that names neither. Only rank 2 can answer first. */
static void wait_for_any(void) {
    MPI_Request requests[2];
    int index;
    if (rank == 0) {
        MPI_Irecv(NULL, 0, MPI_INT, 1, 1, MPI_COMM_WORLD, &requests[0]);
        MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 2, MPI_COMM_WORLD, &requests[1]);
        MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
        MPI_Send(NULL, 0, MPI_INT, 1, 1, MPI_COMM_WORLD);
        MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
    }
    if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank > 0) MPI_Send(NULL, 0, MPI_INT, 0, rank, MPI_COMM_WORLD);
}

int main(void) {
    double start = MPI_Wtime();
    begin();
    wait_for_any();
    expose_memory_from_malloc();
    flush_after_every_put();
    compute_under_a_lock();
    double working = MPI_Wtime() - start;
    MPI_Finalize();
    printf("%d %f %f %f\n", rank, slept, working, MPI_Wtime() - start);
}
