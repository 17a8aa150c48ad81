//! The origin's side: the targets that this rank has touched, and its operations in progress.

use std::cell::Cell;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use slab::Slab;
use smallvec::SmallVec;

use super::{Handled, Outcome, Request, Slow, Status};
use crate::link::{Links, PeerId, PerPeer};
use crate::part::{Extent, SmallOp, out_of_bounds};
use crate::plan::{LaneCosts, PathTuners, Plan};
use crate::wire::{Malformed, OpId, ToOrigin};
use crate::{Error, Path, Stats};

mod burst;
mod habit;
mod operations;
mod targets;
#[cfg(test)]
mod tests;
mod ticket;

use burst::Bursts;
use operations::Operation;
pub use operations::{Completion, Sink};
use targets::TargetState;
pub use targets::{Completeness, Flush, TargetMut};
pub use ticket::{RoomWait, Ticket, TransferQueue};

/// One rank of one window, as this origin names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TargetId(u32);

/// Memory of a peer, as this rank's rails name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteId(pub u32);

/// What is known about a target when it is first touched.
#[derive(Clone, Copy)]
pub struct TargetSpec {
    pub window: u64,
    /// Its rank in the window.
    pub rank: u32,
    pub peer: PeerId,
    /// If it is not known, the target's descriptor gives it.
    pub extent: Option<Extent>,
    pub is_dynamic: bool,
    pub plan: Plan,
}

/// What an origin on another host must know for RDMA, or where parts differ.
#[derive(Serialize, Deserialize)]
pub struct Descriptor {
    pub extent: Extent,
    /// Those of the target's rails that have registered the part.
    pub keys: Box<[u8]>,
}

#[derive(Default)]
struct WindowTargets {
    all: Vec<TargetId>,
    /// Those that may have work outstanding.
    dirty: Vec<TargetId>,
}

#[derive(Default)]
struct PeerTargets {
    by_window: FxHashMap<u64, TargetId>,
    tuners: Option<Box<PathTuners>>,
}

#[derive(Default)]
pub struct Origin {
    targets: Slab<TargetState>,
    /// By window and rank, and the last that was asked for.
    ids: FxHashMap<(u64, u32), TargetId>,
    last: Cell<Option<(u64, u32, TargetId)>>,
    windows: FxHashMap<u64, WindowTargets>,
    peers: PerPeer<PeerTargets>,
    operations: Slab<Operation>,
    bursts: Bursts,
}

impl Origin {
    /// The target `rank` of `window`, if it has been touched.
    #[inline(always)]
    pub fn find(&self, window: u64, rank: u32) -> Option<TargetId> {
        match self.last.get() {
            Some((last_window, last_rank, id)) if (last_window, last_rank) == (window, rank) => {
                Some(id)
            }
            _ => self.look_up(window, rank),
        }
    }

    #[inline(never)]
    fn look_up(&self, window: u64, rank: u32) -> Option<TargetId> {
        self.ids
            .get(&(window, rank))
            .copied()
            .inspect(|&id| self.last.set(Some((window, rank, id))))
    }

    /// Adds a target, unless it is known.
    pub fn add(&mut self, spec: TargetSpec) -> TargetId {
        *self.ids.entry((spec.window, spec.rank)).or_insert_with(|| {
            let id = TargetId(self.targets.insert(TargetState::new(spec)) as u32);
            self.windows.entry(spec.window).or_default().all.push(id);
            self.peers.entry(spec.peer).by_window.insert(spec.window, id);
            id
        })
    }

    #[inline(always)]
    pub fn target<'a>(&'a mut self, id: TargetId, links: &'a mut Links) -> TargetMut<'a> {
        TargetMut::new(
            id,
            &mut self.targets[id.0 as usize],
            &mut self.windows,
            &mut self.operations,
            links,
        )
    }

    /// Writes `op`, which is in bounds at `offset`, as a record. Returns whether there was room. If
    /// it fetches, it replaces the `request` with its own.
    #[inline(always)]
    pub fn begin_record(
        &mut self,
        id: TargetId,
        op: SmallOp,
        offset: usize,
        request: Option<&mut Request>,
        links: &mut Links,
    ) -> bool {
        let mut target = self.target(id, links);
        let Some(fetch) = target.write_block(op, offset) else { return false };
        // Behind a lock request, each operation must be measured against what may be parked.
        if let (false, true, &spec) =
            (target.awaits_grant(), target.link().has_batch(), target.spec())
            && let Some((ended, traffic)) = self.bursts.begin(id, spec, op, fetch, links)
        {
            self.targets[ended.0 as usize].add_traffic(Path::ActiveMessage, traffic);
        }
        if let Some(request) = request.filter(|_| op.verb.fetches()) {
            *request = self.request_of(fetch);
        }
        true
    }

    /// The request for all the fetches in the open record to `rank`.
    #[inline(always)]
    pub fn request_of_burst(&mut self, rank: u32) -> Request {
        self.request_of(self.bursts.fetch(rank))
    }

    #[inline(always)]
    fn request_of(&mut self, OpId(key): OpId) -> Request {
        let new =
            || Box::new(Completion { request: Request::pending(), outcome: Ok(Status::default()) });
        self.operations[key as usize].completion.get_or_insert_with(new).request.clone()
    }

    /// Adds `op` to such a record, if that is the last in its link, is like it and has room. Returns
    /// whether it did.
    #[inline(always)]
    pub fn join_record(&mut self, window: u64, rank: u32, op: SmallOp, links: &mut Links) -> bool {
        self.bursts.join(window, rank, op, &mut self.operations, links).is_some()
    }

    pub fn targets_of(&self, window: u64) -> &[TargetId] {
        self.windows.get(&window).map_or(&[], |targets| &targets.all)
    }

    /// The targets of `window` that a flush may have to wait for.
    #[inline]
    pub fn dirty_targets(
        &mut self,
        window: u64,
        goal: Completeness,
        links: &Links,
    ) -> SmallVec<[TargetId; 8]> {
        let mut awaited = SmallVec::new();
        if let Some(WindowTargets { dirty, .. }) = self.windows.get_mut(&window) {
            dirty
                .retain(|&id| self.targets[id.0 as usize].review(goal, links, || awaited.push(id)));
        }
        awaited
    }

    /// Forgets the targets of a window that has no operation in progress. `removed` gets the peer and the
    /// memory of each.
    pub fn remove_window(
        &mut self,
        window: u64,
        mut removed: impl FnMut(PeerId, Option<RemoteId>),
    ) {
        for id in self.windows.remove(&window).unwrap_or_default().all {
            let target = self.targets.remove(id.0 as usize);
            let TargetSpec { rank, peer, .. } = *target.spec();
            self.ids.remove(&(window, rank));
            self.peers.entry(peer).by_window.remove(&window);
            removed(peer, target.remote());
        }
        self.last.set(None);
        self.bursts.remove_window(window);
    }

    /// Other lanes lead to `peer` now, so its targets get new plans.
    pub fn replan(&mut self, peer: PeerId, costs: LaneCosts) {
        for id in self.peers.entry(peer).by_window.values() {
            self.targets[id.0 as usize].replan(costs);
        }
    }

    pub fn tuners(&mut self, peer: PeerId) -> &mut PathTuners {
        self.peers.entry(peer).tuners.get_or_insert_default()
    }

    /// Adds the counters of one window to `stats`.
    pub fn add_stats(&self, window: u64, links: &Links, stats: &mut Stats) {
        self.targets_of(window)
            .iter()
            .for_each(|id| self.targets[id.0 as usize].add_stats(links, stats));
        for (id, traffic) in self.bursts.traffic(window) {
            stats.add(
                Path::ActiveMessage,
                links[self.targets[id.0 as usize].spec().peer].rank(),
                traffic,
            );
        }
    }

    pub fn has_operations(&self) -> bool {
        !self.operations.is_empty()
    }

    /// Starts to fetch a message. The operation is held until it is [released](Self::release).
    pub fn begin_receive(&mut self, peer: PeerId, sink: Sink, completion: Completion) -> OpId {
        let completion = Some(Box::new(completion));
        OpId(self.operations.insert(Operation {
            peer,
            target: None,
            holds: 1,
            expected: 0..0,
            sink,
            completion,
        }) as u32)
    }

    /// Keeps an operation from completing until it is released once more.
    #[inline]
    pub fn hold(&mut self, op: OpId) {
        self.operations[op.0 as usize].holds += 1;
    }

    #[inline]
    pub fn release(&mut self, op: OpId) {
        self.operations[op.0 as usize].holds -= 1;
        self.complete_if_done(op);
    }

    /// The peer is being asked for the next `len` bytes of `op`.
    #[inline]
    pub fn expect_reply(&mut self, op: OpId, len: usize, links: &mut Links) {
        let operation = &mut self.operations[op.0 as usize];
        operation.expected.end += len;
        links[operation.peer].expect_reply(len);
    }

    #[inline(always)]
    fn complete_if_done(&mut self, OpId(key): OpId) {
        let operation = &self.operations[key as usize];
        if operation.holds > 0 || !operation.expected.is_empty() {
            return;
        }
        let Operation { target, completion, .. } = self.operations.remove(key as usize);
        if let Some((id, generation)) = target {
            self.targets[id.0 as usize].end_operation(generation);
        }
        if let Some(completion) = completion {
            completion.request.complete(completion.outcome);
        }
    }

    #[inline(always)]
    pub fn handle(
        &mut self,
        peer: PeerId,
        head: ToOrigin,
        payload: &[u8],
        links: &mut Links,
    ) -> Handled {
        match head {
            ToOrigin::Reply { op } => self.take_reply(peer, op, payload, links),
            _ => self.take_answer(peer, head, payload, links).map(|()| None),
        }
    }

    #[inline(always)]
    fn take_reply(&mut self, peer: PeerId, op: OpId, bytes: &[u8], links: &mut Links) -> Handled {
        let (operation, position) = self.arrive(peer, op, bytes.len(), links)?;
        if let Sink::Buffer(sink) = &operation.sink
            && sink.get().needs_driver()
        {
            let (sink, bytes) = (sink.clone(), bytes.to_vec());
            operation.holds += 1;
            return Ok(Some(Slow::new(move || {
                sink.get().write(position, &bytes);
                Outcome::Release(op)
            })));
        }
        operation.sink.fill(position, bytes);
        self.complete_if_done(op);
        Ok(None)
    }

    /// The next `len` bytes of `op` are due no more. Returns their position.
    #[inline(always)]
    fn arrive(
        &mut self,
        peer: PeerId,
        op: OpId,
        len: usize,
        links: &mut Links,
    ) -> Result<(&mut Operation, usize), Malformed> {
        let operation = self.operations.get_mut(op.0 as usize);
        let operation =
            operation.filter(|it| it.peer == peer && (1..=it.expected.len()).contains(&len));
        let operation = operation.ok_or(Malformed("a reply that was not asked for"))?;
        links[peer].reply_arrived(len);
        let position = operation.expected.start;
        operation.expected.start += len;
        Ok((operation, position))
    }

    #[inline(never)]
    fn take_answer(
        &mut self,
        peer: PeerId,
        head: ToOrigin,
        payload: &[u8],
        links: &mut Links,
    ) -> Result<(), Malformed> {
        let id = |window| {
            self.peers
                .get(peer)
                .and_then(|peer| peer.by_window.get(&window).copied())
                .ok_or(Malformed("no such target"))
        };
        match head {
            ToOrigin::Reply { .. } => unreachable!("a reply is for an operation"),
            ToOrigin::Grant { window, .. } => self.target(id(window)?, links).take_grant()?,
            ToOrigin::Queued { window, holder } => {
                self.target(id(window)?, links).take_holder(holder)
            }
            ToOrigin::Synced { window, mark } => self.target(id(window)?, links).take_synced(mark),
            ToOrigin::Descriptor { window, total } => {
                self.target(id(window)?, links).take_descriptor(total as usize, payload)?
            }
            ToOrigin::Fault { window, verb, start, end, reply, len } => {
                let id = id(window)?;
                let error = out_of_bounds(
                    verb.name(),
                    self.targets[id.0 as usize].spec().rank,
                    Some(start..end),
                    None,
                );
                let unreported = match reply {
                    Some(op) => self.fail_fetch(peer, op, len as usize, error, links)?,
                    None => Some(error),
                };
                unreported.into_iter().for_each(|error| self.target(id, links).take_fault(error));
            }
        }
        Ok(())
    }

    /// The next `len` bytes of `op` will not come. Hands `error` back unless a request reports it.
    fn fail_fetch(
        &mut self,
        peer: PeerId,
        op: OpId,
        len: usize,
        error: Error,
        links: &mut Links,
    ) -> Result<Option<Error>, Malformed> {
        let mut error = Some(error);
        if let Some(completion) = &mut self.arrive(peer, op, len, links)?.0.completion {
            completion.outcome = error.take().map_or(Ok(Default::default()), Err);
        }
        self.complete_if_done(op);
        Ok(error)
    }
}
