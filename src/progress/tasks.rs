//! The futures of nonblocking collectives, which steps of progress poll.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use crate::mutex::lock;

/// Polls a future once.
pub(super) fn poll<T>(future: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Option<T> {
    match future.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

pub(super) type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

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

thread_local! {
    /// Whether this thread is the library's, although it waits as the program's do.
    pub(super) static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

impl Tasks {
    /// Polls the tasks that a waiting thread may poll. Returns whether one ended.
    #[inline(always)]
    pub fn drive(&self) -> bool {
        self.any.drive()
            | (!self.program.is_empty() && !IS_WORKER.get() && self.program.poll_idle())
    }
}

impl TaskList {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    pub fn push(&self, task: Task) {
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
