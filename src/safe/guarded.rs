//! The one way from the safe API into the untyped layer. No unwind comes back through it.
//!
//! The field is private to this module, so a method elsewhere cannot start an operation unguarded.

use std::fmt;

use crate::Group;
use crate::comm::Comm;
use crate::progress::{AbortOnPanic, Runtime};
use crate::window::{Flavor, Window};

/// An untyped window or communicator.
pub(super) struct Guarded<T>(T);

impl<T> Guarded<T>
where
    Self: AbortOnPanic,
{
    pub fn new(raw: T) -> Self {
        Self(raw)
    }

    /// Runs `call`, and ends the job if it unwinds. The buffers of an operation that it starts are
    /// declared outside it.
    #[inline(always)]
    pub fn call<R>(&self, call: impl FnOnce(&T) -> R) -> R {
        self.abort_on_panic(
            #[inline(always)]
            || call(&self.0),
        )
    }
}

impl AbortOnPanic for Guarded<Comm> {
    #[inline(always)]
    fn runtime(&self) -> &Runtime {
        self.0.runtime()
    }
}

impl AbortOnPanic for Guarded<Window> {
    #[inline(always)]
    fn runtime(&self) -> &Runtime {
        self.0.comm().runtime()
    }
}

impl Guarded<Comm> {
    pub fn group(&self) -> &Group {
        self.0.group()
    }
}

impl Guarded<Window> {
    pub fn group(&self) -> &Group {
        self.0.comm().group()
    }

    #[inline]
    pub fn base(&self) -> *mut u8 {
        self.0.base()
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.0.size()
    }

    pub fn flavor(&self) -> Flavor {
        self.0.flavor()
    }

    pub fn is_file(&self) -> bool {
        self.0.is_file()
    }

    pub fn is_on_device(&self) -> bool {
        self.0.is_on_device()
    }
}

impl fmt::Debug for Guarded<Comm> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
