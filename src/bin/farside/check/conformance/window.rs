//! A window of any flavour, addressed by byte offset.
#![allow(unsafe_code)]

use std::ops::Deref;

use farside::raw::{Assert, Comm, LockKind, Target, Window};
use farside::{Layout, Primitive};

use super::Run;
use super::memory::Memory;

/// No assertion.
pub const PLAIN: Assert = Assert {
    no_check: false,
    no_store: false,
    no_put: false,
    no_precede: false,
    no_succeed: false,
};

/// What lies on both sides of a window over the suite's own memory, and must stay there.
const GUARD: [u8; 64] = [0xA5; 64];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    Allocate,
    Create,
    CreateOverAllocMem,
    Shared,
    Dynamic,
}

impl Flavor {
    pub const ALL: [Self; 5] =
        [Self::Allocate, Self::Create, Self::CreateOverAllocMem, Self::Shared, Self::Dynamic];

    /// The ranks of `comm` that can have such a window with this one.
    pub fn members(self, comm: &Comm) -> Comm {
        match self {
            Self::Shared => comm.split_shared(true, 0).unwrap().unwrap(),
            _ => comm.clone(),
        }
    }
}

pub struct Exposed {
    window: Window,
    pub flavor: Flavor,
    /// This rank's part.
    pub memory: Memory,
    /// The part and its guards, unless Farside allocated the window.
    guarded: Option<Memory>,
    is_from_alloc_mem: bool,
    units: Vec<u64>,
    /// The displacement of each rank's first byte.
    starts: Vec<u64>,
}

impl Exposed {
    /// Collective. When it returns, every rank's contents are in place.
    pub fn new(run: &mut Run, contents: &[u8], unit: usize) -> Self {
        let (flavor, kind) = (run.flavor, run.kinds.window);
        // Neighbours reach the two sorts of attached memory on different paths.
        let is_from_alloc_mem = flavor == Flavor::CreateOverAllocMem
            || (flavor == Flavor::Dynamic
                && kind.flavors().contains(&Flavor::CreateOverAllocMem)
                && run.private_rng().bool());
        let (hints, comm) = (run.hints(), &run.comm);
        let size = contents.len();
        let unit = if flavor == Flavor::Dynamic { 1 } else { unit };

        let image = [&GUARD, contents, &GUARD].concat();
        let guarded = match flavor {
            Flavor::Allocate | Flavor::Shared => None,
            _ if !is_from_alloc_mem => Some(Memory::holding(kind, &image)),
            _ => {
                let base = comm.runtime().alloc_mem(image.len()).unwrap();
                // SAFETY: it stays allocated until `free`.
                let memory = unsafe { Memory::borrowed(kind, base, image.len()) };
                memory.write(0, &image);
                Some(memory)
            }
        };
        let own = guarded.as_ref().map(|memory| memory.address(GUARD.len()));
        let window = match (flavor, own) {
            (Flavor::Shared, _) => Window::allocate_shared(comm, size, unit, &hints),
            (Flavor::Dynamic, _) => Window::create_dynamic(comm, &hints),
            // SAFETY: `guarded` outlives the window.
            (_, Some(base)) => unsafe { Window::create(comm, base, size, unit, &hints) },
            (_, None) => Window::allocate(comm, size, unit, &hints),
        }
        .unwrap();

        let base = own.unwrap_or(window.base());
        // SAFETY: these are the window's bytes, which last until `free`.
        let memory = unsafe { Memory::borrowed(kind, base, size) };
        if own.is_none() {
            memory.expect(&vec![0; size], |_| "a new window".into());
            memory.write(0, contents);
        }
        let mut start = 0;
        if flavor == Flavor::Dynamic && size > 0 {
            // SAFETY: `guarded` outlives the window.
            unsafe { window.attach(base, size) }.unwrap();
            start = base as u64;
        }
        Self {
            window,
            flavor,
            memory,
            guarded,
            is_from_alloc_mem,
            units: comm.allgather_pod(&[unit as u64]).unwrap(),
            starts: comm.allgather_pod(&[start]).unwrap(),
        }
    }

    /// Collective. Every rank has `len` words of zeros.
    pub fn of_zeros(run: &mut Run, len: usize) -> Self {
        Self::new(run, &vec![0; 8 * len], 8)
    }

    /// `count` copies of `layout` from byte `offset` of `rank`'s part.
    pub fn target<'a>(
        &self,
        rank: u32,
        offset: isize,
        count: usize,
        layout: &'a Layout,
    ) -> Target<'a> {
        let unit = self.units[rank as usize] as isize;
        assert_eq!(offset % unit, 0);
        Target {
            rank,
            displacement: self.starts[rank as usize] as isize + offset / unit,
            count,
            layout,
        }
    }

    /// `count` 64-bit words from word `first` of `rank`'s part.
    pub fn words(&self, rank: u32, first: usize, count: usize) -> Target<'static> {
        self.target(rank, 8 * first as isize, count, Layout::of(Primitive::U64))
    }

    pub fn barrier(&self) {
        self.comm().barrier().unwrap();
    }

    /// Calls `access` under this rank's own lock, which orders it with peers' passive epochs.
    pub fn locked<T>(&self, access: impl FnOnce(&Memory) -> T) -> T {
        let rank = self.comm().rank();
        self.lock(LockKind::Exclusive, rank, PLAIN).unwrap();
        let result = access(&self.memory);
        self.unlock(rank).unwrap();
        result
    }

    /// Collective. Fails if a byte next to the window has changed.
    pub fn free(self) {
        let runtime = self.comm().runtime().clone();
        self.window.free().unwrap();
        let Some(guarded) = self.guarded else { return };
        for offset in [0, guarded.len() - GUARD.len()] {
            let found = guarded.read(offset, GUARD.len());
            assert_eq!(found, GUARD, "the bytes next to the window");
        }
        if self.is_from_alloc_mem {
            // SAFETY: the window over it is freed.
            unsafe { runtime.free_mem(guarded.address(0)) }.unwrap();
        }
    }
}

impl Deref for Exposed {
    type Target = Window;

    fn deref(&self) -> &Window {
        &self.window
    }
}
