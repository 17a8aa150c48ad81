//! A UCX worker and its endpoints, and the order in which they are closed.
#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farside_ucx_sys as sys;

use super::context::Context;
use super::inbox::Inbox;
use super::library::Ucp;
use super::mailbox::{self, Buffer, Mailbox, Notice};
use super::operation::status_of;
use crate::transport::Armed;
use crate::{Error, Result};

/// The one active message that rails send on RDMA devices.
pub(super) const MESSAGE_ID: u32 = 0;

/// The longest wait for endpoints to close. A forced close needs no word from the peer, so this
/// only guards against a fault in UCX.
const CLOSING: Duration = Duration::from_secs(1);

/// Owns a `ucp_worker_h`, its endpoints and its context.
pub(super) struct Worker {
    pub ucp: &'static Ucp,
    /// Shared with UCX's callbacks.
    pub mailbox: Arc<Mailbox>,
    handle: sys::ucp_worker_h,
    descriptor: RawFd,
    endpoints: Vec<sys::ucp_ep_h>,
    inbox: Option<Inbox>,
    pub context: Context,
}

impl Worker {
    /// It receives messages that `are_tagged`, or else active ones.
    pub fn new(context: Context, are_tagged: bool) -> Result<Self> {
        let ucp = context.ucp;
        let check = |status| {
            ucp.check(status, Error::Unavailable, "open the NIC (UCX_LOG_LEVEL=warn says why)")
        };
        let params = sys::ucp_worker_params {
            field_mask: (sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE
                | sys::UCP_WORKER_PARAM_FIELD_FLAGS)
                .into(),
            thread_mode: sys::UCS_THREAD_MODE_SERIALIZED,
            flags: sys::UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK.into(),
            ..Default::default()
        };
        let mut handle = null_mut();
        // SAFETY: the context is live, and the mask names only fields that are set.
        check(unsafe { ucp.ucp_worker_create(context.handle, &params, &mut handle) })?;
        #[expect(clippy::arc_with_non_send_sync, reason = "only UCX's callbacks share it")]
        let mailbox = Arc::new(Mailbox::default());
        let mut worker = Self {
            ucp,
            mailbox,
            handle,
            descriptor: -1,
            endpoints: Vec::new(),
            inbox: None,
            context,
        };

        let handler = sys::ucp_am_handler_param {
            field_mask: (sys::UCP_AM_HANDLER_PARAM_FIELD_ID
                | sys::UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
                | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG)
                .into(),
            id: MESSAGE_ID,
            flags: sys::UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(mailbox::on_message),
            arg: Arc::as_ptr(&worker.mailbox).cast_mut().cast(),
        };
        // SAFETY: the worker is live, and the mailbox and the inbox outlive it.
        unsafe {
            match are_tagged {
                true => worker.inbox = Some(Inbox::new(ucp, handle)?),
                false => check(ucp.ucp_worker_set_am_recv_handler(handle, &handler))?,
            }
            check(ucp.ucp_worker_get_efd(handle, &mut worker.descriptor))?;
        }
        Ok(worker)
    }

    /// UCX's address of this worker, on the network only.
    pub fn address(&self) -> Result<Vec<u8>> {
        let mut attributes = sys::ucp_worker_attr {
            field_mask: (sys::UCP_WORKER_ATTR_FIELD_ADDRESS
                | sys::UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS)
                .into(),
            address_flags: sys::UCP_WORKER_ADDRESS_FLAG_NET_ONLY,
            ..Default::default()
        };
        // SAFETY: the worker is live, and a query that succeeds lends an address of that length.
        unsafe {
            let status = self.ucp.ucp_worker_query(self.handle, &mut attributes);
            self.ucp.check(status, Error::Unavailable, "tell its own address")?;
            let sys::ucp_worker_attr { address, address_length, .. } = attributes;
            let copy = std::slice::from_raw_parts(address.cast::<u8>(), address_length).to_vec();
            self.ucp.ucp_worker_release_address(self.handle, address);
            Ok(copy)
        }
    }

    /// Starts to connect. The endpoint stays valid, even after it fails, until it is closed here.
    ///
    /// # Safety
    /// `address` is what [`address`](Self::address) returned on some worker.
    pub unsafe fn endpoint(&mut self, address: &[u8]) -> Result<sys::ucp_ep_h, sys::ucs_status_t> {
        let params = sys::ucp_ep_params {
            field_mask: (sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER)
                .into(),
            address: address.as_ptr().cast(),
            // In no other mode does UCX report a dead peer, or close without the peer's help.
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: sys::ucp_err_handler {
                cb: Some(mailbox::on_loss),
                arg: Arc::as_ptr(&self.mailbox).cast_mut().cast(),
            },
            ..Default::default()
        };
        let mut endpoint = null_mut();
        // SAFETY: the caller vouches for the address, and the mailbox outlives the worker.
        match unsafe { self.ucp.ucp_ep_create(self.handle, &params, &mut endpoint) } {
            sys::UCS_OK => self.endpoints.push(endpoint),
            status => return Err(status),
        }
        Ok(endpoint)
    }

    /// Lets UCX work, and says whether it found anything to do.
    pub fn progress(&mut self) -> bool {
        // SAFETY: the worker is live, and `&mut self` keeps other threads out.
        unsafe { self.ucp.ucp_worker_progress(self.handle) != 0 }
    }

    /// Has each connection carry out later work after earlier work. It does not wait.
    pub fn fence(&mut self) -> sys::ucs_status_t {
        // SAFETY: the worker is live, and `&mut self` keeps other threads out.
        unsafe { self.ucp.ucp_worker_fence(self.handle) }
    }

    /// Takes the next notice, or else the next tagged message.
    pub fn take_notice(&mut self) -> Result<Option<Notice>> {
        match (self.mailbox.take(), &mut self.inbox) {
            (None, Some(inbox)) => {
                Ok(inbox.take(&self.mailbox)?.map(Buffer::Copied).map(Notice::Received))
            }
            (notice, _) => Ok(notice),
        }
    }

    pub fn arm(&mut self) -> Armed {
        // UCX signals the descriptor only for what happens after a progress that found nothing.
        if self.progress()
            || !self.mailbox.is_empty()
            || self.inbox.as_ref().is_some_and(Inbox::has_message)
        {
            return Armed::Busy;
        }
        // SAFETY: the worker is live, and `&mut self` keeps other threads out.
        match unsafe { self.ucp.ucp_worker_arm(self.handle) } {
            sys::UCS_OK if self.mailbox.is_empty() => Armed::Sleep,
            sys::UCS_OK | sys::UCS_ERR_BUSY => Armed::Busy,
            _ => Armed::Nap,
        }
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: UCX keeps the descriptor open until the worker is destroyed.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }

    /// Gives back a buffer that this worker's mailbox held.
    pub fn release(&mut self, buffer: Buffer) {
        match buffer {
            // SAFETY: `on_message` kept this data, and a `Buffer` is released only once.
            Buffer::Lent(data, _) => unsafe { self.ucp.ucp_am_data_release(self.handle, data) },
            Buffer::Copied(copy) => self.mailbox.reuse(copy),
        }
    }

    /// Closes one of its endpoints, and so cancels the requests on it.
    pub fn close(&mut self, endpoint: sys::ucp_ep_h) {
        let index = self.endpoints.iter().position(|&open| open == endpoint);
        let endpoint = self.endpoints.swap_remove(index.expect("it is open"));
        self.close_all(vec![endpoint]);
        // The next endpoint may get its address.
        self.mailbox.forget_loss(endpoint);
    }

    fn close_all(&mut self, endpoints: Vec<sys::ucp_ep_h>) {
        let ucp = self.ucp;
        let force = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
            flags: sys::UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: each endpoint is live, and has left the list.
        let close = |endpoint| unsafe { ucp.ucp_ep_close_nbx(endpoint, &force) };
        let closing: Vec<_> = endpoints.into_iter().map(close).collect();
        let deadline = Instant::now() + CLOSING;
        for request in closing.into_iter().filter(|&returned| status_of(returned).is_none()) {
            // SAFETY: the request is ours until it is freed.
            unsafe {
                while ucp.ucp_request_check_status(request) == sys::UCS_INPROGRESS
                    && Instant::now() < deadline
                {
                    self.progress();
                }
                ucp.ucp_request_free(request);
            }
        }
    }

    /// Closes every endpoint, and drops every notice.
    pub fn close_endpoints(&mut self) {
        let (ucp, endpoints) = (self.ucp, std::mem::take(&mut self.endpoints));
        self.close_all(endpoints);
        while let Some(notice) = self.mailbox.take() {
            match notice {
                Notice::Received(buffer) => self.release(buffer),
                // SAFETY: a request ends once, and nothing else frees it.
                Notice::Ended { request, .. } => unsafe { ucp.ucp_request_free(request) },
                Notice::Lost(..) => {}
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.close_endpoints();
        // SAFETY: the worker is live, and is not used again.
        unsafe { self.ucp.ucp_worker_destroy(self.handle) }
    }
}
