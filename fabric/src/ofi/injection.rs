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
    /// A leaked box, which points into itself.
    description: *mut Description,
}

#[derive(Default)]
struct Description {
    message: fi_msg_rma,
    here: iovec,
    there: fi_rma_iov,
}

impl Injection {
    pub fn new(endpoint: &Endpoint) -> Result<Self> {
        let endpoint = endpoint.object.raw();
        // SAFETY: the endpoint is enabled, so its tables are final.
        let write = unsafe { (*endpoint).rma.as_ref() }.and_then(|table| table.writemsg);
        let write = write.ok_or_else(|| Error::Link("the endpoint has no fi_writemsg".into()))?;
        let description = Box::into_raw(Box::<Description>::default());
        // SAFETY: it has just been allocated.
        unsafe {
            (*description).message = fi_msg_rma {
                msg_iov: &raw const (*description).here,
                iov_count: 1,
                rma_iov: &raw const (*description).there,
                rma_iov_count: 1,
                ..Default::default()
            };
        }
        Ok(Self { endpoint, write, description })
    }

    #[inline(always)]
    pub fn describe(&mut self, (data, len): (*mut u8, usize), to: Remote, context: *mut c_void) {
        let it = self.description;
        // SAFETY: this value owns it.
        unsafe {
            (*it).here = iovec { iov_base: data.cast(), iov_len: len };
            (*it).there = fi_rma_iov { addr: to.address, len, key: to.key };
            ((*it).message.addr, (*it).message.context) = (to.peer, context);
        }
    }

    pub fn context(&self) -> *mut c_void {
        // SAFETY: this value owns it.
        unsafe { (*self.description).message.context }
    }

    /// Returns libfabric's status. A completion follows if that is 0.
    ///
    /// # Safety
    /// The endpoint is open, the bytes are readable, and the context is the provider's until the completion.
    #[inline(always)]
    pub unsafe fn post(&mut self) -> isize {
        let flags = u64::from(FI_INJECT | FI_COMPLETION | FI_DELIVERY_COMPLETE);
        // SAFETY: the caller vouches for the memory; the provider copies the description.
        unsafe { (self.write)(self.endpoint, &raw const (*self.description).message, flags) }
    }
}

impl Drop for Injection {
    fn drop(&mut self) {
        // SAFETY: this value owns it.
        drop(unsafe { Box::from_raw(self.description) });
    }
}
