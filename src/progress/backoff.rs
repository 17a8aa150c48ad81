//! When a thread that waits spins, yields and sleeps. This reads no clock and makes no system call.

use std::time::Duration;

/// A waiter that was away for so long between two looks at the clock shares its core.
const DISPLACED: Duration = Duration::from_micros(500);

/// How a waiter looks at shared memory before it takes a step.
#[derive(Clone, Copy)]
pub struct Watch {
    pub looks: u32,
    /// Whether it spares its core's other thread. That delays an answer by half as long as it takes to come.
    pub pauses: bool,
}

impl Watch {
    pub const NONE: Self = Self { looks: 0, pauses: false };
}

/// How long a waiter keeps its core.
#[derive(Clone, Copy)]
pub struct Patience {
    /// The turns between two looks at the clock.
    pub turns: u32,
    /// The watch of each, which takes under a microsecond: until the first look at the clock, and from then on.
    pub eager: Watch,
    calm: Watch,
    /// The polls of the rails for which a wait keeps the engine, unless another thread wants it.
    pub polls: u32,
    /// The steps in vain that a call takes which must not wait. A neighbour reads a long letter meanwhile.
    pub idle_steps: usize,
    /// The time before each yield, which would otherwise delay the answer.
    spin: Duration,
    /// The time from the last sign of life to the first sleep.
    yielding: Duration,
    /// The time from the start of a wait in which it does not sleep, unless its core is wanted.
    /// A core that has idled is slow to wake, and then has cold caches.
    holding: Duration,
}

impl Patience {
    /// The rank that must answer probably needs this very core.
    pub const CROWDED: Self = Self {
        turns: 1,
        eager: Watch::NONE,
        calm: Watch::NONE,
        polls: 0,
        idle_steps: 0,
        spin: Duration::ZERO,
        yielding: Duration::from_micros(200),
        holding: Duration::ZERO,
    };
    pub const ONE_HOST: Self = Self {
        turns: 4,
        eager: Watch { looks: 512, pauses: false },
        calm: Watch { looks: 32, pauses: true },
        polls: 0,
        idle_steps: 256,
        spin: Duration::from_micros(10),
        yielding: Duration::from_millis(2),
        holding: Duration::from_millis(100),
    };
    /// A poll is a system call here, and an answer takes tens of microseconds.
    pub const MANY_HOSTS: Self = Self {
        eager: Watch::NONE,
        calm: Watch::NONE,
        polls: 128,
        idle_steps: 0,
        spin: Duration::from_micros(60),
        ..Self::ONE_HOST
    };
}

/// What to do after polls that came to nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    Spin,
    Yield,
    Sleep,
}

/// The course of one wait.
pub struct WaitBackoff {
    patience: &'static Patience,
    holds_until: Option<Duration>,
    quiet: Option<Quiet>,
}

/// A stretch with no sign of life: its start, and how far into it the last look and yield were.
struct Quiet {
    since: Duration,
    looked: Duration,
    yielded: Duration,
}

impl WaitBackoff {
    #[inline]
    pub fn new(patience: &'static Patience) -> Self {
        Self { patience, holds_until: None, quiet: None }
    }

    #[inline]
    pub fn watch(&self) -> Watch {
        if self.quiet.is_some() { self.patience.calm } else { self.patience.eager }
    }

    /// Notes a sign of life.
    #[inline]
    pub fn reset(&mut self) {
        self.quiet = None;
    }

    #[inline]
    pub fn pause(&mut self, now: Duration) -> Pause {
        let Patience { spin, yielding, holding, .. } = *self.patience;
        let holds_until = self.holds_until.get_or_insert_with(|| now + holding);
        let fresh = Quiet { since: now, looked: Duration::ZERO, yielded: Duration::ZERO };
        let quiet = self.quiet.get_or_insert(fresh);
        let idle = now - quiet.since;
        if idle > std::mem::replace(&mut quiet.looked, idle) + DISPLACED {
            *holds_until = now;
        }
        if idle >= yielding && now >= *holds_until {
            Pause::Sleep
        } else if idle < quiet.yielded + spin {
            Pause::Spin
        } else {
            quiet.yielded = idle;
            Pause::Yield
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICRO: Duration = Duration::from_micros(1);

    /// Looks once a microsecond from `start`, and returns the microseconds until it may sleep.
    fn first_sleep(backoff: &mut WaitBackoff, start: Duration) -> u32 {
        (0..1_000_000)
            .find(|&micros| backoff.pause(start + micros * MICRO) == Pause::Sleep)
            .unwrap()
    }

    #[test]
    fn only_a_rank_with_a_core_of_its_own_holds_it() {
        let start = Duration::from_secs(7);
        assert_eq!(first_sleep(&mut WaitBackoff::new(&Patience::ONE_HOST), start), 100_000);
        assert_eq!(first_sleep(&mut WaitBackoff::new(&Patience::MANY_HOSTS), start), 100_000);
        assert_eq!(first_sleep(&mut WaitBackoff::new(&Patience::CROWDED), start), 200);
    }

    #[test]
    fn a_waiter_that_holds_its_core_keeps_offering_it() {
        let (mut backoff, start) = (WaitBackoff::new(&Patience::ONE_HOST), Duration::from_secs(7));
        let pauses = (0..100_000).map(|micros| backoff.pause(start + micros * MICRO));
        assert_eq!(pauses.filter(|&pause| pause == Pause::Yield).count(), 9_999);
    }

    #[test]
    fn a_waiter_that_was_displaced_stops_holding_its_core() {
        let (mut backoff, start) = (WaitBackoff::new(&Patience::ONE_HOST), Duration::from_secs(7));
        assert_eq!(backoff.pause(start), Pause::Spin);
        assert_eq!(first_sleep(&mut backoff, start + 600 * MICRO), 1_400);
    }

    #[test]
    fn time_spent_on_work_is_no_displacement() {
        let (mut backoff, start) = (WaitBackoff::new(&Patience::ONE_HOST), Duration::from_secs(7));
        backoff.pause(start);
        backoff.reset();
        assert_eq!(first_sleep(&mut backoff, start + 10_000 * MICRO), 90_000);
    }

    #[test]
    fn a_sign_of_life_in_a_long_wait_does_not_renew_the_hold() {
        let (mut backoff, start) =
            (WaitBackoff::new(&Patience::MANY_HOSTS), Duration::from_secs(7));
        first_sleep(&mut backoff, start);
        backoff.reset();
        assert_eq!(first_sleep(&mut backoff, start + Duration::from_secs(1)), 2_000);
    }
}
