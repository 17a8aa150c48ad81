//! Carries a link to a neighbour, as letters in its mailbox.
//!
//! This only touches shared memory. It notes which doorbell is due, and the engine rings that.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use farside_fabric::shm::{Draft, Mailbox};

use super::BULK;
use super::buffer::{FrameBuffer, Pool};

/// Set beside the sender's seat on a letter whose receipt it waits for.
const AWAITED: u32 = 1 << 31;
/// Half a ring, so that replies are packed straight into it.
pub const REPLY_WINDOW: usize = 256 << 10;
/// The bytes that a transfer writes before it wakes the progress thread of a computing peer. That
/// thread often takes this very core, so each waking costs two context switches.
const UNANNOUNCED: usize = 128 << 10;
/// The least bytes of two records that fetch.
const TWO_REQUESTS: usize = 64;

/// Who in a neighbour's process must hear of something. The greater number includes the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doorbell {
    /// Application threads that sleep in a wait.
    Sleepers = 1,
    /// Those, or else the progress thread.
    AnyThread = 2,
}

/// What a letter says about itself.
#[derive(Clone, Copy)]
pub struct Stamp(pub u32);

impl Stamp {
    /// The sender's position among the ranks of its host.
    pub fn seat(self) -> usize {
        (self.0 & !AWAITED) as usize
    }

    /// Whether it asks for a receipt.
    pub fn is_awaited(self) -> bool {
        self.0 & AWAITED != 0
    }
}

/// One process's mailbox, and its position among the ranks of its host.
#[derive(Clone)]
pub struct Seat {
    pub mailbox: Arc<Mailbox>,
    pub index: usize,
}

pub struct RingLink {
    ours: Seat,
    theirs: Seat,
    /// Frames that found the ring full.
    backlog: VecDeque<(Stamp, FrameBuffer)>,
    /// The frames of the other direction that have been applied, and whether the one that is being
    /// applied is awaited.
    applied: u64,
    owes_receipt: bool,
    has_lone_record: bool,
    /// While transfers are being issued, the bytes since the last doorbell for any thread.
    unannounced: Option<usize>,
    doorbell: Option<Doorbell>,
}

impl RingLink {
    pub fn new(ours: Seat, theirs: Seat) -> Self {
        let backlog = VecDeque::new();
        Self {
            ours,
            theirs,
            backlog,
            applied: 0,
            owes_receipt: false,
            has_lone_record: false,
            unannounced: None,
            doorbell: None,
        }
    }

    #[inline(always)]
    pub fn mailbox(&self) -> &Mailbox {
        &self.theirs.mailbox
    }

    #[inline(always)]
    pub fn has_applied(&self, mark: u64) -> bool {
        self.ours.mailbox.receipt(self.theirs.index).load(Acquire) >= mark
    }

    #[inline(always)]
    pub fn is_backed_up(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// A long record waits for room in the ring, which saves copying it through the backlog.
    #[inline(always)]
    pub fn has_room(&self, len: usize) -> bool {
        self.backlog.is_empty() && (len < BULK || self.mailbox().has_room(len))
    }

    #[inline(always)]
    pub fn ring(&mut self, doorbell: Doorbell) {
        self.doorbell = self.doorbell.max(Some(doorbell));
    }

    #[inline(always)]
    pub fn has_doorbell(&self) -> bool {
        self.doorbell.is_some()
    }

    #[inline(always)]
    pub fn take_doorbell(&mut self) -> Option<Doorbell> {
        self.doorbell.take()
    }

    /// Sends `frame` or holds it back, and leaves it empty.
    #[inline(always)]
    pub fn send(&mut self, frame: &mut FrameBuffer, awaited: bool, urgent: bool) {
        let stamp = self.stamp(awaited);
        let pushed = if self.is_backed_up() { None } else { push(self.mailbox(), stamp, frame) };
        if pushed.is_none() {
            self.backlog.push_back((stamp, std::mem::take(frame)));
        }
        frame.clear();
        match pushed {
            Some(held_up_another) => self.ring_after_letter(urgent || awaited || held_up_another),
            None => self.ring(Doorbell::AnyThread),
        }
    }

    #[inline(always)]
    fn stamp(&self, awaited: bool) -> Stamp {
        Stamp(self.ours.index as u32 | if awaited { AWAITED } else { 0 })
    }

    /// Notes the doorbell for a letter that has just been published, unless it would wake nobody. One that
    /// has held up another `presses` too: that may be urgent, and its writer may have rung already.
    #[inline(always)]
    pub fn ring_after_letter(&mut self, presses: bool) {
        let bell = self.mailbox().bell();
        if bell.may_have_sleepers() || (presses && !bell.is_ringing()) {
            self.ring(if presses { Doorbell::AnyThread } else { Doorbell::Sleepers });
        }
    }

    /// A place for a frame of `len` bytes, if there is room.
    #[inline(always)]
    pub fn draft(&self, len: usize, awaited: bool) -> Option<(Draft<'_>, Stamp)> {
        let draft = if self.is_backed_up() { None } else { self.mailbox().draft(len) };
        draft.map(|draft| (draft, self.stamp(awaited)))
    }

    /// Rings for a long frame that has been published in place.
    pub fn announce(&mut self, len: usize) {
        let unannounced = self.unannounced.map(|bytes| bytes + len);
        let is_quiet = unannounced.is_some_and(|bytes| bytes < UNANNOUNCED);
        self.unannounced = unannounced.map(|bytes| if is_quiet { bytes } else { 0 });
        self.ring(if is_quiet { Doorbell::Sleepers } else { Doorbell::AnyThread });
    }

    /// Starts or ends a spell in which long frames follow each other closely.
    #[inline]
    pub fn set_streaming(&mut self, on: bool) {
        if let Some(1..) = std::mem::replace(&mut self.unannounced, on.then_some(0)) {
            self.ring(Doorbell::AnyThread);
        }
    }

    /// Sends what was held back, and returns whether any of it left.
    #[inline(never)]
    pub fn send_backlog(&mut self, pool: &mut Pool) -> bool {
        let before = self.backlog.len();
        while let Some((stamp, frame)) = self.backlog.front()
            && push(self.mailbox(), *stamp, frame).is_some()
            && let Some((_, frame)) = self.backlog.pop_front()
        {
            pool.recycle(frame);
        }
        self.ring(Doorbell::AnyThread);
        self.backlog.len() < before
    }

    /// The neighbour's next letter is about to be applied.
    #[inline(always)]
    pub fn begin_letter(&mut self, stamp: Stamp, len: usize) {
        self.has_lone_record = len < TWO_REQUESTS;
        self.owes_receipt = stamp.is_awaited();
    }

    /// Whether that letter asks for one answer at most, so that none needs to wait for another.
    #[inline(always)]
    pub fn has_lone_record(&self) -> bool {
        self.has_lone_record
    }

    /// That letter has been applied. Returns whether a doorbell is due.
    #[inline(always)]
    pub fn end_letter(&mut self) -> bool {
        self.applied += 1;
        if self.owes_receipt {
            self.mailbox().receipt(self.ours.index).store(self.applied, Release);
            self.ring(Doorbell::Sleepers);
        }
        self.owes_receipt
    }
}

/// Copies `frame` into the ring if there is room, and returns whether it has held up another letter.
#[inline(always)]
fn push(mailbox: &Mailbox, stamp: Stamp, frame: &FrameBuffer) -> Option<bool> {
    let mut draft = mailbox.draft(frame.len())?;
    crate::memory::copy_out(draft.bytes(), frame.bytes());
    Some(draft.publish(stamp.0))
}
