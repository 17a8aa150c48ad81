//! The engine's mutable state, and one step of progress.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::time::Instant;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::Node;
use super::access::Access;
use super::deferred::Deferral;
use super::layouts::{Defined, Known};
use super::link::{Link, Net};
use super::mail::{Credits, Mail};
use super::ops::{Job, Op};
use super::run::Lent;
use super::tally::Untold;
use super::windows::Windows;
use crate::contest::Contests;
use crate::{Error, Result, Stats};

/// A position in [`Core::peers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerId(pub usize);

/// What this rank keeps about another that it has exchanged anything with.
pub struct Peer {
    pub rank: u32,
    pub link: Link,
    /// Transfers that are not yet wholly issued, oldest first.
    pub jobs: VecDeque<Job>,
    /// The bytes of replies that the peer may still have to hold for this rank.
    pub awaited: usize,
    /// The layouts that the peer holds for this rank, and those held for it.
    pub defined: Defined,
    pub known: Known,
    pub credits: Credits,
    pub untold: Untold,
    pub contests: Option<Box<Contests>>,
    active: bool,
}

impl Peer {
    /// Whether it needs neither progress nor ticks.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty() && self.link.is_idle() && self.untold.is_empty()
    }
}

pub struct Core {
    pub(super) node: Arc<Node>,
    pub(super) peers: Vec<Peer>,
    peer_ids: FxHashMap<u32, PeerId>,
    /// The peers with something still to do.
    active: Vec<PeerId>,
    pub(super) net: Net,
    pub(super) windows: Windows,
    pub(super) accesses: Slab<Access>,
    pub(super) ops: Slab<Op>,
    pub(super) mail: Mail,
    pub(super) lent: Option<Lent>,
    pub(super) deferral: Deferral,
    /// The counters of the process, less those that live windows still hold.
    pub(super) totals: Stats,
    /// Grows with every use by the application, so the progress thread can tell when it is idle.
    pub(super) uses: u64,
    stopped: bool,
}

impl Core {
    pub(super) fn new(node: Arc<Node>, net: Net) -> Self {
        Self {
            node,
            peers: Vec::new(),
            peer_ids: FxHashMap::default(),
            active: Vec::new(),
            net,
            windows: Windows::default(),
            accesses: Slab::new(),
            ops: Slab::new(),
            mail: Mail::default(),
            lent: None,
            deferral: Deferral::default(),
            totals: Stats::default(),
            uses: 0,
            stopped: false,
        }
    }

    /// The peer with this rank in the job. The first call starts to connect.
    #[inline]
    pub(super) fn peer(&mut self, rank: u32) -> Result<PeerId> {
        match self.peer_ids.get(&rank) {
            Some(&id) => Ok(id),
            None => self.add_peer(rank),
        }
    }

    #[cold]
    fn add_peer(&mut self, rank: u32) -> Result<PeerId> {
        self.node.health()?;
        let id = PeerId(self.peers.len());
        let is_remote = self.node.seat_of(rank).is_none();
        if is_remote {
            // The link opens connections.
            farside_fabric::stdio::occupy_closed();
        }
        let link = Link::new(&self.node, &self.net, rank)?;
        self.peers.push(Peer {
            rank,
            link,
            jobs: VecDeque::new(),
            awaited: 0,
            defined: Defined::default(),
            known: Known::default(),
            credits: Credits::default(),
            untold: Untold::default(),
            contests: None,
            active: false,
        });
        self.peer_ids.insert(rank, id);
        self.node.strangers.fetch_sub(is_remote.into(), Relaxed);
        self.activate(id);
        Ok(id)
    }

    /// Has progress look after `peer` until it has nothing left to do.
    #[inline]
    pub(super) fn activate(&mut self, peer: PeerId) {
        if !self.peers[peer.0].active {
            self.peers[peer.0].active = true;
            self.active.push(peer);
            self.uses += 1;
        }
    }

    /// Undoes [`activate`](Self::activate) if `peer` was the last, and has nothing left to do.
    #[inline]
    pub(super) fn release(&mut self, peer: PeerId) {
        if self.active.last() == Some(&peer) && self.peers[peer.0].is_idle() {
            self.peers[peer.0].active = false;
            self.active.pop();
        }
    }

    /// Whether there is work that no incoming message will trigger.
    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        !self.stopped && (!self.active.is_empty() || self.windows.has_lock_requests())
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// Whether work is held up by something that raises no event when it clears.
    pub(super) fn is_stalled(&self) -> bool {
        self.active
            .iter()
            .map(|id| &self.peers[id.0])
            .any(|peer| peer.link.is_ring() && (peer.link.is_backed_up() || !peer.jobs.is_empty()))
    }

    /// Whether everything that this rank has sent has been applied.
    pub(super) fn is_drained(&self) -> bool {
        let drained = |peer: &Peer| peer.jobs.is_empty() && peer.link.is_drained();
        self.ops.is_empty() && self.active.iter().all(|id| drained(&self.peers[id.0]))
    }

    /// Sends what is batched, and handles a bounded amount of what has arrived. Returns whether
    /// anything happened.
    pub(super) fn progress(&mut self) -> bool {
        if self.stopped {
            return false;
        }
        let mut worked = !self.active.is_empty() && self.pump();
        let arrived = self.read_inbox() | self.poll_rails();
        worked |= arrived | self.retry_lock_requests();
        if arrived && !self.active.is_empty() {
            self.pump();
        }
        worked
    }

    fn pump(&mut self) -> bool {
        let (mut worked, mut index) = (false, 0);
        while let Some(&id) = self.active.get(index)
            && !self.stopped
        {
            worked |= self.pump_link(id);
            worked |= !self.peers[id.0].jobs.is_empty() && self.advance_jobs(id);
            self.seal(id, false);
            let peer = &mut self.peers[id.0];
            if peer.is_idle() {
                peer.active = false;
                self.active.swap_remove(index);
            } else {
                index += 1;
            }
        }
        worked
    }

    /// Does the work that is due by the clock. It runs about once a millisecond while busy.
    pub(super) fn tick(&mut self) {
        let now = Instant::now();
        if !self.stopped {
            self.tick_recalls();
        }
        for index in 0..self.active.len() {
            if self.stopped {
                return;
            }
            self.tick_tallies(self.active[index], now);
            self.tick_link(self.active[index], now);
        }
    }

    /// Closes the rails and handles nothing more, so that no buffer is touched after an error.
    pub(super) fn stop(&mut self) {
        self.stopped = true;
        self.net.close();
    }

    /// Stops the engine, and ends every wait with `error`.
    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        self.stop();
        self.node.fail(error);
    }
}

/// The locked core. Unlocking leaves unfinished work in the care of the progress thread.
pub struct Locked<'a>(MutexGuard<'a, Core>);

impl<'a> Locked<'a> {
    #[inline(always)]
    pub(super) fn new(mut guard: MutexGuard<'a, Core>) -> Self {
        guard.settle_burst();
        Self(guard)
    }
}

impl Deref for Locked<'_> {
    type Target = Core;

    #[inline]
    fn deref(&self) -> &Core {
        &self.0
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Core {
        &mut self.0
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let busy = self.is_busy();
        self.node.busy.store(busy, Relaxed);
        if busy {
            self.node.rouse();
        }
    }
}
