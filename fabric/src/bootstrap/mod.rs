//! How ranks find each other before there is a network: the launcher's key-value store.

mod launchers;
pub mod pmi;
mod pmix;
mod threads;

use std::collections::HashMap;
use std::env;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use crate::{Error, Result};
use launchers::Task;

pub use pmi::is_taken;
pub use threads::threads;

/// Connects to whatever launcher started this process. With none, the job has one rank.
///
/// Many jobs of one rank each would give wrong answers without a word. So a task of a launcher that
/// offers no way to reach the others is an error, unless it is known to be the only one.
pub fn detect() -> Result<Box<dyn Bootstrap>> {
    let is_set = |name| env::var_os(name).is_some();
    if is_set("PMI_FD") {
        return Ok(Box::new(pmi::Client::inherit()?));
    }
    let task = Task::find();
    if is_set("PMIX_RANK") {
        match pmix::Calls::load() {
            Ok(calls) => return Ok(Box::new(pmix::Client::connect(calls)?)),
            Err(_) if task.as_ref().is_some_and(Task::is_alone) => {}
            Err(error) => {
                let launcher = task.as_ref().map_or("the launcher", Task::launcher);
                return Err(Error::Unavailable(format!(
                    "{launcher} speaks PMIx, but {} cannot be loaded ({error}); install libpmix2, \
                     put the launcher's own copy on LD_LIBRARY_PATH, or use `farside run`",
                    pmix::LIBRARY
                )));
            }
        }
    }
    match task.filter(|task| !task.is_alone()) {
        Some(task) => Err(Error::Bootstrap(task.refusal())),
        None => Ok(threads(&[0]).remove(0)),
    }
}

/// This process's rank, if a launcher has started it as one of several. It connects to nothing.
pub fn rank_among_several() -> Option<u32> {
    let number = |name| env::var(name).ok()?.parse::<u32>().ok();
    match Task::find() {
        Some(task) if task.is_alone() => None,
        Some(task) => Some(number("PMI_RANK").or(number("PMIX_RANK")).unwrap_or(task.rank())),
        None => number("PMIX_RANK"),
    }
}

/// The number of ranks in the job, if that is known without connecting to the launcher.
pub fn announced_size() -> Option<u32> {
    match Task::find() {
        _ if env::var_os("PMI_FD").is_some() => env::var("PMI_SIZE").ok()?.parse().ok(),
        Some(task) => task.size(),
        None => env::var_os("PMIX_RANK").is_none().then_some(1),
    }
}

/// Numbers the hosts with these `names`, one name for each rank.
fn number_hosts(names: impl Iterator<Item = Result<Vec<u8>>>) -> Result<Arc<[u32]>> {
    let mut numbers = HashMap::new();
    (0..).zip(names).map(|(rank, name)| Ok(*numbers.entry(name?).or_insert(rank))).collect()
}

/// Why a rank ends its job.
#[derive(Clone, Copy, Debug)]
pub struct Abort<'a> {
    /// The job's exit status.
    pub status: i32,
    /// For the user.
    pub reason: &'a str,
    /// The program's call stack, with a newline before each frame. It may be empty.
    pub stack: &'a str,
}

impl Abort<'_> {
    /// Says it on standard error, where the launcher will not.
    pub fn announce(self, rank: u32) {
        let Self { status, reason, stack } = self;
        // This must not panic, as `eprintln!` may.
        let text =
            format!("farside: rank {rank} aborted the job with status {status}: {reason}{stack}\n");
        let _ = std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes());
    }
}

/// What `farside run` can ask a rank to tell about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    /// Its counters and times, as one JSON object.
    Stats,
    /// Its trace events, each as a JSON object.
    Trace,
    /// What it is waiting for.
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

    /// A number for the host of each rank, if the launcher tells. All ranks find the same ranks together.
    fn hosts(&self) -> Result<Option<Arc<[u32]>>>;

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

    /// Tells a launcher that [wants](Self::wants) to know what this rank now waits for. Empty means nothing.
    fn report_wait(&mut self, _what: &str) {}

    /// The socket for counters and trace events, if the launcher wants either. [`pmi`] says how it is used.
    fn open_reports(&mut self) -> Result<Option<UnixStream>> {
        Ok(None)
    }

    /// Tells the launcher that a debugger is attached, and perhaps that this rank is about to stop there before
    /// it aborts. It asks that the job be left running meanwhile.
    fn report_debugger(&mut self, _stop: Option<Abort<'_>>) {}

    /// Tells the launcher that this rank ended in good order.
    fn finalize(&mut self) -> Result<()>;

    /// Asks the launcher to end the whole job. The caller then exits.
    fn abort(&mut self, abort: Abort<'_>);
}
