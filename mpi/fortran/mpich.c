/* The rest of the Fortran library for MPICH's ABI: its common blocks, and the procedures of its module `mpi` under
 * the names that gfortran gives them. */
#include "mpich.h"

/* A compiler may align a common block as widely as this. The last holds MPI_ARGVS_NULL and MPI_ARGV_NULL. */
_Alignas(64) int UNWEIGHTED, WEIGHTS_EMPTY, AUTOMATIC, mpiprivc_;

/* MPI_SIZEOF, for a scalar and for an array. */
#define SIZEOF(kind, bytes)                                                                \
    void __mpi_sizeofs_MOD_mpi_sizeof_##kind(void *x, MPI_Fint *size, MPI_Fint *ierror) { \
        (void)x, *size = bytes, succeed(ierror);                                           \
    }                                                                                      \
    ALIAS(__mpi_sizeofs_MOD_mpi_sizeof_##kind##v, __mpi_sizeofs_MOD_mpi_sizeof_##kind);

SIZEOF(ch1, 1) SIZEOF(l4, 4)
SIZEOF(i1, 1) SIZEOF(i2, 2) SIZEOF(i4, 4) SIZEOF(i8, 8)
SIZEOF(r4, 4) SIZEOF(r8, 8)
SIZEOF(cx8, 8) SIZEOF(cx16, 16)
/* The names in MPICH 4. */
SIZEOF(ch, 1) SIZEOF(l, 4) SIZEOF(i, 4) SIZEOF(r, 4) SIZEOF(d, 8) SIZEOF(cx, 8)

/* The operators of TYPE(MPI_Comm) and its kin. */
#define COMPARE(type)                                                                                  \
    MPI_Fint __mpi_constants_MOD_##type##eq(MPI_Fint *one, MPI_Fint *other) { return *one == *other; } \
    MPI_Fint __mpi_constants_MOD_##type##neq(MPI_Fint *one, MPI_Fint *other) { return *one != *other; }

COMPARE(comm) COMPARE(datatype) COMPARE(errhandler) COMPARE(file) COMPARE(group) COMPARE(info)
COMPARE(message) COMPARE(op) COMPARE(request) COMPARE(session) COMPARE(stream) COMPARE(win)

/* Programs that were built with an old MPICH call these, to tell it where the common blocks are. */
void mpirinitf_(void) {}
ALIAS(mpirinitc_, mpirinitf_);
