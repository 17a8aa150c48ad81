//! The ways in which MPI describes a block for each rank.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;

use farside::raw::collective::Parts;
use farside::raw::{Buffer, HeldBuffer};

use crate::abi::*;
use crate::argument::{Integer, array};
use crate::error::{Result, ensure};

/// Arguments that describe blocks. Those of no block are not looked at.
///
/// # Safety
/// The methods ask that the arguments describe the blocks that they are asked for, and that those stay valid
/// while their collective runs.
pub trait Blocks {
    fn is_in_place(&self) -> bool;

    unsafe fn block(&self, index: usize) -> Result<HeldBuffer>;

    /// Those of so many `ranks`.
    unsafe fn parts(&self, ranks: u32) -> Result<Parts> {
        // SAFETY: the caller's promise.
        let blocks = (0..ranks as usize).map(|rank| unsafe { self.block(rank) });
        blocks.collect::<Result<_>>().map(Parts::listed)
    }
}

/// The same block for every rank.
pub struct One<N>(pub *const c_void, pub N, pub Datatype);

impl<N: Integer> One<N> {
    /// `None` for `MPI_IN_PLACE`.
    #[inline(always)]
    pub unsafe fn unless_in_place(&self) -> Result<Option<HeldBuffer>> {
        // SAFETY: the caller's promise.
        Ok(if self.is_in_place() { None } else { Some(unsafe { self.block(0) }?) })
    }
}

impl<N: Integer> Blocks for One<N> {
    #[inline(always)]
    fn is_in_place(&self) -> bool {
        self.0 == IN_PLACE
    }

    #[inline(always)]
    unsafe fn block(&self, _: usize) -> Result<HeldBuffer> {
        let &Self(base, count, datatype) = self;
        // SAFETY: the caller's promise.
        Ok(unsafe { HeldBuffer::new(datatype.buffer(base, count)?) })
    }
}

/// Blocks of one count and datatype, one after another.
pub struct Equal<N>(pub *const c_void, pub N, pub Datatype);

impl<N: Integer> Equal<N> {
    /// The first block, if so many fit in memory.
    #[inline(always)]
    fn first_of(&self, blocks: usize) -> Result<Buffer<'_>> {
        let &Self(base, count, datatype) = self;
        let count = count.count("the count")?;
        let all = datatype
            .buffer(base, Count::try_from(count.saturating_mul(blocks)).unwrap_or(Count::MAX))?;
        Ok(Buffer { count, ..all })
    }
}

impl<N: Integer> Blocks for Equal<N> {
    #[inline(always)]
    fn is_in_place(&self) -> bool {
        self.0 == IN_PLACE
    }

    unsafe fn block(&self, index: usize) -> Result<HeldBuffer> {
        let first = self.first_of(index + 1)?;
        let base =
            first.base.wrapping_offset((index * first.count) as isize * first.layout.extent());
        // SAFETY: the caller's promise.
        Ok(unsafe { HeldBuffer::new(Buffer { base, ..first }) })
    }

    #[inline(always)]
    unsafe fn parts(&self, ranks: u32) -> Result<Parts> {
        let first =
            if ranks == 0 { Buffer::bytes(null_mut(), 0) } else { self.first_of(ranks as usize)? };
        // SAFETY: the caller's promise.
        Ok(unsafe { Parts::equal(first, ranks) })
    }
}

/// A base, and each block's count, displacement and type.
pub struct Listed<N, D, T>(pub *const c_void, pub *const N, pub *const D, pub T);

/// The one datatype of a `v` form, whose displacements count its extents, or those of a `w` form, whose count bytes.
pub trait Types: Copy {
    /// The type of a block, and the bytes in a unit of its displacement.
    unsafe fn of(self, index: usize) -> Result<(Datatype, isize)>;
}

impl Types for Datatype {
    unsafe fn of(self, _: usize) -> Result<(Datatype, isize)> {
        Ok((self, self.layout()?.extent()))
    }
}

impl Types for *const Datatype {
    unsafe fn of(self, index: usize) -> Result<(Datatype, isize)> {
        // SAFETY: the caller's promise.
        Ok((unsafe { array(self, index + 1, "types") }?[index], 1))
    }
}

impl<N: Integer, D: Integer, T: Types> Blocks for Listed<N, D, T> {
    fn is_in_place(&self) -> bool {
        self.0 == IN_PLACE
    }

    unsafe fn block(&self, index: usize) -> Result<HeldBuffer> {
        let &Self(base, counts, displacements, types) = self;
        // SAFETY: the caller's promise.
        unsafe {
            let count = array(counts, index + 1, "counts")?[index];
            let displacement = array(displacements, index + 1, "displacements")?[index];
            let (datatype, unit) = types.of(index)?;
            // Programs give no datatype for a rank that gets nothing.
            if count.wide() == 0 {
                return Ok(HeldBuffer::empty());
            }
            ensure!(!self.is_in_place(), ERR_BUFFER, "MPI_IN_PLACE is not allowed for this buffer");
            let offset = (displacement.wide() as isize).wrapping_mul(unit);
            One(base.wrapping_byte_offset(offset), count, datatype).block(0)
        }
    }
}

/// Defines functions with MPI's arguments, each from a general one. That takes the blocks to send and those to
/// receive, which are made here from the arguments in the two lists, and then the remaining arguments.
macro_rules! with_blocks {
    ($(
        $name:ident = $general:ident(
            $sent:ident($($send:ident: $send_type:ty),+), $received:ident($($recv:ident: $recv_type:ty),+) $(, $root:ident)?
        );
    )+) => {$(
        #[inline(always)]
        pub unsafe fn $name<N: Integer>(
            send: *const c_void, $($send: $send_type,)+ recv: *mut c_void, $($recv: $recv_type,)+
            $($root: std::ffi::c_int,)? comm: Comm, form: impl Form,
        ) -> Result {
            // SAFETY: the caller's promise.
            unsafe { $general($sent(send, $($send),+), $received(recv, $($recv),+), $($root,)? comm, form) }
        }
    )+};
}

pub(super) use with_blocks;
