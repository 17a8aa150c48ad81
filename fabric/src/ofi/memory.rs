//! Registration under every `mr_mode`.
//!
//! `FI_MR_ALLOCATED` needs no code: whoever registers memory promises that it is mapped.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use farside_libfabric_sys::*;
use rustix::rand::{GetRandomFlags, getrandom};

use super::address::Key;
use super::endpoint::{Domain, Endpoint, Local};
use super::library::{Object, call, check};
use crate::transport::{Access, Interface};
use crate::{Error, Result};

/// How often a random key may collide with one in use before registration gives up.
const KEY_ATTEMPTS: usize = 16;

/// Memory that the rail may use. It must be dropped before its [`Domain`].
pub(super) struct Registration {
    /// Missing where the provider does not need to know.
    region: Option<Object<fid_mr>>,
    base: *mut u8,
    len: usize,
    pub access: Access,
}

impl Registration {
    /// The memory is a device's if it has an `interface`.
    ///
    /// # Safety
    /// It stays mapped while the registration lives.
    pub unsafe fn new(
        domain: &Domain,
        endpoint: &Endpoint,
        (base, len): (*mut u8, usize),
        interface: Option<Interface>,
        access: Access,
    ) -> Result<Self> {
        let needed = access == Access::Remote || interface.is_some() || domain.registers_locally;
        // SAFETY: the caller vouches for the memory.
        let region =
            needed.then(|| unsafe { register(domain, endpoint, (base, len), interface, access) });
        let region = region.transpose().map_err(|error| {
            Error::Memory(format!(
                "{len} bytes at {base:p} cannot be registered with {:?} ({error}); an RDMA NIC \
                 needs `ulimit -l` to cover all registered memory",
                domain.info
            ))
        })?;
        Ok(Self { region, base, len, access })
    }

    /// The bytes at `data`, if they lie within the registration.
    pub fn part(&self, data: *mut u8, len: usize) -> Option<Local> {
        let end = data.addr().checked_sub(self.base.addr())?.checked_add(len)?;
        (end <= self.len).then(|| Local { data, len, descriptor: self.descriptor() })
    }

    /// The key for peers, if they have access.
    pub fn key(&self, domain: &Domain) -> Option<Key> {
        let region = self.region.as_ref()?;
        let by_address = domain.info.requires(FI_MR_VIRT_ADDR);
        (self.access == Access::Remote).then(|| Key {
            // SAFETY: the region is open.
            key: unsafe { (*region.raw()).key },
            start: if by_address { self.base.addr() as u64 } else { 0 },
            len: self.len as u64,
        })
    }

    fn descriptor(&self) -> *mut c_void {
        // SAFETY: the region is open.
        let descriptor = |region: &Object<fid_mr>| unsafe { (*region.raw()).mem_desc };
        self.region.as_ref().map_or(null_mut(), descriptor)
    }
}

/// # Safety
/// The memory stays mapped while the region is open.
unsafe fn register(
    domain: &Domain,
    endpoint: &Endpoint,
    (base, len): (*mut u8, usize),
    interface: Option<Interface>,
    access: Access,
) -> Result<Object<fid_mr>> {
    let source = FI_SEND | FI_WRITE;
    let local = source | FI_RECV | FI_READ;
    let access = u64::from(match access {
        Access::Source => source,
        Access::Local => local,
        Access::Remote => local | FI_REMOTE_READ | FI_REMOTE_WRITE,
    });
    let keys: Vec<u64> = random_keys(domain)?;
    // SAFETY: the caller vouches for the memory, `fi_mr_reg` stores a region, and the endpoint is
    // of the same domain.
    unsafe {
        let region = Object::open("fi_mr_reg", |out| {
            let (domain, base) = (domain.domain.raw(), base.cast_const().cast::<c_void>());
            let taken = -(FI_ENOKEY as c_int);
            keys.iter()
                .map(|&key| match interface {
                    None => call!(domain, mr.reg(base, len, access, 0, key, 0, out, null_mut())),
                    Some(interface) => {
                        let bytes = iovec { iov_base: base.cast_mut(), iov_len: len };
                        let attributes = describe(&bytes, interface, access, key);
                        call!(domain, mr.regattr(attributes.as_ptr(), 0, out))
                    }
                })
                .find(|&status| status != taken)
                .unwrap_or(taken)
        })?;
        if domain.info.requires(FI_MR_ENDPOINT) {
            let (fid, enable) = (region.fid(), FI_ENABLE as c_int);
            check("fi_mr_bind", call!(fid, ops.bind(endpoint.object.fid(), 0)))?;
            check("fi_mr_enable", call!(fid, ops.control(enable, null_mut())))?;
        }
        Ok(region)
    }
}

/// The attributes of a device's memory, and zeros for the fields that later releases have added.
fn describe(bytes: &iovec, interface: Interface, access: u64, key: u64) -> [fi_mr_attr; 2] {
    let mut attributes = fi_mr_attr {
        mr_iov: bytes,
        iov_count: 1,
        access,
        requested_key: key,
        ..Default::default()
    };
    match interface {
        Interface::Host => attributes.iface = FI_HMEM_SYSTEM,
        Interface::Cuda(device) => {
            (attributes.iface, attributes.device.cuda) = (FI_HMEM_CUDA, device)
        }
        Interface::Rocm => attributes.iface = FI_HMEM_ROCR,
    }
    [attributes, fi_mr_attr::default()]
}

/// Keys to ask for in turn, which a stranger cannot guess.
fn random_keys(domain: &Domain) -> Result<Vec<u64>> {
    if domain.info.requires(FI_MR_PROV_KEY) {
        return Ok(vec![0]);
    }
    let mut keys = [0u64; KEY_ATTEMPTS];
    getrandom(bytemuck::bytes_of_mut(&mut keys), GetRandomFlags::empty())
        .map_err(|error| Error::Memory(format!("getrandom: {error}")))?;
    let bytes = domain.info.domain_attr().mr_key_size.clamp(1, 8);
    Ok(keys.map(|key| key >> (64 - 8 * bytes)).into())
}
