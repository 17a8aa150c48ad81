//! One link: gathers records in a batch, and seals batches into frames for its carrier.

use farside_fabric::shm::Draft;

use super::buffer::{FrameBuffer, Pool};
use super::channel::Channel;
use super::ring::{self, RingLink, Stamp};
use super::{BULK, Tail, frame_capacity, preferred_chunk, window};
use crate::wire::{self, FRAME_HEADER, MAX_HEAD};

/// The sizes at which a batch leaves. Small ones let a neighbour apply one while this rank fills
/// the next.
const RING_BATCH: usize = 2 << 10;
const RAIL_BATCH: usize = 16 << 10;
/// What each awaited reply counts for beyond its bytes.
const REPLY_COST: usize = 64;

pub(super) enum Carrier {
    Ring(RingLink),
    Rails(Box<Channel>),
}

/// The reliable, ordered stream of records from this rank to one peer.
pub struct Link {
    /// The open batch, after room for the carrier's header. Empty if there is none.
    batch: FrameBuffer,
    /// The size at which the batch leaves.
    batch_limit: usize,
    /// The key under which the batch's last record can grow, or 0, and where that record begins.
    open_key: u64,
    last_record: usize,
    /// Whether the batch needs the peer's attention even while its application computes.
    urgent: bool,
    /// The number of the last sealed frame, and of the last whose acknowledgement was asked for.
    sealed: u64,
    awaited: u64,
    /// The most bytes of records in a frame.
    capacity: usize,
    longest_whole: usize,
    /// The bytes of replies that the peer may still have to hold for this rank, and their limit.
    replies_due: usize,
    reply_window: usize,
    rank: u32,
    pub(super) carrier: Carrier,
}

impl Link {
    /// No frame exceeds `limit`.
    pub(super) fn new(rank: u32, carrier: Carrier, limit: usize) -> Self {
        let (capacity, batch_limit, reply_window) = match &carrier {
            Carrier::Ring(_) => (frame_capacity(false, limit), RING_BATCH, ring::REPLY_WINDOW),
            Carrier::Rails(channel) => {
                (frame_capacity(true, channel.max_send()), RAIL_BATCH, window::WINDOW)
            }
        };
        let longest_whole =
            if let Carrier::Ring(_) = carrier { preferred_chunk(false, 0) } else { capacity };
        Self {
            batch: FrameBuffer::default(),
            batch_limit: batch_limit.min(capacity),
            open_key: 0,
            last_record: 0,
            urgent: false,
            sealed: 0,
            awaited: 0,
            capacity,
            longest_whole: longest_whole.min(capacity - MAX_HEAD),
            replies_due: 0,
            reply_window,
            rank,
            carrier,
        }
    }

    /// The peer's rank in the job.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// The most bytes in one record.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline(always)]
    pub fn batch_limit(&self) -> usize {
        self.batch_limit
    }

    /// The size at which a batch of point-to-point messages leaves. Where software carries the rail, a frame
    /// costs as much as tens of kilobytes.
    #[inline(always)]
    pub fn burst_limit(&self) -> usize {
        match self.channel() {
            Some(channel) if channel.costs().emulated => self.chunk(0).min(self.capacity),
            _ => self.batch_limit,
        }
    }

    /// Whether `len` more bytes would need no copy into a backlog.
    #[inline(always)]
    pub fn takes_at_once(&self, len: usize) -> bool {
        self.ring().is_none_or(|ring| ring.has_room(len))
    }

    /// The number of the frame that holds the last record.
    #[inline(always)]
    pub fn mark(&self) -> u64 {
        self.sealed + u64::from(self.has_batch())
    }

    /// Whether the peer has applied frame `mark`.
    #[inline(always)]
    pub fn has_applied(&self, mark: u64) -> bool {
        match &self.carrier {
            Carrier::Ring(ring) => ring.has_applied(mark),
            Carrier::Rails(channel) => channel.has_applied(mark),
        }
    }

    /// Whether nothing would acknowledge frame `mark` at once, although it may be unapplied.
    #[inline(always)]
    pub(super) fn must_ask_receipt(&self, mark: u64) -> bool {
        self.awaited < mark && (mark > self.sealed || !self.has_applied(mark))
    }

    #[inline(always)]
    pub fn has_batch(&self) -> bool {
        !self.batch.is_empty()
    }

    /// The bytes in the open batch.
    #[inline(always)]
    pub fn batched(&self) -> usize {
        self.batch.len()
    }

    /// Its ring, if the peer is on this host.
    #[inline(always)]
    pub fn ring(&self) -> Option<&RingLink> {
        if let Carrier::Ring(ring) = &self.carrier { Some(ring) } else { None }
    }

    /// Its channel, if the peer is on another host.
    #[inline(always)]
    pub fn channel(&self) -> Option<&Channel> {
        if let Carrier::Rails(channel) = &self.carrier { Some(channel) } else { None }
    }

    #[inline(always)]
    pub fn channel_mut(&mut self) -> Option<&mut Channel> {
        if let Carrier::Rails(channel) = &mut self.carrier { Some(channel) } else { None }
    }

    /// Whether the peer knows of this rank and is sure to get everything written so far.
    pub fn is_drained(&self) -> bool {
        self.channel().map_or(self.is_idle(), |channel| !self.has_batch() && channel.is_drained())
    }

    /// Whether anything waits to be sent.
    #[inline(always)]
    pub fn has_output(&self) -> bool {
        self.has_batch()
            || match &self.carrier {
                Carrier::Ring(ring) => ring.is_backed_up(),
                Carrier::Rails(channel) => channel.has_output(),
            }
    }

    /// Whether it needs neither progress nor ticks.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        !self.has_batch()
            && match &self.carrier {
                Carrier::Ring(ring) => !ring.is_backed_up(),
                Carrier::Rails(channel) => channel.is_idle(),
            }
    }

    /// The payload for the next chunk of a stream that has `remaining` bytes to go.
    #[inline]
    pub fn chunk(&self, remaining: usize) -> usize {
        let preferred = preferred_chunk(self.channel().is_some(), remaining);
        self.channel().map_or(preferred, |channel| channel.chunk(remaining, preferred))
    }

    /// The most bytes of a message that travel in one record.
    #[inline(always)]
    pub fn longest_whole(&self) -> usize {
        self.longest_whole
    }

    /// Whether a record of `len` bytes would join the open batch.
    #[inline(always)]
    pub fn joins(&self, len: usize) -> bool {
        self.has_batch() && self.batch.len() + len <= self.batch_limit
    }

    /// Whether the peer may be asked for a reply of `len` more bytes.
    #[inline(always)]
    pub fn may_await(&self, len: usize) -> bool {
        self.replies_due == 0 || self.replies_due + len <= self.reply_window
    }

    #[inline(always)]
    pub fn expect_reply(&mut self, len: usize) {
        self.replies_due += len + REPLY_COST;
    }

    /// A reply that is expected will have `len` more bytes.
    #[inline(always)]
    pub fn expect_longer_reply(&mut self, len: usize) {
        self.replies_due += len;
    }

    #[inline(always)]
    pub fn reply_arrived(&mut self, len: usize) {
        self.replies_due = self.replies_due.saturating_sub(len + REPLY_COST);
    }

    /// Whether the last record is in the open batch, and has been [left open](super::Links::leave_open)
    /// under `key`.
    #[inline(always)]
    pub fn is_open_under(&self, key: u64) -> bool {
        self.open_key == key
    }

    /// Appends `len` bytes to that open record, if the batch has room, and returns them.
    #[inline(always)]
    pub fn extend(&mut self, len: usize) -> Option<&mut [u8]> {
        debug_assert!(self.open_key != 0);
        self.batch.try_append(len, self.batch_limit)
    }

    /// A batch with one record keeps its small buffer. With a second, it gets the memory to grow up to
    /// its limit.
    #[inline(always)]
    pub(super) fn leave_open(&mut self, key: u64, pool: &mut Pool) {
        self.open_key = if self.has_batch() { key } else { 0 };
        if self.last_record > FRAME_HEADER && self.has_batch() {
            self.batch.reserve(self.batch_limit.saturating_sub(self.batch.len()), pool);
        }
    }

    /// An open record gets its final length only here, which keeps extending it short.
    #[inline(always)]
    pub(super) fn close_record(&mut self) {
        if std::mem::take(&mut self.open_key) != 0 {
            let record = &mut self.batch.bytes_mut()[self.last_record..];
            wire::set_length(record, record.len());
        }
    }

    #[inline(always)]
    fn header_size(&self) -> usize {
        if self.channel().is_some() { FRAME_HEADER } else { 0 }
    }

    /// Whether a record of `len` bytes, which is too long to [join](Self::joins) the batch, takes it
    /// along. Over a rail, that saves a message.
    #[inline]
    pub(super) fn takes_batch_along(&self, len: usize) -> bool {
        let batched = self.batch.len().saturating_sub(FRAME_HEADER);
        self.channel().is_some() && len >= BULK && batched < BULK && batched + len <= self.capacity
    }

    /// Appends a record of `len` bytes to the batch, and returns them.
    #[inline(always)]
    pub(super) fn append(&mut self, len: usize, urgent: bool, pool: &mut Pool) -> &mut [u8] {
        self.close_record();
        self.urgent |= urgent;
        let header = if self.has_batch() { 0 } else { self.header_size() };
        self.last_record = self.batch.len() + header;
        &mut self.batch.append(header + len, pool)[header..]
    }

    /// A place in the peer's ring for a record of `len` bytes, as a frame of its own, if there is one
    /// and that saves enough of a copy. It is awaited: a receipt costs little beside so long a frame, and
    /// spares a flush a letter of its own.
    #[inline(always)]
    pub(super) fn draft(&self, len: usize) -> Option<(Draft<'_>, Stamp)> {
        self.ring().filter(|_| len > self.batch_limit)?.draft(len, true)
    }

    /// A [draft](Self::draft) of `len` bytes has been published.
    #[inline]
    pub(super) fn sent_in_place(&mut self, len: usize) {
        self.sealed += 1;
        self.awaited = self.sealed;
        if let Carrier::Ring(ring) = &mut self.carrier {
            ring.announce(len);
        }
    }

    /// A letter that is no part of a stream has been published in place.
    #[inline(always)]
    pub(super) fn sent_alone(&mut self, awaited: bool, presses: bool) {
        self.sealed += 1;
        if awaited {
            self.awaited = self.sealed;
        }
        if let Carrier::Ring(ring) = &mut self.carrier {
            ring.ring_after_letter(presses);
        }
    }

    /// Makes a frame of the batch, even an empty one, and of `tail`. Returns its length.
    #[inline(always)]
    pub(super) fn seal(&mut self, awaited: bool, tail: Option<Tail>, pool: &mut Pool) -> usize {
        self.close_record();
        self.sealed += 1;
        if awaited {
            self.awaited = self.sealed;
        }
        let urgent = std::mem::take(&mut self.urgent);
        if !self.has_batch() {
            self.batch.append(self.header_size(), pool);
        }
        let len = self.batch.len() + tail.map_or(0, |tail| tail.bytes.len());
        match &mut self.carrier {
            Carrier::Ring(ring) => ring.send(&mut self.batch, awaited, urgent),
            Carrier::Rails(channel) => {
                channel.push(std::mem::take(&mut self.batch), tail, len, awaited)
            }
        }
        len
    }
}
