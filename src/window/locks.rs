//! Takes and releases the locks of passive epochs.
//!
//! A neighbour's lock is taken in its control block, and that of a rank on another host by that
//! rank's engine. `lock_all` takes no part's lock. It enters the host's [gate](crate::part::gate),
//! which keeps out every exclusive lock.

use std::fmt::Write;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use super::epoch::{Held, Hold};
use super::{Near, Window};
use crate::Result;
use crate::part::gate::{Demand, Gate, Mode, Ticket};
use crate::part::{Claim, LockKind, Recaller, wall_clock};

impl Window {
    #[inline(always)]
    fn gate(&self) -> &Gate {
        self.near[0].part.control.gate()
    }

    #[inline]
    fn spans_hosts(&self) -> bool {
        self.near.len() < self.comm.size() as usize
    }

    /// Takes a neighbour's lock if that needs neither a wait nor the gate's count. Returns whether
    /// it did.
    #[inline(always)]
    pub(super) fn try_lock_directly(&self, near: &Near, kind: LockKind) -> bool {
        if !near.part.control.lock().try_take(kind) {
            return false;
        }
        // Looking after the taking, this sees any recall whose search has missed it.
        if kind == LockKind::Exclusive && !self.gate().is_open_to_writers() {
            self.give_back(near);
            return false;
        }
        near.part.control.holder().store(self.runtime().rank(), Relaxed);
        true
    }

    #[cold]
    fn give_back(&self, near: &Near) {
        self.unlock_directly(near, LockKind::Exclusive);
    }

    /// Undoes [`try_lock_directly`](Self::try_lock_directly).
    #[inline(always)]
    pub(super) fn unlock_directly(&self, near: &Near, kind: LockKind) {
        if near.part.control.lock().release(kind) {
            self.wake_waiters(near);
        }
        if kind == LockKind::Exclusive && self.gate().is_recalled() {
            self.alert_gate();
        }
    }

    /// Waits for a neighbour's lock, and returns how it is held.
    pub(super) fn lock_near(&self, near: &Near, kind: LockKind, demand: Demand) -> Result<Hold> {
        let (control, mut claim) = (&near.part.control, Claim::new(kind, demand));
        let mut recaller = Recaller::default();
        let what = self.describe("lock", |f| {
            let rank = self.comm.group().member(near.rank);
            if kind == LockKind::Exclusive && self.gate().state().permit() != Some(Mode::Exclusive)
            {
                return write!(f, "the lock of rank {rank}, which an epoch of lock_all holds");
            }
            let how = if control.lock().has_writer() { "exclusively" } else { "shared" };
            let holder = control.holder().load(Relaxed);
            write!(f, "the lock of rank {rank}, which rank {holder} took last, {how}")
        });
        self.runtime().wait_until(&what, || {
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
        control.holder().store(self.runtime().rank(), Relaxed);
        Ok(if kind == LockKind::Exclusive { Hold::InGate } else { Hold::Directly })
    }

    /// Asks for the lock of `rank`, on another host, and counts the epoch. It waits for the grant
    /// unless the lock can be [deferred](crate::engine::Runtime::await_deferred_lock).
    pub(super) fn lock_remote(&self, rank: u32, kind: LockKind, demand: Demand) -> Result<Hold> {
        let mut core = self.live_core()?;
        let id = self.access(&mut core, rank)?;
        core.request_lock(id, kind, demand);
        if !core.defer_lock(id) {
            drop(self.until(core, "lock", id, |core| core.has_lock(id))?);
            self.runtime().begin_epoch()?;
        }
        Ok(Hold::ByMessage)
    }

    /// Waits until no rank holds an exclusive lock, and keeps it so.
    #[inline]
    pub(super) fn lock_every_rank(&self) -> Result<Hold> {
        if let Some(ticket) = self.gate().request(Mode::All, Demand::Plain) {
            self.await_gate(ticket)?;
        }
        Ok(Hold::InGate)
    }

    #[cold]
    fn await_gate(&self, ticket: Ticket) -> Result<()> {
        let mut recaller = Recaller::default();
        let what = self.describe("lock_all", |f| {
            match self.near.iter().find(|near| near.part.control.lock().has_writer()) {
                Some(near) => {
                    let rank = self.comm.group().member(near.rank);
                    let holder = near.part.control.holder().load(Relaxed);
                    write!(f, "the lock of rank {rank}, which rank {holder} took last, exclusively")
                }
                None => write!(f, "the exclusive locks that other ranks hold or have asked for"),
            }
        });
        self.alert_gate();
        self.runtime().wait_until(&what, || {
            self.recall(&mut recaller, ticket);
            self.gate().retry(ticket)
        })
    }

    /// Works towards the mode of `ticket`, unless that is the job of the hosts' leaders. Returns
    /// whether it has let waiters in.
    fn recall(&self, recaller: &mut Recaller, ticket: Ticket) -> bool {
        let has_writer = || self.near.iter().any(|near| near.part.control.lock().has_writer());
        let admitted =
            !self.spans_hosts() && recaller.drive(self.gate(), ticket, wall_clock, has_writer);
        if admitted {
            self.wake_neighbours();
        }
        admitted
    }

    /// Releases a lock whose operations are complete. The unlock of another host is among those.
    #[inline]
    pub(super) fn release_lock(&self, held: Held) {
        match (held.hold, self.near(held.rank)) {
            (Hold::Directly, Some((_, near))) => self.unlock_directly(near, held.kind),
            (Hold::InGate, Some((_, near))) => {
                if near.part.control.lock().release(held.kind) {
                    self.wake_waiters(near);
                }
                self.leave_gate();
            }
            _ => fence(SeqCst),
        }
    }

    #[inline]
    pub(super) fn leave_gate(&self) {
        if self.gate().leave() {
            self.alert_gate();
        }
    }

    /// Tells whoever changes the gate's permit to look at it.
    #[cold]
    fn alert_gate(&self) {
        if !self.spans_hosts() {
            self.wake_neighbours();
        } else if let Ok(mut core) = self.live_core() {
            core.alert_gate(self.key);
        }
    }

    #[cold]
    fn wake_waiters(&self, near: &Near) {
        self.wake_neighbours();
        if self.spans_hosts() {
            // The target's engine may be waiting for an origin on another host.
            near.mailbox.wake_progress_thread();
        }
    }

    fn wake_neighbours(&self) {
        self.near.iter().for_each(|waiter| waiter.mailbox.wake_sleepers());
    }
}
