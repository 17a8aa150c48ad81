//! Programs that are checked against the sequential model.

use farside::raw::Comm;
use farside::{Op, Primitive};
use fastrand::Rng;

use super::super::Run;
use super::super::call::{CALLS, Form, Verb};
use super::super::model::{Lane, Mode, Program};
use super::super::player::play;
use super::super::shape::Grain;

/// A short lane of any primitive that suits the verb.
fn lane(rng: &mut Rng, origin: u32, target: u32, (verb, form): (Verb, Form)) -> Lane {
    let suits =
        |&primitive: &Primitive| verb != Verb::CompareAndSwap || primitive.can_compare_and_swap();
    let primitives: Vec<_> = Primitive::ALL.iter().copied().filter(suits).collect();
    let primitive = rng.choice(primitives).unwrap();
    let elements = if verb.is_single() { 1 } else { rng.choice([1, 2, 6, 12, 24, 60]).unwrap() };
    Lane { origin, target, verb, form, op: None, primitive, elements, grain: Grain::Nested }
}

/// `count` lanes between random ranks.
fn random_lanes(run: &mut Run, count: usize) -> Vec<Lane> {
    let (ranks, rng) = (run.comm.size(), &mut run.rng);
    let mut random = |index: usize| {
        let (origin, target) = (rng.u32(..ranks), rng.u32(..ranks));
        lane(rng, origin, target, CALLS[index % CALLS.len()])
    };
    (0..count).map(&mut random).collect()
}

fn random_modes(run: &mut Run, count: usize) -> Vec<Mode> {
    (0..count).map(|_| run.rng.choice(Mode::ALL).unwrap()).collect()
}

fn check(run: &mut Run, lanes: Vec<Lane>, modes: &[Mode]) {
    let program = Program::new(&mut run.rng, run.comm.size(), lanes, modes);
    play(run, &program);
}

/// Every rank, itself included, is the target of every form of every operation from rank 0 and
/// from random others.
pub fn every_call(run: &mut Run, mode: Mode) {
    let mut lanes = random_lanes(run, 2 * CALLS.len());
    for target in 0..run.ranks() {
        lanes.extend(CALLS.map(|call| lane(&mut run.rng, 0, target, call)));
    }
    check(run, lanes, &[mode; 3]);
}

/// One window goes from any mode to any other.
pub fn mixed_modes(run: &mut Run) {
    let (lanes, modes) = (random_lanes(run, 2 * CALLS.len()), random_modes(run, 10));
    check(run, lanes, &modes);
}

/// Each atomic verb with each operation on each primitive, to the nearest rank and to the farthest.
pub fn every_reduction(run: &mut Run) {
    let mut lanes = Vec::new();
    let mut targets = vec![1 % run.ranks(), run.ranks() - 1];
    targets.dedup();
    for target in targets {
        for call in
            CALLS.into_iter().filter(|&(verb, form)| verb.is_atomic() && form == Form::Plain)
        {
            for &primitive in Primitive::ALL {
                for &op in Op::ALL.iter().filter(|&&op| call.0.takes(op, primitive)) {
                    let lane = lane(&mut run.rng, 0, target, call);
                    let (elements, grain) = (lane.elements.min(12), Grain::Elements(1));
                    lanes.push(Lane { op: Some(op), primitive, elements, grain, ..lane });
                }
            }
        }
    }
    let modes = random_modes(run, 1);
    check(run, lanes, &modes);
}

/// Each form once, at `bytes` or less, with a grain from `grains`. Later epochs use the same layouts again.
fn long_lanes(run: &mut Run, primitives: &[Primitive], bytes: usize, grains: &[usize]) {
    let mut lanes = random_lanes(run, CALLS.len());
    lanes.retain(|lane| !lane.verb.is_single());
    for lane in &mut lanes {
        lane.primitive = *run.rng.choice(primitives).unwrap();
        let grain = *run.rng.choice(grains).unwrap();
        let most = if lane.verb.is_atomic() { bytes / 2 } else { bytes };
        let grains = (most >> run.rng.u32(..4)) / lane.primitive.size() / grain;
        (lane.elements, lane.grain) = (grain * (grains + 1), Grain::Elements(grain));
    }
    let modes = [Mode::LockAll, random_modes(run, 1)[0]];
    check(run, lanes, &modes);
}

/// Long enough to be cut into chunks and striped.
pub fn long_transfers(run: &mut Run) {
    long_lanes(run, &[Primitive::U64, Primitive::I128], 600 << 10, &[33, 1000, 9000]);
}

/// Layouts too large for one message, and elements that no message size is a multiple of.
pub fn long_irregular_transfers(run: &mut Run) {
    let primitives = [Primitive::I32, Primitive::DoubleInt, Primitive::ShortInt, Primitive::C64];
    long_lanes(run, &primitives, 80 << 10, &[1, 3]);
}

fn mixed_modes_among(run: &mut Run, comm: Option<Comm>) {
    let rng = run.rng.fork();
    if let Some(comm) = comm {
        mixed_modes(&mut Run { comm, rng, ..*run });
    }
}

/// Ranks whose numbers in the window are not their numbers in the job.
pub fn subgroups(run: &mut Run) {
    let (rank, reversed) = (run.rank(), -(run.rank() as i32));
    let all_but_one = run.comm.split((rank != 1).then_some(0), reversed).unwrap();
    mixed_modes_among(run, all_but_one);
    let odd_or_even = run.comm.split(Some(rank % 2), reversed).unwrap();
    mixed_modes_among(run, odd_or_even);
}

pub fn one_rank(run: &mut Run) {
    let solo = Comm::solo(run.comm.runtime());
    mixed_modes_among(run, Some(solo));
}

/// Only one rank has memory in the window, and then none has.
pub fn empty_parts(run: &mut Run) {
    let (mut lanes, owner) = (random_lanes(run, CALLS.len()), run.rng.u32(..run.comm.size()));
    lanes.iter_mut().for_each(|lane| lane.target = owner);
    check(run, lanes, &Mode::ALL);
    check(run, Vec::new(), &Mode::ALL);
}
