//! Collectives on an intercommunicator.
//!
//! Each side runs the algorithms of one group, and its rank 0, the *leader*, talks to the other side. Blocks
//! whose lengths only the other side knows go straight there.

use std::ops::Range;

use bytemuck::Pod;

use super::data::{self, Blocks, Scratch, copy};
use super::{Parts, Root, Team, Terms, Tiers};
use crate::error::Result;
use crate::group::Group;
use crate::memory::ValidBuffer;

/// One rank's view of a collective in progress on an intercommunicator.
pub struct Sides<'a> {
    own: Tiers<'a>,
    /// It only names the ranks that messages go to and come from.
    other: Team<'a>,
}

impl<'a> Sides<'a> {
    pub(in crate::comm) fn new(own: Tiers<'a>, remote: &'a Group) -> Self {
        Self { own, other: own.all.among(remote, own.all.rank()) }
    }

    fn leads(&self) -> bool {
        self.own.all.rank() == 0
    }

    /// Gives this side what the other leader sends, for what this one does.
    async fn swap(&self, ours: ValidBuffer<'_>, theirs: ValidBuffer<'_>) -> Result<()> {
        if self.leads() {
            self.other.exchange(0, ours, 0, theirs).await?;
        }
        self.own.broadcast(theirs, 0).await
    }

    pub(in crate::comm) async fn swap_pod<T: Pod>(
        &self,
        ours: &[T],
        theirs: &mut [T],
    ) -> Result<()> {
        self.swap(data::of(ours), data::of_mut(theirs)).await
    }

    /// What this side's leader has given as `mine`, and what the other's has.
    pub(in crate::comm) async fn of_leaders<T: Pod>(&self, mine: T) -> Result<[T; 2]> {
        let mut both = [mine; 2];
        if self.leads() {
            self.other.swap_pod(0, &[mine], &mut both[1..]).await?;
        }
        self.own.broadcast(data::of_mut(&mut both), 0).await?;
        Ok(both)
    }

    pub(super) async fn barrier(&self) -> Result<()> {
        self.own.barrier().await?;
        self.swap(ValidBuffer::empty(), ValidBuffer::empty()).await
    }

    pub(super) async fn broadcast(&self, buffer: ValidBuffer<'_>, root: Root) -> Result<()> {
        match root {
            Root::Here => self.other.send(0, buffer).await,
            Root::Beside => Ok(()),
            Root::Rank(root) => {
                if self.leads() {
                    self.other.recv(root, buffer).await?;
                }
                self.own.broadcast(buffer, 0).await
            }
        }
    }

    /// At the leader, room for a block like `mine` from each rank of this side.
    fn room_for_all(&self, mine: ValidBuffer<'_>) -> Result<Scratch> {
        let blocks = if self.leads() { self.own.all.size() } else { 0 };
        Scratch::new(mine.len().saturating_mul(blocks as usize))
    }

    /// At the leader, the equal blocks of this side.
    async fn gathered(&self, mine: ValidBuffer<'_>) -> Result<Scratch> {
        let all = self.room_for_all(mine)?;
        self.own.all.gather(Some(mine), Blocks { all: all.get(), each: mine.len() }, 0).await?;
        Ok(all)
    }

    pub(super) async fn gather(
        &self,
        mine: ValidBuffer<'_>,
        all: &Parts,
        root: Root,
    ) -> Result<()> {
        match (root, all.as_equal()) {
            (Root::Beside, _) => Ok(()),
            (Root::Here, Some(Blocks { all, .. })) => self.other.recv(0, all).await,
            (Root::Here, None) => self.other.exchange_each([], (0..).zip(all.iter())).await,
            (Root::Rank(root), Some(_)) => self.pass_on(self.gathered(mine).await?, root).await,
            (Root::Rank(root), None) => self.other.send(root, mine).await,
        }
    }

    /// Has the leader send what it has `collected` to the other side's `root`.
    async fn pass_on(&self, collected: Scratch, root: u32) -> Result<()> {
        if self.leads() { self.other.send(root, collected.get()).await } else { Ok(()) }
    }

    pub(super) async fn scatter(
        &self,
        all: &Parts,
        mine: ValidBuffer<'_>,
        root: Root,
    ) -> Result<()> {
        match (root, all.as_equal()) {
            (Root::Beside, _) => Ok(()),
            (Root::Here, Some(Blocks { all, .. })) => self.other.send(0, all).await,
            (Root::Here, None) => self.other.send_each((0..).zip(all.iter())).await,
            (Root::Rank(root), Some(_)) => {
                let all = self.room_for_all(mine)?;
                if self.leads() {
                    self.other.recv(root, all.get()).await?;
                }
                let all = Blocks { all: all.get(), each: mine.len() };
                self.own.all.scatter(all, Some(mine), 0).await
            }
            (Root::Rank(root), None) => self.other.recv(root, mine).await,
        }
    }

    pub(super) async fn allgather(&self, mine: ValidBuffer<'_>, all: &Parts) -> Result<()> {
        if let Some(Blocks { all, .. }) = all.as_equal() {
            return self.swap(self.gathered(mine).await?.get(), all).await;
        }
        let packed = all.staging()?;
        let incoming = (0..self.other.size()).filter(|_| self.leads());
        let incoming = incoming.map(|rank| (rank, packed.one(rank)));
        self.other.exchange_each([(0, mine)], incoming).await?;
        self.own.broadcast(packed.of(0..self.other.size()), 0).await?;
        (0..).zip(all.iter()).try_for_each(|(rank, block)| copy(block, packed.one(rank)))
    }

    pub(super) async fn alltoall(&self, send: &Parts, recv: &Parts) -> Result<()> {
        let around = self.own.all.size().max(self.other.size());
        self.other.exchange_blocks(0..around, |rank| send.one(rank), |rank| recv.one(rank)).await
    }

    /// At the leader, the reduction over this side.
    async fn reduced(&self, terms: &Terms) -> Result<Scratch> {
        let mine = terms.mine();
        let sum = Scratch::like(if self.leads() { mine } else { ValidBuffer::empty() })?;
        self.own.reduce(mine, sum.get(), terms.op(), 0).await?;
        Ok(sum)
    }

    pub(super) async fn reduce(&self, terms: &Terms, root: Root) -> Result<()> {
        match root {
            Root::Beside => Ok(()),
            Root::Here => self.other.recv(0, terms.result()).await,
            Root::Rank(root) => self.pass_on(self.reduced(terms).await?, root).await,
        }
    }

    pub(super) async fn allreduce(&self, terms: &Terms) -> Result<()> {
        self.swap(self.reduced(terms).await?.get(), terms.result()).await
    }

    pub(super) async fn reduce_scatter(
        &self,
        terms: &Terms,
        part: impl Fn(u32) -> Range<usize>,
    ) -> Result<()> {
        let ours = self.reduced(terms).await?;
        let theirs = Scratch::like(ours.get())?;
        if self.leads() {
            self.other.exchange(0, ours.get(), 0, theirs.get()).await?;
        }
        let result = terms.result().elements(0..part(self.own.all.rank()).len());
        self.own.all.scatterv(|rank| theirs.get().elements(part(rank)), Some(result), 0).await
    }
}
