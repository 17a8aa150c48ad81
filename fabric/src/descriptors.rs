//! The process's descriptors, and its limit on them.
//!
//! A tcp provider takes a socket for each peer and rail, and says nothing when it gets none.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Mutex, PoisonError};

use rustix::fs::{Dir, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, getpid, getrlimit, setrlimit};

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
    let listed = listed();
    // Listing them takes one.
    let dense = listed.is_none().then(newest_first).into_iter().flatten();
    listed.into_iter().flatten().chain(dense)
}

/// The folder is opened once, as the rails are. Later the progress thread would take the number of a
/// standard stream that the program has just closed, and then close what the program has put there.
fn listed() -> Option<Vec<RawFd>> {
    static FOLDER: Mutex<Option<(Pid, Dir)>> = Mutex::new(None);
    let mut folder = FOLDER.lock().unwrap_or_else(PoisonError::into_inner);
    // That of a parent lists the parent's.
    if folder.as_ref().is_none_or(|(owner, _)| *owner != getpid()) {
        crate::stdio::occupy_closed();
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let opened = rustix::fs::open("/proc/self/fd", flags, Mode::empty()).and_then(Dir::new);
        *folder = opened.ok().map(|entries| (getpid(), entries));
    }
    let (_, entries) = folder.as_mut()?;
    entries.rewind();
    Some(entries.flatten().filter_map(|it| it.file_name().to_str().ok()?.parse().ok()).collect())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_listing_is_current_and_opens_nothing_more() {
        let own = std::fs::read_link("/proc/self").unwrap();
        let is_folder = |number: &RawFd| {
            let target = std::fs::read_link(format!("/proc/self/fd/{number}"));
            target.is_ok_and(|target| target.ends_with(own.join("fd")))
        };
        let folder = all().find(is_folder).expect("it stays open");
        let file = std::fs::File::open("/dev/null").unwrap();
        let again = Vec::from_iter(all());
        assert!(again.contains(&file.as_raw_fd()) && again.contains(&folder) && is_folder(&folder));
    }
}
