//! What the Fortran library cannot do through the C functions. Its entry points are in `mpi/fortran`.
#![allow(unsafe_code)]

pub mod attribute;
pub mod callback;
mod section;
pub mod stage;
pub mod status;
