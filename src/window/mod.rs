//! The untyped window, on which the safe API and the C library are thin faces.
//!
//! The origin checks rank, epoch, sizes and bounds before any byte moves. A target is *open* once
//! its epoch is known to admit operations; the first operation of an epoch opens it, and later
//! ones only read a flag. So a mapped put takes no lock, allocates nothing and calls nothing.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32};

use farside_datatype::{Buffer, Layout};
use farside_fabric::shm::Mailbox;
use spin::mutex::SpinMutex;

use crate::comm::Comm;
use crate::engine::{Locked, MappedTally, Meter, Runtime, WindowKey};
use crate::error::{ensure, error};
use crate::part::Part;
use crate::storage::Backing;
use crate::{Result, Stats};

mod accumulate;
mod active;
mod cache;
mod create;
mod cross_memory;
mod declare;
mod device;
mod epoch;
mod hints;
mod locks;
mod migrate;
mod nic_atomics;
mod notify;
mod open;
mod passive;
mod shortcut;
mod small;
mod stored;
mod transfer;

pub use hints::Hints;
pub use shortcut::Few;

/// The `open_for` of a target that is not open, or not mapped.
const CLOSED: u32 = u32::MAX;

/// How a window got its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    /// Farside allocated it.
    Allocate,
    /// The user brought it.
    Create,
    /// Farside allocated it, and every rank may load and store all of it.
    Shared,
    /// The user attaches and detaches it.
    Dynamic,
}

/// What the caller promises about a synchronisation, as MPI's `MPI_MODE_` bits do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Assert {
    /// No conflicting lock is held or asked for, or the matching post has happened.
    pub no_check: bool,
    /// The local part has not been stored to since the last synchronisation.
    pub no_store: bool,
    /// The local part will not be written by an operation until the next one.
    pub no_put: bool,
    /// The fence ends no epoch.
    pub no_precede: bool,
    /// The fence starts no epoch.
    pub no_succeed: bool,
}

/// The remote side of an operation.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    /// The target's rank in the window.
    pub rank: u32,
    /// In the target's displacement units. On a dynamic window, an address.
    pub displacement: isize,
    /// The copies of `layout`.
    pub count: usize,
    /// The bytes of each copy.
    pub layout: &'a Layout,
}

/// One of the window's ranks on this host.
struct Near {
    /// The rank itself while it is mapped and open, so that one comparison checks all three.
    open_for: AtomicU32,
    rank: u32,
    /// Its base is null unless it is mapped.
    part: Part,
    /// The whole units in the part. No displacement up to that overflows.
    units: usize,
    /// The displacements below this leave room for any short way's bytes.
    roomy: usize,
    mapped: bool,
    meter: Meter,
    is_file: bool,
    /// The base in its own process, and whether the kernel cannot copy there.
    address: usize,
    refused: AtomicBool,
    /// How many of its posts this rank has used.
    posts_used: AtomicU32,
    mailbox: Arc<Mailbox>,
}

/// Memory of each rank of a group that the others can access.
pub struct Window {
    /// In rank order. They are usually consecutive from `first`, which the fast path tries.
    near: Box<[Near]>,
    first: u32,
    tally: Arc<MappedTally>,
    /// Whether a passive-target epoch is open.
    passive: AtomicBool,
    /// Held only briefly, and never across a wait. Unlike a futex, it unlocks with a plain store.
    epochs: SpinMutex<epoch::Epochs, spin::relax::Yield>,
    /// This rank's position in `near`.
    me: usize,
    /// Whether every target is mapped, so that the engine carries nothing for this window.
    all_mapped: bool,
    /// Whether small blocks may take the short way into a batch.
    batches: bool,
    /// The size and unit of every part, if they agree.
    uniform: Option<(usize, usize)>,
    /// Whether the user may load and store neighbours' parts, so that `start` must wait for their posts.
    stored_to: AtomicBool,
    emulated: bool,
    /// Whether some rank's part has a pager, and whether no part is open to RDMA.
    paged: bool,
    by_messages: bool,
    /// This rank's file, and its cache of other hosts' pages.
    file: Option<Arc<Backing>>,
    migration: Option<Arc<migrate::Migration>>,
    /// The neighbours' parts on devices, and whether there are none and no buffer is on one.
    imports: device::Imports,
    on_host: bool,
    /// Whether this rank's part is on one. A driver that has failed could no longer tell.
    on_device: bool,
    flavor: Flavor,
    options: hints::Options,
    comm: Comm,
    key: WindowKey,
    freed: AtomicBool,
    /// Whatever keeps the parts and control blocks mapped.
    storage: Vec<Box<dyn Any + Send + Sync>>,
}

impl Window {
    /// The first byte of this rank's part. It is null on a dynamic window.
    #[inline]
    pub fn base(&self) -> *mut u8 {
        self.part().base
    }

    /// The bytes in this rank's part.
    #[inline]
    pub fn size(&self) -> usize {
        self.part().size
    }

    /// The bytes in one unit of a displacement into this rank's part.
    pub fn unit(&self) -> usize {
        self.part().unit
    }

    /// How the window got its memory.
    pub fn flavor(&self) -> Flavor {
        self.flavor
    }

    /// The window's own duplicate of the communicator that it was made on.
    pub fn comm(&self) -> &Comm {
        &self.comm
    }

    /// The counters of this window on this rank.
    pub fn stats(&self) -> Stats {
        let mut stats = Stats::default();
        if let Ok(core) = self.live_core() {
            core.add_window_stats(self.key, &mut stats);
        }
        stats
    }

    /// The base, size and unit of `rank`'s part, or of the first that is not empty. A part that
    /// cannot be loaded and stored from here has size 0 and a null base. So has an empty part, unless
    /// the parts follow each other.
    pub fn shared_query(&self, rank: Option<u32>) -> Result<(*mut u8, usize, usize)> {
        ensure!(self.flavor != Flavor::Dynamic, RmaFlavor, "a dynamic window has no shared parts");
        let near = match rank {
            Some(rank) => self.check_rank(rank).map(|()| self.near(rank).map(|(_, near)| near))?,
            // If a lower rank is on another host, it may be the first that is not empty.
            None => (self.near.iter().zip(0..))
                .map_while(|(near, rank)| (near.rank == rank).then_some(near))
                .find(|near| near.part.size > 0),
        };
        if !self.stored_to.swap(true, Relaxed) {
            self.await_posts_of_mapped()?;
        }
        let contiguous = self.flavor == Flavor::Shared && !self.options.spread;
        Ok(match near {
            Some(Near { mapped: true, part, .. })
                if (part.size > 0 || contiguous)
                    && !crate::memory::is_on_device(Buffer::bytes(part.base, part.size)) =>
            {
                (part.base, part.size, part.unit)
            }
            _ => (std::ptr::null_mut(), 0, near.map_or(1, |near| near.part.unit)),
        })
    }

    /// Adds `size` bytes from `base` to a dynamic window.
    ///
    /// # Safety
    /// They stay valid, for peers to read and write, until they are detached or the window is freed.
    pub unsafe fn attach(&self, base: *mut u8, size: usize) -> Result<()> {
        ensure!(!base.is_null() || size == 0, RmaAttach, "cannot attach {size} bytes at address 0");
        self.runtime().await_deferred_lock()?;
        let mut core = self.live_core()?;
        core.regions(self.key).ok_or_else(not_dynamic)?.attach(base.expose_provenance(), size)
    }

    /// Removes what was attached at `base`. No operation touches it once this returns.
    pub fn detach(&self, base: *mut u8) -> Result<()> {
        self.runtime().await_deferred_lock()?;
        self.live_core()?.regions(self.key).ok_or_else(not_dynamic)?.detach(base.addr())
    }

    #[inline]
    fn runtime(&self) -> &Runtime {
        self.comm.runtime()
    }

    #[inline(always)]
    fn live_core(&self) -> Result<Locked<'_>> {
        let core = self.runtime().core();
        ensure!(!self.freed.load(Relaxed), RmaSync, "the window has been freed");
        Ok(core)
    }

    #[inline]
    fn part(&self) -> &Part {
        &self.near[self.me].part
    }

    /// The target `rank`, if it is mapped, open and where it is expected.
    #[inline(always)]
    fn open_and_mapped(&self, rank: u32) -> Option<&Near> {
        let near = self.near.get(rank.wrapping_sub(self.first) as usize)?;
        (near.open_for.load(Acquire) == rank).then_some(near)
    }

    /// The target `rank`, if it is on this host and where it is expected.
    #[inline(always)]
    fn expected(&self, rank: u32) -> Option<&Near> {
        self.near.get(rank.wrapping_sub(self.first) as usize).filter(|near| near.rank == rank)
    }

    /// The target `rank` and its position, if it is on this host.
    #[inline]
    fn near(&self, rank: u32) -> Option<(usize, &Near)> {
        let guess = rank.wrapping_sub(self.first) as usize;
        let index = match self.near.get(guess) {
            Some(near) if near.rank == rank => guess,
            _ => self.near.binary_search_by_key(&rank, |near| near.rank).ok()?,
        };
        Some((index, &self.near[index]))
    }

    #[inline]
    fn check_rank(&self, rank: u32) -> Result<()> {
        let size = self.comm.size();
        ensure!(rank < size, Rank, "the window has {size} ranks, and no rank {rank}");
        Ok(())
    }
}

fn not_dynamic() -> crate::Error {
    error!(RmaFlavor, "only a dynamic window can attach and detach memory")
}

impl Drop for Window {
    fn drop(&mut self) {
        if !*self.freed.get_mut() {
            // Peers may still use the window, and the engine still serves it.
            std::mem::forget(std::mem::take(&mut self.storage));
        }
    }
}
