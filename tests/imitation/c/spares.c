/* Each rank has an imitated NIC and a tcp spare.
 *
 * spares slow    The NIC connects long after the spare has answered, and then takes all traffic over.
 * spares idle    A small put and its flush do not poll the spare, which would be a system call. */
#include "common.h"

enum { STEPS = 200 };

static MPI_Win win;
static long source[MIB];

static void put(int words) {
    if (rank == 0) MPI_Put(source, words, MPI_LONG, 1, 0, words, MPI_LONG, win), MPI_Win_flush(1, win);
}

/* Whether the NIC carries a large put, and small messages both ways. */
static int traffic_is_on_the_nic(void) {
    enum { EXCHANGES = 20 };
    Counts before = counts_now();
    put(MIB);
    for (int i = 0; i < EXCHANGES; i++)
        MPI_Sendrecv_replace(source, 128, MPI_LONG, next, 0, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    Counts spent = spent_since(before);
    return spent.rdma_bytes >= (long)sizeof source && spent.message_bytes >= 2L * EXCHANGES * 128 * (long)sizeof(long);
}

static void await_the_nic(void) {
    double start = MPI_Wtime();
    while (!traffic_is_on_the_nic()) CHECK(MPI_Wtime() - start < 30);
}

static void slow(void) {
    await_the_nic();
    CHECK(counts_now().refused_while_connecting > 0);
    for (int i = 0; i < 10; i++) CHECK(traffic_is_on_the_nic());
}

/* The spare is looked at now and then, and for a while after it has carried the first messages. So on a slow
 * machine it takes many steps to find those that leave it alone. */
static void idle(void) {
    await_the_nic();
    double start = MPI_Wtime();
    for (int quiet_steps = 0; rank == 0 && quiet_steps < STEPS;) {
        CHECK(MPI_Wtime() - start < 30);
        long before = counts_now().other_polls;
        put(1);
        quiet_steps += counts_now().other_polls == before;
    }
}

int main(int argc, char **argv) {
    begin();
    long *base;
    MPI_Win_allocate(sizeof source, sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    MPI_Win_lock_all(0, win);
    if (!strcmp(argv[1], "slow")) slow();
    else idle();
    MPI_Win_unlock_all(win), MPI_Win_free(&win);
    CHECK(counts_now().other_queues > 0);
    return end();
}
