//! The window's ranks on this host, and the path to those whose memory is mapped here.
//!
//! A mapped operation takes no lock and never reaches the engine. It is complete when its call returns.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};

use farside_fabric::device;
use farside_fabric::shm::Mailbox;

use crate::memory::Residence;
use crate::part::{BlockOp, INLINE_LIMIT, Part};
use crate::plan::{ASSISTED_IF_MAPPED, Route};
use crate::stats::{Moved, Traffic};
use crate::storage::unmap_pages;
use crate::{Path, Stats};

/// The `open_for` of a target that is not open, or not mapped.
const CLOSED: u32 = u32::MAX;
/// The rows of counters for threads other than a window's maker, and how many each tries.
const ROWS: usize = 128;
const PROBES: usize = 4;

/// Where the part of a rank on this host lies.
#[derive(Clone)]
pub struct Placement {
    /// Its base is null unless it is mapped.
    pub part: Part,
    pub is_mapped: bool,
    /// Whether the kernel is worth asking to copy to it.
    pub is_in_reach: bool,
    /// The base in the rank's own process.
    pub address: usize,
    pub is_file: bool,
    pub mailbox: Arc<Mailbox>,
}

impl Placement {
    pub fn route(&self) -> Route {
        match (self.is_mapped, self.is_in_reach) {
            (true, _) => Route::Mapped,
            (false, true) => Route::CrossMemory,
            (false, false) => Route::Messages,
        }
    }
}

/// One of the window's ranks on this host. Its size is a power of two, which makes it quick to find.
#[repr(align(64))]
pub struct LocalTarget {
    /// The rank itself while it is mapped and open, so that one comparison checks all three.
    open_for: AtomicU32,
    rank: u32,
    /// The thread that may count with plain stores, and its counter, which lies in `tally`.
    maker: usize,
    counter: *const Counter,
    placement: Placement,
    tally: Arc<Tally>,
    index: usize,
    /// How many of its posts this rank has used.
    posts_used: AtomicU32,
}

// SAFETY: the pointer leads into the tally, which is kept alive and is all atomic.
unsafe impl Send for LocalTarget {}
// SAFETY: as above.
unsafe impl Sync for LocalTarget {}

impl LocalTarget {
    /// The window's `rank`, which is the one at `index` of those in `tally`.
    pub fn new(rank: u32, placement: Placement, tally: &Arc<Tally>, index: usize) -> Self {
        let (maker, counter) = (tally.maker, &raw const tally.own[index]);
        Self {
            open_for: CLOSED.into(),
            rank,
            maker,
            counter,
            placement,
            tally: Arc::clone(tally),
            index,
            posts_used: 0.into(),
        }
    }

    #[inline(always)]
    pub fn rank(&self) -> u32 {
        self.rank
    }

    #[inline(always)]
    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    #[inline(always)]
    pub fn part(&self) -> &Part {
        &self.placement.part
    }

    #[inline(always)]
    pub fn mailbox(&self) -> &Mailbox {
        &self.placement.mailbox
    }

    #[inline(always)]
    pub fn is_mapped(&self) -> bool {
        self.placement.is_mapped
    }

    /// Whether this is `rank`, and is mapped and open.
    #[inline(always)]
    pub fn is_open_as(&self, rank: u32) -> bool {
        self.open_for.load(Acquire) == rank
    }

    /// Lets operations through to a mapped target, or stops them.
    #[inline(always)]
    pub fn set_open(&self, is_open: bool) {
        self.open_for.store(if is_open { self.rank } else { CLOSED }, Release);
    }

    /// The fast path to an open target. Returns whether it has applied `op`.
    ///
    /// A `LEAF` call takes only what needs no other call: see [`Part::apply_block`].
    #[inline(always)]
    pub fn try_block<const LEAF: bool>(&self, op: BlockOp, residence: Residence) -> bool {
        if !LEAF {
            let fits = op.size().wrapping_sub(1) < ASSISTED_IF_MAPPED - 1;
            return (fits && self.part().apply_block::<false>(op, residence))
                .then(|| self.count(op.size()))
                .is_some();
        }
        thread_token() == self.maker && self.try_short(op, residence, self.makers_counter())
    }

    /// As a `LEAF` call of [`try_block`](Self::try_block), for a thread that has not made the window.
    #[inline(always)]
    pub fn try_as_guest(&self, op: BlockOp, residence: Residence) -> bool {
        self.guests_counter().is_some_and(|counter| self.try_short(op, residence, counter))
    }

    #[inline(always)]
    fn try_short(&self, op: BlockOp, residence: Residence, counter: &Counter) -> bool {
        let is_easy = op.size().wrapping_sub(1) < INLINE_LIMIT && !device::in_use();
        let applied = is_easy && self.part().apply_block::<true>(op, residence);
        if applied {
            counter.add_alone(op.size());
        }
        applied
    }

    /// Counts an operation that this thread has carried out itself, or has had the kernel carry out.
    #[inline(always)]
    pub fn count(&self, len: usize) {
        if thread_token() == self.maker {
            self.makers_counter().add_alone(len);
        } else {
            self.tally.count_in_any_row(self.index, len);
        }
    }

    #[inline(always)]
    fn makers_counter(&self) -> &Counter {
        // SAFETY: `self.tally` keeps the counter alive.
        unsafe { &*self.counter }
    }

    /// This thread's own, if that is in the first row that it tries.
    #[inline(always)]
    fn guests_counter(&self) -> Option<&Counter> {
        let (owner, row) = self.tally.others.get()?[first_row()].get()?;
        row.get(self.index).filter(|_| *owner == thread_token())
    }

    /// Raises a counter after such an operation.
    #[inline]
    pub fn notify(&self, counter: Option<u32>) {
        if let Some(counter) = counter {
            self.part().control().counters()[counter as usize].fetch_add(1, Release);
            self.mailbox().wake_sleepers();
        }
    }

    /// Uses up one of its `posts` so far, if one is left. Counting those here keeps the poster's cache
    /// line free of a second write. No two threads call this at once.
    pub fn take_post(&self, posts: u32) -> bool {
        let used = self.posts_used.load(Relaxed);
        self.posts_used.store(used.wrapping_add((posts != used).into()), Relaxed);
        posts != used
    }

    /// Drops this process's mappings of the whole pages in `bytes`, if the part is a file.
    pub fn unmap_file_pages(&self, bytes: Range<usize>) {
        let Placement { part, is_file, .. } = self.placement;
        if is_file && part.extent().contains(bytes.start as isize, bytes.len()) {
            // SAFETY: the part is a file's mapping, and the bytes are in bounds.
            unsafe { unmap_pages(part.base(), part.extent().size, bytes) };
        }
    }
}

/// A number that no other live thread has. It costs one instruction, even in a shared library.
#[inline(always)]
fn thread_token() -> usize {
    let token: usize;
    // SAFETY: each arm only reads the thread pointer, which the platform's ABI defines.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) token, options(nostack, readonly, pure, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) token, options(nostack, nomem, pure, preserves_flags));
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        {
            token = libc::pthread_self() as usize;
        }
    }
    token
}

/// Where this thread begins to look for a row of counters.
#[inline(always)]
fn first_row() -> usize {
    thread_token().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - ROWS.ilog2())
}

#[derive(Default)]
struct Counter {
    operations: AtomicU64,
    bytes: AtomicU64,
}

impl Counter {
    /// No other thread adds to it.
    #[inline(always)]
    fn add_alone(&self, len: usize) {
        self.operations.store(self.operations.load(Relaxed) + 1, Relaxed);
        self.bytes.store(self.bytes.load(Relaxed) + len as u64, Relaxed);
    }
}

/// The counters of one thread, a cache line away from any other's, and its [token](thread_token).
type Row = (usize, Box<[Counter]>);

/// The counters of a window that need no lock.
///
/// The thread that made the window has its own, and so has each other that finds a row free. They count with
/// plain stores. The rest share one row, and add atomically.
pub struct Tally {
    maker: usize,
    own: Box<[Counter]>,
    others: OnceLock<Box<[OnceLock<Row>; ROWS + 1]>>,
    /// The job rank of each target on this host, and the path that is counted for it.
    targets: Box<[(u32, Path)]>,
    pub moved: Moved,
}

impl Tally {
    pub fn new(targets: Box<[(u32, Path)]>) -> Self {
        let own = targets.iter().map(|_| Counter::default()).collect();
        Self {
            maker: thread_token(),
            own,
            others: OnceLock::new(),
            targets,
            moved: Moved::default(),
        }
    }

    #[inline(never)]
    fn count_in_any_row(&self, index: usize, len: usize) {
        let first = first_row();
        let rows = self.others.get_or_init(|| Box::new([const { OnceLock::new() }; ROWS + 1]));
        let (token, padded) = (thread_token(), self.own.len() + 128 / size_of::<Counter>());
        let new = || (token, (0..padded).map(|_| Counter::default()).collect());
        let mut tried = (first..first + PROBES).map(|row| rows[row % ROWS].get_or_init(new));
        if let Some((_, row)) = tried.find(|(owner, _)| *owner == token) {
            return row[index].add_alone(len);
        }
        let counter = &rows[ROWS].get_or_init(new).1[index];
        counter.operations.fetch_add(1, Relaxed);
        counter.bytes.fetch_add(len as u64, Relaxed);
    }

    pub fn add_to(&self, stats: &mut Stats) {
        self.moved.add_to(stats);
        let others =
            self.others.get().into_iter().flat_map(|rows| rows.iter().flat_map(OnceLock::get));
        for row in others.map(|(_, row)| row).chain([&self.own]) {
            for (Counter { operations, bytes }, &(rank, path)) in row.iter().zip(&self.targets) {
                stats.add(
                    path,
                    rank,
                    Traffic { operations: operations.load(Relaxed), bytes: bytes.load(Relaxed) },
                );
            }
        }
    }
}
