//! Parts of buffers, and staging areas.
//!
//! A message matches by its bytes, not by its layout, so a staging area can stand in for any
//! buffer with as much data. The buffers made here borrow nothing: their users keep the memory.

#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::Pod;
use farside_datatype::Buffer;

use crate::error::{Result, ensure, error};

/// The bytes of `values`, to be read.
pub(super) fn of<T: Pod>(values: &[T]) -> Buffer<'static> {
    Buffer::bytes(values.as_ptr().cast_mut().cast(), size_of_val(values))
}

/// The bytes of `values`, to be written.
pub(super) fn of_mut<T: Pod>(values: &mut [T]) -> Buffer<'static> {
    Buffer::bytes(values.as_mut_ptr().cast(), size_of_val(values))
}

/// The bytes of `buffer`, if it has no gaps.
pub(super) fn as_bytes(buffer: Buffer) -> Option<Buffer<'static>> {
    let offset = buffer.layout.as_block(buffer.count)?;
    Some(Buffer::bytes(buffer.base.wrapping_offset(offset), buffer.len()))
}

/// A buffer `like` another, from `base`.
pub(super) fn at(base: *const u8, like: Buffer) -> Buffer {
    Buffer::new(base.cast_mut(), like.count, like.layout)
}

/// The copies `range` of a buffer's layout, which may lie past its count.
pub(super) fn elements(buffer: Buffer, range: Range<usize>) -> Buffer {
    let offset = buffer.layout.extent().wrapping_mul(range.start as isize);
    Buffer::new(buffer.base.wrapping_offset(offset), range.len(), buffer.layout)
}

/// The blocks of `ranks`, in an array of equal blocks that starts with `first`.
pub(super) fn blocks(first: Buffer, ranks: Range<u32>) -> Buffer {
    elements(first, first.count * ranks.start as usize..first.count * ranks.end as usize)
}

/// The items that fall to `shares`, when `count` items are cut evenly into `total` shares.
pub(super) fn share(count: usize, shares: Range<u32>, total: u32) -> Range<usize> {
    let (each, extra) = (count / total as usize, count % total as usize);
    let start = |share: u32| share as usize * each + extra.min(share as usize);
    start(shares.start)..start(shares.end)
}

/// Copies a rank's data to itself, unless it is already there.
///
/// # Safety
/// `to` is writable and `from` readable.
pub(super) unsafe fn copy(to: Buffer, from: Buffer) -> Result<()> {
    ensure!(
        to.len() == from.len(),
        Truncate,
        "a collective has {} bytes from this rank for a block of {}",
        from.len(),
        to.len()
    );
    if !to.is_empty() && (to.base, to.layout.id()) != (from.base, from.layout.id()) {
        // SAFETY: the caller's buffers both have this many bytes.
        unsafe { crate::memory::copy(to, from, 0..to.len()) };
    }
    Ok(())
}

/// Zeroed memory, aligned for any C type. Its buffers stay valid when it moves.
pub(super) struct Scratch {
    memory: Vec<u128>,
    len: usize,
}

impl Scratch {
    /// The most padding that is kept around the data of a buffer with gaps.
    const MARGIN: usize = 1024;

    pub fn new(len: usize) -> Result<Self> {
        let memory = bytemuck::try_zeroed_vec(len.div_ceil(size_of::<u128>()))
            .map_err(|()| error!(NoMemory, "a collective cannot allocate {len} bytes"))?;
        Ok(Self { memory, len })
    }

    /// A buffer with the count and layout of `model`, and the memory that it is in.
    pub fn like(model: Buffer) -> Result<(Buffer, Self)> {
        let Buffer { count, layout, .. } = model;
        let span = layout
            .span(count)
            .ok_or_else(|| error!(Count, "{count} elements do not fit in memory"))?;
        // A C function may assign whole structs, with padding that lies outside the span.
        let margin = layout.extent().unsigned_abs().min(Self::MARGIN);
        let lead = margin.next_multiple_of(16) + span.start.rem_euclid(16) as usize;
        let mut scratch = Self::new(lead + span.len() + margin)?;
        let first = scratch.bytes().base.wrapping_add(lead);
        let base = first.wrapping_offset(span.start.wrapping_neg());
        Ok((Buffer::new(base, count, layout), scratch))
    }

    /// Room for the data of `blocks` end to end, and the offset of each and of the end.
    pub fn for_blocks(blocks: &[Buffer]) -> Result<(Self, Vec<usize>)> {
        let mut offsets = Vec::with_capacity(blocks.len() + 1);
        let mut len = 0;
        for block in blocks {
            offsets.push(len);
            len = block.len().saturating_add(len);
        }
        offsets.push(len);
        Ok((Self::new(len)?, offsets))
    }

    pub fn bytes(&mut self) -> Buffer<'static> {
        Buffer::bytes(self.memory.as_mut_ptr().cast(), self.len)
    }
}
