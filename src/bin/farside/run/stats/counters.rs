//! The sections that say what moved, and by which way.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::{Fallback, LARGEST, Part, Rank, Traffic, nics, section};

pub const PARTS: [Part; 7] =
    [by_path, by_rank, by_nic, busiest_pairs, fallbacks, other_counters, explain_zeros];

const PATHS: [&str; 6] =
    ["mapped", "cross-memory", "rdma", "pack-rdma", "active-message", "pack-active-message"];

fn total<'a>(traffic: impl Iterator<Item = &'a Traffic>) -> Traffic {
    traffic.fold(Traffic::default(), |sum, more| Traffic {
        operations: sum.operations.saturating_add(more.operations),
        bytes: sum.bytes.saturating_add(more.bytes),
    })
}

fn by_path(ranks: &[Rank]) -> String {
    let mut paths = PATHS.to_vec();
    for path in ranks.iter().flat_map(|rank| rank.paths.keys()) {
        if !paths.contains(&path.as_str()) {
            paths.push(path);
        }
    }
    let row = |path: &str| {
        let traffic = total(ranks.iter().filter_map(|rank| rank.paths.get(path)));
        row![path, traffic.operations, traffic.bytes]
    };
    let rows: Vec<_> = paths.into_iter().map(row).collect();
    section("By path, counted at the origin", ["path", "operations", "bytes"], &rows)
}

fn by_rank(ranks: &[Rank]) -> String {
    let row = |rank: &Rank| {
        let Traffic { operations, bytes } = total(rank.paths.values());
        row![
            rank.rank,
            rank.host,
            operations,
            bytes,
            rank.rdma_out,
            rank.rdma_in,
            rank.largest_message
        ]
    };
    let header = ["rank", "host", "operations", "bytes", "RDMA out", "RDMA in", "largest message"];
    section("By rank", header, &ranks.iter().map(row).collect::<Vec<_>>())
}

fn by_nic(ranks: &[Rank]) -> String {
    let rows = nics(ranks)
        .into_iter()
        .map(|((host, name), nic)| row![host, name, nic.bytes_out, nic.bytes_in]);
    section("By NIC", ["host", "NIC", "bytes out", "bytes in"], &rows.collect::<Vec<_>>())
}

fn busiest_pairs(ranks: &[Rank]) -> String {
    let mut pairs = Vec::new();
    for origin in ranks {
        let active = origin.peers.iter().filter(|(_, traffic)| traffic.operations > 0);
        pairs.extend(active.map(|(target, traffic)| (origin.rank, target, traffic)));
    }
    pairs.sort_by_key(|(_, _, traffic)| Reverse((traffic.bytes, traffic.operations)));
    let rows = pairs.iter().take(LARGEST);
    let rows = rows.map(|(origin, target, t)| row![origin, target, t.operations, t.bytes]);
    section("Busiest pairs", ["origin", "target", "operations", "bytes"], &rows.collect::<Vec<_>>())
}

/// One row for each host and reason.
fn fallbacks(ranks: &[Rank]) -> String {
    let mut hosts = BTreeMap::<_, (usize, BTreeSet<u32>)>::new();
    for rank in ranks {
        if let Some(Fallback { reason, peers }) = &rank.fallback {
            let (count, all) = hosts.entry((&rank.host, reason)).or_default();
            *count += 1;
            all.extend(peers);
        }
    }
    let rows = hosts.iter().map(|((host, reason), (count, peers))| {
        let peers = if peers.is_empty() { "all".into() } else { peers.len().to_string() };
        row![host, count, peers, reason]
    });
    section(
        "Fell back from RDMA to tcp",
        ["host", "ranks", "peers", "why"],
        &rows.collect::<Vec<_>>(),
    )
}

fn other_counters(ranks: &[Rank]) -> String {
    let mut totals = BTreeMap::<_, u64>::new();
    for (name, value) in ranks.iter().flat_map(|rank| &rank.others) {
        if let Some(count @ 1..) = value.as_u64() {
            let sum = totals.entry(name).or_default();
            *sum = sum.saturating_add(count);
        }
    }
    let rows: Vec<_> = totals.iter().map(|(name, sum)| row![name, sum]).collect();
    section("Other counters", ["counter", "all ranks"], &rows)
}

/// Says which paths carried the traffic that a reader may look for elsewhere.
fn explain_zeros(ranks: &[Rank]) -> String {
    let mut without_rdma = BTreeMap::<String, Vec<String>>::new();
    for rank in ranks.iter().filter(|rank| rank.rdma_out == 0) {
        if let Some(paths) = paths_taken(std::slice::from_ref(rank)) {
            without_rdma.entry(paths).or_default().push(rank.rank.to_string());
        }
    }
    let mut text = String::new();
    for (paths, origins) in without_rdma {
        let who = match &origins[..] {
            all if all.len() == ranks.len() => "every rank".into(),
            [one] => format!("rank {one}"),
            several => format!("ranks {}", several.join(", ")),
        };
        text += &format!("RDMA out is 0 for {who}: the traffic went by {paths}.\n");
    }
    let mut nics = ranks.iter().flat_map(|rank| rank.nics.values());
    match paths_taken(ranks) {
        None => text += "Every path reads 0: no rank started a one-sided operation.\n",
        Some(paths) if nics.all(|nic| nic.bytes_out == 0) => {
            text +=
                &format!("No NIC carried a byte: the traffic stayed on its host, by {paths}.\n");
        }
        Some(_) => {}
    }
    text
}

fn paths_taken(ranks: &[Rank]) -> Option<String> {
    let paths = ranks.iter().flat_map(|rank| &rank.paths);
    let taken = paths.filter(|(_, traffic)| traffic.operations > 0);
    let mut names: Vec<&str> = taken.map(|(name, _)| name.as_str()).collect();
    names.sort_unstable();
    names.dedup();
    (!names.is_empty()).then(|| names.join(" and "))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::report;

    #[test]
    fn the_report_adds_up_ranks_and_explains_zeros() {
        let ranks = vec![
            json!({"rank": 0, "host": "a", "rdma_out": 24, "largest_message": 512, "cache_hits": 2,
                "paths": {"rdma": {"operations": 3, "bytes": 900}, "mapped": {"operations": 1, "bytes": 8}},
                "nics": {"rail0": {"bytes_out": 900, "bytes_in": 0}}, "pages_migrated": 0,
                "peers": {"1": {"operations": 1, "bytes": 8}, "2": {"operations": 3, "bytes": 900}}}),
            json!({"rank": 1, "host": "a", "cache_hits": 5,
                "paths": {"mapped": {"operations": 2, "bytes": 16}},
                "nics": {"rail0": {"bytes_out": 1, "bytes_in": 2}},
                "peers": {"0": {"operations": 2, "bytes": 16}}}),
            json!({"rank": 2, "host": "b", "rdma_in": 24}),
        ];
        let expected = "
By path, counted at the origin
path                 operations  bytes
mapped                        3     24
cross-memory                  0      0
rdma                          3    900
pack-rdma                     0      0
active-message                0      0
pack-active-message           0      0

By rank
rank  host  operations  bytes  RDMA out  RDMA in  largest message
   0  a              4    908        24        0              512
   1  a              2     16         0        0                0
   2  b              0      0         0       24                0

By NIC
host  NIC    bytes out  bytes in
a     rail0        901         2

Busiest pairs
origin  target  operations  bytes
     0       2           3    900
     1       0           2     16
     0       1           1      8

Other counters
counter     all ranks
cache_hits          7

RDMA out is 0 for rank 1: the traffic went by mapped.
";
        assert_eq!(report(ranks).unwrap(), expected);
    }

    #[test]
    fn a_fallback_to_tcp_is_shown_with_its_reason() {
        let rank = |host, peers| json!({"host": host, "fallback": {"reason": "ib0 is down", "peers": peers}});
        let report =
            report(vec![rank("a", vec![2]), rank("a", vec![2, 3]), rank("b", vec![])]).unwrap();
        let expected = "
Fell back from RDMA to tcp
host  ranks  peers  why
a         2  2      ib0 is down
b         1  all    ib0 is down
";
        assert!(report.contains(expected), "{report}");
    }

    #[test]
    fn a_job_on_one_host_is_told_why_the_network_is_idle() {
        let rank = json!({"paths": {"cross-memory": {"operations": 1, "bytes": 8}}});
        let report = report(vec![rank]).unwrap();
        assert!(report.contains("RDMA out is 0 for every rank: the traffic went by cross-memory."));
        assert!(report.contains("No NIC carried a byte"));
    }
}
