//! A libfabric rail: the [`Transport`] interface on an endpoint, its peers and its posted work.
//!
//! Whatever the provider may still touch is named by a slot of `work`, which is vacated only
//! with its completion or after the endpoint has closed.
#![allow(unsafe_code)]

mod events;

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use farside_libfabric_sys::{FI_EAGAIN, FI_MR_ENDPOINT, fi_addr_t, fi_cq_msg_entry};

use super::Device;
use super::address::{Address, socket_address};
use super::buffers::{Buffer, Buffers};
use super::bursts::Bursts;
use super::doorbell::Doorbell;
use super::endpoint::{self, Domain, Local, operands};
use super::injection::Injection;
use super::library::describe;
use super::memory::Registration;
use super::peer::{DEEP, Peer};
use super::provider::Provider;
use super::regions::Regions;
use super::work::{Kind, SLOTS, Table, Work};
use crate::probe::{Beacon, Probe};
use crate::sockets::Socket;
use crate::transport::{
    Access, Armed, Atomic, AtomicOp, Endpoint, Event, Flow, Interface, Message, Posted, RailInfo,
    Rdma, Region, RemoteRegion, Severed, Token, Transport,
};
use crate::{Error, Result};

/// The most operations in flight on a rail, and the most reads behind its bursts of writes.
const DEPTH: usize = 1024;
const CONFIRMATIONS: usize = SLOTS - DEPTH - RECEIVES;
/// The most receive buffers kept posted over TCP, where other messages wait in their sockets.
/// Buffers are used in turn, and so a few stay in the cache: there is one for each peer, who may
/// stop in the middle of a message, and one more.
const STREAM_RECEIVES: usize = 16;
/// The receive buffers kept posted otherwise.
const RECEIVES: usize = 64;
/// The most completions read at once.
const BATCH: usize = 16;
/// The most bytes in an injected write. NICs take about so many in the request itself, and providers
/// that offer more would only copy them.
const INJECTED_WRITE: usize = 192;
/// A write of so many bytes ends its burst, so that a long transfer completes piece by piece.
const LONG_WRITE: usize = 32 << 10;

const AGAIN: isize = -(FI_EAGAIN as isize);

/// The fields drop in order: the endpoint, then all that it used, then its domain.
pub(super) struct Rail {
    endpoint: endpoint::Endpoint,
    injection: Injection,
    work: Table,
    regions: Regions,
    buffers: Buffers,
    domain: Domain,

    info: RailInfo,
    provider: Provider,
    address: Address,
    beacon: Option<Beacon>,
    /// On hardware that has no descriptor.
    doorbell: Option<Box<Doorbell>>,
    peers: Vec<Peer>,
    bursts: Bursts,
    /// Where the reads behind writes leave their byte.
    sink: Option<Local>,
    /// How many more receive buffers should be posted.
    receives_wanted: usize,
    operations: usize,
    confirmations: usize,
    completions: [fi_cq_msg_entry; BATCH],
    unread: Range<usize>,
    /// Where the two parts of an injected message are joined.
    joined: Vec<u8>,
    /// The most bytes in an injected message, and in an injected write.
    inject_size: usize,
    injected_write: usize,
    /// Whether any has been registered.
    has_device_memory: bool,
    /// Whether a message that is not injected must be copied into a buffer.
    bounces: bool,
    /// The sends that were given up, and whose events are still due.
    abandoned: Vec<Token>,
    /// Whether work was refused since the last `arm`. No descriptor tells when there is room.
    refused: bool,
}

// SAFETY: under `FI_THREAD_DOMAIN` any thread may use a domain's objects, one thread at a time.
unsafe impl Send for Rail {}

impl Rail {
    pub fn open(device: &Device, mut info: RailInfo) -> Result<Self> {
        let provider = Provider::named(&device.provider);
        let domain = Domain::open(&device.info, SLOTS, &provider)?;
        let endpoint = endpoint::Endpoint::open(&domain, &provider)?;
        endpoint.confirm(&mut info.limits)?;
        let beacon = Beacon::new(device.ip);
        let lacks_descriptor = provider.hardware && domain.descriptor().is_none();
        let doorbell = beacon.as_ref().filter(|_| lacks_descriptor).and_then(|beacon| {
            let warn = |error: &_| tracing::warn!("{} has no doorbell: {error}", device.nic);
            Doorbell::open(beacon.address.ip()).inspect_err(warn).ok().map(Box::new)
        });
        let receives = match provider.tcp {
            true => 1,
            false => RECEIVES,
        };
        let transmit = domain.info.tx_attr();
        let injected_write = INJECTED_WRITE.min(transmit.inject_size).min(info.limits.max_rdma);
        let mut rail = Self {
            address: Address {
                provider: device.provider.clone(),
                beacon: beacon.as_ref().map(|beacon| beacon.address),
                doorbell: doorbell.as_ref().map(|doorbell| doorbell.button),
                name: endpoint.name()?,
            },
            buffers: Buffers::new(&domain, &endpoint, info.limits.max_send)?,
            injection: Injection::new(&endpoint)?,
            endpoint,
            work: Table::new(),
            regions: Regions::default(),
            beacon,
            doorbell,
            peers: Vec::new(),
            bursts: Bursts::new(),
            sink: None,
            receives_wanted: receives.min(domain.info.rx_attr().size),
            operations: 0,
            confirmations: 0,
            completions: Default::default(),
            unread: 0..0,
            joined: Vec::new(),
            inject_size: if provider.stalls_when_full { 0 } else { transmit.inject_size },
            injected_write: if provider.hardware { injected_write } else { 0 },
            has_device_memory: false,
            bounces: info.limits.local_registration || transmit.iov_limit < 2,
            provider,
            abandoned: Vec::new(),
            refused: false,
            info,
            domain,
        };
        if provider.completes_early {
            let buffer = rail.buffer()?;
            rail.sink = Some(Local { len: 1, ..rail.buffers.local(buffer) });
        }
        if let Some(address) = socket_address(&rail.address.name).filter(|_| provider.tcp) {
            Socket::at_listener(address).for_each(|socket| socket.tune(provider.patience()));
        }
        rail.post_own_work()?;
        Ok(rail)
    }

    #[cold]
    fn violation(&self, rule: impl std::fmt::Display) -> Error {
        Error::Violation(format!("{}: {rule}", self.info.nic))
    }

    #[cold]
    fn link_error(&self, reason: impl std::fmt::Display) -> Error {
        let RailInfo { provider, nic, .. } = &self.info;
        Error::Link(format!("{provider} on {nic}: {reason}"))
    }

    #[inline(always)]
    fn buffer(&mut self) -> Result<Buffer> {
        self.buffers.take(&self.domain, &self.endpoint)
    }

    /// # Safety
    /// The memory stays mapped while the registration is in `regions`.
    unsafe fn add_region(
        &mut self,
        bytes: (*mut u8, usize),
        interface: Option<Interface>,
        access: Access,
    ) -> Result<Region> {
        // libfabric would drop the arena from its cache, and then cache the program's memory.
        if self.provider.maps_through_cache && self.buffers.lie_within(bytes) {
            return Err(Error::Memory("the rail's own buffers lie in that memory".into()));
        }
        // SAFETY: as the caller promises.
        let region =
            unsafe { Registration::new(&self.domain, &self.endpoint, bytes, interface, access) };
        Ok(self.regions.add(region?))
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
            self.doorbell.iter_mut().for_each(|doorbell| doorbell.note(to, true));
            self.beacon.iter_mut().for_each(Beacon::expect_connection);
        }
        self.accepted(status)
    }

    /// The provider's name for a peer, if work for it can be taken now.
    #[inline(always)]
    fn admit(&mut self, to: Endpoint, is_message: bool) -> Result<Option<fi_addr_t>> {
        let Some(peer) = self.peers.get_mut(to.0 as usize) else {
            return Err(self.violation(format_args!("{to:?} is not connected")));
        };
        let (address, has_room) = (peer.address, peer.has_room(is_message, self.operations));
        let is_proven = peer.is_proven(self.beacon.as_ref());
        let ready = is_proven.map_err(|error| self.link_error(error))?
            && has_room
            && self.operations < DEPTH;
        self.refused |= !ready;
        self.doorbell.iter_mut().for_each(|doorbell| doorbell.note(to, is_message && ready));
        Ok(ready.then_some(address))
    }

    /// Books an operation that was posted with the [next context](Table::next_context).
    #[inline(always)]
    fn posted(&mut self, status: isize, work: Work) -> Result<Posted> {
        let accepted = self.accepted_for(work.to, status);
        if !matches!(accepted, Ok(true)) {
            work.kind.buffer().into_iter().for_each(|buffer| self.buffers.release(buffer));
            return accepted.map(|_| Posted::WouldBlock);
        }
        self.operations += 1;
        self.peers[work.to.0 as usize].started(matches!(work.kind, Kind::Send(_)));
        self.work.insert(work);
        Ok(Posted::Pending)
    }

    /// Injects a write and returns the provider's status, unless [`rdma`](Self::rdma) must see to it. It
    /// is booked first, so that nothing need be kept over the call.
    ///
    /// # Safety
    /// The local bytes are readable.
    #[inline(always)]
    unsafe fn inject_write(
        &mut self,
        (local, len): (*mut u8, usize),
        (remote, offset): (RemoteRegion, usize),
        token: Token,
    ) -> Option<isize> {
        // With so few in flight on the rail, every peer has room.
        if len.wrapping_sub(1) >= self.injected_write || self.operations >= DEEP {
            return None;
        }
        let imported = self.regions.imported(remote)?;
        self.injection.describe(
            (local, len),
            imported.part(offset, len)?,
            self.work.next_context(),
        );
        let to = imported.owner;
        self.peers.get_mut(to.0 as usize)?.count();
        self.operations += 1;
        if self.provider.completes_early {
            self.bursts.join(&mut self.work, (remote, &mut imported.burst), token, to);
        } else {
            self.work.insert(Work::new(Kind::Transfer, token, to));
            if let Some(doorbell) = &mut self.doorbell {
                doorbell.note(to, false);
            }
        }
        // SAFETY: the caller vouches for the bytes, and the context is booked.
        Some(unsafe { self.injection.post() })
    }

    /// Takes back the booking of an injected write that the provider has not taken.
    #[cold]
    #[inline(never)]
    fn not_injected(&mut self, status: isize) -> Result<Posted> {
        let slot = self.work.find(self.injection.context()).expect("it has been booked");
        let Work { kind, to, next, .. } = *self.work.get(slot);
        self.work.remove(slot);
        self.operations -= 1;
        self.peers[to.0 as usize].finished(false);
        if kind == Kind::Unconfirmed {
            self.bursts.leave(&mut self.regions, slot, next);
        }
        self.accepted_for(to, status).map(|_| Posted::WouldBlock)
    }

    /// # Safety
    /// The local bytes stay valid until the operation's event.
    #[inline(never)]
    unsafe fn rdma(&mut self, write: bool, rdma: &Rdma, token: Token) -> Result<Posted> {
        let &Rdma { endpoint: to, remote, offset, len, .. } = rdma;
        let here = self.regions.local(rdma, write, &self.info.limits);
        let both = here.and_then(|here| Ok((here, self.regions.remote(to, remote, offset, len)?)));
        let (here, there) = both.map_err(|rule| self.violation(rule))?;
        if self.admit(to, false)?.is_none() {
            return Ok(Posted::WouldBlock);
        }
        // SAFETY: the caller vouches for the bytes, and the context is booked if the work is taken.
        let status = unsafe { self.endpoint.rdma(write, here, there, self.work.next_context()) };
        if status != 0 || !write || !self.provider.completes_early {
            return self.posted(status, Work::new(Kind::Transfer, token, to));
        }
        self.operations += 1;
        self.peers[to.0 as usize].started(false);
        let newest = &mut self.regions.imported(remote).expect("it has been checked").burst;
        self.bursts.join(&mut self.work, (remote, newest), token, to);
        if len >= LONG_WRITE {
            self.confirm_writes();
        }
        Ok(Posted::Pending)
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
        self.doorbell.iter_mut().for_each(|doorbell| doorbell.add_peer(peer.doorbell));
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
        let region = unsafe { self.add_region((base, len), Some(interface), access) }?;
        if interface != Interface::Host {
            self.has_device_memory = true;
        }
        Ok(region)
    }

    fn deregister(&mut self, region: Region) {
        self.regions.remove(region);
    }

    fn export(&mut self, region: Region) -> Result<Vec<u8>> {
        (self.regions.registration(region))
            .and_then(|region| region.key(&self.domain))
            .map(|key| bytemuck::bytes_of(&key).to_vec())
            .ok_or_else(|| self.violation(format_args!("{region:?} is not open to peers")))
    }

    fn import(&mut self, endpoint: Endpoint, key: &[u8]) -> Result<RemoteRegion> {
        let key = bytemuck::try_pod_read_unaligned(key)
            .map_err(|_| self.violation(format_args!("{} bytes are not a key", key.len())))?;
        let peer = self.peers.get(endpoint.0 as usize).map(|peer| peer.address);
        let peer =
            peer.ok_or_else(|| self.violation(format_args!("{endpoint:?} is not connected")))?;
        Ok(self.regions.import((endpoint, peer), key))
    }

    fn forget(&mut self, remote: RemoteRegion) {
        self.regions.forget(remote);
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
        let Some(peer) = self.admit(to, true)? else {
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
        let mut parts = [head, tail].map(|it| Local::unregistered(it.cast_mut().cast(), it.len()));
        let copy = self.bounces.then(|| self.buffer()).transpose()?;
        if let Some(buffer) = copy {
            // SAFETY: the buffer was spare, and the caller vouches for the tail.
            unsafe {
                self.buffers.store(buffer, 0, head);
                self.buffers.store(buffer, head.len(), tail);
            }
            parts = [len, 0].map(|len| Local { len, ..self.buffers.local(buffer) });
        } else if head.is_empty() {
            parts.reverse();
        }
        // SAFETY: the caller or the slot keeps the bytes, and `posted` books the context.
        let status = unsafe { self.endpoint.send(peer, parts, self.work.next_context()) };
        self.posted(status, Work::new(Kind::Send(copy), token, to))
    }

    unsafe fn write(&mut self, rdma: Rdma, token: Token) -> Result<Posted> {
        let Rdma { endpoint, local, remote, offset, len, .. } = rdma;
        // An injection is copied by the CPU, which cannot read a device's memory.
        let may_inject = !self.has_device_memory
            && self.regions.imported(remote).is_some_and(|imported| imported.owner == endpoint);
        // SAFETY: the caller keeps the bytes readable.
        unsafe {
            match may_inject.then(|| self.inject_write((local, len), (remote, offset), token)) {
                Some(Some(0)) => Ok(Posted::Pending),
                Some(Some(status)) => self.not_injected(status),
                _ => self.rdma(true, &rdma, token),
            }
        }
    }

    unsafe fn inject(
        &mut self,
        local: *mut u8,
        len: usize,
        remote: RemoteRegion,
        offset: usize,
        token: Token,
    ) -> bool {
        #[cold]
        #[inline(never)]
        fn undo(rail: &mut Rail, status: isize) -> bool {
            // The write that follows meets the same error.
            matches!(rail.not_injected(status), Ok(Posted::Pending))
        }
        // SAFETY: the caller keeps the bytes readable.
        let status = unsafe { self.inject_write((local, len), (remote, offset), token) };
        status.is_some_and(|status| status == 0 || undo(self, status))
    }

    unsafe fn read(&mut self, rdma: Rdma, token: Token) -> Result<Posted> {
        // SAFETY: the caller keeps the bytes writable.
        unsafe { self.rdma(false, &rdma, token) }
    }

    fn atomic(&mut self, atomic: Atomic, token: Token) -> Result<Posted> {
        let Atomic { endpoint: to, remote, offset, width, op } = atomic;
        if !self.info.limits.atomics || !matches!(width, 4 | 8) {
            return Err(self.violation(format_args!("there is no atomic on {width} bytes")));
        }
        let there = self.regions.remote(to, remote, offset, width);
        let there = there.map_err(|rule| self.violation(rule))?;
        if self.admit(to, false)?.is_none() {
            return Ok(Posted::WouldBlock);
        }
        let (value, expected) = match op {
            AtomicOp::Add(value) | AtomicOp::Swap(value) => (value, 0),
            AtomicOp::CompareSwap { expected, new } => (new, expected),
        };
        let buffer = self.buffer()?;
        // SAFETY: the buffer was spare. The slot keeps it, and `posted` books the context.
        let status = unsafe {
            self.buffers.store_word(buffer, operands::VALUE, width, value);
            self.buffers.store_word(buffer, operands::EXPECTED, width, expected);
            let here = self.buffers.local(buffer);
            self.endpoint.atomic(op, width, here, there, self.work.next_context())
        };
        self.posted(status, Work::new(Kind::Atomic(buffer, width as u8), token, to))
    }

    fn poll(&mut self) -> Result<Option<Event>> {
        self.next_event()
    }

    fn recycle(&mut self, message: Message) {
        self.buffers.release(Buffer(message.buffer as u32));
    }

    fn arm(&mut self) -> Armed {
        // An error in posting comes back from the poll that this asks for.
        if self.post_own_work().is_err() || self.has_events() {
            return Armed::Busy;
        }
        let status = match &mut self.doorbell {
            Some(doorbell) => {
                doorbell.arm(|to| self.peers[to.0 as usize].is_awaited()).then_some(0)
            }
            None => self.domain.descriptor().map(|_| self.domain.try_wait() as isize),
        };
        if status == Some(AGAIN) {
            return Armed::Busy;
        }
        match (status, std::mem::take(&mut self.refused)) {
            (Some(0), false) => Armed::Sleep,
            _ => Armed::Nap,
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.domain.descriptor().or_else(|| Some(self.doorbell.as_ref()?.descriptor()))
    }

    fn sever(&mut self, endpoint: Endpoint) -> Option<Severed> {
        let connection = self.peers.get_mut(endpoint.0 as usize)?.connection.as_mut();
        if let Some(connection) = connection.filter(|_| self.provider.reconnects) {
            return Some(connection.sever());
        }
        if !self.provider.hardware {
            return None;
        }
        self.give_up(endpoint);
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
            self.regions = Regions::default();
            self.buffers.deregister();
        }
    }
}
