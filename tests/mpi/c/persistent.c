/* Persistent messages around a ring: restarted, inactive, cancelled, freed and misused. */
#include "check.h"

enum { LONG = 50000 };
static const MPI_Comm ring = MPI_COMM_WORLD;
static int out[2 * LONG], in[2 * LONG];

static void is_empty(const MPI_Status *status) {
    int count, cancelled;
    MPI_Get_count(status, MPI_INT, &count);
    MPI_Test_cancelled(status, &cancelled);
    CHECK(status->MPI_SOURCE == MPI_ANY_SOURCE && status->MPI_TAG == MPI_ANY_TAG && !count && !cancelled);
}

/* With a stride of 1 the type is predefined. */
static void each_start_sends_the_data_of_its_time(__typeof__(MPI_Send_init) *send_init, int count, int stride) {
    MPI_Datatype type = stride == 1 ? MPI_INT : vector_of(MPI_INT, count, stride);
    int copies = stride == 1 ? count : 1, found;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Comm comm;
    MPI_Comm_dup(ring, &comm);
    MPI_Recv_init(in, copies, type, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &requests[0]);
    send_init(out, copies, type, next, 7, comm, &requests[1]);
    MPI_Comm_free(&comm);
    if (stride > 1) MPI_Type_free(&type);
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < count * stride; i++) out[i] = 3 * i + round + rank, in[i] = -1;
        MPI_Start(&requests[0]);
        MPI_Barrier(ring);
        MPI_Startall(1, &requests[1]);
        MPI_Waitall(2, requests, statuses);
        MPI_Get_count(statuses, MPI_INT, &found);
        CHECK(statuses[0].MPI_SOURCE == previous && statuses[0].MPI_TAG == 7 && found == count);
        for (int i = 0; i < count * stride; i++) CHECK(in[i] == (i % stride ? -1 : 3 * i + round + previous));
    }
    for (int i = 0; i < 2; i++) CHECK(MPI_Request_free(&requests[i]) == MPI_SUCCESS && requests[i] == MPI_REQUEST_NULL);
}

static void an_inactive_request_counts_as_null(MPI_Request request) {
    MPI_Request both[] = {request, MPI_REQUEST_NULL};
    MPI_Status statuses[2];
    int flag, index, count, indices[2];
#define AFTER(call, condition) (flag = index = count = 0, memset(statuses, 1, sizeof statuses), call, CHECK((condition) && both[0] == request))
#define EMPTY_AFTER(call, condition) (AFTER(call, condition), is_empty(statuses))
    EMPTY_AFTER(MPI_Wait(both, statuses), 1);
    EMPTY_AFTER(MPI_Test(both, &flag, statuses), flag);
    EMPTY_AFTER(MPI_Request_get_status(request, &flag, statuses), flag);
    EMPTY_AFTER(MPI_Waitall(2, both, statuses), 1);
    EMPTY_AFTER(MPI_Testall(2, both, &flag, statuses), flag);
    EMPTY_AFTER(MPI_Request_get_status_all(2, both, &flag, statuses), flag);
    EMPTY_AFTER(MPI_Waitany(2, both, &index, statuses), index == MPI_UNDEFINED);
    EMPTY_AFTER(MPI_Testany(2, both, &index, &flag, statuses), flag && index == MPI_UNDEFINED);
    EMPTY_AFTER(MPI_Request_get_status_any(2, both, &index, &flag, statuses), flag && index == MPI_UNDEFINED);
    AFTER(MPI_Waitsome(2, both, &count, indices, statuses), count == MPI_UNDEFINED);
    AFTER(MPI_Testsome(2, both, &count, indices, statuses), count == MPI_UNDEFINED);
    AFTER(MPI_Request_get_status_some(2, both, &count, indices, statuses), count == MPI_UNDEFINED);
    AFTER(MPI_Cancel(both), 1);
}

static void only_the_active_one_is_awaited(void) {
    MPI_Request requests[2];
    MPI_Status status;
    int flag, index;
    for (int tag = 0; tag < 2; tag++) MPI_Recv_init(&in[tag], 1, MPI_INT, previous, tag, ring, &requests[tag]);
    an_inactive_request_counts_as_null(requests[0]);
    MPI_Start(&requests[1]);
    MPI_Testany(2, requests, &index, &flag, &status);
    CHECK(!flag);
    REFUSED(MPI_ERR_REQUEST, "still active", MPI_Start(&requests[1]));
    MPI_Barrier(ring);
    MPI_Send(&rank, 1, MPI_INT, next, 1, ring);
    /* A look leaves it active. */
    do MPI_Request_get_status(requests[1], &flag, &status);
    while (!flag);
    MPI_Waitany(2, requests, &index, &status);
    CHECK(index == 1 && status.MPI_TAG == 1 && in[1] == previous);
    an_inactive_request_counts_as_null(requests[1]);
    for (int i = 0; i < 2; i++) MPI_Request_free(&requests[i]);
}

static void a_cancelled_or_failed_request_starts_again(void) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    int cancelled;
    MPI_Recv_init(in, 1, MPI_INT, previous, 0, ring, &requests[0]);
    MPI_Ssend_init(&rank, 1, MPI_INT, next, 0, ring, &requests[1]);
    for (int i = 0; i < 2; i++) {
        MPI_Start(&requests[i]);
        MPI_Cancel(&requests[i]);
        MPI_Wait(&requests[i], statuses);
        MPI_Test_cancelled(statuses, &cancelled);
        CHECK(cancelled);
        MPI_Barrier(ring);
    }
    MPI_Start(&requests[0]);
    MPI_Send(out, 2, MPI_INT, next, 0, ring);
    REFUSED(MPI_ERR_TRUNCATE, "", MPI_Wait(&requests[0], statuses));
    MPI_Startall(2, requests);
    /* The send goes on without its request. */
    MPI_Request_free(&requests[1]);
    CHECK(MPI_Wait(&requests[0], statuses) == MPI_SUCCESS && in[0] == previous);
    MPI_Request_free(&requests[0]);
}

/* mpi4py looks only once, and then receives what it takes to be undelivered. */
static void a_send_to_oneself_is_cancelled_at_once(void) {
    for (int round = 0; round < 2000; round++) {
        MPI_Request request;
        MPI_Status status;
        int flag, cancelled = 0;
        MPI_Issend(out, 1, MPI_INT, rank, 0, ring, &request);
        MPI_Cancel(&request);
        MPI_Test(&request, &flag, &status);
        if (flag) MPI_Test_cancelled(&status, &cancelled);
        CHECK(cancelled);
    }
}

static void nobody_is_a_peer_and_mistakes_are_named(void) {
    MPI_Request requests[2], plain;
    MPI_Status statuses[2];
    MPI_Recv_init_c(in, 1, MPI_INT, MPI_PROC_NULL, 0, ring, &requests[0]);
    MPI_Bsend_init_c(out, 1, MPI_INT, MPI_PROC_NULL, 0, ring, &requests[1]);
    MPI_Startall(2, requests);
    MPI_Waitall(2, requests, statuses);
    CHECK(statuses[0].MPI_SOURCE == MPI_PROC_NULL);
    for (int i = 0; i < 2; i++) MPI_Request_free(&requests[i]);
    REFUSED(MPI_ERR_REQUEST, "null", MPI_Start(requests));
    REFUSED(MPI_ERR_RANK, "no rank 99", MPI_Send_init(out, 1, MPI_INT, 99, 0, ring, requests));
    REFUSED(MPI_ERR_TAG, "-7", MPI_Recv_init(in, 1, MPI_INT, 0, -7, ring, requests));
    MPI_Isend(out, 1, MPI_INT, MPI_PROC_NULL, 0, ring, &plain);
    REFUSED(MPI_ERR_REQUEST, "not a persistent", MPI_Start(&plain));
    MPI_Wait(&plain, statuses);
    REFUSED(MPI_ERR_UNSUPPORTED_OPERATION, "MPI_Psend_init", MPI_Psend_init(out, 1, 1, MPI_INT, 0, 0, ring, MPI_INFO_NULL, requests));
}

int main(void) {
    __typeof__(MPI_Send_init) *modes[] = {MPI_Send_init, MPI_Ssend_init, MPI_Rsend_init, MPI_Bsend_init};
    begin();
    MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0);
    for (int mode = 0; mode < LENGTH(modes); mode++)
        for (int stride = 1; stride <= 2; stride++) {
            each_start_sends_the_data_of_its_time(modes[mode], 3, stride);
            each_start_sends_the_data_of_its_time(modes[mode], LONG, stride);
        }
    MPI_Comm_set_errhandler(ring, MPI_ERRORS_RETURN);
    only_the_active_one_is_awaited();
    a_cancelled_or_failed_request_starts_again();
    a_send_to_oneself_is_cancelled_at_once();
    nobody_is_a_peer_and_mistakes_are_named();
    return end();
}
