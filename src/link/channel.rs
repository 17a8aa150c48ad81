//! Carries a link over the rails, which order nothing, and may lose, repeat or fail.
//!
//! A rail fails as a whole, at both ends. Its frames are sent again at once, since the peer drops
//! duplicates. Its RDMA waits until the peer has closed too, so that no late write lands.

use std::collections::VecDeque;
use std::time::Duration;

use farside_fabric::transport::RailInfo;

use super::buffer::{FrameBuffer, Pool};
use super::lanes::{Lane, Lanes, RailSpec, State};
use super::watchdog::{Health, Timeouts, Watchdog};
use super::window::{Arrival, Frame, ReceiveWindow, SendWindow};
use super::{BULK, Tail};
use crate::memory::HostBlock;
use crate::plan::LaneCosts;
use crate::wire::{FRAME_HEADER, FrameHeader, FrameKind, Malformed};

/// Answers beyond these are dropped; any that leaves acknowledges all applied frames.
const MAX_ANSWERS: usize = 64;

/// One message for a rail.
pub struct Packet {
    pub lane: Lane,
    pub head: FrameBuffer,
    pub tail: Option<HostBlock>,
    /// The number of its frame. A hello or an answer has none, and may get lost.
    pub sequence: Option<u64>,
}

/// What a rail has done with a packet.
pub enum Sent {
    Done(Packet),
    /// It will be [released](super::Links::release) later.
    Pending,
    /// It must be tried again.
    Refused(Packet),
}

/// The two ends of a channel, as its headers name them.
#[derive(Clone, Copy)]
pub struct Ends {
    pub secret: u64,
    pub source: u32,
    pub destination: u32,
}

pub struct Channel {
    ends: Ends,
    lanes: Lanes,
    watchdog: Watchdog,
    sending: SendWindow,
    receiving: ReceiveWindow,
    /// The lane of the last frame that came in turn, and whether that frame is still being applied.
    last_lane: Option<Lane>,
    is_applying: bool,
    /// Acknowledgements and welcomes that are to be sent, with the frames that they name.
    answers: VecDeque<(Lane, FrameKind, u64)>,
    /// The least of the limits of both ends' rails.
    max_send: usize,
    max_rdma: usize,
    /// The closings of rails that the peer has yet to confirm.
    unconfirmed: u32,
}

impl Channel {
    pub fn new(ends: Ends, ours: &[RailInfo], theirs: &[RailSpec]) -> Self {
        let specs = || ours.iter().map(RailSpec::from).chain(theirs.iter().copied());
        let lanes = Lanes::new(ours, theirs, ends.source as usize + ends.destination as usize - 1);
        Self {
            ends,
            watchdog: Watchdog::new(&lanes),
            lanes,
            sending: SendWindow::default(),
            receiving: ReceiveWindow::default(),
            last_lane: None,
            is_applying: false,
            answers: VecDeque::new(),
            max_send: specs().fold(usize::MAX, |least, spec| least.min(spec.max_send)),
            max_rdma: specs().fold(usize::MAX, |least, spec| least.min(spec.max_rdma)),
            unconfirmed: 0,
        }
    }

    pub(super) fn max_send(&self) -> usize {
        self.max_send
    }

    #[inline]
    pub fn costs(&self) -> LaneCosts {
        self.lanes.costs()
    }

    /// The size of the next of the chunks of at most `largest` bytes, with `remaining` to go.
    #[inline]
    pub fn chunk(&self, remaining: usize, largest: usize) -> usize {
        self.lanes.chunk(remaining, largest)
    }

    #[inline(always)]
    pub(super) fn has_applied(&self, mark: u64) -> bool {
        self.sending.acked() >= mark
    }

    /// With `frugal` set, it takes one frame at a time.
    #[inline]
    pub(super) fn has_room(&self, frugal: bool) -> bool {
        self.sending.is_empty() || (self.sending.has_room() && !frugal)
    }

    /// Whether anything waits for a lane. Most steps of progress find that nothing does.
    #[inline(always)]
    pub(super) fn has_output(&self) -> bool {
        self.sending.has_unsent()
            || !self.answers.is_empty()
            || self.lanes.owes_hellos()
            || self.owes_report()
    }

    #[inline(always)]
    fn owes_report(&self) -> bool {
        self.receiving.owes_report() && !self.is_applying
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.sending.is_empty()
            && self.answers.is_empty()
            && self.receiving.is_reported()
            && !self.lanes.is_greeting()
    }

    /// Whether the peer knows of this rank, and has applied every frame.
    pub(super) fn is_drained(&self) -> bool {
        self.has_applied(self.sending.sealed()) && self.lanes.for_small().is_some()
    }

    /// Queues the next frame of `len` bytes, whose `buffer` begins with room for the header.
    #[inline]
    pub(super) fn push(
        &mut self,
        buffer: FrameBuffer,
        tail: Option<Tail>,
        len: usize,
        awaited: bool,
    ) {
        self.sending.push(buffer, tail, len, awaited);
    }

    /// Gives `send` hellos, frames and answers until the lanes are full. Returns whether a frame left.
    pub(super) fn transmit(
        &mut self,
        pool: &mut Pool,
        mut send: impl FnMut(Packet) -> Sent,
    ) -> bool {
        let (Ends { secret, source, destination }, ack) = (self.ends, self.receiving.applied());
        let header = |Lane { rail, .. }, kind, sequence: u64| FrameHeader {
            secret,
            source,
            destination,
            rail,
            kind,
            sequence: sequence as u32,
            ack,
        };
        let mut any_left = false;
        while let Some((sequence, frame)) = self.sending.next_unsent()
            && let Some(lane) = if frame.len < BULK { self.lanes.for_small() } else { self.lanes.for_bulk() }
            // The rail of a closed lane may not have let go of it yet.
            && let Some(mut head) = frame.buffer.take()
        {
            // On striped lanes, each chunk makes room for the next by being acknowledged.
            let awaited = frame.awaited || (frame.len >= BULK && self.lanes.is_striped());
            let kind = if awaited { FrameKind::AwaitedData } else { FrameKind::Data };
            header(lane, kind, sequence).write(head.bytes_mut());
            let tail = frame.tail.map(|tail| tail.bytes);
            match send(Packet { lane, head, tail, sequence: Some(sequence) }) {
                Sent::Done(packet) => frame.buffer = Some(packet.head),
                Sent::Pending => {}
                Sent::Refused(packet) => {
                    frame.buffer = Some(packet.head);
                    break;
                }
            }
            self.sending.sent(lane, &mut self.lanes);
            self.receiving.report(!self.is_applying);
            any_left = true;
        }
        // Unless a frame has just carried the acknowledgement.
        if self.owes_report()
            && let Some(lane) = self.last_lane
        {
            self.answer(lane, FrameKind::Ack, ack);
            self.receiving.report(true);
        }
        let mut send_bare = |lane, kind, sequence| {
            let mut head = FrameBuffer::default();
            header(lane, kind, sequence).write(head.append(FRAME_HEADER, pool));
            let sent = send(Packet { lane, head, tail: None, sequence: None });
            let refused = matches!(sent, Sent::Refused(_));
            if let Sent::Done(packet) | Sent::Refused(packet) = sent {
                pool.recycle(packet.head);
            }
            !refused
        };
        if self.lanes.owes_hellos() {
            self.lanes.send_hellos(|lane| send_bare(lane, FrameKind::Hello, 0));
        }
        if !self.answers.is_empty() {
            let lanes = &self.lanes;
            self.answers.retain(|&(lane, kind, sequence)| {
                !lanes.is_closed(lane) && !send_bare(lane, kind, sequence)
            });
        }
        any_left
    }

    fn answer(&mut self, lane: Lane, kind: FrameKind, sequence: u64) {
        if self.answers.len() == MAX_ANSWERS {
            self.answers.pop_front();
        }
        self.answers.push_back((lane, kind, sequence));
    }

    /// A rail has let go of the `buffer` of frame `sequence`.
    pub(super) fn restore(&mut self, sequence: u64, buffer: FrameBuffer) {
        self.sending.frame(sequence).expect("a frame is kept while a rail reads it").buffer =
            Some(buffer);
    }

    /// Takes out the oldest frame, if it is needed no more.
    #[inline]
    pub(super) fn retire(&mut self) -> Option<Frame> {
        self.sending.retire()
    }

    /// Takes a message that came on `rail`. Returns whether its `records` are to be applied now.
    pub(super) fn receive(
        &mut self,
        rail: u16,
        header: &FrameHeader,
        records: &[u8],
    ) -> Result<bool, Malformed> {
        let lane = Lane { rail, peer_rail: header.rail };
        if !self.lanes.exists(lane) {
            return Err(Malformed("from no such rail"));
        }
        self.sending.acknowledge(header.ack, &mut self.lanes)?;
        self.watchdog.hear(self.lanes.index(lane));
        // The peer sends anything but a hello only on a lane that has carried a message to it.
        if header.kind != FrameKind::Hello {
            self.lanes.confirm(lane);
        }
        match header.kind {
            FrameKind::Hello => self.answer(lane, FrameKind::Welcome, 0),
            FrameKind::Welcome => {}
            FrameKind::Ack => {
                self.sending.arrived(header.sequence_near(header.ack), &mut self.lanes)
            }
            FrameKind::Data | FrameKind::AwaitedData => {
                let sequence = header.sequence_near(self.receiving.applied());
                let awaited = header.kind == FrameKind::AwaitedData;
                match self.receiving.accept(sequence, awaited, records)? {
                    Arrival::InTurn => (self.last_lane, self.is_applying) = (Some(lane), true),
                    Arrival::Early if !awaited => {}
                    Arrival::Early | Arrival::Duplicate => {
                        self.answer(lane, FrameKind::Ack, sequence)
                    }
                }
            }
        }
        Ok(self.is_applying)
    }

    /// The frame in turn has been applied. Returns the next, if that came early.
    #[inline]
    pub(super) fn end_frame(&mut self) -> Option<Vec<u8>> {
        let next = self.receiving.advance();
        self.is_applying = next.is_some();
        next
    }

    /// Does what is due by the clock. `has_rdma` says whether RDMA to the peer is under way.
    pub(super) fn tick(
        &mut self,
        now: Duration,
        timeouts: Timeouts,
        has_rdma: bool,
        probe: impl FnMut(Lane) -> Option<bool>,
    ) -> Health {
        self.lanes.tick(now);
        if self.receiving.tick()
            && let Some(lane) = self.lanes.for_small()
        {
            self.answer(lane, FrameKind::Ack, self.receiving.applied());
            self.receiving.report(!self.is_applying);
        }
        let owes = has_rdma || !self.sending.is_empty();
        let health = self.watchdog.tick(now, timeouts, &mut self.lanes, owes, probe);
        health
            .inspect(|&health| self.sending.end_round(health == Health::Heard, &mut self.lanes))
            .unwrap_or(Health::Unknown)
    }

    /// Whether the peer's host is being probed.
    #[inline]
    pub fn is_probing(&self) -> bool {
        self.watchdog.is_probing()
    }

    /// Closes the lanes of `rail`, and all to the peer's rails that it reached. Returns those rails.
    /// No RDMA starts until the peer has [confirmed](Self::confirm_closing) the closing of each.
    pub fn close_rail(&mut self, rail: u16) -> Vec<u16> {
        let used =
            self.lanes.states().filter(|&(lane, state)| lane.rail == rail && state == State::Up);
        let peer_rails: Vec<_> = used.map(|(lane, _)| lane.peer_rail).collect();
        self.lanes.close(|lane| lane.rail == rail || peer_rails.contains(&lane.peer_rail));
        self.unconfirmed += peer_rails.len() as u32;
        self.sending.resend_from_closed(&mut self.lanes);
        peer_rails
    }

    pub fn confirm_closing(&mut self) {
        self.unconfirmed = self.unconfirmed.saturating_sub(1);
    }

    pub fn has_no_lane_left(&self) -> bool {
        self.lanes.states().all(|(_, state)| state == State::Closed)
    }

    /// The most bytes in one write or read.
    #[inline]
    pub fn max_rdma(&self) -> usize {
        self.max_rdma
    }

    /// The lane for the next write or read, if one may start.
    #[inline]
    pub fn lane_for_rdma(&self) -> Option<Lane> {
        self.lanes.for_bulk().filter(|_| self.unconfirmed == 0)
    }

    #[inline]
    pub fn begin_rdma(&mut self, lane: Lane, len: usize) {
        self.lanes.add_load(lane, len);
    }

    /// A write or read has left its lane. If it has `completed`, that is a sign of life.
    #[inline]
    pub fn end_rdma(&mut self, lane: Lane, len: usize, completed: bool) {
        self.lanes.remove_load(lane, len);
        if completed {
            self.watchdog.hear(self.lanes.index(lane));
        }
    }
}
