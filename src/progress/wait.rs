//! How an application thread waits: it does the engine's work itself, then yields, then sleeps.
//!
//! A panic during a wait ends the job, since what is awaited usually holds a buffer.

use std::fmt::Display;

use farside_fabric::bootstrap::Report;

use super::backoff::{Patience, Pause, WaitBackoff, Watch};
use super::tasks::poll;
use super::wakeups::Turn;
use super::{AbortOnPanic, Locked, Runtime};
use crate::Result;
use crate::engine::Engine;
use crate::mutex::lock;
use crate::profile::{Awaited, Cause};
use crate::protocol::{Request, Status};

/// The steps that one test call takes while messages keep arriving.
const TEST_STEPS: usize = 32;
/// After so many polls in vain, a look at the clock is unlikely to delay the answer.
const SNOOZING_POLL: u32 = 2;
/// Sleeps double from one tick to so many, so that a condition on the clock is met in proportion.
const LONGEST_SLEEP: u32 = 128;

impl Runtime {
    /// One step of progress, unless another thread is taking one. Returns whether anything happened.
    #[inline(always)]
    fn step(&self) -> bool {
        self.end_step(self.is_step_due() && self.try_step_engine())
    }

    #[inline(always)]
    fn is_step_due(&self) -> bool {
        let node = self.node();
        node.spans_hosts() || node.wakeups.needs_step() || node.inbox.has_letter()
    }

    #[inline(never)]
    fn try_step_engine(&self) -> bool {
        self.0.engine.try_hold().is_some_and(|held| self.step_engine(&mut Locked::from(held)))
    }

    /// The part of a step that comes after the engine is unlocked.
    #[inline(always)]
    fn end_step(&self, worked: bool) -> bool {
        let (inbox, tasks) = (&self.node().inbox, &self.0.tasks);
        let task_ended = tasks.drive();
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

    /// Takes a step if a neighbour has written, which spares both the waking of the progress thread.
    #[inline(always)]
    pub(crate) fn read_letters(&self) {
        if self.node().inbox.has_letter() {
            self.abort_on_panic(|| self.step());
        }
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
    pub fn await_deferred_lock(&self) -> Result<()> {
        if self.deferred_lock().note_call() { self.await_grant() } else { Ok(()) }
    }

    #[inline(never)]
    fn await_grant(&self) -> Result<()> {
        let deferred = self.deferred_lock();
        if deferred.is_clear(&mut self.hold_engine().engine) {
            return Ok(());
        }
        let _wait = self.time_wait(|| {
            let engine = &mut self.hold_engine().engine;
            let (object, id) = deferred.target(engine).unzip();
            Awaited {
                cause: Cause::Lock,
                object,
                peer: id.map(|id| engine.target(id).link().rank()),
            }
        });
        let what = Described(|| {
            let mut engine = self.engine();
            deferred.target(&engine).map_or("lock".into(), |(window, id)| {
                let window = self.node().names.label(window);
                format!("lock on {window}, for {}", engine.target(id).describe())
            })
        });
        self.wait_for_engine(self.engine(), &what, |engine| deferred.is_clear(engine))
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
    pub(super) fn owes_step(&self) -> bool {
        self.node().wakeups.needs_step() || !self.0.tasks.program.is_empty()
    }

    /// Runs `work`, which waits for itself, after the step that any wait would owe.
    #[inline(always)]
    pub(crate) fn block_in<T>(
        &self,
        what: &dyn Display,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.wait_until(what, || true)?;
        self.abort_on_panic(work)
    }

    /// Makes progress until `done` holds. `what` says what is awaited, should the job time out.
    #[inline(always)]
    pub fn wait_until(&self, what: &dyn Display, mut done: impl FnMut() -> bool) -> Result<()> {
        self.await_deferred_lock()?;
        if !self.owes_step() && done() {
            return Ok(());
        }
        self.attend(
            #[inline(always)]
            || {
                let is_done = !self.owes_step() && self.watch(self.patience().eager, &mut done);
                if is_done { Ok(()) } else { self.poll_for(what, done) }
            },
        )
    }

    /// As [`wait_until`](Self::wait_until), where `done` only asks whether requests are complete.
    #[inline(always)]
    pub fn wait_for_requests(&self, what: &dyn Display, done: impl Fn() -> bool) -> Result<()> {
        self.await_deferred_lock()?;
        if !self.owes_step() && done() {
            return Ok(());
        }
        self.attend(
            #[inline(always)]
            || {
                let is_done = self
                    .0
                    .engine
                    .try_hold()
                    .is_some_and(|held| self.linger::<true>(held.into(), |_| done()));
                if is_done { Ok(()) } else { self.poll_for(what, done) }
            },
        )
    }

    /// Unlocks the `engine` until a condition on it holds.
    #[inline(always)]
    pub(crate) fn wait_for_engine(
        &self,
        engine: Locked<'_>,
        what: &dyn Display,
        mut done: impl FnMut(&mut Engine) -> bool,
    ) -> Result<()> {
        self.attend(
            #[inline(always)]
            || {
                if self.linger::<false>(engine, &mut done) {
                    return Ok(());
                }
                self.poll_until(what, &mut |watch| {
                    // This leaves the lock to other threads for a moment.
                    self.watch(Watch { looks: watch.looks.min(2), pauses: true }, || false);
                    let mut engine = self.engine();
                    let (worked, done) = (self.step_engine(&mut engine), done(&mut engine));
                    drop(engine);
                    turn(self.end_step(worked), done)
                })
            },
        )
    }

    /// Takes a few steps, and returns whether a condition on the engine has come true. Unless it `is_patient`, it
    /// stops at the first that brings nothing. It polls no task, so a task may call it.
    #[inline(never)]
    pub(super) fn step_briefly(
        &self,
        is_patient: bool,
        mut done: impl FnMut(&mut Engine) -> bool,
    ) -> bool {
        let (inbox, mut idle) = (&self.node().inbox, 0);
        let most_idle = if is_patient { self.patience().idle_steps } else { 0 };
        for _ in 0..TEST_STEPS + most_idle {
            let mut engine = self.engine();
            let (worked, done) = (self.step_engine(&mut engine), done(&mut engine));
            drop(engine);
            if worked && inbox.bell().may_have_sleepers() {
                inbox.wake_sleepers();
            }
            idle += usize::from(!worked);
            if done || idle > most_idle {
                return done;
            }
        }
        false
    }

    /// Waits for `request`.
    pub fn wait(&self, what: &dyn Display, request: &Request) -> Result<Status> {
        self.wait_for_requests(what, || request.is_complete())?;
        request.result().expect("the wait ends when it is complete")
    }

    /// Polls `future` between steps of progress until it is ready.
    #[inline]
    pub fn block_on<T>(
        &self,
        what: &dyn Display,
        future: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.await_deferred_lock()?;
        let mut future = std::pin::pin!(future);
        let mut output = self.abort_on_panic(|| poll(future.as_mut()));
        if output.is_none() || self.owes_step() {
            let mut turn = |watch| {
                self.watch(watch, || false);
                let worked = self.step();
                output = output.take().or_else(|| poll(future.as_mut()));
                turn(worked, output.is_some())
            };
            self.attend(|| self.poll_until(what, &mut turn))?;
        }
        output.expect("the wait ends with an output")
    }

    /// Runs a `wait`, during which neighbours leave their letters to this thread.
    #[inline(always)]
    pub(super) fn attend<R>(&self, wait: impl FnOnce() -> R) -> R {
        let node = self.node();
        self.abort_on_panic(
            #[inline(always)]
            || {
                node.prepare_for_connections();
                node.wakeups.attend(node, wait, || self.take_last_step())
            },
        )
    }

    #[inline(never)]
    fn take_last_step(&self) {
        self.step();
    }

    #[inline(always)]
    pub(super) fn patience(&self) -> &'static Patience {
        match (self.node().crowded, self.node().spans_hosts()) {
            (true, _) => &Patience::CROWDED,
            (false, false) => &Patience::ONE_HOST,
            (false, true) => &Patience::MANY_HOSTS,
        }
    }

    /// Looks until a step is due, and returns whether `done` has come true before.
    #[inline(always)]
    fn watch(&self, Watch { looks, pauses }: Watch, mut done: impl FnMut() -> bool) -> bool {
        for _ in 0..looks {
            if done() {
                return true;
            }
            if self.is_step_due() {
                break;
            }
            if pauses {
                std::hint::spin_loop();
            }
        }
        false
    }

    /// Begins a wait with a step, and keeps the engine for as long as a neighbour takes to answer. So the
    /// answer finds it locked already. Returns whether the wait is `done`, which may only come true `BY_LETTER`.
    #[inline(always)]
    fn linger<const BY_LETTER: bool>(
        &self,
        mut engine: Locked<'_>,
        mut done: impl FnMut(&mut Engine) -> bool,
    ) -> bool {
        let (inbox, mut worked) = (&*self.node().inbox, self.step_engine(&mut engine));
        let mut is_done = done(&mut engine);
        let feeds_task = worked && !self.0.tasks.any.is_empty();
        let is_at_rest = !(is_done || feeds_task || engine.settle() || engine.needs_step());
        for _ in 0..if is_at_rest { self.patience().eager.looks } else { 0 } {
            let has_letter = inbox.has_letter();
            worked |= has_letter && engine.read_inbox();
            is_done = (has_letter || !BY_LETTER) && done(&mut engine);
            if is_done || has_letter {
                break;
            }
        }
        for poll in 0..if is_at_rest { self.patience().polls } else { 0 } {
            if poll == SNOOZING_POLL {
                self.node().wakeups.snooze(self.node().now(), self.node());
            }
            let has_news = engine.progress();
            worked |= has_news;
            is_done = (has_news || !BY_LETTER) && done(&mut engine);
            if is_done || has_news || self.0.engine.take_demand() {
                break;
            }
        }
        drop(engine);
        self.end_step(worked);
        is_done
    }

    #[inline(always)]
    fn poll_for(&self, what: &dyn Display, mut done: impl FnMut() -> bool) -> Result<()> {
        self.poll_until(what, &mut |watch| {
            if !self.owes_step() && self.watch(watch, &mut done) {
                return Turn::Done;
            }
            turn(self.step(), done())
        })
    }

    /// Calls `turn` until it is done. That may watch for a while before it takes its step.
    #[inline(never)]
    fn poll_until(&self, what: &dyn Display, turn: &mut dyn FnMut(Watch) -> Turn) -> Result<()> {
        let (_span, mut reported) = (tracing::trace_span!("wait", %what).entered(), false);
        let result = self.take_turns(turn, || reported = reported || self.report_wait(what));
        if reported {
            self.report_wait(&"");
        }
        result
    }

    /// Calls `long` before each of the longest sleeps.
    #[inline(always)]
    fn take_turns(
        &self,
        turn: &mut dyn FnMut(Watch) -> Turn,
        mut long: impl FnMut(),
    ) -> Result<()> {
        let (node, patience) = (self.node(), self.patience());
        let (mut backoff, mut turns, mut sleep) = (WaitBackoff::new(patience), patience.turns, 1);
        loop {
            match turn(backoff.watch()) {
                Turn::Done => return Ok(()),
                Turn::Worked => {
                    backoff.reset();
                    turns = patience.turns;
                    continue;
                }
                Turn::Idle => {}
            }
            if turns > 1 {
                turns -= 1;
                continue;
            }
            node.health()?;
            let now = node.now();
            node.wakeups.snooze(now, node);
            match backoff.pause(now) {
                Pause::Spin => turns = patience.turns,
                Pause::Yield => std::thread::yield_now(),
                Pause::Sleep => {
                    if sleep == LONGEST_SLEEP {
                        long();
                    }
                    let last_turn = || {
                        drop(self.hold_engine());
                        match turn(Watch::NONE) {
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
            lock(&self.node().bootstrap).report_wait(&text);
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
