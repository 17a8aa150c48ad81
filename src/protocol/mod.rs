//! The protocol: what origins, targets and the two ends of a message say to each other.
//!
//! Nothing here does I/O or reads a clock. Each part takes the records that are meant for it, checks
//! all that they say, and writes its answers to the links. No handler waits: work that would be slow
//! is handed back as a [`Slow`].

use crate::link::{BULK, Haste, Links, PeerId};
use crate::wire::{Head, Malformed, OpId, ToOrigin};

mod layout_cache;
mod matcher;
mod origin;
mod request;
mod server;

pub use layout_cache::{LayoutCache, MAX_SLICE, fits_cache};
pub use matcher::{
    Access, Claimed, Delivery, Envelope, Fetch, Matcher, Outbox, Pattern, Readable, SendMode,
    Source,
};
pub use origin::{
    Completeness, Completion, Descriptor, Flush, Origin, RemoteId, RoomWait, Sink, TargetId,
    TargetMut, TargetSpec, Ticket, TransferQueue,
};
pub use request::{Completions, Request, Status};
pub use server::{Declare, Event, Exposure, Neighbour, Server, parent_of};

/// The bytes that an origin may send behind a lock request before that is granted.
const MAX_PARKED: usize = 32 << 10;

/// What is left of a handler's work, because a GPU's driver or the kernel must take part. No later
/// record may be handled until its outcome has been.
#[must_use]
pub struct Slow(Box<dyn FnOnce() -> Outcome + Send>);

/// What must happen once [`Slow`] work is done.
pub enum Outcome {
    Nothing,
    /// These bytes are the [`reply`] to the peer's operation.
    Reply(OpId, Vec<u8>),
    /// This rank's operation is to be [released](Origin::release).
    Release(OpId),
}

/// What came of a record.
pub type Handled = Result<Option<Slow>, Malformed>;

impl Slow {
    pub fn new(work: impl FnOnce() -> Outcome + Send + 'static) -> Self {
        Self(Box::new(work))
    }

    pub fn run(self) -> Outcome {
        self.0()
    }
}

impl Outcome {
    /// Has `fill` write the `len` bytes that the peer's `op` awaits, if there is one.
    fn replying(op: Option<OpId>, len: usize, fill: impl FnOnce(&mut [u8])) -> Self {
        let mut bytes = vec![0; len];
        fill(&mut bytes);
        op.map_or(Self::Nothing, |op| Self::Reply(op, bytes))
    }
}

#[inline(always)]
fn check_reply(links: &Links, peer: PeerId, len: usize) -> Result<(), Malformed> {
    let room = links[peer].capacity() - ToOrigin::Reply { op: OpId(0) }.size();
    (len <= room).then_some(()).ok_or(Malformed("a reply too long to send"))
}

/// Sends the next `len` bytes of the peer's `op`, which `fill` writes. They fit a record.
#[inline(always)]
pub fn reply(links: &mut Links, peer: PeerId, op: OpId, len: usize, fill: impl FnOnce(&mut [u8])) {
    if len >= BULK || links[peer].ring().is_some_and(|ring| ring.has_lone_record()) {
        let haste = if len >= BULK { Haste::Urgent } else { Haste::None };
        links.write_now(peer, ToOrigin::Reply { op }, len, haste, fill);
    } else {
        links.write(peer, ToOrigin::Reply { op }, len, false, fill);
    }
}
