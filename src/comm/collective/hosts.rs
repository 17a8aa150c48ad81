//! Which ranks of a group share a host. Every member works out the same, without a message.

use rustc_hash::FxHashMap;

use crate::group::Group;
use crate::progress::Runtime;

pub(in crate::comm) enum Hosts {
    /// All are on one.
    One,
    /// Each has its own, or the launcher does not tell.
    Apart,
    Several(Box<Spread>),
}

/// Hosts are in the order of their *leaders*, which are their lowest ranks.
pub(in crate::comm) struct Spread {
    /// The members on this host, and this one's position among them.
    pub near: Group,
    pub position: u32,
    pub leaders: Group,
    /// The position of this host.
    pub host: u32,
    /// If each host has consecutive ranks, the first of each, and then their number.
    pub starts: Option<Box<[u32]>>,
    /// The position of each host, by the launcher's number for it.
    positions: FxHashMap<u32, u32>,
}

impl Hosts {
    pub fn new(runtime: &Runtime, group: &Group) -> Self {
        if !runtime.node().spans_hosts() {
            return Self::One;
        }
        let Some(table) = runtime.hosts() else { return Self::Apart };
        let (number, own) = (|member: u32| table[member as usize], table[runtime.rank() as usize]);
        let (mut positions, mut leaders, mut runs) = (FxHashMap::default(), Vec::new(), 0);
        for (rank, member) in (0..).zip(group.iter()) {
            runs += usize::from(rank == 0 || number(group.member(rank - 1)) != number(member));
            positions.entry(number(member)).or_insert_with(|| {
                leaders.push(rank);
                leaders.len() as u32 - 1
            });
        }
        match leaders.len() as u32 {
            1 => return Self::One,
            hosts if hosts == group.len() => return Self::Apart,
            _ => {}
        }
        let near = Group::of(group.iter().filter(|&member| number(member) == own));
        Self::Several(Box::new(Spread {
            position: near.rank_of(runtime.rank()).expect("it is a member"),
            near,
            leaders: Group::of(leaders.iter().map(|&rank| group.member(rank))),
            host: positions[&own],
            starts: (runs == leaders.len())
                .then(|| leaders.into_iter().chain([group.len()]).collect()),
            positions,
        }))
    }
}

impl Spread {
    /// The position of the host of the member with this world rank.
    pub fn host_of(&self, runtime: &Runtime, member: u32) -> u32 {
        self.positions[&runtime.hosts().expect("the launcher has told")[member as usize]]
    }
}
