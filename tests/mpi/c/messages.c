/* Point-to-point messages around a ring, and every way to complete a request. */
#include "check.h"

static const MPI_Comm ring = MPI_COMM_WORLD;

static void is_from_previous(const MPI_Status *status, int tag, int count) {
    int found;
    MPI_Get_count(status, MPI_INT, &found);
    CHECK(status->MPI_SOURCE == previous && status->MPI_TAG == tag && found == count);
}

static void probes_describe_what_receives_get(void) {
    int data[] = {rank, 1, 2}, got[4], flag = 0;
    MPI_Request sends[3], receive;
    MPI_Message message;
    MPI_Status status;
    for (int tag = 0; tag < 3; tag++) MPI_Issend(data, tag + 1, MPI_INT, next, tag, ring, &sends[tag]);
    MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, ring, &message, &status);
    is_from_previous(&status, 0, 1);
    while (!flag) MPI_Iprobe(previous, MPI_ANY_TAG, ring, &flag, &status);
    is_from_previous(&status, 1, 2);
    MPI_Mrecv(got, 4, MPI_INT, &message, &status);
    CHECK(got[0] == previous && message == MPI_MESSAGE_NULL);
    MPI_Probe(previous, 2, ring, &status);
    MPI_Improbe(previous, 2, ring, &flag, &message, MPI_STATUS_IGNORE);
    MPI_Imrecv(got, 4, MPI_INT, &message, &receive);
    MPI_Wait(&receive, &status);
    is_from_previous(&status, 2, 3);
    MPI_Recv_c(got, 4, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, ring, &status);
    is_from_previous(&status, 1, 2);
    MPI_Waitall(3, sends, MPI_STATUSES_IGNORE);
}

static void a_large_strided_buffer_is_replaced(void) {
    enum { COUNT = 100000 };
    static int data[2 * COUNT];
    MPI_Datatype even = vector_of(MPI_INT, COUNT, 2);
    MPI_Request request;
    for (int i = 0; i < 2 * COUNT; i++) data[i] = i + rank;
    MPI_Isendrecv_replace(data, 1, even, next, 0, previous, 0, ring, &request);
    MPI_Type_free(&even);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < 2 * COUNT; i++) CHECK(data[i] == i + (i % 2 ? rank : previous));
}

static void requests_complete_one_some_or_all(void) {
    int got[4], index, flag, count, indices[4];
    MPI_Request requests[4], send;
    MPI_Status statuses[4];
    for (int tag = 0; tag < 4; tag++) MPI_Irecv(&got[tag], 1, MPI_INT, previous, tag, ring, &requests[tag]);
    MPI_Testany(4, requests, &index, &flag, statuses);
    MPI_Testsome(4, requests, &count, indices, statuses);
    CHECK(!flag && index == MPI_UNDEFINED && count == 0);

    MPI_Barrier(ring);
    MPI_Ssend(&rank, 1, MPI_INT, next, 2, ring);
    for (flag = 0; !flag;) MPI_Request_get_status(requests[2], &flag, MPI_STATUS_IGNORE);
    MPI_Testall(4, requests, &flag, statuses);
    CHECK(!flag && requests[2] != MPI_REQUEST_NULL);
    MPI_Waitany(4, requests, &index, statuses);
    CHECK(index == 2 && requests[2] == MPI_REQUEST_NULL && got[2] == previous);

    MPI_Barrier(ring);
    MPI_Isend(&rank, 1, MPI_INT, next, 1, ring, &send);
    MPI_Request_free(&send);
    MPI_Waitsome(4, requests, &count, indices, statuses);
    CHECK(count == 1 && indices[0] == 1);
    is_from_previous(statuses, 1, 1);

    MPI_Barrier(ring);
    MPI_Rsend(&rank, 1, MPI_INT, next, 3, ring);
    MPI_Cancel(&requests[0]);
    MPI_Waitall(4, requests, statuses);
    MPI_Test_cancelled(&statuses[0], &flag);
    CHECK(flag && statuses[1].MPI_SOURCE == MPI_ANY_SOURCE && statuses[1].MPI_TAG == MPI_ANY_TAG);
    is_from_previous(&statuses[3], 3, 1);

    MPI_Waitsome(4, requests, &count, indices, statuses);
    MPI_Testany(4, requests, &index, &flag, statuses);
    CHECK(count == MPI_UNDEFINED && flag && index == MPI_UNDEFINED);
    MPI_Barrier(ring);
}

static int was_cancelled(MPI_Request *request) {
    int flag;
    MPI_Status status;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &flag);
    return flag;
}

static void a_send_is_cancelled_or_delivered_never_both(void) {
    static int large[1 << 20], got[1 << 20];
    int flag;
    MPI_Request requests[2];
    MPI_Issend(&rank, 1, MPI_INT, next, 0, ring, &requests[0]);
    MPI_Isend(large, LENGTH(large), MPI_INT, next, 0, ring, &requests[1]);
    CHECK(was_cancelled(&requests[1]) && was_cancelled(&requests[0]));
    MPI_Isendrecv(large, LENGTH(large), MPI_INT, next, 0, got, 1, MPI_INT, previous, 1, ring, requests);
    CHECK(was_cancelled(requests));
    MPI_Barrier(ring);
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, ring, &flag, MPI_STATUS_IGNORE);
    CHECK(!flag);

    large[LENGTH(large) - 1] = rank;
    MPI_Irecv(got, LENGTH(got), MPI_INT, previous, 0, ring, &requests[0]);
    MPI_Barrier(ring);
    MPI_Isend(large, LENGTH(large), MPI_INT, next, 0, ring, &requests[1]);
    CHECK(!was_cancelled(&requests[1]));
    MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
    CHECK(got[LENGTH(got) - 1] == previous);
}

static void nobody_sends_nothing(void) {
    int value = 3, count;
    MPI_Message message;
    MPI_Status status;
    MPI_Sendrecv(&rank, 1, MPI_INT, MPI_PROC_NULL, 0, &value, 1, MPI_INT, MPI_PROC_NULL, 0, ring, &status);
    MPI_Get_count(&status, MPI_INT, &count);
    CHECK(value == 3 && count == 0 && status.MPI_SOURCE == MPI_PROC_NULL && status.MPI_TAG == MPI_ANY_TAG);
    MPI_Mprobe(MPI_PROC_NULL, 0, ring, &message, MPI_STATUS_IGNORE);
    CHECK(message == MPI_MESSAGE_NO_PROC);
    MPI_Mrecv(&value, 1, MPI_INT, &message, &status);
    CHECK(message == MPI_MESSAGE_NULL && status.MPI_SOURCE == MPI_PROC_NULL);
}

static void failures_reach_the_handler_of_the_request(void) {
    int got[2] = {0}, pair[] = {4, 5};
    MPI_Comm lenient;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Comm_dup(ring, &lenient);
    MPI_Comm_set_errhandler(lenient, MPI_ERRORS_RETURN);
    MPI_Isend(pair, 2, MPI_INT, next, 0, lenient, &requests[0]);
    MPI_Irecv(got, 1, MPI_INT, previous, 0, lenient, &requests[1]);
    CHECK(MPI_Waitall(2, requests, statuses) == MPI_ERR_IN_STATUS);
    CHECK(statuses[0].MPI_ERROR == MPI_SUCCESS && got[1] == 0);
    REFUSED(MPI_ERR_TRUNCATE, "8", statuses[1].MPI_ERROR);
    REFUSED(MPI_ERR_TAG, "-9", MPI_Send(pair, 1, MPI_INT, next, -9, lenient));
    REFUSED(MPI_ERR_RANK, "99", MPI_Sendrecv(pair, 1, MPI_INT, next, 0, got, 1, MPI_INT, 99, 0, lenient, statuses));
    /* The refused call sent nothing. */
    MPI_Sendrecv(&pair[1], 1, MPI_INT, next, 0, got, 1, MPI_INT, previous, 0, lenient, statuses);
    CHECK(got[0] == 5);
    MPI_Comm_free(&lenient);
}

/* Each length lies beside a limit: of a cell, a batch, a fragment or an eager message. */
static void a_burst_of_any_lengths_keeps_its_order(void) {
    static const int lengths[] = {0, 1, 80, 81, 960, 961, 2048, 16384, 16385, 32769, 131073, 262144, 262145, 374784, 400001, 62000};
    enum { SENDS = 6 * LENGTH(lengths), ROOM = 400001 };
    char *sent = malloc(ROOM + SENDS), *got = malloc((size_t)ROOM * SENDS);
    MPI_Request requests[2 * SENDS];
    MPI_Status statuses[2 * SENDS];
    for (int i = 0; i < ROOM + SENDS; i++) sent[i] = (char)(i * 7 + i / 251);
    for (int late = 0; late < 2; late++) {
        for (int pass = 0; pass < 2; pass++) {
            for (int i = 0; i < SENDS; i++) {
                int length = lengths[i * 5 % LENGTH(lengths)];
                if (pass == late) MPI_Irecv(got + (size_t)i * ROOM, ROOM, MPI_CHAR, previous, MPI_ANY_TAG, ring, &requests[i]);
                else MPI_Isend(sent + i, length, MPI_CHAR, next, i, ring, &requests[SENDS + i]);
            }
            MPI_Barrier(ring);
        }
        MPI_Waitall(2 * SENDS, requests, statuses);
        for (int i = 0, length; i < SENDS; i++) {
            MPI_Get_count(&statuses[i], MPI_CHAR, &length);
            CHECK(statuses[i].MPI_TAG == i && length == lengths[i * 5 % LENGTH(lengths)]);
            CHECK(!memcmp(got + (size_t)i * ROOM, sent + i, length));
        }
    }
    free(sent), free(got);
}

/* The sender runs ahead of its credit and of the ring, while each receive takes one message. */
static void blocking_receives_follow_a_sender_that_runs_ahead(void) {
    enum { SENDS = 3000, ROOM = 40000 };
    static char sent[ROOM + SENDS], got[ROOM];
    static MPI_Request requests[SENDS];
    for (int i = 0; i < ROOM + SENDS; i++) sent[i] = (char)(i * 7 + i / 251);
    for (int i = 0; i < SENDS; i++) MPI_Isend(sent + i, i * 977 % ROOM >> i % 12, MPI_CHAR, next, i, ring, &requests[i]);
    for (int i = 0, length; i < SENDS; i++) {
        MPI_Status status;
        MPI_Recv(got, ROOM, MPI_CHAR, previous, MPI_ANY_TAG, ring, &status);
        MPI_Get_count(&status, MPI_CHAR, &length);
        CHECK(status.MPI_TAG == i && length == i * 977 % ROOM >> i % 12 && !memcmp(got, sent + i, length));
    }
    MPI_Waitall(SENDS, requests, MPI_STATUSES_IGNORE);
}

static void unexpected_messages_are_received_in_reverse_order(void) {
    enum { SENDS = 20000 };
    static MPI_Request requests[SENDS];
    static int tags[SENDS];
    for (int i = 0; i < SENDS; i++) tags[i] = i, MPI_Isend(&tags[i], 1, MPI_INT, next, i, ring, &requests[i]);
    for (int i = SENDS - 1, got; i >= 0; i--) {
        MPI_Recv(&got, 1, MPI_INT, i % 2 ? previous : MPI_ANY_SOURCE, i, ring, MPI_STATUS_IGNORE);
        CHECK(got == i);
    }
    MPI_Waitall(SENDS, requests, MPI_STATUSES_IGNORE);
}

int main(void) {
    begin();
    probes_describe_what_receives_get();
    a_large_strided_buffer_is_replaced();
    requests_complete_one_some_or_all();
    a_send_is_cancelled_or_delivered_never_both();
    nobody_sends_nothing();
    a_burst_of_any_lengths_keeps_its_order();
    blocking_receives_follow_a_sender_that_runs_ahead();
    unexpected_messages_are_received_in_reverse_order();
    failures_reach_the_handler_of_the_request();
    return end();
}
