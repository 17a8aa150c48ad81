//! A process's inbox on its host: a ring of letters, receipts for its own letters, and a bell.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use crossbeam_utils::CachePadded;
use rustix::thread::futex;

use super::bell::{Bell, Wake};
use super::ring::{Cell, Claim, Ends, Ring};
use super::{Heap, Mappings, Process, Share};
use crate::{Error, Result};

const CELLS: usize = 512;
/// Small enough to stay in cache between a packing and an unpacking core.
const DATA: usize = 512 << 10;
/// The looks at a neighbour before its progress thread is woken, which take about a microsecond.
const GRACE: usize = 32;

/// The fixed part of the shared memory. The data area and the receipts follow it.
#[repr(C)]
struct Header {
    bell: Bell,
    ends: Ends,
    cells: [Cell; CELLS],
}

/// What a neighbour needs to [open](Mailbox::open) a mailbox.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    owner: Process,
    memory: Share,
    pipe: i64,
    pipe_inode: u64,
}

/// This process's mailbox, or a neighbour's.
pub struct Mailbox {
    base: *mut u8,
    neighbours: usize,
    address: Address,
    pid: Option<u32>,
    /// The progress thread sleeps on this. Unlike an eventfd, a pipe opens through `/proc`.
    pipe: OwnedFd,
    /// Whether a [`Reader`] may still be made: it is this process's own, and has none.
    unread: AtomicBool,
    _memory: Box<dyn Send + Sync>,
}

// SAFETY: all that is shared is atomic, or handed over by the ring's protocol.
unsafe impl Send for Mailbox {}
// SAFETY: as above.
unsafe impl Sync for Mailbox {}

impl Mailbox {
    /// Makes the mailbox of one of the `neighbours` processes on a host.
    pub fn create(heap: &Arc<Heap>, neighbours: usize) -> Result<Self> {
        let receipts = neighbours * size_of::<CachePadded<AtomicU64>>();
        let block = heap.zeroed(size_of::<Header>() + DATA + receipts)?;
        let failed = |cause| Error::Memory(format!("cannot make a doorbell: {cause}"));
        let (reader, _writer) =
            rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC).map_err(failed)?;
        let pipe_inode = rustix::fs::fstat(&reader).map_err(failed)?.st_ino;
        // Opened both ways, a pipe needs one descriptor and never raises SIGPIPE.
        let owner = *Process::this();
        let pipe = owner.open(reader.as_raw_fd(), pipe_inode)?;
        let (memory, base, pid) = (block.share(), block.base(), owner.pid());
        let address = Address { owner, memory, pipe: pipe.as_raw_fd().into(), pipe_inode };
        Ok(Self {
            base,
            neighbours,
            address,
            pid,
            pipe,
            unread: true.into(),
            _memory: Box::new(block),
        })
    }

    /// Opens the mailbox that a neighbour made with the same number of `neighbours`.
    pub fn open(mappings: &Mappings, address: Address, neighbours: usize) -> Result<Self> {
        let view = mappings.view(&address.owner, address.memory)?;
        let pipe = address.owner.open(address.pipe as i32, address.pipe_inode)?;
        let (base, pid) = (view.base(), address.owner.pid());
        Ok(Self {
            base,
            neighbours,
            address,
            pid,
            pipe,
            unread: false.into(),
            _memory: Box::new(view),
        })
    }

    /// What a neighbour needs to open this mailbox.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The process that reads this mailbox.
    pub fn owner(&self) -> &Process {
        &self.address.owner
    }

    /// The [id](Process::pid) of that process.
    #[inline]
    pub fn pid(&self) -> Option<u32> {
        self.pid
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the memory is page-aligned, large enough, and valid when zeroed.
        unsafe { &*self.base.cast() }
    }

    /// The one reader of this process's own mailbox.
    ///
    /// # Panics
    /// If it is a neighbour's, or has had a reader.
    pub fn reader(self: &Arc<Self>) -> Reader {
        assert!(self.unread.swap(false, Relaxed), "a mailbox has one reader");
        Reader(Arc::clone(self))
    }

    /// Whether a letter waits to be read.
    #[inline(always)]
    pub fn has_letter(&self) -> bool {
        self.ring().peek().is_some()
    }

    /// Whether a letter of `len` bytes would fit now.
    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.ring().has_room(len)
    }

    /// Claims the place of a letter of `len` bytes, if there is room. Every later letter waits until
    /// it is published.
    #[inline(always)]
    pub fn draft(&self, len: usize) -> Option<Draft<'_>> {
        Some(Draft { mailbox: self, claim: self.ring().claim(len)?, len })
    }

    #[inline]
    fn ring(&self) -> Ring<'_> {
        let (header, data) = (self.header(), self.base.wrapping_add(size_of::<Header>()));
        // SAFETY: the data area follows the header, and both sizes are powers of two.
        unsafe { Ring::new(&header.ends, &header.cells, data, DATA as u32) }
    }

    /// How many of the owner's letters the neighbour with index `reader` has dealt with.
    #[inline]
    pub fn receipt(&self, reader: usize) -> &AtomicU64 {
        let first = self.base.wrapping_add(size_of::<Header>() + DATA);
        // SAFETY: one receipt for each neighbour follows the data area.
        let receipts: &[CachePadded<AtomicU64>] =
            unsafe { std::slice::from_raw_parts(first.cast(), self.neighbours) };
        &receipts[reader]
    }

    /// Who in the owner's process is awake.
    #[inline]
    pub fn bell(&self) -> &Bell {
        &self.header().bell
    }

    /// Makes sure that some thread of the owner looks at its mailbox soon.
    #[inline]
    pub fn summon(&self) {
        match self.bell().ring() {
            Wake::Nobody => {}
            Wake::Sleepers => self.futex_wake(),
            Wake::ProgressThread => self.wake_progress_thread(),
        }
    }

    /// As [`summon`](Self::summon), for the letters so far.
    ///
    /// An owner that is only between two calls is back sooner than its progress thread could be woken. So
    /// this first gives it a fraction of that time.
    pub fn announce(&self) {
        let bell = self.bell();
        for _ in 0..GRACE {
            if bell.is_attended() || !bell.is_armed() {
                break;
            }
            if self.ring().is_empty() {
                return;
            }
            std::hint::spin_loop();
        }
        self.summon();
    }

    /// Whether an application thread of the owner is inside a wait. A caller that is `patient` also gives it
    /// the time to get from one call to the next.
    #[inline(always)]
    pub fn is_attended_soon(&self, patient: bool) -> bool {
        let is_back = |_| {
            std::hint::spin_loop();
            self.bell().is_attended()
        };
        self.bell().is_attended() || (patient && (0..GRACE / 4).any(is_back))
    }

    /// Wakes the owner's application threads, after a change that they may be waiting for.
    #[inline]
    pub fn wake_sleepers(&self) {
        if self.bell().take_sleepers() {
            self.futex_wake();
        }
    }

    #[cold]
    fn futex_wake(&self) {
        let _ = futex::wake(&self.bell().futex, futex::Flags::empty(), i32::MAX as u32);
    }

    /// Sleeps until woken or for `limit`, given the value from [`Bell::announce_sleep`].
    pub fn sleep(&self, announced: u32, limit: Duration) {
        let limit = futex::Timespec::try_from(limit).ok();
        let _ = futex::wait(&self.bell().futex, futex::Flags::empty(), announced, limit.as_ref());
    }

    /// Makes [`descriptor`](Self::descriptor) readable.
    #[cold]
    pub fn wake_progress_thread(&self) {
        // A full pipe is readable already.
        let _ = rustix::io::write(&self.pipe, &[0]);
    }

    /// What the owner's progress thread sleeps on.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }

    /// Takes back the wake-ups that made the descriptor readable.
    pub fn clear_descriptor(&self) {
        let _ = rustix::io::read(&self.pipe, &mut [0; 256]);
    }
}

/// A letter that is being written, in its place in the ring.
#[must_use]
pub struct Draft<'a> {
    mailbox: &'a Mailbox,
    claim: Claim,
    len: usize,
}

impl Draft<'_> {
    /// Its bytes, which hold anything at first.
    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the claim makes these bytes of the ring this draft's alone until it is published.
        unsafe { std::slice::from_raw_parts_mut(self.claim.data(), self.len) }
    }

    /// Hands it to the reader. Returns whether it may have held up a later letter.
    #[inline(always)]
    pub fn publish(self, sender: u32) -> bool {
        self.mailbox.ring().publish(self.claim, sender)
    }
}

/// The right to read a mailbox.
pub struct Reader(Arc<Mailbox>);

impl Reader {
    /// The number that the writer of the oldest letter gave for itself, and that letter's bytes.
    #[inline]
    pub fn peek(&self) -> Option<(u32, &[u8])> {
        let letter = self.0.ring().peek()?;
        // SAFETY: a published letter stays as it is until `pop`, which this borrow keeps away.
        Some((letter.sender, unsafe { std::slice::from_raw_parts(letter.data, letter.len) }))
    }

    /// What a reader may prefetch to find the letter after that one sooner.
    #[inline]
    pub fn next_cell(&self) -> *const u8 {
        self.0.ring().next_cell()
    }

    /// Frees the letter that [`peek`](Self::peek) has shown.
    #[inline]
    pub fn pop(&mut self) {
        debug_assert!(self.0.has_letter());
        self.0.ring().pop();
    }
}
