//! Lanes: the pairs of a local and a remote rail that reach each other, and the load on each.
//!
//! Likely pairs are greeted first, and less likely ones only if none answers. Traffic starts with
//! the first answer. A lane takes more work when the peer has acknowledged some, so lanes of
//! unequal speed add up without anyone knowing their speeds.

use std::time::Duration;

use farside_fabric::transport::RailInfo;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::plan::LaneCosts;

/// How long the pairs of one tier get before the next is tried as well.
const TIER_DELAY: Duration = Duration::from_millis(400);
/// How long a silent pair is still greeted after another has answered.
const GRACE: Duration = Duration::from_millis(1500);
/// Below this, a chunk costs more than it gains in balance.
const MIN_CHUNK: usize = 32 << 10;

/// What a link knows about a rail at either end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RailSpec {
    pub network: u64,
    pub spare: bool,
    pub max_send: usize,
    pub max_rdma: usize,
}

impl From<&RailInfo> for RailSpec {
    fn from(&RailInfo { network, spare, limits, .. }: &RailInfo) -> Self {
        Self { network, spare, max_send: limits.max_send, max_rdma: limits.max_rdma }
    }
}

/// A local rail and one of the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lane {
    pub rail: u16,
    pub peer_rail: u16,
}

/// How unlikely, or how unwelcome, a pair is. Only the lowest tier that answers carries traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    /// Close rails on one network, matched in turn.
    Matched = 1,
    /// Any other pair of close rails.
    Close = 2,
    /// A pair with a spare rail.
    Spare = 3,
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
struct Entry {
    lane: Lane,
    tier: Tier,
    costs: LaneCosts,
    state: State,
    /// The frames and RDMA that the peer has not acknowledged, and their bytes.
    load: usize,
    load_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Greeting {
    /// A tier has been started, or the first lane has answered. The next tick notes the time.
    Begun,
    Since(Duration),
    Over,
}

#[derive(Debug)]
pub struct Lanes {
    /// Every pair, by local rail and then by remote rail.
    all: Vec<Entry>,
    peer_rails: usize,
    /// The lanes that carry traffic. Small frames take the first.
    used: SmallVec<[Lane; 4]>,
    /// Turns `used`, the same way at both ends, so that pairs of ranks spread over the rails.
    turn: usize,
    /// Those of the lanes in use, or of the likeliest while there are none.
    costs: LaneCosts,
    greeting: Greeting,
    hellos_due: SmallVec<[Lane; 4]>,
}

impl Lanes {
    /// Both ends have at least one rail.
    pub fn new(ours: &[RailInfo], theirs: &[RailSpec], turn: usize) -> Self {
        let specs: Vec<_> = ours.iter().map(RailSpec::from).collect();
        let pairs = (0..ours.len()).flat_map(|a| (0..theirs.len()).map(move |b| (a, b)));
        let entry = |(rail, peer_rail): (usize, usize)| Entry {
            lane: Lane { rail: rail as u16, peer_rail: peer_rail as u16 },
            tier: tier(&specs, rail, theirs, peer_rail),
            costs: ours[rail].limits.into(),
            state: State::Untried,
            load: 0,
            load_bytes: 0,
        };
        let all: Vec<_> = pairs.map(entry).collect();
        let costs = all.iter().min_by_key(|entry| entry.tier).expect("there are rails").costs;
        let (peer_rails, used, hellos_due) = (theirs.len(), SmallVec::new(), SmallVec::new());
        let mut lanes =
            Self { all, peer_rails, used, turn, costs, greeting: Greeting::Over, hellos_due };
        lanes.greet_next_tier();
        lanes
    }

    /// The position of `lane` among [`states`](Self::states).
    #[inline(always)]
    pub fn index(&self, lane: Lane) -> usize {
        usize::from(lane.rail) * self.peer_rails + usize::from(lane.peer_rail)
    }

    /// Whether the peer has the rail of `lane`.
    pub fn exists(&self, lane: Lane) -> bool {
        usize::from(lane.peer_rail) < self.peer_rails
    }

    pub fn states(&self) -> impl ExactSizeIterator<Item = (Lane, State)> {
        self.all.iter().map(|entry| (entry.lane, entry.state))
    }

    pub fn is_closed(&self, lane: Lane) -> bool {
        self.all[self.index(lane)].state == State::Closed
    }

    #[inline(always)]
    pub fn costs(&self) -> LaneCosts {
        self.costs
    }

    #[inline(always)]
    pub fn is_greeting(&self) -> bool {
        self.greeting != Greeting::Over
    }

    #[inline(always)]
    pub fn owes_hellos(&self) -> bool {
        !self.hellos_due.is_empty()
    }

    /// Has every lane that is in `state` greeted once more.
    pub fn greet_all(&mut self, state: State) {
        for entry in self.all.iter().filter(|entry| entry.state == state) {
            if !self.hellos_due.contains(&entry.lane) {
                self.hellos_due.push(entry.lane);
            }
        }
    }

    /// Calls `send` for each hello that is due. One stays due if that returns false.
    pub fn send_hellos(&mut self, mut send: impl FnMut(Lane) -> bool) {
        self.hellos_due.retain(|&mut lane| !send(lane));
    }

    fn greet_next_tier(&mut self) {
        let untried = |entry: &Entry| entry.state == State::Untried;
        let next = self.all.iter().filter(|entry| untried(entry)).map(|entry| entry.tier).min();
        for entry in self.all.iter_mut().filter(|entry| untried(entry) && Some(entry.tier) == next)
        {
            entry.state = State::Greeting;
            self.hellos_due.push(entry.lane);
        }
        self.greeting = Greeting::Begun;
    }

    pub fn tick(&mut self, now: Duration) {
        match self.greeting {
            Greeting::Begun => self.greeting = Greeting::Since(now),
            Greeting::Since(start) if self.used.is_empty() && now >= start + TIER_DELAY => {
                self.greet_next_tier();
            }
            Greeting::Since(start) if !self.used.is_empty() && now >= start + GRACE => {
                self.change(|_, state| state == State::Greeting, State::Untried);
                self.greeting = Greeting::Over;
            }
            _ => {}
        }
    }

    fn change(&mut self, which: impl Fn(Lane, State) -> bool, state: State) {
        for entry in self.all.iter_mut().filter(|entry| which(entry.lane, entry.state)) {
            entry.state = state;
            self.hellos_due.retain(|lane| *lane != entry.lane);
        }
    }

    /// The peer has answered on `lane`.
    #[inline]
    pub fn confirm(&mut self, lane: Lane) {
        if matches!(self.all[self.index(lane)].state, State::Untried | State::Greeting) {
            if self.used.is_empty() {
                self.greeting = Greeting::Begun;
            }
            self.change(|other, _| other == lane, State::Up);
            self.choose();
        }
    }

    /// Closes the lanes that `lost` picks. If none is left, the untried ones get their turn.
    pub fn close(&mut self, lost: impl Fn(Lane) -> bool) {
        self.change(|lane, _| lost(lane), State::Closed);
        self.choose();
        if self.used.is_empty() {
            self.greet_next_tier();
        }
    }

    /// Picks, from the best tier that is up, lanes that each bring in a further rail.
    fn choose(&mut self) {
        let up = || self.all.iter().filter(|entry| entry.state == State::Up);
        let best = up().map(|entry| entry.tier).min();
        let mut used = SmallVec::<[Lane; 4]>::new();
        for fresh_rails in [2, 1] {
            for &Entry { lane, .. } in up().filter(|entry| Some(entry.tier) == best) {
                let ours = used.iter().all(|other| other.rail != lane.rail);
                let theirs = used.iter().all(|other| other.peer_rail != lane.peer_rail);
                if u8::from(ours) + u8::from(theirs) == fresh_rails {
                    used.push(lane);
                }
            }
        }
        let turn = self.turn.checked_rem(used.len()).unwrap_or(0);
        used.rotate_left(turn);
        self.used = used;
        if let Some(first) = self.for_small() {
            self.costs = self.all[self.index(first)].costs;
            if self.all.iter().all(|entry| entry.state != State::Greeting) {
                self.greeting = Greeting::Over;
            }
        }
    }

    /// Whether bulk traffic is spread over several lanes, or soon may be.
    #[inline]
    pub fn is_striped(&self) -> bool {
        self.used.len() > 1 || self.is_greeting()
    }

    /// How many chunks a lane keeps in flight.
    #[inline]
    fn depth(&self) -> usize {
        if self.costs.emulated { 2 } else { 4 }
    }

    /// The size of the next chunk. Chunks shrink towards the end, so that all lanes end together.
    #[inline]
    pub fn chunk(&self, remaining: usize, largest: usize) -> usize {
        if !self.is_striped() {
            return largest;
        }
        let share = remaining / (4 * self.depth() * self.used.len().max(2));
        (share & !(MIN_CHUNK - 1)).clamp(MIN_CHUNK, 1 << 20).min(largest)
    }

    /// The lane of small frames, once any is up.
    #[inline]
    pub fn for_small(&self) -> Option<Lane> {
        self.used.first().copied()
    }

    /// The least loaded lane, if that can take another chunk.
    #[inline]
    pub fn for_bulk(&self) -> Option<Lane> {
        let entries = self.used.iter().map(|&lane| &self.all[self.index(lane)]);
        let &Entry { lane, load, load_bytes, .. } = entries.min_by_key(|entry| entry.load_bytes)?;
        let enough = if self.is_striped() { self.depth() * MIN_CHUNK } else { 16 << 20 };
        (load < self.depth() || load_bytes < enough).then_some(lane)
    }

    #[inline]
    pub fn add_load(&mut self, lane: Lane, bytes: usize) {
        let index = self.index(lane);
        self.all[index].load += 1;
        self.all[index].load_bytes += bytes;
    }

    #[inline]
    pub fn remove_load(&mut self, lane: Lane, bytes: usize) {
        let index = self.index(lane);
        self.all[index].load -= 1;
        self.all[index].load_bytes -= bytes;
    }
}

fn tier(ours: &[RailSpec], rail: usize, theirs: &[RailSpec], peer_rail: usize) -> Tier {
    // A rail's place among its side's close rails on the same network, and their number.
    let place = |rails: &[RailSpec], index: usize| {
        let is_alike = |other: &&RailSpec| {
            (other.network, other.spare) == (rails[index].network, rails[index].spare)
        };
        (rails[..index].iter().filter(is_alike).count(), rails.iter().filter(is_alike).count())
    };
    let ((a, of_ours), (b, of_theirs)) = (place(ours, rail), place(theirs, peer_rail));
    let matched = if of_ours >= of_theirs { a % of_theirs == b } else { b % of_ours == a };
    match (ours[rail], theirs[peer_rail]) {
        (here, there) if here.spare || there.spare => Tier::Spare,
        (here, there) if here.network == there.network && matched => Tier::Matched,
        _ => Tier::Close,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matched(ours: &[u64], theirs: &[u64]) -> Vec<(usize, usize)> {
        let spec = |network| RailSpec { network, spare: false, max_send: 256, max_rdma: 256 };
        let close = |networks: &[u64]| networks.iter().copied().map(spec).collect::<Vec<_>>();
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
