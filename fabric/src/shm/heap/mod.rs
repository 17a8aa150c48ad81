//! The memory of this process that neighbours can map.
//!
//! A heap is one sparse, unnamed file, so any number of blocks costs one descriptor. Blocks are cut
//! from *segments*, which are mapped parts of that file. Freed memory is *dirty*: it keeps its pages
//! for the next block, until there is too much of it. All other free memory is a hole in the file.
//!
//! The allocator crates keep their books inside the memory. That would make untouched pages resident,
//! and they cannot say which pages may be given back. So the books are ranges, and lie outside.
#![allow(unsafe_code)]

mod fork;
mod room;
mod segment;
mod space;

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rangemap::RangeSet;
use rustix::fs::MemfdFlags;
use rustix::param::page_size;
use rustix::process::Resource;
use smallvec::SmallVec;

pub use fork::OnFork;
use segment::Segment;
use space::FreeSpace;

use super::Share;
use super::huge::HUGE_PAGE;
use crate::{Error, Result, stdio};

/// Every block begins on a cache line, and one of `PAGED` bytes or more on a page.
pub const ALIGNMENT: usize = 64;
const PAGED: usize = 64 << 10;
/// The size of a segment that many blocks share. A block of over a quarter of it gets its own.
const ARENA: usize = 8 << 20;
/// A heap keeps so many dirty bytes, or twice its largest block if that is at most `LARGEST_KEPT`.
/// glibc's malloc has the same upper limits.
const KEPT: usize = 16 << 20;
const LARGEST_KEPT: usize = 32 << 20;
/// So many of the latest blocks of up to `LARGEST_SPARE` bytes stay whole when they are freed.
const SPARES: usize = 4;
const LARGEST_SPARE: usize = 512 << 10;

/// What a new block holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Zeros.
    Zeros,
    /// Whatever an earlier block left.
    Any,
}

/// An allocator of shareable memory.
#[derive(Debug)]
pub struct Heap {
    state: Mutex<State>,
    generation: fork::Generation,
}

#[derive(Debug)]
struct State {
    file: Arc<File>,
    file_len: usize,
    /// The offsets in the file that no segment has.
    vacant: FreeSpace,
    on_fork: OnFork,
    /// By address, as are the ranges below.
    segments: BTreeMap<usize, Segment>,
    free: FreeSpace,
    dirty: RangeSet<usize>,
    dirty_bytes: usize,
    most_dirty_bytes: usize,
    /// Neither free nor in use, oldest first. A loop takes them again without any bookkeeping.
    spares: SmallVec<[Range<usize>; SPARES]>,
}

impl Heap {
    /// An empty heap.
    pub fn new(on_fork: OnFork) -> Result<Arc<Self>> {
        stdio::occupy_closed();
        let file = rustix::fs::memfd_create("farside", MemfdFlags::CLOEXEC)
            .map_err(|cause| Error::Memory(format!("cannot create shared memory: {cause}")))?;
        let mut vacant = FreeSpace::default();
        vacant.insert(0..isize::MAX as usize);
        let state = Mutex::new(State {
            file: Arc::new(file.into()),
            file_len: 0,
            vacant,
            on_fork,
            segments: BTreeMap::new(),
            free: FreeSpace::default(),
            dirty: RangeSet::new(),
            dirty_bytes: 0,
            most_dirty_bytes: KEPT,
            spares: SmallVec::new(),
        });
        Ok(Arc::new(Self { state, generation: fork::Generation::current() }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Allocates `len` zeroed bytes.
    pub fn zeroed(self: &Arc<Self>, len: usize) -> Result<Block> {
        self.allocate(len, ALIGNMENT, Contents::Zeros)
    }

    /// Allocates `len` bytes at a multiple of `align`, a power of two, here and in every neighbour.
    pub fn allocate(
        self: &Arc<Self>,
        len: usize,
        align: usize,
        contents: Contents,
    ) -> Result<Block> {
        let failed = |cause: &str| {
            Error::Memory(format!("cannot allocate {len} bytes of shared memory: {cause}"))
        };
        if self.generation != fork::Generation::current() {
            return Err(failed("this process is a forked child of the rank"));
        }
        let grain = if len < PAGED { ALIGNMENT } else { page_size() };
        let size = len.clamp(1, isize::MAX as usize).next_multiple_of(grain);
        let (mut state, align) = (self.state(), align.max(grain));
        let fits = |spare: &Range<usize>| spare.len() == size && spare.start & (align - 1) == 0;
        let bytes = match state.spares.iter().rposition(fits) {
            Some(index) if contents == Contents::Any || size < PAGED => {
                let spare = state.spares.remove(index);
                if contents == Contents::Zeros {
                    // SAFETY: the block has not been handed out yet.
                    unsafe { state.segment_at(spare.start).clear(spare.clone()) };
                }
                spare
            }
            _ => state.take(size, align, contents).map_err(|cause| failed(&cause))?,
        };
        Ok(Block { heap: Arc::clone(self), bytes, align })
    }
}

impl State {
    fn segment_at(&self, address: usize) -> &Segment {
        self.segments.range(..=address).next_back().expect("the address is the heap's").1
    }

    fn take(
        &mut self,
        len: usize,
        align: usize,
        contents: Contents,
    ) -> Result<Range<usize>, String> {
        // Their pages may be the very ones that this block should get.
        while let Some(spare) = self.spares.pop() {
            self.give_back(spare);
        }
        let start =
            self.free.take(len, align).map_or_else(|| self.take_from_new(len, align), Ok)?;
        self.reuse(start..start + len, contents);
        Ok(start..start + len)
    }

    fn take_from_new(&mut self, len: usize, align: usize) -> Result<usize, String> {
        let preferred = if len > ARENA / 4 { len } else { ARENA - page_size() };
        // A neighbour's span can serve an aligned block only if that is as aligned in the file.
        let boundary = align.max(HUGE_PAGE);
        let bytes = self.grow(preferred, boundary, boundary).or_else(|_| {
            self.release_dirty();
            self.grow(len.next_multiple_of(page_size()), align, HUGE_PAGE)
        })?;
        self.free.insert(bytes.start + len..bytes.end);
        Ok(bytes.start)
    }

    /// Adds a segment at a multiple of `boundary` in the file, and returns its `len` bytes.
    fn grow(&mut self, len: usize, align: usize, boundary: usize) -> Result<Range<usize>, String> {
        // The file is sparse, so the kernel would agree to any size and kill the process later.
        let system = rustix::system::sysinfo();
        let installed = (system.totalram + system.totalswap) as usize * system.mem_unit as usize;
        if len > installed {
            return Err(format!("this host has only {installed} bytes"));
        }
        let span = Segment::span(len).next_multiple_of(HUGE_PAGE);
        let start = self.vacant.take(span, boundary).ok_or("its file is full")?;
        let segment = self.extend_file(start + span).and_then(|()| {
            Segment::new(&self.file, start..start + span, len, align, self.on_fork)
                .map_err(|error| error.to_string())
        });
        let segment = segment.inspect_err(|_| self.vacant.insert(start..start + span))?;
        let bytes = segment.bytes();
        self.segments.insert(bytes.start, segment);
        Ok(bytes)
    }

    fn extend_file(&mut self, len: usize) -> Result<(), String> {
        if len > self.file_len {
            if let Some(limit) = rustix::process::getrlimit(Resource::Fsize).current
                && len as u64 > limit
            {
                return Err(format!("files are limited to {limit} bytes; raise `ulimit -f`"));
            }
            rustix::fs::ftruncate(&self.file, len as u64).map_err(|cause| cause.to_string())?;
            self.file_len = len;
        }
        Ok(())
    }

    /// Gives a new block its contents, and takes its bytes out of the dirty ones.
    fn reuse(&mut self, bytes: Range<usize>, contents: Contents) {
        for dirty in self.dirty.overlapping(&bytes) {
            let overlap = dirty.start.max(bytes.start)..dirty.end.min(bytes.end);
            self.dirty_bytes -= overlap.len();
            if contents == Contents::Zeros {
                // SAFETY: the block has not been handed out yet.
                unsafe { self.segment_at(bytes.start).clear(overlap) };
            }
        }
        self.dirty.remove(bytes);
    }

    fn retire(&mut self, bytes: Range<usize>) {
        if bytes.len() > LARGEST_SPARE {
            return self.give_back(bytes);
        }
        if self.spares.len() == SPARES {
            let oldest = self.spares.remove(0);
            self.give_back(oldest);
        }
        self.spares.push(bytes);
    }

    fn give_back(&mut self, bytes: Range<usize>) {
        if bytes.len() > LARGEST_KEPT {
            self.free.insert(bytes.clone());
            return self.release(bytes);
        }
        self.most_dirty_bytes = self.most_dirty_bytes.max(2 * bytes.len());
        if self.dirty_bytes + bytes.len() > self.most_dirty_bytes {
            self.release_dirty();
        }
        self.dirty_bytes += bytes.len();
        self.dirty.insert(bytes.clone());
        self.free.insert(bytes);
    }

    fn release_dirty(&mut self) {
        while let Some(bytes) = self.dirty.first().cloned() {
            self.release(bytes);
        }
    }

    /// Returns the whole stretch of free memory around `bytes` to the system, and its segment too
    /// if that is empty.
    fn release(&mut self, bytes: Range<usize>) {
        let stretch = self.free.around(bytes.start).expect("the bytes are free");
        self.reuse(stretch.clone(), Contents::Any);
        let segment = self.segment_at(stretch.start);
        // SAFETY: no block has these bytes.
        unsafe { segment.discard(stretch.clone()) };
        if segment.bytes() == stretch {
            self.vacant.insert(segment.extent());
            self.segments.remove(&stretch.start);
            self.free.remove(stretch);
        }
    }
}

/// Shareable memory, which goes back to its heap when dropped.
#[derive(Debug)]
pub struct Block {
    heap: Arc<Heap>,
    bytes: Range<usize>,
    align: usize,
}

impl Block {
    /// The first byte.
    pub fn base(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.bytes.start)
    }

    /// The number of bytes: at least what was asked for.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// What a neighbour needs to map this block.
    pub fn share(&self) -> Share {
        let state = self.heap.state();
        let segment = state.segment_at(self.bytes.start);
        let is_kept = segment.bytes().len() <= LARGEST_KEPT;
        segment.share(self.bytes.start).aligned(self.align).of_heap(is_kept)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // A forked child must leave the file alone, since that is its parent's memory.
        if self.heap.generation == fork::Generation::current() {
            self.heap.state().retire(self.bytes.clone());
        }
    }
}

#[cfg(test)]
mod tests;
