//! Finds out which of the two ways into a waiting neighbour's own memory is faster just now.
//!
//! Where the two cores share a cache, messages beat the kernel's copy by up to a factor of two.
//! Elsewhere they lose by more. A virtual machine hides which is the case, and ranks that are not
//! bound move. So now and then a few transfers are timed on each way. This does no I/O.

use std::time::Duration;

use crate::plan::DENSE_ON_HOST;

/// The transfers of one kind between two contests. A program that makes no more has none.
const PERIOD: u32 = 256;
/// The transfers that are timed on each way. The first finds its cache lines with the other core.
const HEATS: u32 = 3;
/// The first contest starts after so many transfers, when their pages have been touched.
const WARM_UP: u32 = 32;
/// Transfers are told apart by powers of two: of their size from 8 KiB to 4 MiB, and of their
/// density from 2 to 16 KiB, beyond which the kernel's cost for each block hardly counts.
const SMALLEST: usize = 8 << 10;
const SIZES: usize = 10;
const DENSITIES: usize = 4;

/// The way for one transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pick {
    pub by_messages: bool,
    /// Whether the caller must [report](Contest::report) how long it took to complete.
    pub timed: bool,
}

/// The standing of the two ways, for one direction, size and density.
#[derive(Clone, Copy, Debug, Default)]
pub struct Contest {
    transfers: u32,
    messages_lead: bool,
    /// The most bytes per second in this contest: by the kernel, and by messages.
    best: [f32; 2],
}

impl Contest {
    pub fn pick(&mut self) -> Pick {
        let heat = self.transfers.wrapping_sub(WARM_UP) % PERIOD;
        self.transfers = self.transfers.wrapping_add(1);
        if heat == 2 * HEATS {
            let [kernel, messages] = std::mem::take(&mut self.best);
            self.messages_lead = messages > kernel;
        }
        let challenges = (HEATS..2 * HEATS).contains(&heat);
        Pick { by_messages: self.messages_lead != challenges, timed: heat < 2 * HEATS }
    }

    pub fn report(&mut self, pick: Pick, len: usize, time: Duration) {
        let best = &mut self.best[usize::from(pick.by_messages)];
        *best = best.max(len as f32 / time.as_secs_f32());
    }
}

/// The contests with one neighbour.
#[derive(Debug, Default)]
pub struct Contests([[[Contest; DENSITIES]; SIZES]; 2]);

impl Contests {
    /// That for puts, or for `gets`, of about `len` bytes in blocks of about `density`.
    pub fn of(&mut self, gets: bool, len: usize, density: usize) -> &mut Contest {
        let class = |bytes: usize, least: usize, classes: usize| {
            ((bytes / least).max(1).ilog2() as usize).min(classes - 1)
        };
        &mut self.0[usize::from(gets)][class(len, SMALLEST, SIZES)]
            [class(density, DENSE_ON_HOST, DENSITIES)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `transfers` go by messages, if each way takes so many microseconds.
    fn by_messages(contest: &mut Contest, transfers: u32, micros: [u64; 2]) -> u32 {
        let picks = (0..transfers).map(|_| {
            let pick = contest.pick();
            if pick.timed {
                let time = Duration::from_micros(micros[usize::from(pick.by_messages)]);
                contest.report(pick, 1 << 16, time);
            }
            u32::from(pick.by_messages)
        });
        picks.sum()
    }

    #[test]
    fn the_first_transfers_go_to_the_kernel() {
        assert_eq!(by_messages(&mut Contest::default(), WARM_UP + HEATS, [9, 1]), 0);
    }

    #[test]
    fn short_blocks_do_not_decide_for_long_ones() {
        let mut contests = Contests::default();
        by_messages(contests.of(false, 1 << 20, 5000), PERIOD, [9, 1]);
        assert!(contests.of(false, 1 << 20, 4096).pick().by_messages);
        assert!(!contests.of(false, 1 << 20, 2048).pick().by_messages);
        assert!(!contests.of(false, 1 << 20, 1 << 20).pick().by_messages);
    }

    #[test]
    fn the_faster_way_takes_over_within_a_period_and_leaves_the_other_only_its_heats() {
        let contest = &mut Contest::default();
        for (micros, expected) in
            [([8, 5], PERIOD - HEATS), ([8, 20], HEATS), ([8, 7], PERIOD - HEATS)]
        {
            by_messages(contest, PERIOD, micros);
            assert_eq!(by_messages(contest, PERIOD, micros), expected, "{micros:?}");
        }
    }
}
