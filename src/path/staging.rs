//! The staging area: registered memory through which RDMA is copied, cut into slots of a few sizes.

use std::collections::VecDeque;

use farside_fabric::transport::Region;

use super::registration::Regions;
use crate::link::{PeerId, PerPeer};
use crate::memory::HostBlock;

/// The bytes in each size of slot, and the number of such slots.
const CLASSES: [(usize, u16); 5] =
    [(64, 2048), (512, 1024), (8 << 10, 192), (32 << 10, 48), (CHUNK, 24)];
/// The largest.
pub const CHUNK: usize = 128 << 10;
/// The same for the slots of injected puts, which lie behind those and have their own books.
pub const INJECTED: usize = 192;
pub const INJECTED_SLOTS: usize = 2048;

/// Where the slots of each size begin, and where the last ends.
const STARTS: [usize; CLASSES.len() + 1] = {
    let (mut starts, mut class) = ([0; CLASSES.len() + 1], 0);
    while class < CLASSES.len() {
        starts[class + 1] = starts[class] + CLASSES[class].0 * CLASSES[class].1 as usize;
        class += 1;
    }
    starts
};
pub const SIZE: usize = STARTS[CLASSES.len()] + INJECTED * INJECTED_SLOTS;

#[derive(Clone, Copy, Debug)]
pub struct Slot {
    class: u8,
    index: u16,
}

#[derive(Default)]
struct Share {
    /// The slots of each size that one peer's pieces hold, with the one that is kept for its next.
    held: [u16; CLASSES.len()],
    kept: Option<Slot>,
    is_waiting: bool,
}

pub struct Staging {
    area: HostBlock,
    regions: Regions,
    free: [Vec<u16>; CLASSES.len()],
    shares: PerPeer<Share>,
    /// For each size, the peers that have no such slot and have found none, the first first.
    waiting: [VecDeque<PeerId>; CLASSES.len()],
}

impl Staging {
    pub fn new((area, regions): (HostBlock, Regions)) -> Self {
        let free = CLASSES.map(|(_, slots)| (0..slots).rev().collect());
        Self { area, regions, free, shares: PerPeer::default(), waiting: Default::default() }
    }

    #[inline(always)]
    pub fn region(&self, rail: u16) -> Option<Region> {
        *self.regions.get(usize::from(rail))?
    }

    pub fn injected_slots(&self) -> HostBlock {
        self.area.slice(STARTS[CLASSES.len()]..SIZE)
    }

    /// The smallest free slot for `len` bytes, or one that has been kept for `peer`, which may hold
    /// fewer. One peer gets 3 in 8 of each size, so that two which are stopped cannot hold them all.
    #[inline(always)]
    pub fn take(&mut self, len: usize, peer: PeerId) -> Option<(Slot, HostBlock)> {
        let slot = self.shares.entry(peer).kept.take().or_else(|| self.take_free(len, peer))?;
        let (class, index) = (usize::from(slot.class), usize::from(slot.index));
        let (size, start) = (CLASSES[class].0, STARTS[class] + index * CLASSES[class].0);
        Some((slot, self.area.slice(start..start + len.min(size))))
    }

    #[inline(always)]
    fn take_free(&mut self, len: usize, peer: PeerId) -> Option<Slot> {
        let share = self.shares.entry(peer);
        // It would get a second slot, and might have no use for it.
        (!share.is_waiting).then_some(())?;
        let least = CLASSES.iter().position(|&(size, _)| len <= size)?;
        for (class, (_, slots)) in CLASSES.into_iter().enumerate().skip(least) {
            if share.held[class] < slots / 8 * 3
                && let Some(index) = self.free[class].pop()
            {
                share.held[class] += 1;
                return Some(Slot { class: class as u8, index });
            }
        }
        if share.held[least] == 0 {
            share.is_waiting = true;
            self.waiting[least].push_back(peer);
        }
        None
    }

    /// Keeps the slot for the peer that has waited longest, if any. Busier ones would take it first.
    #[inline]
    pub fn give_back(&mut self, slot: Slot, peer: PeerId) {
        let class = usize::from(slot.class);
        self.shares.entry(peer).held[class] -= 1;
        match self.waiting[class].pop_front().map(|next| self.shares.entry(next)) {
            Some(next) => {
                next.held[class] += 1;
                (next.kept, next.is_waiting) = (Some(slot), false);
            }
            None => self.free[class].push(slot.index),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::testing::Star;
    use crate::part::testing::block;

    #[test]
    fn slots_never_overlap_and_two_peers_leave_some_of_each_size() {
        let mut staging = Staging::new((block(&vec![0; SIZE]), Regions::new()));
        let ((_, peers), mut taken) = (Star::new::<3>(256), Vec::new());
        for &peer in &peers[..2] {
            taken.extend(std::iter::from_fn(|| staging.take(1, peer)));
        }
        for (size, _) in CLASSES {
            taken.push(staging.take(size, peers[2]).unwrap());
        }
        let extent = |&(slot, block): &(Slot, HostBlock)| {
            (block.as_ptr().addr(), CLASSES[usize::from(slot.class)].0)
        };
        let mut extents = Vec::from_iter(taken.iter().map(extent));
        extents.sort_unstable();
        assert!(extents.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
        assert!(staging.take(1, peers[0]).is_none());
        staging.give_back(taken[0].0, peers[0]);
        assert!(staging.take(1, peers[0]).is_some());
    }

    #[test]
    fn busy_peers_leave_a_slot_to_one_that_has_none() {
        let mut staging = Staging::new((block(&vec![0; SIZE]), Regions::new()));
        let ((_, [late, busy @ ..]), mut taken) = (Star::new::<4>(256), Vec::new());
        for peer in busy {
            taken.extend(std::iter::from_fn(|| staging.take(CHUNK, peer)));
        }
        assert!(staging.take(CHUNK, late).is_none());
        staging.give_back(taken[0].0, busy[0]);
        assert!(busy.iter().all(|&peer| staging.take(CHUNK, peer).is_none()));
        assert_eq!(staging.take(CHUNK, late).unwrap().1.as_ptr(), taken[0].1.as_ptr());
    }
}
