//! Collectives that spread or collect data: broadcast, gather, scatter and allgather.
//!
//! A buffer that is `None` at the root is MPI's "in place". Only the root looks at `all` its blocks.

use std::ops::Range;

use bytemuck::Pod;
use smallvec::{SmallVec, smallvec};

use super::Team;
use super::data::{self, Blocks, Scratch, copy, share};
use super::tree::Node;
use crate::error::Result;
use crate::memory::ValidBuffer;

/// From this many bytes, a broadcast scatters the data and then gathers it everywhere. The root
/// then sends it twice, and not once for each of its children.
const LARGE_BROADCAST: usize = 64 << 10;

/// The most messages that a rank has in flight when it has one for every other rank.
pub(super) const FAN_OUT: usize = 32;

impl Team<'_> {
    pub async fn broadcast_pod<T: Pod>(&self, values: &mut [T], root: u32) -> Result<()> {
        self.broadcast(data::of_mut(values), root).await
    }

    pub(super) async fn broadcast(&self, buffer: ValidBuffer<'_>, root: u32) -> Result<()> {
        let node = Node::new(self.rank(), self.size(), root);
        let len = buffer.len();
        if len < LARGE_BROADCAST || self.size() <= 4 {
            return self.descend(&node, |_| buffer).await;
        }
        let in_place = buffer.as_bytes();
        let staging = Scratch::new(if in_place.is_some() { 0 } else { len })?;
        let packed = in_place.unwrap_or(staging.get());
        if in_place.is_none() && self.rank() == root {
            copy(packed, buffer)?;
        }
        let part = |ranks| packed.elements(share(len, ranks, self.size()));
        self.descend(&node, part).await?;
        self.spread(part, Some(root)).await?;
        if in_place.is_none() && self.rank() != root {
            copy(buffer, packed)?;
        }
        Ok(())
    }

    pub(super) async fn gather(
        &self,
        mine: Option<ValidBuffer<'_>>,
        all: Blocks<'_>,
        root: u32,
    ) -> Result<()> {
        let node = Node::new(self.rank(), self.size(), root);
        let mut staging = None;
        let blocks = subtree_blocks(&node, mine, all, &mut staging)?;
        let part = |ranks| blocks.of(relative(ranks, &node));
        if let Some(mine) = mine {
            copy(part(self.rank()..self.rank() + 1), mine)?;
        }
        self.ascend(root, part).await
    }

    pub(super) async fn scatter(
        &self,
        all: Blocks<'_>,
        mine: Option<ValidBuffer<'_>>,
        root: u32,
    ) -> Result<()> {
        let node = Node::new(self.rank(), self.size(), root);
        let mut staging = None;
        let blocks = subtree_blocks(&node, mine, all, &mut staging)?;
        let part = |ranks| blocks.of(relative(ranks, &node));
        self.descend(&node, part).await?;
        mine.map_or(Ok(()), |mine| copy(mine, part(self.rank()..self.rank() + 1)))
    }

    /// Only the root knows the blocks' sizes, so each goes straight to it.
    pub(super) async fn gatherv<'b>(
        &self,
        mine: Option<ValidBuffer<'_>>,
        all: impl Fn(u32) -> ValidBuffer<'b>,
        root: u32,
    ) -> Result<()> {
        let own = match mine {
            Some(mine) if self.rank() != root => return self.send(root, mine).await,
            Some(mine) => copy(all(root), mine),
            None => Ok(()),
        };
        own.and(self.exchange_each([], self.others().map(|rank| (rank, all(rank)))).await)
    }

    /// Only the root knows the blocks' sizes, so each comes straight from it.
    pub(super) async fn scatterv<'b>(
        &self,
        all: impl Fn(u32) -> ValidBuffer<'b>,
        mine: Option<ValidBuffer<'_>>,
        root: u32,
    ) -> Result<()> {
        let own = match mine {
            Some(mine) if self.rank() != root => return self.recv(root, mine).await,
            Some(mine) => copy(mine, all(root)),
            None => Ok(()),
        };
        own.and(self.send_each(self.others().map(|rank| (rank, all(rank)))).await)
    }

    /// Sends each block to its rank.
    pub(super) async fn send_each<'b>(
        &self,
        blocks: impl Iterator<Item = (u32, ValidBuffer<'b>)>,
    ) -> Result<()> {
        let mut blocks = blocks.peekable();
        while blocks.peek().is_some() {
            self.exchange_each(blocks.by_ref().take(FAN_OUT), []).await?;
        }
        Ok(())
    }

    /// Receives the part of each child's subtree, and sends on that of this rank's own.
    pub(super) async fn ascend<'b>(
        &self,
        root: u32,
        part: impl Fn(Range<u32>) -> ValidBuffer<'b>,
    ) -> Result<()> {
        let node = Node::new(self.rank(), self.size(), root);
        let mut round = self.round();
        for child in &node.children {
            round.recv(child.start, part(child.clone()));
        }
        round.finish().await?;
        match node.parent {
            Some(parent) => self.send(parent, part(node.subtree)).await,
            None => Ok(()),
        }
    }

    /// Receives the part of this node's subtree, and sends each child the part of its own.
    async fn descend<'b>(
        &self,
        node: &Node,
        part: impl Fn(Range<u32>) -> ValidBuffer<'b>,
    ) -> Result<()> {
        if let Some(parent) = node.parent {
            self.recv(parent, part(node.subtree.clone())).await?;
        }
        let mut round = self.round();
        for child in &node.children {
            round.send(child.start, part(child.clone()));
        }
        round.finish().await
    }

    /// Gives every rank all the parts, when each has its own. The rank that is `complete` has
    /// them all already, and its buffer is only read.
    ///
    /// This is Bruck's algorithm without its rotation: ⌈log₂ P⌉ rounds at any P, in which each
    /// rank receives each part once, straight into place.
    pub(super) async fn spread<'b>(
        &self,
        part: impl Fn(Range<u32>) -> ValidBuffer<'b>,
        complete: Option<u32>,
    ) -> Result<()> {
        for held in self.distances() {
            let moved = held.min(self.size() - held);
            let (to, from) = (self.before(held), self.after(held));
            let mut round = self.round();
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

/// The blocks of a node's subtree: the root's array, a leaf's own block, or between them a new
/// `staging` area.
fn subtree_blocks<'a>(
    node: &Node,
    mine: Option<ValidBuffer<'a>>,
    all: Blocks<'a>,
    staging: &'a mut Option<Scratch>,
) -> Result<Blocks<'a>> {
    if node.parent.is_none() {
        return Ok(all);
    }
    let mine = mine.expect("only the root may work in place");
    if node.children.is_empty() {
        return Ok(Blocks { all: mine, each: mine.count() });
    }
    let staging = staging.insert(Scratch::new(mine.len().saturating_mul(node.subtree.len()))?);
    Ok(Blocks { all: staging.get(), each: mine.len() })
}

fn relative(ranks: Range<u32>, node: &Node) -> Range<u32> {
    ranks.start - node.subtree.start..ranks.end - node.subtree.start
}
