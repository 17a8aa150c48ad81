//! The untyped window, on which the safe API and the C library are thin faces.
//!
//! The origin checks rank, epoch, sizes and bounds before any byte moves. A mapped put takes no lock,
//! allocates nothing and calls nothing.
#![allow(unsafe_code)]

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use farside_datatype::{Buffer, Layout};
use farside_fabric::shm::directory::{Editor, Exposure, Publisher};

use crate::comm::Comm;
use crate::error::{ensure, error};
use crate::memory::{self, Allocation, Residence};
use crate::mutex::lock;
use crate::names::Object;
use crate::part::{Part, Place, Regions};
use crate::progress::{Locked, Runtime};
use crate::protocol::{Completeness, TargetId};
use crate::storage::{Direction, FileTransfer, Need};
use crate::{Result, Stats};

mod across;
mod active;
mod backing;
mod cache;
mod create;
mod declare;
mod device;
mod dynamic;
mod epochs;
mod files;
mod hints;
mod issue;
mod locks;
mod migrate;
mod operations;
mod passive;
mod targets;
mod timed;

use backing::Backing;
use create::{Draft, assemble};
use epochs::{EpochState, Epochs};
pub use hints::Hints;
use issue::Issuer;
use targets::Targets;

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

/// Memory of each rank of a group that the others can access.
pub struct Window {
    targets: Targets,
    epochs: Epochs,
    backing: Backing,
    /// This rank's cache of other hosts' pages.
    migration: Option<Box<migrate::Migration>>,
    /// What the program has promised about its buffers.
    residence: Residence,
    /// The most bytes of an operation that tries the fast path to a target that is not mapped.
    most_small: u32,
    /// Whether short puts to other hosts are injected.
    injects: bool,
    /// Whether the user may load and store neighbours' parts, so that `start` must wait for their posts.
    stored_to: AtomicBool,
    flavor: Flavor,
    options: hints::Options,
}

impl Window {
    /// Makes a window over `size` new, zeroed bytes, which are aligned to 64 or as `hints` ask.
    /// Collective.
    pub fn allocate(comm: &Comm, size: usize, unit: usize, hints: &Hints) -> Result<Self> {
        assemble(comm, Flavor::Allocate, |comm| {
            Ok(Draft::new(comm, size, unit, hints)
                .and_then(|draft| draft.allocate(&comm.runtime().node().program_heap)))
        })
    }

    /// As [`allocate`](Self::allocate), on one host, with each part right after the one before.
    pub fn allocate_shared(comm: &Comm, size: usize, unit: usize, hints: &Hints) -> Result<Self> {
        assemble(comm, Flavor::Shared, |comm| Draft::shared(comm, size, unit, hints))
    }

    /// Makes a window over the caller's `size` bytes from `base`. Collective.
    ///
    /// # Safety
    /// They stay valid, for peers to read and write, until the window is freed.
    pub unsafe fn create(
        comm: &Comm,
        base: *mut u8,
        size: usize,
        unit: usize,
        hints: &Hints,
    ) -> Result<Self> {
        let draft = |comm: &Comm| {
            let draft = Draft::new(comm, size, unit, hints)?;
            ensure!(!base.is_null() || size == 0, Base, "cannot expose {size} bytes at address 0");
            let (block, share) = comm.runtime().shareable(base, size).unzip();
            // SAFETY: as the caller promises.
            Ok(unsafe {
                draft.over(base, share.unwrap_or_default(), (block, Allocation::lent_at(base)))
            })
        };
        assemble(comm, Flavor::Create, |comm| Ok(draft(comm)))
    }

    /// Makes a window to which memory is attached later. Collective.
    pub fn create_dynamic(comm: &Comm, hints: &Hints) -> Result<Self> {
        assemble(comm, Flavor::Dynamic, |comm| Ok(Draft::dynamic(comm, hints)))
    }

    /// The first byte of this rank's part. It is null on a dynamic window.
    #[inline]
    pub fn base(&self) -> *mut u8 {
        self.part().base()
    }

    /// The bytes in this rank's part.
    #[inline]
    pub fn size(&self) -> usize {
        self.part().extent().size
    }

    /// The bytes in one unit of a displacement into this rank's part.
    pub fn unit(&self) -> usize {
        self.part().extent().unit
    }

    /// How the window got its memory.
    pub fn flavor(&self) -> Flavor {
        self.flavor
    }

    /// The window's own duplicate of the communicator that it was made on.
    #[inline]
    pub fn comm(&self) -> &Comm {
        self.targets.comm()
    }

    /// What names and reports know it by.
    #[inline]
    pub fn object(&self) -> Object {
        self.targets.object()
    }

    /// Whether this rank's part is a file.
    pub fn is_file(&self) -> bool {
        self.backing.file.is_some()
    }

    /// Whether this rank's part is in device or managed memory.
    pub fn is_on_device(&self) -> bool {
        self.backing.is_on_device
    }

    /// The hints in effect.
    pub fn hints(&self) -> Hints {
        self.options.to_hints(self.flavor)
    }

    /// Checks `hints`. All that Farside takes are fixed when a window is made, so none changes.
    pub fn set_hints(&self, hints: &Hints) -> Result<()> {
        hints::Options::parse(hints).map(drop)
    }

    /// The counters of this window on this rank.
    pub fn stats(&self) -> Stats {
        let mut stats = Stats::default();
        self.runtime().engine().add_window_stats(self.targets.id(), &mut stats);
        stats
    }

    /// The base, size and unit of `rank`'s part, or of the first that is not empty. A part that
    /// cannot be loaded and stored from here has size 0 and a null base. So has an empty part, unless
    /// the parts follow each other.
    pub fn shared_query(&self, rank: Option<u32>) -> Result<(*mut u8, usize, usize)> {
        ensure!(self.flavor != Flavor::Dynamic, RmaFlavor, "a dynamic window has no shared parts");
        let local = match rank {
            Some(rank) => self.targets.check_rank(rank).map(|()| self.targets.local(rank))?,
            // If a lower rank is on another host, it may be the first that is not empty.
            None => (0..)
                .map_while(|rank| self.targets.local(rank))
                .find(|local| local.part().extent().size > 0),
        };
        if !self.stored_to.swap(true, Relaxed) {
            self.await_posts_of_mapped()?;
        }
        let Some(local) = local else { return Ok((std::ptr::null_mut(), 0, 1)) };
        let (base, extent) = (local.part().base(), local.part().extent());
        let is_contiguous = self.flavor == Flavor::Shared && !self.options.spread;
        let is_shared = local.is_mapped()
            && (extent.size > 0 || is_contiguous)
            && !memory::is_on_device(Buffer::bytes(base, extent.size));
        Ok(if is_shared {
            (base, extent.size, extent.unit)
        } else {
            (std::ptr::null_mut(), 0, extent.unit)
        })
    }

    /// Adds `size` bytes from `base` to a dynamic window.
    ///
    /// # Safety
    /// They stay valid, for peers to read and write, until they are detached or the window is freed.
    pub unsafe fn attach(&self, base: *mut u8, size: usize) -> Result<()> {
        ensure!(!base.is_null() || size == 0, RmaAttach, "cannot attach {size} bytes at address 0");
        let is_on_device =
            isize::try_from(size).is_ok() && memory::is_on_device(Buffer::bytes(base, size));
        let (start, (mut editor, mut engine)) = (base.expose_provenance(), self.edit_regions()?);
        let regions = self.regions(&mut engine);
        let detached = regions.attach(start, size)?;
        regions.note_device(is_on_device);
        drop(engine);
        let withdrawals = Vec::from_iter(detached.into_iter().filter_map(|it| editor.withdraw(it)));
        let exposure = match self.runtime().shareable(base, size) {
            _ if is_on_device => Exposure::Closed,
            Some((block, share)) => Exposure::Shared(block, share),
            None => Exposure::Private,
        };
        // SAFETY: as the caller promises, and a detach waits for the withdrawal.
        let published =
            (size > 0).then(|| unsafe { editor.publish(start..start + size, exposure) });
        if let Some(Err(cause)) = published {
            tracing::debug!(%cause, "neighbours will send messages to a region");
        }
        drop(editor);
        withdrawals.into_iter().try_for_each(|mut it| self.yield_until(|| it.has_ended()))
    }

    /// Removes what was attached at `base`. No operation touches it once this returns.
    pub fn detach(&self, base: *mut u8) -> Result<()> {
        let (mut editor, mut engine) = self.edit_regions()?;
        let regions = self.regions(&mut engine);
        let (had_bytes, mut users) = (regions.detach(base.addr())?, regions.users());
        let recall = engine.recall_lease(self.targets.id(), base.addr());
        drop(engine);
        let withdrawal = had_bytes.then(|| editor.withdraw(base.addr())).flatten();
        drop(editor);
        withdrawal.into_iter().try_for_each(|mut it| self.yield_until(|| it.has_ended()))?;
        if let Some(recall) = recall {
            let what = self.targets.describe("detach", || format!("the end of RDMA on {base:p}"));
            self.runtime().wait(&what, &recall)?;
        }
        self.yield_until(|| users.have_ended())
    }

    /// Waits for a copy or a registration that another thread or a neighbour is making just now.
    fn yield_until(&self, mut has_ended: impl FnMut() -> bool) -> Result<()> {
        while !has_ended() {
            self.runtime().node().health()?;
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Locks both lists of the regions: the neighbours' and the engine's.
    fn edit_regions(&self) -> Result<(Editor<'_>, Locked<'_>)> {
        self.runtime().await_deferred_lock()?;
        let editor = self.targets.publisher().map(Publisher::edit);
        let engine = self.targets.engine()?;
        let editor = editor.ok_or_else(|| {
            error!(RmaFlavor, "only a dynamic window can attach and detach memory")
        })?;
        Ok((editor, engine))
    }

    fn regions<'a>(&self, engine: &'a mut Locked<'_>) -> &'a mut Regions {
        engine.server().regions(self.targets.id()).expect("the window is dynamic, and not freed")
    }

    /// Declares that this rank will soon use `target`, or has finished with it. It needs no epoch,
    /// but only inside one does a migrating window fetch the pages, which counts as a get.
    pub fn declare(&self, target: Target<'_>, need: Need) -> Result<()> {
        let place = self.declare_to_pager(target, need)?;
        let migration =
            self.migration.as_ref().filter(|_| self.targets.local(target.rank).is_none());
        migration
            .map_or(Ok(()), |migration| migration.declare(self.issuer(), target.rank, place, need))
    }

    /// The half of [`declare`](Self::declare) that has nothing to do with epochs.
    pub(crate) fn declare_to_pager<'a>(&self, target: Target<'a>, need: Need) -> Result<Place<'a>> {
        declare::to_pager(&self.targets, &self.backing, target, need)
    }

    /// Reads the file at `path`, from `offset`, into `target`, as far as the file goes. As with a
    /// put, the bytes are complete at the target after the next flush or the end of the epoch.
    pub fn read_file(&self, path: &Path, offset: u64, target: Target<'_>) -> Result<FileTransfer> {
        files::transfer(self, Direction::Read, path, offset, target)
    }

    /// Writes `target` to the file at `path`, from `offset`, and makes it durable. A missing file
    /// is created, and the rest of an existing one is kept.
    pub fn write_file(&self, path: &Path, offset: u64, target: Target<'_>) -> Result<FileTransfer> {
        files::transfer(self, Direction::Write, path, offset, target)
    }

    /// Returns once this rank's part is durable, with every operation that is complete there. It
    /// does nothing unless the part is a file.
    pub fn persist(&self) -> Result<()> {
        self.runtime().await_deferred_lock()?;
        self.backing.file.as_ref().map_or(Ok(()), |file| file.persist())
    }

    /// Fails if an epoch is open, so that the window cannot be freed.
    pub fn check_no_epoch(&self) -> Result<()> {
        self.epochs.state().check_closed("free")
    }

    /// Waits until no target has anything of this rank's left to apply. It comes before the
    /// barrier that lets the ranks [release](Self::release) the window.
    pub fn quiesce(&self) -> Result<()> {
        self.check_no_epoch()?;
        // A peer may name this file for its next window as soon as its own free returns.
        self.backing.file.iter().for_each(|file| file.unlock());
        self.backing.imports.close();
        let mut engine = self.targets.engine()?;
        engine.prepare_to_withdraw(self.targets.id());
        let dirty = engine.dirty_targets(self.targets.id(), Completeness::Remote);
        self.targets.flush(engine, "free", &dirty, Completeness::Remote)
    }

    /// Frees the window. Collective. Memory that Farside allocated lasts until this is dropped.
    pub fn free(&self) -> Result<()> {
        self.runtime().profile().into_iter().for_each(|profile| profile.note_object(self.object()));
        self.quiesce()?;
        let comm = self.comm();
        comm.by_messages("free of a window", async |tiers| tiers.barrier().await)?;
        // SAFETY: every rank has ended its epochs and quiesced.
        unsafe { self.release() };
        self.persist()
    }

    /// The local half of [`free`](Self::free).
    ///
    /// # Safety
    /// No operation on the window is in progress, from any rank.
    pub unsafe fn release(&self) {
        let mut state = self.epochs.state();
        state.free();
        self.close_all(&mut state, drop);
        drop(state);
        let Ok(mut engine) = self.targets.engine() else { return };
        self.targets.set_freed();
        engine.withdraw(self.targets.id());
        if let Some(registration) = lock(&self.backing.registration).take() {
            // If the engine has failed, its rails have closed.
            let _ = engine.with_nics(|nics| nics.release(registration));
        }
    }

    #[inline(always)]
    fn runtime(&self) -> &Runtime {
        self.targets.runtime()
    }

    #[inline(always)]
    fn issuer(&self) -> Issuer<'_> {
        Issuer { targets: &self.targets, epochs: &self.epochs }
    }

    #[inline]
    fn part(&self) -> &Part {
        self.targets.all_local()[self.targets.me()].part()
    }

    /// Comes before each synchronisation that lets peers reach this rank's part.
    #[inline(always)]
    fn publish_part(&self) {
        if farside_fabric::device::in_use() && self.is_on_device() {
            device::publish(self.base(), self.size());
        }
    }

    /// Stops letting operations through to `rank`. Returns it if it was open and is not mapped.
    #[inline(always)]
    fn close(&self, rank: u32) -> Option<TargetId> {
        self.migration.iter().for_each(|migration| migration.forget(rank));
        self.targets.close(rank)
    }

    /// Closes the targets of a fence, start or lock_all epoch, and tells `closed` of the unmapped ones.
    #[inline]
    fn close_all(&self, state: &mut EpochState, closed: impl FnMut(TargetId)) {
        state.take_opened().filter_map(|rank| self.close(rank)).for_each(closed);
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if !self.targets.is_freed() {
            self.backing.leak();
        }
    }
}
