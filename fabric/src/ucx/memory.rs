//! The regions that one context has registered, and the keys that it has imported.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use farside_ucx_sys as sys;
use slab::Slab;

use super::context::Context;
use super::library::Ucp;
use super::wire::Key;
use crate::transport::{Access, Endpoint, MAX_KEY_SIZE, Region, RemoteRegion};
use crate::{Error, Result};

/// Must be dropped after the last request that uses it has ended, and before its worker.
pub(super) struct Memory {
    ucp: &'static Ucp,
    context: sys::ucp_context_h,
    regions: Slab<Local>,
    remotes: Slab<Remote>,
}

struct Local {
    /// Null for a source that UCX refused.
    handle: sys::ucp_mem_h,
    base: u64,
    len: u64,
    access: Access,
}

struct Remote {
    peer: Endpoint,
    base: u64,
    len: u64,
    packed: Vec<u8>,
    /// Unpacked on first use, since that takes a connection.
    handle: sys::ucp_rkey_h,
}

impl Memory {
    pub fn new(context: &Context) -> Self {
        Self {
            ucp: context.ucp,
            context: context.handle,
            regions: Slab::new(),
            remotes: Slab::new(),
        }
    }

    /// # Safety
    /// The memory stays mapped while it is registered.
    pub unsafe fn register(&mut self, base: *mut u8, len: usize, access: Access) -> Result<Region> {
        let local = sys::UCP_MEM_MAP_PROT_LOCAL_READ | sys::UCP_MEM_MAP_PROT_LOCAL_WRITE;
        let params = sys::ucp_mem_map_params {
            field_mask: (sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | sys::UCP_MEM_MAP_PARAM_FIELD_PROT)
                .into(),
            address: base.cast(),
            length: len,
            prot: match access {
                Access::Source => sys::UCP_MEM_MAP_PROT_LOCAL_READ,
                Access::Local => local,
                Access::Remote => {
                    local | sys::UCP_MEM_MAP_PROT_REMOTE_READ | sys::UCP_MEM_MAP_PROT_REMOTE_WRITE
                }
            },
            ..Default::default()
        };
        let mut handle = null_mut();
        // SAFETY: the context is live, and the caller vouches for the memory.
        let status = unsafe { self.ucp.ucp_mem_map(self.context, &params, &mut handle) };
        let action = format_args!("register {len} bytes at {base:p} (check `ulimit -l`)");
        match self.ucp.check(status, Error::Memory, action) {
            // UCX asks a device for leave to write whatever it is told, so read-only pages fail.
            Err(_) if access == Access::Source => handle = null_mut(),
            outcome => outcome?,
        }
        let region = Local { handle, base: base.addr() as u64, len: len as u64, access };
        Ok(Region(self.regions.insert(region) as u32))
    }

    pub fn deregister(&mut self, region: Region) {
        let region = self.regions.try_remove(region.0 as usize);
        if let Some(region) = region.filter(|region| !region.handle.is_null()) {
            // SAFETY: the handle is live, and has left the table.
            unsafe { self.ucp.ucp_mem_unmap(self.context, region.handle) };
        }
    }

    /// UCX's handle of a region. It is null if the region must be copied to be sent.
    pub fn handle(&self, region: Region) -> Result<sys::ucp_mem_h> {
        let local = self.regions.get(region.0 as usize).map(|local| local.handle);
        local.ok_or_else(|| Error::Violation(format!("{region:?} is not registered")))
    }

    pub fn export(&self, region: Region) -> Result<Vec<u8>> {
        let Some(&Local { handle, base, len, access: Access::Remote }) =
            self.regions.get(region.0 as usize)
        else {
            return Err(Error::Violation(format!("{region:?} is not registered for peers")));
        };
        let (mut packed, mut size) = (null_mut(), 0);
        // SAFETY: the handle is live, and a call that succeeds lends `size` bytes.
        let key = unsafe {
            let status = self.ucp.ucp_rkey_pack(self.context, handle, &mut packed, &mut size);
            self.ucp.check(status, Error::Memory, "pack a memory key")?;
            let key =
                Key { base, len, packed: std::slice::from_raw_parts(packed.cast(), size) }.encode();
            self.ucp.ucp_rkey_buffer_release(packed);
            key
        };
        match key.len() {
            ..=MAX_KEY_SIZE => Ok(key),
            size => Err(Error::Memory(format!(
                "UCX made a memory key of {size} bytes, and Farside carries at most {MAX_KEY_SIZE}"
            ))),
        }
    }

    pub fn import(&mut self, peer: Endpoint, key: &[u8]) -> Result<RemoteRegion> {
        let Key { base, len, packed } = Key::decode(key)?;
        let remote = Remote { peer, base, len, packed: packed.to_vec(), handle: null_mut() };
        Ok(RemoteRegion(self.remotes.insert(remote) as u32))
    }

    pub fn forget(&mut self, remote: RemoteRegion) {
        let remote = self.remotes.try_remove(remote.0 as usize);
        if let Some(remote) = remote.filter(|remote| !remote.handle.is_null()) {
            // SAFETY: the key is live, and has left the table.
            unsafe { self.ucp.ucp_rkey_destroy(remote.handle) }
        }
    }

    /// The endpoint of `peer` has closed, so its keys must be unpacked again.
    pub fn detach(&mut self, peer: Endpoint) {
        for (_, remote) in &mut self.remotes {
            if remote.peer == peer && !remote.handle.is_null() {
                // SAFETY: the key is live, and no request uses it any more.
                unsafe {
                    self.ucp.ucp_rkey_destroy(std::mem::replace(&mut remote.handle, null_mut()))
                }
            }
        }
    }

    /// The address and the key of `len` bytes at `offset` in a peer's region. The bounds are
    /// checked here because, where UCX emulates RDMA, its target checks nothing.
    ///
    /// # Safety
    /// `endpoint` is live, and leads to `peer`.
    pub unsafe fn locate(
        &mut self,
        (peer, endpoint): (Endpoint, sys::ucp_ep_h),
        region: RemoteRegion,
        offset: usize,
        len: usize,
    ) -> Result<(u64, sys::ucp_rkey_h)> {
        let remote = self.remotes.get_mut(region.0 as usize).filter(|remote| remote.peer == peer);
        let remote =
            remote.ok_or_else(|| Error::Violation(format!("{region:?} is not from {peer:?}")))?;
        if offset.checked_add(len).is_none_or(|end| end as u64 > remote.len) {
            return Err(Error::Violation(format!(
                "{len} bytes at offset {offset} do not lie in a remote region of {} bytes",
                remote.len
            )));
        }
        if remote.handle.is_null() {
            let (packed, mut handle) = (remote.packed.as_ptr().cast(), null_mut());
            // SAFETY: the endpoint is live, and the checksum shows that UCX packed this key.
            let status = unsafe { self.ucp.ucp_ep_rkey_unpack(endpoint, packed, &mut handle) };
            self.ucp.check(status, Error::Link, "unpack a peer's memory key")?;
            remote.handle = handle;
        }
        Ok((remote.base + offset as u64, remote.handle))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        for slot in 0..self.remotes.capacity() {
            self.forget(RemoteRegion(slot as u32));
        }
        for slot in 0..self.regions.capacity() {
            self.deregister(Region(slot as u32));
        }
    }
}
