//! Requests, which tell when an operation is complete.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicUsize, fence};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use crate::{Error, Result};

/// The most requests that are kept for another use.
const SPARES: usize = 1024;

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
    Shared(Arc<Slot>),
}

/// Only the operation writes it, so completing takes no atomic update.
#[derive(Debug, Default)]
struct Slot {
    is_complete: AtomicBool,
    cancelled: AtomicBool,
    source: AtomicU32,
    tag: AtomicI32,
    bytes: AtomicUsize,
    error: OnceLock<Error>,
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

    /// Only the first call counts. No two threads call it at once.
    #[inline]
    pub(crate) fn complete(&self, result: Result<Status>) {
        let State::Shared(slot) = &self.0 else { return };
        if slot.is_complete.load(Relaxed) {
            return;
        }
        match result {
            Ok(Status { source, tag, bytes, cancelled }) => {
                slot.source.store(source, Relaxed);
                slot.tag.store(tag, Relaxed);
                slot.bytes.store(bytes, Relaxed);
                slot.cancelled.store(cancelled, Relaxed);
            }
            Err(error) => _ = slot.error.set(error),
        }
        slot.is_complete.store(true, Release);
    }

    /// A number that its clones share, and no other request that is pending.
    #[inline]
    pub(crate) fn id(&self) -> usize {
        match &self.0 {
            State::Done(_) => 0,
            State::Shared(slot) => Arc::as_ptr(slot).addr(),
        }
    }

    /// Whether the operation is complete. This makes no progress.
    #[inline]
    pub fn is_complete(&self) -> bool {
        match &self.0 {
            State::Done(_) => true,
            State::Shared(slot) => slot.is_complete.load(Acquire),
        }
    }

    /// Why the operation has failed, if it has.
    #[inline]
    pub fn error(&self) -> Option<&Error> {
        match &self.0 {
            State::Done(_) => None,
            State::Shared(slot) => slot.error.get(),
        }
    }

    /// How the operation ended, if it has.
    #[inline]
    pub fn result(&self) -> Option<Result<Status>> {
        match &self.0 {
            State::Done(status) => Some(Ok(*status)),
            State::Shared(slot) => slot.is_complete.load(Acquire).then(|| match slot.error.get() {
                Some(error) => Err(error.clone()),
                None => Ok(Status {
                    source: slot.source.load(Relaxed),
                    tag: slot.tag.load(Relaxed),
                    bytes: slot.bytes.load(Relaxed),
                    cancelled: slot.cancelled.load(Relaxed),
                }),
            }),
        }
    }
}

/// Requests whose operations have ended, the oldest first. One is used again if its last clone has been
/// dropped by then, which saves an allocation and half the counting of references.
#[derive(Default)]
pub struct Spares(VecDeque<Arc<Slot>>);

impl Spares {
    /// As [`Request::pending`].
    #[inline]
    pub fn pending(&mut self) -> Request {
        let Some(slot) = self.0.pop_front().filter(|slot| Arc::strong_count(slot) == 1) else {
            return Request::pending();
        };
        fence(Acquire);
        slot.is_complete.store(false, Relaxed);
        Request(State::Shared(slot))
    }

    /// Completes `request`, and keeps it.
    #[inline]
    pub fn complete(&mut self, request: Request, result: Result<Status>) {
        let is_kept = result.is_ok() && self.0.len() < SPARES;
        request.complete(result);
        if let (State::Shared(slot), true) = (request.0, is_kept) {
            self.0.push_back(slot);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::error;

    #[test]
    fn a_request_is_used_again_only_once_nobody_can_see_it_and_never_with_its_error() {
        let (mut spares, status) = (Spares::default(), Status { bytes: 3, ..Status::default() });
        let held = spares.pending();
        spares.complete(held.clone(), Ok(status));
        let other = spares.pending();
        assert_eq!((held.result(), other.result()), (Some(Ok(status)), None));

        let id = other.id();
        spares.complete(other, Ok(status));
        let again = spares.pending();
        assert_eq!((again.id(), again.result()), (id, None));

        spares.complete(again, Err(error!(Truncate, "too long")));
        let next = spares.pending();
        next.complete(Ok(status));
        assert_eq!(next.result(), Some(Ok(status)));
    }
}
