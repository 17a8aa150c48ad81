//! Reductions and scans.
//!
//! Every algorithm combines runs of consecutive ranks only, the lower on the left, so an operation
//! need not commute. All ranks of an allreduce get the same bits, floating-point sums included.
//!
//! # Safety
//! Every `unsafe fn` here needs its buffers to be readable or writable, as their roles say, and
//! otherwise unused, until it ends. All of a call's buffers have the same layout, which the
//! reduction has accepted. An input may be the very same buffer as the result.

#![allow(unsafe_code)]

use std::mem::swap;
use std::ops::Range;
use std::sync::Arc;

use farside_datatype::{Buffer, Element, Layout, Op};

use super::Team;
use super::data::{Scratch, at, copy, elements, share};
use super::tree::Node;
use crate::engine::Pollers;
use crate::error::{Result, ensure};
use crate::memory;

/// From this many bytes, each rank of an allreduce reduces only its own share of the elements.
const LARGE_ALLREDUCE: usize = 16 << 10;

/// An application's operation: `(left, right, count)` replaces each of `count` elements at
/// `right` with `left ∘ right`.
pub type UserFunction = Arc<dyn Fn(*const u8, *mut u8, usize) + Send + Sync>;

/// How a collective combines elements. It must be associative.
#[derive(Clone)]
pub enum Reduction {
    /// One of MPI's operations, on a layout of a single primitive.
    Predefined(Op),
    /// The application's own, on any layout. It is always applied in rank order, and on one of the
    /// application's threads, inside a call.
    User(UserFunction),
}

impl Reduction {
    /// Refuses an operation that does not fit `layout`.
    pub fn check(&self, layout: &Layout) -> Result<()> {
        if let Self::Predefined(op) = *self {
            ensure!(
                !matches!(op, Op::Replace | Op::NoOp),
                Op,
                "{op} serves accumulates only, and no collective"
            );
            match layout.primitive() {
                Some(primitive) => {
                    ensure!(op.fits(primitive), Op, "{op} does not apply to {primitive}")
                }
                None => ensure!(layout.size() == 0, Op, "{op} needs a datatype of one primitive"),
            }
        }
        Ok(())
    }

    /// The threads that may run a nonblocking collective with this operation.
    pub(super) fn pollers(&self) -> Pollers {
        match self {
            Self::Predefined(_) => Pollers::Any,
            Self::User(_) => Pollers::Program,
        }
    }

    /// Replaces `right` with `left ∘ right`.
    ///
    /// # Safety
    /// The buffers are disjoint and have the same count and layout, which
    /// [`check`](Self::check) has accepted. `left` is readable and `right` writable.
    pub unsafe fn apply(&self, left: Buffer, right: Buffer) {
        match (self, right.layout.primitive()) {
            _ if right.is_empty() => {}
            // SAFETY: the caller's promise. Every predefined operation commutes.
            (&Self::Predefined(op), Some(primitive)) => unsafe {
                memory::reduce(op, primitive, right, left, 0..right.len());
            },
            (Self::Predefined(_), None) => unreachable!("`check` refuses mixed primitives"),
            (Self::User(function), _) if [left, right].into_iter().any(memory::is_on_device) => {
                // SAFETY: the caller's promise.
                unsafe { apply_on_host(function, left, right) }.expect("the host has the memory");
            }
            (Self::User(function), _) => function(left.base, right.base, right.count),
        }
    }

    /// Combines `other` into `ours`, on the left if it comes from `lower` ranks. Spoils `other`.
    unsafe fn absorb(&self, ours: Buffer, other: Buffer, lower: bool) -> Result<()> {
        // SAFETY: the caller's buffers are disjoint, alike and both writable.
        unsafe {
            if lower || matches!(self, Self::Predefined(_)) {
                self.apply(other, ours);
                return Ok(());
            }
            self.apply(ours, other);
            copy(ours, other)
        }
    }
}

/// Calls the application's function on copies that the CPU can touch.
#[cold]
unsafe fn apply_on_host(function: &UserFunction, left: Buffer, right: Buffer) -> Result<()> {
    let ((near_left, _left), (near_right, _right)) = (Scratch::like(left)?, Scratch::like(right)?);
    // SAFETY: each copy is like its buffer, which the caller vouches for.
    unsafe {
        copy(near_left, left)?;
        copy(near_right, right)?;
        function(near_left.base, near_right.base, right.count);
        copy(right, near_right)
    }
}

/// The largest power of two of a team's ranks. Each of the first `pairs` stands for itself and
/// for the rank before it.
#[derive(Clone, Copy)]
struct Cube {
    size: u32,
    pairs: u32,
    corner: u32,
}

impl Cube {
    fn new(team: Team) -> Self {
        let size = 1 << team.size().ilog2();
        let pairs = team.size() - size;
        let corner = team.rank() - pairs.min(team.rank().div_ceil(2));
        Self { size, pairs, corner }
    }

    fn dimensions(self) -> impl DoubleEndedIterator<Item = u32> {
        (0..self.size.ilog2()).map(|bit| 1 << bit)
    }

    /// The team rank across `dimension`, and whether it is the lower of the two.
    fn across(self, dimension: u32) -> (u32, bool) {
        let corner = self.corner ^ dimension;
        (corner + self.pairs.min(corner + 1), corner < self.corner)
    }

    /// The shares that this corner and the one across `dimension` keep after halving along it.
    fn halves(self, dimension: u32) -> (Range<u32>, Range<u32>) {
        let width = self.size / (2 * dimension);
        let kept = |corner: u32| {
            let start = corner.reverse_bits() >> (u32::BITS - self.size.ilog2());
            let start = start / width * width;
            start..start + width
        };
        (kept(self.corner), kept(self.corner ^ dimension))
    }
}

impl Team<'_> {
    pub async fn allreduce_pod<T: Element>(self, values: &mut [T], op: Op) -> Result<()> {
        let (layout, op) = (Layout::of(T::PRIMITIVE), Reduction::Predefined(op));
        op.check(layout)?;
        let values = Buffer::new(values.as_mut_ptr().cast(), values.len(), layout);
        // SAFETY: `values` stays borrowed, and any bytes are a valid `T`.
        unsafe { self.allreduce(None, values, &op) }.await
    }

    /// Leaves the reduction of all ranks' `mine` in the root's `result`.
    pub(super) async unsafe fn reduce(
        self,
        mine: Buffer<'_>,
        result: *mut u8,
        op: &Reduction,
        root: u32,
    ) -> Result<()> {
        let node = Node::new(self.rank(), self.size(), root);
        // SAFETY: the buffers are the caller's, or staging areas like them that outlive their use.
        unsafe {
            if let (Some(parent), true) = (node.parent, node.children.is_empty()) {
                return self.send(parent, mine).await;
            }
            let (sum, _staging) = match node.parent {
                None => (at(result, mine), None),
                Some(_) => Scratch::like(mine).map(|(sum, staging)| (sum, Some(staging)))?,
            };
            let (incoming, _staging) = Scratch::like(mine)?;
            copy(sum, mine)?;
            for child in node.children.iter().rev() {
                self.recv(child.start, incoming).await?;
                op.absorb(sum, incoming, child.start < self.rank())?;
            }
            match node.parent {
                Some(parent) => self.send(parent, sum).await,
                None => Ok(()),
            }
        }
    }

    pub(super) async unsafe fn allreduce(
        self,
        mine: Option<*const u8>,
        result: Buffer<'_>,
        op: &Reduction,
    ) -> Result<()> {
        let mine = mine.map_or(result, |base| at(base, result));
        let (rank, cube) = (self.rank(), Cube::new(self));
        let paired = rank < 2 * cube.pairs;
        // SAFETY: the buffers are the caller's, and a staging area like them that outlives its use.
        unsafe {
            if paired && rank.is_multiple_of(2) {
                self.send(rank + 1, mine).await?;
                return self.recv(rank + 1, result).await;
            }
            copy(result, mine)?;
            if self.size() == 1 {
                return Ok(());
            }
            let (spare, _staging) = Scratch::like(result)?;
            if paired {
                self.recv(rank - 1, spare).await?;
                op.apply(spare, result);
            }
            if result.len() >= LARGE_ALLREDUCE && result.count >= cube.size as usize {
                self.reduce_shares(cube, result, spare, op).await?;
            } else {
                self.reduce_whole(cube, result, spare, op).await?;
            }
            if paired {
                self.send(rank - 1, result).await?;
            }
        }
        Ok(())
    }

    /// Recursive doubling. Both corners of an edge compute the same expression.
    async unsafe fn reduce_whole<'b>(
        self,
        cube: Cube,
        result: Buffer<'b>,
        mut spare: Buffer<'b>,
        op: &Reduction,
    ) -> Result<()> {
        let mut sum = result;
        // SAFETY: `sum` and `spare` are always the caller's two disjoint buffers.
        unsafe {
            for dimension in cube.dimensions() {
                let (peer, lower) = cube.across(dimension);
                self.exchange(peer, sum, peer, spare).await?;
                if !lower {
                    swap(&mut sum, &mut spare);
                }
                op.apply(spare, sum);
            }
            copy(result, sum)
        }
    }

    /// Rabenseifner's algorithm: halve until each corner has one share reduced, then double back.
    /// Each rank sends the data about twice, at any size of team.
    async unsafe fn reduce_shares(
        self,
        cube: Cube,
        result: Buffer<'_>,
        spare: Buffer<'_>,
        op: &Reduction,
    ) -> Result<()> {
        let part = |buffer, shares| elements(buffer, share(result.count, shares, cube.size));
        // SAFETY: the two halves along a dimension are disjoint parts of the caller's buffers.
        unsafe {
            for dimension in cube.dimensions() {
                let ((peer, lower), (ours, theirs)) =
                    (cube.across(dimension), cube.halves(dimension));
                let incoming = part(spare, ours.clone());
                self.exchange(peer, part(result, theirs), peer, incoming).await?;
                op.absorb(part(result, ours), incoming, lower)?;
            }
            for dimension in cube.dimensions().rev() {
                let ((peer, _), (ours, theirs)) = (cube.across(dimension), cube.halves(dimension));
                self.exchange(peer, part(result, ours), peer, part(result, theirs)).await?;
            }
        }
        Ok(())
    }

    /// Leaves at `result` the elements `part` of the reduction of all ranks' `mine`.
    pub(super) async unsafe fn reduce_scatter(
        self,
        mine: Buffer<'_>,
        part: Range<usize>,
        result: *mut u8,
        op: &Reduction,
    ) -> Result<()> {
        let (sum, _staging) = Scratch::like(mine)?;
        // SAFETY: `sum` is like `mine`, and the caller's `result` has room for `part` of it.
        unsafe {
            self.allreduce(Some(mine.base), sum, op).await?;
            let part = elements(sum, part);
            copy(at(result, part), part)
        }
    }

    /// Leaves in `result` the reduction over the lower ranks, and over this one if `inclusive`.
    pub(super) async unsafe fn scan(
        self,
        mine: Option<*const u8>,
        result: Buffer<'_>,
        op: &Reduction,
        inclusive: bool,
    ) -> Result<()> {
        let (rank, mine) = (self.rank(), mine.map_or(result, |base| at(base, result)));
        let (incoming, _staging) = Scratch::like(mine)?;
        let (running, _staging) = match inclusive {
            true => (result, None),
            false => Scratch::like(mine).map(|(sum, staging)| (sum, Some(staging)))?,
        };
        // SAFETY: the buffers are the caller's, or staging areas like them that outlive their use.
        unsafe {
            copy(running, mine)?;
            for distance in self.distances() {
                let mut round = self.round();
                if rank + distance < self.size() {
                    round.send(rank + distance, running);
                }
                if rank >= distance {
                    round.recv(rank - distance, incoming);
                }
                round.finish().await?;
                if rank >= distance {
                    op.apply(incoming, running);
                    match (inclusive, distance) {
                        (true, _) => {}
                        (false, 1) => copy(result, incoming)?,
                        (false, _) => op.apply(incoming, result),
                    }
                }
            }
        }
        Ok(())
    }
}
