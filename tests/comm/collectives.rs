//! Collectives that move data. Neighbouring ranks use different layouts for the same data.

use std::sync::atomic::{AtomicU32, Ordering};

use farside::ErrorClass;
use farside::raw::collective::Barrier;
use farside::raw::{Buffer, Comm, Simulation};

use crate::forms::Calls;
use crate::{Array, GAP, SIZES, at_every_size, numbers, roots};

fn stride(comm: &Comm) -> usize {
    1 + comm.rank() as usize % 2
}

/// Blocks of these lengths from the array's start, with one unused element after each.
fn spaced(array: &Array, lens: impl Iterator<Item = usize>) -> Vec<Buffer<'_>> {
    let mut next = 0;
    lens.map(|len| {
        next += len + 1;
        array.part(next - len - 1, len)
    })
    .collect()
}

fn joined_with_gaps(blocks: impl Iterator<Item = Vec<u64>>) -> Vec<u64> {
    blocks.flat_map(|block| block.into_iter().chain([GAP])).collect()
}

#[test]
fn no_rank_leaves_a_barrier_before_all_have_entered() {
    for (size, each) in SIZES.into_iter().flat_map(|size| [(size, 1), (size, 3), (size, size)]) {
        let entered = AtomicU32::new(0);
        Simulation::new((0..size).map(|rank| rank / each).collect()).run(|runtime, _| {
            let comm = Comm::world(&runtime);
            for round in 1..=10 {
                entered.fetch_add(1, Ordering::SeqCst);
                if round % 2 == 0 {
                    comm.barrier().unwrap();
                } else {
                    runtime.wait(&"ibarrier", &comm.start(Barrier).unwrap()).unwrap();
                }
                assert!(entered.load(Ordering::SeqCst) >= round * size);
            }
        });
    }
}

#[test]
fn broadcast_reaches_every_rank_from_any_root() {
    at_every_size(|comm| {
        for (root, len) in roots(comm).into_iter().flat_map(|r| [(r, 0), (r, 3), (r, 9001)]) {
            let array = Array::new(&numbers(comm.rank(), len), stride(comm));
            // SAFETY: the array outlives the call.
            unsafe { comm.broadcast(array.whole(), root) }.unwrap();
            assert_eq!(array.values(), numbers(root, len));
        }
    });
}

#[test]
fn equal_blocks_are_gathered_and_scattered_in_rank_order() {
    at_every_size(|comm| {
        let (rank, size) = (comm.rank(), comm.size());
        for (root, (len, in_place)) in
            roots(comm).into_iter().zip([(2, true), (700, false), (1, false)])
        {
            let expected: Vec<u64> = (0..size).flat_map(|r| numbers(r, len)).collect();
            let only_mine = || {
                let mut values = vec![GAP; expected.len()];
                if in_place {
                    values[rank as usize * len..][..len].copy_from_slice(&numbers(rank, len));
                }
                Array::new(&values, stride(comm))
            };
            let (mine, back) = (Array::new(&numbers(rank, len), 3), Array::blank(len, 2));
            let (at_root, everywhere) = (only_mine(), only_mine());
            let first = (rank == root).then(|| at_root.part(0, len));
            let apart = !in_place || rank != root;
            // SAFETY: the arrays outlive the calls, and the large ones have a block for each rank.
            unsafe {
                comm.gather(apart.then(|| mine.whole()), first, root).unwrap();
                comm.scatter(first, apart.then(|| back.whole()), root).unwrap();
                comm.allgather((!in_place).then(|| mine.whole()), everywhere.part(0, len)).unwrap();
            }
            assert!(rank != root || at_root.values() == expected);
            assert!(!apart || back.values() == mine.values());
            assert_eq!(everywhere.values(), expected);
        }
    });
}

#[test]
fn unequal_blocks_are_gathered_and_scattered_in_place_or_not() {
    at_every_size(|comm| {
        let (rank, ranks) = (comm.rank(), 0..comm.size());
        let len = |rank: u32| (rank as usize + 1) % 4 * 5;
        let block = |rank| numbers(rank, len(rank));
        let expected = joined_with_gaps(ranks.clone().map(block));
        for (root, in_place) in roots(comm).into_iter().zip([false, true, false]) {
            let start = joined_with_gaps(ranks.clone().map(|r| match in_place && r == rank {
                true => block(r),
                false => vec![GAP; len(r)],
            }));
            let (mine, back) = (Array::new(&block(rank), 3), Array::blank(len(rank), 1));
            let (at_root, everywhere) = (Array::new(&start, 2), Array::new(&start, stride(comm)));
            let all = spaced(&at_root, ranks.clone().map(len).filter(|_| rank == root));
            let apart = !in_place || rank != root;
            // SAFETY: the arrays outlive the calls, and hold all their blocks.
            unsafe {
                comm.gatherv(apart.then(|| mine.whole()), &all, root).unwrap();
                comm.scatterv(&all, apart.then(|| back.whole()), root).unwrap();
                let all = spaced(&everywhere, ranks.clone().map(len));
                comm.allgatherv((!in_place).then(|| mine.whole()), &all).unwrap();
            }
            assert!(rank != root || at_root.values() == expected);
            assert!(!apart || back.values() == block(rank));
            assert_eq!(everywhere.values(), expected);
        }
    });
}

#[test]
fn alltoall_transposes_the_blocks() {
    at_every_size(|comm| {
        let (rank, ranks) = (comm.rank(), 0..comm.size());
        for (len, in_place) in [(0, false), (2, false), (2, true), (40, false), (40, true)] {
            let block = |from, to| numbers(100 * from + to, len);
            let sent: Vec<u64> = ranks.clone().flat_map(|to| block(rank, to)).collect();
            let send = Array::new(&sent, stride(comm));
            let blank = Array::blank(sent.len(), 2);
            let recv = if in_place { &send } else { &blank };
            // SAFETY: the arrays outlive the call, and have a block for each rank.
            unsafe { comm.alltoall((!in_place).then(|| send.part(0, len)), recv.part(0, len)) }
                .unwrap();
            let expected: Vec<u64> = ranks.clone().flat_map(|from| block(from, rank)).collect();
            assert_eq!(recv.values(), expected);
        }
    });
}

#[test]
fn alltoallv_moves_blocks_of_any_length_among_many_ranks() {
    Simulation::new((0..35).map(|rank| rank % 5).collect()).run(|runtime, _| {
        let comm = Comm::world(&runtime);
        let (rank, ranks) = (comm.rank(), 0..comm.size());
        let len = |from: u32, to: u32| (from + 2 * to) as usize % 3;
        let block = |from, to| numbers(100 * from + to, len(from, to));
        let expected = joined_with_gaps(ranks.clone().map(|from| block(from, rank)));
        let send = Array::new(&joined_with_gaps(ranks.clone().map(|to| block(rank, to))), 1);
        let recv = Array::blank(expected.len(), stride(&comm));
        let sent = spaced(&send, ranks.clone().map(|to| len(rank, to)));
        let received = spaced(&recv, ranks.map(|from| len(from, rank)));
        // SAFETY: the arrays outlive the call, and hold all their blocks.
        unsafe { comm.alltoallv(Some(&sent), &received) }.unwrap();
        assert_eq!(recv.values(), expected);
    });
}

#[test]
fn ranks_that_disagree_on_a_length_get_an_error() {
    let classes = Simulation::new(vec![0, 1]).run(|runtime, _| {
        let comm = Comm::world(&runtime);
        let gathered = comm.allgather_pod(&numbers(0, 1 + comm.rank() as usize));
        assert_eq!(comm.broadcast_pod(&mut [0u8], 2).unwrap_err().class(), ErrorClass::Root);
        gathered.unwrap_err().class()
    });
    assert_eq!(classes, [ErrorClass::Truncate; 2]);
}

/// The root finds the mistake, in its own block or in rank 1's, before rank 2 has sent anything.
#[test]
fn a_gatherv_with_a_wrong_length_leaves_no_message_for_the_next() {
    for odd in [0, 1] {
        Simulation::new(vec![0, 1, 2]).run(|runtime, _| {
            let (comm, all) = (Comm::world(&runtime), Array::blank(6, 1));
            let (rank, blocks) = (comm.rank(), [0, 2, 4].map(|start| all.part(start, 2)));
            let gather = |values: &[u64]| {
                let mine = Array::new(values, 1);
                // SAFETY: the arrays outlive the call, and hold all their blocks.
                unsafe { comm.gatherv(Some(mine.whole()), &blocks, 0) }.map_err(|it| it.class())
            };
            if rank == 2 {
                std::thread::sleep(std::time::Duration::from_millis(50));
            }
            let outcome = gather(&vec![99; if rank == odd { 3 } else { 2 }]);
            assert_eq!(outcome, if rank == 0 { Err(ErrorClass::Truncate) } else { Ok(()) });
            gather(&[rank.into(); 2]).unwrap();
            assert!(rank > 0 || all.values() == [0, 0, 1, 1, 2, 2]);
        });
    }
}

#[test]
fn a_scatterv_serves_the_others_if_the_roots_own_length_is_wrong() {
    let outcomes = Simulation::new(vec![0, 1]).run(|runtime, _| {
        let (comm, all) = (Comm::world(&runtime), Array::new(&[5, 6, 7], 1));
        let (mine, blocks) = (Array::blank(1, 1), [all.part(0, 2), all.part(2, 1)]);
        // SAFETY: the arrays outlive the call, and hold all their blocks.
        let outcome = unsafe { comm.scatterv(&blocks, Some(mine.whole()), 0) };
        outcome.map(|()| mine.values()).map_err(|error| error.class())
    });
    assert_eq!(outcomes, [Err(ErrorClass::Truncate), Ok(vec![7])]);
}
