//! Counters: what moved, by which path, and over which NIC.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::AddAssign;

use serde::Serialize;

use crate::memory::Count;
use crate::{DeviceTraffic, Path};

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
    #[inline(always)]
    pub(crate) fn one(bytes: usize) -> Self {
        Self { operations: 1, bytes: bytes as u64 }
    }
}

impl AddAssign for Traffic {
    #[inline(always)]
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

/// Traffic that went over tcp, although this rank's host has RDMA devices.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Fallback {
    /// Why, in the first case.
    pub reason: String,
    /// The ranks in the job whose traffic did. It is empty if this rank could use no RDMA device at all.
    pub peers: BTreeSet<u32>,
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
    /// The times that the program's memory was registered with the NICs. Only a whole rank has these.
    pub registrations: u64,
    /// The times that a lane was taken out, even briefly. Only a whole rank has these.
    pub failovers: u64,
    /// What fell back from RDMA to tcp, if anything. Only a whole rank has this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Fallback>,
    /// Pages that were fetched into the cache of a migrating window.
    pub pages_migrated: u64,
    /// Gets that the cache of a migrating window served. They took no path.
    pub cache_hits: u64,
    /// Bytes that declarations asked for ahead of their use: from this rank's file, or into its cache.
    pub bytes_prefetched: u64,
    /// Bytes that this rank read from files into windows. Page faults do not count.
    pub bytes_from_storage: u64,
    /// Bytes that this rank wrote from windows to files. Writing pages back does not count.
    pub bytes_to_storage: u64,
    /// What moved in GPU memory, as origin or as target. Only a whole rank has this.
    #[serde(skip_serializing_if = "DeviceTraffic::is_empty")]
    pub device: DeviceTraffic,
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

/// What has moved in a window by other means than this rank's operations, as [`Stats`] names it.
#[derive(Debug, Default)]
pub(crate) struct Moved {
    pub pages_migrated: Count,
    pub cache_hits: Count,
    pub bytes_prefetched: Count,
    pub bytes_from_storage: Count,
    pub bytes_to_storage: Count,
    pub rdma_in: Count,
}

impl Moved {
    pub fn add_to(&self, stats: &mut Stats) {
        stats.rdma_in += self.rdma_in.get();
        stats.pages_migrated += self.pages_migrated.get();
        stats.cache_hits += self.cache_hits.get();
        stats.bytes_prefetched += self.bytes_prefetched.get();
        stats.bytes_from_storage += self.bytes_from_storage.get();
        stats.bytes_to_storage += self.bytes_to_storage.get();
    }
}
