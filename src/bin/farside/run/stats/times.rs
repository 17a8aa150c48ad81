//! The sections that say where the time went. Seconds are added up over all ranks.

use std::collections::BTreeMap;

use farside::raw::times::{Pair, PairTimes, Usage};

use super::{LARGEST, Part, Rank, seconds, section};

pub const PARTS: [Part; 5] = [by_rank, by_call, by_object, by_peer, by_pair];

/// How many pairs of datatypes are listed.
const COSTLIEST: usize = 5;

/// A sum, and how it divides among some keys.
struct Sum<K> {
    usage: Usage,
    parts: BTreeMap<K, f64>,
}

impl<K> Sum<K> {
    fn largest_part(&self) -> (&K, f64) {
        let parts = self.parts.iter().map(|(key, &seconds)| (key, seconds));
        parts.max_by(|a, b| a.1.total_cmp(&b.1)).expect("a sum has a term")
    }
}

/// Adds up the `terms` of each row, which each belong to a part of it. The costliest row comes first.
fn costliest<R: Ord, K: Ord>(terms: impl Iterator<Item = (R, K, Usage)>) -> Vec<(R, Sum<K>)> {
    let mut rows = BTreeMap::new();
    for (row, part, usage) in terms {
        let sum =
            rows.entry(row).or_insert(Sum { usage: Usage::default(), parts: BTreeMap::new() });
        sum.usage += usage;
        *sum.parts.entry(part).or_default() += usage.seconds;
    }
    let mut rows = Vec::from_iter(rows);
    rows.sort_by(|a, b| b.1.usage.seconds.total_cmp(&a.1.usage.seconds));
    rows
}

/// A table of such rows, in which one line stands for all but the costliest. So it adds up to the whole.
fn table<R: ToString, K: ToString>(
    title: &str,
    header: [&str; 5],
    mut rows: Vec<(R, Sum<K>)>,
) -> String {
    let rest = rows.split_off(if rows.len() > LARGEST + 1 { LARGEST } else { rows.len() });
    let line = |(name, sum): &(R, Sum<K>)| {
        let (part, its_seconds) = sum.largest_part();
        row![name, sum.usage.count, seconds(sum.usage.seconds), part, seconds(its_seconds)]
    };
    let mut lines = Vec::from_iter(rows.iter().map(line));
    if !rest.is_empty() {
        let mut all = Usage::default();
        rest.iter().for_each(|(_, sum)| all += sum.usage);
        lines.push(row![format!("{} others", rest.len()), all.count, seconds(all.seconds), "", ""]);
    }
    section(title, header, &lines)
}

/// The rank, the object's label, the function's name, and its use.
fn calls(ranks: &[Rank]) -> impl Iterator<Item = (u32, &str, &str, Usage)> {
    let objects = ranks.iter().flat_map(|rank| rank.time.objects.iter().map(|it| (rank.rank, it)));
    objects.flat_map(|(rank, object)| {
        object.calls.iter().map(move |(name, &usage)| (rank, &*object.label, &**name, usage))
    })
}

fn by_rank(ranks: &[Rank]) -> String {
    let line = |Rank { rank, time, .. }: &Rank| {
        let wall = time.inside + time.outside;
        let percent = format!("{:.1}", 100.0 * time.inside / wall);
        (wall > 0.0).then(|| {
            row![rank, seconds(wall), seconds(time.outside), seconds(time.inside), percent]
        })
    };
    let header = ["rank", "wall", "outside", "inside", "% inside"];
    section(
        "Seconds outside Farside and inside it",
        header,
        &Vec::from_iter(ranks.iter().filter_map(line)),
    )
}

fn by_call(ranks: &[Rank]) -> String {
    let rows = costliest(calls(ranks).map(|(rank, _, name, usage)| (name, rank, usage)));
    table("Time by call", ["call", "count", "seconds", "most on rank", "its seconds"], rows)
}

fn by_object(ranks: &[Rank]) -> String {
    fn label(object: &str) -> &str {
        if object.is_empty() { "none" } else { object }
    }
    let rows = costliest(calls(ranks).map(|(_, on, name, usage)| (label(on), name, usage)));
    let header = ["object", "calls", "seconds", "most in", "its seconds"];
    table("Time by window and communicator", header, rows)
}

/// A rank that waits itself often only passes a delay on, so its own waits are shown too.
fn by_peer(ranks: &[Rank]) -> String {
    let waits = |rank: &Rank| {
        let certain = rank.time.waits.iter().map(|(&peer, &usage)| (Some(peer), usage));
        Vec::from_iter(
            certain.chain([(None, rank.time.other_waits)]).filter(|(_, it)| it.count > 0),
        )
    };
    let terms = ranks
        .iter()
        .flat_map(|rank| waits(rank).into_iter().map(|(peer, it)| (peer, rank.rank, it)));
    let line = |(peer, sum): &(Option<u32>, Sum<u32>)| {
        let (waiter, _) = sum.largest_part();
        let report = ranks.iter().find(|rank| Some(rank.rank) == *peer);
        let own = report
            .map(|rank| seconds(waits(rank).iter().fold(0.0, |sum, (_, it)| sum + it.seconds)));
        let peer = peer.map_or("no certain one".into(), |peer| format!("rank {peer}"));
        row![peer, sum.usage.count, seconds(sum.usage.seconds), waiter, own.unwrap_or_default()]
    };
    let header = ["peer", "waits", "seconds", "most by rank", "its own waits"];
    section(
        "Time by peer waited for",
        header,
        &Vec::from_iter(costliest(terms).iter().take(LARGEST).map(line)),
    )
}

fn by_pair(ranks: &[Rank]) -> String {
    let all = || ranks.iter().flat_map(|rank| &rank.time.pairs);
    let describe = |(pair, Sum { usage, .. }): &(&Pair, Sum<()>)| {
        let Pair { verb, origin, target, is_exact, densities: [ours, theirs], path, reason } = pair;
        let same = all().filter(|it| it.pair == **pair);
        let like = if same.clone().any(|it| it.has_variants) { " like this one" } else { "" };
        let bytes = same.fold(0, |sum, PairTimes { bytes, .. }| bytes.saturating_add(sum));
        let remark = if *is_exact { "" } else { "  # regular types with the same densities" };
        format!(
            "{} s, {} x {verb}{like}, {bytes} bytes, density {ours} at the origin and {theirs} at the target\n  \
             {path}: {reason}\n  farside explain --verb {verb} '{origin}' '{target}'{remark}\n",
            seconds(usage.seconds),
            usage.count,
        )
    };
    let pairs = costliest(all().map(|it| (&it.pair, (), it.usage)));
    let lines = String::from_iter(pairs.iter().take(COSTLIEST).map(describe));
    if lines.is_empty() { lines } else { format!("Costliest pairs of datatypes\n{lines}") }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::report;

    #[test]
    fn times_are_added_up_by_call_object_peer_and_pair() {
        let usage = |count, seconds: f64| json!({"count": count, "seconds": seconds});
        let pair = json!({"verb": "put", "origin": "vector(4,1,2,f64)", "target": "contiguous(4,f64)",
            "is_exact": true, "densities": [8, 32], "path": "pack-rdma", "reason": "why"});
        let rank = |rank: u32, fence: f64| {
            json!({"rank": rank, "time": {"inside": fence + 1.0, "outside": 3.0 - fence,
                "objects": [{"label": "", "calls": {"init": usage(1, 0.25)}},
                    {"label": "window `halo`", "calls": {"fence": usage(2, fence), "put": usage(3, 0.75)}}],
                "waits": {(1 - rank).to_string(): usage(2, fence)}, "other_waits": usage(1, 0.125), "pairs": [{"pair": pair, "usage": usage(3, 0.75), "bytes": 96}]}})
        };
        let expected = "
Seconds outside Farside and inside it
rank      wall   outside    inside  % inside
   0  4.000000  2.000000  2.000000      50.0
   1  4.000000  1.000000  3.000000      75.0

Time by call
call   count   seconds  most on rank  its seconds
fence      4  3.000000             1     2.000000
put        6  1.500000             1     0.750000
init       2  0.500000             1     0.250000

Time by window and communicator
object         calls   seconds  most in  its seconds
window `halo`     10  4.500000  fence       3.000000
none               2  0.500000  init        0.500000

Time by peer waited for
peer            waits   seconds  most by rank  its own waits
rank 0              2  2.000000             1       1.125000
rank 1              2  1.000000             0       2.125000
no certain one      2  0.250000             1

Costliest pairs of datatypes
1.500000 s, 6 x put, 192 bytes, density 8 at the origin and 32 at the target
  pack-rdma: why
  farside explain --verb put 'vector(4,1,2,f64)' 'contiguous(4,f64)'
";
        let report = report(vec![rank(0, 1.0), rank(1, 2.0)]).unwrap();
        assert!(report.ends_with(expected), "{report}");
    }
}
