//! Finds out which of the two ways into a waiting neighbour's own memory is faster just now, and how much
//! of a mapped copy such a neighbour can do.
//!
//! Where the two cores share a cache, messages beat the kernel's copy by up to a factor of two.
//! Elsewhere they lose by more. A virtual machine hides which is the case, and ranks that are not
//! bound move. So now and then a few transfers are timed on each way. This does no I/O.

use std::time::Duration;

use super::DENSE_ON_HOST;
use super::heat::Heat;

/// The transfers of one kind between two comparisons. A program that makes no more has none.
const PERIOD: u32 = 256;
/// The transfers that are timed on each way. The first finds its cache lines with the other core.
const SAMPLES: u32 = 3;
/// The first comparison starts after so many transfers, when their pages have been touched.
const WARM_UP: u32 = 32;
/// Transfers are told apart by powers of two: of their size from 8 KiB to 4 MiB, and of their
/// density from 2 to 16 KiB, beyond which the kernel's cost for each block hardly counts.
const SMALLEST: usize = 8 << 10;
const SIZES: usize = 10;
const DENSITIES: usize = 4;

/// The way for one transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub by_messages: bool,
    /// Whether the caller must [report](PathTuner::report) how long it took to complete.
    pub timed: bool,
}

/// Compares the two ways, for one direction, size and density.
#[derive(Clone, Copy, Debug, Default)]
pub struct PathTuner {
    transfers: u32,
    messages_are_faster: bool,
    /// The most bytes per second in this tuner: by the kernel, and by messages.
    best: [f32; 2],
}

impl PathTuner {
    pub fn choose(&mut self) -> Choice {
        let step = self.transfers.wrapping_sub(WARM_UP) % PERIOD;
        self.transfers = self.transfers.wrapping_add(1);
        if step == 2 * SAMPLES {
            let [kernel, messages] = std::mem::take(&mut self.best);
            self.messages_are_faster = messages > kernel;
        }
        let tries_the_other = (SAMPLES..2 * SAMPLES).contains(&step);
        Choice {
            by_messages: self.messages_are_faster != tries_the_other,
            timed: step < 2 * SAMPLES,
        }
    }

    pub fn report(&mut self, choice: Choice, len: usize, time: Duration) {
        let best = &mut self.best[usize::from(choice.by_messages)];
        *best = best.max(len as f32 / time.as_secs_f32());
    }
}

/// Divides a mapped copy, of which the neighbour must do its share through the kernel, so that both end together.
#[derive(Clone, Copy, Debug)]
pub struct ShareTuner {
    parts: u8,
}

impl Default for ShareTuner {
    fn default() -> Self {
        Self { parts: Self::WHOLE / 8 }
    }
}

impl ShareTuner {
    const WHOLE: u8 = 64;

    /// The neighbour's share of `len` bytes.
    pub fn share(self, len: usize) -> usize {
        len / usize::from(Self::WHOLE) * usize::from(self.parts)
    }

    /// A wait costs more than a share that is too small, so it counts twice.
    pub fn report(&mut self, had_to_wait: bool) {
        let parts = if had_to_wait { self.parts.saturating_sub(2) } else { self.parts + 1 };
        self.parts = parts.clamp(1, Self::WHOLE / 2);
    }
}

/// The tuners with one neighbour.
#[derive(Debug, Default)]
pub struct PathTuners {
    paths: [[[PathTuner; DENSITIES]; SIZES]; 2],
    shares: [ShareTuner; 2],
    /// Of the neighbour's memory.
    pub heat: Heat,
}

impl PathTuners {
    pub fn of_mapped(&mut self, gets: bool) -> &mut ShareTuner {
        &mut self.shares[usize::from(gets)]
    }

    /// That for puts, or for `gets`, of about `len` bytes in blocks of about `density`.
    pub fn of(&mut self, gets: bool, len: usize, density: usize) -> &mut PathTuner {
        let class = |bytes: usize, least: usize, classes: usize| {
            ((bytes / least).max(1).ilog2() as usize).min(classes - 1)
        };
        &mut self.paths[usize::from(gets)][class(len, SMALLEST, SIZES)]
            [class(density, DENSE_ON_HOST, DENSITIES)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `transfers` go by messages, if each way takes so many microseconds.
    fn by_messages(tuner: &mut PathTuner, transfers: u32, micros: [u64; 2]) -> u32 {
        let choices = (0..transfers).map(|_| {
            let choice = tuner.choose();
            if choice.timed {
                let time = Duration::from_micros(micros[usize::from(choice.by_messages)]);
                tuner.report(choice, 1 << 16, time);
            }
            u32::from(choice.by_messages)
        });
        choices.sum()
    }

    #[test]
    fn the_first_transfers_go_to_the_kernel() {
        assert_eq!(by_messages(&mut PathTuner::default(), WARM_UP + SAMPLES, [9, 1]), 0);
    }

    #[test]
    fn a_share_settles_where_both_cores_end_together() {
        let mut tuner = ShareTuner::default();
        for (slowness, fair) in [(3, 1600), (1, 3200), (15, 400), (1000, 100)] {
            for _ in 0..40 {
                let theirs = tuner.share(6400);
                tuner.report(theirs * slowness > 6400 - theirs);
            }
            assert!(tuner.share(6400).abs_diff(fair) <= 100, "{slowness}: {tuner:?}");
        }
    }

    #[test]
    fn short_blocks_do_not_decide_for_long_ones() {
        let mut tuners = PathTuners::default();
        by_messages(tuners.of(false, 1 << 20, 5000), PERIOD, [9, 1]);
        assert!(tuners.of(false, 1 << 20, 4096).choose().by_messages);
        assert!(!tuners.of(false, 1 << 20, 2048).choose().by_messages);
        assert!(!tuners.of(false, 1 << 20, 1 << 20).choose().by_messages);
    }

    #[test]
    fn the_faster_way_takes_over_within_a_period_and_leaves_the_other_only_its_samples() {
        let tuner = &mut PathTuner::default();
        for (micros, expected) in
            [([8, 5], PERIOD - SAMPLES), ([8, 20], SAMPLES), ([8, 7], PERIOD - SAMPLES)]
        {
            by_messages(tuner, PERIOD, micros);
            assert_eq!(by_messages(tuner, PERIOD, micros), expected, "{micros:?}");
        }
    }
}
