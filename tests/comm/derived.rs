//! Communicators that are made from others, and messages on them.

use farside::raw::{Comm, Likeness, SendMode};
use farside::{ErrorClass, Group, Op};

use crate::{Array, at_every_size};

/// Checks that `comm` is of these world ranks in this order, by its group and by using it.
fn assert_members(comm: &Comm, expected: impl Iterator<Item = u32>) {
    let expected: Vec<u32> = expected.collect();
    assert_eq!(comm.group().iter().collect::<Vec<_>>(), expected);
    assert_eq!(comm.allgather_pod(&[comm.runtime().rank()]).unwrap(), expected);

    let here = |world_rank: &u32| comm.runtime().neighbours().contains(world_rank);
    let neighbours: Vec<u32> = (0..comm.size()).filter(|&r| here(&expected[r as usize])).collect();
    assert_eq!(comm.neighbours(), neighbours);
    assert_eq!(comm.allgather_neighbours(comm.rank()).unwrap(), neighbours);
}

#[test]
fn split_orders_by_key_and_then_by_rank() {
    at_every_size(|world| {
        let colour = |rank: u32| (rank % 4 != 3).then_some(rank % 2);
        let key = |rank: u32| -(rank as i32 / 4);
        let part = world.split(colour(world.rank()), key(world.rank())).unwrap();
        assert_eq!(part.is_some(), colour(world.rank()).is_some());
        if let Some(part) = part {
            let mut members: Vec<u32> = (0..world.size()).collect();
            members.retain(|&rank| colour(rank) == colour(world.rank()));
            members.sort_by_key(|&rank| (key(rank), rank));
            assert_members(&part, members.iter().copied());
            assert_members(&part.dup().unwrap(), members.into_iter());
        }
    });
}

#[test]
fn split_shared_keeps_the_ranks_of_one_host() {
    at_every_size(|world| {
        let rank = world.rank();
        let host = world.split_shared(rank != 1, -(rank as i32)).unwrap();
        assert_eq!(host.is_none(), rank == 1);
        if let Some(host) = host {
            assert_members(
                &host,
                world.runtime().neighbours().iter().rev().copied().filter(|&r| r != 1),
            );
        }
    });
}

#[test]
fn create_makes_a_communicator_for_members_only() {
    at_every_size(|world| {
        let evens: Vec<u32> = (0..world.size()).step_by(2).rev().collect();
        let group = world.group().include(&evens).unwrap();
        let made = world.create(&group).unwrap();
        assert_eq!(made.is_some(), evens.contains(&world.rank()));
        if let Some(made) = made {
            assert_members(&made, evens.iter().copied());
            assert_members(&world.create_group(&group, 7).unwrap().unwrap(), evens.into_iter());
        }
        assert!(world.create(&Group::empty()).unwrap().is_none());
        if world.size() > 1 {
            let refused = Comm::solo(world.runtime()).create(world.group());
            assert_eq!(refused.unwrap_err().class(), ErrorClass::Group);
        }
    });
}

#[test]
fn compare_tells_context_from_order_from_members() {
    at_every_size(|world| {
        assert_eq!(world.compare(&world.clone()), Likeness::Identical);
        assert_eq!(world.compare(&world.dup().unwrap()), Likeness::Congruent);
        if world.size() > 1 {
            let reversed = world.split(Some(0), -(world.rank() as i32)).unwrap().unwrap();
            assert_eq!(world.compare(&reversed), Likeness::Similar);
            assert_eq!(world.compare(&Comm::solo(world.runtime())), Likeness::Unequal);
        }
    });
}

/// Sends `value` to rank `to`, and returns the first message to come, with its source and tag.
fn pass(comm: &Comm, value: u64, to: u32, tag: i32) -> (u64, u32, i32) {
    let (sent, received) = (Array::new(&[value], 1), Array::blank(1, 2));
    // SAFETY: both requests are waited for before the arrays are dropped.
    let (sending, probed, receiving) = unsafe {
        (
            comm.send(sent.whole(), to, tag, SendMode::Synchronous).unwrap(),
            comm.probe(None, None).unwrap(),
            comm.recv(received.whole(), None, None).unwrap(),
        )
    };
    let status = comm.runtime().wait(&"a receive", &receiving).unwrap();
    comm.runtime().wait(&"a send", &sending).unwrap();
    assert_eq!((probed.source, probed.bytes), (status.source, 8));
    (received.values()[0], status.source, status.tag)
}

#[test]
fn messages_use_their_communicators_ranks() {
    at_every_size(|world| {
        let reversed = world.split(Some(0), -(world.rank() as i32)).unwrap().unwrap();
        let (rank, size) = (reversed.rank(), reversed.size());
        let from = (rank + size - 1) % size;
        let got = pass(&reversed, world.rank().into(), (rank + 1) % size, 9);
        assert_eq!(got, ((size - 1 - from).into(), from, 9));

        assert_eq!(world.try_probe(Some(size), None).err().unwrap().class(), ErrorClass::Rank);
        assert_eq!(world.try_probe(None, Some(-1)).err().unwrap().class(), ErrorClass::Tag);
    });
}

#[test]
fn an_intercommunicator_joins_two_groups_and_merges() {
    at_every_size(|world| {
        if world.size() == 1 {
            return assert_eq!(world.merge(true).unwrap_err().class(), ErrorClass::Communicator);
        }
        let side = world.rank() % 2;
        let ranks_on = |side: u32| (side..world.size()).step_by(2);
        let local = world.split(Some(side), 0).unwrap().unwrap();
        let (leader, their_leader) = (local.size() - 1, ranks_on(1 - side).next_back().unwrap());
        let bridge = (local.rank() == leader).then_some((world, their_leader));
        let inter = local.create_inter(leader, bridge, 3).unwrap().dup().unwrap();
        assert!(inter.remote_group().unwrap().iter().eq(ranks_on(1 - side)));

        inter.barrier().unwrap();
        if inter.rank() < inter.peers().len() {
            let got = pass(&inter, world.rank().into(), inter.rank(), 1);
            assert_eq!(got, ((world.rank() ^ 1).into(), inter.rank(), 1));
        }
        let refused = inter.allreduce_pod(&mut [1], Op::Sum).unwrap_err();
        assert_eq!(refused.class(), ErrorClass::Buffer);

        assert_members(&inter.merge(side == 0).unwrap(), ranks_on(1).chain(ranks_on(0)));
        assert_members(&inter.merge(true).unwrap(), ranks_on(0).chain(ranks_on(1)));
    });
}
