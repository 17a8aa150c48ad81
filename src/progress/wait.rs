//! How an application thread waits: it does the engine's work itself, then yields, then sleeps.
//!
//! A panic during a wait ends the job, since what is awaited usually holds a buffer.

use std::fmt::Display;

use farside_fabric::bootstrap::Report;

use super::backoff::{Patience, Pause, WaitBackoff};
use super::tasks::{Task, poll};
use super::wakeups::Turn;
use super::{AbortOnPanic, Locked, Pollers, Runtime};
use crate::Result;
use crate::engine::Engine;
use crate::mutex::lock;
use crate::protocol::{Request, Status};

/// The steps that one test call takes while messages keep arriving.
const TEST_STEPS: usize = 32;
/// Sleeps double from one tick to so many, so that a condition on the clock is met in proportion.
const LONGEST_SLEEP: u32 = 128;

impl Runtime {
    /// One step of progress, unless another thread is taking one. Returns whether anything happened.
    #[inline]
    fn step(&self) -> bool {
        let node = self.node();
        let due = node.spans_hosts() || node.wakeups.is_busy() || node.inbox.has_letter();
        self.end_step(due && self.try_step_engine())
    }

    #[inline(never)]
    fn try_step_engine(&self) -> bool {
        self.0.engine.try_hold().is_some_and(|held| self.step_engine(&mut Locked::from(held)))
    }

    /// The part of a step that comes after the engine is unlocked.
    #[inline(always)]
    fn end_step(&self, worked: bool) -> bool {
        let (inbox, tasks) = (&self.node().inbox, &self.0.tasks);
        let task_ended = tasks.any.drive() | tasks.program.drive();
        // A thread passes the engine's lock before it sleeps, so a step needs no fence to see it.
        if task_ended || (worked && inbox.bell().may_have_sleepers()) {
            inbox.wake_sleepers();
        }
        worked | task_ended
    }

    #[inline(always)]
    fn step_engine(&self, engine: &mut Engine) -> bool {
        let node = self.node();
        let (must_tick, worked) = (node.wakeups.begin_step(node), engine.progress());
        if must_tick {
            engine.tick(node.now());
        }
        worked
    }

    /// Sends what is batched and handles what has arrived. Every test call begins with this.
    pub fn progress(&self) -> Result<()> {
        self.await_deferred_lock()?;
        self.node().prepare_for_connections();
        let worked = self.abort_on_panic(|| (0..TEST_STEPS).take_while(|_| self.step()).count());
        if worked == 0 && self.node().crowded {
            std::thread::yield_now();
        }
        self.node().health()
    }

    /// Returns once every lock that this process has asked for is held.
    ///
    /// It comes first in each call whose effect another rank could see, and in each that tells the
    /// program that something has not happened yet.
    #[inline(always)]
    pub(crate) fn await_deferred_lock(&self) -> Result<()> {
        if self.deferred_lock().note_call() { self.await_grant() } else { Ok(()) }
    }

    #[inline(never)]
    fn await_grant(&self) -> Result<()> {
        let deferred = self.deferred_lock();
        if deferred.is_clear(&mut self.hold_engine().engine) {
            return Ok(());
        }
        let what = Described(|| deferred.describe(&mut self.engine()));
        self.wait_for_engine(&what, |engine| deferred.is_clear(engine))
    }

    /// Counts an access epoch, and awaits a lock that is deferred.
    #[inline(always)]
    pub(crate) fn begin_epoch(&self) -> Result<()> {
        self.deferred_lock().count_epoch();
        self.await_deferred_lock()
    }

    /// Whether even a wait that is already over must take a step. No other thread will poll the
    /// program's tasks, and every one of its waits may be of that kind.
    #[inline(always)]
    fn owes_step(&self) -> bool {
        self.node().wakeups.is_busy() || !self.0.tasks.program.is_empty()
    }

    /// Makes progress until `done` holds. `what` says what is awaited, should the job time out.
    #[inline]
    pub fn wait_until(&self, what: &dyn Display, mut done: impl FnMut() -> bool) -> Result<()> {
        self.await_deferred_lock()?;
        if !self.owes_step() && done() {
            return Ok(());
        }
        self.attend(what, &mut |_| turn(self.step(), done()))
    }

    /// As [`wait_until`](Self::wait_until), for a condition on the engine.
    #[inline]
    pub(crate) fn wait_for_engine(
        &self,
        what: &dyn Display,
        mut done: impl FnMut(&mut Engine) -> bool,
    ) -> Result<()> {
        self.attend(what, &mut |_| {
            let mut engine = self.engine();
            let (worked, done) = (self.step_engine(&mut engine), done(&mut engine));
            drop(engine);
            turn(self.end_step(worked), done)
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
                turn(worked, output.is_some())
            })?;
        }
        output.expect("the wait ends with an output")
    }

    /// Starts `future`, and has every later wait and test poll it, on the thread that calls them.
    pub fn spawn(&self, future: impl Future<Output = Result<()>> + Send + 'static) -> Request {
        self.spawn_for(Pollers::Program, future)
    }

    /// As [`spawn`](Self::spawn), and with [`Pollers::Any`] it goes on while the program computes.
    pub(crate) fn spawn_for(
        &self,
        pollers: Pollers,
        future: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Request {
        let request = Request::pending();
        let outcome = request.clone();
        let mut task: Task =
            Box::pin(async move { outcome.complete(future.await.map(|()| Status::default())) });
        if let Err(error) = self.await_deferred_lock() {
            request.complete(Err(error));
        } else if self.abort_on_panic(|| poll(task.as_mut())).is_none() {
            match pollers {
                Pollers::Program => self.0.tasks.program.push(task),
                Pollers::Any => {
                    self.0.tasks.any.push(task);
                    self.node().inbox.wake_progress_thread();
                }
            }
        }
        request
    }

    /// Calls `turn` until it is done. While that is `hasty`, another call follows at once.
    fn attend(&self, what: &dyn Display, turn: &mut dyn FnMut(bool) -> Turn) -> Result<()> {
        self.abort_on_panic(|| {
            let _span = tracing::trace_span!("wait", %what).entered();
            let (node, mut reported) = (self.node(), false);
            node.prepare_for_connections();
            let wait =
                || self.poll_until(turn, &mut || reported = reported || self.report_wait(what));
            let result = node.wakeups.attend(node, wait, || _ = self.step());
            if reported {
                self.report_wait(&"");
            }
            result
        })
    }

    fn poll_until(&self, turn: &mut dyn FnMut(bool) -> Turn, long: &mut dyn FnMut()) -> Result<()> {
        let node = self.node();
        let patience = match (node.crowded, node.spans_hosts()) {
            (true, _) => &Patience::CROWDED,
            (false, false) => &Patience::ONE_HOST,
            (false, true) => &Patience::MANY_HOSTS,
        };
        let mut backoff = WaitBackoff::new(patience);
        let (mut first, mut polls, mut sleep) = (true, patience.polls, 1);
        loop {
            match turn(polls > 1 && !std::mem::take(&mut first)) {
                Turn::Done => return Ok(()),
                Turn::Worked => {
                    backoff.reset();
                    polls = patience.polls;
                    continue;
                }
                Turn::Idle => {}
            }
            if polls > 1 {
                polls -= 1;
                if backoff.is_quiet() {
                    std::hint::spin_loop();
                }
                continue;
            }
            node.health()?;
            let now = node.now();
            node.wakeups.snooze(now, node);
            match backoff.pause(now) {
                Pause::Spin => polls = patience.polls,
                Pause::Yield => std::thread::yield_now(),
                Pause::Sleep => {
                    if sleep == LONGEST_SLEEP {
                        long();
                    }
                    let last_turn = || {
                        drop(self.hold_engine());
                        match turn(false) {
                            Turn::Idle if node.health().is_err() => Turn::Worked,
                            turn => turn,
                        }
                    };
                    match node.wakeups.sleep(node, sleep * node.tick, last_turn) {
                        Turn::Done => return Ok(()),
                        Turn::Worked => backoff.reset(),
                        Turn::Idle => {}
                    }
                    sleep = LONGEST_SLEEP.min(2 * sleep);
                }
            }
        }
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

#[inline(always)]
fn turn(worked: bool, done: bool) -> Turn {
    match (done, worked) {
        (true, _) => Turn::Done,
        (false, true) => Turn::Worked,
        (false, false) => Turn::Idle,
    }
}

/// The name of a wait, which is worked out only if it is shown.
pub(crate) struct Described<F>(pub F);

impl<F: Fn() -> String> Display for Described<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0())
    }
}
