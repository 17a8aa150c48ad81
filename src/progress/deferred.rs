//! The one lock that a process may have asked for without waiting for the grant.
//!
//! Its operations follow the request, so lock, put and unlock cost one round trip. No other rank
//! must be able to tell. So a lock is deferred only while the process has no other access epoch, in
//! which it could be seen to load or store, and every call that others could notice first waits for
//! the grant: see [`await_deferred_lock`](super::Runtime::await_deferred_lock).
//!
//! Threads blur this. Another thread's call may come after the lock, or be the very thing that the
//! lock's holder waits for, and only the program knows which. So deferring ends once a second thread
//! has called, unless the program has promised that its calls never overlap.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use super::tasks::IS_WORKER;
use crate::engine::Engine;
use crate::mutex::lock;
use crate::names::Object;
use crate::protocol::TargetId;

/// How long the second thread waits if it finds a lock deferred already.
const SECOND_THREADS_WAIT: Duration = Duration::from_secs(5);

/// A lock is deferred, or was until its grant came.
const DEFERRED: usize = 1;
/// A second thread may yet call, and one has.
const WATCHED: usize = 2;
const THREADED: usize = 4;
/// The unit in which the bits above those count the open access epochs.
const EPOCH: usize = 8;

struct Deferral {
    window: u64,
    rank: u32,
    owner: ThreadId,
    /// When another thread met it.
    met: Option<Instant>,
}

pub struct DeferredLock {
    spans_hosts: bool,
    /// It stays zero in a job on one host.
    word: AtomicUsize,
    first_thread: OnceLock<ThreadId>,
    /// It changes, and `DEFERRED` with it, only under the engine's lock.
    deferral: Mutex<Option<Deferral>>,
}

impl DeferredLock {
    pub(super) fn new(spans_hosts: bool) -> Self {
        let word = AtomicUsize::new(if spans_hosts { WATCHED } else { 0 });
        Self { spans_hosts, word, first_thread: OnceLock::new(), deferral: Mutex::new(None) }
    }

    /// Counts a new epoch on `rank` of `window` with its lock deferred, if that may be done. Returns
    /// whether it did. The caller has just asked for that lock, and still has the engine.
    pub fn defer(&self, window: u64, rank: u32) -> bool {
        let begin = |word| (word & !WATCHED == 0).then_some(word | EPOCH | DEFERRED);
        let defers = self.word.fetch_update(AcqRel, Acquire, begin).is_ok();
        if defers {
            *lock(&self.deferral) =
                Some(Deferral { window, rank, owner: thread::current().id(), met: None });
        }
        defers
    }

    #[inline(always)]
    pub fn may_be_pending(&self) -> bool {
        self.word.load(Acquire) & DEFERRED != 0
    }

    /// Notes that this thread has called, and returns whether it must ask if it [is clear](Self::is_clear).
    #[inline(always)]
    pub fn note_call(&self) -> bool {
        self.word.load(Acquire) & (DEFERRED | WATCHED) != 0 && self.note_thread()
    }

    #[inline(never)]
    fn note_thread(&self) -> bool {
        // What a worker does was ordered by the call that handed it over.
        if IS_WORKER.get() {
            return false;
        }
        if self.word.load(Acquire) & WATCHED != 0
            && let this = thread::current().id()
            && *self.first_thread.get_or_init(|| this) != this
        {
            self.word.fetch_or(THREADED, AcqRel);
            self.watch_threads(false);
        }
        self.may_be_pending()
    }

    pub(super) fn watch_threads(&self, watches: bool) {
        match watches && self.spans_hosts {
            true => self.word.fetch_or(WATCHED, AcqRel),
            false => self.word.fetch_and(!WATCHED, AcqRel),
        };
    }

    /// Whether the calling thread need not wait for a deferred lock.
    pub(super) fn is_clear(&self, engine: &mut Engine) -> bool {
        let mut deferral = lock(&self.deferral);
        let is_granted = |it: &mut Deferral| {
            engine
                .find_target(it.window, it.rank)
                .is_none_or(|id| !engine.target(id).awaits_grant())
        };
        if deferral.take_if(is_granted).is_some() {
            self.word.fetch_and(!DEFERRED, AcqRel);
        }
        deferral.as_mut().is_none_or(|Deferral { owner, met, .. }| {
            *owner != thread::current().id()
                && self.word.load(Acquire) & THREADED != 0
                && met.get_or_insert_with(Instant::now).elapsed() > SECOND_THREADS_WAIT
        })
    }

    /// Its window and its target.
    pub(super) fn target(&self, engine: &Engine) -> Option<(Object, TargetId)> {
        let Deferral { window, rank, .. } = *lock(&self.deferral).as_ref()?;
        Some((Object::Window(window), engine.find_target(window, rank)?))
    }

    /// Counts an access epoch, during which no lock is deferred.
    #[inline(always)]
    pub fn count_epoch(&self) {
        if self.spans_hosts {
            self.word.fetch_add(EPOCH, AcqRel);
        }
    }

    #[inline(always)]
    pub fn end_epoch(&self) {
        if self.spans_hosts {
            self.word.fetch_sub(EPOCH, AcqRel);
        }
    }
}
