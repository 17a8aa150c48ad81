//! Turns a list of placed shapes into its canonical form.
//!
//! Blocks that touch are merged, a list that repeats itself becomes a stride, and a list of equal
//! shapes keeps only their offsets. The result depends on the blocks, not on how they were spelled,
//! as far as can be seen without expanding a large child.

use super::balance::balanced_list;
use super::{Placed, Shape, gcd};

/// Children with this many blocks or fewer dissolve into a list of unequal parts, so that a record
/// is one flat list however its fields were grouped.
const FEW_BLOCKS: usize = 8;

/// Up to this length, moving a block costs less than a mispredicted branch on its length.
const SHORT_BLOCK: usize = 64;

#[derive(Default)]
pub(crate) struct ListBuilder {
    pub(super) parts: Vec<Placed>,
}

impl ListBuilder {
    pub fn with_capacity(parts: usize) -> Self {
        Self { parts: Vec::with_capacity(parts) }
    }

    /// Appends `shape` with its first byte at `offset`. `None` means overflow.
    #[inline(always)]
    pub fn push(&mut self, offset: isize, shape: Shape) -> Option<()> {
        match self.parts.last_mut() {
            _ if shape.size == 0 => {}
            Some(last)
                if shape.is_block()
                    && last.shape.is_block()
                    && last.offset.checked_add_unsigned(last.shape.size) == Some(offset) =>
            {
                last.shape.size =
                    (last.shape.size as isize).checked_add_unsigned(shape.size)? as usize;
            }
            _ => self.parts.push(Placed { offset, shape }),
        }
        Some(())
    }

    /// `None` means overflow.
    pub fn finish(mut self) -> Option<Placed> {
        let Some(offset) = self.parts.first().map(|first| first.offset) else {
            return Some(Placed::EMPTY);
        };
        if !all_alike(&self.parts) && self.parts.iter().any(|part| dissolves(&part.shape)) {
            for part in std::mem::take(&mut self.parts) {
                self.dissolve(part.offset, &part.shape)?;
            }
        }
        for part in &mut self.parts {
            part.offset = part.offset.checked_sub(offset)?;
        }
        Some(Placed { offset, shape: fold(self.parts)? })
    }

    fn dissolve(&mut self, offset: isize, shape: &Shape) -> Option<()> {
        if !dissolves(shape) {
            return self.push(offset, shape.clone());
        }
        let view = shape.view();
        (0..view.children()).try_for_each(|index| {
            let (within, _, child) = view.child(index);
            self.dissolve(offset.checked_add(within)?, child)
        })
    }
}

fn dissolves(shape: &Shape) -> bool {
    !shape.is_block() && shape.summary().blocks <= FEW_BLOCKS
}

fn all_alike(parts: &[Placed]) -> bool {
    parts.iter().all(|part| part.shape.is_like(&parts[0].shape))
}

/// The shape of one or more parts, the first of them at offset 0.
fn fold(mut parts: Vec<Placed>) -> Option<Shape> {
    if parts.len() == 1 {
        return parts.pop().map(|only| only.shape);
    }
    if let Some(period) = period(&parts) {
        let (count, stride) = (parts.len() / period, parts[period].offset);
        parts.truncate(period);
        return Shape::repeat(count, stride, &fold(parts)?);
    }
    if all_alike(&parts) {
        return Shape::indexed(
            parts.iter().map(|part| part.offset).collect(),
            parts[0].shape.clone(),
        );
    }
    let Some(grain) = even_grain(&parts) else {
        return balanced_list(parts);
    };
    let pieces = parts.iter().flat_map(|part| {
        (0..part.shape.size).step_by(grain).map(|within| part.offset.checked_add_unsigned(within))
    });
    Shape::indexed(pieces.collect::<Option<_>>()?, Shape::block(grain))
}

/// The length of the shortest prefix whose copies, at a fixed stride, make up the whole list.
fn period(parts: &[Placed]) -> Option<usize> {
    let mut period = 1;
    while period <= parts.len() / 2 {
        if !parts.len().is_multiple_of(period) {
            period += 1;
            continue;
        }
        let stride = parts[period].offset;
        let mismatch = parts.iter().zip(&parts[period..]).position(|(earlier, later)| {
            earlier.offset.checked_add(stride) != Some(later.offset)
                || !earlier.shape.is_like(&later.shape)
        });
        // A period shorter than the stretch that matched would combine with this one into a
        // common divisor (Fine and Wilf), and fail at the same part. Skipping keeps this linear.
        match mismatch {
            Some(matched) => period = matched.max(period + 1),
            None => return Some(period),
        }
    }
    None
}

/// A short length that cuts the blocks into equal pieces, two for each at most on average.
///
/// A choice of particles has a few neighbours, which merge into blocks of random length. Cut up
/// again, they move in a loop with no branch.
fn even_grain(parts: &[Placed]) -> Option<usize> {
    let (mut grain, mut size) = (0, 0_usize);
    for part in parts {
        size = size.checked_add(part.shape.is_block().then_some(part.shape.size)?)?;
        grain = gcd(grain, part.shape.size);
    }
    (grain <= SHORT_BLOCK && size / grain <= 2 * parts.len()).then_some(grain)
}
