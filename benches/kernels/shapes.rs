//! The shapes that applications move, each as a pair of datatypes and as a hand-written loop.
//!
//! A loop has its sizes as constants and is compiled for AVX2, as a C programmer's would be. `SKEW`
//! changes every count and stride a little, to show that no kernel depends on round numbers.

use std::ptr::copy_nonoverlapping;

use farside_datatype::{Buffer, Datatype, Layout, Op, Primitive, copy, reduce};

/// Words in each of the two arrays that the shapes lie in.
pub const WORDS: usize = 3 << 20;

/// Moves words from the second array to the first.
type Loop = Box<dyn Fn(*mut f64, *const f64)>;

/// Some copies of a layout.
pub struct Side {
    pub count: usize,
    pub layout: Layout,
}

impl Side {
    pub fn at(&self, base: *const f64) -> Buffer<'_> {
        Buffer::new(base.cast_mut().cast(), self.count, &self.layout)
    }
}

pub struct Shape {
    pub name: &'static str,
    pub to: Side,
    pub from: Side,
    pub sums: bool,
    by_hand: Loop,
}

impl Shape {
    /// # Safety
    /// Both arrays must have [`WORDS`] words.
    pub unsafe fn by_hand(&self, dst: *mut f64, src: *const f64) {
        (self.by_hand)(dst, src);
    }

    /// # Safety
    /// Both arrays must have [`WORDS`] words.
    pub unsafe fn by_kernel(&self, dst: *mut f64, src: *const f64) {
        let (dst, src) = (self.to.at(dst), self.from.at(src));
        // SAFETY: `side` has checked that both layouts lie within the arrays.
        unsafe {
            if self.sums {
                reduce(Op::Sum, Primitive::F64, dst, src, 0..src.len());
            } else {
                copy(dst, src, 0..src.len());
            }
        }
    }
}

fn side(count: usize, text: &str) -> Side {
    let layout = text.parse::<Datatype>().unwrap().commit();
    assert!(
        layout.span(count).is_some_and(|span| span.start >= 0 && span.end as usize <= 8 * WORDS)
    );
    Side { count, layout }
}

fn contiguous(words: usize) -> Side {
    side(words, "f64")
}

fn strided(blocks: usize, len: usize, stride: usize) -> Side {
    side(1, &format!("vector({blocks}, {len}, {stride}, f64)"))
}

/// The interior of one plane of a cube with a ghost layer.
fn face(n: usize, axis: usize, plane: usize) -> Side {
    let (mut part, mut start) = ([n - 2; 3], [1; 3]);
    (part[axis], start[axis]) = (1, plane);
    side(1, &format!("subarray({:?}, {part:?}, {start:?}, c, f64)", [n; 3]))
}

/// The first word of each of an irregular choice of three-word particles.
fn particles(count: usize, seed: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    std::iter::successors(Some(3), |first| Some(first + 3 * rng.u32(1..=6))).take(count).collect()
}

/// Compiles `work`, which is inlined, for the CPU's widest common vectors.
fn tuned(work: impl Fn(*mut f64, *const f64) + 'static) -> Loop {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn avx2(work: &impl Fn(*mut f64, *const f64), dst: *mut f64, src: *const f64) {
            work(dst, src);
        }
        // SAFETY: the CPU has the feature.
        return Box::new(move |dst, src| unsafe { avx2(&work, dst, src) });
    }
    Box::new(work)
}

macro_rules! shape {
    ($name:literal, $to:expr, $from:expr, |$b:ident, $a:ident| $work:expr) => {
        Shape {
            name: $name,
            to: $to,
            from: $from,
            sums: $name.ends_with("-sum"),
            by_hand: tuned(
                // SAFETY: the loop touches the same words as the layouts, which `side` has checked.
                #[inline(always)]
                move |$b, $a| unsafe { $work },
            ),
        }
    };
}

#[rustfmt::skip]
pub fn all<const SKEW: usize>() -> Vec<Shape> {
    let big = || (1 << 19) + 1000 * SKEW;
    let (rows, cube, order, many) = (|| 8 + SKEW, || 130 + SKEW, || 256 + 8 * SKEW, || 8192 + 100 * SKEW);
    let dense = || strided(rows(), 4096, 4608);
    let sparse = || strided(rows() * 4096, 1, 2 + SKEW);
    let columns = || side(order(), &format!("resized(0, 8, vector({0}, 1, {0}, f64))", order()));
    let fields = || side(many(), "resized(0, 80, struct([3, 1], [0, 56], [f64, f64]))");
    let patch = |width| strided(100 + SKEW, 100 - SKEW, width);
    let first = particles(many(), SKEW);
    let chosen = side(1, &format!("indexed_block(3, {first:?}, f64)"));
    vec![
        shape!("burst", strided(256, 1, 37 + SKEW), contiguous(256), |b, a| {
            for i in 0..256 { *b.add((37 + SKEW) * i) = *a.add(i) }
        }),
        shape!("4MiB", contiguous(big()), contiguous(big()), |b, a| copy_nonoverlapping(a, b, big())),
        shape!("1MiB-sum", contiguous(big() / 4), contiguous(big() / 4), |b, a| {
            for i in 0..big() / 4 { *b.add(i) += *a.add(i) }
        }),
        shape!("dense-dense", dense(), dense(), |b, a| {
            for i in 0..rows() { copy_nonoverlapping(a.add(4608 * i), b.add(4608 * i), 4096) }
        }),
        shape!("sparse-sparse", sparse(), sparse(), |b, a| {
            for i in 0..rows() * 4096 { *b.add((2 + SKEW) * i) = *a.add((2 + SKEW) * i) }
        }),
        shape!("dense-sparse", sparse(), dense(), |b, a| {
            for r in 0..rows() { for i in 0..4096 { *b.add((2 + SKEW) * (4096 * r + i)) = *a.add(4608 * r + i) } }
        }),
        shape!("sparse-dense", dense(), sparse(), |b, a| {
            for r in 0..rows() { for i in 0..4096 { *b.add(4608 * r + i) = *a.add((2 + SKEW) * (4096 * r + i)) } }
        }),
        shape!("halo-x", face(cube(), 2, 0), face(cube(), 2, 1), |b, a| {
            for z in 1..cube() - 1 { for y in 1..cube() - 1 {
                let at = (z * cube() + y) * cube();
                *b.add(at) = *a.add(at + 1);
            } }
        }),
        shape!("halo-y", face(cube(), 1, 0), face(cube(), 1, 1), |b, a| {
            for z in 1..cube() - 1 {
                let at = z * cube() * cube() + 1;
                copy_nonoverlapping(a.add(at + cube()), b.add(at), cube() - 2);
            }
        }),
        shape!("transpose", columns(), contiguous(order() * order()), |b, a| {
            for x in 0..order() / 8 { for y in 0..order() / 8 { for j in 0..8 { for i in 0..8 {
                *b.add((8 * y + j) * order() + 8 * x + i) = *a.add((8 * x + i) * order() + 8 * y + j);
            } } } }
        }),
        shape!("particles", contiguous(3 * many()), chosen, |b, a| {
            for (i, &at) in first.iter().enumerate() { copy_nonoverlapping(a.add(at as usize), b.add(3 * i), 3) }
        }),
        shape!("fields", fields(), fields(), |b, a| {
            for i in 0..many() {
                copy_nonoverlapping(a.add(10 * i), b.add(10 * i), 3);
                *b.add(10 * i + 7) = *a.add(10 * i + 7);
            }
        }),
        shape!("patch-sum", patch(1000), patch(100), |b, a| {
            for r in 0..100 + SKEW { for c in 0..100 - SKEW { *b.add(1000 * r + c) += *a.add(100 * r + c) } }
        }),
        shape!("small-vector", strided(16, 16 + SKEW, 1000), strided(16, 16 + SKEW, 20 + SKEW), |b, a| {
            for i in 0..16 { copy_nonoverlapping(a.add((20 + SKEW) * i), b.add(1000 * i), 16 + SKEW) }
        }),
    ]
}
