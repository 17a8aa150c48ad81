//! Shared mappings of open files, and how a neighbour gets its own mapping of one.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytemuck::{Pod, Zeroable};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use rustix::param::page_size;

use super::Process;
use crate::{Error, Result};

/// What a neighbour needs to map some bytes of this process. The file must stay open until then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Share {
    fd: i32,
    /// So many low bits of a neighbour's mapping agree with the owner's `address`.
    aligned_bits: u16,
    /// Whether the owner is likely to share the same part again.
    recurs: u16,
    address: usize,
    inode: u64,
    /// The part of the file to map. Many small shares name the same part.
    start: u64,
    len: u64,
    /// Where the bytes lie in that part.
    offset: u64,
}

impl Share {
    /// Whether this names memory; the default does not.
    pub fn is_some(&self) -> bool {
        self.len != 0
    }

    /// The share that begins `bytes` later.
    #[must_use]
    pub fn advanced(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes as u64, ..self }
    }

    /// The share whose bytes are aligned in a neighbour as they are here, up to `align`.
    #[must_use]
    pub fn aligned(self, align: usize) -> Self {
        Self { aligned_bits: align.max(page_size()).ilog2() as u16, ..self }
    }

    /// The share of a part that a neighbour may keep mapped after its use, for the next.
    #[must_use]
    pub(super) fn recurring(self, recurs: bool) -> Self {
        Self { recurs: recurs.into(), ..self }
    }
}

/// A readable, writable, shared mapping of a part of a file.
#[derive(Debug)]
pub struct Mapping {
    base: *mut u8,
    share: Share,
}

// SAFETY: a mapping only hands out its address, and may be unmapped from any thread.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` bytes, at least one, from the page-aligned offset `start` of `file`. The address is
    /// a multiple of `align`, a power of two.
    pub fn new(file: BorrowedFd<'_>, start: u64, len: usize, align: usize) -> Result<Self> {
        Self::like(file, Share { start, len: len as u64, ..Share::default() }.aligned(align))
    }

    /// Maps the part of `file` that `model` names, as aligned as that is.
    fn like(file: BorrowedFd<'_>, model: Share) -> Result<Self> {
        let (len, align) = (model.len as usize, 1_usize << model.aligned_bits);
        let failed = |cause| Error::Memory(format!("cannot map {len} bytes: {cause}"));
        let inode = rustix::fs::fstat(file).map_err(failed)?.st_ino;
        let map = |at, placement| {
            let (access, flags) =
                (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | placement);
            // SAFETY: either the kernel chooses the address, or only a reservation is replaced.
            unsafe { mmap(at, len, access, flags, file, model.start) }
        };
        let base = if align <= page_size() {
            map(ptr::null_mut(), MapFlags::empty())
        } else {
            reserve(len, align, model.address).and_then(|at| map(at, MapFlags::FIXED))
        };
        let (base, fd) = (base.map_err(failed)?.cast::<u8>(), file.as_raw_fd());
        Ok(Self { base, share: Share { fd, address: base.addr(), inode, offset: 0, ..model } })
    }

    /// The first byte.
    pub fn base(&self) -> *mut u8 {
        self.base
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.share.len as usize
    }

    /// The offset of the first byte in the file.
    pub fn start(&self) -> u64 {
        self.share.start
    }

    /// What a neighbour needs to map the same bytes.
    pub fn share(&self) -> Share {
        self.share
    }
}

/// Reserves `len` bytes at an address that equals `model` modulo `align`.
fn reserve(len: usize, align: usize, model: usize) -> rustix::io::Result<*mut std::ffi::c_void> {
    let len = len.next_multiple_of(page_size());
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the kernel chooses the address, and only the ends of that new mapping are unmapped.
    unsafe {
        let first = mmap_anonymous(ptr::null_mut(), len + align, ProtFlags::empty(), flags)?;
        let before = model.wrapping_sub(first.addr()) % align;
        if before > 0 {
            munmap(first, before)?;
        }
        munmap(first.byte_add(before + len), align - before)?;
        Ok(first.byte_add(before))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and every user holds the mapping.
        let _ = unsafe { munmap(self.base.cast(), self.size()) };
    }
}

/// A neighbour's bytes, mapped into this process.
#[derive(Clone, Debug)]
pub struct View {
    mapping: Arc<Mapping>,
    offset: usize,
}

impl View {
    /// The first byte.
    pub fn base(&self) -> *mut u8 {
        self.mapping.base.wrapping_add(self.offset)
    }
}

/// The parts of neighbours' files that are mapped here, so that small shares need no mapping each.
#[derive(Debug, Default)]
pub struct Mappings(Mutex<Known>);

#[derive(Debug, Default)]
struct Known {
    /// By the name of their owner, as is the other map.
    parts: HashMap<(u64, Share), Weak<Mapping>>,
    /// The last [recurring](Share::recurring) part, so that a loop of windows maps it once.
    kept: HashMap<u64, Arc<Mapping>>,
}

impl Mappings {
    /// Maps a share of `owner`.
    pub fn view(&self, owner: &Process, share: Share) -> Result<View> {
        let part = (owner.name(), Share { offset: 0, ..share });
        let Known { parts, kept } = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mapping = if let Some(mapping) = parts.get(&part).and_then(Weak::upgrade) {
            mapping
        } else {
            let file = owner.open(share.fd, share.inode)?;
            let mapping = Arc::new(Mapping::like(file.as_fd(), share)?);
            if parts.len() == parts.capacity() {
                parts.retain(|_, mapping| mapping.strong_count() > 0);
            }
            parts.insert(part, Arc::downgrade(&mapping));
            if share.recurs != 0 {
                kept.insert(owner.name(), Arc::clone(&mapping));
            }
            mapping
        };
        Ok(View { mapping, offset: share.offset as usize })
    }
}
