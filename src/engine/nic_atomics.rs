//! Atomics that a NIC applies.
//!
//! Two NICs, or a NIC and a CPU, are not atomic with each other. So every rank, a neighbour and the
//! target itself included, reaches a target through the same one rail, past the links.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use farside_fabric::transport::{self, Atomic, AtomicOp, Endpoint, RemoteRegion};

use super::link::{InFlight, Net, Posted};
use super::{AccessId, Core};
use crate::Result;
use crate::error::error;

/// How an access reaches its target's one rail.
#[derive(Clone, Copy, Debug)]
pub struct NicRoute {
    pub rail: usize,
    peer_rail: usize,
    endpoint: Endpoint,
    pub remote: RemoteRegion,
}

/// Receives the old value of the word, or the reason that it is unknown.
pub type Fetched = Arc<OnceLock<Result<u64>>>;

/// One atomic on its way.
pub struct NicAtomic {
    access: AccessId,
    offset: usize,
    width: usize,
    op: AtomicOp,
    since: Instant,
    fetched: Option<Fetched>,
}

impl NicAtomic {
    pub fn new(access: AccessId, offset: usize, width: usize, op: AtomicOp) -> Self {
        Self { access, offset, width, op, since: Instant::now(), fetched: None }
    }
}

impl Core {
    /// The rail for atomics: the first close one on the lowest network, which all ranks can agree on.
    fn atomic_rail(&self) -> Option<usize> {
        let close = self.net.rails.iter().enumerate().filter(|(_, rail)| !rail.info.spare);
        let (index, rail) = close.min_by_key(|(_, rail)| rail.info.network)?;
        (rail.info.limits.atomics && rail.transport.is_some()).then_some(index)
    }

    /// The network over which this rank can use NIC atomics, if any.
    pub(crate) fn atomic_network(&self) -> Option<u64> {
        self.atomic_rail().map(|rail| self.net.rails[rail].info.network)
    }

    fn nic_route(&mut self, id: AccessId) -> Result<NicRoute> {
        if let Some(route) = self.accesses[id.0].nic_route {
            return Ok(route);
        }
        let rank = self.peers[self.accesses[id.0].peer.0].rank;
        let (rail, cards) =
            (self.atomic_rail().ok_or_else(|| lost(rank))?, Net::cards(&self.node, rank)?);
        let network = self.net.rails[rail].info.network;
        let peer_rail = cards.iter().position(|card| !card.spare && card.network == network);
        let access = &mut self.accesses[id.0];
        let key = peer_rail.and_then(|index| access.keys.as_ref()?.get(index)?.as_ref());
        let (Some(peer_rail), Some(key), Some(transport)) =
            (peer_rail, key, &mut self.net.rails[rail].transport)
        else {
            return Err(lost(rank));
        };
        let endpoint = transport.connect(&cards[peer_rail].address)?;
        let remote = transport.import(endpoint, key)?;
        Ok(*access.nic_route.insert(NicRoute { rail, peer_rail, endpoint, remote }))
    }

    /// Posts `atomic` if it has not been, and returns the word's old value once that is here. Its
    /// access has the target's descriptor.
    pub(crate) fn pursue_atomic(&mut self, atomic: &mut NicAtomic) -> Result<Option<u64>> {
        let NicAtomic { access, offset, width, op, since, .. } = *atomic;
        let NicRoute { rail, peer_rail, endpoint, remote } = self.nic_route(access)?;
        let (peer, token) = (self.accesses[access.0].peer, self.net.next_token());
        if let Some(fetched) = atomic.fetched.as_ref().and_then(|fetched| fetched.get()) {
            self.count_rdma(access, (rail, peer_rail), true, width);
            self.activate(peer);
            return fetched.clone().map(Some);
        }
        let rank = self.peers[peer.0].rank;
        let transport = self.net.rails[rail].transport.as_mut().ok_or_else(|| lost(rank))?;
        if since.elapsed() > self.node.settings.peer_timeout
            && transport.host_answers(endpoint) == Some(false)
        {
            return Err(lost(rank));
        }
        if atomic.fetched.is_none()
            && transport.atomic(Atomic { endpoint, remote, offset, width, op }, token)?
                == transport::Posted::Pending
        {
            let what = Posted::Atomic(Arc::clone(atomic.fetched.insert(Fetched::default())));
            self.net.in_flight.insert(InFlight { peer, lane: 0, rail, what });
        }
        Ok(None)
    }
}

/// An atomic is never sent again, since it may have been applied.
pub fn lost(rank: u32) -> crate::Error {
    error!(
        PeerLost,
        "the rail for NIC atomics to rank {rank} is lost; the last may or may not have been applied"
    )
}
