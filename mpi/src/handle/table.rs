//! The objects behind one type of handle.
//!
//! A handle is the index of a slot, under a stamp: the kind of object, and how often the slot has
//! been used. A slot holds the handle of its object, so one comparison refuses a handle that is
//! freed, null, of another kind or made up. Slots never move and are never unmapped, so a lookup
//! takes no lock and writes nothing. The ABI's predefined handles lead to the first slots.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::abi::{Bits, INDEX_BITS, PREDEFINED_SLOTS};
use crate::lock;

const CHUNK: usize = 1 << 8;
const KIND_BITS: u32 = 4;
const SLOTS: usize = 1 << INDEX_BITS;
const GENERATION: usize = 1 << (INDEX_BITS + KIND_BITS);

#[repr(C)]
struct Slot<T> {
    /// The handle of the object. A vacant slot holds the complement of its index, which no handle
    /// that leads to it can equal.
    handle: AtomicUsize,
    object: UnsafeCell<MaybeUninit<T>>,
}

pub struct Table<T> {
    chunks: [AtomicPtr<[Slot<T>; CHUNK]>; SLOTS / CHUNK],
    spare: Mutex<Spare>,
    objects: PhantomData<T>,
}

/// The right to fill a slot, under this handle.
pub struct Vacancy(usize);

struct Spare {
    vacancies: Vec<Vacancy>,
    /// How many slots have been used, besides the predefined ones.
    used: usize,
}

impl<T> Table<T> {
    /// An empty table. As a static it takes no room in the library, and memory only as it fills.
    pub const fn new() -> Self {
        Self {
            chunks: [const { AtomicPtr::new(ptr::null_mut()) }; SLOTS / CHUNK],
            spare: Mutex::new(Spare { vacancies: Vec::new(), used: 0 }),
            objects: PhantomData,
        }
    }

    #[inline(always)]
    fn slot(&self, handle: usize) -> Option<&Slot<T>> {
        let chunk = self.chunks[handle % SLOTS / CHUNK].load(Acquire);
        // SAFETY: a chunk is initialised before it is published, and is never freed.
        Some(&unsafe { chunk.as_ref() }?[handle % CHUNK])
    }

    /// # Safety
    /// The object is not removed while the reference is in use.
    #[inline(always)]
    pub unsafe fn get(&self, handle: usize) -> Option<&T> {
        let slot = self.slot(handle).filter(|slot| slot.handle.load(Acquire) == handle)?;
        // SAFETY: the object was written before its handle was, and the caller keeps it there.
        Some(unsafe { (*slot.object.get()).assume_init_ref() })
    }

    /// Lets `look` see an object that another thread may be about to remove.
    pub fn peek<R>(&self, handle: usize, look: impl FnOnce(&T) -> R) -> Option<R> {
        let _keeps_out_removals = lock(&self.spare);
        // SAFETY: `remove` takes that lock. Only requests are vacated without it.
        unsafe { self.get(handle) }.map(look)
    }

    /// Stores `object` under a new handle, unless the table is full. `kind` is not zero.
    #[inline]
    pub fn insert(&self, kind: u8, object: T) -> Option<usize> {
        let vacancy = self.reserve(&mut lock(&self.spare), kind)?;
        Some(self.fill(vacancy, || object))
    }

    #[inline]
    fn reserve(&self, spare: &mut Spare, kind: u8) -> Option<Vacancy> {
        if let Some(vacancy) = spare.vacancies.pop() {
            return Some(vacancy);
        }
        let index = Some(PREDEFINED_SLOTS + spare.used).filter(|&index| index < SLOTS)?;
        spare.used += 1;
        self.provide(spare, index);
        Some(Vacancy(usize::from(kind) << INDEX_BITS | index))
    }

    /// Adds up to `count` vacancies to those that a thread keeps for itself.
    pub fn lend(&self, kind: u8, count: usize, to: &mut Vec<Vacancy>) {
        let mut spare = lock(&self.spare);
        to.extend((0..count).map_while(|_| self.reserve(&mut spare, kind)));
    }

    pub fn take_back(&self, vacancies: impl Iterator<Item = Vacancy>) {
        lock(&self.spare).vacancies.extend(vacancies);
    }

    /// Stores the object of a predefined handle, which can be done once.
    pub fn define(&self, handle: usize, object: T) {
        let mut spare = lock(&self.spare);
        let index = handle % SLOTS;
        assert!(index < PREDEFINED_SLOTS && self.current(index).is_none());
        self.provide(&mut spare, index);
        self.fill(Vacancy(handle), || object);
    }

    /// Stores the object that it will `make` in a vacancy of this table, and returns its handle.
    #[inline(always)]
    pub fn fill(&self, Vacancy(handle): Vacancy, make: impl FnOnce() -> T) -> usize {
        let slot = self.slot(handle).expect("a vacancy has a slot");
        // SAFETY: no lookup reads a vacant slot's object, and only its one vacancy can fill it.
        unsafe { (*slot.object.get()).write(make()) };
        slot.handle.store(handle, Release);
        handle
    }

    /// Makes sure that slot `index` exists.
    fn provide(&self, _locked: &mut Spare, index: usize) {
        if self.slot(index).is_some() {
            return;
        }
        let first = index - index % CHUNK;
        let vacant = |index: usize| Slot::<T> {
            handle: AtomicUsize::new(!index),
            object: UnsafeCell::new(MaybeUninit::uninit()),
        };
        let chunk: Box<[_]> = (first..first + CHUNK).map(vacant).collect();
        self.chunks[index / CHUNK].store(Box::into_raw(chunk).cast(), Release);
    }

    /// Takes the object out. Of two threads that remove the same handle, one gets it.
    #[inline]
    pub fn remove(&self, handle: usize) -> Option<T> {
        let mut spare = lock(&self.spare);
        // SAFETY: the lock keeps other threads out, and the object is not used again.
        let (object, vacancy) = unsafe { self.vacate(handle, |object| ptr::read(object)) }?;
        if handle % SLOTS >= PREDEFINED_SLOTS {
            spare.vacancies.push(vacancy);
        }
        Some(object)
    }

    /// Has `dispose` move or drop the object in its place, and leaves its slot to the caller.
    ///
    /// # Safety
    /// No other thread uses the same handle at the same time.
    #[inline(always)]
    pub unsafe fn vacate<R>(
        &self,
        handle: usize,
        dispose: impl FnOnce(*mut T) -> R,
    ) -> Option<(R, Vacancy)> {
        let slot = self.slot(handle).filter(|slot| slot.handle.load(Acquire) == handle)?;
        slot.handle.store(!(handle % SLOTS), Relaxed);
        let next = handle.wrapping_add(GENERATION) & usize::MAX >> (usize::BITS - Bits::BITS);
        Some((dispose(slot.object.get().cast()), Vacancy(next)))
    }

    /// The handle of the object in slot `index`.
    fn current(&self, index: usize) -> Option<usize> {
        Some(self.slot(index)?.handle.load(Acquire)).filter(|handle| handle % SLOTS == index)
    }

    /// The handles of all objects that are not predefined.
    pub fn handles(&self) -> Vec<usize> {
        (PREDEFINED_SLOTS..PREDEFINED_SLOTS + lock(&self.spare).used)
            .filter_map(|index| self.current(index))
            .collect()
    }

    /// The live handle that [`shorten`] makes `short` of.
    #[inline(always)]
    pub fn lengthen(&self, short: i32) -> Option<usize> {
        // What a vacant slot holds has another index.
        let handle = self.slot(short as usize)?.handle.load(Acquire);
        (shorten(handle) == short).then_some(handle)
    }
}

/// A handle in 31 bits: its index, and the low bits of its generation.
pub fn shorten(handle: usize) -> i32 {
    ((handle / GENERATION) << INDEX_BITS | (handle % SLOTS)) as i32 & i32::MAX
}

/// Whether `handle` has the stamp of a table of `kind`.
pub fn is_kind(handle: usize, kind: u8) -> bool {
    handle % GENERATION / SLOTS == usize::from(kind) && handle % SLOTS >= PREDEFINED_SLOTS
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(table: &Table<usize>, handle: usize) -> Option<usize> {
        // SAFETY: each test removes only handles of the thread that reads them.
        unsafe { table.get(handle) }.copied()
    }

    #[test]
    fn a_freed_handle_stays_dead_when_its_slot_is_used_again() {
        static TABLE: Table<usize> = Table::new();
        let old = TABLE.insert(1, 10).unwrap();
        assert_eq!(TABLE.remove(old), Some(10));
        let new = TABLE.insert(1, 11).unwrap();
        assert_eq!(old % SLOTS, new % SLOTS);
        assert_eq!(
            (read(&TABLE, old), TABLE.remove(old), TABLE.lengthen(shorten(old))),
            (None, None, None)
        );
        assert_eq!((read(&TABLE, new), TABLE.lengthen(shorten(new))), (Some(11), Some(new)));
    }

    #[test]
    fn a_slot_that_is_used_again_and_again_gives_handles_that_fit_the_abi() {
        static TABLE: Table<usize> = Table::new();
        for value in 0..1000 {
            let handle = TABLE.insert(11, value).unwrap();
            assert!(Bits::try_from(handle).is_ok() && is_kind(handle, 11), "{handle:#x}");
            assert_eq!(TABLE.remove(handle), Some(value));
        }
    }

    #[test]
    fn no_made_up_handle_finds_a_vacant_slot() {
        static TABLE: Table<usize> = Table::new();
        TABLE.define(1, 10);
        let live = TABLE.insert(1, 11).unwrap();
        for handle in [0, 2, !0, !2, live + 1, !(live + 1), live % SLOTS, live + SLOTS] {
            assert_eq!(read(&TABLE, handle), None, "{handle:#x}");
        }
        assert_eq!(TABLE.handles(), [live]);
    }

    #[test]
    fn threads_that_grow_the_table_keep_their_own_objects() {
        static TABLE: Table<usize> = Table::new();
        std::thread::scope(|scope| {
            for thread in 0..4 {
                scope.spawn(move || {
                    let values = (0..3 * CHUNK).map(|n| 4 * n + thread);
                    let handles: Vec<_> =
                        values.clone().map(|value| TABLE.insert(1, value).unwrap()).collect();
                    for (handle, value) in handles.into_iter().zip(values) {
                        assert_eq!(
                            (read(&TABLE, handle), TABLE.remove(handle)),
                            (Some(value), Some(value))
                        );
                    }
                });
            }
        });
    }
}
