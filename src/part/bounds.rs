//! Where an access lies in a part, and the one check that it lies inside.

use std::ops::Range;

use farside_datatype::{Cursor, Layout};
use serde::{Deserialize, Serialize};

use super::Verb;
use crate::Error;
use crate::error::error;

/// The size of a part, and the unit of displacements into it. Neither exceeds `isize::MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub size: usize,
    pub unit: usize,
}

impl Extent {
    /// Every address, for bytes whose real check is whether they are attached.
    pub const ADDRESSES: Self = Self { size: isize::MAX as usize, unit: 1 };

    /// The bounds check. A negative offset is a huge one here, and so out of bounds.
    #[inline(always)]
    pub fn contains(self, offset: isize, len: usize) -> bool {
        self.size.checked_sub(offset as usize).is_some_and(|rest| len <= rest)
    }

    /// The offset of `len` bytes at `displacement`, if they are in bounds.
    #[inline(always)]
    pub fn block(self, displacement: isize, len: usize) -> Option<usize> {
        let offset = displacement.checked_mul(self.unit as isize)?;
        self.contains(offset, len).then_some(offset as usize)
    }

    /// Whether every byte of `place` is in bounds.
    #[inline]
    pub fn holds(self, place: Place<'_>) -> bool {
        place.span().is_some_and(|span| self.contains(span.start, span.len()))
    }

    /// Where `count` copies of `layout` at `displacement` lie, in bounds or not.
    #[inline]
    pub fn place(self, displacement: isize, count: usize, layout: &Layout) -> Place<'_> {
        Place { offset: displacement.saturating_mul(self.unit as isize), count, layout }
    }
}

/// Some copies of a layout, at a byte offset of a part.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    /// It saturates, so an offset at either end of the range has overflowed.
    pub offset: isize,
    pub count: usize,
    pub layout: &'a Layout,
}

impl<'a> Place<'a> {
    /// `len` adjacent bytes.
    #[inline]
    pub fn bytes(offset: usize, len: usize) -> Self {
        Self { offset: offset as isize, count: len, layout: Layout::bytes() }
    }

    /// The offsets from the lowest byte to the highest, unless they overflow.
    #[inline]
    pub fn span(&self) -> Option<Range<isize>> {
        let span = self.layout.span(self.count)?;
        let span = self.offset.checked_add(span.start)?..self.offset.checked_add(span.end)?;
        (!matches!(self.offset, isize::MIN | isize::MAX)).then_some(span)
    }

    /// The offsets of its blocks, each cut into pieces of at most `most` bytes. It is in bounds.
    pub fn blocks(self, most: usize) -> impl Iterator<Item = Range<usize>> + use<'a> {
        let mut cursor = Cursor::new(self.layout, self.count);
        std::iter::from_fn(move || cursor.next_block(most)).map(move |(offset, len)| {
            let start = self.offset.wrapping_add(offset) as usize;
            start..start + len
        })
    }

    pub fn hold(self) -> HeldPlace {
        HeldPlace { offset: self.offset, count: self.count, layout: self.layout.clone() }
    }
}

/// A place that keeps its layout alive.
#[derive(Debug)]
pub struct HeldPlace {
    offset: isize,
    count: usize,
    layout: Layout,
}

impl HeldPlace {
    #[inline]
    pub fn get(&self) -> Place<'_> {
        Place { offset: self.offset, count: self.count, layout: &self.layout }
    }
}

/// The error for a `call` that covers `span` of a part of `size` bytes, or of a dynamic window.
#[cold]
pub fn out_of_bounds(
    call: &str,
    rank: u32,
    span: Option<Range<isize>>,
    size: Option<usize>,
) -> Error {
    let access =
        format!("{call} {} rank {rank}", if call == Verb::Get.name() { "from" } else { "to" });
    match (span, size) {
        (None, _) => error!(RmaRange, "{access} covers bytes beyond the range of 64-bit offsets"),
        (Some(span), Some(size)) => {
            error!(RmaRange, "{access} covers bytes {span:?}, but its window has {size} bytes")
        }
        (Some(Range { start, end }), None) => {
            error!(
                RmaRange,
                "{access} covers addresses {start:#x}..{end:#x}, which are not all attached"
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_and_places_agree_with_wide_arithmetic() {
        let edges = [0, 1, 2, 7, 8, 9, isize::MAX / 8, isize::MAX - 1, isize::MAX];
        let mut rng = fastrand::Rng::with_seed(0);
        let mut edge = || edges[rng.usize(..edges.len())];
        for round in 0..20_000 {
            let extent =
                Extent { size: edge().min(isize::MAX - 2) as usize, unit: edge().max(1) as usize };
            let (displacement, len) = (edge() * [1, 1, -1][round % 3], edge().max(1) as usize);
            let start = displacement as i128 * extent.unit as i128;
            let inside = start >= 0 && start + len as i128 <= extent.size as i128;
            assert_eq!(extent.block(displacement, len), inside.then_some(start as usize));
            assert_eq!(extent.holds(extent.place(displacement, len, Layout::bytes())), inside);
        }
    }
}
