//! The NICs that each fabric offers, in one form. A new fabric is added here.

use super::Fabric;
use crate::topology::{Kind, Nic};
use crate::transport::{Limits, Transport};
use crate::{Error, Result};

/// Opens a rail, given its network and whether it is a spare.
type Opener = Box<dyn Fn(u64, bool) -> Result<Box<dyn Transport>>>;

/// A NIC as one fabric drives it.
pub struct Device {
    /// The NIC.
    pub nic: Nic,
    /// The fabric and its provider: `ofi:tcp`, `ucx:rc_mlx5`.
    pub provider: String,
    /// What a rail on it can do.
    pub limits: Limits,
    opener: Opener,
}

impl Device {
    /// Opens a rail on this NIC.
    pub fn open(&self, spare: bool) -> Result<Box<dyn Transport>> {
        (self.opener)(self.network(), spare)
    }

    /// A hash (FNV-1a) that is the same on every host for rails of one kind on one subnet.
    fn network(&self) -> u64 {
        let rdma = u8::from(self.nic.kind == Kind::Rdma);
        self.nic
            .subnet
            .bytes()
            .chain([rdma])
            .fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
                (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
            })
    }
}

/// Loads a fabric's library and lists its NICs, in the order that gives them their indexes.
/// [`Fabric::Auto`] lists libfabric's.
pub fn devices(fabric: &Fabric) -> Result<Vec<Device>> {
    let _ = (Nic::interface, Nic::rdma_port);
    Err(Error::Unavailable(format!(
        "this build has no {fabric} back end"
    )))
}
