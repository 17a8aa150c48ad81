//! Decides whether a peer that answers on no lane is lost. It may be stopped in a debugger, so it is
//! given the benefit of the doubt for as long as a probe finds its host.

use std::time::Duration;

use super::lanes::{Lane, Lanes, State};

/// The probes of each lane within the peer timeout.
const PROBES: u32 = 8;
/// Shorter silences are common on a busy host.
const FIRST_PROBE: Duration = Duration::from_millis(250);

/// One spell in which a peer is needed and does not answer.
#[derive(Debug)]
pub struct Silence {
    /// Its length, without the time for which this rank itself did not run.
    length: Duration,
    /// What that was when a probe last found the host.
    vouched: Option<Duration>,
    /// What it will be at the next probe of each lane.
    next_probes: Box<[Duration]>,
}

impl Silence {
    pub fn new(timeout: Duration, lanes: &Lanes) -> Self {
        let next_probes = vec![FIRST_PROBE.min(timeout / PROBES); lanes.all().len()].into();
        Self { length: Duration::ZERO, vouched: None, next_probes }
    }

    /// Whether the latest probes have found the host.
    pub fn is_vouched_for(&self, timeout: Duration) -> bool {
        self.vouched.is_some_and(|vouched| self.length - vouched < 2 * timeout / PROBES)
    }

    /// So much more time has `elapsed`. `probe` asks whether the host answers on a lane. Returns whether
    /// the peer is lost.
    pub fn lengthen(
        &mut self,
        elapsed: Duration,
        timeout: Duration,
        lanes: &Lanes,
        mut probe: impl FnMut(Lane) -> Option<bool>,
    ) -> bool {
        self.length += elapsed.min(timeout / PROBES);
        for (entry, next) in lanes.all().iter().zip(&mut self.next_probes) {
            if !matches!(entry.state, State::Untried | State::Closed)
                && self.length >= *next
                && let Some(is_found) = probe(entry.lane)
            {
                *next = self.length + timeout / PROBES;
                self.vouched = is_found.then_some(self.length).or(self.vouched);
            }
        }
        self.length >= self.vouched.unwrap_or_default() + timeout
    }
}
