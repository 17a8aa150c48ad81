//! Lanes: the pairs of a local and a remote rail that reach each other, and the load on each.
//!
//! Likely pairs are greeted first, and less likely ones only if none answers. Traffic starts with
//! the first answer. A lane takes more work when the peer has acknowledged some, so lanes of
//! unequal speed add up without anyone knowing their speeds.

use std::time::{Duration, Instant};

use farside_fabric::transport::{Endpoint, RailInfo};
use smallvec::SmallVec;

use super::net::Card;

/// How long the pairs of one tier get before the next is tried as well.
const TIER_DELAY: Duration = Duration::from_millis(400);
/// How long a silent pair is still greeted after another has answered.
const GRACE: Duration = Duration::from_millis(1500);
/// Below this, a chunk costs more than it gains in balance.
const MIN_CHUNK: usize = 32 << 10;

/// How unlikely, or how unwelcome, a pair is. Only the best tier that answers carries traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// Close rails on one network, matched in turn.
    Matched,
    /// Any other pair of close rails.
    Close,
    /// A pair with a spare rail.
    Spare,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Not greeted, or given up on. It still answers the peer.
    Untried,
    Greeting,
    Up,
    /// One of its rails has been taken out.
    Closed,
}

#[derive(Debug)]
pub struct Lane {
    pub rail: usize,
    pub peer_rail: usize,
    pub endpoint: Option<Endpoint>,
    pub tier: Tier,
    pub state: State,
    /// The frames and RDMA that the peer has not acknowledged, and their bytes.
    pub load: usize,
    pub load_bytes: usize,
    /// Whether a hello is to be sent, and whether anything has arrived since the last round.
    pub hello_due: bool,
    pub heard: bool,
    /// The rounds in which it stayed silent while another lane answered.
    pub missed: u32,
}

impl Lane {
    pub fn take_on(&mut self, bytes: usize) {
        self.load += 1;
        self.load_bytes += bytes;
    }

    pub fn relieve(&mut self, bytes: usize) {
        self.load -= 1;
        self.load_bytes -= bytes;
    }
}

#[derive(Debug)]
pub struct Lanes {
    /// Every pair, by local rail and then by remote rail.
    pub all: Vec<Lane>,
    peer_rails: usize,
    /// The lanes that carry traffic. Small frames take the first.
    pub used: SmallVec<[usize; 4]>,
    /// Turns `used`, the same way at both ends, so that pairs of ranks spread over the rails.
    turn: usize,
    /// How many chunks a lane keeps in flight.
    depth: usize,
    /// When the current tier was started or the first lane answered; `None` once that is settled.
    greeting_since: Option<Instant>,
}

impl Lanes {
    pub fn new(ours: &[&RailInfo], theirs: &[Card], turn: usize, emulated: bool) -> Self {
        let ours: Vec<_> = ours.iter().map(|rail| (rail.network, rail.spare)).collect();
        let theirs: Vec<_> = theirs.iter().map(|rail| (rail.network, rail.spare)).collect();
        let pairs = (0..ours.len()).flat_map(|a| (0..theirs.len()).map(move |b| (a, b)));
        let lane = |(rail, peer_rail)| Lane {
            rail,
            peer_rail,
            endpoint: None,
            tier: tier(&ours, rail, &theirs, peer_rail),
            state: State::Untried,
            load: 0,
            load_bytes: 0,
            hello_due: false,
            heard: false,
            missed: 0,
        };
        let (all, peer_rails, used) = (pairs.map(lane).collect(), theirs.len(), SmallVec::new());
        let depth = if emulated { 2 } else { 4 };
        let mut lanes = Self { all, peer_rails, used, turn, depth, greeting_since: None };
        lanes.greet_next_tier(Instant::now());
        lanes
    }

    /// The lane between these two rails, if the peer has such a rail.
    pub fn between(&self, rail: usize, peer_rail: usize) -> Option<usize> {
        (peer_rail < self.peer_rails).then_some(rail * self.peer_rails + peer_rail)
    }

    pub fn is_greeting(&self) -> bool {
        self.greeting_since.is_some()
    }

    fn greet_next_tier(&mut self, now: Instant) {
        let untried = |lane: &Lane| lane.state == State::Untried;
        let next = self.all.iter().filter(|lane| untried(lane)).map(|lane| lane.tier).min();
        for lane in self.all.iter_mut().filter(|lane| untried(lane) && Some(lane.tier) == next) {
            (lane.state, lane.hello_due) = (State::Greeting, true);
        }
        self.greeting_since = Some(now);
    }

    pub fn tick(&mut self, now: Instant) {
        match self.greeting_since.map(|since| now - since) {
            Some(waited) if self.used.is_empty() && waited >= TIER_DELAY => {
                self.greet_next_tier(now);
            }
            Some(waited) if !self.used.is_empty() && waited >= GRACE => {
                for lane in self.all.iter_mut().filter(|lane| lane.state == State::Greeting) {
                    (lane.state, lane.hello_due) = (State::Untried, false);
                }
                self.greeting_since = None;
            }
            _ => {}
        }
    }

    /// The peer has answered on `lane`.
    pub fn confirm(&mut self, lane: usize) {
        if matches!(self.all[lane].state, State::Untried | State::Greeting) {
            self.all[lane].state = State::Up;
            if self.used.is_empty() {
                self.greeting_since = Some(Instant::now());
            }
            self.choose();
        }
    }

    /// Closes the lanes that `lost` picks. If none is left, the untried ones get their turn.
    pub fn close(&mut self, lost: impl Fn(&Lane) -> bool) {
        for lane in self.all.iter_mut().filter(|lane| lost(lane)) {
            (lane.state, lane.hello_due, lane.endpoint) = (State::Closed, false, None);
        }
        self.choose();
        if self.used.is_empty() {
            self.greet_next_tier(Instant::now());
        }
    }

    /// Picks, from the best tier that is up, lanes that each bring in a further rail.
    fn choose(&mut self) {
        let up = || self.all.iter().enumerate().filter(|(_, lane)| lane.state == State::Up);
        let best = up().map(|(_, lane)| lane.tier).min();
        let (mut used, mut ours, mut theirs) = (SmallVec::<[usize; 4]>::new(), 0_u32, 0_u32);
        for fresh_rails in [2, 1] {
            for (index, lane) in up().filter(|(_, lane)| Some(lane.tier) == best) {
                let (rail, peer_rail) = (1 << lane.rail, 1 << lane.peer_rail);
                if u8::from(ours & rail == 0) + u8::from(theirs & peer_rail == 0) == fresh_rails {
                    used.push(index);
                    (ours, theirs) = (ours | rail, theirs | peer_rail);
                }
            }
        }
        let turn = self.turn.checked_rem(used.len()).unwrap_or(0);
        used.rotate_left(turn);
        self.used = used;
        if best.is_some() && !self.all.iter().any(|lane| lane.state == State::Greeting) {
            self.greeting_since = None;
        }
    }

    /// Whether bulk traffic is spread over several lanes, or soon may be.
    #[inline]
    pub fn is_striped(&self) -> bool {
        self.used.len() > 1 || self.is_greeting()
    }

    /// The size of the next chunk. Chunks shrink towards the end, so that all lanes end together.
    #[inline]
    pub fn chunk(&self, remaining: usize, largest: usize) -> usize {
        if !self.is_striped() {
            return largest;
        }
        let share = remaining / (4 * self.depth * self.used.len().max(2));
        (share & !(MIN_CHUNK - 1)).clamp(MIN_CHUNK, 1 << 20).min(largest)
    }

    /// The least loaded lane that can take another chunk.
    #[inline]
    pub fn for_bulk(&self) -> Option<usize> {
        let least = self.used.iter().copied().min_by_key(|&lane| self.all[lane].load_bytes)?;
        let Lane { load, load_bytes, .. } = self.all[least];
        let enough = if self.is_striped() { self.depth * MIN_CHUNK } else { 16 << 20 };
        (load < self.depth || load_bytes < enough).then_some(least)
    }
}

/// Rails are given as their network and whether they are spare.
fn tier(ours: &[(u64, bool)], rail: usize, theirs: &[(u64, bool)], peer_rail: usize) -> Tier {
    // A rail's place among its side's close rails on the same network, and their number.
    let place = |rails: &[(u64, bool)], index: usize| {
        let alike = |some: &[(u64, bool)]| some.iter().filter(|&&r| r == rails[index]).count();
        (alike(&rails[..index]), alike(rails))
    };
    let ((a, of_ours), (b, of_theirs)) = (place(ours, rail), place(theirs, peer_rail));
    let matched = if of_ours >= of_theirs { a % of_theirs == b } else { b % of_ours == a };
    match (ours[rail], theirs[peer_rail]) {
        ((_, true), _) | (_, (_, true)) => Tier::Spare,
        ((here, _), (there, _)) if here == there && matched => Tier::Matched,
        _ => Tier::Close,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matched(ours: &[u64], theirs: &[u64]) -> Vec<(usize, usize)> {
        let close = |networks: &[u64]| networks.iter().map(|&n| (n, false)).collect::<Vec<_>>();
        let pairs = (0..ours.len()).flat_map(|a| (0..theirs.len()).map(move |b| (a, b)));
        pairs.filter(|&(a, b)| tier(&close(ours), a, &close(theirs), b) == Tier::Matched).collect()
    }

    #[test]
    fn rails_pair_by_network_whatever_their_order() {
        assert_eq!(matched(&[1, 2, 3], &[2, 1]), [(0, 1), (1, 0)]);
    }

    #[test]
    fn unequal_rails_on_one_network_are_all_used() {
        assert_eq!(matched(&[7; 4], &[7; 2]), [(0, 0), (1, 1), (2, 0), (3, 1)]);
        assert_eq!(matched(&[7; 2], &[7; 3]), [(0, 0), (0, 2), (1, 1)]);
    }
}
