//! A position in the packed stream of some copies of a layout.
//!
//! A cursor holds the path from the root of the shape to the current leaf. Unless the stream has
//! ended, that leaf has bytes left.

use std::fmt;

use smallvec::SmallVec;

use crate::Layout;
use crate::shape::View;

/// Names the blocks of `count` copies of a layout, from any position in their packed stream.
#[derive(Clone)]
pub struct Cursor<'a> {
    root: View<'a>,
    first: isize,
    len: usize,
    position: usize,
    /// The offset of the next byte.
    offset: isize,
    /// Bytes left in the current leaf.
    left: usize,
    path: SmallVec<[Level<'a>; 5]>,
}

/// One node on the way to the current leaf.
#[derive(Clone, Copy)]
pub(crate) struct Level<'a> {
    pub view: View<'a>,
    /// The offset of the node's first byte.
    pub base: isize,
    /// The child that the cursor is in.
    pub index: usize,
}

impl<'a> Cursor<'a> {
    /// A cursor at the start of `count` copies of `layout`.
    ///
    /// # Panics
    /// If `count * size` overflows.
    pub fn new(layout: &'a Layout, count: usize) -> Self {
        Self::at(layout, count, 0)
    }

    /// A cursor at byte `position` of the packed stream, or at its end if that comes first.
    ///
    /// # Panics
    /// If `count * size` overflows.
    #[inline]
    pub fn at(layout: &'a Layout, count: usize, position: usize) -> Self {
        let len = count.checked_mul(layout.size()).expect("the size of the copies overflows");
        let (root, first) = (layout.view(count), layout.first());
        let mut cursor =
            Self { root, first, len, position: 0, offset: 0, left: 0, path: SmallVec::new() };
        cursor.seek(position);
        cursor
    }

    /// Moves to byte `position` of the packed stream, or to its end if that comes first. This takes
    /// one division or binary search for each level of the layout.
    pub fn seek(&mut self, position: usize) {
        self.position = position.min(self.len);
        self.left = 0;
        self.path.clear();
        if position < self.len {
            self.descend(self.root, self.first, position);
        }
    }

    /// Bytes of the packed stream that lie before the cursor.
    #[inline]
    pub fn position(&self) -> usize {
        self.position
    }

    /// The offset and length of the next block, or of its first `max_len` bytes, which the cursor
    /// then moves past. Blocks that touch are merged. `None` at the end, or if `max_len` is 0.
    #[inline]
    pub fn next_block(&mut self, max_len: usize) -> Option<(isize, usize)> {
        let (start, mut len) = (self.offset, 0);
        while self.left > 0 && len < max_len && self.offset == start.wrapping_add_unsigned(len) {
            let step = self.left.min(max_len - len);
            self.skip_bytes(step);
            len += step;
        }
        (len > 0).then_some((start, len))
    }

    /// The offset and length of what is left of the current leaf.
    #[inline]
    pub(crate) fn leaf(&self) -> (isize, usize) {
        (self.offset, self.left)
    }

    #[inline]
    pub(crate) fn path(&self) -> &[Level<'a>] {
        &self.path
    }

    /// Moves on by `len` bytes, no more than are left of the current leaf.
    #[inline]
    pub(crate) fn skip_bytes(&mut self, len: usize) {
        self.position += len;
        self.left -= len;
        self.offset = self.offset.wrapping_add_unsigned(len);
        if self.left == 0 {
            self.next_leaf();
        }
    }

    /// From the start of a leaf, moves past it and `count - 1` siblings of the same length.
    #[inline]
    pub(crate) fn skip_leaves(&mut self, count: usize) {
        self.position += count * self.left;
        if let Some(parent) = self.path.last_mut() {
            parent.index += count - 1;
        }
        self.next_leaf();
    }

    #[inline]
    fn next_leaf(&mut self) {
        while let Some(level) = self.path.last_mut() {
            level.index += 1;
            if level.index < level.view.children() {
                let (offset, _, child) = level.view.child(level.index);
                let base = level.base.wrapping_add(offset);
                if child.is_block() {
                    (self.offset, self.left) = (base, child.size());
                } else {
                    self.descend(child.view(), base, 0);
                }
                return;
            }
            self.path.pop();
        }
        self.left = 0;
    }

    fn descend(&mut self, mut view: View<'a>, mut base: isize, mut position: usize) {
        loop {
            if let View::Block(len) = view {
                (self.offset, self.left) = (base.wrapping_add_unsigned(position), len - position);
                return;
            }
            let (index, within) = view.locate(position);
            self.path.push(Level { view, base, index });
            let (offset, _, child) = view.child(index);
            (view, base, position) = (child.view(), base.wrapping_add(offset), within);
        }
    }
}

impl fmt::Debug for Cursor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cursor(at byte {} of {})", self.position, self.len)
    }
}
