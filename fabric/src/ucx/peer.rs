//! What a rail knows about one remote rail.

use farside_ucx_sys as sys;

use super::wire::Address;
use crate::connection::Connection;
use crate::probe::Probe;
use crate::sockets::Patience;
use crate::transport::RemoteRegion;

/// The most messages in flight to one peer. Where RDMA is emulated, writes and reads count as messages.
const MESSAGES: usize = 128;
/// The most other operations on hardware: 512, and reads behind their bursts.
const TRANSFERS: usize = 512 + 64;

pub(super) struct Peer {
    pub address: Address,
    /// It is made on first use, and again after it has failed or been severed.
    pub endpoint: Option<sys::ucp_ep_h>,
    /// Whether it has one of this host's addresses, and so can never be reached.
    pub is_shadow: bool,
    /// Why its last endpoint failed, unless an operation has succeeded since.
    pub failure: Option<sys::ucs_status_t>,
    /// Its operations, and the messages among them.
    pub in_flight: usize,
    pub messages: usize,
    /// The slot and the region of the newest write that no read follows yet.
    pub burst: Option<(usize, RemoteRegion)>,
    pub probe: Option<Probe>,
    /// Over tcp.
    pub connection: Option<Connection>,
    /// Whether work is refused until the socket is connected. UCX would hold it for many tries.
    pub is_connecting: bool,
    /// Why that has failed, until the caller has been told.
    pub refusal: Option<sys::ucs_status_t>,
}

impl Peer {
    pub fn new(ours: &Address, address: Address, is_shadow: bool, patience: Patience) -> Self {
        let listeners = ours.listener().zip(address.listener());
        Self {
            probe: address.ports.beacon.map(|beacon| Probe::new(beacon, address.listener())),
            connection: listeners.map(|(ours, theirs)| Connection::new(ours, theirs, patience)),
            address,
            endpoint: None,
            is_shadow,
            failure: None,
            in_flight: 0,
            messages: 0,
            burst: None,
            is_connecting: false,
            refusal: None,
        }
    }

    pub fn has_room(&self, is_message: bool, is_emulated: bool) -> bool {
        match (is_emulated, is_message) {
            (true, _) => self.in_flight < MESSAGES,
            (false, true) => self.messages < MESSAGES,
            (false, false) => self.in_flight - self.messages < TRANSFERS,
        }
    }

    /// The attempt to connect has ended.
    pub fn connected(&mut self, status: sys::ucs_status_t) {
        (self.is_connecting, self.refusal) = (false, (status != sys::UCS_OK).then_some(status));
        self.connection.iter_mut().for_each(Connection::connected);
    }
}
