//! Chooses, at run time, the widest vectors that this CPU has.
//!
//! A loop is written once, as a [`Loop`], and compiled for each instruction set. On Arm, NEON is part
//! of the baseline, so there is nothing to choose.
#![allow(unsafe_code)]

/// Code that gains from wider vectors.
pub(super) trait Loop {
    /// Whether a copy for AVX-512 is worth its size.
    const AVX512: bool = false;

    /// Must be `#[inline(always)]`, with all that it calls, to take on its caller's features.
    unsafe fn run(self);
}

/// Runs `work` with the best instruction set.
///
/// # Safety
/// As for `work.run()`.
#[inline(always)]
pub(super) unsafe fn dispatch<L: Loop>(work: L) {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2")]
        unsafe fn avx2(work: impl Loop) {
            // SAFETY: the caller's promise is passed on unchanged.
            unsafe { work.run() }
        }

        #[target_feature(enable = "avx512f")]
        unsafe fn avx512(work: impl Loop) {
            // SAFETY: the caller's promise is passed on unchanged.
            unsafe { work.run() }
        }

        if L::AVX512 && is_x86_feature_detected!("avx512f") {
            // SAFETY: the CPU has the feature.
            return unsafe { avx512(work) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has the feature.
            return unsafe { avx2(work) };
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = L::AVX512;

    #[inline(never)]
    unsafe fn baseline(work: impl Loop) {
        // SAFETY: the caller's promise is passed on unchanged.
        unsafe { work.run() }
    }
    // SAFETY: the caller's promise is passed on unchanged.
    unsafe { baseline(work) }
}

/// Asks for `len` bytes to be brought into the cache. They need not be mapped.
#[inline(always)]
pub fn prefetch(start: *const u8, len: usize) {
    for line in (0..len).step_by(64).map(|offset| start.wrapping_add(offset)) {
        // SAFETY: a prefetch never faults, and changes nothing that a program can see.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }
}
