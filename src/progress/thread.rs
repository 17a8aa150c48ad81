//! The progress thread, which serves peers while the application computes.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::JoinHandle;
use std::time::Duration;

use farside_fabric::stdio::Listeners;
use farside_fabric::transport::Armed;
use rustix::thread::CpuSet;
use smallvec::SmallVec;

use super::wakeups::{Load, Rest, Worker};
use super::{Locked, Runtime};
use crate::error::error;
use crate::{Result, background};

/// The CPUs that the job may use on this host: the launcher's list, or else this thread's.
pub fn job_cpus() -> CpuSet {
    let mut cpus = CpuSet::new();
    let listed = std::env::var("FARSIDE_JOB_CPUS").unwrap_or_default();
    let listed = listed.split(',').filter_map(|cpu| cpu.parse().ok());
    listed.filter(|&cpu| cpu < CpuSet::MAX_CPU).for_each(|cpu| cpus.set(cpu));
    if cpus.count() > 0 {
        return cpus;
    }
    // Another launcher may have bound this rank to one core; its daemon has them all.
    let daemon = rustix::thread::sched_getaffinity(rustix::process::getppid());
    daemon.or_else(|_| rustix::thread::sched_getaffinity(None)).unwrap_or(cpus)
}

pub fn spawn(runtime: Runtime) -> Result<JoinHandle<()>> {
    let thread = std::thread::Builder::new().name("farside".into()).stack_size(1 << 20);
    let started = background::spawn(thread, move || {
        prepare();
        let (node, rails, last_tick) = (runtime.node(), Vec::new(), runtime.node().now());
        let mut thread = ProgressThread { runtime: &runtime, rails, last_tick };
        let served = catch_unwind(AssertUnwindSafe(|| node.wakeups.serve(node, &mut thread)));
        if served.is_err() {
            runtime.engine().fail(error!(Internal, "the progress thread panicked"));
        }
    });
    started.map_err(|cause| error!(Other, "cannot start the progress thread: {cause}"))
}

/// Asks to get a core at once when woken.
fn prepare() {
    let _ = rustix::thread::sched_setaffinity(None, &job_cpus());
    // SAFETY: zeros are a valid `sched_attr`, and each call gets its right size.
    unsafe {
        // Since Linux 6.12, a thread with a short slice preempts one that computes.
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0 {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

struct ProgressThread<'a> {
    runtime: &'a Runtime,
    /// The descriptors of the rails, as the last step has armed them.
    rails: Vec<RawFd>,
    last_tick: Duration,
}

impl Worker for ProgressThread<'_> {
    fn now(&self) -> Duration {
        self.runtime.node().now()
    }

    fn step<R>(&mut self, insists: bool, decide: impl FnOnce(Load) -> R) -> Option<R> {
        let (shared, node) = (&*self.runtime.0, self.runtime.node());
        let mut worked = shared.tasks.any.drive();
        let mut engine = Locked::from(if insists || worked {
            shared.engine.hold()
        } else {
            shared.engine.try_hold()?
        });
        worked |= engine.progress();
        let now = node.now();
        let has_ticked = now >= self.last_tick + node.tick;
        if has_ticked {
            engine.tick(now);
            worked |= engine.progress();
            self.last_tick = now;
        }
        // What is sent must have left before the rails are armed.
        worked |= engine.settle() && !engine.has_failed();
        self.rails.clear();
        let rest = (!worked).then(|| match engine.arm(&mut self.rails) {
            Armed::Busy => Rest::None,
            Armed::Nap if engine.is_busy() => Rest::Nap,
            Armed::Nap => Rest::Tick,
            Armed::Sleep if engine.is_stalled() => Rest::Nap,
            Armed::Sleep => Rest::Deep,
        });
        let is_busy = engine.is_busy() || !shared.tasks.any.is_empty();
        let decision = decide(Load {
            rest,
            has_ticked,
            is_busy,
            reads_letters: !engine.has_failed() && !engine.is_suspended(),
        });
        drop(engine);
        if worked {
            node.inbox.wake_sleepers();
        }
        Some(decision)
    }

    /// Another thread may close a rail meanwhile. That only ends the sleep early, or leaves a wrong
    /// descriptor watched until that thread's work rouses this one.
    fn sleep(&mut self, limit: Option<Duration>, on_rails: bool) -> [bool; 2] {
        let (node, rails) = (self.runtime.node(), self.rails.iter().copied().filter(|_| on_rails));
        let descriptors =
            [node.inbox.descriptor().as_raw_fd(), node.alarm.as_raw_fd()].into_iter().chain(rails);
        let mut list: SmallVec<[_; 8]> =
            descriptors.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }).collect();
        let limit =
            limit.map(|limit| libc::timespec { tv_sec: 0, tv_nsec: limit.subsec_nanos().into() });
        let limit = limit.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the list has as many entries as stated, and the limit is null or valid.
        unsafe { libc::ppoll(list.as_mut_ptr(), list.len() as _, limit, std::ptr::null()) };
        node.listeners.iter().for_each(Listeners::prepare_to_accept);
        let [rung, alarmed] = [0, 1].map(|index| list[index].revents != 0);
        if rung {
            node.inbox.clear_descriptor();
        }
        if alarmed {
            let _ = rustix::io::read(&node.alarm, &mut [0; 8]);
        }
        [rung, alarmed]
    }
}
