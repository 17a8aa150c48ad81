//! Registers memory with every rail. No registration is cached, so none can outlive its memory.
//!
//! Registering is slow, so the engine lends its [`Nics`] to the caller and unlocks meanwhile.
#![allow(unsafe_code)]

use std::ops::Range;

use farside_datatype::Buffer;
use farside_fabric::transport::{Access, Interface, Region, RemoteRegion, Transport};
use smallvec::SmallVec;

use crate::Result;
use crate::memory::{HeldBuffer, HostBlock, NicView, Residence, ValidBuffer};
use crate::part::Part;

/// The size and the number of the chunks through which RDMA is staged.
pub const CHUNK: usize = 128 << 10;
pub const CHUNKS: usize = 32;
/// Below this, copying through a chunk is cheaper than registering the user's memory. The figure
/// for a GPU is a guess: its driver takes part in every registration.
const WORTH_REGISTERING: usize = 64 << 10;
const WORTH_REGISTERING_ON_A_GPU: usize = 4 << 20;

/// One region for each rail, but for those that have been taken out. It may also be empty.
pub type Regions = SmallVec<[Option<Region>; 4]>;

/// The origin's side of a transfer by RDMA.
pub struct Local {
    /// As the NICs know it, unless it is staged.
    pub(super) buffer: HeldBuffer,
    /// `None` if it goes through chunks.
    pub(super) regions: Option<Regions>,
}

impl Local {
    pub fn is_staged(&self) -> bool {
        self.regions.is_none()
    }
}

/// This rank's transports, by rail.
pub struct Nics {
    /// Each is gone once its rail has been taken out. They close before the chunks are freed.
    transports: Vec<Option<Box<dyn Transport>>>,
    /// The memory of the chunks, which is allocated on first use, and its registration.
    chunks: Option<(Vec<u8>, HostBlock, Regions)>,
    needs_local_registration: bool,
    /// Whether a NIC may be given device memory. One that lacks the ability is not asked again.
    takes_devices: bool,
}

impl Nics {
    pub(super) fn new(transports: Vec<Box<dyn Transport>>, takes_devices: bool) -> Self {
        let needs_local_registration =
            transports.iter().any(|it| it.info().limits.local_registration);
        Self {
            transports: transports.into_iter().map(Some).collect(),
            chunks: None,
            needs_local_registration,
            takes_devices,
        }
    }

    #[inline(always)]
    pub(super) fn transport(&mut self, rail: u16) -> Option<&mut (dyn Transport + 'static)> {
        self.transports.get_mut(usize::from(rail))?.as_deref_mut()
    }

    /// Returns whether it was open.
    pub(super) fn close(&mut self, rail: u16) -> bool {
        self.transports[usize::from(rail)].take().is_some()
    }

    pub(super) fn chunk(&self, index: usize) -> HostBlock {
        self.chunks
            .as_ref()
            .expect("a staged transfer is prepared")
            .1
            .slice(index * CHUNK..(index + 1) * CHUNK)
    }

    pub(super) fn chunk_region(&self, rail: u16) -> Option<Region> {
        *self.chunks.as_ref()?.2.get(usize::from(rail))?
    }

    /// The local side for `len` bytes of `buffer`, unless it must be [prepared](Self::prepare).
    #[inline]
    pub fn at_once(&self, buffer: ValidBuffer<'_>, len: usize, packs: bool) -> Option<Local> {
        let must_register = self.needs_local_registration || buffer.needs_driver();
        let is_staged = packs
            || (must_register && len < WORTH_REGISTERING)
            || (buffer.needs_driver() && !self.takes_devices);
        let is_ready = if is_staged { self.chunks.is_some() } else { !must_register };
        is_ready.then(|| Local { buffer: buffer.hold(), regions: (!is_staged).then(Regions::new) })
    }

    /// Registers `buffer` for one transfer of `len` bytes. If that is not
    /// worth it or fails, because a gap is not mapped say, the transfer is staged.
    pub fn prepare(
        &mut self,
        buffer: ValidBuffer<'_>,
        len: usize,
        packs: bool,
        writes: bool,
    ) -> Result<Local> {
        let (raw, access) = (buffer.raw(), if writes { Access::Source } else { Access::Local });
        if let Some(span) =
            raw.layout.span(raw.count).filter(|_| !packs && len >= WORTH_REGISTERING)
        {
            let is_worthwhile = |view: &NicView| {
                view.interface == Interface::Host || len >= WORTH_REGISTERING_ON_A_GPU
            };
            let view = (buffer.needs_driver() && self.takes_devices)
                .then(|| NicView::of(raw))
                .flatten()
                .filter(is_worthwhile);
            // SAFETY: the buffer is valid until its transfer is complete, which deregisters it first.
            // A view is the same memory, and only NICs are given it.
            let (regions, buffer) = unsafe {
                match view {
                    Some(view) => (
                        self.register_view(view, span, access),
                        ValidBuffer::new(Buffer { base: view.base, ..raw }),
                    ),
                    None if buffer.needs_driver() => (None, buffer),
                    None => (self.register(None, raw.base, span, access).ok(), buffer),
                }
            };
            if regions.is_some() {
                return Ok(Local { buffer: buffer.hold(), regions });
            }
        }
        if self.chunks.is_none() {
            let mut memory = vec![0; CHUNKS * CHUNK];
            let (base, span) = (memory.as_mut_ptr(), 0..memory.len() as isize);
            // SAFETY: the bytes never move, and are freed after the transports have closed.
            self.chunks = unsafe {
                let regions = if self.needs_local_registration {
                    self.register(None, base, span, Access::Local)?
                } else {
                    Regions::new()
                };
                HostBlock::new(base, memory.len(), Residence::Host)
                    .map(|block| (memory, block, regions))
            };
        }
        Ok(Local { buffer: buffer.hold(), regions: None })
    }

    /// Opens `part` to RDMA, and returns the key of each rail. Memory that `is_paged` would be pinned
    /// in place, so of that only a device's is registered, and only if the rails take it.
    ///
    /// # Safety
    /// The part stays valid until its regions are [released](Self::release).
    pub unsafe fn expose(
        &mut self,
        part: &Part,
        is_paged: bool,
    ) -> Result<(Regions, Vec<Option<Vec<u8>>>)> {
        let (base, size) = (part.base(), part.extent().size);
        let view = (is_paged && self.takes_devices)
            .then(|| NicView::of(Buffer::bytes(base, size)))
            .flatten();
        // SAFETY: as the caller promises.
        let regions = unsafe {
            match view {
                Some(view) => {
                    self.register_view(view, 0..size as isize, Access::Remote).unwrap_or_default()
                }
                None if is_paged => Regions::new(),
                None => self.register(None, base, 0..size as isize, Access::Remote)?,
            }
        };
        let rails = self.transports.iter_mut().zip(&regions);
        let keys = rails.map(|(transport, &region)| {
            transport.as_mut().zip(region).map(|(it, region)| it.export(region)).transpose()
        });
        match keys.collect::<farside_fabric::Result<_>>() {
            Ok(keys) => Ok((regions, keys)),
            Err(cause) => {
                self.release(regions, []);
                Err(cause.into())
            }
        }
    }

    /// Ends registrations, and forgets the keys of others that each rail has `imported`.
    pub fn release(
        &mut self,
        regions: Regions,
        imported: impl IntoIterator<Item = (u16, RemoteRegion)>,
    ) {
        for (rail, remote) in imported {
            self.transport(rail).into_iter().for_each(|transport| transport.forget(remote));
        }
        for (transport, region) in self.transports.iter_mut().zip(regions) {
            transport
                .as_mut()
                .zip(region)
                .into_iter()
                .for_each(|(transport, region)| transport.deregister(region));
        }
    }

    /// Registers the bytes `span` from `base`, which are a device's if it has an `interface`, with all
    /// the rails or with none.
    ///
    /// # Safety
    /// They stay mapped until they are [released](Self::release).
    unsafe fn register(
        &mut self,
        interface: Option<Interface>,
        base: *mut u8,
        span: Range<isize>,
        access: Access,
    ) -> farside_fabric::Result<Regions> {
        let (base, len, mut regions) =
            (base.wrapping_offset(span.start), span.len(), Regions::new());
        let registered = self.transports.iter_mut().try_for_each(|transport| {
            // SAFETY: as the caller promises.
            let region = transport.as_mut().map(|transport| unsafe {
                match interface {
                    Some(interface) => transport.register_device(interface, base, len, access),
                    None => transport.register(base, len, access),
                }
            });
            region.transpose().map(|region| regions.push(region))
        });
        if registered.is_err() {
            self.release(std::mem::take(&mut regions), []);
        }
        registered.map(|()| regions)
    }

    /// # Safety
    /// As for [`register`](Self::register).
    unsafe fn register_view(
        &mut self,
        NicView { device, interface, base }: NicView,
        span: Range<isize>,
        access: Access,
    ) -> Option<Regions> {
        let mut regions = None;
        let mut register = || {
            // SAFETY: as the caller promises.
            regions = Some(unsafe { self.register(Some(interface), base, span.clone(), access) })
        };
        let lent = device.driver.lend_thread(device.index, &mut register);
        let regions = regions.unwrap_or_else(|| lent.map(|()| unreachable!("the work has run")));
        if let Err(cause) = &regions {
            tracing::info!(%cause, "device memory goes through pinned buffers");
            self.takes_devices = !matches!(cause, farside_fabric::Error::Unavailable(_));
        }
        regions.ok()
    }
}
