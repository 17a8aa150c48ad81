/* A null, freed, foreign or made-up handle gets the class of its type. */
#include "check.h"

#define AS(Type, value) ((Type)(intptr_t)(value))

/* `use` is a call on `handle`. Another object takes the freed one's place before it is tried. */
#define IS_CHECKED(Type, Name, null, class, make, use)                     \
    do {                                                                   \
        Type handle, live, stale;                                          \
        variant = #Type;                                                   \
        make;                                                              \
        stale = handle;                                                    \
        int integer = MPI_##Name##_toint(handle);                          \
        CHECK(MPI_##Name##_fromint(integer) == handle);                    \
        CHECK(MPI_##Name##_fromint(MPI_##Name##_toint(null)) == null);     \
        CHECK(MPI_##Name##_free(&handle) == MPI_SUCCESS && handle == null); \
        REFUSED(class, "null", use);                                       \
        make;                                                              \
        live = handle;                                                     \
        CHECK(use == MPI_SUCCESS);                                         \
        handle = stale;                                                    \
        REFUSED(class, "freed", use);                                      \
        REFUSED(class, "freed", MPI_##Name##_free(&handle));               \
        Type others[] = {0, (Type)-1, AS(Type, &handle), AS(Type, MPI_FILE_NULL), AS(Type, foreign), MPI_##Name##_fromint(integer)}; \
        for (int i = 0; i < LENGTH(others); i++) {                         \
            handle = others[i];                                            \
            REFUSED(class, "", use);                                       \
        }                                                                  \
        MPI_##Name##_free(&live);                                          \
    } while (0)

static void add(void *in, void *inout, int *count, MPI_Datatype *type) {}
static void ignore(MPI_Comm *comm, int *code, ...) {}

int main(void) {
    begin();
    int number;
    MPI_Message foreign;
    MPI_Comm scratch;
    MPI_Request send;
    MPI_Comm_dup(MPI_COMM_SELF, &scratch);
    MPI_Isend(&rank, 1, MPI_INT, 0, 0, scratch, &send);
    MPI_Mprobe(0, 0, scratch, &foreign, MPI_STATUS_IGNORE);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);

    IS_CHECKED(MPI_Comm, Comm, MPI_COMM_NULL, MPI_ERR_COMM, MPI_Comm_dup(MPI_COMM_SELF, &handle), MPI_Barrier(handle));
    IS_CHECKED(MPI_Datatype, Type, MPI_DATATYPE_NULL, MPI_ERR_TYPE, handle = vector_of(MPI_INT, 2, 2), MPI_Type_size(handle, &number));
    IS_CHECKED(MPI_Group, Group, MPI_GROUP_NULL, MPI_ERR_GROUP, handle = group_of(0), MPI_Group_size(handle, &number));
    IS_CHECKED(MPI_Info, Info, MPI_INFO_NULL, MPI_ERR_INFO, MPI_Info_create(&handle), MPI_Info_get_nkeys(handle, &number));
    IS_CHECKED(MPI_Op, Op, MPI_OP_NULL, MPI_ERR_OP, MPI_Op_create(add, 1, &handle), MPI_Op_commutative(handle, &number));
    IS_CHECKED(MPI_Win, Win, MPI_WIN_NULL, MPI_ERR_WIN, MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_SELF, &handle),
               MPI_Win_fence(MPI_MODE_NOSUCCEED, handle));
    IS_CHECKED(MPI_Request, Request, MPI_REQUEST_NULL, MPI_ERR_REQUEST, MPI_Irecv(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, scratch, &handle),
               MPI_Cancel(&handle));
    MPI_Comm_set_errhandler(scratch, MPI_ERRORS_RETURN);
    IS_CHECKED(MPI_Errhandler, Errhandler, MPI_ERRHANDLER_NULL, MPI_ERR_ERRHANDLER, MPI_Comm_create_errhandler(ignore, &handle),
               MPI_Comm_set_errhandler(scratch, handle));

    variant = "";
    MPI_Message received = foreign;
    CHECK(MPI_Mrecv(&number, 1, MPI_INT, &received, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    REFUSED(MPI_ERR_ARG, "freed", MPI_Mrecv(&number, 1, MPI_INT, &foreign, MPI_STATUS_IGNORE));
    MPI_Request waited = send;
    MPI_Wait(&waited, MPI_STATUS_IGNORE);
    REFUSED(MPI_ERR_REQUEST, "freed", MPI_Wait(&send, MPI_STATUS_IGNORE));
    REFUSED(MPI_ERR_COMM, "predefined", MPI_Comm_free((MPI_Comm[]){MPI_COMM_SELF}));
    REFUSED(MPI_ERR_TYPE, "predefined", MPI_Type_free((MPI_Datatype[]){MPI_INT}));
    REFUSED(MPI_ERR_OP, "predefined", MPI_Op_free((MPI_Op[]){MPI_SUM}));
    char key[16];
    sprintf(key, "%d", MPI_TAG_UB);
    REFUSED(MPI_ERR_KEYVAL, key, MPI_Comm_set_attr(MPI_COMM_SELF, MPI_TAG_UB, NULL));
    REFUSED(MPI_ERR_ARG, "size is a null pointer", MPI_Comm_size(MPI_COMM_SELF, NULL));
    return end();
}
