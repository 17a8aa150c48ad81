//! Asks libfabric what it offers, and reads the answers.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int};
use std::net::SocketAddr;
use std::ptr::{NonNull, null, null_mut};

use farside_libfabric_sys::*;

use super::address::socket_address;
use super::library::{self, INTERFACE, text};
use super::provider::Provider;
use crate::transport::{Eager, Limits};
use crate::{Error, Result};

/// The most bytes in a message over TCP, where any size streams into the posted buffer.
const STREAMED_SEND: usize = 256 * 1024 + 128;
/// The most bytes in any other message: what `ofi_rxm` sends without a rendezvous.
const EAGER_SEND: usize = 16 * 1024;
/// The most bytes in a write or read. Some providers claim no limit and count in 32 bits.
const MAX_RDMA: usize = 1 << 30;

/// One `fi_info` of our own, with all its attributes.
pub(super) struct Info {
    library: &'static Library,
    raw: NonNull<fi_info>,
}

// SAFETY: an `fi_info` is plain heap memory, and nothing changes it once it is shared.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

impl Info {
    /// The reliable endpoints with messages and RMA that `provider` offers, best first, with NIC
    /// `atomics` and RDMA on `device_memory` if those are asked for.
    pub fn query(provider: &str, atomics: bool, device_memory: bool) -> Result<Vec<Self>> {
        let library = library::load()?;
        let name = CString::new(provider)
            .map_err(|_| Error::Setting(format!("{provider:?} is not the name of a provider")))?;
        let (major, minor) = library::version(library).min(INTERFACE);
        let caps = FI_MSG | FI_SEND | FI_RECV | FI_RMA | FI_READ | FI_WRITE;
        let caps = caps | FI_REMOTE_READ | FI_REMOTE_WRITE | if atomics { FI_ATOMIC } else { 0 };
        let mr_mode =
            FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;

        // SAFETY: a copy of null is a zeroed `fi_info` with every attribute allocated. It frees
        // its provider's name, which therefore comes from `strdup`. The list that `fi_getinfo`
        // returns is read only before it is freed.
        unsafe {
            let hints = Self::copy(library, null())?;
            let wanted = &mut *hints.raw();
            wanted.caps = u64::from(caps) | if device_memory { FI_HMEM } else { 0 };
            wanted.mode = FI_CONTEXT | FI_CONTEXT2;
            (*wanted.fabric_attr).prov_name = libc::strdup(name.as_ptr());
            (*wanted.ep_attr).type_ = FI_EP_RDM;
            // This rules out providers that cannot tell when a write has arrived.
            (*wanted.tx_attr).op_flags = FI_DELIVERY_COMPLETE.into();
            let domain = &mut *wanted.domain_attr;
            domain.mr_mode = (mr_mode | if device_memory { FI_MR_HMEM } else { 0 }) as c_int;
            domain.threading = FI_THREAD_DOMAIN;
            domain.control_progress = FI_PROGRESS_MANUAL;
            domain.data_progress = FI_PROGRESS_MANUAL;
            domain.resource_mgmt = FI_RM_ENABLED;

            let mut list = null_mut();
            let version = major << 16 | minor;
            let status = library.fi_getinfo(version, null(), null(), 0, wanted, &raw mut list);
            if let Err(error) = library::check("fi_getinfo", status) {
                tracing::debug!(provider, atomics, device_memory, %error);
                return Ok(Vec::new());
            }
            let offers = std::iter::successors(list.as_ref(), |offer| offer.next.as_ref());
            let offers = offers.map(|offer| Self::copy(library, offer)).collect();
            library.fi_freeinfo(list);
            offers
        }
    }

    /// A copy to open an endpoint with. Each operation names its own level of completion, and a
    /// default of delivery would make every injected message ask for an acknowledgement.
    pub fn for_endpoint(&self) -> Result<Self> {
        // SAFETY: `self` is valid, and the copy is not shared yet.
        unsafe {
            let copy = Self::copy(self.library, self.raw())?;
            (*(*copy.raw()).tx_attr).op_flags = 0;
            Ok(copy)
        }
    }

    /// # Safety
    /// `info` is null or a valid `fi_info`.
    unsafe fn copy(library: &'static Library, info: *const fi_info) -> Result<Self> {
        // SAFETY: the caller vouches for `info`.
        let raw = NonNull::new(unsafe { library.fi_dupinfo(info) });
        let raw = raw.ok_or_else(|| Error::Memory("fi_dupinfo found no memory".into()))?;
        Ok(Self { library, raw })
    }

    pub fn raw(&self) -> *mut fi_info {
        self.raw.as_ptr()
    }

    fn get(&self) -> &fi_info {
        // SAFETY: `self` owns it.
        unsafe { self.raw.as_ref() }
    }

    pub fn domain_attr(&self) -> &fi_domain_attr {
        // SAFETY: every `fi_info` from libfabric has this attribute, and owns it.
        unsafe { &*self.get().domain_attr }
    }

    pub fn tx_attr(&self) -> &fi_tx_attr {
        // SAFETY: as in `domain_attr`.
        unsafe { &*self.get().tx_attr }
    }

    pub fn rx_attr(&self) -> &fi_rx_attr {
        // SAFETY: as in `domain_attr`.
        unsafe { &*self.get().rx_attr }
    }

    pub fn provider(&self) -> String {
        // SAFETY: as in `domain_attr`; the name is a C string or null.
        unsafe { text((*self.get().fabric_attr).prov_name) }
    }

    pub fn fabric(&self) -> String {
        // SAFETY: as in `provider`.
        unsafe { text((*self.get().fabric_attr).name) }
    }

    pub fn domain(&self) -> String {
        // SAFETY: the name is a C string or null.
        unsafe { text(self.domain_attr().name) }
    }

    /// Whether the provider requires this `FI_MR_` mode.
    pub fn requires(&self, mode: u32) -> bool {
        self.domain_attr().mr_mode as u32 & mode != 0
    }

    /// Whether all local memory is registered. Hardware that does not require it would pin the memory
    /// itself, each time.
    pub fn registers_locally(&self, provider: &Provider) -> bool {
        provider.hardware || self.requires(FI_MR_LOCAL)
    }

    /// Whether endpoints are named by socket addresses.
    pub fn names_sockets(&self) -> bool {
        let format = self.get().addr_format;
        matches!(format, FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6)
    }

    pub fn source(&self) -> Option<SocketAddr> {
        let info = self.get();
        if !self.names_sockets() || info.src_addr.is_null() {
            return None;
        }
        // SAFETY: `src_addr` holds `src_addrlen` bytes.
        socket_address(unsafe {
            std::slice::from_raw_parts(info.src_addr.cast(), info.src_addrlen)
        })
    }

    pub fn pci(&self) -> Option<String> {
        // SAFETY: each pointer is null or owned by the `fi_info`; the union has one member.
        let (kind, pci) = unsafe {
            let bus = self.get().nic.as_ref()?.bus_attr.as_ref()?;
            (bus.bus_type, bus.attr.pci)
        };
        let (domain, bus, device) = (pci.domain_id, pci.bus_id, pci.device_id);
        (kind == FI_BUS_PCI)
            .then(|| format!("{domain:04x}:{bus:02x}:{device:02x}.{:x}", pci.function_id))
    }

    fn link(&self) -> Option<&fi_link_attr> {
        // SAFETY: each pointer is null or owned by the `fi_info`.
        unsafe { self.get().nic.as_ref()?.link_attr.as_ref() }
    }

    pub fn speed(&self) -> Option<u64> {
        Some(self.link()?.speed as u64).filter(|&speed| speed > 0)
    }

    pub fn is_usable(&self) -> bool {
        let down = self.link().is_some_and(|link| link.state == FI_LINK_DOWN);
        let addressable = match self.source() {
            // A link-local address means nothing to a peer without the name of its own interface.
            Some(SocketAddr::V6(source)) if source.ip().is_unicast_link_local() => false,
            Some(source) => !source.ip().is_unspecified(),
            None => !self.names_sockets(),
        };
        // `efa-direct` drops a message for which no buffer is posted. `efa` serves the same NICs.
        !down && addressable && self.fabric() != "efa-direct"
    }

    pub fn limits(&self, provider: &Provider) -> Limits {
        // SAFETY: as in `domain_attr`.
        let most = unsafe { (*self.get().ep_attr).max_msg_size };
        let max_send = match provider.streams {
            true => STREAMED_SEND,
            false => EAGER_SEND,
        };
        Limits {
            max_rdma: most.min(MAX_RDMA),
            max_send: most.min(max_send),
            local_registration: self.registers_locally(provider),
            emulated: !provider.hardware,
            eager: Eager::OFI_TCP.if_emulated(!provider.hardware),
            atomics: provider.atomics && self.get().caps & u64::from(FI_ATOMIC) != 0,
            device_memory: self.get().caps & FI_HMEM != 0,
        }
    }
}

impl std::fmt::Debug for Info {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} on {}", self.provider(), self.domain())
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: it came from `fi_dupinfo`, and only this value owns it.
        unsafe { self.library.fi_freeinfo(self.raw()) }
    }
}
