//! Every kind of transfer, round after round, each checked, while a test disturbs the network.
#![allow(unsafe_code)]

use std::process::Command;

use farside::raw::{Assert, Buffer, Comm, Target};
use farside::{Datatype, Layout, Op, Primitive};

use crate::support::{Job, Words, all_gather, word_at};

/// The words of a dense put, and of each of the strided put and the accumulate.
const DENSE: usize = 40_000;
const SPARSE: usize = 10_000;
const STRIDED_AT: usize = DENSE;
const SUMS_AT: usize = STRIDED_AT + 2 * SPARSE;
const TICKET_AT: usize = SUMS_AT + SPARSE;
/// More than the hellos of a few rounds add up to.
const DATA: u64 = 256 << 10;

/// Runs a script on the namespace host of this rank.
pub fn shell(script: &str) {
    assert!(Job::is_running());
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

fn words(data: &mut [u64]) -> Buffer<'static> {
    Buffer::new(data.as_mut_ptr().cast(), data.len(), Layout::of(Primitive::U64))
}

fn value(round: u64, index: usize) -> u64 {
    round << 32 | index as u64
}

/// Each rank is the target of one origin. All do the same number of rounds.
pub struct Traffic<'a> {
    comm: &'a Comm,
    window: Words,
    peer: u32,
    rounds: u64,
}

impl<'a> Traffic<'a> {
    pub fn new(comm: &'a Comm, peer: u32) -> Self {
        let window = Words::allocate(comm, TICKET_AT + 1);
        window.lock_all(Assert::default()).unwrap();
        Self { comm, window, peer, rounds: 0 }
    }

    pub fn between_halves(comm: &'a Comm) -> Self {
        Self::new(comm, (comm.rank() + comm.size() / 2) % comm.size())
    }

    /// Calls `meanwhile` in mid-flight.
    pub fn round(&mut self, meanwhile: impl FnOnce()) {
        self.rounds += 1;
        let Self { ref window, peer, rounds: round, .. } = *self;
        let every_other = Datatype::vector(SPARSE, 1, 2, &Datatype::of(Primitive::U64));
        let every_other = every_other.unwrap().commit();
        let strided = Target { layout: &every_other, ..word_at(peer, STRIDED_AT, 1) };
        let mut data: Vec<_> = (0..DENSE).map(|index| value(round, index)).collect();
        let (mut ones, mut back) = (vec![1; SPARSE], vec![0; DENSE]);
        // SAFETY: each buffer outlives the flush that follows its operation.
        unsafe {
            window.put(words(&mut data), word_at(peer, 0, DENSE)).unwrap();
            window.put(words(&mut data[..SPARSE]), strided).unwrap();
            window.accumulate(words(&mut ones), word_at(peer, SUMS_AT, SPARSE), Op::Sum).unwrap();
            meanwhile();
            assert_eq!(window.fetch(Op::Sum, 1, peer, TICKET_AT), round - 1);
            window.get(words(&mut back), word_at(peer, 0, DENSE)).unwrap();
        }
        window.flush(peer).unwrap();
        assert!(back == data, "round {round} read back other data");
    }

    /// Does rounds until `done` holds on every rank.
    pub fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        loop {
            self.round(|| ());
            if !all_gather(self.comm, done(self).into()).contains(&0) {
                return;
            }
        }
    }

    /// Does rounds while the last rank runs `script`.
    pub fn during(&mut self, script: &str) {
        let is_last = self.comm.rank() + 1 == self.comm.size();
        std::thread::scope(|scope| {
            let script = is_last.then(|| scope.spawn(|| shell(script)));
            self.until(|_| script.as_ref().is_none_or(|script| script.is_finished()));
        });
    }

    /// Does rounds until this rank's data leaves by these `nics`, and by no other.
    pub fn until_carried_by(&mut self, nics: &[&str]) {
        self.until(|traffic| {
            let before = traffic.comm.runtime().stats().nics;
            (0..8).for_each(|_| traffic.round(|| ()));
            let after = traffic.comm.runtime().stats().nics;
            let carriers =
                after.iter().filter(|(nic, it)| it.bytes_out - before[*nic].bytes_out >= DATA);
            carriers.map(|(nic, _)| nic).eq(nics)
        });
    }
}

impl Drop for Traffic<'_> {
    fn drop(&mut self) {
        let Self { comm, ref window, rounds, .. } = *self;
        window.unlock_all().unwrap();
        comm.barrier().unwrap();
        assert!((0..DENSE).all(|index| window.load(index) == value(rounds, index)));
        for index in 0..SPARSE {
            assert_eq!(window.load(STRIDED_AT + 2 * index), value(rounds, index));
            assert_eq!(window.load(STRIDED_AT + 2 * index + 1), 0);
            assert_eq!(window.load(SUMS_AT + index), rounds, "every accumulate is applied once");
        }
        assert_eq!(window.load(TICKET_AT), rounds);
    }
}
