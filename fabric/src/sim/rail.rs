//! One simulated rail. An operation leaves, arrives and completes in three steps, each after its
//! own delay, and only while the rail whose step it is gets polled.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use slab::Slab;

use super::agenda::Agenda;
use super::port::{Action, Outcome, Packet, Port, Request, STRAY, snapshot};
use super::rules::{Books, Span};
use super::{Config, Network, lock};
use crate::transport::{
    Access, Armed, Atomic, Eager, Endpoint, Event, Interface, Limits, Message, Posted, RailInfo,
    Rdma, Region, RemoteRegion, Severed, Token, Transport,
};
use crate::{Error, Result};

/// The most bytes in a message, however large writes may be.
const MAX_SEND: usize = 64 * 1024 + 128;
/// Low, so that short tests reach both sides of it.
const EAGER: Eager = Eager { write: 8 << 10, read: 8 << 10 };
/// The most operations in flight, and the most steps waiting, before a rail takes no more work.
const DEPTH: usize = 128;
/// The most packets that wait for a rail to poll before its peers are refused.
const BACKLOG: usize = 1024;
/// The most polls by which a cut delays a packet that it does not swallow.
const LATEST: u64 = 4096;

/// A rail of a [`Network`].
pub struct Rail {
    network: Network,
    port: Arc<Port>,
    info: RailInfo,
    random: fastrand::Rng,
    books: Books,
    peers: Vec<Peer>,
    /// By slots that are never used again.
    operations: BTreeMap<usize, Operation>,
    slots: usize,
    steps: Agenda<Step>,
    /// Packets that a cut has delayed, and repeated ones. They do not keep the rail awake.
    stragglers: Agenda<Packet>,
    received: Slab<Vec<u8>>,
    /// Whether work was refused since the last `arm`, and so how long the caller may sleep.
    refusal: Armed,
}

// SAFETY: the pointers in `operations` are the caller's buffers, which stay valid on any thread.
unsafe impl Send for Rail {}

struct Peer {
    port: Arc<Port>,
    probing: bool,
    /// How often it has been severed.
    connection: u32,
}

#[derive(Clone, Copy)]
struct Operation {
    token: Token,
    to: Endpoint,
    connection: u32,
    work: Work,
}

#[derive(Clone, Copy)]
enum Work {
    Send([*const [u8]; 2]),
    Write(Rdma, u64),
    Read(Rdma, u64),
    Atomic(Atomic, u64),
}

impl Work {
    fn region(&self) -> Option<Region> {
        match self {
            Self::Write(rdma, _) | Self::Read(rdma, _) => rdma.region,
            Self::Send(_) | Self::Atomic(..) => None,
        }
    }

    fn remote(&self) -> Option<RemoteRegion> {
        match self {
            Self::Write(rdma, _) | Self::Read(rdma, _) => Some(rdma.remote),
            Self::Atomic(atomic, _) => Some(atomic.remote),
            Self::Send(_) => None,
        }
    }
}

enum Step {
    /// The operation in this slot leaves.
    Leave(usize),
    /// A message leaves whose send was done at once.
    LeaveCopy(Endpoint, Packet),
    Arrive(Packet),
    Complete(usize, Result<Outcome>),
}

impl Rail {
    pub(super) fn new(network: Network, port: Arc<Port>) -> Self {
        let config = network.0.config;
        let spare = port.index >= config.first_spare;
        let info = RailInfo {
            nic: format!("sim{}", port.index),
            provider: "sim".into(),
            network: port.index.into(),
            spare,
            limits: Limits {
                max_rdma: config.max_msg_size,
                max_send: config.max_msg_size.min(MAX_SEND),
                local_registration: config.local_registration,
                emulated: config.emulated || spare,
                eager: EAGER.if_emulated(config.emulated || spare),
                atomics: config.atomics,
                device_memory: false,
            },
        };
        Self {
            random: fastrand::Rng::with_seed(config.seed ^ (port.id << 32)),
            network,
            port,
            info,
            books: Books::default(),
            peers: Vec::new(),
            operations: BTreeMap::new(),
            slots: 0,
            steps: Agenda::new(),
            stragglers: Agenda::new(),
            received: Slab::new(),
            refusal: Armed::Sleep,
        }
    }

    fn config(&self) -> Config {
        Config { emulated: self.info.limits.emulated, ..self.network.0.config }
    }

    /// Records a broken rule as a violation.
    fn enforce<T>(&self, checked: Result<T, String>) -> Result<T> {
        checked.map_err(|rule| self.network.violation(format!("{}: {rule}", self.info.nic)))
    }

    /// Records a broken rule where the interface has no room for an error.
    fn note(&self, checked: Result<(), String>) {
        let _recorded = self.enforce(checked);
    }

    fn peer(&self, endpoint: Endpoint) -> Result<&Arc<Port>> {
        let peer = self.peers.get(endpoint.0 as usize).map(|peer| &peer.port);
        self.enforce(peer.ok_or_else(|| format!("{endpoint:?} is not connected")))
    }

    fn schedule(&mut self, step: Step) {
        let delay = match self.config().reorder {
            false => 0,
            true if self.random.u8(..16) == 0 => self.random.u64(..64),
            true => self.random.u64(..4),
        };
        self.steps.add(delay, step);
    }

    fn post(&mut self, to: Endpoint, work: Work, token: Token) -> Result<Posted> {
        self.post_as(to, work, token, true)
    }

    /// Unless it `may_end_at_once`, it never returns [`Posted::Done`].
    fn post_as(
        &mut self,
        to: Endpoint,
        work: Work,
        token: Token,
        may_end_at_once: bool,
    ) -> Result<Posted> {
        let peer = Arc::clone(self.peer(to)?);
        let full = self.operations.len().max(self.steps.len()) >= DEPTH;
        if peer.index != self.port.index || full || peer.backlog() >= BACKLOG {
            if self.refusal == Armed::Sleep {
                self.refusal = Armed::Nap;
            }
            return Ok(Posted::WouldBlock);
        }
        if self.random.f64() < self.config().refuse {
            self.refusal = Armed::Busy;
            return Ok(Posted::WouldBlock);
        }
        let at_once = self.random.u8(..4) == 0 && may_end_at_once;
        let (cut, connection) = (!self.port.reaches(&peer), self.peers[to.0 as usize].connection);
        self.slots += 1;
        let (slot, operation) = (self.slots, Operation { token, to, connection, work });
        if let Work::Send(_) = work {
            self.port.sent.fetch_add(1, Relaxed);
            if at_once {
                if !cut {
                    self.schedule(Step::LeaveCopy(to, self.packet(slot, operation)));
                }
                return Ok(Posted::Done);
            }
        }
        if at_once
            && !cut
            && !self.config().emulated
            && let (Work::Write(..), Packet::Request(request)) =
                (work, self.packet(slot, operation))
        {
            return peer.serve(&request, &self.network).map(|_| Posted::Done);
        }
        self.operations.insert(slot, operation);
        if !cut {
            self.schedule(Step::Leave(slot));
        }
        Ok(Posted::Pending)
    }

    /// Reads the buffers of an operation that has not completed.
    fn packet(&self, slot: usize, Operation { connection, work, .. }: Operation) -> Packet {
        let (key, offset, action) = match work {
            Work::Send(parts) => {
                // SAFETY: the caller of `send` keeps both parts valid until the send completes.
                let parts = parts.map(|part| unsafe { snapshot(part.cast(), part.len()) });
                return Packet::Message(parts.concat());
            }
            Work::Write(rdma, key) => {
                // SAFETY: the caller of `write` keeps the bytes readable until it completes.
                let data = unsafe { snapshot(rdma.local, rdma.len) };
                (key, rdma.offset, Action::Write(data))
            }
            Work::Read(rdma, key) => (key, rdma.offset, Action::Read(rdma.len)),
            Work::Atomic(atomic, key) => {
                let Atomic { width, op, .. } = atomic;
                (key, atomic.offset, Action::Atomic { width, op })
            }
        };
        Packet::Request(Request {
            origin: Arc::clone(&self.port),
            connection,
            slot,
            key,
            offset,
            action,
        })
    }

    fn leave(&mut self, slot: usize) {
        let Some(&operation) = self.operations.get(&slot) else { return };
        let (peer, Config { fail, forget, emulated, .. }) =
            (&self.peers[operation.to.0 as usize].port, self.config());
        let chance = self.random.f64();
        match self.packet(slot, operation) {
            mut packet if chance < fail + forget => {
                if let Packet::Request(request) = &mut packet {
                    request.slot = STRAY;
                    peer.expect_stray(request, &self.network);
                }
                if self.random.bool() {
                    peer.deliver(Packet::Late(Box::new(packet)));
                }
                if chance < fail {
                    self.fail(slot, "a simulated failure");
                }
            }
            Packet::Request(request) if !emulated && self.port.reaches(peer) => {
                let outcome = peer.serve(&request, &self.network);
                self.schedule(Step::Complete(slot, outcome));
            }
            message @ Packet::Message(_) => {
                peer.deliver(message);
                self.schedule(Step::Complete(slot, Ok(Outcome::Done)));
            }
            request => peer.deliver(request),
        }
    }

    fn hold_up(&mut self, packet: Packet) {
        let is_request = matches!(packet, Packet::Request(_));
        self.port.late_requests.fetch_add(is_request.into(), Relaxed);
        let latest = LATEST >> self.random.u8(..if is_request { 4 } else { 12 });
        self.stragglers.add(self.random.u64(..latest), packet);
    }

    fn fail(&mut self, slot: usize, reason: &str) {
        self.schedule(Step::Complete(slot, Err(Error::Link(reason.into()))));
    }

    /// Fails what is in flight on the severed connections to `to`, perhaps only as `late` as a timeout would.
    fn give_up(&mut self, to: Endpoint, late: bool) {
        let current = self.peers[to.0 as usize].connection;
        let severed =
            self.operations.iter().filter(|(_, it)| it.to == to && it.connection < current);
        for slot in Vec::from_iter(severed.map(|(&slot, _)| slot)) {
            match late {
                true => self
                    .stragglers
                    .add(LATEST, Packet::Reply(slot, Err(Error::Link("timed out".into())))),
                false => self.fail(slot, "the connection has been severed"),
            }
        }
    }

    fn arrive(&mut self, packet: Packet) -> Option<Event> {
        match packet {
            Packet::Message(mut bytes) => {
                let (len, skew) = (bytes.len(), self.random.usize(..8));
                bytes.splice(..0, std::iter::repeat_n(0, skew));
                let data = bytes[skew..].as_ptr();
                let buffer = self.received.insert(bytes);
                Some(Event::Received(Message { data, len, buffer }))
            }
            Packet::Request(request) => {
                let outcome = self.port.serve(&request, &self.network);
                if self.port.reaches(&request.origin) {
                    request.origin.deliver(Packet::Reply(request.slot, outcome));
                }
                None
            }
            Packet::Reply(slot, outcome) => self.complete(slot, outcome),
            Packet::Late(packet) => {
                self.hold_up(*packet);
                None
            }
        }
    }

    fn complete(&mut self, slot: usize, outcome: Result<Outcome>) -> Option<Event> {
        let Operation { token, work, .. } = self.operations.remove(&slot)?;
        Some(match (outcome, work) {
            (Err(error), _) => Event::Failed(token, error),
            (Ok(Outcome::Fetched(value)), _) => Event::Fetched(token, value),
            (Ok(Outcome::Read(data)), Work::Read(Rdma { local, len, .. }, _)) => {
                // SAFETY: the reply has the length asked for, and the caller of `read` keeps that
                // many bytes writable until this event.
                unsafe { local.copy_from_nonoverlapping(data.as_ptr(), len) };
                Event::Completed(token)
            }
            (Ok(_), _) => Event::Completed(token),
        })
    }

    fn take(&mut self, step: Step) -> Option<Event> {
        match step {
            Step::Leave(slot) => self.leave(slot),
            Step::LeaveCopy(to, packet) => self.peers[to.0 as usize].port.deliver(packet),
            Step::Arrive(packet) if self.port.is_cut() => {
                if self.random.bool() {
                    self.hold_up(packet);
                }
            }
            Step::Arrive(Packet::Message(_)) if self.random.f64() < self.config().lose => {}
            Step::Arrive(Packet::Message(bytes)) if self.random.f64() < self.config().repeat => {
                self.hold_up(Packet::Message(bytes.clone()));
                return self.arrive(Packet::Message(bytes));
            }
            Step::Arrive(packet) => return self.arrive(packet),
            Step::Complete(slot, outcome) => return self.complete(slot, outcome),
        }
        None
    }

    fn in_flight(&self, uses: impl Fn(&Work) -> bool) -> bool {
        self.operations.values().any(|it| uses(&it.work))
    }
}

impl Transport for Rail {
    fn info(&self) -> &RailInfo {
        &self.info
    }

    fn address(&self) -> Vec<u8> {
        self.port.address()
    }

    fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        self.peers.push(Peer { port: self.network.port(address)?, probing: false, connection: 0 });
        Ok(Endpoint(self.peers.len() as u32 - 1))
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Access) -> Result<Region> {
        if len > self.config().max_region {
            return Err(Error::Memory(format!("cannot register {len} bytes on {}", self.info.nic)));
        }
        let span = Span {
            port: self.port.id,
            key: self.network.0.next_key.fetch_add(1, Relaxed),
            base: base.expose_provenance(),
            len,
        };
        let region = self.books.register(span, access);
        if region.is_ok() && access == Access::Remote {
            self.port.expose(span.key, span.base);
        }
        self.enforce(region)
    }

    unsafe fn register_device(
        &mut self,
        interface: Interface,
        base: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Region> {
        match interface {
            // SAFETY: as the caller promises.
            Interface::Host => unsafe { self.register(base, len, access) },
            _ => Err(Error::Unavailable(format!("the simulator cannot reach {interface:?}"))),
        }
    }

    fn deregister(&mut self, region: Region) {
        if self.in_flight(|work| work.region() == Some(region)) {
            self.note(Err(format!("{region:?} was deregistered while in use")));
        }
        let span = self.books.deregister(region);
        self.note(span.map(|span| self.port.hide(span.key)));
    }

    fn export(&mut self, region: Region) -> Result<Vec<u8>> {
        self.enforce(self.books.export(region))
    }

    fn import(&mut self, endpoint: Endpoint, key: &[u8]) -> Result<RemoteRegion> {
        let port = self.peer(endpoint)?.id;
        let remote = self.books.import(endpoint, port, key);
        self.enforce(remote)
    }

    fn forget(&mut self, remote: RemoteRegion) {
        if self.in_flight(|work| work.remote() == Some(remote)) {
            self.note(Err(format!("{remote:?} was forgotten while in use")));
        }
        let forgotten = self.books.forget(remote);
        self.note(forgotten);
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
            return self.enforce(Err(format!("a message of {len} bytes exceeds {most}")));
        }
        self.post(to, Work::Send([head, tail]), token)
    }

    unsafe fn write(&mut self, rdma: Rdma, token: Token) -> Result<Posted> {
        let key = self.enforce(self.books.rdma(&rdma, false, &self.info.limits))?;
        self.post(rdma.endpoint, Work::Write(rdma, key), token)
    }

    unsafe fn inject(
        &mut self,
        local: *mut u8,
        len: usize,
        remote: RemoteRegion,
        offset: usize,
        token: Token,
    ) -> bool {
        let rdma = self.books.describe(local, len, remote, offset);
        let checked =
            rdma.and_then(|rdma| Ok((rdma, self.books.rdma(&rdma, false, &self.info.limits)?)));
        let Ok((rdma, key)) = self.enforce(checked) else { return false };
        self.random.u8(..8) > 0
            && matches!(
                self.post_as(rdma.endpoint, Work::Write(rdma, key), token, false),
                Ok(Posted::Pending)
            )
    }

    unsafe fn read(&mut self, rdma: Rdma, token: Token) -> Result<Posted> {
        let key = self.enforce(self.books.rdma(&rdma, true, &self.info.limits))?;
        self.post(rdma.endpoint, Work::Read(rdma, key), token)
    }

    fn atomic(&mut self, atomic: Atomic, token: Token) -> Result<Posted> {
        let key = self.enforce(self.books.atomic(&atomic, &self.info.limits))?;
        self.post(atomic.endpoint, Work::Atomic(atomic, key), token)
    }

    fn poll(&mut self) -> Result<Option<Event>> {
        self.steps.tick();
        self.stragglers.tick();
        if self.steps.len() < BACKLOG {
            for packet in self.port.collect() {
                self.schedule(Step::Arrive(packet));
            }
        }
        loop {
            let event = if let Some(step) = self.steps.next_due() {
                self.take(step)
            } else if let Some(packet) = self.stragglers.next_due() {
                self.port
                    .late_requests
                    .fetch_sub(matches!(packet, Packet::Request(_)).into(), Relaxed);
                self.arrive(packet)
            } else {
                return Ok(None);
            };
            if event.is_some() {
                return Ok(event);
            }
        }
    }

    fn recycle(&mut self, message: Message) {
        match self.received.try_remove(message.buffer) {
            // Whoever kept a pointer into the message finds rubbish.
            Some(mut bytes) => bytes.fill(0xdd),
            None => self.note(Err(format!("{message:?} is not this rail's to recycle"))),
        }
    }

    fn arm(&mut self) -> Armed {
        let refusal = std::mem::replace(&mut self.refusal, Armed::Sleep);
        if self.steps.len() > 0 || !self.port.arm() {
            Armed::Busy
        } else if refusal == Armed::Sleep && self.descriptor().is_none() {
            Armed::Nap
        } else {
            refusal
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.port.descriptor()
    }

    fn sever(&mut self, endpoint: Endpoint) -> Option<Severed> {
        self.peer(endpoint).ok().filter(|_| self.config().severs)?;
        self.peers[endpoint.0 as usize].connection += 1;
        // This may be the end that cannot tell its connection from others.
        let late = self.random.bool();
        self.give_up(endpoint, late);
        Some(Severed(self.peers[endpoint.0 as usize].connection))
    }

    fn shut_out(&mut self, endpoint: Endpoint, Severed(before): Severed) -> bool {
        let is_done = self.random.bool();
        if let (true, Ok(peer)) = (is_done, self.peer(endpoint)) {
            self.port.shut_out(peer.id, before, &self.network);
            self.give_up(endpoint, false);
        }
        is_done
    }

    fn host_answers(&mut self, endpoint: Endpoint) -> Option<Result<()>> {
        let (here, there) = (&self.port, self.peer(endpoint).ok()?);
        let answers = there.index == here.index
            && here.reaches(there)
            && there.reaches(here)
            && there.is_open();
        let silence = || Error::Link("its host does not answer".into());
        let probing = &mut self.peers[endpoint.0 as usize].probing;
        *probing = !*probing;
        (!*probing).then(|| answers.then_some(()).ok_or_else(silence))
    }
}

impl Drop for Rail {
    fn drop(&mut self) {
        self.port.close();
        lock(&self.network.0.strays).close(self.port.id);
        let waiting = self.steps.drain().filter_map(|step| match step {
            Step::Arrive(packet) => Some(packet),
            _ => None,
        });
        for packet in waiting.chain(self.port.collect()) {
            self.port.bounce(packet);
        }
    }
}
