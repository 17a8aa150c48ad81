//! Why a call on a file has failed.

use std::{fmt, io};

use farside::ErrorClass;

/// The result of a call on a file.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// The kind of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A system call has failed with this `errno`, here or on the rank that the message names.
    System(i32),
    /// A failure of the kind that other calls into Farside have too.
    General(ErrorClass),
    /// Access modes that contradict each other.
    Mode,
    /// A read of a file that is open only for writing.
    WriteOnly,
    /// A change to a file that is open only for reading.
    ReadOnly,
    /// An argument that must be the same on every rank, and is not.
    NotSame,
}

/// A failure, with a message that gives the values involved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// What kind of failure it is.
    pub cause: Cause,
    /// What the user is told.
    pub message: String,
}

impl Error {
    /// That of a system call which was to do `what`.
    pub(crate) fn system(errno: i32, what: fmt::Arguments) -> Self {
        let message = format!("{what}: {}", io::Error::from_raw_os_error(errno));
        Self { cause: Cause::System(errno), message }
    }

    /// The number that tells other ranks of it: its `errno`, or else -1.
    pub(crate) fn number(&self) -> i32 {
        if let Cause::System(errno) = self.cause { errno } else { -1 }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<farside::Error> for Error {
    fn from(error: farside::Error) -> Self {
        Self { cause: Cause::General(error.class()), message: error.to_string() }
    }
}

/// Builds an [`Error`] from a cause and a format string.
macro_rules! error {
    ($cause:ident $(($class:ident))?, $($message:tt)+) => {
        $crate::Error {
            cause: $crate::Cause::$cause $((farside::ErrorClass::$class))?,
            message: format!($($message)+),
        }
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            return Err($crate::error::error!($($error)+));
        }
    };
}

pub(crate) use {ensure, error};
