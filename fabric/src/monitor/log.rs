//! The latest changes, in a ring.
//!
//! A writer never waits and never allocates. A thread that frees memory may be waiting for it, with
//! the allocator's locks held.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rustix::event::{EventfdFlags, eventfd};

pub const CAPACITY: u64 = 1024;

pub static LOG: Log = Log::new();

pub struct Log {
    ring: [Entry; CAPACITY as usize],
    written: AtomicU64,
    writers: AtomicUsize,
    /// It rings only while somebody listens, since the program may close it afterwards.
    bell: OnceLock<Option<OwnedFd>>,
    listeners: AtomicUsize,
}

struct Entry {
    /// How many changes there are up to this one, once it is whole.
    number: AtomicU64,
    start: AtomicUsize,
    end: AtomicUsize,
}

impl Log {
    pub const fn new() -> Self {
        let ring = [const {
            Entry {
                number: AtomicU64::new(0),
                start: AtomicUsize::new(0),
                end: AtomicUsize::new(0),
            }
        }; CAPACITY as usize];
        let (written, writers) = (AtomicU64::new(0), AtomicUsize::new(0));
        Self { ring, written, writers, bell: OnceLock::new(), listeners: AtomicUsize::new(0) }
    }

    /// Has a descriptor ring until as many calls have [left](Self::leave).
    pub fn listen(&self) {
        self.bell.get_or_init(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok());
        self.listeners.fetch_add(1, SeqCst);
    }

    pub fn leave(&self) {
        let _ = self.listeners.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }

    pub fn mute(&self) {
        self.listeners.store(0, SeqCst);
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.bell.get()?.as_ref().filter(|_| self.listeners.load(SeqCst) > 0).map(AsFd::as_fd)
    }

    #[inline]
    pub fn written(&self) -> u64 {
        self.written.load(SeqCst)
    }

    pub fn is_being_written(&self) -> bool {
        self.writers.load(SeqCst) > 0
    }

    /// Runs `find`, which may record a change. Readers know from its start that one may come.
    pub fn write(&self, find: impl FnOnce(&dyn Fn(Range<usize>))) {
        self.writers.fetch_add(1, SeqCst);
        find(&|Range { start, end }| {
            let index = self.written.fetch_add(1, SeqCst);
            let entry = &self.ring[(index % CAPACITY) as usize];
            entry.start.store(start, SeqCst);
            entry.end.store(end, SeqCst);
            entry.number.store(index + 1, SeqCst);
            self.descriptor().map(|bell| rustix::io::write(bell, &1_u64.to_ne_bytes()));
        });
        self.writers.fetch_sub(1, SeqCst);
    }

    /// Gives `changed` the entries behind the first `read`. Returns whether they were all whole.
    pub fn read(&self, read: &mut u64, changed: &mut impl FnMut(Range<usize>)) -> bool {
        let first = std::mem::replace(read, self.written());
        (first..*read).all(|index| {
            let entry = &self.ring[(index % CAPACITY) as usize];
            let is_written = entry.number.load(SeqCst) == index + 1;
            let bytes = entry.start.load(SeqCst)..entry.end.load(SeqCst);
            let is_whole = is_written && self.written() - index <= CAPACITY;
            is_whole.then(|| changed(bytes)).is_some()
        })
    }
}
