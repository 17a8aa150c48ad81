use std::sync::Arc;

use farside_fabric::shm::{Heap, OnFork};

use super::testing::{self, Message, Records, Star, Tray, records};
use super::*;
use crate::part::testing::block;
use crate::wire::{Record, ToOrigin};

fn head(number: u32) -> ToOrigin {
    ToOrigin::Reply { op: OpId(number) }
}

pub(super) fn numbers(records: Records) -> Vec<u32> {
    let number = |(head, _)| match head {
        Record::Origin(ToOrigin::Reply { op }) => op.0,
        other => panic!("{other:?}"),
    };
    records.into_iter().map(number).collect()
}

/// Seals a frame with `len` bytes for each of `numbers`, and returns those that leave.
pub(super) fn frames(
    star: &mut Star,
    peer: PeerId,
    numbers: std::ops::Range<u32>,
    len: usize,
) -> Vec<Message> {
    for number in numbers {
        star.links.write(peer, head(number), len, false, |bytes| bytes.fill(0));
        star.links.seal(peer, true);
    }
    star.outgoing(peer)
}

#[test]
fn records_share_frames_that_keep_to_the_limit() {
    let (mut star, [peer]) = Star::new(256);
    (0..100).for_each(|number| star.links.send(peer, head(number), false));
    star.links.seal(peer, false);
    let messages = star.outgoing(peer);
    assert!(messages.len() < 10 && messages.iter().all(|(_, bytes)| bytes.len() <= 256));
    assert_eq!(numbers(star.deliver(peer, messages)), Vec::from_iter(0..100));
}

#[test]
fn frames_are_applied_once_and_in_order_however_they_arrive() {
    for seed in 0..50 {
        let (mut star, [peer]) = Star::new(256);
        let mut messages = frames(&mut star, peer, 0..20, 8);
        messages.extend_from_within(..);
        fastrand::Rng::with_seed(seed).shuffle(&mut messages);
        assert!(!star.links[peer].has_applied(1));
        assert_eq!(numbers(star.deliver(peer, messages)), Vec::from_iter(0..20));
        assert!(star.links[peer].has_applied(20));
    }
}

#[test]
fn a_tail_is_handed_back_only_once_the_peer_has_applied_it() {
    let ((mut star, [peer]), mut done) = (Star::new(1 << 20), Vec::new());
    star.links.send_with_tail(peer, head(0), Tail { bytes: block(b"tail"), owner: OpId(9) }, true);
    let messages = star.outgoing(peer);
    star.links.retire(peer, |op| done.push(op));
    assert_eq!(done, []);
    assert_eq!(star.deliver(peer, messages)[0].1, b"tail");
    star.links.retire(peer, |op| done.push(op));
    assert_eq!(done, [OpId(9)]);
}

#[test]
fn a_peer_that_applies_nothing_soon_has_no_room() {
    let (mut star, [peer]) = Star::new(1 << 20);
    let mut unapplied = Vec::new();
    while star.links.has_room(peer, 8) {
        unapplied.extend(frames(&mut star, peer, 0..1, 8));
        assert!(unapplied.len() <= 256);
    }
    star.deliver(peer, unapplied);
    star.links.retire(peer, drop);
    assert!(star.links.has_room(peer, 8));
}

#[test]
fn a_full_ring_holds_letters_back_and_keeps_their_order() {
    let heap = Heap::new(OnFork::Share).unwrap();
    let seats =
        [0, 1].map(|index| Seat { mailbox: Arc::new(Mailbox::create(&heap, 2).unwrap()), index });
    let ([mut ours, mut theirs], mut tray) =
        ([0, 1].map(|rank| testing::links(rank, usize::MAX)), Tray::default());
    let peer = ours.add_neighbour(1, seats[0].clone(), seats[1].clone());
    let sender = theirs.add_neighbour(0, seats[1].clone(), seats[0].clone());
    (0..200).for_each(|number| {
        ours.write(peer, head(number), 10 << (number % 12), false, |bytes| bytes.fill(0))
    });
    let mark = ours[peer].mark();
    ours.ask_receipt(peer, mark);
    assert!(!ours.has_room(peer, 8));

    let (mut inbox, mut applied) = (seats[1].mailbox.reader(), Records::new());
    while let Some((stamp, frame)) = inbox.peek() {
        assert!(!ours[peer].has_applied(mark));
        theirs.receive_letter(sender, Stamp(stamp), 0);
        applied.extend(records(frame));
        theirs.end_frame(sender);
        inbox.pop();
        ours.transmit(peer, &mut tray);
    }
    assert_eq!(numbers(applied), Vec::from_iter(0..200));
    assert!(ours[peer].has_applied(mark) && tray.doorbells.contains(&Doorbell::AnyThread));
}

/// A handler may finish its frame long after the peer was last looked after.
#[test]
fn the_end_of_a_frame_has_the_ticks_look_after_its_acknowledgement() {
    let (mut star, [peer]) = Star::new(256);
    star.links.deactivate(0);
    star.links.end_frame(peer);
    assert_eq!(star.links.parked(), [peer]);
}
