//! The runtime: an [engine](crate::engine) behind its lock, and the threads that drive it.
//!
//! An application thread that waits does the engine's work itself. While none does, the progress
//! thread serves peers. [`wakeups`] decides who wakes whom.

use std::sync::atomic;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use farside_fabric::shm::Bell;

use crate::Stats;
use crate::memory::COUNTERS;
use crate::mutex::lock;
use crate::names::Object;
use crate::profile::{Awaited, Call, Profile, Wait};

mod abort;
mod allocations;
mod backoff;
mod calls;
mod deferred;
mod lending;
mod lifecycle;
mod locked;
mod node;
mod reporter;
mod simulation;
mod tasks;
mod thread;
mod unwind;
mod wait;
mod wakers;
mod wakeups;

pub use abort::abort_alone;
use allocations::Allocations;
pub use calls::Receipt;
pub(crate) use deferred::DeferredLock;
use locked::EngineLock;
pub(crate) use locked::{Held, Locked};
pub(crate) use node::Node;
pub use simulation::Simulation;
pub(crate) use tasks::Pollers;
use tasks::Tasks;
pub(crate) use unwind::AbortOnPanic;
pub(crate) use wait::Described;
use wakers::Wakers;
pub(crate) use wakers::{FutureId, poll_request};

/// One rank's runtime. Clones share it.
#[derive(Clone)]
pub struct Runtime(Arc<Shared>);

struct Shared {
    engine: EngineLock,
    deferred: DeferredLock,
    tasks: Tasks,
    allocations: Allocations,
    wakers: Wakers,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Runtime {
    /// This process's rank in the job.
    pub fn rank(&self) -> u32 {
        self.node().rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> u32 {
        self.node().size
    }

    /// Which program of a `prog1 : prog2` launch this rank runs.
    pub fn application(&self) -> u32 {
        self.node().application
    }

    /// The name of this host.
    pub fn host(&self) -> &str {
        &self.node().host
    }

    /// The ranks on this host, in ascending order, this one included.
    pub fn neighbours(&self) -> &[u32] {
        &self.node().neighbours
    }

    /// A number for the host of each rank, if the launcher tells. All ranks must find the same, so a failure
    /// ends the job.
    pub(crate) fn hosts(&self) -> Option<&[u32]> {
        let ask = || {
            let hosts = lock(&self.node().bootstrap).hosts();
            hosts.unwrap_or_else(|cause| self.abort(1, &cause.to_string()))
        };
        self.node().hosts.get_or_init(ask).as_deref()
    }

    /// This rank's rails. A job on one host has none.
    pub fn rails(&self) -> Vec<farside_fabric::transport::RailInfo> {
        self.engine().rail_infos().to_vec()
    }

    /// The counters of this rank.
    pub fn stats(&self) -> Stats {
        Stats { device: COUNTERS.read(), ..self.engine().stats() }
    }

    /// A number, at least 16 and a multiple of 4, that no other call in the job returns.
    pub fn new_context(&self) -> u64 {
        self.node().new_context()
    }

    /// Says whether two threads may be inside calls at once. They may, unless this denies it before any other call.
    pub fn expect_threads(&self, may_overlap: bool) {
        self.deferred_lock().watch_threads(may_overlap);
    }

    /// Gives `object` a name for messages and reports.
    pub fn set_name(&self, object: Object, name: &str) {
        self.node().names.set(object, name);
        self.profile().into_iter().for_each(|profile| profile.rename(object));
    }

    /// What messages call `object`, if the program has named it.
    pub fn given_name(&self, object: Object) -> Option<String> {
        self.node().names.given(object)
    }

    /// Whether the launcher wants to know where the time goes.
    #[inline(always)]
    pub fn is_timed(&self) -> bool {
        self.profile().is_some()
    }

    /// Times the call `name` until the result is dropped, if calls are timed.
    #[inline(always)]
    pub fn time(
        &self,
        name: &'static str,
        object: impl FnOnce() -> Option<Object>,
    ) -> Option<Call<'_>> {
        self.profile()?.begin(name, object())
    }

    /// The same for a wait within a call.
    #[inline(always)]
    pub fn time_wait(&self, awaited: impl FnOnce() -> Awaited) -> Option<Wait<'_>> {
        self.profile()?.begin_wait(awaited())
    }

    #[inline(always)]
    pub(crate) fn profile(&self) -> Option<&Profile> {
        self.node().profile.as_deref()
    }

    /// Whether a panic has left the engine halfway through a change.
    pub fn is_poisoned(&self) -> bool {
        self.0.engine.is_poisoned()
    }

    #[inline(always)]
    pub(crate) fn node(&self) -> &Node {
        self.0.engine.node()
    }

    #[inline(always)]
    pub(crate) fn engine(&self) -> Locked<'_> {
        self.hold_engine().into()
    }

    /// Locks the engine for a change that leaves it nothing new to do.
    #[inline(always)]
    pub(crate) fn hold_engine(&self) -> Held<'_> {
        self.0.engine.hold()
    }

    #[inline(always)]
    pub(crate) fn try_hold_unbooked(&self) -> Option<Held<'_>> {
        self.0.engine.try_hold_unbooked()
    }

    #[inline(always)]
    pub(crate) fn deferred_lock(&self) -> &DeferredLock {
        &self.0.deferred
    }
}
