//! `farside run` inside a Slurm allocation, with a stand-in for `srun`.

use std::process::{Command, Stdio};
use std::{env, fs};

use rustix::process::{Signal, kill_process};
use tempfile::TempDir;

use crate::harness::{Job, Site, run};

struct Allocation(TempDir);

impl Allocation {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// `farside run` on a login node, in an allocation of `nodes`.
    fn command(&self, nodes: &str) -> Command {
        let path = format!("{}/tests/launch:{}", env!("CARGO_MANIFEST_DIR"), env!("PATH"));
        let mut command = Site::local().bare();
        command.envs([("SLURM_JOB_ID", "7"), ("SLURM_JOB_NODELIST", nodes), ("PATH", &path)]);
        command.env("FAKE_SRUN", self.0.path()).env_remove("SLURMD_NODENAME");
        command.env_remove("SLURM_TASKS_PER_NODE");
        command
    }

    /// The nodes of each step that was started.
    fn steps(&self) -> Vec<String> {
        let calls = fs::read_to_string(self.0.path().join("calls")).unwrap_or_default();
        let lists = calls.split_whitespace().filter_map(|word| word.strip_prefix("--nodelist="));
        lists.map(String::from).collect()
    }
}

#[test]
fn all_ranks_are_in_one_step_and_have_its_network() {
    let allocation = Allocation::new();
    let mut command = allocation.command("n[1-3]");
    // The launcher is in a step of its own on n2, as the shell of `salloc` may be.
    command.envs([("SLURMD_NODENAME", "n2"), ("SLINGSHOT_VNIS", "old"), ("SLURM_LABELIO", "1")]);
    let script = "echo $PMI_RANK $SLURMD_NODENAME ${SLURM_STEP_NUM_TASKS-none} $SLINGSHOT_VNIS";
    let outcome = run(command.args(["--hosts", "n3:2,localhost,n1", "sh", "-c", script]));
    assert_eq!(allocation.steps(), ["n3,n2,n1"]);
    let (places, networks): (Vec<_>, Vec<_>) =
        outcome.lines().iter().map(|line| line.rsplit_once(' ').unwrap()).unzip();
    assert_eq!(places, ["0 n3 none", "1 n3 none", "2 n2 none", "3 n1 none"]);
    assert!(networks.iter().all(|it| it.starts_with("step") && *it == networks[0]), "{outcome:?}");
}

#[test]
fn a_login_node_stays_out_of_the_step_and_needs_none_alone() {
    let allocation = Allocation::new();
    for (hosts, ranks) in [("localhost", 1), ("localhost,n1,n2", 3)] {
        let outcome = run(allocation.command("n[1-2]").args(["--hosts", hosts, "echo", "up"]));
        assert_eq!(outcome.lines(), vec!["up"; ranks]);
    }
    assert_eq!(allocation.steps(), ["n1,n2"]);
}

#[test]
fn shared_streams_carry_each_hosts_bytes_intact() {
    let allocation = Allocation::new();
    // More than a host may have on its way, in lines that are longer than Slurm's.
    let script =
        r#"[ $PMI_RANK != 0 ] || cat; yes "$PMI_RANK@1 \\$(printf %3000s)." | head -n 200"#;
    let mut command = allocation.command("n[1-3]");
    let mut job = Job::start(command.args(["bash", "-c", script]).stdin(Stdio::piped()));
    job.type_in("@0 typed\n");
    drop(job.launcher.stdin.take());
    let lines = (0..3).flat_map(|rank| vec![format!("{rank}@1 \\{:3000}.", ""); 200]);
    let expected: Vec<_> = lines.chain(["@0 typed".into()]).collect();
    assert!(job.finish().lines() == expected);
}

#[test]
fn input_flows_after_the_other_hosts_are_done() {
    let allocation = Allocation::new();
    let mut command = allocation.command("a,b");
    let mut job = Job::start(command.args(["sh", "-c", "echo up; cat"]).stdin(Stdio::piped()));
    for lines in 2..30 {
        job.await_lines(lines);
        job.type_in("up\n");
    }
    drop(job.launcher.stdin.take());
    assert_eq!(job.finish().lines(), ["up"; 30]);
}

#[test]
fn a_failure_in_the_step_names_its_host() {
    let allocation = Allocation::new();
    let launch = |nodes| run(allocation.command(nodes).args(["sleep", "1000"]));
    launch("a,down,z")
        .assert_failed(1, "cannot reach down: srun says of its agent: Exited with exit code 2");
    let why = "srun exited with status 1: srun: error: Unable to create step for job 7: \
               Requested node configuration is not available";
    launch("a,alien").assert_failed(1, &format!("cannot reach a and 1 more: {why}"));

    let mut command = allocation.command("a,b");
    let job = Job::start(command.args(["sh", "-c", "echo up; exec sleep 1000"]));
    job.await_lines(2);
    kill_process(job.agent_of(1), Signal::KILL).unwrap();
    let outcome = job.finish();
    let cause = "farside: lost b: srun says of its agent: Exited with exit code 137";
    assert_eq!((outcome.status, outcome.err.lines().last()), (1, Some(cause)));
}

#[test]
fn a_killed_launcher_leaves_nothing_of_the_step() {
    let allocation = Allocation::new();
    let mut command = allocation.command("a,b");
    let job = Job::start(command.args(["sh", "-c", "setsid sleep 1000 & echo up; wait"]));
    job.await_lines(2);
    job.signal(Signal::KILL);
    assert_eq!(job.finish().status, -9);
}
