//! Failures and signals. The harness checks that no process outlives the job.

use std::process::{Command, Stdio};

use farside_fabric::bootstrap::Abort;
use rustix::process::Signal;

use crate::harness::{FARSIDE, Job, Site, as_rank, run, sorted};

#[test]
fn the_first_failure_ends_the_job_and_is_named_in_one_line() {
    for site in Site::all() {
        for (failure, status, cause) in [
            ("initialise; fence; kill -KILL $$", 137, "was killed by SIGKILL"),
            ("initialise; fence; exit 7", 7, "exited with status 7 without finalising"),
            ("initialise; fence; exit 0", 1, "exited without finalising"),
            ("exit 0", 1, "exited before initialising"),
            (
                "initialise; echo hello >&$PMI_FD",
                1,
                "broke the PMI protocol: `hello\\n` is not a PMI message",
            ),
            ("ask spawn", 1, "broke the PMI protocol: `cmd=spawn` is not supported"),
            (
                "printf %070000d 0 >&$PMI_FD",
                1,
                "broke the PMI protocol: a line has more than 65536 bytes",
            ),
        ] {
            let script =
                format!("if on 3; then {failure}; else initialise; fence; fi; exec sleep 1000");
            let message = format!("rank 3 on {} {cause}", site.last);
            run(&mut site.script(&[], &script)).assert_failed(status, &message);
        }
    }
}

#[test]
fn ranks_that_are_deaf_or_stopped_do_not_outlive_a_failure() {
    let script = "trap '' TERM; linger; initialise; fence; on 3 && echo last words && exit 5; kill -STOP $$; sleep 1000";
    for site in Site::all() {
        let outcome = run(&mut site.script(&[], script));
        let message = format!("rank 3 on {} exited with status 5 without finalising", site.last);
        outcome.assert_failed(5, &message);
        assert_eq!(outcome.out, "last words\n");
    }
}

#[test]
fn a_plain_program_that_fails_ends_the_job() {
    for site in Site::all() {
        let message = format!("rank 3 on {} exited with status 4", site.last);
        run(&mut site.script(&[], "on 3 && exit 4; exec sleep 1000")).assert_failed(4, &message);
    }
}

#[test]
fn a_rank_that_fails_after_finalising_lets_the_others_finish() {
    let script = "initialise; fence; finalise; on 3 && exit 2; sleep 0.3; echo saved";
    for site in Site::all() {
        let outcome = run(&mut site.script(&[], script));
        outcome.assert_failed(2, &format!("rank 3 on {} exited with status 2", site.last));
        assert_eq!(sorted(&outcome.out), ["saved"; 3]);
    }
}

#[test]
fn an_abort_gives_its_status_and_reason() {
    as_rank(|job| {
        if job.rank() == 3 {
            job.abort(Abort { status: 42, reason: "the mesh has\nno cells", stack: "" });
            std::process::exit(1);
        }
        job.fence().unwrap();
    });
    for site in Site::all() {
        let message = format!(
            "rank 3 on {} aborted the job with status 42: the mesh has no cells",
            site.last
        );
        run(&mut site.this_test(&[])).assert_failed(42, &message);
    }
}

#[test]
fn a_program_that_cannot_be_started_is_named() {
    for site in Site::all() {
        for (program, status, why) in [
            ("./absent", 127, "No such file or directory"),
            ("/dev/null", 126, "Permission denied"),
        ] {
            let mut command = site.command(&["-n", "3", "sleep", "1000", ":", "-n", "1", program]);
            let message = format!("cannot start {program} as rank 3 on {}: {why}", site.last);
            run(&mut command).assert_failed(status, &message);
        }
    }
}

#[test]
fn a_job_that_succeeds_leaves_no_daemon() {
    for site in Site::all() {
        assert_eq!(run(&mut site.script(&[], "linger; echo done")).lines(), ["done"; 4]);
    }
}

#[test]
fn a_killed_launcher_leaves_no_process() {
    for site in Site::all() {
        for kill in [Job::signal, Job::signal_group] {
            let job = Job::start(&mut site.script(&[], "linger; echo up; sleep 1000"));
            job.await_lines(4);
            job.await_process_of(3);
            kill(&job, Signal::KILL);
            assert_eq!(job.finish().status, -9);
        }
    }
}

#[test]
fn ctrl_c_and_sigterm_reach_the_ranks_and_end_the_job() {
    let script = "trap 'echo INT' INT; trap 'echo TERM' TERM; linger; echo up; while :; do sleep 1000 & wait; done";
    for site in Site::all() {
        for (kill, signal, name) in [
            (Job::signal_group as fn(&Job, Signal), Signal::INT, "INT"),
            (Job::signal, Signal::TERM, "TERM"),
            (Job::signal_group, Signal::TERM, "TERM"),
        ] {
            let job = Job::start(&mut site.script(&[], script));
            job.await_lines(4);
            kill(&job, signal);
            let outcome = job.finish();
            outcome
                .assert_failed(128 + signal.as_raw(), &format!("the job was ended by SIG{name}"));
            assert_eq!(sorted(&outcome.out)[..4], [name; 4]);
        }
    }
}

#[test]
fn a_user_signal_is_passed_on_and_ends_nothing() {
    // The signal may come before the shell waits, so the trap itself ends the wait.
    let script =
        "trap 'echo got; kill $!; exit 0' USR1; (trap '' USR1; echo up; exec sleep 1000) & wait";
    for site in Site::all() {
        let job = Job::start(&mut site.script(&[], script));
        job.await_lines(4);
        job.signal_group(Signal::USR1);
        assert_eq!(job.finish().lines(), [["got"; 4], ["up"; 4]].concat());
    }
}

#[test]
fn a_job_under_nohup_survives_a_hangup() {
    let mut command = Command::new("nohup");
    command.args([FARSIDE, "run", "-H", "localhost", "sh", "-c", "echo up; head -n 1"]);
    let mut job = Job::start(command.stdin(Stdio::piped()));
    job.await_lines(1);
    job.signal_group(Signal::HUP);
    job.type_in("alive\n");
    assert_eq!(job.finish().lines(), ["alive", "up"]);
}
