//! The process's descriptors, and its limit on them.
//!
//! A tcp provider takes a socket for each peer and rail, and says nothing when it gets none.

use std::os::fd::{AsRawFd, RawFd};

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{Error, Result};

/// Raises the soft limit by `count`, or as far as it goes. So the program keeps all that it was
/// allowed. Children inherit the limit and some programs loop up to it, so it goes no higher.
pub fn make_room(count: u64) {
    let limit = getrlimit(Resource::Nofile);
    let raised = |soft: u64| soft.saturating_add(count).min(limit.maximum.unwrap_or(u64::MAX));
    if let Err(error) =
        setrlimit(Resource::Nofile, Rlimit { current: limit.current.map(raised), ..limit })
    {
        tracing::debug!(%error, "the limit on open files stays");
    }
}

/// Raises the soft limit if few descriptors are left. It fails if none is, and then names the limit.
pub fn keep_some_free() -> Result<()> {
    const SOME: u64 = 64;
    let soft = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    if lowest_free().map_or_else(|error| error == Errno::MFILE, |free| free as u64 + SOME > soft) {
        make_room(4 * SOME);
    }
    match lowest_free() {
        Err(Errno::MFILE) => Err(exhausted()),
        _ => Ok(()),
    }
}

pub(crate) fn exhausted() -> Error {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    Error::Link(format!(
        "this process has reached its limit of {limit} open files (RLIMIT_NOFILE), and tcp takes \
         a socket for each peer and NIC; raise the hard limit (ulimit -Hn), or name fewer NICs \
         with --netmap"
    ))
}

/// Every open descriptor.
pub(crate) fn all() -> impl Iterator<Item = RawFd> {
    let listing = std::fs::read_dir("/proc/self/fd");
    // Listing them takes one.
    let dense = listing.is_err().then(newest_first).into_iter().flatten();
    let entries = listing.into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).chain(dense)
}

/// The descriptors below the lowest free number, downwards. One that has just been opened is among
/// them, and usually the first.
pub(crate) fn newest_first() -> impl Iterator<Item = RawFd> {
    let limit = || getrlimit(Resource::Nofile).current.map_or(0, |soft| soft as RawFd);
    (0..lowest_free().unwrap_or_else(|_| limit())).rev()
}

fn lowest_free() -> Result<RawFd, Errno> {
    let duplicate = |stream| rustix::io::fcntl_dupfd_cloexec(stream, 3).map(|it| it.as_raw_fd());
    duplicate(rustix::stdio::stderr()).or_else(|_| duplicate(rustix::stdio::stdin()))
}
