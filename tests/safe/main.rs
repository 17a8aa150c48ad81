//! The safe API: its use on the simulated transport, its misuse, and the example programs.

#[path = "../support/mod.rs"]
pub mod support;

mod collectives;
mod comms;
mod compiler;
mod epochs;
mod files;
mod memory;
mod messages;
mod panics;
mod programs;
mod records;
mod stored;

use std::error::Error;

use farside::raw::Simulation;
use farside::{Comm, ErrorClass};

type Outcome = Result<(), Box<dyn Error>>;

/// Runs `test` on each rank of a job of one, of three on one host, and of five on two hosts.
fn in_jobs(test: impl Fn(&Comm) -> Outcome + Sync) {
    for hosts in [vec![0], vec![0; 3], vec![0, 1, 1, 0, 1]] {
        Simulation::new(hosts).run(|runtime, _| farside::raw::run_on(&runtime, &test));
    }
}

/// The ranks before and after this one, going round.
fn ring(comm: &Comm) -> (u32, u32) {
    ((comm.rank() + comm.size() - 1) % comm.size(), (comm.rank() + 1) % comm.size())
}

#[track_caller]
fn refused<T>(result: farside::Result<T>) -> ErrorClass {
    result.err().expect("the call should have been refused").class()
}
