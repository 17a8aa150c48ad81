//! Rails over UCX, which is loaded at run time. Each rail is one context and one worker, held to
//! one NIC.

mod context;
mod gather;
mod inbox;
mod library;
mod mailbox;
mod memory;
mod operation;
mod peer;
mod rail;
mod wire;
mod worker;

use std::collections::BTreeMap;

use crate::topology::{Kind, Nic};
use crate::transport::{Eager, Limits, RailInfo, Transport};
use crate::{Error, Result};

/// The most bytes in a message: 256 KiB of data, and room for a header.
const MAX_SEND: usize = 256 * 1024 + 128;

/// The most bytes in a write or read. UCX cuts them up further where a NIC needs it.
const MAX_RDMA: usize = 1 << 30;

/// A NIC that UCX can drive.
#[derive(Clone, Debug)]
pub struct Device {
    /// The NIC.
    pub nic: Nic,
    /// `ucx:` and the best transport that UCX has for it, as in `ucx:tcp` or `ucx:rc_mlx5`.
    pub provider: String,
    /// What a rail on it can do.
    pub limits: Limits,
    /// How many peers a rail on it should be ready for.
    peers: usize,
    /// UCX's name for it, which always gives an RDMA device's port.
    name: String,
}

/// Loads UCX and returns its version.
pub fn version() -> Result<String> {
    let [major, minor, release] = library::load()?.version;
    Ok(format!("{major}.{minor}.{release}"))
}

/// Loads UCX and lists the NICs that it can drive. There is at least one.
pub fn discover() -> Result<Vec<Device>> {
    let ucp = library::load()?;
    let description = context::Context::survey(ucp)?.description();
    let devices: Vec<_> = network_devices(&description)
        .into_iter()
        .map(|(name, transports)| Device::new(name, &transports, ucp.version))
        .collect();
    match devices.is_empty() {
        true => Err(Error::Unavailable(
            "UCX finds no NIC; bring one up, and check UCX_NET_DEVICES and UCX_TLS".into(),
        )),
        false => Ok(devices),
    }
}

impl Device {
    fn new(name: &str, transports: &[&str], version: [u32; 3]) -> Self {
        let reliable = transports.iter().filter(|name| name.starts_with("rc_"));
        let transport = *reliable.min().unwrap_or(&transports[0]);
        let nic = match transport {
            "tcp" => Nic::interface(name),
            _ => Nic::rdma_port(name.strip_suffix(":1").unwrap_or(name)),
        };
        // UCX emulates writes and reads with messages on sockets and on datagrams.
        let emulated = transport == "tcp" || transport.starts_with("ud_");
        let limits = Limits {
            max_rdma: MAX_RDMA,
            max_send: MAX_SEND,
            local_registration: nic.kind == Kind::Rdma,
            emulated,
            eager: Eager::UCX_TCP.if_emulated(emulated),
            // Only mlx5 cards have atomics of both widths. UCX's emulated ones need its first
            // protocols, the default before 1.16: the newer ones lack them where peers may fail.
            atomics: transport == "rc_mlx5" || (transport == "tcp" && version < [1, 16, 0]),
            device_memory: false,
        };
        Self { nic, provider: format!("ucx:{transport}"), limits, peers: 1, name: name.to_owned() }
    }

    /// The same NIC, for a rank with so many `peers`.
    pub(crate) fn for_peers(self, peers: usize) -> Self {
        Self { peers, ..self }
    }

    /// Opens a rail on this NIC. `network` and `spare` go into its [`RailInfo`].
    pub fn open(&self, network: u64, spare: bool) -> Result<Box<dyn Transport>> {
        let info = RailInfo {
            nic: self.nic.name.clone(),
            provider: self.provider.clone(),
            network,
            spare,
            limits: self.limits,
        };
        let context = context::Context::for_device(library::load()?, self)?;
        Ok(Box::new(rail::Rail::new(context, info, &self.nic)?))
    }
}

/// The transports of each network device in a context's description, the only list of them that
/// UCX's stable interface gives. Its lines read `# resource 1 : md 1 dev 1 flags -- tcp/eth0`.
fn network_devices(description: &str) -> BTreeMap<&str, Vec<&str>> {
    let mut devices = BTreeMap::<_, Vec<_>>::new();
    for line in description.lines() {
        if let [_, "resource", .., resource] = line.split_whitespace().collect::<Vec<_>>()[..]
            && let Some((transport, device)) = resource.split_once('/')
            && (transport == "tcp" || device.contains(':'))
        {
            devices.entry(device).or_default().push(transport);
        }
    }
    devices
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_network_devices_are_listed_each_with_its_best_transport() {
        let description = "\
            #     component 1  :  tcp\n\
            #      resource 0  :  md 0  dev 0  flags -- self/memory0\n\
            #      resource 1  :  md 1  dev 1  flags -- tcp/ib7\n\
            #      resource 2  :  md 2  dev 2  flags -- dc_mlx5/mlx5_7:1\n\
            #      resource 3  :  md 2  dev 2  flags -- rc_verbs/mlx5_7:1\n\
            #      resource 4  :  md 2  dev 2  flags -- rc_mlx5/mlx5_7:1\n\
            #      resource 5  :  md 3  dev 3  flags -- ud_verbs/rxe7:2\n\
            #      resource 6  :  md 4  dev 4  flags -- cma/memory\n";
        let devices = network_devices(description).into_iter().map(|(name, transports)| {
            let Device { nic, provider, limits, .. } = Device::new(name, &transports, [1, 22, 0]);
            format!("{} {provider} {} {}", nic.name, limits.emulated, limits.atomics)
        });
        assert_eq!(
            devices.collect::<Vec<_>>(),
            [
                "ib7 ucx:tcp true false",
                "mlx5_7 ucx:rc_mlx5 false true",
                "rxe7:2 ucx:ud_verbs true false"
            ]
        );
    }
}
