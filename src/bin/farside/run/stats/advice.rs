//! What the program or its job could do differently, where the counters support that.

use std::collections::BTreeMap;

use farside::raw::times::{ObjectTimes, Usage};

use super::{LARGEST, Nic, Rank, nics, seconds};

/// A habit is worth a word if it has taken this share of the ranks' time, and is more than an accident.
const COSTLY: f64 = 0.01;
const ACCIDENTS: u64 = 8;
/// Flushes are so often needed that it takes more of them.
const ACCIDENTAL_FLUSHES: u64 = 100;
/// It is also worth a word if it concerns so many of a window's operations, and this share of them. On a larger
/// machine it will cost more.
const FREQUENT: (u64, f64) = (1000, 0.1);
/// The bytes on a host's busiest NIC from which another should have heard of a peer, and should have had a share.
const HEARD: u64 = 1 << 20;
const SHARED: u64 = 256 << 20;

pub fn advice(ranks: &[Rank]) -> String {
    let mut habits = habits(ranks);
    habits.sort_by(|a, b| b.0.total_cmp(&a.0));
    let lines = habits.into_iter().map(|(_, text)| text).take(LARGEST);
    let lines = String::from_iter(lines.chain(idle_nics(ranks)).map(|text| format!("- {text}\n")));
    if lines.is_empty() { lines } else { format!("Advice\n{lines}") }
}

/// Each window, over all its ranks.
fn windows(ranks: &[Rank]) -> BTreeMap<&str, ObjectTimes> {
    let mut windows = BTreeMap::<_, ObjectTimes>::new();
    for object in ranks.iter().flat_map(|rank| &rank.time.objects) {
        *windows.entry(&*object.label).or_default() += object.clone();
    }
    windows
}

/// Each with the seconds that it has cost.
fn habits(ranks: &[Rank]) -> Vec<(f64, String)> {
    let wall: f64 = ranks.iter().map(|rank| rank.time.inside + rank.time.outside).sum();
    let mut found = Vec::new();
    for (window, ObjectTimes { operations, unmapped, lone_flushes, locks, .. }) in windows(ranks) {
        let mut consider = |Usage { count, seconds: cost }, accidents, what: &str, remedy: &str| {
            let is_frequent = count >= FREQUENT.0 && count as f64 >= FREQUENT.1 * operations as f64;
            if is_frequent || (count >= accidents && cost >= COSTLY * wall) {
                found.push((
                    cost,
                    format!("On {window}, {count} {what} ({} s).\n  {remedy}", seconds(cost)),
                ));
            }
        };
        consider(
            unmapped,
            ACCIDENTS,
            "operations reached a neighbour's memory through the kernel or by message",
            "A neighbour maps memory from MPI_Alloc_mem or MPI_Win_allocate; in Rust, Shareable or Window::allocate.",
        );
        consider(
            lone_flushes,
            ACCIDENTAL_FLUSHES,
            "small operations each had a flush of their own",
            "Between hosts, each flush is a round trip. Start many operations, and then flush once.",
        );
        let queued = locks.iter().filter(|(_, usage)| usage.count > 0);
        if let Some((worst, _)) = queued.clone().max_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds))
        {
            let mut all = Usage::default();
            queued.for_each(|(_, &usage)| all += usage);
            consider(
                all,
                ACCIDENTS,
                &format!("requests queued for a lock, the longest for that of rank {worst}"),
                "Hold it for less, spread its data over more ranks, or use atomic operations under a shared lock.",
            );
        }
    }
    found
}

/// One piece of advice for each name of a NIC and each cause, however many hosts it concerns.
fn idle_nics(ranks: &[Rank]) -> Vec<String> {
    let (nics, mut busiest) = (nics(ranks), BTreeMap::<_, u64>::new());
    let total = |nic: &Nic| nic.bytes_out.saturating_add(nic.bytes_in);
    for ((host, _), nic) in &nics {
        let most = busiest.entry(host).or_default();
        *most = total(nic).max(*most);
    }
    let mut idle = BTreeMap::<_, Vec<&str>>::new();
    for rank in ranks {
        for name in rank.nics.keys().filter(|name| !rank.spare_nics.contains(name)) {
            let (host, nic) = (&*rank.host, &nics[&(&*rank.host, &**name)]);
            let why = match busiest[&host] {
                HEARD.. if nic.bytes_in == 0 => {
                    "No peer answered on it. Check its link and its subnet, or leave it out with FARSIDE_NETMAP."
                }
                most @ SHARED.. if total(nic) < most / 100 => {
                    "Only long transfers are spread over NICs, so join short ones. `farside check` tests each NIC."
                }
                _ => continue,
            };
            idle.entry((name, why)).or_default().push(host);
        }
    }
    let describe = |((name, why), mut hosts): ((&String, &str), Vec<&str>)| {
        hosts.sort_unstable();
        hosts.dedup();
        let more =
            if hosts.len() > 1 { format!(" and {} more", hosts.len() - 1) } else { String::new() };
        format!("The rail {name} carried next to nothing on {}{more}.\n  {why}", hosts[0])
    };
    idle.into_iter().map(describe).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    fn advice(ranks: Value) -> String {
        super::advice(&serde_json::from_value::<Vec<_>>(ranks).unwrap())
    }

    #[test]
    fn a_habit_is_named_only_if_it_is_costly_or_frequent() {
        let is_named = |operations: u64, count: u64, seconds: f64| {
            let window = json!({"label": "w", "operations": operations, "unmapped": {"count": count, "seconds": seconds}});
            advice(json!([{"time": {"outside": 100.0, "objects": [window]}}]))
                .contains("MPI_Alloc_mem")
        };
        assert!(is_named(10, 10, 1.0) && is_named(10_000, 1000, 0.0));
        assert!(!is_named(10, 10, 0.9) && !is_named(7, 7, 50.0) && !is_named(10_001, 1000, 0.0));
    }

    #[test]
    fn a_lock_is_named_only_if_requests_have_found_it_taken() {
        let with = |count| {
            let locks =
                json!({"1": {"count": 0, "seconds": 9.0}, "2": {"count": count, "seconds": 2.0}});
            advice(json!([{"time": {"inside": 20.0, "objects": [{"label": "w", "locks": locks}]}}]))
        };
        assert_eq!(with(0), "");
        assert!(with(50).contains(
            "50 requests queued for a lock, the longest for that of rank 2 (2.000000 s)"
        ));
    }

    #[test]
    fn an_idle_rail_is_named_once_unless_it_is_a_spare_or_there_was_little_to_carry() {
        let with = |busy: u64, heard: u64, spares: &[&str]| {
            let nics =
                json!({"ib0": {"bytes_in": busy}, "ib1": {"bytes_out": 64, "bytes_in": heard}});
            advice(
                ["a", "a", "b"]
                    .map(|host| json!({"host": host, "nics": nics, "spare_nics": spares}))
                    .into(),
            )
        };
        let unheard =
            "Advice\n- The rail ib1 carried next to nothing on a and 1 more.\n  No peer answered";
        assert!(with(1 << 20, 0, &[]).starts_with(unheard));
        assert!(with(1 << 30, 64, &[]).contains("Only long transfers"));
        assert_eq!(
            [with(1000, 0, &[]), with(1 << 20, 64, &[]), with(1 << 30, 0, &["ib1"])],
            ["", "", ""]
        );
    }
}
