//! The words, in shared memory, through which ranks synchronise on one part of a window.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, AtomicU64};

use super::gate::Gate;
use super::lock::Lock;
use super::stripes::Stripes;

/// Gives a value a cache line of its own.
#[repr(C, align(64))]
struct Line<T>(T);

/// The fixed start of a control block. The counters and the posts follow it.
#[repr(C)]
struct Fixed {
    lock: Line<(Lock, AtomicU32)>,
    gate: Line<Gate>,
    stripes: Stripes,
    arrivals: Line<[AtomicU32; u32::BITS as usize]>,
    completions: Line<AtomicU32>,
}

/// A part's control block. All zeros is its initial state.
#[derive(Clone, Copy, Debug)]
pub struct Control {
    base: *mut u8,
    counters: u32,
    neighbours: u32,
}

// SAFETY: every word of the block is atomic, and `new` vouches for the memory on any thread.
unsafe impl Send for Control {}
// SAFETY: as above.
unsafe impl Sync for Control {}

impl Control {
    /// The bytes of a block with `counters` counters, on a host with `neighbours` of its ranks.
    pub fn size(counters: u32, neighbours: u32) -> usize {
        size_of::<Fixed>() + 8 * counters as usize + 4 * neighbours as usize
    }

    /// # Safety
    /// `base` is aligned to 64 and has [`size`](Self::size) bytes that serve only as this block,
    /// for as long as any copy of the result is used.
    pub unsafe fn new(base: *mut u8, counters: u32, neighbours: u32) -> Self {
        Self { base, counters, neighbours }
    }

    #[inline]
    fn fixed(&self) -> &Fixed {
        // SAFETY: `new` vouches for the memory, and every field is atomic.
        unsafe { &*self.base.cast() }
    }

    /// The lock of passive-target epochs.
    #[inline]
    pub fn lock(&self) -> &Lock {
        &self.fixed().lock.0.0
    }

    /// The job rank that took the lock last. It serves only to explain a long wait.
    #[inline]
    pub fn holder(&self) -> &AtomicU32 {
        &self.fixed().lock.0.1
    }

    /// The host's gate, if this is the part of the window's lowest rank on the host.
    #[inline]
    pub fn gate(&self) -> &Gate {
        &self.fixed().gate.0
    }

    /// The locks under which accumulates run.
    #[inline]
    pub fn stripes(&self) -> &Stripes {
        &self.fixed().stripes
    }

    /// For each round of the fence's barrier, how many times the partner has arrived.
    pub fn arrivals(&self) -> &[AtomicU32] {
        &self.fixed().arrivals.0
    }

    /// How many times an origin has completed an access epoch.
    pub fn completions(&self) -> &AtomicU32 {
        &self.fixed().completions.0
    }

    /// The counters of notified access.
    pub fn counters(&self) -> &[AtomicU64] {
        let first = self.base.wrapping_add(size_of::<Fixed>());
        // SAFETY: `size` leaves room for the counters here.
        unsafe { std::slice::from_raw_parts(first.cast(), self.counters as usize) }
    }

    /// For each of the window's ranks on this host, how many times it has posted to the owner.
    pub fn posts(&self) -> &[AtomicU32] {
        let first = self.base.wrapping_add(Self::size(self.counters, 0));
        // SAFETY: `size` leaves room for the posts here.
        unsafe { std::slice::from_raw_parts(first.cast(), self.neighbours as usize) }
    }
}
