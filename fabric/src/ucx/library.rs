//! Loads UCX once, for the life of the process, and turns its status codes into errors.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fmt::Display;
use std::ops::Deref;
use std::sync::OnceLock;

use farside_ucx_sys as sys;

use crate::environment::set_defaults;
use crate::{Error, Result};

/// Variables that UCX reads as it is loaded. The user's values win.
const DEFAULTS: &[(&str, &str)] = &[
    // Otherwise UCX takes over SIGSEGV, SIGBUS, SIGFPE, SIGILL and SIGHUP.
    ("UCX_HANDLE_ERRORS", "none"),
    ("UCX_ERROR_SIGNALS", ""),
    ("UCX_DEBUG_SIGNO", "0"),
    // UCX logs to standard output, and takes a probe of an unreachable NIC for an error.
    ("UCX_LOG_LEVEL", "fatal"),
    // Otherwise UCX rewrites the code of `mmap` and `munmap` while other threads may run it.
    ("UCX_MEM_EVENTS", "n"),
    ("UCX_MEM_MMAP_HOOK_MODE", "none"),
    // A connection takes 256 operations by default, and more would wait for a second round trip.
    ("UCX_RC_TX_QUEUE_LEN", "640"),
    // Otherwise UCX starts a thread that waits for its monitoring daemon.
    ("UCX_VFS_ENABLE", "n"),
];

/// The loaded library.
pub(super) struct Ucp {
    functions: sys::Library,
    /// Major, minor and release.
    pub version: [u32; 3],
}

pub(super) fn load() -> Result<&'static Ucp> {
    static UCP: OnceLock<Result<Ucp>> = OnceLock::new();
    UCP.get_or_init(Ucp::load).as_ref().map_err(Clone::clone)
}

impl Ucp {
    fn load() -> Result<Self> {
        let oldest = [sys::UCP_API_MAJOR, sys::UCP_API_MINOR, 0];
        let unusable = |reason: &dyn Display| {
            Error::Unavailable(format!(
                "UCX cannot be loaded ({reason}); install {}.{} or later (libucx0 on Debian and \
                 Ubuntu, ucx elsewhere) or add its folder to LD_LIBRARY_PATH",
                oldest[0], oldest[1]
            ))
        };
        set_defaults(DEFAULTS);
        // SAFETY: the bindings are made from this library's headers, and its ABI only grows.
        let functions =
            unsafe { sys::Library::new("libucp.so.0") }.map_err(|error| unusable(&error))?;
        let [mut major, mut minor, mut release] = [0; 3];
        // SAFETY: the call only stores three numbers.
        unsafe { functions.ucp_get_version(&mut major, &mut minor, &mut release) };
        let version = [major, minor, release];
        if version < oldest {
            // UCX is not made to be unloaded.
            std::mem::forget(functions);
            return Err(unusable(&format_args!("this one is {major}.{minor}")));
        }
        Ok(Self { functions, version })
    }

    /// UCX's words for a status.
    pub fn describe(&self, status: sys::ucs_status_t) -> String {
        // SAFETY: the call takes any number, and returns a string in static memory.
        unsafe { CStr::from_ptr(self.ucs_status_string(status)) }.to_string_lossy().into_owned()
    }

    /// Turns the status of an attempt to do `action` into an error of the given `kind`.
    pub fn check(
        &self,
        status: sys::ucs_status_t,
        kind: fn(String) -> Error,
        action: impl Display,
    ) -> Result<()> {
        match status {
            sys::UCS_OK => Ok(()),
            _ => Err(kind(format!("UCX cannot {action}: {}", self.describe(status)))),
        }
    }
}

impl Deref for Ucp {
    type Target = sys::Library;

    fn deref(&self) -> &sys::Library {
        &self.functions
    }
}
