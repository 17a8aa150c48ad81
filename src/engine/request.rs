//! Requests, and the futures that complete them.

use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use super::{AbortOnPanic, Runtime, lock};
use crate::Result;

/// What a completed request reports. Only receives fill it in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The sender's rank, as its envelope gave it.
    pub source: u32,
    /// The message's tag.
    pub tag: i32,
    /// The bytes in the message.
    pub bytes: usize,
    /// Whether the receive was cancelled.
    pub cancelled: bool,
}

/// Tells when an operation is complete. Dropping it does not stop the operation.
#[derive(Clone, Debug)]
pub struct Request(State);

#[derive(Clone, Debug)]
enum State {
    Done(Status),
    Shared(Arc<OnceLock<Result<Status>>>),
}

impl Request {
    /// A request that is complete already.
    #[inline]
    pub fn completed(status: Status) -> Self {
        Self(State::Done(status))
    }

    pub(super) fn pending() -> Self {
        Self(State::Shared(Arc::default()))
    }

    pub(super) fn complete(&self, result: Result<Status>) {
        if let State::Shared(slot) = &self.0 {
            slot.get_or_init(|| result);
        }
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        matches!((&self.0, &other.0), (State::Shared(a), State::Shared(b)) if Arc::ptr_eq(a, b))
    }

    /// Whether the operation is complete. This makes no progress.
    #[inline]
    pub fn is_complete(&self) -> bool {
        match &self.0 {
            State::Done(_) => true,
            State::Shared(slot) => slot.get().is_some(),
        }
    }

    /// How the operation ended, if it has.
    #[inline]
    pub fn result(&self) -> Option<Result<Status>> {
        match &self.0 {
            State::Done(status) => Some(Ok(*status)),
            State::Shared(slot) => slot.get().cloned(),
        }
    }
}

/// It wakes nobody, so only [`Runtime::block_on`] and [`Runtime::spawn`] can drive it.
impl Future for Request {
    type Output = Result<Status>;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Self::Output> {
        self.result().map_or(Poll::Pending, Poll::Ready)
    }
}

/// Polls a future once.
pub(super) fn poll<T>(future: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Option<T> {
    match future.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// The threads that may poll a task, and drop it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pollers {
    /// The program's, while they wait or test. Only such a task may hold any of the program's code.
    Program,
    /// Those and the progress thread.
    Any,
}

/// The nonblocking collectives in progress, by who may poll them.
#[derive(Default)]
pub(super) struct Tasks {
    pub program: TaskList,
    pub any: TaskList,
}

#[derive(Default)]
pub(super) struct TaskList {
    idle: Mutex<Vec<Task>>,
    /// Counts those that are being polled too.
    count: AtomicUsize,
}

impl TaskList {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    fn push(&self, task: Task) {
        self.count.fetch_add(1, Relaxed);
        lock(&self.idle).push(task);
    }

    /// Polls every task that no other call is polling. Returns whether one ended.
    #[inline]
    pub fn drive(&self) -> bool {
        !self.is_empty() && self.poll_idle()
    }

    /// No lock is held meanwhile, since the program's code may wait for its other threads.
    fn poll_idle(&self) -> bool {
        let mut tasks = std::mem::take(&mut *lock(&self.idle));
        let before = tasks.len();
        tasks.retain_mut(|task| poll(task.as_mut()).is_none());
        let ended = before - tasks.len();
        self.count.fetch_sub(ended, Relaxed);
        let mut idle = lock(&self.idle);
        tasks.append(&mut idle);
        *idle = tasks;
        ended > 0
    }
}

impl Runtime {
    /// Starts `future`, and has every later wait and test poll it, on the thread that calls them.
    pub fn spawn(&self, future: impl Future<Output = Result<()>> + Send + 'static) -> Request {
        self.spawn_for(Pollers::Program, future)
    }

    /// As [`spawn`](Self::spawn), and with [`Pollers::Any`] it goes on while the program computes.
    pub(crate) fn spawn_for(
        &self,
        pollers: Pollers,
        future: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Request {
        let request = Request::pending();
        let outcome = request.clone();
        let mut task: Task =
            Box::pin(async move { outcome.complete(future.await.map(|()| Status::default())) });
        if let Err(error) = self.await_deferred_lock() {
            request.complete(Err(error));
        } else if self.abort_on_panic(|| poll(task.as_mut())).is_none() {
            match pollers {
                Pollers::Program => self.0.tasks.program.push(task),
                Pollers::Any => {
                    self.0.tasks.any.push(task);
                    self.node().inbox.wake_progress_thread();
                }
            }
        }
        request
    }
}
