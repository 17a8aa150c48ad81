/* Small puts, accumulates and sends arrive exactly once, although the provider refuses and loses injections. */
#include "common.h"

enum { ROUNDS = 40, PUTS = 24, SUM = PUTS };

int main(void) {
    begin();
    long *base, one = 1;
    MPI_Win win;
    MPI_Win_allocate((PUTS + 1) * sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    base[SUM] = 0;
    Counts before = counts_now();
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock_all(0, win);
    for (long round = 1; round <= ROUNDS; round++) {
        /* The buffer is gone at once, so the library must have kept what it repeats. */
        for (int i = 0; i < PUTS; i++) {
            volatile long word = word_of(round, i);
            MPI_Put((long *)&word, 1, MPI_LONG, next, i, 1, MPI_LONG, win);
            if (round % 2) MPI_Win_flush_local(next, win);
            else MPI_Win_flush(next, win);
            word = 0;
        }
        MPI_Accumulate(&one, 1, MPI_LONG, next, SUM, 1, MPI_LONG, MPI_SUM, win), MPI_Win_flush(next, win);
        long theirs;
        MPI_Sendrecv(&round, 1, MPI_LONG, next, 0, &theirs, 1, MPI_LONG, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Win_sync(win);
        CHECK(theirs == round && holds(base, PUTS, round) && base[SUM] == round);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_Win_unlock_all(win);
    Counts spent = spent_since(before);
    CHECK(spent.refused_injections > 0 && spent.lost_injections > 0);
    MPI_Win_free(&win);
    return end();
}
