//! UCX's callbacks. They only leave notices for the rail to act on, so none of them calls back
//! into Farside or touches memory that the rail may be using.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

use farside_ucx_sys as sys;

use super::MAX_SEND;

/// The most buffers kept for later messages.
const SPARE_BUFFERS: usize = 64;

/// What a callback saw.
pub(super) enum Notice {
    /// A message arrived.
    Received(Buffer),
    /// A request of the operation in this slot has ended, and can be freed.
    Ended { slot: usize, request: *mut c_void, status: sys::ucs_status_t },
    /// An endpoint has failed.
    Lost(sys::ucp_ep_h, sys::ucs_status_t),
}

/// The bytes of a received message.
pub(super) enum Buffer {
    /// In UCX's memory, until `ucp_am_data_release`.
    Lent(*mut c_void, usize),
    /// Copied, since UCX wanted its memory back at once.
    Copied(Vec<u8>),
}

/// The notices of one worker. UCX's own thread may run a callback, hence the lock.
#[derive(Default)]
pub(super) struct Mailbox(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    notices: VecDeque<Notice>,
    spare: Vec<Vec<u8>>,
}

/// What [`on_end`] gets as its argument.
pub(super) struct Ticket {
    pub mailbox: *const Mailbox,
    pub slot: usize,
}

impl Mailbox {
    /// Takes the oldest notice.
    pub fn take(&self) -> Option<Notice> {
        self.lock().notices.pop_front()
    }

    /// Whether no notice waits.
    pub fn is_empty(&self) -> bool {
        self.lock().notices.is_empty()
    }

    /// Drops the news that `endpoint` has failed.
    pub fn forget_loss(&self, endpoint: sys::ucp_ep_h) {
        self.lock()
            .notices
            .retain(|notice| !matches!(notice, &Notice::Lost(lost, _) if lost == endpoint));
    }

    /// An empty buffer.
    pub fn spare(&self) -> Vec<u8> {
        self.lock().spare.pop().unwrap_or_default()
    }

    /// Keeps a buffer for a later message.
    pub fn reuse(&self, mut buffer: Vec<u8>) {
        let spare = &mut self.lock().spare;
        if spare.len() < SPARE_BUFFERS {
            buffer.clear();
            spare.push(buffer);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Takes in an active message. One that no rail would send is dropped.
///
/// # Safety
/// `mailbox` points to a live [`Mailbox`], and the rest is as UCX passes it.
pub(super) unsafe extern "C" fn on_message(
    mailbox: *mut c_void,
    _header: *const c_void,
    _header_len: usize,
    data: *mut c_void,
    len: usize,
    param: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    // SAFETY: both are live, by this function's contract.
    let (mailbox, flags) = unsafe { (&*mailbox.cast::<Mailbox>(), (*param).recv_attr) };
    if len > MAX_SEND || flags & u64::from(sys::UCP_AM_RECV_ATTR_FLAG_RNDV) != 0 {
        return sys::UCS_OK;
    }
    let mut contents = mailbox.lock();
    if len > 0 && flags & u64::from(sys::UCP_AM_RECV_ATTR_FLAG_DATA) != 0 {
        contents.notices.push_back(Notice::Received(Buffer::Lent(data, len)));
        return sys::UCS_INPROGRESS;
    }
    let mut copy = contents.spare.pop().unwrap_or_default();
    if len > 0 {
        // SAFETY: without the rendezvous flag, `data` holds `len` bytes during this call.
        copy.extend_from_slice(unsafe { std::slice::from_raw_parts(data.cast(), len) });
    }
    contents.notices.push_back(Notice::Received(Buffer::Copied(copy)));
    sys::UCS_OK
}

/// Notes the end of a request.
///
/// # Safety
/// `ticket` points to a live [`Ticket`] for a live [`Mailbox`].
pub(super) unsafe extern "C" fn on_end(
    request: *mut c_void,
    status: sys::ucs_status_t,
    ticket: *mut c_void,
) {
    // SAFETY: both are live, by this function's contract.
    let (mailbox, slot) = unsafe {
        let Ticket { mailbox, slot } = ticket.cast::<Ticket>().read();
        (&*mailbox, slot)
    };
    mailbox.lock().notices.push_back(Notice::Ended { slot, request, status });
}

/// Notes the failure of an endpoint.
///
/// # Safety
/// `mailbox` points to a live [`Mailbox`].
pub(super) unsafe extern "C" fn on_loss(
    mailbox: *mut c_void,
    endpoint: sys::ucp_ep_h,
    status: sys::ucs_status_t,
) {
    // SAFETY: it is live, by this function's contract.
    let mailbox = unsafe { &*mailbox.cast::<Mailbox>() };
    mailbox.lock().notices.push_back(Notice::Lost(endpoint, status));
}
