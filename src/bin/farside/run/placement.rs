//! Which ranks run where. Each host gets one run of consecutive ranks.

use std::collections::HashMap;
use std::env;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::RangedI64ValueParser;
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::hostfile::{self, Entry};

pub const MAX_RANKS: u32 = 1 << 24;

/// The options that say where ranks run.
#[derive(Args, Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// The number of ranks [default: one for each slot]
    #[arg(short = 'n', long = "np", value_name = "N", value_parser = rank_count())]
    pub ranks: Option<u32>,

    /// The hosts, as a,b or a:2,b:2 [default: those of the Slurm allocation, or this one]
    #[arg(short = 'H', long, alias = "host", value_name = "LIST")]
    pub hosts: Option<String>,

    /// A file with one HOST, HOST:SLOTS or HOST slots=SLOTS a line
    #[arg(short = 'f', long, alias = "machinefile", value_name = "FILE", conflicts_with = "hosts")]
    pub hostfile: Option<PathBuf>,

    /// Give every host this many slots
    #[arg(long, value_name = "N", value_parser = rank_count())]
    pub ppn: Option<u32>,

    /// How to reach a host [default: ssh, or srun in a Slurm allocation]
    #[arg(long, value_name = "COMMAND")]
    pub rsh: Option<String>,

    /// What each rank is bound to
    #[arg(long, value_enum, value_name = "WHAT", default_value_t)]
    pub bind_to: Binding,

    /// The NICs to use, by name or index: a,b deals them out to a host's ranks, a+b gives a rank both
    #[arg(long, value_name = "LIST")]
    pub netmap: Option<String>,
}

#[derive(ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Binding {
    /// An even share of its host's cores, on hosts that have one for each rank
    #[default]
    Auto,
    /// A core of its own, on hosts that have enough
    Core,
    /// Nothing
    None,
}

pub fn rank_count() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=i64::from(MAX_RANKS))
}

/// A host that runs at least one rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub name: String,
    /// Whether the launcher runs on it.
    pub local: bool,
    pub ranks: Range<u32>,
}

impl Placement {
    /// The same, with two ranks unless something says how many there are.
    pub fn or_two_ranks(mut self) -> Self {
        if self.hosts.is_none() && self.hostfile.is_none() && self.ppn.is_none() {
            self.ranks.get_or_insert(2);
        }
        self
    }

    /// Places `ranks` ranks, or one in each slot.
    pub(super) fn place(&self, ranks: Option<u64>) -> Result<Vec<Host>> {
        let me = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let mut hosts = merge(self.entries(&me)?, &me);
        if let Some(ppn) = self.ppn {
            hosts.iter_mut().for_each(|(_, slots)| *slots = ppn.into());
        }
        let slots: u64 = hosts.iter().map(|(_, slots)| slots).sum();
        let ranks = ranks.unwrap_or(slots);
        ensure!(ranks <= MAX_RANKS.into(), "a job has at most {MAX_RANKS} ranks, not {ranks}");
        ensure!(
            self.ppn.is_none() || ranks <= slots,
            "--ppn leaves room for {slots} ranks, not {ranks}; raise it or add hosts"
        );

        // Ranks beyond the slots go round again, but are still numbered host by host.
        let (rounds, mut rest) = (ranks / slots, ranks % slots);
        let mut first = 0;
        let mut placed = Vec::new();
        for (name, slots) in hosts {
            let extra = rest.min(slots);
            rest -= extra;
            let ranks = first..first + (rounds * slots + extra) as u32;
            first = ranks.end;
            if !ranks.is_empty() {
                let local = is_local(&name, &me);
                placed.push(Host { name, local, ranks });
            }
        }
        Ok(placed)
    }

    fn entries(&self, me: &str) -> Result<Vec<Entry>> {
        if let Some(list) = &self.hosts {
            hostfile::parse_list(list).map_err(|why| anyhow!("--hosts: {why}"))
        } else if let Some(path) = &self.hostfile {
            let name = || format!("host file {}", path.display());
            let bytes = std::fs::read(path).with_context(name)?;
            hostfile::parse_file(&bytes).map_err(|why| anyhow!("{}: {why}", name()))
        } else if let Ok(nodes) = env::var("SLURM_JOB_NODELIST") {
            allocation(&nodes, env::var("SLURM_TASKS_PER_NODE").ok())
        } else {
            Ok(vec![Entry { name: me.into(), slots: 1 }])
        }
    }
}

/// The hosts of a Slurm allocation. `tasks` reads like `4(x2),1`.
fn allocation(nodes: &str, tasks: Option<String>) -> Result<Vec<Entry>> {
    let entries = hostfile::parse_list(nodes);
    let mut entries = entries.map_err(|why| anyhow!("SLURM_JOB_NODELIST: {why}"))?;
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
    let groups = groups.with_context(|| format!("cannot read SLURM_TASKS_PER_NODE={tasks}"))?;
    // Inside a step the variable covers only the nodes of the step.
    for (entry, slots) in entries.iter_mut().zip(groups.into_iter().flatten()) {
        entry.slots = slots;
    }
    Ok(entries)
}

/// Adds up the slots of each host, under the first name that it was given.
fn merge(entries: Vec<Entry>, me: &str) -> Vec<(String, u64)> {
    let mut places = HashMap::new();
    let mut hosts = Vec::new();
    for Entry { name, slots } in entries {
        let identity = (!is_local(&name, me)).then(|| name.to_ascii_lowercase());
        let place = *places.entry(identity).or_insert_with(|| {
            hosts.push((name, 0));
            hosts.len() - 1
        });
        hosts[place].1 += u64::from(slots);
    }
    hosts
}

fn is_local(name: &str, me: &str) -> bool {
    let short = me.split('.').next().unwrap_or(me);
    ["localhost", "127.0.0.1", me, short].iter().any(|own| own.eq_ignore_ascii_case(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(hosts: &str, ppn: Option<u32>, ranks: Option<u64>) -> Result<String> {
        let placement = Placement { hosts: Some(hosts.into()), ppn, ..Placement::default() };
        let show = |host: &Host| format!("{}={:?}", host.name, host.ranks);
        Ok(placement.place(ranks)?.iter().map(show).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn slots_fill_in_order_and_then_go_round_again() {
        for (hosts, ppn, ranks, expected) in [
            ("a:2,b:3", None, None, "a=0..2 b=2..5"),
            ("a:2,b:3", None, Some(2), "a=0..2"),
            ("a:2,b:1", None, Some(7), "a=0..5 b=5..7"),
            ("a,b", None, Some(4), "a=0..2 b=2..4"),
            ("a,b,A", None, None, "a=0..2 b=2..3"),
            ("localhost,127.0.0.1", None, None, "localhost=0..2"),
            ("a:9,b", Some(2), None, "a=0..2 b=2..4"),
            ("a,b", Some(2), Some(3), "a=0..2 b=2..3"),
        ] {
            assert_eq!(place(hosts, ppn, ranks).unwrap(), expected);
        }
    }

    #[test]
    fn more_ranks_than_fit_are_refused() {
        assert!(place("a,b", Some(2), Some(5)).is_err());
        assert!(place("a:4294967295,b:4294967295", None, None).is_err());
    }

    #[test]
    fn an_allocation_gives_each_node_its_tasks() {
        let entries = allocation("n[1-2],gpu", Some("4(x2),1".into())).unwrap();
        let slots: Vec<_> = entries.iter().map(|entry| (&*entry.name, entry.slots)).collect();
        assert_eq!(slots, [("n1", 4), ("n2", 4), ("gpu", 1)]);
        assert!(allocation("n1", Some("4(x".into())).is_err());
    }
}
