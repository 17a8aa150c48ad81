//! The mover that copies.
#![allow(unsafe_code)]

use super::bytes::copy_bytes;
use super::mover::{Axis, Ends, Mover};

#[derive(Clone, Copy)]
pub(super) struct Copier;

impl Mover for Copier {
    #[inline(always)]
    unsafe fn block(self, ends: Ends, len: usize) {
        // SAFETY: the caller vouches for the block.
        unsafe { copy_bytes(ends.dst, ends.src, len) }
    }

    unsafe fn row(self, ends: Ends, len: usize, axis: Axis) {
        for i in 0..axis.count {
            // SAFETY: this is block `i`.
            unsafe { self.block(ends.step(axis.step.times(i)), len) }
        }
    }
}
