//! Which ranks run on which host.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;

use super::allocation::{self, Allocation};
use super::binding::Seating;
use super::deal::{Bin, Order, deal, renumber};
use super::hostfile::{self, Entry, MAX_HOSTS};
use super::policy::Policy;

const MAX_RANKS: u64 = 1 << 20;
const MAX_RANKS_ON_A_HOST: usize = 4096;

static THIS_HOST: LazyLock<String> =
    LazyLock::new(|| rustix::system::uname().nodename().to_string_lossy().into());

/// The options that say where ranks run.
#[derive(Args, Clone, Debug, Default, PartialEq)]
pub struct Placement {
    #[command(flatten)]
    pub demand: Demand,

    /// Give every host this many slots
    #[arg(long, value_name = "N", value_parser = rank_count)]
    pub ppn: Option<u32>,

    /// Deal ranks out by slot (the default), node, seq, socket, numa, core or ppr:N:PART; :PE=N gives each N cores
    #[arg(long, value_name = "HOW")]
    pub map_by: Vec<String>,

    /// Number ranks by slot, node, core, socket or numa [default: as they are mapped]
    #[arg(long, value_name = "HOW")]
    pub rank_by: Option<String>,

    /// Bind each rank to a socket, numa, l3cache, core or hwthread, or to none [default: auto, an even share of the cores]
    #[arg(long, value_name = "WHAT")]
    pub bind_to: Option<String>,

    /// How to reach a host [default: as the batch system does, or ssh]
    #[arg(long, value_name = "COMMAND")]
    pub rsh: Option<String>,

    /// The NICs to use, by name or index: a,b deals them out to a host's ranks, a+b gives a rank both
    #[arg(long, value_name = "LIST")]
    pub netmap: Option<String>,
}

/// Those that each program of a job may have for itself.
#[derive(Args, Clone, Debug, Default, PartialEq)]
pub struct Demand {
    /// The number of ranks [default: one for each slot]
    #[arg(short = 'n', long = "np", value_name = "N", value_parser = rank_count)]
    pub ranks: Option<u32>,

    /// The hosts, as a,b or a:2,b:2 [default: those of the batch job, or this one]
    #[arg(short = 'H', long, value_name = "LIST")]
    hosts: Vec<String>,

    /// A file with one HOST, HOST:SLOTS or HOST slots=SLOTS a line
    #[arg(short = 'f', long, value_name = "FILE", conflicts_with = "hosts")]
    hostfile: Option<PathBuf>,
}

fn rank_count(text: &str) -> Result<u32, String> {
    let count =
        text.trim().parse().ok().filter(|&count| (1..=MAX_RANKS).contains(&u64::from(count)));
    count.ok_or_else(|| format!("a job has at least 1 rank, and at most {MAX_RANKS}"))
}

impl Demand {
    fn names_hosts(&self) -> bool {
        !self.hosts.is_empty() || self.hostfile.is_some()
    }

    fn entries(&self, allocated: Option<Result<Vec<Entry>>>) -> Result<Vec<Entry>> {
        if let Some(path) = &self.hostfile {
            allocation::file(path)
        } else if self.hosts.is_empty() {
            let here = Entry { name: THIS_HOST.clone(), slots: 1, max_slots: None };
            allocated.unwrap_or(Ok(vec![here]))
        } else {
            hostfile::parse_list(&self.hosts.join(",")).map_err(|why| anyhow!("--hosts: {why}"))
        }
    }
}

/// A host that runs at least one rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub name: String,
    /// Whether the launcher runs on it.
    pub local: bool,
    /// In ascending order.
    pub ranks: Vec<u32>,
}

/// The ranks of a job, placed.
pub struct Map {
    /// In the order of their first ranks.
    pub hosts: Vec<Host>,
    /// The host of each rank.
    pub homes: Vec<usize>,
    /// The number of ranks of each program.
    pub sizes: Vec<u32>,
    pub policy: Policy,
    /// The remote shell, if the user or the batch system has one.
    pub rsh: Option<String>,
}

impl Placement {
    /// The same, with two ranks unless something says how many there are.
    pub fn or_two_ranks(mut self) -> Self {
        let is_counted = |it: Policy| it.per_host.or(it.per_part).is_some();
        if !self.demand.names_hosts() && !Policy::parse(&self).is_ok_and(is_counted) {
            self.demand.ranks.get_or_insert(2);
        }
        self
    }

    /// Places the programs that make these `demands`. One that names no hosts goes on with those before it.
    pub(super) fn place(&self, demands: &[&Demand], batch: Option<Allocation>) -> Result<Map> {
        let policy = Policy::parse(self)?;
        let room = Seating::expected_room(&policy)?;
        let (mut allocated, rsh) = batch.map(|it| (it.hosts, it.rsh)).unzip();
        let rsh = self.rsh.clone().or(rsh.flatten().map(String::from));
        let mut map = Map { hosts: Vec::new(), homes: Vec::new(), sizes: Vec::new(), policy, rsh };
        let mut known = HashMap::new();
        for group in demands.chunk_by(|_, next| !next.names_hosts()) {
            let asked: Option<u64> = group.iter().map(|it| it.ranks.map(u64::from)).sum();
            ensure!(
                asked.is_some() || group.len() == 1,
                "each program of a job with `:` needs its own -n"
            );
            let (names, bins) = bins(group[0].entries(allocated.take())?, &map.policy, room)?;
            // The agents check the room wherever the job's shape rests on it.
            let is_full = |bin: &Bin| room.is_some_and(|room| bin.slots >= room);
            if map.policy.per_part.is_some() || (asked.is_none() && bins.iter().any(is_full)) {
                map.policy.assumed_room = room;
            }
            let ranks = asked.unwrap_or_else(|| bins.iter().map(|bin| bin.slots).sum());
            let size = ranks + map.homes.len() as u64;
            ensure!(size <= MAX_RANKS, "a job has at most {MAX_RANKS} ranks, not {size}");
            map.sizes.extend(group.iter().map(|it| it.ranks.unwrap_or(ranks as u32)));
            let mut homes = vec![None; names.len()];
            for bin in deal_to_hosts(&bins, ranks, &map.policy)? {
                let home = *homes[bin].get_or_insert_with(|| {
                    let name = &names[bin];
                    *known.entry(identity(name)).or_insert_with(|| {
                        let local = is_local(name);
                        map.hosts.push(Host { name: name.clone(), local, ranks: Vec::new() });
                        map.hosts.len() - 1
                    })
                });
                map.hosts[home].ranks.push(map.homes.len() as u32);
                map.homes.push(home);
            }
        }
        let hosts = map.hosts.len();
        ensure!(hosts <= MAX_HOSTS, "a job has at most {MAX_HOSTS} hosts, not {hosts}");
        if let Some(host) = map.hosts.iter().find(|it| it.ranks.len() > MAX_RANKS_ON_A_HOST) {
            let (name, ranks) = (&host.name, host.ranks.len());
            bail!("a host runs at most {MAX_RANKS_ON_A_HOST} ranks, but {name} would get {ranks}");
        }
        Ok(map)
    }
}

/// Adds up the slots of each host, under the first name that it was given. None has more than `room`.
fn bins(
    entries: Vec<Entry>,
    policy: &Policy,
    room: Option<u64>,
) -> Result<(Vec<String>, Vec<Bin>)> {
    let (mut names, mut bins, mut places) = (Vec::new(), Vec::new(), HashMap::new());
    for Entry { name, slots, max_slots } in entries {
        if policy.skips_local && is_local(&name) {
            continue;
        }
        let next = bins.len();
        let place =
            if policy.sequential { next } else { *places.entry(identity(&name)).or_insert(next) };
        if place == next {
            names.push(name);
            bins.push(Bin { slots: 0, limit: 0 });
        }
        bins[place].slots += u64::from(slots);
        bins[place].limit += u64::from(max_slots.unwrap_or(u32::MAX));
    }
    ensure!(!bins.is_empty(), "NOLOCAL leaves the job no host");
    let fixed = policy.per_host.map(u64::from).or(policy.per_part.and(room));
    let most = room.map_or(u64::MAX, |room| room.max(1));
    for bin in &mut bins {
        bin.slots = fixed.unwrap_or(bin.slots.min(most)).min(bin.limit);
        if fixed.is_some() || policy.oversubscribe == Some(false) {
            bin.limit = bin.slots;
        }
    }
    Ok((names, bins))
}

fn deal_to_hosts(bins: &[Bin], ranks: u64, policy: &Policy) -> Result<Vec<usize>> {
    let order = if policy.spreads { Order::Cyclic } else { Order::Block };
    let mut dealt = deal(bins, ranks as usize, order).with_context(|| {
        let bound = match policy {
            Policy { per_host: Some(_), .. } => "--ppn",
            Policy { per_part: Some(_), .. } => "--map-by ppr",
            Policy { oversubscribe: Some(false), .. } => "the number of slots",
            _ => "max_slots",
        };
        let room: u64 = bins.iter().map(|bin| bin.limit).sum();
        format!("{bound} leaves room for {room} ranks, not {ranks}; raise it or add hosts")
    })?;
    policy.host_numbering.inspect(|&order| renumber(&mut dealt, order));
    Ok(dealt)
}

/// What all names of one host have in common.
fn identity(name: &str) -> Option<String> {
    (!is_local(name)).then(|| name.to_ascii_lowercase())
}

/// Either `name` or the host's own may lack the domain.
pub fn is_local(name: &str) -> bool {
    let is_short_for = |short: &str, full: &str| {
        full.split('.').next().is_some_and(|first| first.eq_ignore_ascii_case(short))
    };
    ["localhost", "127.0.0.1", "::1", &THIS_HOST].iter().any(|own| own.eq_ignore_ascii_case(name))
        || is_short_for(name, &THIS_HOST)
        || is_short_for(&THIS_HOST, name)
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use farside_fabric::bootstrap::pmi::mapping;

    use super::*;

    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct Line {
        #[command(flatten)]
        placement: Placement,
    }

    /// The host of each rank. In `line`, `~` stands for a space within a word.
    fn place(line: &str) -> String {
        let parse = |it: &str| Line::parse_from(it.split(' ').map(|it| it.replace('~', " ")));
        let all: Vec<_> = line.split(" : ").map(|it| parse(it).placement).collect();
        let demands: Vec<_> = all.iter().map(|it| &it.demand).collect();
        let map = match all[0].place(&demands, None) {
            Ok(map) => map,
            Err(error) => return format!("{error:#}"),
        };
        let told = mapping::hosts(&mapping::describe(&map.homes), map.sizes.iter().sum()).unwrap();
        assert!(told.iter().map(|&host| host as usize).eq(map.homes.clone()), "{line}");
        map.homes.iter().map(|&home| &*map.hosts[home].name).collect()
    }

    #[test]
    fn ranks_go_to_hosts_as_asked() {
        for (line, expected) in [
            ("-H a:2,b:3", "aabbb"),
            ("-H a:2,b:3 -n 2", "aa"),
            ("-H a:2,b:1 -n 7", "aaaaabb"),
            ("-H a -H b -n 4", "aabb"),
            ("-H a,b,A", "aab"),
            ("-H localhost,127.0.0.1,::1", "localhostlocalhostlocalhost"),
            ("-H a:9,b --ppn 2", "aabb"),
            ("-H a,b --ppn 2 -n 3", "aab"),
            ("-H a,b --map-by ppr:2:node", "aabb"),
            ("-H a,b --ppn 2 --rank-by node", "abab"),
            ("-H a,b --map-by node -n 5", "ababa"),
            ("-H a:3,b,c:2 --map-by node", "abcaca"),
            ("-H a:4,b:4 --map-by node --rank-by slot -n 4", "aabb"),
            ("-H a:4,b:4 --map-by socket:span -n 4", "aabb"),
            ("-H b,a:2,b --map-by seq -n 5", "baabb"),
            ("-H localhost,a --map-by :NOLOCAL -n 2", "aa"),
            ("-H a:1~max_slots=2,b -n 6", "aabbbb"),
            ("-H a,b -n 1 : -n 1 : -H c,a : -H b -n 2", "abcabb"),
        ] {
            assert_eq!(place(line), expected, "{line}");
        }
    }

    #[test]
    fn what_does_not_fit_or_is_not_understood_is_refused() {
        for (line, start) in [
            ("-H a,b --ppn 2 -n 5", "--ppn leaves room for 4 ranks, not 5"),
            ("-H a~max_slots=2 -n 3", "max_slots leaves room for 2 ranks, not 3"),
            ("-H a:2 --map-by :nooversubscribe -n 3", "the number of slots leaves room for 2"),
            ("-H a:4294967295,b:4294967295", "a job has at most 1048576 ranks, not 8589934590"),
            ("-H a,b -n 8193", "a host runs at most 4096 ranks, but a would get 4097"),
            ("--map-by :nolocal", "NOLOCAL leaves the job no host"),
            ("--map-by node --map-by core", "ranks cannot be mapped both by `node` and by `core`"),
            ("--map-by ppr:0:node", "--map-by ppr:0:node: expected a whole number above 0"),
            ("--map-by ppr:2:node --ppn 3", "--map-by ppr:2:node: --ppn asks for 3"),
            ("--map-by seq:file=f", "--map-by seq:file=f: `file=f` is not supported"),
            ("--bind-to user:0,1", "--bind-to user:0,1: expected auto, none, socket"),
        ] {
            assert!(place(line).starts_with(start), "{line}: {}", place(line));
        }
    }
}
