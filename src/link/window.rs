//! The two sliding windows that make a channel reliable and ordered.
//!
//! A frame is kept until the peer has applied it, so that it can be sent again. The window of such
//! frames also bounds what the peer must hold of those that arrive early.

use std::collections::{BTreeMap, VecDeque};

use super::Tail;
use super::buffer::FrameBuffer;
use super::lanes::{Lane, Lanes};
use crate::wire::{FRAME_HEADER, Malformed};

/// The most bytes, and the most frames, that may be unapplied.
pub const WINDOW: usize = 2 << 20;
const MAX_FRAMES: usize = 256;

pub struct Frame {
    /// It is away while a rail reads it.
    pub buffer: Option<FrameBuffer>,
    /// The sends of it that rails have not let go of.
    pub readers: u8,
    pub tail: Option<Tail>,
    pub len: usize,
    pub awaited: bool,
    /// The lane that it was sent on, until it is known to have arrived.
    lane: Option<Lane>,
    /// The watchdog's round then, and how often it has been taken for lost.
    round: u64,
    losses: u8,
}

/// The frames that have been sealed and are still needed.
#[derive(Default)]
pub struct SendWindow {
    frames: VecDeque<Frame>,
    /// How many frames came before those.
    retired: u64,
    /// The numbers of the frames that are to be sent, or sent again, ascending.
    unsent: VecDeque<u64>,
    bytes: usize,
    acked: u64,
    /// Whether the peer has answered since the last resend. Otherwise a loss may be due to its being stopped.
    was_welcomed: bool,
}

impl SendWindow {
    #[inline(always)]
    pub fn acked(&self) -> u64 {
        self.acked
    }

    #[inline(always)]
    pub fn sealed(&self) -> u64 {
        self.retired + self.frames.len() as u64
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    #[inline(always)]
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Before the first lane is up, a few frames may queue, so that first calls need not wait.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.unsent.len() < 2 && self.frames.len() < MAX_FRAMES && self.bytes < WINDOW
    }

    #[inline]
    pub fn push(&mut self, buffer: FrameBuffer, tail: Option<Tail>, len: usize, awaited: bool) {
        self.bytes += len;
        self.frames.push_back(Frame {
            buffer: Some(buffer),
            readers: 0,
            tail,
            len,
            awaited,
            lane: None,
            round: 0,
            losses: 0,
        });
        self.unsent.push_back(self.sealed());
    }

    #[inline]
    pub fn frame(&mut self, sequence: u64) -> Option<&mut Frame> {
        self.frames.get_mut(usize::try_from(sequence.checked_sub(self.retired + 1)?).ok()?)
    }

    /// The next frame to send, if the peer has room for it.
    #[inline]
    pub fn next_unsent(&mut self) -> Option<(u64, &mut Frame)> {
        while self.unsent.front().is_some_and(|&sequence| sequence <= self.acked) {
            self.unsent.pop_front();
        }
        let sequence =
            *self.unsent.front().filter(|&&next| next <= self.acked + MAX_FRAMES as u64)?;
        Some((sequence, self.frame(sequence)?))
    }

    /// The [next](Self::next_unsent) frame has left on `lane`, in this `round`.
    #[inline]
    pub fn sent(&mut self, lane: Lane, round: u64, lanes: &mut Lanes) {
        if let Some(frame) = self.unsent.pop_front().and_then(|sequence| self.frame(sequence)) {
            (frame.lane, frame.round) = (Some(lane), round);
            lanes.add_load(lane, frame.len);
        }
    }

    /// Frame `sequence` is on its lane no more, so that can take another.
    #[inline]
    pub fn arrived(&mut self, sequence: u64, lanes: &mut Lanes) {
        if let Some(frame) = self.frame(sequence)
            && let Some(lane) = frame.lane.take()
        {
            lanes.remove_load(lane, frame.len);
        }
    }

    /// The peer has applied the frames up to `ack`. Returns whether that is news.
    #[inline]
    pub fn acknowledge(&mut self, ack: u64, lanes: &mut Lanes) -> Result<bool, Malformed> {
        if ack > self.sealed() {
            return Err(Malformed("acknowledges a frame that was never sent"));
        }
        (self.acked + 1..ack + 1).for_each(|sequence| self.arrived(sequence, lanes));
        let is_news = ack > self.acked;
        self.acked = self.acked.max(ack);
        Ok(is_news)
    }

    /// Takes out the oldest frame, if it is needed no more.
    #[inline]
    pub fn retire(&mut self) -> Option<Frame> {
        self.frames.front().filter(|frame| self.retired < self.acked && frame.readers == 0)?;
        let frame = self.frames.pop_front()?;
        self.retired += 1;
        self.bytes -= frame.len;
        Some(frame)
    }

    /// The lane of the oldest frame that is not applied, unless it has arrived, and its losses.
    pub fn oldest(&mut self) -> Option<(Option<Lane>, u8)> {
        self.frame(self.acked + 1).map(|frame| (frame.lane, frame.losses))
    }

    /// Has all the frames on `lane` sent again.
    pub fn resend_from(&mut self, lane: Lane, lanes: &mut Lanes) {
        self.resend(lanes, |frame| frame.lane == Some(lane));
    }

    /// A hello that left on `lane` in `round` has been answered. The frames that it has overtaken by a
    /// whole round are lost, whatever their rail has said.
    pub fn resend_overtaken(&mut self, lane: Lane, round: u64, lanes: &mut Lanes) {
        self.was_welcomed = true;
        self.resend(lanes, |frame| {
            frame.lane == Some(lane)
                && frame.round < round.saturating_sub(1)
                && frame.buffer.is_some()
        });
    }

    fn resend(&mut self, lanes: &mut Lanes, is_lost: impl Fn(&Frame) -> bool) {
        let counts = u8::from(self.was_welcomed);
        for sequence in self.acked + 1..=self.sealed() {
            if let Some(frame) = self.frame(sequence).filter(|frame| is_lost(frame)) {
                (frame.awaited, frame.losses) = (true, frame.losses.saturating_add(counts));
                self.was_welcomed = false;
                self.arrived(sequence, lanes);
                self.unsent.push_back(sequence);
            }
        }
        self.unsent.make_contiguous().sort_unstable();
    }
}

/// Where a frame that has arrived stands in the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// It is to be applied now.
    InTurn,
    Early,
    Duplicate,
}

/// The frames of the other direction: how many have been applied, and those that came early.
#[derive(Default)]
pub struct ReceiveWindow {
    applied: u64,
    /// The last that has been reported as applied, and the bytes since.
    reported: u64,
    unreported_bytes: usize,
    /// Whether the sender waits for the acknowledgement of one that has not been reported.
    awaited: bool,
    /// What `reported` was at the last tick, if it lagged then.
    lagging: Option<u64>,
    early: BTreeMap<u64, (bool, Vec<u8>)>,
}

impl ReceiveWindow {
    #[inline(always)]
    pub fn applied(&self) -> u64 {
        self.applied
    }

    #[inline(always)]
    pub fn is_reported(&self) -> bool {
        self.reported == self.applied
    }

    /// Takes frame `sequence`, and keeps a copy if it is early.
    #[inline]
    pub fn accept(
        &mut self,
        sequence: u64,
        awaited: bool,
        records: &[u8],
    ) -> Result<Arrival, Malformed> {
        match sequence.saturating_sub(self.applied) {
            0 => Ok(Arrival::Duplicate),
            1 => {
                self.begin(awaited, records);
                Ok(Arrival::InTurn)
            }
            ahead if ahead <= MAX_FRAMES as u64 => {
                self.early.entry(sequence).or_insert_with(|| (awaited, records.to_vec()));
                Ok(Arrival::Early)
            }
            _ => Err(Malformed("beyond the window")),
        }
    }

    #[inline]
    fn begin(&mut self, awaited: bool, records: &[u8]) {
        self.awaited |= awaited;
        self.unreported_bytes += FRAME_HEADER + records.len();
    }

    /// The frame in turn has been applied. Returns the next, if that came early.
    #[inline]
    pub fn advance(&mut self) -> Option<Vec<u8>> {
        self.applied += 1;
        let (awaited, records) = self.early.remove(&(self.applied + 1))?;
        self.begin(awaited, &records);
        Some(records)
    }

    /// Whether the sender waits for news, or soon will.
    #[inline]
    pub fn owes_report(&self) -> bool {
        let lag = (self.applied - self.reported) as usize;
        lag > 0 && (self.awaited || lag >= MAX_FRAMES / 4 || self.unreported_bytes >= WINDOW / 4)
    }

    /// A message has left that tells the sender how far this end is. Unless it left `between` two
    /// frames, that does not cover the one that is being applied.
    #[inline]
    pub fn report(&mut self, between: bool) {
        self.reported = self.applied;
        if between {
            (self.unreported_bytes, self.awaited) = (0, false);
        }
    }

    /// Returns whether frames have gone unreported for a whole tick.
    pub fn tick(&mut self) -> bool {
        let lagging = (!self.is_reported()).then_some(self.reported);
        std::mem::replace(&mut self.lagging, lagging) == lagging && lagging.is_some()
    }
}
