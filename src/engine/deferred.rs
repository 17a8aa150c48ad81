//! The one lock that a process may have asked for without waiting for the grant.
//!
//! Its operations follow the request, so lock, put and unlock cost one round trip. No other rank
//! must be able to tell. So a lock is deferred only while the process has no other access epoch, in
//! which it could be seen to load or store, and every call that others could notice first waits for
//! the grant: see [`Runtime::await_deferred_lock`].
//!
//! Threads blur this. Another thread's call may come after the lock, or be the very thing that the
//! lock's holder waits for, and only the program knows which. So deferring ends once a second thread
//! has called, unless the program has promised that its calls never overlap.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use super::{AccessId, Core, Runtime};
use crate::Result;

/// How long the second thread waits if it finds a lock deferred already.
const SECOND_THREADS_WAIT: Duration = Duration::from_secs(5);

/// A lock is deferred.
const DEFERRED: usize = 1;
/// A second thread may yet call, and one has.
const WATCHED: usize = 2;
const THREADED: usize = 4;
/// The unit in which the bits above those count the open access epochs.
const EPOCH: usize = 8;

/// What decides whether a lock may be deferred. It stays zero in a job on one host.
#[derive(Debug)]
pub struct OpenEpochs {
    word: AtomicUsize,
    first_thread: OnceLock<ThreadId>,
}

impl OpenEpochs {
    pub fn new(spans_hosts: bool) -> Self {
        Self {
            word: AtomicUsize::new(if spans_hosts { WATCHED } else { 0 }),
            first_thread: OnceLock::new(),
        }
    }

    fn note_thread(&self) {
        let this = thread::current().id();
        if self.word.load(Acquire) & WATCHED != 0 && *self.first_thread.get_or_init(|| this) != this
        {
            self.word.fetch_or(THREADED, AcqRel);
            self.word.fetch_and(!WATCHED, AcqRel);
        }
    }
}

#[derive(Debug, Default)]
pub struct Deferral {
    /// The access whose lock is deferred, and the thread that asked for it.
    lock: Option<(AccessId, ThreadId)>,
    /// When another thread met that lock.
    met: Option<Instant>,
}

impl Core {
    /// Counts a new epoch with its lock deferred, if that may be done. Returns whether it did.
    pub(crate) fn defer_lock(&mut self, id: AccessId) -> bool {
        let begin = |word| (word & !WATCHED == 0).then_some(word | EPOCH | DEFERRED);
        let defers = self.node.epochs.word.fetch_update(AcqRel, Acquire, begin).is_ok();
        if defers {
            self.deferral.lock = Some((id, thread::current().id()));
        }
        defers
    }

    /// Notes that the access has been granted its lock.
    pub(super) fn end_deferral(&mut self, id: AccessId) {
        if self.deferral.lock.take_if(|&mut (deferred, _)| deferred == id).is_some() {
            self.node.epochs.word.fetch_and(!DEFERRED, AcqRel);
        }
    }

    /// Whether the calling thread need not wait for a deferred lock.
    fn is_clear_of_deferred_lock(&mut self) -> bool {
        self.deferral.lock.is_none_or(|(_, owner)| {
            owner != thread::current().id()
                && self.node.epochs.word.load(Acquire) & THREADED != 0
                && self.deferral.met.get_or_insert_with(Instant::now).elapsed()
                    > SECOND_THREADS_WAIT
        })
    }
}

impl Runtime {
    #[inline(always)]
    pub(crate) fn has_deferred_lock(&self) -> bool {
        self.node().epochs.word.load(Acquire) & DEFERRED != 0
    }

    /// Returns once every lock that this process has asked for is held.
    ///
    /// It comes first in each call whose effect another rank could see, and in each that tells the
    /// program that something has not happened yet.
    #[inline(always)]
    pub(crate) fn await_deferred_lock(&self) -> Result<()> {
        let word = self.node().epochs.word.load(Acquire);
        if word & (DEFERRED | WATCHED) == 0 { Ok(()) } else { self.wait_for_grant() }
    }

    #[inline(never)]
    fn wait_for_grant(&self) -> Result<()> {
        self.node().epochs.note_thread();
        if !self.has_deferred_lock() {
            return Ok(());
        }
        self.wait_for_core(&Awaited(self), Core::is_clear_of_deferred_lock)
    }

    /// Promises, before any other call, that no two threads will be inside calls at once.
    pub fn promise_serialized_calls(&self) {
        self.node().epochs.word.fetch_and(!WATCHED, AcqRel);
    }

    /// Counts an access epoch, during which no lock is deferred, and awaits one that is.
    #[inline(always)]
    pub(crate) fn begin_epoch(&self) -> Result<()> {
        self.count_epoch();
        self.await_deferred_lock()
    }

    /// The first half of [`begin_epoch`](Self::begin_epoch), for a caller that cannot wait yet.
    #[inline(always)]
    pub(crate) fn count_epoch(&self) {
        if self.node().spans_hosts() {
            self.node().epochs.word.fetch_add(EPOCH, AcqRel);
        }
    }

    #[inline(always)]
    pub(crate) fn end_epoch(&self) {
        if self.node().spans_hosts() {
            self.node().epochs.word.fetch_sub(EPOCH, AcqRel);
        }
    }
}

/// Names the wait for a deferred lock.
struct Awaited<'a>(&'a Runtime);

impl std::fmt::Display for Awaited<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let core = self.0.core();
        let lock = core.deferral.lock.map(|(id, _)| {
            format!(
                " on window {:#x}, for {}",
                core.accesses[id.0].window_id,
                core.describe_access(id)
            )
        });
        drop(core);
        write!(f, "lock{}", lock.unwrap_or_default())
    }
}
