//! Persistent requests: a way to start an operation, and the operation while it is active.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ffi::c_int;

use farside::raw;

use super::{Kind, Purpose, Started};
use crate::abi::*;
use crate::argument::{Integer, Out, array};
use crate::errhandler::Scope;
use crate::error::{Result, bail};
use crate::handle::Handle;

pub struct Persistent {
    start: UnsafeCell<Box<dyn FnMut() -> Result<raw::Request> + Send>>,
    active: UnsafeCell<Option<raw::Request>>,
}

// SAFETY: only starting and completing write to it, and MPI lets no other call use the request at that moment.
unsafe impl Sync for Persistent {}

impl Persistent {
    #[inline(always)]
    pub(super) fn active(&self) -> Option<&raw::Request> {
        // SAFETY: no caller keeps the reference across a start or a completion.
        unsafe { &*self.active.get() }.as_ref()
    }

    #[inline(always)]
    pub(super) fn deactivate(&self) -> Option<raw::Request> {
        // SAFETY: one thread completes a request, and has let go of what `active` gave it.
        unsafe { &mut *self.active.get() }.take()
    }
}

/// Gives the program an inactive request, each start of which calls `start`.
pub fn create(
    purpose: Purpose,
    scope: Scope,
    start: impl FnMut() -> Result<raw::Request> + Send + 'static,
    request: Out<Request>,
) -> Result {
    let persistent = Persistent { start: UnsafeCell::new(Box::new(start)), active: None.into() };
    Started::of(Kind::Persistent(persistent), purpose, scope).hand_over(request)
}

#[inline(always)]
fn activate(request: Request) -> Result {
    let started = request.get()?;
    let attempt = || match started.persistent() {
        Some(persistent) if persistent.active().is_none() => {
            if let Some(Kind::Staged(staged)) = started.kind.as_deref() {
                staged.innermost(|staging| staging.copy_in());
            }
            // SAFETY: one thread starts a request, and none waits for it meanwhile.
            unsafe { persistent.active.get().write(Some((*persistent.start.get())()?)) };
            Ok(())
        }
        Some(_) => {
            bail!(ERR_REQUEST, "{} is still active; wait for it first", started.purpose)
        }
        _ => bail!(ERR_REQUEST, "{} is not a persistent request", started.purpose),
    };
    attempt().map_err(|error| error.on(started.scope))
}

pub fn start(request: Out<Request>) -> Result {
    activate(request.get())
}

/// Starts them in their order, up to the first that fails.
pub unsafe fn startall(count: c_int, requests: *mut Request) -> Result {
    // SAFETY: the caller's promise.
    let requests = unsafe { array(requests, count.count("count")?, "requests") }?;
    requests.iter().copied().try_for_each(activate)
}
