//! The two RDMA paths: straight between the user's blocks, or through packed chunks.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use farside_datatype::Cursor;
use slab::Slab;
use smallvec::SmallVec;

use super::messages::MAX_QUEUED;
use super::registration::{CHUNK, CHUNKS};
use super::{Local, Rails, Regions};
use crate::Path;
use crate::link::{Lane, Links, PeerId, PerPeer};
use crate::memory::{HeldBuffer, HostBlock};
use crate::part::{HeldPlace, Transfer, Verb};
use crate::protocol::{Origin, Request, Sink, TargetId, TargetMut};
use crate::wire::{OpId, ToPath};

/// The pieces in flight to one peer. Of staged ones fewer, so that a peer that is stopped cannot hold
/// every chunk.
const MAX_PIECES: usize = 128;
const MAX_STAGED: usize = 12;
/// A longer write would hold up the messages behind it.
pub const MAX_PIECE: usize = 8 << 20;
/// How long news of RDMA may wait, so that reporting costs next to nothing.
const REPORT_DELAY: Duration = Duration::from_millis(20);

/// One write or read.
pub struct Piece {
    transfer: usize,
    pub(super) writes: bool,
    pub(super) local: HostBlock,
    pub(super) offset: usize,
    /// Its chunk, if it is staged, and its position in the packed stream.
    staged: Option<(usize, usize)>,
    /// How often it has failed, and the [audit](super::Recovery) at which it first did.
    pub(super) failures: (u32, u32),
}

impl Piece {
    /// Moves a staged piece's bytes between its chunk and the user's `buffer`.
    pub fn stage(&self, buffer: &HeldBuffer) {
        match self.staged {
            Some((_, position)) if self.writes => buffer.get().pack(position, self.local),
            Some((_, position)) => buffer.get().unpack(position, self.local),
            None => {}
        }
    }
}

/// Slow work that a transfer waits for.
pub enum Chore {
    /// The piece must be [staged](Piece::stage) with a device, and then [handed back](Rdma::staged).
    Stage(Piece, HeldBuffer),
    /// The regions must be released, and then the transfer [ended](Rdma::end).
    Deregister(usize, Regions),
}

struct RdmaTransfer {
    peer: PeerId,
    target: TargetId,
    op: OpId,
    writes: bool,
    local: Local,
    place: HeldPlace,
    notify: Option<u32>,
    /// The packed bytes that are not yet cut into pieces, and the number that have not yet moved.
    uncut: Range<usize>,
    unmoved: usize,
}

#[derive(Default)]
struct Queue {
    /// The transfers that are not wholly cut, the oldest first.
    transfers: VecDeque<usize>,
    /// The pieces that wait for a lane, and the number of all that have not ended.
    waiting: VecDeque<Piece>,
    pieces: usize,
    unreported: UnreportedRdma,
}

/// The RDMA that one peer, which cannot see it, has not been told about.
#[derive(Default)]
struct UnreportedRdma {
    since: Option<Duration>,
    /// Transactions by window, and bytes written and read by the peer's rail.
    windows: SmallVec<[(u64, u32); 1]>,
    rails: SmallVec<[(u16, [u64; 2]); 1]>,
}

fn entry<K: PartialEq, V: Default>(list: &mut SmallVec<[(K, V); 1]>, key: K) -> &mut V {
    let index = list.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
        list.push((key, V::default()));
        list.len() - 1
    });
    &mut list[index].1
}

pub struct Rdma {
    transfers: Slab<RdmaTransfer>,
    queues: PerPeer<Queue>,
    free_chunks: Vec<usize>,
    chores: Vec<Chore>,
    longest: usize,
}

impl Rdma {
    pub fn new() -> Self {
        let (transfers, queues, chores) = Default::default();
        Self { transfers, queues, free_chunks: (0..CHUNKS).rev().collect(), chores, longest: 0 }
    }

    /// Whether a transfer to `peer` is under way.
    #[inline(always)]
    pub fn has_transfers(&self, peer: PeerId) -> bool {
        self.queues.get(peer).is_some_and(|queue| queue.pieces > 0 || !queue.transfers.is_empty())
    }

    #[inline(always)]
    pub fn is_idle(&self, peer: PeerId) -> bool {
        !self.has_transfers(peer)
            && self.queues.get(peer).is_none_or(|queue| queue.unreported.windows.is_empty())
    }

    /// The bytes in the longest write or read so far.
    pub fn longest(&self) -> usize {
        self.longest
    }

    #[inline(always)]
    pub fn has_chores(&self) -> bool {
        !self.chores.is_empty()
    }

    /// Takes the chores. Those that need the NICs stay, unless the caller `has_nics`.
    pub fn take_chores(&mut self, has_nics: bool) -> Vec<Chore> {
        self.chores.extract_if(.., |chore| has_nics || matches!(chore, Chore::Stage(..))).collect()
    }

    /// Works towards RDMA to `target`, and returns whether a transfer may be [submitted](Self::submit).
    #[inline]
    pub fn admits(&mut self, target: &mut TargetMut<'_>) -> bool {
        target.pursue_descriptor() & target.pursue_direct_access()
            && self.queues.entry(target.peer()).transfers.len() < MAX_QUEUED
    }

    /// Queues a put or a get of at least a byte.
    #[inline]
    pub fn submit(
        &mut self,
        id: TargetId,
        target: &mut TargetMut<'_>,
        transfer: &Transfer<'_>,
        local: Local,
    ) -> Option<Request> {
        let Transfer { verb, place, len, notify, wants_request, .. } = *transfer;
        let (peer, request) = (target.peer(), wants_request.then(Request::pending));
        let op = target.begin_operation(Sink::None, request.as_ref());
        target.begin_transfer(Path::Rdma);
        let (writes, place) = (verb == Verb::Put, place.hold());
        let key = self.transfers.insert(RdmaTransfer {
            peer,
            target: id,
            op,
            writes,
            local,
            place,
            notify,
            uncut: 0..len,
            unmoved: len,
        });
        self.queues.entry(peer).transfers.push_back(key);
        request
    }

    /// Hands pieces to the lanes to `peer` while they have room. Returns whether any left.
    pub fn advance(
        &mut self,
        peer: PeerId,
        origin: &mut Origin,
        links: &mut Links,
        rails: &mut Rails,
    ) -> bool {
        let mut moved = false;
        while let Some(lane) = links.channel(peer).lane_for_rdma()
            && let Some(piece) =
                self.queues.entry(peer).waiting.pop_front().or_else(|| self.cut(peer, links, rails))
        {
            let (RdmaTransfer { target, local, .. }, len) =
                (&self.transfers[piece.transfer], piece.local.len());
            let region = match &local.regions {
                Some(regions) => regions.get(usize::from(lane.rail)).copied().flatten(),
                None => rails.nics().and_then(|nics| nics.chunk_region(lane.rail)),
            };
            // A target has no key for a rail that it had closed. The watchdog will find that silent.
            let reached = origin
                .target(*target, links)
                .key(lane.peer_rail)
                .and_then(|key| rails.reach(peer, *target, lane, key));
            let posted = match reached {
                Some(reached) => rails.post(peer, lane, piece, reached, region),
                None => Err(piece),
            };
            let Ok(done) =
                posted.map_err(|piece| self.queues.entry(peer).waiting.push_front(piece))
            else {
                links.channel(peer).want(lane);
                break;
            };
            links.channel(peer).begin_rdma(lane, len);
            done.into_iter().for_each(|piece| self.completed(lane, piece, origin, links, rails));
            moved = true;
        }
        moved
    }

    /// Cuts the next overlap of a block on each side, unless enough are in flight.
    fn cut(&mut self, peer: PeerId, links: &mut Links, rails: &Rails) -> Option<Piece> {
        let (queue, channel) = (self.queues.entry(peer), links.channel(peer));
        loop {
            let key = *queue.transfers.front()?;
            let RdmaTransfer { writes, local: Local { buffer, regions }, place, uncut, .. } =
                &mut self.transfers[key];
            let (most, largest) =
                if regions.is_some() { (MAX_PIECES, MAX_PIECE) } else { (MAX_STAGED, CHUNK) };
            if queue.pieces >= most {
                return None;
            }
            let wanted =
                channel.chunk(uncut.len(), largest.min(channel.max_rdma())).min(uncut.len());
            let (place, position) = (place.get(), uncut.start);
            let (offset, len) = Cursor::at(place.layout, place.count, position)
                .next_block(wanted)
                .expect("the target has these bytes");
            let (local, staged) = match regions {
                Some(_) => {
                    (buffer.get().blocks(position)(len).expect("the origin has these bytes"), None)
                }
                None => {
                    let (nics, chunk) = (rails.nics()?, self.free_chunks.pop()?);
                    (nics.chunk(chunk).slice(0..len), Some((chunk, position)))
                }
            };
            uncut.start += local.len();
            queue.pieces += 1;
            if uncut.start == uncut.end {
                queue.transfers.pop_front();
            }
            let piece = Piece {
                transfer: key,
                writes: *writes,
                local,
                offset: (place.offset + offset) as usize,
                staged,
                failures: (0, 0),
            };
            if piece.writes && staged.is_some() {
                if buffer.get().needs_driver() {
                    self.chores.push(Chore::Stage(piece, buffer.clone()));
                    continue;
                }
                piece.stage(buffer);
            }
            return Some(piece);
        }
    }

    /// A write is in the target's memory, or a read's data is here.
    pub fn completed(
        &mut self,
        lane: Lane,
        piece: Piece,
        origin: &mut Origin,
        links: &mut Links,
        rails: &mut Rails,
    ) {
        let RdmaTransfer { peer, target, .. } = self.transfers[piece.transfer];
        links.channel(peer).end_rdma(lane, piece.local.len(), true);
        self.count(&mut origin.target(target, links), lane, piece.writes, piece.local.len(), rails);
        let buffer = &self.transfers[piece.transfer].local.buffer;
        if !piece.writes && piece.staged.is_some() {
            if buffer.get().needs_driver() {
                return self.chores.push(Chore::Stage(piece, buffer.clone()));
            }
            piece.stage(buffer);
        }
        self.end_piece(piece, origin, links);
    }

    /// Takes back the piece of a [`Chore::Stage`].
    pub fn staged(&mut self, piece: Piece, origin: &mut Origin, links: &mut Links) {
        if piece.writes { self.queue(piece) } else { self.end_piece(piece, origin, links) }
    }

    /// Queues a piece again, because its lane has been severed or closed.
    pub fn take_back(&mut self, lane: Lane, piece: Piece, links: &mut Links) {
        let peer = self.transfers[piece.transfer].peer;
        links.channel(peer).end_rdma(lane, piece.local.len(), false);
        links.activate(peer);
        self.queue(piece);
    }

    fn queue(&mut self, piece: Piece) {
        self.queues.entry(self.transfers[piece.transfer].peer).waiting.push_back(piece);
    }

    fn end_piece(
        &mut self,
        Piece { transfer: key, local, staged, .. }: Piece,
        origin: &mut Origin,
        links: &mut Links,
    ) {
        let transfer = &mut self.transfers[key];
        self.queues.entry(transfer.peer).pieces -= 1;
        self.free_chunks.extend(staged.map(|(chunk, _)| chunk));
        transfer.unmoved -= local.len();
        if transfer.unmoved == 0 {
            match transfer.local.regions.take_if(|regions| !regions.is_empty()) {
                Some(regions) => self.chores.push(Chore::Deregister(key, regions)),
                None => self.end(key, origin, links),
            }
        }
    }

    /// Completes a transfer whose bytes have all moved, and whose buffer is registered no more.
    pub fn end(&mut self, key: usize, origin: &mut Origin, links: &mut Links) {
        let RdmaTransfer { target, op, notify, .. } = self.transfers.remove(key);
        origin.target(target, links).end_transfer(Path::Rdma, notify);
        origin.release(op);
    }

    /// Counts a write, a read or an atomic.
    pub(super) fn count(
        &mut self,
        target: &mut TargetMut<'_>,
        lane: Lane,
        writes: bool,
        len: usize,
        rails: &mut Rails,
    ) {
        let [written, read] = [writes, !writes].map(|it| if it { len as u64 } else { 0 });
        target.count_rdma();
        rails.count(lane.rail, written, read);
        self.longest = self.longest.max(len);
        let unreported = &mut self.queues.entry(target.peer()).unreported;
        *entry(&mut unreported.windows, target.spec().window) += 1;
        let bytes = entry(&mut unreported.rails, lane.peer_rail);
        *bytes = [bytes[0] + written, bytes[1] + read];
    }

    pub fn tick(&mut self, peer: PeerId, now: Duration, links: &mut Links) {
        if self.queues.get(peer).is_some_and(|queue| !queue.unreported.windows.is_empty())
            && now >= *self.queues.entry(peer).unreported.since.get_or_insert(now) + REPORT_DELAY
        {
            self.report(peer, links);
        }
    }

    /// Tells `peer` about the RDMA that it has not heard of.
    pub fn report(&mut self, peer: PeerId, links: &mut Links) {
        if self.queues.get(peer).is_some() {
            let UnreportedRdma { windows, rails, .. } =
                std::mem::take(&mut self.queues.entry(peer).unreported);
            for (window, transactions) in windows {
                links.send(peer, ToPath::WindowRdma { window, transactions }, false);
            }
            for (rail, [written, read]) in rails {
                links.send(peer, ToPath::RailRdma { rail, written, read }, false);
            }
        }
    }
}
