//! The one error type of the library.

use std::fmt;

/// The result of a call into Farside.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of an [`Error`]. Each is one of MPI's error classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorClass {
    /// An argument that no other class describes.
    Argument,
    /// An assertion that the call does not take.
    Assert,
    /// A pointer that Farside did not allocate, or that is not attached.
    Base,
    /// A buffer that cannot be used.
    Buffer,
    /// A communicator that cannot be used here.
    Communicator,
    /// A count that is negative or too large.
    Count,
    /// A displacement or displacement unit that cannot be used.
    Displacement,
    /// A group that cannot be used here.
    Group,
    /// A hint with a value that cannot be used.
    InfoValue,
    /// A fault in Farside itself.
    Internal,
    /// A file could not be opened, read or written.
    Io,
    /// Memory could not be allocated, mapped or registered.
    NoMemory,
    /// A disk is full.
    NoSpace,
    /// An operation that does not fit its type.
    Op,
    /// The job could not start, or a setting has a bad value.
    Other,
    /// A peer can no longer be reached.
    PeerLost,
    /// A rank that the group does not have.
    Rank,
    /// Memory that cannot be attached to a dynamic window.
    RmaAttach,
    /// A call that this flavour of window does not offer.
    RmaFlavor,
    /// An access outside the window or outside attached memory.
    RmaRange,
    /// Memory that cannot be shared.
    RmaShared,
    /// A call that the current epoch does not allow.
    RmaSync,
    /// A root that the communicator does not have.
    Root,
    /// A size that cannot be used.
    Size,
    /// A tag that cannot be used.
    Tag,
    /// More data than the receiving side describes.
    Truncate,
    /// A datatype that cannot be built, or cannot be used here.
    Type,
    /// Something that this build or this machine does not offer.
    Unsupported,
}

/// A failure, with a message that gives the values involved.
///
/// A call that is refused for its arguments or its epoch has changed no byte.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<(ErrorClass, String)>);

impl Error {
    /// An error of `class` that displays as `message`.
    #[cold]
    pub fn new(class: ErrorClass, message: impl Into<String>) -> Self {
        let message = message.into();
        crate::stack::note_error(&message);
        Self(Box::new((class, message)))
    }

    /// What kind of failure this is.
    pub fn class(&self) -> ErrorClass {
        self.0.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl std::error::Error for Error {}

#[doc(hidden)]
impl From<farside_fabric::Error> for Error {
    fn from(error: farside_fabric::Error) -> Self {
        use farside_fabric::Error as Fabric;
        let class = match error {
            Fabric::Memory(_) => ErrorClass::NoMemory,
            Fabric::Link(_) => ErrorClass::PeerLost,
            Fabric::Violation(_) => ErrorClass::Internal,
            _ => ErrorClass::Other,
        };
        Self::new(class, error.to_string())
    }
}

impl From<farside_datatype::Error> for Error {
    fn from(error: farside_datatype::Error) -> Self {
        use farside_datatype::Error as Datatype;
        let class = match error {
            Datatype::Negative { .. } => ErrorClass::Count,
            Datatype::Argument(_) => ErrorClass::Argument,
            _ => ErrorClass::Type,
        };
        Self::new(class, error.to_string())
    }
}

/// Builds an [`Error`] from a class name and a format string.
macro_rules! error {
    ($class:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorClass::$class, format!($($message)+))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $class:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::error!($class, $($message)+));
        }
    };
}

pub(crate) use {ensure, error};
