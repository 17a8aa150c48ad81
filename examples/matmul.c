/* C = A B, as array libraries do it: a rank draws a task from a shared counter, gets a patch of A and
 * one of B, multiplies them, and accumulates the product into C. No rank waits for another's turn.
 *
 *   mpicc -O2 matmul.c -o matmul && mpiexec -n 4 ./matmul [PATCHES_PER_SIDE]
 *
 * The entries are small integers, so the result is exact, and the program checks all of it. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PATCH = 32, AREA = PATCH * PATCH };
enum { A, B, C, MATRICES };

/* Bands of PATCH rows are dealt out to the ranks in turn. A window holds a rank's bands of A, B and C. */
static int rank, size, patches, order, bands_each;

static int owner(int band) { return band % size; }

static MPI_Aint offset(int matrix, int band, int column) {
    return ((MPI_Aint)matrix * bands_each + band / size) * PATCH * order + column;
}

static double a_entry(int row, int column) { return row % 7 - column % 5; }
static double b_entry(int row, int column) { return row % 3 + column % 11; }

static void multiply(const double *restrict a, const double *restrict b, double *restrict c) {
    memset(c, 0, AREA * sizeof *c);
    for (int i = 0; i < PATCH; i++)
        for (int k = 0; k < PATCH; k++)
            for (int j = 0; j < PATCH; j++) c[i * PATCH + j] += a[i * PATCH + k] * b[k * PATCH + j];
}

static long next_task(MPI_Win counter) {
    long one = 1, task;
    MPI_Fetch_and_op(&one, &task, MPI_LONG, 0, 0, MPI_SUM, counter);
    MPI_Win_flush(0, counter);
    return task;
}

static void work(MPI_Win matrices, MPI_Win counter) {
    static double a[AREA], b[AREA], c[AREA];
    MPI_Datatype patch;
    MPI_Type_vector(PATCH, PATCH, order, MPI_DOUBLE, &patch);
    MPI_Type_commit(&patch);
    for (long task; (task = next_task(counter)) < (long)patches * patches * patches;) {
        int i = task % patches, j = task / patches % patches, k = task / patches / patches;
        MPI_Get(a, AREA, MPI_DOUBLE, owner(i), offset(A, i, k * PATCH), 1, patch, matrices);
        MPI_Get(b, AREA, MPI_DOUBLE, owner(k), offset(B, k, j * PATCH), 1, patch, matrices);
        /* This also frees c, which the previous task's accumulate was reading. */
        MPI_Win_flush_local_all(matrices);
        multiply(a, b, c);
        MPI_Accumulate(c, AREA, MPI_DOUBLE, owner(i), offset(C, i, j * PATCH), 1, patch, MPI_SUM, matrices);
    }
    MPI_Win_flush_all(matrices);
    MPI_Type_free(&patch);
}

#define EACH_OWN_ENTRY(row, column)                               \
    for (int row = 0; row < order; row++)                         \
        for (int column = 0; owner(row / PATCH) == rank && column < order; column++)

static double *entry(double *own, int matrix, int row, int column) {
    return own + offset(matrix, row / PATCH, column) + (MPI_Aint)(row % PATCH) * order;
}

/* A row of A repeats every 7 rows and a column of B every 11 columns, so C has 77 values. */
static long count_wrong(double *own) {
    double expected[7][11] = {{0}};
    long wrong = 0;
    for (int row = 0; row < 7; row++)
        for (int column = 0; column < 11; column++)
            for (int k = 0; k < order; k++) expected[row][column] += a_entry(row, k) * b_entry(k, column);
    EACH_OWN_ENTRY(row, column) wrong += *entry(own, C, row, column) != expected[row % 7][column % 11];
    return wrong;
}

int main(int argc, char **argv) {
    MPI_Win matrices, counter;
    double *own;
    long *tasks_drawn;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    patches = argc > 1 ? atoi(argv[1]) : 16;
    if (patches <= 0) {
        fprintf(stderr, "the patches per side must be a positive number\n");
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    order = patches * PATCH;
    bands_each = (patches + size - 1) / size;
    MPI_Win_allocate(offset(MATRICES, 0, 0) * sizeof *own, sizeof *own, MPI_INFO_NULL, MPI_COMM_WORLD, &own, &matrices);
    MPI_Win_allocate(sizeof *tasks_drawn, sizeof *tasks_drawn, MPI_INFO_NULL, MPI_COMM_WORLD, &tasks_drawn, &counter);
    MPI_Win_lock_all(0, matrices);
    MPI_Win_lock_all(0, counter);
    *tasks_drawn = 0;
    EACH_OWN_ENTRY(row, column) {
        *entry(own, A, row, column) = a_entry(row, column);
        *entry(own, B, row, column) = b_entry(row, column);
        *entry(own, C, row, column) = 0;
    }
    MPI_Win_sync(matrices);
    MPI_Win_sync(counter);

    MPI_Barrier(MPI_COMM_WORLD);
    double started = MPI_Wtime();
    work(matrices, counter);
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = MPI_Wtime() - started;

    MPI_Win_sync(matrices);
    long wrong = count_wrong(own);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("matmul: order %d on %d ranks in %.4f s, %ld entries wrong\n", order, size, seconds, wrong);

    MPI_Win_unlock_all(counter);
    MPI_Win_unlock_all(matrices);
    MPI_Win_free(&counter);
    MPI_Win_free(&matrices);
    MPI_Finalize();
    return wrong != 0;
}
