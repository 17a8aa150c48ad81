/* The program's operation runs on the program's thread, inside a call, and may use a large stack. */
#include "check.h"

#include <pthread.h>
#include <unistd.h>

static pthread_t main_thread;
static volatile int computing;

static void sum(void *in, void *inout, int *count, MPI_Datatype *type) {
    volatile char scratch[3 << 20];
    for (size_t i = 0; i < sizeof scratch; i += 1024) scratch[i] = 0;
    CHECK(pthread_equal(pthread_self(), main_thread) && !computing);
    for (int i = 0; i < *count; i++) ((int *)inout)[i] += ((int *)in)[i];
}

/* The last rank is late, so the others' operation is due while they compute. */
static void start(MPI_Op op, int *total, MPI_Request *request) {
    *total = 1;
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == size - 1) usleep(10000);
    MPI_Iallreduce(MPI_IN_PLACE, total, 1, MPI_INT, op, MPI_COMM_WORLD, request);
    computing = 1, usleep(50000), computing = 0;
}

int main(void) {
    int total, *flag, seen = 0, one = 1;
    MPI_Op op;
    MPI_Request request;
    MPI_Win win;
    begin();
    main_thread = pthread_self();
    MPI_Op_create(sum, 1, &op);
    start(op, &total, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(total == size);

    /* Rank 0 needs the others to go on with the collective while they wait for something else. */
    start(op, &total, &request);
    if (rank == 0) MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Bcast(&one, 1, MPI_INT, 0, MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(total == size);

    MPI_Win_allocate(sizeof *flag, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &flag, &win);
    MPI_Win_lock_all(0, win);
    start(op, &total, &request);
    if (rank == 0) MPI_Wait(&request, MPI_STATUS_IGNORE);
    while (!seen) {
        MPI_Fetch_and_op(&one, &seen, MPI_INT, 0, 0, rank ? MPI_NO_OP : MPI_REPLACE, win);
        MPI_Win_flush(0, win);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(total == size);
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
    return end();
}
