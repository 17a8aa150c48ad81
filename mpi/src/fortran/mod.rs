//! What the Fortran library cannot do through the C functions. Its entry points are in `mpi/fortran`.
