//! What a rail knows about one remote rail, and how much work it accepts for it.

use std::net::SocketAddr;

use farside_libfabric_sys::fi_addr_t;
use rustix::io::Errno;

use super::address::{Address, socket_address};
use super::provider::Provider;
use crate::Error;
use crate::connection::Connection;
use crate::probe::{Beacon, Knock, Probe};

/// The most messages in flight to one peer, so that a silent one leaves room for the others. Where RDMA
/// is emulated, writes and reads count as messages.
pub(super) const MESSAGES: usize = 64;
/// The same, under [`Provider::stalls_when_full`].
const SHALLOW: usize = 4;
/// The most operations in flight to one peer on hardware: 512 writes and reads, beside its messages.
pub(super) const DEEP: usize = 512 + MESSAGES;
/// While the rail has so many in flight, a peer gets no more than [`MESSAGES`].
pub(super) const CROWDED: usize = 768;
/// The most messages injected in a row. `tcp` queues them without limit while its socket is full,
/// so the next one asks for a completion, and counts against [`MESSAGES`].
const INJECTIONS: usize = 32;

pub(super) struct Peer {
    pub address: fi_addr_t,
    pub probe: Option<Probe>,
    /// Over tcp.
    pub connection: Option<Box<Connection>>,
    /// Why the last operation that ended has failed, if it has.
    pub failure: Option<Error>,
    depth: usize,
    /// All that are in flight, and the messages among them.
    operations: usize,
    messages: usize,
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
            depth: match provider {
                Provider { hardware: true, .. } => DEEP,
                Provider { stalls_when_full: true, .. } => SHALLOW,
                _ => MESSAGES,
            },
            operations: 0,
            messages: 0,
            injections: 0,
            unproven: listener.filter(|_| provider.connect_blocks),
            knock: None,
            is_connecting: false,
        }
    }

    /// Whether the provider can be handed work for this peer, and will not wait over it.
    #[inline(always)]
    pub fn is_proven(&mut self, beacon: Option<&Beacon>) -> Result<bool, Errno> {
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
        Ok(true)
    }

    /// Whether it may have another operation, on a rail that has `in_all`.
    #[inline(always)]
    pub fn has_room(&self, is_message: bool, in_all: usize) -> bool {
        match is_message && self.depth == DEEP {
            true => self.messages < MESSAGES,
            false => {
                self.operations < self.depth && (in_all < CROWDED || self.operations < MESSAGES)
            }
        }
    }

    pub fn is_awaited(&self) -> bool {
        self.operations > 0
    }

    pub fn may_inject(&self) -> bool {
        self.injections < INJECTIONS
    }

    pub fn injected(&mut self) {
        self.injections += 1;
        self.connected();
    }

    pub fn started(&mut self, is_message: bool) {
        self.count();
        self.messages += usize::from(is_message);
        self.injections = 0;
        self.connected();
    }

    /// All that [`started`](Self::started) need do for a write on hardware.
    #[inline(always)]
    pub fn count(&mut self) {
        self.operations += 1;
    }

    #[inline(always)]
    pub fn finished(&mut self, is_message: bool) {
        self.operations -= 1;
        self.messages -= usize::from(is_message);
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
