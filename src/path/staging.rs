//! The staging area: registered memory through which RDMA is copied, cut into slots of a few sizes.

use farside_fabric::transport::Region;

use super::registration::Regions;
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

/// The slots of each size that one peer's pieces hold.
#[derive(Default)]
pub struct Share([u16; CLASSES.len()]);

pub struct Staging {
    area: HostBlock,
    regions: Regions,
    free: [Vec<u16>; CLASSES.len()],
}

impl Staging {
    pub fn new((area, regions): (HostBlock, Regions)) -> Self {
        Self { area, regions, free: CLASSES.map(|(_, slots)| (0..slots).rev().collect()) }
    }

    #[inline(always)]
    pub fn region(&self, rail: u16) -> Option<Region> {
        *self.regions.get(usize::from(rail))?
    }

    pub fn injected_slots(&self) -> HostBlock {
        self.area.slice(STARTS[CLASSES.len()]..SIZE)
    }

    /// The smallest free slot for `len` bytes. One peer gets 3 in 8 of each size, so that two which are
    /// stopped cannot hold them all.
    #[inline(always)]
    pub fn take(&mut self, len: usize, Share(held): &mut Share) -> Option<(Slot, HostBlock)> {
        for (class, (size, slots)) in CLASSES.into_iter().enumerate() {
            if len <= size
                && held[class] < slots / 8 * 3
                && let Some(index) = self.free[class].pop()
            {
                held[class] += 1;
                let start = STARTS[class] + usize::from(index) * size;
                return Some((
                    Slot { class: class as u8, index },
                    self.area.slice(start..start + len),
                ));
            }
        }
        None
    }

    #[inline]
    pub fn give_back(&mut self, Slot { class, index }: Slot, Share(held): &mut Share) {
        held[usize::from(class)] -= 1;
        self.free[usize::from(class)].push(index);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::part::testing::block;

    #[test]
    fn slots_never_overlap_and_two_peers_leave_some_of_each_size() {
        let mut staging = Staging::new((block(&vec![0; SIZE]), Regions::new()));
        let (mut shares, mut taken) = (<[Share; 3]>::default(), Vec::new());
        for share in &mut shares[..2] {
            taken.extend(std::iter::from_fn(|| staging.take(1, share)));
        }
        for (size, _) in CLASSES {
            taken.push(staging.take(size, &mut shares[2]).unwrap());
        }
        let extent = |&(slot, block): &(Slot, HostBlock)| {
            (block.as_ptr().addr(), CLASSES[usize::from(slot.class)].0)
        };
        let mut extents = Vec::from_iter(taken.iter().map(extent));
        extents.sort_unstable();
        assert!(extents.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
        assert!(staging.take(1, &mut shares[0]).is_none());
        staging.give_back(taken[0].0, &mut shares[0]);
        assert!(staging.take(1, &mut shares[0]).is_some());
    }
}
