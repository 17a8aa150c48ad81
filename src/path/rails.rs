//! This rank's rails, and what is in flight on them. All that the links and RDMA decide is carried
//! out here.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, RawFd};

use farside_fabric::shm::Mailbox;
use farside_fabric::transport::{
    self, Armed, Endpoint, Event, Message, Posted, RailInfo, Region, RemoteRegion, Token, Transport,
};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use slab::Slab;
use smallvec::SmallVec;

use super::Nics;
use super::nic_atomics::Fetched;
use super::rdma::Piece;
use crate::link::{Doorbell, Lane, Outlet, Packet, PeerId, PerPeer, RailSpec, Sent};
use crate::protocol::TargetId;
use crate::{NicTraffic, Stats};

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
}

enum InFlight {
    Packet(PeerId, Packet),
    Piece(Lane, Piece),
    Atomic(Lane, Fetched),
}

/// What has happened on a rail.
pub enum RailEvent {
    /// It must be [recycled](Rails::recycle) before the rails are closed or lent.
    Received(Received),
    /// The rail has let go of a packet, or of a piece.
    Released(PeerId, Packet),
    Piece(Lane, Piece),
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
    imported: FxHashMap<TargetId, SmallVec<[(Lane, RemoteRegion); 2]>>,
    in_flight: Slab<InFlight>,
    /// The rails on which something has failed, and why: those still to be closed, and the others.
    broken: Vec<(u16, String)>,
    closed: Vec<(u16, String)>,
    has_message_out: bool,
}

impl Rails {
    /// No message will exceed `limit`.
    pub fn new(transports: Vec<Box<dyn Transport>>, limit: usize, takes_devices: bool) -> Self {
        let mut infos: Vec<_> =
            transports.iter().map(|transport| transport.info().clone()).collect();
        for RailInfo { limits, .. } in &mut infos {
            (limits.max_send, limits.max_rdma) =
                (limits.max_send.min(limit), limits.max_rdma.min(limit));
        }
        let (nics, traffic) = (
            Some(Box::new(Nics::new(transports, takes_devices))),
            vec![NicTraffic::default(); infos.len()],
        );
        let (remotes, imported, in_flight, broken, closed) = Default::default();
        Self {
            nics,
            infos,
            traffic,
            remotes,
            imported,
            in_flight,
            broken,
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
                address: self.nics.as_mut()?.transport(rail)?.address(),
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

    /// Until they are [restored](Self::restore), the rails take nothing and report nothing.
    pub fn lend(&mut self) -> Option<Box<Nics>> {
        assert!(!self.has_message_out);
        self.nics.take()
    }

    pub fn restore(&mut self, nics: Box<Nics>) {
        self.nics = Some(nics);
    }

    #[inline(always)]
    fn transport(&mut self, rail: u16) -> Option<&mut (dyn Transport + 'static)> {
        self.nics.as_mut()?.transport(rail)
    }

    /// The transport and the endpoint of a lane, unless it is closed or its address cannot be used.
    #[inline]
    pub(super) fn connection(
        &mut self,
        peer: PeerId,
        lane: Lane,
    ) -> Option<(&mut (dyn Transport + 'static), Endpoint)> {
        let (transport, remote) =
            (self.nics.as_mut()?.transport(lane.rail)?, self.remotes.entry(peer));
        if let Some(&(_, endpoint)) = remote.endpoints.iter().find(|&&(known, _)| known == lane) {
            return Some((transport, endpoint));
        }
        let connected = transport.connect(&remote.cards[usize::from(lane.peer_rail)].address);
        let endpoint = connected.inspect_err(|cause| tracing::debug!(%cause)).ok()?;
        remote.endpoints.push((lane, endpoint));
        Some((transport, endpoint))
    }

    /// As [`connection`](Self::connection), with the `key` of a target imported.
    #[inline]
    pub(super) fn reach(
        &mut self,
        peer: PeerId,
        target: TargetId,
        lane: Lane,
        key: &[u8],
    ) -> Option<(Endpoint, RemoteRegion)> {
        let known = self
            .imported
            .get(&target)
            .and_then(|lanes| lanes.iter().find(|&&(known, _)| known == lane).copied());
        let (transport, endpoint) = self.connection(peer, lane)?;
        if let Some((_, remote)) = known {
            return Some((endpoint, remote));
        }
        let remote = transport
            .import(endpoint, key)
            .map_err(|cause| self.fail(lane.rail, cause.to_string()))
            .ok()?;
        self.imported.entry(target).or_default().push((lane, remote));
        Some((endpoint, remote))
    }

    /// The keys of `targets` that each rail has imported, for it to forget.
    pub fn take_imported(&mut self, targets: &[TargetId]) -> Vec<(u16, RemoteRegion)> {
        let lanes = targets.iter().filter_map(|target| self.imported.remove(target)).flatten();
        lanes.map(|(lane, remote)| (lane.rail, remote)).collect()
    }

    #[inline(always)]
    fn next_token(&self) -> Token {
        Token(self.in_flight.vacant_key() as u64)
    }

    /// Starts a write or a read on a lane that has been [reached](Self::reach). The piece is handed
    /// back if it is complete already, or as an error if it must be tried again.
    #[inline]
    pub(super) fn post(
        &mut self,
        lane: Lane,
        piece: Piece,
        (endpoint, remote): (Endpoint, RemoteRegion),
        region: Option<Region>,
    ) -> Result<Option<Piece>, Piece> {
        let (local, len, token) =
            (piece.local.as_ptr().cast(), piece.local.len(), self.next_token());
        let rdma = transport::Rdma { endpoint, local, region, remote, offset: piece.offset, len };
        let transport = self.transport(lane.rail).expect("the lane has been reached");
        // SAFETY: the block is valid until its transfer is complete, which waits for this piece.
        match unsafe {
            if piece.writes { transport.write(rdma, token) } else { transport.read(rdma, token) }
        } {
            Ok(Posted::Done) => return Ok(Some(piece)),
            Ok(Posted::Pending) => {
                self.in_flight.insert(InFlight::Piece(lane, piece));
                return Ok(None);
            }
            Ok(Posted::WouldBlock) => {}
            Err(cause) => self.fail(lane.rail, cause.to_string()),
        }
        Err(piece)
    }

    /// Starts a NIC atomic on such a lane, if the rail has room.
    pub(super) fn post_atomic(
        &mut self,
        lane: Lane,
        atomic: transport::Atomic,
    ) -> crate::Result<Option<Fetched>> {
        let token = self.next_token();
        let posted =
            self.transport(lane.rail).expect("the lane has been reached").atomic(atomic, token)?;
        let fetched = (posted == Posted::Pending).then(Fetched::default);
        Ok(fetched
            .inspect(|fetched| _ = self.in_flight.insert(InFlight::Atomic(lane, fetched.clone()))))
    }

    #[inline]
    pub fn poll(&mut self, rail: u16) -> Option<RailEvent> {
        let (token, old) = match self.transport(rail)?.poll().transpose()? {
            Ok(Event::Received(message)) => {
                self.has_message_out = true;
                self.traffic[usize::from(rail)].bytes_in += message.len as u64;
                return Some(RailEvent::Received(Received(message)));
            }
            Ok(Event::Completed(token)) => (token, None),
            Ok(Event::Fetched(token, old)) => (token, Some(old)),
            // A lost hello or answer is made up for. A frame or a piece stays until its rail is closed.
            Ok(Event::Failed(token, cause)) => match self.in_flight.get(token.0 as usize) {
                Some(
                    InFlight::Packet(_, Packet { sequence: Some(_), .. }) | InFlight::Piece(..),
                ) => {
                    self.fail(rail, cause.to_string());
                    return Some(RailEvent::Other);
                }
                _ => (token, None),
            },
            Err(cause) => {
                self.fail(rail, cause.to_string());
                return None;
            }
        };
        Some(
            self.in_flight
                .try_remove(token.0 as usize)
                .map_or(RailEvent::Other, |flight| flight.end(old)),
        )
    }

    #[inline]
    pub fn recycle(&mut self, rail: u16, Received(message): Received) {
        self.has_message_out = false;
        self.transport(rail).expect("its rail is still open").recycle(message);
    }

    /// Has `rail` closed soon.
    #[cold]
    pub fn fail(&mut self, rail: u16, cause: String) {
        self.broken.push((rail, cause));
    }

    #[inline(always)]
    pub fn has_broken(&self) -> bool {
        !self.broken.is_empty()
    }

    /// Closes a rail that has failed. Returns it with the cause, and what was in flight on it.
    pub fn close_broken(&mut self) -> Option<(u16, String, Vec<RailEvent>)> {
        assert!(!self.has_message_out);
        let nics = self.nics.as_mut()?;
        let (rail, cause) =
            std::iter::from_fn(|| self.broken.pop()).find(|&(rail, _)| nics.close(rail))?;
        self.closed.push((rail, cause.clone()));
        let tokens: Vec<_> = self
            .in_flight
            .iter()
            .filter(|(_, flight)| flight.rail() == rail)
            .map(|(token, _)| token)
            .collect();
        Some((
            rail,
            cause,
            tokens.into_iter().map(|token| self.in_flight.remove(token).end(None)).collect(),
        ))
    }

    /// The rails that have been closed for a failure, each with its cause.
    pub fn closed(&self) -> &[(u16, String)] {
        &self.closed
    }

    /// Closes them all, unless they are lent.
    pub fn close(&mut self) {
        // A panic in a handler leaves its message out for good.
        self.has_message_out = false;
        for rail in 0..self.infos.len() as u16 {
            self.nics.iter_mut().for_each(|nics| _ = nics.close(rail));
        }
    }

    /// Asks whether the peer's host answers on `lane`. The verdict takes some calls.
    pub fn probe(&mut self, peer: PeerId, lane: Lane) -> Option<bool> {
        self.remotes.entry(peer).is_probed = true;
        self.connection(peer, lane)
            .map_or(Some(false), |(transport, endpoint)| transport.host_answers(endpoint))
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
            nics.transport(lane.rail)
                .into_iter()
                .for_each(|transport| transport.end_probe(endpoint));
        }
    }

    /// Prepares every rail for a sleep, and adds their descriptors to `watched`.
    pub fn arm(&mut self, watched: &mut Vec<RawFd>) -> Armed {
        let mut verdict = Armed::Sleep;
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
        for (info, traffic) in self.infos.iter().zip(&self.traffic) {
            let nic = stats.nics.entry(info.nic.clone()).or_default();
            nic.bytes_out += traffic.bytes_out;
            nic.bytes_in += traffic.bytes_in;
        }
    }
}

impl InFlight {
    fn rail(&self) -> u16 {
        let (Self::Packet(_, Packet { lane, .. }) | Self::Piece(lane, _) | Self::Atomic(lane, _)) =
            self;
        lane.rail
    }

    /// Its rail has let go of it. An atomic has fetched the `old` value, or has failed.
    #[inline]
    fn end(self, old: Option<u64>) -> RailEvent {
        match self {
            Self::Packet(peer, packet) => RailEvent::Released(peer, packet),
            Self::Piece(lane, piece) => RailEvent::Piece(lane, piece),
            Self::Atomic(_, fetched) => {
                fetched.get_or_init(|| old);
                RailEvent::Fetched
            }
        }
    }
}

impl Outlet for Rails {
    #[inline(always)]
    fn ring(&mut self, mailbox: &Mailbox, doorbell: Doorbell) {
        match doorbell {
            Doorbell::Sleepers => mailbox.wake_sleepers(),
            Doorbell::AnyThread => mailbox.summon(),
        }
    }

    fn send(&mut self, peer: PeerId, packet: Packet) -> Sent {
        let (token, rail, is_frame) =
            (self.next_token(), packet.lane.rail, packet.sequence.is_some());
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
                self.in_flight.insert(InFlight::Packet(peer, packet));
                Sent::Pending
            }
            Ok(Posted::Done) => Sent::Done(packet),
            Err(cause) => {
                if is_frame {
                    self.fail(rail, cause.to_string())
                } else {
                    tracing::debug!(%cause, "a hello or an answer was refused")
                }
                Sent::Done(packet)
            }
        };
        self.traffic[usize::from(rail)].bytes_out += len as u64;
        sent
    }
}
