//! `--stats`, `--stats-json`, `--trace` and `--timeout`.

use std::fs;
use std::io::{Read, Write};
use std::path::Path;

use farside_fabric::bootstrap::Bootstrap;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Job, Site, as_rank, run, until};

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn report<I: IntoIterator<Item: ToString>>(
    job: &mut dyn Bootstrap,
    kind: &str,
    objects: impl Fn(u32) -> I,
) {
    let lines = String::from_iter(
        objects(job.rank()).into_iter().map(|it| format!("{kind} {}\n", it.to_string())),
    );
    job.open_reports().unwrap().unwrap().write_all(lines.as_bytes()).unwrap();
}

#[test]
fn counters_are_written_in_rank_order_and_summed_in_the_report() {
    let counters = |rank: u32| {
        let mapped = json!({"operations": rank, "bytes": 100});
        json!({"rank": rank, "host": "h", "paths": {"mapped": mapped}, "new_counter": 5})
    };
    as_rank(|job| report(job, "stats", |rank| [counters(rank)]));
    for site in Site::all() {
        let folder = tempfile::tempdir().unwrap();
        let outcome = run(site.this_test(&["--stats", "--stats-json", "s"]).current_dir(&folder));
        let expected = json!({"version": 1, "ranks": ([0, 1, 2, 3].map(counters))});
        assert_eq!(read_json(&folder.path().join("s")), expected);
        let report = outcome.err.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(report.contains("mapped 6 400") && report.contains("new_counter 20"), "{report}");
    }
}

#[test]
fn traces_are_merged_into_one_timeline() {
    let events = |rank: u32| {
        (0..rank * 2000).map(move |ts| json!({"name": "put", "ph": "i", "pid": rank, "ts": ts}))
    };
    as_rank(|job| report(job, "trace", events));
    for site in Site::all() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(run(&mut site.this_test(&["--trace", file.path().to_str().unwrap()])).status, 0);
        let mut merged = read_json(file.path())["traceEvents"].as_array().unwrap().clone();
        merged.sort_by_key(|event| event["pid"].as_u64());
        assert!(merged == (0..4).flat_map(events).collect::<Vec<_>>());
    }
}

#[test]
fn missing_and_malformed_reports_are_named_and_leave_valid_files() {
    as_rank(|job| {
        if job.rank() == 2 {
            report(job, "trace", |_| ["{"]);
        }
    });
    let folder = tempfile::tempdir().unwrap();
    let mut command = Site::local().this_test(&["--stats-json", "s", "--trace", "t"]);
    let outcome = run(command.current_dir(&folder));
    assert_eq!(outcome.status, 1);
    assert!(outcome.err.contains("0 of 4 ranks reported"), "{outcome:?}");
    assert!(outcome.err.contains("a report of rank 2 is lost"), "{outcome:?}");
    assert_eq!(read_json(&folder.path().join("s")), json!({"version": 1, "ranks": []}));
    assert_eq!(read_json(&folder.path().join("t")), json!({"traceEvents": []}));
}

#[test]
fn an_interrupt_asks_for_reports_on_every_host_and_gives_up_on_a_rank_that_never_answers() {
    as_rank(|job| {
        let mut socket = job.open_reports().unwrap().unwrap();
        println!("ready");
        socket.read_to_end(&mut Vec::new()).unwrap();
        if job.rank() != 1 {
            writeln!(socket, "stats {{\"rank\":{}}}", job.rank()).unwrap();
            drop(socket);
        }
        loop {
            std::thread::park();
        }
    });
    let (site, folder) =
        (Site::cluster().unwrap_or_else(Site::local), tempfile::tempdir().unwrap());
    let job = Job::start(site.this_test(&["--stats-json", "s"]).current_dir(&folder));
    until("the ranks", || job.out().matches("ready").count() == 4);
    job.signal_group(Signal::TERM);
    let outcome = job.finish();
    assert!(outcome.status == 143 && outcome.err.contains("3 of 4 ranks reported"), "{outcome:?}");
    assert_eq!(
        read_json(&folder.path().join("s"))["ranks"],
        json!([{"rank": 0}, {"rank": 2}, {"rank": 3}])
    );
}

#[test]
fn a_timeout_says_what_each_rank_is_waiting_for() {
    as_rank(|job| {
        job.report_wait("flush of window 1");
        match job.rank() {
            0 => job.report_wait("lock of rank 1, held by rank 2"),
            1 => job.report_wait(""),
            2 => job.fence().unwrap(),
            _ => return,
        }
        loop {
            std::thread::park();
        }
    });
    let site = Site::cluster().unwrap_or_else(Site::local);
    let (first, last) = (&site.first, &site.last);
    let expected = format!(
        "rank 0 on {first} is waiting: lock of rank 1, held by rank 2\n\
         farside: rank 1 on {first} is not waiting in Farside\n\
         farside: rank 2 on {last} is waiting for the others at the launcher's fence\n\
         farside: rank 3 on {last} has exited\n\
         farside: the job was ended after 8 s (--timeout)"
    );
    run(&mut site.this_test(&["--timeout", "8"])).assert_failed(124, &expected);
}
