//! Makes windows. Either every rank gets a window, or every rank gets the same error.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use farside_datatype::{Buffer, Op};
use farside_fabric::shm::directory::{Directory, Publisher};
use farside_fabric::shm::{Contents, Heap, Mailbox, Process, Share};

use super::backing::Backing;
use super::device::{self, Offer};
use super::epochs::Epochs;
use super::hints::Options;
use super::migrate::Migration;
use super::targets::{Targets, Terms};
use super::{Flavor, Hints, Window};
use crate::comm::Comm;
use crate::error::{ensure, error};
use crate::memory::{self, DriverRequest, HostBlock, Residence};
use crate::mutex::lock;
use crate::part::{Control, Extent, Part};
use crate::path::{LocalTarget, Placement};
use crate::plan::BATCHED;
use crate::protocol::{Declare, Descriptor, Exposure, Neighbour, parent_of};
use crate::storage::{MappedFile, Pager};
use crate::{Error, ErrorClass, Result};

/// The classes that making a window can fail with, so that they can be told to other ranks.
const CLASSES: [ErrorClass; 10] = {
    use ErrorClass::*;
    [Other, NoMemory, NoSpace, Io, Size, Displacement, Base, InfoValue, RmaShared, Unsupported]
};

/// What a rank tells its neighbours about its part.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Card {
    /// Empty if the rank has failed.
    control: Share,
    /// Empty if the memory cannot be mapped. On a dynamic window, that of the directory.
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

/// A number, from whose largest value and that of its complement the ranks see if they agree on it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Vote([u64; 2]);

impl Vote {
    const VETO: Self = Self([u64::MAX; 2]);

    fn new(value: u64) -> Self {
        Self([value, !value])
    }

    fn is_unanimous(self) -> bool {
        self.0[0] == !self.0[1]
    }
}

/// What each rank says about its part. All learn the largest value of every field.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ballot {
    /// How far a rank that has failed is from the end of the communicator, or 0.
    failure: u64,
    size: Vote,
    unit: Vote,
    counters: Vote,
    atomic_network: Vote,
    is_paged: u64,
    needs_messages: u64,
}

/// This rank's part, before the neighbours are known.
pub struct Draft {
    card: Card,
    base: *mut u8,
    control: *mut u8,
    options: Options,
    backing: Backing,
    publisher: Option<Arc<Publisher>>,
}

impl Draft {
    /// A part with a control block, and no memory yet.
    pub fn new(comm: &Comm, size: usize, unit: usize, hints: &Hints) -> Result<Self> {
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
        let (base, control, mut backing) = (std::ptr::null_mut(), block.base(), Backing::default());
        backing.keep(block);
        Ok(Self { card, base, control, options, backing, publisher: None })
    }

    /// A part of a dynamic window, with an empty directory.
    pub fn dynamic(comm: &Comm, hints: &Hints) -> Result<Self> {
        let mut draft = Self::new(comm, 0, 1, hints)?;
        let publisher =
            Arc::new(Publisher::new(&comm.runtime().node().heap, comm.neighbours().len())?);
        draft.backing.keep(Arc::clone(&publisher));
        (draft.card.memory, draft.publisher) = (publisher.share(), Some(publisher));
        Ok(draft)
    }

    /// # Safety
    /// The part's bytes from `base` are valid until the window is freed, at least while `keeper` lives.
    pub unsafe fn over(
        mut self,
        base: *mut u8,
        share: Share,
        keeper: impl Any + Send + Sync,
    ) -> Self {
        (self.base, self.card.address, self.card.memory) = (base, base.expose_provenance(), share);
        self.card.device = Offer::new(base, self.card.size);
        self.backing.keep(keeper);
        self
    }

    pub fn allocate(mut self, heap: &Arc<Heap>) -> Result<Self> {
        let (size, align) = (self.card.size, self.options.memory.align);
        // SAFETY: each keeper owns so many bytes.
        unsafe {
            if let Some(path) = &self.options.file {
                let file = Arc::new(MappedFile::open(path.as_ref(), size, align)?);
                (self.backing.file, self.card.is_file) = (Some(Arc::clone(&file)), 1);
                let (base, share) = file.memory();
                return Ok(self.over(base, share, file));
            }
            if let Some(request) = &self.options.memory.from_driver {
                let memory = request.allocate(size, align)?;
                return Ok(self.over(memory.base(), Share::default(), memory));
            }
            let block = heap.allocate(size, align, Contents::Zeros)?;
            Ok(self.over(block.base(), block.share(), block))
        }
    }

    /// A part of a shared window. Collective. The inner error is this rank's alone.
    pub fn shared(comm: &Comm, size: usize, unit: usize, hints: &Hints) -> Result<Result<Self>> {
        let (here, all) = (comm.neighbours().len(), comm.size());
        ensure!(
            here == all as usize,
            RmaShared,
            "a shared window needs all its ranks on one host, but only {here} of {all} are on {}",
            comm.runtime().host()
        );
        let draft = Draft::new(comm, size, unit, hints).and_then(|draft| {
            let on_host = draft.options.memory.from_driver.is_none();
            ensure!(on_host, InfoValue, "farside_memory cannot be used for a shared window");
            Ok(draft)
        });
        let options = draft.as_ref().map(|draft| &draft.options);
        let (spread, align) = options.map_or((0, 1), |it| (it.spread.into(), it.memory.align));
        let (node, parts) =
            (comm.runtime().node(), comm.allgather_neighbours(SharedPart { size, spread, align })?);
        if parts.iter().all(|part| part.spread == 1) {
            return Ok(draft.and_then(|draft| draft.allocate(&node.heap)));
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
        Ok(draft.and_then(|mut draft| {
            draft.options.spread = false;
            draft.backing.keep(whole?);
            ensure!(share[0].is_some(), NoMemory, "rank 0 could not allocate the shared memory");
            // Every part is reached through one mapping, so that they follow each other here too.
            let share = share[0].advanced(offset);
            let view = node.mappings.view(mailbox_of(comm, 0)?.owner(), share)?;
            // SAFETY: rank 0 has allocated this part's bytes there, and the view keeps them mapped.
            Ok(unsafe { draft.over(view.base(), share, view) })
        }))
    }

    /// Maps the parts that the neighbours' `cards` describe.
    fn place(&mut self, comm: &Comm, flavor: Flavor, cards: &[Card]) -> Result<Vec<Placement>> {
        let Self { base: own, control: own_control, ref options, ref mut backing, .. } = *self;
        // All parts of a contiguous shared window are the first rank's memory.
        let whole = (flavor == Flavor::Shared && !options.spread)
            .then(|| mailbox_of(comm, 0))
            .transpose()?;
        let place = |(&rank, card): (&u32, &Card)| {
            let (mailbox, is_own) = (mailbox_of(comm, rank)?, rank == comm.rank());
            let mut map = |owner: &Process, share| -> Result<*mut u8> {
                let view = comm.runtime().node().mappings.view(owner, share)?;
                let base = view.base();
                backing.keep(view);
                Ok(base)
            };
            let control = if is_own { own_control } else { map(mailbox.owner(), card.control)? };
            let base = match card.memory.is_some() {
                _ if is_own => Some(own),
                _ if flavor == Flavor::Dynamic => None,
                true => Some(map(whole.unwrap_or(mailbox).owner(), card.memory)?),
                false if card.size == 0 => Some(std::ptr::null_mut()),
                false => backing.imports.open(mailbox.owner(), &card.device, card.address, own),
            };
            let is_on_device = card.device.is_some()
                || (is_own
                    && (backing.is_on_device
                        || memory::is_on_device(Buffer::bytes(own, card.size))));
            let residence = if is_on_device { Residence::Any } else { Residence::Host };
            // SAFETY: its rank has made the block for these numbers, and the backing keeps all mapped.
            // Only a mapped part has operations applied to it.
            let part = unsafe {
                let control = Control::new(control, card.counters as u32, cards.len() as u32);
                Part::new(
                    base.unwrap_or_default(),
                    Extent { size: card.size, unit: card.unit },
                    control,
                    residence,
                )
            };
            Ok(Placement {
                part,
                is_mapped: base.is_some(),
                is_in_reach: !card.device.is_some() && mailbox.pid().is_some(),
                address: card.address,
                is_file: card.is_file != 0,
                mailbox: Arc::clone(mailbox),
            })
        };
        comm.neighbours().iter().zip(cards).map(place).collect()
    }

    /// Maps the directories that the `cards` of a dynamic window describe.
    fn directories(
        &self,
        comm: &Comm,
        cards: &[Card],
    ) -> Result<Option<(Arc<Publisher>, Vec<Directory>)>> {
        let Some(publisher) = &self.publisher else { return Ok(None) };
        let open = |(&rank, card): (&u32, &Card)| {
            if rank == comm.rank() {
                return Ok(Directory::own(publisher));
            }
            let (mappings, owner) =
                (&comm.runtime().node().mappings, mailbox_of(comm, rank)?.owner());
            // SAFETY: its rank has made it for these neighbours, and keeps it until the window is freed.
            Ok(unsafe { Directory::open(mappings, *owner, card.memory, cards.len()) }?)
        };
        let directories = comm.neighbours().iter().zip(cards).map(open).collect::<Result<_>>()?;
        Ok(Some((Arc::clone(publisher), directories)))
    }

    /// Maps the neighbours' parts and starts to serve this one.
    fn join(mut self, comm: &Comm, flavor: Flavor, cards: &[Card]) -> Result<Window> {
        ensure!(
            self.options.file.is_some() == self.backing.file.is_some(),
            InfoValue,
            "farside_file needs an allocated window, or a shared one with alloc_shared_noncontig"
        );
        let is_from_gpu =
            self.options.memory.from_driver.as_ref().is_some_and(DriverRequest::is_on_device);
        self.backing.is_on_device = self.card.device.is_some()
            || (flavor == Flavor::Allocate && self.card.size > 0 && is_from_gpu);
        let placements = self.place(comm, flavor, cards)?;
        let targets = Targets::new(comm.clone(), placements, self.directories(comm, cards)?);
        let Self { card, base, mut options, mut backing, .. } = self;
        let (node, tally) = (comm.runtime().node(), Arc::clone(targets.tally()));
        let file = backing.file.clone().map(|file| file as Arc<dyn Pager>);
        let pager = file.or_else(|| {
            device::pager(base, card.size, flavor == Flavor::Allocate && !options.migrate)
        });
        backing.declare = pager.map(|pager| {
            Arc::new(move |bytes, need| {
                tally.moved.bytes_prefetched.add(pager.declare(bytes, need))
            }) as Declare
        });

        // A page of a dynamic window may reach beyond what is attached.
        options.migrate &= flavor != Flavor::Dynamic;
        options.threshold = options.threshold.or(node.settings.density_threshold);
        let mut migration = None;
        if options.migrate && targets.span_hosts() {
            let slots = node.heap.zeroed(options.cache_size)?;
            // SAFETY: the backing keeps the slots until the window is freed, or else for ever.
            let block =
                unsafe { HostBlock::new(slots.base(), options.cache_size, Residence::Host) };
            migration = block.map(|block| Box::new(Migration::new(block)));
            backing.keep(slots);
        }
        expose(&targets, &backing, flavor)?;
        let serves_neighbours = cards.len() > 1
            && (flavor == Flavor::Dynamic || (!card.memory.is_some() && card.size > 0));
        Ok(Window {
            targets,
            epochs: Epochs::new(serves_neighbours),
            backing,
            migration,
            residence: if options.asserts_host() { Residence::Host } else { Residence::Any },
            most_small: 0,
            injects: false,
            stored_to: (flavor == Flavor::Shared).into(),
            flavor,
            options,
        })
    }
}

/// Has the engine serve this rank's part, which is registered if other hosts may use RDMA on it.
fn expose(targets: &Targets, backing: &Backing, flavor: Flavor) -> Result<()> {
    let (comm, part, mut engine) =
        (targets.comm(), *targets.all_local()[targets.me()].part(), targets.engine()?);
    let (extent, mut registration) = (part.extent(), None);
    if targets.span_hosts() && extent.size > 0 {
        // SAFETY: the backing is kept until the window is released, or else for ever.
        registration =
            engine.with_nics(|nics| unsafe { nics.expose(&part, backing.declare.is_some()) })??;
    }
    let keys = registration.as_ref().map(|it| it.keys().into()).unwrap_or_default();
    *lock(&backing.registration) = registration;
    let neighbour = |local: &LocalTarget| Neighbour {
        control: *local.part().control(),
        mailbox: Arc::clone(&local.placement().mailbox),
    };
    let leader = comm.neighbours()[0];
    let exposure = Exposure {
        part,
        is_dynamic: flavor == Flavor::Dynamic,
        descriptor: Descriptor { extent, keys },
        neighbours: targets.all_local().iter().map(neighbour).collect(),
        leader: comm.group().member(leader),
        parent: parent_of(leader).map(|rank| comm.group().member(rank)),
        declare: backing.declare.clone(),
    };
    engine.expose(targets.id(), exposure, Arc::clone(targets.tally()));
    Ok(())
}

/// Makes a window, which has a duplicate of `comm`, from the part that `draft` makes. Collective.
pub fn assemble(
    comm: &Comm,
    flavor: Flavor,
    draft: impl FnOnce(&Comm) -> Result<Result<Draft>>,
) -> Result<Window> {
    comm.ensure_intra("making a window")?;
    let own = comm.dup_quickly()?;
    let draft = draft(comm)?;
    let mine = draft.as_ref().map(|draft| draft.card).unwrap_or_default();
    let cards = comm.allgather_neighbours(mine)?;
    // If a neighbour has failed, its error is the one to report.
    let is_complete = cards.iter().all(|card| card.control.is_some());
    let window =
        draft.and_then(|draft| is_complete.then(|| draft.join(&own, flavor, &cards)).transpose());

    let made = window.as_ref().ok().and_then(Option::as_ref);
    let [size, unit, counters] =
        [mine.size, mine.unit, mine.counters].map(|value| Vote::new(value as u64));
    let mut ballot = Ballot {
        failure: if window.is_err() { (comm.size() - comm.rank()).into() } else { 0 },
        size,
        unit,
        counters,
        atomic_network: made.and_then(atomic_network).map_or(Vote::VETO, Vote::new),
        is_paged: (mine.is_file != 0 || mine.device.is_some()).into(),
        needs_messages: made
            .is_some_and(|it| {
                it.backing.declare.is_some() && lock(&it.backing.registration).is_none()
            })
            .into(),
    };
    comm.allreduce_pod::<u64>(
        bytemuck::cast_slice_mut(std::slice::from_mut(&mut ballot)),
        Op::Max,
    )?;

    let error = match window {
        Ok(Some(window)) if ballot.failure == 0 && ballot.counters.is_unanimous() => {
            return Ok(settle(window, ballot));
        }
        Ok(window) => {
            // SAFETY: no rank gets this window, so no operation ever reaches it.
            window.inspect(|window| unsafe { window.release() });
            None
        }
        Err(error) => Some(error),
    };
    ensure!(
        ballot.failure != 0,
        InfoValue,
        "farside_notify_counters must be the same on all ranks"
    );
    Err(shared_error(comm, comm.size() - ballot.failure as u32, error)?)
}

/// The network over which this rank wants, and can have, NIC atomics.
fn atomic_network(window: &Window) -> Option<u64> {
    let fits = window.flavor == Flavor::Allocate
        && window.targets.span_hosts()
        && window.migration.is_none();
    (window.options.nic_atomics && fits).then(|| window.runtime().engine().atomic_network())?
}

/// Has `window` follow the `outcome` of the ballot.
fn settle(mut window: Window, outcome: Ballot) -> Window {
    window.backing.file.iter().for_each(|file| file.keep());
    window.backing.any_is_paged = outcome.is_paged != 0;
    window.options.nic_atomics = outcome.atomic_network.is_unanimous() && outcome.is_paged == 0;
    // Only the general path is timed, so that the fast paths pay nothing for it.
    let no_fast_path = window.options.nic_atomics || window.runtime().is_timed();
    let is_dynamic = window.flavor == Flavor::Dynamic;
    window.targets.set_terms(Terms {
        uniform: (outcome.size.is_unanimous() && outcome.unit.is_unanimous())
            .then(|| window.part().extent()),
        is_dynamic,
        by_messages: outcome.needs_messages != 0,
        threshold: window.options.threshold,
        no_fast_path,
    });
    if !(no_fast_path
        || is_dynamic
        || window.targets.are_all_mapped()
        || window.migration.is_some())
    {
        window.most_small = BATCHED as u32;
        window.injects = window.targets.span_hosts() && window.runtime().engine().injects();
    }
    window
}

/// The mailbox of `rank`, which is on this host.
fn mailbox_of(comm: &Comm, rank: u32) -> Result<&Arc<Mailbox>> {
    let node = comm.runtime().node();
    node.mailbox(node.seat_of(comm.group().member(rank)).expect("it is on this host"))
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
