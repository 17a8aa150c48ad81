//! Takes and releases the locks of passive epochs.
//!
//! A neighbour's lock is taken in its control block, and that of a rank on another host by that
//! rank's engine. `lock_all` takes no part's lock. It enters the host's [gate](crate::part::gate),
//! which keeps out every exclusive lock.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use super::epochs::{Held, Hold};
use super::targets::Targets;
use crate::Result;
use crate::part::gate::{Demand, Gate, Mode, Ticket};
use crate::part::{Claim, LockKind, Recaller, wall_clock};
use crate::path::LocalTarget;
use crate::profile::Cause;

/// The locks of a window's targets.
#[derive(Clone, Copy)]
pub struct Locks<'a>(pub &'a Targets);

impl<'a> Locks<'a> {
    #[inline(always)]
    fn gate(self) -> &'a Gate {
        self.0.all_local()[0].part().control().gate()
    }

    /// Takes a neighbour's lock if that needs neither a wait nor the gate's count. Returns whether
    /// it did.
    #[inline(always)]
    pub fn try_lock_directly(self, local: &LocalTarget, kind: LockKind) -> bool {
        if !local.part().control().lock().try_take(kind) {
            return false;
        }
        // Looking after the taking, this sees any recall whose search has missed it.
        if kind == LockKind::Exclusive && !self.gate().is_open_to_writers() {
            self.give_back(local);
            return false;
        }
        local.part().control().holder().store(self.0.runtime().rank(), Relaxed);
        true
    }

    #[cold]
    fn give_back(self, local: &LocalTarget) {
        self.unlock_directly(local, LockKind::Exclusive);
    }

    /// Undoes [`try_lock_directly`](Self::try_lock_directly).
    #[inline(always)]
    pub fn unlock_directly(self, local: &LocalTarget, kind: LockKind) {
        if local.part().control().lock().release(kind) {
            self.wake_waiters(local);
        }
        if kind == LockKind::Exclusive && self.gate().is_recalled() {
            self.alert_gate();
        }
    }

    /// Waits for a neighbour's lock, and returns how it is held.
    pub fn lock_local(self, local: &LocalTarget, kind: LockKind, demand: Demand) -> Result<Hold> {
        let (control, mut claim) = (local.part().control(), Claim::new(kind, demand));
        let mut recaller = Recaller::default();
        let what = self.0.describe("lock", || {
            let rank = self.0.comm().group().member(local.rank());
            if kind == LockKind::Exclusive && self.gate().state().permit() != Some(Mode::Exclusive)
            {
                return format!("the lock of rank {rank}, which an epoch of lock_all holds");
            }
            let how = if control.lock().has_writer() { "exclusively" } else { "shared" };
            let holder = control.holder().load(Relaxed);
            format!("the lock of rank {rank}, which rank {holder} took last, {how}")
        });
        let _wait = self.0.time_wait(Cause::Lock, Some(local.rank()));
        if let Some(profile) = self.0.runtime().profile() {
            profile.note_queued(self.0.id(), self.0.comm().group().member(local.rank()));
        }
        self.0.runtime().wait_until(&what, || {
            loop {
                let progress = claim.poll(control.lock(), self.gate(), wall_clock);
                if progress.alerts_gate {
                    self.alert_gate();
                }
                let Some(ticket) = claim.gate_ticket() else { return progress.held };
                if !self.recall(&mut recaller, ticket) {
                    return false;
                }
            }
        })?;
        control.holder().store(self.0.runtime().rank(), Relaxed);
        Ok(if kind == LockKind::Exclusive { Hold::InGate } else { Hold::Directly })
    }

    /// Asks for the lock of `rank`, on another host, and counts the epoch. It waits for the grant
    /// unless the lock can be [deferred](crate::progress::DeferredLock).
    pub fn lock_remote(self, rank: u32, kind: LockKind, demand: Demand) -> Result<Hold> {
        let (runtime, mut engine) = (self.0.runtime(), self.0.engine()?);
        let id = self.0.touch(&mut engine, rank)?;
        engine.target(id).request_lock(kind, demand);
        if !runtime.deferred_lock().defer(self.0.id(), rank) {
            self.0.until(&mut engine, "lock", id, |target| !target.awaits_grant())?;
            drop(engine);
            runtime.begin_epoch()?;
        }
        Ok(Hold::ByMessage)
    }

    /// Waits until no rank holds an exclusive lock, and keeps it so.
    #[inline]
    pub fn lock_every_rank(self) -> Result<Hold> {
        if let Some(ticket) = self.gate().request(Mode::All, Demand::Plain) {
            self.await_gate(ticket)?;
        }
        Ok(Hold::InGate)
    }

    #[cold]
    fn await_gate(self, ticket: Ticket) -> Result<()> {
        let mut recaller = Recaller::default();
        let what = self.0.describe("lock_all", || {
            match self.0.all_local().iter().find(|local| local.part().control().lock().has_writer())
            {
                Some(local) => {
                    let rank = self.0.comm().group().member(local.rank());
                    let holder = local.part().control().holder().load(Relaxed);
                    format!("the lock of rank {rank}, which rank {holder} took last, exclusively")
                }
                None => "the exclusive locks that other ranks hold or have asked for".into(),
            }
        });
        self.alert_gate();
        let _wait = self.0.time_wait(Cause::Lock, None);
        self.0.runtime().wait_until(&what, || {
            self.recall(&mut recaller, ticket);
            self.gate().retry(ticket)
        })
    }

    /// Works towards the mode of `ticket`, unless that is the job of the hosts' leaders. Returns
    /// whether it has let waiters in.
    fn recall(self, recaller: &mut Recaller, ticket: Ticket) -> bool {
        let has_writer =
            || self.0.all_local().iter().any(|local| local.part().control().lock().has_writer());
        let admitted =
            !self.0.span_hosts() && recaller.drive(self.gate(), ticket, wall_clock, has_writer);
        if admitted {
            self.wake_neighbours();
        }
        admitted
    }

    /// Releases a lock whose operations are complete. The unlock of another host is among those.
    #[inline]
    pub fn release_lock(self, held: Held) {
        match (held.hold, self.0.local(held.rank)) {
            (Hold::Directly, Some(local)) => self.unlock_directly(local, held.kind),
            (Hold::InGate, Some(local)) => {
                if local.part().control().lock().release(held.kind) {
                    self.wake_waiters(local);
                }
                self.leave_gate();
            }
            _ => fence(SeqCst),
        }
    }

    #[inline]
    pub fn leave_gate(self) {
        if self.gate().leave() {
            self.alert_gate();
        }
    }

    /// Tells whoever changes the gate's permit to look at it.
    #[cold]
    fn alert_gate(self) {
        if !self.0.span_hosts() {
            self.wake_neighbours();
        } else if let Ok(mut engine) = self.0.engine() {
            engine.alert_gate(self.0.id());
        }
    }

    #[cold]
    fn wake_waiters(self, local: &LocalTarget) {
        self.wake_neighbours();
        if self.0.span_hosts() {
            // The target's engine may be waiting for an origin on another host.
            local.mailbox().wake_progress_thread();
        }
    }

    fn wake_neighbours(self) {
        self.0.all_local().iter().for_each(|waiter| waiter.mailbox().wake_sleepers());
    }
}
