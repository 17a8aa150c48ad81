/* The C part of mixed.f90. */
#include <mpi.h>

static int barriers;

int MPI_Barrier(MPI_Comm comm) { return barriers++, PMPI_Barrier(comm); }

int barriers_seen(void) { return barriers; }

void set_in_c(MPI_Fint comm, int key, void *address) { MPI_Comm_set_attr(MPI_Comm_f2c(comm), key, address); }

MPI_Aint follow_in_c(MPI_Fint comm, int key, int bytes) {
    void *value;
    int found;
    MPI_Comm_get_attr(MPI_Comm_f2c(comm), key, &value, &found);
    return !found ? 0 : bytes == sizeof(int) ? *(int *)value : *(MPI_Aint *)value;
}

static int copy(MPI_Comm comm, int key, void *state, void *in, void *out, int *flag) {
    (void)comm, (void)key, (void)state;
    *(void **)out = in;
    *flag = 1;
    return MPI_SUCCESS;
}

int key_from_c(void) {
    int key;
    MPI_Comm_create_keyval(copy, MPI_COMM_NULL_DELETE_FN, &key, 0);
    return key;
}

/* It goes through every conversion. The two sentinels give -1 and -2. */
int tag_in_c(MPI_Fint *classic) {
    MPI_Status status;
    MPI_F08_status modern;
    MPI_Fint again[MPI_F_STATUS_SIZE];
    if (classic == MPI_F_STATUS_IGNORE || classic == MPI_F_STATUSES_IGNORE) return classic == MPI_F_STATUS_IGNORE ? -1 : -2;
    MPI_Status_f2c(classic, &status);
    MPI_Status_c2f08(&status, &modern);
    MPI_Status_f082f(&modern, again);
    MPI_Status_f2f08(again, &modern);
    MPI_Status_f082c(&modern, &status);
    MPI_Status_c2f(&status, again);
    return again[MPI_F_TAG];
}
