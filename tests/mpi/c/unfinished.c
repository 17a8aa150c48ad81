/* After some work, rank 0 waits for ever and rank 1 computes for ever. The last rank prints its process id, and does as the argument says. */
#include <signal.h>
#include <unistd.h>

#include "check.h"

int main(int argc, char **argv) {
    MPI_Comm rows;
    MPI_Win win;
    long *base, value = 7;
    begin();
    MPI_Comm_dup(MPI_COMM_WORLD, &rows);
    MPI_Comm_set_name(rows, "rows");
    MPI_Win_allocate(sizeof *base, sizeof *base, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    MPI_Win_set_name(win, "halo");
    MPI_Win_fence(0, win);
    MPI_Put(&value, 1, MPI_LONG, (rank + 1) % size, 0, 1, MPI_LONG, win);
    MPI_Win_fence(0, win);
    MPI_Barrier(rows);
    if (rank == 0) MPI_Recv(&value, 1, MPI_LONG, 1, 5, rows, MPI_STATUS_IGNORE);
    if (rank == 1)
        for (volatile unsigned long spins = 0;; spins++) continue;
    printf("%d\n", getpid());
    fflush(stdout);
    if (!strcmp(argv[1], "abort")) MPI_Abort(MPI_COMM_WORLD, 3);
    if (!strcmp(argv[1], "crash")) raise(SIGKILL);
    MPI_Win_fence(0, win);
}
