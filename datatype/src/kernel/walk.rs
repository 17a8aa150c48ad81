//! Follows one shape, when the other end is packed or has the same shape.
//!
//! A range is cut into a partial child, whole children and another partial child at each level, so
//! seeking costs one search a level and all the rest runs in the mover's loops.
#![allow(unsafe_code)]

use std::ops::Range;

use super::Buffer;
use super::mover::{Axis, Ends, Field, MAX_FIELDS, Mover, Spacing, Step};
use crate::shape::{Shape, View};

/// Which end holds the bare stream. Any other end has the shape's offsets.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Packed {
    Dst,
    Src,
    Neither,
}

/// Every method takes the addresses of byte 0 of its shape's stream, and is unsafe because the bytes
/// that it is asked to move must be valid at both ends.
#[derive(Clone, Copy)]
pub(super) struct Walk<M> {
    mover: M,
    packed: Packed,
}

impl<M: Mover> Walk<M> {
    #[inline]
    pub fn new(mover: M, packed: Packed) -> Self {
        Self { mover, packed }
    }

    /// Moves `range` of the stream of `guide`, whose base is not used.
    #[inline]
    pub unsafe fn buffer(self, guide: Buffer<'_>, ends: Ends, range: Range<usize>) {
        debug_assert!(range.is_empty() || range.end <= guide.len());
        if !range.is_empty() {
            // SAFETY: the same bytes.
            unsafe { self.part(guide.layout.view(guide.count), guide.len(), ends, range) }
        }
    }

    /// How far both ends move for `offset` bytes of memory that hold `position` bytes of stream.
    #[inline(always)]
    fn step(self, offset: isize, position: usize) -> Step {
        let of = |end| {
            if self.packed == end { position as isize } else { offset }
        };
        Step { dst: of(Packed::Dst), src: of(Packed::Src) }
    }

    #[inline(always)]
    fn child<'a>(self, view: View<'a>, ends: Ends, index: usize) -> (&'a Shape, Ends) {
        let (offset, start, child) = view.child(index);
        (child, ends.step(self.step(offset, start)))
    }

    /// Moves `range`, which is not empty, of a view of `size` bytes.
    #[inline(always)]
    unsafe fn part(self, view: View<'_>, size: usize, ends: Ends, range: Range<usize>) {
        // SAFETY: each arm moves exactly `range`.
        unsafe {
            match view {
                View::Block(_) => self.mover.block(ends.skip(range.start), range.len()),
                _ if range.len() == size => self.children(view, ends, 0..view.children()),
                _ => self.cut(view, ends, range),
            }
        }
    }

    unsafe fn cut(self, view: View<'_>, ends: Ends, range: Range<usize>) {
        let within = |index, from, to: Option<usize>| {
            let (child, ends) = self.child(view, ends, index);
            // SAFETY: it is called only for the parts of children that lie in `range`.
            unsafe { self.part(child.view(), child.size(), ends, from..to.unwrap_or(child.size())) }
        };
        let ((mut first, head), (last, tail)) = (view.locate(range.start), view.locate(range.end));
        if first == last {
            return within(first, head, Some(tail));
        }
        if head > 0 {
            within(first, head, None);
            first += 1;
        }
        if first < last {
            // SAFETY: these children lie wholly in `range`.
            unsafe { self.children(view, ends, first..last) }
        }
        if tail > 0 {
            within(last, 0, Some(tail));
        }
    }

    /// Moves one or more whole children.
    unsafe fn children(self, view: View<'_>, ends: Ends, indices: Range<usize>) {
        let count = indices.len();
        // SAFETY: each arm describes the blocks of exactly these children.
        unsafe {
            match view {
                View::Repeat { stride, inner, .. } => {
                    let step = self.step(stride, inner.size());
                    self.copies(inner, ends.step(step.times(indices.start)), Axis { count, step });
                }
                View::Indexed { offsets, inner } if inner.is_block() => {
                    let (len, offsets) = (inner.size(), &offsets[indices.clone()]);
                    let spacing = |end| match self.packed == end {
                        true => Spacing::Stride(len as isize),
                        false => Spacing::Offsets(offsets),
                    };
                    let ends = ends.step(self.step(0, indices.start * len));
                    self.mover.listed(ends, len, count, spacing(Packed::Dst), spacing(Packed::Src));
                }
                View::List(parts) => {
                    for part in &parts[indices] {
                        self.whole(&part.shape, ends.step(self.step(part.offset, part.start)));
                    }
                }
                _ => {
                    for (child, ends) in indices.map(|index| self.child(view, ends, index)) {
                        self.whole(child, ends);
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn whole(self, shape: &Shape, ends: Ends) {
        // SAFETY: both arms move the whole shape.
        unsafe {
            match shape.view() {
                View::Block(len) => self.mover.block(ends, len),
                view => self.children(view, ends, 0..view.children()),
            }
        }
    }

    /// Moves a whole copy of `shape` at each place along `axis`.
    #[inline(always)]
    unsafe fn copies(self, shape: &Shape, ends: Ends, axis: Axis) {
        // SAFETY: each arm describes the blocks of exactly these copies.
        unsafe {
            match shape.view() {
                View::Block(len) => self.mover.row(ends, len, axis),
                View::Repeat { count, stride, inner } if inner.is_block() => {
                    let row = Axis { count, step: self.step(stride, inner.size()) };
                    self.mover.grid(ends, inner.size(), row, axis);
                }
                _ => self.irregular_copies(shape, ends, axis),
            }
        }
    }

    #[inline(never)]
    unsafe fn irregular_copies(self, shape: &Shape, ends: Ends, axis: Axis) {
        let mut record = Record::default();
        if axis.count > 2
            && shape.summary().blocks <= MAX_FIELDS
            && self.gather(shape, 0, 0, &mut record).is_some()
        {
            // SAFETY: the fields are the blocks of `shape`.
            return unsafe { self.mover.records(ends, &record.fields[..record.count], axis) };
        }
        for i in 0..axis.count {
            // SAFETY: this is copy `i`.
            unsafe { self.whole(shape, ends.step(axis.step.times(i))) }
        }
    }

    /// Adds the leaves of `shape` to `record`, if there is room.
    fn gather(
        self,
        shape: &Shape,
        offset: isize,
        position: usize,
        record: &mut Record,
    ) -> Option<()> {
        if shape.is_block() {
            return record.push(Field { at: self.step(offset, position), len: shape.size() });
        }
        let view = shape.view();
        (0..view.children()).try_for_each(|index| {
            let (within, start, child) = view.child(index);
            self.gather(child, offset + within, position + start, record)
        })
    }
}

#[derive(Default)]
struct Record {
    fields: [Field; MAX_FIELDS],
    count: usize,
}

impl Record {
    fn push(&mut self, field: Field) -> Option<()> {
        if let Some(last) = self.fields[..self.count].last_mut()
            && [field.at.dst - last.at.dst, field.at.src - last.at.src] == [last.len as isize; 2]
        {
            last.len += field.len;
            return Some(());
        }
        *self.fields.get_mut(self.count)? = field;
        self.count += 1;
        Some(())
    }
}
