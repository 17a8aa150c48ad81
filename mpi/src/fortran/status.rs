//! Statuses between C and Fortran. They have the same bytes in both, and in `mpi_f08`.

use std::ffi::c_int;

use crate::abi::Status;
use crate::error::{Result, ensure};

/// The common block of Fortran's `MPI_STATUS_IGNORE` and `MPI_STATUSES_IGNORE`, with the name and
/// the widest alignment that a compiler gives it. Only its address is used.
#[unsafe(export_name = "farside_ignore_")]
static mut IGNORED: CommonBlock = CommonBlock([[0; _]; 2]);

#[repr(C, align(64))]
struct CommonBlock([[c_int; size_of::<Status>() / size_of::<c_int>()]; 2]);

#[repr(transparent)]
struct Sentinel(*const Status);

// SAFETY: the address is compared, and never followed.
unsafe impl Sync for Sentinel {}

macro_rules! sentinels {
    ($($name:ident $index:literal)+) => {$(
        #[unsafe(no_mangle)]
        static $name: Sentinel = Sentinel((&raw const IGNORED).cast::<Status>().wrapping_add($index));
    )+};
}

sentinels!(MPI_F_STATUS_IGNORE 0 MPI_F_STATUSES_IGNORE 1 MPI_F08_STATUS_IGNORE 0 MPI_F08_STATUSES_IGNORE 1);

pub unsafe fn convert<A, B>(from: *const A, to: *mut B) -> Result {
    ensure!(
        !from.is_null() && !to.is_null(),
        ERR_ARG,
        "MPI_STATUS_IGNORE cannot be converted, and is not a place for a status"
    );
    // SAFETY: the caller's promise, and each form of a status is aligned like an `int`.
    unsafe { to.cast::<Status>().copy_from(from.cast(), 1) };
    Ok(())
}
