//! Notices lanes and peers that have gone silent.
//!
//! A rank's silence proves nothing: it may be stopped in a debugger. So a lane is dead only when
//! the peer answers on another, and a peer is lost only when its host does not answer.

use std::time::Duration;

use super::lanes::{Lane, Lanes, State};

/// The rounds of hellos within the rail timeout.
const ROUNDS: u32 = 8;

/// How long a rail may be silent while another answers, and how long a host may be out of reach.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub rail: Duration,
    pub peer: Duration,
}

/// What a round has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Nothing is known to be wrong.
    Unknown,
    /// The peer has been heard since the last round.
    Heard,
    /// The peer answers on other rails than this one only.
    RailDead(u16),
    PeerLost,
}

#[derive(Clone, Copy, Debug, Default)]
struct Record {
    /// Whether anything has arrived since the last round.
    heard: bool,
    /// The rounds in which it stayed silent while another lane answered.
    missed: u32,
    /// Whether a probe has found the peer's host out of reach, since it was last heard.
    unreachable: bool,
}

#[derive(Debug)]
pub struct Watchdog {
    lanes: Vec<Record>,
    next_round: Option<Duration>,
    /// A lane was silent in the last round while the peer owed something, so all have been greeted.
    suspicious: bool,
    /// Since when no lane has answered, and for how many rounds.
    silence: Option<(Duration, u32)>,
}

impl Watchdog {
    pub fn new(lanes: &Lanes) -> Self {
        let lanes = vec![Record::default(); lanes.states().len()];
        Self { lanes, next_round: None, suspicious: false, silence: None }
    }

    /// Notes a sign of life on the lane at `index`.
    #[inline]
    pub fn hear(&mut self, index: usize) {
        self.lanes[index].heard = true;
        self.silence = None;
    }

    /// Whether the peer's host is being probed.
    #[inline]
    pub fn is_probing(&self) -> bool {
        self.silence.is_some()
    }

    /// Holds a round, if one is due. The peer `owes` an answer, or does not. `probe` asks whether
    /// its host answers on a lane.
    pub fn tick(
        &mut self,
        now: Duration,
        timeouts: Timeouts,
        lanes: &mut Lanes,
        owes: bool,
        probe: impl FnMut(Lane) -> Option<bool>,
    ) -> Option<Health> {
        let round = timeouts.rail.min(timeouts.peer) / ROUNDS;
        if self.next_round.is_some_and(|next| now < next) {
            return None;
        }
        // After an idle spell, silence says nothing.
        let continuous =
            self.next_round.replace(now + round).is_some_and(|due| now < due + 4 * round);
        let answered = self.lanes.iter().any(|record| record.heard);
        let (mut suspicious, mut dead) = (lanes.for_small().is_none(), None);
        for (record, (lane, state)) in self.lanes.iter_mut().zip(lanes.states()) {
            let silent = !std::mem::take(&mut record.heard) && state == State::Up && continuous;
            record.missed =
                if silent { record.missed + u32::from(self.suspicious && answered) } else { 0 };
            suspicious |= silent;
            dead = dead.or((record.missed >= ROUNDS).then_some(lane.rail));
        }
        self.suspicious = suspicious && owes;
        if !self.suspicious || answered {
            self.silence = None;
        } else if self.silence.is_none() {
            self.silence = Some((now.saturating_sub(round), 0));
            self.lanes.iter_mut().for_each(|record| record.unreachable = false);
        }
        let silent_rounds = self.silence.as_mut().map_or(0, |(_, rounds)| {
            *rounds = rounds.saturating_add(1);
            *rounds
        });
        // A peer that is stopped gets ever fewer hellos, so that they do not fill its queues.
        if self.suspicious && (silent_rounds < ROUNDS || silent_rounds.is_power_of_two()) {
            lanes.greet_all(State::Up);
        }
        if continuous {
            lanes.greet_all(State::Greeting);
        }
        Some(match (dead, self.silence) {
            (Some(rail), _) => Health::RailDead(rail),
            (_, Some((since, _)))
                if self.is_out_of_reach(lanes, probe) && now >= since + timeouts.peer =>
            {
                Health::PeerLost
            }
            _ if answered => Health::Heard,
            _ => Health::Unknown,
        })
    }

    /// Probes the peer's host, and returns whether it has been found out of reach on every lane.
    fn is_out_of_reach(
        &mut self,
        lanes: &Lanes,
        mut probe: impl FnMut(Lane) -> Option<bool>,
    ) -> bool {
        let (mut reachable, mut unreachable) = (false, true);
        for (record, (lane, state)) in self.lanes.iter_mut().zip(lanes.states()) {
            if matches!(state, State::Greeting | State::Up) {
                let verdict = probe(lane);
                record.unreachable |= verdict == Some(false);
                unreachable &= record.unreachable;
                // The address of a lane that never came up may be that of this very host.
                reachable |=
                    verdict == Some(true) && (state == State::Up || lanes.for_small().is_none());
            }
        }
        if reachable {
            self.lanes.iter_mut().for_each(|record| record.unreachable = false);
        }
        unreachable && !reachable
    }
}
