//! How ranks find each other before there is a network: the launcher's key-value store.

pub mod pmi;
mod pmix;
mod threads;

use std::env;

use crate::{Error, Result};

pub use threads::threads;

/// Connects to whatever launcher started this process. With none, the job has one rank.
pub fn detect() -> Result<Box<dyn Bootstrap>> {
    let is_set = |name| env::var_os(name).is_some();
    if is_set("PMI_FD") {
        return Ok(Box::new(pmi::Client::inherit()?));
    }
    if is_set("PMIX_RANK") {
        return Ok(Box::new(pmix::Client::connect()?));
    }
    // Many jobs of one rank each would give wrong answers without a word.
    // The shell of `srun --pty` is no such case, whatever its step's size.
    let size_variables = ["PMI_SIZE", "SLURM_STEP_NUM_TASKS"];
    for name in size_variables.into_iter().filter(|_| !is_set("SLURM_PTY_PORT")) {
        if let Ok(size @ 2..) = env::var(name).unwrap_or_default().parse::<u32>() {
            return Err(Error::Bootstrap(format!(
                "this process is one of {size} ({name}), but its launcher offers neither PMI_FD \
                 nor PMIx; use `srun --mpi=pmi2`, `srun --mpi=pmix` or `farside run`"
            )));
        }
    }
    Ok(threads(&[0]).remove(0))
}

/// Says why the job ends, where the launcher will not.
fn announce_abort(rank: u32, status: i32, reason: &str) {
    // This must not panic, as `eprintln!` may.
    let line = format!("farside: rank {rank} aborted the job with status {status}: {reason}\n");
    let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
}

/// What a rank can tell `farside run` about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    /// This rank's counters at the end, as one JSON object.
    Stats,
    /// This rank's trace events, as one JSON array.
    Trace,
    /// What this rank is waiting for, as text. It replaces the last one; empty means nothing.
    Waiting,
}

/// One rank's connection to its launcher.
pub trait Bootstrap: Send {
    /// This process's rank in the job.
    fn rank(&self) -> u32;

    /// The number of ranks in the job.
    fn size(&self) -> u32;

    /// The ranks that the launcher placed on this host, in ascending order, this one included.
    fn neighbours(&self) -> &[u32];

    /// Which program of a `prog1 : prog2` launch this rank runs.
    fn application(&self) -> u32 {
        0
    }

    /// Publishes `value`, of any length, under this rank's `key`. Peers see it after a fence.
    fn put(&mut self, key: &str, value: &[u8]) -> Result<()>;

    /// Waits for every rank to get here, and makes what they have put visible.
    fn fence(&mut self) -> Result<()>;

    /// Fetches what `rank` put under `key` before the last fence, without that rank's help.
    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>>;

    /// Whether the launcher asked for reports of this kind.
    fn wants(&self, _kind: Report) -> bool {
        false
    }

    /// Hands the launcher a report that it [wants](Self::wants).
    fn report(&mut self, _kind: Report, _body: &str) -> Result<()> {
        Ok(())
    }

    /// Tells the launcher that this rank ended in good order.
    fn finalize(&mut self) -> Result<()>;

    /// Asks the launcher to end the whole job with `status`. The caller then exits.
    fn abort(&mut self, status: i32, reason: &str);
}
