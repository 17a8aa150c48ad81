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

/// Opens this rank's rails: the close ones, then the spares. The first is the one for small
/// messages, and is never a spare. `device_memory` asks for RDMA on a GPU's memory too.
///
/// Every rank of the job must call this. They all get rails of one fabric, or all get an error.
pub fn open(
    bootstrap: &mut dyn Bootstrap,
    fabric: &Fabric,
    netmap: Option<&Netmap>,
    device_memory: bool,
) -> Result<Vec<Box<dyn Transport>>> {
    let rank = bootstrap.rank();
    let local_index = bootstrap.neighbours().partition_point(|&other| other < rank);
    let chooser = Chooser { netmap, cpus: None, local_index, machine: OnceCell::new() };
    agreement::agree(Some(bootstrap), fabric, topology::has_rdma_device(), |candidate| {
        chooser.open(candidate.devices(device_memory)?)
    })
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
    agreement::agree(None, fabric, topology::has_rdma_device(), |candidate| {
        let devices = candidate.devices(false)?;
        let close = chooser.choose(&devices)?.close;
        let names = close.iter().map(|&i| devices[i].nic.name.clone()).collect();
        Ok((names, devices[close[0]].is_rdma()))
    })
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
    fn open(&self, mut devices: Vec<Device>) -> Result<(Vec<Box<dyn Transport>>, bool)> {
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
