#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::*;
use crate::shm::{Heap, Mappings, OnFork, Process};

struct Rig {
    heap: Arc<Heap>,
    publisher: Publisher,
    directory: Directory,
    mappings: Mappings,
}

impl Rig {
    fn new() -> Self {
        let (heap, mappings) = (Heap::new(OnFork::Share).unwrap(), Mappings::default());
        let publisher = Publisher::new(&heap, 1).unwrap();
        // SAFETY: the rig keeps the publisher.
        let directory =
            unsafe { Directory::open(&mappings, *Process::this(), publisher.share(), 1) };
        Self { heap, publisher, directory: directory.unwrap(), mappings }
    }

    fn publish(&self, bytes: Range<usize>, exposure: Exposure) {
        // SAFETY: the tests touch only what lies in a block.
        unsafe { self.publisher.edit().publish(bytes, exposure) }.unwrap();
    }

    /// Publishes a new block, and returns its bytes.
    fn publish_block(&self, len: usize) -> Range<usize> {
        let block = Arc::new(self.heap.zeroed(len).unwrap());
        let (start, share) = (block.base().addr(), block.share());
        self.publish(start..start + len, Exposure::Shared(block, share));
        start..start + len
    }

    fn visit(&self) -> Option<Visit<'_>> {
        self.directory.visit(&self.mappings)
    }

    fn reach(&self, bytes: Range<usize>) -> Reach {
        self.visit().unwrap().reach(bytes)
    }
}

#[test]
fn the_bytes_that_are_found_are_those_that_are_listed() {
    for seed in 0..20 {
        let (rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let (mut listed, mut regions) = (vec![false; 5000], Vec::<Range<usize>>::new());
        for _ in 0..3000 {
            let (start, most) = (rng.usize(..4000), 1 << rng.u32(..9));
            let bytes = start..start + rng.usize(1..=most);
            let is_listed = !listed[bytes.clone()].contains(&false);
            assert_eq!(rig.reach(bytes.clone()) == Reach::Private, is_listed, "{seed}");
            if rng.u8(..5) == 0 && !regions.is_empty() {
                let region = regions.swap_remove(rng.usize(..regions.len()));
                assert!(rig.publisher.edit().withdraw(region.start).unwrap().has_ended());
                listed[region].fill(false);
            } else if !listed[bytes.clone()].contains(&true) {
                rig.publish(bytes.clone(), Exposure::Private);
                listed[bytes.clone()].fill(true);
                regions.push(bytes);
            }
        }
    }
}

#[test]
fn bytes_that_are_partly_mapped_are_left_to_the_owner() {
    let rig = Rig::new();
    let Range { start, end } = rig.publish_block(64);
    rig.publish(end..end + 8, Exposure::Private);
    rig.publish(end + 8..end + 16, Exposure::Closed);
    let Reach::Mapped(shift) = rig.reach(start..end) else { panic!("it is not mapped") };
    let byte = |address: usize| std::ptr::with_exposed_provenance_mut::<u8>(address);
    // SAFETY: both are the last byte of the block, which is still listed.
    unsafe {
        byte((end - 1).wrapping_add(shift)).write_volatile(7);
        assert_eq!(byte(end - 1).read_volatile(), 7);
    }
    assert_eq!(rig.reach(start..end + 1), Reach::Unknown);
    assert_eq!(rig.reach(end..end + 9), Reach::Closed);
}

#[test]
fn a_withdrawal_waits_for_earlier_visits_and_for_no_others() {
    let rig = Rig::new();
    rig.publish(8..16, Exposure::Private);
    let mut earlier = rig.visit().unwrap();
    assert_eq!(earlier.reach(8..16), Reach::Private);
    let mut withdrawal = rig.publisher.edit().withdraw(8).unwrap();
    assert!(!withdrawal.has_ended());
    drop(earlier);
    let mut later = rig.visit().unwrap();
    assert!(withdrawal.has_ended() && later.reach(8..16) == Reach::Unknown);
}

#[test]
fn a_visitor_without_a_seat_is_turned_away_at_once() {
    let rig = Rig::new();
    let mut visits = Vec::from_iter(std::iter::from_fn(|| rig.visit()));
    assert_eq!(visits.len(), SEATS);
    visits.pop();
    assert!(rig.visit().is_some());
}

#[test]
fn a_listed_region_is_found_while_others_come_and_go() {
    let rig = Rig::new();
    let lasting = |index: usize| 32 * index..32 * index + 16;
    (0..50).for_each(|index| rig.publish(lasting(index), Exposure::Private));
    std::thread::scope(|scope| {
        let owner = scope.spawn(|| {
            for round in 1..100 {
                let starts = (0..10 * round).map(|index| lasting(index).end);
                starts.clone().for_each(|start| rig.publish(start..start + 16, Exposure::Closed));
                starts.for_each(|start| drop(rig.publisher.edit().withdraw(start)));
            }
        });
        while !owner.is_finished() {
            assert!((0..50).all(|index| rig.reach(lasting(index)) == Reach::Private));
        }
    });
}

#[test]
fn the_mappings_of_regions_that_have_gone_do_not_pile_up() {
    let rig = Rig::new();
    for round in 0..40 {
        let bytes = rig.publish_block((33 + round) << 20);
        assert!(matches!(rig.reach(bytes.clone()), Reach::Mapped(_)));
        assert!(rig.publisher.edit().withdraw(bytes.start).unwrap().has_ended());
    }
    assert!(rig.visit().unwrap().mappings_kept() < 10);
}
