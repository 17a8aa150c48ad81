//! What this process has moved to, from and within its devices.

use farside_fabric::device::Grid;

use crate::stats::{Count, DeviceTraffic};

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
