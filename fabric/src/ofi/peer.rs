//! What a rail knows about one remote rail, and how much work it accepts for it.

use std::net::SocketAddr;

use farside_libfabric_sys::fi_addr_t;
use rustix::io::Errno;

use super::address::{Address, socket_address};
use super::provider::Provider;
use crate::pacing;
use crate::probe::{Beacon, Knock, Probe};

/// The most operations in flight to one peer, so that a silent one leaves room for the others.
const DEPTH: usize = 64;
/// The same, under [`Provider::stalls_when_full`].
const SHALLOW: usize = 4;
/// The most messages injected in a row. `tcp` queues them without limit while its socket is full,
/// so the next one asks for a completion, and counts against [`DEPTH`].
const INJECTIONS: usize = 32;

pub(super) struct Peer {
    pub address: fi_addr_t,
    pub probe: Option<Probe>,
    depth: usize,
    operations: usize,
    injections: usize,
    /// The listener that must accept a connection of ours before the provider may try.
    unproven: Option<SocketAddr>,
    knock: Option<Knock>,
    /// The listener, while the provider's connection to it may still be paced.
    paced: Option<SocketAddr>,
}

impl Peer {
    pub fn new(address: fi_addr_t, peer: &Address, provider: &Provider, paced: bool) -> Self {
        let listener = socket_address(&peer.name);
        Self {
            address,
            probe: listener.map(|listener| Probe::new(listener, peer.beacon)),
            depth: if provider.stalls_when_full { SHALLOW } else { DEPTH },
            operations: 0,
            injections: 0,
            unproven: listener.filter(|_| provider.connect_blocks),
            knock: None,
            paced: listener.filter(|_| paced),
        }
    }

    /// Whether the provider can be handed more work for this peer, and will not wait over it.
    pub fn is_ready(&mut self, beacon: Option<&Beacon>) -> Result<bool, Errno> {
        if let (Some(listener), Some(beacon)) = (self.unproven, beacon) {
            let mut knock = self.knock.take().or_else(|| beacon.knock(listener));
            let Some(answer) = knock.as_mut().and_then(Knock::answer) else {
                self.knock = knock;
                return Ok(false);
            };
            answer?;
            self.unproven = None;
        }
        Ok(self.operations < self.depth)
    }

    pub fn may_inject(&self) -> bool {
        self.injections < INJECTIONS
    }

    pub fn injected(&mut self) {
        self.injections += 1;
        self.connected();
    }

    pub fn started(&mut self) {
        self.operations += 1;
        self.injections = 0;
        self.connected();
    }

    pub fn finished(&mut self) {
        self.operations -= 1;
    }

    /// The provider has taken work, so it has a connection.
    fn connected(&mut self) {
        if let Some(listener) = self.paced.take() {
            pacing::free_connection(listener);
        }
    }
}
