//! The two RDMA paths: straight between the user's blocks, or through the staging area. They carry puts,
//! gets, and the reads of a long message by its receiver.
//!
//! A write is kept until it has *landed* in the target's memory, since a lane may fail before that. If
//! it is staged, the user's buffer is free long before.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use farside_datatype::Cursor;
use slab::Slab;

use super::leases::{LeaseId, Leases};
use super::registration::Way;
use super::staging::{CHUNK, Staging};
use super::{Local, Rails};
use crate::link::{Channel, Lane, Links, PeerId, PerPeer};
use crate::part::{HeldPlace, Place, Transfer, Verb};
use crate::protocol::{
    Fetch, Origin, Readable, RemoteId, Request, Sink, TargetId, TargetMut, Ticket, TransferQueue,
};
use crate::stats::Traffic;
use crate::wire::{OpId, SendId, ToOutbox};

mod inject;
mod piece;
mod report;

use inject::Injector;
use piece::Owner;
pub use piece::{Piece, Stage};
use report::{NO_WINDOW, UnreportedRdma};

/// The pieces of transfers in flight to one peer, and as many injected ones.
const MAX_PIECES: usize = 512;
/// A longer write would hold up the messages behind it.
pub const MAX_PIECE: usize = 8 << 20;

struct RdmaTransfer {
    peer: PeerId,
    purpose: Purpose,
    /// It is held for as long as the user's buffer is needed.
    op: Option<OpId>,
    writes: bool,
    local: Local,
    remote: RemoteId,
    place: HeldPlace,
    /// The packed bytes that are not yet cut into pieces.
    uncut: Range<usize>,
    /// How many a staged write has yet to copy, and how many have yet to arrive.
    unstaged: usize,
    unmoved: usize,
}

#[derive(Clone, Copy)]
enum Purpose {
    Access { target: TargetId, generation: u64, notify: Option<u32>, lease: Option<LeaseId> },
    Receive(SendId),
}

#[derive(Default)]
struct Queue {
    /// The transfers that are not wholly cut, the oldest first.
    transfers: TransferQueue<u32>,
    /// The pieces that wait for a lane.
    waiting: VecDeque<Piece>,
    /// The pieces of transfers that have not ended, and the injected ones.
    pieces: usize,
    injected: usize,
    /// The injected ones that have.
    landed: u64,
    unreported: UnreportedRdma,
}

impl Queue {
    /// The lane for its next piece. Frames take a lane's room first, and could take all of it for ever.
    /// So a piece needs no room while no other is in flight.
    fn lane(&self, channel: &Channel) -> Option<Lane> {
        let is_alone = self.pieces <= self.waiting.len();
        channel.lane_for_rdma().or_else(|| channel.lane_for_short_rdma().filter(|_| is_alone))
    }
}

/// What RDMA acts on.
pub struct RdmaContext<'a> {
    pub origin: &'a mut Origin,
    pub links: &'a mut Links,
    pub rails: &'a mut Rails,
}

#[derive(Default)]
pub struct Rdma {
    transfers: Slab<RdmaTransfer>,
    queues: PerPeer<Queue>,
    staging: Option<Staging>,
    injector: Option<Box<Injector>>,
    /// A bit for each of its ways that has an open run.
    unbooked: u64,
    stages: Vec<Stage>,
    pub leases: Leases,
    longest: usize,
    message_reads: u64,
}

impl Rdma {
    /// Whether a transfer to `peer` is under way.
    #[inline(always)]
    pub fn has_transfers(&self, peer: PeerId) -> bool {
        let is_busy = |it: &Queue| it.pieces + it.injected > 0 || !it.transfers.is_empty();
        self.queues.get(peer).is_some_and(is_busy)
    }

    #[inline(always)]
    pub fn is_idle(&self, peer: PeerId) -> bool {
        !self.has_transfers(peer) && self.queues.get(peer).is_none_or(|it| it.unreported.is_empty())
    }

    /// The bytes in the longest write or read so far.
    pub fn longest(&self) -> usize {
        self.longest
    }

    /// The reads so far that were for no window.
    pub fn message_reads(&self) -> u64 {
        self.message_reads
    }

    #[inline(always)]
    pub fn has_stages(&self) -> bool {
        !self.stages.is_empty()
    }

    pub fn take_stages(&mut self) -> Vec<Stage> {
        std::mem::take(&mut self.stages)
    }

    /// Works towards RDMA to `target`, and returns whether a transfer may be [submitted](Self::submit).
    #[inline]
    pub fn admits(&mut self, target: &mut TargetMut<'_>, ticket: &mut Ticket) -> bool {
        let queue = self.queues.entry(target.peer());
        (target.spec().is_dynamic || target.pursue_descriptor()) & target.pursue_direct_access()
            && queue.transfers.admits(ticket)
            && ticket.injected.is_within(MAX_PIECES, queue.injected, queue.landed)
    }

    /// Queues a put or a get of at least a byte. On a dynamic window, a lease covers it.
    #[inline]
    pub fn submit(
        &mut self,
        id: TargetId,
        target: &mut TargetMut<'_>,
        transfer: &Transfer<'_>,
        local: Local,
        rails: &mut Rails,
    ) -> Option<Request> {
        let Transfer { verb, mut place, len, notify, wants_request, .. } = *transfer;
        let (remote, lease) = if target.spec().is_dynamic {
            let (lease, remote) = self.leases.begin_use(target.spec(), &mut place);
            (remote, Some(lease))
        } else {
            (target.remote_or(|keys| rails.add_remote(keys)), None)
        };
        let request = wants_request.then(Request::pending);
        let op = target.begin_operation(Sink::None, request.as_ref());
        let purpose =
            Purpose::Access { target: id, generation: target.begin_rdma(), notify, lease };
        self.enqueue(target.peer(), purpose, op, verb, local, (remote, place, len));
        request
    }

    /// Queues the reads of at least a byte of an offer that is `readable`.
    pub fn receive(
        &mut self,
        fetch: Fetch,
        readable: &Readable,
        local: Local,
        cx: RdmaContext<'_>,
    ) {
        let Fetch { peer, send, len, completion, .. } = fetch;
        let op = cx.origin.begin_receive(peer, Sink::None, completion);
        let theirs = (cx.rails.add_remote(&readable.keys), readable.place.get(), len);
        self.enqueue(peer, Purpose::Receive(send), op, Verb::Get, local, theirs);
    }

    #[inline]
    fn enqueue(
        &mut self,
        peer: PeerId,
        purpose: Purpose,
        op: OpId,
        verb: Verb,
        local: Local,
        (remote, place, len): (RemoteId, Place<'_>, usize),
    ) {
        let key = self.transfers.insert(RdmaTransfer {
            peer,
            purpose,
            op: Some(op),
            writes: verb == Verb::Put,
            local,
            remote,
            place: place.hold(),
            uncut: 0..len,
            unstaged: len,
            unmoved: len,
        });
        self.queues.entry(peer).transfers.push_back(key as u32);
    }

    /// Hands pieces to the lanes to `peer` while they have room. Returns whether any left.
    pub fn advance(&mut self, peer: PeerId, cx: &mut RdmaContext<'_>) -> bool {
        let mut moved = false;
        while let Some(lane) = self.queues.entry(peer).lane(cx.links.channel(peer))
            && let Some(piece) =
                self.queues.entry(peer).waiting.pop_front().or_else(|| self.cut(peer, cx))
        {
            let region = match (piece.slot, piece.owner) {
                (None, Owner::Transfer(key, _)) => match &self.transfers[key as usize].local.way {
                    Way::Registered(registration) => registration.region(lane.rail),
                    _ => None,
                },
                _ => self.staging.as_ref().and_then(|staging| staging.region(lane.rail)),
            };
            let (len, posted) = (piece.local.len(), cx.rails.post(peer, lane, piece, region));
            let Ok(done) =
                posted.map_err(|piece| self.queues.entry(peer).waiting.push_front(piece))
            else {
                cx.links.channel(peer).want(lane);
                break;
            };
            cx.links.channel(peer).begin_rdma(lane, len);
            done.into_iter().for_each(|piece| self.completed(lane, piece, cx));
            moved = true;
        }
        moved
    }

    /// Cuts the next overlap of a block on each side, unless enough are in flight.
    fn cut(&mut self, peer: PeerId, cx: &mut RdmaContext<'_>) -> Option<Piece> {
        loop {
            let (queue, channel) = (self.queues.entry(peer), cx.links.channel(peer));
            let key = *queue.transfers.front_mut().filter(|_| queue.pieces < MAX_PIECES)?;
            let RdmaTransfer { writes, local, remote, place, uncut, .. } =
                &mut self.transfers[key as usize];
            let largest = if local.is_copied() { CHUNK } else { MAX_PIECE }.min(channel.max_rdma());
            let wanted = channel.chunk(uncut.len(), largest).min(uncut.len());
            let (place, position, buffer) = (place.get(), uncut.start, local.buffer.get());
            let (offset, len) = Cursor::at(place.layout, place.count, position)
                .next_block(wanted)
                .expect("the target has these bytes");
            let (slot, bytes) = if local.is_copied() {
                let nics = cx.rails.nics()?;
                let staging = self.staging.get_or_insert_with(|| Staging::new(nics.staging()));
                staging.take(len, peer).map(|(slot, bytes)| (Some(slot), bytes))?
            } else {
                (None, buffer.blocks(position)(len).expect("the origin has these bytes"))
            };
            uncut.start += bytes.len();
            queue.pieces += 1;
            if uncut.start == uncut.end {
                queue.transfers.pop_front();
            }
            let piece = Piece {
                owner: Owner::Transfer(key, position),
                writes: *writes,
                local: bytes,
                remote: *remote,
                offset: (place.offset + offset) as usize,
                slot,
                failures: (0, 0),
            };
            if piece.writes && slot.is_some() {
                if buffer.needs_driver() {
                    self.stages.push(Stage(piece, local.buffer.clone()));
                    continue;
                }
                piece.stage(&local.buffer);
                self.note_staged(key, bytes.len(), cx.origin);
            }
            return Some(piece);
        }
    }

    /// Another `len` bytes of a write have been copied. After the last, the user has its buffer back.
    fn note_staged(&mut self, key: u32, len: usize, origin: &mut Origin) {
        let transfer = &mut self.transfers[key as usize];
        transfer.unstaged -= len;
        transfer
            .op
            .take_if(|_| transfer.unstaged == 0)
            .into_iter()
            .for_each(|op| origin.release(op));
    }

    /// Takes back the piece of a [`Stage`].
    pub fn staged(&mut self, piece: Piece, cx: &mut RdmaContext<'_>) {
        let Owner::Transfer(key, _) = piece.owner else { unreachable!("only those have stages") };
        if piece.writes {
            self.note_staged(key, piece.local.len(), cx.origin);
            self.queues.entry(self.transfers[key as usize].peer).waiting.push_back(piece);
        } else {
            self.end_piece(key, piece, cx);
        }
    }

    /// Queues a piece again, because its lane has been severed or closed.
    #[cold]
    pub fn take_back(&mut self, peer: PeerId, lane: Lane, piece: Piece, links: &mut Links) {
        links.channel(peer).end_rdma(lane, piece.local.len(), false);
        links.activate(peer);
        self.queues.entry(peer).waiting.push_back(piece);
    }

    /// A write is in the target's memory, or a read's data is here.
    pub fn completed(&mut self, lane: Lane, piece: Piece, cx: &mut RdmaContext<'_>) {
        let key = match piece.owner {
            Owner::Transfer(key, _) => key,
            Owner::Injected(slot) => {
                return self.landed_as_piece(slot, lane, piece.local.len(), cx);
            }
        };
        let (&RdmaTransfer { peer, purpose, .. }, len) =
            (&self.transfers[key as usize], piece.local.len());
        cx.links.channel(peer).end_rdma(lane, len, true);
        self.longest = self.longest.max(len);
        match purpose {
            Purpose::Access { target, .. } => self.count(
                &mut cx.origin.target(target, cx.links),
                lane,
                piece.writes,
                Traffic::one(len),
                cx.rails,
            ),
            Purpose::Receive(_) => {
                self.message_reads += 1;
                self.count_bytes(peer, NO_WINDOW, lane, false, Traffic::one(len), cx.rails);
            }
        }
        let buffer = &self.transfers[key as usize].local.buffer;
        if !piece.writes && piece.slot.is_some() {
            if buffer.get().needs_driver() {
                return self.stages.push(Stage(piece, buffer.clone()));
            }
            piece.stage(buffer);
        }
        self.end_piece(key, piece, cx);
    }

    fn end_piece(&mut self, key: u32, piece: Piece, cx: &mut RdmaContext<'_>) {
        let transfer = &mut self.transfers[key as usize];
        transfer.unmoved -= piece.local.len();
        let RdmaTransfer { peer, unmoved, .. } = *transfer;
        self.queues.entry(peer).pieces -= 1;
        if let (Some(slot), Some(staging)) = (piece.slot, &mut self.staging) {
            staging.give_back(slot, peer);
        }
        if unmoved > 0 {
            return;
        }
        let RdmaTransfer { purpose, op, remote, .. } = self.transfers.remove(key as usize);
        match purpose {
            Purpose::Access { target, generation, notify, lease } => {
                cx.origin.target(target, cx.links).end_rdma(generation, notify);
                lease.into_iter().for_each(|lease| self.leases.end_use(lease, cx.links, cx.rails));
            }
            Purpose::Receive(send) => {
                cx.rails.remove_remote(remote);
                cx.links.send(peer, ToOutbox::Taken { send }, false);
                cx.links.seal(peer, false);
            }
        }
        op.into_iter().for_each(|op| cx.origin.release(op));
    }

    /// Counts writes, reads or atomics on a window.
    pub(super) fn count(
        &mut self,
        target: &mut TargetMut<'_>,
        lane: Lane,
        writes: bool,
        traffic: Traffic,
        rails: &mut Rails,
    ) {
        target.count_rdma(traffic.operations);
        self.count_bytes(target.peer(), target.spec().window, lane, writes, traffic, rails);
    }

    fn count_bytes(
        &mut self,
        peer: PeerId,
        window: u64,
        lane: Lane,
        writes: bool,
        traffic: Traffic,
        rails: &mut Rails,
    ) {
        let [written, read] = [writes, !writes].map(|it| if it { traffic.bytes } else { 0 });
        rails.count(lane.rail, written, read);
        self.queues.entry(peer).unreported.add(
            window,
            traffic.operations as u32,
            lane.peer_rail,
            [written, read],
        );
    }

    pub fn tick(&mut self, peer: PeerId, now: Duration, links: &mut Links) {
        self.queues.get_mut(peer).into_iter().for_each(|it| it.unreported.tick(peer, now, links));
    }

    /// Tells `peer` about the RDMA that it has not heard of.
    pub fn report(&mut self, peer: PeerId, links: &mut Links) {
        self.queues.get_mut(peer).into_iter().for_each(|it| it.unreported.send(peer, links));
    }
}
