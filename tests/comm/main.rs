//! Communicators and collectives on the simulated transport, against plain loops.

#![allow(unsafe_code)]

mod collectives;
mod derived;
mod forms;
mod hosts;
mod meetings;
mod reductions;
mod sides;

use farside::raw::{Buffer, Comm, Simulation};
use farside::{Datatype, Layout, Primitive};
use forms::{FORM, Form};

/// Powers of two, their neighbours, and enough ranks for every algorithm to be chosen.
const SIZES: [u32; 6] = [1, 2, 3, 5, 8, 13];

/// What a test's arrays hold wherever no data belongs.
const GAP: u64 = 0xdead;

/// Runs `test` on each rank of jobs of all [`SIZES`]. Their ranks are dealt out to three hosts, fill hosts of
/// three, or share one. Its collectives take each form.
fn at_every_size(test: impl Fn(&Comm) + Sync) {
    let [dealt, filled, shared]: [fn(u32) -> u32; 3] = [|rank| rank % 3, |rank| rank / 3, |_| 0];
    let blocking = [dealt, filled, shared].map(|host_of| (host_of, Form::Blocking));
    for (host_of, form) in
        blocking.into_iter().chain([(shared, Form::Nonblocking), (filled, Form::Persistent)])
    {
        for size in SIZES {
            Simulation::new((0..size).map(host_of).collect()).run(|runtime, _| {
                FORM.set(form);
                test(&Comm::world(&runtime));
            });
        }
    }
}

/// Numbers that differ for every rank and position.
fn numbers(rank: u32, len: usize) -> Vec<u64> {
    (0..len as u64).map(|i| (u64::from(rank) + 1) * 1_000_003 + 7 * i).collect()
}

/// The first, middle and last ranks.
fn roots(comm: &Comm) -> [u32; 3] {
    [0, comm.size() / 2, comm.size() - 1]
}

/// An array of `u64` that lie `stride` apart, each at the end of its slot.
struct Array {
    memory: Vec<u64>,
    base: *mut u8,
    stride: usize,
    layout: Layout,
}

impl Array {
    fn new(values: &[u64], stride: usize) -> Self {
        let mut memory = vec![GAP; values.len() * stride];
        for (slot, &value) in memory.chunks_mut(stride).zip(values) {
            slot[stride - 1] = value;
        }
        let last = Datatype::indexed_block(1, &[stride - 1], &Datatype::of(Primitive::U64));
        let slot = Datatype::resized(0, 8 * stride, &last.unwrap());
        Self { base: memory.as_mut_ptr().cast(), memory, stride, layout: slot.unwrap().commit() }
    }

    fn blank(len: usize, stride: usize) -> Self {
        Self::new(&vec![GAP; len], stride)
    }

    fn part(&self, start: usize, len: usize) -> Buffer<'_> {
        Buffer::new(self.base.wrapping_add(8 * self.stride * start), len, &self.layout)
    }

    fn whole(&self) -> Buffer<'_> {
        self.part(0, self.memory.len() / self.stride)
    }

    /// The values, after checking that the gaps are untouched.
    fn values(&self) -> Vec<u64> {
        let value = |slot: &[u64]| {
            let (&value, gap) = slot.split_last().unwrap();
            assert!(gap.iter().all(|&word| word == GAP), "a gap was written");
            value
        };
        self.memory.chunks(self.stride).map(value).collect()
    }
}
