//! Passive-target synchronisation: the epochs of locks, and flushes.
//!
//! As far as any rank can tell, a lock is held from the return of its call.

use std::fmt::Write;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use smallvec::SmallVec;

use super::active::deferred;
use super::epoch::{Held, Hold};
use super::{Assert, CLOSED, Window};
use crate::Result;
use crate::engine::AccessId;
use crate::part::LockKind;

impl Window {
    /// Starts an epoch on `rank`.
    #[inline]
    pub fn lock(&self, kind: LockKind, rank: u32, assert: Assert) -> Result<()> {
        let runtime = self.runtime();
        if let Some(near) = self.expected(rank).filter(|near| near.mapped && !assert.no_check)
            && !runtime.has_deferred_lock()
            && let Some(mut epochs) = self.epochs.try_lock()
            && epochs.is_idle()
            && self.try_lock_directly(near, kind)
        {
            epochs.lock_first(Held { rank, kind, hold: Hold::Directly });
            self.passive.store(true, Relaxed);
            near.open_for.store(rank, Release);
            drop(epochs);
            return runtime.begin_epoch();
        }
        self.lock_in_general(kind, rank, assert)
    }

    #[inline(never)]
    fn lock_in_general(&self, kind: LockKind, rank: u32, assert: Assert) -> Result<()> {
        self.check_rank(rank)?;
        let mut epochs = self.epochs.lock();
        let demand = epochs.lock(Held { rank, kind, hold: Hold::InTransit })?;
        self.passive.store(true, Relaxed);
        drop(epochs);
        self.runtime().await_deferred_lock()?;
        let hold = match self.near(rank) {
            _ if assert.no_check => Hold::ByPromise,
            Some((_, near)) if self.try_lock_directly(near, kind) => Hold::Directly,
            Some((_, near)) => self.lock_near(near, kind, demand)?,
            None => self.lock_remote(rank, kind, demand)?,
        };
        if hold != Hold::ByMessage {
            self.runtime().begin_epoch()?;
        }
        let mut epochs = self.epochs.lock();
        epochs.held(rank).into_iter().for_each(|lock| lock.hold = hold);
        self.mark_open(&mut epochs, rank)
    }

    /// Completes the operations on `rank`, and ends its epoch.
    #[inline]
    pub fn unlock(&self, rank: u32) -> Result<()> {
        self.publish_part();
        if let Some(near) = self.open_and_mapped(rank)
            && let Some(mut epochs) = self.epochs.try_lock()
            && let Some(kind) = epochs.unlock_only(rank)
        {
            near.open_for.store(CLOSED, Relaxed);
            self.passive.store(false, Relaxed);
            self.unlock_directly(near, kind);
            self.runtime().end_epoch();
            return Ok(());
        }
        self.unlock_in_general(rank)
    }

    #[inline(never)]
    fn unlock_in_general(&self, rank: u32) -> Result<()> {
        self.check_rank(rank)?;
        let mut epochs = self.epochs.lock();
        let held = epochs.begin_unlock(rank)?;
        let mut fault = Ok(());
        if let Some(access) = self.close(rank) {
            drop(epochs);
            fault = deferred(self.unlock_accesses("unlock", &[access]))?;
            epochs = self.epochs.lock();
        }
        self.release_lock(held);
        epochs.unlock(rank);
        self.passive.store(epochs.is_passive(), Relaxed);
        self.runtime().end_epoch();
        fault
    }

    /// Starts an epoch with a shared lock on every rank. It takes them all at once.
    pub fn lock_all(&self, assert: Assert) -> Result<()> {
        self.epochs.lock().lock_all()?;
        self.runtime().begin_epoch()?;
        let hold = if assert.no_check { Hold::ByPromise } else { self.lock_every_rank()? };
        self.epochs.lock().hold_all(hold);
        self.passive.store(true, Relaxed);
        Ok(())
    }

    /// Completes all operations, and ends the epoch of [`lock_all`](Self::lock_all).
    pub fn unlock_all(&self) -> Result<()> {
        self.publish_part();
        let mut epochs = self.epochs.lock();
        let hold = epochs.begin_unlock_all()?;
        let mut accesses = SmallVec::<[_; 8]>::new();
        self.close_all(&mut epochs, |access| accesses.push(access));
        let mut fault = Ok(());
        if !accesses.is_empty() {
            drop(epochs);
            fault = deferred(self.unlock_accesses("unlock_all", &accesses))?;
            epochs = self.epochs.lock();
        }
        fence(SeqCst);
        if hold == Hold::InGate {
            self.leave_gate();
        }
        epochs.end();
        self.passive.store(false, Relaxed);
        self.runtime().end_epoch();
        fault
    }

    /// Sends each unlock behind its operations, and waits for all of them.
    fn unlock_accesses(&self, call: &str, accesses: &[AccessId]) -> Result<()> {
        let mut core = self.runtime().core();
        if !accesses.iter().all(|&id| core.is_issued(id)) {
            drop(core);
            let what = self.describe(call, |f| write!(f, "its transfers"));
            self.runtime()
                .wait_for_core(&what, |core| accesses.iter().all(|&id| core.is_issued(id)))?;
            core = self.runtime().core();
        }
        accesses.iter().for_each(|&id| core.unlock(id));
        self.flush_accesses(core, call, accesses, true)
    }

    /// Returns once the operations so far on `rank` are complete at the target.
    #[inline(always)]
    pub fn flush(&self, rank: u32) -> Result<()> {
        if self.try_flush(rank) { Ok(()) } else { self.flush_one(rank, true) }
    }

    /// Does a [`flush`](Self::flush) of an open, mapped target, or else nothing. Returns which.
    #[inline(always)]
    pub fn try_flush(&self, rank: u32) -> bool {
        let mapped = self.open_and_mapped(rank).is_some() && self.passive.load(Relaxed);
        if mapped {
            fence(SeqCst);
        }
        mapped
    }

    /// Returns once the buffers of the operations so far on `rank` are free.
    #[inline]
    pub fn flush_local(&self, rank: u32) -> Result<()> {
        if self.open_and_mapped(rank).is_some() && self.passive.load(Relaxed) {
            return Ok(());
        }
        self.flush_one(rank, false)
    }

    #[inline(never)]
    fn flush_one(&self, rank: u32, remote: bool) -> Result<()> {
        let _span = tracing::trace_span!("flush", rank).entered();
        if !self.all_mapped
            && let Ok(mut core) = self.live_core()
            && let Some(id) = core.find_access(self.key, rank)
            && core.access(id).open
            && core.access(id).passive
        {
            if core.is_complete(id) && !core.is_busy() {
                core.access(id).copies = 0;
                return core.take_fault(id);
            }
            return self.flush_accesses(core, "flush", &[id], remote);
        }
        self.check_rank(rank)?;
        self.epochs.lock().check_flush(Some(rank))?;
        if self.near(rank).is_some_and(|(_, near)| near.mapped) {
            // A program may poll with flushes alone, and the next then takes the short way.
            self.open("flush", rank)?;
        }
        fence(SeqCst);
        Ok(())
    }

    /// As [`flush`](Self::flush), for every target that has work outstanding.
    pub fn flush_all(&self) -> Result<()> {
        self.flush_every(true)
    }

    /// As [`flush_local`](Self::flush_local), for every target that has work outstanding.
    pub fn flush_local_all(&self) -> Result<()> {
        self.flush_every(false)
    }

    fn flush_every(&self, remote: bool) -> Result<()> {
        let _span = tracing::trace_span!("flush all").entered();
        if !self.passive.load(Relaxed) {
            self.epochs.lock().check_flush(None)?;
        }
        fence(SeqCst);
        self.flush_dirty("flush_all", remote)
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
