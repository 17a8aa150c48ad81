//! Blocking collectives among the ranks of one host, in shared memory.
//!
//! Data travels as its packed stream, a slot at a time. Every post is labelled with the length that its
//! rank has given to the call. Ranks that disagree get an error, and stay in step for the next call.

mod reduce;
mod steps;

use std::fmt::Display;
use std::hash::Hasher;
use std::ops::Range;

use farside_fabric::shm::SLOT;
pub(super) use reduce::Sum;
use rustc_hash::FxHasher;
pub(in crate::comm) use steps::Seat;
use steps::Steps;

use super::data::{Blocks, check_lengths, copy, copy_part};
use super::{Parts, Team};
use crate::error::{Error, Result, error};
use crate::memory::{HostBlock, ValidBuffer};

/// A longer block of a gather goes by message.
const GATHERED: usize = SLOT / 2;

/// One rank's part in a collective at a board.
pub struct Meeting<'a>(Steps<'a>);

/// `0..len` in pieces of `piece`. There is one even of nothing.
#[inline(always)]
fn pieces(len: usize, piece: usize) -> impl Iterator<Item = Range<usize>> {
    let next =
        move |last: &Range<usize>| (last.end < len).then(|| last.end..len.min(last.end + piece));
    std::iter::successors(Some(0..len.min(piece)), next)
}

/// The piece of each block, where a slot has one for each of `size` ranks.
fn piece_for_each(size: u32) -> usize {
    1 << (SLOT / size as usize).max(1).ilog2()
}

/// The place of the piece for `member`, where each has `len` bytes.
#[inline(always)]
fn place_for(member: u32, len: usize) -> Range<usize> {
    member as usize * len..(member as usize + 1) * len
}

/// What a block of `len` bytes has of `piece`.
#[inline(always)]
fn within(piece: &Range<usize>, len: usize) -> Range<usize> {
    piece.start.min(len)..piece.end.min(len)
}

#[cold]
fn disagreement(len: usize) -> Error {
    error!(
        Truncate,
        "a collective has {len} bytes on this rank and another number on a neighbour; all ranks must describe \
         the same amounts of data"
    )
}

impl<'a> Meeting<'a> {
    /// Its waits go by the name `what`.
    #[inline(always)]
    pub(in crate::comm) fn new(team: Team<'a>, seat: &'a Seat, what: &'a dyn Display) -> Self {
        Self(Steps::new(team, seat, what))
    }

    #[inline(always)]
    pub(super) fn rank(&self) -> u32 {
        self.0.team.rank()
    }

    #[inline(always)]
    pub(super) fn broadcast(self, buffer: ValidBuffer<'_>, root: u32) -> Result<()> {
        // Even a short one has several pieces, so that its readers work beside the root.
        let piece = |len: usize| (len / 4).clamp(16 << 10, SLOT / 2) & !63;
        self.deal(
            (buffer.len(), piece, 1),
            root,
            #[inline(always)]
            |piece, slot| buffer.pack(piece.start, slot),
            #[inline(always)]
            |piece, slot| buffer.unpack(piece.start, slot),
        )
    }

    /// Only the root has `all`, and only it may lack `mine`.
    #[inline(always)]
    pub(super) fn scatter(
        self,
        all: Blocks<'_>,
        mine: Option<ValidBuffer<'_>>,
        root: u32,
    ) -> Result<()> {
        let (team, own) = (self.0.team, (self.rank() == root).then(|| all.one(root)));
        let block = own.or(mine).expect("the call has been checked");
        self.deal(
            (block.len(), |_| piece_for_each(team.size()), team.size() as usize),
            root,
            |piece, slot| write_each(team, all, piece, slot),
            |piece, slot| {
                block.unpack(piece.start, slot.slice(place_for(team.rank(), piece.len())))
            },
        )?;
        own.zip(mine).map_or(Ok(()), |(own, mine)| copy(mine, own))
    }

    /// For each `piece` of `len` bytes, has the root `write` a slot with so many `copies` of that length, and the
    /// others `read` it.
    #[inline(always)]
    fn deal(
        self,
        (len, piece, copies): (usize, impl Fn(usize) -> usize, usize),
        root: u32,
        write: impl Fn(Range<usize>, HostBlock),
        read: impl Fn(Range<usize>, HostBlock),
    ) -> Result<()> {
        let (Self(mut steps), steps_for) = (self, |len: usize| len.div_ceil(piece(len)).max(1));
        for piece in pieces(len, piece(len)) {
            if steps.team.rank() == root {
                write(piece.clone(), steps.claim(0, copies * piece.len())?);
                steps.post(len as u64);
            } else {
                let theirs = steps.await_post(root)? as usize;
                if theirs != len {
                    steps.advance(steps_for(theirs) as u64);
                    return Err(disagreement(len));
                }
                read(piece.clone(), steps.posted(root, copies * piece.len()));
            }
            steps.advance(1);
        }
        Ok(())
    }

    /// Only the root asks for each rank's `block`, and only it may lack `mine`. There is one step at any
    /// length, since the others do not learn whether the root agrees.
    #[inline(always)]
    pub(super) fn gather<'b>(
        self,
        mine: Option<ValidBuffer<'_>>,
        block: impl Fn(u32) -> ValidBuffer<'b>,
        root: u32,
    ) -> Result<()> {
        let Self(mut steps) = self;
        let (team, what) = (steps.team, steps.what);
        if let Some(mine) = mine.filter(|_| team.rank() != root) {
            let is_long = mine.len() > GATHERED;
            let slot = steps.claim(0, if is_long { 0 } else { mine.len() })?;
            mine.pack(0, slot);
            steps.post(mine.len() as u64);
            steps.advance(1);
            drop(steps);
            return if is_long {
                team.runtime().block_on(what, team.send(root, mine))
            } else {
                Ok(())
            };
        }
        let (mut outcome, mut long) =
            (mine.map_or(Ok(()), |mine| copy(block(root), mine)), Vec::new());
        for (member, block) in team.others().map(|member| (member, block(member))) {
            match steps.await_post(member)? as usize {
                len if len > GATHERED => long.push((member, block)),
                len if len == block.len() => block.unpack(0, steps.posted(member, len)),
                _ => outcome = Err(disagreement(block.len())),
            }
        }
        steps.note_all_reached(0);
        steps.advance(1);
        drop(steps);
        if long.is_empty() {
            outcome
        } else {
            outcome.and(team.runtime().block_on(what, team.exchange_each([], long)))
        }
    }

    /// Gives every rank all the equal blocks. Without `mine`, its own is in place.
    #[inline(always)]
    pub(super) fn allgather(self, mine: Option<ValidBuffer<'_>>, all: Blocks<'_>) -> Result<()> {
        let len = all.one(0).len();
        self.share_blocks(mine, |rank| all.one(rank), len, len as u64)
    }

    /// The same for blocks of any lengths, whose hash is the label.
    pub(super) fn allgatherv(self, mine: Option<ValidBuffer<'_>>, all: &Parts) -> Result<()> {
        let (mut label, longest) = (FxHasher::default(), all.iter().map(|it| it.len()).max());
        all.iter().for_each(|block| label.write_usize(block.len()));
        self.share_blocks(mine, |rank| all.one(rank), longest.unwrap_or(0), label.finish())
    }

    #[inline(always)]
    fn share_blocks<'b>(
        self,
        mine: Option<ValidBuffer<'_>>,
        block: impl Fn(u32) -> ValidBuffer<'b>,
        longest: usize,
        label: u64,
    ) -> Result<()> {
        let Self(mut steps) = self;
        let own = block(steps.team.rank());
        let mine = mine.unwrap_or(own);
        check_lengths(own, mine)?;
        for piece in pieces(longest, SLOT / 2) {
            let part = within(&piece, mine.len());
            mine.pack(part.start, steps.claim(0, part.len())?);
            steps.post(label);
            copy_part(own, mine, part);
            read_all(&mut steps, (label, longest), |steps, member| {
                let (block, part) = (block(member), within(&piece, block(member).len()));
                block.unpack(part.start, steps.posted(member, part.len()));
            })?;
        }
        Ok(())
    }

    /// `send` may be the very blocks of `recv`.
    #[inline(always)]
    pub(super) fn alltoall(self, send: Blocks<'_>, recv: Blocks<'_>) -> Result<()> {
        let Self(mut steps) = self;
        let team = steps.team;
        let (own, mine, size) =
            (recv.one(team.rank()), send.one(team.rank()), team.size() as usize);
        check_lengths(own, mine)?;
        for piece in pieces(own.len(), piece_for_each(team.size())) {
            write_each(team, send, piece.clone(), steps.claim(0, size * piece.len())?);
            steps.post(own.len() as u64);
            copy_part(own, mine, piece.clone());
            read_all(&mut steps, (own.len() as u64, own.len()), |steps, member| {
                let slot = steps.posted(member, size * piece.len());
                recv.one(member)
                    .unpack(piece.start, slot.slice(place_for(team.rank(), piece.len())));
            })?;
        }
        Ok(())
    }
}

/// Fills `slot` with the `piece` of each other rank's block.
#[inline(always)]
fn write_each(team: Team<'_>, blocks: Blocks<'_>, piece: Range<usize>, slot: HostBlock) {
    for member in team.others() {
        blocks.one(member).pack(piece.start, slot.slice(place_for(member, piece.len())));
    }
}

/// Ends a step in which all ranks post the same `label`, for blocks of up to `len` bytes, and `read` each other's posts.
#[inline(always)]
fn read_all(
    steps: &mut Steps<'_>,
    (label, len): (u64, usize),
    read: impl Fn(&Steps<'_>, u32),
) -> Result<()> {
    for member in steps.team.others() {
        if steps.await_post(member)? != label {
            steps.advance(1);
            return Err(disagreement(len));
        }
        read(steps, member);
    }
    steps.note_all_reached(0);
    steps.advance(1);
    Ok(())
}
