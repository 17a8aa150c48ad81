//! The collectives that only move data. Arguments that MPI says a rank ignores are not looked at.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use farside::Layout;
use farside::raw::{self, Buffer};

use crate::abi::*;
use crate::argument::{Integer, Out, array};
use crate::errhandler::Scope;
use crate::error::Result;
use crate::request::{Purpose, Started};

/// A buffer with its own layout, since another thread may free the datatype while a collective waits.
pub struct Block {
    base: *mut u8,
    count: usize,
    layout: Layout,
}

impl Block {
    pub fn new(base: *const c_void, count: impl Integer, datatype: Datatype) -> Result<Self> {
        let Buffer { base, count, layout } = datatype.buffer(base, count)?;
        Ok(Self { base, count, layout: layout.clone() })
    }

    /// `None` for `MPI_IN_PLACE`.
    fn unless_in_place(
        base: *const c_void,
        count: impl Integer,
        datatype: Datatype,
    ) -> Result<Option<Self>> {
        (base != IN_PLACE).then(|| Self::new(base, count, datatype)).transpose()
    }

    pub fn buffer(&self) -> Buffer<'_> {
        Buffer::new(self.base, self.count, &self.layout)
    }
}

fn buffer(block: &Option<Block>) -> Option<Buffer<'_>> {
    block.as_ref().map(Block::buffer)
}

fn buffers(blocks: &[Block]) -> Vec<Buffer<'_>> {
    blocks.iter().map(Block::buffer).collect()
}

/// The datatypes of a `v` form, whose displacements count extents, or of a `w` form, whose count bytes.
#[derive(Clone, Copy)]
enum Types {
    One(Datatype),
    Each(*const Datatype),
}

/// The block of each rank.
unsafe fn blocks(
    comm: &raw::Comm,
    base: *const c_void,
    counts: *const impl Integer,
    displacements: *const impl Integer,
    types: Types,
) -> Result<Vec<Block>> {
    let size = comm.size() as usize;
    // SAFETY: the caller's promise.
    let (counts, displacements) =
        unsafe { (array(counts, size, "counts")?, array(displacements, size, "displacements")?) };
    let block = |rank: usize| {
        let (datatype, unit) = match types {
            Types::One(datatype) => (datatype, datatype.layout()?.extent()),
            // SAFETY: the caller's promise.
            Types::Each(types) => (unsafe { array(types, size, "types") }?[rank], 1),
        };
        // Programs give no datatype for a rank that gets nothing.
        let datatype =
            if datatype == DATATYPE_NULL && counts[rank].wide() == 0 { BYTE } else { datatype };
        let offset = (displacements[rank].wide() as isize).wrapping_mul(unit);
        Block::new(base.wrapping_byte_offset(offset), counts[rank], datatype)
    };
    (0..size).map(block).collect()
}

/// The communicator and root of a rooted collective, and whether this rank is the root.
pub fn rooted(comm: Comm, root: c_int) -> Result<(raw::Comm, u32, bool)> {
    let comm = comm.raw()?;
    // The layer below refuses an intercommunicator, whose roots may be negative.
    let root = if comm.is_inter() { u32::MAX } else { root.natural(ERR_ROOT, "root")? as u32 };
    let is_root = comm.rank() == root;
    Ok((comm, root, is_root))
}

/// Ends the call that started a nonblocking collective.
pub fn hand_over(started: raw::Request, comm: Comm, request: Out<Request>) -> Result {
    Started::new(started, Purpose::Collective, Scope::Comm(comm)).hand_over(request)
}

pub fn barrier(comm: Comm) -> Result {
    Ok(comm.raw()?.barrier()?)
}

pub fn ibarrier(comm: Comm, request: Out<Request>) -> Result {
    hand_over(comm.raw()?.ibarrier()?, comm, request)
}

pub unsafe fn bcast(
    data: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
    root: c_int,
    comm: Comm,
) -> Result {
    let (comm, root, _) = rooted(comm, root)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { comm.broadcast(Block::new(data, count, datatype)?.buffer(), root) }?)
}

pub unsafe fn ibcast(
    data: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
    root: c_int,
    handle: Comm,
    request: Out<Request>,
) -> Result {
    let (comm, root, _) = rooted(handle, root)?;
    // SAFETY: the caller's promise.
    hand_over(unsafe { comm.ibroadcast(datatype.buffer(data, count)?, root) }?, handle, request)
}

pub unsafe fn gather<N: Integer>(
    send: *const c_void,
    send_count: N,
    send_type: Datatype,
    recv: *mut c_void,
    recv_count: N,
    recv_type: Datatype,
    root: c_int,
    comm: Comm,
) -> Result {
    let (comm, root, is_root) = rooted(comm, root)?;
    let mine = Block::unless_in_place(send, send_count, send_type)?;
    let first = is_root.then(|| Block::new(recv, recv_count, recv_type)).transpose()?;
    // SAFETY: the caller's promise.
    Ok(unsafe { comm.gather(buffer(&mine), buffer(&first), root) }?)
}

pub unsafe fn scatter<N: Integer>(
    send: *const c_void,
    send_count: N,
    send_type: Datatype,
    recv: *mut c_void,
    recv_count: N,
    recv_type: Datatype,
    root: c_int,
    comm: Comm,
) -> Result {
    let (comm, root, is_root) = rooted(comm, root)?;
    let first = is_root.then(|| Block::new(send, send_count, send_type)).transpose()?;
    let mine = Block::unless_in_place(recv, recv_count, recv_type)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { comm.scatter(buffer(&first), buffer(&mine), root) }?)
}

pub unsafe fn gatherv<N: Integer>(
    send: *const c_void,
    send_count: N,
    send_type: Datatype,
    recv: *mut c_void,
    counts: *const N,
    displacements: *const impl Integer,
    recv_type: Datatype,
    root: c_int,
    comm: Comm,
) -> Result {
    let (comm, root, is_root) = rooted(comm, root)?;
    let mine = Block::unless_in_place(send, send_count, send_type)?;
    // SAFETY: the caller's promise.
    unsafe {
        let all = if is_root {
            blocks(&comm, recv, counts, displacements, Types::One(recv_type))?
        } else {
            Vec::new()
        };
        Ok(comm.gatherv(buffer(&mine), &buffers(&all), root)?)
    }
}

pub unsafe fn scatterv<N: Integer>(
    send: *const c_void,
    counts: *const N,
    displacements: *const impl Integer,
    send_type: Datatype,
    recv: *mut c_void,
    recv_count: N,
    recv_type: Datatype,
    root: c_int,
    comm: Comm,
) -> Result {
    let (comm, root, is_root) = rooted(comm, root)?;
    let mine = Block::unless_in_place(recv, recv_count, recv_type)?;
    // SAFETY: the caller's promise.
    unsafe {
        let all = if is_root {
            blocks(&comm, send, counts, displacements, Types::One(send_type))?
        } else {
            Vec::new()
        };
        Ok(comm.scatterv(&buffers(&all), buffer(&mine), root)?)
    }
}

pub unsafe fn allgatherv<N: Integer>(
    send: *const c_void,
    send_count: N,
    send_type: Datatype,
    recv: *mut c_void,
    counts: *const N,
    displacements: *const impl Integer,
    recv_type: Datatype,
    comm: Comm,
) -> Result {
    let (comm, mine) = (comm.raw()?, Block::unless_in_place(send, send_count, send_type)?);
    // SAFETY: the caller's promise.
    unsafe {
        let all = blocks(&comm, recv, counts, displacements, Types::One(recv_type))?;
        Ok(comm.allgatherv(buffer(&mine), &buffers(&all))?)
    }
}

macro_rules! with_equal_blocks {
    ($($name:ident)+) => {$(
        pub unsafe fn $name<N: Integer>(
            send: *const c_void, send_count: N, send_type: Datatype,
            recv: *mut c_void, recv_count: N, recv_type: Datatype, comm: Comm,
        ) -> Result {
            let (comm, send) = (comm.raw()?, Block::unless_in_place(send, send_count, send_type)?);
            // SAFETY: the caller's promise.
            Ok(unsafe { comm.$name(buffer(&send), Block::new(recv, recv_count, recv_type)?.buffer()) }?)
        }
    )+};
}

with_equal_blocks!(allgather alltoall);

macro_rules! with_listed_blocks {
    ($($name:ident $kind:ident $types:ty;)+) => {$(
        pub unsafe fn $name<N: Integer, D: Integer>(
            send: *const c_void, send_counts: *const N, send_displacements: *const D, send_types: $types,
            recv: *mut c_void, recv_counts: *const N, recv_displacements: *const D, recv_types: $types,
            comm: Comm,
        ) -> Result {
            let comm = comm.raw()?;
            // SAFETY: the caller's promise.
            unsafe {
                let outgoing = || blocks(&comm, send, send_counts, send_displacements, Types::$kind(send_types));
                let outgoing = (send != IN_PLACE).then(outgoing).transpose()?;
                let incoming = blocks(&comm, recv, recv_counts, recv_displacements, Types::$kind(recv_types))?;
                Ok(comm.alltoallv(outgoing.as_deref().map(buffers).as_deref(), &buffers(&incoming))?)
            }
        }
    )+};
}

with_listed_blocks! {
    alltoallv One Datatype;
    alltoallw Each *const Datatype;
}
