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
    All = 0,
    /// Exclusive locks, on any parts.
    Exclusive = 1,
}

impl Mode {
    pub const BOTH: [Self; 2] = [Self::All, Self::Exclusive];
}

/// How a permit is wanted back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recall {
    /// New holders still enter, since a present one may be waiting for them.
    Lenient = 0,
    /// Only those with a [pressing](Demand::Pressing) demand do.
    Strict = 1,
}

impl Recall {
    /// The recall of a waiter that `insists`, or does not.
    pub fn new(insists: bool) -> Self {
        if insists { Self::Strict } else { Self::Lenient }
    }
}

/// How much a permit is needed. The greater number is the stronger demand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    Plain = 0,
    /// By an origin that holds an exclusive lock and wants another. Keeping it waiting would only
    /// delay the end of a recall.
    Pressing = 1,
}

/// The queues before the gate. Only writers can be pressing.
const QUEUES: [(Mode, Demand); 3] = [
    (Mode::All, Demand::Plain),
    (Mode::Exclusive, Demand::Plain),
    (Mode::Exclusive, Demand::Pressing),
];
const PRESSING: usize = 2;

/// A place before the gate. Its holder must [retry](Gate::retry) until it is inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    queue: usize,
    /// The holder is inside once its queue's phase is no longer this one.
    phase: u64,
}

impl Ticket {
    pub fn mode(self) -> Mode {
        QUEUES[self.queue].0
    }
}

/// 0 for none, or else 1 more than the mode, and than the recall.
const PERMIT: Field = Field::first(2);
const RECALL: Field = PERMIT.next(2);
const INSIDE: Field = RECALL.next(18);
/// By queue.
const WAITING: [Field; 3] =
    [INSIDE.next(12), INSIDE.next(12).next(18), INSIDE.next(12).next(18).next(9)];
const PHASE: [Field; 3] =
    [WAITING[2].next(1), WAITING[2].next(1).next(1), WAITING[2].next(2).next(1)];
/// Further pressing writers wait as plain ones.
const MOST_PRESSING: u64 = 511;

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
        let waiting = QUEUES.into_iter().zip(WAITING).filter(|&(_, count)| self.0.has(count));
        waiting.filter_map(|((theirs, demand), _)| (theirs == mode).then_some(demand)).max()
    }

    /// Whether a new holder may enter.
    #[inline]
    pub fn admits(self, mode: Mode, demand: Demand) -> bool {
        self.permit() == Some(mode)
            && (self.recall() != Some(Recall::Strict) || demand == Demand::Pressing)
    }
}

/// The gate. All zeros is a gate without a permit. It counts up to 4,095 epochs of `lock_all` and
/// 262,143 writers.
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
            let presses = demand == Demand::Pressing && word.get(WAITING[PRESSING]) < MOST_PRESSING;
            let queue = if presses { PRESSING } else { mode as usize };
            (
                Some(word.plus(WAITING[queue], 1)),
                Some(Ticket { queue, phase: word.get(PHASE[queue]) }),
            )
        })
    }

    /// Returns whether the holder of `ticket` is now inside.
    pub fn retry(&self, Ticket { queue, phase }: Ticket) -> bool {
        let (mode, demand) = QUEUES[queue];
        change(&self.0, |word| {
            if word.get(PHASE[queue]) != phase {
                (None, true)
            } else if State(word).admits(mode, demand) {
                (Some(word.plus(WAITING[queue], -1).plus(INSIDE, 1)), true)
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
    pub fn begin_recall(&self, ticket: Ticket) -> bool {
        change(&self.0, |word| {
            let begins = word.get(PHASE[ticket.queue]) == ticket.phase
                && State(word).permit() != Some(ticket.mode())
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
    /// who wait for its mode with at least its demand are then inside. A permit for pressing writers
    /// alone begins under a strict recall. `has_writer` searches the host's parts.
    ///
    /// Only whoever has made the recall may call this. Returns whether the permit has changed.
    pub fn change_permit(
        &self,
        permit: Option<(Mode, Demand)>,
        has_writer: impl FnOnce() -> bool,
    ) -> bool {
        let state = self.state();
        // Since the recall, every new writer has been counted.
        if state.0.has(INSIDE) || (state.permit() == Some(Mode::Exclusive) && has_writer()) {
            return false;
        }
        change(&self.0, |word| {
            if word.has(INSIDE) {
                return (None, false);
            }
            let word = word.with(RECALL, 0).with(PERMIT, 0);
            let Some((mode, least)) = permit else { return (Some(word), true) };
            let recall = if least == Demand::Pressing { 1 + Recall::Strict as u64 } else { 0 };
            let mut word = word.with(PERMIT, 1 + mode as u64).with(RECALL, recall);
            for (queue, (theirs, demand)) in QUEUES.into_iter().enumerate() {
                if theirs == mode && demand >= least {
                    let admitted = word.plus(INSIDE, word.get(WAITING[queue]) as i64);
                    word = admitted.with(WAITING[queue], 0).plus(PHASE[queue], 1);
                }
            }
            (Some(word), true)
        })
    }
}
