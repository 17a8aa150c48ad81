//! A device for tests, whose memory faults when the CPU touches it.
//!
//! Its addresses are pages with no access. Their bytes lie elsewhere, in shared memory, so that
//! handles work between processes. A copy happens only when it is waited for, and one that breaks
//! a rule of the real drivers panics.
//!
//! It exists if `FARSIDE_TEST_DEVICE` is set: to its bytes of memory, then any of `,storage` (it
//! has a library for storage), `,rdma` (NICs reach it), `,no-ipc` (it opens no handle) and
//! `,no-oversubscription`.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{env, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::{Abilities, Driver, End, FileCopy, Grid, Handle, Kind, MAX_PITCH, Vendor};
use crate::shm::{Heap, Mappings, OnFork, Process, Share};
use crate::transport::Interface;
use crate::{Error, Result};

const SETTING: &str = "FARSIDE_TEST_DEVICE";
const PAGE: usize = 4096;

pub(super) static VENDOR: Vendor = Vendor {
    name: "test",
    libraries: &[],
    is_offered: || env::var_os(SETTING).is_some(),
    load: Pretend::load,
    driver: OnceLock::new(),
};
static STATE: Mutex<State> = Mutex::new(State {
    allocations: BTreeMap::new(),
    used: 0,
    resident: VecDeque::new(),
    late_copies: Vec::new(),
});

thread_local! {
    /// The copies that this thread has started.
    static STARTED: RefCell<Vec<Grid>> = const { RefCell::new(Vec::new()) };
}

struct State {
    allocations: BTreeMap<usize, Allocation>,
    /// The bytes of this process's device memory.
    used: usize,
    /// The managed pages on the device, oldest first.
    resident: VecDeque<usize>,
    /// The program's copies that have not landed.
    late_copies: Vec<(usize, Vec<u8>)>,
}

struct Allocation {
    kind: Kind,
    len: usize,
    /// Where the bytes really are, and what keeps them there.
    hidden: usize,
    _keeper: Box<dyn Any + Send>,
    share: Share,
    mapped_remotely: bool,
}

/// What a handle holds.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Export {
    len: usize,
    pid: u64,
    share: Share,
}

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    fn find(&mut self, address: usize) -> Option<(usize, &mut Allocation)> {
        let (&start, found) = self.allocations.range_mut(..=address).next_back()?;
        (address - start < found.len && found.kind != Kind::Pinned).then_some((start, found))
    }

    /// Where `len` bytes of one allocation really are.
    fn reveal(&mut self, address: usize, len: usize) -> usize {
        let (start, found) = self.find(address).expect("the address is the device's");
        assert!(address - start + len <= found.len, "{len} bytes reach beyond their allocation");
        found.hidden + (address - start)
    }

    fn add(&mut self, allocation: Allocation) -> Result<usize> {
        let Allocation { kind, len, hidden, .. } = allocation;
        let address = if kind == Kind::Pinned {
            hidden
        } else {
            // SAFETY: the kernel chooses the address, so nothing is replaced.
            unsafe { mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), MapFlags::PRIVATE) }
                .map_err(|cause| Error::Memory(cause.to_string()))?
                .expose_provenance()
        };
        self.allocations.insert(address, allocation);
        Ok(address)
    }

    fn remove(&mut self, address: usize) -> Allocation {
        let gone = self.allocations.remove(&address).expect("it begins an allocation");
        self.resident.retain(|page| !(address..address + gone.len).contains(&(page * PAGE)));
        if gone.kind != Kind::Pinned {
            // SAFETY: `add` mapped these pages, and they hold nothing.
            unsafe { munmap(at(address).cast(), gone.len) }.expect("they are mapped");
        }
        gone
    }
}

fn at(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

/// Copies `bytes` to `address` as `hipMemcpy` may: they land only when somebody waits for them.
pub fn copy_late(address: usize, bytes: &[u8]) {
    state().late_copies.push((address, bytes.to_vec()));
}

/// Whether the managed page of `address` has been prefetched to the device, and is still there.
pub fn is_resident(address: usize) -> bool {
    state().resident.contains(&(address / PAGE))
}

/// Whether the device has been told to map the managed memory at `address` remotely.
pub fn is_mapped_remotely(address: usize) -> bool {
    state().find(address).is_some_and(|(_, found)| found.mapped_remotely)
}

struct Pretend {
    memory: usize,
    options: Vec<String>,
    heap: Arc<Heap>,
    mappings: Mappings,
}

impl Pretend {
    fn load() -> Result<Box<dyn Driver>> {
        let setting = env::var(SETTING).unwrap_or_default();
        let mut words = setting.split(',');
        let memory = words.next().and_then(|bytes| bytes.parse().ok());
        let options: Vec<_> = words.map(String::from).collect();
        let known =
            |word: &String| ["storage", "rdma", "no-ipc", "no-oversubscription"].contains(&&**word);
        let memory = memory.filter(|_| options.iter().all(known)).ok_or_else(|| {
            Error::Setting(format!("{SETTING}={setting} is not a number of bytes with options"))
        })?;
        let heap = Heap::new(OnFork::Share)?;
        Ok(Box::new(Self { memory, options, heap, mappings: Mappings::default() }))
    }

    fn has(&self, option: &str) -> bool {
        self.options.iter().any(|word| word == option)
    }
}

impl Driver for Pretend {
    fn name(&self) -> &'static str {
        VENDOR.name
    }

    fn count(&self) -> Result<u32> {
        Ok(1)
    }

    fn current(&self) -> u32 {
        0
    }

    fn abilities(&self, _: u32) -> Result<Abilities> {
        let (name, oversubscribes) = ("test device".into(), !self.has("no-oversubscription"));
        Ok(Abilities { name, memory: self.memory, managed: true, oversubscribes })
    }

    fn available(&self, _: u32) -> Result<usize> {
        Ok(self.memory - state().used)
    }

    fn allocate(&self, _: u32, kind: Kind, len: usize) -> Result<usize> {
        let (mut state, taken) = (state(), if kind == Kind::Device { len } else { 0 });
        if taken > self.memory - state.used {
            return Err(Error::Memory("the test device is out of memory".into()));
        }
        let block = self.heap.zeroed(len)?;
        // SAFETY: the block is new, and has these bytes. A driver does not hand out zeros either.
        unsafe { block.base().write_bytes(0xDD, len.min(PAGE)) };
        let (hidden, share) = (block.base().expose_provenance(), block.share());
        let _keeper = Box::new(block);
        let address =
            state.add(Allocation { kind, len, hidden, _keeper, share, mapped_remotely: false })?;
        state.used += taken;
        Ok(address)
    }

    unsafe fn free(&self, _: u32, kind: Kind, address: usize) -> Result<()> {
        let mut state = state();
        let gone = state.remove(address);
        assert!(gone.kind == kind && gone.share.is_some(), "it was not allocated as {kind:?}");
        state.used -= if kind == Kind::Device { gone.len } else { 0 };
        Ok(())
    }

    fn locate(&self, address: usize) -> Option<(u32, Kind, Range<usize>)> {
        state().find(address).map(|(start, found)| (0, found.kind, start..start + found.len))
    }

    fn await_program(&self, _: u32, _: usize) -> Result<()> {
        let mut state = state();
        for (address, bytes) in std::mem::take(&mut state.late_copies) {
            let hidden = state.reveal(address, bytes.len());
            // SAFETY: the bytes lie in one allocation, and the program may write them.
            unsafe { at(hidden).copy_from(bytes.as_ptr(), bytes.len()) };
        }
        Ok(())
    }

    unsafe fn zero(&self, _: u32, address: usize, len: usize) -> Result<()> {
        let hidden = state().reveal(address, len);
        // SAFETY: the bytes lie in one allocation, and the caller may write them.
        unsafe { at(hidden).write_bytes(0, len) };
        Ok(())
    }

    unsafe fn copy(&self, _: u32, grid: &Grid) -> Result<()> {
        assert!(grid.bytes() > 0 && !(grid.to.on_host && grid.from.on_host), "{grid:?}");
        let mut state = state();
        let mut reveal = |end: End| {
            let fits = (grid.width..=MAX_PITCH).contains(&end.pitch) && end.rows >= grid.height;
            assert!(fits || grid.is_row(), "a bad pitch in {grid:?}");
            let len = end.row(grid.depth - 1, grid.height - 1) + grid.width - end.address;
            assert_eq!(state.find(end.address).is_none(), end.on_host, "{grid:?}");
            if end.on_host { end } else { End { address: state.reveal(end.address, len), ..end } }
        };
        let grid = Grid { to: reveal(grid.to), from: reveal(grid.from), ..*grid };
        STARTED.with_borrow_mut(|started| started.push(grid));
        Ok(())
    }

    fn wait(&self, _: u32) -> Result<()> {
        for Grid { to, from, width, .. } in STARTED.take().into_iter().flat_map(Grid::rows) {
            // SAFETY: whoever started the copy vouches for its rows until now.
            unsafe { at(to.address).copy_from(at(from.address), width) };
        }
        Ok(())
    }

    fn export(&self, _: u32, address: usize) -> Result<Handle> {
        let Allocation { kind, len, share, .. } = state().allocations[&address];
        assert_eq!(kind, Kind::Device, "only device memory has a handle");
        Ok(bytemuck::cast(Export { len, pid: std::process::id().into(), share }))
    }

    fn import(&self, _: u32, handle: &Handle) -> Result<usize> {
        let Export { len, pid, share } = bytemuck::pod_read_unaligned(handle);
        if self.has("no-ipc") || !share.is_some() {
            return Err(Error::Unavailable("the test device cannot open this handle".into()));
        }
        assert_ne!(pid as u32, std::process::id(), "a process cannot open its own handle");
        let view = self.mappings.view(&Process::with_pid(pid as u32), share)?;
        state().add(Allocation {
            kind: Kind::Device,
            len,
            hidden: view.base().expose_provenance(),
            _keeper: Box::new(view),
            share: Share::default(),
            mapped_remotely: false,
        })
    }

    unsafe fn close(&self, _: u32, address: usize) -> Result<()> {
        assert!(!state().remove(address).share.is_some(), "it was not imported");
        Ok(())
    }

    fn open_to_nics(&self, _: u32, address: usize) -> Result<(Interface, usize)> {
        if !self.has("rdma") {
            return Err(Error::Unavailable("no NIC reaches the test device".into()));
        }
        let mut state = state();
        assert!(state.find(address).is_some_and(|(_, found)| found.kind == Kind::Device));
        Ok((Interface::Host, state.reveal(address, 1)))
    }

    fn lend_thread(&self, _: u32, work: &mut dyn FnMut()) -> Result<()> {
        work();
        Ok(())
    }

    fn prefetch(&self, _: u32, bytes: Range<usize>, to_host: bool) -> Result<()> {
        let (mut state, pages) = (state(), bytes.start / PAGE..bytes.end.div_ceil(PAGE));
        state.reveal(bytes.start, bytes.len());
        assert!(state.find(bytes.start).is_some_and(|(_, found)| found.kind == Kind::Managed));
        state.resident.retain(|page| !pages.contains(page));
        state.resident.extend(pages.filter(|_| !to_host));
        let evicted = state.resident.len().saturating_sub((self.memory - state.used) / PAGE);
        state.resident.drain(..evicted);
        Ok(())
    }

    fn map_remotely(&self, _: u32, bytes: Range<usize>) -> Result<()> {
        state().find(bytes.start).expect("the address is the device's").1.mapped_remotely = true;
        Ok(())
    }

    fn storage_library(&self) -> Result<&'static str> {
        let missing = || Error::Unavailable("the test device has no library for storage".into());
        self.has("storage").then_some("test").ok_or_else(missing)
    }

    unsafe fn copy_file(&self, _: u32, copy: FileCopy<'_>) -> Result<()> {
        use std::os::fd::AsRawFd;

        self.storage_library()?;
        let FileCopy { file, offset, address, len, writes } = copy;
        let hidden = state().reveal(address, len);
        // SAFETY: the bytes lie in one allocation, and no test races with a transfer.
        let bytes = unsafe { std::slice::from_raw_parts_mut(at(hidden), len) };
        // Like the real libraries it takes any alignment, and so it opens the file without O_DIRECT.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let moved = File::options().read(!writes).write(writes).open(path).and_then(|file| {
            if writes {
                file.write_all_at(bytes, offset)
            } else {
                file.read_exact_at(bytes, offset)
            }
        });
        moved.map_err(|cause| Error::Unavailable(cause.to_string()))
    }
}
