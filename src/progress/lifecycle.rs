//! How a rank joins its job and leaves it.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use farside_fabric::bootstrap::{self, Abort, Report};
use farside_fabric::rails::{self, Fallback};
use farside_fabric::shm::cross_memory;
use farside_fabric::stdio::Listeners;
use farside_fabric::transport::Transport;
use farside_fabric::{descriptors, device, signals, stdio};

use super::abort::abort;
use super::lending::Lending;
use super::reporter::Reporter;
use super::{DeferredLock, EngineLock, Node, Runtime, Shared, thread};
use crate::engine::{Engine, Membership, Surroundings};
use crate::error::error;
use crate::link::{LinkConfig, Timeouts};
use crate::memory::ValidBuffer;
use crate::mutex::lock;
use crate::path::Rails;
use crate::profile::{Awaited, Profile};
use crate::protocol::{Envelope, Pattern, SendMode};
use crate::settings::{GpuRdma, Settings};
use crate::{Error, Result, log};

/// The context of the closing barrier. Communicators use multiples of 4 and the numbers after them.
const FAREWELL: u64 = u64::MAX;
/// The descriptors that a rank may need: for each neighbour, to open its rails, and for each rail to
/// each remote rank, where tcp may connect both ways and a probe takes two more.
const FOR_A_NEIGHBOUR: u64 = 2;
const FOR_RAILS: u64 = 256;
const FOR_A_LANE: u64 = 4;

impl Runtime {
    /// The host that [`start`](Self::start) will find, and the job's size if the launcher tells that beforehand.
    pub fn foresee() -> (String, Option<u32>) {
        (super::node::host_name(), bootstrap::announced_size())
    }

    /// Joins the job that the launcher describes, or makes a job of one rank. Call it once.
    pub fn start() -> Result<Self> {
        Self::start_in("start")
    }

    /// The same within a `call` that reports will name.
    pub(crate) fn start_in(call: &'static str) -> Result<Self> {
        let started = Instant::now();
        stdio::occupy_closed();
        let (settings, unknown) = Settings::from_environment()?;
        let mut bootstrap = bootstrap::detect()?;
        settings.log.clone().into_iter().for_each(log::install);
        if signals::is_traced() {
            bootstrap.report_debugger(None);
        }
        let [has_stats, has_timeline] =
            [Report::Stats, Report::Trace].map(|it| bootstrap.wants(it));
        let (mut rails, mut fallback, mut lending) = (Vec::new(), None, None);
        let sharing = bootstrap.neighbours().len();
        let remote = (bootstrap.size() as usize - sharing) as u64;
        descriptors::make_room(
            FOR_A_NEIGHBOUR * (sharing as u64 - 1) + if remote > 0 { FOR_RAILS } else { 0 },
        );
        if sharing > 1 {
            cross_memory::admit_neighbours();
            // Only ranks in different namespaces need it, and they then get the error.
            lending = Lending::start().inspect_err(|cause| tracing::info!(%cause)).ok();
        }
        if remote > 0 {
            let device_memory = match settings.gpu_rdma {
                GpuRdma::Auto => device::in_use(),
                // Some hosts of a job may have no GPU.
                GpuRdma::On => {
                    device::choose(None, None).inspect_err(|cause| tracing::info!(%cause)).is_ok()
                }
                GpuRdma::Off => false,
            };
            let (fabric, netmap) = (&settings.fabric, settings.netmap.as_ref());
            (rails, fallback) = rails::open(&mut *bootstrap, fabric, netmap, device_memory)?;
            descriptors::make_room(FOR_A_LANE * remote * rails.len() as u64);
        }
        let mut node = Node::new(bootstrap, settings, sharing)?;
        *lock(&node.lending) = lending;
        let profile = || Box::new(Profile::new(Arc::clone(&node.names), has_timeline, started));
        node.profile = (has_stats || has_timeline).then(profile);
        node.listeners = node.spans_hosts().then(Listeners::find);
        if let Some(Fallback { reason, is_everywhere }) = &fallback {
            match (is_everywhere, node.rank, node.seat) {
                (true, 0, _) => {
                    node.warn(format_args!("the job falls back from RDMA to tcp: {reason}"))
                }
                (false, _, 0) => {
                    node.warn(format_args!("this host falls back from RDMA to tcp: {reason}"))
                }
                _ => {}
            }
        }
        let runtime = Self::start_with(node, rails, fallback.map(|fallback| fallback.reason))?;
        for name in unknown.iter().filter(|_| runtime.rank() == 0) {
            runtime.node().warn(format_args!("{name} is not a setting, and has no effect"));
        }
        runtime.profile().into_iter().for_each(|profile| profile.end_first(call));
        let reports = lock(&runtime.node().bootstrap).open_reports()?;
        let reporter = reports.map(|socket| Reporter::start(runtime.clone(), socket));
        *lock(&runtime.node().reporter) = reporter.transpose()?;
        Ok(runtime)
    }

    pub(super) fn start_with(
        node: Node,
        rails: Vec<Box<dyn Transport>>,
        fallback: Option<String>,
    ) -> Result<Self> {
        let Settings { max_msg_size, rail_timeout, peer_timeout, .. } = node.settings;
        let (max_msg_size, timeouts) = (
            max_msg_size.unwrap_or(usize::MAX),
            Timeouts { rail: rail_timeout, peer: peer_timeout, tick: node.tick },
        );
        let mut rails = Rails::new(rails, &node.settings);
        let link = LinkConfig {
            rank: node.rank,
            secret: node.join_job(&rails.cards())?,
            max_msg_size,
            timeouts,
        };
        let membership = Membership {
            link,
            size: node.size,
            neighbours: node.neighbours[..].into(),
            tick: node.tick,
            fallback,
        };
        let (deferred, node) = (DeferredLock::new(node.spans_hosts()), Arc::new(node));
        let engine = EngineLock::new(
            Engine::new(membership, rails, node.inbox.reader(), node.clone()),
            node,
        );
        let (tasks, allocations, wakers) = Default::default();
        let runtime = Self(Arc::new(Shared {
            engine,
            deferred,
            tasks,
            allocations,
            wakers,
            thread: Mutex::new(None),
        }));
        *lock(&runtime.0.thread) = Some(thread::spawn(runtime.clone())?);
        Ok(runtime)
    }

    /// Waits until all that this rank has sent is sure to be applied.
    pub(crate) fn drain(&self) -> Result<()> {
        self.node().health()?;
        self.engine().begin_draining();
        self.wait_until(&"finalize: outstanding operations", || self.engine().is_drained())
    }

    /// Leaves the job, together with every other rank. Later waits fail.
    pub fn finish(&self) -> Result<()> {
        self.drain()?;
        self.farewell()?;
        // An offer may have met a receive whose request the program has given up.
        self.wait_for_engine(self.engine(), &"finalize: a message", |it| it.has_fetched_all())?;
        // Nobody needs an answer now, but the barrier's last messages must still get out.
        self.engine().expect_losses();
        let reporter = lock(&self.node().reporter).take();
        reporter.map(Reporter::deliver).transpose()?;
        lock(&self.node().bootstrap).fence()?;
        if self.node().spans_hosts() {
            // Some libraries abort if they are polled while a peer closes.
            self.stop_threads();
            lock(&self.node().bootstrap).fence()?;
        }
        self.shut_down(error!(Other, "rank {} has finalized", self.rank()));
        Ok(lock(&self.node().bootstrap).finalize()?)
    }

    /// A barrier, after which no peer is met for the first time.
    fn farewell(&self) -> Result<()> {
        let (rank, size) = (u64::from(self.rank()), u64::from(self.size()));
        for tag in (0..).take_while(|round| 1 << round < size) {
            let to = ((rank + (1 << tag)) % size) as u32;
            let from = (rank + size - (1 << tag)) % size;
            let envelope = Envelope { context: FAREWELL, source: self.rank(), tag };
            let pattern = Pattern { context: FAREWELL, source: None, tag: Some(tag) };
            self.send(to, envelope, ValidBuffer::empty(), SendMode::Standard)?;
            let arrival = self.recv(pattern, ValidBuffer::empty())?;
            let _wait = self.time_wait(|| Awaited::peer(None, Some(from as u32)));
            self.wait(&format_args!("finalize: rank {from} or one before it"), &arrival)?;
        }
        Ok(())
    }

    /// Stops the engine and its threads. Every wait then ends with `reason`.
    pub(super) fn shut_down(&self, reason: Error) {
        self.stop_threads();
        self.engine().fail(reason);
        self.0.wakers.wake_all();
        lock(&self.node().lending).take();
    }

    /// Stops the engine, and returns once it touches no buffer any more. It is for a frame that is
    /// already being unwound.
    #[cold]
    pub(crate) fn abandon_operations(&self) {
        while self.node().health().is_ok() {
            self.engine().fail(error!(Internal, "a call panicked with operations in progress"));
            std::thread::yield_now();
        }
    }

    fn stop_threads(&self) {
        self.0.wakers.stop(self);
        self.node().wakeups.stop(self.node());
        if let Some(thread) = lock(&self.0.thread).take() {
            let _ = thread.join();
        }
    }

    /// Ends the whole job with `status`.
    pub fn abort(&self, status: i32, reason: &str) -> ! {
        self.abort_with(Abort { status, reason, stack: "" })
    }

    /// The same, perhaps with a call stack.
    pub fn abort_with(&self, cause: Abort<'_>) -> ! {
        abort(self.node(), cause)
    }
}
