//! New communicators from old ones.
//!
//! One member of each new communicator draws its context, so no two in the job share one. Each kind
//! of call has its own tag, so ranks that disagree on the call never take data for a context.
//!
//! The two sides of an intercommunicator agree on anything in the same way: their leaders swap
//! values, and each tells its own side.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};
use farside_datatype::Op;

use super::collective::{Collective, Sides, Team, Tiers};
use super::messages::check_tag;
use super::{Among, Comm, Subcontext};
use crate::error::{Result, ensure, error};
use crate::group::Group;
use crate::protocol::Request;

const DUP_TAG: i32 = -1;
const CREATE_TAG: i32 = -2;
const SPLIT_TAG: i32 = -3;
const AGREE_TAG: i32 = -4;

/// What a rank tells the others in a split.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ballot {
    /// The new communicator's context, should this rank come first in it.
    context: u64,
    /// Negative for a rank that joins none.
    colour: i64,
    key: i64,
}

/// Has all ranks give a new communicator the context that one of them has drawn for it.
struct Duplication(Comm);

impl Duplication {
    fn of(comm: &Comm) -> Self {
        Self(Comm::with_members(Arc::clone(&comm.0.members), comm.runtime().new_context()))
    }

    fn settle(&self, context: u64) {
        self.0.0.context.store(context, Relaxed);
    }
}

impl Collective for Duplication {
    const NAME: &str = "dup";

    fn check(&self, _: &Comm) -> Result<()> {
        Ok(())
    }

    async fn within(&self, tiers: &Tiers<'_>) -> Result<()> {
        agree_on_context(tiers.all).await.map(|context| self.settle(context))
    }

    async fn across(&self, sides: &Sides<'_>) -> Result<()> {
        sides.of_leaders(self.0.context()).await.map(|[ours, theirs]| self.settle(ours.min(theirs)))
    }
}

impl Comm {
    /// The same members in a new context. Collective.
    pub fn dup(&self) -> Result<Self> {
        let new = Duplication::of(self);
        if self.is_inter() {
            self.run(&new)?;
        } else {
            let founders = Tiers::flat(self.founders(self.group(), self.rank(), DUP_TAG));
            self.block_on(Duplication::NAME, new.within(&founders))?;
        }
        Ok(new.0)
    }

    /// Starts a [`dup`](Self::dup). The new communicator is for use once the request is complete.
    pub fn start_dup(&self) -> Result<(Self, Request)> {
        let new = Duplication::of(self);
        Ok((new.0.clone(), self.start(new)?))
    }

    /// As [`dup`](Self::dup), by an ordinary broadcast. It is for a call that goes on to check that all ranks
    /// are in it.
    pub(crate) fn dup_quickly(&self) -> Result<Self> {
        let mut context = [self.runtime().new_context()];
        self.broadcast_pod(&mut context, 0)?;
        Ok(Self::with_members(Arc::clone(&self.0.members), context[0]))
    }

    /// As [`dup`](Self::dup), but returns only when every rank has called it, and gives all of
    /// them `None` unless they have the same `signature`.
    pub fn dup_if_agreed(&self, call: &str, signature: u64) -> Result<Option<Self>> {
        self.ensure_intra(call)?;
        let mut largest = [self.runtime().new_context(), signature, !signature];
        let team = self.founders(self.group(), self.rank(), AGREE_TAG);
        self.block_on(call, self.tiers(team).allreduce_pod(&mut largest, Op::Max))?;
        let [context, highest, not_lowest] = largest;
        let agreed = (highest == !not_lowest)
            .then(|| Self::with_members(Arc::clone(&self.0.members), context));
        // It serves one window, which would not repay a board.
        Ok(agreed.inspect(|comm| _ = comm.0.seat.set(None)))
    }

    /// One communicator for each colour, ordered by `key` and then by rank. Collective.
    ///
    /// An intercommunicator gives one for each colour that both sides have.
    pub fn split(&self, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        self.split_among(Among::All, colour, key)
    }

    /// One communicator for each host, of the ranks that `join`, ordered as by
    /// [`split`](Self::split). Collective.
    pub fn split_shared(&self, join: bool, key: i32) -> Result<Option<Self>> {
        self.split_among(Among::Neighbours, join.then_some(0), key)
    }

    /// The communicator of `group`, for its members. Collective over this communicator, whose
    /// ranks pass groups that are equal or disjoint. On an intercommunicator, each side passes one group of its own.
    pub fn create(&self, group: &Group) -> Result<Option<Self>> {
        if self.is_inter() {
            self.check_subgroup(group)?;
            let rank = group.rank_of(self.runtime().rank());
            return self.split(rank.map(|_| 0), rank.unwrap_or(0) as i32);
        }
        self.create_on(group, CREATE_TAG)
    }

    /// As [`create`](Self::create), but collective over `group` only. `tag` tells apart calls
    /// that run at once.
    pub fn create_group(&self, group: &Group, tag: i32) -> Result<Option<Self>> {
        self.ensure_intra("creating a communicator among its members alone")?;
        check_tag(tag)?;
        self.create_on(group, tag)
    }

    fn founders<'a>(&'a self, group: &'a Group, rank: u32, tag: i32) -> Team<'a> {
        Team::new(self.runtime(), group, rank, self.subcontext(Subcontext::Contexts)).tagged(tag)
    }

    fn split_among(&self, among: Among, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        let runtime = self.runtime();
        let mine = Ballot {
            context: runtime.new_context(),
            colour: colour.map_or(-1, i64::from),
            key: key.into(),
        };
        let label = (self.subcontext(Subcontext::Contexts), SPLIT_TAG);
        let vote = |among| self.gather_values("split", &[mine], among, Some(label));
        // Who joins this rank of these voters, and the context of the first of them.
        let elect = |voters: &Group, ballots: Vec<Ballot>| {
            let mut members: Vec<(u32, Ballot)> = (voters.iter().zip(ballots))
                .filter(|(_, ballot)| colour.is_some() && ballot.colour == mine.colour)
                .filter(|(voter, _)| {
                    among == Among::All || runtime.neighbours().binary_search(voter).is_ok()
                })
                .collect();
            members.sort_by_key(|(_, ballot)| ballot.key);
            let context = members.first()?.1.context;
            Some((Group::of(members.iter().map(|&(world_rank, _)| world_rank)), context))
        };
        let Some(remote) = self.remote_group() else {
            let elected = elect(self.group_among(among), vote(among)?);
            return Ok(elected.map(|(group, context)| Self::new(runtime, group, None, context)));
        };
        let (ours, mut theirs) = (vote(Among::All)?, vec![mine; remote.len() as usize]);
        self.across("split", async |sides| sides.swap_pod(&ours, &mut theirs).await)?;
        let both = elect(self.group(), ours).zip(elect(remote, theirs));
        Ok(both
            .map(|(ours, theirs)| Self::new(runtime, ours.0, Some(theirs.0), ours.1.min(theirs.1))))
    }

    fn check_subgroup(&self, group: &Group) -> Result<()> {
        match group.iter().find(|&member| !self.group().has(member)) {
            Some(stranger) => {
                Err(error!(Group, "the group has world rank {stranger}, which is not in {self}"))
            }
            None => Ok(()),
        }
    }

    fn create_on(&self, group: &Group, tag: i32) -> Result<Option<Self>> {
        self.check_subgroup(group)?;
        let runtime = self.runtime();
        let Some(rank) = group.rank_of(runtime.rank()) else {
            return Ok(None);
        };
        let team = self.founders(group, rank, tag);
        let context = self.block_on("create", agree_on_context(team))?;
        Ok(Some(Self::new(runtime, group.clone(), None, context)))
    }

    /// Joins this communicator's group to another. Collective over both.
    ///
    /// Only the `leader` needs `bridge`: a communicator on which it reaches the other side's
    /// leader, and that leader's rank there.
    pub fn create_inter(
        &self,
        leader: u32,
        bridge: Option<(&Comm, u32)>,
        tag: i32,
    ) -> Result<Self> {
        self.ensure_intra("creating an intercommunicator")?;
        check_tag(tag)?;
        ensure!(
            leader < self.size(),
            Rank,
            "the leader is rank {leader}, but the communicator has {} ranks",
            self.size()
        );
        let (runtime, team) = (self.runtime(), self.team());
        let (context, remote) = self.block_on("creating an intercommunicator", async {
            let mut header = [0; 2];
            let mut remote = Vec::new();
            if self.rank() == leader {
                let (bridge, rank) = bridge.ok_or_else(|| {
                    error!(Communicator, "the leader needs a communicator to the other leader")
                })?;
                let pair = Group::of([runtime.rank(), bridge.peer(rank)?]);
                let leaders = Team::new(runtime, &pair, 0, bridge.subcontext(Subcontext::Leaders))
                    .tagged(tag);
                let ours = [runtime.new_context(), self.size().into()];
                leaders.swap_pod(1, &ours, &mut header).await?;
                header[0] = header[0].min(ours[0]);
                remote.resize(header[1] as usize, 0);
                let members: Vec<u32> = self.group().iter().collect();
                leaders.swap_pod(1, &members, &mut remote).await?;
            }
            team.broadcast_pod(&mut header, leader).await?;
            remote.resize(header[1] as usize, 0);
            team.broadcast_pod(&mut remote, leader).await?;
            Ok((header[0], Group::of(remote)))
        })?;
        if let Some(both) = remote.iter().find(|&member| self.group().has(member)) {
            return Err(error!(
                Communicator,
                "world rank {both} is on both sides of an intercommunicator"
            ));
        }
        Ok(Self::new(runtime, self.group().clone(), Some(remote), context))
    }

    /// One communicator of both sides, with the side that passes `high` last. Collective.
    pub fn merge(&self, high: bool) -> Result<Self> {
        let remote = self
            .remote_group()
            .ok_or_else(|| error!(Communicator, "only an intercommunicator can be merged"))?;
        let runtime = self.runtime();
        let mine = [high.into(), runtime.rank().into(), runtime.new_context()];
        let [ours, theirs] = self.across("merge", async |sides| sides.of_leaders(mine).await)?;
        let group =
            if ours < theirs { self.group().union(remote) } else { remote.union(self.group()) };
        Ok(Self::new(runtime, group, None, ours.min(theirs)[2]))
    }
}

async fn agree_on_context(team: Team<'_>) -> Result<u64> {
    let mut context = [0];
    if team.rank() == 0 {
        context = [team.runtime().new_context()];
    }
    team.broadcast_pod(&mut context, 0).await?;
    Ok(context[0])
}
