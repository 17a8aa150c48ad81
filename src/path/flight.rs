//! What a rail has taken and not yet let go of.

use super::RailEvent;
use super::nic_atomics::Fetched;
use super::rdma::Piece;
use crate::link::{Lane, Packet, PeerId};

pub(super) enum Cargo {
    Packet(Packet),
    Piece(Piece),
    Atomic(Fetched),
}

pub(super) struct Flight {
    pub peer: PeerId,
    pub lane: Lane,
    pub cargo: Cargo,
    /// Whether its lane has been severed since it left.
    pub is_severed: bool,
    /// The round of a hello that has followed it, and how many such hellos have overtaken it.
    pub hello: Option<u64>,
    pub overtaken: u32,
    /// The audits in a row at which its rail had no room for a hello.
    pub jams: u32,
}

impl Flight {
    #[inline(always)]
    pub fn new(peer: PeerId, lane: Lane, cargo: Cargo) -> Self {
        Self { peer, lane, cargo, is_severed: false, hello: None, overtaken: 0, jams: 0 }
    }

    pub fn is_on(&self, peer: PeerId, lane: Lane) -> bool {
        (self.peer, self.lane) == (peer, lane)
    }

    pub fn sever(&mut self) {
        if !std::mem::replace(&mut self.is_severed, true) {
            self.overtaken = 0;
        }
    }

    /// Its rail has let go of it. An atomic has fetched the `old` value, or has failed.
    #[inline]
    pub fn complete(self, old: Option<u64>) -> RailEvent {
        match self.cargo {
            Cargo::Packet(packet) => RailEvent::Released(self.peer, packet),
            Cargo::Piece(piece) => RailEvent::Piece(self.peer, self.lane, piece),
            Cargo::Atomic(fetched) => {
                fetched.get_or_init(|| old);
                RailEvent::Fetched
            }
        }
    }
}
