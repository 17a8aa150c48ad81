//! Follows two different shapes at once, with a cursor on each.
//!
//! At each turn both cursors say what regular stretch lies ahead of them, and the longest piece that
//! is regular at both ends goes to the mover. Where no such pieces are found, the data takes a
//! detour through the stack. Both cursors are always at the same position.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;

use super::Buffer;
use super::mover::{Axis, Ends, Mover, Spacing, Step};
use super::walk::{Packed, Walk};
use crate::Cursor;
use crate::shape::View;

/// A block this long is packed data for the other shape, if that has much shorter blocks.
const LONG_BLOCK: usize = 512;

/// A turn that moves fewer bytes than this spends most of its time on the cursors.
const WORTH_A_TURN: usize = 256;

/// The same, for a turn after which the cursors must seek.
const WORTH_A_SEEK: usize = 2048;

/// So many short turns in a row show that the shapes have no rhythm in common.
const PATIENCE: usize = 4;

/// Bytes that then go through the stack at a time: a whole number of any primitive, and well within
/// the first cache.
const DETOUR: usize = 16 * 480;

/// The regular stretch ahead of a cursor: `count` blocks of `len` bytes, spaced from `offset`.
#[derive(Clone, Copy)]
struct Run<'a> {
    offset: isize,
    len: usize,
    count: usize,
    spacing: Spacing<'a>,
}

impl<'a> Run<'a> {
    #[inline(always)]
    fn ahead(cursor: &Cursor<'a>) -> Self {
        let (offset, len) = cursor.leaf();
        let single = Self { offset, len, count: 1, spacing: Spacing::Stride(0) };
        let Some(parent) = cursor.path().last() else {
            return single;
        };
        match parent.view {
            View::Repeat { count, stride, inner } if inner.size() == len => {
                Self { count: count - parent.index, spacing: Spacing::Stride(stride), ..single }
            }
            View::Indexed { offsets, inner } if inner.size() == len => {
                let offsets = &offsets[parent.index..];
                Self {
                    offset: parent.base,
                    len,
                    count: offsets.len(),
                    spacing: Spacing::Offsets(offsets),
                }
            }
            _ => single,
        }
    }

    /// The first block, cut into pieces of `len` bytes.
    #[inline(always)]
    fn split(self, len: usize) -> Self {
        let offset = self.offset.wrapping_add(self.spacing.offset(0));
        Self { offset, len, count: self.len / len, spacing: Spacing::Stride(len as isize) }
    }
}

/// One end of a grid: rows of blocks at `inner` bytes, and `rows` such rows at `outer` bytes.
struct Sheet {
    inner: isize,
    outer: isize,
    rows: usize,
}

impl Sheet {
    /// What lies ahead of `cursor`, if it can be read as rows of `columns` blocks of `len` bytes.
    #[inline]
    fn ahead(cursor: &Cursor<'_>, run: Run<'_>, len: usize, columns: usize) -> Option<Self> {
        let Spacing::Stride(stride) = run.spacing else {
            return None;
        };
        if run.len != len {
            return (run.len == len * columns).then_some(Self {
                inner: len as isize,
                outer: stride,
                rows: run.count,
            });
        }
        if let [.., above, _] = cursor.path()
            && let View::Repeat { count, stride: outer, inner } = above.view
            && run.count == columns
            && inner.size() == len * columns
        {
            return Some(Self { inner: stride, outer, rows: count - above.index });
        }
        Some(Self {
            inner: stride,
            outer: stride.wrapping_mul(columns as isize),
            rows: run.count / columns,
        })
    }
}

struct Zip<'a, M> {
    mover: M,
    /// The addresses from which the cursors' offsets count.
    bases: Ends,
    dst: Cursor<'a>,
    src: Cursor<'a>,
    end: usize,
}

/// Applies `mover` to `range` of both streams.
///
/// # Safety
/// Both buffers must be valid over `range` for what `mover` does.
#[inline(never)]
pub(super) unsafe fn zip(mover: impl Mover, dst: Buffer<'_>, src: Buffer<'_>, range: Range<usize>) {
    let firsts = Ends { dst: dst.first(), src: src.first() };
    let back =
        Step { dst: dst.layout.first().wrapping_neg(), src: src.layout.first().wrapping_neg() };
    let mut zip = Zip {
        mover,
        bases: firsts.step(back),
        dst: Cursor::at(dst.layout, dst.count, range.start),
        src: Cursor::at(src.layout, src.count, range.start),
        end: range.end.min(dst.len()).min(src.len()),
    };
    let mut short_turns = 0;
    while zip.dst.position() < zip.end {
        let (start, to, from) = (zip.dst.position(), Run::ahead(&zip.dst), Run::ahead(&zip.src));
        // SAFETY: each of these moves bytes that lie ahead of both cursors, and before `end`.
        let worthwhile = unsafe {
            if short_turns == PATIENCE {
                zip.through_stack(dst, src, firsts);
                0
            } else if to.count > 1 && from.count > 1 && zip.grid(to, from).is_some() {
                WORTH_A_SEEK
            } else if to.len.max(from.len) >= LONG_BLOCK.max(2 * to.len.min(from.len)) {
                zip.long_block(dst, src, firsts);
                WORTH_A_SEEK
            } else {
                zip.row(to, from);
                WORTH_A_TURN
            }
        };
        short_turns = if zip.dst.position() - start < worthwhile { short_turns + 1 } else { 0 };
    }
}

impl<M: Mover> Zip<'_, M> {
    fn left(&self) -> usize {
        self.end - self.dst.position()
    }

    fn skip(&mut self, len: usize) {
        let position = self.dst.position() + len;
        self.dst.seek(position);
        self.src.seek(position);
    }

    /// Moves two or more rows, if both ends can be read as the same grid.
    #[inline]
    unsafe fn grid(&mut self, to: Run<'_>, from: Run<'_>) -> Option<()> {
        let len = to.len.min(from.len);
        let columns =
            if to.len == from.len { to.count.min(from.count) } else { to.len.max(from.len) / len };
        let (dst, src) = (
            Sheet::ahead(&self.dst, to, len, columns)?,
            Sheet::ahead(&self.src, from, len, columns)?,
        );
        let rows = dst.rows.min(src.rows).min(self.left() / (len * columns));
        (rows > 1).then(|| {
            let ends = self.bases.step(Step { dst: to.offset, src: from.offset });
            let inner = Axis { count: columns, step: Step { dst: dst.inner, src: src.inner } };
            let outer = Axis { count: rows, step: Step { dst: dst.outer, src: src.outer } };
            // SAFETY: both sheets have at least `rows` rows, which end before `self.end`.
            unsafe { self.mover.grid(ends, len, inner, outer) };
            self.skip(len * columns * rows);
        })
    }

    /// Packs a stretch of the source onto the stack, and moves it on from there. Two regular passes
    /// are several times faster than one that stops at every block.
    #[inline(never)]
    unsafe fn through_stack(&mut self, dst: Buffer<'_>, src: Buffer<'_>, firsts: Ends) {
        let mut room = MaybeUninit::<[u8; DETOUR]>::uninit();
        let (start, len) = (self.dst.position(), DETOUR.min(self.left()));
        let packed = room.as_mut_ptr().cast::<u8>();
        // SAFETY: these bytes lie before `self.end`, and fit in `room`.
        unsafe {
            super::pack(src, start, packed, len);
            let ends = Ends { src: packed.wrapping_sub(start), ..firsts };
            Walk::new(self.mover, Packed::Src).buffer(dst, ends, start..start + len);
        }
        self.skip(len);
    }

    /// Moves the longer of the two current blocks, as packed data for the other end.
    unsafe fn long_block(&mut self, dst: Buffer<'_>, src: Buffer<'_>, firsts: Ends) {
        let ((to, to_len), (from, from_len)) = (self.dst.leaf(), self.src.leaf());
        let (start, len) = (self.dst.position(), to_len.max(from_len).min(self.left()));
        let here = self.bases.step(Step { dst: to, src: from });
        let (packed, guide, ends) = if to_len > from_len {
            (Packed::Dst, src, Ends { dst: here.dst.wrapping_sub(start), ..firsts })
        } else {
            (Packed::Src, dst, Ends { src: here.src.wrapping_sub(start), ..firsts })
        };
        // SAFETY: the packed end has these `len` bytes in one block.
        unsafe { Walk::new(self.mover, packed).buffer(guide, ends, start..start + len) };
        self.skip(len);
    }

    /// Moves as many blocks of the shorter length as are regular at both ends: one at least.
    #[inline(always)]
    unsafe fn row(&mut self, to: Run<'_>, from: Run<'_>) {
        let len = to.len.min(from.len).min(self.left());
        let several = |run: Run<'_>| {
            if run.len == len { run.count > 1 } else { run.len >= 2 * len }
        };
        if !(several(to) && several(from) && self.left() >= 2 * len) {
            let ends = self.bases.step(Step { dst: self.dst.leaf().0, src: self.src.leaf().0 });
            // SAFETY: both leaves have `len` bytes left.
            unsafe { self.mover.block(ends, len) };
            self.dst.skip_bytes(len);
            return self.src.skip_bytes(len);
        }
        let [dst, src] = [to, from].map(|run| if run.len == len { run } else { run.split(len) });
        let count = dst.count.min(src.count).min(self.left() / len);
        let ends = self.bases.step(Step { dst: dst.offset, src: src.offset });
        // SAFETY: both runs have at least `count` blocks of `len` bytes.
        unsafe {
            match (dst.spacing, src.spacing) {
                (Spacing::Stride(dst), Spacing::Stride(src)) => {
                    self.mover.row(ends, len, Axis { count, step: Step { dst, src } });
                }
                (dst, src) => self.mover.listed(ends, len, count, dst, src),
            }
        }
        for (cursor, run) in [(&mut self.dst, to), (&mut self.src, from)] {
            if run.len == len {
                cursor.skip_leaves(count);
            } else {
                cursor.skip_bytes(count * len);
            }
        }
    }
}
