//! The mover that copies: one tight loop for each class of block length.
//!
//! A length between two powers of two is copied as two overlapping words, so a handful of loops
//! serve every length without a branch inside.
#![allow(unsafe_code)]

use super::bytes::{Any, Fixed, Long, Medium, Method, Twice, VECTOR_LOOP, copy_bytes};
use super::cpu::{self, Loop};
use super::mover::{self, Axis, Ends, Field, Mover, Spacing, Step};
use super::transpose;

#[derive(Clone, Copy)]
pub(super) struct Copier;

impl Mover for Copier {
    #[inline(always)]
    unsafe fn block(self, ends: Ends, len: usize) {
        // SAFETY: the caller vouches for the block.
        unsafe { copy_bytes(ends.dst, ends.src, len) }
    }

    #[inline(never)]
    unsafe fn row(self, ends: Ends, len: usize, axis: Axis) {
        // SAFETY: the same blocks.
        unsafe {
            Blocks { ends, len, count: axis.count, dst: axis.step.dst, src: axis.step.src }.copy()
        }
    }

    unsafe fn listed(
        self,
        ends: Ends,
        len: usize,
        count: usize,
        dst: Spacing<'_>,
        src: Spacing<'_>,
    ) {
        use Spacing::{Offsets, Stride};
        // SAFETY: the same blocks; each list of offsets is cut to `count`, as `Places` needs.
        unsafe {
            match (dst, src) {
                (Stride(dst), Stride(src)) => {
                    self.row(ends, len, Axis { count, step: Step { dst, src } })
                }
                (Stride(dst), Offsets(src)) => {
                    Blocks { ends, len, count, dst, src: &src[..count] }.copy()
                }
                (Offsets(dst), Stride(src)) => {
                    Blocks { ends, len, count, dst: &dst[..count], src }.copy()
                }
                (Offsets(dst), Offsets(src)) => {
                    Blocks { ends, len, count, dst: &dst[..count], src: &src[..count] }.copy()
                }
            }
        }
    }

    unsafe fn grid(self, ends: Ends, len: usize, inner: Axis, outer: Axis) {
        // SAFETY: the same blocks.
        unsafe {
            if !transpose::copy(ends, len, inner, outer) {
                mover::grid_by_rows(self, ends, len, inner, outer);
            }
        }
    }

    unsafe fn records(self, ends: Ends, fields: &[Field], axis: Axis) {
        // SAFETY: no word is longer than the shortest field.
        unsafe {
            let done = match fields.iter().map(|field| field.len).min() {
                Some(16..) => records_by_words::<16>(ends, fields, axis),
                Some(8..) => records_by_words::<8>(ends, fields, axis),
                Some(4..) => records_by_words::<4>(ends, fields, axis),
                _ => false,
            };
            if !done {
                mover::records_by_fields(self, ends, fields, axis);
            }
        }
    }
}

/// Where the blocks of one end lie: a stride, or a list of offsets.
trait Places: Copy {
    /// `index` must be less than the length of a list.
    unsafe fn offset(self, index: usize) -> isize;
}

impl Places for isize {
    #[inline(always)]
    unsafe fn offset(self, index: usize) -> isize {
        self.wrapping_mul(index as isize)
    }
}

impl Places for &[isize] {
    #[inline(always)]
    unsafe fn offset(self, index: usize) -> isize {
        // SAFETY: the caller keeps `index` in range.
        unsafe { *self.get_unchecked(index) }
    }
}

/// `count` blocks of `len` bytes. Both ends have at least `count` places.
#[derive(Clone, Copy)]
struct Blocks<D, S> {
    ends: Ends,
    len: usize,
    count: usize,
    dst: D,
    src: S,
}

impl<D: Places, S: Places> Blocks<D, S> {
    #[inline(always)]
    unsafe fn copy(self) {
        // SAFETY: each method is given only the lengths that it is made for.
        unsafe {
            match self.len {
                1 => self.each::<Fixed<1>>(),
                2 => self.each::<Fixed<2>>(),
                3 => self.each::<Twice<2>>(),
                4 => self.each::<Fixed<4>>(),
                5..8 => self.each::<Twice<4>>(),
                8 => self.each::<Fixed<8>>(),
                9..16 => self.each::<Twice<8>>(),
                16 => self.each::<Fixed<16>>(),
                17..=32 => self.each::<Twice<16>>(),
                _ => cpu::dispatch(self),
            }
        }
    }

    #[inline(always)]
    unsafe fn each<M: Method>(self) {
        for i in 0..self.count {
            // SAFETY: this is block `i`, and the caller chose `M` for its length.
            unsafe {
                M::copy(
                    self.ends.step(Step { dst: self.dst.offset(i), src: self.src.offset(i) }),
                    self.len,
                )
            }
        }
    }
}

/// The loops for blocks of more than 32 bytes.
impl<D: Places, S: Places> Loop for Blocks<D, S> {
    #[inline(always)]
    unsafe fn run(self) {
        // SAFETY: each method is given only the lengths that it is made for.
        unsafe {
            match self.len {
                ..=64 => self.each::<Twice<32>>(),
                65..=96 | 129..512 => self.each::<Medium>(),
                97..=128 => self.each::<Twice<64>>(),
                512..VECTOR_LOOP => self.each::<Long>(),
                _ => self.each::<Any>(),
            }
        }
    }
}

/// The most words in a record that is copied in one pass.
const MAX_WORDS: usize = 8;

/// Copies records as a fixed list of words of `WIDTH` bytes, unless they need too many.
unsafe fn records_by_words<const WIDTH: usize>(ends: Ends, fields: &[Field], axis: Axis) -> bool {
    let count: usize = fields.iter().map(|field| field.len.div_ceil(WIDTH)).sum();
    if count > MAX_WORDS {
        return false;
    }
    // A field's last word overlaps the one before it. Spare words copy the first one again.
    let mut words = [fields[0].at; MAX_WORDS];
    let starts = fields.iter().flat_map(|field| {
        (0..field.len).step_by(WIDTH).map(|at| field.at.plus(at.min(field.len - WIDTH)))
    });
    words.iter_mut().zip(starts).for_each(|(word, start)| *word = start);

    #[inline(never)]
    unsafe fn each<const WIDTH: usize, const WORDS: usize>(
        mut ends: Ends,
        words: [Step; MAX_WORDS],
        axis: Axis,
    ) {
        for _ in 0..axis.count {
            for &word in &words[..WORDS] {
                // SAFETY: the word lies within a field of this record.
                unsafe { Fixed::<WIDTH>::copy(ends.step(word), WIDTH) }
            }
            ends = ends.step(axis.step);
        }
    }
    // SAFETY: the words cover the fields and nothing else.
    unsafe {
        match count {
            ..=2 => each::<WIDTH, 2>(ends, words, axis),
            3 => each::<WIDTH, 3>(ends, words, axis),
            4 => each::<WIDTH, 4>(ends, words, axis),
            5 | 6 => each::<WIDTH, 6>(ends, words, axis),
            _ => each::<WIDTH, 8>(ends, words, axis),
        }
    }
    true
}
