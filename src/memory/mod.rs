//! Every copy to or from the user's memory goes through here.
//!
//! Window memory may be read or written by a peer at any time, so it is only ever reached through
//! raw pointers, never through references. A program that keeps MPI's rules has no such race on
//! the same bytes. One that breaks them gets unspecified bytes, which are valid for every element
//! type; this relies on the kernels never deriving an address or a length from the data they move.
//!
//! Only this module knows how to touch memory that is not the host's. While no GPU driver is in
//! use, each function is the host's kernel behind one branch, and in a build without any, behind none.
#![allow(unsafe_code)]

use std::ops::Range;

use farside_datatype::{self as host, Buffer, Layout, Op, Primitive};
use farside_fabric::device;

mod allocation;
mod counters;
mod grids;
mod mover;
mod nic;
mod request;
mod room;

pub use allocation::alloc_kinds;
pub(crate) use allocation::{Allocation, Wish};
pub(crate) use counters::COUNTERS;
pub use counters::DeviceTraffic;
use mover::Stream;
pub(crate) use nic::NicView;
pub(crate) use request::{ALIGNMENT_KEY, AllocRequest};
pub(crate) use room::Room;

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

/// Whether any of `buffer` may be in device or managed memory.
#[inline(always)]
pub(crate) fn is_on_device(buffer: Buffer<'_>) -> bool {
    device::in_use() && mover::is_on_device(buffer)
}

/// Ends the process, and with it the job: a device has failed with a transfer half done.
#[cold]
fn give_up(cause: &farside_fabric::Error) -> ! {
    eprintln!("farside: {cause}");
    std::process::abort()
}

/// Defines the datatype engine's kernels for any kind of memory, from what each does with a device.
macro_rules! kernels {
    ($($visibility:vis fn $name:ident($($argument:ident: $type:ty),*) => $on_device:expr;)*) => {$(
        #[doc = concat!("As [`host::", stringify!($name), "`], in any kind of memory.")]
        ///
        /// # Safety
        /// As for that function.
        #[inline(always)]
        $visibility unsafe fn $name($($argument: $type),*) {
            #[inline(never)]
            unsafe fn on_device($($argument: $type),*) {
                // SAFETY: as the caller promises. Either one end is a block, or the positions agree.
                unsafe { $on_device }
            }
            // SAFETY: as the caller promises.
            unsafe {
                if device::in_use() { on_device($($argument),*) } else { host::$name($($argument),*) }
            }
        }
    )*};
}

kernels! {
    pub(crate) fn copy_bytes(to: *mut u8, from: *const u8, len: usize) =>
        mover::copy(Stream::bytes(to, len), Stream::bytes(from, len), len);
    pub(crate) fn copy(to: Buffer<'_>, from: Buffer<'_>, range: Range<usize>) =>
        mover::copy(Stream::new(to, range.start), Stream::new(from, range.start), range.len());
    pub fn pack(from: Buffer<'_>, position: usize, to: *mut u8, len: usize) =>
        mover::copy(Stream::bytes(to, len), Stream::new(from, position), len);
    pub fn unpack(to: Buffer<'_>, position: usize, from: *const u8, len: usize) =>
        mover::copy(Stream::new(to, position), Stream::bytes(from, len), len);
    pub(crate) fn reduce(
        op: Op, primitive: Primitive, to: Buffer<'_>, from: Buffer<'_>, range: Range<usize>
    ) => {
        let (to, from) = (Stream::new(to, range.start), Stream::new(from, range.start));
        mover::reduce(op, primitive, to, from, range.len())
    };
    pub(crate) fn reduce_packed(
        op: Op, primitive: Primitive, to: Buffer<'_>, position: usize, from: *const u8, len: usize
    ) => mover::reduce(op, primitive, Stream::new(to, position), Stream::bytes(from, len), len);
    pub(crate) fn reduce_block(
        op: Op, primitive: Primitive, to: *mut u8, from: *const u8, len: usize
    ) => mover::reduce(op, primitive, Stream::bytes(to, len), Stream::bytes(from, len), len);
}

/// As [`copy_bytes`], and asks no driver about the addresses if `on_host` vouches for both.
///
/// # Safety
/// As for `copy_bytes`.
#[inline(always)]
pub(crate) unsafe fn copy_block(on_host: bool, to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: as the caller promises.
    unsafe {
        if device::in_use() && !on_host {
            copy_bytes(to, from, len);
        } else {
            host::copy_bytes(to, from, len);
        }
    }
}

/// As [`copy`], and asks no driver about the addresses if `on_host` vouches for both.
///
/// # Safety
/// As for `copy`.
#[inline(always)]
pub(crate) unsafe fn copy_laid(on_host: bool, to: Buffer<'_>, from: Buffer<'_>, len: usize) {
    // SAFETY: as the caller promises.
    unsafe {
        if device::in_use() && !on_host {
            copy(to, from, 0..len)
        } else {
            host::copy(to, from, 0..len)
        }
    }
}

/// Packs `len` bytes of `source` from `position` on, with no detour if it has no gaps.
///
/// # Safety
/// As for [`pack`].
#[inline]
pub(crate) unsafe fn gather(source: Buffer<'_>, position: usize, to: *mut u8, len: usize) {
    // SAFETY: in a gapless buffer, packed positions are offsets.
    unsafe {
        if device::in_use() {
            mover::copy_through_pinned(Stream::bytes(to, len), Stream::new(source, position), len);
        } else if source.layout.is_gapless() {
            host::copy_bytes(to, source.base.wrapping_add(position), len);
        } else {
            host::pack(source, position, to, len);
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
        if device::in_use() {
            let from = Stream::bytes(bytes.as_ptr(), bytes.len());
            mover::copy_through_pinned(Stream::new(sink, position), from, bytes.len());
        } else if sink.layout.is_gapless() {
            host::copy_bytes(sink.base.wrapping_add(position), bytes.as_ptr(), bytes.len());
        } else {
            host::unpack(sink, position, bytes.as_ptr(), bytes.len());
        }
    }
}
