//! The receives of a rail over tcp, where messages are tagged.
//!
//! An active message makes UCX shake hands with the peer, and UCX 1.13 aborts a process whose answer in
//! that handshake meets a broken connection. A tagged message needs no handshake.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_void;

use farside_ucx_sys as sys;

use super::MAX_SEND;
use super::library::Ucp;
use super::mailbox::Mailbox;
use super::operation::status_of;
use crate::{Error, Result};

/// A message that finds no receive is copied once more.
const POSTED: usize = 4;

/// It must be dropped after its worker, which may write to its buffers.
pub(super) struct Inbox {
    ucp: &'static Ucp,
    worker: sys::ucp_worker_h,
    /// The requests in the order in which messages take them, each with its empty buffer.
    posted: VecDeque<(*mut c_void, Vec<u8>)>,
}

impl Inbox {
    /// # Safety
    /// The `worker` is live whenever this is used, and no other thread uses it meanwhile.
    pub unsafe fn new(ucp: &'static Ucp, worker: sys::ucp_worker_h) -> Result<Self> {
        let mut inbox = Self { ucp, worker, posted: VecDeque::new() };
        (0..POSTED).try_for_each(|_| inbox.post(Vec::new()))?;
        Ok(inbox)
    }

    fn post(&mut self, mut buffer: Vec<u8>) -> Result<()> {
        buffer.reserve_exact(MAX_SEND);
        let params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FLAG_NO_IMM_CMPL | sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE,
            memory_type: sys::UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        // SAFETY: the buffer has room, and is kept until the request has ended or the worker is gone.
        let request = unsafe {
            self.ucp.ucp_tag_recv_nbx(
                self.worker,
                buffer.as_mut_ptr().cast(),
                MAX_SEND,
                0,
                u64::MAX,
                &params,
            )
        };
        status_of(request)
            .map_or(Ok(()), |status| self.ucp.check(status, Error::Link, "post a receive"))?;
        self.posted.push_back((request, buffer));
        Ok(())
    }

    /// The first receive that has ended, with the length of its message unless that was too long.
    fn first_ended(&self) -> Option<(usize, Option<usize>)> {
        self.posted.iter().enumerate().find_map(|(index, &(request, _))| {
            let mut info = sys::ucp_tag_recv_info::default();
            // SAFETY: the request is ours until it is freed.
            let status = unsafe { self.ucp.ucp_tag_recv_request_test(request, &mut info) };
            (status != sys::UCS_INPROGRESS)
                .then(|| (index, (status == sys::UCS_OK).then_some(info.length)))
        })
    }

    /// Whether a message has found no receive.
    fn is_behind(&self) -> bool {
        let mut info = sys::ucp_tag_recv_info::default();
        // SAFETY: the worker is live, and the message stays where it is.
        unsafe { !self.ucp.ucp_tag_probe_nb(self.worker, 0, u64::MAX, 0, &mut info).is_null() }
    }

    pub fn has_message(&self) -> bool {
        self.first_ended().is_some() || self.is_behind()
    }

    /// Takes the next message. Its buffer is replaced from the `mailbox`'s spares.
    pub fn take(&mut self, mailbox: &Mailbox) -> Result<Option<Vec<u8>>> {
        while let Some((index, len)) = self.first_ended() {
            let (request, mut buffer) = self.posted.remove(index).expect("it is posted");
            // SAFETY: the request has ended, and has written so many bytes.
            unsafe {
                self.ucp.ucp_request_free(request);
                buffer.set_len(len.unwrap_or(0));
            }
            self.post(mailbox.spare())?;
            if len.is_some() {
                return Ok(Some(buffer));
            }
        }
        // With a small `UCX_TCP_TX_SEG_SIZE`, a connection can break in the middle of a message, which then
        // keeps its receive for good.
        if self.is_behind() {
            self.post(mailbox.spare())?;
        }
        Ok(None)
    }
}
