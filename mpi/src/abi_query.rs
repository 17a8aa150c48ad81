//! Questions about the ABI itself, and what a Fortran layer above the library tells it.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use crate::abi::*;
use crate::argument::{Out, array, fill};
use crate::error::{Result, ensure, error};
use crate::info::Entries;

static FORTRAN_INFO: OnceLock<Entries> = OnceLock::new();
/// The bytes of `.TRUE.` and `.FALSE.` for logicals of 1, 2, 4, 8 and 16 bytes.
static BOOLEANS: [OnceLock<[Vec<u8>; 2]>; 5] = [const { OnceLock::new() }; 5];

pub fn get_version(major: Out<c_int>, minor: Out<c_int>) -> Result {
    major.set(ABI_VERSION);
    minor.give(ABI_SUBVERSION)
}

pub fn get_info(info: Out<Info>) -> Result {
    let sizes = [
        ("mpi_aint_size", size_of::<Aint>()),
        ("mpi_count_size", size_of::<Count>()),
        ("mpi_offset_size", size_of::<i64>()),
    ];
    info.give(Info::of(sizes.map(|(key, size)| (key, size.to_string())))?)
}

pub fn get_fortran_info(info: Out<Info>) -> Result {
    info.give(FORTRAN_INFO.get().cloned().map_or(Ok(INFO_NULL), Info::of)?)
}

pub fn set_fortran_info(info: Info) -> Result {
    FORTRAN_INFO
        .set(info.entries()?.clone())
        .map_err(|_| error!(ERR_ABI, "the Fortran info is already set"))
}

fn booleans(size: c_int) -> Result<&'static OnceLock<[Vec<u8>; 2]>> {
    ensure!(
        matches!(size, 1 | 2 | 4 | 8 | 16),
        ERR_ARG,
        "logical_size is {size}, but must be 1, 2, 4, 8 or 16"
    );
    Ok(&BOOLEANS[size.ilog2() as usize])
}

pub unsafe fn get_fortran_booleans(
    size: c_int,
    truth: *mut c_void,
    falsehood: *mut c_void,
    is_set: Out<c_int>,
) -> Result {
    let known = booleans(size)?.get();
    for (variable, bytes) in [truth, falsehood].into_iter().zip(known.into_iter().flatten()) {
        // SAFETY: the caller's promise.
        unsafe { fill(variable.cast(), size, bytes, "a logical") }?;
    }
    is_set.give(known.is_some())
}

pub unsafe fn set_fortran_booleans(
    size: c_int,
    truth: *mut c_void,
    falsehood: *mut c_void,
) -> Result {
    let known = booleans(size)?;
    let bytes = |variable: *mut c_void| {
        // SAFETY: the caller's promise.
        unsafe { array(variable.cast::<u8>(), size as usize, "a logical") }.map(Vec::from)
    };
    known
        .set([bytes(truth)?, bytes(falsehood)?])
        .map_err(|_| error!(ERR_ABI, "the logicals of {size} bytes are already set"))
}
