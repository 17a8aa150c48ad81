//! cuFile and hipFile, which differ only in the names of their functions.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;

use super::FileCopy;
use crate::{Error, Result};

const HANDLE_TYPE_OPAQUE_FD: c_int = 1;

/// `CUfileDescr_t`. The descriptor is the first half of a union with a pointer.
#[repr(C)]
struct Description {
    kind: c_int,
    padding: c_int,
    descriptor: [c_int; 2],
    operations: *const c_void,
}

/// `CUfileError_t`.
#[repr(C)]
struct Status {
    error: c_int,
    driver_error: c_int,
}

type Move = unsafe extern "C" fn(*mut c_void, *mut c_void, usize, i64, i64) -> isize;

struct Functions {
    register: unsafe extern "C" fn(*mut *mut c_void, *mut Description) -> Status,
    deregister: unsafe extern "C" fn(*mut c_void),
    read: Move,
    write: Move,
}

/// A library for storage, which is loaded when it is first used.
pub(super) struct Files {
    /// What its functions begin with.
    name: &'static str,
    library: &'static str,
    functions: OnceLock<Result<Functions>>,
}

impl Files {
    pub const fn new(name: &'static str, library: &'static str) -> Self {
        Self { name, library, functions: OnceLock::new() }
    }

    fn functions(&self) -> Result<&Functions> {
        // SAFETY: the types are those of `cufile.h` and `hipfile.h`, and the library stays loaded.
        let load = || unsafe {
            let library = Box::leak(Box::new(Library::new(self.library)?));
            let symbol = |name: &str| format!("{}{name}", self.name).into_bytes();
            Ok(Functions {
                register: *library.get(&symbol("HandleRegister"))?,
                deregister: *library.get(&symbol("HandleDeregister"))?,
                read: *library.get(&symbol("Read"))?,
                write: *library.get(&symbol("Write"))?,
            })
        };
        let missing = |cause: libloading::Error| Error::Unavailable(cause.to_string());
        self.functions.get_or_init(|| load().map_err(missing)).as_ref().map_err(Clone::clone)
    }

    /// Its name, if it can be loaded.
    pub fn name(&self) -> Result<&'static str> {
        self.functions().map(|_| self.name)
    }

    /// # Safety
    /// The memory may be read or written, and its device is the calling thread's.
    pub unsafe fn copy(&self, copy: FileCopy<'_>) -> Result<()> {
        let FileCopy { file, offset, address, len, writes } = copy;
        let (functions, name) = (self.functions()?, self.name);
        let failed = |what: String| Err(Error::Unavailable(format!("{name} {what}")));
        let mut description = Description {
            kind: HANDLE_TYPE_OPAQUE_FD,
            padding: 0,
            descriptor: [file.as_raw_fd(), 0],
            operations: ptr::null(),
        };
        let mut handle = ptr::null_mut();
        // SAFETY: both are valid for the call, which starts the library's driver if need be.
        let Status { error, driver_error } =
            unsafe { (functions.register)(&mut handle, &mut description) };
        if error != 0 {
            return failed(format!("refuses the file with error {error}/{driver_error}"));
        }
        let step = if writes { functions.write } else { functions.read };
        let (base, mut done, mut moved) = (ptr::without_provenance_mut(address), 0, 1);
        while done < len && moved > 0 {
            let at = offset as i64 + done as i64;
            // SAFETY: the bytes are the caller's, and the handle is registered.
            moved = unsafe { step(handle, base, len - done, at, done as i64) };
            done += moved.max(0) as usize;
        }
        // SAFETY: the handle is registered, and its transfers have returned.
        unsafe { (functions.deregister)(handle) };
        if done < len { failed(format!("returned {moved} after {done} bytes")) } else { Ok(()) }
    }
}
