//! Requests, and the futures that complete them.

use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use super::{Runtime, lock};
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

/// The nonblocking collectives in progress.
#[derive(Default)]
pub(super) struct Tasks {
    list: Mutex<Vec<Task>>,
    count: AtomicUsize,
}

impl Tasks {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    /// Polls every task, unless that is being done. Returns whether one ended.
    pub fn drive(&self) -> bool {
        let Ok(mut list) = self.list.try_lock() else { return false };
        let before = list.len();
        list.retain_mut(|task| poll(task.as_mut()).is_none());
        self.count.store(list.len(), Relaxed);
        list.len() < before
    }
}

impl Runtime {
    /// Starts `future`, and has every later wait, every test and the progress thread poll it.
    pub fn spawn(&self, future: impl Future<Output = Result<()>> + Send + 'static) -> Request {
        let request = Request::pending();
        let outcome = request.clone();
        let mut task: Task =
            Box::pin(async move { outcome.complete(future.await.map(|()| Status::default())) });
        if let Err(error) = self.await_deferred_lock() {
            request.complete(Err(error));
        } else if poll(task.as_mut()).is_none() {
            let mut list = lock(&self.0.tasks.list);
            list.push(task);
            self.0.tasks.count.store(list.len(), Relaxed);
            self.node().inbox.wake_progress_thread();
        }
        request
    }
}
