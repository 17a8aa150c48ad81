//! What a rail knows about one remote rail.

use farside_ucx_sys as sys;

use super::wire::Address;
use crate::connection::Connection;
use crate::probe::Probe;

pub(super) struct Peer {
    pub address: Address,
    /// It is made on first use, and again after it has failed or been severed.
    pub endpoint: Option<sys::ucp_ep_h>,
    /// Whether it has one of this host's addresses, and so can never be reached.
    pub is_shadow: bool,
    /// Why its last endpoint failed, unless an operation has succeeded since.
    pub failure: Option<sys::ucs_status_t>,
    pub in_flight: usize,
    pub probe: Option<Probe>,
    /// Over tcp.
    pub connection: Option<Connection>,
    is_connecting: bool,
}

impl Peer {
    pub fn new(ours: &Address, address: Address, is_shadow: bool) -> Self {
        let listeners = ours.listener().zip(address.listener());
        Self {
            probe: address.ports.beacon.map(|beacon| Probe::new(beacon, address.listener())),
            // UCX 1.13 connects from any local address.
            connection: listeners.map(|(ours, theirs)| Connection::new(ours, theirs, false)),
            address,
            endpoint: None,
            is_shadow,
            failure: None,
            in_flight: 0,
            is_connecting: false,
        }
    }

    /// It has a new endpoint.
    pub fn connecting(&mut self, endpoint: sys::ucp_ep_h) {
        (self.endpoint, self.is_connecting) = (Some(endpoint), true);
        self.connection.iter_mut().for_each(Connection::connecting);
    }

    /// An operation has succeeded.
    #[inline]
    pub fn connected(&mut self) {
        if std::mem::take(&mut self.is_connecting) {
            self.failure = None;
            self.connection.iter_mut().for_each(Connection::connected);
        }
    }
}
