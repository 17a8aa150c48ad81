//! The spin locks that make accumulates atomic.
//!
//! Offsets are dealt out to the stripes in granules. An update takes the stripe of every granule
//! that it may touch, in ascending order, for a bounded number of bytes, and never waits for
//! anything else while it holds one.

use std::ops::Range;

use super::atomic::AtomicU32;
use super::atomic::Ordering::{Acquire, Relaxed, Release};

const STRIPES: usize = 16;
const GRANULE: usize = 32 << 10;

#[derive(Debug, Default)]
#[repr(C, align(64))]
struct Stripe(AtomicU32);

impl Stripe {
    #[inline]
    fn try_take(&self) -> bool {
        self.0.compare_exchange(0, 1, Acquire, Relaxed).is_ok()
    }

    #[inline]
    fn take(&self) {
        if !self.try_take() {
            self.take_contended();
        }
    }

    #[cold]
    fn take_contended(&self) {
        let backoff = super::Backoff::new();
        while self.0.load(Relaxed) != 0 || !self.try_take() {
            backoff.snooze();
        }
    }
}

/// The stripes of one part.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Stripes([Stripe; STRIPES]);

impl Stripes {
    /// Takes the stripes of the bytes `offsets`, which are at least one.
    #[inline(always)]
    pub fn hold(&self, offsets: Range<usize>) -> Held<'_> {
        let (first, last) = (offsets.start / GRANULE, (offsets.end - 1) / GRANULE);
        if first == last {
            self.0[first % STRIPES].take();
            return Held { stripes: self, mask: 1 << (first % STRIPES) };
        }
        self.hold_several(first, last - first + 1)
    }

    #[inline(never)]
    fn hold_several(&self, first: usize, granules: usize) -> Held<'_> {
        let run = u16::MAX >> STRIPES.saturating_sub(granules);
        let mask = run.rotate_left((first % STRIPES) as u32);
        self.each(mask, Stripe::take);
        Held { stripes: self, mask }
    }

    #[inline]
    fn each(&self, mut mask: u16, action: impl Fn(&Stripe)) {
        while mask != 0 {
            action(&self.0[mask.trailing_zeros() as usize % STRIPES]);
            mask &= mask - 1;
        }
    }
}

/// Holds some stripes until it is dropped.
#[must_use]
pub struct Held<'a> {
    stripes: &'a Stripes,
    mask: u16,
}

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        self.stripes.each(self.mask, |stripe| stripe.0.store(0, Release));
    }
}
