//! Writes records to a link: into its batch, or as frames of their own.

use super::stream::Carrier;
use super::{Doorbell, Haste, Links, MAX_HELD, PeerId, RingLink, Tail};
use crate::wire::Head;

impl Links {
    /// Whether a new operation may write a record of `len` bytes. A neighbour whose ring is full is
    /// asked to read it.
    #[inline(always)]
    pub fn has_room(&mut self, peer: PeerId, len: usize) -> bool {
        match &mut self.links[peer.index()].carrier {
            Carrier::Rails(channel) => channel.has_room(self.held >= MAX_HELD),
            Carrier::Ring(ring) if ring.has_room(len) => true,
            Carrier::Ring(ring) => {
                ring.ring(Doorbell::AnyThread);
                self.ready.insert(peer);
                false
            }
        }
    }

    /// Appends a record, whose `payload` bytes `fill` writes. It fits the link's capacity. If it is
    /// `urgent`, the peer sees to it even while its application computes.
    #[inline(always)]
    pub fn write(
        &mut self,
        peer: PeerId,
        head: impl Head,
        payload: usize,
        urgent: bool,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let len = head.size() + payload;
        debug_assert!(len <= self[peer].capacity());
        if !self[peer].joins(len) {
            if self[peer].has_batch() && !self[peer].takes_batch_along(len) {
                self.seal_frame(peer, false, None);
            }
            if let Some((mut draft, stamp)) = self[peer].draft(len) {
                fill(&mut draft.bytes()[head.size()..]);
                head.write(draft.bytes(), len);
                draft.publish(stamp.0);
                self[peer].sent_in_place(len);
                return self.count_frame(peer, len);
            }
            self.activate(peer);
        }
        fill(head.write(self.links[peer.index()].append(len, urgent, &mut self.pool), len));
    }

    /// As [`write`](Self::write), into a batch that grows to the link's [`burst_limit`](super::Link::burst_limit).
    #[inline(always)]
    pub fn write_in_burst(
        &mut self,
        peer: PeerId,
        head: impl Head,
        payload: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let len = head.size() + payload;
        if !self[peer].has_batch() || self[peer].batched() + len > self[peer].burst_limit() {
            self.begin_batch(peer);
        }
        fill(head.write(self.links[peer.index()].append(len, false, &mut self.pool), len));
    }

    #[inline(never)]
    fn begin_batch(&mut self, peer: PeerId) {
        self.seal(peer, false);
        self.activate(peer);
    }

    /// As [`write`](Self::write), for a record that leaves at once.
    #[inline(always)]
    pub fn write_now(
        &mut self,
        peer: PeerId,
        head: impl Head,
        payload: usize,
        haste: Haste,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let (len, awaited) = (head.size() + payload, haste == Haste::Awaited);
        if self[peer].ring().is_some() && !self[peer].joins(len) {
            self.seal(peer, false);
            if let Some((mut draft, stamp)) =
                self[peer].ring().and_then(|it| it.draft(len, awaited))
            {
                // The head's cache line can then be fetched together with the stamp's.
                fill(&mut draft.bytes()[head.size()..]);
                head.write(draft.bytes(), len);
                let held_up_another = draft.publish(stamp.0);
                self[peer].sent_alone(awaited, haste != Haste::None || held_up_another);
                return self.count_frame(peer, len);
            }
        }
        self.write_and_seal(peer, head, payload, haste, fill);
    }

    #[inline(never)]
    fn write_and_seal(
        &mut self,
        peer: PeerId,
        head: impl Head,
        payload: usize,
        haste: Haste,
        fill: impl FnOnce(&mut [u8]),
    ) {
        self.write(peer, head, payload, haste != Haste::None, fill);
        self.seal(peer, haste == Haste::Awaited);
    }

    /// Appends a record that has no payload.
    #[inline]
    pub fn send(&mut self, peer: PeerId, head: impl Head, urgent: bool) {
        self.write(peer, head, 0, urgent, |_| ());
    }

    /// Sends such a record at once, and urgently.
    pub fn send_now(&mut self, peer: PeerId, head: impl Head) {
        self.send(peer, head, true);
        self.seal(peer, false);
    }

    /// Appends `bytes` in as many records with this head as it takes.
    pub fn send_in_pieces(&mut self, peer: PeerId, head: impl Head, bytes: &[u8]) {
        for piece in bytes.chunks(self[peer].capacity() - head.size()) {
            self.write(peer, head, piece.len(), false, |payload| payload.copy_from_slice(piece));
        }
    }

    /// Ends a frame over the rails with a record whose payload is `tail`.
    pub fn send_with_tail(&mut self, peer: PeerId, head: impl Head, tail: Tail, awaited: bool) {
        let len = head.size() + tail.bytes.len();
        if !self[peer].takes_batch_along(len) {
            self.seal(peer, false);
        }
        head.write(self.links[peer.index()].append(head.size(), false, &mut self.pool), len);
        self.seal_frame(peer, awaited, Some(tail));
    }

    /// Lets the last record be [extended](super::Link::extend) by whoever knows `key`, which is not 0,
    /// until another is written or the batch is sealed.
    #[inline(always)]
    pub fn leave_open(&mut self, peer: PeerId, key: u64) {
        self.links[peer.index()].leave_open(key, &mut self.pool);
    }

    /// Keeps the last record from growing.
    pub fn close_record(&mut self, peer: PeerId) {
        self[peer].close_record();
    }

    /// Sends the open batch, if there is one. If it is `awaited`, the peer acknowledges at once.
    #[inline(always)]
    pub fn seal(&mut self, peer: PeerId, awaited: bool) {
        if self[peer].has_batch() {
            self.seal_frame(peer, awaited, None);
        }
    }

    /// Sends frame `mark` if it is still open, and makes sure that it is acknowledged at once.
    #[inline(always)]
    pub fn ask_receipt(&mut self, peer: PeerId, mark: u64) {
        if self[peer].must_ask_receipt(mark) {
            self.seal_frame(peer, true, None);
        }
    }

    #[inline(never)]
    fn seal_frame(&mut self, peer: PeerId, awaited: bool, tail: Option<Tail>) {
        let link = &mut self.links[peer.index()];
        let len = link.seal(awaited, tail, &mut self.pool);
        if link.channel().is_some() {
            self.held += len;
        }
        if !link.is_idle() {
            self.activate(peer);
        }
        self.count_frame(peer, len);
    }

    #[inline(always)]
    fn count_frame(&mut self, peer: PeerId, len: usize) {
        self.frames_sealed += 1;
        self.longest_frame = self.longest_frame.max(len);
        if self[peer].ring().is_none_or(RingLink::has_doorbell) {
            self.ready.insert(peer);
        }
    }
}
