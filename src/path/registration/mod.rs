//! Decides how RDMA gets at a buffer: by a registration, old or new, or by a copy.
//!
//! Registering is slow, so the engine lends its [`Nics`] to the caller and unlocks meanwhile.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use farside_datatype::Buffer;
use farside_fabric::monitor;
use farside_fabric::pages::Pages;
use farside_fabric::transport::{Access, Interface, Transport};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::staging;
use crate::error::error;
use crate::memory::{self, HeldBuffer, HostBlock, NicView, Residence, ValidBuffer};
use crate::part::{Part, Verb};
use crate::settings::{GpuRdma, Settings};
use crate::{Path, Result};

mod cache;
#[cfg(test)]
mod tests;
mod transports;

use cache::{Budget, Cache, Span};
use transports::Transports;
pub use transports::{Regions, Registration};

/// Up to this, a copy is cheaper than a search of the cache, and frees the buffer at once.
const ALWAYS_COPIED: usize = 8 << 10;
/// Pinning memory for one NIC takes as long as copying so many bytes, and half of those that it pins.
const PIN_COST: usize = 128 << 10;
/// An offer that is not read by RDMA is copied into a frame, by the provider, and out of the frame.
const COPIES_BY_MESSAGE: usize = 3;
/// Device memory is registered for one transfer, from this size on. The figure for a GPU is a guess:
/// its driver takes part in every registration.
const WORTH_REGISTERING_ON_A_DEVICE: usize = 64 << 10;
const WORTH_REGISTERING_ON_A_GPU: usize = 4 << 20;

/// What RDMA is to do with a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It is the source of a write, or the destination of a read.
    Source,
    Sink,
    /// Either, and it is too sparse to be taken as it lies.
    Packed,
    /// A peer is to read it.
    Offer,
}

impl Role {
    /// That of the origin's buffer, if `path` is one of RDMA.
    #[inline]
    pub fn on(path: Path, verb: Verb) -> Option<Self> {
        match path {
            Path::Rdma => Some(if verb == Verb::Put { Self::Source } else { Self::Sink }),
            Path::PackRdma => Some(Self::Packed),
            _ => None,
        }
    }
}

/// This rank's side of a transfer by RDMA.
pub struct Local {
    /// As the NICs know it, unless it is copied.
    pub(super) buffer: HeldBuffer,
    pub(super) way: Way,
}

pub(super) enum Way {
    /// Through the [staging area](staging), or for an offer through messages.
    Copied,
    /// The rails need no registration.
    Unregistered,
    Registered(Arc<Registration>),
}

impl Local {
    pub fn is_copied(&self) -> bool {
        matches!(self.way, Way::Copied)
    }

    /// Its registration, and the offset of its base there.
    pub fn into_registration(self) -> Option<(Arc<Registration>, isize)> {
        let Way::Registered(registration) = self.way else { return None };
        let offset = registration.offset_of(self.buffer.get().raw().base);
        Some((registration, offset))
    }
}

/// How registrations are cached under `settings`, in words.
pub fn describe_cache(settings: &Settings) -> String {
    let otherwise = "other memory is copied through registered chunks or pinned for one transfer";
    match (settings.registration_cache, monitor::availability()) {
        (0, _) => {
            format!("only windows stay registered (FARSIDE_REGISTRATION_CACHE=0); {otherwise}")
        }
        (entries, Ok(())) => format!("up to {entries} are cached, and watched with userfaultfd"),
        (_, Err(cause)) => {
            format!("only windows and Farside's own memory stay registered ({cause}); {otherwise}")
        }
    }
}

/// This rank's transports, and the memory that they know.
pub struct Nics {
    /// They close before the staging area is freed.
    pub transports: Transports,
    /// The staging area, which is allocated on first use, and its registration.
    staging: Option<(Pages, HostBlock, Regions)>,
    cache: Cache,
    /// The rails that pin all the memory that they use.
    pinning: usize,
    /// Whether a NIC may be given device memory. One that lacks the ability is not asked again.
    takes_devices: bool,
}

impl Nics {
    pub(super) fn new(transports: Vec<Box<dyn Transport>>, settings: &Settings) -> Self {
        let pinning = transports.iter().filter(|it| it.info().limits.local_registration).count();
        let budget = Budget {
            entries: if pinning > 0 { settings.registration_cache } else { 0 },
            // Each rail's registration counts, and the program and the providers need their share.
            bytes: lockable_bytes() / (2 * pinning.max(1)),
        };
        Self {
            transports: Transports::new(transports),
            staging: None,
            cache: Cache::new(budget),
            pinning,
            takes_devices: settings.gpu_rdma != GpuRdma::Off,
        }
    }

    /// The staging area, and its region on each rail.
    pub(super) fn staging(&self) -> (HostBlock, Regions) {
        let (_, block, regions) = self.staging.as_ref().expect("a staged transfer is prepared");
        (*block, regions.clone())
    }

    /// The local side for `len` bytes of `buffer`, unless it must be [prepared](Self::prepare).
    #[inline]
    pub fn at_once(&mut self, buffer: ValidBuffer<'_>, len: usize, role: Role) -> Option<Local> {
        let way = self.choose(buffer, len, role)?;
        let is_ready = !matches!(way, Way::Copied) || role == Role::Offer || self.staging.is_some();
        is_ready.then(|| Local { buffer: buffer.hold(), way })
    }

    /// `None` means that a new registration is due: the copies that it would have spared have cost as much.
    #[inline]
    fn choose(&mut self, buffer: ValidBuffer<'_>, len: usize, role: Role) -> Option<Way> {
        if role == Role::Packed || buffer.needs_driver() {
            let registers =
                role != Role::Packed && self.takes_devices && len >= WORTH_REGISTERING_ON_A_DEVICE;
            return (!registers).then_some(Way::Copied);
        }
        if self.pinning == 0 {
            return (role != Role::Offer).then_some(Way::Unregistered);
        }
        if len <= ALWAYS_COPIED {
            return Some(Way::Copied);
        }
        let span = span_of(buffer.raw(), role);
        if let Some(registration) = self.cache.find(&span) {
            return Some(Way::Registered(registration));
        }
        (self.cache.charge(&span, copies(len, role)) < self.cost(&span)).then_some(Way::Copied)
    }

    /// What registering `span` costs, in bytes copied.
    fn cost(&self, span: &Span) -> usize {
        (PIN_COST + span.bytes.len() / 2).saturating_mul(self.pinning)
    }

    /// As [`at_once`](Self::at_once), and it may be slow. What cannot be registered, because a gap is not
    /// mapped say, is copied.
    pub fn prepare(&mut self, buffer: ValidBuffer<'_>, len: usize, role: Role) -> Result<Local> {
        let local = match self.choose(buffer, len, role) {
            Some(way) => Some(Local { buffer: buffer.hold(), way }),
            None if buffer.needs_driver() => self.register_on_device(buffer, len, role),
            None => self.register_on_host(buffer, len, role),
        };
        let local = local.unwrap_or_else(|| Local { buffer: buffer.hold(), way: Way::Copied });
        if local.is_copied() && role != Role::Offer && self.staging.is_none() {
            self.allocate_staging()?;
        }
        Ok(local)
    }

    fn register_on_host(
        &mut self,
        buffer: ValidBuffer<'_>,
        len: usize,
        role: Role,
    ) -> Option<Local> {
        let span = span_of(buffer.raw(), role);
        let watch = self.cache.watch(&span);
        // SAFETY: the buffer is valid for its transfer, and the cache finds only pages that are unchanged.
        let registration = unsafe {
            match watch {
                Some(_) => self.insist(&span),
                None if copies(len, role) < self.cost(&span) => return None,
                None => self.transports.register(None, span.bytes.clone(), access(role)),
            }
        };
        let registration = registration.inspect_err(|cause| tracing::debug!(%cause)).ok()?;
        if let Some(watch) = watch {
            self.cache.insert(&span, &registration, watch, false);
        }
        Some(Local { buffer: buffer.hold(), way: Way::Registered(registration) })
    }

    fn register_on_device(
        &mut self,
        buffer: ValidBuffer<'_>,
        len: usize,
        role: Role,
    ) -> Option<Local> {
        let view = NicView::of(buffer.raw()).filter(|view| {
            view.interface == Interface::Host || len >= WORTH_REGISTERING_ON_A_GPU
        })?;
        let seen = Buffer { base: view.base, ..buffer.raw() };
        // SAFETY: the buffer is valid for its transfer. A view is the same memory, and only NICs are given it.
        unsafe {
            let registration = self.register_view(view, span_of(seen, role).bytes, access(role))?;
            Some(Local {
                buffer: ValidBuffer::new(seen).hold(),
                way: Way::Registered(registration),
            })
        }
    }

    fn allocate_staging(&mut self) -> Result<()> {
        let pages = Pages::new(staging::SIZE)
            .map_err(|cause| error!(NoMemory, "cannot map the staging area for RDMA: {cause}"))?;
        // SAFETY: the pages are unmapped after the transports have closed.
        self.staging = unsafe {
            let register =
                |nics: &mut Self| nics.transports.regions(None, pages.addresses(), Access::Local);
            let regions = if self.pinning > 0 { self.with_room(register)? } else { Regions::new() };
            HostBlock::new(pages.base(), staging::SIZE, Residence::Host)
                .map(|it| (pages, it, regions))
        };
        Ok(())
    }

    /// Opens `part` to RDMA. Memory that `is_paged` would be pinned in place, so of that only a device's
    /// is registered, and only if the rails take it.
    ///
    /// # Safety
    /// The part stays valid until the result is [released](Self::release).
    pub unsafe fn expose(
        &mut self,
        part: &Part,
        is_paged: bool,
    ) -> Result<Option<Arc<Registration>>> {
        let whole = Buffer::bytes(part.base(), part.extent().size);
        if is_paged {
            let view = self.takes_devices.then(|| NicView::of(whole)).flatten();
            return Ok(view.and_then(|view| {
                let bytes = span_of(Buffer { base: view.base, ..whole }, Role::Offer).bytes;
                // SAFETY: as the caller promises.
                unsafe { self.register_view(view, bytes, Access::Remote) }
            }));
        }
        let span = span_of(whole, Role::Offer);
        let watch = self.cache.watch(&span);
        // SAFETY: as the caller promises.
        let registration = unsafe { self.insist(&span) }?;
        if self.pinning > 0 {
            self.cache.insert(&span, &registration, watch.unwrap_or_default(), true);
        }
        Ok(Some(registration))
    }

    /// Ends what [`expose`](Self::expose) has begun.
    pub fn release(&mut self, registration: Arc<Registration>) {
        self.cache.remove(&registration);
        drop(registration);
        self.transports.deregister_retired();
    }

    /// Opens memory that is attached to a dynamic window to RDMA, if the rails take it.
    pub fn expose_attached(&mut self, memory: ValidBuffer<'_>) -> Option<Local> {
        if memory.needs_driver() {
            return self.prepare(memory, memory.len(), Role::Offer).ok();
        }
        let way = self.cache.find(&span_of(memory.raw(), Role::Offer)).map(Way::Registered);
        let found = way.map(|way| Local { buffer: memory.hold(), way });
        // Its origins have found it worth the cost.
        found.or_else(|| self.register_on_host(memory, usize::MAX, Role::Offer))
    }

    /// Closes every rail, and ends the watching of memory.
    pub(super) fn close(&mut self) {
        self.transports.close_all();
        self.cache = Cache::new(Budget { entries: 0, bytes: 0 });
    }

    /// Lets go of pages that the program has given up.
    #[inline]
    pub(super) fn sweep(&mut self) {
        self.cache.sweep();
    }

    /// Sweeps, and returns a descriptor that becomes readable when that is due again.
    pub(super) fn arm(&mut self) -> Option<BorrowedFd<'static>> {
        self.cache.arm()
    }

    /// Runs `register`, and if that fails once more, without what the cache has pinned.
    fn with_room<T>(
        &mut self,
        mut register: impl FnMut(&mut Self) -> farside_fabric::Result<T>,
    ) -> farside_fabric::Result<T> {
        self.transports.deregister_retired();
        register(self).or_else(|cause| {
            self.cache.clear().then_some(()).ok_or(cause)?;
            self.transports.deregister_retired();
            register(self)
        })
    }

    /// Registers `span`, which is writable, at the cost of the cache if need be.
    ///
    /// # Safety
    /// As for [`Transports::regions`].
    unsafe fn insist(&mut self, span: &Span) -> farside_fabric::Result<Arc<Registration>> {
        let access = if span.is_remote { Access::Remote } else { Access::Local };
        // SAFETY: as the caller promises.
        self.with_room(|nics| unsafe { nics.transports.register(None, span.bytes.clone(), access) })
    }

    /// # Safety
    /// As for [`Transports::regions`].
    unsafe fn register_view(
        &mut self,
        NicView { device, interface, .. }: NicView,
        bytes: Range<usize>,
        access: Access,
    ) -> Option<Arc<Registration>> {
        let mut outcome = None;
        let mut register = || {
            // SAFETY: as the caller promises.
            outcome =
                Some(unsafe { self.transports.register(Some(interface), bytes.clone(), access) })
        };
        let lent = device.driver.lend_thread(device.index, &mut register);
        let outcome = outcome.unwrap_or_else(|| lent.map(|()| unreachable!("the work has run")));
        if let Err(cause) = &outcome {
            tracing::info!(%cause, "device memory goes through pinned buffers");
            self.takes_devices = !matches!(cause, farside_fabric::Error::Unavailable(_));
        }
        outcome.ok()
    }
}

fn span_of(buffer @ Buffer { count, layout, .. }: Buffer<'_>, role: Role) -> Span {
    Span {
        bytes: memory::addresses(buffer),
        pattern: layout.as_block(count).is_none().then(|| (layout.id(), count)),
        is_remote: role == Role::Offer,
    }
}

/// The bytes that are copied if a buffer of `len` is not registered.
fn copies(len: usize, role: Role) -> usize {
    len.saturating_mul(if role == Role::Offer { COPIES_BY_MESSAGE } else { 1 })
}

/// The least that serves one transfer.
fn access(role: Role) -> Access {
    match role {
        Role::Source => Access::Source,
        Role::Sink | Role::Packed => Access::Local,
        Role::Offer => Access::Remote,
    }
}

/// How much memory this process may pin.
fn lockable_bytes() -> usize {
    let is_exempt =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    let limit = getrlimit(Resource::Memlock).current.filter(|_| !is_exempt);
    limit.map_or(usize::MAX, |bytes| bytes as usize)
}
