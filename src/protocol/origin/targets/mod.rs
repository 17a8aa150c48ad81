//! What an origin keeps about one target that it has touched and cannot map.
//!
//! An operation is locally complete when it has left its generation. It is remotely complete when,
//! besides, its RDMA has landed and the target has applied the frame that is marked here.

use super::habit::FlushHabit;
use super::operations::Generations;
use super::{Descriptor, RemoteId, TargetId, TargetSpec, Ticket};
use crate::link::Links;
use crate::part::Verb;
use crate::plan::{LaneCosts, Route};
use crate::protocol::MAX_PARKED;
use crate::stats::Traffic;
use crate::wire::Malformed;
use crate::{Error, Path, Result, Stats};

mod records;

pub use records::TargetMut;

const MAX_DESCRIPTOR: usize = 128 << 10;

/// How far an origin has got with a lock that it asks for by message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Locking {
    None,
    /// So many bytes have been sent behind the request.
    Requested(usize),
    /// The unlock has been sent behind the request too.
    Leaving,
    Granted,
}

enum Described {
    NotAsked,
    Coming(Vec<u8>),
    /// The keys for the target's rails.
    Known(Box<[u8]>),
    /// The rails have taken them over.
    Reached(RemoteId),
}

/// How far a flush takes its operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Completeness {
    /// Their buffers are free.
    Local,
    /// Besides, no later record can overtake them.
    Ordered,
    /// They have had their effect.
    Remote,
}

/// A flush of one target in progress.
#[derive(Clone, Copy, Debug)]
pub struct Flush {
    pub target: TargetId,
    goal: Completeness,
    generation: u64,
    landing: u64,
    /// It is not known while earlier transfers are still being issued.
    mark: Option<u64>,
}

pub struct TargetState {
    spec: TargetSpec,
    /// Whether the window's epoch admits operations, and whether it is, or was, a passive one.
    is_open: bool,
    is_passive: bool,
    /// Whether its window lists it as having work outstanding.
    is_dirty: bool,
    /// Whether it has been sent records that no flush waits for.
    has_unmarked: bool,
    locking: Locking,
    /// Who is in the way of a request that has waited long: a rank, or else `lock_all`.
    holder: Option<Option<u32>>,
    described: Described,
    /// The frame of the last record that gets no reply.
    mark: u64,
    /// The mark at the end of the last epoch that did not wait for it. Direct access must.
    closing_mark: u64,
    /// On a dynamic window, the marks for which a `Sync` was sent, and answered.
    sync_sent: u64,
    synced: u64,
    generations: Generations,
    /// Transfers by messages that are not wholly issued, and by RDMA that have not landed.
    streams: u32,
    landing: Generations,
    /// The atomic ones among those streams, and all that have ended. They end in order.
    atomic_streams: u32,
    atomic_streams_ended: u64,
    /// The kernel's copies since the last flush.
    copies: u32,
    habit: FlushHabit,
    fault: Option<Error>,
    traffic: [Traffic; Path::ALL.len()],
    rdma_out: u64,
}

impl TargetState {
    pub(super) fn new(spec: TargetSpec) -> Self {
        Self {
            spec,
            is_open: false,
            is_passive: false,
            is_dirty: false,
            has_unmarked: false,
            locking: Locking::None,
            holder: None,
            described: Described::NotAsked,
            mark: 0,
            closing_mark: 0,
            sync_sent: 0,
            synced: 0,
            generations: Generations::default(),
            streams: 0,
            landing: Generations::default(),
            atomic_streams: 0,
            atomic_streams_ended: 0,
            copies: 0,
            habit: FlushHabit::default(),
            fault: None,
            traffic: Default::default(),
            rdma_out: 0,
        }
    }

    /// With its extent and its plan as they are now.
    #[inline(always)]
    pub fn spec(&self) -> &TargetSpec {
        &self.spec
    }

    pub fn reroute(&mut self, route: Route) {
        self.spec.plan = self.spec.plan.rerouted(route);
    }

    pub(super) fn replan(&mut self, costs: LaneCosts) {
        if let Route::Net(_) = self.spec.plan.route() {
            self.reroute(Route::Net(costs));
        }
    }

    /// Lets operations through. Returns whether it was open already.
    #[inline]
    pub fn open(&mut self, is_passive: bool) -> bool {
        self.is_passive = is_passive;
        std::mem::replace(&mut self.is_open, true)
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    #[inline(always)]
    pub fn is_passive(&self) -> bool {
        self.is_passive
    }

    /// Whether a request for its lock is unanswered.
    #[inline(always)]
    pub fn awaits_grant(&self) -> bool {
        matches!(self.locking, Locking::Requested(_) | Locking::Leaving)
    }

    /// Whether a short record may go now. An atomic one must not overtake an atomic stream.
    #[inline(always)]
    fn takes_record(&self, is_atomic: bool) -> bool {
        !(matches!(self.locking, Locking::Requested(MAX_PARKED..))
            || (is_atomic && self.atomic_streams > 0))
    }

    /// Whether every operation so far is in the link, or complete.
    #[inline]
    pub fn is_issued(&self) -> bool {
        self.streams == 0 && self.landing.is_empty()
    }

    #[inline(always)]
    pub fn copies(&self) -> u32 {
        self.copies
    }

    /// Its part, once RDMA has gone there.
    #[inline(always)]
    pub fn remote(&self) -> Option<RemoteId> {
        let Described::Reached(remote) = self.described else { return None };
        Some(remote)
    }

    /// The same, which `add` makes from the keys the first time. Its descriptor is here.
    #[inline]
    pub fn remote_or(&mut self, add: impl FnOnce(&[u8]) -> RemoteId) -> RemoteId {
        if let Described::Known(keys) = &self.described {
            self.described = Described::Reached(add(keys));
        }
        self.remote().expect("the descriptor is here")
    }

    /// Counts an operation.
    #[inline(always)]
    pub fn count(&mut self, path: Path, len: usize) {
        self.add_traffic(path, Traffic::one(len));
    }

    #[inline(always)]
    pub fn add_traffic(&mut self, path: Path, traffic: Traffic) {
        self.traffic[path as usize] += traffic;
    }

    /// Counts writes, reads or atomics of a NIC, which the target will be told about.
    #[inline]
    pub fn count_rdma(&mut self, transactions: u64) {
        self.rdma_out += transactions;
        self.has_unmarked = true;
    }

    /// A transfer by messages is queued.
    pub fn begin_stream(&mut self, verb: Verb) {
        self.streams += 1;
        self.atomic_streams += u32::from(verb.is_atomic());
    }

    /// Whether the atomic streams that were queued before `ticket` are wholly issued. A later one is
    /// from a concurrent call, and may take effect in either order.
    fn has_issued_atomics(&self, ticket: &mut Ticket) -> bool {
        let begun = self.atomic_streams_ended + u64::from(self.atomic_streams);
        *ticket.atomic_streams.get_or_insert(begun) <= self.atomic_streams_ended
    }

    /// The error that the target has reported since the last call, if any.
    #[inline]
    pub fn check_fault(&mut self) -> Result<()> {
        self.fault.take().map_or(Ok(()), Err)
    }

    #[inline(always)]
    pub(super) fn end_operation(&mut self, generation: u64) {
        self.generations.leave(generation);
    }

    #[inline]
    fn is_confirmed(&self, mark: u64, links: &Links) -> bool {
        !self.awaits_grant()
            && if self.spec.is_dynamic {
                self.synced >= mark
            } else {
                links[self.spec.peer].has_applied(mark)
            }
    }

    /// Calls `awaited` if a flush must look at this target. Returns whether it stays dirty.
    #[inline]
    pub(super) fn review(
        &mut self,
        goal: Completeness,
        links: &Links,
        awaited: impl FnOnce(),
    ) -> bool {
        let reached = match () {
            () if !self.generations.is_empty() || self.fault.is_some() => None,
            () if !self.landing.is_empty() => Some(Completeness::Local),
            () if !self.is_confirmed(self.mark, links) => Some(Completeness::Ordered),
            () => Some(Completeness::Remote),
        };
        (self.is_dirty, self.copies) = (reached < Some(Completeness::Remote), 0);
        if reached < Some(goal) {
            awaited();
        }
        self.is_dirty
    }

    pub(super) fn add_stats(&self, links: &Links, stats: &mut Stats) {
        stats.rdma_out += self.rdma_out;
        for &path in Path::ALL {
            stats.add(path, links[self.spec.peer].rank(), self.traffic[path as usize]);
        }
    }

    pub(super) fn take_grant(&mut self) -> Result<(), Malformed> {
        self.locking = match self.locking {
            Locking::Requested(_) => Locking::Granted,
            Locking::Leaving => Locking::None,
            Locking::None | Locking::Granted => {
                return Err(Malformed("a grant that was not asked for"));
            }
        };
        self.holder = None;
        Ok(())
    }

    pub(super) fn take_holder(&mut self, holder: Option<u32>) {
        self.holder = Some(holder);
    }

    pub(super) fn take_synced(&mut self, mark: u64) {
        self.synced = self.synced.max(mark);
    }

    pub(super) fn take_descriptor(&mut self, total: usize, piece: &[u8]) -> Result<(), Malformed> {
        let (Described::Coming(bytes), ..=MAX_DESCRIPTOR) = (&mut self.described, total) else {
            return Err(Malformed("a descriptor that was not asked for"));
        };
        bytes.extend_from_slice(piece);
        if bytes.len() >= total {
            let Descriptor { extent, keys } = serde_json::from_slice(&std::mem::take(bytes))
                .map_err(|_| Malformed("a bad descriptor"))?;
            (self.spec.extent, self.described) = (Some(extent), Described::Known(keys));
        }
        Ok(())
    }
}
