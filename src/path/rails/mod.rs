//! This rank's rails, and what is in flight on them. All that the links and RDMA decide is carried
//! out here.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};

use farside_fabric::shm::Mailbox;
use farside_fabric::transport::{
    self, Armed, Endpoint, Event, Flow, Message, Posted, RailInfo, Region, RemoteRegion, Severed,
    Token, Transport,
};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use slab::Slab;
use smallvec::SmallVec;

use super::Nics;
use super::flight::{Cargo, Flight};
use super::nic_atomics::Fetched;
use super::rdma::Piece;
use super::staging::INJECTED_SLOTS;
use crate::link::{Doorbell, Lane, Outlet, Packet, PeerId, PerPeer, RailSpec, Sensors, Sent};
use crate::memory::HostBlock;
use crate::settings::Settings;
use crate::{NicTraffic, Stats};

mod polling;
mod remote;

use polling::Polling;
use remote::RemoteMemories;
pub use remote::pack_keys;

/// The token of an injected put is its slot. Those of flights follow.
const FIRST_FLIGHT: u64 = INJECTED_SLOTS as u64;

/// What a peer learns about one rail.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    pub spec: RailSpec,
    address: Vec<u8>,
}

#[derive(Default)]
struct Remote {
    cards: Vec<Card>,
    endpoints: SmallVec<[(Lane, Endpoint); 2]>,
    is_probed: bool,
    /// What has last gone wrong on each lane.
    troubles: Vec<(Lane, String)>,
}

/// A failure that [recovery](super::Recovery) must see to.
pub enum Fault {
    /// A frame has failed on this lane.
    Frame(PeerId, Lane),
    /// So has a piece. It may yet land, unless its lane has been severed since it left.
    Piece { peer: PeerId, lane: Lane, piece: Piece, is_severed: bool },
    /// The whole rail has, for this reason.
    Rail(u16, String),
}

/// What has happened on a rail.
pub enum RailEvent {
    /// It must be [recycled](Rails::recycle) before the rails are closed or lent.
    Received(Received),
    /// The rail has let go of a packet, or of a piece.
    Released(PeerId, Packet),
    Piece(PeerId, Lane, Piece),
    /// An injected put has landed, or has failed.
    Injected(Token, Option<Box<farside_fabric::Error>>),
    /// An atomic has ended.
    Fetched,
    Other,
}

/// A message in a buffer of its rail.
pub struct Received(Message);

impl Received {
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: they stay until it is recycled, and no transport leaves the rails meanwhile.
        unsafe { std::slice::from_raw_parts(self.0.data, self.0.len) }
    }
}

pub struct Rails {
    /// Absent while they are lent. They come first, to close before what is in flight is freed.
    nics: Option<Box<Nics>>,
    /// With the user's limit applied.
    infos: Vec<RailInfo>,
    traffic: Vec<NicTraffic>,
    remotes: PerPeer<Remote>,
    memories: RemoteMemories,
    pub polling: Polling,
    registrations: u64,
    in_flight: Slab<Flight>,
    /// The flights that were posted under the tokens of injected puts.
    adopted: FxHashMap<Token, usize>,
    faults: VecDeque<Fault>,
    /// The rails that have been closed for a failure, and why.
    closed: Vec<(u16, String)>,
    has_message_out: bool,
}

impl Rails {
    pub fn new(transports: Vec<Box<dyn Transport>>, settings: &Settings) -> Self {
        let limit = settings.max_msg_size.unwrap_or(usize::MAX);
        let mut infos: Vec<_> =
            transports.iter().map(|transport| transport.info().clone()).collect();
        for RailInfo { limits, .. } in &mut infos {
            (limits.max_send, limits.max_rdma) =
                (limits.max_send.min(limit), limits.max_rdma.min(limit));
        }
        let (nics, traffic) = (
            Some(Box::new(Nics::new(transports, settings))),
            vec![NicTraffic::default(); infos.len()],
        );
        let (remotes, memories, in_flight, faults, closed) = Default::default();
        Self {
            nics,
            polling: Polling::new(&infos),
            infos,
            traffic,
            remotes,
            memories,
            registrations: 0,
            in_flight,
            adopted: FxHashMap::default(),
            faults,
            closed,
            has_message_out: false,
        }
    }

    #[inline(always)]
    pub fn infos(&self) -> &[RailInfo] {
        &self.infos
    }

    /// What peers must know about these rails, which are all open.
    pub fn cards(&mut self) -> Vec<Card> {
        let card = |rail| {
            Some(Card {
                spec: (&self.infos[usize::from(rail)]).into(),
                address: self.nics.as_mut()?.transports.get(rail)?.address(),
            })
        };
        (0..self.traffic.len() as u16).filter_map(card).collect()
    }

    pub fn cards_of(&self, peer: PeerId) -> &[Card] {
        self.remotes.get(peer).map_or(&[], |remote| &remote.cards)
    }

    pub fn introduce(&mut self, peer: PeerId, cards: Vec<Card>) {
        self.remotes.entry(peer).cards = cards;
    }

    #[inline(always)]
    pub fn nics(&self) -> Option<&Nics> {
        self.nics.as_deref()
    }

    #[inline(always)]
    pub fn nics_mut(&mut self) -> Option<&mut Nics> {
        self.nics.as_deref_mut()
    }

    /// Until they are [restored](Self::restore), the rails take nothing and report nothing.
    pub fn lend(&mut self) -> Option<Box<Nics>> {
        assert!(!self.has_message_out);
        self.nics.take()
    }

    pub fn restore(&mut self, mut nics: Box<Nics>) {
        self.registrations += nics.transports.take_registrations();
        self.nics = Some(nics);
        self.forget_unused_keys();
    }

    #[inline(always)]
    fn transport(&mut self, rail: u16) -> Option<&mut (dyn Transport + 'static)> {
        self.nics.as_mut()?.transports.get(rail)
    }

    /// The transport and the endpoint of a lane, unless it is closed or its address cannot be used.
    #[inline]
    pub(super) fn connection(
        &mut self,
        peer: PeerId,
        lane: Lane,
    ) -> Option<(&mut (dyn Transport + 'static), Endpoint)> {
        let (transport, remote) =
            (self.nics.as_mut()?.transports.get(lane.rail)?, self.remotes.entry(peer));
        if let Some(&(_, endpoint)) = remote.endpoints.iter().find(|&&(known, _)| known == lane) {
            return Some((transport, endpoint));
        }
        let connected = transport.connect(&remote.cards[usize::from(lane.peer_rail)].address);
        let endpoint = connected.map_err(|cause| remote.note(lane, cause)).ok()?;
        remote.endpoints.push((lane, endpoint));
        Some((transport, endpoint))
    }

    #[inline(always)]
    fn next_token(&self) -> Token {
        Token(FIRST_FLIGHT + self.in_flight.vacant_key() as u64)
    }

    /// Starts a write or a read. The piece is handed back if it is complete already, or as an error if it
    /// must be tried again.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        peer: PeerId,
        lane: Lane,
        piece: Piece,
        region: Option<Region>,
    ) -> Result<Option<Piece>, Piece> {
        let Some((endpoint, remote)) = self.reach(peer, piece.remote, lane) else {
            return Err(piece);
        };
        let (local, len, token) =
            (piece.local.as_ptr().cast(), piece.local.len(), self.next_token());
        let rdma = transport::Rdma { endpoint, local, region, remote, offset: piece.offset, len };
        self.polling.note(lane.rail, true);
        let Some(transport) = self.transport(lane.rail) else { return Err(piece) };
        // SAFETY: the block is valid until its transfer is complete, which waits for this piece.
        match unsafe {
            if piece.writes { transport.write(rdma, token) } else { transport.read(rdma, token) }
        } {
            Ok(Posted::Done) => return Ok(Some(piece)),
            Ok(Posted::WouldBlock) => return Err(piece),
            Ok(Posted::Pending) => {
                _ = self.in_flight.insert(Flight::new(peer, lane, Cargo::Piece(piece)))
            }
            Err(cause) => {
                self.remotes.entry(peer).note(lane, cause);
                self.faults.push_back(Fault::Piece { peer, lane, piece, is_severed: false });
            }
        }
        Ok(None)
    }

    /// See [`Transport::inject`]. The bytes lie in the staging area.
    #[inline(always)]
    pub(super) fn inject(
        &mut self,
        rail: u16,
        local: HostBlock,
        (remote, offset): (RemoteRegion, usize),
        token: Token,
    ) -> bool {
        let Some(transport) = self.transport(rail) else { return false };
        // SAFETY: that outlives the transports.
        unsafe { transport.inject(local.as_ptr().cast(), local.len(), remote, offset, token) }
    }

    /// Takes a `piece` into the books that is in flight already, under `token`.
    pub(super) fn adopt(&mut self, token: Token, peer: PeerId, lane: Lane, piece: Piece) {
        self.adopted
            .insert(token, self.in_flight.insert(Flight::new(peer, lane, Cargo::Piece(piece))));
    }

    /// The place of a token's flight. An injected put has none, unless it has been adopted.
    #[inline(always)]
    fn take_key(&mut self, token: Token) -> Option<usize> {
        match token {
            Token(number @ FIRST_FLIGHT..) => Some((number - FIRST_FLIGHT) as usize),
            _ if self.adopted.is_empty() => None,
            _ => self.adopted.remove(&token),
        }
    }

    /// Starts a NIC atomic on a lane that has been [reached](Self::reach), if the rail has room.
    pub(super) fn post_atomic(
        &mut self,
        peer: PeerId,
        lane: Lane,
        atomic: transport::Atomic,
    ) -> crate::Result<Option<Fetched>> {
        let token = self.next_token();
        let Some(transport) = self.transport(lane.rail) else { return Ok(None) };
        let posted = transport.atomic(atomic, token)?;
        let fetched = (posted == Posted::Pending).then(Fetched::default);
        Ok(fetched.inspect(|fetched| {
            _ = self.in_flight.insert(Flight::new(peer, lane, Cargo::Atomic(fetched.clone())))
        }))
    }

    #[inline]
    pub fn poll(&mut self, rail: u16) -> Option<RailEvent> {
        let (token, old) = match self.transport(rail)?.poll().transpose()? {
            Ok(Event::Received(message)) => {
                self.has_message_out = true;
                self.polling.note(rail, false);
                self.traffic[usize::from(rail)].bytes_in += message.len as u64;
                return Some(RailEvent::Received(Received(message)));
            }
            Ok(Event::Completed(token)) => (token, None),
            Ok(Event::Fetched(token, old)) => (token, Some(old)),
            Ok(Event::Failed(token, cause)) => return Some(self.failed(token, cause)),
            Err(cause) => {
                self.faults.push_back(Fault::Rail(rail, cause.to_string()));
                return None;
            }
        };
        let Some(key) = self.take_key(token) else { return Some(RailEvent::Injected(token, None)) };
        let flight = self.in_flight.try_remove(key);
        Some(flight.map_or(RailEvent::Other, |flight| flight.complete(old)))
    }

    /// A lost hello or answer is made up for, and what fails on a lane that has been severed is no news.
    #[cold]
    pub fn failed(&mut self, token: Token, cause: farside_fabric::Error) -> RailEvent {
        let Some(key) = self.take_key(token) else {
            return RailEvent::Injected(token, Some(cause.into()));
        };
        let Some(flight @ Flight { peer, lane, is_severed, .. }) = self.in_flight.try_remove(key)
        else {
            return RailEvent::Other;
        };
        if !is_severed {
            self.remotes.entry(peer).note(lane, cause);
        }
        match flight.cargo {
            Cargo::Packet(Packet { sequence: Some(_), .. }) if !is_severed => {
                self.faults.push_back(Fault::Frame(peer, lane))
            }
            Cargo::Piece(piece) => {
                self.faults.push_back(Fault::Piece { peer, lane, piece, is_severed });
                return RailEvent::Other;
            }
            _ => {}
        }
        flight.complete(None)
    }

    #[inline]
    pub fn recycle(&mut self, rail: u16, Received(message): Received) {
        self.has_message_out = false;
        self.transport(rail).expect("its rail is still open").recycle(message);
    }

    #[inline(always)]
    pub fn has_faults(&self) -> bool {
        !self.faults.is_empty()
    }

    pub(super) fn take_fault(&mut self) -> Option<Fault> {
        self.faults.pop_front()
    }

    /// What has last gone wrong on a lane, if its rail has said.
    pub(super) fn trouble(&self, peer: PeerId, lane: Lane) -> Option<&str> {
        let noted = || self.remotes.get(peer)?.troubles.iter().find(|&&(its, _)| its == lane);
        self.why_closed(lane.rail).or_else(|| noted().map(|(_, cause)| &**cause))
    }

    pub(super) fn in_flight(&mut self) -> impl Iterator<Item = &mut Flight> {
        self.in_flight.iter_mut().map(|(_, flight)| flight)
    }

    /// See [`Transport::sever`]. A rail that is closed has nothing left to sever.
    pub(super) fn sever(&mut self, peer: PeerId, lane: Lane) -> Option<Severed> {
        let connection = self.connection(peer, lane);
        let severed = connection.map_or(Some(Severed::default()), |(it, to)| it.sever(to))?;
        self.in_flight().filter(|it| it.is_on(peer, lane)).for_each(Flight::sever);
        for fault in &mut self.faults {
            if let Fault::Piece { peer: its_peer, lane: its_lane, is_severed, .. } = fault {
                *is_severed |= (*its_peer, *its_lane) == (peer, lane);
            }
        }
        Some(severed)
    }

    /// See [`Transport::shut_out`].
    pub(super) fn shut_out(&mut self, peer: PeerId, lane: Lane, severed: Severed) -> bool {
        self.connection(peer, lane).is_none_or(|(transport, to)| transport.shut_out(to, severed))
    }

    /// See [`Transport::check`].
    pub(super) fn check(&mut self) {
        for rail in 0..self.infos.len() as u16 {
            let failure = self.transport(rail).and_then(|transport| transport.check().err());
            self.faults.extend(failure.map(|cause| Fault::Rail(rail, cause.to_string())));
        }
    }

    /// Closes a rail for good, and returns what was in flight on it, unless it was closed already.
    pub(super) fn close_rail(&mut self, rail: u16, cause: String) -> Option<Vec<Flight>> {
        assert!(!self.has_message_out);
        self.nics.as_mut().expect("they are not lent").transports.close(rail).then_some(())?;
        self.closed.push((rail, cause));
        let on_it = self.in_flight.iter().filter(|(_, flight)| flight.lane.rail == rail);
        let tokens: Vec<_> = on_it.map(|(token, _)| token).collect();
        self.adopted.retain(|_, key| self.in_flight[*key].lane.rail != rail);
        Some(tokens.into_iter().map(|token| self.in_flight.remove(token)).collect())
    }

    /// The failure for which `rail` has been closed, if it has.
    pub fn why_closed(&self, rail: u16) -> Option<&str> {
        self.closed.iter().find(|&&(closed, _)| closed == rail).map(|(_, cause)| &**cause)
    }

    /// Closes them all, unless they are lent.
    pub fn close(&mut self) {
        // A panic in a handler leaves its message out for good.
        self.has_message_out = false;
        self.nics.iter_mut().for_each(|nics| nics.close());
    }

    #[inline(always)]
    pub fn is_probing(&self, peer: PeerId) -> bool {
        self.remotes.get(peer).is_some_and(|remote| remote.is_probed)
    }

    /// Frees what probes of the peer's host hold.
    pub fn end_probes(&mut self, peer: PeerId) {
        let (Some(nics), remote @ Remote { is_probed: true, .. }) =
            (&mut self.nics, self.remotes.entry(peer))
        else {
            return;
        };
        remote.is_probed = false;
        for &(lane, endpoint) in &remote.endpoints {
            nics.transports
                .get(lane.rail)
                .into_iter()
                .for_each(|transport| transport.end_probe(endpoint));
        }
    }

    pub fn tick(&mut self) {
        self.polling.tick();
        self.nics_mut().into_iter().for_each(Nics::sweep);
    }

    /// Prepares every rail for a sleep, and adds their descriptors to `watched`.
    pub fn arm(&mut self, watched: &mut Vec<RawFd>) -> Armed {
        let mut verdict = Armed::Sleep;
        self.polling.poll_all_once();
        watched.extend(self.nics_mut().and_then(Nics::arm).map(|fd| fd.as_raw_fd()));
        for rail in 0..self.infos.len() as u16 {
            let Some(transport) = self.transport(rail) else { continue };
            match transport.arm() {
                Armed::Busy => return Armed::Busy,
                Armed::Nap => verdict = Armed::Nap,
                Armed::Sleep => {}
            }
            watched.extend(transport.descriptor().map(|fd| fd.as_raw_fd()));
        }
        verdict
    }

    /// Counts RDMA over `rail`. A peer may report any number.
    #[inline]
    pub fn count(&mut self, rail: u16, bytes_out: u64, bytes_in: u64) {
        let add = |total: &mut u64, bytes| *total = total.saturating_add(bytes).min(u64::MAX >> 16);
        add(&mut self.traffic[usize::from(rail)].bytes_out, bytes_out);
        add(&mut self.traffic[usize::from(rail)].bytes_in, bytes_in);
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.registrations = self.registrations;
        for (info, traffic) in self.infos.iter().zip(&self.traffic) {
            let nic = stats.nics.entry(info.nic.clone()).or_default();
            nic.bytes_out += traffic.bytes_out;
            nic.bytes_in += traffic.bytes_in;
        }
    }
}

impl Remote {
    #[cold]
    fn note(&mut self, lane: Lane, cause: farside_fabric::Error) {
        tracing::debug!(%cause, ?lane);
        self.troubles.retain(|&(its, _)| its != lane);
        self.troubles.push((lane, cause.to_string()));
    }
}

impl Sensors for Rails {
    fn flow(&mut self, peer: PeerId, lane: Lane) -> Flow {
        self.connection(peer, lane).map_or(Flow::Unknown, |(transport, to)| transport.flow(to))
    }

    fn probe(&mut self, peer: PeerId, lane: Lane) -> Option<bool> {
        self.remotes.entry(peer).is_probed = true;
        let Some((transport, endpoint)) = self.connection(peer, lane) else { return Some(false) };
        let verdict = transport.host_answers(endpoint)?;
        Some(verdict.map_err(|cause| self.remotes.entry(peer).note(lane, cause)).is_ok())
    }
}

impl Outlet for Rails {
    #[inline(always)]
    fn ring(&mut self, mailbox: &Mailbox, doorbell: Doorbell) {
        match doorbell {
            Doorbell::Sleepers => mailbox.wake_sleepers(),
            Doorbell::AnyThread => mailbox.announce(),
        }
    }

    fn send(&mut self, peer: PeerId, packet: Packet) -> Sent {
        let (token, lane, is_frame) = (self.next_token(), packet.lane, packet.sequence.is_some());
        self.polling.note(lane.rail, is_frame);
        let Some((transport, endpoint)) = self.connection(peer, packet.lane) else {
            return if is_frame || self.nics.is_none() {
                Sent::Refused(packet)
            } else {
                Sent::Done(packet)
            };
        };
        let tail = packet.tail.map_or(&[] as *const [u8], |tail| tail.as_ptr());
        let len = packet.head.len() + tail.len();
        // SAFETY: a pending packet is kept here until its event, and a tail's operation waits for it.
        let sent = match unsafe { transport.send(endpoint, packet.head.bytes(), tail, token) } {
            Ok(Posted::WouldBlock) => return Sent::Refused(packet),
            Ok(Posted::Pending) => {
                self.in_flight.insert(Flight::new(peer, lane, Cargo::Packet(packet)));
                Sent::Pending
            }
            Ok(Posted::Done) => Sent::Done(packet),
            Err(cause) => {
                self.remotes.entry(peer).note(lane, cause);
                self.faults.extend(is_frame.then_some(Fault::Frame(peer, lane)));
                Sent::Done(packet)
            }
        };
        self.traffic[usize::from(lane.rail)].bytes_out += len as u64;
        sent
    }
}
