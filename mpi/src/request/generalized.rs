//! Requests that any thread completes by a call: the program's generalized requests, and the library's promises.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, OnceLock};

use farside::raw;

use super::{Kind, Purpose, Started, Vacancies};
use crate::abi::*;
use crate::argument::Out;
use crate::errhandler::Scope;
use crate::error::{Error, Result, bail, ensure, error};
use crate::handle::Handle;
use crate::{environment, status};

type Query = unsafe extern "C" fn(*mut c_void, *mut Status) -> c_int;
type Free = unsafe extern "C" fn(*mut c_void) -> c_int;
type Cancel = unsafe extern "C" fn(*mut c_void, c_int) -> c_int;

/// What has happened to a generalized request. Whichever comes second disposes of it.
const COMPLETED: u8 = 1;
const FREED: u8 = 2;

/// A null callback does nothing.
pub struct Generalized {
    query: Option<Query>,
    free: Option<Free>,
    cancel: Option<Cancel>,
    state: usize,
    events: AtomicU8,
}

impl Generalized {
    pub(super) fn is_complete(&self) -> bool {
        self.events.load(Acquire) & COMPLETED != 0
    }

    /// Whether it is complete. If not, the program's copies of the handle stay valid for [`complete`].
    pub(super) fn abandon(&self) -> bool {
        self.events.fetch_or(FREED, AcqRel) & COMPLETED != 0
    }

    fn call<F>(
        &self,
        name: &str,
        of: Option<F>,
        call: impl FnOnce(F, *mut c_void) -> c_int,
    ) -> Result {
        match of.map(|function| call(function, ptr::with_exposed_provenance_mut(self.state))) {
            None | Some(SUCCESS) => Ok(()),
            Some(code) => Err(Error::new(
                code,
                format_args!("the {name} function of a generalized request returned {code}"),
            )),
        }
    }

    pub(super) fn query(&self, status: Option<Out<Status>>) -> Result {
        // SAFETY: a status is all integers.
        let mut answer: Status = unsafe { std::mem::zeroed() };
        answer.set(status::EMPTY);
        // SAFETY: the program gave the function and the state for this purpose.
        let outcome =
            self.call("query", self.query, |query, state| unsafe { query(state, &mut answer) });
        status::report(status, answer.get());
        outcome
    }

    pub(super) fn cancel(&self) -> Result {
        let is_complete = self.is_complete().into();
        // SAFETY: the program gave the function and the state for this purpose.
        self.call("cancel", self.cancel, |cancel, state| unsafe { cancel(state, is_complete) })
    }

    pub(super) fn free(&self) -> Result {
        // SAFETY: the program gave the function and the state for this purpose.
        self.call("free", self.free, |free, state| unsafe { free(state) })
    }
}

pub fn start(
    query: Option<Query>,
    free: Option<Free>,
    cancel: Option<Cancel>,
    state: *mut c_void,
    request: Out<Request>,
) -> Result {
    environment::runtime()?;
    let (state, events) = (state.expose_provenance(), AtomicU8::new(0));
    let kind = Kind::Generalized(Arc::new(Generalized { query, free, cancel, state, events }));
    Started::of(kind, Purpose::Generalized, Scope::Process).hand_over(request)
}

pub fn complete(request: Request) -> Result {
    let (runtime, started) = (environment::runtime()?, request.get()?);
    // A thread that waits for the request frees it as soon as it is complete.
    let generalized = match started.kind.as_deref() {
        Some(Kind::Generalized(generalized)) => Arc::clone(generalized),
        _ => bail!(ERR_REQUEST, "{} is not a generalized request", started.purpose),
    };
    let before = generalized.events.fetch_or(COMPLETED, AcqRel);
    ensure!(before & COMPLETED == 0, ERR_REQUEST, "the generalized request is already complete");
    runtime.wake_waiters();
    match before {
        FREED => Vacancies::with(|vacancies| vacancies.vacate(request, |_| generalized.free())),
        _ => Ok(()),
    }
}

/// The bytes that a promised operation has moved, or why it has failed.
#[derive(Default)]
pub struct Outcome(OnceLock<Result<usize>>);

impl Outcome {
    pub(super) fn is_known(&self) -> bool {
        self.0.get().is_some()
    }

    pub(super) fn report(&self, status: Option<Out<Status>>) -> Result {
        let outcome = self.0.get().expect("only a complete request reports");
        let bytes = *outcome.as_ref().unwrap_or(&0);
        status::report(status, raw::Status { bytes, ..status::EMPTY });
        let Err(Error(failure)) = outcome else { return Ok(()) };
        Err(Error::new(failure.class, format_args!("{}", failure.message)))
    }
}

/// The duty to complete a request, from any thread. Dropping it fails the request, so that no wait is for ever.
pub struct Promise(Arc<Outcome>);

impl Promise {
    /// Gives the program a `request`, whose failure goes to the handler of `scope`. Cancelling it does nothing.
    pub fn new(purpose: Purpose, scope: Scope, request: Out<Request>) -> Result<Self> {
        let outcome = Arc::default();
        Started::of(Kind::Promised(Arc::clone(&outcome)), purpose, scope).hand_over(request)?;
        Ok(Self(outcome))
    }

    /// Completes the request with the bytes for its status, or with an error.
    pub fn keep(self, outcome: Result<usize>) {
        _ = self.0.0.set(outcome);
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        self.0.0.get_or_init(|| Err(error!(ERR_INTERN, "the operation ended without a result")));
        _ = environment::runtime().map(raw::Runtime::wake_waiters);
    }
}
