//! `farside bench` measures what it says, and accounts for its bytes.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::Placement;

/// The table and the JSON report of a quick run.
fn bench(hosts: &[u32], options: &[&str]) -> Option<(String, Value)> {
    let json = tempfile::NamedTempFile::new().unwrap();
    let mut command = Placement { hosts: hosts.to_vec(), rails: 2 }.command("bench")?;
    let output =
        command.arg("--quick").args(options).arg("--json").arg(json.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Some((
        String::from_utf8(output.stdout).unwrap(),
        serde_json::from_reader(json.reopen().unwrap()).unwrap(),
    ))
}

fn results(report: &Value) -> impl Iterator<Item = &Value> {
    report["results"].as_array().unwrap().iter()
}

#[test]
fn every_group_is_measured_on_one_host() {
    let (table, report) = bench(&[3], &[]).unwrap();
    assert_eq!((&report["version"], &report["target"]["rank"]), (&1.into(), &2.into()));
    let groups: BTreeSet<_> =
        results(&report).map(|result| result["group"].as_str().unwrap()).collect();
    assert_eq!(
        Vec::from_iter(groups).join(" "),
        "atomics bandwidth busy collectives density latency messages migration rate sync"
    );
    for result in results(&report) {
        let number = |field: &str| result[field].as_f64().unwrap();
        let bytes = number("megabytes_per_second") * number("microseconds");
        assert!((bytes - number("bytes")).abs() <= 1e-9 * number("bytes"), "{result}");
    }
    let (exchanges, on_windows): (Vec<_>, Vec<_>) = results(&report)
        .partition(|result| result["group"] == "messages" || result["group"] == "collectives");
    assert!(exchanges.iter().all(|result| result["paths"] == json!([])));
    assert!(on_windows.iter().all(|result| result["paths"][0] == "mapped"));
    assert_eq!(table.matches("  mapped\n").count(), on_windows.len());
}

#[test]
fn messages_and_collectives_are_measured_for_any_spread_of_ranks() {
    for hosts in [&[2][..], &[1, 1], &[3, 2]] {
        let Some((table, report)) = bench(hosts, &["--groups", "messages,collectives"]) else {
            continue;
        };
        let sizes = |name: &str| -> Vec<_> {
            let rows = results(&report).filter(|result| result["name"] == name);
            rows.map(|result| result["bytes"].as_u64().unwrap()).collect()
        };
        let all = [8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 2 << 20];
        assert_eq!(sizes("barrier"), [0]);
        assert_eq!(["ping-pong", "broadcast", "allreduce"].map(sizes), [all; 3]);
        assert_eq!(["stream", "allgather", "alltoall"].map(sizes), [&all[..6]; 3]);
        for result in results(&report) {
            assert!(result["microseconds"].as_f64().unwrap() > 0.0, "{result}");
            let name = result["name"].as_str().unwrap();
            assert_eq!(
                table.matches(&format!("\n  {name} ")).count(),
                sizes(name).len(),
                "{table}"
            );
        }
    }
}

#[test]
fn a_step_of_messages_moves_the_bytes_that_its_row_claims() {
    let Some((table, report)) = bench(&[1, 1], &["--groups", "messages"]) else { return };
    // Each row has two steps or more that are not timed, and three or more that are.
    let least = |name: &str| -> u64 {
        let rows = results(&report).filter(|result| result["name"] == name);
        rows.map(|row| 5 * row["bytes"].as_u64().unwrap() * row["burst"].as_u64().unwrap()).sum()
    };
    let received = |end: &str| -> u64 {
        let nics = report[end]["nics"].as_object().unwrap().values();
        nics.map(|nic| nic["kernel_bytes_in"].as_u64().unwrap()).sum()
    };
    assert!(received("origin") >= least("ping-pong") / 2, "{table}");
    assert!(received("target") >= least("ping-pong") / 2 + least("stream"), "{table}");
}

#[test]
fn paths_and_bytes_are_accounted_for_between_hosts() {
    let Some((table, report)) = bench(&[1, 1], &["--groups", "bandwidth,density,busy"]) else {
        return;
    };
    let density = results(&report).filter(|result| result["group"] == "density");
    let paths: Vec<_> = density.map(|result| result["paths"][0].as_str().unwrap()).collect();
    assert_eq!(paths, ["rdma", "pack-rdma", "active-message", "pack-active-message"].repeat(2));
    for (end, rail) in
        [("origin", "rail0"), ("origin", "rail1"), ("target", "rail0"), ("target", "rail1")]
    {
        for way in ["bytes_out", "bytes_in"] {
            let count = |field: &str| report[end]["nics"][rail][field].as_u64().unwrap();
            // The kernel also counts the headers and acknowledgements of TCP and of the provider.
            let (ours, kernel) = (count(way), count(&format!("kernel_{way}")));
            assert!(ours <= kernel && kernel < ours + ours / 10, "{table}");
        }
    }
}

#[test]
fn only_migrating_gets_meet_the_cache() {
    let Some((_, report)) = bench(&[1, 1], &["--groups", "migration"]) else { return };
    let cached = |result: &Value| result["paths"].as_array().unwrap().contains(&"cache".into());
    assert_eq!(Vec::from_iter(results(&report).map(cached)), [false, true, false, true]);
}

#[test]
fn the_sweep_forces_both_paths_and_suggests_a_threshold() {
    let (table, report) = bench(&[2], &["--sweep"]).unwrap();
    for result in results(&report) {
        assert_eq!(result["forced_dense"]["paths"][0], "cross-memory");
        assert_eq!(result["forced_sparse"]["paths"][0], "pack-active-message");
    }
    let blocks: BTreeSet<_> =
        results(&report).filter_map(|result| result["block_bytes"].as_u64()).collect();
    assert_eq!((blocks.first(), blocks.last()), (Some(&8), Some(&(1 << 20))));
    let threshold = report["suggested_density_threshold"].as_u64().unwrap();
    assert!(table.contains(&format!("FARSIDE_DENSITY_THRESHOLD={threshold}\n")), "{table}");
}

#[test]
fn a_job_of_one_rank_is_told_what_to_add() {
    let output = Placement { hosts: vec![1], rails: 1 }.command("bench").unwrap().output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("add -n 2"));
}
