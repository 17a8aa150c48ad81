//! The hash table that finds the region around an address.
//!
//! A region of up to 2^c bytes has the size *class* c, and is filed under its start divided by 2^c.
//! So a search costs two probes for each class in use, however many regions there are. A search that
//! races with a change ends, but its answer means nothing.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};

use crate::shm::Share;

/// The words of the largest value that is [`Shared`].
const WORDS: usize = size_of::<Entry>() / size_of::<usize>();

/// A value that is written and read word by word.
#[repr(C)]
pub struct Shared<T>([AtomicUsize; WORDS], PhantomData<T>);

impl<T: Pod> Shared<T> {
    #[inline]
    pub fn get(&self) -> T {
        let words = self.0.each_ref().map(|word| word.load(Relaxed));
        bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&words)[..size_of::<T>()])
    }

    pub fn set(&self, value: T) {
        let words = bytemuck::cast_slice(std::slice::from_ref(&value));
        self.0.iter().zip(words).for_each(|(word, &value)| word.store(value, Relaxed));
    }
}

/// Where a table lies in its owner's heap.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Location {
    /// It grows with each new table, and is 0 until there is one.
    pub slots: usize,
    pub address: usize,
    pub share: Share,
}

/// A region, or all zeros.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Entry {
    pub start: usize,
    pub end: usize,
    /// Whether it is out of the kernel's reach.
    pub is_closed: usize,
    /// Empty if it cannot be mapped.
    pub share: Share,
}

impl Entry {
    pub fn class(&self) -> u32 {
        (self.end - self.start).next_power_of_two().ilog2()
    }
}

type Slot = Shared<Entry>;

impl Slot {
    #[inline]
    fn bounds(&self) -> std::ops::Range<usize> {
        self.0[0].load(Relaxed)..self.0[1].load(Relaxed)
    }

    #[inline]
    fn is_vacant(&self) -> bool {
        self.bounds().end == 0
    }
}

/// Slots, of which at most half are filled, in memory that something else keeps mapped.
#[derive(Clone, Copy)]
pub struct Table(*const [Slot]);

// SAFETY: all that it leads to is atomic.
unsafe impl Send for Table {}

impl Default for Table {
    fn default() -> Self {
        Self(std::ptr::from_ref(&[]))
    }
}

impl Table {
    pub fn size(slots: usize) -> usize {
        slots * size_of::<Slot>()
    }

    /// `slots` is a power of two.
    ///
    /// # Safety
    /// `base` is aligned, and has [`size`](Self::size) bytes that serve as nothing else, for as long as
    /// any copy of the result is used.
    pub unsafe fn new(base: *mut u8, slots: usize) -> Self {
        Self(std::ptr::slice_from_raw_parts(base.cast(), slots))
    }

    #[inline]
    pub fn slots(&self) -> usize {
        self.0.len()
    }

    /// Every slot in turn from `first`, which wraps around, with its position.
    #[inline]
    fn probe(&self, first: usize) -> impl Iterator<Item = (usize, &Slot)> {
        // SAFETY: `new` vouches for the memory.
        let slots = unsafe { &*self.0 };
        (first..first + slots.len())
            .map(|position| (position, &slots[position & (slots.len() - 1)]))
    }

    #[inline]
    fn home(&self, class: u32, key: usize) -> usize {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = (key as u64 ^ u64::from(class) << 58).wrapping_mul(ODD);
        ((mixed ^ mixed >> 32).wrapping_mul(ODD) >> 32) as usize & self.slots().wrapping_sub(1)
    }

    fn home_of(&self, entry: &Entry) -> usize {
        self.home(entry.class(), entry.start >> entry.class())
    }

    /// The position and the entry of the region that has `address`, if its class is among `classes`.
    pub fn find(&self, address: usize, mut classes: usize) -> Option<(usize, Entry)> {
        while classes != 0 {
            let class = classes.ilog2();
            for key in [address >> class, (address >> class).wrapping_sub(1)] {
                let mut run = self.probe(self.home(class, key)).take_while(|it| !it.1.is_vacant());
                if let Some((position, slot)) = run.find(|it| it.1.bounds().contains(&address)) {
                    return Some((position, slot.get()));
                }
            }
            classes ^= 1 << class;
        }
        None
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.probe(0).filter(|(_, slot)| !slot.is_vacant()).map(|(_, slot)| slot.get())
    }

    pub fn insert(&self, entry: Entry) {
        let vacant = self.probe(self.home_of(&entry)).find(|(_, slot)| slot.is_vacant());
        vacant.expect("half of the slots are vacant").1.set(entry);
    }

    /// Empties the slot at `position`, and moves back the entries that a search would then miss.
    pub fn remove(&self, position: usize) {
        let mut run = self.probe(position);
        let (mut position, mut hole) = run.next().expect("it has that slot");
        for (next, slot) in run.take_while(|(_, slot)| !slot.is_vacant()) {
            let entry = slot.get();
            if next.wrapping_sub(self.home_of(&entry)) % self.slots() >= next - position {
                hole.set(entry);
                (position, hole) = (next, slot);
            }
        }
        hole.set(Entry::zeroed());
    }
}
