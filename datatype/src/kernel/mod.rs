//! The loops that move and combine data. They keep no state, and never touch a gap.
//!
//! There are two layers. [`walk`] follows one shape and [`zip`] follows two different ones; both cut
//! the work into the largest regular pieces that they can find. A [`Mover`] then copies or reduces
//! each piece in a loop that is made for its block length.
//!
//! A buffer's base may be null or far outside its data, so addresses use wrapping arithmetic.
#![allow(unsafe_code)]

mod bytes;
mod copier;
mod cpu;
mod mover;
mod number;
mod reducer;
mod transpose;
mod walk;
mod zip;

use std::mem::MaybeUninit;
use std::ops::Range;

pub use bytes::{copy_bytes, copy_in, copy_out};
use copier::Copier;
pub use cpu::prefetch;
use mover::{Axis, Ends, Mover, Step};
use reducer::Reducer;
use walk::{Packed, Walk};

use crate::shape::View;
use crate::{Layout, Op, Primitive};

/// `count` copies of a layout in memory.
///
/// A buffer is *valid* for part of its packed stream if [`Layout::span`] of `count` is `Some`, that
/// part lies within [`len`](Self::len), and its bytes may be accessed at their offsets from `base`.
/// Nothing need be aligned, and `base` may be null if the offsets are addresses.
#[derive(Clone, Copy, Debug)]
pub struct Buffer<'a> {
    /// The address from which the layout's offsets count.
    pub base: *mut u8,
    /// How many copies there are.
    pub count: usize,
    /// Where the bytes of one copy lie.
    pub layout: &'a Layout,
}

impl<'a> Buffer<'a> {
    /// `count` copies of `layout` from `base`.
    #[inline]
    pub fn new(base: *mut u8, count: usize, layout: &'a Layout) -> Self {
        Self { base, count, layout }
    }

    /// `len` adjacent bytes.
    #[inline]
    pub fn bytes(base: *mut u8, len: usize) -> Self {
        Self::new(base, len, Layout::bytes())
    }

    /// The length of the packed stream.
    #[inline]
    pub fn len(&self) -> usize {
        self.count * self.layout.size()
    }

    /// Whether there is no data.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address of the first byte of the stream.
    #[inline]
    fn first(&self) -> *mut u8 {
        if self.base.is_null() {
            std::ptr::with_exposed_provenance_mut(self.layout.first() as usize)
        } else {
            self.base.wrapping_offset(self.layout.first())
        }
    }

    #[inline]
    fn is_block(&self) -> bool {
        self.layout.as_block(self.count).is_some()
    }

    /// A stream whose bytes `offset..offset + len` lie packed at `data`.
    #[inline]
    fn packed(data: *const u8, offset: usize, len: usize) -> Self {
        Self::bytes(data.cast_mut().wrapping_sub(offset), offset + len)
    }
}

/// Copies `len` bytes of the packed stream of `src`, from `offset` on, to `dst`.
///
/// # Safety
/// `src` must be [valid](Buffer) for reading those bytes, and `dst` for writing `len`.
pub unsafe fn pack(src: Buffer<'_>, offset: usize, dst: *mut u8, len: usize) {
    let ends = Ends { dst: dst.wrapping_sub(offset), src: src.first() };
    // SAFETY: the caller vouches for both ends over this range.
    unsafe { Walk::new(Copier, Packed::Dst).buffer(src, ends, offset..offset + len) }
}

/// Copies `len` bytes from `src` into the packed stream of `dst`, from `offset` on.
///
/// # Safety
/// `dst` must be [valid](Buffer) for writing those bytes, and `src` for reading `len`.
pub unsafe fn unpack(dst: Buffer<'_>, offset: usize, src: *const u8, len: usize) {
    let ends = Ends { dst: dst.first(), src: src.wrapping_sub(offset) };
    // SAFETY: the caller vouches for both ends over this range.
    unsafe { Walk::new(Copier, Packed::Src).buffer(dst, ends, offset..offset + len) }
}

/// Copies `range` of the packed stream of `src` to the same range of that of `dst`.
///
/// Blocks are moved in no fixed order, so bytes that `dst` covers twice, or shares with `src`, get
/// unspecified values.
///
/// # Safety
/// Over `range`, `dst` must be [valid](Buffer) for writing and `src` for reading.
pub unsafe fn copy(dst: Buffer<'_>, src: Buffer<'_>, range: Range<usize>) {
    // SAFETY: the caller's promise is passed on unchanged.
    unsafe { transfer(Copier, dst, src, range) }
}

/// Sets `dst = dst op src` for the elements in `range` of their packed streams. The elements are
/// of type `primitive`, whatever the layouts say, and the first starts at `range.start`.
///
/// # Safety
/// Over `range`, `dst` must be [valid](Buffer) for reading and writing, and `src` for reading.
///
/// # Panics
/// May panic if `op` does not [fit](Op::fits) `primitive`.
pub unsafe fn reduce(
    op: Op,
    primitive: Primitive,
    dst: Buffer<'_>,
    src: Buffer<'_>,
    range: Range<usize>,
) {
    let size = primitive.size();
    let keeps_elements_whole = |buffer: Buffer<'_>| {
        buffer.is_block()
            || (buffer.layout.shape().summary().grain.is_multiple_of(size)
                && range.start.is_multiple_of(size))
    };
    // SAFETY: the caller's promise is passed on unchanged.
    unsafe {
        match op {
            Op::NoOp => {}
            Op::Replace => copy(dst, src, range),
            _ if keeps_elements_whole(dst) && keeps_elements_whole(src) => {
                transfer(Reducer::of(op, primitive), dst, src, range);
            }
            _ => reduce_split_elements(op, primitive, dst, src, range),
        }
    }
}

/// As [`reduce`], with the `len` bytes at `src` as the part of the source from `offset` on.
///
/// # Safety
/// `dst` must be [valid](Buffer) for reading and writing those bytes, and `src` for reading `len`.
pub unsafe fn reduce_packed(
    op: Op,
    primitive: Primitive,
    dst: Buffer<'_>,
    offset: usize,
    src: *const u8,
    len: usize,
) {
    // SAFETY: the caller vouches for both ends over this range.
    unsafe { reduce(op, primitive, dst, Buffer::packed(src, offset, len), offset..offset + len) }
}

/// As [`reduce`], for `len` bytes of packed elements on both sides. Packed pairs have no padding.
///
/// # Safety
/// For `len` bytes, `dst` must be valid for reading and writing, and `src` for reading.
#[inline]
pub unsafe fn reduce_block(op: Op, primitive: Primitive, dst: *mut u8, src: *const u8, len: usize) {
    // SAFETY: the caller vouches for both blocks.
    unsafe { Reducer::of(op, primitive).block(Ends { dst, src }, len) }
}

/// Applies `mover` to `range` of both streams.
///
/// # Safety
/// Both buffers must be valid over `range` for what `mover` does.
#[inline]
unsafe fn transfer(mover: impl Mover, dst: Buffer<'_>, src: Buffer<'_>, range: Range<usize>) {
    debug_assert!(range.is_empty() || range.end <= dst.len().min(src.len()));
    let ends = Ends { dst: dst.first(), src: src.first() };
    let (packed, guide) = if src.is_block() {
        (Packed::Src, dst)
    } else if dst.is_block() {
        (Packed::Dst, src)
    } else if let Some((len, axis)) = as_one_row(dst, src, &range) {
        // SAFETY: the row is `range` at both ends.
        return unsafe { mover.row(ends, len, axis) };
    } else if dst.layout.shape().is_like(src.layout.shape())
        && (dst.layout.extent() == src.layout.extent() || range.end <= dst.layout.size())
    {
        (Packed::Neither, dst)
    } else {
        // SAFETY: the caller's promise is passed on unchanged.
        return unsafe { zip::zip(mover, dst, src, range) };
    };
    // SAFETY: over `range`, the end that is not `guide` is one block or has the same offsets.
    unsafe { Walk::new(mover, packed).buffer(guide, ends, range) }
}

/// The block length and axis of the commonest pair: two whole vectors of equal blocks.
#[inline(always)]
fn as_one_row(dst: Buffer<'_>, src: Buffer<'_>, range: &Range<usize>) -> Option<(usize, Axis)> {
    let View::Repeat { count, stride: dst, inner: to } = dst.layout.view(dst.count) else {
        return None;
    };
    let View::Repeat { stride: src, inner: from, .. } = src.layout.view(src.count) else {
        return None;
    };
    (to.is_block()
        && from.is_block()
        && to.size() == from.size()
        && *range == (0..count * to.size()))
        .then_some((to.size(), Axis { count, step: Step { dst, src } }))
}

/// [`reduce`] for elements that straddle blocks, as `ShortInt` does. They are put together on the
/// stack, a batch at a time.
#[inline(never)]
unsafe fn reduce_split_elements(
    op: Op,
    primitive: Primitive,
    dst: Buffer<'_>,
    src: Buffer<'_>,
    range: Range<usize>,
) {
    const ROOM: usize = 2048;
    let mut room = [MaybeUninit::<[u8; ROOM]>::uninit(); 2];
    let [ours, theirs] = room.each_mut().map(|half| half.as_mut_ptr().cast::<u8>());
    let batch = ROOM - ROOM % primitive.size();
    for offset in range.clone().step_by(batch) {
        let len = batch.min(range.end - offset);
        // SAFETY: the batch lies within `range`, and fits in each half of `room`.
        unsafe {
            pack(dst, offset, ours, len);
            pack(src, offset, theirs, len);
            reduce_block(op, primitive, ours, theirs, len);
            unpack(dst, offset, ours, len);
        }
    }
}
