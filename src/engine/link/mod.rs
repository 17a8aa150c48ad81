//! A link: the reliable, ordered stream of records from this rank to one peer.
//!
//! Records gather in a batch, which is sealed into a numbered frame. A shared-memory ring or a
//! channel over the rails carries the frames, and the peer acknowledges a frame's number once it
//! has applied it. Writing never fails or waits, so handlers can always reply; what does not fit
//! is held back. That backlog stays bounded because callers ask [`Core::has_room`] first, and
//! because an origin limits the replies that it awaits.
#![allow(unsafe_code)]

use std::time::Instant;

use farside_fabric::shm::Claim;

use super::core::PeerId;
use super::run::Run;
use super::{Core, Node};
use crate::wire::{self, FRAME_HEADER, HEADER, Header, LONG_HEADER};
use crate::{Result, memory};

mod channel;
mod failover;
mod lanes;
mod net;
mod receive;
mod ring;

pub use channel::{Channel, Tail};
pub use net::{InFlight, Net, Posted};
use ring::RingLink;

/// From this size on, a record is worth a frame of its own.
pub const BULK: usize = 4 << 10;

/// The most bytes of records in a frame, where no message may exceed `limit`.
pub fn frame_capacity(over_rails: bool, limit: usize) -> usize {
    if over_rails {
        (limit - FRAME_HEADER).min(net::MAX_CHUNK + 2 * LONG_HEADER)
    } else {
        limit.min(farside_fabric::shm::MAX_LETTER)
    }
}

/// The payload for the next chunk of a stream that has `remaining` bytes to go, over one rail or
/// over a ring. Even a short stream gets several chunks there, so that both cores work at once.
#[inline]
pub fn preferred_chunk(over_rails: bool, remaining: usize) -> usize {
    if over_rails { net::CHUNK } else { (remaining / 4).clamp(16 << 10, 48 << 10) & !63 }
}

enum Carrier {
    Ring(RingLink),
    Rails(Box<Channel>),
}

pub struct Link {
    /// The open batch, after room for the carrier's header. Empty if there is none.
    batch: Vec<u8>,
    /// Its last record, if that can take more blocks.
    pub run: Option<Run>,
    /// Whether the batch needs the peer's attention even while its application computes.
    urgent: bool,
    /// The number of the last sealed frame, and of the last whose acknowledgement was asked for.
    sealed: u64,
    awaited: u64,
    /// The most bytes of records in a frame, and the size at which a batch leaves.
    capacity: usize,
    batch_limit: usize,
    carrier: Carrier,
}

impl Link {
    pub fn new(node: &Node, net: &Net, rank: u32) -> Result<Self> {
        let (carrier, capacity, batch_limit) = match node.seat_of(rank) {
            // Small batches let the peer apply one while this rank fills the next.
            Some(seat) => (
                Carrier::Ring(RingLink::new(node, seat)?),
                frame_capacity(false, node.settings.max_msg_size.unwrap_or(usize::MAX)),
                2 << 10,
            ),
            None => {
                let channel = Box::new(Channel::new(node, net, rank)?);
                let capacity = frame_capacity(true, channel.max_send);
                (Carrier::Rails(channel), capacity, 16 << 10)
            }
        };
        let batch_limit = capacity.min(batch_limit);
        let (batch, run, urgent) = (Vec::new(), None, false);
        Ok(Self { batch, run, urgent, sealed: 0, awaited: 0, capacity, batch_limit, carrier })
    }

    /// The most bytes in one record.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The size at which a batch leaves.
    #[inline]
    pub fn batch_limit(&self) -> usize {
        self.batch_limit
    }

    /// The number of the frame that holds the last record.
    #[inline]
    pub fn mark(&self) -> u64 {
        self.sealed + u64::from(!self.batch.is_empty())
    }

    /// Whether the peer has applied frame `mark`.
    #[inline]
    pub fn has_applied(&self, mark: u64) -> bool {
        match &self.carrier {
            Carrier::Ring(ring) => ring.has_applied(mark),
            Carrier::Rails(channel) => channel.acked >= mark,
        }
    }

    pub fn is_ring(&self) -> bool {
        matches!(self.carrier, Carrier::Ring(_))
    }

    pub fn channel(&self) -> Option<&Channel> {
        match &self.carrier {
            Carrier::Ring(_) => None,
            Carrier::Rails(channel) => Some(channel),
        }
    }

    #[inline]
    pub fn channel_mut(&mut self) -> Option<&mut Channel> {
        match &mut self.carrier {
            Carrier::Ring(_) => None,
            Carrier::Rails(channel) => Some(channel),
        }
    }

    /// Whether sealed frames wait to leave.
    #[inline]
    pub fn is_backed_up(&self) -> bool {
        match &self.carrier {
            Carrier::Ring(ring) => ring.is_backed_up(),
            Carrier::Rails(channel) => channel.is_backed_up(),
        }
    }

    /// Whether the peer knows of this rank and is sure to get everything written so far.
    pub fn is_drained(&self) -> bool {
        self.batch.is_empty()
            && !self.is_backed_up()
            && self.channel().is_none_or(|channel| {
                channel.acked == self.sealed && !channel.lanes.used.is_empty()
            })
    }

    /// Whether the link needs neither progress nor ticks.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.batch.is_empty()
            && match &self.carrier {
                Carrier::Ring(ring) => !ring.is_backed_up(),
                Carrier::Rails(channel) => channel.is_idle(),
            }
    }

    /// The payload for the next chunk of a stream that has `remaining` bytes to go.
    #[inline]
    pub fn chunk(&self, remaining: usize) -> usize {
        let preferred = preferred_chunk(!self.is_ring(), remaining);
        self.channel().map_or(preferred, |channel| channel.lanes.chunk(remaining, preferred))
    }

    /// Whether a new operation may write a record of `len` bytes.
    #[inline]
    pub fn has_room(&self, net: &Net, len: usize) -> bool {
        match &self.carrier {
            Carrier::Ring(ring) => ring.has_room(len),
            Carrier::Rails(channel) => channel.has_room(net),
        }
    }

    /// Whether a record of `len` bytes would join the open batch.
    #[inline(always)]
    pub fn joins(&self, len: usize) -> bool {
        !self.batch.is_empty() && self.batch.len() + len <= self.batch_limit
    }

    /// The bytes that can still join the open batch, and their number.
    #[inline]
    pub fn spare_room(&mut self) -> (*mut u8, usize) {
        let room = self.batch_limit.saturating_sub(self.batch.len());
        self.batch.reserve(room);
        (self.batch.spare_capacity_mut().as_mut_ptr().cast(), room)
    }

    /// Makes `len` bytes of the spare room part of the last record, whose header is at `position`.
    ///
    /// # Safety
    /// They have been written.
    #[inline]
    pub unsafe fn grow_run(&mut self, position: usize, len: usize) {
        let bytes = &mut self.batch[position..][..HEADER];
        let header: Header = bytemuck::pod_read_unaligned(bytes);
        let header = Header { slot: wire::RUN, payload: header.payload + len as u32, ..header };
        bytes.copy_from_slice(bytemuck::bytes_of(&header));
        // SAFETY: as the caller promises.
        unsafe { self.batch.set_len(self.batch.len() + len) };
    }

    /// Starts or ends a spell in which long frames follow each other closely.
    #[inline]
    pub fn stream(&mut self, on: bool) {
        if let Carrier::Ring(ring) = &mut self.carrier {
            ring.stream(on);
        }
    }

    /// How many bytes of replies may be awaited from the peer.
    #[inline]
    pub fn reply_window(&self) -> usize {
        if self.is_ring() { ring::REPLY_WINDOW } else { channel::WINDOW }
    }

    #[inline]
    fn preamble(&self) -> usize {
        if self.is_ring() { 0 } else { FRAME_HEADER }
    }
}

impl Core {
    /// Whether a new operation may write a record of `len` bytes to `peer`.
    #[inline]
    pub(super) fn has_room(&self, peer: PeerId, len: usize) -> bool {
        self.peers[peer.0].link.has_room(&self.net, len)
    }

    /// Appends a record of `len` bytes, at most the link's capacity. Returns its position in the
    /// batch, unless it has left already.
    ///
    /// # Safety
    /// `fill` writes all `len` bytes at the pointer that it gets, and no others.
    #[inline(always)]
    pub(super) unsafe fn write(
        &mut self,
        peer: PeerId,
        len: usize,
        urgent: bool,
        fill: impl FnOnce(*mut u8),
    ) -> Option<usize> {
        debug_assert!(len <= self.peers[peer.0].link.capacity);
        let mut claim = None;
        if !self.peers[peer.0].link.joins(len) {
            claim = self.open_batch(peer, len);
        }
        let link = &mut self.peers[peer.0].link;
        link.run = None;
        if claim.is_none() {
            link.urgent |= urgent;
            link.batch.reserve(len);
        }
        fill(
            claim.as_ref().map_or(link.batch.spare_capacity_mut().as_mut_ptr().cast(), Claim::data),
        );
        if let (Some(claim), Carrier::Ring(ring)) = (claim, &mut link.carrier) {
            ring.publish(claim, len);
            return None;
        }
        let position = link.batch.len();
        // SAFETY: `fill` has written the reserved bytes.
        unsafe { link.batch.set_len(position + len) };
        Some(position)
    }

    /// Makes room in the batch for a record of `len` bytes, or claims a frame of its own for it in
    /// the peer's ring, which saves a copy.
    fn open_batch(&mut self, peer: PeerId, len: usize) -> Option<Claim> {
        let link = &self.peers[peer.0].link;
        // Over a rail, what is batched rides with a long record rather than cost a message.
        let used = link.batch.len().saturating_sub(FRAME_HEADER);
        if !link.is_ring() && used > 0 && len >= BULK && used < BULK && used + len <= link.capacity
        {
            return None;
        }
        self.seal(peer, false);
        let link = &mut self.peers[peer.0].link;
        if let Carrier::Ring(ring) = &mut link.carrier
            && len > link.batch_limit
            && let Some(claim) = ring.claim(len)
        {
            link.sealed += 1;
            link.awaited = link.sealed;
            self.count_message(len);
            return Some(claim);
        }
        if !link.is_ring() {
            link.batch = self.net.take_buffer(len);
        }
        link.batch.resize(link.preamble(), 0);
        self.activate(peer);
        None
    }

    /// Seals the batch unless a record of `len` bytes can still join it.
    pub(super) fn make_room(&mut self, peer: PeerId, len: usize) {
        let link = &self.peers[peer.0].link;
        if link.batch.len() + len > link.preamble() + link.capacity {
            self.seal(peer, false);
        }
    }

    /// Appends a record that is a header and `payload`.
    #[inline]
    pub(super) fn send_record(
        &mut self,
        peer: PeerId,
        header: Header,
        payload: &[u8],
        urgent: bool,
    ) {
        let header = Header { payload: payload.len() as u32, ..header };
        // SAFETY: the header and the payload fill the record.
        unsafe {
            self.write(peer, HEADER + payload.len(), urgent, |record| {
                record.cast::<Header>().write_unaligned(header);
                memory::copy_bytes(record.add(HEADER), payload.as_ptr(), payload.len());
            });
        }
    }

    /// Sends the open batch, if there is one. If it is `awaited`, the peer acknowledges at once.
    #[inline]
    pub(super) fn seal(&mut self, peer: PeerId, awaited: bool) {
        if !self.peers[peer.0].link.batch.is_empty() {
            self.send_frame(peer, awaited, None);
        }
    }

    /// Sends the open batch, even an empty one, followed over a rail by `tail`.
    pub(super) fn send_frame(&mut self, peer: PeerId, awaited: bool, tail: Option<Tail>) {
        let link = &mut self.peers[peer.0].link;
        link.sealed += 1;
        link.run = None;
        if awaited {
            link.awaited = link.sealed;
        }
        let urgent = std::mem::take(&mut link.urgent);
        let len = link.batch.len().max(link.preamble()) + tail.map_or(0, |tail| tail.len);
        let held_back = match &mut link.carrier {
            Carrier::Ring(ring) => ring.send(&mut link.batch, awaited, urgent),
            Carrier::Rails(channel) => {
                channel.send(&mut self.net, peer, std::mem::take(&mut link.batch), tail, awaited);
                true
            }
        };
        self.count_message(len);
        if held_back {
            self.activate(peer);
        }
    }

    #[inline]
    fn count_message(&mut self, len: usize) {
        self.totals.messages_out += 1;
        self.totals.largest_message = self.totals.largest_message.max(len as u64);
    }

    /// Sends frame `mark` if it is still open, and makes sure that it is acknowledged at once.
    #[inline]
    pub(super) fn ask_receipt(&mut self, peer: PeerId, mark: u64) {
        let link = &self.peers[peer.0].link;
        if link.awaited < mark && (mark > link.sealed || !link.has_applied(mark)) {
            self.send_frame(peer, true, None);
        }
    }

    /// Sends what was held back. Returns whether anything left.
    #[inline(always)]
    pub(super) fn pump_link(&mut self, peer: PeerId) -> bool {
        match &mut self.peers[peer.0].link.carrier {
            Carrier::Ring(ring) => ring.pump(),
            Carrier::Rails(channel) => {
                channel.has_outgoing()
                    && channel.transmit(&mut self.net, peer) | self.post_pieces(peer)
            }
        }
    }

    pub(super) fn tick_link(&mut self, peer: PeerId, now: Instant) {
        if let Some(channel) = self.peers[peer.0].link.channel_mut() {
            channel.tick(now);
            self.watch_lanes(peer, now);
        }
    }
}
