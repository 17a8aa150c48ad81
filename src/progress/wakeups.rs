//! Who wakes whom: one state machine over the flags here and the [`Bell`] in shared memory.
//!
//! It makes no system call and reads no clock, so loom runs this very code. It keeps three promises:
//! - A letter whose writer has rung is read, whoever polls, sleeps or leaves meanwhile.
//! - Work that an unlock leaves in the engine is taken up within a tick.
//! - With nothing to do, the progress thread sleeps without a timer. While an application thread
//!   polls, it stays off the engine and the rails.

use std::time::Duration;

use super::Bell;
use super::atomic::Ordering::Relaxed;
use super::atomic::{AtomicBool, AtomicU64};

/// The tries in each tick at work that raises no event.
const NAPS: u32 = 20;
/// How long a thread that polls can put off the progress thread's next look.
const LONGEST_SNOOZE: Duration = Duration::from_millis(500);
const NEVER: u64 = u64::MAX;

/// The process's mailbox, and the system calls that wake its threads.
pub trait Signals {
    fn bell(&self) -> &Bell;
    fn has_letter(&self) -> bool;
    fn has_rails(&self) -> bool;
    /// Rings the bell as a neighbour would, and wakes whom that names.
    fn summon(&self);
    /// Ends the progress thread's sleep: now, or by its alarm after a tick.
    fn wake_thread(&self);
    fn set_alarm(&self);
    /// Sleeps on the bell, unless its value has changed.
    fn sleep(&self, announced: u32, limit: Duration);
}

/// The progress thread's hold on the engine and the system.
pub trait Worker {
    /// The time on a steady clock.
    fn now(&self) -> Duration;
    /// Takes a step of progress, and calls `decide` before it unlocks the engine. Unless it `insists`,
    /// it may do nothing if the engine is locked.
    fn step<R>(&mut self, insists: bool, decide: impl FnOnce(Load) -> R) -> Option<R>;
    /// Sleeps on the doorbell, the alarm and perhaps the rails. Returns whether the first two rang.
    fn sleep(&mut self, limit: Option<Duration>, on_rails: bool) -> [bool; 2];
}

/// The engine after a step of the progress thread.
#[derive(Clone, Copy)]
pub struct Load {
    /// How long it can be left alone, unless the step did something.
    pub rest: Option<Rest>,
    pub has_ticked: bool,
    /// Whether it, or a task, has work that nothing will announce.
    pub is_busy: bool,
    pub reads_letters: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    /// A rail has something.
    None,
    Nap,
    Tick,
    /// Until a descriptor is readable.
    Deep,
}

/// What came of one step of progress and one look at what is awaited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Done,
    Worked,
    Idle,
}

pub struct Wakeups {
    tick: Duration,
    /// The timer runs on for so many ticks after the last use, to spare the next use a system call.
    linger: u32,
    /// These three are written under the engine's lock. The engine has work that cannot wait for
    /// a message or a tick; it has been used since the progress thread's last step; that thread has no timer.
    busy: AtomicBool,
    used: AtomicBool,
    dozing: AtomicBool,
    /// The last use was by a waiter that then went to sleep for far longer than the timer would linger.
    abandoned: AtomicBool,
    /// The progress thread has left the timed work to whoever is polling.
    tick_due: AtomicBool,
    /// The nanoseconds from which whoever polls may start the alarm again. Whatever races with that,
    /// the alarm stays set or has rung, so at worst it rings in vain.
    snooze_from: AtomicU64,
    stopping: AtomicBool,
}

impl Wakeups {
    pub fn new(tick: Duration, linger: u32) -> Self {
        let [busy, used, dozing, abandoned, tick_due, stopping] = [false; 6].map(AtomicBool::new);
        Self {
            tick,
            linger,
            busy,
            used,
            dozing,
            abandoned,
            tick_due,
            snooze_from: AtomicU64::new(NEVER),
            stopping,
        }
    }

    /// Whether the engine needed a step when it was last unlocked.
    #[inline(always)]
    pub fn needs_step(&self) -> bool {
        self.busy.load(Relaxed)
    }

    /// A thread is about to unlock the engine.
    #[inline(always)]
    pub fn leave_engine(&self, needs_step: bool, signals: &impl Signals) {
        self.busy.store(needs_step, Relaxed);
        if needs_step {
            self.rouse(signals);
        }
    }

    /// An application thread has locked the engine for a step. Returns whether it must tick too.
    #[inline(always)]
    pub fn begin_step(&self, signals: &impl Signals) -> bool {
        // Polling a rail undoes the progress thread's arming of it.
        if signals.has_rails() {
            self.rouse(signals);
        }
        self.tick_due.load(Relaxed) && self.tick_due.swap(false, Relaxed)
    }

    /// Makes sure that the progress thread gets up within a tick. The caller has locked the engine.
    #[inline(always)]
    pub fn rouse(&self, signals: &impl Signals) {
        self.used.store(true, Relaxed);
        if self.dozing.load(Relaxed) && self.dozing.swap(false, Relaxed) {
            // With rails, that thread must look at them soon anyway, and a late waking was seen to
            // leave it queued behind a computing thread.
            if signals.has_rails() { signals.wake_thread() } else { signals.set_alarm() }
        }
    }

    /// Runs a `wait`, during which neighbours leave their letters to this thread. So that none is
    /// stranded whose writer has rung, it may take one more `step` afterwards. The others stay in the ring, where a
    /// later receive finds them with no copy.
    #[inline(always)]
    pub fn attend<R>(
        &self,
        signals: &impl Signals,
        wait: impl FnOnce() -> R,
        step: impl FnOnce(),
    ) -> R {
        signals.bell().start_polling();
        let result = wait();
        signals.bell().stop_polling();
        if signals.has_letter() && signals.bell().take_ring() {
            step();
            if signals.has_letter() {
                signals.summon();
            }
        }
        result
    }

    /// A thread is still polling at `now`. Each look by the progress thread would cost it two context
    /// switches, so it puts that look off and takes over the tick.
    #[inline]
    pub fn snooze(&self, now: Duration, signals: &impl Signals) {
        if self.snooze_from.load(Relaxed) <= now.as_nanos() as u64 {
            self.set_alarm_with_snooze(now, signals);
            self.tick_due.store(true, Relaxed);
        }
    }

    fn set_alarm_with_snooze(&self, now: Duration, signals: &impl Signals) {
        self.snooze_from.store((now + self.tick * 3 / 4).as_nanos() as u64, Relaxed);
        signals.set_alarm();
    }

    /// Inside a wait, hands the rails to the progress thread and sleeps, unless a last `turn` finds
    /// something. A sleep that the clock has ended is idle.
    pub fn sleep(
        &self,
        signals: &impl Signals,
        limit: Duration,
        turn: impl FnOnce() -> Turn,
    ) -> Turn {
        let bell = signals.bell();
        let announced = bell.announce_sleep();
        bell.stop_polling();
        let turn = match turn() {
            Turn::Idle if signals.has_letter() => Turn::Worked,
            Turn::Idle => {
                if signals.has_rails() {
                    if limit > 4 * self.linger * self.tick {
                        self.abandoned.store(true, Relaxed);
                    }
                    signals.wake_thread();
                }
                signals.sleep(announced, limit);
                if bell.futex.load(Relaxed) == announced { Turn::Idle } else { Turn::Worked }
            }
            turn => turn,
        };
        bell.start_polling();
        bell.end_sleep();
        turn
    }

    /// Has [`serve`](Self::serve) return.
    pub fn stop(&self, signals: &impl Signals) {
        self.stopping.store(true, Relaxed);
        signals.wake_thread();
    }

    /// The life of the progress thread.
    pub fn serve(&self, signals: &impl Signals, worker: &mut impl Worker) {
        let (mut rung, mut gave_way, mut linger) = (false, false, 0);
        while !self.stopping.load(Relaxed) {
            let (limit, on_rails) = if signals.bell().is_polled() && (rung || linger > 0) {
                gave_way = false;
                (Some(self.stand_by(rung, &mut linger, worker.now(), signals)), false)
            } else {
                // An application thread that has the engine is probably about to wait for the very
                // answer that woke this one. Queueing for the lock would cost it two context switches.
                let rest = worker
                    .step(gave_way || rung, |load| self.plan_rest(load, &mut linger, signals));
                gave_way = rest.is_none();
                match rest {
                    None => (Some(self.tick / 2), false),
                    Some(Some(limit)) => (limit, true),
                    Some(None) => continue,
                }
            };
            let alarmed;
            [rung, alarmed] = worker.sleep(limit, on_rails);
            if alarmed {
                self.snooze_from.store(NEVER, Relaxed);
            }
            if limit.is_none() {
                self.dozing.store(false, Relaxed);
                linger = 1;
            }
        }
    }

    /// Leaves the work to an application thread that polls, and returns when to look again.
    fn stand_by(
        &self,
        rung: bool,
        linger: &mut u32,
        now: Duration,
        signals: &impl Signals,
    ) -> Duration {
        self.tick_due.store(true, Relaxed);
        if !signals.has_rails() && !self.needs_step() {
            *linger = linger.saturating_sub(1);
        }
        if rung {
            // After a spurious wake-up, doorbells are ignored for one tick.
            self.tick
        } else if Self::arm_bell(signals) {
            Duration::ZERO
        } else if signals.has_rails() {
            self.set_alarm_with_snooze(now, signals);
            LONGEST_SNOOZE
        } else {
            self.tick
        }
    }

    /// Under the engine's lock: the limit of the sleep that follows a step, unless another step does.
    fn plan_rest(
        &self,
        load: Load,
        linger: &mut u32,
        signals: &impl Signals,
    ) -> Option<Option<Duration>> {
        let is_in_use = self.used.swap(false, Relaxed) || load.is_busy;
        let is_abandoned = self.abandoned.load(Relaxed) && self.abandoned.swap(false, Relaxed);
        *linger = match is_in_use {
            _ if is_abandoned && !load.is_busy => 0,
            true => self.linger,
            false => linger.saturating_sub(load.has_ticked.into()),
        };
        Some(match load.rest? {
            _ if Self::arm_bell(signals) && load.reads_letters => return None,
            Rest::None => Some(Duration::ZERO),
            Rest::Nap => Some(self.tick / NAPS),
            Rest::Deep if *linger == 0 => {
                self.dozing.store(true, Relaxed);
                None
            }
            Rest::Tick | Rest::Deep => Some(self.tick),
        })
    }

    /// Asks neighbours to wake this thread, and returns whether a letter is there that nobody reads.
    fn arm_bell(signals: &impl Signals) -> bool {
        signals.bell().arm();
        signals.has_letter() && !signals.bell().is_polled()
    }
}
