//! The cables and ways of a job that are cut, and when.

use std::ops::Range;
use std::time::Duration;

use farside_fabric::sim::Network;
use fastrand::Rng;

/// A rank's cable on one network, or only its way from there to one other rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    network: usize,
    rank: usize,
    to: Option<usize>,
}

pub struct Outages {
    list: Vec<(Place, Range<Duration>)>,
    /// By rank and network.
    addresses: Vec<Vec<Vec<u8>>>,
}

impl Outages {
    /// Most are short. One that lasts for good hits the first network only if it `may_be_fatal`, and if
    /// that is `spared` none does.
    pub fn draw(
        rng: &mut Rng,
        network: &Network,
        ranks: usize,
        spared: bool,
        may_be_fatal: bool,
    ) -> Self {
        let addresses = network.addresses();
        let networks = addresses.len() / ranks;
        let draw = |_| {
            let (network, rank) = (rng.usize(..networks), rng.usize(..ranks));
            let to = (!may_be_fatal && rng.u8(..3) == 0).then(|| rng.usize(..ranks));
            let start = Duration::from_millis(rng.u64(..250));
            let is_for_good = may_be_fatal || (network > 0 && rng.u8(..4) == 0);
            let length = Duration::from_millis(rng.u64(2..300));
            let end = if is_for_good { Duration::MAX } else { start + length };
            (network > 0 || !spared).then_some((Place { network, rank, to }, start..end))
        };
        let list = (0..7).filter_map(draw).collect::<Vec<_>>();
        Self {
            list: list[..rng.usize(..=list.len())].into(),
            addresses: addresses.chunks(networks).map(<[_]>::to_vec).collect(),
        }
    }

    /// Makes the changes that fall into `time`, and returns each with whether it is a cut.
    pub fn apply(&self, time: Range<Duration>, network: &Network) -> Vec<(Place, bool)> {
        let changes =
            self.list.iter().filter(|(_, it)| time.contains(&it.start) || time.contains(&it.end));
        let change = |&(place @ Place { network: index, rank, to }, _): &(Place, _)| {
            let is_cut = self
                .list
                .iter()
                .any(|(its, when)| *its == place && when.start < time.end && when.end >= time.end);
            let address = |rank: usize| &self.addresses[rank][index];
            match to {
                Some(to) => network.set_way(address(rank), address(to), is_cut).unwrap(),
                None => network.set_cable(address(rank), is_cut).unwrap(),
            }
            (place, is_cut)
        };
        changes.map(change).collect()
    }

    /// Whether every lane between two ranks is cut for good.
    pub fn part(&self, ranks: [usize; 2]) -> bool {
        (0..self.addresses[0].len()).all(|network| {
            self.list.iter().any(|(place, when)| {
                place.network == network
                    && when.end == Duration::MAX
                    && place.to.is_none()
                    && ranks.contains(&place.rank)
            })
        })
    }
}
