//! What a rail tells its peers: its address, and the keys of its regions.

use std::net::{IpAddr, SocketAddr};

use super::doorbell::Button;
use crate::probe;

/// The most bytes in a provider's name for an endpoint.
pub(super) const MAX_NAME: usize = 256;

/// The address of a rail.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Address {
    /// Rails of different providers cannot talk, even where their names look alike.
    pub provider: String,
    /// That of the rail's [`Beacon`](crate::probe::Beacon).
    pub beacon: Option<SocketAddr>,
    pub doorbell: Option<Button>,
    /// The provider's name for the endpoint.
    pub name: Vec<u8>,
}

impl Address {
    pub fn encode(&self) -> Vec<u8> {
        let beacon = probe::encode(self.beacon);
        let doorbell = probe::encode(self.doorbell.map(|button| button.address));
        let secret = self.doorbell.map_or([0; 8], |button| button.secret);
        [&beacon[..], &doorbell, &secret, self.provider.as_bytes(), &[0], &self.name].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (beacon, rest) = bytes.split_first_chunk()?;
        let (doorbell, rest) = rest.split_first_chunk()?;
        let (&secret, rest) = rest.split_first_chunk()?;
        let mut parts = rest.splitn(2, |&byte| byte == 0);
        let (provider, name) = (parts.next()?, parts.next()?);
        (1..=MAX_NAME).contains(&name.len()).then(|| Self {
            provider: String::from_utf8_lossy(provider).into_owned(),
            beacon: probe::decode(*beacon),
            doorbell: probe::decode(*doorbell).map(|address| Button { address, secret }),
            name: name.to_vec(),
        })
    }
}

/// All that a peer needs to reach a region.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Key {
    pub key: u64,
    /// What the provider calls the first byte: its address under `FI_MR_VIRT_ADDR`, or else 0.
    pub start: u64,
    pub len: u64,
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
pub(super) fn socket_address(name: &[u8]) -> Option<SocketAddr> {
    let (family, rest) = name.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let ip = match i32::from(u16::from_ne_bytes(*family)) {
        libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes(*port)))
}
