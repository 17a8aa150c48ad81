//! Chooses the path of a transfer. The choice is a pure function, so it can be explained.

use std::fmt;

use farside_datatype::Layout;
use serde::{Serialize, Serializer};

/// The most bytes of an operation that joins a batch.
pub(crate) const BATCHED: usize = 8 << 10;
/// The bytes per block from which the kernel's copy into a neighbour can beat messages.
pub(crate) const DENSE_ON_HOST: usize = 2 << 10;

/// How a transfer's bytes travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Path {
    /// One direct copy, to or from memory that is mapped here.
    Mapped,
    /// A copy by the kernel, to or from a neighbour's private memory.
    CrossMemory,
    /// One RDMA for each overlap of an origin block and a target block.
    Rdma,
    /// RDMA between the target's blocks and packed chunks.
    PackRdma,
    /// Messages that carry the origin's blocks as they lie.
    ActiveMessage,
    /// Messages that are packed at one end and unpacked at the other.
    PackActiveMessage,
}

impl Path {
    /// Every path, in the order of the dispatch table.
    pub const ALL: &[Self] = &[
        Self::Mapped,
        Self::CrossMemory,
        Self::Rdma,
        Self::PackRdma,
        Self::ActiveMessage,
        Self::PackActiveMessage,
    ];

    /// The name in reports: `pack-rdma`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mapped => "mapped",
            Self::CrossMemory => "cross-memory",
            Self::Rdma => "rdma",
            Self::PackRdma => "pack-rdma",
            Self::ActiveMessage => "active-message",
            Self::PackActiveMessage => "pack-active-message",
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Serialize for Path {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// What an origin can do with a target's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Load and store.
    Mapped,
    /// Have the kernel copy, or send messages through shared memory.
    CrossMemory,
    /// RDMA, or messages over the rails.
    Net {
        /// Whether software emulates the RDMA.
        emulated: bool,
        /// The most bytes that go faster in messages, in the transfer's direction.
        eager: usize,
    },
    /// Only send messages: the window is dynamic, or the kernel refuses to copy.
    Messages,
}

/// The costs of a route, as the two sizes at which the best path changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// Bytes per block from which a type is dense.
    pub threshold: usize,
    /// Transfers up to this size go in messages, whatever their shape.
    pub eager: usize,
}

impl Tuning {
    /// The measured defaults for `route`, or the exact dispatch table at the user's `threshold`.
    pub fn new(route: Route, threshold: Option<usize>) -> Self {
        let (threshold, eager) = match (threshold, route) {
            (Some(threshold), _) => (threshold, 0),
            (None, Route::Net { emulated: false, eager }) => (2 << 10, eager),
            (None, Route::Net { emulated: true, eager }) => (256 << 10, eager),
            (None, _) => (DENSE_ON_HOST, BATCHED),
        };
        Self { threshold, eager }
    }

    /// Whether `count` copies of `layout` are dense. A single block always is.
    #[inline]
    pub fn is_dense(self, layout: &Layout, count: usize) -> bool {
        layout.is_gapless() || layout.blocks(count) <= 1 || layout.density(count) >= self.threshold
    }
}

/// What the planner knows about a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// The bytes to move.
    pub len: usize,
    /// Whether the origin's type is dense.
    pub origin_dense: bool,
    /// Whether the target's type is dense.
    pub target_dense: bool,
    /// Whether it is an accumulate, which only a CPU next to the target's memory can apply.
    pub atomic: bool,
}

/// The dispatch table, for put and get alike.
#[inline]
pub fn plan(route: Route, tuning: Tuning, demand: Demand) -> Path {
    let direct = demand.target_dense && !demand.atomic && demand.len > tuning.eager;
    match (route, direct, demand.origin_dense) {
        (Route::Mapped, _, _) => Path::Mapped,
        (Route::CrossMemory, true, true) => Path::CrossMemory,
        (Route::Net { .. }, true, true) => Path::Rdma,
        (Route::Net { .. }, true, false) => Path::PackRdma,
        (_, _, true) => Path::ActiveMessage,
        (_, _, false) => Path::PackActiveMessage,
    }
}

#[cfg(test)]
mod tests {
    use super::Path::*;
    use super::*;

    const TCP: Route = Route::Net { emulated: true, eager: 100 };

    fn row(route: Route, threshold: Option<usize>, len: usize, atomic: bool) -> [Path; 4] {
        [(true, true), (false, true), (true, false), (false, false)].map(|(origin, target)| {
            let demand = Demand { len, origin_dense: origin, target_dense: target, atomic };
            plan(route, Tuning::new(route, threshold), demand)
        })
    }

    #[test]
    fn a_set_threshold_gives_the_table_exactly() {
        let by_message = [ActiveMessage, PackActiveMessage, ActiveMessage, PackActiveMessage];
        assert_eq!(row(Route::Mapped, Some(64), 8, false), [Mapped; 4]);
        assert_eq!(
            row(TCP, Some(64), 8, false),
            [Rdma, PackRdma, ActiveMessage, PackActiveMessage]
        );
        assert_eq!(row(Route::CrossMemory, Some(64), 8, false)[0], CrossMemory);
        assert_eq!(row(Route::CrossMemory, Some(64), 8, false)[1..], by_message[1..]);
        assert_eq!(row(Route::Messages, Some(64), 1 << 20, false), by_message);
        assert_eq!(row(TCP, Some(64), 1 << 20, true), by_message);
    }

    #[test]
    fn transfers_up_to_the_eager_limit_go_in_messages() {
        assert_eq!(row(TCP, None, 100, false)[0], ActiveMessage);
        assert_eq!(row(TCP, None, 101, false)[0], Rdma);
        assert_eq!(row(Route::Net { emulated: false, eager: 0 }, None, 8, false)[0], Rdma);
    }
}
