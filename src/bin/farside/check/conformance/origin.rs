//! Buffers at the origin.

use farside::raw::Buffer;
use farside::{Layout, Primitive};
use fastrand::Rng;

use super::memory::{Kind, Memory, noise};
use super::shape::Shape;

/// `count` 64-bit words of `memory`, from word `first`.
pub fn words(memory: &Memory, first: usize, count: usize) -> Buffer<'static> {
    assert!(8 * (first + count) <= memory.len());
    Buffer::new(memory.address(8 * first), count, Layout::of(Primitive::U64))
}

/// An origin's buffer, and what it must hold once its operation is complete.
pub struct Placed {
    memory: Memory,
    zero: usize,
    expected: Vec<u8>,
}

impl Placed {
    /// A buffer that holds `stream` now, and must keep it.
    pub fn source(rng: &mut Rng, kind: &'static dyn Kind, shape: &Shape, stream: &[u8]) -> Self {
        let placed = Self::result(rng, kind, shape, stream);
        placed.memory.write(0, &placed.expected);
        placed
    }

    /// A buffer that holds noise now, and must receive `stream`.
    pub fn result(rng: &mut Rng, kind: &'static dyn Kind, shape: &Shape, stream: &[u8]) -> Self {
        const MARGIN: usize = 32;
        let (zero, len) = shape.room();
        let mut expected = noise(rng, MARGIN + len + MARGIN);
        let memory = Memory::holding(kind, &expected);
        shape.scatter(stream, &mut expected, MARGIN + zero);
        Self { memory, zero: MARGIN + zero, expected }
    }

    pub fn buffer<'a>(&self, shape: &'a Shape) -> Buffer<'a> {
        Buffer::new(self.memory.address(self.zero), shape.count, &shape.layout)
    }

    /// Checks the buffer, and spoils it for any operation that still reads it.
    #[track_caller]
    pub fn finish(mut self, what: impl FnOnce() -> String) {
        self.memory.expect(&self.expected, |_| what());
        self.expected.fill(0xEE);
        self.memory.write(0, &self.expected);
    }
}
