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
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use super::segment::Pages;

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

fn registry() -> MutexGuard<'static, Registry> {
    COPIED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Tells a process from its forked children, with no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    pub fn current() -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers are sound in any thread, and the child's takes no lock.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
        });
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

/// The bytes that the host can give a process without swapping.
fn available_bytes() -> Option<usize> {
    let report = std::fs::read_to_string("/proc/meminfo").ok()?;
    let (_, rest) = report.split_once("MemAvailable:")?;
    Some(rest.split_whitespace().next()?.parse::<usize>().ok()? << 10)
}

/// A private copy of `pages`, if that takes no more than `room`.
fn copy(pages: &Pages, room: &mut usize) -> Option<*mut c_void> {
    let touched: Vec<_> = pages.touched(pages.bytes.clone()).collect();
    *room = room.checked_sub(touched.iter().map(Range::len).sum())?;
    let (access, flags) =
        (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: the kernel chooses the address. The registry's lock keeps the original mapped.
    unsafe {
        let copy = mm::mmap_anonymous(ptr::null_mut(), pages.bytes.len(), access, flags).ok()?;
        for bytes in touched {
            let to = copy.byte_add(bytes.start - pages.bytes.start);
            to.copy_from_nonoverlapping(ptr::with_exposed_provenance(bytes.start), bytes.len());
        }
        Some(copy)
    }
}

extern "C" fn before() {
    let (registry, mut room) = (registry(), available_bytes().unwrap_or(usize::MAX));
    let copies = registry.values().map(|pages| copy(pages, &mut room)).collect();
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
