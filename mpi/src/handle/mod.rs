//! Checked handles: a freed, null or foreign one gets the error class of its type.
//!
//! MPI forbids freeing an object while another call is passed its handle, so a lookup hands out a
//! plain reference for the length of the call. Whatever outlives the call, or waits while another
//! thread may legally free the object, takes a clone.
#![allow(unsafe_code)]

mod table;

use std::cell::RefCell;
use std::ffi::c_int;

pub use table::{Table, Vacancy};

use crate::abi::*;
use crate::environment;
use crate::error::{Error, Result, error};

/// The handle of a type of object.
pub trait Handle: Kind + Copy + Eq + From<usize> + Into<usize> + Send + 'static {
    type Object: Send + Sync;
    const NULL: Self;
    /// The error class of a bad handle.
    const CLASS: c_int;
    const NOUN: &str;

    fn table() -> &'static Table<Self::Object>;

    fn new(object: Self::Object) -> Result<Self> {
        let handle = Self::table().insert(Self::KIND, object);
        handle.map(Self::from).ok_or_else(Self::exhaustion)
    }

    #[cold]
    fn exhaustion() -> Error {
        error!(ERR_NO_MEM, "there are too many {}s; free some", Self::NOUN)
    }

    fn define(self, object: Self::Object) {
        Self::table().define(self.into(), object);
    }

    #[inline(always)]
    fn find<'call>(self) -> Option<&'call Self::Object> {
        // SAFETY: the program frees no object during a call that is passed its handle.
        unsafe { Self::table().get(self.into()) }
    }

    #[inline(always)]
    fn get<'call>(self) -> Result<&'call Self::Object> {
        self.find().ok_or_else(|| self.refusal())
    }

    /// As [`find`](Self::find), for a handle that was not passed to this call.
    fn peek<R>(self, look: impl FnOnce(&Self::Object) -> R) -> Option<R> {
        Self::table().peek(self.into(), look)
    }

    fn remove(self) -> Result<Self::Object> {
        Self::table().remove(self.into()).ok_or_else(|| self.refusal())
    }

    /// Removes every object that is not predefined.
    fn remove_all() -> impl Iterator<Item = Self::Object> {
        Self::table().handles().into_iter().filter_map(|handle| Self::table().remove(handle))
    }

    #[inline(always)]
    fn refusal(self) -> Error {
        refusal(self.into(), self == Self::NULL, Self::KIND, Self::CLASS, Self::NOUN)
    }
}

/// No table has this handle.
const REFUSED: usize = usize::MAX;

thread_local! {
    static REASON: RefCell<Option<Error>> = const { RefCell::new(None) };
}

/// A handle that makes this thread's next call fail with `reason`, but only if the call uses it.
pub fn refused<H: Handle>(reason: Error) -> H {
    REASON.set(Some(reason));
    REFUSED.into()
}

#[cold]
#[inline(never)]
fn refusal(handle: usize, null: bool, kind: u8, class: c_int, noun: &str) -> Error {
    let copy = |Error(it): &Error| Error::new(it.class, format_args!("{}", it.message));
    let predefined = |kind: Option<u8>| {
        HANDLE_NAMES.iter().find(|it| it.1 == handle && kind.is_none_or(|kind| it.0 == kind))
    };
    // Info objects and error handlers exist outside MPI_Init and MPI_Finalize too.
    if !matches!(class, ERR_INFO | ERR_ERRHANDLER)
        && let Err(error) = environment::runtime()
    {
        error
    } else if handle == REFUSED
        && let Some(reason) = REASON.with_borrow(|it| it.as_ref().map(copy))
    {
        reason
    } else if null {
        Error::new(class, format_args!("the {noun} is the null handle"))
    } else if let Some((.., name)) = predefined(Some(kind)) {
        Error::new(class, format_args!("Farside does not support {name} in this call"))
    } else if let Some((.., name)) = predefined(None) {
        Error::new(class, format_args!("{name} is not the handle of any {noun}"))
    } else if table::is_kind(handle, kind) {
        Error::new(class, format_args!("the {noun} {handle:#x} has been freed"))
    } else {
        Error::new(class, format_args!("{handle:#x} is not the handle of any {noun}"))
    }
}

/// Makes a handle type a [`Handle`], with a table of its own.
macro_rules! handle {
    ($handle:ty => $object:ty, $null:expr, $class:expr, $noun:literal) => {
        impl $crate::handle::Handle for $handle {
            type Object = $object;
            const NULL: Self = $null;
            const CLASS: std::ffi::c_int = $class;
            const NOUN: &str = $noun;

            #[inline(always)]
            fn table() -> &'static $crate::handle::Table<$object> {
                static TABLE: $crate::handle::Table<$object> = $crate::handle::Table::new();
                &TABLE
            }
        }
    };
}

pub(crate) use handle;

// No function makes one, so only the null handle exists.
handle!(Session => (), SESSION_NULL, ERR_SESSION, "session");

/// Whether a handle is its own integer.
const IS_INTEGER: bool = size_of::<Bits>() == size_of::<c_int>();

pub fn to_int(handle: impl Handle) -> c_int {
    if IS_INTEGER { handle.into() as c_int } else { table::shorten(handle.into()) }
}

/// An integer that names no live object gives a handle that every call refuses.
pub fn from_int<H: Handle>(integer: c_int) -> H {
    match integer.cast_unsigned() as usize {
        handle if IS_INTEGER || handle < PREDEFINED_SLOTS => handle.into(),
        _ => H::table().lengthen(integer).unwrap_or(0).into(),
    }
}
