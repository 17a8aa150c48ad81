//! MPI's datatype constructors.
//!
//! Each constructor puts its result in canonical form at once. So every error comes from a
//! constructor, commit is a clone, and a type keeps nothing of the types that it was built from
//! but the subtrees that it shares with them.

mod array;
mod draft;
mod integer;
mod parse;

pub use array::{Distribution, Order};
use draft::{Bounds, Draft, Sequence};
pub use integer::Integer;
use integer::{same_length, signed, unsigned};

use crate::shape::{Placed, Shape, Summary};
use crate::{Error, Layout, Primitive};

/// A description of data in memory, built as in MPI. It is immutable and cheap to clone.
///
/// A datatype also has a text form, read by [`str::parse`], in which each constructor takes the
/// arguments that it takes here:
///
/// ```
/// # use farside_datatype::Datatype;
/// let record: Datatype = "resized(0, 80, struct([3, 1], [0, 56], [f64, f64]))".parse()?;
/// assert_eq!((record.size(), record.extent()), (32, 80));
/// # Ok::<(), farside_datatype::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Datatype {
    layout: Layout,
    lower_bound: isize,
    /// Whether the bounds come from `resized`.
    marked: bool,
    align: u8,
    nesting: u32,
}

/// A block length and a displacement, as the caller gave them.
type Entry = Result<(usize, isize), Error>;

#[cold]
fn overflow(what: impl FnOnce() -> String) -> Error {
    Error::Overflow { what: what() }
}

fn entry(len: impl Integer, displacement: impl Integer) -> Entry {
    Ok((unsigned("block length", len)?, signed("displacement", displacement)?))
}

impl Datatype {
    /// How deep constructors may be nested.
    pub const MAX_NESTING: usize = 100_000;

    /// One element of a predefined type.
    #[inline]
    pub fn of(primitive: Primitive) -> Self {
        let (layout, align) = (Layout::of(primitive).clone(), primitive.align() as u8);
        Self { layout, lower_bound: 0, marked: false, align, nesting: 0 }
    }

    /// `count` copies of `inner`, one extent apart.
    pub fn contiguous(count: impl Integer, inner: &Self) -> Result<Self, Error> {
        inner.strided(1, unsigned("count", count)?, 0, 0)
    }

    /// `count` blocks of `block_len` copies of `inner`, starting `stride` extents apart.
    #[inline]
    pub fn vector(
        count: impl Integer,
        block_len: impl Integer,
        stride: impl Integer,
        inner: &Self,
    ) -> Result<Self, Error> {
        let (count, block_len) = (unsigned("count", count)?, unsigned("block length", block_len)?);
        inner.strided(count, block_len, signed("stride", stride)?, inner.extent())
    }

    /// As [`vector`](Self::vector), with the stride in bytes.
    #[inline]
    pub fn hvector(
        count: impl Integer,
        block_len: impl Integer,
        stride: impl Integer,
        inner: &Self,
    ) -> Result<Self, Error> {
        let (count, block_len) = (unsigned("count", count)?, unsigned("block length", block_len)?);
        inner.strided(count, block_len, signed("stride", stride)?, 1)
    }

    /// Blocks of copies of `inner`, each with its own length and its own displacement in extents.
    pub fn indexed(
        block_lens: &[impl Integer],
        displacements: &[impl Integer],
        inner: &Self,
    ) -> Result<Self, Error> {
        inner.listed(block_lens, displacements, inner.extent())
    }

    /// As [`indexed`](Self::indexed), with the displacements in bytes.
    pub fn hindexed(
        block_lens: &[impl Integer],
        displacements: &[impl Integer],
        inner: &Self,
    ) -> Result<Self, Error> {
        inner.listed(block_lens, displacements, 1)
    }

    /// As [`indexed`](Self::indexed), with one length for all blocks.
    pub fn indexed_block(
        block_len: impl Integer,
        displacements: &[impl Integer],
        inner: &Self,
    ) -> Result<Self, Error> {
        inner.listed_evenly(unsigned("block length", block_len)?, displacements, inner.extent())
    }

    /// As [`indexed_block`](Self::indexed_block), with the displacements in bytes.
    pub fn hindexed_block(
        block_len: impl Integer,
        displacements: &[impl Integer],
        inner: &Self,
    ) -> Result<Self, Error> {
        inner.listed_evenly(unsigned("block length", block_len)?, displacements, 1)
    }

    /// Blocks that each have their own length, displacement in bytes, and type. Unless one of the
    /// types was resized, the extent is padded to the strictest alignment, as in a C struct.
    pub fn structure(
        block_lens: &[impl Integer],
        displacements: &[impl Integer],
        types: &[Self],
    ) -> Result<Self, Error> {
        same_length(&[
            ("block lengths", block_lens.len()),
            ("displacements", displacements.len()),
            ("types", types.len()),
        ])?;
        Self::from_fields(
            &mut block_lens.iter().zip(displacements).map(|(&len, &at)| entry(len, at)),
            types,
        )
    }

    /// The data of `inner`, with a new lower bound and extent.
    pub fn resized(
        lower_bound: impl Integer,
        extent: impl Integer,
        inner: &Self,
    ) -> Result<Self, Error> {
        let (lower, extent) = (signed("lower bound", lower_bound)?, signed("extent", extent)?);
        inner.derive(inner.draft().resize(lower, extent), || {
            format!("the upper bound {lower} + {extent}")
        })
    }

    /// The same type again.
    pub fn dup(&self) -> Self {
        self.clone()
    }

    /// The canonical layout. Every commit of a type or of its clones has the same [`Layout::id`].
    #[inline]
    pub fn commit(&self) -> Layout {
        self.layout.clone()
    }

    /// What [`commit`](Self::commit) gives a clone of.
    #[doc(hidden)]
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Bytes of data.
    #[inline]
    pub fn size(&self) -> usize {
        self.layout.size()
    }

    /// The offset at which the type begins when it is placed among others.
    #[inline]
    pub fn lower_bound(&self) -> isize {
        self.lower_bound
    }

    /// Bytes from one copy to the next. Only [`resized`](Self::resized) can make it negative.
    #[inline]
    pub fn extent(&self) -> isize {
        self.layout.extent()
    }

    /// The strictest alignment of its elements, to which a struct is padded.
    #[doc(hidden)]
    pub fn alignment(&self) -> usize {
        self.align.into()
    }

    /// The offset of the lowest byte of data, or 0 if there is none.
    #[inline]
    pub fn true_lower_bound(&self) -> isize {
        self.layout.true_bounds().start
    }

    /// Bytes from the lowest byte of data to one past the highest.
    #[inline]
    pub fn true_extent(&self) -> isize {
        self.layout.true_bounds().len() as isize
    }

    #[inline(always)]
    fn draft(&self) -> Draft {
        let (lower, marked) = (self.lower_bound, self.marked);
        let bounds = Bounds { lower, upper: lower + self.extent(), marked };
        Draft {
            data: Placed { offset: self.layout.first(), shape: self.layout.shape().clone() },
            bounds: (marked || self.size() > 0).then_some(bounds),
        }
    }

    /// One block of `len` copies.
    #[inline(always)]
    fn block(&self, len: usize) -> Option<Draft> {
        self.draft().repeat(len, self.extent())
    }

    /// Finishes a type that was built from this one alone. `what` names it if it overflowed.
    fn derive(&self, draft: Option<Draft>, what: impl FnOnce() -> String) -> Result<Self, Error> {
        Self::finish(draft, self.layout.primitive(), self.align, self.nesting, what)
    }

    fn finish(
        draft: Option<Draft>,
        primitive: Option<Primitive>,
        align: u8,
        inner_nesting: u32,
        what: impl FnOnce() -> String,
    ) -> Result<Self, Error> {
        if inner_nesting as usize == Self::MAX_NESTING {
            return Err(Error::TooDeep);
        }
        if let Some(Draft { data, bounds }) = draft
            && let Bounds { lower, upper, marked } = bounds.unwrap_or_default()
            && let Some(extent) = upper.checked_sub(lower)
            && let Some(layout) = Layout::new(data, extent, primitive)
        {
            return Ok(Self {
                layout,
                lower_bound: lower,
                marked,
                align,
                nesting: inner_nesting + 1,
            });
        }
        Err(overflow(what))
    }

    #[inline(always)]
    fn strided(
        &self,
        count: usize,
        block_len: usize,
        stride: isize,
        unit: isize,
    ) -> Result<Self, Error> {
        match self.strided_primitive(count, block_len, stride, unit) {
            Some(vector) => Ok(vector),
            None => self.strided_any(count, block_len, stride, unit),
        }
    }

    /// A short cut for the types that array libraries build for every transfer. The bounds of a
    /// vector of gapless primitives are those of its data.
    #[inline(always)]
    fn strided_primitive(
        &self,
        count: usize,
        block_len: usize,
        stride: isize,
        unit: isize,
    ) -> Option<Self> {
        if self.nesting > 0 || !self.layout.is_gapless() {
            return None;
        }
        let block =
            Shape::block(isize::try_from(block_len.checked_mul(self.size())?).ok()? as usize);
        let shape = Shape::repeat(count, stride.checked_mul(unit)?, &block)?;
        let Summary { low, high, .. } = shape.summary();
        let layout = Layout::new(Placed { offset: 0, shape }, high - low, self.layout.primitive())?;
        Some(Self { layout, lower_bound: low, marked: false, align: self.align, nesting: 1 })
    }

    fn strided_any(
        &self,
        count: usize,
        block_len: usize,
        stride: isize,
        unit: isize,
    ) -> Result<Self, Error> {
        let bytes = if count > 1 { stride.checked_mul(unit) } else { Some(0) };
        self.derive(bytes.and_then(|bytes| self.block(block_len)?.repeat(count, bytes)), || {
            let (size, extent) = (self.size(), self.extent());
            format!(
                "a type of {count} x {block_len} copies of {size} bytes with extent {extent}, at a \
                 stride of {stride} x {unit} bytes,"
            )
        })
    }

    fn listed(
        &self,
        lens: &[impl Integer],
        displacements: &[impl Integer],
        unit: isize,
    ) -> Result<Self, Error> {
        same_length(&[("block lengths", lens.len()), ("displacements", displacements.len())])?;
        self.scattered(&mut lens.iter().zip(displacements).map(|(&len, &at)| entry(len, at)), unit)
    }

    fn listed_evenly(
        &self,
        len: usize,
        displacements: &[impl Integer],
        unit: isize,
    ) -> Result<Self, Error> {
        self.scattered(&mut displacements.iter().map(|&at| entry(len, at)), unit)
    }

    fn scattered(
        &self,
        entries: &mut dyn ExactSizeIterator<Item = Entry>,
        unit: isize,
    ) -> Result<Self, Error> {
        let count = entries.len();
        let mut sequence = Sequence::with_capacity(count);
        // Neighbours of one length share their subtree.
        let (mut block_len, mut block) = (1, self.block(1));
        for entry in entries {
            let (len, at) = entry?;
            if len == 0 {
                continue;
            }
            if len != block_len {
                (block_len, block) = (len, self.block(len));
            }
            at.checked_mul(unit)
                .and_then(|bytes| sequence.push(block.as_ref()?, bytes))
                .ok_or_else(|| {
                    overflow(|| format!("a block of {len} copies at {at} x {unit} bytes"))
                })?;
        }
        self.derive(sequence.finish(), || format!("the size or extent of {count} indexed blocks"))
    }

    fn from_fields(
        entries: &mut dyn Iterator<Item = Entry>,
        types: &[Self],
    ) -> Result<Self, Error> {
        let mut sequence = Sequence::with_capacity(types.len());
        let (mut primitive, mut align) =
            (types.first().and_then(|first| first.layout.primitive()), 0);
        for (entry, field) in entries.zip(types) {
            let (len, at) = entry?;
            if len > 0 && field.size() > 0 {
                let agrees = align == 0 || primitive == field.layout.primitive();
                primitive = field.layout.primitive().filter(|_| agrees);
                align = align.max(field.align);
            }
            field
                .block(len)
                .and_then(|block| sequence.push(&block, at))
                .ok_or_else(|| overflow(|| format!("a field of {len} copies at byte {at}")))?;
        }
        let align = align.max(1);
        let draft = sequence.finish().and_then(|draft| draft.pad(align.into()));
        let nesting = types.iter().map(|field| field.nesting).max().unwrap_or(0);
        let what = || format!("the size or extent of a struct of {} fields", types.len());
        Self::finish(draft, primitive, align, nesting, what)
    }
}

impl From<Primitive> for Datatype {
    fn from(primitive: Primitive) -> Self {
        Self::of(primitive)
    }
}
