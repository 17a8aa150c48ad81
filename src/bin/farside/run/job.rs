//! Everything about a job that is settled before a process starts.

use std::env;
use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use farside_fabric::bootstrap::{Report, pmi};

use super::abi::{self, Abi};
use super::options::{Invocation, seconds};
use super::placement::Host;
use super::protocol::{Program, Seat, Setup};
use super::translate::split_at_equals;
use super::{Allocation, Options, os, preview};

const PEER_TIMEOUT: &str = "FARSIDE_PEER_TIMEOUT";
const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(30);

/// Prefixes of variables that describe the launcher's own host, and stay there.
const HOST_VARIABLES: [&str; 5] =
    ["HOSTNAME=", "HOST=", "SSH_", "SLURMD_NODENAME=", "SLURM_NODEID="];

pub struct Job {
    pub hosts: Vec<Host>,
    /// How to reach the hosts, if not through Slurm or ssh.
    pub rsh: Option<String>,
    /// How long a host may be silent.
    pub patience: Duration,
    /// What every agent is told, before the parts that depend on its host.
    common: Setup,
}

impl Job {
    pub fn plan(options: &Options) -> Result<Self> {
        let sections = options.sections()?;
        let demands: Vec<_> = sections.iter().map(|section| &section.demand).collect();
        let map = options.placement.place(&demands, Allocation::find())?;
        let mut programs: Vec<Program> = Vec::new();
        for (section, size) in sections.into_iter().zip(&map.sizes) {
            let first = programs.last().map_or(0, |program| program.ranks.end);
            programs.push(program(section.program, first..first + size, options)?);
        }

        let exported = programs[0].exports.iter().rfind(|(name, _)| name == PEER_TIMEOUT);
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
        let size = map.homes.len() as u32;
        if size > 1 || options.abi == Abi::Mpich {
            programs.iter().filter_map(find).try_for_each(|file| abi::refuse_open_mpi(&file))?;
        }
        let common = Setup {
            host: String::new(),
            ranks: Vec::new(),
            size,
            mapping: Some(pmi::mapping::describe(&map.homes))
                .filter(|text| text.len() < pmi::MAX_LINE / 2),
            programs,
            abi: options.abi,
            environment: env::vars_os().filter(|(name, _)| travels(name)).collect(),
            policy: map.policy,
            report_bindings: options.report_bindings,
            reports: reports.join(","),
            heartbeat: (patience / 8).min(Duration::from_secs(1)),
            prompts: size == 1 || rustix::termios::isatty(std::io::stdin()),
        };
        Ok(Self { hosts: map.hosts, rsh: map.rsh, patience, common })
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

fn program(invocation: Invocation, ranks: Range<u32>, options: &Options) -> Result<Program> {
    let Invocation { envlist, wdir, path, mut command, .. } = invocation;
    let absolute = |folder: &Path| {
        let folder = path::absolute(Path::new(".").join(folder));
        folder.map(OsString::from).context("cannot find the working folder")
    };
    let directory = absolute(wdir.as_deref().unwrap_or(".".as_ref()))?;
    let mut exports = Vec::from_iter(wdir.map(|_| ("PWD".into(), directory.clone())));
    for export in &invocation.exports {
        let (name, value) = split_at_equals(export);
        ensure!(!name.is_empty(), "-x needs NAME or NAME=VALUE, not `{}`", export.display());
        // A bare name that is not set here sets nothing.
        let value = value.map(OsString::from).or_else(|| env::var_os(name));
        exports.extend(value.map(|value| (name.into(), value)));
    }
    exports.extend(options.placement.netmap.iter().map(|it| ("FARSIDE_NETMAP".into(), it.into())));
    if options.dry_run {
        command = vec![os::this_program()?.into(), preview::FLAG.into()];
    }
    let path =
        path.iter().flat_map(env::split_paths).map(|it| absolute(&it)).collect::<Result<_>>()?;
    let envlist = envlist.filter(|list| list != "*");
    Ok(Program { ranks, command, directory, path, envlist, exports })
}

/// The file that a rank on this host would run.
fn find(program: &Program) -> Option<PathBuf> {
    let name = Path::new(&program.command[0]);
    let searched = env::var_os("PATH").filter(|_| name.components().count() == 1);
    let folders = program.path.iter().map(PathBuf::from);
    let folders = folders.chain(searched.iter().flat_map(env::split_paths)).chain([".".into()]);
    folders.map(|it| Path::new(&program.directory).join(it).join(name)).find(|it| it.is_file())
}

fn travels(name: &OsStr) -> bool {
    let name = format!("{}=", name.display());
    !HOST_VARIABLES.iter().any(|prefix| name.starts_with(prefix))
}
