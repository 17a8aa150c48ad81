//! The collectives that combine data.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ops::Range;

use farside::raw;

use crate::abi::*;
use crate::argument::{Integer, Out, array};
use crate::collective::{Block, hand_over, rooted};
use crate::error::{Result, ensure};

/// The base of the input, or `None` for `MPI_IN_PLACE`.
fn input(
    send: *const c_void,
    count: impl Integer,
    datatype: Datatype,
) -> Result<Option<*const u8>> {
    (send != IN_PLACE).then(|| Ok(datatype.buffer(send, count)?.base.cast_const())).transpose()
}

pub unsafe fn reduce(
    send: *const c_void,
    recv: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
    op: Op,
    root: c_int,
    comm: Comm,
) -> Result {
    let (comm, root, is_root) = rooted(comm, root)?;
    let mine = Block::new(if is_root && send == IN_PLACE { recv } else { send }, count, datatype)?;
    if is_root {
        datatype.buffer(recv, count)?;
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { comm.reduce(mine.buffer(), recv.cast(), &op.on(datatype)?, root) }?)
}

pub unsafe fn allreduce(
    send: *const c_void,
    recv: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
    op: Op,
    comm: Comm,
) -> Result {
    let (comm, result) = (comm.raw()?, Block::new(recv, count, datatype)?);
    // SAFETY: the caller's promise.
    Ok(unsafe {
        comm.allreduce(input(send, count, datatype)?, result.buffer(), &op.on(datatype)?)
    }?)
}

pub unsafe fn iallreduce(
    send: *const c_void,
    recv: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
    op: Op,
    comm: Comm,
    request: Out<Request>,
) -> Result {
    let (mine, result) = (input(send, count, datatype)?, datatype.buffer(recv, count)?);
    // SAFETY: the caller's promise.
    hand_over(unsafe { comm.raw()?.iallreduce(mine, result, &op.on(datatype)?) }?, comm, request)
}

pub unsafe fn scan(
    send: *const c_void,
    recv: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
    op: Op,
    comm: Comm,
) -> Result {
    let (comm, result) = (comm.intra()?, Block::new(recv, count, datatype)?);
    // SAFETY: the caller's promise.
    Ok(unsafe {
        comm.scan(input(send, count, datatype)?, result.buffer(), &op.on(datatype)?, true)
    }?)
}

pub unsafe fn exscan(
    send: *const c_void,
    recv: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
    op: Op,
    comm: Comm,
) -> Result {
    let (comm, mine) = (comm.intra()?, input(send, count, datatype)?);
    // Rank 0 gets no result, and need not have room for one.
    let result =
        Block::new(if comm.rank() == 0 && mine.is_some() { send } else { recv }, count, datatype)?;
    // SAFETY: the caller's promise, and rank 0's result is not written.
    Ok(unsafe { comm.scan(mine, result.buffer(), &op.on(datatype)?, false) }?)
}

/// Reduces `total` elements, of which this rank gets `part`.
unsafe fn scatter(
    send: *const c_void,
    recv: *mut c_void,
    total: usize,
    part: Range<usize>,
    datatype: Datatype,
    op: Op,
    comm: &raw::Comm,
) -> Result {
    let mine = Block::new(
        if send == IN_PLACE { recv } else { send },
        Count::exactly(total, "the sum of the counts")?,
        datatype,
    )?;
    datatype.at(recv, part.len())?;
    // SAFETY: the caller's promise.
    Ok(unsafe { comm.reduce_scatter(mine.buffer(), part, recv.cast(), &op.on(datatype)?) }?)
}

pub unsafe fn reduce_scatter(
    send: *const c_void,
    recv: *mut c_void,
    counts: *const impl Integer,
    datatype: Datatype,
    op: Op,
    comm: Comm,
) -> Result {
    let comm = comm.raw()?;
    let (mut total, mut part) = (0_usize, 0..0);
    // SAFETY: the caller's promise.
    for (rank, count) in (0..).zip(unsafe { array(counts, comm.size() as usize, "recvcounts") }?) {
        let start = total;
        total = total.saturating_add(count.count("a count")?);
        if rank == comm.rank() {
            part = start..total;
        }
    }
    // SAFETY: the caller's promise.
    unsafe { scatter(send, recv, total, part, datatype, op, &comm) }
}

pub unsafe fn reduce_scatter_block(
    send: *const c_void,
    recv: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
    op: Op,
    comm: Comm,
) -> Result {
    let (comm, count) = (comm.raw()?, count.count("recvcount")?);
    let before = |rank: u32| count.saturating_mul(rank as usize);
    // SAFETY: the caller's promise.
    unsafe {
        scatter(
            send,
            recv,
            before(comm.size()),
            before(comm.rank())..before(comm.rank() + 1),
            datatype,
            op,
            &comm,
        )
    }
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
