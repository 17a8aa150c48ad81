//! What a rail knows about one remote rail.

use farside_ucx_sys as sys;

use super::wire::Address;
use crate::probe::Probe;
use crate::sockets::{Outgoing, Socket};

pub(super) struct Peer {
    pub address: Address,
    /// It is made on first use, and again after it has failed or been severed.
    pub endpoint: Option<sys::ucp_ep_h>,
    /// Whether it has one of this host's addresses, and so can never be reached.
    pub is_shadow: bool,
    /// Why its last endpoint failed, unless an operation has succeeded since.
    pub failure: Option<sys::ucs_status_t>,
    pub in_flight: usize,
    /// The writes that are in flight or have failed.
    pub open_writes: usize,
    pub probe: Option<Probe>,
    /// Over tcp.
    outgoing: Option<Outgoing>,
    is_connecting: bool,
}

impl Peer {
    pub fn new(address: Address, is_shadow: bool) -> Self {
        Self {
            probe: address.ports.beacon.map(|beacon| Probe::new(beacon, address.listener())),
            outgoing: None,
            address,
            endpoint: None,
            is_shadow,
            failure: None,
            in_flight: 0,
            open_writes: 0,
            is_connecting: false,
        }
    }

    /// It has a new endpoint. UCX 1.13 connects from any local address.
    pub fn connecting(&mut self, endpoint: sys::ucp_ep_h) {
        (self.endpoint, self.is_connecting) = (Some(endpoint), true);
        self.outgoing = self.address.listener().map(Outgoing::new);
        self.outgoing.iter_mut().for_each(|outgoing| outgoing.connecting(|_| true));
    }

    /// An operation has succeeded.
    #[inline]
    pub fn connected(&mut self) {
        if std::mem::take(&mut self.is_connecting) {
            self.failure = None;
            self.outgoing
                .as_mut()
                .and_then(|outgoing| outgoing.find(|_| true))
                .inspect(Socket::tune);
        }
    }
}
