//! The books of a libfabric rail: its peers, regions, buffers and the work that is posted.
//!
//! Whatever the provider may still touch is owned by an entry of `work`, which goes away only
//! with its completion or after the endpoint has closed.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use farside_libfabric_sys::{
    FI_EAGAIN, FI_EAVAIL, FI_MR_ENDPOINT, fi_addr_t, fi_context2, fi_cq_msg_entry,
};
use slab::Slab;

use super::Device;
use super::address::{Address, Key, socket_address};
use super::endpoint::{self, Domain, Failure, Local, Remote, operands};
use super::library::describe;
use super::memory::{Buffer, Registration};
use super::peer::Peer;
use super::provider::Provider;
use crate::probe::{Beacon, Probe};
use crate::sockets::Socket;
use crate::transport::{
    Access, Armed, Atomic, AtomicOp, Endpoint, Event, Flow, Interface, Message, Posted, RailInfo,
    Rdma, Region, RemoteRegion, Severed, Token, Transport,
};
use crate::{Error, Result};

/// The most operations in flight on a rail.
const DEPTH: usize = 1024;
/// The most receive buffers kept posted over TCP, where other messages wait in their sockets.
/// Buffers are used in turn, and so a few stay in the cache: there is one for each peer, who may
/// stop in the middle of a message, and one more.
const STREAM_RECEIVES: usize = 16;
/// The receive buffers kept posted otherwise, and the most buffers kept spare.
const RECEIVES: usize = 64;
/// The most completions read at once.
const BATCH: usize = 16;

const AGAIN: isize = -(FI_EAGAIN as isize);
const FAILURE_WAITS: isize = -(FI_EAVAIL as isize);

/// The fields drop in order: the endpoint, then all that it used, then its domain.
pub(super) struct Rail {
    endpoint: endpoint::Endpoint,
    /// Posted work. An entry's index is also that of its context.
    work: Slab<Work>,
    contexts: Box<[UnsafeCell<MaybeUninit<fi_context2>>]>,
    regions: Slab<Registration>,
    /// The buffers of the messages that the caller holds.
    lent: Slab<Buffer>,
    spare: Vec<Buffer>,
    domain: Domain,

    info: RailInfo,
    address: Address,
    beacon: Option<Beacon>,
    peers: Vec<Peer>,
    keys: Slab<(Endpoint, Key)>,
    /// How many more receive buffers should be posted.
    receives_wanted: usize,
    operations: usize,
    completions: [fi_cq_msg_entry; BATCH],
    unread: Range<usize>,
    /// Where the two parts of an injected message are joined.
    joined: Vec<u8>,
    inject_size: usize,
    /// Whether a message that is not injected must be copied into a buffer.
    bounces: bool,
    provider: Provider,
    /// The sends that were given up, and whose events are still due.
    abandoned: Vec<Token>,
    /// Whether work was refused since the last `arm`. No descriptor tells when there is room.
    refused: bool,
}

// SAFETY: under `FI_THREAD_DOMAIN` any thread may use a domain's objects, one thread at a time.
unsafe impl Send for Rail {}

enum Work {
    Receive(Buffer),
    Operation(Operation),
}

struct Operation {
    /// It has none once it has been given up.
    token: Option<Token>,
    to: Endpoint,
    /// The copy of a message, or the operands of an atomic.
    buffer: Option<Buffer>,
    /// The width of the word that an atomic fetches.
    fetches: Option<usize>,
}

impl Operation {
    fn new(token: Token, to: Endpoint) -> Self {
        Self { token: Some(token), to, buffer: None, fetches: None }
    }
}

impl Rail {
    pub fn open(device: &Device, mut info: RailInfo) -> Result<Self> {
        let provider = Provider::named(&device.provider);
        let domain = Domain::open(&device.info, DEPTH + RECEIVES, &provider)?;
        let endpoint = endpoint::Endpoint::open(&domain, &provider)?;
        endpoint.confirm(&mut info.limits)?;
        let beacon = Beacon::new(device.ip);
        let receives = match provider.tcp {
            true => 1,
            false => RECEIVES,
        };
        let transmit = domain.info.tx_attr();
        let mut rail = Self {
            address: Address {
                provider: device.provider.clone(),
                beacon: beacon.as_ref().map(|beacon| beacon.address),
                name: endpoint.name()?,
            },
            endpoint,
            work: Slab::new(),
            contexts: std::iter::repeat_with(|| MaybeUninit::uninit().into())
                .take(DEPTH + RECEIVES)
                .collect(),
            regions: Slab::new(),
            lent: Slab::new(),
            spare: Vec::new(),
            beacon,
            peers: Vec::new(),
            keys: Slab::new(),
            receives_wanted: receives.min(domain.info.rx_attr().size),
            operations: 0,
            completions: Default::default(),
            unread: 0..0,
            joined: Vec::new(),
            inject_size: if provider.stalls_when_full { 0 } else { transmit.inject_size },
            bounces: info.limits.local_registration || transmit.iov_limit < 2,
            provider,
            abandoned: Vec::new(),
            refused: false,
            info,
            domain,
        };
        if let Some(address) = socket_address(&rail.address.name).filter(|_| provider.tcp) {
            Socket::at_listener(address).for_each(|socket| socket.tune(provider.patience()));
        }
        rail.post_receives()?;
        Ok(rail)
    }

    #[cold]
    fn violation(&self, rule: std::fmt::Arguments) -> Error {
        Error::Violation(format!("{}: {rule}", self.info.nic))
    }

    #[cold]
    fn link_error(&self, reason: impl std::fmt::Display) -> Error {
        let RailInfo { provider, nic, .. } = &self.info;
        Error::Link(format!("{provider} on {nic}: {reason}"))
    }

    #[inline(always)]
    fn buffer(&mut self) -> Result<Buffer> {
        let new = || Buffer::new(&self.domain, &self.endpoint, self.info.limits.max_send);
        self.spare.pop().map_or_else(new, Ok)
    }

    #[inline(always)]
    fn release(&mut self, buffer: Option<Buffer>) {
        if self.spare.len() < RECEIVES {
            self.spare.extend(buffer);
        }
    }

    /// # Safety
    /// The memory stays mapped while the registration is in `regions`.
    unsafe fn add_region(
        &mut self,
        bytes: (*mut u8, usize),
        interface: Option<Interface>,
        access: Access,
    ) -> Result<Region> {
        // SAFETY: as the caller promises.
        let region =
            unsafe { Registration::new(&self.domain, &self.endpoint, bytes, interface, access) };
        Ok(Region(self.regions.insert(region?) as u32))
    }

    /// The context of the next entry of `work`.
    fn next_context(&self) -> *mut c_void {
        self.contexts[self.work.vacant_key()].get().cast()
    }

    /// Takes the work that has this context. A failed injection has none of ours.
    #[inline(always)]
    fn finish(&mut self, context: *mut c_void) -> Option<Work> {
        let offset = context.addr().checked_sub(self.contexts.as_ptr().addr())?;
        let work = self.work.try_remove(offset / size_of::<fi_context2>())?;
        match &work {
            Work::Receive(_) => self.receives_wanted += 1,
            Work::Operation(operation) => {
                self.operations -= 1;
                self.peers[operation.to.0 as usize].finished();
            }
        }
        Some(work)
    }

    /// Replaces the buffers that messages have taken, however many the caller still holds.
    fn post_receives(&mut self) -> Result<()> {
        while self.receives_wanted > 0 {
            let buffer = self.buffer()?;
            // SAFETY: `work` keeps the buffer, and so the context, until the completion.
            let status = unsafe { self.endpoint.receive(buffer.local(), self.next_context()) };
            if self.accepted(status)? {
                self.work.insert(Work::Receive(buffer));
                self.receives_wanted -= 1;
            } else {
                self.release(Some(buffer));
                break;
            }
        }
        Ok(())
    }

    /// Whether the provider took the work for which it returned `status`.
    #[inline(always)]
    fn accepted(&mut self, status: isize) -> Result<bool> {
        self.refused |= status == AGAIN;
        match status {
            0 => Ok(true),
            AGAIN => Ok(false),
            _ => Err(self.link_error(describe(status as c_int))),
        }
    }

    /// As [`accepted`](Self::accepted), of work for a peer.
    #[inline(always)]
    fn accepted_for(&mut self, to: Endpoint, status: isize) -> Result<bool> {
        if status == AGAIN {
            self.peers[to.0 as usize].refused();
            self.beacon.iter_mut().for_each(Beacon::expect_connection);
        }
        self.accepted(status)
    }

    /// The provider's name for a peer, if work for it can be taken now.
    #[inline(always)]
    fn admit(&mut self, to: Endpoint) -> Result<Option<fi_addr_t>> {
        let Some(peer) = self.peers.get_mut(to.0 as usize) else {
            return Err(self.violation(format_args!("{to:?} is not connected")));
        };
        let (address, ready) = (peer.address, peer.is_ready(self.beacon.as_ref()));
        let ready = ready.map_err(|error| self.link_error(error))? && self.operations < DEPTH;
        self.refused |= !ready;
        Ok(ready.then_some(address))
    }

    /// Books an operation that was posted with [`next_context`](Self::next_context).
    fn posted(&mut self, status: isize, operation: Operation) -> Result<Posted> {
        if !self.accepted_for(operation.to, status)? {
            self.release(operation.buffer);
            return Ok(Posted::WouldBlock);
        }
        self.operations += 1;
        self.peers[operation.to.0 as usize].started();
        self.work.insert(Work::Operation(operation));
        Ok(Posted::Pending)
    }

    /// Checks remote bytes, and names them if work for their peer can be taken now.
    fn remote(
        &mut self,
        to: Endpoint,
        remote: RemoteRegion,
        offset: usize,
        len: usize,
    ) -> Result<Option<Remote>> {
        let imported = self.keys.get(remote.0 as usize);
        let Some(&(_, key)) = imported.filter(|(owner, _)| *owner == to) else {
            return Err(self.violation(format_args!("{remote:?} is not a region of {to:?}")));
        };
        if offset.saturating_add(len) as u64 > key.len {
            return Err(self.violation(format_args!(
                "{len} bytes at offset {offset} are not within {remote:?}, which has {}",
                key.len
            )));
        }
        Ok(self.admit(to)?.map(|peer| Remote {
            peer,
            address: key.start.wrapping_add(offset as u64),
            key: key.key,
        }))
    }

    /// Checks the local bytes of a write or read.
    fn local(&self, rdma: &Rdma, write: bool) -> Result<Local> {
        let (data, len, most) = (rdma.local, rdma.len, self.info.limits.max_rdma);
        if !(1..=most).contains(&len) {
            return Err(
                self.violation(format_args!("an RDMA of {len} bytes is outside 1..={most}"))
            );
        }
        if !self.info.limits.local_registration && rdma.region.is_none() {
            return Ok(Local::unregistered(data, len));
        }
        (rdma.region)
            .and_then(|region| self.regions.get(region.0 as usize))
            .filter(|region| write || region.access != Access::Source)
            .and_then(|region| region.part(data, len))
            .ok_or_else(|| {
                let region = rdma.region;
                self.violation(format_args!("{region:?} does not cover {len} bytes at {data:p}"))
            })
    }

    /// # Safety
    /// The local bytes stay valid until the operation's event.
    unsafe fn rdma(&mut self, write: bool, rdma: Rdma, token: Token) -> Result<Posted> {
        let local = self.local(&rdma, write)?;
        let Some(remote) = self.remote(rdma.endpoint, rdma.remote, rdma.offset, rdma.len)? else {
            return Ok(Posted::WouldBlock);
        };
        // SAFETY: the caller vouches for the bytes, and `posted` reserves the context.
        let status = unsafe { (self.endpoint).rdma(write, local, remote, self.next_context()) };
        self.posted(status, Operation::new(token, rdma.endpoint))
    }

    fn completed(&mut self, entry: fi_cq_msg_entry) -> Option<Event> {
        match self.finish(entry.op_context)? {
            Work::Receive(buffer) => Some(Event::Received(Message {
                data: buffer.local().data,
                len: entry.len.min(buffer.local().len),
                buffer: self.lent.insert(buffer),
            })),
            Work::Operation(Operation { token, to, buffer, fetches }) => {
                let event = token.map(|token| match (&buffer, fetches) {
                    // SAFETY: a completed atomic has stored its result.
                    (Some(buffer), Some(width)) => unsafe {
                        Event::Fetched(token, buffer.word(operands::RESULT, width))
                    },
                    _ => Event::Completed(token),
                });
                self.peers[to.0 as usize].failure = None;
                self.release(buffer);
                event
            }
        }
    }

    #[cold]
    fn failed(&mut self, Failure(context, reason): Failure) -> Option<Event> {
        tracing::debug!(nic = self.info.nic, reason, "libfabric reports a failure");
        match self.finish(context)? {
            // The message was too long, or its connection broke halfway. It is dropped.
            Work::Receive(buffer) => {
                self.release(Some(buffer));
                None
            }
            Work::Operation(operation) => {
                self.release(operation.buffer);
                let error = self.link_error(reason);
                self.peers[operation.to.0 as usize].failure = Some(error.clone());
                Some(Event::Failed(operation.token?, error))
            }
        }
    }
}

impl Transport for Rail {
    fn info(&self) -> &RailInfo {
        &self.info
    }

    fn address(&self) -> Vec<u8> {
        self.address.encode()
    }

    fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        let peer = Address::decode(address)
            .ok_or_else(|| self.link_error("the peer's address is not that of a libfabric rail"))?;
        if peer.provider != self.address.provider {
            return Err(self.link_error(format!(
                "the peer uses the provider {}; set FARSIDE_FABRIC to one that all hosts have",
                peer.provider
            )));
        }
        let family = |name| socket_address(name).map(|socket| socket.is_ipv4());
        if self.domain.info.names_sockets() && family(&peer.name) != family(&self.address.name) {
            return Err(self.link_error("the peer's address is of another IP version"));
        }
        let address = self.domain.insert(&peer.name)?;
        self.beacon.iter_mut().for_each(Beacon::expect_connection);
        self.peers.push(Peer::new(address, &self.address, &peer, &self.provider));
        if self.provider.tcp
            && self.peers.len() < STREAM_RECEIVES.min(self.domain.info.rx_attr().size)
        {
            self.receives_wanted += 1;
        }
        Ok(Endpoint(self.peers.len() as u32 - 1))
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Access) -> Result<Region> {
        // SAFETY: as the caller promises.
        unsafe { self.add_region((base, len), None, access) }
    }

    unsafe fn register_device(
        &mut self,
        interface: Interface,
        base: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Region> {
        // Without the capability, libfabric ignores the interface and takes the memory for the host's.
        if interface != Interface::Host && !self.info.limits.device_memory {
            return Err(Error::Unavailable(format!(
                "{} was opened without FI_HMEM",
                self.info.provider
            )));
        }
        // SAFETY: as the caller promises.
        unsafe { self.add_region((base, len), Some(interface), access) }
    }

    fn deregister(&mut self, region: Region) {
        self.regions.try_remove(region.0 as usize);
    }

    fn export(&mut self, region: Region) -> Result<Vec<u8>> {
        (self.regions.get(region.0 as usize))
            .and_then(|region| region.key(&self.domain))
            .map(|key| bytemuck::bytes_of(&key).to_vec())
            .ok_or_else(|| self.violation(format_args!("{region:?} is not open to peers")))
    }

    fn import(&mut self, endpoint: Endpoint, key: &[u8]) -> Result<RemoteRegion> {
        let key = bytemuck::try_pod_read_unaligned(key)
            .map_err(|_| self.violation(format_args!("{} bytes are not a key", key.len())))?;
        Ok(RemoteRegion(self.keys.insert((endpoint, key)) as u32))
    }

    fn forget(&mut self, remote: RemoteRegion) {
        self.keys.try_remove(remote.0 as usize);
    }

    unsafe fn send(
        &mut self,
        to: Endpoint,
        head: &[u8],
        tail: *const [u8],
        token: Token,
    ) -> Result<Posted> {
        let (len, most) = (head.len() + tail.len(), self.info.limits.max_send);
        if len > most {
            return Err(self.violation(format_args!("a message of {len} bytes exceeds {most}")));
        }
        let Some(peer) = self.admit(to)? else {
            return Ok(Posted::WouldBlock);
        };
        if len <= self.inject_size && self.peers[to.0 as usize].may_inject() {
            let mut whole = head;
            if !tail.is_empty() {
                self.joined.clear();
                self.joined.extend_from_slice(head);
                self.joined.resize(len, 0);
                let room = self.joined[head.len()..].as_mut_ptr();
                // SAFETY: the caller vouches for the tail, and there is room for it.
                unsafe { room.copy_from_nonoverlapping(tail.cast(), tail.len()) };
                whole = &self.joined;
            }
            if !self.accepted_for(to, self.endpoint.inject(peer, whole))? {
                return Ok(Posted::WouldBlock);
            }
            self.peers[to.0 as usize].injected();
            return Ok(Posted::Done);
        }
        let mut operation = Operation::new(token, to);
        let mut parts = [head, tail].map(|it| Local::unregistered(it.cast_mut().cast(), it.len()));
        if self.bounces {
            let buffer = operation.buffer.insert(self.buffer()?);
            buffer.store(0, head);
            // SAFETY: the caller vouches for the tail.
            unsafe { buffer.store_raw(head.len(), tail) };
            parts = [len, 0].map(|len| Local { len, ..buffer.local() });
        } else if head.is_empty() {
            parts.reverse();
        }
        // SAFETY: the caller or the operation keeps the bytes, and `posted` reserves the context.
        let status = unsafe { self.endpoint.send(peer, parts, self.next_context()) };
        self.posted(status, operation)
    }

    unsafe fn write(&mut self, rdma: Rdma, token: Token) -> Result<Posted> {
        // SAFETY: the caller keeps the bytes readable.
        unsafe { self.rdma(true, rdma, token) }
    }

    unsafe fn read(&mut self, rdma: Rdma, token: Token) -> Result<Posted> {
        // SAFETY: the caller keeps the bytes writable.
        unsafe { self.rdma(false, rdma, token) }
    }

    fn atomic(&mut self, atomic: Atomic, token: Token) -> Result<Posted> {
        let Atomic { width, op, .. } = atomic;
        if !self.info.limits.atomics || !matches!(width, 4 | 8) {
            return Err(self.violation(format_args!("there is no atomic on {width} bytes")));
        }
        let Some(remote) = self.remote(atomic.endpoint, atomic.remote, atomic.offset, width)?
        else {
            return Ok(Posted::WouldBlock);
        };
        let (value, expected) = match op {
            AtomicOp::Add(value) | AtomicOp::Swap(value) => (value, 0),
            AtomicOp::CompareSwap { expected, new } => (new, expected),
        };
        let mut operation = Operation::new(token, atomic.endpoint);
        operation.fetches = Some(width);
        let buffer = operation.buffer.insert(self.buffer()?);
        buffer.store_word(operands::VALUE, width, value);
        buffer.store_word(operands::EXPECTED, width, expected);
        let (local, context) = (buffer.local(), self.next_context());
        // SAFETY: the operation keeps the operands, and `posted` reserves the context.
        let status = unsafe { self.endpoint.atomic(op, width, local, remote, context) };
        self.posted(status, operation)
    }

    fn poll(&mut self) -> Result<Option<Event>> {
        loop {
            let event = if let Some(next) = self.unread.next() {
                self.completed(self.completions[next])
            } else if let Some(token) = self.abandoned.pop() {
                Some(Event::Failed(token, self.link_error("the send was given up")))
            } else {
                if self.receives_wanted > 0 {
                    self.post_receives()?;
                }
                match self.domain.completions(&mut self.completions) {
                    0 | AGAIN => return Ok(None),
                    read @ 1.. => {
                        self.unread = 0..read as usize;
                        None
                    }
                    FAILURE_WAITS => match self.domain.failure() {
                        Some(failure) => self.failed(failure),
                        None => return Ok(None),
                    },
                    status => return Err(self.link_error(describe(status as c_int))),
                }
            };
            if event.is_some() {
                return Ok(event);
            }
        }
    }

    fn recycle(&mut self, message: Message) {
        let buffer = self.lent.try_remove(message.buffer);
        self.release(buffer);
    }

    fn arm(&mut self) -> Armed {
        // An error in posting comes back from the poll that this asks for.
        if !self.unread.is_empty() || !self.abandoned.is_empty() || self.post_receives().is_err() {
            return Armed::Busy;
        }
        let status = self.descriptor().map(|_| self.domain.try_wait() as isize);
        if status == Some(AGAIN) {
            return Armed::Busy;
        }
        match (status, std::mem::take(&mut self.refused)) {
            (Some(0), false) => Armed::Sleep,
            _ => Armed::Nap,
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.domain.descriptor()
    }

    fn sever(&mut self, endpoint: Endpoint) -> Option<Severed> {
        let connection = self.peers.get_mut(endpoint.0 as usize)?.connection.as_mut();
        if let Some(connection) = connection.filter(|_| self.provider.reconnects) {
            return Some(connection.sever());
        }
        if !self.provider.hardware {
            return None;
        }
        // The NIC gives up by itself. Only a message that was copied need not wait for that.
        for (_, work) in &mut self.work {
            if let Work::Operation(Operation { token, to, buffer: Some(_), fetches: None }) = work
                && *to == endpoint
            {
                self.abandoned.extend(token.take());
            }
        }
        Some(Severed::default())
    }

    fn shut_out(&mut self, endpoint: Endpoint, severed: Severed) -> bool {
        let peer = self.peers.get_mut(endpoint.0 as usize);
        peer.and_then(|peer| peer.connection.as_mut()).is_none_or(|it| it.shut_out(severed))
    }

    fn flow(&mut self, endpoint: Endpoint) -> Flow {
        let peer = self.peers.get(endpoint.0 as usize).filter(|peer| !peer.is_connecting);
        let both = peer.and_then(|peer| peer.connection.as_ref()).zip(self.beacon.as_mut());
        both.map_or(Flow::Unknown, |(connection, beacon)| beacon.flow(connection.peer()))
    }

    fn host_answers(&mut self, endpoint: Endpoint) -> Option<Result<()>> {
        let peer = self.peers.get_mut(endpoint.0 as usize)?;
        // A NIC acknowledges for a process that is stopped, so its errors speak of the path.
        if let Some(failure) = peer.failure.as_ref().filter(|_| self.provider.hardware) {
            return Some(Err(failure.clone()));
        }
        peer.probe.as_mut()?.verdict(self.beacon.as_ref()?)
    }

    fn end_probe(&mut self, endpoint: Endpoint) {
        let peer = self.peers.get_mut(endpoint.0 as usize);
        peer.and_then(|peer| peer.probe.as_mut()).into_iter().for_each(Probe::end);
    }
}

impl Drop for Rail {
    fn drop(&mut self) {
        // An endpoint does not close while regions are bound to it.
        if self.domain.info.requires(FI_MR_ENDPOINT) {
            self.regions.clear();
        }
    }
}
