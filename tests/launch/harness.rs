//! Starts jobs, and checks after each one that it has left no process behind.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use farside_fabric::bootstrap::{self, Bootstrap};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::support::require;

pub const FARSIDE: &str = env!("CARGO_BIN_EXE_farside");
const TESTBED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/testbed");

/// Lets a shell script play a rank. `linger` starts processes that only SIGKILL ends.
const PRELUDE: &str = r#"
ask() { echo "cmd=$*" >&$PMI_FD; read -r answer <&$PMI_FD; }
initialise() { ask init pmi_version=1 pmi_subversion=1; }
fence() { ask barrier_in; }
finalise() { ask finalize; }
linger() { (trap '' INT TERM HUP QUIT; sleep 1000 & setsid sleep 1000 &); }
on() { [ $PMI_RANK = $1 ]; }
"#;

/// Where a test's job of four ranks runs.
pub struct Site {
    options: Vec<String>,
    /// The hosts of ranks 0 and 3.
    pub first: String,
    pub last: String,
    cluster: Option<Child>,
}

impl Site {
    pub fn local() -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self { options: Vec::new(), first: host.clone(), last: host, cluster: None }
    }

    /// Two hosts, which live on after a job so that what it leaves can be seen.
    pub fn cluster() -> Option<Self> {
        let mut cluster = Command::new(format!("{TESTBED}/with-hosts"))
            .args(["--rails", "2", "--", "sh", "-c", "echo $TESTBED; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let folder = BufReader::new(cluster.stdout.take().unwrap()).lines().next();
        let id = cluster.id();
        let (first, last) = ("host1".into(), "host2".into());
        let mut site = Self { options: Vec::new(), first, last, cluster: Some(cluster) };
        if !require(folder.is_some(), "root, iproute2 and util-linux to make hosts") {
            return None;
        }
        let unshare = Command::new("pgrep").args(["-P", &id.to_string()]).output().unwrap().stdout;
        let login = format!("/proc/{}/ns", str::from_utf8(&unshare).unwrap().trim());
        let rsh = format!(
            "nsenter --pid={login}/pid_for_children --mount={login}/mnt env TESTBED={} '{TESTBED}/rsh'",
            folder?.unwrap()
        );
        site.options = ["--rsh", &rsh].map(String::from).into();
        Some(site)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        [Self::local()].into_iter().chain(Self::cluster())
    }

    /// `farside run` with a way to reach the site's hosts, but no ranks yet.
    pub fn bare(&self) -> Command {
        let mut command = Command::new(FARSIDE);
        command.arg("run").args(&self.options).stdin(Stdio::null());
        let batch = "SLURM_JOB_ID SLURM_JOB_NODELIST LSB_MCPU_HOSTS LSB_DJOB_HOSTFILE LSB_HOSTS \
                     PE_HOSTFILE PBS_NODEFILE";
        batch.split(' ').for_each(|name| _ = command.env_remove(name));
        command
    }

    pub fn command(&self, options: &[&str]) -> Command {
        let mut command = self.bare();
        command.args(["--hosts", &format!("{}:2,{}:2", self.first, self.last)]).args(options);
        command
    }

    /// A job whose ranks run a shell script.
    pub fn script(&self, options: &[&str], script: &str) -> Command {
        let mut command = self.command(options);
        command.args(["bash", "-c", &format!("{PRELUDE}{script}"), "rank"]);
        command
    }

    /// A job whose ranks run the calling test again, as far as [`as_rank`].
    pub fn this_test(&self, options: &[&str]) -> Command {
        let mut command = self.command(options);
        command.arg(env::current_exe().unwrap());
        command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
        command
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if let Some(cluster) = &mut self.cluster {
            cluster.wait().unwrap();
        }
    }
}

/// `farside run` with a remote shell that runs `before`, and then the command on this host.
pub fn with_shell(before: &str) -> Command {
    let mut command = Site::local().bare();
    command.arg("--rsh").arg(format!("sh -c '{before}; exec sh -c \"$1\"'"));
    command
}

pub const WHERE: [&str; 3] =
    ["sh", "-c", "echo $PMI_RANK $FARSIDE_JOB_HOST $FARSIDE_JOB_LOCAL_RANK"];

/// In a rank of [`Site::this_test`], runs `body` and exits. Elsewhere it does nothing.
pub fn as_rank(body: impl FnOnce(&mut dyn Bootstrap)) {
    as_program(|| {
        let mut job = bootstrap::detect().unwrap();
        body(&mut *job);
        job.finalize().unwrap();
    });
}

/// The same for a `main` that joins the job by itself.
pub fn as_program(main: impl FnOnce()) {
    if env::var_os("LAUNCH_TEST_MARK").is_some() {
        main();
        std::process::exit(0);
    }
}

/// A launcher whose output goes to files.
pub struct Job {
    pub launcher: Child,
    out: File,
    err: File,
    /// A variable that every process of the job inherits.
    mark: String,
}

#[derive(Debug)]
pub struct Outcome {
    /// The exit status, or the negative number of the signal that killed the launcher.
    pub status: i32,
    pub out: String,
    pub err: String,
}

pub fn run(command: &mut Command) -> Outcome {
    Job::start(command).finish()
}

impl Job {
    pub fn start(command: &mut Command) -> Self {
        Self::start_with(command, None)
    }

    pub fn start_with(command: &mut Command, stdout: Option<Stdio>) -> Self {
        let log = || {
            let mut options = tempfile::Builder::new();
            let file = options.append(true).tempfile().unwrap();
            (file.reopen().unwrap(), Stdio::from(file.into_file()))
        };
        let ((out, to_out), (err, to_err)) = (log(), log());
        let mark = fastrand::u128(..).to_string();
        command.env("LAUNCH_TEST_MARK", &mark).process_group(0);
        let launcher = command.stdout(stdout.unwrap_or(to_out)).stderr(to_err).spawn().unwrap();
        // The command holds this process's copies of the descriptors.
        command.stdout(Stdio::null());
        Self { launcher, out, err, mark }
    }

    pub fn out(&self) -> String {
        contents(&self.out)
    }

    pub fn await_lines(&self, count: usize) {
        until("output", || self.out().lines().count() >= count);
    }

    pub fn type_in(&mut self, text: &str) {
        self.launcher.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.launcher), signal).unwrap();
    }

    /// Signals the launcher and its remote shells, as a terminal does.
    pub fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.launcher), signal).unwrap();
    }

    /// The job's processes on every host, each with the variables that it was given.
    pub fn processes(&self) -> Vec<(Pid, String)> {
        let process = |entry: fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            let variables = fs::read(entry.path().join("environ")).ok()?;
            let variables = String::from_utf8_lossy(&variables).into_owned();
            variables.contains(&self.mark).then_some((pid, variables))
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(process).collect()
    }

    /// Some process of `rank`. One that is in the middle of an `exec` has no variables, and is missed.
    pub fn process_of(&self, rank: u32) -> Option<Pid> {
        let variable = format!("PMI_RANK={rank}\0");
        let mut processes = self.processes().into_iter();
        processes.find(|(_, variables)| variables.contains(&variable)).map(|(pid, _)| pid)
    }

    pub fn await_process_of(&self, rank: u32) -> Pid {
        let mut found = None;
        until("a process of the rank", || {
            found = self.process_of(rank);
            found.is_some()
        });
        found.unwrap()
    }

    /// The agent that started `rank`, which must be a single process.
    pub fn agent_of(&self, rank: u32) -> Pid {
        let pid = self.await_process_of(rank).as_raw_pid();
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap();
        Pid::from_raw(parent.trim().parse().unwrap()).unwrap()
    }

    pub fn await_launcher(&mut self) {
        until("the launcher to end", || self.launcher.try_wait().unwrap().is_some());
    }

    pub fn finish(mut self) -> Outcome {
        self.await_launcher();
        until("every process of the job to end", || self.processes().is_empty());
        let status = self.launcher.wait().unwrap();
        let status = status.code().unwrap_or_else(|| -status.signal().unwrap());
        Outcome { status, out: self.out(), err: contents(&self.err) }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for (pid, _) in self.processes() {
            let _ = kill_process(pid, Signal::KILL);
        }
        self.launcher.wait().unwrap();
    }
}

impl Outcome {
    /// The lines of a job that must have succeeded without a word, in sorted order.
    #[track_caller]
    pub fn lines(&self) -> Vec<&str> {
        assert_eq!((self.status, &*self.err), (0, ""));
        sorted(&self.out)
    }

    /// Asserts that the launcher said exactly one line.
    #[track_caller]
    pub fn assert_failed(&self, status: i32, message: &str) {
        assert_eq!((self.status, &*self.err), (status, &*format!("farside: {message}\n")));
    }
}

pub fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[track_caller]
pub fn until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(120), "waited in vain for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

fn contents(mut file: &File) -> String {
    let mut text = String::new();
    file.rewind().unwrap();
    file.read_to_string(&mut text).unwrap();
    text
}
