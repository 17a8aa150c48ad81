//! The registrations that outlive their transfers, found by address.
//!
//! An entry is dropped as soon as the [monitor](farside_fabric::monitor) reports a change to any of its
//! pages, and every search asks the monitor first. So none is ever used stale.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use farside_fabric::monitor::{Monitor, Watch};
use rustc_hash::FxHashMap;

use super::Registration;

/// The buffers whose copies are being added up.
const MAX_TALLIES: usize = 1024;

/// The memory that a registration is for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// From the lowest byte to the highest.
    pub bytes: Range<usize>,
    /// The id of its layout and its count, if it has gaps. Those are not the caller's, so their pages may
    /// be changing while they are registered. Such an entry serves only the very same blocks.
    pub pattern: Option<(u64, usize)>,
    /// Whether peers must reach it.
    pub is_remote: bool,
}

type Key = (Option<(u64, usize)>, bool, usize);

impl Span {
    fn key(&self) -> Key {
        (self.pattern, self.is_remote, self.bytes.start)
    }
}

/// The most that a cache holds, besides the memory of live windows.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub entries: usize,
    pub bytes: usize,
}

struct Entry {
    registration: Arc<Registration>,
    /// When it was last found. A live window's is never evicted, and has no such time.
    used: Option<u64>,
    watch: Watch,
}

pub struct Cache {
    /// No entry contains another with the same pattern and access, so those end in the order that they start.
    entries: BTreeMap<Key, Entry>,
    /// The bytes that have been copied for want of each registration.
    copied: FxHashMap<Span, usize>,
    monitor: Monitor,
    budget: Budget,
    clock: u64,
}

impl Cache {
    pub fn new(budget: Budget) -> Self {
        let (entries, copied, monitor) = Default::default();
        Self { entries, copied, monitor, budget, clock: 0 }
    }

    /// Whether it could keep a registration of `span`.
    fn admits(&self, span: &Span) -> bool {
        self.budget.entries > 0 && span.bytes.len() <= self.budget.bytes
    }

    pub fn find(&mut self, span: &Span) -> Option<Arc<Registration>> {
        // Asking the monitor takes a system call.
        let key = self.search(span)?;
        self.drop_changed(&self.entries[&key].watch.parts(&span.bytes));
        let entry = self.entries.get_mut(&key)?;
        self.clock += 1;
        entry.used = entry.used.and(Some(self.clock));
        Some(Arc::clone(&entry.registration))
    }

    fn search(&self, span: &Span) -> Option<Key> {
        let patterns = std::iter::once(None).chain(span.pattern.map(Some));
        let kinds = patterns.flat_map(|pattern| [(pattern, true), (pattern, span.is_remote)]);
        kinds.into_iter().find_map(|(pattern, is_remote)| {
            let candidates = (pattern, is_remote, 0)..=(pattern, is_remote, span.bytes.start);
            let (&key, entry) = self.entries.range(candidates).next_back()?;
            (entry.registration.bytes.end >= span.bytes.end).then_some(key)
        })
    }

    /// Adds `len` to the bytes that have been copied for want of `span`, and returns their sum.
    pub fn charge(&mut self, span: &Span, len: usize) -> usize {
        if !self.admits(span) {
            return len;
        }
        if self.copied.len() == MAX_TALLIES && !self.copied.contains_key(span) {
            self.copied.clear();
        }
        let copied = self.copied.entry(span.clone()).or_default();
        *copied = copied.saturating_add(len);
        *copied
    }

    /// Comes before `span` is registered, so that no change is missed. Without a watch, that cannot be kept.
    pub fn watch(&mut self, span: &Span) -> Option<Watch> {
        let watch = self.admits(span).then(|| self.monitor.watch(span.bytes.clone())).flatten();
        self.copied.remove(span);
        self.drop_changed(&[]);
        watch
    }

    /// Keeps the `registration` of `span`, which is watched or else `is_window`.
    pub fn insert(
        &mut self,
        span: &Span,
        registration: &Arc<Registration>,
        watch: Watch,
        is_window: bool,
    ) {
        let (pattern, is_remote, start) = span.key();
        if self.search(span).is_some_and(|(its, access, _)| (its, access) == (pattern, is_remote)) {
            return;
        }
        self.entries.retain(|&(its, access, first), entry| {
            let is_inside = start <= first && entry.registration.bytes.end <= span.bytes.end;
            !(is_inside && its == pattern && access <= is_remote)
        });
        self.clock += 1;
        let used = (!is_window).then_some(self.clock);
        self.entries
            .insert(span.key(), Entry { registration: Arc::clone(registration), used, watch });
        while let Some(oldest) = self.excess() {
            self.entries.remove(&oldest);
        }
    }

    /// The entry that was used least recently, if the budget is exceeded.
    fn excess(&self) -> Option<Key> {
        let evictable = || self.entries.iter().filter(|(_, entry)| entry.used.is_some());
        let bytes: usize = evictable().map(|(_, entry)| entry.registration.bytes.len()).sum();
        (evictable().count() > self.budget.entries || bytes > self.budget.bytes).then_some(())?;
        evictable().min_by_key(|(_, entry)| entry.used).map(|(&key, _)| key)
    }

    /// Forgets the registration of a window.
    pub fn remove(&mut self, registration: &Arc<Registration>) {
        self.entries.retain(|_, entry| !Arc::ptr_eq(&entry.registration, registration));
    }

    /// Evicts all that it may. Returns whether there was any.
    pub fn clear(&mut self) -> bool {
        let before = self.entries.len();
        self.entries.retain(|_, entry| entry.used.is_none());
        self.entries.len() < before
    }

    /// Lets go of pages that the program has given up.
    #[inline]
    pub fn sweep(&mut self) {
        if !self.entries.is_empty() && self.monitor.has_news() {
            self.drop_changed(&[]);
        }
    }

    /// Sweeps, and returns a descriptor that becomes readable when that is due again.
    pub fn arm(&mut self) -> Option<BorrowedFd<'static>> {
        let descriptor = (!self.entries.is_empty()).then(|| self.monitor.arm())?;
        self.sweep();
        descriptor
    }

    fn drop_changed(&mut self, in_question: &[Range<usize>]) {
        self.monitor.take_changes(in_question, |changed| {
            self.entries.retain(|_, entry| {
                let Range { start, end } = entry.registration.bytes;
                end <= changed.start || changed.end <= start
            })
        });
    }
}
