/* A nonblocking collective access goes on while its rank waits for a lock, whose holder waits for that access. */
#include "files.h"

int main(int argc, char **argv) {
    int *word, values[64] = {0};
    MPI_Request request;
    MPI_Win win;
    CHECK(chdir(argv[1]) == 0);
    /* Only a program that has promised to use one thread has its locks deferred for good. */
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    MPI_Win_allocate(sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &word, &win);
    MPI_File file = opened("data", SCRATCH);
    interleave(file, 1, size);
    if (rank == 1) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win);
    MPI_Barrier(WORLD);
    if (rank == 1) usleep(200000);
    OK(MPI_File_iwrite_all(file, values, LENGTH(values), MPI_INT, &request));
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win);
        MPI_Put(&size, 1, MPI_INT, 1, 0, 1, MPI_INT, win);
        MPI_Win_unlock(1, win);
    }
    OK(MPI_Wait(&request, IGNORE));
    if (rank == 1) MPI_Win_unlock(1, win);
    OK(MPI_File_sync(file));
    CHECK(ask(MPI_File_get_size, file) == size * (MPI_Offset)sizeof values && (rank != 1 || *word == size));
    OK(MPI_File_close(&file));
    MPI_Win_free(&win);
    return end();
}
