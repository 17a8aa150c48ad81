//! A window of 64-bit words, for tests that are not about datatypes or kinds of memory.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};

use farside::raw::{Buffer, Comm, Hints, Target, Window};
use farside::{Layout, Op, Primitive};

/// Every rank's `mine`, in rank order.
pub fn all_gather(comm: &Comm, mine: u64) -> Vec<u64> {
    let mut all = vec![0; comm.size() as usize];
    all[comm.rank() as usize] = mine;
    comm.allreduce_pod(&mut all, Op::Sum).unwrap();
    all
}

/// `count` words from word `index` of `rank`'s window.
pub fn word_at(rank: u32, index: usize, count: usize) -> Target<'static> {
    Target { rank, displacement: index as isize, count, layout: Layout::of(Primitive::U64) }
}

/// A window whose displacements count words. It starts as zeros.
pub struct Words {
    window: Window,
    own_memory: Vec<AtomicU64>,
}

impl Words {
    /// Over memory that Farside allocates, which neighbours map.
    pub fn allocate(comm: &Comm, len: usize) -> Self {
        Self {
            window: Window::allocate(comm, 8 * len, 8, &Hints::new()).unwrap(),
            own_memory: Vec::new(),
        }
    }

    /// Over this process's heap, which neighbours cannot map.
    pub fn create(comm: &Comm, len: usize) -> Self {
        let own_memory: Vec<_> = (0..len).map(|_| AtomicU64::new(0)).collect();
        let base = own_memory.as_ptr().cast_mut().cast();
        // SAFETY: the words allow shared writes, and `drop` frees the window before them.
        let window = unsafe { Window::create(comm, base, 8 * len, 8, &Hints::new()) }.unwrap();
        Self { window, own_memory }
    }

    /// One window of each of the two kinds, in turn.
    pub fn each(comm: &Comm, len: usize) -> impl Iterator<Item = Self> {
        let kinds = [Self::allocate, Self::create];
        kinds.into_iter().map(move |make| make(comm, len))
    }

    fn local(&self) -> &[AtomicU64] {
        if self.window.size() == 8 * self.own_memory.len() {
            return &self.own_memory;
        }
        // SAFETY: an allocated window is aligned, and stays mapped until `drop`.
        unsafe { std::slice::from_raw_parts(self.window.base().cast(), self.window.size() / 8) }
    }

    /// Reads a word of this rank's part, with no call into Farside.
    pub fn load(&self, index: usize) -> u64 {
        self.local()[index].load(Ordering::SeqCst)
    }

    /// Writes a word of this rank's part.
    pub fn store(&self, index: usize, value: u64) {
        self.local()[index].store(value, Ordering::SeqCst);
    }

    /// Starts an addition to one word.
    pub fn add(&self, value: &'static u64, rank: u32, index: usize) {
        let base = std::ptr::from_ref(value).cast_mut().cast();
        let source = Buffer::new(base, 1, Layout::of(Primitive::U64));
        // SAFETY: an accumulate only reads the word, which lives for ever.
        unsafe { self.accumulate(source, word_at(rank, index, 1), Op::Sum) }.unwrap();
    }

    /// Updates one word in a passive epoch, flushes, and returns what the word was.
    pub fn fetch(&self, op: Op, value: u64, rank: u32, index: usize) -> u64 {
        let mut old = 0_u64;
        let (from, into) = ((&raw const value).cast(), (&raw mut old).cast());
        // SAFETY: both words outlive the flush.
        unsafe { self.fetch_and_op(from, into, Primitive::U64, rank, index as isize, op) }.unwrap();
        self.flush(rank).unwrap();
        old
    }
}

impl Deref for Words {
    type Target = Window;

    fn deref(&self) -> &Window {
        &self.window
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        self.window.free().unwrap();
    }
}
