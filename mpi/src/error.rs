//! A failed call on its way to an error handler.
//!
//! An error is one pointer and is built out of line, so a check costs its caller one branch.

use std::any::Any;
use std::ffi::c_int;
use std::fmt;

use farside::ErrorClass;
use farside_io::Cause;

use crate::abi::*;
use crate::errhandler::Scope;
use crate::error_code;

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct Error(pub Box<Failure>);

#[derive(Debug)]
pub struct Failure {
    /// An error class, or a code that a callback of the program returned.
    pub class: c_int,
    pub message: String,
    /// Whose handler to call, where the function's arguments do not tell.
    pub scope: Option<Scope>,
}

impl Failure {
    /// The line that the program is shown about this failure of `subject`.
    pub fn describe(&self, subject: &str) -> String {
        format!("{subject}: {} ({})", self.message, error_code::name(self.class))
    }
}

impl Error {
    #[cold]
    #[inline(never)]
    pub fn new(class: c_int, message: fmt::Arguments) -> Self {
        Self(Box::new(Failure { class, message: message.to_string(), scope: None }))
    }

    #[cold]
    pub fn from_panic(panic: Box<dyn Any + Send>) -> Self {
        let text = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        error!(ERR_INTERN, "a fault in Farside: {}", text.unwrap_or("a panic without a message"))
    }

    /// Directs the error to the handler of `scope`.
    pub fn on(mut self, scope: Scope) -> Self {
        self.0.scope = Some(scope);
        self
    }
}

impl From<farside::Error> for Error {
    #[cold]
    #[inline(never)]
    fn from(error: farside::Error) -> Self {
        let class = match error.class() {
            ErrorClass::Argument => ERR_ARG,
            ErrorClass::Assert => ERR_ASSERT,
            ErrorClass::Base => ERR_BASE,
            ErrorClass::Buffer => ERR_BUFFER,
            ErrorClass::Communicator => ERR_COMM,
            ErrorClass::Count => ERR_COUNT,
            ErrorClass::Displacement => ERR_DISP,
            ErrorClass::Group => ERR_GROUP,
            ErrorClass::InfoValue => ERR_INFO_VALUE,
            ErrorClass::Internal => ERR_INTERN,
            ErrorClass::Io => ERR_IO,
            ErrorClass::NoMemory => ERR_NO_MEM,
            ErrorClass::NoSpace => ERR_NO_SPACE,
            ErrorClass::Op => ERR_OP,
            ErrorClass::PeerLost => ERR_PROC_ABORTED,
            ErrorClass::Rank => ERR_RANK,
            ErrorClass::RmaAttach => ERR_RMA_ATTACH,
            ErrorClass::RmaFlavor => ERR_RMA_FLAVOR,
            ErrorClass::RmaRange => ERR_RMA_RANGE,
            ErrorClass::RmaShared => ERR_RMA_SHARED,
            ErrorClass::RmaSync => ERR_RMA_SYNC,
            ErrorClass::Root => ERR_ROOT,
            ErrorClass::Size => ERR_SIZE,
            ErrorClass::Tag => ERR_TAG,
            ErrorClass::Truncate => ERR_TRUNCATE,
            ErrorClass::Type => ERR_TYPE,
            ErrorClass::Unsupported => ERR_UNSUPPORTED_OPERATION,
            _ => ERR_OTHER,
        };
        Self::new(class, format_args!("{error}"))
    }
}

impl From<farside_io::Error> for Error {
    #[cold]
    #[inline(never)]
    fn from(farside_io::Error { cause, message }: farside_io::Error) -> Self {
        let class = match cause {
            Cause::General(class) => return farside::Error::new(class, message).into(),
            Cause::Mode => ERR_AMODE,
            Cause::NotSame => ERR_NOT_SAME,
            Cause::ReadOnly | Cause::System(libc::EROFS) => ERR_READ_ONLY,
            Cause::WriteOnly | Cause::System(libc::EACCES | libc::EPERM) => ERR_ACCESS,
            Cause::System(libc::EBUSY | libc::ETXTBSY) => ERR_FILE_IN_USE,
            Cause::System(libc::EDQUOT) => ERR_QUOTA,
            Cause::System(libc::EEXIST) => ERR_FILE_EXISTS,
            Cause::System(libc::EISDIR | libc::ELOOP | libc::ENAMETOOLONG | libc::ENOTDIR) => {
                ERR_BAD_FILE
            }
            Cause::System(libc::ENOENT) => ERR_NO_SUCH_FILE,
            Cause::System(libc::ENOMEM) => ERR_NO_MEM,
            Cause::System(libc::ENOSPC) => ERR_NO_SPACE,
            Cause::System(_) => ERR_IO,
        };
        Self::new(class, format_args!("{message}"))
    }
}

/// Builds an [`Error`] from the name of a class and a format string.
macro_rules! error {
    ($class:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::abi::$class, format_args!($($message)+))
    };
}

/// Returns an [`Error`].
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error::error!($($error)+))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::error::bail!($($error)+);
        }
    };
}

pub(crate) use {bail, ensure, error};
