//! Tells when addresses of this process get other pages, so that a registration is never used stale.
//!
//! Two kinds of memory can be [watched](Monitor::watch): Farside's heaps, which report their own changes, and
//! private anonymous memory, whose changes the kernel reports. Nothing else can, since the pages of a
//! file or of shared memory change with no call in this process.
//!
//! libfabric and UCX have monitors too, but none that is sound in a library. Their hooks miss a raw
//! system call, and libfabric's `userfaultfd` thread hears of an `munmap` only after another thread
//! may have mapped the same addresses.

mod kernel;
mod log;
mod mappings;
mod reader;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};

use rangemap::RangeSet;
use smallvec::SmallVec;

use crate::{Error, Result};
use kernel::{Kernel, State};
use log::LOG;
use mappings::Mapping;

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

/// What the monitors of a process share, since a mapping can have only one `userfaultfd`.
struct Shared(std::io::Result<Kernel>);

impl Shared {
    fn get() -> Arc<Self> {
        static SHARED: Mutex<Weak<Shared>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        shared.upgrade().unwrap_or_else(|| {
            let new = Arc::new(Self(Kernel::start()));
            LOG.listen();
            *shared = Arc::downgrade(&new);
            new
        })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        LOG.leave();
    }
}

/// Whether the kernel reports changes to private memory. The error says why not.
pub fn availability() -> Result<()> {
    let unavailable = |cause| Error::Unavailable(format!("userfaultfd: {cause}"));
    Shared::get().0.as_ref().map(drop).map_err(unavailable)
}

/// The mappings in which the kernel watches some memory. A heap's needs none.
#[derive(Debug, Default)]
pub struct Watch(Vec<Range<usize>>);

impl Watch {
    /// What each of them has of `bytes`.
    pub fn parts(&self, bytes: &Range<usize>) -> SmallVec<[Range<usize>; 2]> {
        let parts = self.0.iter().map(|it| it.start.max(bytes.start)..it.end.min(bytes.end));
        parts.filter(|part| !part.is_empty()).collect()
    }
}

/// Watches memory for as long as it lives. The first call starts a thread, which the last monitor ends.
#[derive(Default)]
pub struct Monitor {
    shared: Option<Arc<Shared>>,
    /// Its place in the log.
    read: u64,
}

impl Monitor {
    /// Has every later change to the pages of `bytes` reported, if that can be. They are then writable too,
    /// unless the program has protected a heap's.
    pub fn watch(&mut self, bytes: Range<usize>) -> Option<Watch> {
        let Shared(kernel) = &**self.shared.get_or_insert_with(Shared::get);
        let segment = own().get(&bytes.start).filter(|segment| bytes.end <= segment.end).cloned();
        if let Some(segment) = segment {
            // Where it can, the kernel reports what the program does to such memory.
            kernel.iter().for_each(|kernel| _ = kernel.watch(segment.clone()));
            return Some(Watch::default());
        }
        let (kernel, found) = (kernel.as_ref().ok()?, mappings::around(bytes)?);
        // Whole mappings are watched: a part would be split off, and `mremap` takes only one mapping.
        let watch = |Mapping { bytes, .. }| {
            if kernel.state(Some(bytes.start..bytes.start + 1)) != State::Watched {
                // It may have taken the place of a watched one without a report, which would now be hidden.
                LOG.write(|record| record(bytes.clone()));
            }
            kernel.watch(bytes.clone()).then_some(bytes)
        };
        found.iter().all(|it| it.is_writable && it.is_anonymous).then_some(())?;
        found.into_iter().map(watch).collect::<Option<_>>().map(Watch)
    }

    fn state(&self, parts: &[Range<usize>]) -> State {
        let Some(Shared(Ok(kernel))) = self.shared.as_deref() else { return State::Watched };
        let worst = parts.iter().map(|part| kernel.state(Some(part.clone()))).max();
        worst.unwrap_or_else(|| kernel.state(None))
    }

    /// Whether a change has been reported since the last [`take`](Self::take_changes). One that is still in
    /// progress may be missing.
    #[inline]
    pub fn has_news(&self) -> bool {
        LOG.written() != self.read
    }

    /// Gives `changed` the addresses whose pages may have changed since the last call, on any thread.
    /// The [parts](Watch::parts) that are `in_question` are also checked for a change with no report.
    pub fn take_changes(
        &mut self,
        in_question: &[Range<usize>],
        mut changed: impl FnMut(Range<usize>),
    ) {
        let settled = (0..PATIENCE).find_map(|_| match self.state(in_question) {
            state if state != State::Changing && !LOG.is_being_written() => Some(state),
            _ => {
                std::thread::yield_now();
                None
            }
        });
        match settled.filter(|_| LOG.read(&mut self.read, &mut changed)) {
            Some(State::Watched) => {}
            Some(_) if !in_question.is_empty() => in_question.iter().cloned().for_each(changed),
            _ => changed(EVERYTHING),
        }
    }

    /// Returns a descriptor that the next report makes readable, once anything is watched.
    pub fn arm(&self) -> Option<BorrowedFd<'static>> {
        LOG.descriptor().inspect(|bell| _ = rustix::io::read(bell, &mut [0; 8]))
    }
}
