//! Loads libfabric once, for the life of the process, and calls into its objects.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::ptr::NonNull;
use std::sync::OnceLock;

use farside_libfabric_sys::{Library, fid};

use crate::{Error, Result};

/// The interface that is asked for. It adds only flags to the structures of the bindings' 1.17. Under an
/// older one, `efa` leaves RDMA off on its first two generations of NICs (`efa_rdm_util.c`), and may not
/// call CUDA.
pub(super) const INTERFACE: (u32, u32) = (1, 18);

pub(super) fn load() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
    let library = LIBRARY.get_or_init(|| {
        crate::environment::set_defaults(super::settings::DEFAULTS);
        // SAFETY: the bindings are made from this library's headers, and its ABI only grows.
        unsafe { Library::new("libfabric.so.1") }.map_err(|error| {
            Error::Unavailable(format!(
                "libfabric cannot be loaded ({error}); install it (libfabric1 on Debian and \
                 Ubuntu, libfabric elsewhere) or add its folder to LD_LIBRARY_PATH"
            ))
        })
    });
    library.as_ref().map_err(Clone::clone)
}

pub(super) fn version(library: &Library) -> (u32, u32) {
    // SAFETY: the call takes nothing and has no precondition.
    let version = unsafe { library.fi_version() };
    (version >> 16, version & 0xffff)
}

/// The words for an error number of either sign.
pub(super) fn describe(code: c_int) -> String {
    match load() {
        // SAFETY: `fi_strerror` takes any number and returns a static string.
        Ok(library) => unsafe { text(library.fi_strerror(code.saturating_abs())) },
        Err(_) => format!("error {code}"),
    }
}

/// Turns the status of the libfabric call `name` into a result.
pub(super) fn check(name: &str, status: c_int) -> Result<()> {
    match status {
        0.. => Ok(()),
        _ => Err(Error::Link(format!("{name}: {}", describe(status)))),
    }
}

/// Copies a C string. A null pointer gives an empty one.
///
/// # Safety
/// `string` is null or ends in a zero byte.
pub(super) unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for the terminator.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

/// `call!(ep, msg.inject(a, b))` is C's `ep->msg->inject(ep, a, b)`: what the inline functions of
/// libfabric's headers do. An operation that the provider leaves out gives `-ENOSYS`.
macro_rules! call {
    ($object:expr, $table:ident . $operation:ident ($($argument:expr),* $(,)?)) => {{
        let object = $object;
        match (*(*object).$table).$operation {
            Some(operation) => operation(object.cast(), $($argument),*),
            None => -libc::ENOSYS as _,
        }
    }};
}
pub(super) use call;

/// An open object of libfabric's, which starts with a `fid`. Dropping it closes it.
pub(super) struct Object<T>(NonNull<T>);

impl<T> Object<T> {
    /// Takes the object that the call `name` stores through its argument.
    ///
    /// # Safety
    /// If `open` succeeds, it has stored a new object that starts with a `fid`.
    pub unsafe fn open(name: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self> {
        let mut object = std::ptr::null_mut();
        check(name, open(&raw mut object))?;
        let object = NonNull::new(object).map(Self);
        object.ok_or_else(|| Error::Link(format!("{name} returned nothing")))
    }

    pub fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }

    pub fn fid(&self) -> *mut fid {
        self.raw().cast()
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and only this value owns it.
        let status = unsafe { call!(self.fid(), ops.close()) };
        if let Err(error) = check("fi_close", status) {
            tracing::debug!(%error, object = std::any::type_name::<T>());
        }
    }
}
