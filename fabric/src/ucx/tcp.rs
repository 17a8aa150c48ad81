//! What a rail over tcp does beside UCX: it probes hosts, and takes BBR off UCX's sockets.
//!
//! Both need the port that the worker listens on, which UCX does not tell. It is the one port that
//! this process listens on at the NIC's address, that is new, and that occurs in the worker's address.

use std::net::SocketAddr;

use super::wire::{Address, Ports};
use crate::pacing;
use crate::probe::{Beacon, Probe};
use crate::topology::Nic;

pub(super) struct Tcp {
    pub ports: Ports,
    beacon: Beacon,
    paced: bool,
}

impl Tcp {
    /// Finds the worker with this address, which was made after `older` listened.
    pub fn new(nic: &Nic, worker: &[u8], older: &[SocketAddr]) -> Option<Self> {
        let listener = pacing::listeners().into_iter().find(|listener| {
            let port = listener.port().to_be_bytes();
            let named = worker.windows(2).any(|bytes| bytes == port);
            named && Some(listener.ip()) == nic.ip && !older.contains(listener)
        })?;
        let (beacon, paced) = (Beacon::new(&nic.name, listener.ip()).ok()?, pacing::is_default());
        if paced {
            pacing::free_listener(listener);
        }
        let ports = Ports { listener: listener.port(), beacon: beacon.address.port() };
        Some(Self { ports, beacon, paced })
    }

    /// The first operation to `peer` has ended, so UCX has made its connection.
    pub fn connected(&self, peer: &Address) {
        if let Some(listener) = peer.listener().filter(|_| self.paced) {
            pacing::free_connection(listener);
        }
    }

    /// As [`Transport::host_answers`](crate::transport::Transport::host_answers).
    pub fn host_answers(&self, peer: &Address, probe: &mut Option<Probe>) -> Option<bool> {
        let listener = peer.listener()?;
        probe.get_or_insert_with(|| Probe::new(listener, peer.ports.beacon)).verdict(&self.beacon)
    }
}
