use farside_datatype::{Datatype, Primitive};

use super::*;
use crate::link::testing::Star;
use crate::wire::Record;

/// A cache, and the one at the far end of its link.
struct Pair {
    star: Star,
    peer: PeerId,
    origin: LayoutCache,
    target: LayoutCache,
}

impl Pair {
    fn new(max_msg_size: usize) -> Self {
        let ((star, [peer]), (origin, target)) = (Star::new(max_msg_size), Default::default());
        Self { star, peer, origin, target }
    }

    /// Uses `layout`, which the target must then hold. Returns the records that this took.
    fn send(&mut self, layout: &Layout) -> usize {
        let slot = self.origin.slot_for(self.peer, layout, &mut self.star.links);
        let records = self.star.sent(self.peer);
        for (head, bytes) in &records {
            let Record::Server(ToServer::Define { slot, total }) = *head else {
                panic!("{head:?}")
            };
            self.target.define(self.peer, slot, total as usize, bytes).unwrap();
        }
        assert!(bytes(self.target.get(self.peer, Some(slot)).unwrap()) == bytes(layout));
        records.len()
    }
}

fn bytes(layout: &Layout) -> Vec<u8> {
    let mut bytes = Vec::new();
    layout.encode(&mut bytes);
    bytes
}

fn irregular(blocks: usize, seed: u64) -> Layout {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (lengths, starts): (Vec<_>, Vec<_>) =
        (0..blocks as i64).map(|block| (rng.i64(1..4), 9 * block + rng.i64(0..4))).unzip();
    Datatype::indexed(&lengths, &starts, &Datatype::of(Primitive::U32)).unwrap().commit()
}

#[test]
fn a_layout_is_sent_once_in_pieces_that_fit() {
    let (mut pair, layout) = (Pair::new(256), irregular(1000, 0));
    assert!(pair.send(&layout) > 1);
    assert_eq!(pair.send(&layout), 0);
}

#[test]
fn the_least_recently_used_layout_gives_up_its_slot() {
    let mut pair = Pair::new(1 << 20);
    let layouts: Vec<_> = (0..=SLOTS).map(|seed| irregular(10, seed.into())).collect();
    layouts[..SLOTS.into()].iter().for_each(|layout| _ = pair.send(layout));
    assert_eq!([0, SLOTS, 0, 1].map(|index| pair.send(&layouts[usize::from(index)])), [0, 1, 0, 1]);
}

#[test]
fn a_target_holds_no_more_than_the_budget() {
    let mut pair = Pair::new(1 << 20);
    let blocks = 1000 * BUDGET / 3 / irregular(1000, 0).encoded_len();
    for seed in 0..6 {
        pair.send(&irregular(blocks, seed));
        let held = pair.target.received.entry(pair.peer).slots.iter().flatten();
        assert!((BUDGET / 4..=BUDGET).contains(&held.map(|(_, len)| len).sum::<usize>()));
    }
    assert!(!fits_cache(&irregular(4 * blocks, 0)));
}

#[test]
fn a_bad_definition_is_refused_and_leaves_no_old_layout_in_its_slot() {
    let (mut pair, layout) = (Pair::new(1 << 20), irregular(10, 0));
    pair.send(&layout);
    let (Pair { peer, target, .. }, good) = (&mut pair, bytes(&layout));
    assert!(target.define(*peer, Slot(SLOTS + 1), good.len(), &good).is_err());
    assert!(target.define(*peer, Slot(1), BUDGET + 1, &good).is_err());
    assert!(target.define(*peer, Slot(1), good.len() - 1, &good).is_err());
    assert!(target.define(*peer, Slot(0), 3, &[0xff; 3]).is_err());
    assert!([0, 1].iter().all(|&slot| target.get(*peer, Some(Slot(slot))).is_err()));
}
