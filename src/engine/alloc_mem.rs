//! The memory that the program allocates for itself, as with `MPI_Alloc_mem`.

use std::collections::BTreeMap;
use std::sync::Arc;

use farside_fabric::shm::{Block, Share};

use super::{Runtime, lock};
use crate::Result;
use crate::error::error;
use crate::memory::{AllocRequest, Allocation};

impl Runtime {
    /// Allocates zeroed memory over which a window is mapped by its neighbours.
    pub fn alloc_mem(&self, len: usize) -> Result<*mut u8> {
        Ok(self.hand_out(self.node().program_heap.zeroed(len)?))
    }

    /// Allocates the memory that `hints` ask for. Unless they name its kind, it may hold anything.
    pub fn alloc_mem_with(&self, len: usize, hints: &BTreeMap<String, String>) -> Result<*mut u8> {
        let AllocRequest { align, from_driver, contents } = AllocRequest::parse(hints)?;
        Ok(match from_driver {
            Some(wish) => wish.allocate(len, align)?.lend(),
            None => self.hand_out(self.node().program_heap.allocate(len, align, contents)?),
        })
    }

    fn hand_out(&self, block: Block) -> *mut u8 {
        let base = block.base();
        lock(&self.0.allocations).insert(base.addr(), Arc::new(block));
        base
    }

    /// Frees what [`alloc_mem`](Self::alloc_mem) returned, once no window lies over it.
    ///
    /// # Safety
    /// The caller does not use that memory again.
    #[allow(unsafe_code)]
    pub unsafe fn free_mem(&self, base: *mut u8) -> Result<()> {
        let block = lock(&self.0.allocations).remove(&base.addr());
        let freed = block.is_some() || Allocation::take_back(base);
        freed
            .then_some(())
            .ok_or_else(|| error!(Base, "{base:p} is not the start of allocated memory"))
    }

    /// The allocation that holds all `len` bytes from `base`, and how a neighbour maps them.
    pub(crate) fn shareable(&self, base: *mut u8, len: usize) -> Option<(Arc<Block>, Share)> {
        let allocations = lock(&self.0.allocations);
        let (start, block) = allocations.range(..=base.addr()).next_back()?;
        let offset = base.addr() - start;
        (offset.checked_add(len)? <= block.size())
            .then(|| (Arc::clone(block), block.share().advanced(offset)))
    }
}
