/* Large transfers on the program's own memory, which the kernel copies where it can. In a PID namespace
 * of its own each rank has the same id, so a copy by that id would reach the wrong process. */
#include "check.h"

enum { COUNT = 1 << 18 };

int main(void) {
    static int part[COUNT], data[COUNT];
    MPI_Win win;
    begin();
    MPI_Win_create(part, sizeof part, sizeof *part, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    for (int count = 1; count <= COUNT; count *= 8) {
        for (int i = 0; i < count; i++) data[i] = count + rank;
        MPI_Win_fence(0, win);
        MPI_Put(data, count, MPI_INT, next, 0, count, MPI_INT, win);
        MPI_Win_fence(0, win);
        MPI_Get(data, count, MPI_INT, previous, 0, count, MPI_INT, win);
        MPI_Win_fence(0, win);
        for (int i = 0; i < count; i++) CHECK(part[i] == count + previous && data[i] == count + (previous + size - 1) % size);
    }
    MPI_Win_free(&win);
    return end();
}
