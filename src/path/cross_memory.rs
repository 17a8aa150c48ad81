//! The cross-memory path: the kernel copies between this process and a neighbour.
//!
//! One core cannot keep up with memory while the kernel pins each page. So a neighbour that is only
//! waiting can be asked to [assist] with half of a large copy.
#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use farside_datatype::Cursor;
use farside_fabric::shm::cross_memory::{self, Direction, Failure, MAX_SEGMENTS, Segment};
use smallvec::SmallVec;

use super::LocalTarget;
use crate::memory::HostBlock;
use crate::part::{Part, Place, Regions, SmallOp, Transfer, Verb};
use crate::protocol::{Outcome, Slow};
use crate::wire::{Malformed, OpId};

/// The bytes of one round, which bounds how long a neighbour that assists is kept from its other work.
pub const ROUND: usize = 8 << 20;

/// Bytes that are contiguous both in the window and in the origin's process.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Overlap {
    offset: usize,
    address: usize,
    len: usize,
}

#[inline(always)]
fn segment(address: usize, len: usize) -> Segment {
    Segment { iov_base: std::ptr::with_exposed_provenance_mut(address), iov_len: len }
}

#[inline(always)]
fn direction(verb: Verb) -> Direction {
    if verb == Verb::Put { Direction::Write } else { Direction::Read }
}

/// The segments of `overlaps` in the origin's process, and in the one whose part is at `base`.
fn segments(
    overlaps: &[Overlap],
    base: usize,
) -> (SmallVec<[Segment; 16]>, SmallVec<[Segment; 16]>) {
    overlaps
        .iter()
        .map(|it| (segment(it.address, it.len), segment(base + it.offset, it.len)))
        .unzip()
}

/// Carries out a small put or get that is in bounds at `offset`. Returns whether the kernel could.
///
/// A neighbour that computes is usually reached with cold caches, and then the time goes by the pages
/// of code that are touched. So this shares none with a [`Crossing`].
#[inline(always)]
pub fn copy_block(target: &LocalTarget, op: SmallOp, offset: usize) -> bool {
    let here = if op.verb == Verb::Put { op.source } else { op.sink };
    let (pid, there) = (target.mailbox().pid(), target.placement().address + offset);
    BlockCopy { direction: direction(op.verb), pid, here, there }.run()
}

/// A copy between a block and an address that the neighbour `pid` has exposed.
pub struct BlockCopy {
    pub direction: Direction,
    pub pid: Option<u32>,
    pub here: HostBlock,
    pub there: usize,
}

impl BlockCopy {
    /// Returns whether the kernel could.
    #[inline(always)]
    pub fn run(self) -> bool {
        let Self { direction, pid, here, there } = self;
        let [local, remote] = [here.addresses().start, there].map(|at| [segment(at, here.len())]);
        // SAFETY: the block is valid for its operation, and the neighbour has exposed the other side.
        unsafe { cross_memory::copy(direction, pid, &local, &remote) }.is_ok()
    }
}

/// A put or a get on a neighbour, whose buffer is on the host.
#[derive(Clone, Copy)]
pub struct Crossing<'a> {
    pub target: &'a LocalTarget,
    pub transfer: &'a Transfer<'a>,
}

impl Crossing<'_> {
    pub fn direction(&self) -> Direction {
        direction(self.transfer.verb)
    }

    /// The addresses in the target's process between which it lies.
    pub fn targets_span(&self) -> Range<usize> {
        let Range { start, end } = self.transfer.place.span().unwrap_or_default();
        let address = |offset| self.target.placement().address.wrapping_add_signed(offset);
        address(start)..address(end)
    }

    /// The first overlaps of the packed bytes `range`, as many as one call takes, and their end.
    pub fn overlaps(
        &self,
        Range { mut start, end }: Range<usize>,
    ) -> (SmallVec<[Overlap; 16]>, usize) {
        let (place, mut ours) = (self.transfer.place, self.transfer.local().blocks(start));
        let (mut theirs, mut list) =
            (Cursor::at(place.layout, place.count, start), SmallVec::new());
        while list.len() < MAX_SEGMENTS
            && start < end
            && let Some((offset, most)) = theirs.next_block(end - start)
            && let Some(block) = ours(most)
        {
            let (address, len) = (block.as_ptr().expose_provenance(), block.len());
            list.push(Overlap { offset: (place.offset + offset) as usize, address, len });
            start += len;
            if len < most {
                theirs.seek(start);
            }
        }
        (list, start)
    }

    /// Copies the packed bytes `range`.
    pub fn copy(&self, mut range: Range<usize>) -> Result<(), Failure> {
        while !range.is_empty() {
            let (overlaps, end) = self.overlaps(range.clone());
            let (local, remote) = segments(&overlaps, self.target.placement().address);
            // SAFETY: the local segments lie in a valid buffer, and the others in the neighbour's part.
            unsafe {
                cross_memory::copy(self.direction(), self.target.mailbox().pid(), &local, &remote)
            }?;
            range.start = end;
        }
        Ok(())
    }
}

/// Has the kernel copy the `overlaps` that the neighbour `pid` has sent, in `direction` as it sees it.
///
/// A dynamic window declines what is not `attached`, which may have been when the neighbour asked.
pub fn assist(
    (part, attached): (&Part, Option<&mut Regions>),
    pid: Option<u32>,
    direction: Direction,
    overlaps: &[u8],
    op: OpId,
) -> Result<Slow, Malformed> {
    let overlaps: Vec<Overlap> =
        overlaps.chunks_exact(size_of::<Overlap>()).map(bytemuck::pod_read_unaligned).collect();
    let fits = |it: &Overlap| match &attached {
        Some(regions) => regions.cover(Place::bytes(it.offset, it.len)),
        None => part.extent().contains(it.offset as isize, it.len),
    };
    let all_fit = overlaps.iter().all(fits);
    if overlaps.len() > MAX_SEGMENTS || !(all_fit || attached.is_some()) {
        return Err(Malformed("assistance outside the window"));
    }
    let user = attached.map(Regions::keep_attached);
    let base = part.base().expose_provenance();
    let direction = if direction == Direction::Write { Direction::Read } else { Direction::Write };
    Ok(Slow::new(move || {
        let ((theirs, ours), _user) = (segments(&overlaps, base), user);
        // SAFETY: this side is in bounds, and the origin has asked for its own.
        let copied =
            all_fit && unsafe { cross_memory::copy(direction, pid, &ours, &theirs) }.is_ok();
        Outcome::Reply(op, vec![copied.into()])
    }))
}
