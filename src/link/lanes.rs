//! Lanes: the pairs of a local and a remote rail, which of them carry traffic, and the load on each.
//! The [watchdog](super::watchdog) says which are up.
//!
//! A lane takes more work when the peer has acknowledged some, so lanes of unequal speed add up
//! without anyone knowing their speeds.

use farside_fabric::transport::{Limits, RailInfo};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::plan::LaneCosts;

/// Below this, a chunk costs more than it gains in balance.
const MIN_CHUNK: usize = 32 << 10;
/// What keeps one of several RDMA NICs busy: 400 Gbit/s for a round trip of 10 µs.
const IN_FLIGHT_ON_A_NIC: usize = 512 << 10;

/// What a link knows about a rail at either end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RailSpec {
    pub network: u64,
    pub spare: bool,
    pub emulated: bool,
    pub max_send: usize,
    pub max_rdma: usize,
}

impl From<&RailInfo> for RailSpec {
    fn from(&RailInfo { network, spare, limits, .. }: &RailInfo) -> Self {
        let Limits { emulated, max_send, max_rdma, .. } = limits;
        Self { network, spare, emulated, max_send, max_rdma }
    }
}

/// A local rail and one of the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    pub rail: u16,
    pub peer_rail: u16,
}

/// How unlikely, or how unwelcome, a pair is. Only the lowest tier that answers carries traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// Close rails on one network, matched in turn.
    Matched = 1,
    /// Any other pair of close rails.
    Close = 2,
    /// A pair with a spare rail.
    Spare = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It has not been greeted. It still answers the peer.
    Untried,
    /// It has just been greeted, and may be up at any moment.
    Greeting,
    Up,
    /// It has not answered, or does so no more.
    Silent,
    /// Its local rail has been closed.
    Closed,
}

#[derive(Debug)]
pub struct Entry {
    pub lane: Lane,
    pub tier: Tier,
    /// Whether both its rails are on one network.
    pub is_direct: bool,
    pub state: State,
    costs: LaneCosts,
    /// The frames and RDMA that the peer has not acknowledged, and their bytes.
    load: usize,
    pub load_bytes: usize,
    /// Whether work has waited for it in vain since the watchdog last looked.
    is_wanted: bool,
}

impl Entry {
    pub fn is_emulated(&self) -> bool {
        self.costs.emulated
    }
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
    /// Those of the lanes in use, or of the likeliest while there have been none.
    costs: LaneCosts,
    /// Whether a lane that is being greeted would be used.
    is_greeting: bool,
}

impl Lanes {
    /// Both ends have at least one rail.
    pub fn new(ours: &[RailInfo], theirs: &[RailSpec], turn: usize) -> Self {
        let specs: Vec<_> = ours.iter().map(RailSpec::from).collect();
        let pairs = (0..ours.len()).flat_map(|a| (0..theirs.len()).map(move |b| (a, b)));
        let entry = |(rail, peer_rail): (usize, usize)| Entry {
            lane: Lane { rail: rail as u16, peer_rail: peer_rail as u16 },
            tier: tier(&specs, rail, theirs, peer_rail),
            is_direct: specs[rail].network == theirs[peer_rail].network,
            state: State::Untried,
            costs: ours[rail].limits.into(),
            load: 0,
            load_bytes: 0,
            is_wanted: false,
        };
        let all: Vec<_> = pairs.map(entry).collect();
        let costs = all.iter().min_by_key(|entry| entry.tier).expect("there are rails").costs;
        Self {
            all,
            peer_rails: theirs.len(),
            used: SmallVec::new(),
            turn,
            costs,
            is_greeting: false,
        }
    }

    /// The position of `lane` among [`all`](Self::all).
    #[inline(always)]
    pub fn index(&self, lane: Lane) -> usize {
        usize::from(lane.rail) * self.peer_rails + usize::from(lane.peer_rail)
    }

    /// Whether both ends have the rails of `lane`.
    pub fn exists(&self, lane: Lane) -> bool {
        usize::from(lane.peer_rail) < self.peer_rails && self.index(lane) < self.all.len()
    }

    #[inline(always)]
    pub fn all(&self) -> &[Entry] {
        &self.all
    }

    #[inline(always)]
    pub fn state(&self, lane: Lane) -> State {
        self.all[self.index(lane)].state
    }

    #[inline(always)]
    pub fn costs(&self) -> LaneCosts {
        self.costs
    }

    #[inline(always)]
    pub fn is_greeting(&self) -> bool {
        self.is_greeting
    }

    /// The tier of the lanes in use.
    pub fn tier(&self) -> Option<Tier> {
        self.for_small().map(|lane| self.all[self.index(lane)].tier)
    }

    pub fn set_state(&mut self, lane: Lane, state: State) {
        let index = self.index(lane);
        self.all[index].state = state;
        self.choose();
        let tier = self.tier().unwrap_or(Tier::Spare);
        self.is_greeting = self.all.iter().any(|it| it.state == State::Greeting && it.tier <= tier);
    }

    /// Work waits for `lane`, which has refused it or has not delivered it.
    pub fn want(&mut self, lane: Lane) {
        let index = self.index(lane);
        self.all[index].is_wanted = true;
    }

    /// Whether the lane at `index` has work, or has been [wanted](Self::want) since the last call.
    pub fn take_demand(&mut self, index: usize) -> bool {
        std::mem::take(&mut self.all[index].is_wanted) || self.all[index].load > 0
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
        let enough = match (self.is_striped(), self.costs.emulated) {
            (false, _) => 16 << 20,
            (true, true) => self.depth() * MIN_CHUNK,
            (true, false) => IN_FLIGHT_ON_A_NIC,
        };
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
        let spec = |network| RailSpec {
            network,
            spare: false,
            emulated: false,
            max_send: 256,
            max_rdma: 256,
        };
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
