//! Wakes the tasks of other executors when the requests that they await are complete.
//!
//! A thread waits for those requests, as one of the program's would. It is not the progress thread, because a waker
//! is the program's code, and because that thread would notice some messages only at its next tick.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::thread::JoinHandle;
use std::time::Duration;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Runtime;
use super::tasks::IS_WORKER;
use crate::Result;
use crate::mutex::lock;
use crate::protocol::{Completions, Request, Status};

/// The thread ends when nothing has been awaited for so long.
const LINGER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Wakers {
    /// It is locked before the engine.
    state: Mutex<State>,
    has_work: Condvar,
    completions: Arc<Completions>,
    is_stopped: AtomicBool,
}

#[derive(Default)]
struct State {
    /// By the request's number.
    awaited: FxHashMap<usize, Awaiting>,
    futures: u64,
    thread: Option<JoinHandle<()>>,
}

struct Awaiting {
    /// Keeps the number from being used again.
    _request: Request,
    /// With the number of each future. One-sided operations may share a request.
    wakers: SmallVec<[(u64, Waker); 1]>,
}

/// What tells one future from the others. It gets its number when it is first pending.
#[derive(Default)]
pub(crate) struct FutureId(Option<u64>);

/// Polls `request`, which the engine completes, for the future `id`. Unless it is ready, `waker` is woken when it
/// will be.
pub(crate) fn poll_request(
    runtime: &Runtime,
    request: &Request,
    id: &mut FutureId,
    waker: &Waker,
) -> Poll<Result<Status>> {
    if !request.is_complete() {
        runtime.progress()?;
        // Cloning and dropping a waker run the program's code, so neither is done under the lock.
        drop(runtime.0.wakers.add(runtime, request, id, &mut Some(waker.clone()))?);
        // Nothing wakes a task that comes after the failure.
        runtime.node().health()?;
    }
    request.result().map_or(Poll::Pending, Poll::Ready)
}

impl Wakers {
    /// Takes `waker`, unless `request` is complete. Returns the one that it replaces.
    fn add(
        &self,
        runtime: &Runtime,
        request: &Request,
        id: &mut FutureId,
        waker: &mut Option<Waker>,
    ) -> Result<Option<Waker>> {
        let State { awaited, futures, thread } = &mut *lock(&self.state);
        if thread.is_none() && !self.is_stopped.load(Relaxed) {
            let theirs = runtime.clone();
            *thread = Some(
                runtime.spawn_worker("farside-wakers", move || theirs.0.wakers.serve(&theirs))?,
            );
        }
        let is_pending = {
            let _keeps_it_from_completing = runtime.hold_engine();
            request.announce_to(&self.completions)
        };
        let Some(waker) = waker.take_if(|_| is_pending) else { return Ok(None) };
        let new = || Awaiting { _request: request.clone(), wakers: SmallVec::new() };
        *futures += 1;
        let (wakers, id) = (
            &mut awaited.entry(request.id()).or_insert_with(new).wakers,
            *id.0.get_or_insert(*futures),
        );
        let replaced =
            wakers.iter().position(|(its, _)| *its == id).map(|index| wakers.swap_remove(index).1);
        wakers.push((id, waker));
        self.has_work.notify_one();
        Ok(replaced)
    }

    fn serve(&self, runtime: &Runtime) {
        while self.await_work() {
            let is_over = || self.completions.has_any() || self.is_stopped.load(Relaxed);
            let due = match runtime.wait_until(&"a request that a task awaits", is_over) {
                Ok(()) => {
                    let awaited = &mut lock(&self.state).awaited;
                    self.completions.take().iter().filter_map(|id| awaited.remove(id)).collect()
                }
                Err(_) => self.take_all(),
            };
            // A waker may poll its task on the spot, whose calls are the program's.
            IS_WORKER.set(false);
            wake(due);
            IS_WORKER.set(true);
        }
    }

    /// Returns whether the thread goes on.
    fn await_work(&self) -> bool {
        let is_idle =
            |state: &mut State| state.awaited.is_empty() && !self.is_stopped.load(Relaxed);
        let waited = self.has_work.wait_timeout_while(lock(&self.state), LINGER, is_idle);
        let (mut state, timeout) = waited.unwrap_or_else(PoisonError::into_inner);
        if timeout.timed_out() {
            state.thread = None;
        }
        state.thread.is_some()
    }

    /// Returns once the thread polls the engine no more.
    pub fn stop(&self, runtime: &Runtime) {
        self.is_stopped.store(true, Relaxed);
        let Some(thread) = lock(&self.state).thread.take() else { return };
        self.has_work.notify_one();
        runtime.wake_waiters();
        let _ = thread.join();
    }

    /// Lets every task find that the engine has failed.
    pub fn wake_all(&self) {
        wake(self.take_all());
    }

    fn take_all(&self) -> Vec<Awaiting> {
        std::mem::take(&mut lock(&self.state).awaited).into_values().collect()
    }
}

fn wake(due: Vec<Awaiting>) {
    due.into_iter().flat_map(|it| it.wakers).for_each(|(_, waker)| waker.wake());
}
