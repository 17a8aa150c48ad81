//! Requests, and every call that waits for them or tests them.
//!
//! The calls differ in how many requests they want (one, any, some or all) and in their [`Mode`].
#![allow(unsafe_code)]

mod vacancies;

use std::ffi::c_int;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;

use farside::raw;

use crate::abi::*;
use crate::argument::{Integer, Out, array, fill};
use crate::errhandler::Scope;
use crate::error::{Error, Result, ensure, error};
use crate::handle::{Handle, handle};
use crate::{environment, error_code, status};
use vacancies::Vacancies;

/// What a request stands for. `farside run --timeout` prints it.
#[derive(Clone, Copy)]
pub enum Purpose {
    Send { to: c_int, tag: c_int },
    Receive { from: c_int, tag: c_int },
    OneSided,
    Collective,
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
        }
    }
}

/// An operation that has started.
pub struct Started {
    pub request: raw::Request,
    /// The send of a send-receive, which must complete too.
    pub companion: raw::Request,
    purpose: Purpose,
    scope: Scope,
}

handle!(Request => Started, REQUEST_NULL, ERR_REQUEST, "request");

impl Started {
    #[inline]
    pub fn new(request: raw::Request, purpose: Purpose, scope: Scope) -> Self {
        Self { request, companion: raw::Request::DONE, purpose, scope }
    }

    #[inline(always)]
    fn is_complete(&self) -> bool {
        self.request.is_complete() && self.companion.is_complete()
    }

    /// Fills in the `status` of the complete operation, and returns how it ended.
    #[inline(always)]
    fn report(&self, status: Option<Out<Status>>) -> Result {
        if let Some(error) = self.companion.error().or(self.request.error()) {
            status::report(status, status::EMPTY);
            return Err(Error::from(error.clone()).on(self.scope));
        }
        if status.is_some() {
            let outcome = match (self.purpose, self.request.status()) {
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
        self.report(status)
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
            Self::Wait => runtime.wait_for_requests(&awaited.purpose, done).map(|()| true),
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
            .filter_map(|(index, handle)| Some((index, handle.find()?)))
    }

    fn complete(&self) -> impl Iterator<Item = usize> {
        self.active().filter(|(_, started)| started.is_complete()).map(|(index, _)| index)
    }

    /// Whether one has completed, or `None` if all are null.
    fn await_one(&self) -> Result<Option<bool>> {
        let awaited = self.active().next();
        awaited
            .map(|(_, awaited)| self.mode.until(awaited, || self.complete().next().is_some()))
            .transpose()
    }

    /// Reports on the null or complete request at `index`, and frees it if the mode says so.
    #[inline(always)]
    fn finish(
        &mut self,
        index: usize,
        status: Option<Out<Status>>,
        vacancies: &mut Vacancies,
    ) -> Result {
        match self.handles()[index] {
            REQUEST_NULL => {
                status::report_error(status, SUCCESS);
                status::report(status, status::EMPTY);
                Ok(())
            }
            handle if self.mode == Mode::Peek => handle.get()?.report(status),
            handle => {
                // SAFETY: the constructor's condition, and the index was just used.
                unsafe { self.first.add(index).write(REQUEST_NULL) };
                vacancies.vacate(
                    handle,
                    #[inline(always)]
                    |started| started.report(status),
                )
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
            (!statuses.is_null()).then(|| unsafe { Out::optional(statuses.add(place)) }).flatten()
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

    /// Finishes the first complete request. If all are null, there is nothing to wait for.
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
            status::report(status, status::EMPTY);
            status::report_error(status, SUCCESS);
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
        if let Some((_, first)) = self.active().next() {
            self.mode.until(first, || true)?;
        }
        let pending = self.handles().get(self.pending.clone()).unwrap_or_default();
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
    let handle = request.update(|request| std::mem::replace(request, REQUEST_NULL));
    Vacancies::with(|vacancies| vacancies.vacate(handle, |started| started.report(status)))
}

pub fn test(request: Out<Request>, flag: Out<c_int>, status: Option<Out<Status>>) -> Result {
    request.update(|request| one(request, Mode::Test, Some(flag), status))
}

pub fn get_status(mut request: Request, flag: Out<c_int>, status: Option<Out<Status>>) -> Result {
    one(&mut request, Mode::Peek, Some(flag), status)
}

/// What has been matched, and a send that is complete, is not cancelled.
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
    let (request, companion) = (started.request.clone(), started.companion.clone());
    runtime.cancel(&request)?;
    // A send-receive whose receive has been matched must deliver its message too.
    if request.is_complete() && request.status().cancelled {
        runtime.cancel(&companion)?;
    }
    Ok(())
}

/// The operation goes on without its request.
pub fn free(request: Out<Request>) -> Result {
    Vacancies::with(|vacancies| vacancies.vacate(request.get(), |_| Ok(())))?;
    request.give(REQUEST_NULL)
}
