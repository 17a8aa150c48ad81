//! The books on one rail's regions and keys, against which every operation is checked.
//!
//! Handles are never reused, so a stale one is always caught.

use std::collections::HashMap;

use crate::transport::{Access, Atomic, Endpoint, Limits, Rdma, Region, RemoteRegion};

/// A check's result; the error says which rule was broken.
type Checked<T> = Result<T, String>;

/// A registered region. In this form it also travels as a key.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Span {
    pub port: u64,
    pub key: u64,
    pub base: usize,
    pub len: usize,
}

impl Span {
    fn covers(&self, offset: usize, len: usize) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.len)
    }
}

#[derive(Default)]
pub(super) struct Books {
    handles: u32,
    regions: HashMap<Region, (Span, Access)>,
    imports: HashMap<RemoteRegion, (Span, Endpoint)>,
}

impl Books {
    pub fn register(&mut self, span: Span, access: Access) -> Checked<Region> {
        if span.len == 0 {
            return Err("a region of 0 bytes cannot be registered".into());
        }
        self.handles += 1;
        self.regions.insert(Region(self.handles), (span, access));
        Ok(Region(self.handles))
    }

    pub fn deregister(&mut self, region: Region) -> Checked<Span> {
        let (span, _) = self.region(region)?;
        self.regions.remove(&region);
        Ok(span)
    }

    pub fn export(&self, region: Region) -> Checked<Vec<u8>> {
        match self.region(region)? {
            // It tells only the alignment, so that a run does not depend on where memory lies.
            (span, Access::Remote) => {
                Ok(bytemuck::bytes_of(&Span { base: span.base % 8, ..span }).to_vec())
            }
            (_, access) => Err(format!("{region:?} has {access:?} access, so it has no key")),
        }
    }

    pub fn import(&mut self, endpoint: Endpoint, port: u64, key: &[u8]) -> Checked<RemoteRegion> {
        let span = bytemuck::try_pod_read_unaligned::<Span>(key)
            .ok()
            .filter(|span| span.port == port)
            .ok_or_else(|| format!("the rail at {endpoint:?} did not export the key {key:?}"))?;
        self.handles += 1;
        self.imports.insert(RemoteRegion(self.handles), (span, endpoint));
        Ok(RemoteRegion(self.handles))
    }

    pub fn forget(&mut self, remote: RemoteRegion) -> Checked<()> {
        self.imported(remote)?;
        self.imports.remove(&remote);
        Ok(())
    }

    /// The write that an injection stands for.
    pub fn describe(
        &self,
        local: *mut u8,
        len: usize,
        remote: RemoteRegion,
        offset: usize,
    ) -> Checked<Rdma> {
        let covers = |span: &Span| span.covers(local.addr().wrapping_sub(span.base), len);
        let region = self.regions.iter().find_map(|(&it, (span, _))| covers(span).then_some(it));
        Ok(Rdma { endpoint: self.imported(remote)?.1, local, region, remote, offset, len })
    }

    /// Checks a write or read, and returns the key of its remote region.
    pub fn rdma(&self, rdma: &Rdma, reads: bool, limits: &Limits) -> Checked<u64> {
        let (len, most) = (rdma.len, limits.max_rdma);
        if !(1..=most).contains(&len) {
            return Err(format!("an RDMA of {len} bytes is outside 1..={most}"));
        }
        if let Some(region) = rdma.region {
            let (span, access) = self.region(region)?;
            if !span.covers(rdma.local.addr().wrapping_sub(span.base), len) {
                return Err(format!(
                    "{len} bytes at {:p} are not within {region:?}, {} bytes at {:#x}",
                    rdma.local, span.len, span.base
                ));
            }
            if reads && access == Access::Source {
                return Err(format!("a read lands in {region:?}, which is only a source"));
            }
        } else if limits.local_registration {
            return Err(format!("the {len} local bytes of an RDMA have no region"));
        }
        let span = self.remote(rdma.endpoint, rdma.remote, rdma.offset, len)?;
        Ok(span.key)
    }

    /// Checks an atomic, and returns the key of its remote region.
    pub fn atomic(&self, atomic: &Atomic, limits: &Limits) -> Checked<u64> {
        let (offset, width) = (atomic.offset, atomic.width);
        if !limits.atomics {
            return Err("this rail has no atomics".into());
        }
        let span = self.remote(atomic.endpoint, atomic.remote, offset, width)?;
        if !matches!(width, 4 | 8) || (span.base + offset) % width != 0 {
            return Err(format!(
                "an atomic on {width} bytes at offset {offset} is not on an aligned word of 4 or 8"
            ));
        }
        Ok(span.key)
    }

    fn region(&self, region: Region) -> Checked<(Span, Access)> {
        let found = self.regions.get(&region).copied();
        found.ok_or_else(|| format!("{region:?} is not registered"))
    }

    fn imported(&self, remote: RemoteRegion) -> Checked<(Span, Endpoint)> {
        let found = self.imports.get(&remote).copied();
        found.ok_or_else(|| format!("{remote:?} is not imported"))
    }

    fn remote(&self, to: Endpoint, remote: RemoteRegion, at: usize, len: usize) -> Checked<Span> {
        let (span, owner) = self.imported(remote)?;
        if owner != to {
            return Err(format!("{remote:?} belongs to {owner:?}, not to {to:?}"));
        }
        if !span.covers(at, len) {
            return Err(format!(
                "{len} bytes at offset {at} are not within {remote:?}, which has {}",
                span.len
            ));
        }
        Ok(span)
    }
}
