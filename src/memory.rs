//! Every copy to or from the user's memory goes through here.
//!
//! Window memory may be read or written by a peer at any time, so it is only ever reached through
//! raw pointers, never through references. A program that keeps MPI's rules has no such race on
//! the same bytes. One that breaks them gets unspecified bytes, which are valid for every element
//! type; this relies on the kernels never deriving an address or a length from the data they move.
#![allow(unsafe_code)]

pub(crate) use farside_datatype::{
    copy, copy_bytes, pack, reduce, reduce_block, reduce_packed, unpack,
};

use farside_datatype::{Buffer, Layout};

/// A buffer that keeps its layout alive, for an operation that outlives its call.
#[derive(Clone, Debug)]
pub(crate) struct Held {
    base: *mut u8,
    count: usize,
    layout: Layout,
}

// SAFETY: whoever starts an operation promises that its memory is valid, on any thread, until the
// operation completes.
unsafe impl Send for Held {}

impl Held {
    #[inline]
    pub fn new(buffer: Buffer<'_>) -> Self {
        Self { base: buffer.base, count: buffer.count, layout: buffer.layout.clone() }
    }

    #[inline]
    pub fn buffer(&self) -> Buffer<'_> {
        Buffer::new(self.base, self.count, &self.layout)
    }
}

/// A buffer of no bytes.
#[inline]
pub(crate) fn nothing() -> Buffer<'static> {
    Buffer::bytes(std::ptr::null_mut(), 0)
}

/// Packs `len` bytes of `source` from `position` on, with no detour if it has no gaps.
///
/// # Safety
/// As for [`pack`].
#[inline]
pub(crate) unsafe fn gather(source: Buffer<'_>, position: usize, to: *mut u8, len: usize) {
    // SAFETY: in a gapless buffer, packed positions are offsets.
    unsafe {
        if source.layout.is_gapless() {
            copy_bytes(to, source.base.wrapping_add(position), len);
        } else {
            pack(source, position, to, len);
        }
    }
}

/// Unpacks `bytes` into `sink` from `position` on, with no detour if it has no gaps.
///
/// # Safety
/// As for [`unpack`].
#[inline]
pub(crate) unsafe fn scatter(sink: Buffer<'_>, position: usize, bytes: &[u8]) {
    // SAFETY: in a gapless buffer, packed positions are offsets.
    unsafe {
        if sink.layout.is_gapless() {
            copy_bytes(sink.base.wrapping_add(position), bytes.as_ptr(), bytes.len());
        } else {
            unpack(sink, position, bytes.as_ptr(), bytes.len());
        }
    }
}
