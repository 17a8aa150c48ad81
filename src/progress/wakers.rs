//! Wakes the tasks of other executors when the requests that they await are complete.
//!
//! A thread waits for those requests, as one of the program's would. It is not the progress thread, because a waker
//! is the program's code, and because that thread would notice some messages only at its next tick.

use std::sync::{Condvar, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Runtime;
use crate::Result;
use crate::mutex::lock;
use crate::protocol::{Request, Status};

/// The thread ends when nothing has been awaited for so long.
const LINGER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Wakers {
    state: Mutex<State>,
    has_work: Condvar,
}

#[derive(Default)]
struct State {
    /// By the request's number, and that of the future, since one-sided operations may share a request.
    awaited: FxHashMap<(usize, u64), (Request, Waker)>,
    futures: u64,
    has_thread: bool,
}

/// What tells one future from the others. It gets its number when it is first pending.
#[derive(Default)]
pub(crate) struct FutureId(Option<u64>);

/// Polls `request` for the future `id`. Unless it is ready, `waker` is woken when it will be.
pub(crate) fn poll_request(
    runtime: &Runtime,
    request: &Request,
    id: &mut FutureId,
    waker: &Waker,
) -> Poll<Result<Status>> {
    if !request.is_complete() {
        runtime.progress()?;
    }
    if !request.is_complete() {
        runtime.0.wakers.add(runtime, request, id, waker.clone())?;
    }
    // The thread may sleep through a completion that came just before it knew of the request.
    request.result().map_or(Poll::Pending, Poll::Ready)
}

impl Wakers {
    fn add(
        &self,
        runtime: &Runtime,
        request: &Request,
        id: &mut FutureId,
        waker: Waker,
    ) -> Result<()> {
        let mut state = lock(&self.state);
        if !state.has_thread {
            let theirs = runtime.clone();
            runtime.spawn_worker("farside-wakers", move || theirs.0.wakers.serve(&theirs))?;
            state.has_thread = true;
        }
        state.futures += 1;
        let key = (request.id(), *id.0.get_or_insert(state.futures));
        let replaced = state.awaited.insert(key, (request.clone(), waker));
        // Dropping a waker runs the program's code, which may poll.
        drop(state);
        drop(replaced);
        self.has_work.notify_one();
        Ok(())
    }

    fn serve(&self, runtime: &Runtime) {
        while self.await_work() {
            let is_due =
                || lock(&self.state).awaited.values().any(|(request, _)| request.is_complete());
            let has_failed = runtime.wait_until(&"a request that a task awaits", is_due).is_err();
            let is_due =
                |_: &_, (request, _): &mut (Request, _)| has_failed || request.is_complete();
            let due = Vec::from_iter(lock(&self.state).awaited.extract_if(is_due));
            due.into_iter().for_each(|(_, (_, waker))| waker.wake());
        }
    }

    /// Returns whether the thread goes on.
    fn await_work(&self) -> bool {
        let is_idle = |state: &mut State| state.awaited.is_empty();
        let waited = self.has_work.wait_timeout_while(lock(&self.state), LINGER, is_idle);
        let (mut state, _) = waited.unwrap_or_else(std::sync::PoisonError::into_inner);
        state.has_thread = !state.awaited.is_empty();
        state.has_thread
    }
}
