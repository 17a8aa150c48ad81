//! What a transfer by RDMA is cut into. A piece has all that it takes to post it again.

use crate::memory::{HeldBuffer, HostBlock};
use crate::path::staging::Slot;
use crate::protocol::RemoteId;

/// One write or read.
pub struct Piece {
    pub(super) owner: Owner,
    pub writes: bool,
    pub local: HostBlock,
    pub remote: RemoteId,
    pub offset: usize,
    pub(super) slot: Option<Slot>,
    /// How often it has failed, and the [audit](crate::path::Recovery) at which it first did.
    pub failures: (u32, u32),
}

#[derive(Clone, Copy)]
pub(super) enum Owner {
    /// With the piece's position in the packed stream.
    Transfer(u32, usize),
    /// It is the put in this slot of the injector.
    Injected(u16),
}

/// A staged piece whose bytes a device must copy, before it is [handed back](super::Rdma::staged).
pub struct Stage(pub(super) Piece, pub(super) HeldBuffer);

impl Stage {
    pub fn run(self) -> Piece {
        self.0.stage(&self.1);
        self.0
    }
}

impl Piece {
    /// Moves its bytes between its slot and the user's `buffer`.
    pub(super) fn stage(&self, buffer: &HeldBuffer) {
        match self.owner {
            Owner::Transfer(_, position) if self.writes => buffer.get().pack(position, self.local),
            Owner::Transfer(_, position) => buffer.get().unpack(position, self.local),
            Owner::Injected(..) => unreachable!("it is staged as it is made"),
        }
    }
}
