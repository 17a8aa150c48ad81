//! The wire format. A frame is a list of records; over a rail it begins with a [`FrameHeader`]. A
//! record is its length, a head and a payload.
//!
//! Every rank of a job runs the same build on the same byte order, so the format has no versions.
//! The decoder trusts nothing.

use farside_fabric::shm::cross_memory::Direction;

use crate::part::gate::{Demand, Mode, Recall};
use crate::part::{LockKind, Verb};
use crate::storage::Need;

mod codec;

pub use codec::Field;
use codec::records;

/// The bytes in which a record gives its length.
const LENGTH: usize = size_of::<u32>();
/// The most bytes before the payload of a record.
pub const MAX_HEAD: usize = 64;
/// The bytes of a [`FrameHeader`].
pub const FRAME_HEADER: usize = 32;
/// The bytes of each further offset in [`ToServer::Blocks`].
pub const OFFSET: usize = size_of::<isize>();

/// Why a frame was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

/// An operation that awaits replies, as its origin names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpId(pub u32);

/// A message that waits with its sender, as the sender names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendId(pub u32);

/// A place in which a target holds a layout for an origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub u8);

/// What one host tells another about the permit of a window's gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// To the parent: asks for a permit.
    Want(Mode, Demand),
    /// To the parent: gives the permit back.
    Return,
    /// To a child. With a pressing demand, it answers one that came during a strict recall, and is
    /// recalled too.
    Grant(Mode, Demand),
    /// To a child: asks for the permit back.
    Recall(Recall),
    /// To the leader, from its own host: the gate has changed.
    Look,
}

/// The three records by which two ranks sever a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Request,
    /// No write of the one who asked can land any more.
    Reply,
    /// Nor can one of the other.
    Done,
}

records! {
    /// What an origin asks of a target. While its request for a window's lock waits, the first five
    /// kinds wait behind it.
    Server(ToServer) {
        /// Applies `verb` to blocks of `len` bytes, in order. The payload has what the first block
        /// sends, and then the offset and the same of each further one. One reply has all they fetch.
        1 => Blocks { verb: Verb, len: u32, reply: Option<OpId>, window: u64, offset: isize },
        /// Applies `verb` to `len` packed bytes from `position`, of `count` copies of the `layout` at
        /// `offset`. Without a layout, they are bytes.
        2 => Piece { verb: Verb, len: u32, reply: Option<OpId>, window: u64, offset: isize, count: usize, position: usize, layout: Option<Slot> },
        /// Raises a counter, unless it `follows_data` that was refused.
        3 => Notify { window: u64, counter: u32, follows_data: bool },
        /// Asks for a `Synced`, behind all faults so far.
        4 => Sync { window: u64, mark: u64 },
        5 => Unlock { window: u64 },
        /// Asks for a `Grant`.
        6 => Lock { window: u64, kind: LockKind, demand: Demand },
        /// A note of the host whose leader has job rank `from`.
        7 => Permit { window: u64, from: u32, note: Note },
        /// The next bytes of a layout that has `total` in all. A total of 0 empties the slot.
        8 => Define { slot: Slot, total: u32 },
        /// Asks for a `Descriptor`.
        9 => Describe { window: u64 },
        /// The sender has reached this round of a fence.
        10 => Arrive { window: u64, round: u32 },
        /// The sender, which has this rank in the window, has posted to the receiver.
        11 => Post { window: u64, rank: u32 },
        /// The sender has completed its access epoch.
        12 => Complete { window: u64 },
        /// The `len` bytes from `start` are needed soon, or no longer.
        13 => Declare { window: u64, need: Need, start: usize, len: usize },
    }

    /// What a target answers.
    Origin(ToOrigin) {
        /// The next bytes that an operation fetches.
        20 => Reply { op: OpId },
        /// An access to the addresses `start..end` was out of bounds. If it awaits a `reply`, it
        /// does not get `len` of its bytes.
        21 => Fault { window: u64, verb: Verb, start: isize, end: isize, reply: Option<OpId>, len: u32 },
        /// The origin has the lock, and what it sent behind its request has been applied.
        22 => Grant { window: u64, was_queued: bool },
        /// The request has waited long. The lock was last taken by `holder`, or else by `lock_all`.
        23 => Queued { window: u64, holder: Option<u32> },
        24 => Synced { window: u64, mark: u64 },
        /// The next bytes of a descriptor that has `total` in all.
        25 => Descriptor { window: u64, total: u32 },
    }

    /// What the sender of messages says.
    Matcher(ToMatcher) {
        /// A whole message.
        30 => Eager { context: u64, source: u32, tag: i32 },
        /// A message of `len` bytes, which stay with the sender. The kernel may copy them from an `address` other than 0.
        31 => Offer { context: u64, source: u32, tag: i32, send: SendId, len: usize, address: usize },
        /// The first bytes of a message that has `len` in all.
        32 => Begin { context: u64, source: u32, tag: i32, len: u32 },
        /// Its next bytes.
        33 => Continue {},
        /// Takes back an offer, unless it has been matched.
        34 => Withdraw { send: SendId },
        /// An offer that RDMA can read too: `count` copies of the `layout`, at `offset` under the keys in
        /// the payload. Without a layout, they are bytes.
        35 => ReadableOffer { context: u64, source: u32, tag: i32, send: SendId, offset: isize, count: usize, layout: Option<Slot> },
    }

    /// What their receiver answers.
    Outbox(ToOutbox) {
        /// Asks for a reply with the next `len` bytes of an offer.
        36 => Pull { send: SendId, reply: OpId, len: u32 },
        /// The offer has been received.
        37 => Taken { send: SendId },
        /// The offer has been dropped.
        38 => Withdrawn { send: SendId },
        /// The receiver has room for so many more bytes of eager messages.
        39 => Credit { bytes: u32 },
    }

    /// What serves the paths that bypass the link.
    Path(ToPath) {
        /// Asks a neighbour to have the kernel copy the overlaps in the payload, in `direction` as
        /// the origin sees it. The reply is a byte that says whether it did.
        40 => Assist { window: u64, direction: Direction, reply: OpId },
        /// The sender has made so many RDMA transactions on the window.
        41 => WindowRdma { window: u64, transactions: u32 },
        /// The sender has written and read so many bytes by RDMA, over this rail of the receiver.
        42 => RailRdma { rail: u16, written: u64, read: u64 },
        /// The sender has taken out the lane between its `peer_rail` and this `rail` of the receiver.
        43 => LaneSilent { rail: u16, peer_rail: u16 },
        /// The sender has severed that lane, and `severed` is what its rail said. Without that, it has
        /// closed the whole rail.
        44 => Sever { rail: u16, peer_rail: u16, step: Step, severed: Option<u32> },
        /// Asks for a `Leased` of the region of a dynamic window that has this address.
        45 => Lease { window: u64, address: usize },
        /// The addresses `start..end` lie at `offset` under the keys in the payload, if there are any.
        /// Without a `grant`, nothing is leased.
        46 => Leased { window: u64, grant: Option<u32>, start: usize, end: usize, offset: isize },
        /// Asks for the lease of the region at `start` back.
        47 => Recall { window: u64, start: usize },
        /// No RDMA under that lease is left.
        48 => Returned { grant: u32 },
        /// The sender's copies often pin the huge page at this address of its neighbour.
        49 => Collapse { address: usize },
        /// Asks a neighbour to have the kernel copy `len` bytes from `start` of its offer to the sender's `address`.
        50 => Push { send: SendId, reply: OpId, start: usize, len: usize, address: usize },
        /// It has tried.
        51 => Pushed { op: OpId, copied: bool },
    }
}

/// The head of a record that is to be sent.
pub trait Head: Copy {
    /// The bytes before the payload.
    fn size(&self) -> usize;

    fn write_fields(self, bytes: &mut [u8]);

    /// Begins a record of `len` bytes in all, and returns the rest of `bytes`, for the payload.
    #[inline(always)]
    fn write(self, bytes: &mut [u8], len: usize) -> &mut [u8] {
        let (head, payload) = bytes.split_at_mut(self.size());
        set_length(head, len);
        self.write_fields(&mut head[LENGTH..]);
        payload
    }
}

/// Says that the record at the front of `bytes` has `len` bytes in all.
#[inline(always)]
pub fn set_length(mut bytes: &mut [u8], len: usize) {
    codec::put(&mut bytes, (len - LENGTH) as u32);
}

/// Takes the first record off `frame`, and gives `take` its head and its payload.
#[inline(always)]
pub fn take_record<R>(
    frame: &mut &[u8],
    take: impl FnMut(Record, &[u8]) -> Result<R, Malformed>,
) -> Result<R, Malformed> {
    let len = codec::take::<u32>(frame)? as usize;
    Record::decode(frame.split_off(..len).ok_or(Malformed("a record longer than its frame"))?, take)
}

/// What a message on a rail is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// Frame number `sequence`. Records follow.
    Data,
    /// The same, and its sender waits for the acknowledgement.
    AwaitedData,
    /// Frame number `sequence` has arrived, though perhaps ahead of its turn.
    Ack,
    /// Asks whether this lane reaches the destination. `sequence` tells when it left.
    Hello,
    /// Answers the hello that had this `sequence`.
    Welcome,
}

/// The start of every message on a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameHeader {
    /// Known only to the job.
    pub secret: u64,
    /// The ranks in the job. Where hosts have the same address, a hello may reach another rank.
    pub source: u32,
    pub destination: u32,
    /// The sender's rail.
    pub rail: u16,
    pub kind: FrameKind,
    /// The low bits of a frame's number. Frames are counted from 1.
    pub sequence: u32,
    /// Every frame up to this one, in the other direction, has been applied.
    pub ack: u64,
}

impl FrameHeader {
    #[inline]
    pub fn write(self, bytes: &mut [u8]) {
        let bytes = &mut &mut bytes[..FRAME_HEADER];
        codec::put(bytes, self.secret);
        codec::put(bytes, self.source);
        codec::put(bytes, self.destination);
        codec::put(bytes, self.ack);
        codec::put(bytes, self.sequence);
        codec::put(bytes, self.rail);
        codec::put(bytes, self.kind);
    }

    /// Takes it off the front of `message`.
    #[inline]
    pub fn take(message: &mut &[u8]) -> Result<Self, Malformed> {
        let bytes = &mut message.split_off(..FRAME_HEADER).ok_or(Malformed("cut short"))?;
        Ok(Self {
            secret: codec::take(bytes)?,
            source: codec::take(bytes)?,
            destination: codec::take(bytes)?,
            ack: codec::take(bytes)?,
            sequence: codec::take(bytes)?,
            rail: codec::take(bytes)?,
            kind: codec::take(bytes)?,
        })
    }

    /// The number of its frame, which is less than 2³¹ away from `near`.
    #[inline]
    pub fn sequence_near(&self, near: u64) -> u64 {
        near.saturating_add_signed((self.sequence.wrapping_sub(near as u32) as i32).into())
    }
}

/// A whole record.
#[cfg(test)]
pub fn encoded(head: impl Head, payload: &[u8]) -> Vec<u8> {
    let len = head.size() + payload.len();
    let mut bytes = vec![0; len];
    head.write(&mut bytes, len).copy_from_slice(payload);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(mut bytes: &[u8]) -> Result<(Record, Vec<u8>), Malformed> {
        take_record(&mut bytes, |record, payload| Ok((record, payload.to_vec())))
    }

    /// Random bytes find every kind of record, and each must survive the way there and back.
    #[test]
    fn whatever_decodes_encodes_to_the_same_record() {
        let (mut rng, mut kinds) = (fastrand::Rng::with_seed(0), std::collections::BTreeSet::new());
        for _ in 0..40_000 {
            let mut bytes: Vec<u8> = (0..80).map(|_| rng.u8(..3)).collect();
            set_length(&mut bytes, 80);
            bytes[LENGTH] = rng.u8(..60);
            let Ok((record, payload)) = decoded(&bytes) else { continue };
            let again = match record {
                Record::Server(head) => encoded(head, &payload),
                Record::Origin(head) => encoded(head, &payload),
                Record::Matcher(head) => encoded(head, &payload),
                Record::Outbox(head) => encoded(head, &payload),
                Record::Path(head) => encoded(head, &payload),
            };
            assert_eq!(decoded(&again), Ok((record, payload.clone())));
            assert!(again.len() == 80 && again.len() - payload.len() <= MAX_HEAD);
            kinds.insert(bytes[LENGTH]);
        }
        assert_eq!(kinds.len(), 13 + 6 + 6 + 4 + 12);
    }

    #[test]
    fn a_frames_number_is_recovered_across_the_wrap_of_its_low_bits() {
        let kind = FrameKind::Data;
        let header = |sequence| FrameHeader {
            secret: 0,
            source: 0,
            destination: 0,
            rail: 0,
            kind,
            sequence,
            ack: 0,
        };
        assert_eq!(header(3).sequence_near((1 << 32) - 2), (1 << 32) + 3);
        assert_eq!(header(u32::MAX).sequence_near((1 << 32) + 2), (1 << 32) - 1);
        assert_eq!(header(u32::MAX).sequence_near(0), 0);
    }
}
