//! What the launcher tells of whole programs: times, advice, names, the reports of a job that is cut short, and
//! the place of a fatal error.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::harness::{Program, stdout_of};
use crate::support::{Placement, require};

const FARSIDE: &str = env!("CARGO_BIN_EXE_farside");

/// A job that writes `stats.json` and `trace.json` in `folder`.
fn reporting(hosts: &[u32], seconds: u32, folder: &Path) -> Option<Command> {
    let mut command = Placement { hosts: hosts.into(), rails: 2 }.command("run")?;
    command
        .args(["--timeout", &seconds.to_string(), "--stats", "--stats-json"])
        .arg(folder.join("stats.json"));
    command.arg("--trace").arg(folder.join("trace.json"));
    Some(command)
}

fn array_in(folder: &Path, file: &str, field: &str) -> Vec<Value> {
    let mut json: Value = serde_json::from_slice(&fs::read(folder.join(file)).unwrap()).unwrap();
    serde_json::from_value(json[field].take()).unwrap()
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
fn three_bad_habits_are_named_and_the_times_add_up_to_the_programs_own() {
    let (program, folder) = (Program::test("inefficient"), tempfile::tempdir().unwrap());
    for mut job in
        [&[3][..], &[2, 1]].iter().filter_map(|hosts| reporting(hosts, 120, folder.path()))
    {
        let output = job.arg(&program.path).output().unwrap();
        let report = stderr(&output);
        let advice = report.split_once("\nAdvice\n").expect(&report).1;
        let expected = [
            "On window `field`, 1200 operations reached a neighbour's memory",
            "On window `flags`, 1200 small operations each had a flush",
            "requests queued for a lock, the longest for that of rank 0",
        ];
        assert!(
            output.status.success() && expected.iter().all(|it| advice.contains(it)),
            "{report}"
        );
        assert!(
            advice.contains("On window `queue`") && advice.matches("- ").count() == 3,
            "{report}"
        );

        // The pair is in the form that `explain` reads, and has the path that it shows.
        let pair = "--verb accumulate 'vector(512,1,2,f64)' 'contiguous(512,f64)'";
        let reason = "pack-active-message: only the target's CPU can apply it";
        assert!(report.contains(&format!("  {reason}\n  farside explain {pair}\n")), "{report}");
        let explained =
            stdout_of(Command::new(FARSIDE).arg("explain").args(pair.replace('\'', "").split(' ')));
        assert!(explained.contains("same host, own memory  pack-active-message"), "{explained}");

        let ranks = array_in(folder.path(), "stats.json", "ranks");
        let clocks = String::from_utf8(output.stdout).unwrap();
        assert_eq!(clocks.lines().count(), 3);
        for line in clocks.lines() {
            let numbers = Vec::from_iter(line.split(' ').map(|it| it.parse::<f64>().unwrap()));
            let [rank, slept, until_finalize, until_its_end] = numbers[..] else {
                panic!("{line}")
            };
            let time = &ranks[rank as usize]["time"];
            let calls = time["objects"]
                .as_array()
                .unwrap()
                .iter()
                .flat_map(|it| it["calls"].as_object().unwrap());
            let in_calls: f64 = calls.map(|(_, call)| call["seconds"].as_f64().unwrap()).sum();
            let [inside, outside] = ["inside", "outside"].map(|name| time[name].as_f64().unwrap());
            assert!((in_calls - inside).abs() < 1e-6 && outside >= slept - 1e-5, "{line}: {time}");
            assert!(
                (0.95 * until_finalize..until_its_end).contains(&(inside + outside)),
                "{line}: {time}"
            );
        }
        let events = array_in(folder.path(), "trace.json", "traceEvents");
        let details = |name| &events.iter().find(|it| it["name"] == name).unwrap()["args"];
        assert!(details("MPI_Waitany")["peer"] == 2 && details("MPI_Win_free")["on"].is_string());
        assert!(events.iter().all(|it| it["args"]["unfinished"].is_null()));
    }
}

#[test]
fn the_halo_examples_get_no_advice() {
    let (in_c, folder) = (Program::build("examples/halo.c"), tempfile::tempdir().unwrap());
    let in_rust =
        std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples/halo");
    for (program, arguments) in [(&in_c.path, &["12", "10"][..]), (&in_rust, &[])] {
        for mut job in
            [&[4][..], &[2, 2]].iter().filter_map(|hosts| reporting(hosts, 120, folder.path()))
        {
            let output = job.arg(program).args(arguments).output().unwrap();
            let report = stderr(&output);
            assert!(output.status.success() && report.contains("\nCostliest pairs"), "{report}");
            assert!(!report.contains("Advice"), "{report}");
        }
    }
}

/// The `survivors` of `unfinished.c` have each reported their put.
fn assert_reported(folder: &Path, survivors: u64, output: &Output) {
    let (ranks, events) =
        (array_in(folder, "stats.json", "ranks"), array_in(folder, "trace.json", "traceEvents"));
    assert_eq!(ranks.len() as u64, survivors, "{}", stderr(output));
    for (rank, stats) in (0..survivors).zip(ranks) {
        assert!(
            stats["rank"] == rank && stats["peers"][((rank + 1) % 3).to_string()]["bytes"] == 8,
            "{stats}"
        );
        let is_put = |it: &Value| {
            it["pid"] == rank && it["name"] == "MPI_Put" && it["args"]["on"] == "window `halo`"
        };
        assert!(events.iter().any(is_put), "rank {rank}: {events:?}");
    }
}

#[test]
fn the_survivors_report_when_a_rank_aborts_or_is_killed() {
    let (program, folder) = (Program::test("unfinished"), tempfile::tempdir().unwrap());
    for (ending, status, survivors) in [("abort", 3, 3), ("crash", 137, 2)] {
        for mut job in
            [&[3][..], &[2, 1]].iter().filter_map(|hosts| reporting(hosts, 120, folder.path()))
        {
            let output = job.arg(&program.path).arg(ending).output().unwrap();
            assert_eq!(output.status.code(), Some(status), "{}", stderr(&output));
            assert_reported(folder.path(), survivors, &output);
        }
    }
}

#[test]
fn all_report_on_an_interrupt_even_a_rank_that_is_suspended() {
    let (program, folder) = (Program::test("unfinished"), tempfile::tempdir().unwrap());
    let mut job = reporting(&[3], 120, folder.path()).unwrap();
    job.arg(&program.path).arg("wait").stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut launcher = job.spawn().unwrap();
    let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines();
    let last_rank = Pid::from_raw(lines.next().unwrap().unwrap().parse().unwrap()).unwrap();
    kill_process(last_rank, Signal::STOP).unwrap();
    kill_process(Pid::from_child(&launcher), Signal::INT).unwrap();
    let output = launcher.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(130), "{}", stderr(&output));
    assert_reported(folder.path(), 3, &output);
}

#[test]
fn all_report_at_the_time_limit_with_the_calls_that_hang_and_the_names_of_their_objects() {
    let (program, folder) = (Program::test("unfinished"), tempfile::tempdir().unwrap());
    let Some(mut job) = reporting(&[2, 1], 10, folder.path()) else { return };
    let output = job.arg(&program.path).arg("wait").output().unwrap();
    assert_reported(folder.path(), 3, &output);
    let (text, events) = (stderr(&output), array_in(folder.path(), "trace.json", "traceEvents"));
    assert!(
        text.contains("is waiting: a receive from rank 1 with tag 5 on communicator `rows`"),
        "{text}"
    );
    assert!(text.contains("is waiting: fence on window `halo`, for rank 1"), "{text}");
    let unfinished = events.iter().filter(|it| it["args"]["unfinished"] == true);
    let mut unfinished = Vec::from_iter(
        unfinished.map(|it| format!("{} {} {}", it["pid"], it["name"], it["args"]["peer"])),
    );
    unfinished.sort();
    assert_eq!(unfinished, ["0 \"MPI_Recv\" 1", "2 \"MPI_Win_fence\" 1"]);
}

#[test]
fn a_fatal_error_shows_its_window_and_the_programs_frames_once() {
    let text = stderr(&Program::test("endings").on(&[3]).unwrap().arg("fatal").output().unwrap());
    let lines = Vec::from_iter(text.lines());
    assert!(
        lines.len() == 3 && lines[0].contains("MPI_Put on window `edge`: put to rank 0"),
        "{text}"
    );
    assert!(
        lines[1].starts_with("    in overreach at ") && lines[1].contains("endings.c:7"),
        "{text}"
    );
    assert!(lines[2].starts_with("    in main at "), "{text}");
}

/// Rank 0 makes the mistake too, with no debugger, and would end the job.
#[test]
fn a_fatal_error_stops_in_the_debugger_and_the_job_waits_for_it() {
    if !require(Command::new("gdb").arg("--version").output().is_ok(), "gdb") {
        return;
    }
    let (program, mut job) = (Program::test("endings"), Command::new(FARSIDE));
    job.args(["run", "--timeout", "120", "--bind-to", "none", "-n", "1"]).arg(&program.path);
    job.args([
        "fatal",
        ":",
        "-n",
        "1",
        "gdb",
        "-nx",
        "-batch",
        "-ex",
        "run",
        "-ex",
        "shell sleep 3",
    ]);
    let output =
        job.args(["-ex", "backtrace", "--args"]).arg(&program.path).arg("fatal").output().unwrap();
    let session = String::from_utf8_lossy(&output.stdout);
    assert!(session.contains("SIGTRAP") && session.contains(" in overreach ("), "{output:?}");
    assert!(
        stderr(&output).contains("rank 1 aborted the job") && !output.status.success(),
        "{output:?}"
    );
}
