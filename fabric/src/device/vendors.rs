//! The drivers of this build, and which of them this process uses.

use std::ffi::CStr;
use std::sync::OnceLock;

use super::{Device, Driver, Location, watch};
use crate::{Error, Result};

static VENDORS: &[&Vendor] = &[
    #[cfg(feature = "test-device")]
    &super::pretend::VENDOR,
    #[cfg(feature = "cuda")]
    &super::cuda::VENDOR,
    #[cfg(feature = "hip")]
    &super::hip::VENDOR,
];

/// A driver that may not have been loaded.
pub struct Vendor {
    /// Its name in MPI's memory allocation kinds.
    pub name: &'static str,
    /// The names under which a program may have loaded it.
    pub(super) libraries: &'static [&'static CStr],
    pub(super) is_offered: fn() -> bool,
    pub(super) load: fn() -> Result<Box<dyn Driver>>,
    pub(super) driver: OnceLock<Result<Box<dyn Driver>>>,
}

impl Vendor {
    /// Its driver, which this loads.
    pub fn driver(&'static self) -> Result<&'static dyn Driver> {
        let driver = self.driver.get_or_init(self.load).as_deref().map_err(Clone::clone)?;
        watch::mark_in_use();
        Ok(driver)
    }

    fn loaded(&'static self) -> Option<&'static dyn Driver> {
        self.driver.get()?.as_deref().ok()
    }

    fn device(&'static self, index: Option<u32>) -> Result<Device> {
        let (name, driver) = (self.name, self.driver()?);
        let (count, index) = (driver.count()?, index.unwrap_or_else(|| driver.current()));
        if index >= count {
            return Err(Error::Unavailable(format!(
                "{name} has {count} devices, and no device {index}"
            )));
        }
        Ok(Device { driver, index })
    }
}

/// The vendors that this build offers. Listing them loads none.
pub fn vendors() -> impl Iterator<Item = &'static Vendor> {
    VENDORS.iter().copied().filter(|vendor| (vendor.is_offered)())
}

/// Device `index`, or the calling thread's own, of the vendor `name`, or of the first that has one.
pub fn choose(name: Option<&str>, index: Option<u32>) -> Result<Device> {
    // A driver that the program has loaded comes before one that would have to be.
    watch::in_use();
    let mut named: Vec<_> =
        vendors().filter(|vendor| name.is_none_or(|name| name == vendor.name)).collect();
    named.sort_by_key(|vendor| vendor.loaded().is_none());
    let mut reasons = Vec::new();
    for vendor in named {
        match vendor.device(index) {
            Ok(device) => return Ok(device),
            Err(reason) => reasons.push(reason.to_string()),
        }
    }
    if reasons.is_empty() {
        let name = name.unwrap_or("GPU");
        reasons.push(format!(
            "this build of Farside has no {name} driver; build it with the feature `cuda` or `hip`"
        ));
    }
    Err(Error::Unavailable(reasons.join("; ")))
}

/// Where `address` lies, unless it is the host's. Every use of a device's memory begins here, so this
/// also [waits](Driver::await_program) for what the program has copied to it.
#[inline]
pub fn locate(address: usize) -> Option<Location> {
    if watch::in_use() { ask_drivers(address) } else { None }
}

#[inline(never)]
fn ask_drivers(address: usize) -> Option<Location> {
    VENDORS.iter().filter_map(|vendor| vendor.loaded()).find_map(|driver| {
        let (index, kind, allocation) = driver.locate(address)?;
        // A driver that has failed also fails the copy that follows.
        let _ = driver.await_program(index, address).inspect_err(|cause| tracing::warn!(%cause));
        Some(Location { device: Device { driver, index }, kind, allocation })
    })
}

/// Takes up the drivers whose libraries are in the process.
pub(super) fn adopt(is_loaded: impl Fn(&CStr) -> bool) {
    for vendor in VENDORS {
        if vendor.libraries.iter().any(|name| is_loaded(name))
            && let Err(reason) = vendor.driver()
        {
            tracing::warn!("{} pointers will be taken for the host's: {reason}", vendor.name);
        }
    }
}
