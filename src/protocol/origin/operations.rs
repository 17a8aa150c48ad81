//! Operations whose buffers are still in use after their calls have returned.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::TargetId;
use crate::Result;
use crate::link::PeerId;
use crate::memory::{HeldBuffer, HostBlock, ValidBuffer};
use crate::protocol::{Request, Status};

/// A request, and what it is to report.
pub struct Completion {
    pub request: Request,
    pub outcome: Result<Status>,
}

/// An operation is complete once nothing holds it and no reply is due.
pub struct Operation {
    pub peer: PeerId,
    /// Its target, and its generation there. A receive has none.
    pub target: Option<(TargetId, u64)>,
    /// The queues, frames and copies that still need its buffers.
    pub holds: u32,
    /// The packed bytes that have been asked for and are not yet here. Replies come in order.
    pub expected: Range<usize>,
    pub sink: Sink,
    pub completion: Option<Box<Completion>>,
}

/// Where fetched bytes go.
pub enum Sink {
    None,
    Block(HostBlock),
    /// Blocks of one length, which one reply fills.
    Blocks(Vec<HostBlock>),
    Buffer(Box<HeldBuffer>),
    /// One byte that says yes or no.
    Flag(Arc<AtomicBool>),
}

impl Sink {
    #[inline]
    pub fn new(buffer: ValidBuffer<'_>) -> Self {
        buffer.as_host_block().map_or_else(|| Self::Buffer(Box::new(buffer.hold())), Self::Block)
    }

    /// Adds a block behind those of the same length.
    #[inline(always)]
    pub(super) fn push(&mut self, block: HostBlock) {
        match self {
            Self::Blocks(blocks) => blocks.push(block),
            _ => self.push_second(block),
        }
    }

    #[inline(never)]
    fn push_second(&mut self, second: HostBlock) {
        let Self::Block(first) = *self else { unreachable!("only a block is followed by others") };
        let mut blocks = Vec::with_capacity(256);
        blocks.extend([first, second]);
        *self = Self::Blocks(blocks);
    }

    /// Stores `bytes` at `position` of the packed stream.
    #[inline(always)]
    pub(super) fn fill(&self, position: usize, bytes: &[u8]) {
        match self {
            Self::None => {}
            Self::Block(block) => block.slice(position..position + bytes.len()).write(bytes),
            Self::Blocks(blocks) => {
                let len = blocks[0].len();
                let pairs = blocks[position / len..].iter().zip(bytes.chunks_exact(len));
                pairs.for_each(|(block, bytes)| block.write(bytes));
            }
            Self::Buffer(buffer) => buffer.get().write(position, bytes),
            Self::Flag(flag) => flag.store(bytes == [1], Relaxed),
        }
    }
}

/// Counts incomplete operations by age, so that a flush does not wait for later ones.
#[derive(Debug, Default)]
pub struct Generations {
    /// The counts of the closed generations, from `oldest` on. The first is never zero.
    closed: VecDeque<u32>,
    oldest: u64,
    current: u32,
}

impl Generations {
    #[inline]
    fn number(&self) -> u64 {
        self.oldest + self.closed.len() as u64
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.current == 0 && self.closed.is_empty()
    }

    #[inline]
    pub fn join(&mut self) -> u64 {
        self.current += 1;
        self.number()
    }

    #[inline]
    pub fn leave(&mut self, generation: u64) {
        *self.closed.get_mut((generation - self.oldest) as usize).unwrap_or(&mut self.current) -= 1;
        while self.closed.front() == Some(&0) {
            self.closed.pop_front();
            self.oldest += 1;
        }
    }

    /// Starts a generation that no operation so far belongs to, and returns it.
    #[inline]
    pub fn close(&mut self) -> u64 {
        if self.current > 0 {
            self.closed.push_back(std::mem::take(&mut self.current));
        }
        self.number()
    }

    /// Whether all the operations before `generation` have left.
    #[inline]
    pub fn has_reached(&self, generation: u64) -> bool {
        self.oldest >= generation
    }
}
