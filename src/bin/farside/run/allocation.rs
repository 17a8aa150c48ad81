//! The hosts that a batch system has given to this job, and how agents are started on them.

use std::env;
use std::path::Path;

use anyhow::{Context, Error, Result, anyhow};

use super::hostfile::{self, Entry};
use super::placement::is_local;
use super::source;

type Reader = fn(&str) -> Result<Vec<Entry>>;

/// A variable that lists hosts, its reader, and the remote shell. Slurm's agents are a step instead.
///
/// PBS is last, since the others can imitate it. Its `pbs_tmrsh` gives a task no standard input.
const SCHEDULERS: [(&str, Reader, Option<&str>); 6] = [
    ("SLURM_JOB_NODELIST", |nodes| slurm(nodes, env::var("SLURM_TASKS_PER_NODE").ok()), None),
    ("LSB_MCPU_HOSTS", |text| words(text, 2), Some("blaunch")),
    ("LSB_DJOB_HOSTFILE", |path| file(path.as_ref()), Some("blaunch")),
    ("LSB_HOSTS", |text| words(text, 1), Some("blaunch")),
    ("PE_HOSTFILE", |path| file(path.as_ref()), Some("qrsh -inherit")),
    ("PBS_NODEFILE", |path| file(path.as_ref()), Some(SSH)),
];

pub const SSH: &str = "ssh -T";

pub struct Allocation {
    /// An error matters only to a job that names no hosts of its own.
    pub hosts: Result<Vec<Entry>>,
    pub rsh: Option<&'static str>,
}

impl Allocation {
    /// A job inherits the variables of the one that submitted it. So an allocation that holds this
    /// host wins, and then one that can be read.
    pub fn find() -> Option<Self> {
        let found = SCHEDULERS.into_iter().filter_map(|(variable, read, rsh)| {
            let value = env::var(variable).ok().filter(|value| !value.trim().is_empty())?;
            let rsh = rsh.map(|rsh| if is_installed(rsh) { rsh } else { SSH });
            Some(Self { hosts: read(&value).context(variable), rsh })
        });
        found.min_by_key(|Self { hosts, .. }| {
            (!hosts.iter().flatten().any(|host| is_local(&host.name)), hosts.is_err())
        })
    }
}

fn is_installed(command: &str) -> bool {
    let program = command.split(' ').next().unwrap_or_default();
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|it| it.join(program).is_file())
}

pub fn file(path: &Path) -> Result<Vec<Entry>> {
    let parse = |bytes: Vec<u8>| hostfile::parse_file(&bytes).map_err(Error::msg);
    source::read(path).and_then(parse).with_context(|| format!("host file {}", path.display()))
}

/// Entries of `length` words each.
fn words(text: &str, length: usize) -> Result<Vec<Entry>> {
    let words: Vec<_> = text.split_whitespace().collect();
    let entries: Vec<_> = words.chunks(length).map(|entry| entry.join(" ")).collect();
    hostfile::parse_list(&entries.join(",")).map_err(Error::msg)
}

/// `tasks` reads like `4(x2),1`.
fn slurm(nodes: &str, tasks: Option<String>) -> Result<Vec<Entry>> {
    let mut entries = hostfile::parse_list(nodes).map_err(Error::msg)?;
    let Some(tasks) = tasks else {
        return Ok(entries);
    };
    let group = |text: &str| {
        let repeated = text.strip_suffix(')').and_then(|text| text.split_once("(x"));
        let (slots, hosts) = repeated.unwrap_or((text, "1"));
        let slots = slots.parse::<u32>().ok().filter(|&slots| slots > 0)?;
        Some(std::iter::repeat_n(slots, hosts.parse().ok()?))
    };
    let groups: Option<Vec<_>> = tasks.split(',').map(group).collect();
    let groups = groups.ok_or_else(|| anyhow!("cannot read SLURM_TASKS_PER_NODE={tasks}"))?;
    // Inside a step the variable covers only the nodes of the step.
    for (entry, slots) in entries.iter_mut().zip(groups.into_iter().flatten()) {
        entry.slots = slots;
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurm_gives_each_node_its_tasks() {
        let entries = slurm("n[1-2],gpu", Some("4(x2),1".into())).unwrap();
        let slots: Vec<_> = entries.iter().map(|entry| (&*entry.name, entry.slots)).collect();
        assert_eq!(slots, [("n1", 4), ("n2", 4), ("gpu", 1)]);
        assert!(slurm("n1", Some("4(x".into())).is_err());
    }
}
