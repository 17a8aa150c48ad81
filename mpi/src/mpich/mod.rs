//! The functions that only MPICH's ABI has.
#![allow(unsafe_code)]

pub mod removed;

use std::ffi::{c_int, c_void};

use farside::raw;

use crate::abi::*;
use crate::argument::Out;
use crate::error::{Result, bail};

/// `MPI_COMM_DUP_FN` and its kin, which here are a function.
pub fn copy_attribute(
    _object: Comm,
    _key: c_int,
    _state: *mut c_void,
    value: *mut c_void,
    copy: Out<*mut c_void>,
    flag: Out<c_int>,
) -> Result {
    copy.set(value);
    flag.give(true)
}

/// Whether buffers may be in the memory of a `vendor`'s GPUs, if that is one of the constants.
fn takes_memory_of(vendor: c_int) -> Option<bool> {
    let name = match vendor {
        X_GPU_SUPPORT_CUDA => "cuda",
        X_GPU_SUPPORT_HIP => "rocm",
        X_GPU_SUPPORT_ZE => "level_zero",
        _ => return None,
    };
    Some(raw::alloc_kinds().split(',').any(|kind| kind == name))
}

pub fn supports<const VENDOR: c_int>() -> c_int {
    (takes_memory_of(VENDOR) == Some(true)).into()
}

pub fn query_gpu(vendor: c_int, is_supported: Out<c_int>) -> Result {
    match takes_memory_of(vendor) {
        Some(answer) => is_supported.give(answer),
        None => bail!(ERR_ARG, "gpu_type is {vendor}, but must be an MPIX_GPU_SUPPORT_ constant"),
    }
}
