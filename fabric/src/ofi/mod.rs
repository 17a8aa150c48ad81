//! Rails over libfabric's reliable datagram endpoints. The library is loaded at run time.
//!
//! [`discover`] lists the NICs of one provider, and [`Device::open`] makes a rail of one. Each
//! rail has its own domain, and makes progress only when it is polled.

mod address;
mod buffers;
mod bursts;
mod doorbell;
mod endpoint;
mod info;
mod injection;
mod library;
mod memory;
mod peer;
mod provider;
mod rail;
mod regions;
mod settings;
mod work;

use std::net::IpAddr;
use std::sync::Arc;

use crate::topology::Nic;
use crate::transport::{Limits, RailInfo, Transport};
use crate::{Error, Result};
use info::Info;
use provider::{Provider, RDMA_DEVICES, is_psm3_on_sockets};

/// A NIC, as one provider sees it.
#[derive(Clone, Debug)]
pub struct Device {
    /// The NIC, as users name it: `eth0`, `mlx5_0`.
    pub nic: String,
    /// The provider, as libfabric names it: `tcp`, `verbs;ofi_rxm`.
    pub provider: String,
    /// The provider's name for the network, such as `10.0.0.0/24`.
    pub fabric: String,
    /// Whether the NIC itself does RDMA.
    pub rdma: bool,
    /// Whether the NIC reaches only this host.
    pub loopback: bool,
    /// The PCI bus id, as in `0000:3b:00.0`.
    pub pci: Option<String>,
    /// The speed of the link in bit/s.
    pub speed: Option<u64>,
    /// The address that the rail's traffic comes from.
    pub ip: Option<IpAddr>,
    /// The limits that the provider advertises. An open rail may find lower ones.
    pub limits: Limits,
    info: Arc<Info>,
}

impl Device {
    /// Opens a rail on this NIC. `network` and `spare` go into its [`RailInfo`].
    pub fn open(&self, network: u64, spare: bool) -> Result<Box<dyn Transport>> {
        let info = RailInfo {
            nic: self.nic.clone(),
            provider: format!("ofi:{}", self.provider),
            network,
            spare,
            limits: self.limits,
        };
        if self.limits.device_memory {
            crate::environment::set_defaults(settings::DEVICE_MEMORY_DEFAULTS);
        }
        match rail::Rail::open(self, info) {
            Ok(rail) => Ok(Box::new(rail)),
            Err(error) => Err(Error::Unavailable(format!(
                "libfabric's provider {} cannot open {}: {error}",
                self.provider, self.nic
            ))),
        }
    }

    fn new(info: Info) -> Self {
        let provider = info.provider();
        let domain = info.domain();
        let nic = domain.strip_suffix("-rdm").unwrap_or(&domain).to_owned();
        let ip = info.source().map(|source| source.ip());
        let known = Provider::named(&provider);
        Self {
            fabric: info.fabric(),
            rdma: known.hardware,
            loopback: ip.is_some_and(|ip| ip.is_loopback()),
            pci: info.pci(),
            speed: info.speed().or_else(|| interface_speed(&nic)),
            limits: info.limits(&known),
            info: Arc::new(info),
            nic,
            provider,
            ip,
        }
    }
}

/// The version of the libfabric that is installed, as major and minor.
pub fn version() -> Result<(u32, u32)> {
    Ok(library::version(library::load()?))
}

/// Sizes libfabric's queues for so many `peers` on other hosts, unless [`discover`] has been called.
pub(crate) fn expect(provider: Option<&str>, peers: usize) {
    settings::prepare(&Provider::expected(provider), peers);
}

/// One device for each usable NIC of the named provider, or else of the best one that has a NIC.
/// `device_memory` asks for RDMA on a GPU's memory too, which makes some providers slower.
pub fn discover(provider: Option<&str>, device_memory: bool) -> Result<Vec<Device>> {
    expect(provider, 1);
    let (major, minor) = version()?;
    let candidates = match provider {
        Some(name) => vec![name],
        None => provider::candidates((major, minor)),
    };
    for name in &candidates {
        let mut devices = devices(name, device_memory)?;
        if provider.is_none() {
            devices.retain(|Device { provider, nic, .. }| {
                !is_psm3_on_sockets(provider, nic, RDMA_DEVICES.as_ref())
            });
        }
        if !devices.is_empty() {
            return Ok(devices);
        }
    }
    let filter = match std::env::var("FI_PROVIDER") {
        Ok(value) => format!(", with FI_PROVIDER={value}"),
        Err(_) => String::new(),
    };
    Err(Error::Unavailable(format!(
        "libfabric {major}.{minor} has no provider {} with an active NIC{filter}; install a \
         libfabric that has one (libfabric1 on Debian and Ubuntu), and see `fi_info -l` for what \
         this one has",
        candidates.join(" or ")
    )))
}

fn devices(provider: &str, device_memory: bool) -> Result<Vec<Device>> {
    let Provider { atomics, hardware, .. } = Provider::named(provider);
    let wish = |wanted: bool| [true, false].into_iter().filter(move |&asked| wanted || !asked);
    let mut offers = Vec::new();
    for device_memory in wish(device_memory && hardware) {
        for atomics in wish(atomics) {
            if offers.is_empty() {
                offers = Info::query(provider, atomics, device_memory)?;
                offers.retain(Info::is_usable);
            }
        }
    }
    let mut offers: Vec<_> = offers.into_iter().map(Device::new).collect();
    // A name also matches the providers layered over it, and the best comes first.
    if let Some(best) = offers.first().map(|device| device.provider.clone()) {
        offers.retain(|device| device.provider == best);
    }
    // An interface's further addresses may belong to a service that moves between hosts, and
    // `verbs` also offers InfiniBand addresses, at which it cannot open a RoCE device.
    offers.sort_by_cached_key(|Device { nic, ip, .. }| {
        let further = *ip != Nic::interface(nic).ip;
        (nic.clone(), ip.is_none(), further, ip.is_some_and(|ip| ip.is_ipv6()))
    });
    offers.dedup_by(|later, first| later.nic == first.nic);
    Ok(offers)
}

fn interface_speed(nic: &str) -> Option<u64> {
    let megabits = std::fs::read_to_string(format!("/sys/class/net/{nic}/speed")).ok()?;
    let megabits: u64 = megabits.trim().parse().ok()?;
    (megabits > 0).then_some(megabits * 1_000_000)
}
