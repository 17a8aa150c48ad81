//! What sysfs says about a NIC. Both fabrics describe their NICs through this one file.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use if_addrs::IfAddr;

const SYSFS: &str = "/sys/class";

/// How deep interfaces may be stacked, as in a bridge over a VLAN over a bond over a card.
const MAX_STACKING: usize = 4;

/// What kind of NIC this is. The better kinds come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A device that moves memory without the kernel.
    Rdma,
    /// An IP interface on a card, or a bond, VLAN or bridge over one.
    Card,
    /// An IP interface with no card under it: a veth, a container bridge, a VPN.
    Virtual,
    /// The interface that reaches only this host.
    Loopback,
}

/// A network interface or an RDMA port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nic {
    /// The name that users know: `eth0`, `mlx5_0`, or `mlx5_0:2` for one port of several.
    pub name: String,
    /// What kind of NIC it is.
    pub kind: Kind,
    /// Whether its link is up.
    pub up: bool,
    /// Its PCI address, as in `0000:3b:00.0`.
    pub pci: Option<String>,
    /// Its link speed in Mbit/s. Virtual interfaces have none, since they report a made-up one.
    pub speed: Option<u64>,
    /// Its IP address, if it has one.
    pub ip: Option<IpAddr>,
    /// The network that it is on: an IP subnet or an InfiniBand subnet prefix. Empty if unknown.
    pub subnet: String,
}

impl Nic {
    /// Describes the IP interface `name`.
    pub(crate) fn interface(name: &str) -> Self {
        interface(Path::new(SYSFS), name).addressed(|interface, _| interface == name)
    }

    /// Describes the RDMA port `name`: `DEVICE:PORT`, or `DEVICE` for its first port.
    pub(crate) fn rdma_port(name: &str) -> Self {
        let (nic, ethernet) = rdma_port(Path::new(SYSFS), name);
        nic.addressed(|interface, _| Some(interface) == ethernet.as_deref())
    }

    /// Takes the address and subnet of the first of this host's interfaces that `matches`,
    /// preferring IPv4 as both fabrics do.
    pub(crate) fn addressed(mut self, matches: impl Fn(&str, IpAddr) -> bool) -> Self {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
        let found = interfaces.filter(|interface| matches(&interface.name, interface.ip()));
        if let Some(interface) = found.min_by_key(|interface| interface.ip().is_ipv6()) {
            self.ip = Some(interface.ip());
            self.subnet = match interface.addr {
                IfAddr::V4(v4) => format!("{}/{}", v4.ip & v4.netmask, v4.prefixlen),
                IfAddr::V6(v6) => format!("{}/{}", v6.ip & v6.netmask, v6.prefixlen),
            };
        }
        self
    }
}

/// Whether this host has an RDMA port that is up, or a Slingshot NIC. It loads no library.
pub fn has_rdma_device() -> bool {
    let devices = |class| entries(&Path::new(SYSFS).join(class));
    let mut ports = devices("infiniband").flat_map(|device| entries(&device.join("ports")));
    ports.any(|port| is_active(&port)) || devices("cxi").next().is_some()
}

fn interface(sysfs: &Path, name: &str) -> Nic {
    // An alias such as `eth0:1` has no entry of its own.
    let path = sysfs.join("net").join(name.split(':').next().unwrap_or(name));
    let card = card_under(&path, MAX_STACKING);
    let speed_of = |path: &Path| read(path, "speed")?.parse().ok().filter(|&speed| speed > 0);
    Nic {
        name: name.to_owned(),
        kind: match card {
            Some(_) => Kind::Card,
            None if name == "lo" => Kind::Loopback,
            None => Kind::Virtual,
        },
        // Drivers that do not track their link say "unknown".
        up: read(&path, "operstate").is_none_or(|state| state == "up" || state == "unknown"),
        pci: card.as_deref().and_then(pci_address),
        speed: card.and_then(|card| speed_of(&path).max(speed_of(&card))),
        ip: None,
        subnet: String::new(),
    }
}

/// The interface at or under `interface` that has a device.
fn card_under(interface: &Path, depth: usize) -> Option<PathBuf> {
    if interface.join("device").exists() {
        return Some(interface.to_owned());
    }
    let depth = depth.checked_sub(1)?;
    entries(interface)
        .filter(|entry| {
            let name = entry.file_name().unwrap_or_default();
            name.as_encoded_bytes().starts_with(b"lower_")
        })
        .filter_map(|lower| card_under(&lower, depth))
        .min()
}

/// Also returns the Ethernet interface that carries the port, under RoCE.
fn rdma_port(sysfs: &Path, name: &str) -> (Nic, Option<String>) {
    let (device, port) = name.split_once(':').unwrap_or((name, "1"));
    let device = sysfs.join("infiniband").join(device);
    let port = device.join("ports").join(port);
    // The rate reads "200 Gb/sec (4X HDR)".
    let gigabits = read(&port, "rate").and_then(|rate| rate.split(' ').next()?.parse::<f64>().ok());
    let infiniband = read(&port, "link_layer").is_some_and(|layer| layer == "InfiniBand");
    let gid = read(&port, "gids/0").filter(|_| infiniband);
    let nic = Nic {
        name: name.to_owned(),
        kind: Kind::Rdma,
        // Not every fabric keeps its devices in this folder.
        up: !port.exists() || is_active(&port),
        pci: pci_address(&device),
        speed: gigabits.map(|rate| (rate * 1000.0) as u64).filter(|&speed| speed > 0),
        ip: None,
        subnet: gid
            .map_or_else(String::new, |gid| gid.split(':').take(4).collect::<Vec<_>>().join(":")),
    };
    (nic, read(&port, "gid_attrs/ndevs/0"))
}

fn is_active(port: &Path) -> bool {
    read(port, "state").is_some_and(|state| state.ends_with("ACTIVE"))
}

/// The last PCI address on the way to a device. A virtio or USB device lies below its own.
fn pci_address(class_entry: &Path) -> Option<String> {
    let device = fs::canonicalize(class_entry.join("device")).ok()?;
    let is_address = |part: &&str| {
        let widths = part.split([':', '.']).map(str::len);
        widths.eq([4, 2, 2, 1])
    };
    let mut parts = device.iter().rev().filter_map(|part| part.to_str());
    parts.find(is_address).map(str::to_owned)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

fn read(folder: &Path, file: &str) -> Option<String> {
    Some(fs::read_to_string(folder.join(file)).ok()?.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a sysfs from `path=contents` and `path->target` lines.
    fn sysfs(lines: &[&str]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for line in lines {
            let (path, value) = line.split_once("->").or(line.split_once('=')).unwrap();
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            if line.contains("->") {
                fs::create_dir_all(root.path().join(value)).unwrap();
                std::os::unix::fs::symlink(root.path().join(value), path).unwrap();
            } else {
                fs::write(path, format!("{value}\n")).unwrap();
            }
        }
        root
    }

    #[test]
    fn a_vlan_over_a_bond_is_where_its_card_is() {
        let root = sysfs(&[
            "net/eth0/device->pci0000:3a/0000:3a:00.0/0000:3b:00.1/virtio2",
            "net/eth0/speed=25000",
            "net/bond0/lower_eth0->net/eth0",
            "net/bond0.7/lower_bond0->net/bond0",
            "net/bond0.7/speed=50000",
            "net/bond0.7/operstate=up",
        ]);
        let nic = interface(root.path(), "bond0.7");
        assert_eq!((nic.kind, nic.up, nic.speed), (Kind::Card, true, Some(50_000)));
        assert_eq!(nic.pci.as_deref(), Some("0000:3b:00.1"));
    }

    #[test]
    fn a_container_bridge_has_no_speed_and_is_down_without_a_carrier() {
        let root = sysfs(&[
            "net/docker0/lower_veth1->net/veth1",
            "net/docker0/speed=10000",
            "net/docker0/operstate=down",
        ]);
        let nic = interface(root.path(), "docker0");
        assert_eq!((nic.kind, nic.up, nic.speed, nic.pci), (Kind::Virtual, false, None, None));
    }

    #[test]
    fn each_port_of_an_rdma_device_has_its_own_state_rate_and_subnet() {
        let root = sysfs(&[
            "infiniband/mlx4_0/device->pci0000:80/0000:81:00.0",
            "infiniband/mlx4_0/ports/1/state=1: DOWN",
            "infiniband/mlx4_0/ports/2/state=4: ACTIVE",
            "infiniband/mlx4_0/ports/2/rate=2.5 Gb/sec (1X SDR)",
            "infiniband/mlx4_0/ports/2/link_layer=InfiniBand",
            "infiniband/mlx4_0/ports/2/gids/0=fe80:0000:0000:0002:0002:c903:00a1:b2c3",
        ]);
        assert!(!rdma_port(root.path(), "mlx4_0").0.up);
        let (nic, _) = rdma_port(root.path(), "mlx4_0:2");
        assert_eq!((nic.up, nic.speed), (true, Some(2500)));
        assert_eq!(nic.subnet, "fe80:0000:0000:0002");
        assert_eq!(nic.pci.as_deref(), Some("0000:81:00.0"));
    }
}
