//! Reductions and scans, by messages.
//!
//! The program's own operations combine runs of consecutive ranks only, the lower on the left, so they
//! need not commute. All ranks of an allreduce get the same bits, floating-point sums included.
//!
//! All of a call's buffers have the same layout, which the
//! reduction has accepted. An input may be the very same buffer as the result.

use std::mem::replace;
use std::ops::Range;
use std::sync::Arc;

use farside_datatype::{Layout, Op};

use super::Team;
use super::data::{Scratch, copy, is_same, share};
use super::tree::Node;
use crate::error::{Result, ensure};
use crate::memory::{self, ValidBuffer};
use crate::progress::Pollers;

/// A round costs about as much as sending so many bytes, over tcp and over an RDMA NIC alike.
const ROUND: usize = 24 << 10;
/// Reducing so many bytes costs about as much as sending one.
const REDUCED_PER_SENT: usize = 4;
/// From this many bytes for each rank, a reduction's parts go straight to their ranks.
const PAIRWISE: usize = 2 << 10;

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

    /// Replaces `right` with `left ∘ right`. They are disjoint, and have one count and one layout,
    /// which [`check`](Self::check) has accepted.
    pub(super) fn combine(&self, left: ValidBuffer, right: ValidBuffer) {
        match (self, right.raw().layout.primitive()) {
            _ if right.len() == 0 => {}
            // Every predefined operation commutes.
            (&Self::Predefined(op), Some(primitive)) => {
                right.reduce_from(op, primitive, left, 0..right.len())
            }
            (Self::Predefined(_), None) => unreachable!("`check` refuses mixed primitives"),
            (Self::User(function), _)
                if [left.raw(), right.raw()].into_iter().any(memory::is_on_device) =>
            {
                apply_on_host(function, left, right).expect("the host has the memory");
            }
            (Self::User(function), _) => function(left.raw().base, right.raw().base, right.count()),
        }
    }

    /// Combines `other` into `ours`, on the left if it comes from `lower` ranks. Spoils `other`.
    fn absorb(&self, ours: ValidBuffer, other: ValidBuffer, lower: bool) -> Result<()> {
        if lower || matches!(self, Self::Predefined(_)) {
            self.combine(other, ours);
            return Ok(());
        }
        self.combine(ours, other);
        copy(ours, other)
    }
}

/// Calls the application's function on copies that the CPU can touch.
#[cold]
fn apply_on_host(function: &UserFunction, left: ValidBuffer, right: ValidBuffer) -> Result<()> {
    let (our_left, our_right) = (Scratch::like(left)?, Scratch::like(right)?);
    copy(our_left.get(), left)?;
    copy(our_right.get(), right)?;
    function(our_left.get().raw().base, our_right.get().raw().base, right.count());
    copy(right, our_right.get())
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
    fn new(team: &Team) -> Self {
        let size = 1 << team.size().ilog2();
        let pairs = team.size() - size;
        let corner = team.rank() - pairs.min(team.rank().div_ceil(2));
        Self { size, pairs, corner }
    }

    fn dimensions(self) -> impl DoubleEndedIterator<Item = u32> {
        (0..self.size.ilog2()).map(|bit| 1 << bit)
    }

    /// Whether the bytes that shares of `len` spare each corner outweigh their second round in each dimension.
    fn gains_by_halving(self, len: usize) -> bool {
        let (rounds, others) = (self.size.ilog2() as usize, len - len / self.size as usize);
        let whole = len.saturating_mul(rounds);
        whole.saturating_sub(2 * others) + (whole - others) / REDUCED_PER_SENT >= rounds * ROUND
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

/// A reduction so far. It begins as the program's input, which is only read, and moves on to one of two buffers.
#[derive(Clone, Copy)]
struct Partial<'a> {
    now: ValidBuffer<'a>,
    result: ValidBuffer<'a>,
    spare: ValidBuffer<'a>,
}

impl<'a> Partial<'a> {
    /// Where the next term is received, which comes from `lower` ranks or from higher ones.
    fn inbox(&self, lower: bool) -> ValidBuffer<'a> {
        let needs_result = is_same(self.now, self.result) || (lower && self.is_input());
        if needs_result { self.spare } else { self.result }
    }

    fn is_input(&self) -> bool {
        !is_same(self.now, self.result) && !is_same(self.now, self.spare)
    }

    /// Combines it with the term in that [`inbox`](Self::inbox).
    fn absorb(&mut self, op: &Reduction, lower: bool) -> Result<()> {
        let term = self.inbox(lower);
        if !lower {
            op.combine(replace(&mut self.now, term), term);
            return Ok(());
        }
        if self.is_input() {
            copy(self.result, replace(&mut self.now, self.result))?;
        }
        op.combine(term, self.now);
        Ok(())
    }
}

impl Team<'_> {
    /// Leaves the reduction of all ranks' `mine` in the root's `result`.
    pub(super) async fn reduce(
        &self,
        mine: ValidBuffer<'_>,
        result: ValidBuffer<'_>,
        op: &Reduction,
        root: u32,
    ) -> Result<()> {
        let node = Node::new(self.rank(), self.size(), root);
        if let (Some(parent), true) = (node.parent, node.children.is_empty()) {
            return self.send(parent, mine).await;
        }
        let staging = (Scratch::like(mine)?, node.parent.map(|_| Scratch::like(mine)).transpose()?);
        let (incoming, sum) = (staging.0.get(), staging.1.as_ref().map_or(result, Scratch::get));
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

    pub(super) async fn allreduce(
        &self,
        mine: ValidBuffer<'_>,
        result: ValidBuffer<'_>,
        op: &Reduction,
    ) -> Result<()> {
        let (rank, cube) = (self.rank(), Cube::new(self));
        let paired = rank < 2 * cube.pairs;
        if paired && rank.is_multiple_of(2) {
            self.send(rank + 1, mine).await?;
            return self.recv(rank + 1, result).await;
        }
        if self.size() == 1 {
            return copy(result, mine);
        }
        let staging = Scratch::like(result)?;
        let mut sum = Partial { now: mine, result, spare: staging.get() };
        if paired {
            self.recv(rank - 1, sum.inbox(true)).await?;
            sum.absorb(op, true)?;
        }
        if cube.gains_by_halving(result.len()) && result.count() >= cube.size as usize {
            self.reduce_shares(cube, sum, op).await?;
        } else {
            self.reduce_whole(cube, sum, op).await?;
        }
        if paired {
            self.send(rank - 1, result).await?;
        }
        Ok(())
    }

    /// Recursive doubling. Both corners of an edge compute the same expression.
    async fn reduce_whole(&self, cube: Cube, mut sum: Partial<'_>, op: &Reduction) -> Result<()> {
        for dimension in cube.dimensions() {
            let (peer, lower) = cube.across(dimension);
            self.exchange(peer, sum.now, peer, sum.inbox(lower)).await?;
            sum.absorb(op, lower)?;
        }
        copy(sum.result, sum.now)
    }

    /// Rabenseifner's algorithm: halve until each corner has one share reduced, then double back.
    /// Each rank sends the data about twice, at any size of team.
    async fn reduce_shares<'b>(&self, cube: Cube, sum: Partial<'b>, op: &Reduction) -> Result<()> {
        let Partial { mut now, result, spare } = sum;
        let part = |buffer: ValidBuffer<'b>, shares: &Range<u32>| {
            buffer.elements(share(result.count(), shares.clone(), cube.size))
        };
        for dimension in cube.dimensions() {
            let ((peer, lower), (ours, theirs)) = (cube.across(dimension), cube.halves(dimension));
            let [kept, result_share, spare] = [now, result, spare].map(|it| part(it, &ours));
            let mut sum = Partial { now: kept, result: result_share, spare };
            // Only one rank computes a share, so an operation that commutes may take either order.
            let lower = match op {
                Reduction::Predefined(_) => is_same(now, result),
                Reduction::User(_) => lower,
            };
            self.exchange(peer, part(now, &theirs), peer, sum.inbox(lower)).await?;
            sum.absorb(op, lower)?;
            copy(sum.result, sum.now)?;
            now = result;
        }
        for dimension in cube.dimensions().rev() {
            let ((peer, _), (ours, theirs)) = (cube.across(dimension), cube.halves(dimension));
            self.exchange(peer, part(result, &ours), peer, part(result, &theirs)).await?;
        }
        Ok(())
    }

    pub(super) fn suits_pairwise(self, mine: ValidBuffer<'_>, op: &Reduction) -> bool {
        let size = self.size() as usize;
        matches!(op, Reduction::Predefined(_)) && size > 1 && mine.len() >= size * PAIRWISE
    }

    /// Leaves in `result`, which may begin where the first does, the reduction of the `part` that each rank has for this one.
    /// The operation commutes.
    pub(super) async fn reduce_pairwise<'b>(
        &self,
        part: impl Fn(u32) -> ValidBuffer<'b>,
        result: ValidBuffer<'_>,
        op: &Reduction,
    ) -> Result<()> {
        let staging = (
            Scratch::like(result)?,
            is_same(result, part(0)).then(|| Scratch::like(result)).transpose()?,
        );
        let (incoming, sum) = (staging.0.get(), staging.1.as_ref().map_or(result, Scratch::get));
        for distance in 1..self.size() {
            let (to, from) = (self.after(distance), self.before(distance));
            let (into, term) =
                if distance == 1 { (sum, part(self.rank())) } else { (incoming, incoming) };
            self.exchange(to, part(to), from, into).await?;
            op.combine(term, sum);
        }
        copy(result, sum)
    }

    /// Leaves in `result` the reduction over the lower ranks, and over this one if `inclusive`.
    pub(super) async fn scan(
        &self,
        mine: ValidBuffer<'_>,
        result: ValidBuffer<'_>,
        op: &Reduction,
        inclusive: bool,
    ) -> Result<()> {
        let staging =
            (Scratch::like(mine)?, (!inclusive).then(|| Scratch::like(mine)).transpose()?);
        let (rank, incoming, running) =
            (self.rank(), staging.0.get(), staging.1.as_ref().map_or(result, Scratch::get));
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
                op.combine(incoming, running);
                match (inclusive, distance) {
                    (true, _) => {}
                    (false, 1) => copy(result, incoming)?,
                    (false, _) => op.combine(incoming, result),
                }
            }
        }
        Ok(())
    }
}
