use farside_fabric::transport::Eager;

use super::Completeness::{Local, Ordered, Remote};
use super::*;
use crate::link::testing::Star;
use crate::memory::HostBlock;
use crate::part::gate::Demand;
use crate::part::testing::{block, contents};
use crate::part::{LockKind, SmallOp, Verb};
use crate::plan::{self, Route};
use crate::wire::{Record, ToServer};
use crate::{ErrorClass, Path};

const WINDOW: u64 = 3;
const NIC: LaneCosts = LaneCosts { emulated: false, eager: Eager { write: 0, read: 0 } };

/// An origin with two open targets of 4 KiB, on two other hosts.
struct Rig {
    star: Star,
    origin: Origin,
    peers: [PeerId; 2],
}

impl Rig {
    fn new(is_dynamic: bool) -> Self {
        let (star, peers) = Star::new(1 << 20);
        let mut rig = Self { star, origin: Origin::default(), peers };
        for (rank, peer) in (0..).zip(peers) {
            let (extent, plan) =
                (Some(Extent { size: 4096, unit: 1 }), Plan::new(Route::Net(NIC), None));
            rig.origin.add(TargetSpec { window: WINDOW, rank, peer, extent, is_dynamic, plan });
            rig.target(rank).open(true);
        }
        rig
    }

    fn target(&mut self, rank: u32) -> TargetMut<'_> {
        self.origin.target(self.origin.find(WINDOW, rank).unwrap(), &mut self.star.links)
    }

    /// Starts a put or a get of two bytes, if there is room. Returns its buffer.
    fn start(&mut self, rank: u32, verb: Verb, offset: usize) -> Option<HostBlock> {
        let (op, id) = (small(verb, offset), self.origin.find(WINDOW, rank).unwrap());
        (self.join(rank, op)
            || self.origin.begin_record(id, op, offset, None, &mut self.star.links))
        .then_some(op.sink)
    }

    fn join(&mut self, rank: u32, op: SmallOp) -> bool {
        self.origin.join_record(WINDOW, rank, op, &mut self.star.links)
    }

    /// Returns whether the record, from the first target, was well formed.
    fn handle(&mut self, head: ToOrigin, payload: &[u8]) -> bool {
        self.origin.handle(self.peers[0], head, payload, &mut self.star.links).is_ok()
    }

    /// The operation that awaits the reply to the one record that the first target has been sent.
    fn awaited(&mut self) -> OpId {
        match self.star.heads(self.peers[0])[..] {
            [Record::Server(ToServer::Blocks { reply: Some(op), .. })] => op,
            ref heads => panic!("{heads:?}"),
        }
    }
}

fn small(verb: Verb, offset: usize) -> SmallOp {
    let [source, sink] =
        [verb.bytes_sent(2), verb.bytes_fetched(2)].map(|len| block(&b".."[..len]));
    SmallOp { verb, source, sink, displacement: offset as isize, len: 2 }
}

#[test]
fn a_burst_shares_records_although_its_targets_alternate() {
    let mut rig = Rig::new(false);
    (0..200).for_each(|index| _ = rig.start(index % 2, Verb::Put, 2 * index as usize).unwrap());
    for peer in rig.peers {
        let lengths: Vec<_> =
            rig.star.sent(peer).iter().map(|(_, payload)| payload.len()).collect();
        assert!(
            lengths.len() <= 2,
            "the first fills a small buffer, and the second takes the rest"
        );
        assert_eq!(lengths.iter().map(|len| (8 + len) / (8 + 2)).sum::<usize>(), 100);
    }
    // Whoever begins a record counts that operation.
    let mut stats = Stats::default();
    rig.origin.add_stats(WINDOW, &rig.star.links, &mut stats);
    assert_eq!(stats.path(Path::ActiveMessage).operations, 200 - 4);
}

#[test]
fn only_a_like_block_that_is_in_bounds_joins_a_record_of_an_open_target() {
    let mut rig = Rig::new(false);
    rig.start(0, Verb::Put, 0).unwrap();
    let tries = [(Verb::Get, 0), (Verb::Put, 4095), (Verb::Put, 4094)];
    assert_eq!(tries.map(|(verb, offset)| rig.join(0, small(verb, offset))), [false, false, true]);
    rig.target(0).close();
    assert!(!rig.join(0, small(Verb::Put, 0)));
}

#[test]
fn a_put_is_complete_here_at_once_and_at_the_target_once_that_has_applied_it() {
    let mut rig = Rig::new(false);
    rig.start(0, Verb::Put, 0).unwrap();
    assert_eq!(
        [Local, Remote].map(|goal| rig.origin.dirty_targets(WINDOW, goal, &rig.star.links).len()),
        [0, 1]
    );
    let mut flushes = [Local, Remote].map(|goal| rig.target(0).begin_flush(goal));
    assert_eq!(flushes.each_mut().map(|flush| rig.target(0).poll_flush(flush)), [true, false]);
    rig.star.sent(rig.peers[0]);
    assert!(rig.target(0).poll_flush(&mut flushes[1]));
}

#[test]
fn only_a_local_flush_leaves_a_write_that_has_not_landed_and_none_waits_for_a_later_one() {
    let (mut rig, goals) = (Rig::new(false), [Local, Ordered, Remote]);
    let first = rig.target(0).begin_rdma();
    let dirty = goals.map(|goal| rig.origin.dirty_targets(WINDOW, goal, &rig.star.links).len());
    assert_eq!(dirty, [0, 1, 1]);
    let mut flushes = goals.map(|goal| rig.target(0).begin_flush(goal));
    rig.target(0).begin_rdma();
    assert_eq!(flushes.each_mut().map(|it| rig.target(0).poll_flush(it)), [true, false, false]);
    rig.target(0).end_rdma(first, None);
    assert_eq!(flushes.each_mut().map(|it| rig.target(0).poll_flush(it)), [true; 3]);
    assert!(!rig.target(0).is_issued() && !rig.target(0).is_complete());
}

#[test]
fn a_flush_waits_for_the_replies_to_earlier_gets_and_for_no_later_one() {
    let mut rig = Rig::new(false);
    let sinks = [0, 2].map(|offset| rig.start(0, Verb::Get, offset).unwrap());
    let (mut flush, op) = (rig.target(0).begin_flush(Remote), rig.awaited());
    rig.start(0, Verb::Get, 4).unwrap();
    assert!(!rig.handle(ToOrigin::Reply { op }, b"abcde"));
    assert!(
        rig.origin
            .handle(rig.peers[1], ToOrigin::Reply { op }, b"abcd", &mut rig.star.links)
            .is_err()
    );
    assert!(!rig.target(0).poll_flush(&mut flush));
    assert!(rig.handle(ToOrigin::Reply { op }, b"abcd"));
    assert!(rig.target(0).poll_flush(&mut flush) && rig.origin.has_operations());
    assert_eq!(sinks.map(contents), [b"ab", b"cd"]);
}

#[test]
fn little_may_follow_a_lock_request_and_nothing_may_bypass_it() {
    let (mut rig, grant) = (Rig::new(false), ToOrigin::Grant { window: WINDOW, was_queued: false });
    assert!(!rig.handle(grant, &[]));
    rig.target(0).request_lock(LockKind::Exclusive, Demand::Plain);
    let sent = (0..10_000).map_while(|_| rig.start(0, Verb::Put, 0)).count();
    assert!((100..1000).contains(&sent));
    let mut flush = rig.target(0).begin_flush(Remote);
    rig.star.sent(rig.peers[0]);
    assert!(!rig.target(0).poll_flush(&mut flush) && !rig.target(0).pursue_direct_access());
    assert!(rig.handle(grant, &[]));
    assert!(rig.target(0).poll_flush(&mut flush) && rig.target(0).pursue_direct_access());
}

#[test]
fn a_flush_of_a_dynamic_target_waits_for_its_answer_and_so_finds_its_fault() {
    let mut rig = Rig::new(true);
    rig.start(0, Verb::Put, 0).unwrap();
    let mut flush = rig.target(0).begin_flush(Remote);
    let [_, Record::Server(ToServer::Sync { window, mark })] = rig.star.heads(rig.peers[0])[..]
    else {
        panic!()
    };
    assert!(rig.handle(
        ToOrigin::Fault { window, verb: Verb::Put, start: 0, end: 2, reply: None, len: 2 },
        &[]
    ));
    assert!(!rig.target(0).poll_flush(&mut flush));
    assert!(
        rig.handle(ToOrigin::Synced { window, mark }, &[]) && rig.target(0).poll_flush(&mut flush)
    );
    assert_eq!(rig.target(0).check_fault().unwrap_err().class(), ErrorClass::RmaRange);
    assert!(rig.target(0).check_fault().is_ok());
}

#[test]
fn a_plan_follows_the_lanes_of_its_own_peer() {
    let mut rig = Rig::new(false);
    rig.origin.replan(
        rig.peers[1],
        LaneCosts { emulated: true, eager: Eager { write: 8192, read: 8192 } },
    );
    let path = |rank| rig.target(rank).spec().plan.path(&plan::Demand::block(Verb::Put, 8));
    assert_eq!([0, 1].map(path), [Path::Rdma, Path::ActiveMessage]);
}
