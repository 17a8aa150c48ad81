//! Takes a window's lock on behalf of origins on other hosts.
//!
//! An origin sends its first operations right behind its request. If the lock is not free, they
//! are parked, so that the rest of the link keeps moving, and applied just before the grant.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farside_datatype::Layout;

use super::access::MAX_PARKED;
use super::core::PeerId;
use super::{Core, WindowKey};
use crate::part::gate::{Demand, Mode};
use crate::part::{Claim, LockKind, wall_clock};
use crate::wire::{Extent, HEADER, Header, Kind, Malformed, Record};

/// The requests of one window that hold tickets. The lock's word can count only so many.
const TICKETS: usize = 1024;
/// After so long, an origin is told who has the lock.
const LONG_WAIT: Duration = Duration::from_millis(50);

/// What an origin is told in place of a rank, while `lock_all` is in its way.
pub const NO_HOLDER: u32 = u32::MAX;
/// The ways to ask for a lock. A position here stands for one on the wire.
pub const LOCK_REQUESTS: [(LockKind, Demand); 3] = [
    (LockKind::Shared, Demand::Plain),
    (LockKind::Exclusive, Demand::Plain),
    (LockKind::Exclusive, Demand::Pressing),
];

struct Parked {
    kind: Kind,
    header: Header,
    extent: Extent,
    payload: Box<[u8]>,
    /// Its slot may hold another by the time that it is applied.
    layout: Layout,
}

pub struct LockRequest {
    access: u32,
    claim: Claim,
    since: Instant,
    told_holder: bool,
    parked: Vec<Parked>,
    parked_bytes: usize,
}

impl LockRequest {
    pub fn park(&mut self, record: &Record<'_>, layout: &Layout) -> Result<(), Malformed> {
        let Record { kind, header, extent, payload } = *record;
        self.parked_bytes += HEADER + payload.len();
        if self.parked_bytes > 2 * MAX_PARKED {
            return Err(Malformed("too much behind a lock request"));
        }
        self.parked.push(Parked {
            kind,
            header,
            extent,
            payload: payload.into(),
            layout: layout.clone(),
        });
        Ok(())
    }
}

impl Core {
    pub(super) fn take_lock_request(
        &mut self,
        peer: PeerId,
        key: WindowKey,
        header: Header,
    ) -> Result<(), Malformed> {
        let state = &mut self.windows[key];
        if state.holders.contains_key(&peer.0) || state.requests.contains_key(&peer.0) {
            return Err(Malformed("a second lock request"));
        }
        let request = LOCK_REQUESTS.get(usize::from(header.op));
        let &(kind, demand) = request.ok_or(Malformed("no such lock"))?;
        let mut claim = Claim::new(kind, demand);
        if state.queue.len() < TICKETS {
            let lock = state.exposure.part.control.lock();
            let progress = claim.poll(lock, state.exposure.gate(), wall_clock);
            if progress.held {
                self.grant(peer, key, kind, header.id, Vec::new());
                return Ok(());
            }
            if progress.alerts_gate {
                self.alert_gate(key);
            }
        }
        let (access, since, parked) = (header.id, Instant::now(), Vec::new());
        let request =
            LockRequest { access, claim, since, told_holder: false, parked, parked_bytes: 0 };
        let state = &mut self.windows[key];
        state.requests.insert(peer.0, request);
        state.queue.push_back(peer);
        if !self.windows.contended.contains(&key) {
            self.windows.contended.push(key);
        }
        Ok(())
    }

    fn grant(
        &mut self,
        peer: PeerId,
        key: WindowKey,
        kind: LockKind,
        access: u32,
        parked: Vec<Parked>,
    ) {
        let state = &mut self.windows[key];
        state.holders.insert(peer.0, kind);
        state.exposure.part.control.holder().store(self.peers[peer.0].rank, Relaxed);
        let grant = Header::new(Kind::Grant, state.exposure.id, access);
        for Parked { kind, header, extent, payload, layout } in parked {
            let record = Record { kind, header, extent, payload: &payload };
            if let Err(Malformed(reason)) = self.serve_access(peer, key, &record, &layout) {
                tracing::debug!(reason, "dropped a parked record");
            }
        }
        self.send_record(peer, grant, &[], false);
    }

    pub(super) fn release_lock(&mut self, peer: PeerId, key: WindowKey) -> Result<(), Malformed> {
        let state = &mut self.windows[key];
        let kind = state.holders.remove(&peer.0).ok_or(Malformed("an unlock without a lock"))?;
        if state.exposure.part.control.lock().release(kind) {
            state.exposure.neighbours.iter().for_each(|near| near.mailbox.wake_sleepers());
        }
        if kind == LockKind::Exclusive && state.exposure.gate().leave() {
            self.alert_gate(key);
        }
        Ok(())
    }

    /// Grants what can be granted, and returns whether anything happened.
    #[inline]
    pub(super) fn retry_lock_requests(&mut self) -> bool {
        let mut granted = false;
        for index in (0..self.windows.contended.len()).rev() {
            let key = self.windows.contended[index];
            granted |= self.retry_queue(key, Instant::now());
            if self.windows[key].queue.is_empty() {
                self.windows.contended.swap_remove(index);
            }
        }
        granted
    }

    fn retry_queue(&mut self, key: WindowKey, now: Instant) -> bool {
        let (mut index, mut granted, mut alerts_gate) = (0, false, false);
        while let state = &mut self.windows[key]
            && index < TICKETS
            && let Some(&peer) = state.queue.get(index)
            && let Some(request) = state.requests.get_mut(&peer.0)
        {
            let (control, gate) = (&state.exposure.part.control, state.exposure.gate());
            let waited = now.saturating_duration_since(request.since);
            let progress = request.claim.poll(control.lock(), gate, wall_clock);
            alerts_gate |= progress.alerts_gate;
            if !progress.held {
                index += 1;
                if waited > LONG_WAIT && !std::mem::replace(&mut request.told_holder, true) {
                    let barred = request.claim.gate_ticket().is_some()
                        && gate.state().permit() != Some(Mode::Exclusive);
                    let len = if barred { NO_HOLDER } else { control.holder().load(Relaxed) };
                    let header = Header::new(Kind::Queued, state.exposure.id, request.access);
                    self.send_record(peer, Header { len, ..header }, &[], false);
                }
            } else if let Some(request) = state.requests.remove(&peer.0) {
                state.queue.remove(index);
                self.grant(peer, key, request.claim.kind(), request.access, request.parked);
                self.seal(peer, false);
                granted = true;
            }
        }
        if alerts_gate {
            self.alert_gate(key);
        }
        granted || alerts_gate
    }
}
