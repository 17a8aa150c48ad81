//! The libfabric objects of one rail, and one method for each call that the rail makes on them.
//!
//! The methods that post work return libfabric's own status, and keep no books.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{null, null_mut};

use farside_libfabric_sys::*;

use super::address::MAX_NAME;
use super::info::Info;
use super::library::{self, Object, call, check};
use super::provider::Provider;
use crate::transport::{AtomicOp, Limits};
use crate::{Error, Result};

/// Options that libfabric 1.22 added, after the headers of the bindings.
const FI_OPT_MAX_MSG_SIZE: c_int = 12;
const FI_OPT_MAX_RMA_SIZE: c_int = 14;

/// Over TCP, a large write or read moves this many of its last bytes first.
///
/// The kernel copies the stream to the start of a page, so the provider's short header puts each
/// byte just past its place in a buffer from `malloc` or `mmap`. On AMD's Zen 3, a copy that moves
/// bytes 1 to 31 places further into a page is 14 times slower. This moves them well clear.
const ROTATION: usize = 1024;
const ROTATE_FROM: usize = 4 * ROTATION;

/// Local bytes, with the descriptor of their registration or null.
#[derive(Clone, Copy)]
pub(super) struct Local {
    pub data: *mut u8,
    pub len: usize,
    pub descriptor: *mut c_void,
}

impl Local {
    pub fn unregistered(data: *mut u8, len: usize) -> Self {
        Self { data, len, descriptor: null_mut() }
    }

    fn iovec(self) -> iovec {
        iovec { iov_base: self.data.cast(), iov_len: self.len }
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy)]
pub(super) struct Remote {
    pub peer: fi_addr_t,
    pub address: u64,
    pub key: u64,
}

/// Where an atomic's words lie in its local bytes.
pub(super) mod operands {
    pub const VALUE: usize = 0;
    pub const EXPECTED: usize = 8;
    pub const RESULT: usize = 16;
}

/// A failed operation: its context, which may be null or foreign, and the reason.
pub(super) struct Failure(pub *mut c_void, pub String);

/// The objects that outlive the endpoint and all registrations, in the order of their closing.
pub(super) struct Domain {
    queue: Object<fid_cq>,
    wait_set: Option<Object<fid_wait>>,
    addresses: Object<fid_av>,
    pub domain: Object<fid_domain>,
    fabric: Object<fid_fabric>,
    pub info: Info,
    pub registers_locally: bool,
    descriptor: Option<RawFd>,
}

impl Domain {
    /// Opens a domain with room for `completions`, and a descriptor if the provider has a good one.
    pub fn open(info: &Info, completions: usize, provider: &Provider) -> Result<Self> {
        let (library, info) = (library::load()?, info.for_endpoint()?);
        // SAFETY: each call gets an open parent and attributes that outlive it, and stores the
        // kind of object that it is named after. `FI_GETWAIT` stores an int under `FI_WAIT_FD`.
        unsafe {
            let fabric = Object::open("fi_fabric", |out| {
                library.fi_fabric((*info.raw()).fabric_attr, out, null_mut())
            })?;
            let domain = Object::<fid_domain>::open("fi_domain", |out| {
                call!(fabric.raw(), ops.domain(info.raw(), out, null_mut()))
            })?;
            if provider.maps_through_cache {
                heed_descriptors(&domain);
            }
            let addresses = Object::open("fi_av_open", |out| {
                let mut attr =
                    fi_av_attr { type_: info.domain_attr().av_type, ..Default::default() };
                call!(domain.raw(), ops.av_open(&raw mut attr, out, null_mut()))
            })?;
            let wait_set = provider.stays_signalled.then(|| {
                Object::<fid_wait>::open("fi_wait_open", |out| {
                    let mut attr = fi_wait_attr { wait_obj: FI_WAIT_FD, flags: 0 };
                    call!(fabric.raw(), ops.wait_open(&raw mut attr, out))
                })
            });
            let wait_set = wait_set.transpose()?;
            let open_queue = |wait_obj| {
                let mut attr = fi_cq_attr {
                    size: completions,
                    format: FI_CQ_FORMAT_MSG,
                    wait_obj,
                    wait_set: wait_set.as_ref().map_or(null_mut(), Object::raw),
                    ..Default::default()
                };
                Object::open("fi_cq_open", |out| {
                    call!(domain.raw(), ops.cq_open(&raw mut attr, out, null_mut()))
                })
            };
            let mut fd: RawFd = -1;
            let wait_obj = if wait_set.is_some() { FI_WAIT_SET } else { FI_WAIT_FD };
            let queue = match provider.wakes.then(|| open_queue(wait_obj)) {
                Some(Ok(queue)) => {
                    let command = FI_GETWAIT as c_int;
                    let owner = wait_set.as_ref().map_or(queue.fid(), Object::fid);
                    call!(owner, ops.control(command, (&raw mut fd).cast()));
                    queue
                }
                _ => open_queue(FI_WAIT_NONE)?,
            };
            let descriptor = (fd >= 0).then_some(fd);
            let registers_locally = info.registers_locally(provider);
            Ok(Self {
                queue,
                wait_set,
                addresses,
                domain,
                fabric,
                info,
                registers_locally,
                descriptor,
            })
        }
    }

    pub fn insert(&self, name: &[u8]) -> Result<fi_addr_t> {
        // The provider decides how many bytes it reads.
        let mut padded = [0u64; MAX_NAME / 8 + 1];
        bytemuck::bytes_of_mut(&mut padded)[..name.len()].copy_from_slice(name);
        let (name, mut peer) = (padded.as_ptr().cast(), 0);
        // SAFETY: `name` is longer than any name and ends in zeros; `peer` has room for one.
        let inserted = unsafe {
            let addresses = self.addresses.raw();
            call!(addresses, ops.insert(name, 1, &raw mut peer, 0, null_mut()))
        };
        check("fi_av_insert", inserted)?;
        let refused = || Error::Link("fi_av_insert refused the peer's address".into());
        (inserted == 1).then_some(peer).ok_or_else(refused)
    }

    /// Makes progress, and fills the start of `entries`. Returns how many, or a negative status.
    pub fn completions(&self, entries: &mut [fi_cq_msg_entry]) -> isize {
        let (room, entries) = (entries.len(), entries.as_mut_ptr().cast());
        // SAFETY: the queue's format is that of `entries`.
        unsafe { call!(self.queue.raw(), ops.read(entries, room)) }
    }

    pub fn failure(&self) -> Option<Failure> {
        // Later releases have a longer entry.
        let mut room = [fi_cq_err_entry::default(); 2];
        // SAFETY: `room` holds an entry of any release, and asks for no copy of provider data.
        let read = unsafe { call!(self.queue.raw(), ops.readerr(room.as_mut_ptr(), 0)) };
        (read > 0).then(|| Failure(room[0].op_context, library::describe(room[0].err)))
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the queue keeps the descriptor open for as long as `self` lives.
        (self.descriptor).map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    /// Returns 0 if it is safe to sleep on the descriptor.
    pub fn try_wait(&self) -> c_int {
        if let Some(wait_set) = &self.wait_set {
            // SAFETY: the set is open. With no time to wait, the call returns at once.
            match unsafe { call!(wait_set.raw(), ops.wait(0)) } {
                0 => return -(FI_EAGAIN as c_int),
                status if status != -libc::ETIMEDOUT => return status,
                _ => {}
            }
        }
        let mut queue = self.queue.fid();
        // SAFETY: the list holds one open queue of this fabric.
        unsafe { call!(self.fabric.raw(), ops.trywait(&raw mut queue, 1)) }
    }
}

/// Turns on the "hybrid" mode of a new `cxi` domain, without which it pins the local side of each write
/// and read, registered or not.
fn heed_descriptors(domain: &Object<fid_domain>) {
    /// The start of `fi_cxi_dom_ops`, in `fi_cxi_ext.h`.
    #[repr(C)]
    struct Extension {
        earlier: [*const c_void; 2],
        enable_hybrid_mr_desc: Option<unsafe extern "C" fn(*mut fid, bool) -> c_int>,
    }
    let (fid, mut table) = (domain.fid(), null_mut());
    // SAFETY: the domain is open, and under this name it stores a table that starts like ours.
    let status = unsafe {
        let status =
            call!(fid, ops.ops_open(c"dom_ops_v3".as_ptr(), 0, &raw mut table, null_mut()));
        let table = table.cast::<Extension>().as_ref().filter(|_| status == 0);
        table.and_then(|table| table.enable_hybrid_mr_desc).map(|enable| enable(fid, true))
    };
    if status != Some(0) {
        tracing::info!("cxi has no hybrid mode, and will pin memory for each write and read");
    }
}

/// An enabled endpoint. It must be dropped before its [`Domain`].
pub(super) struct Endpoint {
    pub object: Object<fid_ep>,
    /// Whether [`ROTATION`] applies.
    rotates: bool,
    /// When a send completes.
    sent: u32,
}

impl Endpoint {
    pub fn open(domain: &Domain, provider: &Provider) -> Result<Self> {
        // Over TCP, the stronger completion costs an acknowledgement.
        let sent =
            if provider.stalls_when_full { FI_TRANSMIT_COMPLETE } else { FI_INJECT_COMPLETE };
        let transmit = domain.info.tx_attr();
        let rotates = provider.tcp && transmit.iov_limit.min(transmit.rma_iov_limit) >= 2;
        // SAFETY: every object is open and of one domain, and `fi_endpoint` stores an endpoint.
        unsafe {
            let endpoint = Object::open("fi_endpoint", |out| {
                let info = domain.info.raw();
                call!(domain.domain.raw(), ops.endpoint(info, out, null_mut()))
            })?;
            let fid = endpoint.fid();
            let bind = |to, flags: u32| check("fi_ep_bind", call!(fid, ops.bind(to, flags.into())));
            bind(domain.addresses.fid(), 0)?;
            bind(domain.queue.fid(), FI_SEND | FI_RECV)?;
            let enabled = call!(fid, ops.control(FI_ENABLE as c_int, null_mut()));
            check("fi_enable", enabled).map(|()| Self { object: endpoint, rotates, sent })
        }
    }

    pub fn name(&self) -> Result<Vec<u8>> {
        let (mut name, mut len) = (vec![0u8; MAX_NAME], MAX_NAME);
        let room = name.as_mut_ptr().cast();
        // SAFETY: `room` has `len` bytes.
        check("fi_getname", unsafe { call!(self.object.raw(), cm.getname(room, &raw mut len)) })?;
        name.truncate(len);
        Ok(name)
    }

    /// Lowers advertised limits to what the open endpoint admits to.
    pub fn confirm(&self, limits: &mut Limits) -> Result<()> {
        if library::version(library::load()?) >= (1, 22) {
            limits.max_send = limits.max_send.min(self.size(FI_OPT_MAX_MSG_SIZE));
            limits.max_rdma = limits.max_rdma.min(self.size(FI_OPT_MAX_RMA_SIZE));
        }
        limits.atomics =
            limits.atomics && self.has_atomics(FI_UINT32) && self.has_atomics(FI_UINT64);
        Ok(())
    }

    fn size(&self, option: c_int) -> usize {
        let (mut size, mut len) = (0usize, size_of::<usize>());
        let (level, value) = (FI_OPT_ENDPOINT as c_int, (&raw mut size).cast());
        // SAFETY: `value` has `len` bytes.
        let status =
            unsafe { call!(self.object.raw(), ops.getopt(level, option, value, &raw mut len)) };
        if status == 0 && size > 0 { size } else { usize::MAX }
    }

    fn has_atomics(&self, word: fi_datatype) -> bool {
        let (endpoint, count) = (self.object.raw(), &mut 0);
        // SAFETY: the table is there before it is used, and each call only stores a count.
        unsafe {
            !(*endpoint).atomic.is_null()
                && call!(endpoint, atomic.readwritevalid(word, FI_SUM, count)) == 0
                && call!(endpoint, atomic.readwritevalid(word, FI_ATOMIC_WRITE, count)) == 0
                && call!(endpoint, atomic.compwritevalid(word, FI_CSWAP, count)) == 0
        }
    }

    /// Sends no more than the provider's `inject_size`. No completion follows.
    pub fn inject(&self, peer: fi_addr_t, bytes: &[u8]) -> isize {
        let (data, len) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the provider is done with the bytes when the call returns.
        unsafe { call!(self.object.raw(), msg.inject(data, len, peer)) }
    }

    /// # Safety
    /// The bytes and the `fi_context2` at `context` are the provider's until the completion.
    pub unsafe fn receive(&self, local: Local, context: *mut c_void) -> isize {
        let (data, len, anyone) = (local.data.cast(), local.len, fi_addr_t::MAX);
        // SAFETY: the caller vouches for the memory.
        unsafe { call!(self.object.raw(), msg.recv(data, len, local.descriptor, anyone, context)) }
    }

    /// # Safety
    /// As for [`receive`](Self::receive), but the bytes are only read.
    pub unsafe fn send(&self, peer: fi_addr_t, parts: [Local; 2], context: *mut c_void) -> isize {
        let (vectors, mut descriptors) = (parts.map(Local::iovec), parts.map(|it| it.descriptor));
        let message = fi_msg {
            msg_iov: vectors.as_ptr(),
            desc: descriptors.as_mut_ptr(),
            iov_count: if parts[1].len == 0 { 1 } else { 2 },
            addr: peer,
            context,
            data: 0,
        };
        let flags = u64::from(FI_COMPLETION | self.sent);
        // SAFETY: the caller vouches for the memory; the provider copies the description.
        unsafe { call!(self.object.raw(), msg.sendmsg(&raw const message, flags)) }
    }

    /// # Safety
    /// As for [`receive`](Self::receive), but a write only reads the bytes.
    pub unsafe fn rdma(
        &self,
        write: bool,
        local: Local,
        remote: Remote,
        context: *mut c_void,
    ) -> isize {
        let rotated = self.rotates && local.len >= ROTATE_FROM;
        let lead = if rotated { ROTATION } else { local.len };
        let pieces = [(local.len - lead, lead), (0, local.len - lead)];
        let here = pieces
            .map(|(at, len)| Local { data: local.data.wrapping_add(at), len, ..local }.iovec());
        let there = pieces.map(|(at, len)| fi_rma_iov {
            addr: remote.address.wrapping_add(at as u64),
            len,
            key: remote.key,
        });
        let (mut descriptors, count) = ([local.descriptor; 2], 1 + usize::from(rotated));
        let message = &fi_msg_rma {
            msg_iov: here.as_ptr(),
            desc: descriptors.as_mut_ptr(),
            iov_count: count,
            addr: remote.peer,
            rma_iov: there.as_ptr(),
            rma_iov_count: count,
            context,
            data: 0,
        };
        let delivered = u64::from(FI_COMPLETION | FI_DELIVERY_COMPLETE);
        // SAFETY: the caller vouches for the memory; the provider copies the description.
        unsafe {
            match write {
                true => call!(self.object.raw(), rma.writemsg(message, delivered)),
                false => call!(self.object.raw(), rma.readmsg(message, FI_COMPLETION.into())),
            }
        }
    }

    /// # Safety
    /// As for [`receive`](Self::receive). `local` holds the [`operands`], and atomics work.
    pub unsafe fn atomic(
        &self,
        op: AtomicOp,
        width: usize,
        local: Local,
        remote: Remote,
        context: *mut c_void,
    ) -> isize {
        let word = if width == 4 { FI_UINT32 } else { FI_UINT64 };
        let at = |offset| local.data.wrapping_add(offset).cast::<c_void>();
        let (value, result, desc) = (at(operands::VALUE), at(operands::RESULT), local.descriptor);
        let (Remote { peer, address, key }, endpoint) = (remote, self.object.raw());
        let (op, expected) = match op {
            AtomicOp::Add(_) => (FI_SUM, null()),
            AtomicOp::Swap(_) => (FI_ATOMIC_WRITE, null()),
            AtomicOp::CompareSwap { .. } => (FI_CSWAP, at(operands::EXPECTED).cast_const()),
        };
        // SAFETY: the caller vouches for the memory.
        unsafe {
            if expected.is_null() {
                call! { endpoint, atomic.readwrite(
                    value, 1, desc, result, desc, peer, address, key, word, op, context
                ) }
            } else {
                call! { endpoint, atomic.compwrite(
                    value, 1, desc, expected, desc, result, desc, peer, address, key, word, op,
                    context
                ) }
            }
        }
    }
}
