//! What a rail knows about one remote rail, and how much work it accepts for it.

use std::net::SocketAddr;

use farside_libfabric_sys::fi_addr_t;
use rustix::io::Errno;

use super::address::{Address, socket_address};
use super::provider::Provider;
use crate::Error;
use crate::connection::Connection;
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
    /// Over tcp.
    pub connection: Option<Box<Connection>>,
    /// Why the last operation that ended has failed, if it has.
    pub failure: Option<Error>,
    depth: usize,
    operations: usize,
    injections: usize,
    /// The listener that must accept a connection of ours before the provider may try.
    unproven: Option<SocketAddr>,
    knock: Option<Knock>,
    /// Whether the provider may be making a connection.
    pub is_connecting: bool,
}

impl Peer {
    pub fn new(address: fi_addr_t, ours: &Address, peer: &Address, provider: &Provider) -> Self {
        let [local, listener] =
            [ours, peer].map(|it| socket_address(&it.name).filter(|_| provider.tcp));
        Self {
            address,
            probe: peer.beacon.map(|beacon| Probe::new(beacon, listener)),
            connection: local
                .zip(listener)
                .map(|(ours, theirs)| Box::new(Connection::new(ours, theirs, provider.patience()))),
            failure: None,
            depth: if provider.stalls_when_full { SHALLOW } else { DEPTH },
            operations: 0,
            injections: 0,
            unproven: listener.filter(|_| provider.connect_blocks),
            knock: None,
            is_connecting: false,
        }
    }

    /// Whether the provider can be handed more work for this peer, and will not wait over it.
    pub fn is_ready(&mut self, beacon: Option<&Beacon>) -> Result<bool, Errno> {
        if let (Some(listener), Some(beacon)) = (self.unproven, beacon) {
            let mut knock = self.knock.take().unwrap_or_else(|| beacon.knock(listener));
            let Some(answer) = knock.answer() else {
                self.knock = Some(knock);
                return Ok(false);
            };
            answer?;
            self.unproven = None;
            // The provider will connect in the call that takes the work.
            self.refused();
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

    /// The provider has refused work, as it does while it connects.
    #[cold]
    pub fn refused(&mut self) {
        self.is_connecting = true;
        self.connection.iter_mut().for_each(|connection| connection.connecting());
    }

    /// The provider has taken work, so it has a connection.
    fn connected(&mut self) {
        if std::mem::take(&mut self.is_connecting)
            && let Some(connection) = &mut self.connection
        {
            connection.connected();
        }
    }
}
