//! The collectives that combine data.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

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

/// Reduces the elements of all ranks' parts. Each begins at its `start`, as would one more.
unsafe fn scatter(
    send: *const c_void,
    recv: *mut c_void,
    start: impl Fn(u32) -> usize,
    datatype: Datatype,
    op: Op,
    comm: &raw::Comm,
) -> Result {
    let mine = Block::new(
        if send == IN_PLACE { recv } else { send },
        Count::exactly(start(comm.size()), "the sum of the counts")?,
        datatype,
    )?;
    let part = |rank| start(rank)..start(rank + 1);
    datatype.at(recv, part(comm.rank()).len())?;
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
    // SAFETY: the caller's promise.
    let counts = unsafe { array(counts, comm.size() as usize, "recvcounts") }?;
    let mut starts = vec![0_usize];
    for (rank, count) in counts.iter().enumerate() {
        starts.push(starts[rank].saturating_add(count.count("a count")?));
    }
    // SAFETY: the caller's promise.
    unsafe { scatter(send, recv, |rank| starts[rank as usize], datatype, op, &comm) }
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
    // SAFETY: the caller's promise.
    unsafe { scatter(send, recv, |rank| count.saturating_mul(rank as usize), datatype, op, &comm) }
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
