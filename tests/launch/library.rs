//! The launcher with ranks that use the whole library.

use std::collections::BTreeSet;

use farside::{Active, Passive, Window};
use rustix::process::{Signal, kill_process};
use serde_json::Value;

use crate::harness::{Job, Site, as_program, run, until};

#[test]
fn a_rank_that_is_killed_under_traffic_is_the_cause_whoever_notices_first() {
    as_program(|| {
        farside::run(|world| {
            let window = Window::<u8, Passive>::allocate(world, 4096)?;
            let data = [7; 4096];
            let round = || window.lock_shared(3, |epoch| epoch.put(&data, (3, 0)));
            round()?;
            println!("under way");
            loop {
                round()?;
            }
        })
    });
    for site in Site::all() {
        let job = Job::start(&mut site.this_test(&[]));
        until("traffic", || job.out().matches("under way").count() == 4);
        kill_process(job.await_process_of(3), Signal::KILL).unwrap();
        let outcome = job.finish();
        let cause = format!("farside: rank 3 on {} was killed by SIGKILL", site.last);
        assert_eq!((outcome.status, outcome.err.lines().last()), (137, Some(&*cause)));
    }
}

#[test]
fn a_timeout_names_the_call_and_the_holder_of_the_lock() {
    as_program(|| {
        farside::run(|world| {
            let window = Window::<u8, Passive>::allocate(world, 1)?;
            if world.rank() == 2 {
                window.lock_exclusive(0, |epoch| {
                    epoch.put(&[1], (0, 0))?;
                    epoch.flush(0)?;
                    world.barrier()?;
                    loop {
                        std::thread::park();
                    }
                })?
            }
            world.barrier()?;
            if world.rank() != 0 {
                window.lock_exclusive(0, |epoch| epoch.put(&[2], (0, 0)))?;
            }
            Ok(world.barrier()?)
        })
    });
    let site = Site::cluster().unwrap_or_else(Site::local);
    let outcome = run(&mut site.this_test(&["--timeout", "10"]));
    assert_eq!(outcome.status, 124);
    let said = |rank| {
        let start = format!("farside: rank {rank} on ");
        outcome.err.lines().find(|line| line.starts_with(&start)).unwrap()
    };
    assert!(said(0).contains("barrier"), "{outcome:?}");
    assert!(said(2).ends_with("is not waiting in Farside"), "{outcome:?}");
    for waiter in [1, 3] {
        assert!(said(waiter).contains("lock") && said(waiter).contains("rank 2"), "{outcome:?}");
    }
}

#[test]
fn a_trace_has_spans_of_every_rank() {
    as_program(|| {
        farside::run(|world| {
            let mut window = Window::<u8, Active>::allocate(world, 1)?;
            Ok(window.fence(|epoch| epoch.put(&[1], ((world.rank() + 2) % 4, 0)))?)
        })
    });
    for site in Site::all() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let outcome = run(&mut site.this_test(&["--trace", file.path().to_str().unwrap()]));
        assert_eq!((outcome.status, &*outcome.err), (0, ""));
        let trace: Value = serde_json::from_reader(file).unwrap();
        let events = trace["traceEvents"].as_array().unwrap().iter();
        let spans = events.filter(|event| event["ph"] == "X" && event["dur"].is_number());
        let ranks: BTreeSet<_> = spans.map(|span| span["pid"].as_u64().unwrap()).collect();
        assert_eq!(ranks, [0, 1, 2, 3].into());
    }
}
