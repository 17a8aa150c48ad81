//! The collectives that only move data.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use farside::raw::collective::{
    Allgather, Alltoall, Barrier, Broadcast, Gather, Parts, Root, Scatter,
};
use farside::raw::{self, HeldBuffer};

use super::blocks::{Blocks, Equal, Listed, One, Types, with_blocks};
use super::{Form, root_of};
use crate::abi::*;
use crate::argument::Integer;
use crate::error::Result;

#[inline(always)]
pub fn barrier(comm: Comm, form: impl Form) -> Result {
    form.apply(comm, |_| Ok(Barrier))
}

#[inline(always)]
pub unsafe fn bcast(
    data: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
    root: c_int,
    comm: Comm,
    form: impl Form,
) -> Result {
    form.apply(comm, |comm| {
        let root = root_of(comm, root)?;
        let buffer = match root {
            Root::Beside => HeldBuffer::empty(),
            // SAFETY: the caller's promise.
            _ => unsafe { One(data, count, datatype).block(0) }?,
        };
        Ok(Broadcast { buffer, root })
    })
}

with_blocks! {
    gather = to_root(One(count: N, datatype: Datatype), Equal(each: N, of: Datatype), root);
    gatherv = to_root(One(count: N, datatype: Datatype), Listed(counts: *const N, at: *const impl Integer, of: Datatype), root);
    scatter = from_root(Equal(each: N, of: Datatype), One(count: N, datatype: Datatype), root);
    scatterv = from_root(Listed(counts: *const N, at: *const impl Integer, of: Datatype), One(count: N, datatype: Datatype), root);
    allgather = to_all(One(count: N, datatype: Datatype), Equal(each: N, of: Datatype));
    allgatherv = to_all(One(count: N, datatype: Datatype), Listed(counts: *const N, at: *const impl Integer, of: Datatype));
    alltoall = between_all(Equal(count: N, datatype: Datatype), Equal(each: N, of: Datatype));
    alltoallvw = between_all(
        Listed(sent: *const N, from: *const impl Integer, types: impl Types),
        Listed(counts: *const N, at: *const impl Integer, of: impl Types)
    );
}

/// The root, this rank's own block and the root's blocks, as far as this rank has them.
#[inline(always)]
unsafe fn rooted(
    comm: &raw::Comm,
    root: c_int,
    mine: One<impl Integer>,
    all: impl Blocks,
) -> Result<(Root, Option<HeldBuffer>, Parts)> {
    let root = root_of(comm, root)?;
    // SAFETY: the caller's promise.
    unsafe {
        let mine = if root.serves_this_rank() {
            mine.unless_in_place()?
        } else {
            Some(HeldBuffer::empty())
        };
        Ok((root, mine, all.parts(if root.is_here(comm) { comm.peers().len() } else { 0 })?))
    }
}

#[inline(always)]
unsafe fn to_root(
    mine: One<impl Integer>,
    all: impl Blocks,
    root: c_int,
    comm: Comm,
    form: impl Form,
) -> Result {
    form.apply(comm, |comm| {
        // SAFETY: the caller's promise.
        let (root, mine, all) = unsafe { rooted(comm, root, mine, all) }?;
        Ok(Gather { mine, all, root })
    })
}

#[inline(always)]
unsafe fn from_root(
    all: impl Blocks,
    mine: One<impl Integer>,
    root: c_int,
    comm: Comm,
    form: impl Form,
) -> Result {
    form.apply(comm, |comm| {
        // SAFETY: the caller's promise.
        let (root, mine, all) = unsafe { rooted(comm, root, mine, all) }?;
        Ok(Scatter { all, mine, root })
    })
}

#[inline(always)]
unsafe fn to_all(mine: One<impl Integer>, all: impl Blocks, comm: Comm, form: impl Form) -> Result {
    // SAFETY: the caller's promise.
    form.apply(comm, |comm| unsafe {
        Ok(Allgather { mine: mine.unless_in_place()?, all: all.parts(comm.peers().len())? })
    })
}

#[inline(always)]
unsafe fn between_all(send: impl Blocks, recv: impl Blocks, comm: Comm, form: impl Form) -> Result {
    // SAFETY: the caller's promise.
    form.apply(comm, |comm| unsafe {
        let ranks = comm.peers().len();
        let send = if send.is_in_place() { None } else { Some(send.parts(ranks)?) };
        Ok(Alltoall { send, recv: recv.parts(ranks)? })
    })
}
