/* Repeats one mapped 8-byte operation of the C library, for `check` to count its instructions. */
#include <mpi.h>
#include <string.h>

enum { TURNS = 10000 };

/* The function that callgrind counts. */
__attribute__((noipa)) static void repeat(const char *name, MPI_Win win) {
    double value = 1;
    if (!strcmp(name, "put"))
        for (int i = 0; i < TURNS; i++) MPI_Put(&value, 1, MPI_DOUBLE, 0, 1, 1, MPI_DOUBLE, win);
    if (!strcmp(name, "get"))
        for (int i = 0; i < TURNS; i++) MPI_Get(&value, 1, MPI_DOUBLE, 0, 1, 1, MPI_DOUBLE, win);
    if (!strcmp(name, "accumulate"))
        for (int i = 0; i < TURNS; i++) MPI_Accumulate(&value, 1, MPI_DOUBLE, 0, 1, 1, MPI_DOUBLE, MPI_SUM, win);
    if (!strcmp(name, "flush"))
        for (int i = 0; i < TURNS; i++) MPI_Win_flush(0, win);
    if (!strcmp(name, "flush-all"))
        for (int i = 0; i < TURNS; i++) MPI_Win_flush_local_all(win);
}

int main(int argc, char **argv) {
    double *base;
    MPI_Win win;
    MPI_Init(&argc, &argv);
    MPI_Win_allocate(2 * sizeof *base, sizeof *base, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    MPI_Win_lock_all(0, win);
    repeat(argv[1], win);
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
    return MPI_Finalize();
}
