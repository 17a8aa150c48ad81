//! The records that an origin sends to one target, and the flushes that wait for them.

use std::ops::{Deref, DerefMut};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::{Completeness, Described, Flush, Locking, TargetState};
use crate::link::{Haste, Link, Links, PeerId};
use crate::part::gate::Demand;
use crate::part::{LockKind, SmallOp, Verb};
use crate::protocol::origin::operations::{Completion, Operation, Sink};
use crate::protocol::origin::{RoomWait, TargetId, Ticket, WindowTargets};
use crate::protocol::{Request, Status};
use crate::wire::{Head, MAX_HEAD, OpId, ToServer};
use crate::{Error, Result};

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
    pub(in crate::protocol::origin) fn new(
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

    /// Starts an operation, which is held until it is [released](crate::protocol::origin::Origin::release).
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
    pub(in crate::protocol::origin) fn write_block(
        &mut self,
        op: SmallOp,
        offset: usize,
    ) -> Option<OpId> {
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

    pub(in crate::protocol::origin) fn take_fault(&mut self, error: Error) {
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
