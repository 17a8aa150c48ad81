//! The planner: the only place that chooses how bytes travel. It does no I/O.
//!
//! Each target has a [`Plan`], which is made when the target is first touched and again when its
//! route changes. The fast paths, the general path and `farside explain` all ask that plan, and
//! have no rules of their own.

use std::fmt;

use farside_datatype::Layout;
use farside_fabric::transport::{Eager, Limits};
use serde::{Serialize, Serializer};

use crate::memory::ValidBuffer;
use crate::part::Verb;

mod heat;
mod tuner;

pub(crate) use heat::Heat;
pub(crate) use tuner::{PathTuner, PathTuners, ShareTuner};

/// The most bytes of an operation that joins a batch.
pub(crate) const BATCHED: usize = 8 << 10;
/// The bytes per block from which the kernel's copy into a neighbour can beat messages.
const DENSE_ON_HOST: usize = 2 << 10;
/// The same for RDMA by a NIC, and for RDMA that software emulates.
const DENSE_ON_HARDWARE: usize = 2 << 10;
const DENSE_IF_EMULATED: usize = 256 << 10;
/// So many small operations between flushes go to a computing neighbour by system call, which is
/// quicker than waking its progress thread. More are a burst, and worth the waking.
pub(crate) const UNBATCHED: u32 = 16;
/// From this size on, a neighbour that is waiting anyway takes a share of a copy: by the kernel, and of one that
/// is mapped. The kernel's cost for each block must then hardly count.
pub(crate) const ASSISTED: usize = 64 << 10;
pub(crate) const ASSISTED_IF_MAPPED: usize = 1 << 20;
const DENSE_IF_ASSISTED: usize = 32 << 10;
/// So many nonblocking sends to one peer between two waits leave at once. More are a burst, whose sender
/// will soon wait, and share frames.
pub(crate) const UNBATCHED_SENDS: u64 = 4;
/// A message of up to so many bytes is sent before its receive is known.
pub(crate) const ALWAYS_EAGER: usize = 32 << 10;
/// The same for a neighbour whose ring has room. The offer of a longer one saves a copy if its receive is late.
pub(crate) const EAGER_ON_HOST: usize = 256 << 10;
/// From this size on, an offer between huge pages on one host is copied by the kernel.
pub(crate) const CROSSING_MESSAGE: usize = 128 << 10;
/// Messages of up to so many chunks are eager where software emulates RDMA. An offer costs three more messages there, and saves two copies.
const EAGER_CHUNKS_IF_EMULATED: usize = 3;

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

    pub(crate) fn is_rdma(self) -> bool {
        matches!(self, Self::Rdma | Self::PackRdma)
    }

    /// Whether an operation is complete when its call returns.
    pub(crate) fn is_synchronous(self) -> bool {
        matches!(self, Self::Mapped | Self::CrossMemory)
    }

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

/// What RDMA costs on the lanes to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneCosts {
    /// Whether software emulates it.
    pub emulated: bool,
    /// The most bytes that go faster in messages.
    pub eager: Eager,
}

impl From<Limits> for LaneCosts {
    fn from(Limits { emulated, eager, .. }: Limits) -> Self {
        Self { emulated, eager }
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
    Net(LaneCosts),
    /// Only send messages: only the target knows what is attached, no NIC reaches it, or the kernel refuses.
    Messages,
}

/// Where the origin's buffer lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The CPU can touch it.
    Host,
    /// On a device, from which it must be packed.
    Device,
    /// On a device, where a NIC can take it as it lies.
    RegistrableDevice,
}

/// What the planner knows about one operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// What it does.
    pub verb: Verb,
    /// The bytes to move.
    pub len: usize,
    /// The [density](Self::density) of the origin's side.
    pub origin_density: usize,
    /// That of the target's side.
    pub target_density: usize,
    /// Where the origin's buffer lies.
    pub memory: Memory,
    /// Whether a message would have to wake a neighbour that computes, for this operation alone.
    pub wakes_target: bool,
    /// Whether its lock is not granted yet. A message can follow the request, and RDMA would have to wait.
    pub awaits_lock: bool,
}

impl Demand {
    /// One block on each side, on the host.
    #[inline(always)]
    pub fn block(verb: Verb, len: usize) -> Self {
        let (origin_density, target_density) = (usize::MAX, usize::MAX);
        Self {
            verb,
            len,
            origin_density,
            target_density,
            memory: Memory::Host,
            wakes_target: false,
            awaits_lock: false,
        }
    }

    /// Between the buffer `origin`, which has been located, and `count` copies of `layout`.
    #[inline]
    pub(crate) fn between(
        verb: Verb,
        len: usize,
        origin: ValidBuffer<'_>,
        (layout, count): (&Layout, usize),
    ) -> Self {
        Self {
            origin_density: Self::density(origin.raw().layout, origin.count()),
            target_density: Self::density(layout, count),
            memory: if origin.needs_driver() { Memory::RegistrableDevice } else { Memory::Host },
            ..Self::block(verb, len)
        }
    }

    /// The bytes per block of `count` copies of `layout`. A single block is as dense as can be.
    #[inline]
    pub fn density(layout: &Layout, count: usize) -> usize {
        if layout.is_gapless() || layout.blocks(count) <= 1 {
            usize::MAX
        } else {
            layout.density(count)
        }
    }
}

/// The planner's answer for one target: its route, and the sizes at which the best path changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    route: Route,
    /// The user's threshold, which gives the dispatch table exactly.
    fixed: Option<usize>,
    threshold: usize,
    eager: Eager,
}

impl Plan {
    /// The measured defaults for `route`, or the exact dispatch table at the user's `threshold`.
    pub fn new(route: Route, threshold: Option<usize>) -> Self {
        let (dense, eager) = match (threshold, route) {
            (Some(threshold), _) => (threshold, Eager::default()),
            (None, Route::Net(LaneCosts { emulated: false, eager })) => (DENSE_ON_HARDWARE, eager),
            (None, Route::Net(LaneCosts { emulated: true, eager })) => (DENSE_IF_EMULATED, eager),
            (None, _) => (DENSE_ON_HOST, Eager { write: BATCHED, read: BATCHED }),
        };
        Self { route, fixed: threshold, threshold: dense, eager }
    }

    /// The plan for the same window on another route.
    pub(crate) fn rerouted(self, route: Route) -> Self {
        Self::new(route, self.fixed)
    }

    /// The route that it is for.
    #[inline(always)]
    pub fn route(&self) -> Route {
        self.route
    }

    /// The bytes per block from which a side is dense.
    pub fn threshold(&self) -> usize {
        self.threshold
    }

    /// The size up to which `demand` goes in messages, whatever its shape.
    #[inline(always)]
    pub fn eager_limit(&self, demand: &Demand) -> usize {
        let limit = if demand.verb == Verb::Get { self.eager.read } else { self.eager.write };
        match self.route {
            Route::CrossMemory if demand.wakes_target => 0,
            _ if demand.awaits_lock && self.fixed.is_none() => limit.max(BATCHED),
            _ => limit,
        }
    }

    /// The dispatch table.
    #[inline(always)]
    pub fn path(&self, demand: &Demand) -> Path {
        let direct = !demand.verb.is_atomic()
            && demand.len > self.eager_limit(demand)
            && demand.target_density >= self.threshold;
        let dense = demand.origin_density >= self.threshold;
        let as_it_lies = dense && demand.memory == Memory::Host;
        match self.route {
            Route::Mapped => Path::Mapped,
            Route::CrossMemory if direct && as_it_lies => Path::CrossMemory,
            Route::Net(_) if direct && dense && demand.memory != Memory::Device => Path::Rdma,
            Route::Net(_) if direct => Path::PackRdma,
            _ if as_it_lies => Path::ActiveMessage,
            _ => Path::PackActiveMessage,
        }
    }

    /// Why `demand` takes `path`. That differs from the plan's if its target was busy, or a direct path was closed.
    pub fn reason(&self, demand: &Demand, path: Path) -> String {
        let word = |density| if density >= self.threshold { "dense" } else { "sparse" };
        let (planned, is_direct) = (self.path(demand), path.is_rdma() || path.is_synchronous());
        match self.eager_limit(demand) {
            _ if path == Path::Mapped => "one direct copy, whatever the types".into(),
            _ if demand.verb.is_atomic() && is_direct => {
                "the window asks for the NICs' atomics".into()
            }
            _ if demand.verb.is_atomic() => "only the target's CPU can apply it".into(),
            _ if self.route == Route::Messages => "only the target can reach that memory".into(),
            _ if planned == Path::CrossMemory && !is_direct => {
                "messages were timed to be faster than the kernel's copy".into()
            }
            _ if planned.is_rdma() && !is_direct => {
                "its lock was not granted yet, or its region not leased".into()
            }
            _ if planned != path && path == Path::CrossMemory => {
                "a message would have had to wake the target".into()
            }
            usize::MAX => "messages are faster at any size".into(),
            limit if demand.len <= limit => format!("up to {limit} bytes are faster in a message"),
            _ => format!(
                "{} origin, {} target: dense is one block, or {} bytes per block{}",
                word(demand.origin_density),
                word(demand.target_density),
                self.threshold,
                if self.is_tunable(demand) && !demand.wakes_target {
                    "; by messages if those are timed to be faster"
                } else {
                    ""
                }
            ),
        }
    }

    /// Whether even the shortest put goes by RDMA.
    pub(crate) fn injects(&self) -> bool {
        self.path(&Demand::block(Verb::Put, 1)).is_rdma()
    }

    /// Whether a [`PathTuner`] may send `demand` by messages, if its target only waits.
    pub fn is_tunable(&self, demand: &Demand) -> bool {
        self.path(demand) == Path::CrossMemory && demand.len > BATCHED && self.fixed.is_none()
    }
}

/// Whether a mapped target that is only waiting is asked to copy a share of `demand`.
pub(crate) fn is_assisted_though_mapped(demand: &Demand) -> bool {
    matches!(demand.verb, Verb::Put | Verb::Get)
        && demand.len >= ASSISTED_IF_MAPPED
        && demand.origin_density.min(demand.target_density) >= DENSE_IF_ASSISTED
        && demand.memory == Memory::Host
}

/// The most bytes of a point-to-point message that are sent before its receive is known, over rails that would cut
/// it into pieces of `chunk`. A longer one is fetched by its receiver.
#[inline]
pub(crate) fn eager_over_rails(costs: LaneCosts, chunk: usize) -> usize {
    if costs.emulated { EAGER_CHUNKS_IF_EMULATED * chunk } else { chunk }
}

#[cfg(test)]
mod tests {
    use super::Path::*;
    use super::*;

    const TCP: Route =
        Route::Net(LaneCosts { emulated: true, eager: Eager { write: 100, read: 50 } });
    const NIC: Route =
        Route::Net(LaneCosts { emulated: false, eager: Eager { write: 0, read: 0 } });

    /// The paths from dense and sparse origins to a dense target, and then to a sparse one.
    fn row(route: Route, threshold: Option<usize>, demand: Demand) -> [Path; 4] {
        [(usize::MAX, usize::MAX), (8, usize::MAX), (usize::MAX, 8), (8, 8)].map(
            |(origin_density, target_density)| {
                Plan::new(route, threshold).path(&Demand {
                    origin_density,
                    target_density,
                    ..demand
                })
            },
        )
    }

    #[test]
    fn a_set_threshold_gives_the_table_exactly() {
        let by_message = [ActiveMessage, PackActiveMessage, ActiveMessage, PackActiveMessage];
        let (small, large) = (Demand::block(Verb::Put, 8), Demand::block(Verb::Put, 1 << 20));
        assert_eq!(row(Route::Mapped, Some(64), small), [Mapped; 4]);
        assert_eq!(row(TCP, Some(64), small), [Rdma, PackRdma, ActiveMessage, PackActiveMessage]);
        assert_eq!(row(Route::CrossMemory, Some(64), small)[0], CrossMemory);
        assert_eq!(row(Route::CrossMemory, Some(64), small)[1..], by_message[1..]);
        assert_eq!(row(Route::Messages, Some(64), large), by_message);
        assert_eq!(row(TCP, Some(64), Demand { verb: Verb::CompareSwap, ..large }), by_message);
    }

    #[test]
    fn transfers_up_to_the_eager_limit_of_their_direction_go_in_messages() {
        for (verb, limit) in [(Verb::Put, 100), (Verb::Get, 50)] {
            assert_eq!(row(TCP, None, Demand::block(verb, limit))[0], ActiveMessage);
            assert_eq!(row(TCP, None, Demand::block(verb, limit + 1))[0], Rdma);
            assert_eq!(row(NIC, None, Demand::block(verb, 8))[0], Rdma);
        }
    }

    #[test]
    fn only_a_short_operation_follows_a_lock_request() {
        let behind_lock = |len| Demand { awaits_lock: true, ..Demand::block(Verb::Put, len) };
        assert_eq!(row(NIC, None, behind_lock(BATCHED))[0], ActiveMessage);
        assert_eq!(row(NIC, None, behind_lock(BATCHED + 1))[0], Rdma);
        assert_eq!(row(NIC, Some(64), behind_lock(8))[0], Rdma);
    }

    #[test]
    fn a_neighbour_is_not_woken_for_what_the_kernel_can_copy() {
        let demand = Demand { wakes_target: true, ..Demand::block(Verb::Put, 8) };
        assert_eq!(row(Route::CrossMemory, None, demand)[0], CrossMemory);
        assert_eq!(row(Route::Messages, None, demand)[0], ActiveMessage);
    }

    #[test]
    fn only_a_nic_takes_device_memory_as_it_lies() {
        let on = |memory| Demand { memory, ..Demand::block(Verb::Put, 1 << 20) };
        assert_eq!(row(NIC, None, on(Memory::Device))[0], PackRdma);
        let registrable = on(Memory::RegistrableDevice);
        assert_eq!(
            row(NIC, None, registrable),
            [Rdma, PackRdma, PackActiveMessage, PackActiveMessage]
        );
        assert_eq!(row(Route::CrossMemory, None, registrable), [PackActiveMessage; 4]);
    }
}
