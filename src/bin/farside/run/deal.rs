//! Deals ranks out to bins: to the hosts of a job, and to the parts of a host.

use std::collections::{HashMap, VecDeque};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug)]
pub struct Bin {
    /// The ranks that it takes in one round.
    pub slots: u64,
    /// The most that it takes in all rounds.
    pub limit: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// All of one bin, and then the next.
    Block,
    /// One of each bin in turn.
    Cyclic,
}

/// The bin of each of `ranks`, or `None` if they do not fit. When all slots are taken, a new round begins.
pub fn deal(bins: &[Bin], ranks: usize, order: Order) -> Option<Vec<usize>> {
    let mut open: Vec<_> = bins.iter().copied().enumerate().collect();
    let (mut dealt, mut round) = (Vec::with_capacity(ranks), VecDeque::new());
    while dealt.len() < ranks {
        if round.is_empty() {
            open.retain(|(_, bin)| bin.slots.min(bin.limit) > 0);
            for (index, bin) in &mut open {
                round.push_back((*index, bin.slots.min(bin.limit)));
                bin.limit = bin.limit.saturating_sub(bin.slots);
            }
        }
        let (index, left) = round.pop_front()?;
        dealt.push(index);
        match order {
            _ if left == 1 => {}
            Order::Block => round.push_front((index, left - 1)),
            Order::Cyclic => round.push_back((index, left - 1)),
        }
    }
    Some(dealt)
}

/// Numbers the ranks anew. Each bin keeps as many as it has.
pub fn renumber(dealt: &mut [usize], order: Order) {
    let mut seen = HashMap::new();
    dealt.sort_by_cached_key(|&bin| match order {
        Order::Block => (0, bin),
        Order::Cyclic => (*seen.entry(bin).and_modify(|count| *count += 1).or_insert(0), bin),
    });
}
