//! The types and constants of `mpi.h`, without their `MPI_` prefix.

use std::ffi::{c_int, c_void};

/// `MPI_Aint`.
pub type Aint = isize;
/// `MPI_Count`.
pub type Count = i64;

/// `MPI_Status`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Status {
    pub(crate) source: c_int,
    pub(crate) tag: c_int,
    pub(crate) error: c_int,
    /// In two halves, because a status is aligned only like an `int`.
    pub(crate) bytes: [u32; 2],
    pub(crate) cancelled: c_int,
    unused: [c_int; 2],
}

macro_rules! handles {
    ($($name:ident)+) => {$(
        #[doc = concat!("`MPI_", stringify!($name), "`.")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub(crate) usize);

        impl From<usize> for $name {
            fn from(bits: usize) -> Self {
                Self(bits)
            }
        }

        impl From<$name> for usize {
            fn from(handle: $name) -> Self {
                handle.0
            }
        }
    )+};
}

handles!(Comm Datatype Errhandler File Group Info Message Op Request Session Win);

include!(concat!(env!("OUT_DIR"), "/constants.rs"));
