//! Requests, which tell when an operation is complete.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicUsize, fence};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll};

use crate::mutex::lock;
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
pub struct Request(Option<Arc<Slot>>);

/// Only the operation writes it, so completing takes no atomic update.
#[derive(Debug, Default)]
struct Slot {
    is_complete: AtomicBool,
    cancelled: AtomicBool,
    source: AtomicU32,
    tag: AtomicI32,
    bytes: AtomicUsize,
    error: OnceLock<Error>,
    /// Whether it has a `watcher`, which is told when it completes.
    is_watched: AtomicBool,
    watcher: Mutex<Option<Arc<Completions>>>,
}

/// The [numbers](Request::id) of the watched requests that have completed.
#[derive(Debug, Default)]
pub struct Completions {
    has_any: AtomicBool,
    ids: Mutex<Vec<usize>>,
}

impl Completions {
    pub fn has_any(&self) -> bool {
        self.has_any.load(Relaxed)
    }

    pub fn take(&self) -> Vec<usize> {
        let mut ids = lock(&self.ids);
        self.has_any.store(false, Relaxed);
        std::mem::take(&mut ids)
    }
}

impl Slot {
    #[inline(always)]
    fn succeed(&self, Status { source, tag, bytes, cancelled }: Status) {
        self.source.store(source, Relaxed);
        self.tag.store(tag, Relaxed);
        self.bytes.store(bytes, Relaxed);
        self.cancelled.store(cancelled, Relaxed);
        self.end();
    }

    #[inline(always)]
    fn end(&self) {
        self.is_complete.store(true, Release);
        if self.is_watched.load(Relaxed) {
            self.announce();
        }
    }

    #[cold]
    #[inline(never)]
    fn announce(&self) {
        self.is_watched.store(false, Relaxed);
        if let Some(watcher) = lock(&self.watcher).take() {
            let mut ids = lock(&watcher.ids);
            ids.push(std::ptr::from_ref(self).addr());
            watcher.has_any.store(true, Relaxed);
        }
    }
}

impl Request {
    /// A request that is complete already, and has received nothing.
    pub const DONE: Self = Self(None);

    pub(crate) fn pending() -> Self {
        Self(Some(Arc::default()))
    }

    /// Only the first call counts. No two threads call it at once.
    #[inline]
    pub(crate) fn complete(&self, result: Result<Status>) {
        match (self.0.as_ref().filter(|_| !self.is_complete()), result) {
            (None, _) => {}
            (Some(slot), Ok(status)) => slot.succeed(status),
            (Some(slot), Err(error)) => {
                _ = slot.error.set(error);
                slot.end();
            }
        }
    }

    /// Has it join `completions` when it completes, unless it has already. Returns whether it will. Nothing
    /// completes it during this call.
    pub(crate) fn announce_to(&self, completions: &Arc<Completions>) -> bool {
        let Some(slot) = self.0.as_ref().filter(|_| !self.is_complete()) else { return false };
        *lock(&slot.watcher) = Some(Arc::clone(completions));
        slot.is_watched.store(true, Relaxed);
        true
    }

    /// A number that its clones share, and no other request that is pending.
    #[inline]
    pub(crate) fn id(&self) -> usize {
        self.0.as_ref().map_or(0, |slot| Arc::as_ptr(slot).addr())
    }

    /// Whether the operation is complete. This makes no progress.
    #[inline(always)]
    pub fn is_complete(&self) -> bool {
        self.0.as_ref().is_none_or(|slot| slot.is_complete.load(Acquire))
    }

    /// Whether it is complete, and has not failed.
    #[inline(always)]
    pub fn has_succeeded(&self) -> bool {
        self.is_complete() && self.error().is_none()
    }

    /// Why the operation has failed, if it has.
    #[inline(always)]
    pub fn error(&self) -> Option<&Error> {
        self.0.as_ref()?.error.get()
    }

    /// What it reports, once it is complete and unless it has failed.
    #[inline(always)]
    pub fn status(&self) -> Status {
        self.0.as_ref().map_or_else(Status::default, |slot| Status {
            source: slot.source.load(Relaxed),
            tag: slot.tag.load(Relaxed),
            bytes: slot.bytes.load(Relaxed),
            cancelled: slot.cancelled.load(Relaxed),
        })
    }

    /// How the operation ended, if it has.
    #[inline]
    pub fn result(&self) -> Option<Result<Status>> {
        self.is_complete().then(|| self.error().cloned().map_or_else(|| Ok(self.status()), Err))
    }
}

/// Requests whose operations have succeeded, the oldest first. One is used again if its last clone has been
/// dropped by then, which saves an allocation and half the counting of references.
#[derive(Default)]
pub struct Spares(VecDeque<Arc<Slot>>);

impl Spares {
    /// As [`Request::pending`].
    #[inline(always)]
    pub fn pending(&mut self) -> Request {
        let Some(slot) = self.0.pop_front().filter(|slot| Arc::strong_count(slot) == 1) else {
            return Request::pending();
        };
        fence(Acquire);
        slot.is_complete.store(false, Relaxed);
        Request(Some(slot))
    }

    /// Completes a pending `request`, and keeps it.
    #[inline(always)]
    pub fn complete(&mut self, request: Request, status: Status) {
        let Some(slot) = request.0 else { return };
        slot.succeed(status);
        if self.0.len() < self.0.capacity() || self.0.len() < SPARES {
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

    #[test]
    fn a_request_is_used_again_only_once_nobody_can_see_it() {
        let (mut spares, status) = (Spares::default(), Status { bytes: 3, ..Status::default() });
        let held = spares.pending();
        spares.complete(held.clone(), status);
        let other = spares.pending();
        assert_eq!((held.result(), other.result()), (Some(Ok(status)), None));

        let id = other.id();
        spares.complete(other, status);
        let again = spares.pending();
        assert_eq!((again.id(), again.result()), (id, None));
    }
}
