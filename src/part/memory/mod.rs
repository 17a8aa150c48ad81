//! Applies operations to the memory of a part.
//!
//! Neighbours and the target's own handlers update a part with the same code under the same
//! locks. That is what makes all accumulates on a window atomic with respect to each other.
#![allow(unsafe_code)]

use std::ops::Range;

use farside_datatype::{Buffer, Op, Primitive, prefetch};
use farside_fabric::shm::directory::{Reach, Visit};

use super::{Control, Extent, Place, Reduction, Regions, SmallOp, Transfer, Verb};
use crate::memory::{HeldBuffer, HostBlock, Residence, ValidBuffer};

mod blocks;

pub use blocks::{AttachedBlocks, Blocks};

/// The most bytes that are reduced in one hold of the stripes.
const TURN: usize = 64 << 10;
/// The bytes of the largest element that can be compared and swapped.
pub const MAX_SWAPPED: usize = 16;
/// The most bytes that are copied without a call.
pub const INLINE_LIMIT: usize = 32;

/// An operation whose sides are each one block, with the promise that its buffers are valid.
#[derive(Clone, Copy)]
pub struct BlockOp {
    verb: Verb,
    source: *const u8,
    sink: *mut u8,
    displacement: isize,
    len: usize,
}

impl BlockOp {
    /// `verb` on the `len` bytes at `displacement` of a target.
    ///
    /// # Safety
    /// `source` has the bytes that the verb sends and `sink` those that it fetches, until the
    /// operation is locally complete. The `len` of an atomic verb is that of whole elements.
    #[inline(always)]
    pub unsafe fn new(
        verb: Verb,
        source: *const u8,
        sink: *mut u8,
        displacement: isize,
        len: usize,
    ) -> Self {
        Self { verb, source, sink, displacement, len }
    }

    /// What it does.
    #[inline(always)]
    pub fn verb(&self) -> Verb {
        self.verb
    }

    /// The bytes of the target that it reads or writes.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.len
    }

    /// The same operation, if it has from 1 to `most` bytes and its buffers are on the host.
    #[inline(always)]
    pub(crate) fn small(self, most: usize, residence: Residence) -> Option<SmallOp> {
        let Self { verb, displacement, len, .. } = self;
        if len.wrapping_sub(1) >= most {
            return None;
        }
        let ends =
            [(self.source.cast_mut(), verb.bytes_sent(len)), (self.sink, verb.bytes_fetched(len))];
        // SAFETY: `new` vouches for both.
        let block = |(base, len)| unsafe { HostBlock::new(base, len, residence) };
        Some(SmallOp { verb, source: block(ends[0])?, sink: block(ends[1])?, displacement, len })
    }
}

/// The memory and the control block of one rank of a window.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    base: *mut u8,
    extent: Extent,
    control: Control,
    residence: Residence,
}

// SAFETY: the memory is shared by design, and `new` vouches for it on any thread.
unsafe impl Send for Part {}
// SAFETY: as above.
unsafe impl Sync for Part {}

impl Part {
    /// A dynamic window has a null `base` and no size, and its offsets are addresses.
    ///
    /// # Safety
    /// While operations are applied to any copy of the result, the bytes of `extent` from `base`
    /// are valid. So are those of any [`Regions`] that it is given.
    pub unsafe fn new(
        base: *mut u8,
        extent: Extent,
        control: Control,
        residence: Residence,
    ) -> Self {
        Self { base, extent, control, residence }
    }

    #[inline(always)]
    pub fn base(&self) -> *mut u8 {
        self.base
    }

    #[inline(always)]
    pub fn extent(&self) -> Extent {
        self.extent
    }

    #[inline(always)]
    pub fn control(&self) -> &Control {
        &self.control
    }

    /// Whether only a GPU's driver can move its bytes.
    #[inline(always)]
    pub fn needs_driver(&self) -> bool {
        self.residence.needs_driver()
    }

    /// The memory at `place`, if that is in bounds, or on a dynamic window `attached`.
    #[inline]
    pub fn site<'a>(&self, place: Place<'a>, attached: Option<&Regions>) -> Option<Site<'a>> {
        let residence = match attached {
            Some(regions) => regions.cover(place).then(|| regions.residence())?,
            None => self.extent.holds(place).then_some(self.residence)?,
        };
        let buffer =
            Buffer::new(self.base.wrapping_offset(place.offset), place.count, place.layout);
        // SAFETY: the place has been checked, and `new` vouches for the memory.
        let memory = unsafe { ValidBuffer::new(buffer) }.residing(residence);
        Some(Site { part: *self, offset: place.offset, memory })
    }

    /// The part with every address in bounds, `shift` bytes higher. Its offsets, and so its stripes, are
    /// the owner's addresses in every process.
    ///
    /// # Safety
    /// Operations are applied to it only where that memory is valid.
    #[inline(always)]
    unsafe fn unbounded(&self, shift: usize, residence: Residence) -> Self {
        let base = self.base.wrapping_add(shift);
        Self { base, extent: Extent::ADDRESSES, control: self.control, residence }
    }

    /// The memory at `place` of a dynamic window, if `visit` maps all its blocks, which are at least one.
    pub fn visited_site<'a>(
        &self,
        visit: &'a mut Visit<'_>,
        place: Place<'a>,
    ) -> Result<Site<'a>, Reach> {
        let span = place.span().filter(|span| span.start >= 0).ok_or(Reach::Unknown)?;
        let reach = visit.reach_in_one(span.start as usize..span.end as usize).or_else(|| {
            let mut reaches = place.blocks(usize::MAX).map(|block| visit.reach(block));
            let first = reaches.next()?;
            reaches.try_fold(first, |all, it| Some(all.and(it)).filter(|&it| it != Reach::Unknown))
        });
        let Some(Reach::Mapped(shift)) = reach else { return Err(reach.unwrap_or(Reach::Unknown)) };
        // SAFETY: the blocks are mapped there until the visit ends, and the site borrows that.
        unsafe { self.unbounded(shift, Residence::Host) }.site(place, None).ok_or(Reach::Unknown)
    }

    /// As [`apply_block`](Self::apply_block) on a dynamic window, if `visit` maps the block.
    #[inline(always)]
    pub fn apply_visited(
        &self,
        visit: &mut Visit<'_>,
        op: BlockOp,
        residence: Residence,
    ) -> Result<(), Reach> {
        let start = Extent::ADDRESSES.block(op.displacement, op.len).filter(|_| op.len > 0);
        let reach = start.map_or(Reach::Unknown, |start| visit.reach(start..start + op.len));
        let Reach::Mapped(shift) = reach else { return Err(reach) };
        // SAFETY: the block is mapped there until the visit ends.
        let part = unsafe { self.unbounded(shift, Residence::Host) };
        part.apply_block::<false>(op, residence).then_some(()).ok_or(Reach::Unknown)
    }

    /// The `blocks` of a dynamic window with their `payload`, if they are all `attached`.
    pub fn attached_blocks<'a>(
        &self,
        attached: &Regions,
        blocks: Blocks,
        payload: &'a [u8],
    ) -> Option<AttachedBlocks<'a>> {
        attached.cover_blocks(blocks.each(payload).map(|(offset, _)| offset), blocks.len).then(
            || {
                // SAFETY: the result applies only these blocks, and `new` vouches for what is attached.
                let part = unsafe { self.unbounded(0, attached.residence()) };
                AttachedBlocks { part, blocks, payload: payload.into() }
            },
        )
    }

    /// Applies `op`, whose buffers have `residence`, if it is in bounds and needs one hold of the
    /// stripes at most. Returns whether it did.
    ///
    /// A `LEAF` call calls nothing, so that its caller needs no stack frame. It has at most
    /// [`INLINE_LIMIT`] bytes on the host, and of the atomic verbs it takes only common sums.
    #[inline(always)]
    pub fn apply_block<const LEAF: bool>(&self, op: BlockOp, residence: Residence) -> bool {
        let BlockOp { verb, source, sink, displacement, len } = op;
        let Some(offset) = self.extent.block(displacement, len).filter(|_| len > 0) else {
            return false;
        };
        let residence = if LEAF { Residence::Host } else { residence.and(self.residence) };
        // SAFETY: the block is in bounds, and `op` vouches for its buffers.
        unsafe {
            match verb {
                Verb::Accumulate(how) if LEAF => return self.try_add(offset, len, how, source),
                _ if verb.is_atomic() && (LEAF || len > TURN) => return false,
                _ => self.apply_at(verb, offset, len, source, sink, residence),
            }
        }
        true
    }

    /// Applies `verb` to blocks of `len` bytes: to the one at `offset`, for which it sends the first
    /// bytes of `payload`, and to those whose offsets and bytes follow. What they fetch fills `reply`.
    /// Returns false, and stops, at one that does not fit.
    #[inline(always)]
    pub fn apply_blocks(
        &self,
        verb: Verb,
        len: usize,
        offset: isize,
        payload: &[u8],
        reply: &mut [u8],
    ) -> bool {
        // The commonest blocks get loops of their own.
        match (verb, len) {
            (Verb::Put, 8) => self.apply_each(Verb::Put, 8, offset, payload, reply),
            (Verb::Get, 8) => self.apply_each(Verb::Get, 8, offset, payload, reply),
            (Verb::Accumulate(how), _) if suits(verb, &(0..len)) => {
                Blocks { verb, len, offset }
                    .each(payload)
                    .for_each(|(offset, _)| prefetch(self.base.wrapping_offset(offset), 1));
                self.apply_each(Verb::Accumulate(how), len, offset, payload, reply)
            }
            _ => suits(verb, &(0..len)) && self.apply_each(verb, len, offset, payload, reply),
        }
    }

    #[inline(always)]
    fn apply_each(
        self,
        verb: Verb,
        len: usize,
        mut offset: isize,
        mut payload: &[u8],
        mut reply: &mut [u8],
    ) -> bool {
        while let Some(sent) = payload.split_off(..verb.bytes_sent(len))
            && let Some(fetched) = reply.split_off_mut(..verb.bytes_fetched(len))
            && self.extent.contains(offset, len)
        {
            // SAFETY: the block is in bounds and suits the verb, and both slices have the verb's lengths.
            unsafe {
                self.apply_at(
                    verb,
                    offset as usize,
                    len,
                    sent.as_ptr(),
                    fetched.as_mut_ptr(),
                    self.residence,
                )
            };
            let Some((next, rest)) = payload.split_first_chunk() else { return payload.is_empty() };
            (offset, payload) = (isize::from_ne_bytes(*next), rest);
        }
        false
    }

    /// # Safety
    /// The `len` bytes at `offset` are in bounds and [suit](suits) the verb. `source` has the bytes
    /// that the verb sends, and `sink` those that it fetches.
    #[inline(always)]
    unsafe fn apply_at(
        &self,
        verb: Verb,
        offset: usize,
        len: usize,
        source: *const u8,
        sink: *mut u8,
        residence: Residence,
    ) {
        let target = self.base.wrapping_add(offset);
        let _held = verb.is_atomic().then(|| self.control.stripes().hold(offset..offset + len));
        // SAFETY: as the caller promises.
        unsafe {
            match verb {
                Verb::Put => residence.copy_bytes(target, source, len),
                Verb::Get => residence.copy_bytes(sink, target, len),
                Verb::Accumulate(how) => {
                    residence.reduce_block(how.op, how.primitive, target, source, len)
                }
                Verb::GetAccumulate(how) => {
                    residence.copy_bytes(sink, target, len);
                    if how.op != Op::NoOp {
                        residence.reduce_block(how.op, how.primitive, target, source, len);
                    }
                }
                Verb::CompareSwap => {
                    let [old, expected] = &mut [[0; MAX_SWAPPED]; 2];
                    residence.copy_bytes(old[..len].as_mut_ptr(), target, len);
                    residence.copy_bytes(expected.as_mut_ptr(), source.add(len), len);
                    if old == expected {
                        residence.copy_bytes(target, source, len);
                    }
                    residence.copy_bytes(sink, old.as_ptr(), len);
                }
                Verb::Check => {}
            }
        }
    }

    /// Adds one common number if its stripe is free, and returns whether it did.
    ///
    /// # Safety
    /// The `len` bytes at `offset` are in bounds, `source` has as many, and both are on the host.
    #[inline(always)]
    unsafe fn try_add(&self, offset: usize, len: usize, how: Reduction, source: *const u8) -> bool {
        use Primitive::{F32, F64, I32, I64, U32, U64};
        #[inline(always)]
        unsafe fn add<T>(to: *mut u8, from: *const u8, sum: impl FnOnce(T, T) -> T) {
            let (to, from) = (to.cast::<T>(), from.cast::<T>());
            // SAFETY: the caller has checked that both have the size of a `T`.
            unsafe { to.write_unaligned(sum(to.read_unaligned(), from.read_unaligned())) }
        }
        let target = self.base.wrapping_add(offset);
        // Taking the stripe holds back every later load, so a miss would not overlap the last sum's.
        prefetch(target, 1);
        let Some(_held) = self.control.stripes().try_hold(offset..offset + len) else {
            return false;
        };
        // SAFETY: as the caller promises, and `len` is the size of the number.
        unsafe {
            match (how.op, how.primitive, len) {
                (Op::Sum, F64, 8) => add(target, source, |a: f64, b| a + b),
                (Op::Sum, I64 | U64, 8) => add(target, source, u64::wrapping_add),
                (Op::Sum, F32, 4) => add(target, source, |a: f32, b| a + b),
                (Op::Sum, I32 | U32, 4) => add(target, source, u32::wrapping_add),
                _ => return false,
            }
        }
        true
    }
}

/// Whether `verb` can be applied to the packed bytes `range`: they are whole elements, and not none.
#[inline(always)]
fn suits(verb: Verb, range: &Range<usize>) -> bool {
    let size = verb.element_size();
    // The comparisons spare most calls a division.
    let whole =
        |bytes: usize| size == 1 || bytes == 0 || bytes == size || bytes.is_multiple_of(size);
    !range.is_empty()
        && whole(range.start)
        && whole(range.len())
        && (verb != Verb::CompareSwap || range.len() <= MAX_SWAPPED)
}

/// Memory of a part that is known to be in bounds.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    part: Part,
    offset: isize,
    memory: ValidBuffer<'a>,
}

impl<'a> Site<'a> {
    pub fn memory(&self) -> ValidBuffer<'a> {
        self.memory
    }

    /// Whether [`apply_packed`](Self::apply_packed) takes `verb` on the packed bytes `range`.
    pub fn admits(&self, verb: Verb, range: &Range<usize>) -> bool {
        let Buffer { count, layout, .. } = self.memory.raw();
        suits(verb, range)
            && Some(range.end) <= count.checked_mul(layout.size())
            && (verb != Verb::CompareSwap || layout.is_gapless())
    }

    /// Moves the packed bytes `range` of a put or a get, whose place this is.
    #[inline]
    pub fn copy(&self, transfer: &Transfer<'_>, range: Range<usize>) {
        match transfer.verb {
            Verb::Get => transfer.sink.copy_from(self.memory, range),
            _ => self.memory.copy_from(transfer.source, range),
        }
    }

    /// Applies the whole of `transfer`, whose place this is.
    pub fn apply(&self, transfer: &Transfer<'_>) {
        let Transfer { verb, source, sink, len, .. } = *transfer;
        match verb {
            Verb::Put | Verb::Get => self.copy(transfer, 0..len),
            Verb::Accumulate(how) | Verb::GetAccumulate(how) => {
                let turn = TURN - TURN % how.primitive.size();
                for range in (0..len).step_by(turn).map(|start| start..len.min(start + turn)) {
                    let _held = self.part.control.stripes().hold(self.cover(&range));
                    if verb.fetches() {
                        sink.copy_from(self.memory, range.clone());
                    }
                    if how.op != Op::NoOp {
                        self.memory.reduce_from(how.op, how.primitive, source, range);
                    }
                }
            }
            Verb::CompareSwap => {
                let (mut operands, mut old) = ([0; 2 * MAX_SWAPPED], [0; MAX_SWAPPED]);
                source.read(0, &mut operands[..2 * len]);
                self.apply_packed(verb, 0..len, &operands[..2 * len], &mut old[..len]);
                sink.write(0, &old[..len]);
            }
            Verb::Check => {}
        }
    }

    /// Applies `verb` to the packed bytes `range`, with the bytes that it sends and room for those
    /// that it fetches.
    #[inline]
    pub fn apply_packed(&self, verb: Verb, range: Range<usize>, sent: &[u8], fetched: &mut [u8]) {
        let (start, len, memory) = (range.start, range.len(), self.memory);
        assert!(self.admits(verb, &range));
        assert!(sent.len() == verb.bytes_sent(len) && fetched.len() == verb.bytes_fetched(len));
        match verb {
            Verb::Put => memory.write(start, sent),
            Verb::Get => memory.read(start, fetched),
            Verb::Accumulate(how) | Verb::GetAccumulate(how) => {
                let _held = self.part.control.stripes().hold(self.cover(&range));
                memory.read(start, fetched);
                if !sent.is_empty() {
                    // SAFETY: the memory has these whole elements, and `sent` as many.
                    unsafe {
                        memory.residence().reduce_packed(
                            how.op,
                            how.primitive,
                            memory.raw(),
                            start,
                            sent.as_ptr(),
                            len,
                        )
                    };
                }
            }
            // SAFETY: the memory has no gaps and has this element, and the slices have been measured.
            Verb::CompareSwap => unsafe {
                let (offset, sink) = (self.offset as usize + start, fetched.as_mut_ptr());
                self.part.apply_at(verb, offset, len, sent.as_ptr(), sink, memory.residence());
            },
            Verb::Check => {}
        }
    }

    /// Offsets of the part that cover the packed bytes `range`.
    fn cover(&self, range: &Range<usize>) -> Range<usize> {
        let Buffer { count, layout, .. } = self.memory.raw();
        let at = |offset: isize| self.offset.wrapping_add(offset) as usize;
        match (layout.as_block(count), layout.span(count)) {
            (Some(first), _) => at(first) + range.start..at(first) + range.end,
            (None, Some(span)) => at(span.start)..at(span.end),
            (None, None) => 0..usize::MAX,
        }
    }

    /// Makes `work` on this site a closure that owns all that it needs.
    pub fn later<T, F>(self, work: F) -> impl FnOnce() -> T + Send + use<T, F>
    where
        F: FnOnce(Site<'_>) -> T + Send,
    {
        let (Self { part, offset, .. }, held): (_, HeldBuffer) = (self, self.memory.hold());
        move || work(Site { part, offset, memory: held.get() })
    }
}
