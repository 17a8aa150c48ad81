//! Ways to copy one block, each the best for some range of lengths.
//!
//! A peer may write to a window while it is copied. Such bytes get unspecified values, but nothing
//! else depends on them: data moves as `MaybeUninit` words, and is never examined.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::cpu::{self, Loop};
use super::mover::Ends;

/// Below this length our own loop beats the C library's: it has no call and no ladder of sizes, and
/// avoids `rep movsb`, which is slow when the two ends are aligned differently.
pub(super) const VECTOR_LOOP: usize = if cfg!(target_arch = "x86_64") { 256 << 10 } else { 1 << 10 };

/// From this length a single block repays the choice of a vector loop.
const LONG_ENOUGH: usize = 2048;

/// Copies `len` bytes from `src` to `dst`, which may overlap. Short copies are inlined.
///
/// # Safety
/// For `len` bytes, `dst` must be valid for writing and `src` for reading.
#[inline]
pub unsafe fn copy_bytes(dst: *mut u8, src: *const u8, len: usize) {
    let ends = Ends { dst, src };
    // SAFETY: each method is given only the lengths that it is made for.
    unsafe {
        if (8..=16).contains(&len) {
            return both_ends::<u64>(ends, len);
        }
        match len {
            LONG_ENOUGH.. => Any::copy(ends, len),
            33.. => std::ptr::copy(src, dst, len),
            16.. => both_ends::<u128>(ends, len),
            4.. => both_ends::<u32>(ends, len),
            2.. => both_ends::<u16>(ends, len),
            1 => Fixed::<1>::copy(ends, 1),
            0 => {}
        }
    }
}

/// Copies between one and two words, as the first word and the last. Both loads come first.
#[inline(always)]
unsafe fn both_ends<W>(ends: Ends, len: usize) {
    let last = ends.skip(len - size_of::<W>());
    // SAFETY: both words lie within the `len` bytes that the caller vouches for.
    unsafe {
        let head = ends.src.cast::<MaybeUninit<W>>().read_unaligned();
        let tail = last.src.cast::<MaybeUninit<W>>().read_unaligned();
        ends.dst.cast::<MaybeUninit<W>>().write_unaligned(head);
        last.dst.cast::<MaybeUninit<W>>().write_unaligned(tail);
    }
}

/// A way to copy a block.
pub(super) trait Method {
    /// `len` must be a length that the method is for, and the block valid at both ends.
    unsafe fn copy(ends: Ends, len: usize);
}

/// For exactly `N` bytes.
pub(super) struct Fixed<const N: usize>;

impl<const N: usize> Method for Fixed<N> {
    #[inline(always)]
    unsafe fn copy(ends: Ends, _: usize) {
        // SAFETY: the block has `N` bytes.
        unsafe { std::ptr::copy(ends.src, ends.dst, N) }
    }
}

/// For `N` to `2 * N` bytes.
pub(super) struct Twice<const N: usize>;

impl<const N: usize> Method for Twice<N> {
    #[inline(always)]
    unsafe fn copy(ends: Ends, len: usize) {
        // SAFETY: the block has at least `N` bytes.
        unsafe {
            Fixed::<N>::copy(ends, N);
            Fixed::<N>::copy(ends.skip(len - N), N);
        }
    }
}

/// For 32 bytes or more, but too few to repay aligning the stores.
pub(super) struct Medium;

impl Method for Medium {
    #[inline(always)]
    unsafe fn copy(ends: Ends, len: usize) {
        let mut at = 0;
        // SAFETY: every piece ends at or before `len`, which is at least 32.
        unsafe {
            while at + 64 < len {
                Fixed::<64>::copy(ends.skip(at), 64);
                at += 64;
            }
            if at + 32 < len {
                Fixed::<32>::copy(ends.skip(at), 32);
            }
            Fixed::<32>::copy(ends.skip(len - 32), 32);
        }
    }
}

/// For more than 128 bytes: a loop of vectors whose stores are aligned.
pub(super) struct Long;

impl Method for Long {
    #[inline(always)]
    unsafe fn copy(ends: Ends, len: usize) {
        let mut at = ends.dst.addr().wrapping_neg() % 32;
        // SAFETY: every piece ends at or before `len`, which is more than 128.
        unsafe {
            Fixed::<32>::copy(ends, 32);
            while at + 128 <= len {
                Fixed::<64>::copy(ends.skip(at), 64);
                Fixed::<64>::copy(ends.skip(at + 64), 64);
                at += 128;
            }
            if at + 64 < len {
                Fixed::<64>::copy(ends.skip(at), 64);
            }
            if at < len {
                Fixed::<64>::copy(ends.skip(len - 64), 64);
            }
        }
    }
}

/// For any length, and for ends that overlap.
pub(super) struct Any;

impl Method for Any {
    #[inline(never)]
    unsafe fn copy(ends: Ends, len: usize) {
        let apart = ends.dst.addr().abs_diff(ends.src.addr()) >= len;
        // SAFETY: the caller vouches for the block, and only `ptr::copy` is given an overlap.
        unsafe {
            match len {
                LONG_ENOUGH..VECTOR_LOOP if apart => cpu::dispatch(LongBlock(ends, len)),
                #[cfg(all(target_arch = "x86_64", not(miri)))]
                streaming::FROM.. if apart => streaming::copy(ends, len),
                _ => std::ptr::copy(ends.src, ends.dst, len),
            }
        }
    }
}

struct LongBlock(Ends, usize);

impl Loop for LongBlock {
    #[inline(always)]
    unsafe fn run(self) {
        // SAFETY: it is made only for long blocks.
        unsafe { Long::copy(self.0, self.1) }
    }
}

#[cfg(all(target_arch = "x86_64", not(miri)))]
mod streaming {
    use super::{Ends, Fixed, Method};

    /// From this length the two ends fill a core's share of any last-level cache, so stores that
    /// bypass it save reading the destination and lose nothing.
    pub const FROM: usize = 16 << 20;

    /// Copies a block of more than 128 bytes with non-temporal stores, and fences them.
    pub unsafe fn copy(ends: Ends, len: usize) {
        let head = ends.dst.addr().wrapping_neg() % 64;
        let (body, lines) = (ends.skip(head), (len - head) / 64);
        // SAFETY: the loop runs at least once, over whole aligned lines within the block. The two
        // fixed copies lie within it too, and come after the fence.
        unsafe {
            std::arch::asm!(
                "2:",
                ".irp at, 0, 16, 32, 48",
                "movups {word}, [{src} + \\at]",
                "movntps [{dst} + \\at], {word}",
                ".endr",
                "add {src}, 64",
                "add {dst}, 64",
                "dec {lines}",
                "jnz 2b",
                "sfence",
                word = out(xmm_reg) _,
                src = inout(reg) body.src => _,
                dst = inout(reg) body.dst => _,
                lines = inout(reg) lines => _,
                options(nostack),
            );
            Fixed::<64>::copy(ends, 64);
            Fixed::<64>::copy(ends.skip(len - 64), 64);
        }
    }
}
