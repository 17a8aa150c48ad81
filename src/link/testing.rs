//! Links whose messages a test carries by hand.

use std::time::Duration;

use farside_fabric::shm::Mailbox;
use farside_fabric::transport::{Eager, Limits, RailInfo};

use super::{Doorbell, Lane, LinkConfig, Links, Outlet, Packet, PeerId, RailSpec, Sent, Timeouts};
use crate::part::testing::contents;
use crate::wire::{self, Record};

pub const RAIL_TIMEOUT: Duration = Duration::from_secs(3);
/// The only peer of a far end.
const HUB: PeerId = PeerId(0);

pub type Message = (Lane, Vec<u8>);
pub type Records = Vec<(Record, Vec<u8>)>;

/// Keeps what it is given.
#[derive(Default)]
pub struct Tray {
    pub messages: Vec<Message>,
    pub doorbells: Vec<Doorbell>,
}

impl Outlet for Tray {
    fn ring(&mut self, _: &Mailbox, doorbell: Doorbell) {
        self.doorbells.push(doorbell);
    }

    fn send(&mut self, _: PeerId, packet: Packet) -> Sent {
        let tail = packet.tail.map(contents).unwrap_or_default();
        self.messages.push((packet.lane, [packet.head.bytes(), &tail].concat()));
        Sent::Done(packet)
    }
}

pub fn links(rank: u32, max_msg_size: usize) -> Links {
    let timeouts =
        Timeouts { rail: RAIL_TIMEOUT, peer: 10 * RAIL_TIMEOUT, tick: Duration::from_millis(1) };
    Links::new(LinkConfig { rank, secret: 1, max_msg_size, timeouts })
}

/// A NIC with RDMA, or else a spare that emulates it.
pub fn rail(network: u64, spare: bool, max_send: usize) -> RailInfo {
    let limits = Limits {
        max_rdma: max_send,
        max_send,
        local_registration: false,
        emulated: spare,
        eager: Eager::default(),
        atomics: false,
        device_memory: false,
    };
    RailInfo { nic: String::new(), provider: "none".into(), network, spare, limits }
}

pub fn records(mut frame: &[u8]) -> Records {
    let take = |head, payload: &[u8]| Ok((head, payload.to_vec()));
    std::iter::from_fn(|| (!frame.is_empty()).then(|| wire::take_record(&mut frame, take).unwrap()))
        .collect()
}

/// The links of rank 0, and their far ends: those of ranks 1 and up.
pub struct Star {
    pub links: Links,
    far: Vec<Links>,
}

impl Star {
    /// On one rail that has answered.
    pub fn new<const N: usize>(max_msg_size: usize) -> (Self, [PeerId; N]) {
        let (mut star, peers) = Self::unmet(&[rail(0, false, max_msg_size)]);
        peers.iter().for_each(|&peer| _ = star.sent(peer));
        (star, peers)
    }

    /// Every rank has these `rails`, and no hello has left.
    pub fn unmet<const N: usize>(rails: &[RailInfo]) -> (Self, [PeerId; N]) {
        let specs: Vec<_> = rails.iter().map(RailSpec::from).collect();
        let mut star = Self { links: links(0, usize::MAX), far: Vec::new() };
        let peers = std::array::from_fn(|index| {
            star.far.push(links(index as u32 + 1, usize::MAX));
            star.far[index].add_remote(0, rails, &specs);
            star.links.add_remote(index as u32 + 1, rails, &specs)
        });
        (star, peers)
    }

    /// What rank 0 has ready for `peer`. The open batch stays.
    pub fn outgoing(&mut self, peer: PeerId) -> Vec<Message> {
        transmit(&mut self.links, peer)
    }

    /// Gives `messages` to the far end, and its answers to rank 0. Returns what it has applied.
    pub fn deliver(
        &mut self,
        peer: PeerId,
        messages: impl IntoIterator<Item = Message>,
    ) -> Records {
        self.deliver_on(peer, messages, |_| true)
    }

    /// The same, and only the lanes that are `up` carry answers.
    pub fn deliver_on(
        &mut self,
        peer: PeerId,
        messages: impl IntoIterator<Item = Message>,
        up: impl Fn(Lane) -> bool,
    ) -> Records {
        let far = &mut self.far[peer.index()];
        let applied = messages.into_iter().flat_map(|message| receive(far, HUB, message)).collect();
        transmit(far, HUB)
            .into_iter()
            .filter(|&(lane, _)| up(lane))
            .for_each(|answer| _ = receive(&mut self.links, peer, answer));
        applied
    }

    /// Delivers all that has been written to `peer`, and returns that.
    pub fn sent(&mut self, peer: PeerId) -> Records {
        self.links.seal(peer, false);
        let mut applied = Records::new();
        while let messages @ [_, ..] = &*self.outgoing(peer) {
            applied.extend(self.deliver(peer, messages.to_vec()));
            self.links.retire(peer, drop);
        }
        applied
    }

    /// As [`sent`](Self::sent), without the payloads.
    pub fn heads(&mut self, peer: PeerId) -> Vec<Record> {
        self.sent(peer).into_iter().map(|(head, _)| head).collect()
    }
}

fn transmit(links: &mut Links, peer: PeerId) -> Vec<Message> {
    let mut tray = Tray::default();
    links.transmit(peer, &mut tray);
    tray.messages
}

fn receive(links: &mut Links, peer: PeerId, (lane, bytes): Message) -> Records {
    let mut frame = &bytes[..];
    let header = links.open(&mut frame).unwrap();
    if !links.receive(peer, lane.peer_rail, &header, frame).unwrap() {
        return Records::new();
    }
    let early = std::iter::from_fn(|| links.end_frame(peer)).flat_map(|frame| records(&frame));
    records(frame).into_iter().chain(early).collect()
}
