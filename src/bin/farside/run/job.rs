//! Everything about a job that is settled before a process starts.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use farside_fabric::bootstrap::{Report, pmi};

use super::options::seconds;
use super::placement::Host;
use super::protocol::{Program, Seat, Setup};
use super::{Options, os, preview};

const PEER_TIMEOUT: &str = "FARSIDE_PEER_TIMEOUT";
const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(30);

/// Prefixes of variables that describe the launcher's own host, and stay there.
const HOST_VARIABLES: [&str; 5] =
    ["HOSTNAME=", "HOST=", "SSH_", "SLURMD_NODENAME=", "SLURM_NODEID="];

pub struct Job {
    pub hosts: Vec<Host>,
    /// How long a host may be silent.
    pub patience: Duration,
    /// What every agent is told, before the parts that depend on its host.
    common: Setup,
}

impl Job {
    pub fn plan(options: &Options) -> Result<Self> {
        let sections = options.sections()?;
        let counts = sections.iter().map(|section| section.ranks.map(u64::from));
        let asked: Option<u64> = counts.sum();
        ensure!(
            asked.is_some() || sections.len() == 1,
            "each program of a job with `:` needs its own -n"
        );
        let hosts = options.placement.place(asked)?;
        let counts: Vec<u32> = hosts.iter().map(|host| host.ranks.len() as u32).collect();
        let size = counts.iter().sum();

        let mut shared = exports(&options.exports)?;
        if let Some(netmap) = &options.placement.netmap {
            shared.push(("FARSIDE_NETMAP".into(), netmap.into()));
        }
        let stand_in = match options.dry_run {
            true => Some(vec![os::this_program()?.into(), preview::FLAG.into()]),
            false => None,
        };
        let mut programs: Vec<Program> = Vec::new();
        for section in sections {
            let first = programs.last().map_or(0, |program| program.ranks.end);
            programs.push(Program {
                ranks: first..first + section.ranks.unwrap_or(size),
                command: stand_in.clone().unwrap_or(section.command),
                exports: [shared.clone(), exports(&section.exports)?].concat(),
            });
        }

        let exported = shared.iter().rfind(|(name, _)| name == PEER_TIMEOUT);
        let patience = exported.map(|(_, value)| value.clone()).or(env::var_os(PEER_TIMEOUT));
        let patience = match patience.filter(|text| !text.is_empty()) {
            None => DEFAULT_PEER_TIMEOUT,
            Some(text) => seconds(&text.to_string_lossy())
                .map_err(|why| anyhow!("{PEER_TIMEOUT}={}: {why}", text.display()))?,
        };
        let reports = [
            (Report::Stats, options.stats || options.stats_json.is_some()),
            (Report::Trace, options.trace.is_some()),
            (Report::Waiting, options.timeout.is_some()),
        ];
        let reports = reports.into_iter().filter(|&(_, wanted)| wanted);
        let reports: Vec<_> = reports.map(|(kind, _)| pmi::report_name(kind)).collect();
        let common = Setup {
            host: String::new(),
            ranks: 0..0,
            size,
            mapping: pmi::mapping::describe(&counts),
            programs,
            directory: env::current_dir().context("cannot find the working folder")?.into(),
            environment: env::vars_os().filter(|(name, _)| travels(name)).collect(),
            bind: options.placement.bind_to,
            reports: reports.join(","),
            heartbeat: (patience / 8).min(Duration::from_secs(1)),
            prompts: size == 1 || rustix::termios::isatty(std::io::stdin()),
        };
        Ok(Self { hosts, patience, common })
    }

    pub fn size(&self) -> u32 {
        self.common.size
    }

    /// The longest that a healthy agent stays silent.
    pub fn heartbeat(&self) -> Duration {
        self.common.heartbeat
    }

    /// What every agent is told.
    pub fn setup(&self) -> Setup {
        self.common.clone()
    }

    pub fn seat(&self, index: usize, node: String) -> Seat {
        let Host { name, ranks, .. } = self.hosts[index].clone();
        Seat { index, host: name, node, ranks }
    }
}

fn travels(name: &OsStr) -> bool {
    let name = format!("{}=", name.display());
    !HOST_VARIABLES.iter().any(|prefix| name.starts_with(prefix))
}

/// The variables that `-x` options set. A bare name that is not set here sets nothing.
fn exports(options: &[OsString]) -> Result<Vec<(OsString, OsString)>> {
    let mut variables = Vec::new();
    for option in options {
        let mut parts = option.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        let name = parts.next().unwrap_or_default();
        ensure!(!name.is_empty(), "-x needs NAME or NAME=VALUE, not `{}`", option.display());
        let value = parts.next().map(OsString::from).or_else(|| env::var_os(name));
        variables.extend(value.map(|value| (name.into(), value)));
    }
    Ok(variables)
}
