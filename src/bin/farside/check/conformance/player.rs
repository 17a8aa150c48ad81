//! Plays one rank's part of a [`Program`], and compares every byte with the model.
//!
//! Each comparison comes at the first moment that the standard allows, and each source buffer is
//! overwritten at the first moment too. Gaps hold noise, which must stay.

use std::collections::BTreeSet;

use farside::Group;
use farside::raw::{Assert, LockKind, Request};
use fastrand::Rng;

use super::Run;
use super::call::{Call, Form, Verb};
use super::memory::{Kind, noise};
use super::model::{Access, COUNTERS, Epoch, Mode, Program, Slot};
use super::origin::Placed;
use super::shape::Shape;
use super::window::{Exposed, Flavor, PLAIN};

const UNCHECKED: Assert = Assert { no_check: true, ..PLAIN };

struct InFlight<'a> {
    access: &'a Access,
    request: Option<Request>,
    buffers: [Placed; 2],
}

struct Player<'a> {
    program: &'a Program,
    window: &'a Exposed,
    rank: u32,
    origin_kind: &'static dyn Kind,
    rng: Rng,
    /// This rank's window, as the model has it.
    image: Vec<u8>,
    in_flight: Vec<InFlight<'a>>,
    epoch_index: usize,
}

/// Collective: makes a window, plays the program on it, and frees it.
pub fn play(run: &mut Run, program: &Program) {
    let (rank, flavor, mut rng) = (run.rank(), run.flavor, run.private_rng());
    let mut size = program.sizes[rank as usize];
    if flavor == Flavor::Shared {
        // The next rank's part starts here, and its elements must be aligned.
        size = size.next_multiple_of(16);
    }
    let mut image = noise(&mut rng, size);
    lay_out(program, rank, &program.initial, &mut image);
    let window = Exposed::new(run, &image, program.units[rank as usize]);
    let mut player = Player {
        program,
        window: &window,
        rank,
        origin_kind: run.kinds.origin,
        rng,
        image,
        in_flight: Vec::new(),
        epoch_index: 0,
    };
    for (index, epoch) in program.epochs.iter().enumerate() {
        player.epoch_index = index;
        match epoch.mode {
            Mode::Fence | Mode::ChainedFences => player.fences(epoch),
            Mode::PostStart | Mode::PostStartUnchecked => player.post_start(epoch),
            _ => player.passive(epoch),
        }
    }
    for counter in 0..COUNTERS {
        assert_eq!(window.notify_test(counter).unwrap(), 0, "stray notifications");
    }
    window.free();
}

fn lay_out(program: &Program, rank: u32, streams: &[Vec<u8>], image: &mut [u8]) {
    for (slot, stream) in program.slots.iter().zip(streams) {
        if slot.lane.target == rank {
            slot.shape.scatter(stream, image, slot.zero);
        }
    }
}

impl<'a> Player<'a> {
    fn fences(&mut self, epoch: &'a Epoch) {
        let chained = |other: usize| {
            let other = self.program.epochs.get(other);
            [Some(epoch), other].map(|e| e.map(|e| e.mode)) == [Some(Mode::ChainedFences); 2]
        };
        let is_open = chained(self.epoch_index.wrapping_sub(1));
        let stays_open = chained(self.epoch_index + 1);
        if !is_open {
            let no_precede = epoch.mode == Mode::Fence;
            let no_put = no_precede && self.incoming(epoch).next().is_none();
            self.window.fence(Assert { no_precede, no_put, ..PLAIN }).unwrap();
        }
        self.issue_all(epoch, |_| true);
        self.await_notifications(epoch);
        self.window.fence(Assert { no_succeed: !stays_open, ..PLAIN }).unwrap();
        self.retire(|_| true);
        if !stays_open {
            self.inspect(epoch);
        }
    }

    fn post_start(&mut self, epoch: &'a Epoch) {
        let window = self.window;
        let group = |ranks: BTreeSet<u32>| -> Group {
            window.comm().group().include(&Vec::from_iter(ranks)).unwrap()
        };
        let unchecked = epoch.mode == Mode::PostStartUnchecked;
        let assert = if unchecked { UNCHECKED } else { PLAIN };
        let origins = self.incoming(epoch).map(|access| access.origin).collect();
        window.post(&group(origins), assert).unwrap();
        if unchecked {
            window.comm().barrier().unwrap();
        }
        window.start(&group(self.targets(epoch)), assert).unwrap();
        self.issue_all(epoch, |_| true);
        window.complete().unwrap();
        self.retire(|_| true);
        self.await_notifications(epoch);
        if unchecked {
            while !window.test().unwrap() {
                std::thread::yield_now();
            }
        } else {
            window.wait().unwrap();
        }
        self.inspect(epoch);
    }

    fn passive(&mut self, epoch: &'a Epoch) {
        let window = self.window;
        let barrier = || window.comm().barrier().unwrap();
        let mut targets = Vec::from_iter(self.targets(epoch));
        self.rng.shuffle(&mut targets);
        barrier();
        match epoch.mode {
            Mode::ExclusiveLock => {
                for target in targets {
                    window.lock(LockKind::Exclusive, target, PLAIN).unwrap();
                    self.issue_all(epoch, |to| to == target);
                    window.unlock(target).unwrap();
                    self.retire(|_| true);
                }
                self.await_notifications(epoch);
            }
            Mode::SharedLocks => {
                for &target in &targets {
                    window.lock(LockKind::Shared, target, PLAIN).unwrap();
                }
                self.issue_all(epoch, |_| true);
                self.await_notifications(epoch);
                for target in targets {
                    window.flush_local(target).unwrap();
                    self.retire(|to| to == target);
                    window.unlock(target).unwrap();
                }
            }
            Mode::LockAll => {
                window.lock_all(PLAIN).unwrap();
                self.issue_all(epoch, |_| true);
                self.await_notifications(epoch);
                window.flush_all().unwrap();
                self.retire(|_| true);
                // The flush alone has put the data there.
                barrier();
                window.sync().unwrap();
                self.inspect(epoch);
                window.unlock_all().unwrap();
            }
            _ => {
                window.lock_all(UNCHECKED).unwrap();
                self.issue_all(epoch, |_| true);
                window.flush_local_all().unwrap();
                self.retire(|_| true);
                window.unlock_all().unwrap();
                self.await_notifications(epoch);
            }
        }
        barrier();
        window.locked(|_| self.inspect(epoch));
    }

    fn slot(&self, access: &Access) -> &'a Slot {
        &self.program.slots[access.slot]
    }

    fn incoming(&self, epoch: &'a Epoch) -> impl Iterator<Item = &'a Access> {
        let accesses = epoch.accesses.iter();
        accesses.filter(|access| self.slot(access).lane.target == self.rank)
    }

    fn targets(&self, epoch: &Epoch) -> BTreeSet<u32> {
        let mine = epoch.accesses.iter().filter(|a| a.origin == self.rank);
        mine.map(|access| self.slot(access).lane.target).collect()
    }

    /// Issues this rank's accesses to the chosen targets, and waits for the requests among them.
    fn issue_all(&mut self, epoch: &'a Epoch, chosen: impl Fn(u32) -> bool) {
        for access in &epoch.accesses {
            let target = self.slot(access).lane.target;
            if access.origin == self.rank && chosen(target) {
                if access.after_flush {
                    self.window.flush(target).unwrap();
                    self.retire(|to| to == target);
                }
                self.issue(access);
            }
        }
        let requests = self.in_flight.extract_if(.., |flight| flight.request.is_some());
        for flight in requests.collect::<Vec<_>>().into_iter().rev() {
            let request = flight.request.as_ref().unwrap();
            self.window.comm().runtime().wait(&"a request", request).unwrap();
            self.finish(flight);
        }
    }

    /// The origin's datatypes are freed on return, while the operation may be under way.
    fn issue(&mut self, access: &'a Access) {
        let Slot { lane, zero, shape } = self.slot(access);
        let Access { verb, form, op, .. } = *access;
        let mut describe = |used: bool, stream: &'a [u8]| match (used, verb.is_single()) {
            (false, _) => (Shape::contiguous(lane.primitive, 0), &[][..]),
            (true, true) => {
                let elements = stream.len() / lane.primitive.size();
                (Shape::contiguous(lane.primitive, elements), stream)
            }
            (true, false) => {
                let rng = &mut self.rng;
                (Shape::random(rng, lane.primitive, lane.elements, lane.grain), stream)
            }
        };
        let (from, operand) = describe(op != farside::Op::NoOp, &access.operand);
        let (into, found) = describe(verb.fetches(), &access.found);
        let source = Placed::source(&mut self.rng, self.origin_kind, &from, operand);
        let result = Placed::result(&mut self.rng, self.origin_kind, &into, found);
        let call = Call {
            verb,
            form,
            op,
            counter: access.slot as u32 % COUNTERS,
            source: source.buffer(&from),
            result: result.buffer(&into),
            target: self.window.target(lane.target, *zero as isize, shape.count, &shape.layout),
        };
        let request = call.issue(self.window);
        let request = request.unwrap_or_else(|error| panic!("{}: {error}", self.name(access)));
        let buffers = [source, result];
        self.in_flight.push(InFlight { access, request, buffers });
    }

    /// Finishes the accesses to the chosen targets, which must be complete at this rank.
    fn retire(&mut self, chosen: impl Fn(u32) -> bool) {
        let slots = &self.program.slots;
        let complete = |flight: &mut InFlight| chosen(slots[flight.access.slot].lane.target);
        for flight in self.in_flight.extract_if(.., complete).collect::<Vec<_>>() {
            self.finish(flight);
        }
    }

    fn finish(&self, flight: InFlight) {
        for (role, placed) in ["source", "result"].into_iter().zip(flight.buffers) {
            placed.finish(|| format!("the {role} of {}", self.name(flight.access)));
        }
    }

    /// A notified put's data is here by the time its counter rises, and a notified get's has left.
    fn await_notifications(&mut self, epoch: &'a Epoch) {
        for counter in 0..COUNTERS {
            let raises =
                |a: &&Access| a.form == Form::Notified && a.slot as u32 % COUNTERS == counter;
            let accesses: Vec<_> = self.incoming(epoch).filter(raises).collect();
            let expected = accesses.len() as u64;
            assert_eq!(self.window.notify_wait(counter, expected).unwrap(), expected);
            for access in accesses {
                let slot = self.slot(access);
                for (at, bytes) in slot.shape.pieces(slot.zero, &access.operand) {
                    if access.verb == Verb::Get {
                        self.window.memory.write(at, bytes);
                    } else if self.window.memory.read(at, bytes.len()) != bytes {
                        panic!("{} was announced before it arrived", self.name(access));
                    }
                }
            }
            assert_eq!(self.window.notify_reset(counter).unwrap(), expected);
        }
    }

    fn inspect(&mut self, epoch: &'a Epoch) {
        lay_out(self.program, self.rank, &epoch.outcome, &mut self.image);
        self.window.memory.expect(&self.image, |wrong| {
            let covers = |access: &&Access| {
                let Slot { zero, shape, .. } = self.slot(access);
                let (below, len) = shape.room();
                (zero - below..zero - below + len).contains(&wrong)
            };
            let names = self.incoming(epoch).filter(covers).map(|a| self.name(a));
            format!("the window, after {:#?}", names.collect::<Vec<_>>())
        });
    }

    fn name(&self, access: &Access) -> String {
        let Access { origin, verb, form, op, .. } = access;
        let Slot { lane, zero, shape } = self.slot(access);
        format!(
            "{form:?} {verb:?} ({op}) of {} x {} in {} blocks, from rank {origin} to byte {zero} of rank {} in epoch {} ({:?})",
            lane.elements,
            lane.primitive,
            shape.blocks.len(),
            lane.target,
            self.epoch_index,
            self.program.epochs[self.epoch_index].mode,
        )
    }
}
