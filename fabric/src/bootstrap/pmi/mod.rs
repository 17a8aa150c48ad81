//! PMI-1, the line protocol between a rank and `farside run`, Hydra or Slurm.
//!
//! `farside run` adds three things. Its answer to `init` has a field `reports`, which lists the
//! kinds of [`Report`] that it wants. `cmd=report kind=K more=0|1 body=HEX` hands
//! it one piece of a report, and has no answer. `abort` takes a field `reason`, in hex.

mod client;
pub mod mapping;
mod message;

pub(super) use client::Client;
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
