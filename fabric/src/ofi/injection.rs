//! The description of an injected write, of which each write changes only a few fields.
#![allow(unsafe_code)]

use std::ffi::c_void;

use farside_libfabric_sys::*;

use super::endpoint::{Endpoint, Remote};
use crate::{Error, Result};

type WriteMessage = unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize;

/// A write of no more than the provider's `inject_size`, from the host's memory. That needs no
/// registration, and is free again when the write has been posted.
pub(super) struct Injection {
    endpoint: *mut fid_ep,
    write: WriteMessage,
    message: fi_msg_rma,
    here: iovec,
    there: fi_rma_iov,
}

impl Injection {
    pub fn new(endpoint: &Endpoint) -> Result<Self> {
        let endpoint = endpoint.object.raw();
        // SAFETY: the endpoint is enabled, so its tables are final.
        let write = unsafe { (*endpoint).rma.as_ref() }.and_then(|table| table.writemsg);
        Ok(Self {
            endpoint,
            write: write.ok_or_else(|| Error::Link("the endpoint has no fi_writemsg".into()))?,
            message: fi_msg_rma { iov_count: 1, rma_iov_count: 1, ..Default::default() },
            here: Default::default(),
            there: Default::default(),
        })
    }

    #[inline(always)]
    pub fn describe(&mut self, (data, len): (*mut u8, usize), to: Remote) {
        self.here = iovec { iov_base: data.cast(), iov_len: len };
        self.there = fi_rma_iov { addr: to.address, len, key: to.key };
        self.message.addr = to.peer;
    }

    #[inline(always)]
    pub fn set_context(&mut self, context: *mut c_void) {
        self.message.context = context;
    }

    pub fn context(&self) -> *mut c_void {
        self.message.context
    }

    /// Returns libfabric's status. A completion follows if that is 0.
    ///
    /// # Safety
    /// The endpoint is open, the bytes are readable, and the context is the provider's until the completion.
    #[inline(always)]
    pub unsafe fn post(&mut self) -> isize {
        (self.message.msg_iov, self.message.rma_iov) = (&self.here, &self.there);
        let flags = u64::from(FI_INJECT | FI_COMPLETION | FI_DELIVERY_COMPLETE);
        // SAFETY: the caller vouches for the memory; the provider copies the description.
        unsafe { (self.write)(self.endpoint, &self.message, flags) }
    }
}
