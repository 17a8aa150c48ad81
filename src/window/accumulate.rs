//! The atomic operations: accumulate, get-accumulate, fetch-and-op and compare-and-swap.
#![allow(unsafe_code)]

use farside_datatype::{Buffer, Layout, Op, Primitive};

use super::transfer::{Call, bytes};
use super::{Target, Window};
use crate::Result;
use crate::engine::{Request, Verb};
use crate::error::{ensure, error};
use crate::memory::{self, nothing};
use crate::part::{MAX_SWAPPED, Reduction};

/// The most bytes that the fast path updates in one hold of the stripes.
const SMALL: usize = 4 << 10;

/// How `op` combines the elements of `target`, if every side that has any holds the same kind.
#[inline(always)]
fn reduction(op: Op, target: Target<'_>, sides: &[Buffer<'_>]) -> Result<Reduction> {
    let name = |layout: &Layout| layout.primitive().map_or("mixed types".into(), |p| p.to_string());
    // With no elements, every operation fits.
    if target.count == 0 || target.layout.size() == 0 {
        return Ok(Reduction { op: Op::Replace, primitive: Primitive::Byte });
    }
    let primitive = target.layout.primitive().ok_or_else(|| {
        error!(Type, "an accumulate needs elements of one type, but its target has mixed types")
    })?;
    for side in sides.iter().filter(|side| side.count > 0 && side.layout.size() > 0) {
        ensure!(
            side.layout.primitive() == Some(primitive),
            Type,
            "an accumulate needs elements of one type, but has {} here and {primitive} at the target",
            name(side.layout)
        );
    }
    ensure!(op.fits(primitive), Op, "{op} is not defined for {primitive}");
    Ok(Reduction { op, primitive })
}

#[inline(always)]
fn accumulation(origin: Buffer<'_>, target: Target<'_>, op: Op) -> Result<Reduction> {
    ensure!(op != Op::NoOp, Op, "{op} is only for operations that fetch");
    reduction(op, target, &[origin])
}

impl Window {
    /// Combines each element of `target` with that of `origin`, atomically.
    ///
    /// # Safety
    /// As for [`put`](Self::put).
    #[inline(always)]
    pub unsafe fn accumulate(&self, origin: Buffer<'_>, target: Target<'_>, op: Op) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            if self.try_accumulate(origin, target, op) {
                Ok(())
            } else {
                self.accumulate_in_general(origin, target, op)
            }
        }
    }

    /// Does an [`accumulate`](Self::accumulate) of a small mapped block, or else nothing. Returns which.
    ///
    /// # Safety
    /// As for `accumulate`.
    #[inline(always)]
    unsafe fn try_accumulate(&self, origin: Buffer<'_>, target: Target<'_>, op: Op) -> bool {
        if let Some(primitive) = target.layout.primitive()
            && origin.layout.primitive() == Some(primitive)
            && op != Op::NoOp
            && op.fits(primitive)
            && let Some((near, offset, len)) = self.mapped_block(origin, target, SMALL)
        {
            // SAFETY: the block is in bounds, and the caller vouches for the origin.
            unsafe {
                near.part.update_block(offset, len, Reduction { op, primitive }, origin.base, None)
            };
            return true;
        }
        false
    }

    #[inline(never)]
    unsafe fn accumulate_in_general(
        &self,
        origin: Buffer<'_>,
        target: Target<'_>,
        op: Op,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            self.batch_or_issue(
                Verb::Accumulate(accumulation(origin, target, op)?),
                origin,
                nothing(),
                target,
            )
        }
    }

    /// As [`accumulate`](Self::accumulate), and fetches the old elements of the whole target
    /// into `result`.
    ///
    /// # Safety
    /// `origin` as for [`put`](Self::put), unless `op` is `NoOp`; `result` as for [`get`](Self::get).
    #[inline(never)]
    pub unsafe fn get_accumulate(
        &self,
        origin: Buffer<'_>,
        result: Buffer<'_>,
        target: Target<'_>,
        op: Op,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            let Call { verb, source, .. } =
                self.begin_get_accumulate(origin, result, target, op)?;
            self.batch_or_issue(verb, source, result, target)
        }
    }

    /// Checks a get-accumulate, and returns the call that is left to issue.
    ///
    /// MPI fetches the whole target, though it updates only as many elements as the origin has. So
    /// a shorter origin starts with an atomic read of the target. The call that follows fetches its
    /// elements again as it updates them, and completes last, since atomics keep their order.
    ///
    /// # Safety
    /// As for [`get_accumulate`](Self::get_accumulate).
    #[inline]
    unsafe fn begin_get_accumulate<'a>(
        &self,
        origin: Buffer<'a>,
        result: Buffer<'a>,
        target: Target<'a>,
        op: Op,
    ) -> Result<Call<'a>> {
        let origin = if op == Op::NoOp { nothing() } else { origin };
        let how = reduction(op, target, &[origin, result])?;
        let (sent, described) =
            (bytes(origin.count, origin.layout)?, bytes(target.count, target.layout)?);
        ensure!(
            sent <= described,
            Truncate,
            "get-accumulate to rank {} sends {sent} bytes, but its target describes {described}",
            target.rank
        );
        if sent < described && op != Op::NoOp {
            let read = Verb::GetAccumulate(Reduction { op: Op::NoOp, ..how });
            let read = Call::new(read, nothing(), result, target);
            if sent == 0 {
                return Ok(read);
            }
            // SAFETY: as the caller promises.
            unsafe { self.issue(&read) }?;
        }
        Ok(Call::new(Verb::GetAccumulate(how), origin, result, target))
    }

    /// As [`accumulate`](Self::accumulate), with a request for its local completion.
    ///
    /// # Safety
    /// As for `accumulate`.
    pub unsafe fn raccumulate(
        &self,
        origin: Buffer<'_>,
        target: Target<'_>,
        op: Op,
    ) -> Result<Request> {
        let verb = Verb::Accumulate(accumulation(origin, target, op)?);
        // SAFETY: as the caller promises.
        unsafe { self.issue_with_request(Call::new(verb, origin, nothing(), target)) }
    }

    /// As [`get_accumulate`](Self::get_accumulate), with a request that completes once the target
    /// has been updated.
    ///
    /// # Safety
    /// As for `get_accumulate`.
    pub unsafe fn rget_accumulate(
        &self,
        origin: Buffer<'_>,
        result: Buffer<'_>,
        target: Target<'_>,
        op: Op,
    ) -> Result<Request> {
        // SAFETY: as the caller promises.
        unsafe { self.issue_with_request(self.begin_get_accumulate(origin, result, target, op)?) }
    }

    /// [`get_accumulate`](Self::get_accumulate) on one element. `origin` is read before it returns.
    ///
    /// # Safety
    /// `origin` has an element, unless `op` is `NoOp`; `result` as for [`get`](Self::get).
    #[inline(always)]
    pub unsafe fn fetch_and_op(
        &self,
        origin: *const u8,
        result: *mut u8,
        primitive: Primitive,
        rank: u32,
        displacement: isize,
        op: Op,
    ) -> Result<()> {
        let layout = Layout::of(primitive);
        let (result, target) =
            (Buffer::new(result, 1, layout), Target { rank, displacement, count: 1, layout });
        if op.fits(primitive)
            && origin != result.base
            && let Some((near, offset, len)) = self.mapped_block(result, target, SMALL)
        {
            // SAFETY: the element is in bounds, and the caller vouches for both buffers.
            unsafe {
                near.part.update_block(
                    offset,
                    len,
                    Reduction { op, primitive },
                    origin,
                    Some(result.base),
                )
            };
            return Ok(());
        }
        // SAFETY: as the caller promises. One element is always sent before the call returns.
        unsafe {
            let mut operand = [0_u128; 2];
            let copy = Buffer::new(operand.as_mut_ptr().cast(), 1, layout);
            match (op, layout.is_gapless()) {
                (Op::NoOp, _) => {}
                (_, true) => memory::copy_bytes(copy.base, origin, layout.size()),
                _ => {
                    memory::copy(copy, Buffer::new(origin.cast_mut(), 1, layout), 0..layout.size())
                }
            }
            self.get_accumulate(copy, result, target, op)
        }
    }

    /// Fetches an element into `result`, and replaces it with `origin` if it equals `compare`.
    /// Those two are read before it returns.
    ///
    /// # Safety
    /// `origin` and `compare` have an element each; `result` as for [`get`](Self::get).
    #[inline]
    pub unsafe fn compare_and_swap(
        &self,
        origin: *const u8,
        compare: *const u8,
        result: *mut u8,
        primitive: Primitive,
        rank: u32,
        displacement: isize,
    ) -> Result<()> {
        ensure!(
            primitive.can_compare_and_swap(),
            Type,
            "compare-and-swap needs an integer, not {primitive}"
        );
        let (layout, len) = (Layout::of(primitive), primitive.size());
        let (result, target) =
            (Buffer::new(result, 1, layout), Target { rank, displacement, count: 1, layout });
        let operands = &mut [0; 2 * MAX_SWAPPED][..2 * len];
        // SAFETY: the caller vouches for all three. One element is always sent before the call returns.
        unsafe {
            memory::copy_bytes(operands.as_mut_ptr(), origin, len);
            memory::copy_bytes(operands.as_mut_ptr().add(len), compare, len);
            if let Some((near, offset, _)) = self.mapped_block(result, target, SMALL) {
                near.part.compare_swap(offset, operands, result.base);
                return Ok(());
            }
            let operands = Buffer::bytes(operands.as_mut_ptr(), 2 * len);
            self.issue(&Call::new(Verb::CompareSwap, operands, result, target)).map(drop)
        }
    }
}
