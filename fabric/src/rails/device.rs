//! The NICs that each fabric offers, in one form. A new fabric is added here.

use super::Fabric;
use crate::hash::fingerprint;
use crate::topology::{Kind, Nic};
use crate::transport::{Limits, Transport};
use crate::{Error, Result, ofi, ucx};

pub(super) const NO_RDMA_FOR_UCX: &str = "UCX has no RDMA device to use, and over tcp it lets \
    whoever reaches its port read and write the process; on a network that you trust, \
    FARSIDE_FABRIC=ucx allows that";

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
        let rdma = u8::from(self.is_rdma());
        (self.opener)(fingerprint(&[self.nic.subnet.as_bytes(), &[rdma]]), spare)
    }

    pub(super) fn is_rdma(&self) -> bool {
        self.nic.kind == Kind::Rdma
    }
}

/// Loads a fabric's library and lists its NICs, in the order that gives them their indexes.
/// [`Fabric::Auto`] lists libfabric's. `device_memory` asks for RDMA on a GPU's memory too.
pub fn devices(fabric: &Fabric, device_memory: bool) -> Result<Vec<Device>> {
    let candidate = match fabric {
        Fabric::Auto => Candidate::Ofi(None),
        Fabric::Ofi(provider) => Candidate::Ofi(provider.clone()),
        Fabric::Ucx => Candidate::Ucx,
    };
    candidate.devices(device_memory, 1)
}

/// One way to drive a host's NICs, which the ranks of a job try together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Candidate {
    /// libfabric, with this provider or the best one.
    Ofi(Option<String>),
    /// UCX on the RDMA devices, and libfabric, if it is installed, on the other NICs.
    UcxOnRdma,
    /// UCX on every NIC. Over tcp it takes addresses from the wire unchecked, and no setting or
    /// choice of features stops that: the transport itself serves writes, below UCP.
    Ucx,
}

impl Candidate {
    /// As [`devices`], for a rank that has so many `peers` on other hosts.
    pub fn devices(&self, device_memory: bool, peers: usize) -> Result<Vec<Device>> {
        let of_ucx = || {
            let found = ucx::discover()?;
            Ok::<_, Error>(listed(
                found.into_iter().map(|device| device.for_peers(peers)).collect(),
            ))
        };
        let mut devices = match self {
            Self::Ofi(provider) => {
                ofi::expect(provider.as_deref(), peers);
                let mut found = listed(ofi::discover(provider.as_deref(), device_memory)?);
                // Sockets reach the hosts that the RDMA devices do not.
                if provider.is_none() && found.iter().any(Device::is_rdma) {
                    found.extend(libfabric_tcp());
                }
                found
            }
            Self::UcxOnRdma => replace_tcp(of_ucx()?, libfabric_tcp)?,
            Self::Ucx => of_ucx()?,
        };
        // By length first, so that `eth2` comes before `eth10`.
        devices.sort_by_key(|Device { nic, .. }| (nic.kind, nic.name.len(), nic.name.clone()));
        Ok(devices)
    }

    /// Why it is not used on RDMA devices, given whether it has opened any on this host.
    pub fn describe(&self, is_rdma: Result<bool, &Error>) -> String {
        let (library, filters) = match self {
            Self::Ofi(_) => ("libfabric", &["FI_PROVIDER"][..]),
            Self::UcxOnRdma | Self::Ucx => ("UCX", &["UCX_TLS", "UCX_NET_DEVICES"][..]),
        };
        let setting = |name| Some(format!(", with {name}={}", std::env::var(name).ok()?));
        match is_rdma {
            Ok(true) => format!("{library} lacks RDMA on another host"),
            Err(error) if *error != Error::Unavailable(NO_RDMA_FOR_UCX.into()) => error.to_string(),
            _ => {
                let settings: String = filters.iter().filter_map(setting).collect();
                format!("{library} can open none of this host's RDMA devices{settings}")
            }
        }
    }
}

fn listed(found: Vec<impl Into<Device>>) -> Vec<Device> {
    found.into_iter().map(Into::into).collect()
}

fn libfabric_tcp() -> Vec<Device> {
    let found = ofi::discover(Some("net"), false).or_else(|_| ofi::discover(Some("tcp"), false));
    listed(found.unwrap_or_default())
}

/// UCX's RDMA devices, and those `substitutes` that drive a NIC on which UCX would use tcp.
fn replace_tcp(ucx: Vec<Device>, substitutes: impl FnOnce() -> Vec<Device>) -> Result<Vec<Device>> {
    let (mut devices, tcp): (Vec<_>, Vec<_>) = ucx.into_iter().partition(Device::is_rdma);
    if devices.is_empty() {
        return Err(Error::Unavailable(NO_RDMA_FOR_UCX.into()));
    }
    let stands_in = |other: &Device| tcp.iter().any(|device| device.nic.name == other.nic.name);
    devices.extend(substitutes().into_iter().filter(stands_in));
    Ok(devices)
}

impl From<ofi::Device> for Device {
    fn from(device: ofi::Device) -> Self {
        let mut nic = match device.rdma {
            true => Nic::rdma_port(&device.nic),
            false => Nic::interface(&device.nic),
        };
        nic = nic.addressed(|_, ip| Some(ip) == device.ip);
        nic.pci = nic.pci.or(device.pci.clone());
        if device.rdma {
            nic.speed = nic.speed.or(device.speed.map(|bits| bits / 1_000_000));
        }
        Self {
            nic,
            provider: format!("ofi:{}", device.provider),
            limits: device.limits,
            opener: Box::new(move |network, spare| device.open(network, spare)),
        }
    }
}

impl From<ucx::Device> for Device {
    fn from(device: ucx::Device) -> Self {
        Self {
            nic: device.nic.clone(),
            provider: device.provider.clone(),
            limits: device.limits,
            opener: Box::new(move |network, spare| device.open(network, spare)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::{Config, Network};

    /// Devices that are given as `NIC/provider`.
    fn offered(names: &[&str]) -> Vec<Device> {
        let device = |name: &&str| {
            let (nic, provider) = name.split_once('/').unwrap();
            let rdma = provider.starts_with("ucx:rc");
            Device {
                nic: if rdma { Nic::rdma_port(nic) } else { Nic::interface(nic) },
                provider: provider.into(),
                limits: Network::new(Config::default()).rail(0).info().limits,
                opener: Box::new(|_, _| unreachable!("listing opens nothing")),
            }
        };
        names.iter().map(device).collect()
    }

    fn after_replacing(ucx: &[&str], libfabric: &[&str]) -> Result<Vec<String>> {
        let devices = replace_tcp(offered(ucx), || offered(libfabric))?;
        Ok(devices.iter().map(|it| format!("{}/{}", it.nic.name, it.provider)).collect())
    }

    #[test]
    fn beside_rdma_devices_tcp_is_libfabrics_or_absent() {
        let ucx = ["eth7/ucx:tcp", "ib7/ucx:tcp", "mlx5_7/ucx:rc_mlx5"];
        let with_libfabric = after_replacing(&ucx, &["eth7/ofi:tcp", "eth8/ofi:tcp"]);
        assert_eq!(with_libfabric.unwrap(), ["mlx5_7/ucx:rc_mlx5", "eth7/ofi:tcp"]);
        assert_eq!(after_replacing(&ucx, &[]).unwrap(), ["mlx5_7/ucx:rc_mlx5"]);
    }

    #[test]
    fn without_an_rdma_device_ucx_offers_nothing() {
        let error = after_replacing(&["eth7/ucx:tcp"], &["eth7/ofi:tcp"]).unwrap_err();
        assert!(error.to_string().contains("FARSIDE_FABRIC=ucx"), "{error}");
    }
}
