//! Counters: what moved, by which path, and over which NIC.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::Serialize;

use crate::Path;

/// A number of operations, and the bytes that they moved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Traffic {
    /// Puts, gets and accumulates, as the program issued them.
    pub operations: u64,
    /// Their data, without gaps or headers.
    pub bytes: u64,
}

impl Traffic {
    pub(crate) fn one(bytes: usize) -> Self {
        Self { operations: 1, bytes: bytes as u64 }
    }
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.operations += other.operations;
        self.bytes += other.bytes;
    }
}

/// The bytes that crossed one NIC: data and Farside's headers, but not the provider's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NicTraffic {
    /// Bytes that left this rank.
    pub bytes_out: u64,
    /// Bytes that reached this rank.
    pub bytes_in: u64,
}

/// The counters of a window or of a whole rank.
///
/// Operations are counted at their origin. A target cannot see RDMA, so origins tell it about
/// theirs: within about 50 ms, and before a window's free returns.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Traffic by path. A path that carried nothing has no entry.
    pub paths: BTreeMap<Path, Traffic>,
    /// Traffic by the target's rank in the job.
    pub peers: BTreeMap<u32, Traffic>,
    /// Bytes by NIC. Windows share messages, so only a whole rank has these.
    pub nics: BTreeMap<String, NicTraffic>,
    /// RDMA writes and reads that this rank issued.
    pub rdma_out: u64,
    /// RDMA writes and reads that reached this rank's memory.
    pub rdma_in: u64,
    /// Messages that this rank sent, not counting acknowledgements. Only a whole rank has these.
    pub messages_out: u64,
    /// The bytes in the largest message, write or read. Only a whole rank has this.
    pub largest_message: u64,
    /// Pages that were fetched into the cache of a migrating window.
    pub pages_migrated: u64,
}

impl Stats {
    /// The traffic that `path` carried.
    pub fn path(&self, path: Path) -> Traffic {
        self.paths.get(&path).copied().unwrap_or_default()
    }

    pub(crate) fn add(&mut self, path: Path, peer: u32, traffic: Traffic) {
        if traffic.operations > 0 {
            *self.paths.entry(path).or_default() += traffic;
            *self.peers.entry(peer).or_default() += traffic;
        }
    }
}
