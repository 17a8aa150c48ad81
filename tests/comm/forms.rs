//! The collectives as plain calls, in the form that this thread has chosen.
//!
//! Their buffers must hold all their blocks. One that is `None` is in place, or is only the root's.

use std::cell::Cell;
use std::ops::Range;

use farside::Result;
use farside::raw::collective::*;
use farside::raw::{Buffer, Comm, HeldBuffer, Reduction};

#[derive(Clone, Copy)]
pub enum Form {
    Blocking,
    Nonblocking,
    Persistent,
}

thread_local! {
    pub static FORM: Cell<Form> = const { Cell::new(Form::Blocking) };
}

pub fn complete(comm: &Comm, collective: impl Collective) -> Result<()> {
    let request = match FORM.get() {
        Form::Blocking => return comm.run(&collective),
        Form::Nonblocking => comm.start(collective)?,
        Form::Persistent => comm.prepare(collective)?.start(),
    };
    comm.runtime().wait(&"a collective", &request).map(drop)
}

pub unsafe fn held(buffer: Buffer) -> HeldBuffer {
    // SAFETY: the caller keeps it for the collective.
    unsafe { HeldBuffer::new(buffer) }
}

pub unsafe fn equal(comm: &Comm, first: Option<Buffer>) -> Parts {
    // SAFETY: the caller keeps them for the collective.
    unsafe {
        Parts::equal(first.unwrap_or(Buffer::bytes(std::ptr::null_mut(), 0)), comm.peers().len())
    }
}

pub unsafe fn listed(blocks: &[Buffer]) -> Parts {
    // SAFETY: the caller keeps them for the collective.
    Parts::listed(blocks.iter().map(|&block| unsafe { held(block) }).collect())
}

/// `mine` is the base of a buffer like `result`.
pub unsafe fn terms(mine: Option<*const u8>, result: Buffer, op: &Reduction) -> Result<Terms> {
    let base = mine.map_or(result.base, <*const u8>::cast_mut);
    // SAFETY: the caller keeps both for the collective.
    unsafe { Terms::new(Buffer { base, ..result }, result.base, op.clone()) }
}

macro_rules! calls {
    (|$comm:ident| $($name:ident($($argument:ident: $type:ty),*) $collective:expr;)+) => {
        pub trait Calls {
            $(unsafe fn $name(&self, $($argument: $type),*) -> Result<()>;)+
        }

        impl Calls for Comm {$(
            unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                let $comm = self;
                // SAFETY: the caller keeps the buffers for the call.
                complete($comm, unsafe { $collective })
            }
        )+}
    };
}

calls! { |comm|
    broadcast(buffer: Buffer, root: u32) Broadcast { buffer: held(buffer), root: Root::Rank(root) };
    gather(mine: Option<Buffer>, first: Option<Buffer>, root: u32)
        Gather { mine: mine.map(|it| held(it)), all: equal(comm, first), root: Root::Rank(root) };
    gatherv(mine: Option<Buffer>, all: &[Buffer], root: u32)
        Gather { mine: mine.map(|it| held(it)), all: listed(all), root: Root::Rank(root) };
    scatter(first: Option<Buffer>, mine: Option<Buffer>, root: u32)
        Scatter { all: equal(comm, first), mine: mine.map(|it| held(it)), root: Root::Rank(root) };
    scatterv(all: &[Buffer], mine: Option<Buffer>, root: u32)
        Scatter { all: listed(all), mine: mine.map(|it| held(it)), root: Root::Rank(root) };
    allgather(mine: Option<Buffer>, first: Buffer) Allgather { mine: mine.map(|it| held(it)), all: equal(comm, Some(first)) };
    allgatherv(mine: Option<Buffer>, all: &[Buffer]) Allgather { mine: mine.map(|it| held(it)), all: listed(all) };
    alltoall(send: Option<Buffer>, recv: Buffer)
        Alltoall { send: send.map(|_| equal(comm, send)), recv: equal(comm, Some(recv)) };
    alltoallv(send: Option<&[Buffer]>, recv: &[Buffer]) Alltoall { send: send.map(|it| listed(it)), recv: listed(recv) };
    reduce(mine: Buffer, result: *mut u8, op: &Reduction, root: u32)
        Reduce { terms: Terms::new(mine, result, op.clone())?, root: Root::Rank(root) };
    allreduce(mine: Option<*const u8>, result: Buffer, op: &Reduction) Allreduce(terms(mine, result, op)?);
    reduce_scatter(mine: Buffer, part: impl Fn(u32) -> Range<usize>, result: *mut u8, op: &Reduction) {
        let parts = Vec::from_iter((0..comm.size()).map(part));
        ReduceScatter { terms: Terms::new(mine, result, op.clone())?, part: move |rank| parts[rank as usize].clone() }
    };
    scan(mine: Option<*const u8>, result: Buffer, op: &Reduction, inclusive: bool) Scan { terms: terms(mine, result, op)?, inclusive };
}
