//! Gathers, scatters, reductions and scans, against what each rank can work out alone.

use farside::{Comm, Datatype, ErrorClass, Op, Primitive, View};
use num_complex::Complex64;

use crate::{in_jobs, refused};

/// What `from` has for `to`. Some are empty, and one is too long to be sent before its receive.
fn block(from: u32, to: u32) -> Vec<u32> {
    let len = if (from, to) == (1, 0) { 200_000 } else { (from + 2 * to) % 3 };
    (0..len).map(|index| index * 100 + from * 10 + to).collect()
}

fn for_each_rank<T>(comm: &Comm, make: impl Fn(u32) -> T) -> Vec<T> {
    (0..comm.size()).map(make).collect()
}

#[test]
fn equal_blocks_reach_their_ranks_in_order() {
    in_jobs(|world| {
        let (rank, pair) = (world.rank(), |from: u32, to: u32| [from, to]);
        for root in 0..world.size() {
            let expected =
                (rank == root).then(|| for_each_rank(world, |from| pair(from, root)).concat());
            assert_eq!(world.gather(&pair(rank, root), root)?, expected);

            let all = if rank == root {
                for_each_rank(world, |to| pair(root, to)).concat()
            } else {
                vec![]
            };
            let (mut mine, spaced) =
                ([9; 3], Datatype::vector(2, 1, 2, &Primitive::U32.into())?.commit());
            world.scatter(&all, View::new(&mut mine, 1, &spaced), root)?;
            assert_eq!(mine, [root, 9, rank]);
        }
        let received = world.alltoall(&for_each_rank(world, |to| pair(rank, to)).concat())?;
        assert_eq!(received, for_each_rank(world, |from| pair(from, rank)).concat());
        assert_eq!(world.alltoall::<u8>(&[])?, [0; 0]);
        Ok(())
    });
}

#[test]
fn blocks_of_any_length_reach_their_ranks() {
    in_jobs(|world| {
        let rank = world.rank();
        let (mine, to) = (for_each_rank(world, |to| block(rank, to)), |to| {
            for_each_rank(world, |from| block(from, to))
        });
        assert!(world.alltoallv(&mine)? == to(rank));
        assert!(world.allgatherv(&mine[0])? == to(0));
        for root in 0..world.size() {
            assert!(world.gatherv(&mine[root as usize], root)? == (rank == root).then(|| to(root)));
            assert!(
                world.scatterv(if rank == root { &mine[..] } else { &[] }, root)?
                    == block(root, rank)
            );
        }
        Ok(())
    });
}

#[test]
fn single_values_and_complex_numbers_are_reduced_and_scanned() {
    in_jobs(|world| {
        let (rank, size) = (world.rank(), world.size());
        let term = |rank: u32| Complex64::new(rank.into(), 1.0);
        let mut product = term(rank);
        world.allreduce(&mut product, Op::Prod)?;
        assert_eq!(product, (0..size).map(term).product());

        for (root, len) in (0..size).zip([1, 40_000].into_iter().cycle()) {
            let mut sums = vec![term(rank); len];
            world.reduce(&mut sums, Op::Sum, root)?;
            assert!(
                sums == vec![
                    if rank == root { (0..size).map(term).sum() } else { term(rank) };
                    len
                ]
            );
        }

        let [mut up_to, mut below] = [rank + 1; 2];
        world.scan(&mut up_to, Op::Sum)?;
        world.exclusive_scan(&mut below, Op::Sum)?;
        assert_eq!([up_to, below], [(1..=rank + 1).sum::<u32>(), (1..=rank).sum()]);
        Ok(())
    });
}

#[test]
fn a_closure_is_applied_in_rank_order_and_may_borrow() {
    in_jobs(|world| {
        let (rank, size, base) = (world.rank(), world.size(), Box::new(10_u64));
        // A number and its digits.
        let append = |[a, m]: [u64; 2], [b, n]: [u64; 2]| [a * base.pow(n as u32) + b, m + n];
        let digits = |ranks: u32| (1..=ranks).map(|it| [it.into(), 1]).fold([0, 0], append);
        for len in [0, 1, 30_000] {
            let [mut all, mut at_root, mut up_to, mut below] =
                [(); 4].map(|()| vec![[u64::from(rank) + 1, 1]; len]);
            world.allreduce_with(&mut all, append)?;
            world.reduce_with(&mut at_root, append, size - 1)?;
            world.scan_with(&mut up_to, append)?;
            world.exclusive_scan_with(&mut below, append)?;
            assert!(all == vec![digits(size); len] && (rank < size - 1 || at_root == all));
            assert!(up_to == vec![digits(rank + 1); len] && below == vec![digits(rank); len]);
        }
        Ok(())
    });
}

#[test]
fn a_collective_that_cannot_work_is_refused_and_changes_nothing() {
    in_jobs(|world| {
        let (size, mut values) = (world.size() as usize, [1_u32, 2, 3]);
        assert_eq!(refused(world.alltoallv(&vec![[0_u8]; size + 1])), ErrorClass::Count);
        assert_eq!(refused(world.gather(&values, size as u32)), ErrorClass::Root);
        assert_eq!(refused(world.scatterv(&[values], size as u32)), ErrorClass::Root);
        assert_eq!(refused(world.allreduce(&mut Complex64::ONE.clone(), Op::Max)), ErrorClass::Op);
        for text in ["vector(2, 1, 2, u32)", "contiguous(3, u16)"] {
            let layout = text.parse::<Datatype>()?.commit();
            let sum = world.allreduce_with(View::new(&mut values, 1, &layout), |a, b| a + b);
            assert_eq!(refused(sum), ErrorClass::Type);
        }
        let mut refusals = [u8::from(size == 1)];
        world.allreduce_with(&mut refusals, |_, _| world.barrier().is_err().into())?;
        assert_eq!(refusals, [1]);
        if size > 1 {
            assert_eq!(refused(world.alltoall(&vec![0_u8; size + 1])), ErrorClass::Count);
        } else {
            assert_eq!(refused(world.scatter(&[7; 4], &mut values, 0)), ErrorClass::Count);
        }
        assert_eq!(values, [1, 2, 3]);
        Ok(world.barrier()?)
    });
}
