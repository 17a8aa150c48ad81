//! A rail's address and its memory keys, as bytes.
//!
//! UCX trusts whatever it is asked to unpack. So both carry a checksum, and bytes that are cut
//! short, damaged or meant for another fabric never reach it. This does not stop a forger.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;

use crate::hash::fingerprint;
use crate::{Error, Result, probe};

/// Where a rail is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Address {
    /// Names the network stack that the rail is in: the kernel and its network namespace.
    pub stack: u64,
    /// The NIC's IP address.
    pub ip: Option<IpAddr>,
    pub ports: Ports,
    /// UCX's address of the worker.
    pub worker: Vec<u8>,
}

/// The ports at which a rail's host can be probed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Ports {
    /// The worker's, over tcp, or else 0.
    pub listener: u16,
    /// The rail's [`Beacon`](crate::probe::Beacon).
    pub beacon: Option<SocketAddr>,
}

/// What lets a peer reach a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Key<'a> {
    /// The region's first byte, in its owner's address space.
    pub base: u64,
    /// The bytes in the region.
    pub len: u64,
    /// UCX's packed key.
    pub packed: &'a [u8],
}

impl Address {
    pub fn local(ip: Option<IpAddr>, ports: Ports, worker: Vec<u8>) -> Self {
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let namespace = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
        Self { stack: fingerprint(&[&boot, &namespace.to_le_bytes()]), ip, ports, worker }
    }

    /// Whether `other` is on another host but has one of this host's `ips`, as container bridges
    /// do. What is sent to it would never leave this host.
    pub fn shadows(&self, other: &Self, ips: &[IpAddr]) -> bool {
        self.stack != other.stack && other.ip.is_some_and(|ip| ips.contains(&ip))
    }

    /// Where the worker listens, over tcp.
    pub fn listener(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.ip?, self.ports.listener)).filter(|socket| socket.port() != 0)
    }

    pub fn encode(&self) -> Vec<u8> {
        let ip = match self.ip {
            Some(IpAddr::V4(ip)) => ip.to_ipv6_mapped(),
            Some(IpAddr::V6(ip)) => ip,
            None => Ipv6Addr::UNSPECIFIED,
        };
        seal(
            "address",
            &[
                &self.stack.to_le_bytes(),
                &self.ports.listener.to_le_bytes(),
                &ip.octets(),
                &probe::encode(self.ports.beacon),
                &self.worker,
            ],
        )
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (stack, [a, b, ip @ ..], rest) = unseal::<8, 18>("address", bytes)?;
        let (&beacon, worker) =
            rest.split_first_chunk().ok_or_else(|| foreign("address", bytes))?;
        let ports = Ports { listener: u16::from_le_bytes([a, b]), beacon: probe::decode(beacon) };
        let ip = Some(IpAddr::from(ip).to_canonical()).filter(|ip| !ip.is_unspecified());
        Ok(Self { stack: u64::from_le_bytes(stack), ip, ports, worker: worker.to_vec() })
    }
}

impl<'a> Key<'a> {
    pub fn encode(&self) -> Vec<u8> {
        seal("key", &[&self.base.to_le_bytes(), &self.len.to_le_bytes(), self.packed])
    }

    pub fn decode(bytes: &'a [u8]) -> Result<Self> {
        let (base, len, packed) = unseal("key", bytes)?;
        Ok(Self { base: u64::from_le_bytes(base), len: u64::from_le_bytes(len), packed })
    }
}

fn seal(what: &str, fields: &[&[u8]]) -> Vec<u8> {
    let mut bytes = fields.concat();
    bytes.extend(fingerprint(&[what.as_bytes(), &bytes]).to_le_bytes());
    bytes
}

/// Checks what [`seal`] made, and splits off its two leading fields.
fn unseal<'a, const A: usize, const B: usize>(
    what: &str,
    bytes: &'a [u8],
) -> Result<([u8; A], [u8; B], &'a [u8])> {
    let fields = bytes.split_last_chunk().and_then(|(body, checksum)| {
        let (first, rest) = body.split_first_chunk()?;
        let (second, rest) = rest.split_first_chunk()?;
        let intact = fingerprint(&[what.as_bytes(), body]).to_le_bytes() == *checksum;
        intact.then_some((*first, *second, rest))
    });
    fields.ok_or_else(|| foreign(what, bytes))
}

fn foreign(what: &str, bytes: &[u8]) -> Error {
    Error::Link(format!("these {} bytes are not a UCX rail's {what}", bytes.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_and_keys_survive_the_trip() {
        for ip in [None, "10.1.2.3".parse().ok(), "fd00::7".parse().ok()] {
            let beacon = ip.map(|ip| SocketAddr::new(ip, 0x5678));
            let address = Address::local(ip, Ports { listener: 0x1234, beacon }, vec![1, 2, 3]);
            assert_eq!(Address::decode(&address.encode()), Ok(address));
        }
        let key = Key { base: 1 << 40, len: 5 << 30, packed: &[9; 11] };
        assert_eq!(Key::decode(&key.encode()), Ok(key));
    }

    #[test]
    fn damaged_bytes_never_reach_ucx() {
        let bytes = Address::local(None, Ports::default(), vec![7; 40]).encode();
        assert!(Key::decode(&bytes).is_err());
        for at in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] ^= 0x10;
            assert!(Address::decode(&damaged).is_err() && Address::decode(&bytes[..at]).is_err());
        }
    }

    #[test]
    fn an_ip_address_of_this_host_is_a_shadow_only_on_another_host() {
        let ips = ["10.0.0.1", "172.17.0.1"].map(|ip| ip.parse().unwrap());
        let here = Address::local(Some(ips[0]), Ports::default(), vec![]);
        let there = Address { stack: !here.stack, ip: Some(ips[1]), ..here.clone() };
        assert!(here.shadows(&there, &ips) && !here.shadows(&here, &ips));
        assert!(!here.shadows(&there, &ips[..1]));
    }
}
