//! One rail: the [`Transport`] interface on a UCX worker.
//!
//! A peer is connected on first use, and again after UCX has given up on it. Each has its own bound
//! on operations in flight, so one that never answers holds up no other.
#![allow(unsafe_code)]

mod rdma;

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::ptr::null;
use std::time::{Duration, Instant};

use farside_ucx_sys as sys;
use slab::Slab;

use self::rdma::from_leading_bytes;
use super::context::Context;
use super::gather::Gather;
use super::mailbox::{Buffer, Notice};
use super::memory::Memory;
use super::operation::{Operation, Operations, Work};
use super::peer::Peer;
use super::wire::{Address, Ports};
use super::worker::{MESSAGE_ID, Worker};
use crate::connection::Connection;
use crate::probe::{self, Beacon, Probe};
use crate::sockets::{Patience, Socket};
use crate::topology::{Kind, Nic};
use crate::transport::{
    Access, Armed, Atomic, Endpoint, Event, Flow, Message, Posted, RailInfo, Rdma, Region,
    RemoteRegion, Severed, Token, Transport,
};
use crate::{Error, Result, descriptors};

/// Up to this many bytes, UCX copies a message into the request to the device.
const SHORT: usize = 64;

/// How long a closing rail waits for the answers to its writes and reads. Where UCX emulates
/// them, it aborts a target whose answer meets a closed connection.
const LINGER: Duration = Duration::from_millis(250);

/// The fields are dropped in the order that UCX needs: memory, the worker, then what it used.
pub(super) struct Rail {
    memory: Memory,
    worker: Worker,
    operations: Operations,
    /// What messages are sent as, on an RDMA device. Over tcp they are [tagged](super::inbox).
    gather: Option<Gather>,
    info: RailInfo,
    address: Address,
    /// Every address of this host.
    ips: Vec<IpAddr>,
    beacon: Option<Beacon>,
    listener: Option<Socket>,
    peers: Vec<Peer>,
    /// The messages that the caller holds.
    lent: Slab<Buffer>,
    /// The peers that may have a burst of writes with no read behind it.
    due: Vec<Endpoint>,
    /// The events of writes that were held, and of atomics that ended within the call that started them.
    ready: VecDeque<Event>,
    /// Whether UCX has had to emulate a write, a read or an atomic.
    has_emulated: bool,
    /// Whether work that was refused can be taken, since the last `arm`.
    has_connected: bool,
}

// SAFETY: a worker in serialized mode may be used from any thread, one at a time, and every call
// that reaches it takes `&mut self`.
unsafe impl Send for Rail {}

impl Rail {
    pub fn new(context: Context, info: RailInfo, nic: &Nic) -> Result<Self> {
        let older: Vec<_> = Socket::listeners().map(|socket| socket.local).collect();
        let worker = Worker::new(context, nic.kind != Kind::Rdma)?;
        let (address, beacon) = (worker.address()?, Beacon::new(nic.ip));
        let listener = (nic.kind != Kind::Rdma).then(|| listener(nic, &address, &older)).flatten();
        let ports = Ports {
            listener: listener
                .inspect(|socket| socket.tune(Patience::Connected))
                .map_or(0, |socket| socket.local.port()),
            beacon: beacon.as_ref().map(|beacon| beacon.address),
        };
        Ok(Self {
            address: Address::local(nic.ip, ports, address),
            ips: if_addrs::get_if_addrs().iter().flatten().map(|nic| nic.ip()).collect(),
            beacon,
            listener,
            memory: Memory::new(&worker.context),
            gather: (nic.kind == Kind::Rdma).then(|| Gather::new(worker.ucp)).transpose()?,
            worker,
            operations: Operations::default(),
            info,
            peers: Vec::new(),
            lent: Slab::new(),
            due: Vec::new(),
            ready: VecDeque::new(),
            has_emulated: false,
            has_connected: false,
        })
    }

    /// The endpoint for an operation to `to`, or `None` if it is connecting or too many are in flight.
    fn admit(&mut self, to: Endpoint, is_message: bool) -> Result<Option<sys::ucp_ep_h>> {
        let peer = self.peers.get_mut(to.0 as usize);
        let peer = peer.ok_or_else(|| Error::Violation(format!("{to:?} is not connected")))?;
        if peer.endpoint.is_none() || peer.is_connecting || peer.refusal.is_some() {
            self.pursue_connection(to)?;
        }
        let peer = &self.peers[to.0 as usize];
        Ok(peer.endpoint.filter(|_| {
            !peer.is_connecting && peer.has_room(is_message, self.info.limits.emulated)
        }))
    }

    #[cold]
    fn pursue_connection(&mut self, to: Endpoint) -> Result<()> {
        let (count, peer) = (self.peers.len(), &mut self.peers[to.0 as usize]);
        if let Some(status) =
            peer.refusal.take().or(peer.is_shadow.then_some(sys::UCS_ERR_UNREACHABLE))
        {
            return Err(self.failure(to, status));
        }
        if peer.endpoint.is_none() && !peer.is_connecting {
            // UCX leaks the socket of a connection that fails at once.
            peer.address.listener().map_or(Ok(()), probe::check_route)?;
            // UCX 1.13 aborts if it adopts a socket of the peer's whose failure it has not yet seen. It
            // looks at 16 sockets at a time.
            (0..2 + count / 16).for_each(|_| _ = self.worker.progress());
            // SAFETY: the address's checksum shows that a worker made it.
            let endpoint = match unsafe { self.worker.endpoint(&peer.address.worker) } {
                Ok(endpoint) => endpoint,
                Err(status) => {
                    peer.failure = Some(status);
                    return Err(self.failure(to, status));
                }
            };
            (peer.endpoint, peer.is_connecting) = (Some(endpoint), peer.connection.is_some());
            if peer.is_connecting {
                let slot = self.begin(to, Token(0), Work::Connect);
                // SAFETY: the endpoint is live.
                let flush = unsafe {
                    self.worker.ucp.ucp_ep_flush_nbx(endpoint, &self.operations.parameters(slot))
                };
                self.operations.started(slot, flush);
                self.finish(slot);
            }
        }
        self.peers[to.0 as usize].connection.iter_mut().for_each(Connection::connecting);
        Ok(())
    }

    /// Closes the endpoint of `to`, which cancels its operations.
    fn disconnect(&mut self, to: Endpoint) {
        if let Some((newest, _)) = self.peers[to.0 as usize].burst.take() {
            self.release_burst(newest, sys::UCS_ERR_CANCELED);
        }
        let peer = &mut self.peers[to.0 as usize];
        if let Some(endpoint) = peer.endpoint.take() {
            peer.connection.iter_mut().for_each(Connection::disconnected);
            self.worker.close(endpoint);
            self.memory.detach(to);
        }
    }

    fn begin(&mut self, to: Endpoint, token: Token, work: Work) -> usize {
        self.peers[to.0 as usize].in_flight += 1;
        self.peers[to.0 as usize].messages += usize::from(work == Work::Send);
        if matches!(work, Work::Transfer | Work::Atomic(_))
            && self.info.limits.emulated
            && !self.has_emulated
        {
            self.begin_emulating();
        }
        self.operations.begin(&self.worker.mailbox, to, token, work)
    }

    /// UCX aborts a process whose answer to an emulated operation meets a closed connection. So from now
    /// on, none is ended on purpose.
    #[cold]
    fn begin_emulating(&mut self) {
        self.has_emulated = true;
        let accepted = self.listener.into_iter().flat_map(|it| Socket::at_listener(it.local));
        accepted.for_each(|socket| socket.tune(Patience::Endless));
        let connections = self.peers.iter_mut().filter_map(|peer| peer.connection.as_mut());
        connections.for_each(|connection| connection.set_patience(Patience::Endless));
    }

    /// The event of the operation in `slot`, if all its requests have ended.
    fn finish(&mut self, slot: usize) -> Option<Event> {
        let Operation { token, peer, work, status, .. } = self.operations.finish(slot)?;
        self.peers[peer.0 as usize].in_flight -= 1;
        self.peers[peer.0 as usize].messages -= usize::from(work == Work::Send);
        if let Work::Confirmation(newest) = work {
            self.release_burst(newest, status);
            return None;
        }
        if work == Work::Connect {
            self.peers[peer.0 as usize].connected(status);
            self.has_connected = true;
            self.beacon.iter_mut().for_each(Beacon::expect_connection);
            return None;
        }
        if status != sys::UCS_OK {
            return Some(Event::Failed(token, self.failure(peer, status)));
        }
        self.peers[peer.0 as usize].failure = None;
        // SAFETY: the scratch is live, and UCX has let go of it.
        let reply = unsafe { (*self.operations.scratch(slot)).reply };
        Some(match work {
            Work::Atomic(width) => Event::Fetched(token, from_leading_bytes(reply, width)),
            _ => Event::Completed(token),
        })
    }

    /// What to tell the caller who has just started the operation in `slot`.
    fn posted(&mut self, slot: usize) -> Result<Posted> {
        match self.finish(slot) {
            Some(Event::Completed(_)) => return Ok(Posted::Done),
            Some(Event::Failed(_, error)) => return Err(error),
            fetched => self.ready.extend(fetched),
        }
        Ok(Posted::Pending)
    }

    fn failure(&self, peer: Endpoint, status: sys::ucs_status_t) -> Error {
        let ip = self.peers[peer.0 as usize].address.ip;
        let peer = ip.map_or("a peer".to_owned(), |ip| ip.to_string());
        let reason = self.worker.ucp.describe(status);
        Error::Link(format!("UCX cannot reach {peer} over {}: {reason}", self.info.nic))
    }

    fn check_size(&self, what: &str, len: usize, limit: usize) -> Result<()> {
        match len <= limit {
            true => Ok(()),
            false => Err(Error::Violation(format!(
                "{what} of {len} bytes is over the limit of {limit} on {}",
                self.info.nic
            ))),
        }
    }

    /// Acts on notices until one makes an event.
    fn next_event(&mut self) -> Result<Option<Event>> {
        while let Some(notice) = self.worker.take_notice()? {
            match notice {
                Notice::Received(buffer) => {
                    let (data, len) = match &buffer {
                        Buffer::Lent(data, len) => (data.cast_const().cast(), *len),
                        Buffer::Copied(copy) => (copy.as_ptr(), copy.len()),
                    };
                    let buffer = self.lent.insert(buffer);
                    return Ok(Some(Event::Received(Message { data, len, buffer })));
                }
                Notice::Ended { slot, request, status } => {
                    // SAFETY: a request ends once, and nothing else frees it.
                    unsafe { self.worker.ucp.ucp_request_free(request) };
                    self.operations.ended(slot, status);
                    if let Some(event) = self.finish(slot) {
                        return Ok(Some(event));
                    }
                }
                Notice::Lost(endpoint, status) => {
                    if let Some(index) =
                        self.peers.iter().position(|it| it.endpoint == Some(endpoint))
                    {
                        self.peers[index].failure = Some(status);
                        self.disconnect(Endpoint(index as u32));
                    }
                }
            }
        }
        Ok(self.ready.pop_front())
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
        let address = Address::decode(address)?;
        let is_shadow = self.address.shadows(&address, &self.ips);
        let patience = if self.has_emulated { Patience::Endless } else { Patience::Connected };
        self.peers.push(Peer::new(&self.address, address, is_shadow, patience));
        Ok(Endpoint(self.peers.len() as u32 - 1))
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Access) -> Result<Region> {
        // SAFETY: the caller keeps the memory mapped.
        unsafe { self.memory.register(base, len, access) }
    }

    fn deregister(&mut self, region: Region) {
        self.memory.deregister(region);
    }

    fn export(&mut self, region: Region) -> Result<Vec<u8>> {
        self.memory.export(region)
    }

    fn import(&mut self, endpoint: Endpoint, key: &[u8]) -> Result<RemoteRegion> {
        self.memory.import(endpoint, key)
    }

    fn forget(&mut self, remote: RemoteRegion) {
        self.memory.forget(remote);
    }

    unsafe fn send(
        &mut self,
        to: Endpoint,
        head: &[u8],
        tail: *const [u8],
        token: Token,
    ) -> Result<Posted> {
        self.check_size("a message", head.len() + tail.len(), self.info.limits.max_send)?;
        let Some(endpoint) = self.admit(to, true)? else {
            return Ok(Posted::WouldBlock);
        };
        let (ucp, slot) = (self.worker.ucp, self.begin(to, token, Work::Send));
        let mut params = self.operations.parameters(slot);
        params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_DATATYPE;
        // SAFETY: the caller keeps both parts valid, and the list of them lies in the scratch,
        // which only this operation uses.
        let request = unsafe {
            let parts = &raw mut (*self.operations.scratch(slot)).parts;
            parts.write([head, tail].map(|part| sys::ucp_dt_iov {
                buffer: part.cast_mut().cast(),
                length: part.len(),
            }));
            let (data, count);
            (data, count, params.datatype) = match (&self.gather, head.len(), tail.len()) {
                (Some(gather), ..) if head.len() + tail.len() > SHORT || !tail.is_empty() => {
                    (parts.cast_const().cast(), 1, gather.datatype)
                }
                (_, len, 0) => (head.as_ptr().cast(), len, contiguous(1)),
                (_, 0, len) => (tail.cast(), len, contiguous(1)),
                _ => (parts.cast_const().cast(), 2, sys::UCP_DATATYPE_IOV.into()),
            };
            if self.gather.is_some() {
                params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
                params.flags = sys::UCP_AM_SEND_FLAG_EAGER;
                ucp.ucp_am_send_nbx(endpoint, MESSAGE_ID, null(), 0, data, count, &params)
            } else {
                ucp.ucp_tag_send_nbx(endpoint, data, count, 0, &params)
            }
        };
        self.operations.started(slot, request);
        self.posted(slot)
    }

    unsafe fn write(&mut self, rdma: Rdma, token: Token) -> Result<Posted> {
        // SAFETY: the caller keeps the local bytes readable.
        unsafe { self.transfer(true, rdma, token) }
    }

    unsafe fn read(&mut self, rdma: Rdma, token: Token) -> Result<Posted> {
        // SAFETY: the caller keeps the local bytes writable.
        unsafe { self.transfer(false, rdma, token) }
    }

    fn atomic(&mut self, atomic: Atomic, token: Token) -> Result<Posted> {
        self.start_atomic(atomic, token)
    }

    fn poll(&mut self) -> Result<Option<Event>> {
        self.confirm_writes();
        // UCX takes in more only when all that it has taken in was handed on.
        if let Some(event) = self.ready.pop_front() {
            return Ok(Some(event));
        }
        let mut event = self.next_event()?;
        if event.is_none() {
            self.worker.progress();
            event = self.next_event()?;
        }
        Ok(event)
    }

    /// UCX closes its listener for good when it cannot accept a connection.
    fn check(&mut self) -> Result<()> {
        if self.listener.is_none_or(|it| it.is_open()) {
            Ok(())
        } else {
            Err(descriptors::exhausted())
        }
    }

    fn recycle(&mut self, message: Message) {
        if let Some(buffer) = self.lent.try_remove(message.buffer) {
            self.worker.release(buffer);
        }
    }

    fn arm(&mut self) -> Armed {
        self.confirm_writes();
        match self.ready.is_empty() && !std::mem::take(&mut self.has_connected) {
            true => self.worker.arm(),
            false => Armed::Busy,
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.worker.descriptor())
    }

    fn sever(&mut self, endpoint: Endpoint) -> Option<Severed> {
        let peer = self.peers.get_mut(endpoint.0 as usize).filter(|_| !self.has_emulated)?;
        if let Some(connection) = &mut peer.connection {
            // It has taken no work, and UCX 1.13 may abort if it must try again in mid-handshake.
            return Some(if peer.is_connecting { Severed::default() } else { connection.sever() });
        }
        // Nothing must close an endpoint whose socket is alive: UCX would go on in the middle of a message.
        (self.gather.is_some()).then(|| self.disconnect(endpoint)).map(|()| Severed::default())
    }

    /// Only messages can be on their way, and UCX may not look at a socket until it is next used.
    fn shut_out(&mut self, endpoint: Endpoint, severed: Severed) -> bool {
        let connection =
            self.peers.get_mut(endpoint.0 as usize).and_then(|it| it.connection.as_mut());
        connection.into_iter().for_each(|connection| connection.abort_accepted(severed));
        true
    }

    fn flow(&mut self, endpoint: Endpoint) -> Flow {
        let peer = self
            .peers
            .get(endpoint.0 as usize)
            .filter(|peer| peer.endpoint.is_some() && !peer.is_connecting);
        let both = peer.and_then(|peer| peer.connection.as_ref()).zip(self.beacon.as_mut());
        both.map_or(Flow::Unknown, |(connection, beacon)| beacon.flow(connection.peer()))
    }

    fn host_answers(&mut self, endpoint: Endpoint) -> Option<Result<()>> {
        let peer = self.peers.get_mut(endpoint.0 as usize)?;
        // A NIC acknowledges for a process that is stopped, so its errors speak of the path.
        let on_a_nic = peer.failure.filter(|_| self.address.ports.listener == 0);
        match on_a_nic.or(peer.is_shadow.then_some(sys::UCS_ERR_UNREACHABLE)) {
            Some(status) => Some(Err(self.failure(endpoint, status))),
            None => peer.probe.as_mut()?.verdict(self.beacon.as_ref()?),
        }
    }

    fn end_probe(&mut self, endpoint: Endpoint) {
        let peer = self.peers.get_mut(endpoint.0 as usize);
        peer.and_then(|peer| peer.probe.as_mut()).into_iter().for_each(Probe::end);
    }
}

impl Drop for Rail {
    fn drop(&mut self) {
        let start = Instant::now();
        while self.info.limits.emulated
            && self.operations.await_answers()
            && start.elapsed() < LINGER
        {
            if let Ok(None) = self.poll() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        let busy = self.peers.iter_mut().filter(|peer| peer.in_flight > 0);
        busy.filter_map(|peer| peer.connection.as_mut())
            .for_each(|connection| _ = connection.sever());
        for buffer in self.lent.drain() {
            self.worker.release(buffer);
        }
        self.worker.close_endpoints();
    }
}

/// The socket of the worker with this `address`, which UCX does not tell. It is the one at the NIC's
/// address that is not among the `older` ones, and whose port occurs in the worker's address.
fn listener(nic: &Nic, address: &[u8], older: &[SocketAddr]) -> Option<Socket> {
    Socket::listeners().find(|Socket { local, .. }| {
        let is_named = address.windows(2).any(|bytes| bytes == local.port().to_be_bytes());
        is_named && Some(local.ip()) == nic.ip && !older.contains(local)
    })
}

/// The datatype of elements of `size` bytes.
fn contiguous(size: usize) -> sys::ucp_datatype_t {
    (size as u64) << sys::UCP_DATATYPE_SHIFT
}
