//! Shortcuts to the fast paths of messages, for elements of one predefined type.
//!
//! What a fast path turns down takes the `general` way, which has all the checks. A negative rank becomes one
//! that no fast path takes.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use farside::raw::{self, Receipt, SendMode};

use crate::abi::*;
use crate::argument::{Integer, Out};
use crate::errhandler::Scope;
use crate::error::Result;
use crate::exports::shortcut;
use crate::handle::Handle;
use crate::request::{Purpose, Started};

#[inline(always)]
unsafe fn try_send(
    (data, count, datatype): (*const c_void, impl Integer, Datatype),
    (to, tag, comm): (c_int, c_int, Comm),
    mode: SendMode,
) -> Option<()> {
    let (len, comm) = (datatype.block(data, count)?, &comm.find()?.comm);
    // SAFETY: the caller's promise.
    unsafe { comm.try_send(data.cast(), len, to as u32, tag, mode) }.then_some(())
}

/// The arguments of a fast path of receives.
type Receive<'a> = (&'a raw::Comm, usize, Option<u32>, Option<c_int>);

#[inline(always)]
fn receive<'call>(
    (into, count, datatype): (*mut c_void, impl Integer, Datatype),
    (from, tag, comm): (c_int, c_int, Comm),
) -> Option<Receive<'call>> {
    let (len, comm) = (datatype.block(into, count)?, &comm.find()?.comm);
    Some((comm, len, (from != ANY_SOURCE).then_some(from as u32), (tag != ANY_TAG).then_some(tag)))
}

#[inline(always)]
fn started(request: raw::Request, (from, tag, comm): (c_int, c_int, Comm)) -> Started {
    Started::new(request, Purpose::Receive { from, tag }, Scope::Comm(comm))
}

#[inline(always)]
unsafe fn try_recv_at_once(
    into: (*mut c_void, impl Integer, Datatype),
    ends: (c_int, c_int, Comm),
    status: *mut Status,
) -> Option<Result> {
    // SAFETY: the caller's promise.
    let ((comm, len, from, tag), status) = (receive(into, ends)?, unsafe { Out::optional(status) });
    // SAFETY: the caller's promise.
    Some(match unsafe { comm.try_recv_at_once(into.0.cast(), len, from, tag) }? {
        Receipt::Posted(request) => started(request, ends).wait(status),
        Receipt::Received(outcome) => {
            crate::status::report(status, outcome);
            Ok(())
        }
    })
}

/// Defines each shortcut from an expression that gives the call's result, unless it has done nothing.
macro_rules! shortcuts {
    ($($name:ident $function:literal ($buffer:ident: $address:ty, $ends:ident $(, $last:ident: $type:ty)?) $attempt:block)+) => {$(
        #[inline(always)]
        #[allow(clippy::too_many_arguments, reason = "those of MPI")]
        pub unsafe fn $name<N: Integer>(
            address: $address, count: N, datatype: Datatype, rank: c_int, tag: c_int, comm: Comm, $($last: $type,)?
            general: impl Fn($address, N, Datatype, c_int, c_int, Comm $(, $type)?) -> c_int,
        ) -> c_int {
            let ($buffer, $ends) = ((address, count, datatype), (rank, tag, comm));
            // SAFETY: the caller's promise.
            shortcut($function, Scope::Comm(comm), #[inline(always)] || unsafe { $attempt })
                .unwrap_or_else(|| general(address, count, datatype, rank, tag, comm $(, $last)?))
        }
    )+};
}

shortcuts! {
    send "MPI_Send" (data: *const c_void, ends) {
        let (to, tag, comm) = ends;
        try_send(data, ends, SendMode::Standard)?;
        Some(Started::new(raw::Request::DONE, Purpose::Send { to, tag }, Scope::Comm(comm)).wait(None))
    }
    isend "MPI_Isend" (data: *const c_void, ends, request: *mut Request) {
        let ((to, tag, comm), request) = (ends, Out::optional(request)?);
        try_send(data, ends, SendMode::Nonblocking)?;
        Some(Started::new(raw::Request::DONE, Purpose::Send { to, tag }, Scope::Comm(comm)).hand_over(request))
    }
    recv "MPI_Recv" (into: *mut c_void, ends, status: *mut Status) {
        try_recv_at_once(into, ends, status)
    }
    irecv "MPI_Irecv" (into: *mut c_void, ends, request: *mut Request) {
        let ((comm, len, from, tag), request) = (receive(into, ends)?, Out::optional(request)?);
        Some(started(comm.try_recv(into.0.cast(), len, from, tag)?, ends).hand_over(request))
    }
}

/// Sends only once the receive is known to be valid.
#[inline(always)]
#[allow(clippy::too_many_arguments, reason = "those of MPI")]
#[rustfmt::skip]
pub unsafe fn sendrecv<N: Integer>(
    data: *const c_void, send_count: N, send_type: Datatype, to: c_int, send_tag: c_int,
    into: *mut c_void, count: N, datatype: Datatype, from: c_int, tag: c_int, comm: Comm, status: *mut Status,
    general: impl Fn(*const c_void, N, Datatype, c_int, c_int, *mut c_void, N, Datatype, c_int, c_int, Comm, *mut Status) -> c_int,
) -> c_int {
    let (buffer, ends) = ((into, count, datatype), (from, tag, comm));
    // SAFETY: the caller's promise.
    shortcut("MPI_Sendrecv", Scope::Comm(comm), #[inline(always)] || unsafe {
        receive(buffer, ends).filter(|&(comm, _, from, tag)| comm.can_match(from, tag))?;
        try_send((data, send_count, send_type), (to, send_tag, comm), SendMode::Standard)?;
        try_recv_at_once(buffer, ends, status)
            .or_else(|| Some(super::recv(into, count, datatype, from, tag, comm, Out::optional(status))))
    })
    .unwrap_or_else(|| general(data, send_count, send_type, to, send_tag, into, count, datatype, from, tag, comm, status))
}
