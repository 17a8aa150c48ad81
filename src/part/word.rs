//! Several small counters in one atomic word, so that they change together.

use super::atomic::AtomicU64;
use super::atomic::Ordering::{AcqRel, Acquire};

/// A run of bits in a word, which counts modulo its width.
#[derive(Clone, Copy)]
pub struct Field {
    shift: u32,
    bits: u32,
}

impl Field {
    /// The lowest `bits` bits.
    pub const fn first(bits: u32) -> Self {
        Self { shift: 0, bits }
    }

    /// The `bits` bits above this field.
    pub const fn next(self, bits: u32) -> Self {
        assert!(self.shift + self.bits + bits <= u64::BITS);
        Self { shift: self.shift + self.bits, bits }
    }

    #[inline(always)]
    fn mask(self) -> u64 {
        ((1 << self.bits) - 1) << self.shift
    }
}

/// The value of a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Word(pub u64);

impl Word {
    #[inline(always)]
    pub fn get(self, field: Field) -> u64 {
        (self.0 & field.mask()) >> field.shift
    }

    /// Whether `field` is not zero.
    #[inline(always)]
    pub fn has(self, field: Field) -> bool {
        self.0 & field.mask() != 0
    }

    #[inline(always)]
    pub fn with(self, field: Field, value: u64) -> Self {
        Self(self.0 & !field.mask() | value << field.shift & field.mask())
    }

    #[inline(always)]
    pub fn plus(self, field: Field, change: i64) -> Self {
        self.with(field, self.get(field).wrapping_add_signed(change))
    }
}

/// Applies `step` to `word` atomically. It gives the new value, if any, and the result.
#[inline(always)]
pub fn change<T>(word: &AtomicU64, step: impl Fn(Word) -> (Option<Word>, T)) -> T {
    let mut old = word.load(Acquire);
    loop {
        let (new, result) = step(Word(old));
        match new.map(|new| word.compare_exchange(old, new.0, AcqRel, Acquire)) {
            Some(Err(newer)) => old = newer,
            _ => return result,
        }
    }
}
