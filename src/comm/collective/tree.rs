//! The tree that rooted collectives follow.
//!
//! It comes from halving the ranks again and again, so it is ⌈log₂ P⌉ deep and every subtree is a
//! run of consecutive ranks, whichever rank is the root. A subtree's data is therefore one
//! stretch of a gathered array, and a reduction can keep rank order.

use std::ops::Range;

use smallvec::SmallVec;

/// One rank's place in the tree.
pub(super) struct Node {
    pub parent: Option<u32>,
    /// This rank and all below it.
    pub subtree: Range<u32>,
    /// The children's subtrees, from the far half inwards. Each child is the first rank of its own.
    pub children: SmallVec<[Range<u32>; 12]>,
}

impl Node {
    pub fn new(rank: u32, size: u32, root: u32) -> Self {
        let mut node = Self { parent: None, subtree: 0..size, children: SmallVec::new() };
        let (mut ranks, mut leader) = (0..size, root);
        while ranks.len() > 1 {
            let middle = ranks.start.midpoint(ranks.end);
            let (low, high) = (ranks.start..middle, middle..ranks.end);
            let (near, far) = if leader < middle { (low, high) } else { (high, low) };
            if rank == leader {
                node.children.push(far.clone());
            } else if rank == far.start {
                node.parent = Some(leader);
                node.subtree = far.clone();
            }
            if far.contains(&rank) {
                leader = far.start;
                ranks = far;
            } else {
                ranks = near;
            }
        }
        node
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks the subtree under `rank`, and returns how many sends its last leaf waits for.
    fn rounds_below(rank: u32, size: u32, root: u32) -> u32 {
        let node = Node::new(rank, size, root);
        let mut covered = rank..rank + 1;
        let mut rounds = 0;
        for (sent_before, ranks) in node.children.iter().enumerate().rev() {
            let child = Node::new(ranks.start, size, root);
            assert_eq!((child.parent, &child.subtree), (Some(rank), ranks));
            assert!(ranks.end == covered.start || ranks.start == covered.end);
            covered = covered.start.min(ranks.start)..covered.end.max(ranks.end);
            rounds = rounds.max(sent_before as u32 + 1 + rounds_below(ranks.start, size, root));
        }
        assert_eq!(covered, node.subtree);
        rounds
    }

    #[test]
    fn every_root_reaches_all_ranks_in_logarithmic_rounds() {
        for size in (1..40).chain([1000u32]) {
            for root in (0..size).step_by(1 + size as usize / 40) {
                let top = Node::new(root, size, root);
                assert_eq!((top.parent, top.subtree), (None, 0..size));
                let rounds = rounds_below(root, size, root);
                assert_eq!(rounds, size.next_power_of_two().ilog2());
            }
        }
    }
}
