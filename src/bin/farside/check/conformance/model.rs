//! Random legal programs for many ranks, and what they do when run one operation after another.
//!
//! A window is cut into slots, and the model of a slot is just its packed stream. A program has no
//! race, so its outcome is the model's. Every rank builds the same program from the same seed.

use farside::{Op, Primitive};
use fastrand::Rng;

use super::arithmetic::{combine, values};
use super::call::{CALLS, Form, Verb};
use super::shape::{Grain, Shape};

/// The number of notification counters that programs use.
pub const COUNTERS: u32 = 16;

/// A way to open and close an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// One fence to open and one to close, with their assertions.
    Fence,
    /// Each fence closes an epoch and opens the next.
    ChainedFences,
    PostStart,
    /// With `no_check`, and with `test` in place of `wait`.
    PostStartUnchecked,
    /// One target after another.
    ExclusiveLock,
    /// All targets at once.
    SharedLocks,
    LockAll,
    /// With `no_check`, and with the buffers reused after a local flush.
    LockAllUnchecked,
}

impl Mode {
    pub const ALL: [Self; 8] = [
        Self::Fence,
        Self::ChainedFences,
        Self::PostStart,
        Self::PostStartUnchecked,
        Self::ExclusiveLock,
        Self::SharedLocks,
        Self::LockAll,
        Self::LockAllUnchecked,
    ];

    pub fn is_passive(self) -> bool {
        Self::ALL[4..].contains(&self)
    }
}

/// What a case asks for: a slot, and the first operation on it.
#[derive(Clone)]
pub struct Lane {
    pub origin: u32,
    pub target: u32,
    pub verb: Verb,
    pub form: Form,
    /// Random, if not given.
    pub op: Option<Op>,
    pub primitive: Primitive,
    pub elements: usize,
    pub grain: Grain,
}

pub struct Slot {
    pub lane: Lane,
    /// The index in the target's window of the shape's offset 0.
    pub zero: usize,
    pub shape: Shape,
}

pub struct Access {
    pub origin: u32,
    pub slot: usize,
    pub verb: Verb,
    pub form: Form,
    pub op: Op,
    /// Whether it conflicts with the origin's last access, so that a flush must come between them.
    pub after_flush: bool,
    pub operand: Vec<u8>,
    /// The slot's stream just before the access.
    pub found: Vec<u8>,
}

pub struct Epoch {
    pub mode: Mode,
    pub accesses: Vec<Access>,
    /// Every slot's stream at the end.
    pub outcome: Vec<Vec<u8>>,
}

pub struct Program {
    pub units: Vec<usize>,
    pub sizes: Vec<usize>,
    pub slots: Vec<Slot>,
    /// Every slot's stream at the start.
    pub initial: Vec<Vec<u8>>,
    pub epochs: Vec<Epoch>,
}

impl Program {
    /// The first epoch does what the lanes say. Later ones do anything, from any rank, to the same slots.
    pub fn new(rng: &mut Rng, ranks: u32, lanes: Vec<Lane>, modes: &[Mode]) -> Self {
        let units: Vec<usize> = (0..ranks).map(|_| [1, 1, 4, 8, 24][rng.usize(..5)]).collect();
        let mut sizes = vec![0; ranks as usize];
        let place = |lane: Lane| {
            let shape = match lane.verb.is_single() {
                true => Shape::contiguous(lane.primitive, 1),
                false => Shape::random(rng, lane.primitive, lane.elements, lane.grain),
            };
            let (below, len) = shape.room();
            let (size, unit) = (&mut sizes[lane.target as usize], units[lane.target as usize]);
            let usable = |zero: &usize| {
                zero.is_multiple_of(unit) && zero.is_multiple_of(lane.primitive.align())
            };
            let zero = (*size + below..).find(usable).unwrap();
            *size = zero - below + len;
            Slot { lane, zero, shape }
        };
        let slots: Vec<Slot> = lanes.into_iter().map(place).collect();
        let fill = |slot: &Slot| values(rng, slot.lane.primitive, slot.lane.elements);
        let initial: Vec<_> = slots.iter().map(fill).collect();

        let mut epochs: Vec<Epoch> = Vec::new();
        for &mode in modes {
            let before = epochs.last().map_or(&initial, |last| &last.outcome);
            let mut author = Author {
                epoch: Epoch { mode, accesses: Vec::new(), outcome: before.clone() },
                slots: &slots,
                rng,
            };
            if epochs.is_empty() {
                author.follow_lanes();
            } else {
                author.improvise(ranks);
            }
            epochs.push(author.epoch);
        }
        Self { units, sizes, slots, initial, epochs }
    }
}

/// Writes one epoch, and keeps its outcome up to date.
struct Author<'a> {
    epoch: Epoch,
    slots: &'a [Slot],
    rng: &'a mut Rng,
}

impl Author<'_> {
    fn follow_lanes(&mut self) {
        for (slot, Slot { lane, .. }) in self.slots.iter().enumerate() {
            self.add(lane.origin, slot, (lane.verb, lane.form), lane.op);
        }
    }

    fn improvise(&mut self, ranks: u32) {
        // Some ranks sit the epoch out, and some pairs do not meet.
        let origins: Vec<u32> = (0..ranks).filter(|_| self.rng.u8(..4) > 0).collect();
        let mut order: Vec<usize> = (0..self.slots.len()).collect();
        self.rng.shuffle(&mut order);
        order.truncate(self.rng.usize(order.len().min(2)..=order.len()));
        for slot in order {
            let Some(&origin) = self.rng.choice(&origins) else {
                return;
            };
            match self.rng.u8(..8) {
                0 => self.crowd(&origins, slot),
                1..4 => self.chain(origin, slot),
                _ => {
                    let call = self.any_call(slot, |_, _| true);
                    self.add(origin, slot, call, None);
                }
            }
        }
    }

    /// Several ranks at once: they all read, or all accumulate with an operation that commutes.
    fn crowd(&mut self, origins: &[u32], slot: usize) {
        let primitive = self.slots[slot].lane.primitive;
        let commuting = [Op::BitXor, Op::Max, Op::MinLoc];
        let op = match Op::BitXor.fits(primitive) && Op::Sum.fits(primitive) {
            true => Some(Op::Sum),
            false => commuting.into_iter().find(|op| op.fits(primitive)),
        };
        let op = op.filter(|_| self.rng.u8(..4) > 0);
        let verb = op.map_or(Verb::Get, |_| Verb::Accumulate);
        for &origin in origins {
            self.add(origin, slot, (verb, Form::Plain), op);
        }
    }

    /// One origin, several times. Accumulates keep their order by themselves; the rest need flushes.
    fn chain(&mut self, origin: u32, slot: usize) {
        let can_flush = self.epoch.mode.is_passive();
        let mut last: Option<Verb> = None;
        for _ in 0..self.rng.u8(2..6) {
            let call = self.any_call(slot, |verb, form| {
                form != Form::Notified && (can_flush || verb.is_atomic())
            });
            let conflict = last.is_some_and(|last| !last.is_atomic() || !call.0.is_atomic());
            self.add(origin, slot, call, None).after_flush = conflict;
            last = Some(call.0);
        }
    }

    fn any_call(&mut self, slot: usize, allowed: impl Fn(Verb, Form) -> bool) -> (Verb, Form) {
        let lane = &self.slots[slot].lane;
        let fits = |&(verb, form): &(Verb, Form)| {
            allowed(verb, form)
                && (lane.verb.is_single() || !verb.is_single())
                && Op::ALL.iter().any(|&op| verb.takes(op, lane.primitive))
        };
        let calls: Vec<_> = CALLS.into_iter().filter(fits).collect();
        self.rng.choice(calls).unwrap()
    }

    fn add(&mut self, origin: u32, slot: usize, call: (Verb, Form), op: Option<Op>) -> &mut Access {
        let Lane { primitive, elements, .. } = self.slots[slot].lane;
        let (verb, mut form) = call;
        if form == Form::Request && !self.epoch.mode.is_passive() {
            // The standard allows requests only in passive epochs.
            form = Form::Plain;
        }
        let mut op = op.unwrap_or_else(|| {
            let ops = Op::ALL.iter().filter(|&&op| verb.takes(op, primitive));
            *self.rng.choice(ops.collect::<Vec<_>>()).unwrap()
        });
        let found = std::mem::take(&mut self.epoch.outcome[slot]);
        let mut operand = values(self.rng, primitive, elements);
        let mut left = combine(op, primitive, &found, &operand).unwrap_or_else(|| {
            op = Op::Replace;
            operand.clone()
        });
        if verb == Verb::CompareAndSwap {
            let other = values(self.rng, primitive, 1);
            let compare = if self.rng.bool() { &found } else { &other };
            operand.extend(compare);
            if *compare != found {
                left = found.clone();
            }
        }
        if call == (Verb::Get, Form::Notified) {
            // The target overwrites the slot as soon as it hears of the get.
            left = operand.clone();
        }
        self.epoch.outcome[slot] = left;
        let after_flush = false;
        let access = Access { origin, slot, verb, form, op, after_flush, operand, found };
        self.epoch.accesses.push(access);
        self.epoch.accesses.last_mut().unwrap()
    }
}
