//! The three forms of a collective: blocking, nonblocking and persistent. A few on plain values have short names.

use std::borrow::Borrow;
use std::sync::Arc;

use bytemuck::Pod;
use farside_datatype::{Element, Op};

use super::data::{self, Blocks, Detached};
use super::{Allreduce, Barrier, Broadcast, Collective, Reduction, Root, Sides, Terms, Tiers};
use crate::comm::{Among, Comm};
use crate::error::Result;
use crate::progress::Pollers;
use crate::protocol::Request;

impl Comm {
    /// Runs a collective to its end.
    #[inline(always)]
    pub fn run<C: Collective>(&self, collective: &C) -> Result<()> {
        collective.check(self)?;
        if self.is_inter() {
            return self.across(C::NAME, async |sides| collective.across(sides).await);
        }
        if !collective.uses_board() {
            return self.by_messages(C::NAME, async |tiers| collective.within(&tiers).await);
        }
        self.try_meeting(
            C::NAME,
            #[inline(always)]
            |meeting| collective.meet(meeting),
        )
        .unwrap_or_else(|| self.meet(C::NAME, async |tiers| collective.within(&tiers).await))
    }

    /// Starts a collective. All ranks start theirs in the same order.
    pub fn start<C: Collective>(&self, collective: C) -> Result<Request> {
        collective.check(self)?;
        Ok(self.spawn::<C>(collective, self.0.tags.nonblocking()))
    }

    /// Prepares a collective to be started any number of times. All ranks prepare theirs in the same order.
    pub fn prepare<C: Collective>(&self, collective: C) -> Result<Persistent<C>> {
        collective.check(self)?;
        let tag = self.0.tags.persistent()?;
        Ok(Persistent { comm: self.clone(), collective: Arc::new(collective), tag })
    }

    fn spawn<C: Collective>(
        &self,
        collective: impl Borrow<C> + Send + 'static,
        tag: i32,
    ) -> Request {
        let pollers = collective.borrow().reduction().map_or(Pollers::Any, Reduction::pollers);
        let comm = self.clone();
        let run = async move {
            let (collective, tiers) = (collective.borrow(), comm.tiers(comm.team().tagged(tag)));
            match comm.remote_group() {
                None => collective.within(&tiers).await,
                Some(remote) => Box::pin(collective.across(&Sides::new(tiers, remote))).await,
            }
        };
        self.runtime().spawn_for(pollers, Detached(Box::pin(run)))
    }

    /// Returns when every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.run(&Barrier)
    }

    /// Gives every rank the root's `values`.
    pub fn broadcast_pod<T: Pod>(&self, values: &mut [T], root: u32) -> Result<()> {
        self.ensure_intra(Broadcast::NAME)?;
        self.run(&Broadcast { buffer: data::of_mut(values).hold(), root: Root::Rank(root) })
    }

    /// Replaces each of `values` with its reduction over all ranks.
    pub fn allreduce_pod<T: Element>(&self, values: &mut [T], op: Op) -> Result<()> {
        self.run(&Allreduce(Terms::in_place(data::of_elements(values), op)?))
    }

    /// Every rank's `mine`, which are equally long, in rank order.
    pub fn allgather_pod<T: Pod>(&self, mine: &[T]) -> Result<Vec<T>> {
        self.gather_values("allgather", mine, Among::All, None)
    }

    /// The `mine` of each of [`neighbours`](Self::neighbours). Collective over them only.
    pub fn allgather_neighbours<T: Pod>(&self, mine: T) -> Result<Vec<T>> {
        self.gather_values("allgather on this host", &[mine], Among::Neighbours, None)
    }

    /// The `mine` of each rank `among` some of this side. Its messages have the `label` of a context and a tag, if
    /// one is given.
    pub(in crate::comm) fn gather_values<T: Pod>(
        &self,
        call: &str,
        mine: &[T],
        among: Among,
        label: Option<(u64, i32)>,
    ) -> Result<Vec<T>> {
        // This rank's are in place, wherever that is.
        let mut values = mine.repeat(self.group_among(among).len() as usize);
        let all = Blocks { all: data::of_mut(&mut values), each: size_of_val(mine) };
        let by_tiers = async |tiers: Tiers<'_>| {
            let tiers = if among == Among::All { tiers } else { self.among_neighbours(tiers) };
            label
                .map_or(tiers, |(context, tag)| tiers.labelled(context, tag))
                .allgather(None, all)
                .await
        };
        self.try_meeting(call, |meeting| Some(meeting.allgather(None, all)))
            .unwrap_or_else(|| self.meet(call, by_tiers))?;
        Ok(values)
    }
}

/// A collective that can be started again each time that it has ended. It has a tag of its own, so ranks may
/// start several in different orders.
pub struct Persistent<C> {
    comm: Comm,
    collective: Arc<C>,
    tag: i32,
}

impl<C: Collective> Persistent<C> {
    /// Starts it on what its buffers hold now.
    pub fn start(&self) -> Request {
        self.comm.spawn::<C>(Arc::clone(&self.collective), self.tag)
    }
}
