/* Nothing of the library's takes the place of a closed standard stream. The arguments are a folder, and
 * whether the streams are closed "before" or "after" MPI_Init. */
#include "check.h"

#include <sys/stat.h>
#include <unistd.h>

static int saved[3];

static void close_streams(void) {
    for (int fd = 0; fd < 3; fd++) saved[fd] = dup(fd);
    for (int fd = 0; fd < 3; fd++) close(fd);
}

/* While rank 0 keeps the last rank's library busy, a stream that is closed there gets the next file. */
static void streams_can_be_redirected(MPI_Win win) {
    char byte;
    int moved = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock_all(0, win);
    for (int i = 0; i < 2000 && rank == 0; i++) MPI_Get(&byte, 1, MPI_CHAR, size - 1, 0, 1, MPI_CHAR, win), MPI_Win_flush_all(win);
    for (int i = 0; i < 2000 && rank == size - 1; i++) close(1), usleep(10), moved |= dup(saved[1]) != 1;
    MPI_Win_unlock_all(win);
    CHECK(!moved);
}

int main(int argc, char **argv) {
    char path[4096], *base;
    int taken = 0, early = !strcmp(argv[2], "before");
    MPI_Info info;
    MPI_Win wins[2];
    if (early) close_streams();
    begin();
    /* Rank 0 gives the others time to close theirs, and then opens connections to them. */
    if (!early) close_streams(), usleep(rank == 0 ? 50000 : 150000);

    snprintf(path, sizeof path, "%s/%d", argv[1], rank);
    MPI_Info_create(&info);
    MPI_Win_allocate(1, 1, info, MPI_COMM_WORLD, &base, &wins[0]);
    MPI_Info_set(info, "farside_file", path);
    MPI_Win_allocate(1, 1, info, MPI_COMM_WORLD, &base, &wins[1]);
    for (int fd = 0; fd < 3; fd++) {
        struct stat status;
        taken |= write(fd, "x", 1) != -1 || (fstat(fd, &status) == 0 && !S_ISCHR(status.st_mode));
    }
    for (int fd = 0; fd < 3; fd++) dup2(saved[fd], fd);
    CHECK(!taken);
    streams_can_be_redirected(wins[0]);
    for (int i = 0; i < LENGTH(wins); i++) MPI_Win_free(&wins[i]);
    return end();
}
