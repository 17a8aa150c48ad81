//! Gives a forked child its own copy of a heap's memory, as it gets one of malloc's.
//!
//! The kernel copies no shared mapping. So the pages that have been touched are copied just before
//! the fork, and the child puts the copy in their place. `system`, `popen` and `posix_spawn` do not
//! fork in this sense, and cost nothing.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use super::room;
use super::segment::Pages;

/// The bytes that are copied between two looks at the room, which other ranks may be taking too.
const PIECE: usize = 64 << 20;

/// What a forked child gets of a heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnFork {
    /// A copy as of the fork.
    Copy,
    /// The memory itself.
    Share,
}

type Registry = BTreeMap<usize, Pages>;

/// The segments to copy, by address. A thread that forks holds the lock throughout.
static COPIED: Mutex<Registry> = Mutex::new(BTreeMap::new());
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static FORKING: Cell<Option<Fork>> = const { Cell::new(None) };
}

/// Installs the handlers as the library is loaded. The program's own then come later, so they run
/// before the copy is made, and in the child after it is in place.
#[used]
#[unsafe(link_section = ".init_array")]
static INSTALL: extern "C" fn() = {
    extern "C" fn install() {
        // SAFETY: the handlers are sound in any thread, and the child's takes no lock.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    }
    install
};

fn registry() -> MutexGuard<'static, Registry> {
    COPIED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Tells a process from its forked children, with no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    pub fn current() -> Self {
        Self(GENERATION.load(Relaxed))
    }
}

/// Has every fork copy some pages, until it is dropped. They must stay mapped for so long.
#[derive(Debug)]
pub struct Copied(usize);

impl Copied {
    pub fn new(pages: Pages) -> Self {
        let address = pages.bytes.start;
        registry().insert(address, pages);
        Self(address)
    }
}

impl Drop for Copied {
    fn drop(&mut self) {
        registry().remove(&self.0);
    }
}

/// A fork in progress.
struct Fork {
    registry: MutexGuard<'static, Registry>,
    /// For each segment, unless there was no room for it.
    copies: Vec<Option<*mut c_void>>,
}

/// A private copy of `pages`, if there is room for one.
fn copy(pages: &Pages) -> Option<*mut c_void> {
    let (len, access) = (pages.bytes.len(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the kernel chooses the address, and nothing else knows of the mapping.
    unsafe {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        let copy = mm::mmap_anonymous(ptr::null_mut(), len, access, flags).ok()?;
        if fill(std::slice::from_raw_parts_mut(copy.cast(), len), pages).is_none() {
            let _ = mm::munmap(copy, len);
            return None;
        }
        Some(copy)
    }
}

fn fill(copy: &mut [u8], pages: &Pages) -> Option<()> {
    let touched: Vec<_> = pages.touched(pages.bytes.clone()).collect();
    let (mut left, mut unchecked) = (touched.iter().map(Range::len).sum::<usize>(), 0);
    for Range { start, end } in touched {
        for address in (start..end).step_by(PIECE) {
            let len = PIECE.min(end - address);
            if unchecked < len {
                (left <= room::available("/".as_ref())).then_some(())?;
                unchecked = PIECE;
            }
            pages.read(address, &mut copy[address - pages.bytes.start..][..len]).ok()?;
            (left, unchecked) = (left - len, unchecked - len);
        }
    }
    Some(())
}

extern "C" fn before() {
    let registry = registry();
    let copies = registry.values().map(copy).collect();
    FORKING.set(Some(Fork { registry, copies }));
}

extern "C" fn in_parent() {
    let Some(Fork { registry, copies }) = FORKING.take() else { return };
    for (pages, copy) in registry.values().zip(copies) {
        // SAFETY: `before` mapped it, and nothing else knows of it.
        let _ = copy.map(|copy| unsafe { mm::munmap(copy, pages.bytes.len()) });
    }
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    let Some(Fork { mut registry, copies }) = FORKING.take() else { return };
    for (Pages { bytes, .. }, copy) in std::mem::take(&mut *registry).into_values().zip(copies) {
        let (place, len) = (ptr::with_exposed_provenance_mut(bytes.start), bytes.len());
        // SAFETY: the copy has the bytes that it replaces, and this is the child's only thread.
        unsafe {
            let put = |copy| mm::mremap_fixed(copy, len, len, MremapFlags::MAYMOVE, place).ok();
            // Without a copy, a child that only calls `exec` is unharmed, and any other faults.
            if copy.and_then(put).is_none() {
                let _ = mm::mprotect(place, len, MprotectFlags::empty());
            }
        }
    }
}
