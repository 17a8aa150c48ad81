//! Takes one part's lock on behalf of origins on other hosts.
//!
//! An origin sends its first operations right behind its request. If the lock is not free, they
//! are parked, so that the rest of the link keeps moving, and applied just before the grant.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farside_datatype::Layout;
use rustc_hash::FxHashMap;

use crate::link::PeerId;
use crate::part::gate::{Demand, Gate, Mode};
use crate::part::{Claim, Control, LockKind};
use crate::protocol::MAX_PARKED;
use crate::wire::{Head, Malformed, ToServer};

/// The requests that hold tickets. The lock's word can count only so many.
const TICKETS: usize = 1024;
/// After so long, an origin is told who has the lock.
const LONG_WAIT: Duration = Duration::from_millis(50);

/// A record that waits for its origin's lock.
pub struct Parked {
    pub head: ToServer,
    pub payload: Box<[u8]>,
    /// Its slot may hold another by the time that it is applied.
    pub layout: Layout,
}

struct LockRequest {
    rank: u32,
    claim: Claim,
    since: Option<Duration>,
    told_holder: bool,
    parked: VecDeque<Parked>,
    parked_bytes: usize,
}

/// Whom a change of the lock concerns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Alerts {
    /// The ranks on this host that wait for the lock.
    pub waiters: bool,
    /// Whoever changes the permit of the gate.
    pub gate: bool,
}

pub struct LockQueue {
    /// The control block with the lock, and the one with the host's gate.
    control: Control,
    leader: Control,
    holders: FxHashMap<PeerId, LockKind>,
    /// The requests that have not been granted, and in order those that wait and those that hold the
    /// lock already.
    requests: FxHashMap<PeerId, LockRequest>,
    waiting: VecDeque<PeerId>,
    admitted: VecDeque<PeerId>,
    alerts: Alerts,
}

impl LockQueue {
    pub fn new(control: Control, leader: Control) -> Self {
        let (holders, requests, waiting, admitted, alerts) = Default::default();
        Self { control, leader, holders, requests, waiting, admitted, alerts }
    }

    pub fn gate(&self) -> &Gate {
        self.leader.gate()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// Whether the records of `peer` must be [parked](Self::park).
    #[inline(always)]
    pub fn parks(&self, peer: PeerId) -> bool {
        !self.is_empty() && self.requests.contains_key(&peer)
    }

    pub fn take_alerts(&mut self) -> Alerts {
        std::mem::take(&mut self.alerts)
    }

    /// Takes the request of `peer`, who is `rank` in the job. Returns whether it is granted at once.
    pub fn request(
        &mut self,
        peer: PeerId,
        rank: u32,
        kind: LockKind,
        demand: Demand,
    ) -> Result<bool, Malformed> {
        if self.holders.contains_key(&peer) || self.parks(peer) {
            return Err(Malformed("a second lock request"));
        }
        let (claim, parked) = (Claim::new(kind, demand), VecDeque::new());
        let mut request =
            LockRequest { rank, claim, since: None, told_holder: false, parked, parked_bytes: 0 };
        // The first poll does not ask for the time.
        let is_held = self.waiting.len() < TICKETS && self.poll(peer, &mut request, Duration::ZERO);
        if !is_held {
            self.requests.insert(peer, request);
            self.waiting.push_back(peer);
        }
        Ok(is_held)
    }

    fn poll(&mut self, peer: PeerId, request: &mut LockRequest, now: Duration) -> bool {
        let progress = request.claim.poll(self.control.lock(), self.leader.gate(), || now);
        self.alerts.gate |= progress.alerts_gate;
        if progress.held {
            self.holders.insert(peer, request.claim.kind());
            self.control.holder().store(request.rank, Relaxed);
        }
        progress.held
    }

    pub fn park(&mut self, peer: PeerId, record: Parked) -> Result<(), Malformed> {
        let request = self.requests.get_mut(&peer).expect("its request waits");
        request.parked_bytes += record.head.size() + record.payload.len();
        if request.parked_bytes > 2 * MAX_PARKED {
            return Err(Malformed("too much behind a lock request"));
        }
        request.parked.push_back(record);
        Ok(())
    }

    /// Takes the lock for those who can have it when the wall clock reads `now`. One who has waited
    /// long is told once who took it last, or else that `lock_all` is in the way.
    pub fn retry(&mut self, now: Duration, mut tell: impl FnMut(PeerId, Option<u32>)) {
        let (mut requests, mut index) = (std::mem::take(&mut self.requests), 0);
        while let Some(&peer) = self.waiting.get(index).filter(|_| index < TICKETS)
            && let Some(request) = requests.get_mut(&peer)
        {
            if self.poll(peer, request, now) {
                self.admitted.extend(self.waiting.remove(index));
                continue;
            }
            index += 1;
            if now > *request.since.get_or_insert(now) + LONG_WAIT
                && !std::mem::replace(&mut request.told_holder, true)
            {
                let is_barred = request.claim.gate_ticket().is_some()
                    && self.gate().state().permit() != Some(Mode::Exclusive);
                tell(peer, (!is_barred).then(|| self.control.holder().load(Relaxed)));
            }
        }
        self.requests = requests;
    }

    /// An origin for which the lock has been taken, and its next record to apply. When it has none
    /// left, it is to be granted the lock.
    pub fn next_admitted(&mut self) -> Option<(PeerId, Option<Parked>)> {
        let peer = *self.admitted.front()?;
        let record = self.requests.get_mut(&peer)?.parked.pop_front();
        if record.is_none() {
            self.admitted.pop_front();
            self.requests.remove(&peer);
        }
        Some((peer, record))
    }

    pub fn release(&mut self, peer: PeerId) -> Result<(), Malformed> {
        let kind = self.holders.remove(&peer).ok_or(Malformed("an unlock without a lock"))?;
        self.alerts.waiters |= self.control.lock().release(kind);
        self.alerts.gate |= kind == LockKind::Exclusive && self.gate().leave();
        Ok(())
    }
}

#[cfg(test)]
mod tests;
