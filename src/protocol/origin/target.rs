//! What an origin keeps about one target that it has touched and cannot map.
//!
//! An operation is locally complete when it has left its generation. It is remotely complete when,
//! besides, its RDMA has landed and the target has applied the frame that is marked here.

use std::ops::{Deref, DerefMut};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::habit::FlushHabit;
use super::operations::{Completion, Generations, Operation, Sink};
use super::{Descriptor, RemoteId, RoomWait, TargetId, TargetSpec, Ticket, WindowTargets};
use crate::link::{Haste, Link, Links, PeerId};
use crate::part::gate::Demand;
use crate::part::{LockKind, SmallOp, Verb};
use crate::plan::{LaneCosts, Route};
use crate::protocol::{MAX_PARKED, Request, Status};
use crate::stats::Traffic;
use crate::wire::{Head, MAX_HEAD, Malformed, OpId, ToServer};
use crate::{Error, Path, Result, Stats};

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

/// A target, with all that it takes to send to it.
pub struct TargetMut<'a> {
    id: TargetId,
    state: &'a mut TargetState,
    windows: &'a mut FxHashMap<u64, WindowTargets>,
    operations: &'a mut Slab<Operation>,
    links: &'a mut Links,
}

impl Deref for TargetMut<'_> {
    type Target = TargetState;

    #[inline(always)]
    fn deref(&self) -> &TargetState {
        self.state
    }
}

impl DerefMut for TargetMut<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut TargetState {
        self.state
    }
}

impl<'a> TargetMut<'a> {
    #[inline(always)]
    pub(super) fn new(
        id: TargetId,
        state: &'a mut TargetState,
        windows: &'a mut FxHashMap<u64, WindowTargets>,
        operations: &'a mut Slab<Operation>,
        links: &'a mut Links,
    ) -> Self {
        Self { id, state, windows, operations, links }
    }

    #[inline(always)]
    pub fn peer(&self) -> PeerId {
        self.spec.peer
    }

    #[inline(always)]
    pub fn link(&self) -> &Link {
        &self.links[self.peer()]
    }

    #[inline(always)]
    pub fn link_mut(&mut self) -> &mut Link {
        &mut self.links[self.state.spec.peer]
    }

    #[inline(always)]
    pub fn links(&mut self) -> &mut Links {
        self.links
    }

    /// Lists it for its window's next flush.
    #[inline(always)]
    fn mark_dirty(&mut self) {
        if !std::mem::replace(&mut self.is_dirty, true) {
            self.windows
                .get_mut(&self.state.spec.window)
                .expect("its window is known")
                .dirty
                .push(self.id);
        }
    }

    /// Has flushes wait for the last record in the link.
    #[inline(always)]
    pub fn mark_sent(&mut self) {
        self.mark = self.link().mark();
        self.mark_dirty();
    }

    /// A record of an operation has been written, which sends or fetches `len` bytes.
    #[inline(always)]
    pub fn note_record(&mut self, fetches: bool, len: usize) {
        if !fetches {
            self.mark_sent();
        }
        if let Locking::Requested(parked) = &mut self.locking {
            *parked += 2 * (MAX_HEAD + len);
        }
    }

    /// Sends a record that has no payload, and has flushes wait for it.
    fn send_marked(&mut self, head: ToServer) {
        self.links.send(self.peer(), head, self.is_passive);
        self.mark_sent();
    }

    /// Starts an operation, which is held until it is [released](super::Origin::release).
    #[inline]
    pub fn begin_operation(&mut self, sink: Sink, request: Option<&Request>) -> OpId {
        let completion = request.map(|request| {
            Box::new(Completion { request: request.clone(), outcome: Ok(Status::default()) })
        });
        self.insert(1, 0, sink, completion)
    }

    #[inline(always)]
    fn insert(
        &mut self,
        holds: u32,
        expected: usize,
        sink: Sink,
        completion: Option<Box<Completion>>,
    ) -> OpId {
        self.mark_dirty();
        let (peer, target) = (self.peer(), Some((self.id, self.state.generations.join())));
        OpId(self.operations.insert(Operation {
            peer,
            target,
            holds,
            expected: 0..expected,
            sink,
            completion,
        }) as u32)
    }

    /// A transfer by messages is wholly issued. Its `counter` is raised behind it.
    pub fn end_stream(&mut self, verb: Verb, counter: Option<u32>) {
        self.streams -= 1;
        self.atomic_streams -= u32::from(verb.is_atomic());
        self.atomic_streams_ended += u64::from(verb.is_atomic());
        self.notify(counter, true);
    }

    /// A transfer by RDMA starts. Returns its generation.
    #[inline(always)]
    pub fn begin_rdma(&mut self) -> u64 {
        self.mark_dirty();
        self.links.activate(self.state.spec.peer);
        self.landing.join()
    }

    /// It has landed. Its `counter` is raised, whatever the target has refused before.
    #[inline]
    pub fn end_rdma(&mut self, generation: u64, counter: Option<u32>) {
        self.landing.leave(generation);
        self.notify(counter, false);
    }

    /// Raises a counter at the target, behind everything that is in the link.
    #[inline]
    pub fn notify(&mut self, counter: Option<u32>, follows_data: bool) {
        if let Some(counter) = counter {
            let head = ToServer::Notify { window: self.spec.window, counter, follows_data };
            self.links.send(self.peer(), head, self.is_passive);
            self.note_record(false, 0);
        }
    }

    /// Works towards a record that applies `verb` to `len` bytes, and returns whether it may be written.
    #[inline]
    pub fn pursue_record(&mut self, verb: Verb, len: usize, ticket: &mut Ticket) -> bool {
        (!verb.is_atomic() || self.has_issued_atomics(ticket))
            && self.takes_record(false)
            && (!verb.fetches() || self.link().may_await(len) || self.is_owed_reply(ticket))
            && ticket.room.pursue(self.links, self.state.spec.peer, MAX_HEAD + len)
    }

    /// Whether a fetch that others have overtaken may exceed the limit on replies. It may once this
    /// target's earlier operations are complete, so each thread has at most one such reply due.
    fn is_owed_reply(&mut self, ticket: &mut Ticket) -> bool {
        ticket.room.is_overtaken(self.link()) && {
            let generation = *ticket.generation.get_or_insert_with(|| self.generations.close());
            self.generations.has_reached(generation)
        }
    }

    /// Writes `op`, which is in bounds at `offset`, as a record, if there is room. Returns the operation
    /// that awaits its reply, which means nothing unless it fetches.
    #[inline(always)]
    pub(super) fn write_block(&mut self, op: SmallOp, offset: usize) -> Option<OpId> {
        let (SmallOp { verb, source, sink, len, .. }, peer) = (op, self.peer());
        let (size, fetches) = (MAX_HEAD + source.len(), verb.fetches());
        if !self.takes_record(verb.is_atomic())
            || size.max(MAX_HEAD + len) > self.link().capacity()
            || !(self.link().joins(size) || self.links.has_room(peer, size))
            || (fetches && !self.link().may_await(len))
        {
            return None;
        }
        let reply = fetches.then(|| {
            self.links[peer].expect_reply(len);
            self.insert(0, len, Sink::Block(sink), None)
        });
        let head = ToServer::Blocks {
            verb,
            len: len as u32,
            reply,
            window: self.spec.window,
            offset: offset as isize,
        };
        // A neighbour that must be woken is left to the flush, which can serve its letters meanwhile.
        if self.habit.note_record()
            && self.is_passive
            && self.link().ring().is_some_and(|ring| ring.mailbox().bell().is_attended())
        {
            let haste = if fetches { Haste::Urgent } else { Haste::Awaited };
            self.links.write_now(
                peer,
                head,
                source.len(),
                haste,
                #[inline(always)]
                |sent| source.read(sent),
            );
        } else {
            let urgent = self.is_passive || fetches;
            self.links.write(
                peer,
                head,
                source.len(),
                urgent,
                #[inline(always)]
                |sent| source.read(sent),
            );
        }
        self.state.habit.note_batch(self.links[peer].batched());
        self.note_record(fetches, len);
        Some(reply.unwrap_or(OpId(0)))
    }

    /// Stops letting operations through. Returns whether it was open.
    #[inline]
    pub fn close(&mut self) -> bool {
        self.links.close_record(self.peer());
        std::mem::take(&mut self.is_open)
    }

    /// Sends advice, which no flush waits for. Returns whether there was room.
    pub fn send_advice(&mut self, head: ToServer, wait: &mut RoomWait) -> bool {
        let has_room = wait.pursue(self.links, self.state.spec.peer, head.size());
        if has_room {
            self.links.send(self.peer(), head, false);
            self.has_unmarked = true;
        }
        has_room
    }

    /// Has the next flush wait even for advice, and for the news of RDMA that has been sent.
    pub fn mark_everything(&mut self) {
        if std::mem::take(&mut self.has_unmarked) {
            self.mark_sent();
        }
    }

    /// The kernel is about to copy.
    #[inline(always)]
    pub fn note_copy(&mut self) {
        self.copies = self.copies.saturating_add(1);
        self.mark_dirty();
    }

    /// Asks for the lock. The request stays in the batch, for operations to join it.
    pub fn request_lock(&mut self, kind: LockKind, demand: Demand) {
        (self.locking, self.is_passive) = (Locking::Requested(0), true);
        self.send_marked(ToServer::Lock { window: self.spec.window, kind, demand });
    }

    /// Gives up the lock, if it has been asked for. Every operation [is issued](TargetState::is_issued).
    pub fn unlock(&mut self) {
        self.locking = match self.locking {
            Locking::Requested(_) => Locking::Leaving,
            Locking::Granted => Locking::None,
            Locking::None | Locking::Leaving => return,
        };
        self.send_marked(ToServer::Unlock { window: self.spec.window });
    }

    /// Asks for the descriptor if need be, and returns whether it is here.
    #[inline]
    pub fn pursue_descriptor(&mut self) -> bool {
        if let Described::NotAsked = self.described {
            self.described = Described::Coming(Vec::new());
            self.links.send(self.peer(), ToServer::Describe { window: self.spec.window }, true);
        }
        matches!(self.described, Described::Known(_) | Described::Reached(_))
    }

    /// Whether it is safe to touch its memory past the link: the lock is held, and all that earlier epochs
    /// sent has been applied.
    #[inline(always)]
    pub fn has_direct_access(&self) -> bool {
        !self.awaits_grant() && self.link().has_applied(self.closing_mark)
    }

    /// Works towards [that](Self::has_direct_access), and returns whether it holds.
    #[inline(always)]
    pub fn pursue_direct_access(&mut self) -> bool {
        self.links.ask_receipt(self.peer(), self.closing_mark);
        self.has_direct_access()
    }

    /// Notes that an epoch ends with a signal behind its operations, rather than with a flush.
    /// Returns whether some of them may still be unapplied.
    pub fn close_unflushed(&mut self) -> bool {
        self.closing_mark = self.mark;
        !self.link().has_applied(self.mark)
    }

    /// Whether every operation so far is known to be complete at the target.
    #[inline]
    pub fn is_complete(&self) -> bool {
        self.generations.is_empty()
            && self.landing.is_empty()
            && self.is_confirmed(self.mark, self.links)
    }

    /// Starts to wait for the operations so far.
    #[inline]
    pub fn begin_flush(&mut self, goal: Completeness) -> Flush {
        self.copies = 0;
        if goal == Completeness::Remote || !self.generations.is_empty() {
            self.note_flush();
        }
        let generation = self.generations.close();
        let landing = if goal > Completeness::Local { self.landing.close() } else { 0 };
        let mark =
            (goal == Completeness::Remote && self.is_issued()).then(|| self.ask_confirmation());
        if !self.generations.is_empty() {
            self.links.seal(self.peer(), false);
        }
        Flush { target: self.id, goal, generation, landing, mark }
    }

    /// Stands in for a flush, where all [is complete](Self::is_complete).
    #[inline]
    pub fn skip_flush(&mut self) -> Result<()> {
        self.copies = 0;
        self.note_flush();
        self.check_fault()
    }

    #[inline(always)]
    fn note_flush(&mut self) {
        self.state.habit.note_flush(self.links[self.state.spec.peer].batched());
    }

    /// Whether `flush` is over.
    #[inline]
    pub fn poll_flush(&mut self, flush: &mut Flush) -> bool {
        self.generations.has_reached(flush.generation)
            && self.landing.has_reached(flush.landing)
            && (flush.goal < Completeness::Remote || {
                let mark = *flush.mark.get_or_insert_with(|| self.ask_confirmation());
                self.is_confirmed(mark, self.links)
            })
    }

    /// Asks the target to confirm the mark, and returns it. A dynamic target may have faults to
    /// report, which an acknowledgement could overtake.
    #[inline]
    fn ask_confirmation(&mut self) -> u64 {
        let (peer, mark) = (self.peer(), self.mark);
        if !self.spec.is_dynamic {
            self.links.ask_receipt(peer, mark);
        } else if std::mem::replace(&mut self.sync_sent, mark) < mark {
            self.links.send(peer, ToServer::Sync { window: self.spec.window, mark }, true);
            self.links.seal(peer, false);
        }
        mark
    }

    pub(super) fn take_fault(&mut self, error: Error) {
        self.fault.get_or_insert(error);
        self.mark_dirty();
    }

    /// Says what a wait for this target is waiting for.
    #[cold]
    pub fn describe(&self) -> String {
        let rank = self.link().rank();
        match self.holder {
            _ if !self.awaits_grant() => format!("rank {rank} to answer"),
            Some(Some(holder)) => format!("the lock of rank {rank}, which rank {holder} took last"),
            Some(None) => format!("the lock of rank {rank}, which an epoch of lock_all holds"),
            None => format!("the lock of rank {rank}"),
        }
    }
}
