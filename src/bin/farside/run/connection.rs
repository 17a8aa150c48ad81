//! The launcher's connection to the agent on one host.

use std::env;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::os;
use super::pipe::{CHUNK, Inbox, Interest, Outbox, Ready};
use super::placement::Host;
use super::protocol::{self, AGENT_FLAG, Event, GREETING, Order, VERSION};

/// The most that is shown of what a remote shell says by itself.
const MAX_REMARKS: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Connecting,
    Running,
    /// The agent has said that no process of the job is left.
    Done,
    Closed,
}

pub struct Connection {
    pub phase: Phase,
    /// For how long the launcher has listened in vain.
    pub silence: Duration,
    pub orders: Outbox,
    events: Inbox,
    errors: Inbox,
    child: Child,
    /// What the child is called in messages.
    carrier: String,
    /// What the remote shell has said. It is held back until the agent has started, since it may
    /// turn out to be the cause of a failure.
    remarks: Vec<u8>,
    remarks_room: usize,
}

impl Connection {
    pub fn open(host: &Host, rsh: Option<&str>) -> Result<Self> {
        let mut command = agent_command(host, rsh)?;
        let program = Path::new(command.get_program()).to_owned();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|error| {
            let why = os::describe(&error);
            anyhow!("cannot reach {}: cannot run {}: {why}", host.name, program.display())
        })?;
        let carrier = match program.file_name() {
            Some(name) if !host.local => name.display().to_string(),
            _ => "its agent".into(),
        };
        Ok(Self {
            phase: Phase::Connecting,
            silence: Duration::ZERO,
            orders: Outbox::new(child.stdin.take().expect("it is piped"))?,
            events: Inbox::new(child.stdout.take().expect("it is piped"))?,
            errors: Inbox::new(child.stderr.take().expect("it is piped"))?,
            child,
            carrier,
            remarks: Vec::new(),
            remarks_room: MAX_REMARKS,
        })
    }

    pub fn send(&mut self, order: &Order) {
        protocol::send(&mut self.orders, order);
    }

    pub fn watch<'a>(&'a self, interest: &mut Interest<'a>) {
        interest.inbox(&self.events);
        interest.inbox(&self.errors);
        interest.outbox(&self.orders);
    }

    pub fn read(&mut self, ready: &Ready) {
        if self.events.fill(ready) {
            self.silence = Duration::ZERO;
        }
        self.errors.fill(ready);
        self.collect_errors();
    }

    /// If the child has ended, reads its last words and returns its status.
    pub fn reap(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().ok()??;
        self.events.drain();
        self.errors.drain();
        self.errors.close();
        self.collect_errors();
        Some(status)
    }

    pub fn next_event(&mut self) -> Result<Option<Event>> {
        while self.phase == Phase::Connecting {
            let Some(line) = self.events.take_line() else {
                ensure!(self.events.bytes().len() < CHUNK, "the login shell prints without end");
                return Ok(None);
            };
            let line = String::from_utf8_lossy(line).into_owned();
            if let Some(version) = line.strip_prefix(GREETING) {
                let version = version.trim_end_matches('\n');
                ensure!(version == VERSION, "it runs Farside {version:?}, not {VERSION:?}");
                self.phase = Phase::Running;
            } else if !line.trim().is_empty() {
                self.remark(line.as_bytes());
            }
        }
        match self.phase {
            Phase::Running => {
                protocol::receive(&mut self.events).context("its messages are garbled")
            }
            _ => Ok(None),
        }
    }

    /// What the remote shell has said that can be shown now.
    pub fn take_remarks(&mut self) -> Vec<u8> {
        match self.phase {
            Phase::Connecting => Vec::new(),
            _ => std::mem::take(&mut self.remarks),
        }
    }

    /// How the child ended, with its last line, and the status that the job takes from it.
    pub fn explain(&mut self, status: ExitStatus) -> (u8, String) {
        let (status, ending) = match (status.code(), status.signal().unwrap_or(0)) {
            (Some(code), _) => ((code as u8).max(1), format!("exited with status {code}")),
            (None, signal) => (1, format!("was killed by {}", os::signal_name(signal))),
        };
        let said = self.remarks.trim_ascii_end();
        let start = said.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        let last = String::from_utf8_lossy(&said[start..]).into_owned();
        self.remarks.truncate(start);
        let colon = if last.is_empty() { "" } else { ": " };
        (status, format!("{} {ending}{colon}{last}", self.carrier))
    }

    /// Hangs up, which makes a living agent kill its ranks.
    pub fn close(&mut self) {
        self.phase = Phase::Closed;
        self.orders.close();
        self.events.close();
        self.errors.close();
        if let Ok(None) = self.child.try_wait() {
            for signal in [Signal::TERM, Signal::CONT] {
                let _ = kill_process(Pid::from_child(&self.child), signal);
            }
        }
    }

    fn collect_errors(&mut self) {
        while let Some(line) = self.errors.take_line().map(<[u8]>::to_vec) {
            self.remark(&line);
        }
        let rest = self.errors.bytes().len();
        if rest >= CHUNK || !self.errors.is_open() {
            let rest = self.errors.take(rest).to_vec();
            self.remark(&rest);
        }
    }

    fn remark(&mut self, text: &[u8]) {
        let kept = text.len().min(self.remarks_room);
        self.remarks.extend(&text[..kept]);
        self.remarks_room -= kept;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
    }
}

/// The command that starts this same binary, at this same path, as the agent on `host`.
fn agent_command(host: &Host, rsh: Option<&str>) -> Result<Command> {
    let farside = os::this_program()?;
    if host.local {
        let mut command = Command::new(farside);
        command.arg(AGENT_FLAG);
        return Ok(command);
    }
    if rsh.is_none() && env::var_os("SLURM_JOB_ID").is_some() {
        let mut command = Command::new("srun");
        command
            .args(["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--whole", "--overlap"])
            .args(["--mpi=none", "--cpu-bind=none", "--nodelist", &host.name])
            .args([farside.as_os_str(), AGENT_FLAG.as_ref()])
            // srun takes Ctrl-C for itself even if told to ignore it.
            .process_group(0);
        return Ok(command);
    }
    let words = match rsh.unwrap_or("ssh -T") {
        path if Path::new(path).is_file() => Some(vec![path.to_owned()]),
        line => shlex::split(line),
    };
    let (program, options) = (words.as_deref().and_then(<[_]>::split_first))
        .with_context(|| format!("--rsh `{}` is not a command", rsh.unwrap_or_default()))?;
    let farside = farside.to_str().context("the path of this program is not UTF-8")?;
    let mut command = Command::new(program);
    command.args(options).arg(&host.name);
    command.arg(format!("exec {} {AGENT_FLAG}", shlex::try_quote(farside)?));
    os::prepare_remote_shell(&mut command);
    Ok(command)
}
