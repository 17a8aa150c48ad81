//! The interface of a rail: one endpoint on one NIC.
//!
//! A transport promises little. Nothing is ordered, no call waits or spins, and nothing moves
//! unless both ends poll. What it does promise: a message arrives whole or not at all, and a
//! completed write is in the target's memory. After a failure, it connects again when it is next used.
//!
//! A write that has failed, or has not completed, may still land until its connection has been
//! [severed](Transport::sever) at both ends, or the target's transport is dropped. A dropped transport
//! touches no memory of the caller's.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;

use crate::{Error, Result};

/// The most bytes in a packed memory key.
pub const MAX_KEY_SIZE: usize = 1024;

/// What a rail is and what it can do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RailInfo {
    /// The NIC, as users name it: `eth0`, `mlx5_0`.
    pub nic: String,
    /// The fabric and its provider: `ofi:tcp`, `ucx`, `sim`.
    pub provider: String,
    /// Equal for rails that probably reach each other, such as a hash of the subnet.
    pub network: u64,
    /// A NIC far from this process, to be used only for peers that no close NIC reaches.
    pub spare: bool,
    /// The limits that every operation must respect.
    pub limits: Limits,
}

/// The limits and the costs of a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most bytes in one write or read.
    pub max_rdma: usize,
    /// The most bytes in one message, head and tail together. At least 256.
    pub max_send: usize,
    /// Whether the local side of a write or read must lie in a registered [`Region`].
    pub local_registration: bool,
    /// Whether software emulates RDMA, so that every operation costs a system call at both ends.
    pub emulated: bool,
    /// Up to which size a message is faster than a write, and a request with its reply than a read.
    pub eager: Eager,
    /// Whether [`Transport::atomic`] works.
    pub atomics: bool,
    /// Whether the provider offers RDMA on a GPU's memory. A registration may still be refused.
    pub device_memory: bool,
}

/// The most bytes of a transfer that is better sent in messages than by RDMA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Eager {
    /// In place of a write.
    pub write: usize,
    /// In place of a read.
    pub read: usize,
}

impl Eager {
    /// Measured on libfabric's `tcp`.
    pub const OFI_TCP: Self = Self { write: 32 << 10, read: 32 << 10 };
    /// UCX aborts a process whose answer to an emulated write or read meets a closed connection. Such
    /// a write also takes a second round trip, and is no faster than messages at any length.
    pub const UCX_TCP: Self = Self { write: usize::MAX, read: usize::MAX };

    /// These limits if RDMA is `emulated`. On hardware, none.
    pub fn if_emulated(self, emulated: bool) -> Self {
        if emulated { self } else { Self::default() }
    }
}

/// A remote rail, as [`Transport::connect`] names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint(pub u32);

/// What [`Transport::sever`] has ended, as the other end must know it. The default names nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Severed(pub u32);

/// What a rail sees of a path without its peer's help. Of several connections on it, the greatest tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flow {
    /// The peer's host has all that was sent, and nothing is coming.
    Delivered,
    /// The rail cannot tell, or not yet.
    Unknown,
    /// Bytes are passing, in either direction.
    Moving,
    /// Packets are lost, and go again only after a timeout.
    Stuck,
}

/// Local memory, as [`Transport::register`] names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Region(pub u32);

/// A peer's registered memory, as [`Transport::import`] names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteRegion(pub u32);

/// The caller's name for an operation, handed back when it completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

/// Who may reach a registered region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The source of local writes. The memory may be read-only.
    Source,
    /// The source of local writes and the destination of local reads.
    Local,
    /// Peers too, for writes, reads and atomics.
    Remote,
}

/// Through whose driver a NIC reaches a device's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interface {
    /// Through none: the memory also has addresses on the host.
    Host,
    /// NVIDIA's, with the `CUdevice`.
    Cuda(i32),
    /// AMD's.
    Rocm,
}

/// One write or read.
#[derive(Clone, Copy, Debug)]
pub struct Rdma {
    /// The peer's rail.
    pub endpoint: Endpoint,
    /// The first local byte.
    pub local: *mut u8,
    /// The region around the local bytes; needed under [`Limits::local_registration`], and
    /// for a device's memory.
    pub region: Option<Region>,
    /// The peer's region.
    pub remote: RemoteRegion,
    /// The first remote byte, counted from the start of its region.
    pub offset: usize,
    /// The number of bytes, from 1 to [`Limits::max_rdma`].
    pub len: usize,
}

/// What a NIC atomic does to an unsigned word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOp {
    /// Adds, wrapping around.
    Add(u64),
    /// Replaces.
    Swap(u64),
    /// Replaces the word with `new` if it equals `expected`.
    CompareSwap {
        /// The value that the word must have.
        expected: u64,
        /// The value that it then gets.
        new: u64,
    },
}

/// One fetching atomic on an aligned word.
#[derive(Clone, Copy, Debug)]
pub struct Atomic {
    /// The peer's rail.
    pub endpoint: Endpoint,
    /// The peer's region.
    pub remote: RemoteRegion,
    /// The word, counted in bytes from the start of its region.
    pub offset: usize,
    /// The bytes in the word: 4 or 8.
    pub width: usize,
    /// The update.
    pub op: AtomicOp,
}

/// What became of an operation that was handed to a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// It is complete, and no event follows. A message may still need polls to leave.
    Done,
    /// Exactly one event with its token follows.
    Pending,
    /// The rail took nothing: it is full or still connecting. Poll, then try again.
    WouldBlock,
}

/// A received message. Its bytes stay valid until it is [recycled](Transport::recycle) or its
/// transport is dropped.
#[derive(Debug)]
#[must_use]
pub struct Message {
    /// The first byte, at any alignment.
    pub data: *const u8,
    /// The number of bytes.
    pub len: usize,
    /// The transport's name for the buffer.
    pub buffer: usize,
}

/// Something that happened on a rail.
#[derive(Debug)]
pub enum Event {
    /// A message arrived, from anyone who can reach this rail.
    Received(Message),
    /// A send's buffers are free, a write is in the target's memory, or a read's data is here.
    Completed(Token),
    /// An atomic was applied, and the word had this value before.
    Fetched(Token, u64),
    /// An operation failed, and may have been carried out in part.
    Failed(Token, Error),
}

/// Whether a rail may be slept on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Armed {
    /// [`Transport::descriptor`] becomes readable when there is something to poll for.
    Sleep,
    /// There is something to poll for now.
    Busy,
    /// The descriptor may stay silent although work is pending: sleep only briefly.
    Nap,
}

/// One rail. The engine calls it from one thread at a time, though not always the same one.
pub trait Transport: Send {
    /// What this rail is and what it can do.
    fn info(&self) -> &RailInfo;

    /// The bytes that a peer passes to [`connect`](Self::connect).
    fn address(&self) -> Vec<u8>;

    /// Names a remote rail. This does not wait, and does not prove that the rail can be reached.
    /// [`Error::Link`] means that it never can be, from this rail.
    fn connect(&mut self, address: &[u8]) -> Result<Endpoint>;

    /// Registers `len` bytes, at least one, from `base`. Nothing is cached between calls.
    ///
    /// # Safety
    /// The memory is mapped now, and whenever an operation, also a peer's, uses the region.
    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Access) -> Result<Region>;

    /// As [`register`](Self::register), for a device's memory. The error is [`Error::Unavailable`]
    /// if the rail takes none of this `interface`.
    ///
    /// # Safety
    /// As for `register`.
    unsafe fn register_device(
        &mut self,
        _interface: Interface,
        _base: *mut u8,
        _len: usize,
        _access: Access,
    ) -> Result<Region> {
        Err(Error::Unavailable(format!("{} has no RDMA on device memory", self.info().provider)))
    }

    /// Ends a registration that no local operation uses any more.
    fn deregister(&mut self, region: Region);

    /// The bytes, at most [`MAX_KEY_SIZE`], that let a peer reach an [`Access::Remote`] region.
    fn export(&mut self, region: Region) -> Result<Vec<u8>>;

    /// Takes in a key that the rail at `endpoint` exported.
    fn import(&mut self, endpoint: Endpoint, key: &[u8]) -> Result<RemoteRegion>;

    /// Lets go of an imported key that no operation uses any more.
    fn forget(&mut self, remote: RemoteRegion);

    /// Sends `head` followed by `tail`, which may be empty, as one message. Neither needs to be
    /// registered. The tail may lie in a window that peers write to, so it is never borrowed.
    ///
    /// # Safety
    /// `tail` is readable. After [`Posted::Pending`], both stay so until the token's event.
    unsafe fn send(
        &mut self,
        to: Endpoint,
        head: &[u8],
        tail: *const [u8],
        token: Token,
    ) -> Result<Posted>;

    /// Writes local bytes into a peer's region. It completes once they are in the peer's memory.
    ///
    /// # Safety
    /// The local bytes stay readable until the operation completes or fails.
    unsafe fn write(&mut self, rdma: Rdma, token: Token) -> Result<Posted>;

    /// A quicker [`write`](Self::write) of `len` bytes of the host's memory, for a rail that has one. True
    /// stands for [`Posted::Pending`]. Otherwise nothing has happened, and `write` may do better.
    ///
    /// # Safety
    /// As for `write`.
    unsafe fn inject(
        &mut self,
        _local: *mut u8,
        _len: usize,
        _remote: RemoteRegion,
        _offset: usize,
        _token: Token,
    ) -> bool {
        false
    }

    /// Reads bytes of a peer's region.
    ///
    /// # Safety
    /// The local bytes stay writable until the operation completes or fails.
    unsafe fn read(&mut self, rdma: Rdma, token: Token) -> Result<Posted>;

    /// Starts a NIC atomic, where [`Limits::atomics`] allows. It never returns [`Posted::Done`].
    fn atomic(&mut self, _atomic: Atomic, _token: Token) -> Result<Posted> {
        Err(Error::Violation(format!("{} has no atomics", self.info().provider)))
    }

    /// Makes progress and returns the next event. An error means that the whole rail has failed.
    fn poll(&mut self) -> Result<Option<Event>>;

    /// Looks for a failure of the whole rail that no poll reports. It is called about once a second.
    fn check(&mut self) -> Result<()> {
        Ok(())
    }

    /// Gives the buffer of a received message back.
    fn recycle(&mut self, message: Message);

    /// Prepares for a sleep on [`descriptor`](Self::descriptor).
    fn arm(&mut self) -> Armed;

    /// The descriptor to sleep on. A rail without one never returns [`Armed::Sleep`].
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Gives up on all that is in flight to the peer. Once the peer has severed too, and each end has
    /// [shut out](Self::shut_out) what the other's call returned, every operation from before gets its
    /// event, and then has no further effect. An RDMA NIC may first use up its retries. Without the
    /// peer's part, the events come when the kernel or the NIC gives up.
    ///
    /// `None` means that nothing was done, since only dropping the transports would achieve that.
    fn sever(&mut self, endpoint: Endpoint) -> Option<Severed>;

    /// Stops what the peer has `severed` from landing here. It is called until it returns true.
    fn shut_out(&mut self, _endpoint: Endpoint, _severed: Severed) -> bool {
        true
    }

    /// What the network does with the traffic between this rail and the peer's.
    fn flow(&mut self, _endpoint: Endpoint) -> Flow {
        Flow::Unknown
    }

    /// Whether the peer would answer on this rail if its process ran: its *host* does, and nothing shows
    /// the rail to be broken. The error says why not. The first call starts a probe, a later one returns
    /// its verdict, and the one after that starts the next.
    fn host_answers(&mut self, endpoint: Endpoint) -> Option<Result<()>>;

    /// Gives up the probe that [`host_answers`](Self::host_answers) has started, and forgets the earlier ones.
    fn end_probe(&mut self, _endpoint: Endpoint) {}
}
