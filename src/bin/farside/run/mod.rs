//! `farside run`: starts the ranks of a job, and sees it through to its end.
//!
//! The launcher starts one [`agent`] on each host, its own included, and talks to it through the
//! agent's standard input and output. An agent that reads end-of-file kills its ranks, so the job
//! cannot outlive the launcher. Neither event loop ever blocks on a descriptor.

mod abi;
mod agent;
mod allocation;
mod binding;
mod carrier;
mod connection;
mod deal;
mod debuggers;
mod habits;
mod hostfile;
mod job;
mod options;
pub mod os;
mod pipe;
mod placement;
mod policy;
mod preview;
mod printer;
mod protocol;
mod reports;
mod source;
mod stats;
mod step;
mod supervisor;
mod translate;
mod verdict;

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::process::ExitCode;

use anyhow::Result;

pub use allocation::Allocation;
pub use options::{Options, seconds};
pub use placement::Placement;
pub use translate::translate;

/// Runs a job, with the standard output of its ranks going to `stdout`.
///
/// An error means that no rank was started. A job that fails is explained on standard error.
pub fn launch(options: Options, stdout: OwnedFd) -> Result<ExitCode> {
    let job = job::Job::plan(&options)?;
    let reports = reports::Reports::create(&options)?;
    if !options.ignored.is_empty() {
        eprintln!("farside: ignoring options of another MPI: {}", options.ignored.join(", "));
    }
    supervisor::supervise(&job, &options, reports, stdout).map(ExitCode::from)
}

/// The program that `flag` stands for, if it is one with which the launcher starts this binary.
pub fn internal_role(flag: &OsStr) -> Option<fn() -> Result<ExitCode>> {
    match flag.to_str()? {
        protocol::AGENT_FLAG => Some(agent::alone),
        step::FLAG => Some(agent::in_step),
        preview::FLAG => Some(preview::main),
        _ => None,
    }
}
