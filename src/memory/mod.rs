//! Every copy to or from the user's memory goes through here.
//!
//! Window memory may be read or written by a peer at any time, so it is only ever reached through
//! raw pointers, never through references. A program that keeps MPI's rules has no such race on
//! the same bytes. One that breaks them gets unspecified bytes, which are valid for every element
//! type; this relies on the kernels never deriving an address or a length from the data they move.
//!
//! Only this module knows how to touch memory that is not the host's. While no GPU driver is in
//! use, each kernel is the host's behind one branch, and in a build without any, behind none.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;

use farside_datatype::{self as host, Buffer, Cursor, Op, Primitive};
use farside_fabric::device;

mod allocation;
mod counters;
mod grids;
mod mover;
mod nic;
mod pinned;
mod request;
mod valid;

pub use allocation::alloc_kinds;
pub(crate) use allocation::{Allocation, DriverRequest};
pub use counters::DeviceTraffic;
pub(crate) use counters::{COUNTERS, Count};
use mover::Stream;
pub(crate) use nic::NicView;
pub(crate) use pinned::PinnedBuffer;
pub(crate) use request::{ALIGNMENT_KEY, AllocRequest};
pub use valid::HeldBuffer;
pub(crate) use valid::{HostBlock, ValidBuffer};

/// What is known about where bytes lie. Its methods are the kernels for such memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Residence {
    /// The CPU can touch them, so no driver is asked.
    Host,
    /// They may be in device or managed memory.
    #[default]
    Any,
}

/// Whether any of `buffer` may be in device or managed memory.
#[inline(always)]
pub fn is_on_device(buffer: Buffer<'_>) -> bool {
    device::in_use() && mover::is_on_device(buffer)
}

/// The addresses from the first byte of a valid buffer to its last, for the kernel or a NIC.
pub(crate) fn addresses(Buffer { base, count, layout }: Buffer<'_>) -> Range<usize> {
    let Range { start, end } = layout.span(count).expect("a valid buffer has a span");
    let address = |offset| base.expose_provenance().wrapping_add_signed(offset);
    address(start)..address(end)
}

/// Ends the process, and with it the job: a device has failed with a transfer half done.
#[cold]
fn give_up(cause: &farside_fabric::Error) -> ! {
    eprintln!("farside: {cause}");
    std::process::abort()
}

/// Defines each kernel from what it does on the host, and what it does with a device.
macro_rules! kernels {
    ($(fn $name:ident($($argument:ident: $type:ty),*) => $on_host:expr, $on_device:expr;)*) => {$(
        /// # Safety
        /// As for the datatype engine's kernel.
        #[inline(always)]
        pub unsafe fn $name(self, $($argument: $type),*) {
            #[inline(never)]
            unsafe fn on_device($($argument: $type),*) {
                // SAFETY: as the caller promises. Either one end is a block, or the positions agree.
                unsafe { $on_device }
            }
            // SAFETY: as the caller promises. In a gapless buffer, packed positions are offsets.
            unsafe { if self.needs_driver() { on_device($($argument),*) } else { $on_host } }
        }
    )*};
}

impl Residence {
    /// What is known about both ends of a copy.
    #[inline(always)]
    pub fn and(self, other: Self) -> Self {
        if self == other { self } else { Self::Any }
    }

    /// Whether a driver must be asked about the bytes.
    #[inline(always)]
    pub fn needs_driver(self) -> bool {
        device::in_use() && self == Self::Any
    }

    kernels! {
        fn copy_bytes(to: *mut u8, from: *const u8, len: usize) =>
            host::copy_bytes(to, from, len),
            mover::copy(Stream::bytes(to, len), Stream::bytes(from, len), len);
        fn copy(to: Buffer<'_>, from: Buffer<'_>, range: Range<usize>) =>
            host::copy(to, from, range),
            mover::copy(Stream::new(to, range.start), Stream::new(from, range.start), range.len());
        fn gather(from: Buffer<'_>, position: usize, to: *mut u8, len: usize) =>
            match from.layout.is_gapless() {
                true => host::copy_out(to, from.base.wrapping_add(position), len),
                false if len == 0 => {}
                false => pack_shared(from, position, to, len),
            },
            mover::copy_through_pinned(Stream::bytes(to, len), Stream::new(from, position), len);
        fn scatter(to: Buffer<'_>, position: usize, from: *const u8, len: usize) =>
            match to.layout.is_gapless() {
                true => host::copy_in(to.base.wrapping_add(position), from, len),
                false if len == 0 => {}
                false => unpack_shared(to, position, from, len),
            },
            mover::copy_through_pinned(Stream::new(to, position), Stream::bytes(from, len), len);
        fn reduce(
            op: Op, primitive: Primitive, to: Buffer<'_>, from: Buffer<'_>, range: Range<usize>
        ) => host::reduce(op, primitive, to, from, range), {
            let (to, from) = (Stream::new(to, range.start), Stream::new(from, range.start));
            mover::reduce(op, primitive, to, from, range.len())
        };
        fn reduce_packed(
            op: Op, primitive: Primitive, to: Buffer<'_>, position: usize, from: *const u8, len: usize
        ) => match to.layout.is_gapless() {
                true => host::reduce_block(op, primitive, to.base.wrapping_add(position), from, len),
                false => host::reduce_packed(op, primitive, to, position, from, len),
            },
            mover::reduce(op, primitive, Stream::new(to, position), Stream::bytes(from, len), len);
        fn reduce_block(op: Op, primitive: Primitive, to: *mut u8, from: *const u8, len: usize) =>
            host::reduce_block(op, primitive, to, from, len),
            mover::reduce(op, primitive, Stream::bytes(to, len), Stream::bytes(from, len), len);
    }
}

/// From this length a block is copied on its own to memory that another core shares, and from it.
const LONG_BLOCK: usize = 4 << 10;
/// Shorter blocks are packed in this core's cache first, if there are so many bytes of them. No more than
/// that pass between two cores at a time.
const BOUNCED: Range<usize> = LONG_BLOCK..(64 << 10) + 1;

thread_local! {
    static BOUNCE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// The address of each block of `len` packed bytes from `position`, with its place among those.
fn blocks_of(
    buffer: Buffer<'_>,
    position: usize,
    len: usize,
) -> impl Iterator<Item = (*mut u8, Range<usize>)> {
    let (mut cursor, mut done) = (Cursor::at(buffer.layout, buffer.count, position), 0);
    std::iter::from_fn(move || {
        let (offset, block) = (done < len).then(|| cursor.next_block(len - done))??;
        done += block;
        let address = buffer.base.expose_provenance().wrapping_add_signed(offset);
        Some((std::ptr::with_exposed_provenance_mut(address), done - block..done))
    })
}

/// As [`host::pack`], with the gain of [`host::copy_out`].
///
/// # Safety
/// As for the first.
unsafe fn pack_shared(from: Buffer<'_>, position: usize, to: *mut u8, len: usize) {
    // SAFETY: as the caller promises, and the bounce buffer has room for `len` bytes.
    unsafe {
        if len >= LONG_BLOCK && from.layout.density(from.count) >= LONG_BLOCK {
            blocks_of(from, position, len)
                .for_each(|(block, at)| host::copy_out(to.add(at.start), block, at.len()));
        } else if BOUNCED.contains(&len)
            && let Ok(mut bounce) = BOUNCE.try_with(Cell::take)
        {
            bounce.reserve(len);
            host::pack(from, position, bounce.as_mut_ptr(), len);
            host::copy_out(to, bounce.as_ptr(), len);
            BOUNCE.set(bounce);
        } else {
            host::pack(from, position, to, len);
        }
    }
}

/// As [`host::unpack`], with the gain of [`host::copy_in`].
///
/// # Safety
/// As for that.
unsafe fn unpack_shared(to: Buffer<'_>, position: usize, from: *const u8, len: usize) {
    // SAFETY: as the caller promises.
    unsafe {
        if len >= LONG_BLOCK && to.layout.density(to.count) >= LONG_BLOCK {
            blocks_of(to, position, len)
                .for_each(|(block, at)| host::copy_in(block, from.add(at.start), at.len()));
        } else {
            host::unpack(to, position, from, len);
        }
    }
}

/// As [`host::pack`], in any kind of memory.
///
/// # Safety
/// As for that function.
#[inline]
pub unsafe fn pack(from: Buffer<'_>, position: usize, to: *mut u8, len: usize) {
    // SAFETY: as the caller promises, and one end is a block.
    unsafe {
        match device::in_use() {
            true => mover::copy(Stream::bytes(to, len), Stream::new(from, position), len),
            false => host::pack(from, position, to, len),
        }
    }
}

/// As [`host::unpack`], in any kind of memory.
///
/// # Safety
/// As for that function.
#[inline]
pub unsafe fn unpack(to: Buffer<'_>, position: usize, from: *const u8, len: usize) {
    // SAFETY: as the caller promises, and one end is a block.
    unsafe {
        match device::in_use() {
            true => mover::copy(Stream::new(to, position), Stream::bytes(from, len), len),
            false => host::unpack(to, position, from, len),
        }
    }
}

/// Fills `to`, which another core reads next, from as many bytes.
#[inline(always)]
pub(crate) fn copy_out(to: &mut [u8], from: &[u8]) {
    assert!(to.len() == from.len());
    // SAFETY: both have so many bytes.
    unsafe { host::copy_out(to.as_mut_ptr(), from.as_ptr(), to.len()) }
}
