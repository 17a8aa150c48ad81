//! Statuses between C and Fortran. They have the same bytes in both, and in `mpi_f08`.

use crate::abi::Status;
use crate::argument::is_given;
use crate::error::{Result, ensure};

pub unsafe fn convert<A, B>(from: *const A, to: *mut B) -> Result {
    ensure!(
        is_given(from) && is_given(to),
        ERR_ARG,
        "MPI_STATUS_IGNORE cannot be converted, and is not a place for a status"
    );
    // SAFETY: the caller's promise, and each form of a status is aligned like an `int`.
    unsafe { to.cast::<Status>().copy_from(from.cast(), 1) };
    Ok(())
}
