//! MPICH's ABI. A handle is an `int`, the same in Fortran, and the predefined ones of a type differ
//! in their low bits.

use std::ffi::c_int;
use std::ops::Range;

use super::{CommonBlock, TAG_UB, WIN_BASE, fortran_statuses};

/// What a handle is made of. That of a file is a pointer, which holds no more.
pub(crate) type Bits = u32;
/// How many of a handle's bits number its slot.
pub(crate) const INDEX_BITS: u32 = 22;
/// The slots below this are those of predefined handles.
pub(crate) const PREDEFINED_SLOTS: usize = 1 << 14;
/// The handles among which the predefined datatypes are, but for some pairs.
pub(crate) const NAMED_TYPES: Range<usize> = 0x4c00_0000..0x4c00_2100;

/// What `MPI_Abi_get_version` gives for an ABI that is not the standard one.
pub const ABI_VERSION: c_int = -1;
/// As [`ABI_VERSION`].
pub const ABI_SUBVERSION: c_int = -1;

/// `MPI_Status`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Status {
    /// In two halves, because a status is aligned only like an `int`.
    pub(crate) hidden: [u32; 2],
    pub(crate) source: c_int,
    pub(crate) tag: c_int,
    pub(crate) error: c_int,
}

/// C's number for the attribute `key` of Fortran. A predefined one is odd in C, and one more in Fortran.
pub(crate) fn key_in_c(key: c_int) -> c_int {
    let is_predefined = [TAG_UB, WIN_BASE].iter().any(|first| (*first..first + 16).contains(&key));
    if is_predefined { (key - 1) | 1 } else { key }
}

/// `MPI_BOTTOM`, `MPI_IN_PLACE` and `MPI_STATUS_IGNORE`.
#[unsafe(export_name = "mpipriv1_")]
static mut FIRST: CommonBlock = CommonBlock([0; _]);
/// `MPI_STATUSES_IGNORE` and `MPI_ERRCODES_IGNORE`.
#[unsafe(export_name = "mpipriv2_")]
static mut SECOND: CommonBlock = CommonBlock([0; _]);

fortran_statuses! {
    MPI_F_STATUS_IGNORE: FIRST + 2;
    MPI_F_STATUSES_IGNORE: SECOND + 0;
    MPI_F08_STATUS_IGNORE: FIRST + 2;
    MPI_F08_STATUSES_IGNORE: SECOND + 0;
}
