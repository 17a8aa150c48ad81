//! The engine's lock. Unlocking is when the engine's slow work gets done.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

use farside_fabric::bootstrap::Abort;
use rustix::thread::futex::{self, Flags, Timespec};
use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::Node;
use super::abort::abort;
use crate::Result;
use crate::engine::{Engine, Surroundings};
use crate::link::PeerId;
use crate::memory::ValidBuffer;
use crate::path::{Local, Nics, Role};

/// The tries at the lock before a thread announces its sleep, and after.
const SPINS: usize = 64;
const LONGEST_SLEEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// A mutex that unlocks with a plain store, which halves the atomic operations of a batched put.
///
/// Without a fence, an unlock can miss a thread that is just going to sleep. That thread then finds
/// the lock free in its last tries, or at worst after its sleep, which has a limit.
pub struct EngineLock {
    engine: SpinMutex<Engine>,
    has_sleepers: AtomicU32,
    /// Whether a thread has found it locked, since a waiter last asked.
    is_wanted: AtomicBool,
    is_poisoned: AtomicBool,
    node: Arc<Node>,
}

impl EngineLock {
    pub fn new(engine: Engine, node: Arc<Node>) -> Self {
        Self {
            engine: SpinMutex::new(engine),
            has_sleepers: 0.into(),
            is_wanted: false.into(),
            is_poisoned: false.into(),
            node,
        }
    }

    #[inline(always)]
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// Whether a thread has panicked with the engine [`Locked`].
    pub fn is_poisoned(&self) -> bool {
        self.is_poisoned.load(Relaxed)
    }

    #[inline(always)]
    pub fn try_hold(&self) -> Option<Held<'_>> {
        let mut held = self.try_hold_unbooked()?;
        held.engine.book();
        Some(held)
    }

    /// For the two fast paths that need no [booking](Engine::book).
    #[inline(always)]
    pub fn try_hold_unbooked(&self) -> Option<Held<'_>> {
        self.engine.try_lock().map(|engine| Held { engine, lock: WakesSleepers(self) })
    }

    #[inline(always)]
    pub fn hold(&self) -> Held<'_> {
        loop {
            match self.try_hold() {
                Some(held) => return held,
                None => self.await_unlock(),
            }
        }
    }

    /// Whether a thread that would keep the lock for long should give way.
    #[inline(always)]
    pub fn take_demand(&self) -> bool {
        self.is_wanted.load(Relaxed) && self.is_wanted.swap(false, Relaxed)
    }

    #[cold]
    fn await_unlock(&self) {
        self.is_wanted.store(true, Relaxed);
        let stays_locked =
            || (0..SPINS).inspect(|_| std::hint::spin_loop()).all(|_| self.engine.is_locked());
        if stays_locked() {
            self.has_sleepers.store(1, SeqCst);
            if stays_locked() {
                let _ = futex::wait(&self.has_sleepers, Flags::PRIVATE, 1, Some(&LONGEST_SLEEP));
            }
        }
    }

    #[cold]
    fn wake_sleepers(&self) {
        self.has_sleepers.store(0, SeqCst);
        let _ = futex::wake(&self.has_sleepers, Flags::PRIVATE, i32::MAX as u32);
    }
}

struct WakesSleepers<'a>(&'a EngineLock);

impl Drop for WakesSleepers<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.has_sleepers.load(Relaxed) != 0 {
            self.0.wake_sleepers();
        }
    }
}

/// The bare lock. Unlocking it does nothing else.
pub struct Held<'a> {
    pub engine: SpinMutexGuard<'a, Engine>,
    lock: WakesSleepers<'a>,
}

impl Held<'_> {
    /// Unlocks an engine that is busy, and has nothing to settle.
    #[inline(always)]
    pub fn leave_busy(self) {
        let node = self.lock.0.node();
        node.wakeups.leave_engine(true, node);
    }
}

/// The locked engine. Unlocking it sends what is ready, runs the errands, and leaves all other work
/// in the care of the progress thread.
pub struct Locked<'a> {
    held: Option<Held<'a>>,
    lock: &'a EngineLock,
    was_panicking: bool,
}

impl<'a> From<Held<'a>> for Locked<'a> {
    #[inline(always)]
    fn from(held: Held<'a>) -> Self {
        Self { lock: held.lock.0, held: Some(held), was_panicking: std::thread::panicking() }
    }
}

impl Deref for Locked<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.held.as_ref().expect("it is locked").engine
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.held.as_mut().expect("it is locked").engine
    }
}

impl Locked<'_> {
    /// Unlocks the engine while `work` runs.
    #[inline]
    pub fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        self.unlock();
        let result = work();
        self.held = Some(self.lock.hold());
        result
    }

    /// The peer with this rank in the job. The first call unlocks the engine to look it up.
    #[inline]
    pub fn peer(&mut self, rank: u32) -> Result<PeerId> {
        self.find_peer(rank).map_or_else(|| self.meet(rank), Ok)
    }

    #[cold]
    fn meet(&mut self, rank: u32) -> Result<PeerId> {
        let node = self.lock.node();
        let contact = self.unlocked(|| node.health().and_then(|()| node.look_up(rank)))?;
        Ok(self.add_peer(rank, contact))
    }

    /// Readies `len` bytes of `buffer` for RDMA. If that is slow, the engine is unlocked meanwhile.
    #[inline]
    pub fn local(&mut self, buffer: ValidBuffer<'_>, len: usize, role: Role) -> Result<Local> {
        match self.nics().and_then(|nics| nics.at_once(buffer, len, role)) {
            Some(local) => Ok(local),
            None => self.with_nics(|nics| nics.prepare(buffer, len, role))?,
        }
    }

    /// Unlocks the engine while `work` has its NICs.
    pub fn with_nics<R>(&mut self, work: impl FnOnce(&mut Nics) -> R) -> Result<R> {
        loop {
            if let Some(mut loan) = self.lend_nics() {
                let result = self.unlocked(|| work(&mut loan));
                self.take_back(loan);
                self.lock.node.inbox.wake_sleepers();
                return Ok(result);
            }
            self.lock.node.health()?;
            self.unlocked(std::thread::yield_now);
        }
    }

    #[inline(never)]
    fn unlock(&mut self) {
        if std::thread::panicking() && (self.held.is_none() || !self.was_panicking) {
            self.lock.is_poisoned.store(true, Relaxed);
            self.held = None;
        } else if self.settle() {
            self.run_errands();
        } else {
            self.leave();
        }
    }

    #[inline(always)]
    fn leave(&mut self) {
        let node = self.lock.node();
        node.wakeups.leave_engine(self.needs_step(), node);
        if self.needs_tick() {
            node.wakeups.rouse(node);
        }
        self.held = None;
    }

    #[cold]
    fn run_errands(&mut self) {
        while let Some(mut errands) = self.take_errands() {
            self.leave();
            errands.run();
            self.held = Some(self.lock.hold());
            self.resume(errands);
            self.settle();
        }
        let node = self.lock.node();
        match (self.has_failed_mid_copy(), self.failure()) {
            (true, Some(failure)) => {
                abort(node, Abort { status: 1, reason: &failure.to_string(), stack: "" })
            }
            (false, Some(failure)) => node.fail(failure),
            (_, None) => {}
        }
        self.leave();
        node.inbox.wake_sleepers();
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.unlock();
    }
}
