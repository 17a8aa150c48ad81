//! Opens a target for the first operation of an epoch, closes it at the end, and waits for the
//! operations in between.

use std::fmt::Write;
use std::sync::atomic::Ordering::{Relaxed, Release};

use smallvec::SmallVec;

use super::epoch::{Admission, Epochs};
use super::{CLOSED, Window};
use crate::Result;
use crate::engine::{AccessId, Core, Flush, Locked};
use crate::error::ensure;

impl Window {
    /// The access to `rank`, which is not mapped.
    pub(super) fn access(&self, core: &mut Core, rank: u32) -> Result<AccessId> {
        let near = self.near(rank).map(|(_, near)| (near.part.size, near.part.unit));
        core.ensure_access(self.key, rank, self.comm.group().member(rank), near.or(self.uniform))
    }

    /// Waits for whatever the epoch needs before the operation `verb` may go to `rank`.
    #[inline(never)]
    pub(super) fn open(&self, verb: &str, rank: u32) -> Result<()> {
        self.check_rank(rank)?;
        let mut epochs = self.epochs.lock();
        let begins_fence_epoch = epochs.is_idle();
        let admission = epochs.admit(verb, rank)?;
        if begins_fence_epoch {
            self.runtime().count_epoch();
        }
        // A passive epoch has done its waiting, or else it is the deferred lock's own.
        if admission == Admission::AfterPost
            || (admission == Admission::Active && self.runtime().has_deferred_lock())
        {
            drop(epochs);
            self.runtime().await_deferred_lock()?;
            if admission == Admission::AfterPost {
                self.await_post(rank)?;
            }
            epochs = self.epochs.lock();
            // Another thread may have ended the epoch.
            ensure!(!epochs.is_idle(), RmaSync, "{verb} on rank {rank} has outlasted its epoch");
            epochs.admit(verb, rank)?;
        }
        self.mark_open(&mut epochs, rank)
    }

    /// Lets operations through to `rank`.
    #[inline(always)]
    pub(super) fn mark_open(&self, epochs: &mut Epochs, rank: u32) -> Result<()> {
        let was_open = match self.near(rank) {
            Some((_, near)) if near.mapped => {
                let was_open = near.open_for.load(Relaxed) == rank;
                near.open_for.store(rank, Release);
                was_open
            }
            _ => {
                let mut core = self.runtime().core();
                let id = self.access(&mut core, rank)?;
                core.access(id).passive = epochs.is_passive();
                std::mem::replace(&mut core.access(id).open, true)
            }
        };
        if !was_open && epochs.closes_together() {
            epochs.opened.push(rank);
        }
        Ok(())
    }

    /// Stops letting operations through to `rank`. Returns its access, if it was open and has one.
    #[inline(always)]
    pub(super) fn close(&self, rank: u32) -> Option<AccessId> {
        if let Some((_, near)) = self.near(rank).filter(|(_, near)| near.mapped) {
            near.open_for.store(CLOSED, Relaxed);
            return None;
        }
        if let Some(migration) = &self.migration {
            migration.forget(rank);
        }
        let mut core = self.runtime().core();
        core.find_access(self.key, rank).filter(|&id| std::mem::take(&mut core.access(id).open))
    }

    /// Closes the targets of a fence, start or lock_all epoch, and tells `closed` of their accesses.
    #[inline]
    pub(super) fn close_all(&self, epochs: &mut Epochs, closed: impl FnMut(AccessId)) {
        epochs.opened.drain(..).filter_map(|rank| self.close(rank)).for_each(closed);
    }

    /// Waits for the operations so far on every target: for their buffers, or if `remote` for
    /// their effect.
    #[inline]
    pub(super) fn flush_dirty(&self, call: &str, remote: bool) -> Result<()> {
        if self.all_mapped {
            return Ok(());
        }
        let mut core = self.runtime().core();
        let dirty = core.dirty_accesses(self.key, remote);
        if dirty.is_empty() {
            return Ok(());
        }
        self.flush_accesses(core, call, &dirty, remote)
    }

    /// As [`flush_dirty`](Self::flush_dirty), for `accesses`. A fault that a target has reported
    /// is returned only after all of them are complete.
    pub(super) fn flush_accesses<'a>(
        &'a self,
        mut core: Locked<'a>,
        call: &str,
        accesses: &[AccessId],
        remote: bool,
    ) -> Result<()> {
        let mut several = SmallVec::<[_; 4]>::new();
        let flushes: &mut [Flush] = match *accesses {
            [id] => &mut [core.begin_flush(id, remote)],
            _ => {
                accesses.iter().for_each(|&id| several.push(core.begin_flush(id, remote)));
                &mut several
            }
        };
        let (mut pending, mut fault) = (flushes.len(), Ok(()));
        let mut poll = |core: &mut Core| {
            for index in (0..pending).rev() {
                if core.poll_flush(&mut flushes[index]) {
                    if fault.is_ok() {
                        fault = core.take_fault(flushes[index].access);
                    }
                    pending -= 1;
                    flushes[index] = flushes[pending];
                }
            }
            pending == 0
        };
        if !poll(&mut core) {
            drop(core);
            let what = self.describe(call, |f| {
                let core = self.runtime().core();
                accesses
                    .iter()
                    .take(8)
                    .try_for_each(|&id| write!(f, "{}; ", core.describe_access(id)))
            });
            self.runtime().wait_for_core(&what, poll)?;
        }
        fault
    }

    /// Names a wait of `call` on this window, for `detail` to explain.
    pub(super) fn describe<'a>(
        &'a self,
        call: &'a str,
        detail: impl Fn(&mut String) -> std::fmt::Result + 'a,
    ) -> impl std::fmt::Display + 'a {
        Wait { window: self, call, detail }
    }
}

struct Wait<'a, F> {
    window: &'a Window,
    call: &'a str,
    detail: F,
}

impl<F: Fn(&mut String) -> std::fmt::Result> std::fmt::Display for Wait<'_, F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut detail = String::new();
        (self.detail)(&mut detail)?;
        let (id, detail) = (self.window.comm.context(), detail.trim_end_matches([';', ' ']));
        write!(f, "{} on window {id:#x}, for {detail}", self.call)
    }
}
