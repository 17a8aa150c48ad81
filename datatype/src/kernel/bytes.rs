//! Copies one block of any length.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

/// Copies `len` bytes from `src` to `dst`, which may overlap. Short copies are inlined.
///
/// # Safety
/// For `len` bytes, `dst` must be valid for writing and `src` for reading.
#[inline]
pub unsafe fn copy_bytes(dst: *mut u8, src: *const u8, len: usize) {
    // SAFETY: each arm stays within `len` bytes, since its word is no longer than that.
    unsafe {
        match len {
            8..=16 => both_ends::<u64>(dst, src, len),
            33.. => std::ptr::copy(src, dst, len),
            17.. => both_ends::<u128>(dst, src, len),
            4.. => both_ends::<u32>(dst, src, len),
            2.. => both_ends::<u16>(dst, src, len),
            1 => both_ends::<u8>(dst, src, 1),
            0 => {}
        }
    }
}

/// Copies between one and two words, as the first word and the last. Both loads come first.
#[inline(always)]
unsafe fn both_ends<W>(dst: *mut u8, src: *const u8, len: usize) {
    let last = len - size_of::<W>();
    // SAFETY: both words lie within the `len` bytes that the caller vouches for.
    unsafe {
        let head = src.cast::<MaybeUninit<W>>().read_unaligned();
        let tail = src.add(last).cast::<MaybeUninit<W>>().read_unaligned();
        dst.cast::<MaybeUninit<W>>().write_unaligned(head);
        dst.add(last).cast::<MaybeUninit<W>>().write_unaligned(tail);
    }
}
