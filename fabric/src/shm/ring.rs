//! A bounded queue of letters with many writers and one reader.
//!
//! A writer claims a cell, and for a long letter a stretch of the data area, with one exchange.
//! It fills them in place and then stamps the cell. Letters are read in the order of their claims,
//! so each writer's letters keep their order. A short letter shares its stamp's cache line.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;

use crossbeam_utils::CachePadded;

use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU32, AtomicU64, fence};

/// The most bytes in one letter.
pub const MAX_LETTER: usize = 64 << 10;

const INLINE: usize = 112;
const LINE: u32 = 64;

/// How many cells and data bytes have gone by. Both wrap around.
#[derive(Clone, Copy)]
struct Position {
    cell: u32,
    byte: u32,
}

impl Position {
    fn unpack(word: u64) -> Self {
        Self { cell: (word >> 32) as u32, byte: word as u32 }
    }

    fn pack(self) -> u64 {
        u64::from(self.cell) << 32 | u64::from(self.byte)
    }
}

/// The two ends of a ring.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Ends {
    tail: CachePadded<Tail>,
    head: CachePadded<AtomicU64>,
}

#[derive(Debug, Default)]
#[repr(C)]
struct Tail {
    claimed: AtomicU64,
    /// A recent value of the head, which saves writers from reading the reader's cache line.
    known_head: AtomicU64,
}

/// The place of one letter.
#[derive(Debug, Default)]
#[repr(C, align(128))]
pub struct Cell {
    /// One more than the number of the letter, once it is whole.
    stamp: AtomicU32,
    sender: AtomicU32,
    len: AtomicU32,
    /// The data position after this letter.
    end: AtomicU32,
    inline: UnsafeCell<[u64; INLINE / 8]>,
}

/// The place of a letter that is being written.
#[must_use]
pub struct Claim {
    data: *mut u8,
    len: u32,
    next: Position,
}

impl Claim {
    /// Where the letter's bytes go.
    #[inline]
    pub fn data(&self) -> *mut u8 {
        self.data
    }
}

/// The oldest letter of a ring. Its bytes stay in place until [`Ring::pop`].
#[derive(Clone, Copy, Debug)]
pub struct Letter {
    /// The number that the writer gave for itself.
    pub sender: u32,
    /// The first byte, aligned to 8.
    pub data: *const u8,
    /// The number of bytes.
    pub len: usize,
}

/// One process's view of a ring. All zeros is an empty ring.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    ends: &'a Ends,
    cells: &'a [Cell],
    data: *mut u8,
    capacity: u32,
}

impl<'a> Ring<'a> {
    /// # Safety
    /// `data` is valid for `capacity` bytes during `'a` and belongs to this ring. The number of
    /// cells and `capacity` are powers of two, and no letter is longer than half of `capacity`.
    pub unsafe fn new(ends: &'a Ends, cells: &'a [Cell], data: *mut u8, capacity: u32) -> Self {
        Self { ends, cells, data, capacity }
    }

    fn cell(&self, number: u32) -> &'a Cell {
        &self.cells[number as usize & (self.cells.len() - 1)]
    }

    /// Where the bytes lie of a letter that ends at data position `end`. They end with its last cache line,
    /// so that a payload of whole lines begins with one, whatever comes before it.
    fn bytes(&self, cell: &Cell, len: usize, end: u32) -> *mut u8 {
        if len <= INLINE {
            return cell.inline.get().cast();
        }
        let start = end.wrapping_sub((len as u32).next_multiple_of(16));
        self.data.wrapping_add((start & (self.capacity - 1)) as usize)
    }

    /// The tail after a letter of `len` bytes at `tail`, if the reader has made room for it.
    #[inline(always)]
    fn after(&self, tail: Position, len: usize) -> Option<Position> {
        let mut next = Position { cell: tail.cell.wrapping_add(1), byte: tail.byte };
        if len > INLINE {
            let size = (len as u32).next_multiple_of(LINE);
            let to_edge = self.capacity - (tail.byte & (self.capacity - 1));
            next.byte = tail.byte.wrapping_add(if size > to_edge { to_edge + size } else { size });
        }
        let fits = |head: u64| {
            let head = Position::unpack(head);
            next.cell.wrapping_sub(head.cell) as usize <= self.cells.len()
                && next.byte.wrapping_sub(head.byte) <= self.capacity
        };
        if fits(self.ends.tail.known_head.load(Acquire)) {
            return Some(next);
        }
        let head = self.ends.head.load(Acquire);
        self.ends.tail.known_head.store(head, Release);
        fits(head).then_some(next)
    }

    /// Whether a letter of `len` bytes would fit now.
    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.after(Position::unpack(self.ends.tail.claimed.load(Relaxed)), len).is_some()
    }

    /// Claims the place of the next letter, of `len` bytes, if there is room. Every later letter
    /// waits until it is published.
    #[inline(always)]
    pub fn claim(&self, len: usize) -> Option<Claim> {
        assert!(len <= self.capacity as usize / 2, "a letter of {len} bytes is too long");
        let claimed = &self.ends.tail.claimed;
        let mut tail = claimed.load(Relaxed);
        loop {
            let next = self.after(Position::unpack(tail), len)?;
            match claimed.compare_exchange(tail, next.pack(), Relaxed, Relaxed) {
                Ok(_) => {
                    let data = self.bytes(self.cell(Position::unpack(tail).cell), len, next.byte);
                    return Some(Claim { data, len: len as u32, next });
                }
                Err(newer) => tail = newer,
            }
        }
    }

    /// Hands the reader a letter that was claimed from this ring, and has been written. Returns
    /// whether a later one has been claimed, which this one may have held up.
    #[inline(always)]
    pub fn publish(&self, Claim { len, next, .. }: Claim, sender: u32) -> bool {
        let cell = self.cell(next.cell.wrapping_sub(1));
        cell.sender.store(sender, Relaxed);
        cell.len.store(len, Relaxed);
        cell.end.store(next.byte, Relaxed);
        cell.stamp.store(next.cell, Release);
        fence(SeqCst);
        self.ends.tail.claimed.load(Relaxed) != next.pack()
    }

    /// Whether the reader has freed every letter that has been claimed.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ends.head.load(Acquire) == self.ends.tail.claimed.load(Relaxed)
    }

    /// The oldest letter. Any thread may ask, but only the reader may look at its bytes.
    #[inline(always)]
    pub fn peek(&self) -> Option<Letter> {
        let head = Position::unpack(self.ends.head.load(Relaxed));
        let cell = self.cell(head.cell);
        (cell.stamp.load(Acquire) == head.cell.wrapping_add(1)).then(|| {
            let len = cell.len.load(Relaxed) as usize;
            let data = self.bytes(cell, len, cell.end.load(Relaxed));
            Letter { sender: cell.sender.load(Relaxed), data, len }
        })
    }

    /// Where the letter after the oldest will be announced.
    #[inline]
    pub fn next_cell(&self) -> *const u8 {
        let head = Position::unpack(self.ends.head.load(Relaxed));
        std::ptr::from_ref(self.cell(head.cell.wrapping_add(1))).cast()
    }

    /// Frees the letter that the reader has peeked at.
    #[inline]
    pub fn pop(&self) {
        let head = Position::unpack(self.ends.head.load(Relaxed));
        let byte = self.cell(head.cell).end.load(Relaxed);
        self.ends.head.store(Position { cell: head.cell.wrapping_add(1), byte }.pack(), Release);
    }
}
