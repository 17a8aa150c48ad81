/* Ends the job in the way that the argument names, while the other ranks wait. */
#include "check.h"

int main(int argc, char **argv) {
    MPI_Win win;
    long *base;
    if (!strcmp(argv[1], "early")) MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    begin();
    MPI_Win_allocate(64, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    MPI_Win_fence(0, win);
    if (rank == 1) {
        printf("last words");
        if (!strcmp(argv[1], "abort")) MPI_Abort(MPI_COMM_SELF, 42);
        if (!strcmp(argv[1], "fatal")) MPI_Put(base, 2, MPI_LONG, 0, 7, 2, MPI_LONG, win);
        if (!strcmp(argv[1], "unsupported")) MPI_Close_port("port");
    }
    MPI_Win_fence(0, win);
    MPI_Finalize();
    MPI_Win_fence(0, win);
    puts("survived");
}
