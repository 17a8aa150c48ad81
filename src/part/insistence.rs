//! When a waiter holds newcomers back, and when it lets them pass.
//!
//! A waiter that always holds them back deadlocks a legal program in which a holder waits for a
//! newcomer. One that never does starves while holders overlap. Nobody can tell which is the case,
//! so it does both in turn, and its turns grow with its wait. It then gets in after a few times the
//! longest hold.
//!
//! A turn is a power of two long, and begins at a multiple of that on the wall clock. So waiters are
//! lenient together, and a newcomer that must pass several does not wait for each in turn.

use std::time::{Duration, SystemTime};

/// The time that all waiters go by. Only their speed depends on the hosts' clocks agreeing.
pub fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The alternation of one waiter.
#[derive(Clone, Copy, Debug)]
pub struct Insistence {
    shortest: Duration,
    /// The time of the first look.
    since: Option<Duration>,
}

impl Insistence {
    /// An alternation that insists for `shortest`, and whose turns are about as long at first.
    pub fn new(shortest: Duration) -> Self {
        Self { shortest, since: None }
    }

    /// Whether newcomers are held back when the wall clock reads `now`.
    pub fn insists(&mut self, now: Duration) -> bool {
        let waited = now.abs_diff(*self.since.get_or_insert(now));
        let turn = self.shortest.max(waited / 2).as_micros().max(1).ilog2();
        waited < self.shortest || (now.as_micros() >> turn) & 1 == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a waiter insists in each millisecond from `start` on.
    fn turns(start: u64) -> impl Iterator<Item = bool> {
        let mut insistence = Insistence::new(Duration::from_millis(1));
        (start..).map(move |now| insistence.insists(Duration::from_millis(now)))
    }

    /// The milliseconds until `length` of them in a row have been true.
    fn first_run(mut values: impl Iterator<Item = bool>, length: usize) -> usize {
        let mut lasted = 0;
        let end = values.position(|value| {
            lasted = if value { lasted + 1 } else { 0 };
            lasted == length
        });
        end.unwrap()
    }

    #[test]
    fn each_kind_of_turn_outlasts_any_hold_within_a_fixed_factor() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..500 {
            let (start, length, wanted) = (rng.u64(..1 << 40), rng.usize(1..2000), rng.bool());
            let waited = first_run(turns(start).map(|insists| insists == wanted), length);
            assert!(waited <= 12 * length, "{waited} ms for {length} from {start}");
        }
    }

    #[test]
    fn waiters_that_came_at_different_times_are_lenient_together() {
        let mut waiters: Vec<_> =
            (0..50).map(|late| turns(7 * late).skip(350 - 7 * late as usize)).collect();
        let mut all_lenient = || {
            waiters.iter_mut().filter_map(Iterator::next).filter(|&insists| insists).count() == 0
        };
        assert!(first_run(std::iter::repeat_with(&mut all_lenient), 100) < 2000);
    }
}
