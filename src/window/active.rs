//! Active-target synchronisation: fence, and post, start, complete and wait.
//!
//! Each signal raises a counter in the receiver's control block. A neighbour raises it directly,
//! unless operations of its own are still on their way; then the signal follows them in the link.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use smallvec::SmallVec;

use super::{Assert, Flavor, Window};
use crate::error::error;
use crate::part::Control;
use crate::profile::Cause;
use crate::protocol::Completeness;
use crate::wire::ToServer;
use crate::{ErrorClass, Group, Result};

impl Window {
    /// Completes all operations to and from this rank, and waits for every rank. Collective.
    pub fn fence(&self, assert: Assert) -> Result<()> {
        self.runtime().await_deferred_lock()?;
        self.publish_part();
        let number = {
            let mut epochs = self.epochs.state();
            let was_used = !epochs.is_idle();
            let number = epochs.fence(assert)?;
            if was_used {
                self.runtime().deferred_lock().end_epoch();
            }
            self.close_all(&mut epochs, drop);
            number
        };
        // Between two ranks, the signal behind the operations completes them: no third rank can
        // leave the barrier and get to the target first.
        let (rank, size) = (u64::from(self.comm().rank()), u64::from(self.comm().size()));
        let goal = if size > 2 { Completeness::Remote } else { self.before_a_signal() };
        let fault = set_aside(self.targets.flush_dirty("fence", goal))?;
        for round in (0..u32::BITS).take_while(|round| 1 << round < size) {
            let wrap = |rank: u64| (if rank >= size { rank - size } else { rank }) as u32;
            let (to, from) = (wrap(rank + (1 << round)), wrap(rank + size - (1 << round)));
            self.signal(to, ToServer::Arrive { window: self.targets.id(), round }, |control| {
                &control.arrivals()[round as usize]
            })?;
            let arrivals = &self.part().control().arrivals()[round as usize];
            let what = self.targets.describe("fence", || format!("rank {from} or one before it"));
            let _wait = self.targets.time_wait(Cause::Peer, Some(from));
            self.runtime()
                .wait_until(&what, || arrivals.load(Acquire).wrapping_sub(number) as i32 >= 0)?;
        }
        fault
    }

    /// How far operations must be for a signal to end their epoch. A dynamic target may have faults to report.
    fn before_a_signal(&self) -> Completeness {
        if self.flavor == Flavor::Dynamic { Completeness::Remote } else { Completeness::Ordered }
    }

    /// Raises a counter of `rank`, once this rank's operations on it are applied.
    #[inline]
    fn signal(
        &self,
        rank: u32,
        head: ToServer,
        counter: impl Fn(&Control) -> &AtomicU32,
    ) -> Result<()> {
        let local = self.targets.local(rank);
        if !local.is_some_and(|local| local.is_mapped() || matches!(head, ToServer::Post { .. })) {
            let mut engine = self.runtime().engine();
            let is_behind = engine
                .find_target(self.targets.id(), rank)
                .is_some_and(|id| engine.target(id).close_unflushed());
            if is_behind || local.is_none() {
                return engine
                    .peer(self.comm().group().member(rank))
                    .map(|peer| engine.signal(peer, head, false));
            }
        }
        if let Some(local) = local {
            counter(local.part().control()).fetch_add(1, Release);
            local.mailbox().wake_sleepers();
        }
        Ok(())
    }

    fn ranks_of(&self, group: &Group) -> Result<SmallVec<[u32; 16]>> {
        let outside = |member| error!(Group, "rank {member} of the job is not in the window");
        group
            .iter()
            .map(|member| self.comm().group().rank_of(member).ok_or_else(|| outside(member)))
            .collect()
    }

    /// Lets `origins` access this rank's part.
    pub fn post(&self, origins: &Group, assert: Assert) -> Result<()> {
        let origins = self.ranks_of(origins)?;
        self.runtime().await_deferred_lock()?;
        self.publish_part();
        self.epochs.state().post(origins.len() as u32)?;
        for origin in origins.into_iter().filter(|_| !assert.no_check) {
            self.signal(
                origin,
                ToServer::Post { window: self.targets.id(), rank: self.comm().rank() },
                |control| &control.posts()[self.targets.me()],
            )?;
        }
        Ok(())
    }

    /// Starts an epoch on `targets`. An operation waits for its own target's post. This waits for
    /// those of the parts that the program may load and store.
    pub fn start(&self, targets: &Group, assert: Assert) -> Result<()> {
        self.epochs.state().start(&self.ranks_of(targets)?, assert)?;
        self.runtime().begin_epoch()?;
        if self.stored_to.load(Relaxed) { self.await_posts_of_mapped() } else { Ok(()) }
    }

    /// Waits for the post of each neighbour in an open `start` epoch whose part is mapped.
    #[cold]
    pub(super) fn await_posts_of_mapped(&self) -> Result<()> {
        let is_mapped = |rank| self.targets.mapped(rank).is_some();
        let ranks: SmallVec<[u32; 16]> = self.epochs.state().unposted().collect();
        let mut ranks =
            ranks.into_iter().filter(|&rank| rank != self.comm().rank() && is_mapped(rank));
        ranks.try_for_each(|rank| self.epochs.await_post(&self.targets, rank))
    }

    /// Ends the epoch of [`start`](Self::start). Its buffers are free when this returns.
    pub fn complete(&self) -> Result<()> {
        let targets: SmallVec<[(u32, bool); 16]> = {
            let mut epochs = self.epochs.state();
            let targets = SmallVec::from_slice(epochs.complete()?);
            self.close_all(&mut epochs, drop);
            self.runtime().deferred_lock().end_epoch();
            targets
        };
        let fault = set_aside(self.targets.flush_dirty("complete", self.before_a_signal()))?;
        // A target that is late to post holds up none of those that have.
        for wanted in [true, false] {
            for &(rank, _) in targets.iter().filter(|&&(_, posted)| posted == wanted) {
                if !wanted {
                    self.epochs.await_post(&self.targets, rank)?;
                }
                self.signal(
                    rank,
                    ToServer::Complete { window: self.targets.id() },
                    Control::completions,
                )?;
            }
        }
        fault
    }

    /// Waits until the origins of [`post`](Self::post) have completed, and their operations too.
    pub fn wait(&self) -> Result<()> {
        let goal = self.epochs.state().completions_due("wait")?;
        let what = self
            .targets
            .describe("wait", || format!("{} more origins to complete", self.incomplete(goal)));
        let _wait = self.targets.time_wait(Cause::Peer, None);
        self.runtime().wait_until(&what, || self.incomplete(goal) <= 0)?;
        self.epochs.state().end_exposure();
        Ok(())
    }

    /// As [`wait`](Self::wait), but returns false in place of waiting.
    pub fn test(&self) -> Result<bool> {
        let goal = self.epochs.state().completions_due("test")?;
        self.runtime().progress()?;
        let ended = self.incomplete(goal) <= 0;
        if ended {
            self.epochs.state().end_exposure();
        }
        Ok(ended)
    }

    /// How many completions are missing for their count to reach `goal`.
    fn incomplete(&self, goal: u32) -> i32 {
        goal.wrapping_sub(self.part().control().completions().load(Acquire)) as i32
    }
}

/// Sets a target's complaint about an access aside, so that the synchronisation can still finish.
pub(super) fn set_aside(result: Result<()>) -> Result<Result<()>> {
    match result {
        Err(error) if error.class() != ErrorClass::RmaRange => Err(error),
        fault => Ok(fault),
    }
}
