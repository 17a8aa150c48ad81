//! A queue whose items fall due after a number of polls. Items due together keep their order.

use std::collections::BTreeMap;

pub(super) struct Agenda<T> {
    now: u64,
    added: u64,
    items: BTreeMap<(u64, u64), T>,
}

impl<T> Agenda<T> {
    pub fn new() -> Self {
        Self { now: 0, added: 0, items: BTreeMap::new() }
    }

    pub fn add(&mut self, delay: u64, item: T) {
        self.added += 1;
        self.items.insert((self.now + delay, self.added), item);
    }

    pub fn tick(&mut self) {
        self.now += 1;
    }

    pub fn next_due(&mut self) -> Option<T> {
        let first = self.items.first_entry()?;
        (first.key().0 <= self.now).then(|| first.remove())
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn drain(&mut self) -> impl Iterator<Item = T> + use<T> {
        std::mem::take(&mut self.items).into_values()
    }
}
