//! The one way from the safe API into the untyped layer. No unwind comes back through it.
//!
//! The field is private to this module, so a method elsewhere cannot start an operation unguarded.

use std::fmt;

use crate::comm::Comm;
use crate::names::Object;
use crate::profile::Call;
use crate::progress::{AbortOnPanic, Runtime};
use crate::window::{Flavor, Window};
use crate::{Error, Group, Result};

/// An untyped window or communicator.
pub(super) struct Guarded<T>(T);

/// What can be guarded.
pub(super) trait Untyped {
    fn runtime(&self) -> &Runtime;
    fn object(&self) -> Object;
}

impl Untyped for Comm {
    #[inline(always)]
    fn runtime(&self) -> &Runtime {
        self.runtime()
    }

    fn object(&self) -> Object {
        self.object()
    }
}

impl Untyped for Window {
    #[inline(always)]
    fn runtime(&self) -> &Runtime {
        self.comm().runtime()
    }

    fn object(&self) -> Object {
        self.object()
    }
}

impl<T: Untyped> Guarded<T> {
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

    /// As [`call`](Self::call), with this object's name in an error. It is for operations and flushes, which the
    /// window times itself, away from their fast paths.
    #[inline(always)]
    pub fn attempt<R>(&self, call: impl FnOnce(&T) -> Result<R>) -> Result<R> {
        self.call(call).map_err(|error| self.blame(error))
    }

    /// The same for any other call, which reports know by `name`.
    #[inline(always)]
    pub fn timed<R>(&self, name: &'static str, call: impl FnOnce(&T) -> Result<R>) -> Result<R> {
        let _call = self.time(name);
        self.attempt(call)
    }

    #[inline(always)]
    pub fn time(&self, name: &'static str) -> Option<Call<'_>> {
        self.runtime().time(name, || Some(self.object()))
    }

    #[cold]
    #[inline(never)]
    pub fn blame(&self, error: Error) -> Error {
        match self.runtime().given_name(self.object()) {
            Some(name) => Error::new(error.class(), format!("on {name}: {error}")),
            None => error,
        }
    }

    pub fn object(&self) -> Object {
        self.0.object()
    }

    pub fn label(&self) -> String {
        self.runtime().node().names.label(self.object())
    }

    pub fn set_name(&self, name: &str) {
        self.runtime().set_name(self.object(), name);
    }
}

impl<T: Untyped> AbortOnPanic for Guarded<T> {
    #[inline(always)]
    fn runtime(&self) -> &Runtime {
        self.0.runtime()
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
