//! Routes what this rank's windows and communicators ask for.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use farside_fabric::shm::cross_memory::Direction;
use farside_fabric::shm::huge;
use smallvec::SmallVec;

use super::{Engine, offers};
use crate::link::{Haste, PeerId};
use crate::memory::{HostBlock, ValidBuffer};
use crate::part::{Place, SmallOp, Transfer, Verb};
use crate::path::{Card, LeaseQuery, Local, NicAtomic, Nics, Role, Tally};
use crate::plan::{Demand, PathTuners, Plan, Route};
use crate::protocol::{
    Access, Claimed, Completeness, Envelope, Exposure, Matcher, Request, SendMode, Server, Sink,
    TargetId, TargetMut, TargetSpec, Ticket, fits_cache,
};
use crate::wire::{MAX_HEAD, ToPath, ToServer};
use crate::{Path, Result};

impl Engine {
    /// Starts to serve a window, which has this number on all its ranks.
    pub fn expose(&mut self, window: u64, exposure: Exposure, tally: Arc<Tally>) {
        self.server.expose(window, exposure);
        self.tallies.insert(window, tally);
    }

    /// Has the next flush of `window` wait for all that its targets have been sent or must be told.
    pub fn prepare_to_withdraw(&mut self, window: u64) {
        for id in self.origin.targets_of(window).to_vec() {
            let peer = self.target(id).peer();
            self.rdma.report(peer, &mut self.links);
            self.target(id).mark_everything();
        }
    }

    /// Forgets a window that has no operation in progress, but for its counters.
    pub fn withdraw(&mut self, window: u64) {
        let mut totals = std::mem::take(&mut self.totals);
        self.add_window_stats(window, &mut totals);
        self.totals = totals;
        self.tallies.remove(&window);
        self.server.withdraw(window);
        self.grants.remove_window(window);
        self.origin.remove_window(window, |peer, part| {
            part.into_iter().for_each(|part| self.rails.remove_remote(part));
            self.rdma.leases.remove_lessor((peer, window), &mut self.rails);
        });
    }

    /// See [`Grants::recall`](crate::path::Grants::recall).
    pub fn recall_lease(&mut self, window: u64, start: usize) -> Option<Request> {
        self.grants.recall(window, start, &mut self.links)
    }

    /// Works towards a lease for a transfer to a dynamic window. Returns whether there is none to wait for.
    pub fn pursue_lease(
        &mut self,
        id: TargetId,
        transfer: &Transfer<'_>,
        query: &mut LeaseQuery,
    ) -> bool {
        let target = &mut self.origin.target(id, &mut self.links);
        self.rdma.leases.pursue(query, target, transfer.place, transfer.len)
    }

    /// Whether this rank may use RDMA on `place`, as far as leases go.
    #[inline]
    pub fn may_reach(&mut self, id: TargetId, place: Place<'_>) -> bool {
        let target = self.origin.target(id, &mut self.links);
        !target.spec().is_dynamic || self.rdma.leases.cover(target.spec(), place)
    }

    pub fn server(&mut self) -> &mut Server {
        &mut self.server
    }

    /// Has this host's leader look at the window's gate.
    pub fn alert_gate(&mut self, window: u64) {
        self.server.alert_gate(window);
        self.advance_server();
    }

    /// Sends a record at once, behind all earlier ones.
    #[inline]
    pub fn signal(&mut self, peer: PeerId, head: ToServer, urgent: bool) {
        self.links.send(peer, head, urgent);
        self.links.seal(peer, false);
    }

    /// The route of RDMA to `peer`, if it is on another host.
    pub fn net_route(&self, peer: PeerId) -> Option<Route> {
        self.links[peer].channel().map(|channel| Route::Net(channel.costs()))
    }

    #[inline(always)]
    pub fn find_target(&self, window: u64, rank: u32) -> Option<TargetId> {
        self.origin.find(window, rank)
    }

    pub fn add_target(&mut self, spec: TargetSpec) -> TargetId {
        self.origin.add(spec)
    }

    #[inline(always)]
    pub fn target(&mut self, id: TargetId) -> TargetMut<'_> {
        self.origin.target(id, &mut self.links)
    }

    /// The targets of `window` that a flush may have to wait for.
    #[inline]
    pub fn dirty_targets(&mut self, window: u64, goal: Completeness) -> SmallVec<[TargetId; 8]> {
        self.origin.dirty_targets(window, goal, &self.links)
    }

    pub fn tuners(&mut self, id: TargetId) -> &mut PathTuners {
        let peer = self.target(id).peer();
        self.origin.tuners(peer)
    }

    /// The NICs, unless they are lent.
    #[inline]
    pub fn nics(&mut self) -> Option<&mut Nics> {
        self.rails.nics_mut()
    }

    /// Has a small operation [join](crate::protocol::Origin::join_record) a record, if it can.
    #[inline(always)]
    pub fn try_join(&mut self, window: u64, rank: u32, op: SmallOp) -> bool {
        self.origin.join_record(window, rank, op, &mut self.links)
    }

    /// The request for the fetches that have just been [joined](Self::try_join) on `rank`.
    #[inline(always)]
    pub fn request_of_burst(&mut self, rank: u32) -> Request {
        self.origin.request_of_burst(rank)
    }

    /// Whether small puts over this rank's best rails go by RDMA.
    pub fn injects(&self) -> bool {
        let close = self.rails.infos().iter().filter(|rail| !rail.spare);
        close.map(|rail| Plan::new(Route::Net(rail.limits.into()), None)).any(|plan| plan.injects())
    }

    /// [Injects](crate::path::Rdma::inject) a put, if it can. That leaves the engine busy, and with nothing
    /// to settle. Before anything but another such put or a [joining](Self::try_join), it must [book](Self::book).
    #[inline(always)]
    pub fn try_inject(&mut self, window: u64, rank: u32, op: SmallOp) -> bool {
        let Some(posted) = self.rdma.inject(window, rank, op, &mut self.rails) else {
            return false;
        };
        if let Err(slot) = posted {
            self.post_injected(slot);
        }
        true
    }

    #[cold]
    #[inline(never)]
    fn post_injected(&mut self, slot: u32) {
        let (rdma, mut context) = self.rdma();
        rdma.book(&mut context);
        rdma.post_slot(slot, &mut context);
    }

    #[inline(always)]
    pub fn book(&mut self) {
        if self.rdma.has_unbooked() {
            self.book_runs();
        }
    }

    #[inline(never)]
    fn book_runs(&mut self) {
        let (rdma, mut context) = self.rdma();
        rdma.book(&mut context);
    }

    /// Lets puts be injected to an open target until it is [closed](Self::close_target), if its plan allows.
    pub fn open_way(&mut self, id: TargetId) -> bool {
        let may = self.target(id).spec().plan.injects() && !self.has_failed();
        let (rdma, mut context) = self.rdma();
        may && rdma.open_way(id, &mut context).is_some()
    }

    /// Stops letting operations through to a target. Returns whether it was open.
    #[inline]
    pub fn close_target(&mut self, id: TargetId) -> bool {
        let TargetSpec { window, rank, .. } = *self.target(id).spec();
        self.rdma.close_way(window, rank);
        self.target(id).close()
    }

    /// Starts a small operation that is in bounds at `offset`, unless that needs a wait. Returns
    /// whether it did. The `request` is complete, and is replaced unless `op` is too.
    #[inline(always)]
    pub fn try_small(
        &mut self,
        id: TargetId,
        op: SmallOp,
        offset: usize,
        path: Path,
        request: Option<&mut Request>,
    ) -> bool {
        let started = match Role::on(path, op.verb) {
            Some(role) => request.is_none() && self.try_small_rdma(id, &op.at(offset), path, role),
            None => self.origin.begin_record(id, op, offset, request, &mut self.links),
        };
        if started {
            self.target(id).count(path, op.len);
        }
        started
    }

    #[inline(never)]
    fn try_small_rdma(
        &mut self,
        id: TargetId,
        transfer: &Transfer<'_>,
        path: Path,
        role: Role,
    ) -> bool {
        let local = self.nics().and_then(|nics| nics.at_once(transfer.local(), transfer.len, role));
        local
            .filter(|_| self.admits(id, transfer, path, &mut Ticket::default()))
            .map(|local| self.submit_rdma(id, transfer, local))
            .is_some()
    }

    /// Works towards issuing `transfer` on `path`, and returns whether it may be submitted. Each try
    /// brings the same `ticket`.
    #[inline]
    pub fn admits(
        &mut self,
        id: TargetId,
        transfer: &Transfer<'_>,
        path: Path,
        ticket: &mut Ticket,
    ) -> bool {
        if path.is_rdma() {
            return self.rdma.admits(&mut self.origin.target(id, &mut self.links), ticket);
        }
        let (mut sender, streams) = self.sender();
        sender.admits(streams, id, transfer, ticket)
    }

    /// Starts a transfer by messages. It gets a request if it wants one and is not complete.
    #[inline]
    pub fn submit(&mut self, id: TargetId, transfer: &Transfer<'_>, path: Path) -> Option<Request> {
        let (peer, (mut sender, streams)) = (self.target(id).peer(), self.sender());
        let request = sender.submit(streams, id, transfer, path);
        if !self.streams.is_idle(peer) {
            self.start_transfers(peer);
        }
        request
    }

    /// Starts a transfer by RDMA, which [may reach](Self::may_reach) its place. It gets a request if it wants one.
    #[inline]
    pub fn submit_rdma(
        &mut self,
        id: TargetId,
        transfer: &Transfer<'_>,
        local: Local,
    ) -> Option<Request> {
        let mut target = self.origin.target(id, &mut self.links);
        let (peer, request) =
            (target.peer(), self.rdma.submit(id, &mut target, transfer, local, &mut self.rails));
        self.start_transfers(peer);
        request
    }

    pub(super) fn start_transfers(&mut self, peer: PeerId) {
        self.advance_transfers(peer);
        self.links.activate(peer);
    }

    /// Asks a neighbour to [assist](crate::path::assist) with `overlaps`, unless there is no room to.
    /// Once the request is complete, `copied` says whether it did.
    pub fn ask_assistance(
        &mut self,
        id: TargetId,
        direction: Direction,
        overlaps: &[u8],
        copied: &Arc<AtomicBool>,
    ) -> Option<Request> {
        let (TargetSpec { peer, window, .. }, request) =
            (*self.target(id).spec(), Request::pending());
        let len = MAX_HEAD + overlaps.len();
        if len > self.links[peer].capacity() || !self.links.has_room(peer, len) {
            return None;
        }
        let reply = self.target(id).begin_operation(Sink::Flag(Arc::clone(copied)), Some(&request));
        self.origin.expect_reply(reply, 1, &mut self.links);
        self.origin.release(reply);
        let head = ToPath::Assist { window, direction, reply };
        self.links.write(peer, head, overlaps.len(), true, |to| to.copy_from_slice(overlaps));
        self.links.seal(peer, false);
        Some(request)
    }

    /// Counts a copy of `len` among this rank's `addresses`. The pages that it makes hot become huge, in an errand.
    pub fn note_own_copy(&mut self, addresses: Range<usize>, len: usize) {
        for address in self.heat.add(addresses, len) {
            let note = move |engine: &mut Self, is_huge| engine.heat.set_huge(address, is_huge);
            self.later(move || huge::collapse(address), note);
        }
    }

    /// The same among the `addresses` of a neighbour, which sees to its pages in its next wait.
    pub fn note_neighbours_copy(&mut self, id: TargetId, addresses: Range<usize>, len: usize) {
        let peer = self.target(id).peer();
        for address in self.origin.tuners(peer).heat.add(addresses, len) {
            if self.links[peer].takes_at_once(MAX_HEAD) {
                self.links.write_now(peer, ToPath::Collapse { address }, 0, Haste::None, |_| ());
            }
        }
    }

    pub fn rail_infos(&self) -> &[farside_fabric::transport::RailInfo] {
        self.rails.infos()
    }

    /// The network over which this rank can use NIC atomics, if any, which it is about to do.
    pub fn atomic_network(&mut self) -> Option<u64> {
        let (rail, network) = NicAtomic::rail(self.rails.infos())?;
        self.recovery.atomic_rail = Some(rail);
        let mut channels = self.links.peers().filter_map(|peer| self.links[peer].channel());
        let is_out =
            channels.any(|it| it.missed_lanes().any(|(lane, was_up)| was_up && lane.rail == rail));
        (!is_out && self.rails.why_closed(rail).is_none()).then_some(network)
    }

    /// Whether the rails of `peer` are known. Those of a neighbour matter only to NIC atomics.
    pub fn has_cards(&self, peer: PeerId) -> bool {
        !self.rails.cards_of(peer).is_empty()
    }

    pub fn add_cards(&mut self, peer: PeerId, cards: Vec<Card>) {
        self.rails.introduce(peer, cards);
    }

    /// See [`NicAtomic::pursue`].
    pub fn pursue_atomic(
        &mut self,
        id: TargetId,
        atomic: &mut NicAtomic,
        is_overdue: bool,
    ) -> Result<Option<u64>> {
        let mut target = self.origin.target(id, &mut self.links);
        let (peer, old) = (
            target.peer(),
            atomic.pursue(&mut target, &mut self.rdma, &mut self.rails, is_overdue),
        );
        self.links.activate(peer);
        old
    }

    #[inline(always)]
    pub fn matcher(&mut self) -> &mut Matcher {
        &mut self.matcher
    }

    /// Whether a message of `len` bytes would travel at once now.
    pub fn is_eager(&mut self, peer: PeerId, len: usize, mode: SendMode) -> bool {
        self.outbox.is_eager(peer, len, mode, &self.links)
    }

    /// See [`Outbox::lacks_room`](crate::protocol::Outbox::lacks_room).
    pub fn lacks_room(&mut self, peer: PeerId, len: usize, mode: SendMode) -> bool {
        self.outbox.lacks_room(peer, len, mode, &self.links)
    }

    /// See [`Outbox::is_behind`](crate::protocol::Outbox::is_behind).
    pub fn is_behind(&mut self, peer: PeerId) -> &mut bool {
        self.outbox.is_behind(peer)
    }

    /// Sends a message that [is eager](Self::is_eager), from the host.
    pub fn send(
        &mut self,
        peer: PeerId,
        envelope: Envelope,
        data: ValidBuffer<'_>,
        mode: SendMode,
    ) {
        self.matcher.add_credit(peer, &mut self.links);
        self.outbox.send(peer, envelope, data, mode, &mut self.links);
    }

    /// The fast path of a [short](crate::protocol::Outbox::is_short) message to a `rank` that has been met. If it takes
    /// `block`, it returns whether that has left anything to [settle](Self::settle).
    #[inline(always)]
    pub fn try_send(
        &mut self,
        rank: u32,
        envelope: Envelope,
        block: HostBlock,
        mode: SendMode,
    ) -> Option<bool> {
        let (peer, active) = (self.links.find(rank)?, self.links.active().len());
        self.outbox.is_short(peer, block.len(), mode, &self.links).then_some(())?;
        self.matcher.add_credit(peer, &mut self.links);
        self.outbox.send_short(peer, envelope, block, mode, &mut self.links);
        Some(self.links.has_news() || self.links.active().len() != active)
    }

    /// The path of a get from `peer`, where there are rails to it.
    pub(super) fn path_of_get(&self, peer: PeerId, demand: Demand) -> Option<Path> {
        Some(Plan::new(self.net_route(peer)?, None).path(&demand))
    }

    /// Whether a receiver with a dense buffer would read `data` by RDMA, if it were registered.
    pub fn would_be_read(&self, peer: PeerId, data: ValidBuffer<'_>) -> bool {
        let (layout, count) = (data.raw().layout, data.count());
        let target_density = Demand::density(layout, count);
        let demand = Demand { target_density, ..Demand::block(Verb::Get, data.len()) };
        self.path_of_get(peer, demand).is_some_and(Path::is_rdma) && fits_cache(layout)
    }

    /// Offers `data`, for RDMA too if its `local` side is registered.
    pub fn offer(
        &mut self,
        peer: PeerId,
        envelope: Envelope,
        data: ValidBuffer<'_>,
        local: Option<Local>,
    ) -> Request {
        let registration = local.and_then(Local::into_registration);
        let access = match &registration {
            Some((it, offset)) => {
                Access::Registered { keys: it.keys(), offset: *offset, keeper: Arc::clone(it) as _ }
            }
            None => offers::crossing_block(self, peer, data, data.len())
                .map_or(Access::None, Access::Block),
        };
        self.outbox.offer(peer, envelope, data, access, &mut self.layouts, &mut self.links)
    }

    #[inline(never)]
    pub fn recv_claimed(&mut self, message: Claimed, sink: ValidBuffer<'_>) -> Request {
        let (request, delivery) = self.matcher.receive_claimed(message, sink, &mut self.links);
        if let Some(slow) = self.deliver(delivery) {
            self.later(move || drop(slow.run()), |_, ()| ());
        }
        request
    }

    /// Cancels a receive, or starts to cancel a send, unless it has been matched.
    pub fn cancel(&mut self, request: &Request) {
        if !self.outbox.cancel(request, &mut self.links) {
            self.matcher.cancel(request);
        }
    }
}
