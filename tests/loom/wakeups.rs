//! The whole of who wakes whom: an application thread, the progress thread and a peer.
//!
//! The clock stands still while another thread can act, and an application thread's sleep has no
//! limit. So no timer makes up for a lost wake-up, unless the state machine has set it for that.

use std::sync::Arc;
use std::time::Duration;

use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use loom::sync::atomic::{AtomicBool, fence};
use loom::sync::{Condvar, Mutex};
use loom::thread;

use crate::bell::{Bell, Wake};
use crate::machine::{Load, Rest, Signals, Turn, Wakeups, Worker};
use crate::model;

const TICK: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Engine {
    /// Work that no message will announce.
    is_busy: bool,
    received: u32,
}

#[derive(Default)]
struct Kernel {
    now: Duration,
    doorbell: bool,
    alarm: Option<Duration>,
    alarms_set: u32,
    /// A message on a rail, and whether that makes the rail's descriptor readable.
    message: bool,
    is_rail_armed: bool,
    /// The threads, besides the progress thread, that have not ended or gone to sleep.
    running: u32,
    has_sleeper: bool,
}

struct Process {
    wakeups: Wakeups,
    bell: Bell,
    letter: AtomicBool,
    has_rails: bool,
    engine: Mutex<Engine>,
    kernel: Mutex<Kernel>,
    changed: Condvar,
}

impl Process {
    fn new(has_rails: bool, running: u32) -> Self {
        let (bell, letter, engine, changed) = Default::default();
        let kernel = Mutex::new(Kernel { running, ..Kernel::default() });
        Self { wakeups: Wakeups::new(TICK, 1), bell, letter, has_rails, engine, kernel, changed }
    }

    fn system_call<R>(&self, call: impl FnOnce(&mut Kernel) -> R) -> R {
        let result = call(&mut self.kernel.lock().unwrap());
        self.changed.notify_all();
        result
    }

    fn wake_futex(&self) {
        self.system_call(|kernel| {
            kernel.running += u32::from(std::mem::take(&mut kernel.has_sleeper))
        });
    }

    /// Takes what has arrived, and leaves the rail armed or not. Returns whether anything happened.
    fn progress(&self, engine: &mut Engine, arms: bool) -> bool {
        let letter = self.has_letter() && self.letter.swap(false, Relaxed);
        let message = self.has_rails
            && self.system_call(|kernel| {
                kernel.is_rail_armed = arms;
                std::mem::take(&mut kernel.message)
            });
        engine.received += u32::from(letter) + u32::from(message);
        letter | message | std::mem::take(&mut engine.is_busy)
    }

    fn end_step(&self, worked: bool) {
        if worked && self.bell.may_have_sleepers() && self.bell.take_sleepers() {
            self.wake_futex();
        }
    }

    /// An application thread's step. It is done once something has been received.
    fn turn(&self) -> Turn {
        let mut engine = self.engine.lock().unwrap();
        self.wakeups.begin_step(self);
        let (worked, done) = (self.progress(&mut engine, false), engine.received > 0);
        self.wakeups.leave_engine(engine.is_busy, self);
        drop(engine);
        self.end_step(worked);
        [[Turn::Idle, Turn::Worked], [Turn::Done; 2]][usize::from(done)][usize::from(worked)]
    }
}

impl Signals for Process {
    fn bell(&self) -> &Bell {
        &self.bell
    }

    fn has_letter(&self) -> bool {
        self.letter.load(Acquire)
    }

    fn has_rails(&self) -> bool {
        self.has_rails
    }

    fn summon(&self) {
        match self.bell.ring() {
            Wake::Nobody => {}
            Wake::Sleepers => self.wake_futex(),
            Wake::ProgressThread => self.wake_thread(),
        }
    }

    fn wake_thread(&self) {
        self.system_call(|kernel| kernel.doorbell = true);
    }

    fn set_alarm(&self) {
        self.system_call(|kernel| {
            (kernel.alarm, kernel.alarms_set) = (Some(kernel.now + TICK), kernel.alarms_set + 1)
        });
    }

    fn sleep(&self, announced: u32, _: Duration) {
        let mut kernel = self.kernel.lock().unwrap();
        if self.bell.futex.load(Relaxed) == announced {
            (kernel.has_sleeper, kernel.running) = (true, kernel.running - 1);
            self.changed.notify_all();
            while kernel.has_sleeper {
                kernel = self.changed.wait(kernel).unwrap();
            }
        }
    }
}

struct ProgressThread<'a>(&'a Process);

impl Worker for ProgressThread<'_> {
    fn now(&self) -> Duration {
        Duration::ZERO
    }

    fn step<R>(&mut self, insists: bool, decide: impl FnOnce(Load) -> R) -> Option<R> {
        let Self(process) = self;
        let mut engine =
            if insists { process.engine.lock().ok()? } else { process.engine.try_lock().ok()? };
        let worked = process.progress(&mut engine, true);
        let decision = decide(Load {
            rest: (!worked).then_some(Rest::Deep),
            has_ticked: true,
            is_busy: false,
            reads_letters: true,
        });
        process.wakeups.leave_engine(false, *process);
        drop(engine);
        process.end_step(worked);
        Some(decision)
    }

    /// The process ends when this thread would sleep for ever.
    fn sleep(&mut self, limit: Option<Duration>, on_rails: bool) -> [bool; 2] {
        let Self(process) = self;
        let is_woken = |kernel: &Kernel| {
            kernel.doorbell
                || (on_rails && kernel.message && kernel.is_rail_armed)
                || limit == Some(Duration::ZERO)
        };
        let mut kernel = process.kernel.lock().unwrap();
        while !is_woken(&kernel) && kernel.running > 0 {
            kernel = process.changed.wait(kernel).unwrap();
        }
        if !is_woken(&kernel) {
            let Some(due) =
                limit.map(|limit| kernel.now + limit).into_iter().chain(kernel.alarm).min()
            else {
                assert!(!kernel.has_sleeper, "a thread sleeps for ever");
                drop(kernel);
                process.wakeups.stop(*process);
                return [true, false];
            };
            assert!(due <= 5 * TICK, "the progress thread is late, or never rests");
            assert!(
                !kernel.has_sleeper || due <= kernel.now + TICK / 2,
                "nobody watches the rails"
            );
            kernel.now = due;
        }
        let now = kernel.now;
        [std::mem::take(&mut kernel.doorbell), kernel.alarm.take_if(|due| *due <= now).is_some()]
    }
}

type Thread = fn(&Process);

/// Runs `threads` beside the progress thread. When all rest, so many things must have been received.
fn check(preemptions: usize, has_rails: bool, threads: &'static [Thread], received: u32) {
    model(preemptions, move || {
        let process = Arc::new(Process::new(has_rails, threads.len() as u32));
        for run in threads {
            let process = Arc::clone(&process);
            thread::spawn(move || {
                run(&process);
                process.system_call(|kernel| kernel.running -= 1);
            });
        }
        process.wakeups.serve(&*process, &mut ProgressThread(&process));
        let engine = process.engine.lock().unwrap();
        assert_eq!((engine.received, engine.is_busy), (received, false));
    });
}

fn neighbour_writes(process: &Process) {
    process.letter.store(true, Release);
    process.summon();
}

/// As a link does, after an earlier letter has left the bell rung.
fn neighbour_rings_only_if_it_must(process: &Process) {
    process.summon();
    process.letter.store(true, Release);
    fence(SeqCst);
    if !process.bell.is_ringing() {
        process.summon();
    }
}

fn another_host_sends(process: &Process) {
    process.system_call(|kernel| kernel.message = true);
}

fn leaves_work_and_computes(process: &Process) {
    let mut engine = process.engine.lock().unwrap();
    engine.is_busy = true;
    process.wakeups.leave_engine(true, process);
}

fn polls_once_and_computes(process: &Process) {
    let wait = || {
        process.turn();
        process.wakeups.snooze(TICK, process);
    };
    process.wakeups.attend(process, wait, || _ = process.turn());
}

fn waits_for_the_peer(process: &Process) {
    let wait =
        || while process.wakeups.sleep(process, 8 * TICK, || process.turn()) != Turn::Done {};
    process.wakeups.attend(process, wait, || _ = process.turn());
}

#[test]
fn work_that_an_unlock_leaves_is_taken_up() {
    for has_rails in [false, true] {
        check(3, has_rails, &[leaves_work_and_computes], 0);
        check(2, has_rails, &[leaves_work_and_computes, neighbour_writes], 1);
    }
}

#[test]
fn a_letter_is_read_whoever_polls_or_leaves() {
    for has_rails in [false, true] {
        check(2, has_rails, &[polls_once_and_computes, neighbour_writes], 1);
    }
}

#[test]
fn a_letter_is_read_although_its_writer_has_found_the_bell_ringing() {
    check(2, false, &[polls_once_and_computes, neighbour_rings_only_if_it_must], 1);
}

#[test]
fn a_letter_that_nobody_has_rung_for_stays_in_the_ring() {
    model(0, || {
        let process = Process::new(false, 0);
        process.wakeups.attend(
            &process,
            || process.letter.store(true, Release),
            || _ = process.turn(),
        );
        assert!(process.has_letter() && !process.system_call(|kernel| kernel.doorbell));
        process.wakeups.attend(&process, || process.summon(), || _ = process.turn());
        assert!(!process.has_letter());
    });
}

#[test]
fn a_message_is_received_although_a_poll_has_disarmed_its_rail() {
    check(2, true, &[polls_once_and_computes, another_host_sends], 1);
}

#[test]
fn a_sleeper_is_woken_for_what_it_awaits() {
    check(2, false, &[waits_for_the_peer, neighbour_writes], 1);
    check(2, true, &[waits_for_the_peer, another_host_sends], 1);
}

#[test]
fn only_an_alarm_that_allows_it_and_is_nearly_due_is_snoozed() {
    /// A progress thread that finds an application thread polling, from its second sleep on.
    struct Watched<'a>(ProgressThread<'a>, u32);

    impl Worker for Watched<'_> {
        fn now(&self) -> Duration {
            Duration::ZERO
        }

        fn step<R>(&mut self, insists: bool, decide: impl FnOnce(Load) -> R) -> Option<R> {
            self.0.step(insists, decide)
        }

        fn sleep(&mut self, _: Option<Duration>, _: bool) -> [bool; 2] {
            let Self(ProgressThread(process), sleeps) = self;
            *sleeps += 1;
            if *sleeps == 1 {
                assert!(!snoozes(process, TICK));
                process.bell.start_polling();
                return [false, false];
            }
            let snoozed = [TICK / 2, TICK, TICK, 2 * TICK].map(|now| snoozes(process, now));
            assert_eq!(snoozed, [false, true, false, true]);
            process.wakeups.stop(*process);
            [false, true]
        }
    }

    fn snoozes(process: &Process, now: Duration) -> bool {
        let before = process.system_call(|kernel| kernel.alarms_set);
        process.wakeups.snooze(now, process);
        process.system_call(|kernel| kernel.alarms_set) > before
    }

    model(0, || {
        let process = Process::new(true, 0);
        process.wakeups.serve(&process, &mut Watched(ProgressThread(&process), 0));
        assert!(process.wakeups.begin_step(&process), "whoever polls takes over the tick");
        assert!(!snoozes(&process, 4 * TICK), "the alarm has rung");
    });
}
