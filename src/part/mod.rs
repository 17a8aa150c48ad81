//! One rank's part of a window, as any process that maps it sees it.
//!
//! Neighbours and the target's own handlers update a part with the same code under the same
//! locks. That is what makes all accumulates on a window atomic with respect to each other.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic;

use crossbeam_utils::Backoff;
use farside_datatype::{Buffer, Layout, Op, Primitive};

use crate::memory;

mod claim;
mod control;
pub mod gate;
mod insistence;
mod lock;
mod regions;
mod stripes;
mod word;

pub use claim::{Claim, Recaller};
pub use control::Control;
pub use insistence::{Insistence, wall_clock};
pub use lock::LockKind;
pub use regions::Regions;

/// The most bytes that are reduced in one hold of the stripes.
const TURN: usize = 64 << 10;

/// Some copies of a layout, at a byte offset of a part.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    pub offset: isize,
    pub count: usize,
    pub layout: &'a Layout,
}

impl Place<'_> {
    /// The offsets from the lowest byte to the highest, unless they overflow.
    #[inline]
    pub fn span(&self) -> Option<Range<isize>> {
        let span = self.layout.span(self.count)?;
        Some(self.offset.checked_add(span.start)?..self.offset.checked_add(span.end)?)
    }

    /// Whether every byte lies in a part of `size` bytes.
    #[inline]
    pub fn fits(&self, size: usize) -> bool {
        self.span().is_some_and(|span| span.start >= 0 && span.end as usize <= size)
    }

    /// Offsets that cover the packed bytes `range`.
    fn cover(&self, range: &Range<usize>) -> Range<usize> {
        match (self.layout.as_block(self.count), self.span()) {
            (Some(first), _) => {
                let first = self.offset.wrapping_add(first) as usize;
                first + range.start..first + range.end
            }
            (None, Some(span)) => span.start as usize..span.end as usize,
            (None, None) => 0..usize::MAX,
        }
    }
}

/// How an accumulate combines its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    pub op: Op,
    pub primitive: Primitive,
}

/// The memory and the control block of one rank of a window.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    /// Null on a dynamic window, whose offsets are addresses.
    pub base: *mut u8,
    pub size: usize,
    pub unit: usize,
    pub control: Control,
}

// SAFETY: the memory is shared by design, and the window keeps it mapped.
unsafe impl Send for Part {}
// SAFETY: as above.
unsafe impl Sync for Part {}

impl Part {
    /// The memory at `place`.
    #[inline]
    pub fn buffer<'a>(&self, place: Place<'a>) -> Buffer<'a> {
        Buffer::new(self.base.wrapping_offset(place.offset), place.count, place.layout)
    }

    /// Updates the `len` bytes of one small block from `origin`, after copying them to `result`.
    ///
    /// # Safety
    /// The block is in bounds and holds whole elements. `origin` and `result` have `len` bytes.
    #[inline(always)]
    pub unsafe fn update_block(
        &self,
        offset: usize,
        len: usize,
        how: Reduction,
        origin: *const u8,
        result: Option<*mut u8>,
    ) {
        let target = self.base.wrapping_add(offset);
        let _held = self.control.stripes().hold(offset..offset + len);
        // SAFETY: the caller vouches for all three.
        unsafe {
            if let Some(result) = result {
                memory::copy_bytes(result, target, len);
            }
            memory::reduce_block(how.op, how.primitive, target, origin, len);
        }
    }

    /// Updates the first `len` packed bytes at `place` from `origin`, after copying them to `result`.
    ///
    /// # Safety
    /// `place` is in bounds, and every buffer is valid and has `len` bytes of whole elements.
    pub unsafe fn update(
        &self,
        place: Place<'_>,
        len: usize,
        how: Reduction,
        origin: Buffer<'_>,
        result: Option<Buffer<'_>>,
    ) {
        let (target, turn) = (self.buffer(place), TURN - TURN % how.primitive.size());
        for start in (0..len).step_by(turn) {
            let range = start..len.min(start + turn);
            let _held = self.control.stripes().hold(place.cover(&range));
            // SAFETY: the range lies in all three buffers, on element boundaries.
            unsafe {
                if let Some(result) = result {
                    memory::copy(result, target, range.clone());
                }
                if how.op != Op::NoOp {
                    memory::reduce(how.op, how.primitive, target, origin, range);
                }
            }
        }
    }

    /// As [`update`](Self::update), for the piece `range` of a stream that arrives packed.
    ///
    /// # Safety
    /// `place` is in bounds and has the whole elements `range`. `origin`, unless the operation is
    /// `NoOp`, and `result` have as many bytes as `range`.
    #[inline(always)]
    pub unsafe fn update_packed(
        &self,
        place: Place<'_>,
        range: Range<usize>,
        how: Reduction,
        origin: *const u8,
        result: Option<*mut u8>,
    ) {
        let (target, start, len) = (self.buffer(place), range.start, range.len());
        // SAFETY: the caller vouches for all three.
        unsafe {
            if place.layout.is_gapless() {
                return self.update_block(place.offset as usize + start, len, how, origin, result);
            }
            let _held = self.control.stripes().hold(place.cover(&range));
            if let Some(result) = result {
                memory::pack(target, start, result, len);
            }
            if how.op != Op::NoOp {
                memory::reduce_packed(how.op, how.primitive, target, start, origin, len);
            }
        }
    }

    /// Copies the element at `offset` to `result`, and replaces it if it equals the expected one.
    ///
    /// # Safety
    /// `operands` is the new element, then the expected one. An element of that size is in bounds
    /// at `offset` and fits at `result`.
    #[inline]
    pub unsafe fn compare_swap(&self, offset: usize, operands: &[u8], result: *mut u8) {
        let (new, expected) = operands.split_at(operands.len() / 2);
        let (target, len) = (self.base.wrapping_add(offset), new.len());
        let old = &mut [0; MAX_SWAPPED][..len];
        let _held = self.control.stripes().hold(offset..offset + len);
        // SAFETY: the caller vouches for `target` and `result`.
        unsafe {
            memory::copy_bytes(old.as_mut_ptr(), target, len);
            if old == expected {
                memory::copy_bytes(target, new.as_ptr(), len);
            }
            memory::copy_bytes(result, old.as_ptr(), len);
        }
    }
}

/// The bytes of the largest element that can be compared and swapped.
pub const MAX_SWAPPED: usize = 16;
