//! The collectives between the neighbours of a topology.
#![allow(unsafe_code)]

use std::ffi::c_void;

use farside::raw::HeldBuffer;
use farside::raw::collective::Exchange;

use super::Form;
use super::blocks::{Blocks, Equal, Listed, One, Types, with_blocks};
use crate::abi::*;
use crate::argument::Integer;
use crate::error::Result;

with_blocks! {
    allgather = exchange(One(count: N, datatype: Datatype), Equal(each: N, of: Datatype));
    allgatherv = exchange(One(count: N, datatype: Datatype), Listed(counts: *const N, at: *const impl Integer, of: Datatype));
    alltoall = exchange(Equal(count: N, datatype: Datatype), Equal(each: N, of: Datatype));
    alltoallvw = exchange(
        Listed(sent: *const N, from: *const impl Integer, types: impl Types),
        Listed(counts: *const N, at: *const impl Integer, of: impl Types)
    );
}

unsafe fn exchange(send: impl Blocks, recv: impl Blocks, comm: Comm, form: impl Form) -> Result {
    let around = comm.neighbourhood()?;
    // On a ring of one or two, both neighbours are the same rank. What it sends downwards first comes from above.
    let turn = usize::from(around.is_cartesian);
    // SAFETY: the caller's promise.
    form.apply(comm, |_| unsafe {
        Ok(Exchange {
            send: addressed(&send, &around.destinations, 0)?,
            recv: addressed(&recv, &around.sources, turn)?,
        })
    })
}

/// The block of each of `ranks` that is not `MPI_PROC_NULL`. A `turn` of 1 swaps the two of each dimension.
unsafe fn addressed(
    blocks: &impl Blocks,
    ranks: &[Option<u32>],
    turn: usize,
) -> Result<Vec<(u32, HeldBuffer)>> {
    let mut addressed = Vec::with_capacity(ranks.len());
    for index in (0..ranks.len()).map(|place| place ^ turn) {
        if let Some(rank) = ranks[index] {
            // SAFETY: the caller's promise.
            addressed.push((rank, unsafe { blocks.block(index) }?));
        }
    }
    Ok(addressed)
}
