//! Messages and collectives: the cells that use no window, and the check of what they delivered.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use farside::raw::collective::{Allgather, Allreduce, Alltoall, Broadcast, Parts, Root, Terms};
use farside::raw::{Buffer, Comm, HeldBuffer, Reduction, Request, SendMode};
use farside::{Layout, Op, Primitive};

use super::cells::{Cell, Group, KIB, MIB, Method, Verb, sizes};
use super::shape::WORD;
use super::trial::{Role, Steps};

/// The most that a rank receives in an allgather or an alltoall, so that a large job fits in memory.
const MOST_GATHERED: usize = 16 * MIB;
/// What a word holds until something is received into it.
const UNTOUCHED: u64 = u64::MAX;

/// What one step does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pattern {
    /// A message from the origin to the target, and one back.
    PingPong,
    /// Nonblocking sends, and an empty answer once all of them have arrived.
    Stream,
    Barrier,
    /// From the origin and then from the target: a root that never received could run ahead.
    Broadcast,
    Allreduce,
    Allgather,
    Alltoall,
}

impl Pattern {
    fn cell(self, bytes: usize) -> Cell {
        let (group, name, burst) = match self {
            Self::PingPong => (Group::Messages, "ping-pong", 2),
            Self::Stream => (Group::Messages, "stream", (4 * MIB / bytes).min(64)),
            Self::Barrier => (Group::Collectives, "barrier", 1),
            Self::Broadcast => (Group::Collectives, "broadcast", 2),
            Self::Allreduce => (Group::Collectives, "allreduce", 1),
            Self::Allgather => (Group::Collectives, "allgather", 1),
            Self::Alltoall => (Group::Collectives, "alltoall", 1),
        };
        let method = Method::Exchange(self);
        Cell { name: name.into(), burst, method, ..Cell::new(group, Verb::Put, bytes) }
    }

    fn cells(self, most: usize, quick: bool) -> impl Iterator<Item = Cell> {
        sizes(WORD, most, quick).into_iter().map(move |bytes| self.cell(bytes))
    }
}

pub fn messages(quick: bool) -> Vec<Cell> {
    Pattern::PingPong.cells(2 * MIB, quick).chain(Pattern::Stream.cells(256 * KIB, quick)).collect()
}

pub fn collectives(quick: bool, ranks: u32) -> Vec<Cell> {
    let mut cells = vec![Pattern::Barrier.cell(0)];
    for pattern in [Pattern::Broadcast, Pattern::Allreduce] {
        cells.extend(pattern.cells(2 * MIB, quick));
    }
    for pattern in [Pattern::Allgather, Pattern::Alltoall] {
        let fits = |cell: &Cell| cell.origin.bytes() * ranks as usize <= MOST_GATHERED;
        cells.extend(pattern.cells(256 * KIB, quick).filter(fits));
    }
    cells
}

/// Word `index` of what `rank` sends. No two are equal.
fn word_of(rank: u32, index: usize) -> u64 {
    ((u64::from(rank) << 32) + index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

/// One rank's part in one cell. Requests use its arrays, so after an error the process must end.
pub struct Exchange<'a> {
    world: &'a Comm,
    cell: &'a Cell,
    pattern: Pattern,
    /// The words in a block, which is one message or one rank's share of a collective.
    words: usize,
    source: Vec<u64>,
    result: Vec<u64>,
}

impl<'a> Exchange<'a> {
    pub fn new(world: &'a Comm, cell: &'a Cell, pattern: Pattern) -> Self {
        let (words, ranks) = (cell.origin.span(), world.size() as usize);
        let (sent, received) = match (pattern, Role::of(world)) {
            (Pattern::Barrier, _) | (Pattern::PingPong | Pattern::Stream, Role::Bystander) => {
                (0, 0)
            }
            (Pattern::PingPong | Pattern::Allreduce, _) => (1, 1),
            (Pattern::Stream, Role::Origin) => (cell.burst, 0),
            (Pattern::Stream, Role::Target) => (0, cell.burst),
            (Pattern::Broadcast, _) => (1, 2),
            (Pattern::Allgather, _) => (1, ranks),
            (Pattern::Alltoall, _) => (ranks, ranks),
        };
        let source = (0..sent * words).map(|index| word_of(world.rank(), index)).collect();
        // One word more shows a write beyond the end.
        let result = vec![UNTOUCHED; received * words + 1];
        Self { world, cell, pattern, words, source, result }
    }

    /// What the steps leave in word `index` of the result's blocks.
    fn expected(&self, index: usize) -> u64 {
        let (rank, block, offset) = (self.world.rank(), index / self.words, index % self.words);
        match self.pattern {
            Pattern::Barrier => UNTOUCHED,
            Pattern::PingPong | Pattern::Stream => word_of(Role::partner(self.world), index),
            Pattern::Broadcast => match roots(self.world)[block] {
                root if root == rank => UNTOUCHED,
                root => word_of(root, offset),
            },
            Pattern::Allreduce => {
                (0..self.world.size()).map(|rank| word_of(rank, index)).fold(0, u64::wrapping_add)
            }
            Pattern::Allgather => word_of(block as u32, offset),
            Pattern::Alltoall => word_of(block as u32, rank as usize * self.words + offset),
        }
    }

    /// Does this rank's part of one step. `requests` is empty before and after.
    fn step(&mut self, requests: &mut Vec<Request>) -> farside::Result<()> {
        let (world, words, layout) = (self.world, self.words, Layout::of(Primitive::U64));
        let [source, result] = [&mut self.source, &mut self.result].map(|array| {
            let base = array.as_mut_ptr();
            move |block: usize| Buffer::new(base.wrapping_add(block * words).cast(), words, layout)
        });
        let (partner, empty) = (Role::partner(world), Buffer { count: 0, ..result(0) });
        let wait = |request: Request| world.runtime().wait(&self.cell.name, &request).map(drop);
        // SAFETY: `new` made the blocks that each arm uses, and every arm waits for its requests.
        unsafe {
            let send = |data| world.send(data, partner, 0, SendMode::Standard);
            let recv = |into| world.recv(into, Some(partner), Some(0));
            let all = |first| Parts::equal(first, world.size());
            match (self.pattern, Role::of(world)) {
                (Pattern::PingPong | Pattern::Stream, Role::Bystander) => Ok(()),
                (Pattern::PingPong, Role::Origin) => {
                    wait(send(source(0))?)?;
                    wait(recv(result(0))?)
                }
                (Pattern::PingPong, Role::Target) => {
                    wait(recv(result(0))?)?;
                    wait(send(source(0))?)
                }
                (Pattern::Stream, Role::Origin) => {
                    for block in 0..self.cell.burst {
                        requests.push(send(source(block))?);
                    }
                    requests.drain(..).try_for_each(wait)?;
                    wait(recv(empty)?)
                }
                (Pattern::Stream, Role::Target) => {
                    for block in 0..self.cell.burst {
                        requests.push(recv(result(block))?);
                    }
                    requests.drain(..).try_for_each(wait)?;
                    wait(send(empty)?)
                }
                (Pattern::Barrier, _) => world.barrier(),
                (Pattern::Broadcast, _) => {
                    roots(world).into_iter().enumerate().try_for_each(|(block, root)| {
                        let buffer = if root == world.rank() { source(0) } else { result(block) };
                        world.run(&Broadcast {
                            buffer: HeldBuffer::new(buffer),
                            root: Root::Rank(root),
                        })
                    })
                }
                (Pattern::Allreduce, _) => {
                    let sum = Reduction::Predefined(Op::Sum);
                    world.run(&Allreduce(Terms::new(source(0), result(0).base, sum)?))
                }
                (Pattern::Allgather, _) => world.run(&Allgather {
                    mine: Some(HeldBuffer::new(source(0))),
                    all: all(result(0)),
                }),
                (Pattern::Alltoall, _) => {
                    world.run(&Alltoall { send: Some(all(source(0))), recv: all(result(0)) })
                }
            }
        }
    }

    /// Fails unless word `index` of `found` is `expected(index)`.
    fn check(&self, array: &str, found: &[u64], expected: impl Fn(usize) -> u64) -> Result<()> {
        if let Some(at) = (0..found.len()).find(|&at| found[at] != expected(at)) {
            bail!(
                "wrong data after `{}` of {} bytes: word {at} of rank {}'s {array} is {:#x}, but should be {:#x}",
                self.cell.name,
                WORD * self.words,
                self.world.rank(),
                found[at],
                expected(at),
            );
        }
        Ok(())
    }
}

fn roots(world: &Comm) -> [u32; 2] {
    [Role::ORIGIN, Role::target(world)]
}

impl Steps for Exchange<'_> {
    fn time(&mut self, steps: u64) -> farside::Result<Duration> {
        let mut requests = Vec::with_capacity(self.cell.burst);
        let start = Instant::now();
        for _ in 0..steps {
            self.step(&mut requests)?;
        }
        Ok(start.elapsed())
    }

    /// Only windows count their paths, so this names none.
    fn finish(self) -> Result<Vec<String>> {
        let end = self.result.len() - 1;
        let expected = |index| if index == end { UNTOUCHED } else { self.expected(index) };
        self.check("source", &self.source, |index| word_of(self.world.rank(), index))?;
        self.check("result", &self.result, expected)?;
        Ok(Vec::new())
    }
}
