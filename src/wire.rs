//! The wire format. A frame is a list of records; over a rail it begins with a [`FrameHeader`].
//!
//! Every rank of a job runs the same build on the same byte order, so the format has no versions.
//! The decoder trusts nothing.

use bytemuck::{Pod, Zeroable};

/// The bytes of a [`Header`].
pub const HEADER: usize = size_of::<Header>();
/// The bytes of a [`Header`] and an [`Extent`].
pub const LONG_HEADER: usize = HEADER + size_of::<Extent>();
/// The bytes of a [`FrameHeader`].
pub const FRAME_HEADER: usize = size_of::<FrameHeader>();

/// The `slot` of an access to the one block at `offset`.
pub const BLOCK: u8 = 0;
/// The `slot` of a run: in the payload, the first block's bytes are followed by the offset, as a
/// `u64`, and the bytes of each further block. Every block has `len` bytes, and one reply has all.
pub const RUN: u8 = 1;
/// The `slot` of an access to a part of a block. From here on, an [`Extent`] follows the header.
pub const BYTES: u8 = 2;
/// The first `slot` that names a layout which the origin has defined.
pub const FIRST_LAYOUT: u8 = 3;

/// Why a frame was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

macro_rules! kinds {
    ($($(#[$doc:meta])* $name:ident,)+) => {
        /// What a record asks for, and what its header's fields then mean.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum Kind {
            $($(#[$doc])* $name,)+
        }

        impl Kind {
            const ALL: &[Self] = &[$(Self::$name),+];
        }
    };
}

kinds! {
    /// Writes the payload at `offset` of `window`.
    Put,
    /// Asks for a reply to operation `id` with `len` bytes from `offset` of `window`.
    Get,
    /// Reduces the payload into `window` with `op` on `primitive`.
    Accumulate,
    /// Replies as a get does, and accumulates.
    GetAccumulate,
    /// Replies as a get does. The payload is the new value, then the expected one.
    CompareSwap,
    /// Checks the bounds of an access and moves nothing.
    Check,
    /// Raises counter `id` of `window`. If `op` is 1, not when the access before it was refused.
    Notify,
    /// Asks for a `Synced` with the same `id` and `offset`, after all faults so far.
    Sync,
    /// Releases the lock on `window`.
    Unlock,
    /// Asks for the lock on `window`, in the way that `op` stands for, and for a `Grant` to access `id`.
    /// Until then the target parks this origin's records of the kinds above for the window.
    Lock,
    /// Access `id` has the lock, and its parked records are applied.
    Grant,
    /// Access `id` has long been waiting for the lock, which rank `len` took last.
    Queued,
    /// The note that `op` stands for, about the permits of `window`, from the leader `id`.
    Permit,
    /// Answers a `Sync`.
    Synced,
    /// Asks a neighbour to copy the overlaps in the payload, into `window` if `op` is 1, and to
    /// reply to operation `id` with a byte that says whether it did.
    Assist,
    /// The next bytes of operation `id`.
    Reply,
    /// An access to `window` was out of bounds: the payload has its first and last address.
    /// Operation `id` does not get `len` of its bytes.
    Fault,
    /// The next bytes of the layout for `slot`, which has `len` in all. No bytes empty the slot.
    Define,
    /// Asks for the descriptor of `window`, for access `id`.
    Describe,
    /// The next bytes of a descriptor that has `len` in all, for access `id`.
    Descriptor,
    /// The sender has reached round `id` of a fence on `window`.
    Arrive,
    /// The sender, rank `id` of `window`, has posted to the receiver.
    Post,
    /// The sender has completed its access epoch on `window`.
    Complete,
    /// A whole message in context `window`, from rank `id`, with tag `len`.
    Eager,
    /// As `Eager`, but of `offset` bytes that stay with the send whose number is the payload.
    Offer,
    /// Asks for a reply to operation `id` with the next `len` bytes of send number `offset`.
    Pull,
    /// Send number `offset` has been received.
    Taken,
    /// Takes back the offer of send number `offset`, unless it has been matched.
    Withdraw,
    /// The offer of send number `offset` has been dropped.
    Withdrawn,
    /// The receiver has room for `len` more bytes of eager messages.
    Credit,
    /// The sender has made `len` RDMA transactions on `window`.
    WindowTally,
    /// By RDMA, the sender wrote `offset` bytes and read `window` bytes over rail `id`.
    RailTally,
    /// The sender has closed its end of a lane; the receiver must close its rail `id`.
    RailDown,
    /// Answers a `RailDown`: no late write can land any more.
    RailClosed,
    /// The bytes from `offset` of `window`, as many as the payload says, are needed soon if `op` is
    /// 1, and otherwise no longer.
    Declare,
}

/// The start of every record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub kind: u8,
    pub op: u8,
    pub primitive: u8,
    pub slot: u8,
    /// The bytes that follow the header and the extent.
    pub payload: u32,
    pub window: u64,
    pub offset: i64,
    pub id: u32,
    pub len: u32,
}

impl Header {
    /// A header of `kind` about `window`, with zeros elsewhere.
    #[inline]
    pub fn new(kind: Kind, window: u64, id: u32) -> Self {
        Self { kind: kind as u8, window, id, ..Self::default() }
    }
}

/// Which part of how many copies of its layout an access covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Extent {
    pub count: u64,
    /// The first byte, in the packed stream.
    pub position: u64,
}

/// One decoded record.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub kind: Kind,
    pub header: Header,
    pub extent: Extent,
    pub payload: &'a [u8],
}

impl<'a> Record<'a> {
    /// Takes the first record off `frame`.
    #[inline(always)]
    pub fn take(frame: &mut &'a [u8]) -> Result<Self, Malformed> {
        let header: Header = take(frame)?;
        let kind = *Kind::ALL.get(usize::from(header.kind)).ok_or(Malformed("unknown record"))?;
        let extent = if header.slot >= BYTES && kind != Kind::Define {
            take(frame)?
        } else {
            Extent { count: header.len.into(), position: 0 }
        };
        let payload =
            frame.split_off(..header.payload as usize).ok_or(Malformed("short payload"))?;
        Ok(Self { kind, header, extent, payload })
    }
}

/// Takes a value off the front of `bytes`.
#[inline]
pub fn take<T: Pod>(bytes: &mut &[u8]) -> Result<T, Malformed> {
    bytes
        .split_off(..size_of::<T>())
        .map(bytemuck::pod_read_unaligned)
        .ok_or(Malformed("cut short"))
}

/// The start of every message on a rail.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct FrameHeader {
    /// Known only to the job.
    pub secret: u64,
    /// The sender's rank in the job.
    pub source: u32,
    /// The sender's rail.
    pub rail: u16,
    /// One of the constants below.
    pub kind: u16,
    pub sequence: u64,
    /// Every frame up to this one, in the other direction, has been applied.
    pub ack: u64,
}

impl FrameHeader {
    /// Frame number `sequence`, counted from 1. Records follow.
    pub const DATA: u16 = 0;
    /// The same, and its sender waits for the acknowledgement.
    pub const AWAITED_DATA: u16 = 1;
    /// Frame `sequence` has arrived, though perhaps ahead of its turn.
    pub const ACK: u16 = 2;
    /// Asks rank `sequence` whether this lane reaches it.
    pub const HELLO: u16 = 3;
    /// Answers a hello.
    pub const WELCOME: u16 = 4;
}
