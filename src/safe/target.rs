//! The remote side of an operation.

use farside_datatype::{Buffer, Layout};

use crate::window;

/// A place in some rank's part of a window. The pair `(rank, index)` converts into one.
///
/// Without a [layout](Self::layout), it is as many consecutive elements as the operation's local
/// buffer holds. An operation refuses a target that reaches outside the window, and changes nothing.
#[derive(Clone, Copy, Debug)]
pub struct Target<'l> {
    pub(super) rank: u32,
    index: usize,
    shape: Option<(usize, &'l Layout)>,
}

impl Target<'_> {
    /// The elements of `rank` from `index` on. In a dynamic window, `index` is an address in bytes.
    #[inline]
    pub fn new(rank: u32, index: usize) -> Self {
        Self { rank, index, shape: None }
    }

    /// The bytes that `count` copies of `layout` select, with offsets that count from this place.
    #[inline]
    #[must_use]
    pub fn layout(self, count: usize, layout: &Layout) -> Target<'_> {
        Target { rank: self.rank, index: self.index, shape: Some((count, layout)) }
    }
}

impl<'l> Target<'l> {
    /// The target of a put or a get of `local`.
    #[inline]
    pub(super) fn for_bytes(self, local: Buffer) -> window::Target<'l> {
        self.or(local.len(), Layout::bytes())
    }

    /// The target of a reduction with `local`. One of mixed primitives is refused later.
    #[inline]
    pub(super) fn for_elements(self, local: Buffer) -> window::Target<'l> {
        let element = local.layout.primitive().map_or(Layout::bytes(), Layout::of);
        if std::ptr::eq(element, local.layout) {
            return self.or(local.count, element);
        }
        self.or(local.len() / element.size(), element)
    }

    /// `len` elements of `T`, or `len` times what the layout selects.
    pub(super) fn region<T>(self, len: usize) -> window::Target<'l> {
        let once = self.or(size_of::<T>(), Layout::bytes());
        window::Target { count: once.count.saturating_mul(len), ..once }
    }

    #[inline]
    fn or(self, count: usize, layout: &'l Layout) -> window::Target<'l> {
        let (count, layout) = self.shape.unwrap_or((count, layout));
        window::Target { rank: self.rank, displacement: displacement(self.index), count, layout }
    }
}

impl From<(u32, usize)> for Target<'_> {
    #[inline]
    fn from((rank, index): (u32, usize)) -> Self {
        Self::new(rank, index)
    }
}

/// An index too large to be a displacement stays too large for any window, and never wraps.
#[inline]
pub(super) fn displacement(index: usize) -> isize {
    index.try_into().unwrap_or(isize::MAX)
}
