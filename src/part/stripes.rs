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

/// One lock, in a cache line of its own.
#[derive(Debug, Default)]
#[repr(C, align(64))]
pub struct Stripe(AtomicU32);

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

    #[inline]
    fn release(&self) {
        self.0.store(0, Release);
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
            let stripe = &self.0[first % STRIPES];
            stripe.take();
            return Held::One(stripe);
        }
        Held::Several(self, self.take_several(first, last - first + 1))
    }

    /// As [`hold`](Self::hold), if that takes one stripe and no waiting.
    #[inline(always)]
    pub fn try_hold(&self, offsets: Range<usize>) -> Option<Held<'_>> {
        let granule = offsets.start / GRANULE;
        let stripe = &self.0[granule % STRIPES];
        (granule == (offsets.end - 1) / GRANULE && stripe.try_take()).then(|| Held::One(stripe))
    }

    #[inline(never)]
    fn take_several(&self, first: usize, granules: usize) -> u16 {
        let run = u16::MAX >> STRIPES.saturating_sub(granules);
        let mask = run.rotate_left((first % STRIPES) as u32);
        self.each(mask, Stripe::take);
        mask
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
pub enum Held<'a> {
    /// The usual case.
    One(&'a Stripe),
    /// Those in the mask.
    Several(&'a Stripes, u16),
}

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match *self {
            Self::One(stripe) => stripe.release(),
            Self::Several(stripes, mask) => stripes.each(mask, Stripe::release),
        }
    }
}
