//! `farside info`: the fabrics and NICs of this host. A missing library is reported, not an error.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use farside::raw::{Settings, describe_cache};
use farside_fabric::rails::{self, Device, Fabric, Netmap};
use farside_fabric::topology::{Kind, Machine};
use farside_fabric::{device, ofi, ucx};

use crate::table::{self, ranges};

/// Show this host's GPUs and fabrics, their NICs and limits, and the cpus nearest to each NIC
#[derive(clap::Args)]
pub struct Options {
    /// Show only the GPUs
    #[arg(long)]
    gpus: bool,
}

pub fn show(options: Options) -> Result<ExitCode> {
    let (fabric, netmap) = (Fabric::from_env()?, Netmap::from_env()?);
    let mut out = std::io::stdout().lock();
    if options.gpus {
        return gpus(&mut out).map(|()| ExitCode::SUCCESS);
    }

    let machine = Machine::discover();
    match &machine {
        Ok(machine) => {
            let cpus = machine.binding();
            let cores = machine.cores(&cpus).len();
            writeln!(out, "Cores: {cores} (cpus {})", ranges(&cpus))?;
        }
        Err(error) => writeln!(out, "Cores: unknown: {error}")?,
    }
    writeln!(out, "Within a host: shared memory")?;

    gpus(&mut out)?;

    let provider = match &fabric {
        Fabric::Ofi(provider) => provider.clone(),
        Fabric::Auto | Fabric::Ucx => None,
    };
    let libfabric = ofi::version().map(|(major, minor)| format!("{major}.{minor}"));
    for (name, version, fabric) in
        [("libfabric", libfabric, Fabric::Ofi(provider)), ("UCX", ucx::version(), Fabric::Ucx)]
    {
        let title = version.map_or(name.to_owned(), |version| format!("{name} {version}"));
        match rails::devices(&fabric, device::in_use()) {
            Ok(devices) => write!(out, "\n{title}\n{}", nics(&devices, machine.as_ref().ok()))?,
            Err(error) => writeln!(out, "\n{title}: not usable: {error}")?,
        }
    }

    let cache = describe_cache(&Settings::from_environment()?.0);
    writeln!(out, "\nRegistrations, on an RDMA NIC: {cache}")?;
    match rails::preview(&fabric, netmap.as_ref(), None, 0) {
        Ok(nics) => writeln!(out, "Between hosts, an unbound rank uses {}", nics.join(", "))?,
        Err(error) => writeln!(out, "A job that spans hosts would fail: {error}")?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The devices of each GPU driver that this build has.
fn gpus(out: &mut impl Write) -> Result<()> {
    if device::vendors().next().is_none() {
        writeln!(out, "GPUs: this build has neither of the features `cuda` and `hip`")?;
    }

    for vendor in device::vendors() {
        let rows = vendor.driver().and_then(|driver| {
            let row = |index: u32| {
                let can = driver.abilities(index)?;
                Ok([
                    index.to_string(),
                    can.name,
                    format!("{} MiB", can.memory >> 20),
                    yes_or_no(can.managed),
                    yes_or_no(can.managed && can.oversubscribes),
                    driver.storage_library().unwrap_or("staged").to_owned(),
                ])
            };
            (0..driver.count()?).map(row).collect::<Result<Vec<_>, _>>()
        });
        let header = ["#", "GPU", "memory", "managed", "oversubscribes", "storage"];
        match rows {
            Ok(rows) => write!(out, "\nGPUs of {}\n{}", vendor.name, table::render(header, &rows))?,
            Err(error) => writeln!(out, "\nGPUs of {}: not usable: {error}", vendor.name)?,
        }
    }
    Ok(())
}

fn nics(devices: &[Device], machine: Option<&Machine>) -> String {
    let or_dash = |text: Option<String>| text.filter(|text| !text.is_empty()).unwrap_or("-".into());
    let row = |(index, Device { nic, provider, limits, .. }): (usize, &Device)| {
        let kind = match nic.kind {
            _ if !nic.up => "down",
            Kind::Rdma => "rdma",
            Kind::Card => "card",
            Kind::Virtual => "virtual",
            Kind::Loopback => "loopback",
        };
        [
            index.to_string(),
            nic.name.clone(),
            provider.clone(),
            kind.to_owned(),
            or_dash(Some(nic.subnet.clone())),
            or_dash(nic.speed.map(|megabits| (megabits as f64 / 1000.0).to_string())),
            or_dash(machine.and_then(|machine| machine.cpus_near(nic)).map(|cpus| ranges(&cpus))),
            size(limits.max_rdma),
            size(limits.max_send),
            yes_or_no(limits.atomics),
            yes_or_no(limits.device_memory),
        ]
    };
    let header = [
        "#",
        "NIC",
        "provider",
        "kind",
        "network",
        "Gbit/s",
        "near cpus",
        "max RDMA",
        "max message",
        "atomics",
        "GPU RDMA",
    ];
    table::render(header, &devices.iter().enumerate().map(row).collect::<Vec<_>>())
}

fn yes_or_no(can: bool) -> String {
    if can { "yes" } else { "no" }.to_owned()
}

/// Bytes, in the largest unit that divides them.
fn size(bytes: usize) -> String {
    match bytes {
        _ if bytes >= isize::MAX as usize => "none".to_owned(),
        _ => {
            let unit = (bytes.trailing_zeros() / 10).min(3);
            format!("{} {}", bytes >> (10 * unit), ["B", "KiB", "MiB", "GiB"][unit as usize])
        }
    }
}
