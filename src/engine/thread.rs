//! The progress thread, which serves peers while the application computes.
//!
//! With nothing to do it sleeps on the mailbox and the rails, with no timer. While an application
//! thread polls, it stays off the rails and the core, and gets up within a tick after that ends.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, RawFd};
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use farside_fabric::stdio::Listeners;
use farside_fabric::transport::Armed;
use rustix::thread::CpuSet;

use super::{Core, Runtime, lock};
use crate::error::error;
use crate::{Result, background};

/// The tries in each tick at work that raises no event.
const NAPS: u32 = 20;
/// The timer runs on for so many ticks after the last use, to spare the next use a system call.
const LINGER: u32 = 8;
/// How long a thread that polls can put off this one's next look.
const LONGEST_SNOOZE: Duration = Duration::from_millis(500);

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
    // A simulated rank has no sockets, and shares its process with thousands of descriptors.
    let listeners =
        (runtime.node().spans_hosts() && !runtime.node().simulated).then(Listeners::find);
    let started = background::spawn(thread, move || {
        prepare();
        let served =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| serve(&runtime, listeners)));
        if served.is_err() {
            runtime.core().fail(error!(Internal, "the progress thread panicked"));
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

fn serve(runtime: &Runtime, listeners: Option<Listeners>) {
    let (node, inbox) = (runtime.node(), &runtime.node().inbox);
    let watched = vec![inbox.descriptor().as_raw_fd(), node.alarm.descriptor()];
    let mut server = Server { runtime, watched, uses: 0, linger: 0, last_tick: Instant::now() };
    let (mut rung, mut gave_way) = (false, false);
    while !node.stopping.load(Relaxed) {
        server.watched.truncate(2);
        let limit = if inbox.bell().is_polled() && (rung || server.linger > 0) {
            gave_way = false;
            Some(server.stand_by(rung))
        } else {
            let ended = runtime.0.tasks.any.drive();
            // An application thread that has the core is probably about to wait for the very
            // answer that woke this one. Queueing for the core would cost it two context switches.
            let core = match runtime.0.core.try_lock() {
                Ok(core) => Some(core),
                Err(_) if gave_way || rung || ended => Some(lock(&runtime.0.core)),
                Err(_) => None,
            };
            gave_way = core.is_none();
            match core.map(|core| server.work(core, ended)) {
                Some(Next::Work) => continue,
                Some(Next::Sleep(limit)) => limit,
                None => Some(node.tick / 2),
            }
        };
        let alarmed;
        [rung, alarmed] = sleep(&server.watched, limit);
        listeners.iter().for_each(Listeners::prepare_to_accept);
        if rung {
            inbox.clear_descriptor();
        }
        if alarmed {
            node.alarm.clear();
        }
        if limit.is_none() {
            node.dozing.store(false, Relaxed);
            server.linger = 1;
        }
    }
}

enum Next {
    Work,
    /// For so long at most.
    Sleep(Option<Duration>),
}

struct Server<'a> {
    runtime: &'a Runtime,
    /// The doorbell, the alarm and, unless the application has them, the rails.
    watched: Vec<RawFd>,
    /// The core's count of uses at the last look, and the ticks for which the timer still runs.
    uses: u64,
    linger: u32,
    last_tick: Instant,
}

impl Server<'_> {
    /// Leaves the work to an application thread that polls, and returns when to look again.
    fn stand_by(&mut self, rung: bool) -> Duration {
        let node = self.runtime.node();
        node.tick_due.store(true, Relaxed);
        if !node.spans_hosts() && !node.busy.load(Relaxed) {
            self.linger = self.linger.saturating_sub(1);
        }
        // A ring that came to nothing silences the bell for a tick.
        if rung {
            node.tick
        } else if arm_bell(self.runtime) {
            Duration::ZERO
        } else if node.spans_hosts() {
            node.alarm.set_with_snooze(Instant::now(), node.tick);
            LONGEST_SNOOZE
        } else {
            node.tick
        }
    }

    /// Takes one step of progress. If neither that nor a task has `worked`, it prepares to sleep.
    fn work(&mut self, mut core: MutexGuard<'_, Core>, mut worked: bool) -> Next {
        let node = self.runtime.node();
        core.settle_burst();
        worked |= core.progress();
        if self.last_tick.elapsed() >= node.tick {
            core.tick();
            worked |= core.progress();
            (self.last_tick, self.linger) = (Instant::now(), self.linger.saturating_sub(1));
        }
        if core.uses != self.uses || core.is_busy() || !self.runtime.0.tasks.any.is_empty() {
            (self.uses, self.linger) = (core.uses, LINGER);
        }
        node.busy.store(core.is_busy(), Relaxed);
        if worked {
            drop(core);
            node.inbox.wake_sleepers();
            return Next::Work;
        }
        let armed = core.net.arm(&mut self.watched);
        let letters = arm_bell(self.runtime) && !core.is_stopped();
        Next::Sleep(match armed {
            _ if letters => return Next::Work,
            Armed::Busy => Some(Duration::ZERO),
            Armed::Nap if core.is_busy() => Some(node.tick / NAPS),
            Armed::Sleep if core.is_stalled() => Some(node.tick / NAPS),
            Armed::Sleep if self.linger == 0 => {
                node.dozing.store(true, Relaxed);
                None
            }
            _ => Some(node.tick),
        })
    }
}

/// Asks neighbours to wake this thread, and returns whether a letter is there that nobody reads.
fn arm_bell(runtime: &Runtime) -> bool {
    let inbox = &runtime.node().inbox;
    inbox.bell().arm();
    inbox.ring().peek().is_some() && !inbox.bell().is_polled()
}

/// Sleeps until a descriptor is readable, and returns whether the first two are.
///
/// Another thread may close a rail meanwhile. That only ends the sleep early, or leaves a wrong
/// descriptor watched until that thread's work rouses this one.
fn sleep(descriptors: &[RawFd], limit: Option<Duration>) -> [bool; 2] {
    let watch = |&fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let mut list: smallvec::SmallVec<[_; 8]> = descriptors.iter().map(watch).collect();
    let limit =
        limit.map(|limit| libc::timespec { tv_sec: 0, tv_nsec: limit.subsec_nanos().into() });
    let limit = limit.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: the list has as many entries as stated, and the limit is null or valid.
    unsafe { libc::ppoll(list.as_mut_ptr(), list.len() as _, limit, std::ptr::null()) };
    [0, 1].map(|index| list[index].revents != 0)
}
