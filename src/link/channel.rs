//! Carries a link over the rails, which order nothing, and may lose, repeat or fail.
//!
//! When a lane fails, its frames are sent again at once, since the peer drops duplicates. RDMA has no
//! such protection, so it is held until both ends have severed the lane.

use std::collections::VecDeque;
use std::time::Duration;

use farside_fabric::transport::RailInfo;

use super::buffer::{FrameBuffer, Pool};
use super::lanes::{Lane, Lanes, RailSpec, State};
use super::silence::Silence;
use super::watchdog::{Finding, Findings, Mood, Watchdog, round_time};
use super::window::{Arrival, Frame, ReceiveWindow, SendWindow};
use super::{BULK, PeerId, Sensors, Tail, Timeouts};
use crate::memory::HostBlock;
use crate::plan::LaneCosts;
use crate::wire::{FRAME_HEADER, FrameHeader, FrameKind, Malformed};

/// Answers beyond these are dropped; any that leaves acknowledges all applied frames.
const MAX_ANSWERS: usize = 64;
/// More than the largest packet. A network with a wrong MTU carries shorter hellos, and no data.
const LONG_HELLO: usize = 16 << 10;
/// A frame that was lost so often is not merely unlucky.
const HOPELESS: u8 = 4;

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

/// An acknowledgement or a welcome that is to be sent.
#[derive(Clone, Copy)]
struct Answer {
    lane: Lane,
    kind: FrameKind,
    sequence: u64,
    /// A long hello tries both ways.
    is_long: bool,
}

pub struct Channel {
    ends: Ends,
    lanes: Lanes,
    watchdog: Watchdog,
    silence: Option<Silence>,
    sending: SendWindow,
    receiving: ReceiveWindow,
    /// The lane of the last frame that came in turn, and whether that frame is still being applied.
    last_lane: Option<Lane>,
    is_applying: bool,
    answers: VecDeque<Answer>,
    /// The least of the limits of both ends' rails.
    max_send: usize,
    max_rdma: usize,
    /// The severings that the peer has yet to confirm.
    holds: u32,
    /// The frames that had been sealed, and applied, at the last round.
    traffic: [u64; 2],
    /// The frame that was awaited at the last round, and since how many rounds.
    stall: Option<(u64, u32)>,
}

impl Channel {
    pub fn new(ends: Ends, ours: &[RailInfo], theirs: &[RailSpec]) -> Self {
        let specs = || ours.iter().map(RailSpec::from).chain(theirs.iter().copied());
        let mut lanes =
            Lanes::new(ours, theirs, ends.source as usize + ends.destination as usize - 1);
        Self {
            ends,
            watchdog: Watchdog::new(&mut lanes),
            silence: None,
            lanes,
            sending: SendWindow::default(),
            receiving: ReceiveWindow::default(),
            last_lane: None,
            is_applying: false,
            answers: VecDeque::new(),
            max_send: specs().fold(usize::MAX, |least, spec| least.min(spec.max_send)),
            max_rdma: specs().fold(usize::MAX, |least, spec| least.min(spec.max_rdma)),
            holds: 0,
            traffic: [0; 2],
            stall: None,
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
            || self.watchdog.owes_hellos()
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
            && self.holds == 0
            && match self.watchdog.mood() {
                Mood::Calm => true,
                Mood::Hopeful => self.traffic == self.traffic_now(),
                Mood::Alert => false,
            }
    }

    fn traffic_now(&self) -> [u64; 2] {
        [self.sending.sealed(), self.receiving.applied()]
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
            && let Some(lane) =
                if frame.len < BULK { self.lanes.for_small() } else { self.lanes.for_bulk() }
            && let Some(mut head) = frame.buffer.take()
        {
            // On striped lanes, each chunk makes room for the next by being acknowledged.
            let awaited = frame.awaited || (frame.len >= BULK && self.lanes.is_striped());
            let kind = if awaited { FrameKind::AwaitedData } else { FrameKind::Data };
            header(lane, kind, sequence).write(head.bytes_mut());
            let tail = frame.tail.map(|tail| tail.bytes);
            match send(Packet { lane, head, tail, sequence: Some(sequence) }) {
                Sent::Done(packet) => frame.buffer = Some(packet.head),
                Sent::Pending => frame.readers += 1,
                Sent::Refused(packet) => {
                    frame.buffer = Some(packet.head);
                    self.lanes.want(lane);
                    break;
                }
            }
            self.sending.sent(lane, self.watchdog.round(), &mut self.lanes);
            self.receiving.report(!self.is_applying);
            any_left = true;
        }
        // Unless a frame has just carried the acknowledgement.
        if self.owes_report()
            && let Some(lane) = self.last_lane
        {
            self.acknowledge(lane, ack);
            self.receiving.report(true);
        }
        let mut send_bare = |lane, kind, sequence, is_long| {
            let mut head = FrameBuffer::default();
            let bytes = head
                .append(if is_long { LONG_HELLO.min(self.max_send) } else { FRAME_HEADER }, pool);
            bytes[FRAME_HEADER..].fill(0);
            header(lane, kind, sequence).write(bytes);
            let sent = send(Packet { lane, head, tail: None, sequence: None });
            let refused = matches!(sent, Sent::Refused(_));
            if let Sent::Done(packet) | Sent::Refused(packet) = sent {
                pool.recycle(packet.head);
            }
            !refused
        };
        if self.watchdog.owes_hellos() {
            let round = self.watchdog.round();
            self.watchdog.send_hellos(&self.lanes, |lane, is_long| {
                send_bare(lane, FrameKind::Hello, round, is_long)
            });
        }
        if !self.answers.is_empty() {
            // The peer asks again for what a lane that is out does not take.
            self.answers.retain(|&Answer { lane, kind, sequence, is_long }| {
                !send_bare(lane, kind, sequence, is_long)
                    && matches!(self.lanes.state(lane), State::Greeting | State::Up)
            });
            self.answers.iter().for_each(|answer| self.lanes.want(answer.lane));
        }
        any_left
    }

    fn acknowledge(&mut self, lane: Lane, sequence: u64) {
        self.answer(Answer { lane, kind: FrameKind::Ack, sequence, is_long: false });
    }

    fn answer(&mut self, answer: Answer) {
        if self.answers.len() == MAX_ANSWERS {
            self.answers.pop_front();
        }
        self.answers.push_back(answer);
    }

    /// A rail has let go of the `buffer` of frame `sequence`. It is returned if the frame has a copy.
    pub(super) fn restore(&mut self, sequence: u64, buffer: FrameBuffer) -> Option<FrameBuffer> {
        let frame = self.sending.frame(sequence).expect("a frame is kept while a rail reads it");
        frame.readers -= 1;
        frame.buffer.replace(buffer)
    }

    /// Copies a `packet` that is stuck on its lane, so that its frame can take another. From then on the
    /// frame waits for that packet only if it lends it the user's bytes.
    pub fn reclaim(&mut self, packet: &mut Packet) {
        if let Some(frame) = packet.sequence.and_then(|sequence| self.sending.frame(sequence)) {
            frame.buffer.get_or_insert_with(|| packet.head.clone());
            if packet.tail.is_none() {
                frame.readers -= 1;
                packet.sequence = None;
            }
        }
    }

    /// Takes out the oldest frame, if it is needed no more.
    #[inline]
    pub(super) fn retire(&mut self) -> Option<Frame> {
        self.sending.retire()
    }

    /// The lane that a message names.
    #[inline(always)]
    pub fn lane(&self, rail: u16, peer_rail: u16) -> Result<Lane, Malformed> {
        let lane = Lane { rail, peer_rail };
        self.lanes.exists(lane).then_some(lane).ok_or(Malformed("no such lane"))
    }

    /// Takes a message that came on `rail`. Returns whether its `records` are to be applied now.
    pub(super) fn receive(
        &mut self,
        rail: u16,
        header: &FrameHeader,
        records: &[u8],
    ) -> Result<bool, Malformed> {
        let lane = self.lane(rail, header.rail)?;
        // Anything else shows only that the lane works towards this rank.
        if self.sending.acknowledge(header.ack, &mut self.lanes)?
            || matches!(header.kind, FrameKind::Ack | FrameKind::Welcome)
        {
            self.watchdog.hear(self.lanes.index(lane));
        }
        if header.kind != FrameKind::Hello {
            self.watchdog.confirm(lane, &mut self.lanes);
        }
        match header.kind {
            FrameKind::Hello => self.answer(Answer {
                lane,
                kind: FrameKind::Welcome,
                sequence: header.sequence.into(),
                is_long: !records.is_empty(),
            }),
            FrameKind::Welcome => {
                let round = header.sequence_near(self.watchdog.round());
                if round > self.watchdog.round() {
                    return Err(Malformed("answers a hello that was never sent"));
                }
                self.watchdog.welcome(lane, round, &mut self.lanes);
                self.sending.resend_overtaken(lane, round, &mut self.lanes);
            }
            FrameKind::Ack => {
                self.sending.arrived(header.sequence_near(header.ack), &mut self.lanes)
            }
            FrameKind::Data | FrameKind::AwaitedData => {
                let sequence = header.sequence_near(self.receiving.applied());
                let awaited = header.kind == FrameKind::AwaitedData;
                match self.receiving.accept(sequence, awaited, records)? {
                    Arrival::InTurn => (self.last_lane, self.is_applying) = (Some(lane), true),
                    Arrival::Early if !awaited => {}
                    Arrival::Early | Arrival::Duplicate => self.acknowledge(lane, sequence),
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

    /// Does what is due by the clock.
    pub(super) fn tick(
        &mut self,
        now: Duration,
        timeouts: Timeouts,
        peer: PeerId,
        sensors: &mut impl Sensors,
    ) -> Findings {
        if self.receiving.tick()
            && let Some(lane) = self.last_lane
        {
            self.acknowledge(lane, self.receiving.applied());
            self.receiving.report(!self.is_applying);
        }
        let Some(elapsed) = self.watchdog.begin_round(now, timeouts) else {
            return Findings::new();
        };
        let is_undeliverable = self.pursue_oldest_frame(timeouts);
        let is_vouched_for =
            self.silence.as_ref().is_some_and(|it| it.is_vouched_for(timeouts.peer));
        let mut findings =
            self.watchdog.hold_round(timeouts, is_vouched_for, &mut self.lanes, |lane| {
                sensors.flow(peer, lane)
            });
        findings.extend(is_undeliverable.then_some(Finding::Undeliverable));
        // A peer that sends new frames is alive, however slow the way to it is.
        let has_sent = self.traffic[1] != self.receiving.applied();
        self.traffic = self.traffic_now();
        if !self.watchdog.is_unanswered() || has_sent {
            self.silence = None;
        } else if (self.silence)
            .get_or_insert_with(|| Silence::new(timeouts.peer, &self.lanes))
            .lengthen(elapsed, timeouts.peer, &self.lanes, |lane| sensors.probe(peer, lane))
        {
            findings.push(Finding::Unreachable);
        }
        findings
    }

    /// If the stream has not moved for a round, asks for news, ever less often. A lane that is otherwise
    /// well may have lost a frame or its acknowledgement. Returns whether there is no hope.
    fn pursue_oldest_frame(&mut self, timeouts: Timeouts) -> bool {
        let (acked, oldest) = (self.sending.acked(), self.sending.oldest());
        let rounds = self.stall.filter(|&(at, _)| at == acked).map_or(0, |(_, rounds)| rounds + 1);
        self.stall = (oldest.is_some() || self.holds > 0).then_some((acked, rounds));
        let (lane, losses) = oldest.unwrap_or_default();
        if let Some(lane) = lane.or(self.lanes.for_small()).filter(|_| self.stall.is_some()) {
            self.lanes.want(lane);
            if rounds.is_power_of_two() || rounds % 100 == 99 {
                self.watchdog.greet(lane);
            }
        }
        losses >= HOPELESS && rounds * round_time(timeouts) >= timeouts.peer
    }

    /// Whether the peer is needed, and answers on no lane.
    #[inline]
    pub fn is_silent(&self) -> bool {
        self.silence.is_some()
    }

    pub fn lanes(&self) -> &Lanes {
        &self.lanes
    }

    /// The lanes that are out and would be used, each with whether it has ever been up.
    pub fn missed_lanes(&self) -> impl Iterator<Item = (Lane, bool)> {
        self.watchdog.missed(&self.lanes)
    }

    pub fn jammed_lanes(&self) -> impl Iterator<Item = Lane> {
        self.watchdog.jammed(&self.lanes)
    }

    /// Greets the peer on `lane`, or where it can be reached if that is out. Returns a round of which
    /// [`has_welcomed`](Self::has_welcomed) will hold once the peer has answered.
    pub fn greet(&mut self, lane: Lane) -> u64 {
        self.watchdog.challenge(self.stand_in(lane), &self.lanes);
        self.watchdog.round()
    }

    pub fn has_welcomed(&self, lane: Lane, round: u64) -> bool {
        self.watchdog.has_welcomed(self.stand_in(lane), round, &self.lanes)
    }

    fn stand_in(&self, lane: Lane) -> Lane {
        self.lanes.for_small().filter(|_| self.lanes.state(lane) != State::Up).unwrap_or(lane)
    }

    /// Moves the frames of `lane`, which is out until it answers again. Returns whether it was up.
    pub fn take_out(&mut self, lane: Lane, is_severed: bool) -> bool {
        self.sending.resend_from(lane, &mut self.lanes);
        self.watchdog.take_out(lane, is_severed, &mut self.lanes)
    }

    /// Takes out the lanes of `rail` for good. Returns whether the peer has any other.
    pub fn close(&mut self, rail: u16) -> bool {
        let all = self.lanes.all().iter().map(|entry| entry.lane);
        for lane in Vec::from_iter(all.filter(|lane| lane.rail == rail)) {
            self.take_out(lane, true);
            self.lanes.set_state(lane, State::Closed);
        }
        if self.lanes.for_small().is_none() && !self.lanes.is_greeting() {
            self.watchdog.try_next_tier(&mut self.lanes);
        }
        self.lanes.all().iter().any(|entry| entry.state != State::Closed)
    }

    /// Lets no RDMA start until it is [released](Self::release_rdma) as often.
    pub fn hold_rdma(&mut self) {
        self.holds += 1;
    }

    pub fn release_rdma(&mut self) {
        self.holds = self.holds.saturating_sub(1);
    }

    #[inline]
    pub fn holds_rdma(&self) -> bool {
        self.holds > 0
    }

    /// The most bytes in one write or read.
    #[inline]
    pub fn max_rdma(&self) -> usize {
        self.max_rdma
    }

    /// The lane for the next write or read, if one may start.
    #[inline]
    pub fn lane_for_rdma(&self) -> Option<Lane> {
        self.lanes.for_bulk().filter(|_| self.holds == 0)
    }

    /// The same for one that is too short to matter to the balance.
    #[inline(always)]
    pub fn lane_for_short_rdma(&self) -> Option<Lane> {
        self.lanes.for_small().filter(|_| self.holds == 0)
    }

    /// A write, a read or an atomic waits for `lane`.
    pub fn want(&mut self, lane: Lane) {
        self.lanes.want(lane);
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
