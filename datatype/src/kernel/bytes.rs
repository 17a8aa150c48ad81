//! Ways to copy one block, each the best for some range of lengths.
//!
//! A peer may write to a window while it is copied. Such bytes get unspecified values, but nothing
//! else depends on them, since no address or branch is computed from the data.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::mover::Ends;

/// Below this length our own loop beats the C library's: it has no call and no ladder of sizes, and
/// avoids `rep movsb`, which is slow when the two ends are aligned differently.
pub(super) const VECTOR_LOOP: usize =
    if cfg!(target_arch = "x86_64") { 256 << 10 } else { 1 << 10 };

/// From this length a single block repays the choice of a vector loop.
const LONG_ENOUGH: usize = 2048;

/// Copies `len` bytes from `src` to `dst`, which may overlap. Short copies are inlined.
///
/// # Safety
/// For `len` bytes, `dst` must be valid for writing and `src` for reading.
#[inline(always)]
pub unsafe fn copy_bytes(dst: *mut u8, src: *const u8, len: usize) {
    let ends = Ends { dst, src };
    // SAFETY: each method is given only the lengths that it is made for.
    unsafe {
        if len == 8 {
            return Fixed::<8>::copy(ends, 8);
        }
        if (9..=16).contains(&len) {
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

/// As [`copy_bytes`], to memory that another core has read last, and will read next.
///
/// A vector store first fetches its line from that core's cache. A string instruction writes whole lines
/// without, which makes it two to four times as fast there.
///
/// # Safety
/// As for `copy_bytes`.
#[inline(always)]
pub unsafe fn copy_out(dst: *mut u8, src: *const u8, len: usize) {
    // SAFETY: the caller's promise is passed on unchanged.
    unsafe { copy_by_string_from::<LONG_ENOUGH>(dst, src, len) }
}

/// As [`copy_bytes`], from memory that another core has just written. A string instruction reads further ahead.
///
/// # Safety
/// As for `copy_bytes`.
#[inline(always)]
pub unsafe fn copy_in(dst: *mut u8, src: *const u8, len: usize) {
    // SAFETY: the caller's promise is passed on unchanged.
    unsafe { copy_by_string_from::<{ 12 << 10 }>(dst, src, len) }
}

#[inline(always)]
unsafe fn copy_by_string_from<const LEAST: usize>(dst: *mut u8, src: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= LEAST && x86::suits_strings(Ends { dst, src }, len) {
        // SAFETY: the caller vouches for the block, which is long and does not overlap itself.
        return unsafe { x86::copy_string(Ends { dst, src }, len) };
    }
    // SAFETY: the caller's promise is passed on unchanged.
    unsafe { copy_bytes(dst, src, len) }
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
        #[cfg(target_arch = "x86_64")]
        if len >= LONG_ENOUGH
            && ends.dst.addr().abs_diff(ends.src.addr()) >= len
            && is_x86_feature_detected!("avx2")
        {
            // SAFETY: the CPU has the feature, and the block is long and does not overlap itself.
            return unsafe { x86::copy(ends, len) };
        }
        // SAFETY: the caller vouches for the block.
        unsafe { std::ptr::copy(ends.src, ends.dst, len) }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    use super::{Ends, Fixed, Long, Method, VECTOR_LOOP};

    /// From this length the two ends no longer fit the first cache, and a string instruction wins if
    /// they are aligned alike.
    const STRINGS: usize = 32 << 10;
    /// From this length the two ends fill a core's share of the last cache, so stores that bypass
    /// it save reading the destination and lose nothing.
    const STREAMING: usize = 16 << 20;

    #[target_feature(enable = "avx2")]
    pub unsafe fn copy(ends: Ends, len: usize) {
        // Only AMD has SSE4a, and there `rep movsb` can be slow at any length unless the ends agree.
        let amd = || is_x86_feature_detected!("sse4a");
        let are_alike = || (ends.dst.addr() ^ ends.src.addr()).is_multiple_of(64);
        // SAFETY: the caller vouches for a block of more than 128 bytes.
        unsafe {
            match len {
                STREAMING.. => stream(ends, len),
                STRINGS.. if are_alike() && suits_strings(ends, len) => copy_string(ends, len),
                VECTOR_LOOP.. if !amd() => std::ptr::copy(ends.src, ends.dst, len),
                // CPUs that are older than this extension slow down for such wide vectors.
                _ if is_x86_feature_detected!("avx512vbmi2") => copy_wide(ends, len),
                _ => Long::copy(ends, len),
            }
        }
    }

    /// Whether `rep movsb` is fast here. AMD's takes a destination that lies just above the source,
    /// within its page, for an overlap.
    #[inline]
    pub fn suits_strings(Ends { dst, src }: Ends, len: usize) -> bool {
        is_x86_feature_detected!("ermsb")
            && dst.addr().abs_diff(src.addr()) >= len
            && !(1..32).contains(&(dst.addr().wrapping_sub(src.addr()) % 4096))
    }

    /// The instruction is fast only from the start of a line of the destination.
    #[inline(never)]
    pub unsafe fn copy_string(ends: Ends, len: usize) {
        let head = ends.dst.addr().wrapping_neg() % 64;
        let Ends { dst, src } = ends.skip(head);
        // SAFETY: both copies lie within the block, which is longer than a line. The direction flag is clear.
        unsafe {
            if head > 0 {
                Fixed::<64>::copy(ends, 64);
            }
            std::arch::asm!(
                "rep movsb",
                inout("rdi") dst => _, inout("rsi") src => _, inout("rcx") len - head => _,
                options(nostack, preserves_flags),
            );
        }
    }

    /// As [`Long`], in whole lines.
    #[target_feature(enable = "avx512f")]
    unsafe fn copy_wide(ends: Ends, len: usize) {
        let mut at = ends.dst.addr().wrapping_neg() % 64;
        // SAFETY: every piece ends at or before `len`, which is more than 128.
        unsafe {
            Fixed::<64>::copy(ends, 64);
            while at + 128 < len {
                Fixed::<64>::copy(ends.skip(at), 64);
                Fixed::<64>::copy(ends.skip(at + 64), 64);
                at += 128;
            }
            Fixed::<64>::copy(ends.skip(len - 128), 64);
            Fixed::<64>::copy(ends.skip(len - 64), 64);
        }
    }

    #[target_feature(enable = "avx2")]
    unsafe fn stream(ends: Ends, len: usize) {
        let head = ends.dst.addr().wrapping_neg() % 64;
        // SAFETY: the loop stores whole aligned lines within the block. The two fixed copies lie
        // within it too, and they and the return come after the fence.
        unsafe {
            for half_line in (0..(len - head) / 64 * 2).map(|i| ends.skip(head + 32 * i)) {
                _mm256_stream_si256(half_line.dst.cast(), _mm256_loadu_si256(half_line.src.cast()));
            }
            _mm_sfence();
            Fixed::<64>::copy(ends, 64);
            Fixed::<64>::copy(ends.skip(len - 64), 64);
        }
    }
}
