//! Finding hosts, reaching them and losing them.

use std::fs;
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Signal, kill_process};

use crate::harness::{Job, Site, WHERE, run, with_shell};

#[test]
fn hosts_come_from_a_file_and_a_bad_line_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let launch = || run(with_shell(":").arg("--hostfile").arg(file.path()).args(WHERE));
    fs::write(&file, "\u{feff}# rack\r\nn[09-10]\r\n\r\nbig\tslots=2\r\nn09\r\n").unwrap();
    assert_eq!(launch().lines(), ["0 n09 0", "1 n09 1", "2 n10 0", "3 big 0", "4 big 1"]);

    fs::write(&file, "a\nb gpus=2\n").unwrap();
    let why = "line 2: `gpus=` is not supported in `b gpus=2`";
    launch().assert_failed(1, &format!("host file {}: {why}", file.path().display()));
}

#[test]
fn hosts_come_from_a_slurm_allocation() {
    let mut command = with_shell(":");
    command.envs([("SLURM_JOB_NODELIST", "n[1,3]"), ("SLURM_TASKS_PER_NODE", "2,1")]);
    assert_eq!(run(command.args(WHERE)).lines(), ["0 n1 0", "1 n1 1", "2 n3 0"]);
}

#[test]
fn hosts_start_in_parallel() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = with_shell("touch $0; until [ -e a -a -e b -a -e c ]; do sleep 0.01; done");
    command.args(["--hosts", "a,b,c", "--ppn", "2", "echo", "up"]).current_dir(&folder);
    assert_eq!(run(&mut command).lines(), ["up"; 6]);
}

#[test]
fn a_talkative_login_shell_does_no_harm() {
    let outcome = run(with_shell("printf Welcome").args(["--hosts", "a", "echo", "up"]));
    assert_eq!((outcome.status, &*outcome.out, &*outcome.err), (0, "up\n", "Welcome\n"));
}

#[test]
fn a_host_that_cannot_start_an_agent_is_named() {
    for (shell, status, message) in [
        ("echo no route >&2; exit 255", 255, "cannot reach b: sh exited with status 255: no route"),
        ("exit 0", 1, "cannot reach b: sh exited with status 0"),
        (
            "echo farside agent 0.0.1; exec cat >/dev/null",
            1,
            concat!(
                "cannot reach b: it runs Farside \"0.0.1\", not \"",
                env!("CARGO_PKG_VERSION"),
                "\""
            ),
        ),
    ] {
        let mut command = with_shell(&format!("if [ $0 = b ]; then {shell}; fi"));
        run(command.args(["--hosts", "a,b", "sleep", "1000"])).assert_failed(status, message);
    }
    let outcome = run(Site::local().bare().args(["--rsh", "/absent", "--hosts", "b", "true"]));
    outcome.assert_failed(1, "cannot reach b: cannot run /absent: No such file or directory");
}

#[test]
fn a_host_that_never_answers_is_named() {
    let mut command = with_shell("exec sleep 1000");
    command.args(["--hosts", "a", "true"]).env("FARSIDE_PEER_TIMEOUT", "0.2");
    run(&mut command)
        .assert_failed(1, "cannot reach a: no answer within 0.2 s (FARSIDE_PEER_TIMEOUT)");
}

#[test]
fn an_unknown_host_ends_the_ranks_on_the_others() {
    let Some(site) = Site::cluster() else { return };
    let outcome = run(site.bare().args(["--hosts", "host1,host9", "sleep", "1000"]));
    let why = "nsenter exited with status 255: rsh: could not resolve hostname host9";
    outcome.assert_failed(255, &format!("cannot reach host9: {why}"));
}

#[test]
fn a_working_folder_that_a_host_lacks_is_named() {
    let Some(site) = Site::cluster() else { return };
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let outcome = run(site.bare().args(["--hosts", "host2", "true"]).current_dir(&folder));
    let folder = folder.path().display();
    outcome.assert_failed(1, &format!("cannot enter {folder} on host2: No such file or directory"));
}

#[test]
fn a_host_whose_agent_dies_is_named() {
    for site in Site::all() {
        let job = Job::start(&mut site.script(&[], "echo up; exec sleep 1000"));
        job.await_lines(4);
        kill_process(job.agent_of(3), Signal::KILL).unwrap();
        let outcome = job.finish();
        assert_ne!(outcome.status, 0);
        assert!(outcome.err.starts_with(&format!("farside: lost {}: ", site.last)), "{outcome:?}");
    }
}

#[test]
fn a_host_that_falls_silent_is_named_and_cleans_up_when_it_wakes() {
    let Some(site) = Site::cluster() else { return };
    let mut job =
        Job::start(&mut site.script(&["-x", "FARSIDE_PEER_TIMEOUT=5"], "echo up; exec sleep 1000"));
    job.await_lines(4);
    let agent = job.agent_of(3);
    kill_process(agent, Signal::STOP).unwrap();
    job.await_launcher();
    // Its remote shell may have woken it already.
    let _ = kill_process(agent, Signal::CONT);
    job.finish().assert_failed(1, "lost host2: no answer within 5 s (FARSIDE_PEER_TIMEOUT)");
}

#[test]
fn neither_a_suspended_launcher_nor_a_silent_rank_counts_as_dead() {
    let site = Site::cluster().unwrap_or_else(Site::local);
    let script = "initialise; echo up; on 0 && read -r; fence; finalise";
    let mut command = site.script(&["-x", "FARSIDE_PEER_TIMEOUT=5"], script);
    let mut job = Job::start(command.stdin(Stdio::piped()));
    job.await_lines(4);
    // With its agents stopped too, the launcher wakes up to no heartbeat at all.
    let agents = [job.agent_of(0), job.agent_of(3)];
    job.signal_group(Signal::STOP);
    agents.iter().for_each(|&agent| kill_process(agent, Signal::STOP).unwrap());
    sleep(Duration::from_secs(6));
    job.signal(Signal::CONT);
    sleep(Duration::from_millis(100));
    agents.iter().for_each(|&agent| kill_process(agent, Signal::CONT).unwrap());
    job.signal_group(Signal::CONT);
    sleep(Duration::from_secs(6));
    job.type_in("\n");
    assert_eq!(job.finish().lines(), ["up"; 4]);
}

#[test]
fn a_dry_run_shows_each_ranks_host_and_nics_and_starts_nothing() {
    let Some(site) = Site::cluster() else { return };
    let outcome = run(&mut site.command(&["--dry-run", "--netmap", "rail1,rail0", "./absent"]));
    assert_eq!(outcome.status, 0, "{outcome:?}");
    let without_cpus = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [rank, host, _, nics] => format!("{rank} {host} {nics}"),
        _ => line.into(),
    };
    let expected =
        ["rank host NICs", "0 host1 rail1", "1 host1 rail0", "2 host2 rail1", "3 host2 rail0"];
    assert_eq!(outcome.out.lines().map(without_cpus).collect::<Vec<_>>(), expected);

    let outcome = run(&mut site.command(&["--dry-run", "--netmap", "ib9", "./absent"]));
    assert_eq!(outcome.status, 1);
    assert!(outcome.err.contains("ib9") && outcome.err.contains("rail1"), "{outcome:?}");
}
