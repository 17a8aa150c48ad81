//! New communicators from old ones.
//!
//! One member of each new communicator draws its context, so no two in the job share one. Each kind
//! of call has its own tag, so ranks that disagree on the call never take data for a context.
//!
//! The two sides of an intercommunicator agree on anything in the same way: their leaders swap
//! values, and each tells its own side.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use farside_datatype::Op;

use super::collective::Team;
use super::messages::check_tag;
use super::{Among, Comm, Subcontext};
use crate::error::{Result, ensure, error};
use crate::group::Group;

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

/// What both sides of an intercommunicator have settled for a new communicator.
struct Agreement {
    context: u64,
    /// Whether this side's ranks come first, if the two are merged.
    first: bool,
}

impl Comm {
    /// The same members in a new context. Collective.
    pub fn dup(&self) -> Result<Self> {
        let context = self.block_on("dup", async {
            if self.is_inter() {
                Ok(self.agree_across(false).await?.context)
            } else {
                agree_on_context(self.founders(self.group(), self.rank(), DUP_TAG)).await
            }
        })?;
        Ok(Self::with_members(Arc::clone(&self.0.members), context))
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
    pub fn split(&self, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        self.split_among(Among::All, colour, key)
    }

    /// One communicator for each host, of the ranks that `join`, ordered as by
    /// [`split`](Self::split). Collective.
    pub fn split_shared(&self, join: bool, key: i32) -> Result<Option<Self>> {
        self.split_among(Among::Neighbours, join.then_some(0), key)
    }

    /// The communicator of `group`, for its members. Collective over this communicator, whose
    /// ranks pass groups that are equal or disjoint.
    pub fn create(&self, group: &Group) -> Result<Option<Self>> {
        self.create_on(group, CREATE_TAG)
    }

    /// As [`create`](Self::create), but collective over `group` only. `tag` tells apart calls
    /// that run at once.
    pub fn create_group(&self, group: &Group, tag: i32) -> Result<Option<Self>> {
        check_tag(tag)?;
        self.create_on(group, tag)
    }

    fn founders<'a>(&'a self, group: &'a Group, rank: u32, tag: i32) -> Team<'a> {
        Team::new(self.runtime(), group, rank, self.subcontext(Subcontext::Contexts)).tagged(tag)
    }

    fn split_among(&self, among: Among, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        let mine = Ballot {
            context: self.runtime().new_context(),
            colour: colour.map_or(-1, i64::from),
            key: key.into(),
        };
        let label = (self.subcontext(Subcontext::Contexts), SPLIT_TAG);
        let ballots = self.gather_values("split", &[mine], among, Some(label))?;
        if colour.is_none() {
            return Ok(None);
        }
        let mut members: Vec<(u32, Ballot)> = (self.group_among(among).iter().zip(ballots))
            .filter(|(_, ballot)| ballot.colour == mine.colour)
            .collect();
        members.sort_by_key(|(_, ballot)| ballot.key);
        let group = Group::of(members.iter().map(|&(world_rank, _)| world_rank));
        let context = members[0].1.context;
        Ok(Some(Self::new(self.runtime(), group, None, context)))
    }

    fn create_on(&self, group: &Group, tag: i32) -> Result<Option<Self>> {
        self.ensure_intra("create")?;
        if let Some(stranger) = group.iter().find(|&member| !self.group().has(member)) {
            return Err(error!(
                Group,
                "the group has world rank {stranger}, which is not in {self}"
            ));
        }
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
        let agreed = self.block_on("merge", self.agree_across(high))?;
        let group =
            if agreed.first { self.group().union(remote) } else { remote.union(self.group()) };
        Ok(Self::new(self.runtime(), group, None, agreed.context))
    }

    async fn agree_across(&self, high: bool) -> Result<Agreement> {
        let mut agreed = [0; 2];
        if self.rank() == 0 {
            let runtime = self.runtime();
            let pair = Group::of([runtime.rank(), self.peer(0)?]);
            let ours = [high.into(), runtime.rank().into(), runtime.new_context()];
            let mut theirs = [0; 3];
            let leaders = self.team_of(&pair, 0);
            leaders.swap_pod(1, &ours, &mut theirs).await?;
            agreed = [ours.min(theirs)[2], (ours < theirs).into()];
        }
        self.team().broadcast_pod(&mut agreed, 0).await?;
        Ok(Agreement { context: agreed[0], first: agreed[1] != 0 })
    }

    /// Returns when every rank on both sides has called it.
    pub(crate) async fn barrier_across(&self) -> Result<()> {
        self.team().barrier().await?;
        self.agree_across(false).await.map(drop)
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
