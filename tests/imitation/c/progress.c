/* A target that computes, and makes no call, is served: at once, and again after it has been left alone. */
#include "common.h"
#include <time.h>
#include <unistd.h>

enum { ROUNDS = 3, UPDATES = 50 };

static void access_target(MPI_Win win, long round) {
    static long data[MIB], seen[MIB];
    long one = 1, before;
    fill(data, MIB, round);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win);
    MPI_Put(data, MIB, MPI_LONG, 1, 1, MIB, MPI_LONG, win), MPI_Win_flush(1, win);
    MPI_Get(seen, MIB, MPI_LONG, 1, 1, MIB, MPI_LONG, win), MPI_Win_unlock(1, win);
    CHECK(holds(seen, MIB, round));
    MPI_Win_lock_all(0, win);
    for (int i = 0; i < UPDATES; i++) {
        MPI_Fetch_and_op(&one, &before, MPI_LONG, 1, 0, MPI_SUM, win), MPI_Win_flush(1, win);
        CHECK(before == round * UPDATES + i);
    }
    MPI_Win_unlock_all(win);
}

int main(void) {
    begin();
    long *base;
    MPI_Win win;
    MPI_Win_allocate((1 + MIB) * sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    *base = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    time_t start = time(NULL);
    if (rank == 1)
        while (__atomic_load_n(base, __ATOMIC_ACQUIRE) < ROUNDS * UPDATES) CHECK(time(NULL) - start < 30);
    else
        for (long round = 0; round < ROUNDS; round++) usleep(round * 200000), access_target(win, round);
    MPI_Win_free(&win);
    return end();
}
