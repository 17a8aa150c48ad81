//! Requests, and every call that waits for them or tests them.
//!
//! The calls differ in how many requests they want (one, any, some or all) and in their [`Mode`].
#![allow(unsafe_code)]

pub mod generalized;
pub mod persistent;
pub mod staged;
mod vacancies;

use std::ffi::c_int;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;

use farside::raw::{self, Awaited, Cause};

use crate::abi::*;
use crate::argument::{Integer, Out, array, fill, is_given};
use crate::errhandler::Scope;
use crate::error::{Error, Result, ensure, error};
use crate::handle::{Handle, handle};
use crate::{environment, error_code, status};
use generalized::{Generalized, Outcome};
use persistent::Persistent;
use staged::Staged;
use vacancies::Vacancies;

/// What a request stands for. `farside run --timeout` prints it.
#[derive(Clone, Copy)]
pub enum Purpose {
    Send { to: c_int, tag: c_int },
    Receive { from: c_int, tag: c_int },
    OneSided,
    Collective,
    Flush,
    Generalized,
    File,
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Send { to, tag } => write!(f, "a send to rank {to} with tag {tag}"),
            Self::Receive { from, tag } => {
                let name = |noun, number: c_int| {
                    if number < 0 { format!("any {noun}") } else { format!("{noun} {number}") }
                };
                write!(f, "a receive from {} with {}", name("rank", from), name("tag", tag))
            }
            Self::OneSided => f.write_str("a one-sided operation"),
            Self::Collective => f.write_str("a nonblocking collective"),
            Self::Flush => f.write_str("the delivery of buffered sends"),
            Self::Generalized => f.write_str("a generalized request"),
            Self::File => f.write_str("an access to a file"),
        }
    }
}

/// An operation that has started, or a persistent one that can.
pub struct Started {
    pub request: raw::Request,
    kind: Option<Box<Kind>>,
    purpose: Purpose,
    scope: Scope,
}

/// What a request has beyond one operation of the runtime. The plain ones pay a test for null.
enum Kind {
    Persistent(Persistent),
    /// The send of a send-receive, which must complete too.
    Companion(raw::Request),
    Generalized(Arc<Generalized>),
    Promised(Arc<Outcome>),
    Staged(Staged),
}

impl Kind {
    #[inline]
    fn is_complete(&self) -> bool {
        match self {
            Self::Persistent(persistent) => {
                persistent.active().is_none_or(raw::Request::is_complete)
            }
            Self::Companion(send) => send.is_complete(),
            Self::Generalized(generalized) => generalized.is_complete(),
            Self::Promised(outcome) => outcome.is_known(),
            Self::Staged(staged) => staged.settle(),
        }
    }
}

impl fmt::Display for Started {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.purpose)?;
        self.scope.given_name().map_or(Ok(()), |name| write!(f, " on {name}"))
    }
}

handle!(Request => Started, REQUEST_NULL, ERR_REQUEST, "request");

impl Started {
    #[inline]
    pub fn new(request: raw::Request, purpose: Purpose, scope: Scope) -> Self {
        Self { request, kind: None, purpose, scope }
    }

    fn of(kind: Kind, purpose: Purpose, scope: Scope) -> Self {
        Self { request: raw::Request::DONE, kind: Some(Box::new(kind)), purpose, scope }
    }

    /// What a wait for it is put down to. The peer of a receive from any rank is known once that has succeeded.
    #[inline(never)]
    fn awaited(&self) -> Awaited {
        let rank = match self.purpose {
            Purpose::Receive { from: ANY_SOURCE, .. }
                if self.kind.is_none() && self.request.has_succeeded() =>
            {
                Some(self.request.status().source)
            }
            Purpose::Send { to: rank, .. } | Purpose::Receive { from: rank, .. } => {
                u32::try_from(rank).ok()
            }
            _ => None,
        };
        let of_message = if let Scope::Comm(comm) = self.scope {
            comm.peek(|it| it.comm.awaiting(rank))
        } else {
            None
        };
        let cause =
            if let Purpose::OneSided = self.purpose { Cause::Transfers } else { Cause::Peer };
        of_message.unwrap_or_else(|| Awaited { cause, object: self.scope.object(), peer: None })
    }

    /// Makes it complete only once `send` is too.
    #[inline]
    pub fn with_companion(self, send: raw::Request) -> Self {
        Self { kind: (!send.has_succeeded()).then(|| Box::new(Kind::Companion(send))), ..self }
    }

    #[inline(always)]
    fn persistent(&self) -> Option<&Persistent> {
        let kind = match self.kind.as_deref()? {
            Kind::Staged(staged) => staged.innermost(|_| {}).kind.as_deref()?,
            kind => kind,
        };
        if let Kind::Persistent(persistent) = kind { Some(persistent) } else { None }
    }

    #[inline(always)]
    fn is_active(&self) -> bool {
        self.persistent().is_none_or(|persistent| persistent.active().is_some())
    }

    /// An inactive request counts as complete.
    #[inline(always)]
    fn is_complete(&self) -> bool {
        self.request.is_complete() && self.kind.as_deref().is_none_or(Kind::is_complete)
    }

    /// Fills in the `status` of the complete operation, and returns how it ended. If it is the `last` time, a
    /// generalized request's free function follows.
    #[inline(always)]
    fn report(&self, status: Option<Out<Status>>, last: bool) -> Result {
        match &self.kind {
            None => self.report_on(&self.request, status),
            Some(kind) => self.report_by(kind, status, last),
        }
    }

    #[inline(never)]
    fn report_by(&self, kind: &Kind, status: Option<Out<Status>>, last: bool) -> Result {
        match kind {
            Kind::Persistent(persistent) => persistent
                .active()
                .map_or_else(|| report_nothing(status), |it| self.report_on(it, status)),
            Kind::Companion(send) if send.error().is_some() => self.report_on(send, status),
            Kind::Companion(_) => self.report_on(&self.request, status),
            Kind::Generalized(generalized) => {
                let answer = generalized.query(status);
                if last { generalized.free().and(answer) } else { answer }
            }
            Kind::Promised(outcome) => outcome.report(status).map_err(|error| error.on(self.scope)),
            Kind::Staged(staged) => staged.inner.report(status, last),
        }
    }

    /// If it is persistent, reports on its complete operation, and makes it inactive.
    #[inline(always)]
    fn rest(&self, status: Option<Out<Status>>) -> Option<Result> {
        Some(match self.persistent()?.deactivate() {
            Some(operation) => self.report_on(&operation, status),
            None => report_nothing(status),
        })
    }

    #[inline(always)]
    fn report_on(&self, request: &raw::Request, status: Option<Out<Status>>) -> Result {
        if let Some(error) = request.error() {
            status::report(status, status::EMPTY);
            return Err(Error::from(error.clone()).on(self.scope));
        }
        if status.is_some() {
            let outcome = match (self.purpose, request.status()) {
                (Purpose::Receive { from: PROC_NULL, .. }, _) => status::FROM_NOBODY,
                (Purpose::Receive { .. }, outcome) => outcome,
                (_, raw::Status { cancelled, .. }) => raw::Status { cancelled, ..status::EMPTY },
            };
            status::report(status, outcome);
        }
        Ok(())
    }

    /// Ends a blocking call.
    #[inline(always)]
    pub fn wait(self, status: Option<Out<Status>>) -> Result {
        Mode::Wait.until(&self, || self.is_complete())?;
        let outcome = self.report(status, true);
        self.dispose();
        outcome
    }

    /// Drops it. The compiler's own way is a call, also for a plain one.
    #[inline(always)]
    fn dispose(self) {
        #[inline(never)]
        fn discard(_: Option<Box<Kind>>) {}
        let Self { request, kind, .. } = self;
        drop(request);
        if kind.is_some() { discard(kind) } else { std::mem::forget(kind) }
    }

    /// Ends a nonblocking call.
    #[inline(always)]
    pub fn hand_over(self, request: Out<Request>) -> Result {
        // Were anything left to drop on a panic, all of it would be built on the stack first.
        let started = ManuallyDrop::new(self);
        let make = move || ManuallyDrop::into_inner(started);
        request.give(Vacancies::with(
            #[inline(always)]
            |vacancies| vacancies.fill(make),
        )?)
    }
}

/// Reports on a request that is null or inactive.
fn report_nothing(status: Option<Out<Status>>) -> Result {
    status::report_error(status, SUCCESS);
    status::report(status, status::EMPTY);
    Ok(())
}

/// Reports on a complete request that is not persistent, and frees it.
#[inline(always)]
fn retire(request: Out<Request>, status: Option<Out<Status>>, vacancies: &Vacancies) -> Result {
    vacancies.vacate(
        request.update(|request| std::mem::replace(request, REQUEST_NULL)),
        #[inline(always)]
        |started| started.report(status, true),
    )
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// Blocks, and frees what has completed.
    Wait,
    /// Makes progress once, and frees what has completed.
    Test,
    /// Makes progress once, and frees nothing.
    Peek,
}

impl Mode {
    /// Makes progress, and tells whether `done` holds. `awaited` is one of the operations that it looks at.
    #[inline(always)]
    fn until(self, awaited: &Started, done: impl Fn() -> bool) -> Result<bool> {
        let runtime = environment::runtime()?;
        let progress = match self {
            Self::Wait => {
                let wait = runtime.time_wait(|| awaited.awaited());
                let outcome = runtime.wait_for_requests(awaited, done);
                wait.into_iter().for_each(|wait| wait.blame(awaited.awaited().peer));
                outcome.map(|()| true)
            }
            Self::Test | Self::Peek => runtime.progress().map(|()| done()),
        };
        progress.map_err(|error| Error::from(error).on(awaited.scope))
    }
}

/// The program's array of requests, each of them null or live.
struct Requests {
    first: *mut Request,
    length: usize,
    mode: Mode,
    /// All outside these were null or complete when the call began.
    pending: Range<usize>,
}

impl Requests {
    /// # Safety
    /// `first` is an array of `count` requests, which is writable unless `mode` is `Peek`.
    unsafe fn new(count: c_int, first: *const Request, mode: Mode) -> Result<Self> {
        // SAFETY: the condition above.
        let handles = unsafe { array(first, count.count("count")?, "requests") }?;
        let mut pending = handles.len()..0;
        for (index, &handle) in handles.iter().enumerate() {
            if handle != REQUEST_NULL && !handle.get()?.is_complete() {
                pending = pending.start.min(index)..index + 1;
            }
        }
        let first = if handles.is_empty() { handles.as_ptr() } else { first };
        Ok(Self { first: first.cast_mut(), length: handles.len(), mode, pending })
    }

    fn handles(&self) -> &[Request] {
        // SAFETY: the constructor's condition.
        unsafe { std::slice::from_raw_parts(self.first, self.length) }
    }

    fn active(&self) -> impl Iterator<Item = (usize, &Started)> {
        self.handles()
            .iter()
            .enumerate()
            .filter_map(|(index, handle)| Some((index, handle.find().filter(|it| it.is_active())?)))
    }

    fn complete(&self) -> impl Iterator<Item = usize> {
        self.active().filter(|(_, started)| started.is_complete()).map(|(index, _)| index)
    }

    /// Whether one has completed, or `None` if none is active.
    fn await_one(&self) -> Result<Option<bool>> {
        let Some((_, first)) = self.active().next() else { return Ok(None) };
        let is_timed = environment::is_timed() && self.mode == Mode::Wait;
        let any = || Awaited { peer: None, ..first.awaited() };
        let wait = if is_timed { environment::runtime()?.time_wait(any) } else { None };
        let is_ready = self.mode.until(first, || self.complete().next().is_some())?;
        let winner = || self.active().find(|(_, started)| started.is_complete())?.1.awaited().peer;
        wait.into_iter().for_each(|wait| wait.blame(winner()));
        Ok(Some(is_ready))
    }

    /// Reports on the null or complete request at `index`, and frees it if the mode says so.
    #[inline(always)]
    fn finish(
        &mut self,
        index: usize,
        status: Option<Out<Status>>,
        vacancies: &Vacancies,
    ) -> Result {
        match self.handles()[index] {
            REQUEST_NULL => report_nothing(status),
            handle if self.mode == Mode::Peek => handle.get()?.report(status, false),
            handle => {
                if let Some(outcome) = handle.get()?.rest(status) {
                    return outcome;
                }
                // SAFETY: the constructor's condition, and the index was just used.
                retire(unsafe { Out::new(self.first.add(index), "requests") }?, status, vacancies)
            }
        }
    }

    /// Finishes the requests at `indices`. If any has failed, every status gets its error code.
    unsafe fn finish_each(
        &mut self,
        indices: impl ExactSizeIterator<Item = usize>,
        statuses: *mut Status,
    ) -> Result {
        let status = |place| {
            // SAFETY: the caller's promise: there is a status for each, unless they are ignored.
            is_given(statuses).then(|| unsafe { Out::optional(statuses.add(place)) }).flatten()
        };
        let (count, mut failures) = (indices.len(), Vec::new());
        Vacancies::with(|vacancies| {
            for (place, index) in indices.enumerate() {
                if let Err(error) = self.finish(index, status(place), vacancies) {
                    failures.push((place, index, error.0));
                }
            }
        });
        let Some((_, index, first)) = failures.first() else { return Ok(()) };
        (0..count).for_each(|place| status::report_error(status(place), SUCCESS));
        for (place, index, failure) in &failures {
            let text = failure.describe(&format!("request {index}"));
            status::report_error(status(*place), error_code::record(failure.class, text));
        }
        let summary = first.describe(&format!("request {index}"));
        Err(error!(ERR_IN_STATUS, "{summary}").on(first.scope.unwrap_or(Scope::Process)))
    }

    /// Finishes the first complete request. If none is active, there is nothing to wait for.
    fn any(
        mut self,
        index: Option<Out<c_int>>,
        flag: Option<Out<c_int>>,
        status: Option<Out<Status>>,
    ) -> Result {
        let ready = self.await_one()?;
        let found = self.complete().next().filter(|_| ready == Some(true));
        index.inspect(|index| index.set(found.map_or(UNDEFINED, |found| found as c_int)));
        flag.inspect(|flag| flag.set(ready.unwrap_or(true).into()));
        if ready.is_none() {
            return report_nothing(status);
        }
        found.map_or(Ok(()), |found| Vacancies::with(|it| self.finish(found, status, it)))
    }

    unsafe fn some(
        mut self,
        count: Out<c_int>,
        indices: *mut c_int,
        statuses: *mut Status,
    ) -> Result {
        if self.await_one()?.is_none() {
            return count.give(UNDEFINED);
        }
        let found: Vec<_> = self.complete().map(|index| index as c_int).collect();
        count.set(found.len() as c_int);
        // SAFETY: the caller's promise.
        unsafe {
            fill(indices, self.length as Count, &found, "indices")?;
            self.finish_each(found.iter().map(|&index| index as usize), statuses)
        }
    }

    unsafe fn all(mut self, flag: Option<Out<c_int>>, statuses: *mut Status) -> Result {
        let mut ready = true;
        let pending = self.handles().get(self.pending.clone()).unwrap_or_default();
        // Even if all are complete, the call makes progress once.
        let first =
            pending.first().and_then(|it| it.find()).or_else(|| Some(self.active().next()?.1));
        if let Some(first) = first {
            self.mode.until(first, || first.is_complete())?;
        }
        for started in pending.iter().filter_map(|it| it.find()).filter(|it| !it.is_complete()) {
            ready =
                self.mode == Mode::Wait && self.mode.until(started, || started.is_complete())?;
            if !ready {
                break;
            }
        }
        flag.inspect(|flag| flag.set(ready.into()));
        // SAFETY: the caller's promise.
        if ready { unsafe { self.finish_each(0..self.length, statuses) } } else { Ok(()) }
    }
}

/// Defines the calls of one mode on arrays. Those that do not wait have a flag.
macro_rules! completions {
    ($($mode:ident $array:ty, $any:ident $some:ident $all:ident $($flag:ident)?;)+) => {$(
        pub unsafe fn $any(count: c_int, requests: $array, index: Out<c_int>, $($flag: Out<c_int>,)? status: Option<Out<Status>>) -> Result {
            // SAFETY: the caller's promise.
            unsafe { Requests::new(count, requests, Mode::$mode) }?.any(Some(index), None $(.or(Some($flag)))?, status)
        }

        pub unsafe fn $some(count: c_int, requests: $array, found: Out<c_int>, indices: *mut c_int, statuses: *mut Status) -> Result {
            // SAFETY: the caller's promise.
            unsafe { Requests::new(count, requests, Mode::$mode)?.some(found, indices, statuses) }
        }

        pub unsafe fn $all(count: c_int, requests: $array, $($flag: Out<c_int>,)? statuses: *mut Status) -> Result {
            // SAFETY: the caller's promise.
            unsafe { Requests::new(count, requests, Mode::$mode)?.all(None $(.or(Some($flag)))?, statuses) }
        }
    )+};
}

completions! {
    Wait *mut Request, waitany waitsome waitall;
    Test *mut Request, testany testsome testall flag;
    Peek *const Request, get_status_any get_status_some get_status_all flag;
}

fn one(
    request: &mut Request,
    mode: Mode,
    flag: Option<Out<c_int>>,
    status: Option<Out<Status>>,
) -> Result {
    // SAFETY: it is an array of one.
    unsafe { Requests::new(1, std::ptr::from_mut(request), mode) }?.any(None, flag, status)
}

pub fn wait(request: Out<Request>, status: Option<Out<Status>>) -> Result {
    let Some(started) = request.get().find() else {
        return request.update(|request| one(request, Mode::Wait, None, status));
    };
    Mode::Wait.until(started, || started.is_complete())?;
    if let Some(outcome) = started.rest(status) {
        return outcome;
    }
    Vacancies::with(|vacancies| retire(request, status, vacancies))
}

pub fn test(request: Out<Request>, flag: Out<c_int>, status: Option<Out<Status>>) -> Result {
    request.update(|request| one(request, Mode::Test, Some(flag), status))
}

pub fn get_status(mut request: Request, flag: Out<c_int>, status: Option<Out<Status>>) -> Result {
    one(&mut request, Mode::Peek, Some(flag), status)
}

/// What has been matched, a send that is complete and a request that is inactive are not cancelled.
pub fn cancel(request: Out<Request>) -> Result {
    let started = request.get().get()?;
    ensure!(
        !matches!(started.purpose, Purpose::OneSided | Purpose::Collective),
        ERR_REQUEST,
        "{} cannot be cancelled",
        started.purpose
    );
    let runtime = environment::runtime()?;
    // A thread that waits for the request frees it as soon as it is cancelled.
    let (request, companion) = match started.kind.as_deref() {
        Some(Kind::Generalized(generalized)) => return Arc::clone(generalized).cancel(),
        Some(Kind::Persistent(persistent)) => (persistent.active().cloned(), None),
        Some(Kind::Companion(send)) => (Some(started.request.clone()), Some(send.clone())),
        Some(Kind::Promised(_) | Kind::Staged(_)) | None => (Some(started.request.clone()), None),
    };
    let Some(request) = request.filter(|request| !request.is_complete()) else { return Ok(()) };
    runtime.cancel(&request)?;
    // A send-receive whose receive has been matched must deliver its message too.
    if let Some(companion) =
        companion.filter(|_| request.is_complete() && request.status().cancelled)
    {
        runtime.cancel(&companion)?;
    }
    Ok(())
}

/// The operation goes on without its request.
pub fn free(request: Out<Request>) -> Result {
    let handle = request.get();
    let generalized = match handle.get()?.kind.as_deref() {
        Some(Kind::Generalized(generalized)) => Some(Arc::clone(generalized)),
        _ => None,
    };
    request.set(REQUEST_NULL);
    if generalized.as_ref().is_some_and(|generalized| !generalized.abandon()) {
        return Ok(());
    }
    let last_look = |_: &_| generalized.map_or(Ok(()), |generalized| generalized.free());
    Vacancies::with(|vacancies| vacancies.vacate(handle, last_look))
}
