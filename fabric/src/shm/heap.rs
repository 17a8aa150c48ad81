//! The memory of this process that neighbours can map.
//!
//! It all lies in one sparse, unnamed file, so any number of blocks costs one descriptor. A large
//! block has its own mapping; small ones are cut from arenas. Free memory always reads as zeros.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::fs::{FallocateFlags, MemfdFlags};
use rustix::process::Resource;

use super::{Mapping, Share};
use crate::{Error, Result};

/// Every block begins on a cache line.
const ALIGNMENT: usize = 64;
/// The largest block that comes from an arena.
const SMALL: usize = 256 << 10;
const ARENA: usize = 8 << 20;
/// Mappings begin on huge-page boundaries of the file.
const HUGE_PAGE: usize = 2 << 20;

/// An allocator of shareable memory.
#[derive(Debug)]
pub struct Heap {
    file: OwnedFd,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    file_len: u64,
    arenas: Vec<Arena>,
}

#[derive(Debug)]
struct Arena {
    mapping: Arc<Mapping>,
    /// The length of each free stretch, by its offset. No two touch.
    free: BTreeMap<usize, usize>,
}

impl Arena {
    fn take(&mut self, len: usize) -> Option<usize> {
        let (&offset, &room) = self.free.iter().find(|&(_, &room)| room >= len)?;
        self.free.remove(&offset);
        if room > len {
            self.free.insert(offset + len, room - len);
        }
        Some(offset)
    }

    fn give_back(&mut self, offset: usize, len: usize) {
        let len = len + self.free.remove(&(offset + len)).unwrap_or(0);
        match self.free.range_mut(..offset).next_back() {
            Some((&before, room)) if before + *room == offset => *room += len,
            _ => drop(self.free.insert(offset, len)),
        }
    }
}

impl Heap {
    /// An empty heap.
    pub fn new() -> Result<Arc<Self>> {
        let file = rustix::fs::memfd_create("farside", MemfdFlags::CLOEXEC)
            .map_err(|cause| Error::Memory(format!("cannot create shared memory: {cause}")))?;
        Ok(Arc::new(Self { file, state: Mutex::default() }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Allocates `len` zeroed bytes.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Block> {
        let mut state = self.state();
        if len > SMALL {
            let mapping = self.grow(&mut state, len)?;
            return Ok(Block { heap: Arc::clone(self), mapping, arena: None, offset: 0, len });
        }
        let len = len.max(1).next_multiple_of(ALIGNMENT);
        loop {
            for (index, arena) in state.arenas.iter_mut().enumerate() {
                if let Some(offset) = arena.take(len) {
                    let (heap, mapping) = (Arc::clone(self), Arc::clone(&arena.mapping));
                    return Ok(Block { heap, mapping, arena: Some(index), offset, len });
                }
            }
            let mapping = self.grow(&mut state, ARENA)?;
            state.arenas.push(Arena { mapping, free: BTreeMap::from([(0, ARENA)]) });
        }
    }

    fn grow(&self, state: &mut State, len: usize) -> Result<Arc<Mapping>> {
        let failed = |cause: String| {
            Error::Memory(format!("cannot allocate {len} bytes of shared memory: {cause}"))
        };
        // The file is sparse, so the kernel would agree to any size and kill the process later.
        let system = rustix::system::sysinfo();
        let installed = (system.totalram + system.totalswap) as usize * system.mem_unit as usize;
        if len > installed {
            return Err(failed(format!("this host has only {installed} bytes")));
        }
        let end = state.file_len + len.next_multiple_of(HUGE_PAGE) as u64;
        if let Some(limit) = rustix::process::getrlimit(Resource::Fsize).current
            && end > limit
        {
            return Err(failed(format!("files are limited to {limit} bytes; raise `ulimit -f`")));
        }
        rustix::fs::ftruncate(&self.file, end).map_err(|cause| failed(cause.to_string()))?;
        let mapping = Mapping::new(self.file.as_fd(), state.file_len, len)?;
        state.file_len = end;
        Ok(Arc::new(mapping))
    }
}

/// Shareable memory, which goes back to its heap when dropped.
#[derive(Debug)]
pub struct Block {
    heap: Arc<Heap>,
    mapping: Arc<Mapping>,
    arena: Option<usize>,
    offset: usize,
    len: usize,
}

impl Block {
    /// The first byte, aligned to 64.
    pub fn base(&self) -> *mut u8 {
        self.mapping.base().wrapping_add(self.offset)
    }

    /// The number of bytes: at least what was asked for.
    pub fn size(&self) -> usize {
        self.len
    }

    /// What a neighbour needs to map this block.
    pub fn share(&self) -> Share {
        self.mapping.share().advanced(self.offset)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(arena) = self.arena {
            // SAFETY: the block owns these bytes until they are given back below.
            unsafe { self.base().write_bytes(0, self.len) };
            self.heap.state().arenas[arena].give_back(self.offset, self.len);
        } else {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let len = self.len.next_multiple_of(HUGE_PAGE) as u64;
            // This part of the file is never handed out again, so a failure only delays the release.
            let _ = rustix::fs::fallocate(&self.heap.file, punch, self.mapping.start(), len);
        }
    }
}
