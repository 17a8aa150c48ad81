//! Collectives that know which ranks share a host.
//!
//! The ranks of a host work among themselves, and only their leader talks to other hosts. So the rounds
//! between hosts, and the bytes that leave each, are those of a job with one rank on each.

use std::ops::Range;

use farside_datatype::{Element, Op};

use super::data::{self, Blocks, Scratch, copy};
use super::hosts::{Hosts, Spread};
use super::meeting::{Meeting, Seat, Sum};
use super::{Parts, Reduction, Team};
use crate::error::Result;
use crate::memory::ValidBuffer;

/// One rank's view of a collective in progress. Ranks are those of `all`.
#[derive(Clone, Copy)]
pub struct Tiers<'a> {
    pub(in crate::comm) all: Team<'a>,
    /// Unless one tier has them all.
    spread: Option<&'a Spread>,
    near: Near<'a>,
}

/// The lower tier. Only a blocking call has a seat.
#[derive(Clone, Copy)]
struct Near<'a> {
    team: Team<'a>,
    seat: Option<&'a Seat>,
}

impl<'a> Tiers<'a> {
    /// By messages alone.
    #[inline(always)]
    pub(in crate::comm) fn new(all: Team<'a>, hosts: &'a Hosts) -> Self {
        let spread = if let Hosts::Several(spread) = hosts { Some(&**spread) } else { None };
        let team = spread.map_or(all, |spread| all.among(&spread.near, spread.position));
        Self { all, spread, near: Near { team, seat: None } }
    }

    /// By messages alone, in one tier.
    pub(in crate::comm) fn flat(all: Team<'a>) -> Self {
        Self::new(all, &Hosts::Apart)
    }

    /// The members on this host, unless each has its own.
    pub(in crate::comm) fn near(&self) -> Team<'a> {
        self.near.team
    }

    #[inline(always)]
    pub(in crate::comm) fn seated(mut self, seat: Option<&'a Seat>) -> Self {
        self.near.seat = seat;
        self
    }

    /// Has its messages carry this `context` and `tag`.
    pub(in crate::comm) fn labelled(mut self, context: u64, tag: i32) -> Self {
        for team in [&mut self.all, &mut self.near.team] {
            *team = team.in_context(context).tagged(tag);
        }
        self
    }

    /// The lower tier alone.
    pub(in crate::comm) fn lower(self) -> Self {
        Self { all: self.near.team, spread: None, ..self }
    }

    /// The upper tier, if this rank is in it.
    fn leaders(&self, spread: &'a Spread) -> Option<Team<'a>> {
        (spread.position == 0).then(|| self.all.among(&spread.leaders, spread.host))
    }

    /// The position of the host of `root`, and its own there if that is this host.
    fn locate(&self, spread: &Spread, root: u32) -> (u32, Option<u32>) {
        let member = self.all.group().member(root);
        (spread.host_of(self.all.runtime(), member), spread.near.rank_of(member))
    }

    /// The tiers that keep the order which `op` needs.
    #[inline(always)]
    fn ordered_for(self, op: &Reduction) -> Self {
        match (op, self.spread) {
            (Reduction::User(_), Some(Spread { starts: None, .. })) => Self::flat(self.all),
            _ => self,
        }
    }

    pub(crate) async fn barrier(&self) -> Result<()> {
        let near = self.near;
        let Some(spread) = self.spread else {
            return match near.meeting() {
                Some(meeting) => meeting.barrier(),
                None => near.team.barrier().await,
            };
        };
        let nothing = ValidBuffer::empty();
        near.reduce(nothing, nothing, &Reduction::Predefined(Op::BitOr), 0).await?;
        if let Some(leaders) = self.leaders(spread) {
            leaders.barrier().await?;
        }
        near.broadcast(nothing, 0).await
    }

    pub(crate) async fn broadcast(&self, buffer: ValidBuffer<'_>, root: u32) -> Result<()> {
        let Some(spread) = self.spread else { return self.near.broadcast(buffer, root).await };
        let (host, position) = self.locate(spread, root);
        if let Some(position @ 1..) = position {
            self.near.broadcast(buffer, position).await?;
        }
        if let Some(leaders) = self.leaders(spread) {
            leaders.broadcast(buffer, host).await?;
        }
        if let None | Some(0) = position {
            self.near.broadcast(buffer, 0).await?;
        }
        Ok(())
    }

    pub(crate) async fn reduce(
        &self,
        mine: ValidBuffer<'_>,
        result: ValidBuffer<'_>,
        op: &Reduction,
        root: u32,
    ) -> Result<()> {
        let Self { spread, near, all } = self.ordered_for(op);
        let Some(spread) = spread else { return near.reduce(mine, result, op, root).await };
        let (host, position) = self.locate(spread, root);
        let Some(leaders) = self.leaders(spread) else {
            near.reduce(mine, result, op, 0).await?;
            return if all.rank() == root { near.team.recv(0, result).await } else { Ok(()) };
        };
        let staging = (all.rank() != root).then(|| Scratch::like(mine)).transpose()?;
        let sum = staging.as_ref().map_or(result, Scratch::get);
        near.reduce(mine, sum, op, 0).await?;
        leaders.reduce(sum, sum, op, host).await?;
        match position {
            Some(position @ 1..) => near.team.send(position, sum).await,
            _ => Ok(()),
        }
    }

    pub(crate) async fn allreduce(
        &self,
        mine: ValidBuffer<'_>,
        result: ValidBuffer<'_>,
        op: &Reduction,
    ) -> Result<()> {
        let Self { spread, near, .. } = self.ordered_for(op);
        let Some(spread) = spread else {
            return match near.meeting_for(op, mine, Some(result)) {
                Some((meeting, sum)) => meeting.reduce(sum, true),
                None => near.team.allreduce(mine, result, op).await,
            };
        };
        near.reduce(mine, result, op, 0).await?;
        if let Some(leaders) = self.leaders(spread) {
            leaders.allreduce(result, result, op).await?;
        }
        near.broadcast(result, 0).await
    }

    /// Leaves at `result` this rank's `part` of the elements of the reduction of all ranks' `mine`.
    pub(crate) async fn reduce_scatter(
        &self,
        mine: ValidBuffer<'_>,
        part: impl Fn(u32) -> Range<usize>,
        result: ValidBuffer<'_>,
        op: &Reduction,
    ) -> Result<()> {
        if self.spread.is_none() && self.all.suits_pairwise(mine, op) {
            return self.all.reduce_pairwise(|rank| mine.elements(part(rank)), result, op).await;
        }
        let sum = Scratch::like(mine)?;
        self.allreduce(mine, sum.get(), op).await?;
        copy(result, sum.get().elements(part(self.all.rank())))
    }

    pub(super) async fn allgather(
        &self,
        mine: Option<ValidBuffer<'_>>,
        all: Blocks<'_>,
    ) -> Result<()> {
        if let Some(meeting) = self.near.meeting().filter(|_| self.spread.is_none()) {
            return meeting.allgather(mine, all);
        }
        if let Some(mine) = mine {
            copy(all.one(self.all.rank()), mine)?;
        }
        self.share_parts(|ranks| all.of(ranks)).await
    }

    pub(super) async fn allgatherv(
        &self,
        mine: Option<ValidBuffer<'_>>,
        all: &Parts,
    ) -> Result<()> {
        let (packed, rank) = (all.staging()?, self.all.rank());
        copy(packed.one(rank), mine.unwrap_or(all.one(rank)))?;
        self.share_parts(|ranks| packed.of(ranks)).await?;
        (0..).zip(all.iter()).try_for_each(|(rank, block)| copy(block, packed.one(rank)))
    }

    /// Gives every rank all the parts, when each has its own. A host's parts must lie together.
    async fn share_parts<'b>(&self, part: impl Fn(Range<u32>) -> ValidBuffer<'b>) -> Result<()> {
        let Some((spread, starts)) = self.spread.and_then(|it| Some((it, it.starts.as_deref()?)))
        else {
            return self.all.spread(part, None).await;
        };
        let ranks = |hosts: Range<u32>| starts[hosts.start as usize]..starts[hosts.end as usize];
        let own = ranks(spread.host..spread.host + 1);
        self.near.team.ascend(0, |near| part(own.start + near.start..own.start + near.end)).await?;
        if let Some(leaders) = self.leaders(spread) {
            leaders.spread(|hosts| part(ranks(hosts)), None).await?;
        }
        self.near.broadcast(part(0..self.all.size()), 0).await
    }

    pub(crate) async fn allreduce_pod<T: Element>(&self, values: &mut [T], op: Op) -> Result<()> {
        let (values, op) = (data::of_elements(values), Reduction::Predefined(op));
        op.check(values.raw().layout)?;
        self.allreduce(values, values, &op).await
    }
}

impl<'a> Near<'a> {
    #[inline(always)]
    fn meeting(self) -> Option<Meeting<'a>> {
        self.seat.zip(self.team.call()).map(|(seat, what)| Meeting::new(self.team, seat, what))
    }

    fn meeting_for<'b>(
        self,
        op: &Reduction,
        mine: ValidBuffer<'b>,
        result: Option<ValidBuffer<'b>>,
    ) -> Option<(Meeting<'a>, Sum<'b>)> {
        Sum::new(op, mine, result).and_then(|sum| Some((self.meeting()?, sum)))
    }

    async fn broadcast(&self, buffer: ValidBuffer<'_>, root: u32) -> Result<()> {
        match self.meeting() {
            Some(meeting) => meeting.broadcast(buffer, root),
            None => self.team.broadcast(buffer, root).await,
        }
    }

    async fn reduce(
        &self,
        mine: ValidBuffer<'_>,
        result: ValidBuffer<'_>,
        op: &Reduction,
        root: u32,
    ) -> Result<()> {
        match self.meeting_for(op, mine, (self.team.rank() == root).then_some(result)) {
            Some((meeting, sum)) => meeting.reduce(sum, false),
            None => self.team.reduce(mine, result, op, root).await,
        }
    }
}
