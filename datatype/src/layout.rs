//! A committed datatype: a canonical shape, and the figures that are asked for on every transfer.

use std::fmt;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;

use crate::shape::{ListBuilder, Placed, Shape, View};
use crate::{Cursor, Primitive};

/// Where the bytes of a committed datatype lie, in canonical form.
///
/// Copy `i` of a layout lies `i * extent` bytes from the first. Offsets count from the address that
/// a buffer is given by, and may be negative. Methods that take a `count` expect one for which
/// [`span`](Self::span) is `Some`.
///
/// Two layouts are equal if they have the same canonical form, extent and primitive.
#[derive(Clone)]
pub struct Layout {
    size: usize,
    extent: isize,
    /// The offset of the first byte of the packed stream.
    first: isize,
    low: isize,
    high: isize,
    blocks: usize,
    id: u64,
    tree: Tree,
    primitive: Option<Primitive>,
    /// Whether the last block of one copy touches the first block of the next.
    copies_touch: bool,
    gapless: bool,
}

#[derive(Clone)]
enum Tree {
    Own(Shape),
    /// The one primitive of two blocks, whose shape cannot be built in a constant.
    ShortInt,
}

static SHORT_INT: LazyLock<Shape> = LazyLock::new(|| {
    Shape::indexed(vec![0, 4, 6], Shape::block(2)).expect("three small offsets are a valid shape")
});

static PRIMITIVES: [Layout; Primitive::ALL.len()] = {
    let mut layouts = [const { Layout::predefined(Primitive::Byte) }; Primitive::ALL.len()];
    let mut code = 0;
    while code < layouts.len() {
        let layout = Layout::predefined(Primitive::ALL[code]);
        std::mem::forget(std::mem::replace(&mut layouts[code], layout));
        code += 1;
    }
    layouts
};

static NEXT_ID: AtomicU64 = AtomicU64::new(Primitive::ALL.len() as u64 + 1);

impl Layout {
    /// The layout of one primitive.
    #[inline]
    pub fn of(primitive: Primitive) -> &'static Self {
        &PRIMITIVES[primitive as usize]
    }

    /// The layout of one uninterpreted byte.
    #[inline]
    pub fn bytes() -> &'static Self {
        Self::of(Primitive::Byte)
    }

    const fn predefined(primitive: Primitive) -> Self {
        let (size, extent) = (primitive.size(), primitive.extent());
        let split = matches!(primitive, Primitive::ShortInt);
        let high = if split { extent } else { size };
        Self {
            size,
            extent: extent as isize,
            first: 0,
            low: 0,
            high: high as isize,
            blocks: 1 + split as usize,
            id: primitive as u64 + 1,
            tree: if split { Tree::ShortInt } else { Tree::Own(Shape::block(size)) },
            primitive: Some(primitive),
            copies_touch: high == extent,
            gapless: size == extent,
        }
    }

    /// `None` if a byte's offset overflows.
    #[inline(always)]
    pub(crate) fn new(data: Placed, extent: isize, primitive: Option<Primitive>) -> Option<Self> {
        let (size, summary) = (data.shape.size(), data.shape.summary());
        let first = if size == 0 { 0 } else { data.offset };
        let copies_touch = size > 0 && summary.end == extent;
        Some(Self {
            size,
            extent,
            first,
            low: first.checked_add(summary.low)?,
            high: first.checked_add(summary.high)?,
            blocks: summary.blocks,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            tree: Tree::Own(data.shape),
            primitive,
            copies_touch,
            gapless: copies_touch && summary.blocks == 1 && first == 0,
        })
    }

    #[inline]
    pub(crate) fn shape(&self) -> &Shape {
        match &self.tree {
            Tree::Own(shape) => shape,
            Tree::ShortInt => &SHORT_INT,
        }
    }

    /// The offset from which the shape's own offsets count.
    #[inline]
    pub(crate) fn first(&self) -> isize {
        self.first
    }

    /// The bytes that one copy touches.
    #[inline]
    pub(crate) fn true_bounds(&self) -> Range<isize> {
        self.low..self.high
    }

    #[inline]
    pub(crate) fn view(&self, count: usize) -> View<'_> {
        self.shape().repeated(count, self.extent)
    }

    /// Bytes of data in one copy.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Bytes from one copy to the next.
    #[inline]
    pub fn extent(&self) -> isize {
        self.extent
    }

    /// The primitive of all the elements, if they have only one.
    #[inline]
    pub fn primitive(&self) -> Option<Primitive> {
        self.primitive
    }

    /// A nonzero number that only this layout and its clones have in this process.
    #[inline]
    #[doc(hidden)]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Whether any count of copies is the single block `0..count * size`. An empty layout is not.
    #[inline]
    #[doc(hidden)]
    pub fn is_gapless(&self) -> bool {
        self.gapless
    }

    /// Blocks in one copy, after merging those that touch.
    #[inline]
    pub fn max_contig_blocks(&self) -> usize {
        self.blocks
    }

    /// Blocks in `count` copies, after merging those that touch.
    #[inline]
    pub fn blocks(&self, count: usize) -> usize {
        let merged = usize::from(self.copies_touch && count > 0);
        count.saturating_mul(self.blocks - merged).saturating_add(merged)
    }

    /// The mean length of the blocks of `count` copies, or 0 if there are none.
    #[inline]
    pub fn density(&self, count: usize) -> usize {
        count.saturating_mul(self.size).checked_div(self.blocks(count)).unwrap_or(0)
    }

    /// About how many bytes of `count` copies lie in blocks shorter than `threshold`. This shows
    /// what the density hides: one huge block among many tiny ones.
    ///
    /// An irregular layout counts its blocks on the first call; later calls take constant time.
    #[doc(hidden)]
    pub fn bytes_in_blocks_below(&self, count: usize, threshold: usize) -> usize {
        match self.view(count) {
            View::Block(len) if len < threshold => len,
            View::Block(_) => 0,
            _ => count * self.shape().bytes_in_blocks_below(threshold),
        }
    }

    /// From the lowest byte that `count` copies touch to one past the highest; `0..0` if they hold
    /// no data. `None` if an end, the length or `count * size` does not fit in an `isize`.
    #[inline]
    pub fn span(&self, count: usize) -> Option<Range<isize>> {
        let len = isize::try_from(count.checked_mul(self.size)?).ok()?;
        if self.gapless || len == 0 {
            return Some(0..len);
        }
        let last = self.extent.checked_mul(count as isize - 1)?;
        let span = self.low.checked_add(last.min(0))?..self.high.checked_add(last.max(0))?;
        span.end.checked_sub(span.start).and(Some(span))
    }

    /// The offset of the block, if `count` copies are one block. No data is a block at 0.
    #[inline]
    #[doc(hidden)]
    pub fn as_block(&self, count: usize) -> Option<isize> {
        match self.blocks {
            _ if count == 0 => Some(0),
            0 => Some(0),
            1 if count == 1 || self.copies_touch => Some(self.first),
            _ => None,
        }
    }

    /// The most copies in a row in which each byte lies after the one before it: none, one or any number.
    #[doc(hidden)]
    pub fn ascending_copies(&self) -> usize {
        match self.shape().ascends() {
            true if self.extent >= self.high - self.low => usize::MAX,
            ascends => ascends.into(),
        }
    }

    /// The strides of `count` copies, if they are equal blocks on a regular grid.
    #[doc(hidden)]
    pub fn strides(&self, count: usize) -> Option<Strides> {
        let mut dimensions = SmallVec::new();
        let mut view = self.view(count);
        while let View::Repeat { count, stride, inner } = view {
            dimensions.push(Dimension { count, stride });
            view = inner.view();
        }
        let View::Block(block_len) = view else {
            return None;
        };
        dimensions.reverse();
        Some(Strides { offset: self.first, block_len, dimensions })
    }

    /// A layout of which one copy is `range` of the packed stream of `count` copies of this one, at
    /// the same offsets. Its [`encoded_len`](Self::encoded_len) is at most 64 bytes plus 24 for
    /// each of its blocks. If `range` cuts an element, its primitive is `Byte`.
    ///
    /// # Panics
    /// If the copies overflow, or `range` is not within their stream.
    #[doc(hidden)]
    pub fn slice(&self, count: usize, range: Range<usize>) -> Self {
        assert!(
            self.span(count).is_some()
                && range.start <= range.end
                && range.end <= count * self.size,
            "bytes {range:?} are not within {count} copies of a layout of {} bytes",
            self.size
        );
        let primitive = self.primitive.map(|primitive| {
            let whole =
                [range.start, range.end].iter().all(|at| at.is_multiple_of(primitive.size()));
            if whole { primitive } else { Primitive::Byte }
        });
        let layout = |data: Placed| {
            let summary = data.shape.summary();
            Self::new(data, summary.high - summary.low, primitive)
        };
        // A few blocks from deep in a tree take less room as a plain list.
        self.slice_tree(count, range.clone())
            .and_then(layout)
            .filter(|slice| {
                slice.encoded_len() <= slice.blocks.saturating_mul(24).saturating_add(64)
            })
            .or_else(|| self.slice_blocks(count, range).and_then(layout))
            .expect("a part of a valid span is valid")
    }

    fn slice_tree(&self, count: usize, range: Range<usize>) -> Option<Placed> {
        if range.is_empty() {
            return Some(Placed::EMPTY);
        }
        let part = Shape::repeat(count, self.extent, self.shape())?.slice(range)?;
        Some(Placed { offset: self.first + part.offset, ..part })
    }

    fn slice_blocks(&self, count: usize, range: Range<usize>) -> Option<Placed> {
        let mut cursor = Cursor::at(self, count, range.start);
        let mut list = ListBuilder::default();
        while let Some((offset, len)) = cursor.next_block(range.end - cursor.position()) {
            list.push(offset, Shape::block(len))?;
        }
        list.finish()
    }
}

impl PartialEq for Layout {
    fn eq(&self, other: &Self) -> bool {
        (self.first, self.extent, self.primitive) == (other.first, other.extent, other.primitive)
            && self.shape().equals(other.shape())
    }
}

impl Eq for Layout {}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.shape())?;
        if self.first != 0 {
            write!(f, ", from {}", self.first)?;
        }
        write!(f, ", extent {}", self.extent)
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Layout({self}, of {})", self.primitive.map_or("mixed types", Primitive::name))
    }
}

/// Equal blocks on a regular grid, as a GPU's 2-D and 3-D copies take them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Strides {
    /// The offset of the first block.
    pub offset: isize,
    /// The length of every block.
    pub block_len: usize,
    dimensions: SmallVec<[Dimension; 3]>,
}

impl Strides {
    /// The grid's dimensions, the one that runs fastest first. A single block has none.
    pub fn dimensions(&self) -> &[Dimension] {
        &self.dimensions
    }
}

/// One dimension of [`Strides`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimension {
    /// Steps along it: two or more.
    pub count: usize,
    /// Bytes from one step to the next.
    pub stride: isize,
}
