//! The memory that the program allocates for itself, as with `MPI_Alloc_mem`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use farside_fabric::shm::{Block, Share};

use crate::mutex::lock;

/// The blocks that have been handed out, by address.
#[derive(Default)]
pub struct Allocations(Mutex<BTreeMap<usize, Arc<Block>>>);

impl Allocations {
    pub fn hand_out(&self, block: Block) -> *mut u8 {
        let base = block.base();
        lock(&self.0).insert(base.addr(), Arc::new(block));
        base
    }

    /// The block that begins at `base`. It is freed once no window holds it either.
    pub fn take_back(&self, base: *mut u8) -> Option<Arc<Block>> {
        lock(&self.0).remove(&base.addr())
    }

    /// The block that holds all `len` bytes from `base`, and how a neighbour maps them.
    pub fn shareable(&self, base: *mut u8, len: usize) -> Option<(Arc<Block>, Share)> {
        let blocks = lock(&self.0);
        let (start, block) = blocks.range(..=base.addr()).next_back()?;
        let offset = base.addr() - start;
        (offset.checked_add(len)? <= block.size())
            .then(|| (Arc::clone(block), block.share().advanced(offset)))
    }
}
