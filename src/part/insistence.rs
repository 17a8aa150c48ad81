//! When a waiter holds newcomers back, and when it lets them pass.
//!
//! A waiter that always holds them back deadlocks a legal program in which a holder waits for a
//! newcomer. One that never does starves while holders overlap. Nobody can tell which is the case,
//! so it does both in turn, each time for half as long as it has waited. It then gets in after a few
//! times the longest hold, and a program that needs newcomers to pass loses a bounded share of its time.

use std::time::Duration;

/// The alternation of one waiter. It insists first.
#[derive(Clone, Copy, Debug)]
pub struct Insistence {
    shortest: Duration,
    /// The times of the first look, and of the next change.
    times: Option<(Duration, Duration)>,
    insists: bool,
}

impl Insistence {
    /// An alternation in which no turn lasts less than `shortest`.
    pub fn new(shortest: Duration) -> Self {
        Self { shortest, times: None, insists: true }
    }

    /// Whether newcomers are held back at `now`, which counts from any fixed moment.
    pub fn insists(&mut self, now: Duration) -> bool {
        let (first, change) = self.times.get_or_insert((now, now + self.shortest));
        if now >= *change {
            *change = now + self.shortest.max((now - *first) / 2);
            self.insists = !self.insists;
        }
        self.insists
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time at which a turn of `wanted` has first lasted for `length`, in milliseconds.
    fn first_turn(wanted: bool, length: u64) -> u64 {
        let (mut insistence, mut lasted) = (Insistence::new(Duration::from_millis(1)), 0);
        let found = (0..).find(|&now| {
            let insists = insistence.insists(Duration::from_millis(7 + now));
            lasted = if insists == wanted { lasted + 1 } else { 0 };
            lasted >= length
        });
        found.unwrap()
    }

    #[test]
    fn each_kind_of_turn_outlasts_any_hold_within_a_fixed_factor() {
        for length in [1, 10, 128, 600, 5000, 100_000] {
            for wanted in [true, false] {
                assert!(first_turn(wanted, length) <= 6 * length, "{wanted} for {length} ms");
            }
        }
    }
}
