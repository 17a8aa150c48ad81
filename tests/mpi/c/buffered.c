/* Buffered sends around a ring. Every rank sends before it receives, so a send that waited would never end. */
#include "check.h"

enum { LONG = 100000, ROOM = LONG * sizeof(int) + MPI_BSEND_OVERHEAD };
static const MPI_Comm ring = MPI_COMM_WORLD;
static int data[LONG];
static char buffer[2 * ROOM], other[ROOM];

static int send(int tag, MPI_Comm comm) {
    for (int i = 0; i < LONG; i++) data[i] = i + tag + rank;
    int code = MPI_Bsend(data, LONG, MPI_INT, next, tag, comm);
    memset(data, 0, sizeof data);
    return code;
}

static void receive(int tag, MPI_Comm comm) {
    MPI_Recv(data, LONG, MPI_INT, previous, tag, comm, MPI_STATUS_IGNORE);
    for (int i = 0; i < LONG; i++) CHECK(data[i] == i + tag + previous);
}

static void detaches(void *expected, int bytes) {
    void *address;
    int found;
    CHECK(MPI_Buffer_detach(&address, &found) == MPI_SUCCESS && address == expected && found == bytes);
}

static void room_returns_in_any_order(void) {
    MPI_Buffer_attach(buffer, sizeof buffer);
    REFUSED(MPI_ERR_BUFFER, "attached already", MPI_Buffer_attach(other, sizeof other));
    CHECK(send(0, ring) == MPI_SUCCESS);
    for (int tag = 1; tag < 6; tag++) {
        CHECK(send(tag, ring) == MPI_SUCCESS);
        receive(tag, ring);
    }
    receive(0, ring);
    detaches(buffer, sizeof buffer);
}

static void what_does_not_fit_is_refused(void) {
    detaches(NULL, 0);
    REFUSED(MPI_ERR_BUFFER, "MPI_Buffer_attach", MPI_Bsend(data, 1, MPI_INT, next, 0, ring));
    REFUSED(MPI_ERR_ARG, "-1", MPI_Buffer_attach(buffer, -1));
    MPI_Buffer_attach(buffer, 1000);
    REFUSED(MPI_ERR_BUFFER, "400000 bytes does not fit in the attached buffer of 1000", send(0, ring));
    REFUSED(MPI_ERR_RANK, "99", MPI_Bsend(data, 1, MPI_INT, 99, 0, ring));
    detaches(buffer, 1000);
}

static void a_communicators_buffer_comes_first(void) {
    MPI_Comm comm;
    MPI_Request flush;
    MPI_Count bytes;
    void *address;
    int flag;
    MPI_Comm_dup(ring, &comm);
    MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0);
    MPI_Comm_attach_buffer(comm, other, sizeof other);
    CHECK(send(0, comm) == MPI_SUCCESS);
    REFUSED(MPI_ERR_BUFFER, "1 others", send(1, comm));
    CHECK(MPI_Buffer_flush() == MPI_SUCCESS);
    MPI_Comm_iflush_buffer(comm, &flush);
    MPI_Test(&flush, &flag, MPI_STATUS_IGNORE);
    CHECK(!flag);
    MPI_Barrier(ring);
    receive(0, comm);
    MPI_Wait(&flush, MPI_STATUS_IGNORE);
    MPI_Comm_detach_buffer_c(comm, &address, &bytes);
    CHECK(address == other && bytes == sizeof other);
    for (int tag = 0; tag < 4; tag++) CHECK(send(tag, comm) == MPI_SUCCESS);
    for (int tag = 4; tag--;) receive(tag, comm);
    detaches(MPI_BUFFER_AUTOMATIC, 0);

    /* Freeing delivers: the rank after an even one receives only when that is about to free. */
    MPI_Comm_attach_buffer(comm, MPI_BUFFER_AUTOMATIC, 0);
    if (rank % 2 == 0 && next) CHECK(send(5, comm) == MPI_SUCCESS);
    MPI_Barrier(ring);
    if (rank % 2) receive(5, comm);
    CHECK(MPI_Comm_free(&comm) == MPI_SUCCESS);
}

static void a_request_outlives_its_communicators_buffer(void) {
    MPI_Request requests[2];
    MPI_Comm comm;
    MPI_Comm_dup(ring, &comm);
    MPI_Comm_attach_buffer(comm, other, sizeof other);
    MPI_Bsend_init(data, LONG, MPI_INT, next, 0, comm, &requests[0]);
    MPI_Recv_init(data, LONG, MPI_INT, previous, 0, comm, &requests[1]);
    MPI_Comm_free(&comm);
    MPI_Buffer_attach(buffer, sizeof buffer);
    for (int i = 0; i < LONG; i++) data[i] = i + rank;
    CHECK(MPI_Start(&requests[0]) == MPI_SUCCESS);
    MPI_Request_free(&requests[0]);
    MPI_Barrier(ring);
    MPI_Start(&requests[1]);
    MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
    MPI_Request_free(&requests[1]);
    for (int i = 0; i < LONG; i++) CHECK(data[i] == i + previous);
    detaches(buffer, sizeof buffer);
}

/* More than a receiver holds unasked. A flush is about what was sent before it. */
static void many_short_messages_keep_their_order(void) {
    enum { MANY = 10000 };
    MPI_Request request;
    MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0);
    for (int i = 0; i < MANY; i++) {
        data[0] = i;
        MPI_Ibsend(data, 64, MPI_INT, next, 0, ring, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    MPI_Buffer_iflush(&request);
    CHECK(send(1, ring) == MPI_SUCCESS);
    for (int i = 0; i < MANY; i++) {
        MPI_Recv(data, 64, MPI_INT, previous, 0, ring, MPI_STATUS_IGNORE);
        CHECK(data[0] == i);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Barrier(ring);
    receive(1, ring);
}

int main(void) {
    begin();
    MPI_Comm_set_errhandler(ring, MPI_ERRORS_RETURN);
    what_does_not_fit_is_refused();
    room_returns_in_any_order();
    a_communicators_buffer_comes_first();
    a_request_outlives_its_communicators_buffer();
    many_short_messages_keep_their_order();
    /* Rank 0 finalizes with a message in its buffer. */
    if (rank == 0) CHECK(send(2, ring) == MPI_SUCCESS);
    MPI_Barrier(ring);
    if (previous == 0) receive(2, ring);
    CHECK(MPI_Finalize() == MPI_SUCCESS);
    if (rank == 0) puts("ok");
}
