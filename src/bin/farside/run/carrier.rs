//! A child of the launcher that leads to agents: a remote shell, `srun`, or the local agent itself.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Signal, kill_process};

use super::allocation::SSH;
use super::os;
use super::pipe::{CHUNK, Inbox, Interest, Outbox, Ready};
use super::placement::Host;
use super::protocol::AGENT_FLAG;

/// The most that is shown of what a carrier says by itself.
const MAX_REMARKS: usize = 64 << 10;

pub struct Carrier {
    pub orders: Outbox,
    pub output: Inbox,
    errors: Inbox,
    child: Child,
    /// What the child is called in messages.
    name: String,
    /// What the child has said by itself.
    remarks: Vec<u8>,
    remarks_room: usize,
}

impl Carrier {
    pub fn start(mut command: Command, is_agent: bool) -> Result<Self> {
        let program = Path::new(command.get_program()).to_owned();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|error| {
            anyhow!("cannot run {}: {}", program.display(), os::describe(&error))
        })?;
        let name = match program.file_name() {
            Some(name) if !is_agent => name.display().to_string(),
            _ => "its agent".into(),
        };
        Ok(Self {
            orders: Outbox::new(child.stdin.take().expect("it is piped"))?,
            output: Inbox::new(child.stdout.take().expect("it is piped"))?,
            errors: Inbox::new(child.stderr.take().expect("it is piped"))?,
            child,
            name,
            remarks: Vec::new(),
            remarks_room: MAX_REMARKS,
        })
    }

    pub fn watch<'a>(&'a self, interest: &mut Interest<'a>) {
        interest.inbox(&self.output);
        interest.inbox(&self.errors);
        interest.outbox(&self.orders);
    }

    pub fn read(&mut self, ready: &Ready) {
        self.output.fill(ready);
        self.errors.fill(ready);
    }

    /// If the child has ended, reads its last words and returns its status.
    pub fn reap(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().ok()??;
        self.output.drain();
        self.errors.drain();
        self.errors.close();
        Some(status)
    }

    /// The next line of the child's standard error.
    pub fn next_error(&mut self) -> Option<Vec<u8>> {
        if let Some(line) = self.errors.take_line() {
            return Some(line.to_vec());
        }
        let rest = self.errors.bytes().len();
        let is_due = rest >= CHUNK || (rest > 0 && !self.errors.is_open());
        is_due.then(|| self.errors.take(rest).to_vec())
    }

    /// Keeps `text` to be shown.
    pub fn remark(&mut self, text: &[u8]) {
        let kept = text.len().min(self.remarks_room);
        self.remarks.extend(&text[..kept]);
        self.remarks_room -= kept;
    }

    pub fn take_remarks(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.remarks)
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
        (status, format!("{} {ending}{colon}{last}", self.name))
    }

    /// Hangs up, which makes living agents kill their ranks.
    pub fn close(&mut self) {
        self.orders.close();
        self.output.close();
        self.errors.close();
        if let Ok(None) = self.child.try_wait() {
            for signal in [Signal::TERM, os::ENDS_SHELL, Signal::CONT] {
                let _ = kill_process(Pid::from_child(&self.child), signal);
            }
        }
    }
}

impl Drop for Carrier {
    fn drop(&mut self) {
        self.close();
    }
}

/// The command that starts this same binary, at this same path, as the agent on `host` alone.
pub fn command(host: &Host, rsh: Option<&str>) -> Result<Command> {
    let farside = os::this_program()?;
    if host.local {
        let mut command = Command::new(farside);
        command.arg(AGENT_FLAG);
        return Ok(command);
    }
    let words = match rsh.unwrap_or(SSH) {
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
