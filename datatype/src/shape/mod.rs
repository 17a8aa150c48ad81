//! The canonical tree of blocks behind a layout.
//!
//! Offsets in a shape count from the first byte of its packed stream, so shapes that differ only by
//! a shift are equal. Every node has two or more children, none of them empty, and has more than
//! one block. Its size and the distance between any two of its bytes fit in an `isize`. The three
//! constructors here are the only makers of nodes, and return `None` rather than break these rules.

mod ascent;
mod balance;
mod census;
mod display;
mod equality;
mod list;
mod slice;
mod spelling;

use std::sync::{Arc, OnceLock};

pub(crate) use list::ListBuilder;
pub use spelling::Spelling;

/// The deepest tree allowed, which bounds every recursion in this crate. Above the lowest few
/// levels, [`balance`] makes every second one at least double the size, so no datatype gets here.
pub(crate) const MAX_DEPTH: usize = 2 * isize::BITS as usize + balance::DEEP;

/// Trees up to this weight are cheap enough to compare on every transfer.
const LIGHT: usize = 64;

/// One block, or a tree of them.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Shape {
    size: usize,
    node: Option<Arc<Node>>,
}

/// A shape with the offset of its first byte.
#[derive(Clone)]
pub(crate) struct Placed {
    pub offset: isize,
    pub shape: Shape,
}

pub(crate) struct Node {
    kind: Kind,
    summary: Summary,
    pub encoded_len: OnceLock<usize>,
    census: OnceLock<Box<[census::Class]>>,
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind
    }
}

impl Eq for Node {}

#[derive(PartialEq, Eq)]
enum Kind {
    Repeat { count: usize, stride: isize, inner: Shape },
    Indexed { offsets: Box<[isize]>, inner: Shape },
    List(Box<[Part]>),
}

/// One child of a list.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Part {
    pub offset: isize,
    /// Where it begins in the list's packed stream.
    pub start: usize,
    pub shape: Shape,
}

/// The top level of a shape, borrowed. The copies of a layout have a view too, with no allocation.
#[derive(Clone, Copy)]
pub(crate) enum View<'a> {
    /// So many adjacent bytes.
    Block(usize),
    /// Copies of one shape at a fixed stride.
    Repeat { count: usize, stride: isize, inner: &'a Shape },
    /// Copies of one shape at irregular offsets.
    Indexed { offsets: &'a [isize], inner: &'a Shape },
    /// Different shapes at irregular offsets.
    List(&'a [Part]),
}

/// What is known about a shape without walking it.
#[derive(Clone, Copy)]
pub(crate) struct Summary {
    /// Blocks, after merging those that touch.
    pub blocks: usize,
    /// The offset of the lowest byte.
    pub low: isize,
    /// One past the highest byte.
    pub high: isize,
    /// One past the last byte of the stream: what starts here touches the last block.
    pub end: isize,
    /// The greatest common divisor of the lengths of the leaves.
    pub grain: usize,
    pub depth: usize,
    /// Children in the whole tree, counting a shared subtree each time that it is listed.
    weight: usize,
}

impl Summary {
    pub const fn of_block(len: usize) -> Self {
        let (blocks, end) = ((len > 0) as usize, len as isize);
        Self { blocks, low: 0, high: end, end, grain: len, depth: 0, weight: 0 }
    }

    /// Accounts for a child that follows at `offset`.
    #[inline(always)]
    fn append(&mut self, offset: isize, next: &Self) -> Option<()> {
        self.blocks = self.blocks.checked_add(next.blocks - usize::from(self.end == offset))?;
        self.low = self.low.min(offset.checked_add(next.low)?);
        self.high = self.high.max(offset.checked_add(next.high)?);
        self.end = offset + next.end;
        self.grain = gcd(self.grain, next.grain);
        self.depth = self.depth.max(next.depth);
        Some(())
    }
}

#[inline]
fn gcd(mut a: usize, mut b: usize) -> usize {
    // A running divisor soon settles on a power of two, and then needs no more divisions.
    if a.is_power_of_two() && b & (a - 1) == 0 {
        return a;
    }
    while a != 0 && a != b {
        (a, b) = (b % a, a);
    }
    b
}

impl Placed {
    pub const EMPTY: Self = Self { offset: 0, shape: Shape::block(0) };
}

impl Shape {
    /// `len` must fit in an `isize`.
    pub const fn block(len: usize) -> Self {
        Self { size: len, node: None }
    }

    /// `count` copies of `inner`, `stride` bytes apart.
    #[inline(always)]
    pub fn repeat(count: usize, stride: isize, inner: &Self) -> Option<Self> {
        let size = isize::try_from(count.checked_mul(inner.size)?).ok()? as usize;
        if size == 0 {
            return Some(Self::block(0));
        }
        match inner.repeated(count, stride) {
            View::Block(len) => Some(Self::block(len)),
            _ if count == 1 => Some(inner.clone()),
            View::Repeat { count, stride, inner } => Self::repeat_node(size, count, stride, inner),
            View::Indexed { .. } | View::List(_) => unreachable!("copies are a block or a repeat"),
        }
    }

    #[inline(always)]
    fn repeat_node(size: usize, count: usize, stride: isize, inner: &Self) -> Option<Self> {
        let one = inner.summary();
        let last = stride.checked_mul(count as isize - 1)?;
        let summary = Summary {
            blocks: count * one.blocks - if one.end == stride { count - 1 } else { 0 },
            low: one.low.checked_add(last.min(0))?,
            high: one.high.checked_add(last.max(0))?,
            end: one.end.checked_add(last)?,
            ..one
        };
        Self::node(size, summary, 1, Kind::Repeat { count, stride, inner: inner.clone() })
    }

    /// Copies of `inner` at `offsets`, which start with 0. No pattern is looked for.
    pub fn indexed(offsets: Vec<isize>, inner: Self) -> Option<Self> {
        if offsets.len() < 2 || offsets[0] != 0 || inner.size == 0 {
            return None;
        }
        let one = inner.summary();
        let mut summary = one;
        for &offset in &offsets[1..] {
            summary.append(offset, &one)?;
        }
        let (size, children) = (offsets.len().checked_mul(inner.size)?, offsets.len());
        Self::node(size, summary, children, Kind::Indexed { offsets: offsets.into(), inner })
    }

    /// `parts` in order, the first at offset 0. No pattern is looked for.
    pub fn list(parts: Vec<Placed>) -> Option<Self> {
        if parts.len() < 2 || parts[0].offset != 0 || parts.iter().any(|p| p.shape.size == 0) {
            return None;
        }
        let mut summary = parts[0].shape.summary();
        let mut size = 0_usize;
        let mut listed = Vec::with_capacity(parts.len());
        for Placed { offset, shape } in parts {
            let start = size;
            size = size.checked_add(shape.size)?;
            if start > 0 {
                let next = shape.summary();
                summary.append(offset, &next)?;
                summary.weight = summary.weight.saturating_add(next.weight);
            }
            listed.push(Part { offset, start, shape });
        }
        Self::node(size, summary, listed.len(), Kind::List(listed.into()))
    }

    #[inline(always)]
    fn node(size: usize, mut summary: Summary, children: usize, kind: Kind) -> Option<Self> {
        isize::try_from(size).ok()?;
        summary.high.checked_sub(summary.low)?;
        if summary.blocks == 1 {
            return Some(Self::block(size));
        }
        summary.depth += 1;
        summary.weight = summary.weight.saturating_add(children);
        if summary.depth > MAX_DEPTH {
            return None;
        }
        let node = Node { kind, summary, encoded_len: OnceLock::new(), census: OnceLock::new() };
        Some(Self { size, node: Some(Arc::new(node)) })
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub fn is_block(&self) -> bool {
        self.node.is_none()
    }

    pub fn root(&self) -> Option<&Node> {
        self.node.as_deref()
    }

    #[inline(always)]
    pub fn summary(&self) -> Summary {
        match &self.node {
            Some(node) => node.summary,
            None => Summary::of_block(self.size),
        }
    }

    #[inline]
    pub fn view(&self) -> View<'_> {
        match self.node.as_ref().map(|node| &node.kind) {
            None => View::Block(self.size),
            Some(&Kind::Repeat { count, stride, ref inner }) => {
                View::Repeat { count, stride, inner }
            }
            Some(Kind::Indexed { offsets, inner }) => View::Indexed { offsets, inner },
            Some(Kind::List(parts)) => View::List(parts),
        }
    }

    /// The view of `count` copies, `stride` bytes apart, whose total size fits in an `isize`.
    #[inline(always)]
    pub fn repeated(&self, count: usize, stride: isize) -> View<'_> {
        match self.view() {
            view if count == 1 => view,
            _ if count == 0 => View::Block(0),
            View::Block(len) if len == 0 || stride == len as isize => View::Block(count * len),
            View::Repeat { count: each, stride: step, inner }
                if step.checked_mul(each as isize) == Some(stride) =>
            {
                View::Repeat { count: count * each, stride: step, inner }
            }
            _ => View::Repeat { count, stride, inner: self },
        }
    }

    /// Equality in bounded time: large trees that were built separately count as different.
    #[inline]
    pub fn is_like(&self, other: &Self) -> bool {
        self.size == other.size
            && match (&self.node, &other.node) {
                (None, None) => true,
                (Some(a), Some(b)) => Arc::ptr_eq(a, b) || (a.summary.weight <= LIGHT && a == b),
                _ => false,
            }
    }
}

impl<'a> View<'a> {
    #[inline]
    pub fn children(self) -> usize {
        match self {
            Self::Block(_) => 0,
            Self::Repeat { count, .. } => count,
            Self::Indexed { offsets, .. } => offsets.len(),
            Self::List(parts) => parts.len(),
        }
    }

    /// A child's offset, its start in the packed stream, and its shape.
    #[inline]
    pub fn child(self, index: usize) -> (isize, usize, &'a Shape) {
        match self {
            Self::Block(_) => unreachable!("a block has no children"),
            Self::Repeat { stride, inner, .. } => {
                (stride.wrapping_mul(index as isize), index * inner.size, inner)
            }
            Self::Indexed { offsets, inner } => (offsets[index], index * inner.size, inner),
            Self::List(parts) => (parts[index].offset, parts[index].start, &parts[index].shape),
        }
    }

    /// The child that holds byte `position` of the packed stream, and the position within it.
    /// The end of the stream is at the start of one child past the last.
    #[inline]
    pub fn locate(self, position: usize) -> (usize, usize) {
        match self {
            _ if position == 0 => (0, 0),
            Self::Block(_) => unreachable!("a block has no children"),
            Self::Repeat { inner, .. } | Self::Indexed { inner, .. } => {
                (position / inner.size, position % inner.size)
            }
            Self::List(parts) => {
                let index = parts.partition_point(|part| part.start + part.shape.size <= position);
                (index, parts.get(index).map_or(0, |part| position - part.start))
            }
        }
    }
}
