//! Where a rank's time goes. It is kept only if the launcher wants counters or a trace.
//!
//! A face opens a [`Call`] around each of its functions. The layers below say what that call does: which
//! peer it waits for, what it transfers, what it flushes. Of nested calls or waits, only the outermost counts.
//!
//! This file has the clock and the lock, under which no other lock is taken but that of the names.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use spin::mutex::SpinMutex;

use crate::names::{Names, Object};

mod account;
mod ledger;
mod pairs;
#[cfg(test)]
mod tests;
mod timeline;
pub mod times;

use ledger::{CallId, Ledger};
pub(crate) use pairs::Operation;
pub(crate) use timeline::Timeline;
use times::Times;

/// Nanoseconds, usually since the rank began to join its job.
type Nanos = u64;

thread_local! {
    /// The call that this thread is in.
    static CURRENT: Cell<Option<CallId>> = const { Cell::new(None) };
    /// The name for any call that it [may begin](Announced).
    static ANNOUNCED: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// Why a call waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A peer has yet to make its own call.
    Peer,
    /// The lock of a peer has not been granted.
    Lock,
    /// This rank's own operations on a window are incomplete.
    Transfers,
}

/// What a call waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Awaited {
    /// Why.
    pub cause: Cause,
    /// What it waits on, if that is known.
    pub object: Option<Object>,
    /// The rank in the job, if it is a certain one.
    pub peer: Option<u32>,
}

impl Awaited {
    /// A `peer`'s own call on `object`.
    pub fn peer(object: Option<Object>, peer: Option<u32>) -> Self {
        Self { cause: Cause::Peer, object, peer }
    }
}

pub(crate) struct Profile {
    started: Instant,
    ledger: SpinMutex<Ledger, spin::relax::Yield>,
}

impl Profile {
    /// The rank `started` to join its job at that time.
    pub fn new(names: Arc<Names>, has_timeline: bool, started: Instant) -> Self {
        let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let timeline =
            has_timeline.then(|| Timeline::new(since_1970.saturating_sub(started.elapsed())));
        Self { started, ledger: SpinMutex::new(Ledger::new(names, timeline)) }
    }

    /// All time so far has gone to the call `name`.
    pub fn end_first(&self, name: &'static str) {
        let mut ledger = self.ledger.lock();
        let call = ledger.begin(name, None, 0);
        ledger.end(call, self.now());
    }

    fn now(&self) -> Nanos {
        self.started.elapsed().as_nanos() as Nanos
    }

    #[inline(never)]
    pub fn begin(&self, name: &'static str, object: Option<Object>) -> Option<Call<'_>> {
        CURRENT.get().is_none().then(|| {
            let (name, now) = (ANNOUNCED.get().unwrap_or(name), self.now());
            CURRENT.set(Some(self.ledger.lock().begin(name, object, now)));
            Call(self, PhantomData)
        })
    }

    #[inline(never)]
    pub fn begin_wait(&self, awaited: Awaited) -> Option<Wait<'_>> {
        let (call, now) = (CURRENT.get()?, self.now());
        let is_outermost = self.ledger.lock().begin_wait(call, awaited, now);
        is_outermost.then(|| Wait { profile: self, call, peer: None })
    }

    /// This thread's call has started `operation`. Only for the first of its kind does it ask `why` it took its path.
    pub fn note_operation(&self, operation: &Operation<'_>, why: impl FnOnce() -> String) {
        let Some(call) = CURRENT.get() else { return };
        let new = self.ledger.lock().note_operation(call, operation);
        if let Some(pair) = new {
            let description = operation.describe(why());
            self.ledger.lock().pairs.describe(pair, description);
        }
    }

    /// This thread's call is a flush of `window`, which `is_remote` unless it only frees buffers. Returns whether
    /// a later flush matters although no operation comes between.
    pub fn note_flush(&self, window: u64, is_remote: bool) -> bool {
        CURRENT.get().is_some_and(|call| self.ledger.lock().note_flush(call, window, is_remote))
    }

    /// A request for the lock of `peer` has found it taken.
    pub fn note_queued(&self, window: u64, peer: u32) {
        self.ledger.lock().accounts.of(Some(Object::Window(window))).lock_of(peer).count += 1;
    }

    /// This thread's call works on `object`, which its face could not tell.
    pub fn note_object(&self, object: Object) {
        CURRENT.get().into_iter().for_each(|call| self.ledger.lock().note_object(call, object));
    }

    pub fn rename(&self, object: Object) {
        self.ledger.lock().accounts.rename(object);
    }

    /// The object of `context` is gone.
    pub fn retire(&self, context: u64) {
        self.ledger.lock().retire(context, CURRENT.get());
    }

    /// The times so far, calls in progress included, and the timeline if there is one. That marks those calls,
    /// unless the rank `has_finished`.
    pub fn report(&self, has_finished: bool) -> (Times, Option<Timeline>) {
        let ledger = self.ledger.lock().clone();
        ledger.close(self.now(), has_finished)
    }
}

/// A call that is timed until this is dropped, on the thread that began it.
#[must_use]
pub struct Call<'a>(&'a Profile, PhantomData<*const ()>);

impl Drop for Call<'_> {
    #[inline(never)]
    fn drop(&mut self) {
        let now = self.0.now();
        CURRENT.take().into_iter().for_each(|call| self.0.ledger.lock().end(call, now));
    }
}

/// A call that usually finds nothing to do, and would take many times as long if it were timed. It counts only if a
/// layer below begins a [`Call`], which gets this name until this is dropped.
#[must_use]
pub struct Announced(Option<&'static str>);

impl Announced {
    /// For the function `name` of a face.
    pub fn new(name: &'static str) -> Self {
        Self(ANNOUNCED.replace(Some(name)))
    }
}

impl Drop for Announced {
    fn drop(&mut self) {
        ANNOUNCED.set(self.0);
    }
}

/// A wait that is timed until this is dropped.
#[must_use]
pub struct Wait<'a> {
    profile: &'a Profile,
    call: CallId,
    peer: Option<u32>,
}

impl Wait<'_> {
    /// Ends it, now that its `peer` may be known.
    pub fn blame(mut self, peer: Option<u32>) {
        self.peer = peer;
    }
}

impl Drop for Wait<'_> {
    #[inline(never)]
    fn drop(&mut self) {
        let now = self.profile.now();
        self.profile.ledger.lock().end_wait(self.call, self.peer, now);
    }
}
