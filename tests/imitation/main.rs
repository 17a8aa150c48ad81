//! Farside on imitated RDMA NICs, and the imitation itself. See `docs/imitation.md`.
//!
//! The programs are in `c/`, and each opens with what it checks.

#[path = "../mpi/harness.rs"]
#[expect(dead_code, reason = "the MPI tests use the rest of it")]
mod harness;
#[path = "../support/mod.rs"]
pub mod support;

mod behaviour;
mod costs;
mod model;

use std::ffi::OsStr;
use std::process::Command;

use support::{Imitation, Placement};

/// The command that runs `program` as one rank on each of two hosts, unless the test must skip.
fn job(imitation: &Imitation, rails: u32, program: impl AsRef<OsStr>) -> Option<Command> {
    let mut command = Placement { hosts: vec![1, 1], rails }.command("run")?;
    imitation.around(command.args(["--timeout", "120"]).arg(program))
}
