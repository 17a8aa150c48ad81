//! Decides whom a neighbour must wake after it has left work for this process.
//!
//! An application thread that polls needs no waking. One that sleeps is woken directly. Only if
//! there is neither does the progress thread get up. Whoever stops polling or sleeping asks afterwards
//! whether the bell was rung, so work that a neighbour left to it is never stranded.

use crossbeam_utils::CachePadded;

use super::UPDATES_ARE_FENCES;
use super::atomic::Ordering::{Relaxed, SeqCst};
use super::atomic::{AtomicU32, fence};

/// The low bit of the futex word: somebody may sleep on it who has not been woken.
const ASLEEP: u32 = 1;

/// Whom the caller has to wake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    /// The work is sure to be seen.
    Nobody,
    /// The application threads that sleep on the futex word.
    Sleepers,
    /// The progress thread.
    ProgressThread,
}

/// The words, in shared memory, that tell who is awake.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Bell {
    /// Application threads that are polling. It changes often, so it has its own cache line.
    pollers: CachePadded<AtomicU32>,
    /// Counts wake-ups above its low bit, so that no sleeper misses one.
    pub futex: AtomicU32,
    /// Application threads that sleep, or are about to.
    sleepers: AtomicU32,
    /// Set while the progress thread wants to be woken.
    armed: AtomicU32,
    /// Set by a ring, until an application thread sees to it.
    rung: AtomicU32,
}

impl Bell {
    /// An application thread begins to poll.
    pub fn start_polling(&self) {
        self.pollers.fetch_add(1, Relaxed);
    }

    /// An application thread stops polling. If there is work, it must then [take the ring](Self::take_ring).
    pub fn stop_polling(&self) {
        self.pollers.fetch_sub(1, SeqCst);
        if !UPDATES_ARE_FENCES {
            fence(SeqCst);
        }
    }

    /// Whether an application thread is polling.
    pub fn is_polled(&self) -> bool {
        self.pollers.load(Relaxed) != 0
    }

    /// Whether work that was left before a fence needs no [ring](Self::ring), since a thread that polls will take one.
    #[inline(always)]
    pub fn is_ringing(&self) -> bool {
        self.is_polled() && self.rung.load(Relaxed) != 0
    }

    /// Returns whether it has been rung. If so, the caller must do all the work, or ring again.
    #[inline(always)]
    pub fn take_ring(&self) -> bool {
        let is_rung = self.rung.load(Relaxed) != 0;
        if is_rung {
            self.rung.store(0, Relaxed);
            fence(SeqCst);
        }
        is_rung
    }

    /// Whether an application thread is inside a wait, awake or not.
    pub fn is_attended(&self) -> bool {
        self.is_polled() || self.may_have_sleepers()
    }

    /// Whether the progress thread wants to be woken.
    pub fn is_armed(&self) -> bool {
        self.armed.load(Relaxed) != 0
    }

    /// Announces a sleeper and returns the value to sleep on. The caller then looks for work,
    /// sleeps, starts polling, and calls [`end_sleep`](Self::end_sleep).
    pub fn announce_sleep(&self) -> u32 {
        self.sleepers.fetch_add(1, Relaxed);
        let value = self.futex.fetch_or(ASLEEP, Relaxed) | ASLEEP;
        fence(SeqCst);
        value
    }

    /// A sleeper is awake again.
    pub fn end_sleep(&self) {
        self.sleepers.fetch_sub(1, Relaxed);
    }

    /// Asks for the progress thread to be woken. It must then look for work before it sleeps.
    pub fn arm(&self) {
        self.armed.store(1, Relaxed);
        fence(SeqCst);
    }

    /// Whether there may be sleepers to [take](Self::take_sleepers). It sees one that has not seen the
    /// caller's work only if a fence has come between, or a lock that the sleeper takes too.
    #[inline(always)]
    pub fn may_have_sleepers(&self) -> bool {
        self.sleepers.load(Relaxed) != 0
    }

    /// Returns whether there are sleepers, which the caller must then wake.
    #[inline]
    pub fn take_sleepers(&self) -> bool {
        fence(SeqCst);
        let value = self.futex.load(Relaxed);
        // If the exchange fails, another waker has taken them.
        value & ASLEEP != 0
            && self.sleepers.load(Relaxed) != 0
            && self.futex.compare_exchange(value, value.wrapping_add(1), SeqCst, SeqCst).is_ok()
    }

    /// Returns whom to wake for work that must be done even if the application is computing.
    #[inline]
    pub fn ring(&self) -> Wake {
        fence(SeqCst);
        if self.rung.load(Relaxed) == 0 {
            self.rung.store(1, Relaxed);
        }
        if self.take_sleepers() {
            Wake::Sleepers
        } else if !self.is_polled() && self.is_armed() && self.armed.swap(0, Relaxed) != 0 {
            Wake::ProgressThread
        } else {
            Wake::Nobody
        }
    }
}
