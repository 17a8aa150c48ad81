//! Host memory for bytes on their way to or from a device. Pinning is slow, so buffers are kept.

use std::sync::Mutex;

use farside_fabric::device::{Device, Kind};

use super::Allocation;
use crate::mutex::lock;

/// The bytes of a pinned buffer: a chunk of a file, and space to align it.
pub const PINNED_SIZE: usize = (4 << 20) + (64 << 10);
const MAX_KEPT: usize = 8;

static KEPT: Mutex<Vec<Allocation>> = Mutex::new(Vec::new());

/// Bytes that hold anything.
pub(crate) struct PinnedBuffer {
    pinned: Option<Allocation>,
    plain: Vec<u8>,
}

impl PinnedBuffer {
    /// At least `len` bytes, which are pinned if they are for a device and that is possible.
    pub fn near(device: Option<Device>, len: usize) -> Self {
        let pinned = device.filter(|_| len <= PINNED_SIZE).and_then(|device| {
            let mut kept = lock(&KEPT);
            let index = kept.iter().rposition(|pinned| pinned.device().is_akin(device));
            let found = index.map(|index| kept.swap_remove(index));
            drop(kept);
            found.or_else(|| Allocation::new(device, Kind::Pinned, PINNED_SIZE).ok())
        });
        Self { plain: vec![0; if pinned.is_some() { 0 } else { len }], pinned }
    }

    /// [`PINNED_SIZE`] bytes for `device`.
    pub(super) fn pinned(device: Device) -> Self {
        Self::near(Some(device), PINNED_SIZE)
    }

    pub fn base(&mut self) -> *mut u8 {
        self.pinned.as_ref().map_or(self.plain.as_mut_ptr(), Allocation::base)
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        if self.pinned.is_some()
            && let mut kept = lock(&KEPT)
            && kept.len() < MAX_KEPT
        {
            kept.extend(self.pinned.take());
        }
    }
}
