//! Shared mappings of open files, and how a neighbour gets its own mapping of one.
//!
//! A process may have only so many mappings, so a neighbour maps a heap's file in *spans*, each twice
//! as long as the one before. A span may reach beyond the end of the file, and costs only addresses.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::Process;
use super::huge::HUGE_PAGE;
use crate::{Error, Result};

/// The first span ends here, and each further one at the next power of two.
const FIRST_SPAN: u64 = 32 << 20;
/// Under `ulimit -v`, addresses are scarcer than mappings until there are so many of those.
const PLENTY: usize = 8192;

/// What a neighbour needs to map some bytes of this process. The file must stay open until then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Share {
    fd: i32,
    /// So many low bits of a neighbour's mapping agree with the owner's `address`.
    aligned_bits: u16,
    /// Whether the owner is likely to share the same part again.
    recurs: u8,
    /// Whether the file is a heap's, of which more than the part may be mapped.
    is_heap: u8,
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

    /// The share of the whole part, and the bytes by which it must be [advanced](Self::advanced) to give this.
    pub(super) fn split(self) -> (Self, usize) {
        (Self { offset: 0, ..self }, self.offset as usize)
    }

    /// The share whose bytes are aligned in a neighbour as they are here, up to `align`.
    #[must_use]
    pub fn aligned(self, align: usize) -> Self {
        Self { aligned_bits: align.max(page_size()).ilog2() as u16, ..self }
    }

    /// The share of a part of a heap. If it `recurs`, a neighbour may keep it mapped for the next.
    #[must_use]
    pub(super) fn of_heap(self, recurs: bool) -> Self {
        Self { recurs: recurs.into(), is_heap: 1, ..self }
    }

    /// The span that has the whole part, as aligned as it must be. Of the parts that exist at one
    /// time, only one can cross the end of each span.
    fn span(&self) -> Option<Self> {
        let end = (self.start + 1).checked_next_power_of_two()?.max(FIRST_SPAN);
        let start = if end == FIRST_SPAN { 0 } else { end / 2 };
        let skew = self.address.wrapping_sub(self.start as usize);
        let serves = self.is_heap != 0
            && self.start + self.len <= end
            && skew.trailing_zeros() >= self.aligned_bits.into();
        // The addresses of a heap's bytes equal their offsets in its file modulo a huge page, as a rule. So one span
        // serves every alignment up to that.
        serves.then_some(Self {
            aligned_bits: self.aligned_bits.max(HUGE_PAGE.ilog2() as u16),
            recurs: 0,
            address: start as usize,
            start,
            len: end - start,
            offset: 0,
            ..*self
        })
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

    /// Maps a span, and leaves it out of core dumps, which would read all its holes.
    fn of_span(file: BorrowedFd<'_>, span: Share) -> Option<Self> {
        let mapping = Self::like(file, span).ok()?;
        // SAFETY: the mapping is new, and the advice changes none of its bytes.
        unsafe { madvise(mapping.base.cast(), mapping.size(), Advice::LinuxDontDump) }.ok()?;
        Some(mapping)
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

/// The parts of neighbours' files that are mapped here, so that a share seldom needs a mapping of its own.
#[derive(Debug, Default)]
pub struct Mappings(Mutex<Known>);

#[derive(Debug, Default)]
struct Known {
    /// By the name of their owner, as is the other map.
    parts: FxHashMap<(u64, Share), Weak<Mapping>>,
    /// The mapping of the last part that [recurs](Share::of_heap), so that a loop of windows maps it once.
    kept: FxHashMap<u64, Arc<Mapping>>,
}

impl Mappings {
    /// Maps a share of `owner`. That takes no system call while another view of its part lives.
    pub fn view(&self, owner: &Process, share: Share) -> Result<View> {
        let (part, span) = (Share { offset: 0, ..share }, share.span());
        let known = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let find = |part| known.parts.get(&(owner.name(), part))?.upgrade();
        let mapping = match span.and_then(find).or_else(|| find(part)) {
            Some(mapping) => mapping,
            None => known.map(owner, part, span)?,
        };
        Ok(View { offset: (share.start - mapping.start() + share.offset) as usize, mapping })
    }
}

impl Known {
    /// Maps `span`, or only `part` if addresses are scarce.
    fn map(&mut self, owner: &Process, part: Share, span: Option<Share>) -> Result<Arc<Mapping>> {
        let file = owner.open(part.fd, part.inode)?;
        if self.parts.len() == self.parts.capacity() {
            self.parts.retain(|_, mapping| mapping.strong_count() > 0);
        }
        let wide = span
            .filter(|_| self.parts.len() >= PLENTY || getrlimit(Resource::As).current.is_none())
            .and_then(|span| Some((span, Mapping::of_span(file.as_fd(), span)?)));
        let (key, mapping) = match wide {
            Some(wide) => wide,
            None => (part, Mapping::like(file.as_fd(), part)?),
        };
        let mapping = Arc::new(mapping);
        self.parts.insert((owner.name(), key), Arc::downgrade(&mapping));
        if part.recurs != 0 {
            self.kept.insert(owner.name(), Arc::clone(&mapping));
        }
        Ok(mapping)
    }
}
