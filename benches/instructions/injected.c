/* Repeats an 8-byte put to another host and its flush, for `check-injected` to count the put's instructions. */
#include <mpi.h>
#include <unistd.h>

enum { WARM = 200, TURNS = 300 };

static double value = 1;

/* The function that callgrind counts. */
__attribute__((noipa)) static int counted(MPI_Win win) {
    return MPI_Put(&value, 1, MPI_DOUBLE, 1, 1, 1, MPI_DOUBLE, win) != MPI_SUCCESS;
}

int main(int argc, char **argv) {
    double *base;
    int rank, failures = 0;
    MPI_Win win;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_allocate(2 * sizeof *base, sizeof *base, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    MPI_Win_lock_all(0, win);
    for (int i = 0; rank == 0 && i < WARM + TURNS; i++) {
        failures += i < WARM ? MPI_Put(&value, 1, MPI_DOUBLE, 1, 1, 1, MPI_DOUBLE, win) : counted(win);
        MPI_Win_flush(1, win);
        /* Under valgrind, the progress thread would otherwise get its turn inside the next put. */
        usleep(50);
    }
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
    MPI_Finalize();
    return failures > 0;
}
