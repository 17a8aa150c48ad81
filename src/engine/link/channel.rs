//! Carries a link over the rails, which order nothing and may fail: the sending half.
//!
//! A frame is kept until the peer has applied it, so that it can be sent again on another lane.
//! The window of such frames also bounds what the peer must hold of those that arrive early.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use farside_fabric::transport::{self, Endpoint};

use super::failover::Watch;
use super::lanes::{Lanes, State};
use super::net::{Card, InFlight, Net, Posted};
use super::{BULK, Node, PeerId};
use crate::Result;
use crate::engine::ops::OpId;
use crate::engine::rdma::Piece;
use crate::wire::{FRAME_HEADER, FrameHeader};

/// The most bytes, and the most frames, that may be unapplied.
pub const WINDOW: usize = 2 << 20;
pub const MAX_FRAMES: usize = 256;
/// Answers beyond these are dropped; any that leaves acknowledges all applied frames.
const MAX_ANSWERS: usize = 64;

/// The user's bytes that end a frame, sent from where they lie.
#[derive(Clone, Copy)]
pub struct Tail {
    pub data: *const u8,
    pub len: usize,
    /// The operation that keeps them in place.
    pub op: OpId,
}

// SAFETY: the bytes stay valid, on any thread, until their operation completes.
unsafe impl Send for Tail {}

pub struct Frame {
    pub bytes: Vec<u8>,
    pub tail: Option<Tail>,
    awaited: bool,
    /// The lane that it weighs on, until it is known to have arrived.
    lane: Option<usize>,
    /// Whether a rail still reads it.
    posted: bool,
}

impl Frame {
    fn len(&self) -> usize {
        self.bytes.len() + self.tail.map_or(0, |tail| tail.len)
    }
}

pub struct Channel {
    pub rank: u32,
    pub cards: Vec<Card>,
    pub lanes: Lanes,
    pub watch: Watch,
    /// The least of the limits of both ends' rails.
    pub max_send: usize,
    pub max_rdma: usize,

    frames: VecDeque<Frame>,
    /// The number of the first of `frames`.
    first: u64,
    /// The numbers of the frames that are to be sent, or sent again.
    unsent: VecDeque<u64>,
    held: usize,
    pub acked: u64,
    /// RDMA that waits for a lane, and the number on the lanes.
    pub pieces: VecDeque<Piece>,
    pub pieces_out: usize,

    /// The last frame of the other direction that has been applied, and the last reported as such.
    pub applied: u64,
    pub reported: u64,
    pub unreported_bytes: usize,
    /// What `reported` was at the last tick, if it lagged then.
    lagging: Option<u64>,
    /// Frames that arrived ahead of their turn, with whether they are awaited.
    pub early: BTreeMap<u64, (bool, Vec<u8>)>,
    /// Acknowledgements and welcomes that are to be sent: lane, kind and sequence.
    answers: VecDeque<(usize, u16, u64)>,
}

impl Channel {
    pub fn new(node: &Node, net: &Net, rank: u32) -> Result<Self> {
        let cards = Net::cards(node, rank)?;
        let ours: Vec<_> = net.rails.iter().map(|rail| &rail.info).collect();
        let limits = ours.iter().map(|rail| (rail.limits.max_send, rail.limits.max_rdma));
        let limits = limits.chain(cards.iter().map(|card| (card.max_send, card.max_rdma)));
        let (max_send, max_rdma) =
            limits.fold((usize::MAX, usize::MAX), |a, b| (a.0.min(b.0), a.1.min(b.1)));
        let turn = node.rank as usize + rank as usize - 1;
        let mut lanes = Lanes::new(&ours, &cards, turn, net.is_emulated());
        if net.rails.iter().any(|rail| rail.transport.is_none()) {
            lanes.close(|lane| net.rails[lane.rail].transport.is_none());
        }
        Ok(Self {
            rank,
            cards,
            lanes,
            watch: Watch::default(),
            max_send,
            max_rdma,
            frames: VecDeque::new(),
            first: 1,
            unsent: VecDeque::new(),
            held: 0,
            acked: 0,
            pieces: VecDeque::new(),
            pieces_out: 0,
            applied: 0,
            reported: 0,
            unreported_bytes: 0,
            lagging: None,
            early: BTreeMap::new(),
            answers: VecDeque::new(),
        })
    }

    #[inline]
    pub fn is_backed_up(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Whether the peer owes this rank anything.
    pub fn has_work(&self) -> bool {
        !self.frames.is_empty() || !self.pieces.is_empty() || self.pieces_out > 0
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        !self.has_work()
            && self.answers.is_empty()
            && self.reported == self.applied
            && !self.lanes.is_greeting()
    }

    /// Before the first lane is up, a few frames may queue, so that first calls need not wait.
    #[inline]
    pub fn has_room(&self, net: &Net) -> bool {
        self.frames.is_empty()
            || (self.unsent.len() < 2
                && self.frames.len() < MAX_FRAMES
                && self.held < WINDOW
                && !net.is_overdrawn())
    }

    /// Queues the next frame, whose `bytes` begin with room for the header, and sends what it can.
    pub fn send(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        mut bytes: Vec<u8>,
        tail: Option<Tail>,
        awaited: bool,
    ) {
        if bytes.is_empty() {
            bytes = net.take_buffer(0);
            bytes.resize(FRAME_HEADER, 0);
        }
        let frame = Frame { bytes, tail, awaited, lane: None, posted: false };
        self.held += frame.len();
        net.held += frame.len();
        let sequence = self.first + self.frames.len() as u64;
        self.frames.push_back(frame);
        if self.has_outgoing() || !self.post(net, peer, sequence) {
            self.unsent.push_back(sequence);
            self.transmit(net, peer);
        }
    }

    /// Queues an acknowledgement or a welcome.
    pub fn answer(&mut self, lane: usize, kind: u16, sequence: u64) {
        if self.answers.len() == MAX_ANSWERS {
            self.answers.pop_front();
        }
        self.answers.push_back((lane, kind, sequence));
    }

    /// Whether anything waits for a lane. Most steps of progress find that nothing does.
    #[inline(always)]
    pub fn has_outgoing(&self) -> bool {
        !(self.unsent.is_empty() && self.answers.is_empty() && self.pieces.is_empty())
            || self.may_owe_hellos()
    }

    #[inline(always)]
    fn may_owe_hellos(&self) -> bool {
        self.lanes.is_greeting() || self.watch.is_suspicious()
    }

    /// Sends hellos, answers and frames until the lanes are full. Returns whether anything left.
    pub fn transmit(&mut self, net: &mut Net, peer: PeerId) -> bool {
        let before = self.unsent.len();
        if self.may_owe_hellos() {
            for lane in 0..self.lanes.all.len() {
                if self.lanes.all[lane].hello_due {
                    let sent = self.control(net, peer, lane, FrameHeader::HELLO, self.rank.into());
                    self.lanes.all[lane].hello_due = !sent;
                }
            }
        }
        for _ in 0..self.answers.len() {
            if let Some(answer @ (lane, kind, sequence)) = self.answers.pop_front()
                && !self.control(net, peer, lane, kind, sequence)
            {
                self.answers.push_back(answer);
            }
        }
        while self.unsent.front().copied().is_some_and(|next| self.post(net, peer, next)) {
            self.unsent.pop_front();
        }
        self.unsent.len() < before
    }

    /// The endpoint of `lane`, unless the lane is closed or its address cannot be used.
    pub fn endpoint(&mut self, net: &mut Net, lane: usize) -> Option<Endpoint> {
        let lane = &mut self.lanes.all[lane];
        if lane.endpoint.is_none() && lane.state != State::Closed {
            let transport = net.rails[lane.rail].transport.as_mut()?;
            let connected = transport.connect(&self.cards[lane.peer_rail].address);
            lane.endpoint = connected.inspect_err(|cause| tracing::debug!(%cause)).ok();
        }
        lane.endpoint
    }

    fn header(&self, net: &Net, lane: usize, kind: u16, sequence: u64) -> FrameHeader {
        let rail = self.lanes.all[lane].rail as u16;
        FrameHeader {
            secret: net.secret,
            source: net.rank,
            rail,
            kind,
            sequence,
            ack: self.applied,
        }
    }

    /// Sends a bare header, which may get lost. Returns false if it must be tried again.
    fn control(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        lane: usize,
        kind: u16,
        sequence: u64,
    ) -> bool {
        let Some(to) = self.endpoint(net, lane) else { return true };
        let header = Box::new(self.header(net, lane, kind, sequence));
        let (rail, token) = (self.lanes.all[lane].rail, net.next_token());
        let Some(transport) = &mut net.rails[rail].transport else { return true };
        // SAFETY: the box is kept until the token's event.
        match unsafe { transport.send(to, bytemuck::bytes_of(&*header), &[], token) } {
            Ok(transport::Posted::WouldBlock) => return false,
            Ok(transport::Posted::Done) => {}
            Ok(transport::Posted::Pending) => {
                let what = Posted::Control { _header: header };
                net.in_flight.insert(InFlight { peer, lane, rail, what });
            }
            Err(cause) => tracing::debug!(%cause, "a control message was refused"),
        }
        net.rails[rail].traffic.bytes_out += FRAME_HEADER as u64;
        if kind == FrameHeader::ACK {
            (self.reported, self.unreported_bytes) = (self.applied, 0);
        }
        true
    }

    /// Hands frame `sequence` to a lane. Returns false if it must be tried again.
    fn post(&mut self, net: &mut Net, peer: PeerId, sequence: u64) -> bool {
        if sequence <= self.acked {
            return true;
        }
        let index = (sequence - self.first) as usize;
        if self.frames[index].posted {
            // It is to be sent again, but the rail of its closed lane has not let go of it yet.
            return false;
        }
        let len = self.frames[index].len();
        let lane =
            if len < BULK { self.lanes.used.first().copied() } else { self.lanes.for_bulk() };
        let Some(lane) = lane.filter(|_| sequence <= self.acked + MAX_FRAMES as u64) else {
            return false;
        };
        let Some(to) = self.endpoint(net, lane) else { return false };
        let awaited = self.frames[index].awaited || (len >= BULK && self.lanes.is_striped());
        let kind = if awaited { FrameHeader::AWAITED_DATA } else { FrameHeader::DATA };
        let header = self.header(net, lane, kind, sequence);
        let (rail, token) = (self.lanes.all[lane].rail, net.next_token());
        let Some(transport) = &mut net.rails[rail].transport else { return false };
        let frame = &mut self.frames[index];
        frame.bytes[..FRAME_HEADER].copy_from_slice(bytemuck::bytes_of(&header));
        // SAFETY: the frame, and with it the tail's operation, is kept while it is `posted`.
        let posted = unsafe {
            let tail = frame.tail.map(|tail| std::ptr::slice_from_raw_parts(tail.data, tail.len));
            transport.send(to, &frame.bytes, tail.unwrap_or(&[]), token)
        };
        match posted {
            Ok(transport::Posted::WouldBlock) => return false,
            Ok(transport::Posted::Done) => {}
            Ok(transport::Posted::Pending) => {
                frame.posted = true;
                net.in_flight.insert(InFlight {
                    peer,
                    lane,
                    rail,
                    what: Posted::Frame { sequence },
                });
            }
            Err(cause) => net.broken.push((rail, cause.to_string())),
        }
        frame.lane = Some(lane);
        self.lanes.all[lane].take_on(len);
        net.rails[rail].traffic.bytes_out += len as u64;
        (self.reported, self.unreported_bytes) = (self.applied, 0);
        true
    }

    fn frame(&mut self, sequence: u64) -> Option<&mut Frame> {
        self.frames.get_mut(usize::try_from(sequence.checked_sub(self.first)?).ok()?)
    }

    /// The rail has let go of frame `sequence`.
    pub fn sent(&mut self, sequence: u64) {
        if let Some(frame) = self.frame(sequence) {
            frame.posted = false;
        }
    }

    /// Frame `sequence` has reached the peer, so its lane can take another.
    pub fn arrived(&mut self, sequence: u64) {
        if let Some(frame) = self.frame(sequence)
            && let Some(lane) = frame.lane.take()
        {
            let len = frame.len();
            self.lanes.all[lane].relieve(len);
        }
    }

    /// The peer has applied the frames up to `ack`. Returns false if it cannot have.
    pub fn acknowledge(&mut self, ack: u64) -> bool {
        if ack >= self.first + self.frames.len() as u64 {
            return false;
        }
        for sequence in self.acked + 1..=ack {
            self.arrived(sequence);
        }
        self.acked = self.acked.max(ack);
        true
    }

    /// Takes out the oldest frame, if it is needed no more.
    pub fn retire(&mut self, net: &mut Net) -> Option<Frame> {
        if self.first > self.acked || self.frames.front()?.posted {
            return None;
        }
        let frame = self.frames.pop_front()?;
        self.first += 1;
        self.held -= frame.len();
        net.held -= frame.len();
        Some(frame)
    }

    /// Queues the frames on closed lanes to be sent again.
    pub fn requeue(&mut self) {
        for sequence in (self.first..self.first + self.frames.len() as u64).rev() {
            let lane = self.frame(sequence).and_then(|frame| frame.lane);
            if lane.is_some_and(|lane| self.lanes.all[lane].state == State::Closed) {
                self.arrived(sequence);
                self.unsent.push_front(sequence);
            }
        }
        self.unsent.make_contiguous().sort_unstable();
    }

    /// Acknowledges what has gone unreported for a whole tick.
    pub fn tick(&mut self, now: Instant) {
        self.lanes.tick(now);
        let lagging = (self.reported < self.applied).then_some(self.reported);
        if lagging.is_some()
            && lagging == self.lagging
            && self.answers.is_empty()
            && let Some(&lane) = self.lanes.used.first()
        {
            self.answer(lane, FrameHeader::ACK, self.applied);
        }
        self.lagging = lagging;
    }
}
