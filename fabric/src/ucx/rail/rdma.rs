//! Writes, reads and atomics.
//!
//! On an RDMA device, UCX's flush ends when the target's NIC has a write, which may be before its memory
//! does (`UCT_FLUSH_FLAG_LOCAL` in `ucp/rma/flush.c`). So the writes to a peer between two polls are a
//! *burst*, which a fence, one short read and one flush follow at once. Each write ends only after those.
#![allow(unsafe_code)]

use farside_ucx_sys as sys;

use super::{Rail, contiguous};
use crate::transport::{Atomic, AtomicOp, Endpoint, Posted, RailInfo, Rdma, Token};
use crate::ucx::operation::Work;
use crate::{Error, Result};

/// A write of so many bytes ends its burst, so that a long transfer completes piece by piece.
const LONG_WRITE: usize = 32 << 10;

impl Rail {
    /// # Safety
    /// As for [`Transport::write`] if `write`, and else as for [`Transport::read`].
    pub(super) unsafe fn transfer(
        &mut self,
        write: bool,
        rdma: Rdma,
        token: Token,
    ) -> Result<Posted> {
        let Rdma { endpoint: to, mut local, len, .. } = rdma;
        self.check_size("a transfer", len, self.info.limits.max_rdma)?;
        let Some(endpoint) = self.admit(to, false)? else {
            return Ok(Posted::WouldBlock);
        };
        // SAFETY: `admit` returned the live endpoint of `to`.
        let (remote, key) =
            unsafe { self.memory.locate((to, endpoint), rdma.remote, rdma.offset, len)? };
        let region = rdma.region.map(|region| self.memory.handle(region)).transpose()?;
        let (ucp, slot) = (self.worker.ucp, self.begin(to, token, Work::Transfer));
        let plain = self.operations.parameters(slot);
        let mut params = plain;
        match region {
            Some(region) if !region.is_null() => {
                params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_MEMH;
                params.memh = region;
            }
            Some(_) if write => {
                // SAFETY: the caller vouches for the local bytes.
                local =
                    self.operations.stage(slot, unsafe { std::slice::from_raw_parts(local, len) });
            }
            _ => {}
        }
        // SAFETY: the caller vouches for the local bytes, and `locate` for the remote ones.
        unsafe {
            if write {
                let put = ucp.ucp_put_nbx(endpoint, local.cast(), len, remote, key, &params);
                // The end of a put frees only its source. Where UCX emulates it, a flush ends when it has landed.
                match self.operations.started(slot, put) {
                    true if self.info.limits.emulated => {
                        self.operations.started(slot, ucp.ucp_ep_flush_nbx(endpoint, &plain));
                    }
                    true => {
                        self.join_burst(slot, &rdma);
                        return Ok(Posted::Pending);
                    }
                    false => {}
                }
            } else {
                let get = ucp.ucp_get_nbx(endpoint, local.cast(), len, remote, key, &params);
                self.operations.started(slot, get);
            }
        }
        self.posted(slot)
    }

    fn join_burst(&mut self, slot: usize, &Rdma { endpoint: to, remote, len, .. }: &Rdma) {
        let earlier = self.peers[to.0 as usize].burst.replace((slot, remote));
        self.operations.hold(slot, earlier.map(|(slot, _)| slot));
        if len >= LONG_WRITE {
            self.confirm_burst(to);
        } else if earlier.is_none() {
            self.due.push(to);
        }
    }

    /// Posts the read behind each burst.
    #[inline]
    pub(super) fn confirm_writes(&mut self) {
        while let Some(to) = self.due.pop() {
            self.confirm_burst(to);
        }
    }

    fn confirm_burst(&mut self, to: Endpoint) {
        let peer = &mut self.peers[to.0 as usize];
        let Some(((newest, region), endpoint)) = peer.burst.take().zip(peer.endpoint) else {
            return;
        };
        let fenced = self.worker.fence();
        // SAFETY: the endpoint is live, and is that of `to`.
        let located = unsafe { self.memory.locate((to, endpoint), region, 0, 1) };
        let (sys::UCS_OK, Ok((remote, key))) = (fenced, located) else {
            return self.release_burst(newest, sys::UCS_ERR_CANCELED);
        };
        let (ucp, slot) = (self.worker.ucp, self.begin(to, Token(0), Work::Confirmation(newest)));
        let params = self.operations.parameters(slot);
        // SAFETY: the byte lands in the scratch, which only this operation uses.
        unsafe {
            let sink = (&raw mut (*self.operations.scratch(slot)).reply).cast();
            let get = ucp.ucp_get_nbx(endpoint, sink, 1, remote, key, &params);
            if self.operations.started(slot, get) {
                self.operations.started(slot, ucp.ucp_ep_flush_nbx(endpoint, &params));
            }
        }
        self.finish(slot);
    }

    /// The read behind the write in the slot `newest` has ended with `status`, or will never be posted.
    pub(super) fn release_burst(&mut self, newest: usize, status: sys::ucs_status_t) {
        let mut next = Some(newest);
        while let Some(slot) = next {
            next = self.operations.release(slot, status);
            let event = self.finish(slot);
            self.ready.extend(event);
        }
    }

    pub(super) fn start_atomic(&mut self, atomic: Atomic, token: Token) -> Result<Posted> {
        let Atomic { endpoint: to, offset, width, .. } = atomic;
        if !self.info.limits.atomics || !matches!(width, 4 | 8) {
            let RailInfo { provider, nic, .. } = &self.info;
            return Err(Error::Violation(format!(
                "{provider} has no atomics of {width} bytes on {nic}"
            )));
        }
        let Some(endpoint) = self.admit(to, false)? else {
            return Ok(Posted::WouldBlock);
        };
        // SAFETY: `admit` returned the live endpoint of `to`.
        let (remote, key) =
            unsafe { self.memory.locate((to, endpoint), atomic.remote, offset, width)? };
        if remote % width as u64 != 0 {
            return Err(Error::Violation(format!(
                "the word at {remote:#x} is not aligned to {width} bytes"
            )));
        }
        // A compare-and-swap takes its new value from where it leaves the old one.
        let (op, operand, reply) = match atomic.op {
            AtomicOp::Add(value) => (sys::UCP_ATOMIC_OP_ADD, value, 0),
            AtomicOp::Swap(value) => (sys::UCP_ATOMIC_OP_SWAP, value, 0),
            AtomicOp::CompareSwap { expected, new } => (sys::UCP_ATOMIC_OP_CSWAP, expected, new),
        };
        let (ucp, slot) = (self.worker.ucp, self.begin(to, token, Work::Atomic(width)));
        let scratch = self.operations.scratch(slot);
        let mut params = self.operations.parameters(slot);
        params.op_attr_mask |=
            sys::UCP_OP_ATTR_FIELD_DATATYPE | sys::UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        params.datatype = contiguous(width);
        // SAFETY: both words lie in the scratch, which only this operation uses.
        let request = unsafe {
            (*scratch).operand = to_leading_bytes(operand, width);
            (*scratch).reply = to_leading_bytes(reply, width);
            params.reply_buffer = (&raw mut (*scratch).reply).cast();
            let operand = (&raw const (*scratch).operand).cast();
            ucp.ucp_atomic_op_nbx(endpoint, op, operand, 1, remote, key, &params)
        };
        self.operations.started(slot, request);
        self.posted(slot)
    }
}

/// How far up a `u64` its first `width` bytes lie.
fn leading_shift(width: usize) -> usize {
    if cfg!(target_endian = "big") { 64 - 8 * width } else { 0 }
}

fn to_leading_bytes(value: u64, width: usize) -> u64 {
    (value & u64::MAX >> (64 - 8 * width)) << leading_shift(width)
}

pub(super) fn from_leading_bytes(word: u64, width: usize) -> u64 {
    word >> leading_shift(width)
}
