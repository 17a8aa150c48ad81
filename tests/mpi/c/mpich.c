/* What only MPICH's ABI has: the functions that MPI has removed, MPICH's extensions, and handles that are all int. */
#include "check.h"

static void markers_set_the_bounds_of_a_struct(void) {
    int lengths[] = {1, 1, 1}, values[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9}, got[2];
    MPI_Aint lower, upper, extent;
    MPI_Datatype both, upper_only, outer;
    MPI_Type_struct(3, lengths, (MPI_Aint[]){-8, 4, 24}, (MPI_Datatype[]){MPI_LB, MPI_INT, MPI_UB}, &both);
    MPI_Type_lb(both, &lower), MPI_Type_ub(both, &upper), MPI_Type_extent(both, &extent);
    CHECK(lower == -8 && upper == 24 && extent == 32);
    MPI_Sendrecv(values, 2, committed(both), rank, 0, got, 2, MPI_INT, rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    CHECK(got[0] == 1 && got[1] == 9);

    /* The bounds of a field do not hide those of the others. */
    MPI_Type_create_struct(2, lengths, (MPI_Aint[]){0, 16}, (MPI_Datatype[]){MPI_INT, MPI_UB}, &upper_only);
    MPI_Type_create_struct(2, lengths, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){MPI_INT, upper_only}, &outer);
    MPI_Type_get_extent(outer, &lower, &extent);
    CHECK(lower == 0 && extent == 24);
}

static void what_mpich_tolerates_is_tolerated(void) {
    MPI_Comm part;
    int members;
    MPI_Sendrecv(NULL, 0, MPI_DATATYPE_NULL, next, 0, NULL, 0, MPI_DATATYPE_NULL, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Bcast(NULL, 0, MPI_DATATYPE_NULL, 0, MPI_COMM_WORLD);
    MPI_Comm_split(MPI_COMM_WORLD, rank ? -1 : -2, 0, &part);
    MPI_Comm_size(part, &members);
    CHECK(members == (rank ? size - 1 : 1));
}

static void expect_two_ints(void *in, void *inout, int *count, MPI_Datatype *type) {
    int bytes;
    MPI_Type_size(*type, &bytes);
    CHECK(bytes == 2 * sizeof(int));
}

/* The bits of a freed handle come back after 64 uses of its slot. */
static void an_operation_never_gets_another_datatype(void) {
    int terms[2] = {0};
    MPI_Datatype type;
    MPI_Request request;
    MPI_Op op;
    MPI_Op_create(expect_two_ints, 1, &op);
    MPI_Type_contiguous(2, MPI_INT, &type);
    MPI_Allreduce_init(MPI_IN_PLACE, terms, 1, committed(type), op, MPI_COMM_WORLD, MPI_INFO_NULL, &request);
    for (int turn = 0; turn < 130; turn++) {
        MPI_Type_free(&type);
        MPI_Type_contiguous(50, MPI_INT, &type);
        MPI_Start(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    MPI_Request_free(&request);
}

static void old_constructors_count_in_bytes(void) {
    int values[] = {10, 11, 12, 13}, got[2], lengths[] = {1, 1};
    MPI_Aint places[2];
    MPI_Datatype type;
    MPI_Address(&values[3], &places[0]), MPI_Address(&values[1], &places[1]);
    MPI_Type_hindexed(2, lengths, places, MPI_INT, &type);
    MPI_Sendrecv(MPI_BOTTOM, 1, committed(type), 0, 0, got, 2, MPI_INT, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    CHECK(got[0] == 13 && got[1] == 11);
    MPI_Type_hvector(2, 1, 8, MPI_INT, &type);
    MPI_Sendrecv(values, 1, committed(type), 0, 0, got, 2, MPI_INT, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    CHECK(got[0] == 10 && got[1] == 12);
}

static int heard;

static void listen(MPI_Comm *comm, int *code, ...) { MPI_Error_class(*code, &heard); }

static void old_error_handlers_hear(void) {
    MPI_Errhandler handler, found;
    MPI_Errhandler_create(listen, &handler);
    MPI_Errhandler_set(MPI_COMM_WORLD, handler);
    MPI_Errhandler_get(MPI_COMM_WORLD, &found);
    MPI_Send(&rank, 1, MPI_INT, size, 0, MPI_COMM_WORLD);
    CHECK(found == handler && heard == MPI_ERR_RANK);
}

/* No compiler can tell these from the right ones. */
static void handles_of_another_type_are_refused(void) {
    int number;
    MPI_Comm comm;
    MPI_Comm_dup(MPI_COMM_SELF, &comm);
    MPI_Datatype type = vector_of(MPI_INT, 2, 2);
    REFUSED(MPI_ERR_COMM, "is not the handle of any communicator", MPI_Barrier(type));
    REFUSED(MPI_ERR_TYPE, "is not the handle of any datatype", MPI_Type_size(comm, &number));
    REFUSED(MPI_ERR_COMM, "MPI_GROUP_EMPTY is not the handle of any communicator", MPI_Barrier(MPI_GROUP_EMPTY));
    REFUSED(MPI_ERR_TYPE, "MPI_SUM is not the handle of any datatype", MPI_Reduce_local(&rank, &number, 1, MPI_SUM, MPI_INT));
}

/* Here they are not null, and some are at the top of the address space. */
static void sentinels_are_never_followed(void) {
    int number, *memory;
    MPI_Win win;
    REFUSED(MPI_ERR_ARG, "status", MPI_Get_count(MPI_STATUS_IGNORE, MPI_INT, &number));
    REFUSED(MPI_ERR_ARG, "status", MPI_Status_set_cancelled(MPI_STATUS_IGNORE, 1));
    REFUSED(MPI_ERR_BUFFER, "MPI_IN_PLACE", MPI_Send(MPI_IN_PLACE, 1, MPI_INT, next, 0, MPI_COMM_WORLD));
    MPI_Win_allocate(sizeof(int), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &win);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    MPI_Win_lock_all(0, win);
    CHECK(MPI_Put(&rank, 1, MPI_INT, next, 0, 1, MPI_INT, win) == MPI_SUCCESS);
    REFUSED(MPI_ERR_BUFFER, "MPI_IN_PLACE", MPI_Put(MPI_IN_PLACE, 1, MPI_INT, next, 0, 1, MPI_INT, win));
    REFUSED(MPI_ERR_BUFFER, "address", MPI_Get(MPI_BUFFER_AUTOMATIC, 1, MPI_INT, next, 0, 1, MPI_INT, win));
    REFUSED(MPI_ERR_BUFFER, "MPI_IN_PLACE", MPI_Fetch_and_op(MPI_IN_PLACE, &number, MPI_INT, next, 0, MPI_SUM, win));
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
}

static void what_is_lacking_is_named(void) {
    int number, is_supported = 1;
    REFUSED(MPI_ERR_TYPE, "Farside does not support MPIX_BFLOAT16", MPI_Send(&rank, 1, MPIX_BFLOAT16, 0, 0, MPI_COMM_WORLD));
    REFUSED(MPI_ERR_OP, "Farside does not support MPIX_EQUAL", MPI_Reduce_local(&rank, &number, 1, MPI_INT, MPIX_EQUAL));
    REFUSED(MPI_ERR_UNSUPPORTED_OPERATION, "MPIX_Comm_revoke: Farside does not support", MPIX_Comm_revoke(MPI_COMM_WORLD));
    REFUSED(MPIX_ERR_REVOKED, "MPIX_ERR_REVOKED", MPIX_ERR_REVOKED);
    CHECK(MPIX_GPU_query_support(MPIX_GPU_SUPPORT_ZE, &is_supported) == MPI_SUCCESS && !is_supported);
}

int main(void) {
    begin();
    markers_set_the_bounds_of_a_struct();
    old_constructors_count_in_bytes();
    what_mpich_tolerates_is_tolerated();
    an_operation_never_gets_another_datatype();
    old_error_handlers_hear();
    handles_of_another_type_are_refused();
    sentinels_are_never_followed();
    what_is_lacking_is_named();
    return end();
}
