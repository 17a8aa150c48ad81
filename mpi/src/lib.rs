//! The MPI library.
