//! Reductions, with a predefined operation and with one that does not commute.

use std::ops::Range;
use std::sync::Arc;

use farside::raw::collective::{Allreduce, Broadcast, Root};
use farside::raw::{Comm, Reduction, Simulation};
use farside::{ErrorClass, Op};

use crate::forms::{Calls, held, terms};
use crate::{Array, GAP, at_every_size, numbers, roots};

const STRIDE: usize = 2;

/// Composes two maps `x -> a * x + b`, each packed as `(a - 3) << 32 | b`.
fn compose(left: u64, right: u64) -> u64 {
    let unpack = |map: u64| (((map >> 32) as u32).wrapping_add(3), map as u32);
    let ((a, b), (c, d)) = (unpack(left), unpack(right));
    u64::from(a.wrapping_mul(c).wrapping_sub(3)) << 32
        | u64::from(a.wrapping_mul(d).wrapping_add(b))
}

/// An operation as Farside takes it, and as a plain function.
struct Case {
    op: Reduction,
    plain: fn(u64, u64) -> u64,
    len: usize,
}

impl Case {
    fn all() -> impl Iterator<Item = Self> {
        Self::of_lengths([0, 3, 2053])
    }

    fn of_lengths(lengths: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Self> {
        let composition = Reduction::User(Arc::new(|left, right, count| {
            let (left, right) = (left.cast::<u64>(), right.cast::<u64>());
            for i in (0..count).map(|i| STRIDE * i + STRIDE - 1) {
                // SAFETY: both buffers hold `count` aligned slots.
                unsafe { *right.add(i) = compose(*left.add(i), *right.add(i)) };
            }
        }));
        lengths.into_iter().flat_map(move |len| {
            let case = |op, plain| Self { op, plain, len };
            [
                case(Reduction::Predefined(Op::Sum), u64::wrapping_add as _),
                case(composition.clone(), compose),
            ]
        })
    }

    fn over(&self, ranks: Range<u32>) -> Vec<u64> {
        let combine = |sum: Vec<u64>, next: Vec<u64>| {
            sum.iter().zip(next).map(|(&a, b)| (self.plain)(a, b)).collect()
        };
        let inputs = ranks.map(|rank| numbers(rank, self.len));
        inputs.reduce(combine).unwrap_or(vec![GAP; self.len])
    }

    fn input(&self, comm: &Comm) -> Array {
        Array::new(&numbers(comm.rank(), self.len), STRIDE)
    }

    fn blank(&self) -> Array {
        Array::blank(self.len, STRIDE)
    }
}

#[test]
fn allreduce_combines_in_rank_order() {
    at_every_size(|comm| {
        for case in Case::all() {
            let (mine, result) = (case.input(comm), case.blank());
            // SAFETY: the arrays are alike, and outlive the calls.
            unsafe {
                comm.allreduce(Some(mine.base), result.whole(), &case.op).unwrap();
                comm.allreduce(None, mine.whole(), &case.op).unwrap();
            }
            assert_eq!(result.values(), case.over(0..comm.size()));
            assert_eq!(mine.values(), result.values());
        }
    });
}

#[test]
fn reduce_combines_in_rank_order_at_any_root() {
    at_every_size(|comm| {
        for case in Case::all() {
            for (root, in_place) in roots(comm).into_iter().zip([true, false, true]) {
                let (mine, blank) = (case.input(comm), case.blank());
                let result = if in_place { &mine } else { &blank };
                // SAFETY: the arrays are alike, and outlive the call.
                unsafe { comm.reduce(mine.whole(), result.base, &case.op, root) }.unwrap();
                if comm.rank() == root {
                    assert_eq!(result.values(), case.over(0..comm.size()));
                } else {
                    assert_eq!(mine.values(), case.input(comm).values());
                }
            }
        }
    });
}

#[test]
fn scans_cover_the_lower_ranks() {
    at_every_size(|comm| {
        for case in Case::all() {
            for inclusive in [false, true] {
                let (mine, result) = (case.input(comm), case.blank());
                // SAFETY: the arrays are alike, and outlive the calls.
                unsafe {
                    comm.scan(Some(mine.base), result.whole(), &case.op, inclusive).unwrap();
                    comm.scan(None, mine.whole(), &case.op, inclusive).unwrap();
                }
                let end = comm.rank() + u32::from(inclusive);
                assert_eq!(result.values(), case.over(0..end));
                assert_eq!(mine.values(), case.over(0..end.max(1)));
            }
        }
    });
}

#[test]
fn long_reductions_are_shared_out_among_any_number_of_hosts() {
    for hosts in [&[0, 1][..], &[0, 1, 2], &[0, 1, 2, 3, 4, 5], &[0, 0, 1, 2, 3, 3], &[0; 9]] {
        Simulation::new(hosts.to_vec()).run(|runtime, _| {
            let comm = &Comm::world(&runtime);
            for case in Case::of_lengths([30_011]) {
                let (mine, result) = (case.input(comm), case.blank());
                let expected = case.over(0..comm.size());
                // The first part is empty, and the others grow.
                let start = |rank: u32| {
                    case.len * (rank * rank.saturating_sub(1)) as usize
                        / (comm.size() * (comm.size() - 1)) as usize
                };
                let (part, scattered) = (|rank| start(rank)..start(rank + 1), case.blank());
                // SAFETY: the arrays are alike, and outlive the calls.
                unsafe {
                    comm.allreduce(Some(mine.base), result.whole(), &case.op).unwrap();
                    comm.reduce_scatter(mine.whole(), part, scattered.base, &case.op).unwrap();
                }
                assert!(result.values() == expected);
                let mut expected = expected[part(comm.rank())].to_vec();
                expected.resize(case.len, GAP);
                assert!(scattered.values() == expected);
            }
        });
    }
}

#[test]
fn reduce_scatter_gives_each_rank_its_part() {
    at_every_size(|comm| {
        for case in Case::all() {
            let start = |rank: u32| case.len * rank as usize / comm.size() as usize;
            let part = |rank| start(rank)..start(rank + 1);
            let mine = case.input(comm);
            // SAFETY: the array outlives the call.
            unsafe { comm.reduce_scatter(mine.whole(), part, mine.base, &case.op) }.unwrap();
            let part = part(comm.rank());
            assert_eq!(mine.values()[..part.len()], case.over(0..comm.size())[part]);
        }
    });
}

#[test]
fn nonblocking_collectives_overlap_each_other_and_blocking_ones() {
    at_every_size(|comm| {
        let root = comm.size() / 2;
        let mut started = Vec::new();
        for case in Case::all() {
            let (sum, spread) = (case.input(comm), case.input(comm));
            // SAFETY: the arrays' memory is kept until the requests have been waited for.
            unsafe {
                let request =
                    comm.start(Allreduce(terms(None, sum.whole(), &case.op).unwrap())).unwrap();
                started.push((request, sum, case.over(0..comm.size())));
                let request = comm
                    .start(Broadcast { buffer: held(spread.whole()), root: Root::Rank(root) })
                    .unwrap();
                started.push((request, spread, numbers(root, case.len)));
            }
            comm.barrier().unwrap();
        }
        for (request, array, expected) in started.iter().rev() {
            comm.runtime().wait(&"a collective", request).unwrap();
            assert_eq!(&array.values(), expected);
        }
    });
}

#[test]
fn all_ranks_get_the_same_bits_of_a_rounded_sum() {
    at_every_size(|comm| {
        for len in [5, 3000] {
            let mut rng = fastrand::Rng::with_seed(comm.rank().into());
            let mut values: Vec<f64> = (0..len).map(|_| rng.f64().powi(9) - 0.1).collect();
            comm.allreduce_pod(&mut values, Op::Sum).unwrap();
            let mut first = values.clone();
            comm.broadcast_pod(&mut first, 0).unwrap();
            assert_eq!(values, first);
        }
    });
}

#[test]
fn an_operation_that_does_not_fit_is_refused() {
    at_every_size(|comm| {
        for op in [Op::BitAnd, Op::MinLoc, Op::Replace, Op::NoOp] {
            let refused = comm.allreduce_pod(&mut [1.0f64], op).unwrap_err();
            assert_eq!(refused.class(), ErrorClass::Op);
        }
    });
}
