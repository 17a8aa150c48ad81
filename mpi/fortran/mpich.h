/* What the entry points need for MPICH's ABI: the sentinels of its mpif.h and its module. Handles need no converting. */
#include "arguments.h"

/* The common blocks. The C library defines the first two, since C has names for the statuses. */

extern struct {
    int bottom, in_place;
    MPI_Status status_ignore;
} mpipriv1_;
extern struct {
    MPI_Status statuses_ignore;
} mpipriv2_;
#define UNWEIGHTED mpifcmb5_
#define WEIGHTS_EMPTY mpifcmb9_
#define AUTOMATIC mpifcmba_
extern int UNWEIGHTED, WEIGHTS_EMPTY, AUTOMATIC;

INLINE void *to_address(void *buffer) {
    return buffer == &mpipriv1_.bottom     ? MPI_BOTTOM
           : buffer == &mpipriv1_.in_place ? MPI_IN_PLACE
           : buffer == &AUTOMATIC          ? MPI_BUFFER_AUTOMATIC
                                           : buffer;
}

INLINE int *to_weights(int *weights) {
    return weights == &UNWEIGHTED ? MPI_UNWEIGHTED : weights == &WEIGHTS_EMPTY ? MPI_WEIGHTS_EMPTY : weights;
}

INLINE MPI_Status *to_status(MPI_Status *status) {
    return status == &mpipriv1_.status_ignore || status == &mpipriv2_.statuses_ignore ? MPI_STATUS_IGNORE : status;
}

#define HANDLE(Type, Prefix)                                                                       \
    INLINE MPI_##Type to_##Type(MPI_Fint handle) { return (MPI_##Type)(uintptr_t)(unsigned)handle; } \
    INLINE MPI_Fint from_##Type(MPI_##Type handle) { return (MPI_Fint)(uintptr_t)handle; }
EACH_HANDLE(HANDLE)

#define LEND(Type, array, from, length) MPI_##Type *array##_ = array
#define RETURN(Type, array, to)
