//! A rank's times as `--stats-json` holds them. Ranks are those of the job.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// How often something happened, and how long it took in all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// The times that it happened.
    pub count: u64,
    /// Their sum.
    pub seconds: f64,
}

impl Usage {
    pub(super) fn new(count: u64, nanos: super::Nanos) -> Self {
        Self { count, seconds: nanos as f64 * 1e-9 }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.seconds += other.seconds;
    }
}

/// From the start of the call that joined the job, until the report was made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Times {
    /// The seconds in which some thread was inside a call.
    pub inside: f64,
    /// The seconds in which none was.
    pub outside: f64,
    /// The calls, by what they worked on.
    pub objects: Vec<ObjectTimes>,
    /// The waits that were for a certain rank.
    pub waits: BTreeMap<u32, Usage>,
    /// Those that were for no certain one.
    pub other_waits: Usage,
    /// The costliest kinds of operation.
    pub pairs: Vec<PairTimes>,
}

/// The calls on one window or communicator, or on several with one label.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ObjectTimes {
    /// It is empty for the calls that work on neither.
    pub label: String,
    /// By the name of the function.
    pub calls: BTreeMap<String, Usage>,
    /// Puts, gets and accumulates.
    pub operations: u64,
    /// Those on memory of a neighbour that could have been mapped.
    pub unmapped: Usage,
    /// Flushes of a single small operation on another rank, where two or more follow each other.
    pub lone_flushes: Usage,
    /// For each target, the requests that found its lock taken, and all time spent waiting for it.
    pub locks: BTreeMap<u32, Usage>,
}

impl ObjectTimes {
    pub(super) fn seconds(&self) -> f64 {
        self.calls.values().map(|usage| usage.seconds).sum()
    }
}

impl AddAssign for ObjectTimes {
    fn add_assign(&mut self, other: Self) {
        other
            .calls
            .into_iter()
            .for_each(|(name, usage)| *self.calls.entry(name).or_default() += usage);
        other
            .locks
            .into_iter()
            .for_each(|(peer, usage)| *self.locks.entry(peer).or_default() += usage);
        self.operations = self.operations.saturating_add(other.operations);
        self.unmapped += other.unmapped;
        self.lone_flushes += other.lone_flushes;
    }
}

/// Operations of one verb and primitive on one path, whose sizes and densities are each within a factor of two.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PairTimes {
    /// The first of them.
    pub pair: Pair,
    /// Whether others differ from it in size or density.
    pub has_variants: bool,
    /// Their calls, and their share of the waits that completed them.
    pub usage: Usage,
    /// The data of them all.
    pub bytes: u64,
}

/// An operation, in the words of `farside explain`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Pair {
    /// The value of `--verb`.
    pub verb: String,
    /// The origin's datatype.
    pub origin: String,
    /// The target's.
    pub target: String,
    /// Whether those are the very layouts, and not regular ones that stand in for long lists.
    pub is_exact: bool,
    /// The bytes per block of the origin and of the target.
    pub densities: [usize; 2],
    /// The path that it took.
    pub path: String,
    /// Why.
    pub reason: String,
}
