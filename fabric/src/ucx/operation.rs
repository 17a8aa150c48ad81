//! The operations in flight on one worker. An operation has one or two UCX requests, and ends when
//! all of them have: only then has UCX let go of its buffers. A write may also be held for a read behind it.
#![allow(unsafe_code)]

use std::ffi::c_void;

use farside_ucx_sys as sys;
use slab::Slab;

use super::gather::Parts;
use super::mailbox::{self, Mailbox, Ticket};
use crate::transport::{Endpoint, Token};

/// What UCX reads and writes while an operation is in flight. It never moves.
pub(super) struct Scratch {
    ticket: Ticket,
    /// The head and the tail of a message.
    pub parts: Parts,
    /// An atomic's operand, in its first bytes.
    pub operand: u64,
    /// An atomic's result, in its first bytes.
    pub reply: u64,
}

/// What an operation does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Work {
    /// Waits for the connection. It is the rail's own, and has no event.
    Connect,
    Send,
    /// A write or a read.
    Transfer,
    /// The read behind a burst of writes, with the slot of the newest. It has no event.
    Confirmation(usize),
    /// An atomic on a word of this many bytes.
    Atomic(usize),
}

/// One send, write, read or atomic.
pub(super) struct Operation {
    pub token: Token,
    pub peer: Endpoint,
    pub work: Work,
    /// The first error of any of its requests.
    pub status: sys::ucs_status_t,
    /// The copy that a write is made from, if its source could not be registered.
    staged: Vec<u8>,
    /// The write before this one in its burst.
    earlier: Option<usize>,
    /// The requests that have not ended, and one more while it is held.
    requests: u8,
}

/// The table of operations. It must outlive the worker, which points into it.
#[derive(Default)]
pub(super) struct Operations {
    table: Slab<Operation>,
    /// One for each slot that was ever used, from `Box::into_raw`.
    scratch: Vec<*mut Scratch>,
}

impl Operations {
    /// Takes a slot for an operation that has no request yet.
    pub fn begin(&mut self, mailbox: &Mailbox, peer: Endpoint, token: Token, work: Work) -> usize {
        let operation = Operation {
            token,
            peer,
            work,
            status: sys::UCS_OK,
            staged: Vec::new(),
            earlier: None,
            requests: 0,
        };
        let slot = self.table.insert(operation);
        while self.scratch.len() <= slot {
            self.scratch.push(Box::into_raw(Box::new(Scratch {
                ticket: Ticket { mailbox, slot: self.scratch.len() },
                parts: Default::default(),
                operand: 0,
                reply: 0,
            })));
        }
        slot
    }

    /// The memory that the operation in `slot` may lend to UCX.
    pub fn scratch(&self, slot: usize) -> *mut Scratch {
        self.scratch[slot]
    }

    /// Keeps a copy of `bytes` until the operation in `slot` has ended, and returns its address.
    pub fn stage(&mut self, slot: usize, bytes: &[u8]) -> *mut u8 {
        let staged = &mut self.table[slot].staged;
        staged.extend_from_slice(bytes);
        staged.as_mut_ptr()
    }

    /// The parameters that make a request report its end to `slot`.
    pub fn parameters(&self, slot: usize) -> sys::ucp_request_param_t {
        let mut parameters = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_CALLBACK
                | sys::UCP_OP_ATTR_FIELD_USER_DATA
                | sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE,
            // SAFETY: every pointer in `scratch` is live until `self` is dropped.
            user_data: unsafe { &raw mut (*self.scratch(slot)).ticket }.cast(),
            memory_type: sys::UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        parameters.cb.send = Some(mailbox::on_end);
        parameters
    }

    /// Counts what a UCX call returned, and says whether the call succeeded.
    pub fn started(&mut self, slot: usize, returned: *mut c_void) -> bool {
        let operation = &mut self.table[slot];
        match status_of(returned) {
            Some(status) => operation.note(status),
            None => operation.requests += 1,
        }
        operation.status == sys::UCS_OK
    }

    /// Counts the end of a request.
    pub fn ended(&mut self, slot: usize, status: sys::ucs_status_t) {
        let operation = &mut self.table[slot];
        operation.requests -= 1;
        operation.note(status);
    }

    /// Keeps a write from ending until it is [released](Self::release).
    pub fn hold(&mut self, slot: usize, earlier: Option<usize>) {
        let operation = &mut self.table[slot];
        (operation.requests, operation.earlier) = (operation.requests + 1, earlier);
    }

    /// The read behind a write has ended with `status`. Returns the write before it.
    pub fn release(&mut self, slot: usize, status: sys::ucs_status_t) -> Option<usize> {
        self.ended(slot, status);
        self.table[slot].earlier
    }

    /// Whether a peer still has to answer a write, a read or an atomic.
    pub fn await_answers(&self) -> bool {
        self.table
            .iter()
            .any(|(_, operation)| matches!(operation.work, Work::Transfer | Work::Atomic(_)))
    }

    /// Frees `slot` if its operation has no request left. Its scratch is intact until the next
    /// [`begin`](Self::begin).
    pub fn finish(&mut self, slot: usize) -> Option<Operation> {
        (self.table[slot].requests == 0).then(|| self.table.remove(slot))
    }
}

impl Operation {
    fn note(&mut self, status: sys::ucs_status_t) {
        if self.status == sys::UCS_OK {
            self.status = status;
        }
    }
}

impl Drop for Operations {
    fn drop(&mut self) {
        for scratch in self.scratch.drain(..) {
            // SAFETY: it came from `Box::into_raw`, and the worker that used it is gone.
            drop(unsafe { Box::from_raw(scratch) });
        }
    }
}

/// The status in what a UCX call returned, or `None` if that is a request.
pub(super) fn status_of(returned: sys::ucs_status_ptr_t) -> Option<sys::ucs_status_t> {
    let status = sys::ucs_status_t::try_from(returned.addr() as isize).ok();
    status.filter(|&status| status <= sys::UCS_OK)
}
