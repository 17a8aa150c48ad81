//! Parts of a window that lie in device or managed memory.
//!
//! A neighbour maps device memory through a handle if its driver agrees. Other hosts reach it by
//! RDMA if the rails take it. Every other origin sends messages.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};

use farside_fabric::device::{self, Device, Handle, Kind, Location};
use farside_fabric::shm::Process;
use rustix::param::page_size;

use crate::memory::COUNTERS;
use crate::mutex::lock;
use crate::storage::{Need, Pager};

/// What a rank tells its neighbours about a part on a device. It is all zeros for any other.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Offer {
    /// One more than the position of its vendor in this build.
    vendor: u32,
    /// Whether it has a handle.
    exported: u32,
    /// Where the part lies in the allocation that the handle opens.
    offset: usize,
    handle: Handle,
}

impl Default for Offer {
    fn default() -> Self {
        Self::zeroed()
    }
}

fn locate(base: *mut u8, size: usize) -> Option<Location> {
    (size > 0).then(|| device::locate(base.addr()))?
}

impl Offer {
    pub fn new(base: *mut u8, size: usize) -> Self {
        let Some(Location { device, kind, allocation }) = locate(base, size) else {
            return Self::default();
        };
        let vendor = device::vendors().position(|vendor| vendor.name == device.driver.name());
        let offer = Self { vendor: vendor.unwrap_or(0) as u32 + 1, ..Self::default() };
        if kind != Kind::Device || size > allocation.end - base.addr() {
            return offer;
        }
        match device.driver.export(device.index, allocation.start) {
            Ok(handle) => {
                Self { exported: 1, offset: base.addr() - allocation.start, handle, ..offer }
            }
            Err(cause) => {
                tracing::debug!(%cause, "neighbours will send messages to this part");
                offer
            }
        }
    }

    pub fn is_some(&self) -> bool {
        self.vendor != 0
    }
}

/// A neighbour's allocation, open in this process.
struct Import {
    device: Device,
    address: usize,
}

impl Drop for Import {
    fn drop(&mut self) {
        // SAFETY: it was imported for this device, and the window admits no more operations.
        if let Err(cause) = unsafe { self.device.driver.close(self.device.index, self.address) } {
            tracing::warn!("a neighbour's device memory was not closed: {cause}");
        }
    }
}

/// The neighbours' parts that a window has opened. A `Vec` would make every window a word larger.
#[derive(Default)]
pub(super) struct Imports(Mutex<Box<[Import]>>);

impl Imports {
    /// The base here of a part that has `address` in its `owner`, unless it cannot be opened.
    /// It is opened for the device of this rank's `own` part, or else for the calling thread's.
    pub fn open(
        &self,
        owner: &Process,
        offer: &Offer,
        address: usize,
        own: *mut u8,
    ) -> Option<*mut u8> {
        if offer.exported == 0 {
            return None;
        }
        if owner.is_this() {
            return Some(ptr::with_exposed_provenance_mut(address));
        }
        let vendor = device::vendors().nth(offer.vendor as usize - 1)?.name;
        let own = device::locate(own.addr()).map(|own| own.device);
        let index = own.filter(|own| own.driver.name() == vendor).map(|own| own.index);
        let import = device::choose(Some(vendor), index).and_then(|device| {
            Ok(Import { device, address: device.driver.import(device.index, &offer.handle)? })
        });
        let import =
            import.inspect_err(|cause| tracing::debug!(%cause, "sending messages")).ok()?;
        let base = ptr::without_provenance_mut(import.address + offer.offset);
        let imports = &mut *lock(&self.0);
        *imports = std::mem::take(imports).into_iter().chain([import]).collect();
        Some(base)
    }

    /// Closes them all. Drivers want that done before the owners free their memory.
    pub fn close(&self) {
        *lock(&self.0) = Box::default();
    }
}

/// Turns declarations into prefetches of managed memory. Other device memory has no pages to move.
struct DevicePager {
    /// The device, if it moves the part's pages.
    device: Option<Device>,
    base: usize,
}

/// The pager of a part, if it is on a device. Managed pages are mapped remotely unless they migrate.
pub(super) fn pager(base: *mut u8, size: usize, map_remotely: bool) -> Option<Arc<dyn Pager>> {
    let (Location { device, kind, .. }, base) = (locate(base, size)?, base.addr());
    let Device { driver, index } = device;
    let pages =
        kind == Kind::Managed && driver.abilities(index).is_ok_and(|can| can.oversubscribes);
    if pages
        && map_remotely
        && let Err(cause) = driver.map_remotely(index, base..base + size)
    {
        tracing::warn!("the pages of a managed window will migrate: {cause}");
    }
    Some(Arc::new(DevicePager { device: pages.then_some(device), base }))
}

impl Pager for DevicePager {
    fn declare(&self, bytes: Range<usize>, need: Need) -> usize {
        let (start, end, page) = (self.base + bytes.start, self.base + bytes.end, page_size());
        // A page that is partly in use stays.
        let range = match need {
            Need::Soon => start..end,
            Need::Done => start.next_multiple_of(page)..end - end % page,
        };
        let Some(Device { driver, index }) = self.device.filter(|_| !range.is_empty()) else {
            return 0;
        };
        if let Err(cause) = driver.prefetch(index, range.clone(), need == Need::Done) {
            tracing::debug!(%cause, "a declaration has no effect");
            return 0;
        }
        let pages = range.end.div_ceil(page) - range.start / page;
        COUNTERS.estimated_bytes_migrated.add(pages * page);
        if need == Need::Soon { range.len() } else { 0 }
    }
}

/// Lets the program's copies to a part on a device land, before peers may reach it by themselves.
pub(super) fn publish(base: *mut u8, size: usize) {
    locate(base, size);
}
