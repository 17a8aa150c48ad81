//! Runs a closure as every rank of a job.
//!
//! The test starts its own binary again, with its own name as the filter. There it reaches the same
//! [`Job::run`], which now plays the ranks. So a test has one job, and does little before it.
//! A job that lasts `TEST_TIMEOUT` seconds (300) counts as hung.

use std::process::{self, Command, Output, Stdio};
use std::time::Duration;
use std::{env, panic, thread};

use farside::raw::sim;
use farside::raw::{Comm, Runtime, Simulation};

use super::placement::has_fabric;
use super::process::refuse_cross_memory;
use super::{Imitation, Placement, require, tuning};

/// Set in the processes that play the ranks.
const IN_JOB: &str = "TEST_IS_RANK";
const PASSED: &str = "[this rank passed]";

/// A job that a test can run.
#[derive(Clone, Debug)]
pub struct Job {
    placement: Placement,
    simulated: Option<sim::Config>,
    imitation: Option<Imitation>,
    settings: Vec<(&'static str, String)>,
    cross_memory: bool,
    patience: Duration,
}

impl Job {
    /// Processes under `farside run`: so many on each host.
    pub fn on_hosts(ranks: &[u32]) -> Self {
        Self {
            placement: Placement { hosts: ranks.to_vec(), rails: 1 },
            simulated: None,
            imitation: None,
            settings: Vec::new(),
            cross_memory: true,
            patience: Duration::from_secs(tuning("TEST_TIMEOUT").unwrap_or(300)),
        }
    }

    /// Threads of one process, with `sim` between their hosts.
    pub fn simulated(ranks: &[u32], config: sim::Config) -> Self {
        Self { simulated: Some(config), ..Self::on_hosts(ranks) }
    }

    /// Joins the hosts with this many networks.
    pub fn rails(mut self, rails: u32) -> Self {
        self.placement.rails = rails;
        self
    }

    /// Gives the hosts imitated RDMA NICs.
    pub fn imitating(mut self, imitation: Imitation) -> Self {
        self.imitation = Some(imitation);
        self
    }

    /// Sets an environment variable for every process.
    pub fn setting(mut self, name: &'static str, value: impl ToString) -> Self {
        self.settings.push((name, value.to_string()));
        self
    }

    /// Has the kernel refuse cross-memory access, as a container's default policy may.
    pub fn without_cross_memory(mut self) -> Self {
        self.cross_memory = false;
        self
    }

    /// Waits this much longer before it calls the job hung.
    pub fn lasting(mut self, time: Duration) -> Self {
        self.patience += time;
        self
    }

    /// Whether this process is one that plays ranks.
    pub fn is_running() -> bool {
        env::var_os(IN_JOB).is_some()
    }

    /// Calls `rank` on every rank, and fails if any of them panics or the job hangs.
    pub fn run(&self, rank: impl Fn(&Comm) + Sync) {
        let Some(output) = self.output(rank) else { return };
        let stdout = String::from_utf8_lossy(&output.stdout);
        let noise = ["", "running 1 test", PASSED];
        let lines: Vec<_> = stdout.lines().filter(|l| !noise.contains(l)).collect();
        for line in &lines[lines.len().saturating_sub(60)..] {
            println!("{line}");
        }
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        assert!(output.status.success(), "the job failed: {}", output.status);
        let ranks = self.placement.hosts.iter().sum::<u32>() as usize;
        assert_eq!(stdout.matches(PASSED).count(), ranks, "ranks that passed");
    }

    /// Calls `rank` on every rank, and returns how the job ended, unless the test must skip.
    pub fn output(&self, rank: impl Fn(&Comm) + Sync) -> Option<Output> {
        if Self::is_running() {
            self.play(&rank);
        }
        let mut command = self.command()?;
        let test = thread::current().name().map(str::to_owned).unwrap();
        command
            .args(["--exact", &test, "--nocapture", "--quiet"])
            .env(IN_JOB, "1")
            .envs(self.settings.iter().cloned())
            .stdin(Stdio::null());
        Some(command.output().expect("the job starts"))
    }

    fn command(&self) -> Option<Command> {
        let binary = env::current_exe().unwrap();
        if self.simulated.is_some() {
            return Some(Command::new(binary));
        }
        let mut command = self.placement.command("run")?;
        let fabric = self.settings.iter().find(|(name, _)| *name == "FARSIDE_FABRIC");
        let fabric = fabric.map_or("auto", |(_, value)| value);
        let is_local = self.placement.hosts.len() == 1;
        require(is_local || has_fabric(fabric), &format!("the fabric {fabric}")).then_some(())?;
        let seconds = self.patience.as_secs().to_string();
        command.args(["--timeout", &seconds]).arg(binary);
        match &self.imitation {
            Some(imitation) => imitation.around(&command),
            None => Some(command),
        }
    }

    fn play(&self, rank: &(dyn Fn(&Comm) + Sync)) -> ! {
        // A panic on any thread ends the process, so that no peer waits for that thread.
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            report(info);
            process::exit(101);
        }));
        if !self.cross_memory {
            refuse_cross_memory();
        }
        let play = |runtime: &Runtime| {
            rank(&Comm::world(runtime));
            println!("{PASSED}");
        };
        if let Some(config) = self.simulated {
            let patience = self.patience;
            thread::spawn(move || {
                thread::sleep(patience);
                panic!("the job still runs after {patience:?}");
            });
            let hosts = (0..).zip(&self.placement.hosts);
            let hosts = hosts.flat_map(|(host, &ranks)| (0..ranks).map(move |_| host));
            let mut simulation = Simulation::new(hosts.collect());
            simulation.rails = self.placement.rails;
            simulation.config = config;
            simulation.run(|runtime, _| play(&runtime));
        } else {
            let runtime = Runtime::start().unwrap();
            play(&runtime);
            runtime.finish().unwrap();
        }
        process::exit(0)
    }
}
