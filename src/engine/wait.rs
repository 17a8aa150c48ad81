//! How an application thread waits: it does the engine's work itself, then yields, then sleeps.
//!
//! A panic during a wait ends the job, since what is awaited usually holds a buffer.

use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farside_fabric::bootstrap::Report;
use farside_fabric::stdio;

use super::patience::{Patience, Pause, Vigil};
use super::request::poll;
use super::{AbortOnPanic, Core, Locked, Request, Runtime, Status, lock};
use crate::Result;

/// The steps that one test call takes while messages keep arriving.
const TEST_STEPS: usize = 32;
/// Sleeps double from one tick to so many, so that a condition on the clock is met in proportion.
const LONGEST_SLEEP: u32 = 128;

impl Runtime {
    /// One step of progress, unless another thread is taking one. Returns whether anything happened.
    #[inline]
    fn step(&self) -> bool {
        let node = self.node();
        let due =
            node.spans_hosts() || node.busy.load(Relaxed) || node.inbox.ring().peek().is_some();
        self.end_step(due && self.try_step_core())
    }

    #[inline(never)]
    fn try_step_core(&self) -> bool {
        self.0.core.try_lock().is_ok_and(|core| Self::step_core(&mut Locked::new(core)))
    }

    /// The part of a step that comes after the core is unlocked.
    #[inline(always)]
    fn end_step(&self, mut worked: bool) -> bool {
        worked |= self.0.tasks.any.drive() | self.0.tasks.program.drive();
        if worked {
            self.node().inbox.wake_sleepers();
        }
        worked
    }

    #[inline(always)]
    fn step_core(core: &mut Core) -> bool {
        if core.node.spans_hosts() {
            // Polling a rail undoes the progress thread's arming of it.
            core.uses += 1;
            core.node.rouse();
        }
        let worked = core.progress();
        if core.node.tick_due.load(Relaxed) {
            core.node.tick_due.store(false, Relaxed);
            core.tick();
        }
        worked
    }

    /// Sends what is batched and handles what has arrived. Every test call begins with this.
    pub fn progress(&self) -> Result<()> {
        self.await_deferred_lock()?;
        self.prepare_for_connections();
        let worked = self.abort_on_panic(|| (0..TEST_STEPS).take_while(|_| self.step()).count());
        if worked == 0 && self.node().crowded {
            std::thread::yield_now();
        }
        self.node().health()
    }

    /// Any poll of a rail may accept a connection, which must not get a standard stream's number.
    #[inline(always)]
    fn prepare_for_connections(&self) {
        if self.node().strangers.load(Relaxed) > 0 {
            stdio::occupy_closed();
        }
    }

    /// Whether even a wait that is already over must take a step. No other thread will poll the
    /// program's tasks, and every one of its waits may be of that kind.
    #[inline(always)]
    fn owes_step(&self) -> bool {
        self.node().busy.load(Relaxed) || !self.0.tasks.program.is_empty()
    }

    /// Makes progress until `done` holds. `what` says what is awaited, should the job time out.
    #[inline]
    pub fn wait_until(&self, what: &dyn Display, mut done: impl FnMut() -> bool) -> Result<()> {
        self.await_deferred_lock()?;
        if !self.owes_step() && done() {
            return Ok(());
        }
        self.attend(what, &mut |_| Turn::new(self.step(), done()))
    }

    /// As [`wait_until`](Self::wait_until), for a condition on the core.
    #[inline]
    pub(crate) fn wait_for_core(
        &self,
        what: &dyn Display,
        mut done: impl FnMut(&mut Core) -> bool,
    ) -> Result<()> {
        self.attend(what, &mut |_| {
            let mut core = self.core();
            let (worked, done) = (Self::step_core(&mut core), done(&mut core));
            drop(core);
            Turn::new(self.end_step(worked), done)
        })
    }

    /// Waits for `request`.
    pub fn wait(&self, what: &dyn Display, request: &Request) -> Result<Status> {
        self.block_on(what, request.clone())
    }

    /// Polls `future` between steps of progress until it is ready.
    #[inline]
    pub fn block_on<T>(
        &self,
        what: &dyn Display,
        future: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.await_deferred_lock()?;
        let (mut future, mut output) = (std::pin::pin!(future), None);
        if !self.owes_step() {
            output = self.abort_on_panic(|| poll(future.as_mut()));
        }
        if output.is_none() {
            self.attend(what, &mut |hasty| {
                // Polling a future is slow, and it seldom gets ready by another thread's work.
                let worked = self.step();
                if worked || !hasty {
                    output = poll(future.as_mut());
                }
                Turn::new(worked, output.is_some())
            })?;
        }
        output.expect("the wait ends with an output")
    }

    /// Calls `turn` until it is done. While that is `hasty`, another call follows at once.
    fn attend(&self, what: &dyn Display, turn: &mut dyn FnMut(bool) -> Turn) -> Result<()> {
        self.abort_on_panic(|| {
            let _span = tracing::trace_span!("wait", %what).entered();
            self.take_turns(what, turn)
        })
    }

    #[inline(always)]
    fn take_turns(&self, what: &dyn Display, turn: &mut dyn FnMut(bool) -> Turn) -> Result<()> {
        let inbox = &self.node().inbox;
        let mut reported = false;
        inbox.bell().start_polling();
        self.prepare_for_connections();
        let result = self.poll_until(turn, &mut || {
            reported = reported || self.report_wait(what);
        });
        inbox.bell().stop_polling();
        // Neighbours have left their letters to this thread, so they must not be stranded.
        if inbox.ring().peek().is_some() {
            self.step();
            if inbox.ring().peek().is_some() {
                inbox.summon();
            }
        }
        if reported {
            self.report_wait(&"");
        }
        result
    }

    fn poll_until(&self, turn: &mut dyn FnMut(bool) -> Turn, long: &mut dyn FnMut()) -> Result<()> {
        let node = self.node();
        let patience = match (node.crowded, node.spans_hosts()) {
            (true, _) => &Patience::CROWDED,
            (false, false) => &Patience::ONE_HOST,
            (false, true) => &Patience::MANY_HOSTS,
        };
        let mut vigil = Vigil::new(patience);
        let (mut first, mut polls, mut sleep) = (true, patience.polls, 1);
        loop {
            match turn(polls > 1 && !std::mem::take(&mut first)) {
                Turn::Done => return Ok(()),
                Turn::Worked => {
                    vigil.stir();
                    polls = patience.polls;
                    continue;
                }
                Turn::Idle => {}
            }
            if polls > 1 {
                polls -= 1;
                std::hint::spin_loop();
                continue;
            }
            node.health()?;
            let now = Instant::now();
            // Each look by the progress thread costs this one two context switches.
            if node.alarm.snooze(now, node.tick) {
                node.tick_due.store(true, Relaxed);
            }
            match vigil.pause(now) {
                Pause::Spin => polls = patience.polls,
                Pause::Yield => std::thread::yield_now(),
                Pause::Sleep => {
                    if sleep == LONGEST_SLEEP {
                        long();
                    }
                    match self.sleep(sleep * node.tick, turn) {
                        Woke::Done => return Ok(()),
                        Woke::ByEvent => vigil.stir(),
                        Woke::ByClock => {}
                    }
                    sleep = LONGEST_SLEEP.min(2 * sleep);
                }
            }
        }
    }

    /// Hands the rails to the progress thread and sleeps, unless there is something to do.
    #[cold]
    fn sleep(&self, limit: Duration, turn: &mut dyn FnMut(bool) -> Turn) -> Woke {
        let (node, bell) = (self.node(), self.node().inbox.bell());
        let announced = bell.announce_sleep();
        bell.stop_polling();
        let turn = turn(false);
        let woke = if turn == Turn::Done {
            Woke::Done
        } else if turn == Turn::Worked
            || node.inbox.ring().peek().is_some()
            || node.health().is_err()
        {
            Woke::ByEvent
        } else {
            if node.spans_hosts() {
                node.inbox.wake_progress_thread();
            }
            node.inbox.sleep(announced, limit);
            if bell.futex.load(Relaxed) == announced { Woke::ByClock } else { Woke::ByEvent }
        };
        bell.start_polling();
        bell.end_sleep();
        woke
    }

    /// Tells the launcher what this rank waits for, and returns whether it wants to know.
    #[cold]
    fn report_wait(&self, what: &dyn Display) -> bool {
        let wanted = lock(&self.node().bootstrap).wants(Report::Waiting);
        if wanted {
            let text = what.to_string();
            // A launcher that has gone away is about to end this process.
            let _ = lock(&self.node().bootstrap).report(Report::Waiting, &text);
        }
        wanted
    }
}

/// What came of one step of progress and one look at what is awaited.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Done,
    Worked,
    Idle,
}

impl Turn {
    #[inline(always)]
    fn new(worked: bool, done: bool) -> Self {
        match (done, worked) {
            (true, _) => Self::Done,
            (false, true) => Self::Worked,
            (false, false) => Self::Idle,
        }
    }
}

enum Woke {
    Done,
    ByEvent,
    ByClock,
}
