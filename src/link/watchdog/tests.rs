//! A pair of ranks on a clock, with lanes that a test cuts or slows.

use std::collections::VecDeque;

use farside_fabric::transport::RailInfo;

use super::*;
use crate::link::testing::{Message, RAIL_TIMEOUT, Star, rail};
use crate::link::tests::{frames, numbers};
use crate::link::{PeerId, Sensors};

const PEER_TIMEOUT: Duration = RAIL_TIMEOUT.saturating_mul(10);
const SECOND: Duration = Duration::from_secs(1);
const DIRECT: [Lane; 2] = [Lane { rail: 0, peer_rail: 0 }, Lane { rail: 1, peer_rail: 1 }];

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

struct Kernel {
    delays: [Option<Duration>; 2],
    flows: [Flow; 2],
}

impl Sensors for Kernel {
    fn flow(&mut self, _: PeerId, lane: Lane) -> Flow {
        if DIRECT.contains(&lane) { self.flows[usize::from(lane.rail)] } else { Flow::Unknown }
    }

    fn probe(&mut self, _: PeerId, lane: Lane) -> Option<bool> {
        Some(DIRECT.contains(&lane) && self.delays[usize::from(lane.rail)].is_some())
    }
}

struct Pair {
    star: Star,
    peer: PeerId,
    now: Duration,
    /// How long each network takes for a message, unless it is cut, and the longest that it carries.
    delays: [Option<Duration>; 2],
    longest: [usize; 2],
    /// Whether a longer one holds up all behind it until the lane is severed, as over tcp.
    is_jammed: Option<[bool; 2]>,
    /// What the rails see of each network. They learn of a cut only by sending into it.
    flows: [Flow; 2],
    /// Whether the peer runs. If not, its host still answers.
    runs: bool,
    on_the_way: VecDeque<(Duration, Message)>,
    sent: u32,
    applied: Vec<u32>,
    hellos: usize,
    findings: Vec<Finding>,
}

impl Pair {
    fn unmet(second_is_spare: bool) -> Self {
        let mut rails = [rail(0, false, 1 << 20), rail(1, second_is_spare, 1 << 20)];
        rails[0].limits.emulated = second_is_spare;
        Self::on(rails)
    }

    fn on(rails: [RailInfo; 2]) -> Self {
        let (star, [peer]) = Star::unmet(&rails);
        let (on_the_way, applied, findings) = Default::default();
        let (now, delays, longest) = (Duration::ZERO, [Some(Duration::ZERO); 2], [usize::MAX; 2]);
        Self {
            star,
            peer,
            now,
            delays,
            longest,
            is_jammed: None,
            flows: [Flow::Unknown; 2],
            runs: true,
            on_the_way,
            sent: 0,
            applied,
            hellos: 0,
            findings,
        }
    }

    fn nic_and_spare() -> Self {
        Self::on([rail(0, false, 1 << 20), rail(1, true, 1 << 20)])
    }

    fn new(second_is_spare: bool) -> Self {
        let mut pair = Self::unmet(second_is_spare);
        pair.exchange(8, SECOND);
        pair
    }

    /// A millisecond passes. Findings are acted on as the engine would.
    fn tick(&mut self) {
        self.now += ms(1);
        let (links, delays) = (&mut self.star.links, self.delays);
        let delay = |lane: Lane| delays[usize::from(lane.rail)].filter(|_| DIRECT.contains(&lane));
        for finding in links.tick(self.peer, self.now, &mut Kernel { delays, flows: self.flows }) {
            if let Finding::Silent(lane) | Finding::Dead(lane) = finding {
                links.channel(self.peer).take_out(lane, finding == Finding::Dead(lane));
            }
            if let (Finding::Dead(lane), Some(is_jammed)) = (finding, &mut self.is_jammed) {
                is_jammed[usize::from(lane.rail)] = false;
            }
            self.findings.push(finding);
        }
        let messages = self.star.outgoing(self.peer);
        self.post(messages);
        let (due, later) =
            self.on_the_way.drain(..).partition(|&(when, _)| self.runs && when <= self.now);
        self.on_the_way = later;
        let due = VecDeque::into_iter(due).map(|(_, message)| message);
        self.applied
            .extend(numbers(self.star.deliver_on(self.peer, due, |lane| delay(lane).is_some())));
        self.star.links.retire(self.peer, drop);
    }

    fn post(&mut self, messages: Vec<Message>) {
        for (lane, bytes) in messages {
            let network = usize::from(lane.rail);
            self.hellos += usize::from(bytes.len() == crate::wire::FRAME_HEADER);
            if self.delays[network].is_none() {
                self.flows[network] = Flow::Unknown;
            }
            let mut is_carried = DIRECT.contains(&lane) && bytes.len() <= self.longest[network];
            if let Some(is_jammed) = self.is_jammed.as_mut().filter(|_| DIRECT.contains(&lane)) {
                is_jammed[network] |= !is_carried;
                is_carried = !is_jammed[network];
            }
            let delay = self.delays[network].filter(|_| is_carried);
            self.on_the_way.extend(delay.map(|delay| (self.now + delay, (lane, bytes))));
        }
    }

    /// For `time`, sends four frames of `len` bytes whenever all earlier ones have been applied. Returns
    /// the longest wait for that.
    fn exchange(&mut self, len: usize, time: Duration) -> Duration {
        let (end, mut since, mut longest) = (self.now + time, self.now, Duration::ZERO);
        while self.now < end {
            if self.applied.len() == self.sent as usize {
                let messages = frames(&mut self.star, self.peer, self.sent..self.sent + 4, len);
                self.post(messages);
                (self.sent, since) = (self.sent + 4, self.now);
            }
            self.tick();
            longest = longest.max(self.now - since);
        }
        assert!(self.applied.iter().copied().eq(0..self.applied.len() as u32));
        longest
    }

    fn lanes(&mut self) -> &Lanes {
        self.star.links.channel(self.peer).lanes()
    }

    fn is_up(&mut self, network: usize) -> bool {
        self.lanes().state(DIRECT[network]) == State::Up
    }

    fn count(&self, kind: fn(Lane) -> Finding) -> usize {
        self.findings.iter().filter(|&finding| DIRECT.map(kind).contains(finding)).count()
    }
}

#[test]
fn lanes_that_answer_are_not_greeted_and_an_idle_peer_needs_no_ticks() {
    let mut pair = Pair::new(false);
    pair.hellos = 0;
    pair.exchange(8, SECOND);
    (0..10).for_each(|_| pair.tick());
    assert_eq!((pair.hellos, &*pair.findings), (0, &[][..]));
    assert!(pair.star.links[pair.peer].is_idle());
}

#[test]
fn a_crowded_host_is_not_greeted_for_answers_that_take_two_of_its_long_ticks() {
    let (mut pair, tick) = (Pair::new(false), ms(32));
    pair.star.links.config.timeouts.tick = tick;
    (pair.delays, pair.hellos) = ([Some(2 * tick); 2], 0);
    pair.exchange(8, 10 * SECOND);
    assert_eq!((pair.hellos, &*pair.findings), (0, &[][..]));

    pair.delays[0] = None;
    assert!(pair.exchange(8, 10 * SECOND) <= 50 * tick && !pair.is_up(0));
}

#[test]
fn frames_move_within_50_ms_to_another_lane_or_to_a_spare() {
    for (is_spare, len) in [(false, 8), (false, 64 << 10), (true, 8)] {
        let mut pair = Pair::new(is_spare);
        pair.delays[0] = None;
        assert!(pair.exchange(len, SECOND) <= ms(50));
        assert_eq!(
            pair.findings,
            [Finding::Silent(DIRECT[0]), Finding::Dead(DIRECT[0]), Finding::Degraded]
        );
    }
}

#[test]
fn a_lane_is_greeted_ever_less_often_and_is_back_within_a_second_however_long_it_was_out() {
    for (is_spare, outage) in [(false, ms(100)), (true, ms(300)), (false, 60 * SECOND)] {
        let mut pair = Pair::new(is_spare);
        pair.delays[0] = None;
        pair.exchange(8, outage);
        assert!(!pair.is_up(0) && pair.hellos < 50 + 2 * outage.as_secs() as usize);
        pair.delays[0] = Some(Duration::ZERO);
        pair.exchange(8, SECOND);
        assert_eq!(pair.lanes().for_small(), Some(DIRECT[0]));

        // An outage is no reason to wait longer for it the next time.
        pair.delays[0] = None;
        assert!(pair.exchange(8, SECOND) <= ms(50));
    }
}

#[test]
fn a_pair_that_began_on_a_spare_moves_when_the_better_lane_answers() {
    let mut pair = Pair::nic_and_spare();
    pair.delays[0] = None;
    pair.exchange(8, 100 * SECOND);
    assert!(pair.lanes().costs().emulated && pair.findings.contains(&Finding::Degraded));
    pair.delays[0] = Some(Duration::ZERO);
    pair.exchange(8, SECOND);
    assert!(!pair.lanes().costs().emulated);
}

#[test]
fn work_leaves_a_silent_rdma_nic_for_tcp_only_after_the_rail_timeout() {
    let mut pair = Pair::nic_and_spare();
    pair.exchange(8, SECOND);
    pair.delays[0] = Some(RAIL_TIMEOUT / 2);
    pair.exchange(64 << 10, 10 * RAIL_TIMEOUT);
    assert_eq!(pair.findings, []);
    pair.delays[0] = None;
    assert!(pair.exchange(8, 4 * RAIL_TIMEOUT) <= 2 * RAIL_TIMEOUT && !pair.is_up(0));
}

#[test]
fn a_slow_lane_soon_gets_the_time_that_it_needs() {
    for delay in [30, 60, 150, 400, 1500].map(ms) {
        let mut pair = Pair::new(false);
        pair.delays[0] = Some(delay);
        pair.exchange(64 << 10, 20 * SECOND);
        assert!(pair.is_up(0) && pair.count(Finding::Dead) <= 1, "{delay:?}: {:?}", pair.findings);
    }
}

#[test]
fn a_lane_that_is_seen_to_move_is_left_alone_for_the_rail_timeout() {
    let mut pair = Pair::new(false);
    (pair.flows, pair.delays[0]) = ([Flow::Moving; 2], Some(RAIL_TIMEOUT - ms(100)));
    pair.exchange(64 << 10, 20 * SECOND);
    assert_eq!(pair.findings, []);

    let mut pair = Pair::new(false);
    (pair.flows, pair.longest[0]) = ([Flow::Moving; 2], 0);
    assert!(pair.exchange(64 << 10, 20 * SECOND) <= RAIL_TIMEOUT + ms(100) && !pair.is_up(0));
}

#[test]
fn a_lane_that_is_slow_because_it_loses_packets_is_not_waited_for() {
    for flow in [Flow::Stuck, Flow::Delivered] {
        let mut pair = Pair::new(false);
        (pair.flows[0], pair.delays[0]) = (flow, Some(ms(400)));
        let longest = pair.exchange(64 << 10, 20 * SECOND);
        assert!(longest < ms(100), "{flow:?}: {longest:?}");
    }
}

#[test]
fn a_cut_is_found_while_a_read_only_waits_for_its_answer() {
    let mut pair = Pair::new(false);
    (0..100).for_each(|_| pair.tick());
    (pair.flows, pair.delays[0]) = ([Flow::Moving; 2], None);
    pair.star.links.channel(pair.peer).begin_rdma(DIRECT[0], 64 << 10);
    (0..100).for_each(|_| pair.tick());
    assert_eq!(pair.findings, [Finding::Silent(DIRECT[0]), Finding::Dead(DIRECT[0])]);
}

#[test]
fn a_lane_that_carries_only_short_packets_stays_out() {
    let mut pair = Pair::new(false);
    (pair.longest[1], pair.is_jammed) = (9000, Some([false; 2]));
    pair.exchange(64 << 10, 2 * SECOND);
    assert!(pair.exchange(64 << 10, 10 * SECOND) <= ms(10));
}

#[test]
fn a_lost_frame_is_sent_again_and_leaves_no_load_on_its_lane() {
    let mut pair = Pair::new(false);
    let leaving = frames(&mut pair.star, pair.peer, pair.sent..pair.sent + 24, 64 << 10).len();
    pair.sent += 24;
    assert!((2..24).contains(&leaving));
    (0..50).for_each(|_| pair.tick());
    assert!(pair.applied.iter().copied().eq(0..pair.sent));
    assert!(
        pair.lanes().all().iter().all(|entry| entry.load_bytes == 0) && pair.findings.is_empty()
    );
}

#[test]
fn a_stopped_peer_loses_no_lane_and_gets_few_hellos() {
    let mut pair = Pair::new(false);
    pair.runs = false;
    pair.exchange(8, 3 * PEER_TIMEOUT);
    assert!(pair.hellos < 10 * 3 * PEER_TIMEOUT.as_secs() as usize, "{}", pair.hellos);
    pair.runs = true;
    pair.exchange(8, SECOND);
    assert_eq!(pair.findings, []);
}

#[test]
fn a_peer_is_lost_at_the_timeout_if_no_lane_answers_or_none_carries_data() {
    let cut: fn(&mut Pair) = |pair| pair.delays = [None; 2];
    let narrow: fn(&mut Pair) = |pair| pair.longest = [100; 2];
    for (mut pair, disturb, verdict) in [
        (Pair::new(false), cut, Finding::Unreachable),
        (Pair::unmet(true), cut, Finding::Unreachable),
        (Pair::new(false), narrow, Finding::Undeliverable),
    ] {
        disturb(&mut pair);
        pair.exchange(1000, PEER_TIMEOUT - ms(50));
        assert!(!pair.findings.contains(&verdict));
        pair.exchange(1000, ms(100));
        assert!(pair.findings.contains(&verdict), "{:?}", pair.findings);
    }
}

#[test]
fn time_in_which_this_rank_was_stopped_is_not_held_against_its_peer() {
    let mut pair = Pair::new(false);
    pair.delays = [None; 2];
    pair.exchange(8, SECOND);
    pair.now += 10 * PEER_TIMEOUT;
    pair.exchange(8, SECOND);
    assert_eq!(pair.findings, []);
}
