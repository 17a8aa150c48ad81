//! A queue that finds its oldest item of a kind in constant time.
//!
//! Programs mostly match in order, so a search just looks at the first few items. What a longer one
//! passes over is *filed* under its keys, and is never passed over again. So an item costs one look and at
//! most one filing, however many searches it outlasts.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::FxHashMap;
use slab::Slab;

/// A search may pass over so many items without filing them.
const SHALLOW: usize = 8;
/// The end of a chain.
const NONE: usize = usize::MAX;

/// What a search can find under any of `N` keys. No key occurs at two positions, in any two items.
pub trait Keyed<const N: usize> {
    type Key: Copy + Eq + Hash;

    fn keys(&self) -> [Option<Self::Key>; N];
}

/// An item, and its neighbours in the chain of each key, which runs from the oldest to the youngest.
struct Filed<T, const N: usize> {
    item: T,
    age: u64,
    older: [usize; N],
    younger: [usize; N],
}

struct Chain {
    oldest: usize,
    youngest: usize,
}

/// Where an item lies, until the queue changes.
#[derive(Clone, Copy)]
enum Spot {
    Filed(usize),
    Unfiled(usize),
}

pub struct Queue<T: Keyed<N>, const N: usize> {
    /// All of these are younger than those that are filed.
    unfiled: VecDeque<T>,
    filed: Slab<Filed<T, N>>,
    chains: FxHashMap<T::Key, Chain>,
    filings: u64,
}

impl<T: Keyed<N>, const N: usize> Default for Queue<T, N> {
    fn default() -> Self {
        Self {
            unfiled: VecDeque::new(),
            filed: Slab::new(),
            chains: Default::default(),
            filings: 0,
        }
    }
}

impl<T: Keyed<N>, const N: usize> Queue<T, N> {
    #[inline(never)]
    pub fn push(&mut self, item: T) {
        self.unfiled.push_back(item);
    }

    /// As [`push`](Self::push). Where there is room, the item is made in its place.
    #[inline(always)]
    pub fn push_with(&mut self, make: impl FnOnce() -> T) {
        if self.unfiled.len() < self.unfiled.capacity() {
            self.unfiled.push_back(make());
        } else {
            self.push(make());
        }
    }

    /// The oldest item of all, unless some are filed.
    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.unfiled.front().filter(|_| self.filed.is_empty())
    }

    /// Removes [that](Self::front).
    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<T> {
        debug_assert!(self.filed.is_empty());
        self.unfiled.pop_front()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.unfiled.is_empty() && self.filed.is_empty()
    }

    /// The oldest item that is `wanted`. Those are the ones with any of the `keys`.
    pub fn peek<const M: usize>(
        &mut self,
        keys: impl FnOnce() -> [T::Key; M],
        wanted: impl Fn(&T) -> bool,
    ) -> Option<&T> {
        Some(match self.find(keys, wanted)? {
            Spot::Filed(index) => &self.filed[index].item,
            Spot::Unfiled(index) => &self.unfiled[index],
        })
    }

    /// Removes the item that [`peek`](Self::peek) would find.
    pub fn take<const M: usize>(
        &mut self,
        keys: impl FnOnce() -> [T::Key; M],
        wanted: impl Fn(&T) -> bool,
    ) -> Option<T> {
        match self.find(keys, wanted)? {
            Spot::Filed(index) => Some(self.unfile(index)),
            Spot::Unfiled(index) => self.unfiled.remove(index),
        }
    }

    #[inline]
    fn find<const M: usize>(
        &mut self,
        keys: impl FnOnce() -> [T::Key; M],
        wanted: impl Fn(&T) -> bool,
    ) -> Option<Spot> {
        if !self.filed.is_empty() {
            let firsts = keys().into_iter().filter_map(|key| Some(self.chains.get(&key)?.oldest));
            if let Some(index) = firsts.min_by_key(|&index| self.filed[index].age) {
                return Some(Spot::Filed(index));
            }
        }
        let found = self.unfiled.iter().position(wanted);
        let passed = found.unwrap_or(self.unfiled.len());
        if passed <= SHALLOW {
            return found.map(Spot::Unfiled);
        }
        (0..passed).for_each(|_| self.file_oldest());
        found.map(|_| Spot::Unfiled(0))
    }

    fn file_oldest(&mut self) {
        let Some(item) = self.unfiled.pop_front() else { return };
        let (index, mut older) = (self.filed.vacant_key(), [NONE; N]);
        for (position, key) in item.keys().into_iter().enumerate() {
            match key.map(|key| self.chains.entry(key)) {
                None => {}
                Some(Entry::Vacant(it)) => _ = it.insert(Chain { oldest: index, youngest: index }),
                Some(Entry::Occupied(it)) => {
                    older[position] = std::mem::replace(&mut it.into_mut().youngest, index);
                    self.filed[older[position]].younger[position] = index;
                }
            }
        }
        self.filings += 1;
        self.filed.insert(Filed { item, age: self.filings, older, younger: [NONE; N] });
    }

    #[inline(never)]
    fn unfile(&mut self, index: usize) -> T {
        let Filed { item, older, younger, .. } = self.filed.remove(index);
        for (position, key) in item.keys().into_iter().enumerate() {
            let Some(Entry::Occupied(mut chain)) = key.map(|key| self.chains.entry(key)) else {
                continue;
            };
            let (older, younger) = (older[position], younger[position]);
            match older {
                NONE => chain.get_mut().oldest = younger,
                _ => self.filed[older].younger[position] = younger,
            }
            match (older, younger) {
                (NONE, NONE) => _ = chain.remove(),
                (_, NONE) => chain.get_mut().youngest = older,
                _ => self.filed[younger].older[position] = older,
            }
        }
        item
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    thread_local! {
        /// How often an item has been looked at, or a key hashed or compared.
        static STEPS: Cell<usize> = const { Cell::new(0) };
    }

    #[derive(Clone, Copy, Debug, PartialEq)]
    struct Item {
        number: usize,
        values: [usize; 2],
    }

    /// A position, and the value there.
    #[derive(Clone, Copy, Eq)]
    struct Key(usize, usize);

    impl PartialEq for Key {
        fn eq(&self, other: &Self) -> bool {
            STEPS.set(STEPS.get() + 1);
            (self.0, self.1) == (other.0, other.1)
        }
    }

    impl Hash for Key {
        fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
            STEPS.set(STEPS.get() + 1);
            (self.0, self.1).hash(state);
        }
    }

    impl Keyed<2> for Item {
        type Key = Key;

        fn keys(&self) -> [Option<Key>; 2] {
            [0, 1].map(|position| Some(Key(position, self.values[position])))
        }
    }

    fn has_any(keys: &[Key]) -> impl Fn(&Item) -> bool {
        move |item| keys.iter().any(|&key| item.keys().contains(&Some(key)))
    }

    #[test]
    fn it_finds_what_a_walk_from_the_front_finds() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut queue, mut plain, kinds) = (Queue::default(), Vec::new(), rng.usize(1..40));
            for number in 0..400 {
                if rng.usize(..400) > number {
                    let item = Item { number, values: [(); 2].map(|()| rng.usize(..kinds)) };
                    queue.push(item);
                    plain.push(item);
                    continue;
                }
                let keys = [(); 2].map(|()| Key(rng.usize(..2), rng.usize(..=kinds)));
                let expected = plain.iter().position(has_any(&keys)).map(|it| plain.remove(it));
                if rng.bool() {
                    assert_eq!(queue.peek(|| keys, has_any(&keys)).copied(), expected, "{seed}");
                }
                assert_eq!(queue.take(|| keys, has_any(&keys)), expected, "{seed}");
            }
            assert!(queue.chains.len() <= 2 * plain.len());
        }
    }

    #[test]
    fn an_item_takes_a_few_steps_in_any_order_and_at_any_length() {
        let orders: [fn(usize, usize) -> usize; 3] =
            [|turn, _| turn, |turn, len| len - 1 - turn, |turn, len| turn * 7919 % len];
        for (order, len) in orders.into_iter().flat_map(|it| [(it, 1000), (it, 100_000)]) {
            let mut queue = Queue::default();
            (0..len).for_each(|number| queue.push(Item { number, values: [number, 0] }));
            STEPS.set(0);
            for number in (0..len).map(|turn| order(turn, len)) {
                let [there, absent] = [[Key(0, number)], [Key(1, 1)]];
                assert_eq!(queue.take(|| there, has_any(&there)).unwrap().number, number);
                assert_eq!(queue.take(|| absent, has_any(&absent)), None);
            }
            assert!(STEPS.get() < 20 * len, "{} steps for {len} items", STEPS.get());
        }
    }
}
