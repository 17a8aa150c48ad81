//! A datatype under construction: its data, and its bounds by MPI's rules.
//!
//! Every method returns `None` on overflow.

use crate::shape::{ListBuilder, Placed, Shape};

/// The lower and upper bound of a type.
#[derive(Clone, Copy, Default)]
pub(super) struct Bounds {
    pub lower: isize,
    pub upper: isize,
    /// Whether `resized` set them. Such bounds hide all others, and are never padded.
    pub marked: bool,
}

impl Bounds {
    /// The bounds of copies that lie from `from` to `to` bytes away.
    #[inline]
    fn spread(self, from: isize, to: isize) -> Option<Self> {
        let (lower, upper) =
            (self.lower.checked_add(from.min(to))?, self.upper.checked_add(from.max(to))?);
        Some(Self { lower, upper, ..self })
    }

    fn union(self, other: Self) -> Self {
        match (self.marked, other.marked) {
            (true, false) => self,
            (false, true) => other,
            _ => Self {
                lower: self.lower.min(other.lower),
                upper: self.upper.max(other.upper),
                ..self
            },
        }
    }
}

#[derive(Clone)]
pub(super) struct Draft {
    pub data: Placed,
    /// `None` if there is neither data nor a marker.
    pub bounds: Option<Bounds>,
}

impl Draft {
    const EMPTY: Self = Self { data: Placed::EMPTY, bounds: None };

    /// `count` copies, `stride` bytes apart. `count` fits in an `isize`.
    #[inline]
    pub fn repeat(self, count: usize, stride: isize) -> Option<Self> {
        match self.bounds {
            _ if count == 1 => Some(self),
            Some(bounds) if count > 0 => Some(Self {
                bounds: Some(bounds.spread(0, stride.checked_mul(count as isize - 1)?)?),
                data: Placed {
                    shape: Shape::repeat(count, stride, &self.data.shape)?,
                    ..self.data
                },
            }),
            _ => Some(Self::EMPTY),
        }
    }

    pub fn shift(mut self, bytes: isize) -> Option<Self> {
        if let Some(bounds) = &mut self.bounds {
            *bounds = bounds.spread(bytes, bytes)?;
            self.data.offset = self.data.offset.checked_add(bytes)?;
        }
        Some(self)
    }

    pub fn resize(self, lower: isize, extent: isize) -> Option<Self> {
        Some(Self {
            bounds: Some(Bounds { lower, upper: lower.checked_add(extent)?, marked: true }),
            ..self
        })
    }

    /// Rounds the extent up to a multiple of `align`, as C does for a struct.
    pub fn pad(mut self, align: usize) -> Option<Self> {
        if let Some(bounds) = self.bounds.as_mut().filter(|bounds| !bounds.marked) {
            let extent = bounds.upper.abs_diff(bounds.lower).checked_next_multiple_of(align)?;
            bounds.upper = bounds.lower.checked_add_unsigned(extent)?;
        }
        Some(self)
    }
}

/// Drafts laid one after another in the packed stream.
pub(super) struct Sequence {
    list: ListBuilder,
    bounds: Option<Bounds>,
}

impl Sequence {
    pub fn with_capacity(parts: usize) -> Self {
        Self { list: ListBuilder::with_capacity(parts), bounds: None }
    }

    /// Appends `part`, shifted by `bytes`.
    #[inline(always)]
    pub fn push(&mut self, part: &Draft, bytes: isize) -> Option<()> {
        let Some(bounds) = &part.bounds else { return Some(()) };
        let bounds = bounds.spread(bytes, bytes)?;
        self.bounds = Some(self.bounds.map_or(bounds, |so_far| so_far.union(bounds)));
        self.list.push(part.data.offset.checked_add(bytes)?, part.data.shape.clone())
    }

    pub fn finish(self) -> Option<Draft> {
        Some(Draft { data: self.list.finish()?, bounds: self.bounds })
    }
}
