//! Keeps a failed job running while one of its ranks is stopped in a debugger. It does no I/O.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// How long a rank under a debugger is given to reach the mistake that another has made first.
const HEAD_START: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Debuggers {
    attached: BTreeSet<u32>,
    stopped: BTreeSet<u32>,
    failed: Option<Instant>,
}

impl Debuggers {
    pub fn add(&mut self, rank: u32, has_stopped: bool) {
        if has_stopped { &mut self.stopped } else { &mut self.attached }.insert(rank);
    }

    /// The rank has been let go on to its abort, or its process has ended.
    pub fn remove(&mut self, rank: u32) {
        self.attached.remove(&rank);
        self.stopped.remove(&rank);
    }

    /// Whether a job that has failed is left running `now`.
    pub fn hold_job(&mut self, now: Instant) -> bool {
        let is_early = now < *self.failed.get_or_insert(now) + HEAD_START;
        !self.stopped.is_empty() || (is_early && !self.attached.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rank_that_has_stopped_holds_the_job_for_long() {
        let (mut debuggers, now) = (Debuggers::default(), Instant::now());
        assert!(!debuggers.hold_job(now));
        debuggers.add(1, false);
        assert!(debuggers.hold_job(now) && !debuggers.hold_job(now + HEAD_START));
        debuggers.add(1, true);
        assert!(debuggers.hold_job(now + 1000 * HEAD_START));
        debuggers.remove(1);
        assert!(!debuggers.hold_job(now));
    }
}
