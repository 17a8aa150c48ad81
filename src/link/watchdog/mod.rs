//! Decides which lanes are up. It greets them, takes out those that go silent, and takes them back.
//!
//! A rank's silence proves nothing: it may be stopped in a debugger, or wait for a core. So a lane is
//! only counted as missing in rounds in which another lane answers. Its frames move after a few such
//! rounds, which costs no more than duplicates. Its connection is severed only after several more. A
//! lane misses nothing while its rail can see it move, and one that turns out to have been busy gets more
//! time from then on.

use std::time::Duration;

use farside_fabric::transport::Flow;
use smallvec::SmallVec;

use super::Timeouts;
use super::lanes::{Entry, Lane, Lanes, State, Tier};

/// The ticks between two looks at the lanes: well above the two for which an answer may be put off.
const TICKS_A_ROUND: u32 = 5;
/// The fewest rounds that a lane misses before its frames move, and before it is severed.
const TO_MOVE: u32 = 4;
const TO_SEVER: u32 = 9;
/// What a slow link carries in one round.
const BYTES_A_ROUND: usize = 1 << 20;
/// How long a peer that has all that was sent may take to answer, before other lanes are asked.
const LEISURE: Duration = Duration::from_millis(40);
/// After so many answers in time, half of a lane's slowness is forgotten.
const MEMORY: u32 = 256;
/// How long the pairs of one tier get before the next is tried as well.
const TIER_DELAY: Duration = Duration::from_millis(400);
/// How long a lane is expected to answer its first hello at any moment.
const GRACE: Duration = Duration::from_millis(1500);
/// The longest pause between two hellos, and the limits of the time for which a lane that keeps failing is left out.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const SHORTEST_REST: Duration = Duration::from_millis(5);
const LONGEST_REST: Duration = Duration::from_secs(2);
/// How long a severed lane that answers slowly gets to speed up before it is taken back anyway.
const TRIAL: Duration = Duration::from_secs(1);
/// A lane that fails so soon after its return has had a relapse.
const RELAPSE: Duration = Duration::from_millis(500);
/// A lane that is out for so long is worth a word to the user.
const NOTEWORTHY: Duration = Duration::from_millis(500);

/// The length of a round. It grows with the tick, or a crowded host would be greeted for every late answer.
pub fn round_time(timeouts: Timeouts) -> Duration {
    TICKS_A_ROUND * timeouts.tick
}

/// The rounds in the rail timeout.
fn most_rounds(timeouts: Timeouts) -> u32 {
    timeouts.rail.div_duration_f32(round_time(timeouts)).ceil() as u32
}

/// What a round has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    /// The peer answers on other lanes only, so this one's frames must move.
    Silent(Lane),
    /// It still does, so the lane must be severed.
    Dead(Lane),
    /// A lane that would be used has been out for a while.
    Degraded,
    /// Neither the peer nor its host has answered for the peer timeout.
    Unreachable,
    /// The peer answers, but a frame has not reached it in that time.
    Undeliverable,
}

pub type Findings = SmallVec<[Finding; 2]>;

/// The time in which a lane was out.
#[derive(Clone, Copy, Debug)]
struct Outage {
    since: Duration,
    /// The round in which it began, or in which the lane was severed. Earlier hellos prove nothing.
    round: u64,
    is_severed: bool,
    /// Whether it has closely followed another.
    is_relapse: bool,
    /// When the severed lane first answered again, if that was slowly.
    first_answer: Option<Duration>,
}

/// What is known about one lane.
#[derive(Clone, Copy, Debug, Default)]
struct Watch {
    /// Whether the peer has shown, since the last round, that it receives on this lane.
    has_answered: bool,
    had_demand: bool,
    /// Whether it has work, and has been silent for a whole round.
    is_suspect: bool,
    /// Since when its silence has needed an excuse, and until when it has one.
    doubted: Option<Duration>,
    excused_until: Duration,
    /// Since when an answer is awaited, since when the pauses between hellos grow, and when one ends.
    awaited: Option<Duration>,
    hurried: Option<Duration>,
    next_hello: Duration,
    /// Whether its rail has refused the latest hello.
    is_refused: bool,
    /// The round of the latest hello that was answered.
    welcomed: u64,
    /// The rounds that it has missed now, and the most that it has lately missed and yet been alive.
    missed: u32,
    slowness: u32,
    answers: u32,
    /// The last, if it has ever been up and then failed, and the rest that followed.
    outage: Option<Outage>,
    rest: Duration,
    up_since: Duration,
    is_noted: bool,
}

impl Watch {
    /// Whether it is out, and its connection may still be alive.
    fn is_in_doubt(&self, entry: &Entry) -> bool {
        entry.state == State::Silent && self.outage.is_some_and(|outage| !outage.is_severed)
    }

    /// Whether it is out, and would be used beside or instead of the lanes of `tier`.
    fn is_missed(&self, entry: &Entry, tier: Tier) -> bool {
        let is_proven = entry.tier == Tier::Matched || self.outage.is_some();
        matches!(entry.state, State::Greeting | State::Silent)
            && (entry.tier < tier || (entry.tier == tier && is_proven))
    }

    fn patience(&self, entry: &Entry, timeouts: Timeouts) -> [u32; 2] {
        let load = (entry.load_bytes / BYTES_A_ROUND) as u32;
        [TO_MOVE.max(self.slowness + 1), TO_SEVER.max(2 * self.slowness).max(load)]
            .map(|rounds| rounds.min(most_rounds(timeouts)))
    }

    /// It has answered after missing so many `rounds` for no worse reason than load.
    fn learn(&mut self, rounds: u32) {
        self.answers += 1;
        if self.answers.is_multiple_of(MEMORY) {
            self.slowness /= 2;
        }
        self.slowness = self.slowness.max(rounds);
        (self.is_suspect, self.doubted, self.awaited, self.missed) = (false, None, None, 0);
        self.excused_until = Duration::ZERO;
        self.hurry();
    }

    /// Looks whether its silence is only that of a busy path or peer, and returns whether it has got a new
    /// excuse. Those last for the rail timeout at most, since other connections may be all that moves.
    fn seek_excuse(
        &mut self,
        now: Duration,
        timeouts: Timeouts,
        flow: impl FnOnce() -> Flow,
    ) -> bool {
        let since = *self.doubted.get_or_insert(now);
        let end = since + timeouts.rail;
        if now < self.excused_until || now >= end {
            return false;
        }
        let renewed = end.min(now + (2 * round_time(timeouts)).max((now - since) / 2));
        match flow() {
            Flow::Moving => self.excused_until = renewed,
            Flow::Delivered if now < since + LEISURE => self.excused_until = renewed,
            // A path that loses packets, either way, has not earned the patience of one that is slow.
            Flow::Delivered | Flow::Stuck => self.slowness = 0,
            Flow::Unknown => {}
        }
        now < self.excused_until
    }

    /// Starts again with the shortest pause between hellos.
    fn hurry(&mut self) {
        (self.hurried, self.next_hello) = (None, Duration::ZERO);
    }

    /// Returns whether a hello is due. The pauses grow with the wait.
    fn greets(&mut self, now: Duration) -> bool {
        let is_due = now >= self.next_hello;
        if is_due {
            let waited = now - *self.hurried.get_or_insert(now);
            self.awaited.get_or_insert(now);
            self.next_hello = now + (waited / 2).min(LONGEST_PAUSE);
        }
        is_due
    }
}

/// Whether the watchdog needs rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mood {
    Calm,
    /// A lane is out. It is greeted for as long as there is traffic.
    Hopeful,
    Alert,
}

#[derive(Debug)]
pub struct Watchdog {
    watches: Box<[Watch]>,
    hellos_due: SmallVec<[Lane; 4]>,
    mood: Mood,
    /// The number of the last round, and its time.
    round: u64,
    last_round: Option<Duration>,
    /// The same by a clock that all but stops between rounds, and so skips idle spells.
    now: Duration,
    /// The rounds in a row in which an answer was needed and no lane gave one.
    unanswered: u32,
    /// When a tier was last begun.
    tier_begun: Option<Duration>,
}

impl Watchdog {
    /// Starts to greet the likeliest lanes.
    pub fn new(lanes: &mut Lanes) -> Self {
        let mut watchdog = Self {
            watches: vec![Watch::default(); lanes.all().len()].into(),
            hellos_due: SmallVec::new(),
            mood: Mood::Calm,
            round: 0,
            last_round: None,
            now: Duration::ZERO,
            unanswered: 0,
            tier_begun: None,
        };
        watchdog.try_next_tier(lanes);
        watchdog
    }

    /// The number of the last round. Frames and hellos bear it.
    #[inline(always)]
    pub fn round(&self) -> u64 {
        self.round
    }

    #[inline(always)]
    pub fn mood(&self) -> Mood {
        self.mood
    }

    /// Whether the peer is needed, and silent on every lane.
    pub fn is_unanswered(&self) -> bool {
        self.unanswered > 0
    }

    #[inline(always)]
    pub fn owes_hellos(&self) -> bool {
        !self.hellos_due.is_empty()
    }

    pub fn greet(&mut self, lane: Lane) {
        if !self.hellos_due.contains(&lane) {
            self.hellos_due.push(lane);
        }
    }

    /// Greets a lane, and suspects it unless it answers.
    pub fn challenge(&mut self, lane: Lane, lanes: &Lanes) {
        self.greet(lane);
        (self.watches[lanes.index(lane)].is_suspect, self.mood) = (true, Mood::Alert);
    }

    /// Calls `send` for each hello that is due, and says whether that must prove the lane fit for long
    /// messages. A first hello stays due until the call returns true.
    pub fn send_hellos(&mut self, lanes: &Lanes, mut send: impl FnMut(Lane, bool) -> bool) {
        self.hellos_due.retain(|&mut lane| {
            let (state, watch) = (lanes.state(lane), &mut self.watches[lanes.index(lane)]);
            let is_on_trial = state == State::Silent
                && watch.outage.is_some_and(|outage| outage.is_severed)
                && lanes.for_small().is_some();
            watch.is_refused = state != State::Closed && !send(lane, is_on_trial);
            watch.is_refused && state == State::Greeting
        });
    }

    /// The lanes that do not even take a hello, while the peer is silent on all.
    pub fn jammed<'a>(&'a self, lanes: &'a Lanes) -> impl Iterator<Item = Lane> + 'a {
        let all = lanes.all().iter().zip(&self.watches);
        all.filter(|(_, watch)| watch.is_refused && self.is_unanswered()).map(|(it, _)| it.lane)
    }

    /// Whether a hello on `lane` has been answered that left in `round` or later.
    pub fn has_welcomed(&self, lane: Lane, round: u64, lanes: &Lanes) -> bool {
        self.watches[lanes.index(lane)].welcomed >= round
    }

    /// The peer has shown that it receives on the lane at `index`.
    #[inline(always)]
    pub fn hear(&mut self, index: usize) {
        self.watches[index].has_answered = true;
    }

    /// The peer has used `lane`, which it does only with one that has carried a message to it.
    #[inline(always)]
    pub fn confirm(&mut self, lane: Lane, lanes: &mut Lanes) {
        if lanes.state(lane) != State::Up && self.watches[lanes.index(lane)].outage.is_none() {
            self.bring_up(lane, lanes);
        }
    }

    /// The peer has answered the hello that left in `round`.
    pub fn welcome(&mut self, lane: Lane, round: u64, lanes: &mut Lanes) {
        let watch = &mut self.watches[lanes.index(lane)];
        watch.welcomed = watch.welcomed.max(round);
        let Some(outage) = watch.outage.as_mut().filter(|_| lanes.state(lane) == State::Silent)
        else {
            return;
        };
        let (mut slowness, delay) = (watch.missed, (self.round - round) as u32);
        if outage.is_severed {
            if round < outage.round {
                return;
            }
            // A connection that took long to make starts out slow.
            let is_slow = delay > TO_MOVE.max(watch.slowness) && lanes.for_small().is_some();
            match outage.first_answer {
                None if is_slow => {
                    outage.first_answer = Some(self.now);
                    return watch.hurry();
                }
                Some(first) if is_slow && self.now < first + TRIAL => return,
                // One that fails again as soon as it is back is more likely busy than broken.
                _ if outage.is_relapse || is_slow => slowness = slowness.max(delay),
                _ => slowness = 0,
            }
        }
        watch.learn(slowness);
        self.bring_up(lane, lanes);
    }

    #[cold]
    fn bring_up(&mut self, lane: Lane, lanes: &mut Lanes) {
        if lanes.state(lane) != State::Closed {
            let watch = &mut self.watches[lanes.index(lane)];
            tracing::debug!(?lane, watch.slowness, "a lane is up");
            (watch.is_noted, watch.up_since) = (false, self.now);
            self.hear(lanes.index(lane));
            lanes.set_state(lane, State::Up);
        }
    }

    /// Takes out a lane until it answers again. Returns whether it was up.
    pub fn take_out(&mut self, lane: Lane, is_severed: bool, lanes: &mut Lanes) -> bool {
        let (now, round) = (self.now, self.round);
        let (was_up, watch) =
            (lanes.state(lane) == State::Up, &mut self.watches[lanes.index(lane)]);
        if was_up {
            lanes.set_state(lane, State::Silent);
            let is_relapse = watch.outage.is_some() && now < watch.up_since + RELAPSE;
            watch.rest = if is_relapse { watch.rest } else { Duration::ZERO };
            watch.outage = Some(Outage {
                since: now,
                round,
                is_severed: false,
                is_relapse,
                first_answer: None,
            });
            self.mood = Mood::Alert;
        }
        if let Some(outage) = watch.outage.as_mut().filter(|it| is_severed && !it.is_severed) {
            (outage.round, outage.is_severed) = (round + 1, true);
            let rest = lanes.for_small().map_or(Duration::ZERO, |_| watch.rest);
            (watch.hurried, watch.next_hello) = (None, now + rest);
            watch.rest = (2 * watch.rest).clamp(SHORTEST_REST, LONGEST_REST);
        }
        was_up
    }

    /// The lanes that are out and would be used, each with whether it has ever been up.
    pub fn missed<'a>(&'a self, lanes: &'a Lanes) -> impl Iterator<Item = (Lane, bool)> + 'a {
        let all = lanes.all().iter().zip(&self.watches);
        all.filter(|(entry, watch)| lanes.tier().is_some_and(|tier| watch.is_missed(entry, tier)))
            .map(|(entry, watch)| (entry.lane, watch.outage.is_some()))
    }

    /// Begins a round if one is due, and returns the time since the last.
    pub fn begin_round(&mut self, now: Duration, timeouts: Timeouts) -> Option<Duration> {
        let round = round_time(timeouts);
        let elapsed = self.last_round.map_or(round, |last| now.saturating_sub(last));
        if elapsed < round {
            return None;
        }
        (self.round, self.last_round) = (self.round + 1, Some(now));
        self.now += elapsed.min(10 * round);
        if elapsed > LONGEST_PAUSE.max(10 * round) {
            // A lane may have been back for long.
            self.watches.iter_mut().for_each(Watch::hurry);
        }
        Some(elapsed)
    }

    /// Holds the round. If the peer's host `is_vouched_for`, its silence is no reason to try more lanes.
    pub fn hold_round(
        &mut self,
        timeouts: Timeouts,
        is_vouched_for: bool,
        lanes: &mut Lanes,
        mut flow: impl FnMut(Lane) -> Flow,
    ) -> Findings {
        let now = self.now;
        let pairs = || lanes.all().iter().zip(&self.watches);
        let witnesses =
            || pairs().filter(|(entry, it)| it.has_answered && entry.state == State::Up);
        let has_witness = witnesses().next().is_some();
        let has_nic_as_witness = witnesses().any(|(entry, _)| !entry.is_emulated());
        let (mut findings, mut is_suspicious) = (Findings::new(), lanes.for_small().is_none());
        let mut excused = SmallVec::<[Lane; 4]>::new();
        for (index, watch) in self.watches.iter_mut().enumerate() {
            let has_demand = lanes.take_demand(index);
            let had_demand = std::mem::replace(&mut watch.had_demand, has_demand);
            let entry = &lanes.all()[index];
            if std::mem::take(&mut watch.has_answered)
                && (entry.state == State::Up || watch.is_in_doubt(entry))
            {
                watch.learn(watch.missed);
                is_suspicious |= entry.state != State::Up;
            } else if entry.state == State::Up || watch.is_in_doubt(entry) {
                watch.is_suspect |= had_demand && has_demand;
                let is_doubted =
                    watch.is_suspect || watch.awaited.is_some() || entry.state != State::Up;
                if is_doubted && watch.seek_excuse(now, timeouts, || flow(entry.lane)) {
                    excused.push(entry.lane);
                }
                if is_doubted && now < watch.excused_until {
                    (watch.is_suspect, watch.missed) = (false, 0);
                    is_suspicious |= entry.state != State::Up;
                    continue;
                }
                let is_missing = has_witness && watch.awaited.is_some() && self.mood == Mood::Alert;
                watch.missed += u32::from(is_missing);
                is_suspicious |= watch.is_suspect || entry.state != State::Up;
                // Nobody sees the queues of an RDMA NIC, and an idle tcp spare outruns any that is busy.
                let may_be_busy = !entry.is_emulated() && !has_nic_as_witness;
                match (entry.state, watch.patience(entry, timeouts)) {
                    (State::Up, _) if may_be_busy && watch.missed < most_rounds(timeouts) => {}
                    (State::Up, [rounds, _]) if is_missing && watch.missed >= rounds => {
                        findings.push(Finding::Silent(entry.lane))
                    }
                    (State::Silent, [_, rounds]) if is_missing && watch.missed >= rounds => {
                        findings.push(Finding::Dead(entry.lane))
                    }
                    _ => {}
                }
            }
        }
        // A rail that only waits, as for a read, would never learn of a cut.
        excused.into_iter().for_each(|lane| self.greet(lane));
        self.unanswered = if is_suspicious && !has_witness { self.unanswered + 1 } else { 0 };
        self.try_more_lanes(now, is_vouched_for, lanes);
        self.mood = if is_suspicious { Mood::Alert } else { Mood::Calm };
        self.greet_lanes(now, lanes, &mut findings);
        findings
    }

    /// While no lane answers, brings in others: for a peer that has answered before, its spares at once.
    fn try_more_lanes(&mut self, now: Duration, is_vouched_for: bool, lanes: &mut Lanes) {
        if !self.is_unanswered() {
            self.tier_begun = None;
            return;
        }
        let has_failed = || self.watches.iter().any(|watch| watch.outage.is_some());
        let is_known = lanes.for_small().is_some() || has_failed();
        if is_known && self.unanswered == 2 {
            self.try_lanes(lanes, |entry| entry.tier == Tier::Spare && entry.is_direct);
            self.watches.iter_mut().for_each(Watch::hurry);
        }
        if now >= *self.tier_begun.get_or_insert(now) + TIER_DELAY && !(is_known && is_vouched_for)
        {
            self.tier_begun = Some(now);
            self.try_next_tier(lanes);
        }
    }

    pub fn try_next_tier(&mut self, lanes: &mut Lanes) {
        let untried = lanes.all().iter().filter(|entry| entry.state == State::Untried);
        let next = untried.map(|entry| entry.tier).min();
        self.try_lanes(lanes, |entry| Some(entry.tier) == next);
    }

    fn try_lanes(&mut self, lanes: &mut Lanes, which: impl Fn(&Entry) -> bool) {
        for index in 0..lanes.all().len() {
            let entry @ &Entry { lane, state, .. } = &lanes.all()[index];
            if state == State::Untried && which(entry) {
                lanes.set_state(lane, State::Greeting);
                self.greet(lane);
            }
        }
    }

    /// Greets the lanes whose answers would settle something.
    fn greet_lanes(&mut self, now: Duration, lanes: &mut Lanes, findings: &mut Findings) {
        let (is_suspicious, tier) = (self.mood == Mood::Alert, lanes.tier());
        for index in 0..self.watches.len() {
            let (watch, entry @ &Entry { lane, state, .. }) =
                (&mut self.watches[index], &lanes.all()[index]);
            let is_missed = tier.is_some_and(|tier| watch.is_missed(entry, tier));
            let is_useful = match state {
                State::Untried | State::Closed => false,
                State::Up => is_suspicious,
                State::Greeting => self.unanswered > 0 || Some(entry.tier) <= tier,
                State::Silent => self.unanswered > 0 || is_missed || watch.is_in_doubt(entry),
            };
            let greets = is_useful && watch.greets(now);
            let waited = now.saturating_sub(watch.awaited.unwrap_or(now));
            let out_for = watch.outage.map_or(waited, |outage| now.saturating_sub(outage.since));
            if is_missed && out_for >= NOTEWORTHY && !std::mem::replace(&mut watch.is_noted, true) {
                findings.push(Finding::Degraded);
            }
            if state == State::Greeting && (!is_useful || waited >= GRACE) {
                lanes.set_state(lane, State::Silent);
            }
            if greets {
                self.greet(lane);
            }
            if is_missed && self.mood == Mood::Calm {
                self.mood = Mood::Hopeful;
            }
        }
    }
}

#[cfg(test)]
mod tests;
