//! Makes and frees windows. Either every rank gets a window, or every rank gets the same error.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use bytemuck::{Pod, Zeroable};
use farside_datatype::Op;
use farside_fabric::shm::{Contents, Heap, Mailbox, Process, Share};
use spin::mutex::SpinMutex;

use super::device::{self, Imports, Offer};
use super::hints::Options;
use super::migrate::Migration;
use super::shortcut::INLINE;
use super::{CLOSED, Flavor, Hints, Near, Window};
use crate::comm::Comm;
use crate::engine::{Exposure, MappedTally, Meter, Neighbour, parent_of};
use crate::error::{ensure, error};
use crate::memory::{Allocation, Wish};
use crate::part::{Control, Part};
use crate::plan::Route;
use crate::storage::{Backing, Pager};
use crate::{Error, ErrorClass, Result, trace};

/// The classes that making a window can fail with, so that they can be told to other ranks.
const CLASSES: [ErrorClass; 10] = {
    use ErrorClass::*;
    [Other, NoMemory, NoSpace, Io, Size, Displacement, Base, InfoValue, RmaShared, Unsupported]
};

/// A `first` with which the fast path finds no target.
const NO_FAST_PATH: u32 = 1 << 31;

/// What a rank tells its neighbours about its part.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Card {
    /// Empty if the rank has failed.
    control: Share,
    /// Empty if the memory cannot be mapped.
    memory: Share,
    address: usize,
    size: usize,
    unit: usize,
    counters: usize,
    is_file: usize,
    device: Offer,
}

/// What a rank asks of a shared window.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SharedPart {
    size: usize,
    spread: usize,
    align: usize,
}

/// This rank's part, before the neighbours are known.
struct Draft {
    card: Card,
    base: *mut u8,
    control: *mut u8,
    options: Options,
    file: Option<Arc<Backing>>,
    storage: Vec<Box<dyn Any + Send + Sync>>,
}

impl Draft {
    /// A part with a control block, and no memory yet.
    fn new(comm: &Comm, size: usize, unit: usize, hints: &Hints) -> Result<Self> {
        ensure!(isize::try_from(size).is_ok(), Size, "a window cannot have {size} bytes");
        ensure!(
            unit > 0 && unit <= isize::MAX as usize,
            Displacement,
            "the displacement unit cannot be {unit}"
        );
        let options = Options::parse(hints)?;
        let control_size = Control::size(options.counters, comm.neighbours().len() as u32);
        let block = comm.runtime().node().heap.zeroed(control_size)?;
        let counters = options.counters as usize;
        let card = Card { control: block.share(), size, unit, counters, ..Card::default() };
        let (base, control) = (std::ptr::null_mut(), block.base());
        Ok(Self { card, base, control, options, file: None, storage: vec![Box::new(block)] })
    }

    fn with_memory(mut self, base: *mut u8, share: Share, keeper: impl Any + Send + Sync) -> Self {
        (self.base, self.card.address, self.card.memory) = (base, base.addr(), share);
        self.card.device = Offer::new(base, self.card.size);
        self.storage.push(Box::new(keeper));
        self
    }

    fn with_allocation(mut self, heap: &Arc<Heap>) -> Result<Self> {
        let (size, align) = (self.card.size, self.options.memory.align);
        if let Some(path) = &self.options.file {
            let file = Arc::new(Backing::open(path.as_ref(), size, align)?);
            (self.file, self.card.is_file) = (Some(Arc::clone(&file)), 1);
            let (base, share) = file.memory();
            return Ok(self.with_memory(base, share, file));
        }
        if let Some(wish) = &self.options.memory.from_driver {
            let memory = wish.allocate(size, align)?;
            return Ok(self.with_memory(memory.base(), Share::default(), memory));
        }
        let block = heap.allocate(size, align, Contents::Zeros)?;
        Ok(self.with_memory(block.base(), block.share(), block))
    }
}

impl Window {
    /// Makes a window over `size` new, zeroed bytes, which are aligned to 64 or as `hints` ask.
    /// Collective.
    pub fn allocate(comm: &Comm, size: usize, unit: usize, hints: &Hints) -> Result<Self> {
        let comm = own_comm(comm)?;
        let draft = Draft::new(&comm, size, unit, hints)
            .and_then(|draft| draft.with_allocation(&comm.runtime().node().program_heap));
        Self::assemble(comm, Flavor::Allocate, draft)
    }

    /// As [`allocate`](Self::allocate), on one host, with each part right after the one before.
    pub fn allocate_shared(comm: &Comm, size: usize, unit: usize, hints: &Hints) -> Result<Self> {
        let comm = own_comm(comm)?;
        let (here, all) = (comm.neighbours().len(), comm.size());
        ensure!(
            here == all as usize,
            RmaShared,
            "a shared window needs all its ranks on one host, but only {here} of {all} are on {}",
            comm.runtime().host()
        );
        let draft = Draft::new(&comm, size, unit, hints).and_then(|draft| {
            let on_host = draft.options.memory.from_driver.is_none();
            ensure!(on_host, InfoValue, "farside_memory cannot be used for a shared window");
            Ok(draft)
        });
        let options = draft.as_ref().map(|draft| &draft.options);
        let (spread, align) = options.map_or((0, 1), |it| (it.spread.into(), it.memory.align));
        let (node, parts) =
            (comm.runtime().node(), comm.allgather_neighbours(SharedPart { size, spread, align })?);
        if parts.iter().all(|part| part.spread == 1) {
            let draft = draft.and_then(|draft| draft.with_allocation(&node.heap));
            return Self::assemble(comm, Flavor::Shared, draft);
        }

        let sum =
            |parts: &[SharedPart]| parts.iter().fold(0, |sum, part| part.size.saturating_add(sum));
        let offset = sum(&parts[..comm.rank() as usize]);
        let align = parts.iter().fold(align, |most, part| most.max(part.align));
        let allocate = || node.heap.allocate(sum(&parts), align, Contents::Zeros);
        let whole = (comm.rank() == 0).then(allocate).transpose();
        let mut share =
            [whole.as_ref().ok().and_then(Option::as_ref).map(|b| b.share()).unwrap_or_default()];
        comm.broadcast_pod(&mut share, 0)?;
        let draft = draft.and_then(|mut draft| {
            draft.options.spread = false;
            draft.storage.push(Box::new(whole?));
            ensure!(share[0].is_some(), NoMemory, "rank 0 could not allocate the shared memory");
            // Every part is reached through one mapping, so that they follow each other here too.
            let share = share[0].advanced(offset);
            let view = node.mappings.view(mailbox_of(&comm, 0)?.owner(), share)?;
            Ok(draft.with_memory(view.base(), share, view))
        });
        Self::assemble(comm, Flavor::Shared, draft)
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
        let comm = own_comm(comm)?;
        let draft = Draft::new(&comm, size, unit, hints).and_then(|draft| {
            ensure!(!base.is_null() || size == 0, Base, "cannot expose {size} bytes at address 0");
            let (block, share) = comm.runtime().shareable(base, size).unzip();
            Ok(draft.with_memory(
                base,
                share.unwrap_or_default(),
                (block, Allocation::lent_at(base)),
            ))
        });
        Self::assemble(comm, Flavor::Create, draft)
    }

    /// Makes a window to which memory is attached later. Collective.
    pub fn create_dynamic(comm: &Comm, hints: &Hints) -> Result<Self> {
        let comm = own_comm(comm)?;
        let draft = Draft::new(&comm, 0, 1, hints);
        Self::assemble(comm, Flavor::Dynamic, draft)
    }

    fn assemble(comm: Comm, flavor: Flavor, draft: Result<Draft>) -> Result<Self> {
        let _span = tracing::trace_span!("create window", ?flavor).entered();
        let mine = draft.as_ref().map(|draft| draft.card).unwrap_or_default();
        let cards = comm.allgather_neighbours(mine)?;
        // If a neighbour has failed, its error is the one to report.
        let complete = cards.iter().all(|card| card.control.is_some());
        let window = draft.and_then(|draft| {
            complete.then(|| Self::join(&comm, flavor, draft, &cards)).transpose()
        });

        // The largest of each value and of its complement tell whether all ranks agree on it.
        let failure = if window.is_err() { u64::from(comm.size() - comm.rank()) } else { 0 };
        let [size, unit, counters] =
            [mine.size, mine.unit, mine.counters].map(|value| value as u64);
        let network = window.as_ref().ok().and_then(Option::as_ref).and_then(Self::atomic_network);
        let (network, not_network) = network.map_or((u64::MAX, u64::MAX), |id| (id, !id));
        let mut votes = [
            failure,
            size,
            !size,
            unit,
            !unit,
            counters,
            !counters,
            u64::from(mine.is_file != 0 || mine.device.is_some()),
            network,
            not_network,
            u64::from(matches!(&window, Ok(Some(window)) if window.by_messages)),
        ];
        comm.allreduce_pod(&mut votes, Op::Max)?;
        let agreed = |index: usize| votes[index] == !votes[index + 1];

        let error = match window {
            Ok(Some(mut window)) if votes[0] == 0 && agreed(5) => {
                window.uniform = (agreed(1) && agreed(3)).then_some((mine.size, mine.unit));
                window.paged = votes[7] != 0;
                window.by_messages = votes[10] != 0;
                window.file.iter().for_each(|file| file.keep());
                window.options.nic_atomics = agreed(8) && !window.paged;
                if window.options.nic_atomics {
                    window.first = NO_FAST_PATH;
                }
                window.batches = !(window.options.nic_atomics
                    || window.all_mapped
                    || flavor == Flavor::Dynamic
                    || trace::is_on())
                    && window.migration.is_none()
                    && window.options.threshold.is_none();
                return Ok(window);
            }
            Ok(window) => {
                // SAFETY: no rank gets this window, so no operation ever reaches it.
                window.inspect(|window| unsafe { window.release() });
                None
            }
            Err(error) => Some(error),
        };
        ensure!(votes[0] != 0, InfoValue, "farside_notify_counters must be the same on all ranks");
        Err(shared_error(&comm, comm.size() - votes[0] as u32, error)?)
    }

    /// The network over which this rank wants, and can have, NIC atomics.
    fn atomic_network(&self) -> Option<u64> {
        let spans_hosts = self.near.len() < self.comm.size() as usize;
        let fits = self.flavor == Flavor::Allocate && spans_hosts && self.migration.is_none();
        self.runtime().core().atomic_network().filter(|_| self.options.nic_atomics && fits)
    }

    /// Maps the neighbours' parts and starts to serve this one.
    fn join(comm: &Comm, flavor: Flavor, draft: Draft, cards: &[Card]) -> Result<Self> {
        let Draft { base, control, mut options, file, mut storage, .. } = draft;
        ensure!(
            options.file.is_some() == file.is_some(),
            InfoValue,
            "farside_file needs an allocated window, or a shared one with alloc_shared_noncontig"
        );
        let (runtime, node, ranks) = (comm.runtime(), comm.runtime().node(), comm.neighbours());
        let mut map = |owner: &Process, share: Share| -> Result<*mut u8> {
            let view = node.mappings.view(owner, share)?;
            let base = view.base();
            storage.push(Box::new(view));
            Ok(base)
        };
        let tally =
            Arc::new(MappedTally::new(ranks.iter().map(|&r| comm.group().member(r)).collect()));
        // All parts of a contiguous shared window are the first rank's memory.
        let whole = (flavor == Flavor::Shared && !options.spread).then(|| mailbox_of(comm, 0));
        let whole = whole.transpose()?.map(|first| first.owner());
        let imports = Imports::default();
        let mut near = Vec::with_capacity(cards.len());
        for (&rank, card) in ranks.iter().zip(cards) {
            let mailbox = mailbox_of(comm, rank)?;
            let owner = mailbox.owner();
            let (base, control, mapped) = match (rank == comm.rank(), card.memory.is_some()) {
                (true, _) => (base, control, true),
                (false, true) => {
                    (map(whole.unwrap_or(owner), card.memory)?, map(owner, card.control)?, true)
                }
                (false, false) => {
                    let empty = card.size == 0 && flavor != Flavor::Dynamic;
                    let opened = imports.open(owner, &card.device, card.address, base);
                    (
                        opened.unwrap_or_default(),
                        map(owner, card.control)?,
                        empty || opened.is_some(),
                    )
                }
            };
            // SAFETY: its rank allocated the block for these numbers, and `storage` keeps it mapped.
            let control =
                unsafe { Control::new(control, card.counters as u32, cards.len() as u32) };
            near.push(Near {
                open_for: AtomicU32::new(CLOSED),
                rank,
                part: Part { base, size: card.size, unit: card.unit, control },
                units: card.size / card.unit,
                roomy: card.size.checked_sub(INLINE).map_or(0, |last| last / card.unit + 1),
                mapped,
                is_file: card.is_file != 0,
                address: card.address,
                refused: AtomicBool::new(card.device.is_some() || mailbox.pid().is_none()),
                meter: Meter::new(&tally, near.len()),
                posts_used: AtomicU32::new(0),
                mailbox: Arc::clone(mailbox),
            });
        }

        let me = ranks.binary_search(&comm.rank()).expect("a rank is its own neighbour");
        let remote = ranks.len() < comm.size() as usize;
        let neighbour = |near: &Near| Neighbour {
            control: near.part.control,
            mailbox: Arc::clone(&near.mailbox),
        };
        let exposure = Exposure {
            id: comm.context(),
            part: near[me].part,
            neighbours: near.iter().map(neighbour).collect(),
            leader: comm.group().member(ranks[0]),
            parent: parent_of(ranks[0]).map(|rank| comm.group().member(rank)),
            tally: Arc::clone(&tally),
            pager: file.clone().map(|file| file as Arc<dyn Pager>).or_else(|| {
                device::pager(base, cards[me].size, flavor == Flavor::Allocate && !options.migrate)
            }),
        };
        // A page of a dynamic window may reach beyond what is attached.
        options.migrate &= flavor != Flavor::Dynamic;
        let slots = (options.migrate && remote).then(|| node.heap.zeroed(options.cache_size));
        let migration =
            slots.transpose()?.map(|slots| Arc::new(Migration::new(slots, options.cache_size)));
        storage.extend(migration.clone().map(|migration| Box::new(migration) as _));
        let mut core = runtime.core();
        // SAFETY: the storage is kept until the window is released, or else for ever.
        let key = unsafe { core.expose(exposure, flavor == Flavor::Dynamic, remote)? };
        options.threshold = options.threshold.or(node.settings.density_threshold);
        Ok(Self {
            // While tracing, every operation must get its span.
            first: if trace::is_on() { NO_FAST_PATH } else { ranks[0] },
            all_mapped: !remote && near.iter().all(|near| near.mapped),
            near: near.into(),
            tally,
            passive: AtomicBool::new(false),
            epochs: SpinMutex::default(),
            me,
            batches: false,
            uniform: None,
            stored_to: AtomicBool::new(flavor == Flavor::Shared),
            emulated: matches!(core.net_route(false), Route::Net { emulated: true, .. }),
            paged: false,
            by_messages: flavor == Flavor::Dynamic || core.needs_messages(key),
            file,
            migration,
            imports,
            on_device: cards[me].device.is_some()
                || (flavor == Flavor::Allocate
                    && cards[me].size > 0
                    && options.memory.from_driver.as_ref().is_some_and(Wish::is_on_device)),
            on_host: options.asserts_host() && !cards.iter().any(|card| card.device.is_some()),
            flavor,
            options,
            comm: comm.clone(),
            key,
            freed: AtomicBool::new(false),
            storage,
        })
    }

    /// Fails if an epoch is open, so that the window cannot be freed.
    pub fn check_no_epoch(&self) -> Result<()> {
        self.epochs.lock().check_closed("free")
    }

    /// Waits until no target has anything of this rank's left to apply. It comes before the
    /// barrier that lets the ranks [release](Self::release) the window.
    pub fn quiesce(&self) -> Result<()> {
        self.check_no_epoch()?;
        // A peer may name this file for its next window as soon as its own free returns.
        self.file.iter().for_each(|file| file.unlock());
        self.imports.close();
        self.live_core()?.settle_window(self.key);
        self.flush_dirty("free", true)
    }

    /// Frees the window. Collective. Memory that Farside allocated lasts until this is dropped.
    pub fn free(&self) -> Result<()> {
        self.quiesce()?;
        self.comm.block_on("free of a window", self.comm.team().barrier())?;
        // SAFETY: every rank has ended its epochs and quiesced.
        unsafe { self.release() };
        self.persist()
    }

    /// The local half of [`free`](Self::free).
    ///
    /// # Safety
    /// No operation on the window is in progress, from any rank.
    pub unsafe fn release(&self) {
        let mut epochs = self.epochs.lock();
        epochs.free();
        self.close_all(&mut epochs, drop);
        if let Ok(mut core) = self.live_core() {
            self.freed.store(true, Relaxed);
            core.withdraw(self.key);
        }
    }
}

/// The mailbox of `rank`, which is on this host.
fn mailbox_of(comm: &Comm, rank: u32) -> Result<&Arc<Mailbox>> {
    let node = comm.runtime().node();
    node.mailbox(node.seat_of(comm.group().member(rank)).expect("it is on this host"))
}

fn own_comm(comm: &Comm) -> Result<Comm> {
    comm.ensure_intra("making a window")?;
    comm.dup()
}

/// Gives every rank the error of rank `culprit`. Collective.
fn shared_error(comm: &Comm, culprit: u32, error: Option<Error>) -> Result<Error> {
    let mut bytes = [0; 512];
    if let Some(error) = error {
        let text = error.to_string();
        let len = text.len().min(bytes.len() - 1);
        bytes[0] = CLASSES.iter().position(|&class| class == error.class()).unwrap_or(0) as u8;
        bytes[1..=len].copy_from_slice(&text.as_bytes()[..len]);
    }
    comm.broadcast_pod(&mut bytes, culprit)?;
    let class =
        CLASSES.get(usize::from(bytes[0])).ok_or_else(|| error!(Internal, "no such class"))?;
    let text = String::from_utf8_lossy(&bytes[1..]);
    let text = text.trim_end_matches('\0');
    Ok(Error::new(*class, format!("rank {culprit} cannot make its part of the window: {text}")))
}
