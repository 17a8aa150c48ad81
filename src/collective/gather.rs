//! Collectives that spread or collect data: broadcast, gather, scatter and allgather.
//!
//! # Safety
//! Every `unsafe fn` here needs its buffers to be readable or writable, as their roles say, and
//! otherwise unused, until it ends. A buffer that is `None` at the root is MPI's "in place".

#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::Pod;
use farside_datatype::Buffer;
use smallvec::{SmallVec, smallvec};

use super::Team;
use super::data::{self, Scratch, blocks, copy, elements, share};
use super::tree::Node;
use crate::error::Result;

/// From this many bytes, a broadcast scatters the data and then gathers it everywhere. The root
/// then sends it twice, and not once for each of its children.
const LARGE_BROADCAST: usize = 64 << 10;

/// The most messages that a rank has in flight when it has one for every other rank.
pub(super) const FAN_OUT: usize = 32;

impl Team<'_> {
    pub async fn broadcast_pod<T: Pod>(self, values: &mut [T], root: u32) -> Result<()> {
        // SAFETY: `values` stays borrowed, and any bytes are a valid `T`.
        unsafe { self.broadcast(data::of_mut(values), root) }.await
    }

    pub async fn allgather_pod<T: Pod>(self, mine: &[T]) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); mine.len() * self.size() as usize];
        let first = elements(data::of_mut(&mut all), 0..size_of_val(mine));
        // SAFETY: `all` has a block like `mine` for every rank, and any bytes are a valid `T`.
        unsafe { self.allgather(Some(data::of(mine)), first) }.await?;
        Ok(all)
    }

    pub(super) async unsafe fn broadcast(self, buffer: Buffer<'_>, root: u32) -> Result<()> {
        let node = Node::new(self.rank(), self.size(), root);
        let len = buffer.len();
        // SAFETY: every message uses a part of `buffer` or of `staging`, and ends before they do.
        unsafe {
            if len < LARGE_BROADCAST || self.size() <= 4 {
                return self.descend(&node, |_| buffer).await;
            }
            let in_place = data::as_bytes(buffer);
            let mut staging = Scratch::new(if in_place.is_some() { 0 } else { len })?;
            let packed = in_place.unwrap_or(staging.bytes());
            if in_place.is_none() && self.rank() == root {
                copy(packed, buffer)?;
            }
            let part = |ranks| elements(packed, share(len, ranks, self.size()));
            self.descend(&node, part).await?;
            self.spread(part, Some(root)).await?;
            if in_place.is_none() && self.rank() != root {
                copy(buffer, packed)?;
            }
        }
        Ok(())
    }

    /// `all` is the first of the root's blocks.
    pub(super) async unsafe fn gather(
        self,
        mine: Option<Buffer<'_>>,
        all: Option<Buffer<'_>>,
        root: u32,
    ) -> Result<()> {
        let node = Node::new(self.rank(), self.size(), root);
        let (first, _staging) = subtree_blocks(&node, mine, all)?;
        let part = |ranks| blocks(first, relative(ranks, &node));
        // SAFETY: `first` starts a block for each rank of the subtree, and the parts are disjoint.
        unsafe {
            if let Some(mine) = mine {
                copy(part(self.rank()..self.rank() + 1), mine)?;
            }
            let mut round = self.round();
            for child in &node.children {
                round.recv(child.start, part(child.clone()));
            }
            round.finish().await?;
            match node.parent {
                Some(parent) => self.send(parent, part(node.subtree.clone())).await,
                None => Ok(()),
            }
        }
    }

    /// `all` is the first of the root's blocks.
    pub(super) async unsafe fn scatter(
        self,
        all: Option<Buffer<'_>>,
        mine: Option<Buffer<'_>>,
        root: u32,
    ) -> Result<()> {
        let node = Node::new(self.rank(), self.size(), root);
        let (first, _staging) = subtree_blocks(&node, mine, all)?;
        let part = |ranks| blocks(first, relative(ranks, &node));
        // SAFETY: `first` starts a block for each rank of the subtree.
        unsafe {
            self.descend(&node, part).await?;
            mine.map_or(Ok(()), |mine| copy(mine, part(self.rank()..self.rank() + 1)))
        }
    }

    /// Only the root knows the blocks' sizes, so each goes straight to it.
    pub(super) async unsafe fn gatherv(
        self,
        mine: Option<Buffer<'_>>,
        all: &[Buffer<'_>],
        root: u32,
    ) -> Result<()> {
        // SAFETY: each message uses one of the caller's buffers.
        unsafe {
            match mine {
                Some(mine) if self.rank() != root => return self.send(root, mine).await,
                Some(mine) => copy(all[root as usize], mine)?,
                None => {}
            }
            let mut round = self.round();
            for rank in (1..self.size()).map(|distance| self.after(distance)) {
                round.recv(rank, all[rank as usize]);
            }
            round.finish().await
        }
    }

    /// Only the root knows the blocks' sizes, so each comes straight from it.
    pub(super) async unsafe fn scatterv(
        self,
        all: &[Buffer<'_>],
        mine: Option<Buffer<'_>>,
        root: u32,
    ) -> Result<()> {
        // SAFETY: each message uses one of the caller's buffers.
        unsafe {
            match mine {
                Some(mine) if self.rank() != root => return self.recv(root, mine).await,
                Some(mine) => copy(mine, all[root as usize])?,
                None => {}
            }
            for first in (1..self.size()).step_by(FAN_OUT) {
                let mut round = self.round();
                for rank in (first..self.size()).take(FAN_OUT).map(|d| self.after(d)) {
                    round.send(rank, all[rank as usize]);
                }
                round.finish().await?;
            }
        }
        Ok(())
    }

    /// `first` is the first of a block for each rank.
    pub(super) async unsafe fn allgather(
        self,
        mine: Option<Buffer<'_>>,
        first: Buffer<'_>,
    ) -> Result<()> {
        let part = |ranks| blocks(first, ranks);
        // SAFETY: the parts of disjoint ranks are disjoint blocks of the caller's.
        unsafe {
            if let Some(mine) = mine {
                copy(part(self.rank()..self.rank() + 1), mine)?;
            }
            self.spread(part, None).await
        }
    }

    pub(super) async unsafe fn allgatherv(
        self,
        mine: Option<Buffer<'_>>,
        all: &[Buffer<'_>],
    ) -> Result<()> {
        let (mut staging, offsets) = Scratch::for_blocks(all)?;
        let packed = staging.bytes();
        let part = |ranks: Range<u32>| {
            elements(packed, offsets[ranks.start as usize]..offsets[ranks.end as usize])
        };
        let rank = self.rank();
        // SAFETY: the parts of disjoint ranks are disjoint stretches of `staging`.
        unsafe {
            copy(part(rank..rank + 1), mine.unwrap_or(all[rank as usize]))?;
            self.spread(part, None).await?;
            for (rank, &block) in (0..).zip(all) {
                copy(block, part(rank..rank + 1))?;
            }
        }
        Ok(())
    }

    /// Receives the part of this node's subtree, and sends each child the part of its own.
    async unsafe fn descend<'b>(
        self,
        node: &Node,
        part: impl Fn(Range<u32>) -> Buffer<'b>,
    ) -> Result<()> {
        // SAFETY: the caller's `part` gives usable buffers, and the receive ends before the sends.
        unsafe {
            if let Some(parent) = node.parent {
                self.recv(parent, part(node.subtree.clone())).await?;
            }
            let mut round = self.round();
            for child in &node.children {
                round.send(child.start, part(child.clone()));
            }
            round.finish().await
        }
    }

    /// Gives every rank all the parts, when each has its own. The rank that is `complete` has
    /// them all already, and its buffer is only read.
    ///
    /// This is Bruck's algorithm without its rotation: ⌈log₂ P⌉ rounds at any P, in which each
    /// rank receives each part once, straight into place.
    async unsafe fn spread<'b>(
        self,
        part: impl Fn(Range<u32>) -> Buffer<'b>,
        complete: Option<u32>,
    ) -> Result<()> {
        for held in self.distances() {
            let moved = held.min(self.size() - held);
            let (to, from) = (self.before(held), self.after(held));
            let mut round = self.round();
            // SAFETY: the parts sent are those held so far, and those received are others.
            unsafe {
                if complete != Some(to) {
                    for ranks in self.going_round(self.rank(), moved) {
                        round.send(to, part(ranks));
                    }
                }
                if complete != Some(self.rank()) {
                    for ranks in self.going_round(from, moved) {
                        round.recv(from, part(ranks));
                    }
                }
            }
            round.finish().await?;
        }
        Ok(())
    }

    /// The `count` ranks from `first` on, as one run, or as two if they pass the last rank.
    fn going_round(self, first: u32, count: u32) -> SmallVec<[Range<u32>; 2]> {
        let mut runs: SmallVec<_> = smallvec![first..self.size().min(first + count)];
        if first + count > self.size() {
            runs.push(0..first + count - self.size());
        }
        runs
    }
}

/// The first of the blocks of a node's subtree: the root's array, a leaf's own block, or between
/// them a staging area, which is returned too.
fn subtree_blocks<'a>(
    node: &Node,
    mine: Option<Buffer<'a>>,
    all: Option<Buffer<'a>>,
) -> Result<(Buffer<'a>, Option<Scratch>)> {
    let block = if node.parent.is_none() { all } else { mine };
    let block = block.expect("the root has its array, and only the root may work in place");
    if node.parent.is_none() || node.children.is_empty() {
        return Ok((block, None));
    }
    let len = block.len();
    let mut staging = Scratch::new(len.saturating_mul(node.subtree.len()))?;
    Ok((elements(staging.bytes(), 0..len), Some(staging)))
}

fn relative(ranks: Range<u32>, node: &Node) -> Range<u32> {
    ranks.start - node.subtree.start..ranks.end - node.subtree.start
}
