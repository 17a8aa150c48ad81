//! The types and constants of `mpi.h`, without their `MPI_` prefix.
//!
//! The crate is compiled once for each ABI, so nothing is translated when a program runs. The rest
//! of it knows a constant only by its name. What the tables cannot say of an ABI is in its file here.

#![allow(unsafe_code)]

#[cfg_attr(mpich, path = "mpich.rs")]
#[cfg_attr(not(mpich), path = "standard.rs")]
mod particular;

use std::ffi::{c_int, c_void};

pub use particular::*;

/// `MPI_Aint`.
pub type Aint = isize;
/// `MPI_Count`.
pub type Count = i64;

/// What tells the handles of one type from those of the others. It is from 1 to 15.
pub(crate) trait Kind {
    const KIND: u8;
}

macro_rules! handles {
    ($($kind:literal $name:ident($bits:ty))+) => {$(
        #[doc = concat!("`MPI_", stringify!($name), "`.")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name($bits);

        impl $name {
            pub(crate) const fn bits(self) -> usize {
                self.0 as _
            }
        }

        impl Kind for $name {
            const KIND: u8 = $kind;
        }

        impl From<usize> for $name {
            fn from(bits: usize) -> Self {
                Self(bits as _)
            }
        }

        impl From<$name> for usize {
            fn from(handle: $name) -> Self {
                handle.bits()
            }
        }
    )+};
}

handles! {
    1 Comm(Bits) 2 Datatype(Bits) 3 Errhandler(Bits) 4 File(usize) 5 Group(Bits) 6 Info(Bits)
    7 Message(Bits) 8 Op(Bits) 9 Request(Bits) 10 Session(Bits) 11 Win(Bits)
}

/// A constant pointer that the library exports.
#[repr(transparent)]
struct Sentinel<T>(*const T);

// SAFETY: the address is compared, and never followed.
unsafe impl<T> Sync for Sentinel<T> {}

/// A common block of Fortran, as widely as a compiler may align it. Only its address is used.
#[repr(C, align(64))]
struct CommonBlock([c_int; 16]);

/// Exports C's names for Fortran's `MPI_STATUS_IGNORE` and `MPI_STATUSES_IGNORE`, which lie so many
/// integers into a common block.
macro_rules! fortran_statuses {
    ($($name:ident: $block:ident + $offset:expr;)+) => {$(
        #[unsafe(no_mangle)]
        static $name: super::Sentinel<c_int> =
            super::Sentinel((&raw const $block).cast::<c_int>().wrapping_add($offset));
    )+};
}

use fortran_statuses;

include!(concat!(env!("OUT_DIR"), "/constants.rs"));
