//! The one lock that a process may have asked for without waiting for the grant.
//!
//! Its operations follow the request, so lock, put and unlock cost one round trip. No other rank
//! must be able to tell. So a lock is deferred only while the process has no other access epoch, in
//! which it could be seen to load or store, and every call that others could notice first waits for
//! the grant: see [`Runtime::await_deferred_lock`].

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use super::{AccessId, Core, Runtime};
use crate::Result;

/// How long a thread waits for the deferred lock of another. Its call may come after that lock, or
/// be the very thing that the lock's holder waits for, and only the program knows which. That doubt
/// arises once: from then on the process defers no lock.
const OTHER_THREADS_WAIT: Duration = Duration::from_secs(5);

/// The bit that says that a lock is deferred, and the unit in which the bits above it count.
const DEFERRED: usize = 1;
const EPOCH: usize = 2;

/// The access epochs that the process has open, in a job that spans hosts.
#[derive(Debug, Default)]
pub struct OpenEpochs(AtomicUsize);

#[derive(Debug, Default)]
pub struct Deferral {
    /// The access whose lock is deferred, and the thread that asked for it.
    lock: Option<(AccessId, ThreadId)>,
    /// When another thread first met such a lock.
    met: Option<Instant>,
}

impl Core {
    /// Counts a new epoch with its lock deferred, if that may be done. Returns whether it did.
    pub(crate) fn defer_lock(&mut self, id: AccessId) -> bool {
        let epochs = &self.node.epochs.0;
        let defers = self.deferral.met.is_none()
            && epochs.compare_exchange(0, EPOCH | DEFERRED, AcqRel, Acquire).is_ok();
        if defers {
            self.deferral.lock = Some((id, thread::current().id()));
        }
        defers
    }

    /// Notes that the access has been granted its lock.
    pub(super) fn end_deferral(&mut self, id: AccessId) {
        if self.deferral.lock.take_if(|&mut (deferred, _)| deferred == id).is_some() {
            self.node.epochs.0.fetch_and(!DEFERRED, AcqRel);
        }
    }

    /// Whether the calling thread need not wait for a deferred lock.
    fn is_clear_of_deferred_lock(&mut self) -> bool {
        self.deferral.lock.is_none_or(|(_, owner)| {
            owner != thread::current().id()
                && self.deferral.met.get_or_insert_with(Instant::now).elapsed() > OTHER_THREADS_WAIT
        })
    }
}

impl Runtime {
    #[inline(always)]
    pub(crate) fn has_deferred_lock(&self) -> bool {
        self.node().epochs.0.load(Acquire) & DEFERRED != 0
    }

    /// Returns once every lock that this process has asked for is held.
    ///
    /// It comes first in each call whose effect another rank could see, and in each that tells the
    /// program that something has not happened yet.
    #[inline(always)]
    pub(crate) fn await_deferred_lock(&self) -> Result<()> {
        if self.has_deferred_lock() { self.wait_for_grant() } else { Ok(()) }
    }

    #[cold]
    fn wait_for_grant(&self) -> Result<()> {
        self.wait_for_core(&Awaited(self), Core::is_clear_of_deferred_lock)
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
            self.node().epochs.0.fetch_add(EPOCH, AcqRel);
        }
    }

    #[inline(always)]
    pub(crate) fn end_epoch(&self) {
        if self.node().spans_hosts() {
            self.node().epochs.0.fetch_sub(EPOCH, AcqRel);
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
