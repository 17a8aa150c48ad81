//! Collectives on intercommunicators, whose sides differ in size.

use farside::raw::collective::{Broadcast, Gather, Reduce, Root, Scatter};
use farside::raw::{Comm, Reduction};
use farside::{ErrorClass, Op};

use crate::forms::{Calls, complete, equal, held, listed, terms};
use crate::{Array, GAP, at_every_size, numbers};

const SUM: Reduction = Reduction::Predefined(Op::Sum);

fn side_of(world_rank: u32) -> u32 {
    (world_rank % 3 == 1).into()
}

/// Runs `test` on an intercommunicator, with the world ranks of its other side.
fn between_sides(test: impl Fn(&Comm, &[u32]) + Sync) {
    at_every_size(|world| {
        if world.size() > 1 {
            let side = side_of(world.rank());
            let own = world.split(Some(side), 0).unwrap().unwrap();
            let inter = own.create_inter(0, Some((world, 1 - side)), 0).unwrap();
            test(&inter, &Vec::from_iter(inter.peers().iter()));
        }
    });
}

fn sum_over(ranks: &[u32], len: usize) -> Vec<u64> {
    let add =
        |sum: Vec<u64>, &rank| sum.iter().zip(numbers(rank, len)).map(|(a, b)| a + b).collect();
    ranks.iter().fold(vec![0; len], add)
}

#[test]
fn a_root_gives_to_the_other_side_and_takes_from_it() {
    between_sides(|comm, others| {
        let me = comm.runtime().rank();
        for (side, len, is_listed) in [(0, 2, false), (1, 900, false), (0, 3, true), (1, 1, true)] {
            let last = others.len() - 1;
            let root = match (side_of(me) == side, comm.rank() + 1 == comm.size()) {
                (true, true) => Root::Here,
                (true, false) => Root::Beside,
                (false, _) => Root::Rank(last as u32),
            };
            let [mine, spread] = [(); 2].map(|()| Array::new(&numbers(me, len), 2));
            let [back, sum] = [(); 2].map(|()| Array::blank(len, 2));
            let all = Array::blank(len * others.len(), 3);
            let blocks = Vec::from_iter((0..=last).map(|rank| all.part(rank * len, len)));
            // SAFETY: the arrays outlive the calls, and hold all their blocks.
            unsafe {
                let parts =
                    || if is_listed { listed(&blocks) } else { equal(comm, Some(blocks[0])) };
                complete(comm, Broadcast { buffer: held(spread.whole()), root }).unwrap();
                complete(comm, Gather { mine: Some(held(mine.whole())), all: parts(), root })
                    .unwrap();
                complete(comm, Scatter { all: parts(), mine: Some(held(back.whole())), root })
                    .unwrap();
                let terms = terms(Some(mine.base), sum.whole(), &SUM).unwrap();
                complete(comm, Reduce { terms, root }).unwrap();
            }
            let blank = || vec![GAP; len];
            let expected = match root {
                Root::Here => [numbers(me, len), blank(), sum_over(others, len)],
                Root::Beside => [numbers(me, len), blank(), blank()],
                Root::Rank(_) => [numbers(others[last], len), numbers(me, len), blank()],
            };
            assert_eq!([spread.values(), back.values(), sum.values()], expected);
            let block = |&rank| if root == Root::Here { numbers(rank, len) } else { blank() };
            assert_eq!(all.values(), Vec::from_iter(others.iter().flat_map(block)));
        }
    });
}

#[test]
fn each_side_gets_the_blocks_of_the_other() {
    between_sides(|comm, others| {
        let me = comm.runtime().rank();
        let joined = |block: &dyn Fn(u32) -> Vec<u64>| {
            Vec::from_iter(others.iter().flat_map(|&it| block(it)))
        };
        let (ours, theirs) = (2 + side_of(me) as usize, 3 - side_of(me) as usize);
        let (mine, sent) =
            (Array::new(&numbers(me, ours), 1), joined(&|to| numbers(100 * me + to, ours)));
        let sent = Array::new(&sent, 2);
        let [gathered, listed, turned] =
            [1, 2, 3].map(|stride| Array::blank(theirs * others.len(), stride));
        let blocks =
            Vec::from_iter((0..others.len()).map(|rank| listed.part(rank * theirs, theirs)));
        // SAFETY: the arrays outlive the calls, and hold all their blocks.
        unsafe {
            comm.allgather(Some(mine.whole()), gathered.part(0, theirs)).unwrap();
            comm.allgatherv(Some(mine.whole()), &blocks).unwrap();
            comm.alltoall(Some(sent.part(0, ours)), turned.part(0, theirs)).unwrap();
            let in_place = comm.allgatherv(None, &blocks).unwrap_err();
            assert_eq!(in_place.class(), ErrorClass::Buffer);
        }
        assert_eq!(gathered.values(), joined(&|from| numbers(from, theirs)));
        assert_eq!(listed.values(), gathered.values());
        assert_eq!(turned.values(), joined(&|from| numbers(100 * from + me, theirs)));
    });
}

#[test]
fn each_side_gets_the_reduction_over_the_other() {
    between_sides(|comm, others| {
        let len = 1001;
        let mine = Array::new(&numbers(comm.runtime().rank(), len), 2);
        let start = |rank: u32| len * rank as usize / comm.size() as usize;
        let part = |rank| start(rank)..start(rank + 1);
        let (sum, share) = (Array::blank(len, 2), Array::blank(part(comm.rank()).len(), 2));
        // SAFETY: the arrays outlive the calls.
        unsafe {
            comm.allreduce(Some(mine.base), sum.whole(), &SUM).unwrap();
            comm.reduce_scatter(mine.whole(), part, share.base, &SUM).unwrap();
            let scan = comm.scan(Some(mine.base), sum.whole(), &SUM, true).unwrap_err();
            assert_eq!(scan.class(), ErrorClass::Communicator);
        }
        assert_eq!(sum.values(), sum_over(others, len));
        assert_eq!(share.values(), sum.values()[part(comm.rank())]);
    });
}

#[test]
fn an_intercommunicator_is_split_where_both_sides_have_members() {
    between_sides(|comm, others| {
        let (me, own) = (comm.runtime().rank(), Vec::from_iter(comm.group().iter()));
        let expect = |made: Option<Comm>, joins: &dyn Fn(&&u32) -> bool| {
            let [own, others] =
                [&own, others].map(|it| Vec::from_iter(it.iter().rev().filter(joins).copied()));
            assert_eq!(made.is_some(), own.contains(&me) && !others.is_empty());
            let Some(made) = made else { return };
            assert!(made.group().iter().eq(own) && made.peers().iter().eq(others.iter().copied()));
            let (copy, request) = made.start_dup().unwrap();
            made.runtime().wait(&"a duplicate", &request).unwrap();
            let [mine, sum] = [(); 2].map(|()| Array::new(&numbers(me, 1), 1));
            // SAFETY: the arrays outlive the call.
            unsafe { copy.allreduce(Some(mine.base), sum.whole(), &SUM) }.unwrap();
            assert_eq!(sum.values(), sum_over(&others, 1));
        };
        let (colour, key) = (|rank: u32| (rank != 3).then_some(rank / 4 % 2), -(me as i32));
        expect(comm.split(colour(me), key).unwrap(), &|&&it| it != 3 && colour(it) == colour(me));
        expect(comm.split_shared(true, key).unwrap(), &|it| {
            comm.runtime().neighbours().contains(it)
        });
        let late = Vec::from_iter((0..comm.size()).rev().filter(|&rank| own[rank as usize] > 0));
        expect(comm.create(&comm.group().include(&late).unwrap()).unwrap(), &|&&it| it > 0);
    });
}
