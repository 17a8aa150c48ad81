//! A window's epochs, and the opening of a target for the first operation of one.
//!
//! A target is *open* once its epoch is known to admit operations. Later operations only read a flag.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::targets::Targets;
use crate::Result;
use crate::error::ensure;
use crate::profile::Cause;

mod state;

use state::Admission;
pub use state::{EpochState, Held, Hold};

#[derive(Default)]
pub struct Epochs {
    /// Held briefly, and at worst while the launcher looks up a new peer. Unlike a futex, it unlocks
    /// with a plain store.
    state: SpinMutex<EpochState, spin::relax::Yield>,
    /// Whether a passive-target epoch is open.
    is_passive: AtomicBool,
    /// Whether neighbours may reach this rank's part by message, so that each flush reads their letters.
    serves_neighbours: bool,
    /// The first without the second, in one load.
    flushes_at_once: AtomicBool,
}

impl Epochs {
    pub fn new(serves_neighbours: bool) -> Self {
        Self { serves_neighbours, ..Self::default() }
    }

    #[inline(always)]
    pub fn state(&self) -> SpinMutexGuard<'_, EpochState> {
        self.state.lock()
    }

    #[inline(always)]
    pub fn try_state(&self) -> Option<SpinMutexGuard<'_, EpochState>> {
        self.state.try_lock()
    }

    #[inline(always)]
    pub fn is_passive(&self) -> bool {
        self.is_passive.load(Relaxed)
    }

    #[inline(always)]
    pub fn set_passive(&self, is_passive: bool) {
        self.is_passive.store(is_passive, Relaxed);
        self.flushes_at_once.store(is_passive && !self.serves_neighbours, Relaxed);
    }

    /// Whether the flush of a mapped target is only a fence.
    #[inline(always)]
    pub fn flushes_at_once(&self) -> bool {
        self.flushes_at_once.load(Relaxed)
    }

    /// Waits for whatever the epoch needs before `call` may go to `rank`, and opens that target.
    #[inline(never)]
    pub fn open(&self, targets: &Targets, call: &str, rank: u32) -> Result<()> {
        targets.check_rank(rank)?;
        let (mut state, runtime) = (self.state(), targets.runtime());
        let begins_fence_epoch = state.is_idle();
        let admission = state.admit(call, rank)?;
        if begins_fence_epoch {
            runtime.deferred_lock().count_epoch();
        }
        // A passive epoch has done its waiting, or else it is the deferred lock's own.
        if admission == Admission::AfterPost
            || (admission == Admission::Active && runtime.deferred_lock().may_be_pending())
        {
            drop(state);
            runtime.await_deferred_lock()?;
            if admission == Admission::AfterPost {
                self.await_post(targets, rank)?;
            }
            state = self.state();
            // Another thread may have ended the epoch.
            ensure!(!state.is_idle(), RmaSync, "{call} on rank {rank} has outlasted its epoch");
            state.admit(call, rank)?;
        }
        if !targets.open(rank, state.is_passive())? {
            state.note_opened(rank);
        }
        Ok(())
    }

    /// Waits for the post of `rank`, a target of `start`.
    pub fn await_post(&self, targets: &Targets, rank: u32) -> Result<()> {
        let posts = targets.all_local()[targets.me()].part().control().posts();
        let take = || match targets.position(rank) {
            Some(index) => targets.all_local()[index].take_post(posts[index].load(Acquire)),
            None => targets.runtime().hold_engine().engine.server().take_post(targets.id(), rank),
        };
        let what = targets.describe("start", || format!("the post of rank {rank}"));
        let _wait = targets.time_wait(Cause::Peer, Some(rank));
        targets.runtime().wait_until(&what, || self.state().has_post(rank, take))
    }
}
