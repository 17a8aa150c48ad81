//! Intercommunicators, which join two disjoint groups.
//!
//! The two sides agree on anything in the same way: their leaders swap values, and each tells
//! its own side.

use super::messages::check_tag;
use super::{Comm, Lane};
use crate::collective::Team;
use crate::error::{Result, ensure, error};
use crate::group::Group;

/// What both sides of an intercommunicator have settled for a new communicator.
pub(super) struct Agreement {
    pub context: u64,
    /// Whether this side's ranks come first, if the two are merged.
    first: bool,
}

impl Comm {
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
                let leaders = Team::new(runtime, &pair, 0, bridge.lane(Lane::Leaders)).tagged(tag);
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

    pub(super) async fn agree_across(&self, high: bool) -> Result<Agreement> {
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
