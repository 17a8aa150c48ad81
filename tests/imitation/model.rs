//! The imitation catches what it claims to, so the other tests can fail. `c/provider.c` calls it directly.

use std::process::{Command, Output};

use crate::harness::{ROOT, stdout_of};
use crate::support::{Imitation, Placement};

const WAYS: [&str; 8] =
    ["munmap", "mmap", "mremap", "dontneed", "free", "remove", "brk", "syscall"];

/// Runs each list of arguments in a process of its own, unless the test must skip.
fn outputs(imitation: &Imitation, runs: &[Vec<&str>]) -> Vec<Output> {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("provider");
    let mut alone = Command::new("unshare");
    alone.args(["--net", "sh", "-ec", r#"ip link set lo up; ulimit -c 0; exec "$@""#, "-"]);
    alone.arg(&program);
    let imitation = imitation.clone().with("--nics lo");
    let is_root = Placement { hosts: vec![1, 1], rails: 1 }.command("run").is_some();
    if !is_root || imitation.around(&alone).is_none() {
        return Vec::new();
    }
    let source = format!("{ROOT}/tests/imitation/c/provider.c");
    let flags = ["-g", "-Wall", "-Wextra", "-Werror", &source, "-lfabric", "-o"];
    stdout_of(Command::new("cc").args(flags).arg(&program));
    // On an abort, the PSM library that libfabric may load writes a file into the working folder.
    let run = |arguments| {
        imitation.around(&alone).unwrap().current_dir(&folder).args(arguments).output().unwrap()
    };
    runs.iter().map(run).collect()
}

fn holds(imitation: Imitation, case: &str) {
    for Output { status, stderr, .. } in outputs(&imitation, &[vec![case]]) {
        assert!(status.success(), "{case}: {}", String::from_utf8_lossy(&stderr));
    }
}

fn aborts(runs: &[Vec<&str>], words: &str) {
    for (output, run) in outputs(&Imitation::of("verbs"), runs).iter().zip(runs) {
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && stderr.contains(words), "{run:?}: {stderr}");
    }
}

#[test]
fn a_stale_source_aborts_however_its_pages_changed() {
    aborts(&WAYS.map(|way| vec!["stale-source", way]), "stale registration: a write");
}

#[test]
fn a_stale_target_aborts() {
    aborts(&[vec!["stale-target", "munmap"]], "stale registration: a peer");
}

#[test]
fn a_fork_leaves_a_registration_good() {
    holds(Imitation::of("verbs"), "fork");
}

#[test]
fn a_missing_descriptor_and_a_long_injection_abort() {
    aborts(&[vec!["no-descriptor"]], "has no descriptor");
    aborts(&[vec!["long-injection"]], "over the inject_size");
}

#[test]
fn a_late_write_is_pushed_only_on_its_own_endpoint() {
    holds(Imitation::of("verbs").with("--write-delay 600000000"), "late");
}

#[test]
fn a_full_queue_refuses_work_and_costs_round_trips() {
    holds(Imitation::of("verbs").with("--depth 8 --round-trips"), "depth");
}

#[test]
fn a_lost_injection_fails_what_follows_it() {
    holds(Imitation::of("verbs").with("--lose-every 1"), "lost");
}

#[test]
fn a_descriptor_is_silent_or_missing() {
    holds(Imitation::of("psm3"), "silent");
    holds(Imitation::of("efa"), "missing");
}
