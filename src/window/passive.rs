//! Passive-target synchronisation: the epochs of locks, and flushes.
//!
//! As far as any rank can tell, a lock is held from the return of its call.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use smallvec::SmallVec;

use super::active::set_aside;
use super::dynamic::DynamicTarget;
use super::epochs::{Held, Hold};
use super::locks::Locks;
use super::{Assert, Window};
use crate::Result;
use crate::engine::Engine;
use crate::part::LockKind;
use crate::profile::{Call, Cause};
use crate::protocol::{Completeness, TargetId};

impl Window {
    #[inline(always)]
    fn locks(&self) -> Locks<'_> {
        Locks(&self.targets)
    }

    /// Starts an epoch on `rank`.
    #[inline]
    pub fn lock(&self, kind: LockKind, rank: u32, assert: Assert) -> Result<()> {
        let runtime = self.runtime();
        if let Some(local) = self.targets.mapped_as_expected(rank).filter(|_| !assert.no_check)
            && !runtime.deferred_lock().may_be_pending()
            && let Some(mut epochs) = self.epochs.try_state()
            && epochs.is_idle()
            && self.locks().try_lock_directly(local, kind)
        {
            epochs.lock_first(Held { rank, kind, hold: Hold::Directly });
            self.epochs.set_passive(true);
            local.set_open(true);
            drop(epochs);
            return runtime.begin_epoch();
        }
        self.lock_in_general(kind, rank, assert)
    }

    #[inline(never)]
    fn lock_in_general(&self, kind: LockKind, rank: u32, assert: Assert) -> Result<()> {
        self.targets.check_rank(rank)?;
        let mut epochs = self.epochs.state();
        let demand = epochs.lock(Held { rank, kind, hold: Hold::InTransit })?;
        self.epochs.set_passive(true);
        drop(epochs);
        self.runtime().await_deferred_lock()?;
        let hold = match self.targets.local(rank) {
            _ if assert.no_check => Hold::ByPromise,
            Some(local) if self.locks().try_lock_directly(local, kind) => Hold::Directly,
            Some(local) => self.locks().lock_local(local, kind, demand)?,
            None => self.locks().lock_remote(rank, kind, demand)?,
        };
        if hold != Hold::ByMessage {
            self.runtime().begin_epoch()?;
        }
        let mut epochs = self.epochs.state();
        epochs.held(rank).into_iter().for_each(|lock| lock.hold = hold);
        self.targets.open(rank, true).map(drop)
    }

    /// Completes the operations on `rank`, and ends its epoch.
    #[inline]
    pub fn unlock(&self, rank: u32) -> Result<()> {
        self.publish_part();
        if let Some(local) = self.targets.open_and_mapped(rank)
            && let Some(mut epochs) = self.epochs.try_state()
            && let Some(kind) = epochs.unlock_only(rank)
        {
            local.set_open(false);
            self.epochs.set_passive(false);
            self.locks().unlock_directly(local, kind);
            self.runtime().deferred_lock().end_epoch();
            return Ok(());
        }
        self.unlock_in_general(rank)
    }

    #[inline(never)]
    fn unlock_in_general(&self, rank: u32) -> Result<()> {
        self.targets.check_rank(rank)?;
        let mut epochs = self.epochs.state();
        let held = epochs.begin_unlock(rank)?;
        let mut fault = Ok(());
        if let Some(id) = self.close(rank) {
            drop(epochs);
            fault = set_aside(self.unlock_targets("unlock", &[id]))?;
            epochs = self.epochs.state();
        }
        self.locks().release_lock(held);
        epochs.unlock(rank);
        self.epochs.set_passive(epochs.is_passive());
        self.runtime().deferred_lock().end_epoch();
        fault
    }

    /// Starts an epoch with a shared lock on every rank. It takes them all at once.
    pub fn lock_all(&self, assert: Assert) -> Result<()> {
        self.epochs.state().lock_all()?;
        self.runtime().begin_epoch()?;
        let hold =
            if assert.no_check { Hold::ByPromise } else { self.locks().lock_every_rank()? };
        self.epochs.state().hold_all(hold);
        self.epochs.set_passive(true);
        Ok(())
    }

    /// Completes all operations, and ends the epoch of [`lock_all`](Self::lock_all).
    pub fn unlock_all(&self) -> Result<()> {
        self.publish_part();
        let mut epochs = self.epochs.state();
        let hold = epochs.begin_unlock_all()?;
        let mut unmapped = SmallVec::<[_; 8]>::new();
        self.close_all(&mut epochs, |id| unmapped.push(id));
        let mut fault = Ok(());
        if !unmapped.is_empty() {
            drop(epochs);
            fault = set_aside(self.unlock_targets("unlock_all", &unmapped))?;
            epochs = self.epochs.state();
        }
        fence(SeqCst);
        if hold == Hold::InGate {
            self.locks().leave_gate();
        }
        epochs.unlock_all();
        self.epochs.set_passive(false);
        self.runtime().deferred_lock().end_epoch();
        fault
    }

    /// Sends each unlock behind its operations, and waits for all of them.
    fn unlock_targets(&self, call: &str, targets: &[TargetId]) -> Result<()> {
        let mut engine = self.runtime().engine();
        let are_issued =
            |engine: &mut Engine| targets.iter().all(|&id| engine.target(id).is_issued());
        if !are_issued(&mut engine) {
            let what = self.targets.describe(call, || "its transfers".into());
            let _wait = self.targets.time_targets(&mut engine, targets, Cause::Transfers);
            self.runtime().wait_for_engine(engine, &what, are_issued)?;
            engine = self.runtime().engine();
        }
        targets.iter().for_each(|&id| engine.target(id).unlock());
        self.targets.flush(engine, call, targets, Completeness::Remote)
    }

    /// Returns once the operations so far on `rank` are complete at the target.
    #[inline(always)]
    pub fn flush(&self, rank: u32) -> Result<()> {
        if self.try_flush(rank) { Ok(()) } else { self.flush_one(rank, Completeness::Remote) }
    }

    /// Does a [`flush`](Self::flush) of an open, mapped target, or else nothing. Returns which.
    #[inline(always)]
    pub fn try_flush(&self, rank: u32) -> bool {
        let mapped = self.is_flushed_at_once(rank);
        if mapped {
            fence(SeqCst);
        }
        mapped
    }

    /// Returns once the buffers of the operations so far on `rank` are free.
    #[inline]
    pub fn flush_local(&self, rank: u32) -> Result<()> {
        if self.is_flushed_at_once(rank) {
            Ok(())
        } else {
            self.flush_one(rank, Completeness::Local)
        }
    }

    #[inline(always)]
    fn is_flushed_at_once(&self, rank: u32) -> bool {
        self.targets.open_and_mapped(rank).is_some() && self.epochs.flushes_at_once()
    }

    #[inline(never)]
    fn flush_one(&self, rank: u32, goal: Completeness) -> Result<()> {
        let target = self.targets.attaching_as_expected(rank);
        let is_complete = target.is_some_and(|it| it.is_open_and_complete(rank))
            || self.targets.open_and_mapped(rank).is_some();
        if !(is_complete && self.epochs.is_passive()) {
            return self.flush_in_general(rank, goal);
        }
        // A program may be polling its own part for what a neighbour is sending to it.
        self.runtime().read_letters();
        if goal == Completeness::Remote {
            fence(SeqCst);
        }
        Ok(())
    }

    #[inline(never)]
    fn flush_in_general(&self, rank: u32, goal: Completeness) -> Result<()> {
        let _call = self.time_flush(["flush", "flush_local"], goal);
        let dynamic = self.targets.attaching(rank).map(|(_, target)| target);
        if let Some(target) = dynamic {
            // Some of its regions may be mapped.
            fence(SeqCst);
            if target.is_open_and_complete(rank) && self.epochs.is_passive() {
                return Ok(());
            }
        }
        if !self.targets.are_all_mapped()
            && let mut held = self.runtime().hold_engine()
            && let Some(id) = held.engine.find_target(self.targets.id(), rank)
            && let (needs_step, mut target) = (held.engine.needs_step(), held.engine.target(id))
            && target.is_open()
            && target.is_passive()
        {
            if target.is_complete() && !needs_step {
                dynamic.into_iter().for_each(DynamicTarget::note_complete);
                return target.skip_flush();
            }
            return self.targets.flush(held.into(), "flush", &[id], goal);
        }
        self.targets.check_rank(rank)?;
        self.epochs.state().check_flush(Some(rank))?;
        if self.targets.mapped(rank).is_some() {
            // A program may poll with flushes alone, and the next then takes the fast path.
            self.issuer().open("flush", rank)?;
        }
        fence(SeqCst);
        Ok(())
    }

    /// As [`flush`](Self::flush), for every target that has work outstanding.
    #[inline]
    pub fn flush_all(&self) -> Result<()> {
        self.flush_every(Completeness::Remote)
    }

    /// As [`flush_local`](Self::flush_local), for every target that has work outstanding.
    #[inline]
    pub fn flush_local_all(&self) -> Result<()> {
        self.flush_every(Completeness::Local)
    }

    /// Does a flush of all targets if they are mapped, or else nothing. Returns which. Unless it `is_remote`, it
    /// is a local one.
    #[inline(always)]
    pub fn try_flush_all(&self, is_remote: bool) -> bool {
        let is_flushed = self.epochs.is_passive()
            && self.targets.are_all_mapped()
            && !self.targets.is_flush_timed();
        if is_flushed && is_remote {
            fence(SeqCst);
        }
        is_flushed
    }

    #[inline(always)]
    fn flush_every(&self, goal: Completeness) -> Result<()> {
        if self.try_flush_all(goal == Completeness::Remote) {
            Ok(())
        } else {
            self.flush_all_in_general(goal)
        }
    }

    #[inline(never)]
    fn flush_all_in_general(&self, goal: Completeness) -> Result<()> {
        let _call = self.time_flush(["flush_all", "flush_local_all"], goal);
        if !self.epochs.is_passive() {
            self.check_flush_all()?;
        }
        if goal == Completeness::Remote {
            fence(SeqCst);
        }
        self.targets.flush_dirty("flush_all", goal)
    }

    /// Times a flush, which has the `remote` or the `local` name, if it is the first behind an operation. Any other
    /// is timed only if it has to wait.
    #[inline(always)]
    fn time_flush(
        &self,
        [remote, local]: [&'static str; 2],
        goal: Completeness,
    ) -> Option<Call<'_>> {
        let profile = self.targets.is_flush_timed().then(|| self.runtime().profile())??;
        let is_remote = goal == Completeness::Remote;
        let call = self.targets.time(if is_remote { remote } else { local });
        self.targets.time_next_flush(profile.note_flush(self.targets.id(), is_remote));
        call
    }

    #[cold]
    fn check_flush_all(&self) -> Result<()> {
        self.epochs.state().check_flush(None)
    }

    /// Orders this thread's loads and stores of window memory against operations.
    pub fn sync(&self) -> Result<()> {
        self.publish_part();
        fence(SeqCst);
        if let Some(migration) = &self.migration {
            migration.forget_all();
        }
        // A program may call this in a loop that polls its own memory.
        self.runtime().progress()
    }
}
