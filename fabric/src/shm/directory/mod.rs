//! A list of regions that their owner publishes, so that neighbours can reach them without asking.
//!
//! A neighbour looks regions up, and touches them, only during a [`Visit`]. For that it takes a *seat*,
//! a word in the owner's memory, and then reads the list's version. The owner withdraws a region by
//! changing the list and its version, and then waits for the seats that are taken. Both sides write
//! before they read, so either the visitor sees the new list, or the owner sees the visitor.
#![allow(unsafe_code)]

mod publisher;
mod table;
mod visit;

use std::sync::atomic::{AtomicU32, AtomicUsize};

use table::{Location, Shared};

pub use publisher::{Editor, Exposure, Publisher, Withdrawal};
pub use visit::{Directory, Reach, Visit};

/// So many threads of each neighbour can visit at once.
const SEATS: usize = 8;

/// The start of a directory. The seats follow it.
#[repr(C, align(64))]
struct Header {
    /// Odd while the list changes.
    version: AtomicUsize,
    /// A bit for each size class that some region has.
    classes: AtomicUsize,
    /// How many regions can be mapped.
    shared: AtomicUsize,
    table: Shared<Location>,
    /// How many seats have been claimed. A process keeps those that it has used once.
    claimed: AtomicUsize,
}

/// Counts the starts and the ends of visits, so it is odd during one.
#[repr(C, align(64))]
struct Seat(AtomicU32);

/// A header with its seats, in memory that something else keeps mapped.
#[derive(Clone, Copy)]
struct Front {
    header: *const Header,
    seats: usize,
}

// SAFETY: all that it leads to is atomic.
unsafe impl Send for Front {}
// SAFETY: as above.
unsafe impl Sync for Front {}

impl Front {
    fn size(neighbours: usize) -> usize {
        size_of::<Header>() + neighbours * SEATS * size_of::<Seat>()
    }

    /// # Safety
    /// `base` is aligned to 64, and has [`size`](Self::size) bytes that serve as nothing else, for as
    /// long as any copy of the result is used.
    unsafe fn new(base: *mut u8, neighbours: usize) -> Self {
        Self { header: base.cast(), seats: neighbours * SEATS }
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: `new` vouches for the memory.
        unsafe { &*self.header }
    }

    #[inline(always)]
    fn seats(&self) -> &[Seat] {
        // SAFETY: `size` leaves room for the seats here.
        unsafe { std::slice::from_raw_parts(self.header.add(1).cast(), self.seats) }
    }
}

#[cfg(test)]
mod tests;
