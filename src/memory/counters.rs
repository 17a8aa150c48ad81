//! What this process has moved to, from and within its devices.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use farside_fabric::device::Grid;
use serde::Serialize;

/// The copies that Farside gave a GPU's driver, and an estimate of what the driver moved by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DeviceTraffic {
    /// 1-D, 2-D and 3-D copies. These are counted, as are the next three.
    pub copies: u64,
    /// Bytes from the host to device or managed memory.
    pub bytes_in: u64,
    /// Bytes from device or managed memory to the host, with the narrow gaps that were read too.
    pub bytes_out: u64,
    /// Bytes between two ranges of device or managed memory.
    pub bytes_within: u64,
    /// The bytes of managed pages that declarations asked the driver to move, in either direction.
    /// It does not tell which were there already, or which it has moved on a fault.
    pub estimated_bytes_migrated: u64,
}

impl DeviceTraffic {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// A number that any thread may add to.
#[derive(Debug, Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

pub(crate) struct Counters {
    copies: Count,
    bytes_in: Count,
    bytes_out: Count,
    bytes_within: Count,
    pub estimated_bytes_migrated: Count,
}

pub(crate) static COUNTERS: Counters = Counters {
    copies: Count::new(),
    bytes_in: Count::new(),
    bytes_out: Count::new(),
    bytes_within: Count::new(),
    estimated_bytes_migrated: Count::new(),
};

impl Counters {
    pub(super) fn count(&self, grid: &Grid) {
        self.copies.add(1);
        match (grid.from.on_host, grid.to.on_host) {
            (true, _) => self.bytes_in.add(grid.bytes()),
            (_, true) => self.bytes_out.add(grid.bytes()),
            _ => self.bytes_within.add(grid.bytes()),
        }
    }

    pub fn read(&self) -> DeviceTraffic {
        DeviceTraffic {
            copies: self.copies.get(),
            bytes_in: self.bytes_in.get(),
            bytes_out: self.bytes_out.get(),
            bytes_within: self.bytes_within.get(),
            estimated_bytes_migrated: self.estimated_bytes_migrated.get(),
        }
    }
}
