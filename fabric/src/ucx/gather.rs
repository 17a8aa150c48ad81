//! A UCX datatype that copies a message's two parts into UCX's own buffers.
//!
//! Given plain memory, UCX may register it with an RDMA device for the one message. That is slow,
//! and fails on read-only pages. It never registers a datatype that has to be packed.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;

use farside_ucx_sys as sys;

use super::library::Ucp;
use crate::{Error, Result};

/// One element of the datatype: a head and a tail.
pub(super) type Parts = [sys::ucp_dt_iov; 2];

/// Owns the datatype, which can only be sent.
pub(super) struct Gather {
    ucp: &'static Ucp,
    pub datatype: sys::ucp_datatype_t,
}

impl Gather {
    pub fn new(ucp: &'static Ucp) -> Result<Self> {
        let operations = sys::ucp_generic_dt_ops {
            start_pack: Some(start),
            packed_size: Some(size),
            pack: Some(pack),
            finish: Some(finish),
            ..Default::default()
        };
        let mut datatype = 0;
        // SAFETY: UCX copies the table, and calls only these entries to send.
        let status = unsafe { ucp.ucp_dt_create_generic(&operations, null_mut(), &mut datatype) };
        ucp.check(status, Error::Memory, "make a datatype")?;
        Ok(Self { ucp, datatype })
    }
}

impl Drop for Gather {
    fn drop(&mut self) {
        // SAFETY: the worker whose requests used the datatype is gone.
        unsafe { self.ucp.ucp_dt_destroy(self.datatype) }
    }
}

extern "C" fn start(_context: *mut c_void, parts: *const c_void, _count: usize) -> *mut c_void {
    parts.cast_mut()
}

/// # Safety
/// `parts` points to live [`Parts`].
unsafe extern "C" fn size(parts: *mut c_void) -> usize {
    // SAFETY: they are live, by this function's contract.
    unsafe { &*parts.cast::<Parts>() }.iter().map(|part| part.length).sum()
}

/// # Safety
/// `parts` points to live [`Parts`] of readable bytes, and `to` has room for `room` bytes.
unsafe extern "C" fn pack(
    parts: *mut c_void,
    mut skip: usize,
    to: *mut c_void,
    room: usize,
) -> usize {
    let mut packed = 0;
    // SAFETY: each copy stays within its part and within the room.
    unsafe {
        for part in &*parts.cast::<Parts>() {
            let start = skip.min(part.length);
            let len = (part.length - start).min(room - packed);
            to.byte_add(packed).copy_from_nonoverlapping(part.buffer.byte_add(start), len);
            (skip, packed) = (skip - start, packed + len);
        }
    }
    packed
}

extern "C" fn finish(_parts: *mut c_void) {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_piece_of_a_message_is_packed() {
        let message = *b"0123456789";
        for (split, skip, room) in (0..11 * 11 * 12).map(|n| (n % 11, n / 11 % 11, n / 121)) {
            let mut parts = [&message[..split], &message[split..]].map(|part| sys::ucp_dt_iov {
                buffer: part.as_ptr().cast_mut().cast(),
                length: part.len(),
            });
            let mut piece = vec![0_u8; room];
            // SAFETY: the parts lie in `message`, and `piece` has that room.
            let len =
                unsafe { pack(parts.as_mut_ptr().cast(), skip, piece.as_mut_ptr().cast(), room) };
            assert_eq!(piece[..len], message[skip..message.len().min(skip + room)]);
        }
    }
}
