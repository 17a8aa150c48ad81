//! Barriers and predefined reductions in shared memory.

use farside_datatype::{Op, Primitive};
use farside_fabric::shm::SLOT;

use super::{Meeting, disagreement, pieces};
use crate::comm::Reduction;
use crate::comm::collective::data::{is_same, share};
use crate::error::Result;
use crate::memory::{HostBlock, ValidBuffer};

/// Up to so many ranks each read every other's post. More form groups, of at least this size.
const GROUP: u32 = 8;
const MOST_GROUPS: u32 = 16;
/// A reduction is done whole, in one step, if no rank then reads more than so many bytes.
const WHOLE: usize = 16 << 10;
/// The label of a rank that has seen two lengths.
const DISAGREED: u64 = u64::MAX;

/// A predefined reduction of every rank's `mine`. Ranks with a `result` get it.
#[derive(Clone, Copy)]
pub(in crate::comm) struct Sum<'a> {
    op: Op,
    primitive: Primitive,
    mine: ValidBuffer<'a>,
    result: Option<ValidBuffer<'a>>,
}

impl<'a> Sum<'a> {
    /// The program's own operations need their layouts, which a slot does not keep.
    #[inline(always)]
    pub fn new(
        op: &Reduction,
        mine: ValidBuffer<'a>,
        result: Option<ValidBuffer<'a>>,
    ) -> Option<Self> {
        let &Reduction::Predefined(op) = op else { return None };
        // Only an empty layout has no primitive.
        let primitive = mine.raw().layout.primitive().unwrap_or(Primitive::Byte);
        Some(Self { op, primitive, mine, result })
    }

    #[inline(always)]
    fn add(&self, to: ValidBuffer<'_>, position: usize, from: HostBlock) {
        if from.len() > 0 {
            to.reduce_block(self.op, self.primitive, position, from);
        }
    }
}

impl Meeting<'_> {
    #[inline(always)]
    pub(in crate::comm) fn barrier(self) -> Result<()> {
        let (nothing, primitive) = (ValidBuffer::empty(), Primitive::Byte);
        self.reduce_whole(
            Sum { op: Op::BitOr, primitive, mine: nothing, result: Some(nothing) },
            true,
        )
    }

    /// Either one rank wants the result, or it is `for_all`, who then get the same bits.
    #[inline(always)]
    pub(in crate::comm) fn reduce(self, sum: Sum<'_>, for_all: bool) -> Result<()> {
        let (size, width) = (self.0.team.size(), self.group_width());
        let posts_read = (width - 1 + ((size - 1) >> width.ilog2())) as usize;
        if sum.mine.len().saturating_mul(posts_read) <= WHOLE {
            self.reduce_whole(sum, for_all)
        } else {
            self.reduce_shares(sum, for_all)
        }
    }

    /// The ranks in a group: a power of two, as the cores that share a cache are.
    #[inline(always)]
    fn group_width(&self) -> u32 {
        match self.0.team.size() {
            ..=GROUP => 1,
            size => size.div_ceil(MOST_GROUPS).next_power_of_two().max(GROUP),
        }
    }

    /// The first rank of each group adds up its group, and then the sums of all groups. It tells its group in
    /// a second step.
    #[inline(always)]
    fn reduce_whole(self, sum: Sum<'_>, for_all: bool) -> Result<()> {
        let (width, Self(mut steps)) = (self.group_width(), self);
        let (rank, size, len) = (steps.team.rank(), steps.team.size(), sum.mine.len());
        let (first, mut label) = (rank & !(width - 1), len as u64);
        let slot = steps.claim(0, len)?;
        sum.mine.pack(0, slot);
        for member in if rank == first { rank + 1..size.min(rank + width) } else { 0..0 } {
            match steps.await_post(member)? == label {
                true if label != DISAGREED => sum.add(slot.into(), 0, steps.posted(member, len)),
                _ => label = DISAGREED,
            }
        }
        steps.post(label);
        let has_second_step = for_all && width > 1;
        if let Some(result) = sum.result.filter(|_| rank == first || !has_second_step) {
            for member in (0..=(size - 1) >> width.ilog2()).map(|group| group * width) {
                match (steps.await_post(member)? == label, steps.posted(member, len)) {
                    (true, _) if label == DISAGREED => {}
                    (true, part) if member == 0 => result.unpack(0, part),
                    (true, part) => sum.add(result, 0, part),
                    (false, _) => label = DISAGREED,
                }
            }
            // A first rank with another length may have posted without waiting for its group.
            if label != DISAGREED {
                steps.note_all_reached(0);
            }
        }
        steps.advance(1);
        if let Some(result) = sum.result.filter(|_| has_second_step) {
            if rank == first {
                result.pack(0, steps.claim(0, len)?);
                steps.post(label);
            } else if steps.await_post(first)? == label {
                result.unpack(0, steps.posted(first, len));
                steps.note_all_reached(1);
            } else {
                label = DISAGREED;
            }
            steps.advance(1);
        }
        if label == DISAGREED { Err(disagreement(len)) } else { Ok(()) }
    }

    /// For each piece, every rank reduces its own share of the elements, and then posts that. So each rank
    /// copies about twice the data and reduces it once, at any number of ranks.
    #[inline(never)]
    fn reduce_shares(self, sum: Sum<'_>, for_all: bool) -> Result<()> {
        let (has_second_step, Self(mut steps)) = (for_all && self.group_width() > 1, self);
        let (team, len, element) = (steps.team, sum.mine.len(), sum.primitive.size());
        // Whole elements, and whole cache lines if that can be.
        let grain = if 64 % element == 0 { 64 } else { element };
        for piece in pieces(len, SLOT - SLOT % grain) {
            let part = |rank: u32| {
                let grains = share(piece.len().div_ceil(grain), rank..rank + 1, team.size());
                piece.len().min(grains.start * grain)..piece.len().min(grains.end * grain)
            };
            let (own, slot) = (part(team.rank()), steps.claim(0, piece.len())?);
            for others in [0..own.start, own.end..piece.len()] {
                sum.mine.pack(piece.start + others.start, slot.slice(others));
            }
            steps.post(len as u64);

            let (reduced, start) = (steps.claim(1, own.len())?, piece.start + own.start);
            match sum.result {
                Some(result) if is_same(result, sum.mine) => {}
                Some(result) => result.copy_from(sum.mine, start..start + own.len()),
                None => sum.mine.pack(start, reduced),
            }
            let (total, position) = sum.result.map_or((reduced.into(), 0), |it| (it, start));
            for member in team.others() {
                if steps.await_post(member)? != len as u64 {
                    // Those that reduce whole may be waiting for this rank's second step.
                    steps.advance(1);
                    if has_second_step {
                        steps.post(DISAGREED);
                        steps.advance(1);
                    }
                    return Err(disagreement(len));
                }
                sum.add(total, position, steps.posted(member, piece.len()).slice(own.clone()));
            }
            steps.note_all_reached(0);
            steps.advance(1);

            if let Some(result) = sum.result.filter(|_| for_all) {
                result.pack(start, reduced);
            }
            steps.post(len as u64);
            if let Some(result) = sum.result {
                for (member, part) in team.others().map(|member| (member, part(member))) {
                    steps.await_post(member)?;
                    result.unpack(piece.start + part.start, steps.posted(member, part.len()));
                }
            }
            steps.advance(1);
        }
        Ok(())
    }
}
