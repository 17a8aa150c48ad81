//! What the launcher and an agent say to each other.
//!
//! An agent opens with [`GREETING`], which tells its words from those of the login shell. From
//! then on both sides send frames: a length, a message and a newline. The newline makes a
//! transport that buffers by lines, such as `srun`, pass the frame on at once.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::abi::Abi;
use super::pipe::{Inbox, Outbox};
use super::policy::Policy;

/// The argument that makes the `farside` binary an agent.
pub const AGENT_FLAG: &str = "--agent";

/// An agent's first line starts with this, and ends with [`VERSION`].
pub const GREETING: &str = "farside agent ";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// How long ranks have between being asked to stop and being killed.
pub const GRACE: Duration = Duration::from_millis(800);

/// How long a job that is being ended waits for more of its ranks' reports.
pub const REPORT_PATIENCE: Duration = Duration::from_secs(3);

const MAX_FRAME: usize = 1 << 30;

/// Keys and values of PMI.
pub type Pairs = Vec<(String, String)>;

/// From the launcher to an agent.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The seats are those of the agents that get this order: one, or all of a step.
    Start(Box<Setup>, Vec<Seat>),
    /// Bytes for rank 0, or none at the end. The next ones follow [`Event::InputTaken`].
    Input(Vec<u8>),
    /// This many bytes of that host's output have been written.
    Printed { host: usize, length: usize },
    /// Every rank has entered the fence, and this is what they put.
    Release(Pairs),
    /// Say what each rank is waiting for.
    Inquire,
    /// Pass this signal on.
    Signal(i32),
    /// Collect the reports, pass this signal on, and kill whatever is left after [`GRACE`].
    Stop(i32),
    /// The user has interrupted again, and will not wait long for reports.
    Hurry,
}

/// From an agent to the launcher.
#[derive(Serialize, Deserialize)]
pub enum Event {
    Alive,
    /// Whole lines, unless the stream ended, or a line is huge, a prompt or being redrawn.
    Output {
        rank: u32,
        stream: Stream,
        bytes: Vec<u8>,
    },
    InputTaken,
    /// A line for the launcher to print as its own.
    Note(String),
    /// A rank has initialised for this many times. A script may run several programs in turn.
    Initialised(u32),
    /// Every rank of this host has entered the fence, and this is what they put.
    Fence(Pairs),
    /// The next bytes from a rank's socket for reports.
    Report {
        rank: u32,
        bytes: Vec<u8>,
    },
    /// The answer to [`Order::Inquire`], as the rest of a sentence.
    Status {
        rank: u32,
        text: String,
    },
    Aborted {
        rank: u32,
        abort: Abort,
    },
    /// A debugger is attached to a rank, which may have stopped there before it aborts.
    Debugger {
        rank: u32,
        stop: Option<Abort>,
    },
    Exited(Exit),
    /// The agent cannot go on.
    Failed {
        status: u8,
        message: String,
    },
    /// No process of the job is left on this host.
    Done,
}

/// One agent's place in the job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Seat {
    /// Among the job's hosts.
    pub index: usize,
    pub host: String,
    /// The host's name for Slurm.
    pub node: String,
    pub ranks: Vec<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    /// The agent takes this and `ranks` from its [`Seat`].
    pub host: String,
    pub ranks: Vec<u32>,
    pub size: u32,
    /// The value of `PMI_process_mapping`, unless it is too long. Ranks then compare the names of their hosts.
    pub mapping: Option<String>,
    pub programs: Vec<Program>,
    pub abi: Abi,
    pub environment: Vec<(OsString, OsString)>,
    pub policy: Policy,
    pub report_bindings: bool,
    /// The kinds of report that the launcher wants, as PMI lists them.
    pub reports: String,
    pub heartbeat: Duration,
    /// Whether an unfinished line of rank 0 is shown once it has lain for a moment.
    pub prompts: bool,
}

impl Setup {
    /// The program that `rank` runs, and its number.
    pub fn program(&self, rank: u32) -> (usize, &Program) {
        let number = self.programs.partition_point(|program| program.ranks.end <= rank);
        (number, &self.programs[number])
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Program {
    pub ranks: Range<u32>,
    pub command: Vec<OsString>,
    pub directory: OsString,
    /// The folders in which it is looked for first.
    pub path: Vec<OsString>,
    /// The names of those of the launcher's variables that it gets, if not all.
    pub envlist: Option<String>,
    pub exports: Vec<(OsString, OsString)>,
}

impl Program {
    /// Farside's own settings always travel, since all ranks must agree on them.
    pub fn inherits(&self, name: &OsStr) -> bool {
        name.as_encoded_bytes().starts_with(b"FARSIDE_")
            || self.envlist.as_ref().is_none_or(|list| list.split(',').any(|it| name == it))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Out,
    Err,
}

/// Why a rank ends the job. See [`farside_fabric::bootstrap::Abort`].
#[derive(Default, Serialize, Deserialize)]
pub struct Abort {
    pub status: i32,
    pub reason: String,
    pub stack: String,
}

/// How a rank ended.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Exit {
    pub rank: u32,
    pub ending: Ending,
    /// How many times it had initialised.
    pub sessions: u32,
    /// Whether it had initialised and not yet finalised.
    pub in_session: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Status(u8),
    Signal(i32),
    /// The agent killed it.
    Stopped,
}

pub fn send(outbox: &mut Outbox, message: &impl Serialize) {
    outbox.push(&frame(message));
}

pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).expect("a vector has room");
    let length = (frame.len() - 4) as u32;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    frame.push(b'\n');
    frame
}

/// The next message, if all of it has arrived.
pub fn receive<T: DeserializeOwned>(inbox: &mut Inbox) -> Result<Option<T>> {
    let Some((length, rest)) = inbox.bytes().split_first_chunk() else {
        return Ok(None);
    };
    let length = u32::from_le_bytes(*length) as usize;
    ensure!(length < MAX_FRAME, "a frame claims {length} bytes");
    let Some([body @ .., end]) = rest.get(..=length) else {
        return Ok(None);
    };
    ensure!(*end == b'\n', "a frame does not end where it should");
    let message = postcard::from_bytes(body)?;
    inbox.take(4 + length + 1);
    Ok(Some(message))
}
