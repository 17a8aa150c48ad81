//! The MPI 5.0 standard ABI. A handle is a pointer, and a predefined one is a small number.

use std::ffi::c_int;
use std::ops::Range;

use super::{CommonBlock, fortran_statuses};

/// What a handle is made of.
pub(crate) type Bits = usize;
/// How many of a handle's bits number its slot.
pub(crate) const INDEX_BITS: u32 = 24;
/// The slots below this are those of predefined handles.
pub(crate) const PREDEFINED_SLOTS: usize = 1 << 12;
/// The handles among which the predefined datatypes without padding are.
pub(crate) const NAMED_TYPES: Range<usize> = 0x200..0x400;

/// `MPI_Status`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Status {
    pub(crate) source: c_int,
    pub(crate) tag: c_int,
    pub(crate) error: c_int,
    /// In two halves, because a status is aligned only like an `int`.
    pub(crate) hidden: [u32; 2],
    unused: [c_int; 3],
}

/// C's number for the attribute `key` of Fortran.
pub(crate) fn key_in_c(key: c_int) -> c_int {
    key
}

#[unsafe(export_name = "farside_ignore_")]
static mut IGNORED: CommonBlock = CommonBlock([0; _]);

fortran_statuses! {
    MPI_F_STATUS_IGNORE: IGNORED + 0;
    MPI_F_STATUSES_IGNORE: IGNORED + 8;
    MPI_F08_STATUS_IGNORE: IGNORED + 0;
    MPI_F08_STATUSES_IGNORE: IGNORED + 8;
}
