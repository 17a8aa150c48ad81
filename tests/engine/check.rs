//! `farside check` passes where all is well, and names what is wrong where it is not.

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::Placement;

const FARSIDE: &str = env!("CARGO_BIN_EXE_farside");
const ROOT: &str = env!("CARGO_MANIFEST_DIR");

struct Checked {
    has_passed: bool,
    text: String,
    report: Value,
}

impl Checked {
    /// Each item with its verdict.
    fn verdicts(&self) -> String {
        let items = self.report["items"].as_array().unwrap().iter();
        let verdicts = items.map(|item| format!("{}:{}", item["name"], item["verdict"]));
        verdicts.collect::<Vec<_>>().join(" ").replace('"', "")
    }

    #[track_caller]
    fn assert(&self, verdicts: &str, phrases: &[&str]) {
        let text = &self.text;
        assert_eq!(self.verdicts(), verdicts, "{text}");
        assert_eq!(self.has_passed, !verdicts.contains("fail"), "{text}");
        assert_eq!(self.report["passed"], self.has_passed);
        phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "no {phrase:?} in {text}"));
    }
}

fn check(command: &mut Command, options: &str) -> Checked {
    let json = tempfile::NamedTempFile::new().unwrap();
    let output = command.args(options.split(' ')).arg("--json").arg(json.path()).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    let report = serde_json::from_reader(json.reopen().unwrap());
    let report = report.unwrap_or_else(|error| panic!("{error}: {text}"));
    Checked { has_passed: output.status.success(), text, report }
}

fn on_hosts(hosts: &[u32]) -> Option<Command> {
    Placement { hosts: hosts.to_vec(), rails: 2 }.command("check")
}

/// The check as the two tasks of a launcher.
fn as_tasks() -> Option<Command> {
    let mut command = Placement { hosts: vec![1, 1], rails: 1 }.command("run")?;
    command.args([FARSIDE, "check"]);
    Some(command)
}

/// The check on two hosts, after `script` has run on their login node.
fn after(script: &str) -> Option<Command> {
    on_hosts(&[1, 1])?;
    let check = format!("{script}; exec \"$0\" check --rsh $RSH --hosts host1,host2 \"$@\"");
    let mut command = Command::new(format!("{ROOT}/scripts/testbed/with-hosts"));
    command.args(["--rails", "2", "--", "sh", "-ec", &check, FARSIDE]);
    Some(command)
}

/// Runs the check with one of the faults of `check.c`.
fn with_fault(fault: &str, mut command: Command, options: &str) -> Checked {
    let folder = TempDir::new().unwrap();
    let library = folder.path().join("faults.so");
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-Wall", "-Werror", "-o"]).arg(&library);
    assert!(compile.arg(format!("{ROOT}/tests/engine/check.c")).status().unwrap().success());
    check(command.env("LD_PRELOAD", &library).env("FAULT", fault), options)
}

fn on_one_host_with(fault: &str, options: &str) -> Checked {
    with_fault(fault, on_hosts(&[2]).unwrap(), options)
}

fn on_two_hosts_with(fault: &str, options: &str) -> Option<Checked> {
    Some(with_fault(fault, on_hosts(&[1, 1])?, options))
}

#[test]
fn sound_hosts_pass_and_each_is_in_a_pair() {
    let Some(mut command) = on_hosts(&[2, 1, 1]) else { return };
    let checked = check(command.env("FI_SOME_TOKEN", "secret").env("UCX_TLS", "tcp"), "--quick");
    checked.assert(
        "network:pass conformance:pass messages:pass stale:pass reuse:skipped progress:pass \
         rails:pass speed:pass finish:pass",
        &["4 ranks on 3 hosts", "rail1  ofi:", "puts: rail0 ", "worst of 2"],
    );
    let host = &checked.report["hosts"][2];
    assert_eq!((&host["host"], &host["settings"]["UCX_TLS"]), (&"host3".into(), &"tcp".into()));
    assert!(!checked.report.to_string().contains("secret"));
    let rails = &checked.report["items"][6]["findings"];
    assert_eq!(rails[1]["hosts"].to_string(), r#"["host3","host1"]"#);
    let shares = rails[0]["figures"].as_object().unwrap().values();
    assert!((shares.map(|share| share.as_f64().unwrap()).sum::<f64>() - 1.0).abs() < 1e-9);
}

#[test]
fn many_ranks_are_checked_in_teams() {
    let checked = check(&mut on_hosts(&[9]).unwrap(), "--quick --items conformance,network");
    let phrases = ["no network is checked", "each of 2 teams"];
    checked.assert("network:skipped conformance:pass finish:pass", &phrases);
}

#[test]
fn wrong_data_fails_its_item_and_the_rest_still_run() {
    let checked = on_one_host_with("corrupt", "--quick --items conformance,progress");
    checked.assert("conformance:fail progress:pass finish:pass", &["in core/", "in epoch"]);
    let Some(checked) = on_two_hosts_with("corrupt", "--items messages") else { return };
    checked.assert("messages:fail finish:pass", &["words are wrong"]);
}

#[test]
fn old_pages_that_are_read_fail() {
    let phrases = ["a put from a buffer, after madvise", "an earlier transfer's"];
    let Some(checked) = on_two_hosts_with("stale", "--items stale") else { return };
    checked.assert("stale:fail finish:pass", &phrases);
}

#[test]
fn a_crash_and_a_hang_name_their_step_and_their_rank() {
    let verdicts = "stale:fail progress:pass finish:pass";
    let Some(crashed) = on_two_hosts_with("crash", "--items stale,progress") else { return };
    crashed
        .assert(verdicts, &["in a buffer after madvise", "rank 0 on host1 was killed by SIGBUS"]);
    let hung = on_two_hosts_with("hang", "--items stale,progress --timeout 15").unwrap();
    hung.assert(verdicts, &["madvise on its middle: it hung", "is not waiting in", "barrier"]);
}

#[test]
fn a_target_that_is_not_served_fails() {
    let checked = on_one_host_with("unserved", "--items progress");
    checked.assert("progress:fail finish:pass", &["was not served"]);
}

#[test]
fn a_rail_that_leads_nowhere_fails() {
    let Some(mut command) = after("ip link set h2r1 nomaster") else { return };
    let phrases = ["rail0 100%, rail1 0%", "--netmap"];
    check(&mut command, "--items rails").assert("rails:fail finish:pass", &phrases);
}

#[test]
fn an_item_that_runs_on_a_spare_fails() {
    let Some(mut command) = after("ip link set h2r1 nomaster") else { return };
    let checked = check(&mut command, "--items messages --netmap rail1,rail0");
    checked.assert("messages:fail finish:pass", &["host2 sent ", "over the spare rail0"]);
}

#[test]
fn a_link_that_crawls_fails() {
    let shape = "$RSH host1 tc qdisc add dev rail0 root tbf rate 7mbit burst 16kb limit 4mb";
    let Some(mut command) = after(shape) else { return };
    let checked = check(&mut command, "--items speed --netmap rail0");
    checked.assert("speed:fail finish:pass", &["MB/s, on a link of unknown speed: no working"]);
}

#[test]
fn a_job_that_does_not_start_is_tried_once() {
    let Some(mut command) = on_hosts(&[1, 1]) else { return };
    let checked = check(&mut command, "--items network,speed --netmap ib9");
    checked.assert("network:fail speed:skipped finish:skipped", &["in starting the job", "ib9"]);
}

#[test]
fn as_tasks_of_a_launcher_it_speaks_once() {
    let Some(mut command) = as_tasks() else { return };
    let checked = check(&mut command, "--items progress");
    checked.assert("progress:pass finish:pass", &[]);
    assert_eq!(checked.text.matches("passed").count(), 1);

    let crashed = with_fault("crash", as_tasks().unwrap(), "--items stale,speed");
    crashed.assert("stale:fail speed:skipped finish:skipped", &["rank 0 was killed by SIGBUS"]);
    assert_eq!(crashed.report["items"][0]["step"], "a buffer after madvise on its middle");
}
