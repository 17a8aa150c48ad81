//! Memory from a GPU's driver, and the hints that ask for it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use farside_fabric::device::{self, Device, Kind};
use farside_fabric::shm::ALIGNMENT;

use crate::error::{ensure, error};
use crate::mutex::lock;
use crate::{Error, Result};

pub(super) const MEMORY: &str = "farside_memory";
const DEVICE: &str = "farside_device";

/// What [`Allocation::lend`] has handed out, by address.
static LENT: Mutex<BTreeMap<usize, Arc<Allocation>>> = Mutex::new(BTreeMap::new());

/// The value of `mpi_memory_alloc_kinds`: the kinds of memory that this build takes.
pub fn alloc_kinds() -> String {
    device::vendors().fold("mpi,system".into(), |kinds, vendor| format!("{kinds},{}", vendor.name))
}

/// A request for a driver's memory.
#[derive(Clone, Debug)]
pub(crate) struct DriverRequest {
    vendor: Option<String>,
    kind: Kind,
    device: Option<u32>,
}

impl DriverRequest {
    /// Memory of the calling thread's device.
    pub fn new(kind: Kind) -> Self {
        Self { vendor: None, kind, device: None }
    }

    /// Whether the CPU may be unable to touch such memory.
    pub fn is_on_device(&self) -> bool {
        self.kind != Kind::Pinned
    }

    /// What `hints` ask for, unless that is ordinary memory.
    pub fn parse(hints: &BTreeMap<String, String>) -> Result<Option<Self>> {
        let value = hints.get(MEMORY).map_or("host", |value| value.trim());
        let (vendor, name) = value.split_once(':').map_or((None, value), |(v, k)| (Some(v), k));
        let kind = match (vendor, name) {
            (None, "host") => return Ok(None),
            (_, "device") => Kind::Device,
            (_, "managed") => Kind::Managed,
            (None, "pinned") | (Some(_), "host") => Kind::Pinned,
            _ => {
                return Err(error!(
                    InfoValue,
                    "{MEMORY}={value}: it must be host, device, managed, pinned, or a kind such as \
                     cuda:device"
                ));
            }
        };
        let number = |value: &String| {
            let bad = |_| error!(InfoValue, "{DEVICE}={value}: give the number of a device");
            value.trim().parse().map_err(bad)
        };
        let device = hints.get(DEVICE).map(number).transpose()?;
        Ok(Some(Self { vendor: vendor.map(String::from), kind, device }))
    }

    /// `len` zeroed bytes at a multiple of `align`, a power of two.
    pub fn allocate(&self, len: usize, align: usize) -> Result<Allocation> {
        let device = device::choose(self.vendor.as_deref(), self.device);
        let name = self.kind.name();
        let device = device.map_err(|cause| error!(Unsupported, "no {name} memory: {cause}"))?;
        if self.kind == Kind::Managed {
            let can = device.driver.abilities(device.index)?;
            ensure!(can.managed, Unsupported, "{device} has no managed memory");
            ensure!(
                can.oversubscribes || len <= can.memory,
                NoMemory,
                "cannot allocate {len} bytes of managed memory: {device} has {} bytes, and cannot \
                 be oversubscribed",
                can.memory
            );
        }
        let padded = len.max(1).saturating_add(align.saturating_sub(ALIGNMENT));
        let mut allocation = Allocation::new(device, self.kind, padded)?;
        allocation.padding = allocation.address.next_multiple_of(align) - allocation.address;
        // SAFETY: the bytes are new, and pinned ones are the host's.
        unsafe {
            if self.kind == Kind::Pinned {
                allocation.base().write_bytes(0, len);
            } else {
                device.driver.zero(device.index, allocation.address, allocation.len)?;
                device.driver.wait(device.index)?;
            }
        }
        Ok(allocation)
    }
}

/// Memory that goes back to its driver when this is dropped.
pub(crate) struct Allocation {
    device: Device,
    kind: Kind,
    /// What the driver has allocated, and how much of that lies before the base.
    address: usize,
    len: usize,
    padding: usize,
}

impl Allocation {
    /// `len` bytes that hold anything.
    pub(super) fn new(device: Device, kind: Kind, len: usize) -> Result<Self> {
        let refusal = |cause: farside_fabric::Error| -> Error {
            let free = device.driver.available(device.index);
            let free = free.map_or(String::new(), |free| format!(", which has {free} bytes free"));
            let name = kind.name();
            error!(
                NoMemory,
                "cannot allocate {len} bytes of {name} memory on {device}{free}: {cause}"
            )
        };
        let address = device.driver.allocate(device.index, kind, len.max(1)).map_err(refusal)?;
        Ok(Self { device, kind, address, len: len.max(1), padding: 0 })
    }

    pub fn base(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address + self.padding)
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// Keeps the memory until it is [taken back](Self::take_back).
    pub fn lend(self) -> *mut u8 {
        let base = self.base();
        lock(&LENT).insert(base.addr(), Arc::new(self));
        base
    }

    /// Frees what was lent at `base`, once no window lies over it. Returns whether anything was.
    pub fn take_back(base: *mut u8) -> bool {
        let lent = lock(&LENT).remove(&base.addr());
        lent.is_some()
    }

    /// The lent memory that `address` lies in.
    pub fn lent_at(address: *mut u8) -> Option<Arc<Self>> {
        let lent = lock(&LENT);
        let (_, found) = lent.range(..=address.addr()).next_back()?;
        (address.addr() - found.address < found.len).then(|| Arc::clone(found))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Self { device, kind, address, .. } = *self;
        // SAFETY: the driver allocated it so, and whoever uses it holds this.
        if let Err(cause) = unsafe { device.driver.free(device.index, kind, address) } {
            tracing::warn!("memory of {device} was not freed: {cause}");
        }
    }
}
