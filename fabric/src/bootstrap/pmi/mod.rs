//! PMI-1, the line protocol between a rank and `farside run`, Hydra or Slurm.
//!
//! `farside run` adds these. Text is in hex, and only the first command has an answer.
//!
//! | What | Meaning |
//! | --- | --- |
//! | `reports=` in the answer to `init` | The kinds of [`Report`] that it wants |
//! | `cmd=open_reports` | The answer, `cmd=reports_opened`, carries a socket |
//! | `cmd=waiting what=` | What the rank waits for |
//! | `cmd=debugger` | The rank is traced. With the fields of `abort`, it stops there for that cause |
//! | `reason=` and `stack=` in `abort` | See [`Abort`](super::Abort) |
//!
//! A rank writes to that socket once: a line for each JSON object, behind the name of its kind and a space. Then it
//! shuts the socket down. It does so when it finalises or aborts, or when it reads the end of the stream.

mod client;
pub mod mapping;
mod message;

pub(super) use client::Client;
pub use client::is_taken;
pub use message::{MAX_LINE, Message, from_hex, to_hex};

use super::Report;

/// Every kind of report, with its name in the protocol.
const REPORTS: [(Report, &str); 3] =
    [(Report::Stats, "stats"), (Report::Trace, "trace"), (Report::Waiting, "waiting")];

/// The protocol's name for a kind of report.
pub fn report_name(kind: Report) -> &'static str {
    REPORTS[kind as usize].1
}

/// The kind of report that the protocol calls `name`.
pub fn report_named(name: &str) -> Option<Report> {
    let found = REPORTS.iter().find(|(_, known)| *known == name);
    found.map(|&(kind, _)| kind)
}
