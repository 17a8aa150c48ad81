/* A program's own MPI_ functions replace the library's, reach it as PMPI_, and see no call of the library's own. */
#include "check.h"

static int puts_seen, barriers_seen;

int MPI_Put(const void *data, int count, MPI_Datatype type, int to, MPI_Aint at, int target_count, MPI_Datatype target_type, MPI_Win win) {
    puts_seen++;
    return PMPI_Put(data, count, type, to, at, target_count, target_type, win);
}

int MPI_Barrier(MPI_Comm comm) {
    barriers_seen++;
    return PMPI_Barrier(comm);
}

int main(void) {
    int slots[2] = {-1, -1};
    MPI_Win win;
    begin();
    MPI_Win_create(slots, sizeof slots, sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    MPI_Win_fence(0, win);
    MPI_Put(&rank, 1, MPI_INT, next, 0, 1, MPI_INT, win);
    MPI_Put_c(&rank, 1, MPI_INT, next, 1, 1, MPI_INT, win);
    MPI_Win_fence(0, win);
    MPI_Win_free(&win);
    MPI_Pcontrol(1, "ignored");
    end();
    return !(slots[0] == previous && slots[1] == previous && puts_seen == 1 && barriers_seen == 1);
}
