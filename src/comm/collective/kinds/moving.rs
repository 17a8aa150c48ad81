//! The collectives that only move data.

use super::{Collective, Root, check_in_place};
use crate::comm::Comm;
use crate::comm::collective::{Meeting, Parts, Sides, Tiers};
use crate::error::{Result, ensure};
use crate::memory::{HeldBuffer, ValidBuffer};

/// Ends when every rank has begun it; on an intercommunicator, every rank of both sides.
pub struct Barrier;

impl Collective for Barrier {
    const NAME: &str = "barrier";

    #[inline(always)]
    fn check(&self, _: &Comm) -> Result<()> {
        Ok(())
    }

    #[inline(always)]
    fn meet(&self, meeting: Meeting<'_>) -> Option<Result<()>> {
        Some(meeting.barrier())
    }

    async fn within(&self, tiers: &Tiers<'_>) -> Result<()> {
        tiers.barrier().await
    }

    async fn across(&self, sides: &Sides<'_>) -> Result<()> {
        sides.barrier().await
    }
}

/// Copies the root's `buffer` into every other rank's.
pub struct Broadcast {
    /// What the root sends, and where the others receive it.
    pub buffer: HeldBuffer,
    /// The sender.
    pub root: Root,
}

impl Collective for Broadcast {
    const NAME: &str = "broadcast";

    #[inline(always)]
    fn check(&self, comm: &Comm) -> Result<()> {
        self.root.check(comm)
    }

    #[inline(always)]
    fn meet(&self, meeting: Meeting<'_>) -> Option<Result<()>> {
        Some(meeting.broadcast(self.buffer.get(), self.root.rank()))
    }

    async fn within(&self, tiers: &Tiers<'_>) -> Result<()> {
        tiers.broadcast(self.buffer.get(), self.root.rank()).await
    }

    async fn across(&self, sides: &Sides<'_>) -> Result<()> {
        sides.broadcast(self.buffer.get(), self.root).await
    }
}

#[inline(always)]
fn get(buffer: &Option<HeldBuffer>) -> Option<ValidBuffer<'_>> {
    buffer.as_ref().map(HeldBuffer::get)
}

/// Checks a collective between a `root` that has `all` blocks, and ranks that each have one.
#[inline(always)]
fn check_rooted(comm: &Comm, root: Root, in_place: bool, all: &Parts) -> Result<()> {
    root.check(comm)?;
    check_in_place(comm, in_place)?;
    if root.is_here(comm) {
        return all.check(comm);
    }
    ensure!(!in_place, Buffer, "only the root, rank {}, may work in place", root.rank());
    Ok(())
}

/// Collects every rank's block in the root's.
pub struct Gather {
    /// This rank's block.
    pub mine: Option<HeldBuffer>,
    /// The root's blocks. All ranks give the same kind.
    pub all: Parts,
    /// The receiver.
    pub root: Root,
}

impl Collective for Gather {
    const NAME: &str = "gather";

    #[inline(always)]
    fn check(&self, comm: &Comm) -> Result<()> {
        check_rooted(comm, self.root, self.mine.is_none(), &self.all)
    }

    #[inline(always)]
    fn meet(&self, meeting: Meeting<'_>) -> Option<Result<()>> {
        Some(meeting.gather(get(&self.mine), |rank| self.all.one(rank), self.root.rank()))
    }

    async fn within(&self, tiers: &Tiers<'_>) -> Result<()> {
        let (mine, root) = (get(&self.mine), self.root.rank());
        match self.all.as_equal() {
            Some(all) => tiers.all.gather(mine, all, root).await,
            None => tiers.all.gatherv(mine, |rank| self.all.one(rank), root).await,
        }
    }

    async fn across(&self, sides: &Sides<'_>) -> Result<()> {
        sides.gather(apart(&self.mine), &self.all, self.root).await
    }
}

/// A buffer on an intercommunicator.
fn apart(buffer: &Option<HeldBuffer>) -> ValidBuffer<'_> {
    get(buffer).expect("`check` refuses to work in place")
}

/// Deals the root's blocks out, one to each rank.
pub struct Scatter {
    /// The root's blocks. All ranks give the same kind.
    pub all: Parts,
    /// Where this rank's goes.
    pub mine: Option<HeldBuffer>,
    /// The sender.
    pub root: Root,
}

impl Collective for Scatter {
    const NAME: &str = "scatter";

    #[inline(always)]
    fn check(&self, comm: &Comm) -> Result<()> {
        check_rooted(comm, self.root, self.mine.is_none(), &self.all)
    }

    #[inline(always)]
    fn uses_board(&self) -> bool {
        self.all.as_equal().is_some()
    }

    #[inline(always)]
    fn meet(&self, meeting: Meeting<'_>) -> Option<Result<()>> {
        Some(meeting.scatter(self.all.as_equal()?, get(&self.mine), self.root.rank()))
    }

    async fn within(&self, tiers: &Tiers<'_>) -> Result<()> {
        let (mine, root) = (get(&self.mine), self.root.rank());
        match self.all.as_equal() {
            Some(all) => tiers.all.scatter(all, mine, root).await,
            None => tiers.all.scatterv(|rank| self.all.one(rank), mine, root).await,
        }
    }

    async fn across(&self, sides: &Sides<'_>) -> Result<()> {
        sides.scatter(&self.all, apart(&self.mine), self.root).await
    }
}

/// Collects every rank's block in every rank's blocks.
pub struct Allgather {
    /// This rank's block.
    pub mine: Option<HeldBuffer>,
    /// Where those of all ranks go.
    pub all: Parts,
}

impl Collective for Allgather {
    const NAME: &str = "allgather";

    #[inline(always)]
    fn check(&self, comm: &Comm) -> Result<()> {
        check_in_place(comm, self.mine.is_none())?;
        self.all.check(comm)
    }

    #[inline(always)]
    fn meet(&self, meeting: Meeting<'_>) -> Option<Result<()>> {
        Some(match self.all.as_equal() {
            Some(all) => meeting.allgather(get(&self.mine), all),
            None => meeting.allgatherv(get(&self.mine), &self.all),
        })
    }

    async fn within(&self, tiers: &Tiers<'_>) -> Result<()> {
        match self.all.as_equal() {
            Some(all) => tiers.allgather(get(&self.mine), all).await,
            None => tiers.allgatherv(get(&self.mine), &self.all).await,
        }
    }

    async fn across(&self, sides: &Sides<'_>) -> Result<()> {
        sides.allgather(apart(&self.mine), &self.all).await
    }
}

/// Copies block `j` of rank `i`'s `send` to block `i` of rank `j`'s `recv`.
pub struct Alltoall {
    /// A block for each rank.
    pub send: Option<Parts>,
    /// A block from each, of the same kind.
    pub recv: Parts,
}

impl Collective for Alltoall {
    const NAME: &str = "alltoall";

    #[inline(always)]
    fn check(&self, comm: &Comm) -> Result<()> {
        check_in_place(comm, self.send.is_none())?;
        self.send.iter().chain([&self.recv]).try_for_each(|parts| parts.check(comm))
    }

    #[inline(always)]
    fn uses_board(&self) -> bool {
        self.recv.as_equal().is_some()
    }

    #[inline(always)]
    fn meet(&self, meeting: Meeting<'_>) -> Option<Result<()>> {
        let send = self.send.as_ref().unwrap_or(&self.recv);
        Some(meeting.alltoall(send.as_equal()?, self.recv.as_equal()?))
    }

    async fn within(&self, tiers: &Tiers<'_>) -> Result<()> {
        tiers.all.alltoall(self.send.as_ref(), &self.recv).await
    }

    async fn across(&self, sides: &Sides<'_>) -> Result<()> {
        let send = self.send.as_ref().expect("`check` refuses to work in place");
        sides.alltoall(send, &self.recv).await
    }
}

/// Moves blocks between neighbours. Those between two ranks match in the order of their lists.
pub struct Exchange {
    /// Each block that this rank sends, after the rank that it is for.
    pub send: Vec<(u32, HeldBuffer)>,
    /// Each that it receives, after the rank that it is from.
    pub recv: Vec<(u32, HeldBuffer)>,
}

impl Collective for Exchange {
    const NAME: &str = "exchange between neighbours";

    fn check(&self, comm: &Comm) -> Result<()> {
        comm.ensure_intra(Self::NAME)?;
        self.send.iter().chain(&self.recv).try_for_each(|&(rank, _)| comm.peer(rank).map(drop))
    }

    fn uses_board(&self) -> bool {
        false
    }

    async fn within(&self, tiers: &Tiers<'_>) -> Result<()> {
        let [send, recv] = [&self.send, &self.recv].map(|blocks| {
            blocks.iter().map(|(rank, block)| (*rank, block.get())).filter(|(_, it)| it.len() > 0)
        });
        tiers.all.exchange_each(send, recv).await
    }
}
