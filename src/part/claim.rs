//! The way to a part's lock for somebody who may have to wait: a neighbour's thread, or the target's
//! engine on behalf of another host. It does no I/O and reads no clock.
//!
//! A writer enters the gate first and then queues for the part, so it holds no lock while it waits
//! for its mode. While it lets readers pass, it steps out of the gate, so `lock_all` passes too.

use std::time::Duration;

use super::gate::{self, Demand, Gate, Mode};
use super::insistence::Insistence;
use super::lock::{Lock, LockKind, Ticket};

/// The least time for which a waiter on one host insists, or is lenient.
pub const SHORTEST_TURN: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Entry {
    Outside,
    Waiting(gate::Ticket),
    Inside,
}

/// What a [poll](Claim::poll) came to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The lock is held. A writer must leave the gate after it has released the lock.
    pub held: bool,
    /// Whoever changes the gate's permit has something new to look at.
    pub alerts_gate: bool,
}

/// A request for a lock. It must be polled until the lock is held.
#[derive(Debug)]
pub struct Claim {
    kind: LockKind,
    demand: Demand,
    entry: Entry,
    ticket: Option<Ticket>,
    insistence: Insistence,
}

impl Claim {
    pub fn new(kind: LockKind, demand: Demand) -> Self {
        let insistence = Insistence::new(SHORTEST_TURN);
        Self { kind, demand, entry: Entry::Outside, ticket: None, insistence }
    }

    pub fn kind(&self) -> LockKind {
        self.kind
    }

    /// Its place before the gate, if that is what it waits for.
    pub fn gate_ticket(&self) -> Option<gate::Ticket> {
        match self.entry {
            Entry::Waiting(ticket) => Some(ticket),
            Entry::Outside | Entry::Inside => None,
        }
    }

    /// Gets as near to `lock` as it can. `now` reads the wall clock.
    pub fn poll(&mut self, lock: &Lock, gate: &Gate, now: impl FnOnce() -> Duration) -> Progress {
        let mut progress = Progress::default();
        if self.kind == LockKind::Exclusive {
            if self.ticket.is_some_and(|ticket| lock.is_next(ticket)) {
                lock.set_lenient(!self.insistence.insists(now()));
            }
            let steps_aside = self.ticket.is_some() && lock.is_left_to_readers();
            progress.alerts_gate = self.move_at(gate, steps_aside);
            if self.entry != Entry::Inside {
                return progress;
            }
        }
        progress.held = match self.ticket {
            Some(ticket) => lock.retry(ticket),
            None => {
                self.ticket = lock.request(self.kind);
                self.ticket.is_none()
            }
        };
        progress
    }

    /// Works its way into the gate, or out if it `steps_aside`. Returns whether that alerts the gate.
    fn move_at(&mut self, gate: &Gate, steps_aside: bool) -> bool {
        if self.gate_ticket().is_some_and(|ticket| gate.retry(ticket)) {
            self.entry = Entry::Inside;
        }
        match (self.entry, steps_aside) {
            (Entry::Inside, true) => {
                self.entry = Entry::Outside;
                gate.leave()
            }
            (Entry::Outside, false) => {
                let ticket = gate.request(Mode::Exclusive, self.demand);
                self.entry = ticket.map_or(Entry::Inside, Entry::Waiting);
                ticket.is_some()
            }
            _ => false,
        }
    }
}

/// Changes the permit of a window that lies on one host. Its waiters do that themselves, so they
/// need nothing from a rank that computes.
#[derive(Debug, Default)]
pub struct Recaller(Option<Insistence>);

impl Recaller {
    /// Works towards the mode of `ticket`, unless another waiter does. Returns whether waiters have
    /// been let in, and so must be woken. `has_writer` searches the parts.
    pub fn drive(
        &mut self,
        gate: &Gate,
        ticket: gate::Ticket,
        now: impl FnOnce() -> Duration,
        has_writer: impl FnOnce() -> bool,
    ) -> bool {
        if self.0.is_none() && gate.begin_recall(ticket) {
            self.0 = Some(Insistence::new(SHORTEST_TURN));
        }
        let Some(insistence) = &mut self.0 else { return false };
        if gate.change_permit(Some((ticket.mode(), Demand::Plain)), has_writer) {
            self.0 = None;
            return true;
        }
        gate.set_recall(gate::Recall::new(insistence.insists(now())))
    }
}
