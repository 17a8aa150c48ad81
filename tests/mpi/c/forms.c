/* What nonblocking, persistent and neighbourhood collectives must do beyond giving the blocking ones' results. */
#include "check.h"

static void add(void *left, void *right, int *count, MPI_Datatype *type) {
    for (int i = 0; i < *count; i++) ((int *)right)[3 * i] += ((int *)left)[3 * i];
}

static void a_persistent_collective_outlives_all_that_it_was_made_from(void) {
    int mine[3] = {0, -1, -1}, sum[3] = {0, -2, -2}, all[3 * 8], counts[8], places[8];
    MPI_Request requests[2];
    MPI_Datatype third;
    MPI_Comm comm;
    MPI_Op op;
    MPI_Type_create_resized(MPI_INT, 0, 3 * sizeof(int), &third);
    MPI_Type_commit(&third);
    MPI_Op_create(add, 1, &op);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    for (int i = 0; i < size; i++) counts[i] = 1, places[i] = size - 1 - i;
    MPI_Allreduce_init(mine, sum, 1, third, op, comm, MPI_INFO_NULL, &requests[0]);
    MPI_Allgatherv_init(mine, 1, MPI_INT, all, counts, places, third, comm, MPI_INFO_NULL, &requests[1]);
    memset(counts, -1, sizeof counts);
    memset(places, -1, sizeof places);
    MPI_Type_free(&third);
    MPI_Op_free(&op);
    MPI_Comm_free(&comm);
    for (int round = 0; round < 50; round++) {
        mine[0] = round + rank;
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(sum[0] == round * size + size * (size - 1) / 2 && sum[1] == -2);
        for (int i = 0; i < size; i++) CHECK(all[3 * (size - 1 - i)] == round + i);
    }
    for (int i = 0; i < 2; i++) MPI_Request_free(&requests[i]);
}

static void on_a_ring_of_any_length_what_goes_up_comes_from_below(void) {
    for (int length = 1; length <= size; length++) {
        int sent[2] = {10 * rank, 10 * rank + 1}, got[2];
        MPI_Comm ring;
        MPI_Cart_create(MPI_COMM_WORLD, 1, &length, (int[]){1}, 0, &ring);
        if (ring == MPI_COMM_NULL) continue;
        MPI_Neighbor_alltoall(sent, 1, MPI_INT, got, 1, MPI_INT, ring);
        CHECK(got[0] == 10 * ((rank + length - 1) % length) + 1 && got[1] == 10 * ((rank + 1) % length));
        REFUSED(MPI_ERR_BUFFER, "MPI_IN_PLACE", MPI_Neighbor_allgather(MPI_IN_PLACE, 1, MPI_INT, got, 1, MPI_INT, ring));
        REFUSED(MPI_ERR_TRUNCATE, "", MPI_Neighbor_allgather(sent, 2, MPI_INT, got, 1, MPI_INT, ring));
        MPI_Neighbor_allgather(&rank, 1, MPI_INT, got, 1, MPI_INT, ring);
        CHECK(got[0] == (rank + length - 1) % length && got[1] == (rank + 1) % length);
        MPI_Comm_free(&ring);
    }
}

/* Rank 0 starts its duplicates only after rank 1 has, and so rank 1 cannot have waited in the call. */
static void a_nonblocking_duplicate_waits_for_nobody_and_has_the_attributes_of_its_call(void) {
    int key, found, values[2] = {0, 1}, *value;
    MPI_Request requests[2];
    MPI_Comm copies[2];
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, MPI_COMM_NULL_DELETE_FN, &key, NULL);
    if (rank == 0) MPI_Recv(NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < 2; i++) {
        MPI_Comm_set_attr(MPI_COMM_WORLD, key, &values[i]);
        MPI_Comm_idup(MPI_COMM_WORLD, &copies[i], &requests[i]);
    }
    if (rank == 1) MPI_Send(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < 2; i++) MPI_Isend(&values[i], 1, MPI_INT, next, 0, copies[i], &requests[i]);
    for (int i = 1; i >= 0; i--) {
        MPI_Recv(&found, 1, MPI_INT, previous, 0, copies[i], MPI_STATUS_IGNORE);
        CHECK(found == i);
        MPI_Comm_get_attr(copies[i], key, &value, &found);
        CHECK(found && *value == i);
    }
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < 2; i++) MPI_Comm_free(&copies[i]);
}

static void mistakes_are_refused_before_anything_starts(void) {
    int value = rank, all[8];
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Comm world = MPI_COMM_WORLD, half, both;
    REFUSED(MPI_ERR_ROOT, "root", MPI_Ibcast(&value, 1, MPI_INT, MPI_ROOT, world, &request));
    REFUSED(MPI_ERR_ROOT, "root is rank 8", MPI_Gather_init(&value, 1, MPI_INT, all, 1, MPI_INT, 8, world, MPI_INFO_NULL, &request));
    REFUSED(MPI_ERR_OP, "does not apply", MPI_Iscan(&value, all, 1, MPI_FLOAT, MPI_BAND, world, &request));
    REFUSED(MPI_ERR_COUNT, "do not fit", MPI_Ialltoall_c(all, INT64_MAX / 4, MPI_INT, all, 1, MPI_INT, world, &request));
    REFUSED(MPI_ERR_TOPOLOGY, "topology", MPI_Ineighbor_allgather(&value, 1, MPI_INT, all, 1, MPI_INT, world, &request));
    MPI_Comm_split(world, rank > 0, 0, &half);
    MPI_Intercomm_create(half, 0, world, rank == 0, 0, &both);
    REFUSED(MPI_ERR_COMM, "intracommunicator", MPI_Iexscan(&value, all, 1, MPI_INT, MPI_SUM, both, &request));
    REFUSED(MPI_ERR_BUFFER, "in place", MPI_Allreduce(MPI_IN_PLACE, all, 1, MPI_INT, MPI_SUM, both));
    REFUSED(MPI_ERR_ROOT, "root is rank 8", MPI_Bcast(&value, 1, MPI_INT, 8, both));
    CHECK(request == MPI_REQUEST_NULL);

    /* Ranks beside the root may pass anything, and the root has no block of its own. */
    if (rank == 0) CHECK(!MPI_Reduce(&size, NULL, 1, MPI_INT, MPI_SUM, 0, both));
    if (rank == 1) CHECK(!MPI_Reduce(NULL, &value, 1, MPI_INT, MPI_SUM, MPI_ROOT, both) && value == size);
    if (rank > 1) CHECK(!MPI_Reduce(NULL, NULL, -1, MPI_DATATYPE_NULL, MPI_OP_NULL, MPI_PROC_NULL, both));
    MPI_Comm_free(&both);
    MPI_Comm_free(&half);
}

int main(void) {
    begin();
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    a_persistent_collective_outlives_all_that_it_was_made_from();
    on_a_ring_of_any_length_what_goes_up_comes_from_below();
    a_nonblocking_duplicate_waits_for_nobody_and_has_the_attributes_of_its_call();
    mistakes_are_refused_before_anything_starts();
    return end();
}
