//! Persistent messages. Their arguments are checked once, and they outlive their datatype and communicator.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;

use farside::Layout;
use farside::raw::{self, Buffer, SendMode};

use super::pattern;
use crate::abi::*;
use crate::argument::{self, Integer, Out};
use crate::errhandler::Scope;
use crate::error::Result;
use crate::handle::Handle;
use crate::request::{Purpose, persistent};

/// A buffer of the program, and the communicator over which it travels.
struct Channel {
    comm: raw::Comm,
    base: usize,
    count: usize,
    layout: Layout,
    /// Its length, if a fast path may take it.
    block: Option<usize>,
}

impl Channel {
    fn new(
        base: *const c_void,
        count: impl Integer,
        datatype: Datatype,
        comm: Comm,
    ) -> Result<Self> {
        let (block, buffer) = (datatype.block(base, count), datatype.buffer(base, count)?);
        let (count, layout) = (buffer.count, buffer.layout.clone());
        Ok(Self { comm: comm.raw()?, base: base.expose_provenance(), count, layout, block })
    }

    #[inline(always)]
    fn buffer(&self) -> Buffer<'_> {
        Buffer::new(ptr::with_exposed_provenance_mut(self.base), self.count, &self.layout)
    }

    /// Gives the program a request for sends, each of which `start`s unless it is to `MPI_PROC_NULL`.
    fn sending(
        self,
        (to, tag, comm): (c_int, c_int, Comm),
        request: Out<Request>,
        start: impl Fn(&Self, u32) -> Result<raw::Request> + Send + 'static,
    ) -> Result {
        let peer = argument::peer(to)?;
        peer.map(|peer| self.comm.pattern(Some(peer), Some(tag))).transpose()?;
        let start = move || peer.map_or(Ok(raw::Request::DONE), |peer| start(&self, peer));
        persistent::create(Purpose::Send { to, tag }, Scope::Comm(comm), start, request)
    }
}

/// Defines each kind of send from the expression that makes its way to start.
macro_rules! sends {
    ($($name:ident |$tag:ident, $comm:ident| $start:block)+) => {$(
        pub unsafe fn $name(
            data: *const c_void, count: impl Integer, datatype: Datatype, to: c_int, $tag: c_int, $comm: Comm, request: Out<Request>,
        ) -> Result {
            // SAFETY: the caller's promise, for each time that the request is active.
            Channel::new(data, count, datatype, $comm)?.sending((to, $tag, $comm), request, unsafe { $start })
        }
    )+};
}

sends! {
    send |tag, comm| {
        move |channel, to| {
            let (comm, data, mode) = (&channel.comm, channel.buffer(), SendMode::Nonblocking);
            match channel.block {
                Some(len) if comm.try_send(data.base, len, to, tag, mode) => Ok(raw::Request::DONE),
                _ => Ok(comm.send(data, to, tag, mode)?),
            }
        }
    }
    ssend |tag, comm| {
        move |channel, to| Ok(channel.comm.send(channel.buffer(), to, tag, SendMode::Synchronous)?)
    }
    bsend |tag, comm| {
        let attachment = comm.get()?.attachment.clone();
        move |channel, to| {
            attachment.send(&channel.comm, channel.buffer(), channel.block, to, tag).map(|()| raw::Request::DONE)
        }
    }
}

pub unsafe fn recv(
    into: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
    from: c_int,
    tag: c_int,
    comm: Comm,
    request: Out<Request>,
) -> Result {
    let (channel, pattern) = (Channel::new(into, count, datatype, comm)?, pattern(from, tag)?);
    pattern.map(|(from, tag)| channel.comm.pattern(from, tag)).transpose()?;
    let start = move || {
        let Some((from, tag)) = pattern else { return Ok(raw::Request::DONE) };
        let (comm, into) = (&channel.comm, channel.buffer());
        // SAFETY: the caller's promise, for each time that the request is active.
        unsafe {
            match channel.block.and_then(|len| comm.try_recv(into.base, len, from, tag)) {
                Some(posted) => Ok(posted),
                None => Ok(comm.recv(into, from, tag)?),
            }
        }
    };
    persistent::create(Purpose::Receive { from, tag }, Scope::Comm(comm), start, request)
}
