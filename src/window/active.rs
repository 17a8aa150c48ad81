//! Active-target synchronisation: fence, and post, start, complete and wait.
//!
//! Each signal raises a counter in the receiver's control block. A neighbour raises it directly,
//! unless operations of its own are still on their way; then the signal follows them in the link.

use std::fmt::Write;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use smallvec::SmallVec;

use super::{Assert, Flavor, Window};
use crate::error::error;
use crate::part::Control;
use crate::wire::Kind;
use crate::{ErrorClass, Group, Result};

impl Window {
    /// Completes all operations to and from this rank, and waits for every rank. Collective.
    pub fn fence(&self, assert: Assert) -> Result<()> {
        let _span = tracing::trace_span!("fence").entered();
        self.runtime().await_deferred_lock()?;
        self.publish_part();
        let number = {
            let mut epochs = self.epochs.lock();
            let was_used = !epochs.is_idle();
            let number = epochs.fence(assert)?;
            if was_used {
                self.runtime().end_epoch();
            }
            self.close_all(&mut epochs, drop);
            number
        };
        // Between two ranks, the signal behind the operations completes them: no third rank can
        // leave the barrier and get to the target first.
        let (rank, size) = (u64::from(self.comm.rank()), u64::from(self.comm.size()));
        let fault =
            deferred(self.flush_dirty("fence", size > 2 || self.flavor == Flavor::Dynamic))?;
        for round in (0..u32::BITS).take_while(|round| 1 << round < size) {
            let wrap = |rank: u64| (if rank >= size { rank - size } else { rank }) as u32;
            let (to, from) = (wrap(rank + (1 << round)), wrap(rank + size - (1 << round)));
            self.signal(to, Kind::Arrive, round, |control| &control.arrivals()[round as usize])?;
            let arrivals = &self.part().control.arrivals()[round as usize];
            let what = self.describe("fence", |f| write!(f, "rank {from} or one before it"));
            self.runtime()
                .wait_until(&what, || arrivals.load(Acquire).wrapping_sub(number) as i32 >= 0)?;
        }
        fault
    }

    /// Raises a counter of `rank`, once this rank's operations on it are applied.
    #[inline]
    fn signal(
        &self,
        rank: u32,
        kind: Kind,
        id: u32,
        counter: impl Fn(&Control) -> &AtomicU32,
    ) -> Result<()> {
        let near = self.near(rank).map(|(_, near)| near);
        if !near.is_some_and(|near| near.mapped || kind == Kind::Post) {
            let mut core = self.runtime().core();
            let behind =
                core.find_access(self.key, rank).is_some_and(|id| core.close_unflushed(id));
            if behind || near.is_none() {
                return core.signal(self.comm.group().member(rank), kind, self.comm.context(), id);
            }
        }
        if let Some(near) = near {
            counter(&near.part.control).fetch_add(1, Release);
            near.mailbox.wake_sleepers();
        }
        Ok(())
    }

    fn ranks_of(&self, group: &Group) -> Result<SmallVec<[u32; 16]>> {
        let outside = |member| error!(Group, "rank {member} of the job is not in the window");
        group
            .iter()
            .map(|member| self.comm.group().rank_of(member).ok_or_else(|| outside(member)))
            .collect()
    }

    /// Lets `origins` access this rank's part.
    pub fn post(&self, origins: &Group, assert: Assert) -> Result<()> {
        let _span = tracing::trace_span!("post").entered();
        let origins = self.ranks_of(origins)?;
        self.runtime().await_deferred_lock()?;
        self.publish_part();
        self.epochs.lock().post(origins.len() as u32)?;
        for origin in origins.into_iter().filter(|_| !assert.no_check) {
            self.signal(origin, Kind::Post, self.comm.rank(), |control| &control.posts()[self.me])?;
        }
        Ok(())
    }

    /// Starts an epoch on `targets`. An operation waits for its own target's post. This waits for
    /// those of the parts that the program may load and store.
    pub fn start(&self, targets: &Group, assert: Assert) -> Result<()> {
        self.epochs.lock().start(&self.ranks_of(targets)?, assert)?;
        self.runtime().begin_epoch()?;
        if self.stored_to.load(Relaxed) { self.await_posts_of_mapped() } else { Ok(()) }
    }

    /// Waits for the post of each neighbour in an open `start` epoch whose part is mapped.
    #[cold]
    pub(super) fn await_posts_of_mapped(&self) -> Result<()> {
        let is_mapped = |rank| self.near(rank).is_some_and(|(_, near)| near.mapped);
        let ranks: SmallVec<[u32; 16]> = self.epochs.lock().unposted().collect();
        let mut ranks =
            ranks.into_iter().filter(|&rank| rank != self.comm.rank() && is_mapped(rank));
        ranks.try_for_each(|rank| self.await_post(rank))
    }

    pub(super) fn await_post(&self, rank: u32) -> Result<()> {
        let near = self
            .near(rank)
            .map(|(index, near)| (&self.part().control.posts()[index], &near.posts_used));
        let what = self.describe("start", |f| write!(f, "the post of rank {rank}"));
        let take = || {
            let mut epochs = self.epochs.lock();
            let index = epochs.targets.binary_search_by_key(&rank, |&(rank, _)| rank);
            let Ok((_, posted @ false)) = index.map(|index| &mut epochs.targets[index]) else {
                return true;
            };
            *posted = match near {
                // Counting what is used here keeps the poster's cache line free of a second write.
                Some((posts, used)) => {
                    let fresh = posts.load(Acquire) != used.load(Relaxed);
                    used.store(used.load(Relaxed).wrapping_add(fresh.into()), Relaxed);
                    fresh
                }
                None => self.runtime().core().take_post(self.key, rank),
            };
            *posted
        };
        self.runtime().wait_until(&what, take)
    }

    /// Ends the epoch of [`start`](Self::start). Its buffers are free when this returns.
    pub fn complete(&self) -> Result<()> {
        let _span = tracing::trace_span!("complete").entered();
        let targets: SmallVec<[(u32, bool); 16]> = {
            let mut epochs = self.epochs.lock();
            epochs.check_started()?;
            self.close_all(&mut epochs, drop);
            epochs.end();
            self.runtime().end_epoch();
            SmallVec::from_slice(&epochs.targets)
        };
        let fault = deferred(self.flush_dirty("complete", self.flavor == Flavor::Dynamic))?;
        // A target that is late to post holds up none of those that have.
        for wanted in [true, false] {
            for &(rank, _) in targets.iter().filter(|&&(_, posted)| posted == wanted) {
                if !wanted {
                    self.await_post(rank)?;
                }
                self.signal(rank, Kind::Complete, 0, Control::completions)?;
            }
        }
        fault
    }

    /// Waits until the origins of [`post`](Self::post) have completed, and their operations too.
    pub fn wait(&self) -> Result<()> {
        let goal = self.epochs.lock().completions_due("wait")?;
        let what = self
            .describe("wait", |f| write!(f, "{} more origins to complete", self.incomplete(goal)));
        self.runtime().wait_until(&what, || self.incomplete(goal) <= 0)?;
        self.epochs.lock().end_exposure();
        Ok(())
    }

    /// As [`wait`](Self::wait), but returns false in place of waiting.
    pub fn test(&self) -> Result<bool> {
        let goal = self.epochs.lock().completions_due("test")?;
        self.runtime().progress()?;
        let ended = self.incomplete(goal) <= 0;
        if ended {
            self.epochs.lock().end_exposure();
        }
        Ok(ended)
    }

    /// How many completions are missing for their count to reach `goal`.
    fn incomplete(&self, goal: u32) -> i32 {
        goal.wrapping_sub(self.part().control.completions().load(Acquire)) as i32
    }
}

/// Sets a target's complaint about an access aside, so that the synchronisation can still finish.
pub(super) fn deferred(result: Result<()>) -> Result<Result<()>> {
    match result {
        Err(error) if error.class() != ErrorClass::RmaRange => Err(error),
        fault => Ok(fault),
    }
}
