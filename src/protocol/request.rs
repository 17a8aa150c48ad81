//! Requests, which tell when an operation is complete.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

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

    pub(crate) fn pending() -> Self {
        Self(State::Shared(Arc::default()))
    }

    pub(crate) fn complete(&self, result: Result<Status>) {
        if let State::Shared(slot) = &self.0 {
            slot.get_or_init(|| result);
        }
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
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

/// It wakes nobody, so only the runtime can drive it.
impl Future for Request {
    type Output = Result<Status>;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Self::Output> {
        self.result().map_or(Poll::Pending, Poll::Ready)
    }
}
