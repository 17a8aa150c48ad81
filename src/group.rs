//! Ordered sets of ranks.
//!
//! A run of consecutive world ranks is always stored as its two ends, so the world and its
//! duplicates cost nothing per rank, and equal groups have equal representations.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::error::{Result, ensure, error};

/// An ordered set of the job's ranks.
///
/// A member has two numbers: its *rank*, which is its position in the group, and its *world rank*,
/// which is its rank in the whole job. Groups are local values: making one sends no message, and
/// cloning one is cheap. Two groups are equal if they have the same members in the same order.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Group(Members);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Members {
    Run(Range<u32>),
    List(Arc<List>),
}

#[derive(PartialEq, Eq, Hash)]
struct List {
    world_ranks: Box<[u32]>,
    /// The group's ranks, sorted by world rank.
    index: Box<[u32]>,
}

/// How alike two groups, or two communicators, are. The closest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    /// The same members in the same order; of communicators, the same context too.
    Identical,
    /// Communicators with identical groups and different contexts.
    Congruent,
    /// The same members in another order.
    Similar,
    /// Different members.
    Unequal,
}

impl Group {
    /// The group with no members.
    pub const fn empty() -> Self {
        Self(Members::Run(0..0))
    }

    /// The group of these world ranks, ascending.
    pub(crate) fn run(world_ranks: Range<u32>) -> Self {
        if world_ranks.is_empty() { Self::empty() } else { Self(Members::Run(world_ranks)) }
    }

    /// The group of these world ranks, which are distinct, in this order.
    pub(crate) fn of(world_ranks: impl IntoIterator<Item = u32>) -> Self {
        let world_ranks: Box<[u32]> = world_ranks.into_iter().collect();
        let len = world_ranks.len() as u32;
        if world_ranks.is_sorted_by(|&a, &b| a + 1 == b) {
            let first = world_ranks.first().copied().unwrap_or(0);
            return Self::run(first..first + len);
        }
        let mut index: Box<[u32]> = (0..len).collect();
        index.sort_unstable_by_key(|&rank| world_ranks[rank as usize]);
        Self(Members::List(Arc::new(List { world_ranks, index })))
    }

    /// The number of members.
    #[inline]
    pub fn len(&self) -> u32 {
        match &self.0 {
            Members::Run(run) => run.end - run.start,
            Members::List(list) => list.world_ranks.len() as u32,
        }
    }

    /// Whether there are no members.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The world rank of the member at `rank`.
    #[inline]
    pub fn world_rank(&self, rank: u32) -> Option<u32> {
        (rank < self.len()).then(|| self.member(rank))
    }

    /// The world rank of the member at `rank`, which is below [`len`](Self::len).
    #[inline]
    pub(crate) fn member(&self, rank: u32) -> u32 {
        match &self.0 {
            Members::Run(run) => run.start + rank,
            Members::List(list) => list.world_ranks[rank as usize],
        }
    }

    /// The rank that `world_rank` has in this group, if it is a member.
    #[inline]
    pub fn rank_of(&self, world_rank: u32) -> Option<u32> {
        match &self.0 {
            Members::Run(run) => run.contains(&world_rank).then(|| world_rank - run.start),
            Members::List(list) => list
                .index
                .binary_search_by_key(&world_rank, |&rank| list.world_ranks[rank as usize])
                .ok()
                .map(|found| list.index[found]),
        }
    }

    /// The members' world ranks, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = u32> + Clone + '_ {
        (0..self.len()).map(|rank| self.member(rank))
    }

    /// The members at `ranks`, in that order. A rank out of range or given twice is an error.
    pub fn include(&self, ranks: &[u32]) -> Result<Self> {
        let len = self.len();
        if let Some(rank) = ranks.iter().find(|&&rank| rank >= len) {
            return Err(error!(Rank, "rank {rank} is not in a group of {len}"));
        }
        let mut sorted = ranks.to_vec();
        sorted.sort_unstable();
        if let Some([rank, _]) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(error!(Rank, "rank {rank} is listed twice for one group"));
        }
        Ok(Self::of(ranks.iter().map(|&rank| self.member(rank))))
    }

    /// The members that are not at `ranks`. A rank out of range or given twice is an error.
    pub fn exclude(&self, ranks: &[u32]) -> Result<Self> {
        Ok(self.difference(&self.include(ranks)?))
    }

    /// The members of this group, and then those that only `other` has.
    pub fn union(&self, other: &Self) -> Self {
        let added = other.iter().filter(|&member| !self.has(member));
        Self::of(self.iter().chain(added))
    }

    /// The members that `other` has too, in this group's order.
    pub fn intersection(&self, other: &Self) -> Self {
        Self::of(self.iter().filter(|&member| other.has(member)))
    }

    /// The members that `other` lacks, in this group's order.
    pub fn difference(&self, other: &Self) -> Self {
        Self::of(self.iter().filter(|&member| !other.has(member)))
    }

    /// Compares the members and their order.
    #[doc(hidden)]
    pub fn compare(&self, other: &Self) -> Likeness {
        if self == other {
            Likeness::Identical
        } else if self.len() == other.len() && self.iter().all(|member| other.has(member)) {
            Likeness::Similar
        } else {
            Likeness::Unequal
        }
    }

    /// The ranks that MPI's `[first, last, stride]` triplets stand for.
    #[doc(hidden)]
    pub fn expand_ranges(&self, ranges: &[[i32; 3]]) -> Result<Vec<u32>> {
        let len = self.len();
        let mut ranks = Vec::new();
        for range in ranges {
            let [first, last, stride] = range.map(i64::from);
            ensure!(
                stride != 0 && (last - first) * stride.signum() >= 0,
                Argument,
                "a stride of {stride} does not lead from rank {first} to rank {last}"
            );
            for rank in (0..=(last - first) / stride).map(|step| first + step * stride) {
                ensure!(
                    (0..i64::from(len)).contains(&rank),
                    Rank,
                    "rank {rank} is not in a group of {len}"
                );
                ranks.push(rank as u32);
            }
        }
        Ok(ranks)
    }

    pub(crate) fn has(&self, world_rank: u32) -> bool {
        self.rank_of(world_rank).is_some()
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Members::Run(run) => write!(f, "Group({run:?})"),
            Members::List(list) => write!(f, "Group({:?})", list.world_ranks),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorClass;

    fn random_members(rng: &mut fastrand::Rng) -> Vec<u32> {
        let mut members: Vec<u32> = (rng.u32(0..4)..rng.u32(0..12)).collect();
        if rng.bool() {
            rng.shuffle(&mut members);
            members.truncate(rng.usize(0..12));
        }
        members
    }

    #[test]
    fn set_operations_agree_with_plain_lists() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (a, b) = (random_members(&mut rng), random_members(&mut rng));
            let (left, right) = (Group::of(a.clone()), Group::of(b.clone()));
            let list = |group: Group| group.iter().collect::<Vec<_>>();
            let (both, only_a): (Vec<u32>, Vec<u32>) = a.iter().partition(|m| b.contains(m));
            assert_eq!(list(right.union(&left)), [&b[..], &only_a].concat());
            assert_eq!(list(left.intersection(&right)), both);
            assert_eq!(list(left.difference(&right)), only_a);
            for n in 0..13 {
                let position = a.iter().position(|&member| member == n);
                assert_eq!(left.rank_of(n), position.map(|rank| rank as u32));
                assert_eq!(left.world_rank(n), a.get(n as usize).copied());
            }
            let likeness = match (a == b, only_a.is_empty() && a.len() == b.len()) {
                (true, _) => Likeness::Identical,
                (false, true) => Likeness::Similar,
                (false, false) => Likeness::Unequal,
            };
            assert_eq!(left.compare(&right), likeness);
        }
    }

    #[test]
    fn ranks_are_positions_and_bad_ones_are_refused() {
        let group = Group::of([7, 3, 9, 4]);
        assert_eq!(group.include(&[3, 0]), Ok(Group::of([4, 7])));
        assert_eq!(group.exclude(&[2, 0]), Ok(Group::run(3..5)));
        for bad in [&[4][..], &[1, 2, 1]] {
            assert_eq!(group.include(bad).unwrap_err().class(), ErrorClass::Rank);
            assert_eq!(group.exclude(bad).unwrap_err().class(), ErrorClass::Rank);
        }
    }

    #[test]
    fn ranges_expand_in_either_direction() {
        let expand = |ranges| Group::run(0..8).expand_ranges(ranges);
        assert_eq!(expand(&[[0, 8, 3], [7, 4, -2]]), Ok(vec![0, 3, 6, 7, 5]));
        for (bad, class) in [
            (&[[0, 3, 0]], ErrorClass::Argument),
            (&[[3, 0, 1]], ErrorClass::Argument),
            (&[[0, 8, 1]], ErrorClass::Rank),
            (&[[-1, 2, 1]], ErrorClass::Rank),
        ] {
            assert_eq!(expand(bad).unwrap_err().class(), class);
        }
    }
}
