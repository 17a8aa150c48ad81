//! The regions that a rail has registered and the keys that it has imported, and the checks of an
//! operation against them.

use slab::Slab;

use super::address::Key;
use super::endpoint::{Local, Remote};
use super::memory::Registration;
use super::work::Slot;
use crate::transport::{Access, Endpoint, Limits, Rdma, Region, RemoteRegion};

/// A peer's region.
pub(super) struct Imported {
    pub owner: Endpoint,
    /// Its first byte.
    pub start: Remote,
    len: u64,
    /// The newest of the writes to it that no read follows yet.
    pub burst: Slot,
}

impl Imported {
    /// The bytes at `offset`, if they lie within it.
    #[inline(always)]
    pub fn part(&self, offset: usize, len: usize) -> Option<Remote> {
        let address = self.start.address.wrapping_add(offset as u64);
        (offset.checked_add(len)? as u64 <= self.len).then_some(Remote { address, ..self.start })
    }
}

/// It must be dropped before its domain. An error is the rule that was broken.
#[derive(Default)]
pub(super) struct Regions {
    registered: Slab<Registration>,
    imported: Slab<Imported>,
}

impl Regions {
    pub fn add(&mut self, registration: Registration) -> Region {
        Region(self.registered.insert(registration) as u32)
    }

    pub fn remove(&mut self, region: Region) {
        self.registered.try_remove(region.0 as usize);
    }

    pub fn registration(&self, region: Region) -> Option<&Registration> {
        self.registered.get(region.0 as usize)
    }

    /// The provider calls the key's `owner` by the name `peer`.
    pub fn import(&mut self, (owner, peer): (Endpoint, u64), key: Key) -> RemoteRegion {
        let start = Remote { peer, address: key.start, key: key.key };
        let imported = Imported { owner, start, len: key.len, burst: Slot::NONE };
        RemoteRegion(self.imported.insert(imported) as u32)
    }

    pub fn forget(&mut self, remote: RemoteRegion) {
        self.imported.try_remove(remote.0 as usize);
    }

    #[inline(always)]
    pub fn imported(&mut self, remote: RemoteRegion) -> Option<&mut Imported> {
        self.imported.get_mut(remote.0 as usize)
    }

    /// Checks the remote bytes of an operation.
    pub fn remote(
        &mut self,
        to: Endpoint,
        remote: RemoteRegion,
        offset: usize,
        len: usize,
    ) -> Result<Remote, String> {
        let imported = self.imported(remote).filter(|imported| imported.owner == to);
        let imported = imported.ok_or_else(|| format!("{remote:?} is not a region of {to:?}"))?;
        imported.part(offset, len).ok_or_else(|| {
            let size = imported.len;
            format!("{len} bytes at offset {offset} are not within {remote:?}, which has {size}")
        })
    }

    /// Checks the local bytes of a write or read.
    pub fn local(&self, rdma: &Rdma, write: bool, limits: &Limits) -> Result<Local, String> {
        let (&Rdma { local: data, len, region, .. }, most) = (rdma, limits.max_rdma);
        if !(1..=most).contains(&len) {
            return Err(format!("an RDMA of {len} bytes is outside 1..={most}"));
        }
        if !limits.local_registration && region.is_none() {
            return Ok(Local::unregistered(data, len));
        }
        region
            .and_then(|region| self.registration(region))
            .filter(|region| write || region.access != Access::Source)
            .and_then(|region| region.part(data, len))
            .ok_or_else(|| format!("{region:?} does not cover {len} bytes at {data:p}"))
    }
}
