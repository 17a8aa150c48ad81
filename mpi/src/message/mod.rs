//! Point-to-point messages. A blocking call is its nonblocking form and a wait; a ready send is a standard one.
#![allow(unsafe_code)]

pub mod buffered;
pub mod persistent;
pub mod shortcut;

use std::ffi::{c_int, c_void};

use farside::raw::{self, Buffer, Claimed, SendMode};

use crate::abi::*;
use crate::argument::{self, Integer, Out};
use crate::datatype::pack;
use crate::errhandler::Scope;
use crate::error::{Error, Result};
use crate::handle::{Handle, handle};
use crate::request::{Purpose, Started};
use crate::{environment, status};

handle!(Message => (Claimed, Comm), MESSAGE_NULL, ERR_ARG, "message");

/// The source and tag that a receive matches, where `None` is any. None at all for `MPI_PROC_NULL`.
#[inline(always)]
fn pattern(source: c_int, tag: c_int) -> Result<Option<(Option<u32>, Option<c_int>)>> {
    let source = if source == ANY_SOURCE { Some(None) } else { argument::peer(source)?.map(Some) };
    Ok(source.map(|source| (source, (tag != ANY_TAG).then_some(tag))))
}

unsafe fn start_send(
    data: Buffer,
    to: c_int,
    tag: c_int,
    comm: Comm,
    mode: SendMode,
) -> Result<Started> {
    let request = match (&comm.get()?.comm, argument::peer(to)?) {
        // SAFETY: the caller's promise.
        (comm, Some(to)) => unsafe { comm.send(data, to, tag, mode) }?,
        (_, None) => raw::Request::DONE,
    };
    Ok(Started::new(request, Purpose::Send { to, tag }, Scope::Comm(comm)))
}

unsafe fn start_receive(into: Buffer, from: c_int, tag: c_int, comm: Comm) -> Result<Started> {
    let request = match (&comm.get()?.comm, pattern(from, tag)?) {
        // SAFETY: the caller's promise.
        (comm, Some((from, tag))) => unsafe { comm.recv(into, from, tag) }?,
        (_, None) => raw::Request::DONE,
    };
    Ok(Started::new(request, Purpose::Receive { from, tag }, Scope::Comm(comm)))
}

/// Starts both halves of a send-receive, or neither. The `copy` lives until the send has completed.
unsafe fn start_both(
    (data, copy): (Buffer, Option<Vec<u8>>),
    (to, send_tag): (c_int, c_int),
    into: Buffer,
    (from, tag): (c_int, c_int),
    comm: Comm,
) -> Result<Started> {
    if let Some((from, tag)) = pattern(from, tag)? {
        comm.get()?.comm.pattern(from, tag)?;
    }
    // SAFETY: the caller's promise.
    let mut send = unsafe { start_send(data, to, send_tag, comm, SendMode::Standard) }?.request;
    if copy.is_some() && !send.is_complete() {
        send = environment::runtime()?.spawn(async move { send.await.map(|_| drop(copy)) });
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { start_receive(into, from, tag, comm) }?.with_companion(send))
}

/// Starts a send-receive on one buffer, by sending a copy.
unsafe fn start_replace(
    buffer: Buffer,
    to: (c_int, c_int),
    from: (c_int, c_int),
    comm: Comm,
) -> Result<Started> {
    // SAFETY: the caller's promise.
    let mut copy = unsafe { pack::packed(buffer) }?;
    let data = Buffer::bytes(copy.as_mut_ptr(), copy.len());
    // SAFETY: the caller's promise, and `data` is the copy.
    unsafe { start_both((data, Some(copy)), to, buffer, from, comm) }
}

unsafe fn start_matched(into: Buffer, message: Out<Message>) -> Result<Started> {
    let from = if message.get() == MESSAGE_NO_PROC { PROC_NULL } else { ANY_SOURCE };
    let (request, scope) = if from == PROC_NULL {
        (raw::Request::DONE, Scope::Process)
    } else {
        let (runtime, (claimed, comm)) = (environment::runtime()?, message.get().remove()?);
        // SAFETY: the caller's promise.
        let request = unsafe { runtime.recv_claimed(claimed, into) };
        (request.map_err(|error| Error::from(error).on(Scope::Comm(comm)))?, Scope::Comm(comm))
    };
    message.set(MESSAGE_NULL);
    Ok(Started::new(request, Purpose::Receive { from, tag: ANY_TAG }, scope))
}

/// Defines the blocking and the nonblocking form of a call from the expression that starts it. That may
/// ask for the `mode` of a standard send.
macro_rules! both_forms {
    ($($blocking:ident $([$status:ident])? $nonblocking:ident ($($argument:ident: $type:ty),+) $(|$mode:ident|)? $start:block)+) => {$(
        pub unsafe fn $blocking<N: Integer>($($argument: $type,)+ $($status: Option<Out<Status>>)?) -> Result {
            $(let $mode = SendMode::Standard;)?
            // SAFETY: the caller's promise.
            unsafe { $start }?.wait(None $(.or($status))?)
        }

        pub unsafe fn $nonblocking<N: Integer>($($argument: $type,)+ request: Out<Request>) -> Result {
            $(let $mode = SendMode::Nonblocking;)?
            // SAFETY: the caller's promise.
            unsafe { $start }?.hand_over(request)
        }
    )+};
}
use both_forms;

both_forms! {
    send isend(data: *const c_void, count: N, datatype: Datatype, to: c_int, tag: c_int, comm: Comm) |mode| {
        start_send(datatype.buffer(data, count)?, to, tag, comm, mode)
    }
    ssend issend(data: *const c_void, count: N, datatype: Datatype, to: c_int, tag: c_int, comm: Comm) {
        start_send(datatype.buffer(data, count)?, to, tag, comm, SendMode::Synchronous)
    }
    recv[status] irecv(into: *mut c_void, count: N, datatype: Datatype, from: c_int, tag: c_int, comm: Comm) {
        start_receive(datatype.buffer(into, count)?, from, tag, comm)
    }
    mrecv[status] imrecv(into: *mut c_void, count: N, datatype: Datatype, message: Out<Message>) {
        start_matched(datatype.buffer(into, count)?, message)
    }
    sendrecv[status] isendrecv(
        data: *const c_void, send_count: N, send_type: Datatype, to: c_int, send_tag: c_int,
        into: *mut c_void, count: N, datatype: Datatype, from: c_int, tag: c_int, comm: Comm
    ) {
        start_both((send_type.buffer(data, send_count)?, None), (to, send_tag), datatype.buffer(into, count)?, (from, tag), comm)
    }
    sendrecv_replace[status] isendrecv_replace(
        buffer: *mut c_void, count: N, datatype: Datatype, to: c_int, send_tag: c_int, from: c_int, tag: c_int, comm: Comm
    ) {
        start_replace(datatype.buffer(buffer, count)?, (to, send_tag), (from, tag), comm)
    }
}

/// Describes a message that a receive would match. Returns whether there is one.
fn look(
    source: c_int,
    tag: c_int,
    comm: Comm,
    wait: bool,
    status: Option<Out<Status>>,
) -> Result<bool> {
    let found = match (&comm.get()?.comm, pattern(source, tag)?) {
        (_, None) => Some(status::FROM_NOBODY),
        // Another thread may free the handle meanwhile.
        (comm, Some((source, tag))) if wait => Some(comm.clone().probe(source, tag)?),
        (comm, Some((source, tag))) => comm.try_probe(source, tag)?,
    };
    Ok(found.inspect(|&found| status::report(status, found)).is_some())
}

/// As [`look`], and keeps the message for a matched receive.
fn claim(
    source: c_int,
    tag: c_int,
    comm: Comm,
    wait: bool,
    status: Option<Out<Status>>,
) -> Result<Message> {
    let claimed = match (comm.raw()?, pattern(source, tag)?) {
        (_, None) => return look(source, tag, comm, wait, status).and(Ok(MESSAGE_NO_PROC)),
        (comm, Some((source, tag))) if wait => Some(comm.claim(source, tag)?),
        (comm, Some((source, tag))) => comm.try_claim(source, tag)?,
    };
    let Some(claimed) = claimed else { return Ok(MESSAGE_NULL) };
    status::report(status, claimed.status());
    Message::new((claimed, comm))
}

pub fn probe(source: c_int, tag: c_int, comm: Comm, status: Option<Out<Status>>) -> Result {
    look(source, tag, comm, true, status).map(drop)
}

pub fn iprobe(
    source: c_int,
    tag: c_int,
    comm: Comm,
    flag: Out<c_int>,
    status: Option<Out<Status>>,
) -> Result {
    flag.give(look(source, tag, comm, false, status)?)
}

pub fn mprobe(
    source: c_int,
    tag: c_int,
    comm: Comm,
    message: Out<Message>,
    status: Option<Out<Status>>,
) -> Result {
    message.give(claim(source, tag, comm, true, status)?)
}

pub fn improbe(
    source: c_int,
    tag: c_int,
    comm: Comm,
    flag: Out<c_int>,
    message: Out<Message>,
    status: Option<Out<Status>>,
) -> Result {
    message.set(claim(source, tag, comm, false, status)?);
    flag.give(message.get() != MESSAGE_NULL)
}
