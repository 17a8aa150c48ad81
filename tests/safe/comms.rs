//! Communicators, collectives and messages.

use farside::{Datatype, ErrorClass, Op, Primitive, View};

use crate::{in_jobs, refused, ring};

#[test]
fn collectives_work_on_every_derived_communicator() {
    in_jobs(|world| {
        let rank = world.rank();
        let evens: Vec<u32> = (0..world.size()).step_by(2).collect();
        let created = world.create(&world.group().include(&evens)?)?;
        assert_eq!(created.is_some(), evens.contains(&rank));
        let halves = world.split(rank % 2, -(rank as i32))?;
        assert!(halves.group().iter().eq((0..world.size()).rev().filter(|r| r % 2 == rank % 2)));

        for comm in [world.dup()?, halves, world.split_shared()?].into_iter().chain(created) {
            let members: Vec<u32> = comm.group().iter().collect();
            assert_eq!(comm.allgather(&[rank])?, members);
            let (mut sum, mut last) = ([rank], vec![rank]);
            comm.allreduce(&mut sum, Op::Sum)?;
            comm.broadcast(&mut last, comm.size() - 1)?;
            assert_eq!((sum[0], last.last()), (members.iter().sum(), members.last()));
        }
        Ok(())
    });
}

#[test]
fn a_view_lets_pairs_be_reduced() {
    in_jobs(|world| {
        let pair = Datatype::of(Primitive::TwoInt).commit();
        let mut best = [[-(world.rank() as i32), world.rank() as i32]];
        world.allreduce(View::new(&mut best, 1, &pair), Op::MinLoc)?;
        let last = world.size() as i32 - 1;
        assert_eq!(best, [[-last, last]]);
        Ok(())
    });
}

#[test]
fn messages_go_from_one_layout_to_another() {
    in_jobs(|world| {
        let (previous, next) = ring(world);
        let every = |step| Datatype::vector(2, 1, step, &Datatype::of(Primitive::U32));
        let (second, third) = (every(2)?.commit(), every(3)?.commit());
        let (sent, mut received) = ([world.rank(), 0, 9], [7; 4]);
        let (data, into) = (View::new(&sent, 1, &second), View::new(&mut received, 1, &third));
        let message = world.send_recv(data, next, into, None, 5)?;
        assert_eq!((message.source, message.tag, message.bytes), (previous, 5, 8));
        assert_eq!(received, [previous, 7, 7, 9]);
        Ok(())
    });
}

#[test]
fn a_probe_gives_the_length_to_receive() {
    in_jobs(|world| {
        if world.rank() > 0 {
            return Ok(world.send(&vec![world.rank(); world.rank() as usize], 0, 1)?);
        }
        for _ in 1..world.size() {
            let message = world.probe(None, Some(1))?;
            let mut data = vec![0u32; message.bytes / 4];
            assert_eq!(world.recv(&mut data, Some(message.source), None)?, message);
            assert_eq!(data, vec![message.source; message.source as usize]);
        }
        assert_eq!(world.try_probe(None, None)?, None);
        Ok(())
    });
}

#[test]
fn a_refused_send_leaves_no_receive_behind() {
    in_jobs(|world| {
        let (rank, mut stale, mut fresh) = (world.rank(), [0], [0]);
        let nowhere = world.send_recv(&[1], world.size(), &mut stale, Some(rank), 0);
        assert_eq!(refused(nowhere), ErrorClass::Rank);
        world.send_recv(&[2], rank, &mut fresh, Some(rank), 0)?;
        assert_eq!((stale, fresh), ([0], [2]));
        Ok(())
    });
}
