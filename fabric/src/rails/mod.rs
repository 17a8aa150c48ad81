//! Chooses a job's fabric and each rank's NICs, and opens a rail on each.

mod agreement;
mod choice;
mod device;
mod settings;
mod vote;

use std::cell::OnceCell;

use choice::{Choice, Seat};
pub use device::{Device, devices};
pub use settings::{Fabric, Netmap};

use crate::Result;
use crate::bootstrap::Bootstrap;
use crate::topology::{self, Kind, Machine};
use crate::transport::Transport;

/// The most rails that one rank opens.
pub const MAX_RAILS: usize = 16;

type Transports = Vec<Box<dyn Transport>>;

/// A rank uses tcp although its host has RDMA devices, and no setting asks for that.
pub struct Fallback {
    /// What each library that was tried has found.
    pub reason: String,
    /// Whether every host of the job has such devices.
    pub is_everywhere: bool,
}

/// Opens this rank's rails: the close ones, then the spares. The first is the one for small
/// messages, and is never a spare. `device_memory` asks for RDMA on a GPU's memory too.
///
/// Every rank of the job must call this. They all get rails of one fabric, or all get an error.
pub fn open(
    bootstrap: &mut dyn Bootstrap,
    fabric: &Fabric,
    netmap: Option<&Netmap>,
    device_memory: bool,
) -> Result<(Transports, Option<Fallback>)> {
    let rank = bootstrap.rank();
    let local_index = bootstrap.neighbours().partition_point(|&other| other < rank);
    let peers = bootstrap.size() as usize - bootstrap.neighbours().len();
    let chooser = Chooser { netmap, cpus: None, local_index, machine: OnceCell::new() };
    let (rdma_devices, mut findings) = (topology::has_rdma_device(), Vec::new());
    let ((rails, is_rdma), is_everywhere) =
        agreement::agree(Some(bootstrap), fabric, rdma_devices, |candidate| {
            let opened =
                candidate.devices(device_memory, peers).and_then(|devices| chooser.open(devices));
            findings.push(candidate.describe(opened.as_ref().map(|&(_, is_rdma)| is_rdma)));
            opened.map(|(rails, is_rdma)| ((rails, is_rdma), is_rdma))
        })?;
    let is_chosen = netmap.is_some() || matches!(fabric, Fabric::Ofi(Some(_)));
    findings.dedup();
    let fallback = Fallback { reason: findings.join("; "), is_everywhere };
    Ok((rails, (rdma_devices && !is_rdma && !is_chosen).then_some(fallback)))
}

/// The close NICs that [`open`] would give a rank on this host, if all hosts were like this one.
/// The rank is bound to `cpus`, or like this process if that is `None`.
pub fn preview(
    fabric: &Fabric,
    netmap: Option<&Netmap>,
    cpus: Option<&[usize]>,
    local_index: usize,
) -> Result<Vec<String>> {
    let chooser = Chooser { netmap, cpus, local_index, machine: OnceCell::new() };
    let agreed = agreement::agree(None, fabric, topology::has_rdma_device(), |candidate| {
        let devices = candidate.devices(false, 1)?;
        let close = chooser.choose(&devices)?.close;
        let names = close.iter().map(|&i| devices[i].nic.name.clone()).collect();
        Ok((names, devices[close[0]].is_rdma()))
    });
    agreed.map(|(names, _)| names)
}

/// Gathers what [`choice::choose`] needs, and asks hwloc at most once.
struct Chooser<'a> {
    netmap: Option<&'a Netmap>,
    cpus: Option<&'a [usize]>,
    local_index: usize,
    machine: OnceCell<Option<Machine>>,
}

impl Chooser<'_> {
    fn choose(&self, devices: &[Device]) -> Result<Choice> {
        let nics: Vec<_> = devices.iter().map(|device| device.nic.clone()).collect();
        let discover = || {
            let warn = |error: &_| tracing::warn!("taking all NICs to be equally near: {error}");
            Machine::discover().inspect_err(warn).ok()
        };
        let machine = match self.netmap.is_none() && choice::depends_on_seat(&nics) {
            true => self.machine.get_or_init(discover).as_ref(),
            false => None,
        };
        let binding = machine.map(Machine::binding).unwrap_or_default();
        let cpus = self.cpus.unwrap_or(&binding);
        choice::choose(&nics, Seat { machine, cpus, local_index: self.local_index }, self.netmap)
    }

    /// Opens the chosen devices, and says whether the close ones are RDMA devices.
    fn open(&self, mut devices: Vec<Device>) -> Result<(Transports, bool)> {
        let mut choice = self.choose(&devices)?;
        loop {
            let open = |i: usize, spare| {
                let Device { nic, provider, .. } = &devices[i];
                let warn =
                    |error: &_| tracing::warn!("skipping {} on {provider}: {error}", nic.name);
                devices[i].open(spare).inspect_err(warn)
            };
            let close: Vec<_> = choice.close.iter().map(|&i| open(i, false)).collect();
            let failure = close.iter().find_map(|rail| rail.as_ref().err().cloned());
            let mut rails: Vec<_> = close.into_iter().flatten().collect();
            if let Some(failure) = failure.filter(|_| rails.is_empty()) {
                // Choose again without these, but never fall back to loopback: it reaches no peer.
                for (i, Device { nic, .. }) in devices.iter_mut().enumerate() {
                    nic.up &= !choice.close.contains(&i) && nic.kind != Kind::Loopback;
                }
                choice = self.choose(&devices).map_err(|_| failure)?;
                continue;
            }
            rails.extend(choice.spare.iter().flat_map(|&i| open(i, true)));
            return Ok((rails, devices[choice.close[0]].is_rdma()));
        }
    }
}
