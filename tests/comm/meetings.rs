//! Blocking collectives in shared memory: in any sequence, after mistakes, and on communicators that come and go.

use std::time::{Duration, Instant};

use farside::raw::{Buffer, Comm, Reduction, Simulation};
use farside::{ErrorClass, Layout, Op, Primitive};

use crate::forms::Calls;
use crate::{Array, GAP, numbers};

const SUM: Reduction = Reduction::Predefined(Op::Sum);

fn on_hosts<T: Send>(hosts: &[u32], test: impl Fn(&Comm) -> T + Sync) -> Vec<T> {
    let hosts = (0..).zip(hosts).flat_map(|(host, &ranks)| (0..ranks).map(move |_| host));
    Simulation::new(hosts.collect()).run(|runtime, _| test(&Comm::world(&runtime)))
}

fn sums(size: u32, len: usize) -> Vec<u64> {
    let first = 1_000_003 * u64::from(size * (size + 1) / 2);
    (0..len as u64).map(|index| first + 7 * index * u64::from(size)).collect()
}

/// Plays the collective that `rng` draws, which is the same on all ranks, and checks its result.
fn play(comm: &Comm, rng: &mut fastrand::Rng) {
    let (rank, size) = (comm.rank(), comm.size());
    let (root, len) = (rng.u32(..size), rng.usize(..20_000) >> rng.u8(..15));
    let (in_place, stride) = (rng.bool(), 1 + (rng.u32(..) + rank) as usize % 2);
    let (mine, each) = (Array::new(&numbers(rank, len), stride), len / size as usize);
    let result = Array::blank(len, stride);
    // SAFETY: the arrays outlive the calls, and hold all their blocks.
    unsafe {
        match rng.u8(..10) {
            0 => comm.barrier().unwrap(),
            1 => {
                comm.broadcast(mine.whole(), root).unwrap();
                assert!(mine.values() == numbers(root, len));
            }
            2 => {
                let result = if in_place { &mine } else { &result };
                comm.allreduce(Some(mine.base), result.whole(), &SUM).unwrap();
                assert!(result.values() == sums(size, len));
            }
            3 => {
                comm.reduce(mine.whole(), result.base, &SUM, root).unwrap();
                assert!(
                    result.values() == if rank == root { sums(size, len) } else { vec![GAP; len] }
                );
            }
            4 => {
                comm.allgather(Some(mine.part(0, each)), result.part(0, each)).unwrap();
                let expected = Vec::from_iter((0..size).flat_map(|rank| numbers(rank, each)));
                assert!(result.values()[..expected.len()] == expected);
            }
            5 => {
                let own = (rank != root || !in_place).then(|| result.part(0, each));
                comm.scatter((rank == root).then(|| mine.part(0, each)), own, root).unwrap();
                let expected =
                    own.map(|_| numbers(root, len)[rank as usize * each..][..each].to_vec());
                assert!(result.values()[..each] == expected.unwrap_or(vec![GAP; each]));
            }
            6 => {
                comm.gather(
                    Some(mine.part(0, each)),
                    (rank == root).then(|| result.part(0, each)),
                    root,
                )
                .unwrap();
                let expected = Vec::from_iter((0..size).flat_map(|rank| numbers(rank, each)));
                assert!(rank != root || result.values()[..expected.len()] == expected);
            }
            kind @ (7 | 8) => {
                let mut ends = Vec::from_iter((0..=size).map(|_| rng.usize(..=len)));
                ends.sort_unstable();
                let blocks =
                    Vec::from_iter(ends.windows(2).map(|it| result.part(it[0], it[1] - it[0])));
                let own = Some(mine.part(0, blocks[rank as usize].count));
                if kind == 7 {
                    comm.gatherv(own, &blocks, root)
                } else {
                    comm.allgatherv(own, &blocks)
                }
                .unwrap();
                let mut expected = vec![GAP; ends[0]];
                expected.extend(
                    (0..).zip(&blocks).flat_map(|(rank, block)| numbers(rank, block.count)),
                );
                expected.resize(len, GAP);
                assert!(result.values() == expected || (kind == 7 && rank != root));
            }
            _ => {
                let result = if in_place { &mine } else { &result };
                comm.alltoall((!in_place).then(|| mine.part(0, each)), result.part(0, each))
                    .unwrap();
                let block = |from| numbers(from, len)[rank as usize * each..][..each].to_vec();
                let expected = Vec::from_iter((0..size).flat_map(block));
                assert!(result.values()[..expected.len()] == expected);
            }
        }
    }
}

#[test]
fn any_sequence_of_collectives_gives_the_right_results() {
    for (seed, hosts) in (0..).zip([&[2][..], &[3], &[8], &[9], &[19], &[10, 1, 3]]) {
        on_hosts(hosts, |comm| {
            let rng = &mut fastrand::Rng::with_seed(seed);
            (0..1000 / comm.size()).for_each(|_| play(comm, rng));
        });
    }
}

#[test]
fn a_host_of_over_128_ranks_has_wider_groups() {
    on_hosts(&[131], |comm| {
        for len in [1, 700] {
            let mut values = numbers(comm.rank(), len);
            comm.allreduce_pod(&mut values, Op::Sum).unwrap();
            assert_eq!(values, sums(131, len));
        }
    });
}

#[test]
fn elements_that_do_not_divide_a_cache_line_are_reduced_whole() {
    #[repr(C)]
    #[derive(Clone, Copy, Debug, PartialEq)]
    struct Pair(f64, i32);
    on_hosts(&[3], |comm| {
        let value = |rank: u32, index: u32| f64::from((rank + index) % 3);
        let rank = comm.rank();
        let mut pairs = Vec::from_iter((0..12_001).map(|at| Pair(value(rank, at), rank as i32)));
        let layout = Layout::of(Primitive::DoubleInt);
        let buffer = Buffer::new(pairs.as_mut_ptr().cast(), pairs.len(), layout);
        // SAFETY: the pairs have that layout, and outlive the call.
        unsafe { comm.allreduce(None, buffer, &Reduction::Predefined(Op::MaxLoc)) }.unwrap();
        assert!(pairs.into_iter().eq((0..12_001).map(|at| Pair(2.0, 2 - at % 3))));
    });
}

#[test]
fn ranks_that_disagree_on_a_length_get_errors_and_go_on() {
    // On either side of a cell, of a whole reduction and of a slot.
    let lengths = [(1, 2), (1, 100), (3, 5000), (5000, 3), (9000, 20_000)];
    for (size, odd) in [(2, 1), (5, 0), (19, 0), (19, 8), (19, 13)] {
        on_hosts(&[size], |comm| {
            let rng = &mut fastrand::Rng::with_seed(0);
            for (usual, other) in lengths {
                let len = |rank| if rank == odd { other } else { usual };
                let mut values = numbers(0, len(comm.rank()));
                let failed = |outcome: farside::Result<()>| outcome.map_err(|it| it.class()).err();
                assert_eq!(
                    failed(comm.allreduce_pod(&mut values, Op::Sum)),
                    Some(ErrorClass::Truncate)
                );
                assert_eq!(
                    failed(comm.allgather_pod(&values).map(drop)),
                    Some(ErrorClass::Truncate)
                );
                let expected = (values.len() != len(0)).then_some(ErrorClass::Truncate);
                assert_eq!(failed(comm.broadcast_pod(&mut values, 0)), expected);
                let (all, own) =
                    (Array::blank(size as usize * values.len(), 1), Array::blank(values.len(), 1));
                let (first, is_root) = (all.part(0, values.len()), comm.rank() == 0);
                let blocks = Vec::from_iter(
                    (0..size as usize).map(|at| all.part(at * values.len(), values.len())),
                );
                // SAFETY: the arrays outlive the calls, and hold all their blocks.
                unsafe {
                    assert_eq!(
                        failed(comm.scatter(is_root.then_some(first), Some(own.whole()), 0)),
                        expected
                    );
                    assert_eq!(
                        failed(comm.gather(Some(own.whole()), is_root.then_some(first), 0)),
                        is_root.then_some(ErrorClass::Truncate)
                    );
                    assert_eq!(failed(comm.allgatherv(None, &blocks)), Some(ErrorClass::Truncate));
                }
                play(comm, rng);
            }
        });
    }
}

/// Rank 8 reduces in shares, and so posts without waiting for rank 9 of its group.
#[test]
fn a_disagreement_lets_no_rank_overwrite_a_post_that_is_still_unread() {
    on_hosts(&[19], |comm| {
        let broadcast = |value: u64| {
            let mut values = [if comm.rank() == 0 { value } else { 0 }];
            comm.broadcast_pod(&mut values, 0).unwrap();
            assert_eq!(values, [value]);
        };
        comm.barrier().unwrap();
        if comm.rank() == 9 {
            std::thread::sleep(Duration::from_millis(200));
        }
        broadcast(1);
        let mut values = numbers(0, if comm.rank() == 8 { 5000 } else { 3 });
        let error = comm.allreduce_pod(&mut values, Op::Sum).unwrap_err();
        assert_eq!(error.class(), ErrorClass::Truncate);
        (2..6).for_each(broadcast);
    });
}

#[test]
fn a_board_outlasts_its_maker_until_the_slowest_has_read_it() {
    on_hosts(&[3], |world| {
        for round in 0..30 {
            let comm = world.dup().unwrap();
            comm.barrier().unwrap();
            if world.rank() == 2 {
                std::thread::sleep(Duration::from_millis(2));
            }
            let mut values = numbers(round + world.rank(), 500);
            comm.broadcast_pod(&mut values, 0).unwrap();
            assert_eq!(values, numbers(round, 500));
        }
    });
}

/// A sleep that nobody ends has grown to 128 ticks by then, and would last half of that in the mean.
#[test]
fn a_rank_that_sleeps_in_a_collective_is_woken_by_the_one_that_it_waits_for() {
    let times = on_hosts(&[2], |comm| {
        [(); 5].map(|()| {
            comm.barrier().unwrap();
            if comm.rank() == 0 {
                std::thread::sleep(Duration::from_millis(265));
            }
            comm.broadcast_pod(&mut [0_u8], 0).unwrap();
            Instant::now()
        })
    });
    let delays =
        times[0].into_iter().zip(times[1]).map(|(sent, got)| got.saturating_duration_since(sent));
    assert!(delays.min().unwrap() < Duration::from_millis(50));
}
