//! Copies a grid whose blocks are adjacent along one axis in the source, and along the other in
//! the destination.
//!
//! Taken in order, such a grid uses one block of each cache line at one of its ends. So it is copied
//! in square tiles, each of whole lines at both ends.
#![allow(unsafe_code)]

use super::bytes::{Fixed, Method};
use super::mover::{Axis, Ends, Step};

/// Copies the grid if it is a transpose that has a loop here, and says whether it did.
///
/// # Safety
/// Every block of the grid must be valid at both ends.
pub(super) unsafe fn copy(ends: Ends, len: usize, inner: Axis, outer: Axis) -> bool {
    let adjacent =
        |to: Axis, from: Axis| to.step.dst == len as isize && from.step.src == len as isize;
    let grid = match (adjacent(inner, outer), adjacent(outer, inner)) {
        (true, _) => Transpose { ends, written: inner, read: outer },
        (_, true) => Transpose { ends, written: outer, read: inner },
        _ => return false,
    };
    if inner.count.min(outer.count) < SIDE {
        return false;
    }
    // SAFETY: each tile is for blocks of `len` bytes, and AVX is used only if the CPU has it.
    unsafe {
        match len {
            #[cfg(target_arch = "x86_64")]
            4 | 8 if is_x86_feature_detected!("avx2") => avx2::copy(grid, len),
            1 => grid.in_tiles(tile::<1>),
            2 => grid.in_tiles(tile::<2>),
            4 => grid.in_tiles(tile::<4>),
            8 => grid.in_tiles(tile::<8>),
            16 => grid.in_tiles(tile::<16>),
            _ => return false,
        }
    }
    true
}

/// Blocks along each side of a tile.
const SIDE: usize = 8;

#[derive(Clone, Copy)]
struct Transpose {
    ends: Ends,
    /// The axis along which blocks are adjacent in the destination.
    written: Axis,
    /// The axis along which they are adjacent in the source.
    read: Axis,
}

impl Transpose {
    /// `tile` takes a tile's corner and the distance between its rows at each end.
    #[inline(always)]
    unsafe fn in_tiles(self, tile: unsafe fn(Ends, Step)) {
        let Self { ends, written, read } = self;
        let pitch = Step { dst: read.step.dst, src: written.step.src };
        // The last tile along an axis overlaps the one before it, so that there is no margin.
        let corners = |axis: Axis| {
            (0..axis.count.div_ceil(SIDE))
                .map(move |tile| axis.step.times((tile * SIDE).min(axis.count - SIDE)))
        };
        for row in corners(read) {
            for column in corners(written) {
                // SAFETY: both axes have `SIDE` more places from this corner.
                unsafe { tile(ends.step(row).step(column), pitch) }
            }
        }
    }
}

#[inline(always)]
unsafe fn tile<const LEN: usize>(corner: Ends, pitch: Step) {
    for row in 0..SIDE as isize {
        for column in 0..SIDE as isize {
            let at = Step {
                dst: row * pitch.dst + column * LEN as isize,
                src: column * pitch.src + row * LEN as isize,
            };
            // SAFETY: the block lies in the tile.
            unsafe { Fixed::<LEN>::copy(corner.step(at), LEN) }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{Ends, Step, Transpose};

    #[target_feature(enable = "avx2")]
    pub unsafe fn copy(grid: Transpose, len: usize) {
        // SAFETY: each tile is for blocks of that length.
        unsafe { if len == 4 { grid.in_tiles(tile_of_4) } else { grid.in_tiles(tile_of_8) } }
    }

    /// Sixteen bytes from byte `at` of each of two source rows.
    #[inline(always)]
    unsafe fn load(corner: Ends, pitch: Step, [low, high]: [isize; 2], at: isize) -> __m256i {
        let row = |row| corner.src.wrapping_offset(row * pitch.src + at).cast();
        // SAFETY: the caller keeps within its tile.
        unsafe { _mm256_loadu2_m128i(row(high), row(low)) }
    }

    #[inline(always)]
    unsafe fn store(corner: Ends, pitch: Step, row: isize, at: isize, value: __m256i) {
        // SAFETY: the caller keeps within its tile.
        unsafe {
            _mm256_storeu_si256(corner.dst.wrapping_offset(row * pitch.dst + at).cast(), value)
        }
    }

    #[inline(always)]
    unsafe fn tile_of_8(corner: Ends, pitch: Step) {
        for row in [0, 2, 4, 6] {
            // SAFETY: rows are below 8, and no access passes byte 64 of its row.
            unsafe {
                let (a, b) =
                    (load(corner, pitch, [0, 2], 8 * row), load(corner, pitch, [1, 3], 8 * row));
                let (c, d) =
                    (load(corner, pitch, [4, 6], 8 * row), load(corner, pitch, [5, 7], 8 * row));
                store(corner, pitch, row, 0, _mm256_unpacklo_epi64(a, b));
                store(corner, pitch, row, 32, _mm256_unpacklo_epi64(c, d));
                store(corner, pitch, row + 1, 0, _mm256_unpackhi_epi64(a, b));
                store(corner, pitch, row + 1, 32, _mm256_unpackhi_epi64(c, d));
            }
        }
    }

    #[inline(always)]
    unsafe fn tile_of_4(corner: Ends, pitch: Step) {
        for row in [0, 4] {
            // SAFETY: rows are below 8, and no access passes byte 32 of its row.
            unsafe {
                let (a, b) =
                    (load(corner, pitch, [0, 4], 4 * row), load(corner, pitch, [1, 5], 4 * row));
                let (c, d) =
                    (load(corner, pitch, [2, 6], 4 * row), load(corner, pitch, [3, 7], 4 * row));
                let (ab, cd) = (_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d));
                store(corner, pitch, row, 0, _mm256_unpacklo_epi64(ab, cd));
                store(corner, pitch, row + 1, 0, _mm256_unpackhi_epi64(ab, cd));
                let (ab, cd) = (_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d));
                store(corner, pitch, row + 2, 0, _mm256_unpacklo_epi64(ab, cd));
                store(corner, pitch, row + 3, 0, _mm256_unpackhi_epi64(ab, cd));
            }
        }
    }
}
