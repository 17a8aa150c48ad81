//! The buffers of a collective that are more than one block. Each carries the promise of a
//! [`ValidBuffer`], for whenever its collective runs.

#![allow(unsafe_code)]

use farside_datatype::{Buffer, Op};

use super::Reduction;
use super::data::{Blocks, Staged};
use crate::comm::Comm;
use crate::error::{Result, ensure};
use crate::memory::{HeldBuffer, ValidBuffer};

/// A block for each of some ranks.
pub struct Parts(Kind);

enum Kind {
    Equal { all: HeldBuffer, each: usize, ranks: u32 },
    Listed(Vec<HeldBuffer>),
}

impl Parts {
    /// Equal blocks for so many `ranks`, which lie one after another from the `first` on.
    ///
    /// # Safety
    /// As for [`HeldBuffer::new`], of them all.
    #[inline(always)]
    pub unsafe fn equal(first: Buffer, ranks: u32) -> Self {
        let count = first.count.saturating_mul(ranks as usize);
        // SAFETY: the condition above.
        let all = unsafe { HeldBuffer::new(Buffer { count, ..first }) };
        Self(Kind::Equal { all, each: first.count, ranks })
    }

    /// Each rank's own block, as in MPI's `v` and `w` forms.
    #[inline]
    pub fn listed(blocks: Vec<HeldBuffer>) -> Self {
        Self(Kind::Listed(blocks))
    }

    #[inline(always)]
    fn ranks(&self) -> u32 {
        match &self.0 {
            Kind::Equal { ranks, .. } => *ranks,
            Kind::Listed(blocks) => blocks.len() as u32,
        }
    }

    /// Refuses them unless there is one for each rank that a member of `comm` sends to.
    #[inline(always)]
    pub(super) fn check(&self, comm: &Comm) -> Result<()> {
        let (blocks, size) = (self.ranks(), comm.peers().len());
        ensure!(blocks == size, Count, "there are {blocks} blocks for {size} ranks");
        Ok(())
    }

    #[inline(always)]
    pub(super) fn as_equal(&self) -> Option<Blocks<'_>> {
        match &self.0 {
            Kind::Equal { all, each, .. } => Some(Blocks { all: all.get(), each: *each }),
            Kind::Listed(_) => None,
        }
    }

    #[inline(always)]
    pub(super) fn one(&self, rank: u32) -> ValidBuffer<'_> {
        match &self.0 {
            Kind::Equal { all, each, .. } => Blocks { all: all.get(), each: *each }.one(rank),
            Kind::Listed(blocks) => blocks[rank as usize].get(),
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = ValidBuffer<'_>> {
        (0..self.ranks()).map(|rank| self.one(rank))
    }

    /// Room for their data, end to end.
    pub(super) fn staging(&self) -> Result<Staged> {
        Staged::new(self.iter().map(ValidBuffer::len))
    }
}

/// One rank's terms of a reduction, an operation that fits them, and the place of the result.
pub struct Terms {
    mine: HeldBuffer,
    /// The base of a buffer like `mine`.
    result: *mut u8,
    op: Reduction,
}

// SAFETY: the promise of `new` holds on any thread.
unsafe impl Send for Terms {}
// SAFETY: a shared reference only reads the fields.
unsafe impl Sync for Terms {}

impl Terms {
    /// `result` is the base of a buffer with the layout of `mine`, and is that of `mine` for a rank that works in place.
    ///
    /// # Safety
    /// As for [`HeldBuffer::new`], of as much of each buffer as the collective uses on this rank.
    #[inline(always)]
    pub unsafe fn new(mine: Buffer, result: *mut u8, op: Reduction) -> Result<Self> {
        op.check(mine.layout)?;
        // SAFETY: the condition above.
        Ok(Self { mine: unsafe { HeldBuffer::new(mine) }, result, op })
    }

    #[inline(always)]
    pub(super) fn in_place(values: ValidBuffer, op: Op) -> Result<Self> {
        // SAFETY: the buffer is valid.
        unsafe { Self::new(values.raw(), values.raw().base, Reduction::Predefined(op)) }
    }

    #[inline(always)]
    pub(super) fn is_in_place(&self) -> bool {
        self.result == self.mine().raw().base && self.mine().len() > 0
    }

    #[inline(always)]
    pub(super) fn mine(&self) -> ValidBuffer<'_> {
        self.mine.get()
    }

    #[inline(always)]
    pub(super) fn result(&self) -> ValidBuffer<'_> {
        // SAFETY: the promise of `new`.
        unsafe { ValidBuffer::new(Buffer { base: self.result, ..self.mine().raw() }) }
    }

    #[inline(always)]
    pub(super) fn op(&self) -> &Reduction {
        &self.op
    }
}

impl Reduction {
    /// Replaces `right` with `left ∘ right`.
    ///
    /// # Safety
    /// The buffers are disjoint and have the same count and layout, which
    /// [`check`](Self::check) has accepted. `left` is readable and `right` writable.
    pub unsafe fn apply(&self, left: Buffer, right: Buffer) {
        // SAFETY: as the caller promises.
        unsafe { self.combine(ValidBuffer::new(left), ValidBuffer::new(right)) }
    }
}
