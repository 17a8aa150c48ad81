//! The collectives that combine data.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;

use farside::raw::collective::{Allreduce, Reduce, ReduceScatter, Root, Scan, Terms};
use farside::raw::{self, Buffer, Reduction};

use super::{Form, root_of};
use crate::abi::*;
use crate::argument::{Integer, array};
use crate::error::{Result, ensure};

/// The terms of a rank that gives `count` elements and gets so many `results`.
#[inline(always)]
unsafe fn terms(
    (send, count): (*const c_void, impl Integer),
    (recv, results): (*mut c_void, usize),
    datatype: Datatype,
    op: Op,
) -> Result<Terms> {
    let mine = datatype.buffer(if send == IN_PLACE { recv } else { send }, count)?;
    datatype.at(recv, results.min(mine.count))?;
    // SAFETY: the caller's promise.
    Ok(unsafe { Terms::new(mine, recv.cast(), op.on(datatype)?) }?)
}

/// As many results as terms.
const ALL: usize = usize::MAX;

#[inline(always)]
pub unsafe fn reduce(
    send: *const c_void,
    recv: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
    op: Op,
    root: c_int,
    comm: Comm,
    form: impl Form,
) -> Result {
    // SAFETY: the caller's promise.
    form.apply(comm, |comm| unsafe {
        let root = root_of(comm, root)?;
        let terms = match root {
            Root::Beside => {
                let any = Reduction::Predefined(farside::Op::BitOr);
                Terms::new(Buffer::bytes(null_mut(), 0), null_mut(), any)?
            }
            Root::Here => terms((recv, count), (recv, ALL), datatype, op)?,
            _ if root.is_here(comm) => terms((send, count), (recv, ALL), datatype, op)?,
            _ => terms((send, count), (send.cast_mut(), 0), datatype, op)?,
        };
        Ok(Reduce { terms, root })
    })
}

#[inline(always)]
pub unsafe fn allreduce(
    send: *const c_void,
    recv: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
    op: Op,
    comm: Comm,
    form: impl Form,
) -> Result {
    // SAFETY: the caller's promise.
    form.apply(comm, |_| unsafe { terms((send, count), (recv, ALL), datatype, op) }.map(Allreduce))
}

pub unsafe fn scan<const INCLUSIVE: bool>(
    send: *const c_void,
    recv: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
    op: Op,
    comm: Comm,
    form: impl Form,
) -> Result {
    form.apply(comm, |comm| {
        // Rank 0 gets no result from an exclusive scan, and need not have room for one.
        let results = if INCLUSIVE || comm.rank() > 0 { ALL } else { 0 };
        // SAFETY: the caller's promise.
        let terms = unsafe { terms((send, count), (recv, results), datatype, op) }?;
        Ok(Scan { terms, inclusive: INCLUSIVE })
    })
}

/// Reduces the elements of all ranks' parts. Each begins at its `start`, as would one more.
unsafe fn in_parts<F: Fn(u32) -> usize>(
    send: *const c_void,
    recv: *mut c_void,
    start: F,
    datatype: Datatype,
    op: Op,
    comm: &raw::Comm,
) -> Result<ReduceScatter<impl Fn(u32) -> Range<usize> + use<F>>> {
    let count = Count::exactly(start(comm.size()), "the sum of the counts")?;
    let part = move |rank| start(rank)..start(rank + 1);
    // SAFETY: the caller's promise.
    let terms = unsafe { terms((send, count), (recv, part(comm.rank()).len()), datatype, op) }?;
    Ok(ReduceScatter { terms, part })
}

pub unsafe fn reduce_scatter(
    send: *const c_void,
    recv: *mut c_void,
    counts: *const impl Integer,
    datatype: Datatype,
    op: Op,
    comm: Comm,
    form: impl Form,
) -> Result {
    // SAFETY: the caller's promise.
    form.apply(comm, |comm| unsafe {
        let mut starts = vec![0_usize];
        for (rank, count) in array(counts, comm.size() as usize, "recvcounts")?.iter().enumerate() {
            starts.push(starts[rank].saturating_add(count.count("a count")?));
        }
        in_parts(send, recv, move |rank| starts[rank as usize], datatype, op, comm)
    })
}

pub unsafe fn reduce_scatter_block(
    send: *const c_void,
    recv: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
    op: Op,
    comm: Comm,
    form: impl Form,
) -> Result {
    // SAFETY: the caller's promise.
    form.apply(comm, |comm| unsafe {
        let count = count.count("recvcount")?;
        in_parts(send, recv, move |rank| count.saturating_mul(rank as usize), datatype, op, comm)
    })
}

pub unsafe fn reduce_local(
    left: *const c_void,
    right: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
    op: Op,
) -> Result {
    let (left, right, reduction) =
        (datatype.buffer(left, count)?, datatype.buffer(right, count)?, op.on(datatype)?);
    ensure!(
        left.base != right.base || left.is_empty(),
        ERR_BUFFER,
        "inbuf and inoutbuf are the same buffer"
    );
    reduction.check(right.layout)?;
    // SAFETY: the caller's promise, and the operation fits the layout.
    unsafe { reduction.apply(left, right) };
    Ok(())
}
