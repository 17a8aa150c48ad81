//! The engine: everything that moves messages and RDMA between ranks.
//!
//! Each pair of ranks shares one reliable, ordered [link](link) of records, whatever carries it.
//! Order is what keeps the rest simple: a lock, its operations and the unlock can travel together,
//! accumulates cannot overtake each other, and an acknowledgement means "applied".
//!
//! All mutable state lies in one [`Core`] behind one mutex, which nobody holds while waiting.
//! Mapped operations never come here.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use farside_fabric::shm;

use crate::Stats;

mod access;
mod alarm;
mod alloc_mem;
mod arbiter;
mod assist;
mod batch;
mod burst;
mod core;
mod deferred;
mod forecast;
mod fuzz;
mod layouts;
mod lending;
mod lifecycle;
mod link;
mod locks;
mod mail;
mod nic_atomics;
mod node;
mod ops;
mod paging;
mod patience;
mod permits;
mod rdma;
mod registration;
mod request;
mod run;
mod serve;
mod simulation;
mod stream;
mod tally;
mod thread;
mod unwind;
mod verb;
mod wait;
mod windows;

pub(crate) use access::{Access, AccessId, Flush};
pub(crate) use arbiter::parent_of;
pub(crate) use assist::Overlap;
pub(crate) use batch::Block;
pub(crate) use core::{Core, Locked};
pub use forecast::forecast;
pub use fuzz::fuzz_message;
pub(crate) use layouts::fits_cache;
pub use mail::{Claimed, Envelope, Pattern, SendMode};
pub(crate) use nic_atomics::NicAtomic;
pub(crate) use node::Node;
pub(crate) use request::Pollers;
pub use request::{Request, Status};
pub(crate) use run::LONGEST;
pub use simulation::Simulation;
pub(crate) use stream::Transfer;
pub(crate) use tally::{MappedTally, Meter};
pub(crate) use unwind::AbortOnPanic;
pub(crate) use verb::Verb;
pub(crate) use windows::{Exposure, Neighbour, WindowKey, out_of_bounds};

/// One rank's engine. Clones share it.
#[derive(Clone)]
pub struct Runtime(Arc<Engine>);

struct Engine {
    node: Arc<Node>,
    core: Mutex<Core>,
    tasks: request::Tasks,
    thread: Mutex<Option<JoinHandle<()>>>,
    /// What [`Runtime::alloc_mem`] has handed out, by address.
    allocations: Mutex<BTreeMap<usize, Arc<shm::Block>>>,
}

/// Locks a mutex. A panic elsewhere ends the job, so poison carries no news.
#[inline(always)]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Runtime {
    /// This process's rank in the job.
    pub fn rank(&self) -> u32 {
        self.0.node.rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> u32 {
        self.0.node.size
    }

    /// Which program of a `prog1 : prog2` launch this rank runs.
    pub fn application(&self) -> u32 {
        self.0.node.application
    }

    /// The name of this host.
    pub fn host(&self) -> &str {
        &self.0.node.host
    }

    /// The ranks on this host, in ascending order, this one included.
    pub fn neighbours(&self) -> &[u32] {
        &self.0.node.neighbours
    }

    /// The counters of this rank.
    pub fn stats(&self) -> Stats {
        self.core().stats()
    }

    /// A number, at least 16 and a multiple of 4, that no other call in the job returns.
    pub fn new_context(&self) -> u64 {
        self.0.node.new_context()
    }

    #[inline]
    pub(crate) fn node(&self) -> &Node {
        &self.0.node
    }

    #[inline(always)]
    pub(crate) fn core(&self) -> Locked<'_> {
        Locked::new(lock(&self.0.core))
    }
}
