//! The gate, which keeps `lock_all` and exclusive locks apart on one host. It never blocks its caller.
//!
//! A window is in one of two *modes*, and a host admits holders only while it has a *permit* for
//! theirs. It keeps that permit until somebody needs the other mode and *recalls* it. The permit
//! changes once the holders have left.
//!
//! The gate counts the holders, with one exception. While there is no recall, a writer may take a
//! part's lock and then merely look at the gate. So the parts are searched for such writers before
//! the permit changes.

use super::atomic::AtomicU64;
use super::atomic::Ordering::Acquire;
use super::word::{Field, Word, change};

/// Which of the two kinds of holder a window admits. Shared locks need neither.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Epochs of `lock_all`.
    All,
    /// Exclusive locks, on any parts.
    Exclusive,
}

impl Mode {
    pub const BOTH: [Self; 2] = [Self::All, Self::Exclusive];
}

/// How a permit is wanted back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recall {
    /// New holders still enter, since a present one may be waiting for them.
    Lenient,
    /// Only those with a [pressing](Demand::Pressing) demand do.
    Strict,
}

impl Recall {
    /// The recall of a waiter that `insists`, or does not.
    pub fn new(insists: bool) -> Self {
        if insists { Self::Strict } else { Self::Lenient }
    }
}

/// How much a permit is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    Plain,
    /// By an origin that holds an exclusive lock and wants another. Keeping it waiting would only
    /// delay the end of a recall.
    Pressing,
}

/// A place before the gate. Its holder must [retry](Gate::retry) until it is inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    mode: Mode,
    /// The holder is inside once its mode's phase is no longer this one.
    phase: u64,
}

impl Ticket {
    pub fn mode(self) -> Mode {
        self.mode
    }
}

/// 0 for none, or else 1 more than the mode, and than the recall.
const PERMIT: Field = Field::first(2);
const RECALL: Field = PERMIT.next(2);
const INSIDE: Field = RECALL.next(19);
/// By mode.
const WAITING: [Field; 2] = [INSIDE.next(19), INSIDE.next(19).next(19)];
const PHASE: [Field; 2] = [WAITING[1].next(1), WAITING[1].next(1).next(1)];
/// Whether a writer with a pressing demand waits.
const PRESSED: Field = PHASE[1].next(1);

/// The gate at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State(Word);

impl State {
    #[inline(always)]
    pub fn permit(self) -> Option<Mode> {
        [None, Some(Mode::All), Some(Mode::Exclusive), None][self.0.get(PERMIT) as usize]
    }

    #[inline(always)]
    pub fn recall(self) -> Option<Recall> {
        [None, Some(Recall::Lenient), Some(Recall::Strict), None][self.0.get(RECALL) as usize]
    }

    /// The strongest demand of those who wait for `mode`.
    pub fn demand(self, mode: Mode) -> Option<Demand> {
        let pressed = mode == Mode::Exclusive && self.0.has(PRESSED);
        let demand = if pressed { Demand::Pressing } else { Demand::Plain };
        self.0.has(WAITING[mode as usize]).then_some(demand)
    }

    /// Whether a new holder may enter.
    #[inline]
    pub fn admits(self, mode: Mode, demand: Demand) -> bool {
        self.permit() == Some(mode)
            && (self.recall() != Some(Recall::Strict) || demand == Demand::Pressing)
    }
}

/// The gate. All zeros is a gate without a permit. It counts up to 524,287 holders and waiters.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Gate(AtomicU64);

impl Gate {
    #[inline(always)]
    pub fn state(&self) -> State {
        State(Word(self.0.load(Acquire)))
    }

    /// Whether a writer that has just taken a part's lock may keep it without entering.
    #[inline(always)]
    pub fn is_open_to_writers(&self) -> bool {
        let State(word) = self.state();
        word.get(PERMIT) == 1 + Mode::Exclusive as u64 && !word.has(RECALL)
    }

    /// Whether somebody waits for the holders to leave.
    #[inline(always)]
    pub fn is_recalled(&self) -> bool {
        self.state().0.has(RECALL)
    }

    /// Enters, or else returns a place in the queue.
    #[inline]
    pub fn request(&self, mode: Mode, demand: Demand) -> Option<Ticket> {
        change(&self.0, |word| {
            if State(word).admits(mode, demand) {
                return (Some(word.plus(INSIDE, 1)), None);
            }
            let pressed = word.has(PRESSED) || demand == Demand::Pressing;
            let queued = word.plus(WAITING[mode as usize], 1).with(PRESSED, pressed.into());
            (Some(queued), Some(Ticket { mode, phase: word.get(PHASE[mode as usize]) }))
        })
    }

    /// Returns whether the holder of `ticket` is now inside.
    pub fn retry(&self, Ticket { mode, phase }: Ticket) -> bool {
        change(&self.0, |word| {
            if word.get(PHASE[mode as usize]) != phase {
                (None, true)
            } else if State(word).admits(mode, Demand::Plain) {
                (Some(word.plus(WAITING[mode as usize], -1).plus(INSIDE, 1)), true)
            } else {
                (None, false)
            }
        })
    }

    /// Leaves, and returns whether a recall was waiting for that.
    #[inline]
    pub fn leave(&self) -> bool {
        change(&self.0, |word| {
            (Some(word.plus(INSIDE, -1)), word.get(INSIDE) == 1 && word.has(RECALL))
        })
    }

    /// Begins a strict recall for the holder of `ticket`, unless there is a recall or it needs none.
    /// Returns whether it did: the caller must then see that recall through.
    pub fn begin_recall(&self, Ticket { mode, phase }: Ticket) -> bool {
        change(&self.0, |word| {
            let begins = word.get(PHASE[mode as usize]) == phase
                && State(word).permit() != Some(mode)
                && !word.has(RECALL);
            (begins.then(|| word.with(RECALL, 1 + Recall::Strict as u64)), begins)
        })
    }

    /// Begins or changes the recall. Returns whether that lets waiters in, who must then be woken.
    pub fn set_recall(&self, recall: Recall) -> bool {
        change(&self.0, |word| {
            let (old, new) = (State(word), State(word.with(RECALL, 1 + recall as u64)));
            let waiting = old.permit().is_some_and(|mode| old.demand(mode).is_some());
            (Some(new.0).filter(|_| new != old), new != old && waiting && recall == Recall::Lenient)
        })
    }

    /// Ends the recall, if the holders have left, and takes `permit` in place of the old one. All
    /// who wait for that are then inside. `has_writer` searches the host's parts.
    ///
    /// Only whoever has made the recall may call this. Returns whether the permit has changed.
    pub fn change_permit(&self, permit: Option<Mode>, has_writer: impl FnOnce() -> bool) -> bool {
        let state = self.state();
        // Since the recall, every new writer has been counted.
        if state.0.has(INSIDE) || (state.permit() == Some(Mode::Exclusive) && has_writer()) {
            return false;
        }
        change(&self.0, |word| {
            if word.has(INSIDE) {
                return (None, false);
            }
            let word = word.with(RECALL, 0).with(PERMIT, permit.map_or(0, |mode| 1 + mode as u64));
            let Some(mode) = permit else { return (Some(word), true) };
            let (waiting, phase) = (WAITING[mode as usize], PHASE[mode as usize]);
            let word = word.with(INSIDE, word.get(waiting)).with(waiting, 0).plus(phase, 1);
            (Some(if mode == Mode::Exclusive { word.with(PRESSED, 0) } else { word }), true)
        })
    }
}
