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
        let ((comm, len, from, tag), status) = (receive(into, ends)?, Out::optional(status));
        Some(match comm.try_recv_at_once(into.0.cast(), len, from, tag)? {
            Receipt::Posted(request) => started(request, ends).wait(status),
            Receipt::Received(outcome) => {
                crate::status::report(status, outcome);
                Ok(())
            }
        })
    }
    irecv "MPI_Irecv" (into: *mut c_void, ends, request: *mut Request) {
        let ((comm, len, from, tag), request) = (receive(into, ends)?, Out::optional(request)?);
        Some(started(comm.try_recv(into.0.cast(), len, from, tag)?, ends).hand_over(request))
    }
}
