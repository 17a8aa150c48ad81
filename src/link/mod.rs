//! Links: a reliable, ordered stream of records to each peer. This does no I/O, reads no clock and
//! knows no kind of record.
//!
//! Records gather in a batch, which is sealed into a numbered frame. A ring in shared memory or a
//! channel over the rails carries the frames, and the peer acknowledges a frame once it has applied
//! it. Writing never fails or waits, so handlers can always reply; what does not fit is held back.
//! That backlog stays bounded because callers ask [`Links::has_room`] first, and because an origin
//! limits the replies that it awaits.

use std::ops::{Index, IndexMut};
use std::time::Duration;

use farside_fabric::shm::{MAX_LETTER, Mailbox};
use farside_fabric::transport::{Flow, RailInfo};
use rustc_hash::FxHashMap;

use crate::memory::HostBlock;
use crate::wire::{FRAME_HEADER, FrameHeader, MAX_HEAD, Malformed, OpId};

mod buffer;
mod channel;
mod lanes;
mod peer;
mod ring;
mod silence;
mod stream;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod watchdog;
mod window;
mod write;

use buffer::Pool;
use channel::Ends;
pub use channel::{Channel, Packet, Sent};
pub use lanes::{Lane, RailSpec, State};
pub use peer::{PeerId, PerPeer};
use ring::RingLink;
pub use ring::{Doorbell, Seat, Stamp};
use stream::Carrier;
pub use stream::Link;
pub use watchdog::{Finding, Findings};

/// From this size on, a record is worth a frame of its own.
pub const BULK: usize = 4 << 10;
/// The data in one frame of a stream. Over tcp the cost goes by bursts of just under 64 KiB, which
/// are whole segments, and this fills two of them with an MTU of 1,500 or 9,000.
pub const RAIL_CHUNK: usize = 122 << 10;
/// The most data in one frame.
const MAX_CHUNK: usize = 256 << 10;
/// Unacknowledged bytes, over all peers, beyond which each peer gets one frame at a time.
const MAX_HELD: usize = 16 << 20;
/// The peers that are found without hashing.
const AT_HAND: usize = 256;

/// The most bytes of records in a frame, where no message may exceed `limit`.
pub fn frame_capacity(over_rails: bool, limit: usize) -> usize {
    if over_rails {
        (limit - FRAME_HEADER).min(MAX_CHUNK + 2 * MAX_HEAD)
    } else {
        limit.min(MAX_LETTER)
    }
}

/// The payload for the next chunk of a stream that has `remaining` bytes to go, over one rail or
/// over a ring. Even a short stream gets several chunks there, so that both cores work at once.
#[inline]
pub fn preferred_chunk(over_rails: bool, remaining: usize) -> usize {
    if over_rails { RAIL_CHUNK } else { (remaining / 4).clamp(16 << 10, 60 << 10) & !63 }
}

/// What a record that leaves at once asks of its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Haste {
    None,
    /// To see to it even while its application computes.
    Urgent,
    /// That, and to acknowledge it at once.
    Awaited,
}

/// The user's bytes that end a frame, sent from where they lie.
#[derive(Clone, Copy)]
pub struct Tail {
    pub bytes: HostBlock,
    /// It is [handed back](Links::retire) once the bytes are needed no more.
    pub owner: OpId,
}

/// The longest that a lane may be silent while another answers, and that a host may be out of reach.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub rail: Duration,
    pub peer: Duration,
    /// The time between two [ticks](Links::tick).
    pub tick: Duration,
}

/// What all the links of a rank have in common.
#[derive(Clone, Copy, Debug)]
pub struct LinkConfig {
    pub rank: u32,
    /// Known only to the job.
    pub secret: u64,
    /// The user's limit on every message.
    pub max_msg_size: usize,
    pub timeouts: Timeouts,
}

/// Carries out what the links have decided to send.
pub trait Outlet {
    fn ring(&mut self, mailbox: &Mailbox, doorbell: Doorbell);
    fn send(&mut self, peer: PeerId, packet: Packet) -> Sent;
}

/// What can be learnt about a lane without its peer's help.
pub trait Sensors {
    /// What the network does with its traffic.
    fn flow(&mut self, peer: PeerId, lane: Lane) -> Flow;
    /// Whether the peer's host answers on it. The verdict takes some calls.
    fn probe(&mut self, peer: PeerId, lane: Lane) -> Option<bool>;
}

/// A set of peers, in the order of their joining.
#[derive(Default)]
struct PeerSet {
    list: Vec<PeerId>,
    contains: PerPeer<bool>,
}

impl PeerSet {
    #[inline(always)]
    fn insert(&mut self, peer: PeerId) {
        if !std::mem::replace(self.contains.entry(peer), true) {
            self.list.push(peer);
        }
    }

    /// The last peer takes the place of the one at `index`.
    #[inline(always)]
    fn swap_remove(&mut self, index: usize) -> PeerId {
        let peer = self.list.swap_remove(index);
        *self.contains.entry(peer) = false;
        peer
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<PeerId> {
        self.list.pop().inspect(|&peer| *self.contains.entry(peer) = false)
    }
}

/// This rank's links.
pub struct Links {
    links: Vec<Link>,
    config: LinkConfig,
    by_rank: FxHashMap<u32, PeerId>,
    /// Some of those, by the low bits of their ranks. Neighbours come first, since only they feel the hashing.
    at_hand: [(u32, PeerId); AT_HAND],
    /// The peers that each step of progress must look after, those that only ticks must, and those with
    /// something new for the outlet.
    active: PeerSet,
    parked: PeerSet,
    ready: PeerSet,
    pool: Pool,
    /// The bytes in all unacknowledged frames on rails.
    held: usize,
    frames_sealed: u64,
    longest_frame: usize,
}

impl Index<PeerId> for Links {
    type Output = Link;

    #[inline(always)]
    fn index(&self, peer: PeerId) -> &Link {
        &self.links[peer.index()]
    }
}

impl IndexMut<PeerId> for Links {
    #[inline(always)]
    fn index_mut(&mut self, peer: PeerId) -> &mut Link {
        &mut self.links[peer.index()]
    }
}

impl Links {
    pub fn new(config: LinkConfig) -> Self {
        let (links, by_rank, active, parked, ready, pool) = Default::default();
        Self {
            links,
            config,
            by_rank,
            // No entry has a rank that leads to it.
            at_hand: std::array::from_fn(|index| (index as u32 + 1, PeerId(0))),
            active,
            parked,
            ready,
            pool,
            held: 0,
            frames_sealed: 0,
            longest_frame: 0,
        }
    }

    /// The peer with this rank in the job, if it has been met.
    #[inline(always)]
    pub fn find(&self, rank: u32) -> Option<PeerId> {
        match self.at_hand[rank as usize % AT_HAND] {
            (known, peer) if known == rank => Some(peer),
            _ => self.look_up(rank),
        }
    }

    #[inline(never)]
    fn look_up(&self, rank: u32) -> Option<PeerId> {
        self.by_rank.get(&rank).copied()
    }

    pub fn peers(&self) -> impl Iterator<Item = PeerId> + use<> {
        (0..self.links.len() as u32).map(PeerId)
    }

    /// How many frames have been sealed, and the bytes in the longest.
    pub fn counts(&self) -> (u64, usize) {
        (self.frames_sealed, self.longest_frame)
    }

    /// Opens the link to a `rank` on this host.
    pub fn add_neighbour(&mut self, rank: u32, ours: Seat, theirs: Seat) -> PeerId {
        self.add(rank, Carrier::Ring(RingLink::new(ours, theirs)))
    }

    /// Opens the link to a `rank` on another host, and starts to greet it.
    pub fn add_remote(&mut self, rank: u32, ours: &[RailInfo], theirs: &[RailSpec]) -> PeerId {
        let ends = Ends { secret: self.config.secret, source: self.config.rank, destination: rank };
        let peer = self.add(rank, Carrier::Rails(Box::new(Channel::new(ends, ours, theirs))));
        self.activate(peer);
        peer
    }

    fn add(&mut self, rank: u32, carrier: Carrier) -> PeerId {
        let peer = PeerId(self.links.len() as u32);
        let (index, is_neighbour) = (rank as usize % AT_HAND, matches!(carrier, Carrier::Ring(_)));
        if is_neighbour || self.at_hand[index].0 as usize % AT_HAND != index {
            self.at_hand[index] = (rank, peer);
        }
        self.links.push(Link::new(rank, carrier, self.config.max_msg_size));
        self.by_rank.insert(rank, peer);
        peer
    }

    /// The channel of a peer that is known to be on another host.
    #[inline(always)]
    pub fn channel(&mut self, peer: PeerId) -> &mut Channel {
        self[peer].channel_mut().expect("the peer is on another host")
    }

    /// Starts or ends a spell in which long frames follow each other closely.
    #[inline]
    pub fn set_streaming(&mut self, peer: PeerId, on: bool) {
        if let Carrier::Ring(ring) = &mut self.links[peer.index()].carrier {
            ring.set_streaming(on);
            self.ready.insert(peer);
        }
    }

    /// Has progress look after `peer` until it is [deactivated](Self::deactivate).
    #[inline(always)]
    pub fn activate(&mut self, peer: PeerId) {
        self.active.insert(peer);
    }

    #[inline(always)]
    pub fn active(&self) -> &[PeerId] {
        &self.active.list
    }

    /// The last of the [active](Self::active) peers takes the place of the one at `index`.
    #[inline(always)]
    pub fn deactivate(&mut self, index: usize) {
        self.active.swap_remove(index);
    }

    /// As [`deactivate`](Self::deactivate), for a peer that the next tick must look at.
    #[inline(always)]
    pub fn park(&mut self, index: usize) {
        self.parked.insert(self.active.swap_remove(index));
    }

    /// Some of them may be active again.
    #[inline(always)]
    pub fn parked(&self) -> &[PeerId] {
        &self.parked.list
    }

    /// Takes out one of the [parked](Self::parked) peers.
    pub fn unpark(&mut self) -> Option<PeerId> {
        self.parked.pop()
    }

    /// Whether [`flush`](Self::flush) has anything to do.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        !self.ready.list.is_empty()
    }

    /// Gives `outlet` what has become ready since the last call.
    #[inline(never)]
    pub fn flush(&mut self, outlet: &mut impl Outlet) {
        while let Some(peer) = self.ready.pop() {
            self.transmit(peer, outlet);
        }
    }

    /// Gives `outlet` all that waits to go to `peer`. Returns whether a frame left.
    #[inline(always)]
    pub fn transmit(&mut self, peer: PeerId, outlet: &mut impl Outlet) -> bool {
        match &mut self.links[peer.index()].carrier {
            Carrier::Ring(ring) => {
                let any_left = ring.is_backed_up() && ring.send_backlog(&mut self.pool);
                if let Some(doorbell) = ring.take_doorbell() {
                    outlet.ring(ring.mailbox(), doorbell);
                }
                any_left
            }
            Carrier::Rails(channel) => {
                channel.has_output()
                    && channel.transmit(&mut self.pool, |packet| outlet.send(peer, packet))
            }
        }
    }

    /// A rail has let go of a packet that was [pending](Sent::Pending).
    pub fn release(&mut self, peer: PeerId, packet: Packet) {
        let spare = match packet.sequence {
            Some(sequence) => self.channel(peer).restore(sequence, packet.head),
            None => Some(packet.head),
        };
        spare.into_iter().for_each(|buffer| self.pool.recycle(buffer));
    }

    /// Forgets the frames to `peer` that are needed no more, and tells `done` whose tails they had.
    #[inline]
    pub fn retire(&mut self, peer: PeerId, mut done: impl FnMut(OpId)) {
        while let Some(frame) = self.channel(peer).retire() {
            self.held -= frame.len;
            frame.buffer.into_iter().for_each(|buffer| self.pool.recycle(buffer));
            frame.tail.into_iter().for_each(|tail| done(tail.owner));
        }
    }

    /// Takes the header off a `message` that anyone may have sent, if it is meant for this rank.
    #[inline]
    pub fn open(&self, message: &mut &[u8]) -> Result<FrameHeader, Malformed> {
        let header = FrameHeader::take(message)?;
        let is_ours = header.secret == self.config.secret && header.destination == self.config.rank;
        is_ours.then_some(header).ok_or(Malformed("not for this rank of this job"))
    }

    /// Takes a message that came on `rail`. Returns whether its `records` are next in the stream.
    /// If so, nothing more may be received from `peer` until [`end_frame`](Self::end_frame).
    #[inline]
    pub fn receive(
        &mut self,
        peer: PeerId,
        rail: u16,
        header: &FrameHeader,
        records: &[u8],
    ) -> Result<bool, Malformed> {
        let channel = self[peer].channel_mut().ok_or(Malformed("from this host"))?;
        let in_turn = channel.receive(rail, header, records)?;
        self.look_after(peer);
        Ok(in_turn)
    }

    /// Something has come from a peer on another host. Only an answer, if one is due, needs a step.
    #[inline(always)]
    fn look_after(&mut self, peer: PeerId) {
        if self[peer].has_output() {
            self.activate(peer);
            self.ready.insert(peer);
        } else {
            self.parked.insert(peer);
        }
    }

    /// Takes a neighbour's letter, whose records are always next in the stream.
    #[inline(always)]
    pub fn receive_letter(&mut self, peer: PeerId, stamp: Stamp, len: usize) {
        if let Carrier::Ring(ring) = &mut self[peer].carrier {
            ring.begin_letter(stamp, len);
        }
    }

    /// The frame in turn has been applied. Returns the next if that came early, and otherwise sends
    /// the replies, which carry the acknowledgement.
    #[inline(always)]
    pub fn end_frame(&mut self, peer: PeerId) -> Option<Vec<u8>> {
        let next = match &mut self.links[peer.index()].carrier {
            Carrier::Ring(ring) => {
                if ring.end_letter() {
                    self.ready.insert(peer);
                }
                None
            }
            Carrier::Rails(channel) => {
                let next = channel.end_frame();
                self.look_after(peer);
                next
            }
        };
        if next.is_none() {
            self.seal(peer, false);
        }
        next
    }

    /// Does what is due by the clock.
    pub fn tick(&mut self, peer: PeerId, now: Duration, sensors: &mut impl Sensors) -> Findings {
        let timeouts = self.config.timeouts;
        let channel = self[peer].channel_mut();
        channel.map(|channel| channel.tick(now, timeouts, peer, sensors)).unwrap_or_default()
    }
}
