//! Tells when addresses of this process get other pages, so that a registration is never used stale.
//!
//! Two kinds of memory can be [watched](watch): Farside's heaps, which report their own changes, and
//! private anonymous memory, whose changes the kernel reports. Nothing else can, since the pages of a
//! file or of shared memory change with no call in this process.
//!
//! libfabric and UCX have monitors too, but none that is sound in a library. Their hooks miss a raw
//! system call, and libfabric's `userfaultfd` thread hears of an `munmap` only after another thread
//! may have mapped the same addresses.

mod kernel;
mod log;
mod mappings;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use rangemap::RangeSet;

use crate::{Error, Result};
use kernel::Kernel;
use log::LOG;

/// What is reported when it is not known what has changed.
const EVERYTHING: Range<usize> = 0..usize::MAX;
/// How often a reader yields to a change in progress, before it assumes the worst.
const PATIENCE: usize = 64;

static OWN: LazyLock<Mutex<RangeSet<usize>>> = LazyLock::new(Mutex::default);

fn own() -> MutexGuard<'static, RangeSet<usize>> {
    OWN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Memory of Farside's own, which can be watched while this lives.
#[derive(Debug)]
pub(crate) struct Owned(Range<usize>);

impl Owned {
    pub fn new(bytes: Range<usize>) -> Self {
        own().insert(bytes.clone());
        Self(bytes)
    }

    /// Its `bytes` have got other pages. Nobody has used them since.
    pub fn report(&self, bytes: Range<usize>) {
        LOG.write(|record| record(bytes));
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        own().remove(self.0.clone());
        self.report(self.0.clone());
    }
}

/// Whether the kernel reports changes to private memory. The error says why not.
pub fn availability() -> Result<()> {
    Kernel::get().map(drop).map_err(|cause| Error::Unavailable(cause.to_owned()))
}

/// Has every later change to the pages of `bytes` reported. Returns whether that is certain, in which
/// case they are writable too.
pub fn watch(bytes: Range<usize>) -> bool {
    if !LOG.open() {
        return false;
    }
    let is_own = own().gaps(&bytes).next().is_none();
    let Some(found) = mappings::around(bytes).filter(|it| it.is_writable) else { return false };
    // Whole mappings are watched: a part would be split off, and `mremap` takes only one mapping.
    let ask_kernel = || Kernel::get().is_ok_and(|kernel| kernel.watch(found.bytes.clone()));
    ((is_own || found.is_anonymous) && ask_kernel()) || is_own
}

/// One reader's place among the changes.
#[derive(Debug, Default)]
pub struct Changes {
    read: u64,
}

impl Changes {
    /// Whether a change has been reported since the last [`take`](Self::take). One that is still in
    /// progress may be missing.
    #[inline]
    pub fn are_waiting(&self) -> bool {
        LOG.written() != self.read
    }

    /// Gives `changed` the addresses whose pages may have changed since the last call, on any thread.
    pub fn take(&mut self, mut changed: impl FnMut(Range<usize>)) {
        let is_settled = |_| {
            let is_settled = !Kernel::is_changing() && !LOG.is_being_written();
            if !is_settled {
                std::thread::yield_now();
            }
            is_settled
        };
        if !((0..PATIENCE).any(is_settled) && LOG.read(&mut self.read, &mut changed)) {
            changed(EVERYTHING);
        }
    }

    /// Returns a descriptor that the next report makes readable, once anything is watched.
    pub fn arm(&self) -> Option<BorrowedFd<'static>> {
        LOG.descriptor().inspect(|bell| _ = rustix::io::read(bell, &mut [0; 8]))
    }
}
