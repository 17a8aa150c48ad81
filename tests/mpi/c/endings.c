/* Ends the job in the way that the argument names, while the other ranks wait or do the same. */
#include "check.h"

/* A test knows the line of the put. */
__attribute__((noinline)) static void overreach(long *base, MPI_Win win) {
    MPI_Win_set_name(win, "edge");
    MPI_Put(base, 2, MPI_LONG, 0, 7, 2, MPI_LONG, win);
}

int main(int argc, char **argv) {
    MPI_Win win;
    long *base;
    if (!strcmp(argv[1], "early")) MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    begin();
    MPI_Win_allocate(64, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    MPI_Win_fence(0, win);
    printf("last words");
    if (!strcmp(argv[1], "fatal")) overreach(base, win);
    if (rank == 1) {
        if (!strcmp(argv[1], "abort")) MPI_Abort(MPI_COMM_SELF, 42);
        if (!strcmp(argv[1], "unsupported")) MPI_Close_port("port");
    }
    MPI_Win_fence(0, win);
    MPI_Finalize();
    MPI_Win_fence(0, win);
    puts("survived");
}
