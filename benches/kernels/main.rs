//! The datatype kernels beside hand-written loops, and the fixed costs around them.
//!
//! `cargo bench --bench kernels` checks that each kernel gives the same bytes as its loop, times
//! both, and ends with a table of their ratios.
#![allow(unsafe_code)]

mod shapes;

use std::hint::black_box;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use criterion::Criterion;
use farside_datatype::{Cursor, Datatype, Layout, Op, Primitive, reduce_block};
use shapes::{Shape, WORDS};

const PAGE: usize = 4096;

/// [`WORDS`] words that start on a page.
struct Array(Vec<f64>);

impl Array {
    fn new(first: usize) -> Self {
        let mut array = Self(vec![0.0; WORDS + PAGE / 8]);
        array.words().iter_mut().zip(first..).for_each(|(word, value)| *word = value as f64);
        array
    }

    fn words(&mut self) -> &mut [f64] {
        let skip = self.0.as_ptr().align_offset(PAGE);
        &mut self.0[skip..skip + WORDS]
    }

    fn start(&mut self) -> *mut f64 {
        self.words().as_mut_ptr()
    }
}

/// The best microseconds of a shape's loop and of its kernel.
struct Best {
    name: String,
    by_hand: f64,
    by_kernel: f64,
}

fn time(iterations: u64, best: &mut f64, work: impl Fn()) -> Duration {
    let start = Instant::now();
    for _ in 0..iterations {
        work();
        // As a flush would, so that one transfer's stores cannot hide behind the next one's.
        fence(Ordering::SeqCst);
    }
    let spent = start.elapsed();
    *best = best.min(spent.as_secs_f64() * 1e6 / iterations as f64);
    spent
}

fn compare(criterion: &mut Criterion, shape: &Shape, variant: &str) -> Best {
    let (mut source, mut target, mut expected) = (Array::new(WORDS), Array::new(0), Array::new(0));
    let src = source.start();
    // SAFETY: every array has `WORDS` words, and outlives these closures.
    let by_hand = |dst| unsafe { shape.by_hand(dst, src) };
    // SAFETY: as above.
    let by_kernel = |dst| unsafe { shape.by_kernel(dst, src) };

    by_hand(expected.start());
    by_kernel(target.start());
    assert!(target.words() == expected.words(), "{}: the kernel and the loop disagree", shape.name);

    let (dst, name) = (target.start(), format!("{}/{variant}", shape.name));
    let mut best = Best { name, by_hand: f64::INFINITY, by_kernel: f64::INFINITY };
    criterion
        .benchmark_group(&best.name)
        .bench_function("loop", |b| b.iter_custom(|n| time(n, &mut best.by_hand, || by_hand(dst))))
        .bench_function("kernel", |b| {
            b.iter_custom(|n| time(n, &mut best.by_kernel, || by_kernel(dst)))
        });
    best
}

fn fixed_costs(criterion: &mut Criterion) {
    let vector = |count: usize| {
        Datatype::vector(black_box(count), 16, 20, &Datatype::of(Primitive::F64)).unwrap()
    };
    let (long, mut wire, mut sum) = (vector(10_000_000).commit(), Vec::new(), 0.0_f64);
    long.encode(&mut wire);
    criterion
        .benchmark_group("fixed")
        .bench_function("build-commit-free", |b| b.iter(|| vector(16).commit()))
        .bench_function("decode", |b| b.iter(|| Layout::decode(black_box(&wire))))
        .bench_function("seek", |b| {
            b.iter(|| Cursor::at(&long, 1, black_box(999_999_999)).next_block(64))
        })
        .bench_function("sum-one", |b| {
            let (dst, src) = ((&raw mut sum).cast(), std::ptr::from_ref(&1.0_f64).cast());
            // SAFETY: both point to one `f64`.
            b.iter(|| unsafe {
                reduce_block(black_box(Op::Sum), black_box(Primitive::F64), dst, src, 8)
            });
        });
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .nresamples(2000)
        .configure_from_args();

    fixed_costs(&mut criterion);
    let mut table = Vec::new();
    for (round, skewed) in shapes::all::<0>().iter().zip(&shapes::all::<3>()) {
        table.push(compare(&mut criterion, round, "round"));
        table.push(compare(&mut criterion, skewed, "skewed"));
    }
    criterion.final_summary();

    table.retain(|best| best.by_hand.is_finite() && best.by_kernel.is_finite());
    if !table.is_empty() {
        println!("{:24}{:>10}{:>10}{:>8}", "best sample, µs", "loop", "kernel", "ratio");
    }
    for Best { name, by_hand, by_kernel } in table {
        println!("{name:24}{by_hand:10.3}{by_kernel:10.3}{:8.2}", by_kernel / by_hand);
    }
}
