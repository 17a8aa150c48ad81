//! A visitor's side of a directory.
//!
//! A seat is also the lock of what its process remembers there. So a visit costs one atomic
//! instruction, on a cache line that no other process writes.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::collections::hash_map;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, OnceLock};

use crossbeam_utils::Backoff;
use rustc_hash::FxHashMap;

use super::table::{Entry, Table};
use super::{Front, Publisher, SEATS, Seat};
use crate::Result;
use crate::shm::{Mappings, Process, Share, View};

/// A seat may keep so many mappings, and two more for each shared region, before it drops them all.
const SPARE_VIEWS: usize = 4;

/// How some bytes of a directory's owner can be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// They lie in this process, so far above their addresses, until the visit ends. The sum wraps.
    Mapped(usize),
    /// Through the kernel, until the visit ends. No visit maps any of them.
    Private,
    /// Through the owner. No visit maps any of them.
    Closed,
    /// Through the owner, if at all. A visit may map some of them.
    Unknown,
}

impl Reach {
    /// That of both sets of bytes together.
    #[inline]
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::Private | Self::Closed, Self::Private | Self::Closed) => Self::Closed,
            _ => Self::Unknown,
        }
    }
}

/// Whose directory it is, with what keeps its front mapped.
enum Owner {
    This { _publisher: Arc<Publisher> },
    Neighbour { process: Process, _view: View },
}

/// The directory of a neighbour, or this process's own.
pub struct Directory {
    front: Front,
    owner: Owner,
    claims: [OnceLock<Box<Claim>>; SEATS],
}

/// A seat of this process.
#[repr(align(64))]
struct Claim {
    index: usize,
    memo: UnsafeCell<Memo>,
}

// SAFETY: only the thread that has taken the seat touches the memo.
unsafe impl Sync for Claim {}

/// What the visits from one seat have found.
#[derive(Default)]
struct Memo {
    /// The last region. It was listed in this version of the list, or in a later one.
    version: usize,
    last: Option<(Range<usize>, Reach)>,
    table: Table,
    table_view: Option<View>,
    views: FxHashMap<Share, View>,
}

impl Directory {
    /// This process's own, in which all but closed regions count as mapped.
    pub fn own(publisher: &Arc<Publisher>) -> Self {
        let owner = Owner::This { _publisher: Arc::clone(publisher) };
        Self { front: publisher.front, owner, claims: Default::default() }
    }

    /// Maps the directory of `process`.
    ///
    /// # Safety
    /// `share` is that of a [`Publisher`] for so many `neighbours`, each of which opens it at most
    /// once. It outlives every visit.
    pub unsafe fn open(
        mappings: &Mappings,
        process: Process,
        share: Share,
        neighbours: usize,
    ) -> Result<Self> {
        let view = mappings.view(&process, share)?;
        // SAFETY: as the caller promises, and the view is kept beside the result.
        let front = unsafe { Front::new(view.base(), neighbours) };
        Ok(Self {
            front,
            owner: Owner::Neighbour { process, _view: view },
            claims: Default::default(),
        })
    }

    /// Whether any region is [shared](super::Exposure::Shared) just now.
    #[inline(always)]
    pub fn has_shared(&self) -> bool {
        self.front.header().shared.load(Relaxed) > 0
    }

    /// Begins a visit, unless other threads have all of this process's seats. It never waits.
    #[inline(always)]
    pub fn visit<'a>(&'a self, mappings: &'a Mappings) -> Option<Visit<'a>> {
        let (header, first) = (self.front.header(), preferred_seat());
        for turn in first..first + SEATS {
            let claim = self.claims[turn % SEATS].get_or_init(|| {
                Box::new(Claim { index: header.claimed.fetch_add(1, SeqCst), memo: <_>::default() })
            });
            let seat = self.front.seats().get(claim.index)?;
            let free = seat.0.load(Relaxed) & !1;
            if seat.0.compare_exchange(free, free + 1, SeqCst, Relaxed).is_err() {
                continue;
            }
            // SAFETY: this thread has the seat until the visit ends.
            let (memo, version) = (unsafe { &mut *claim.memo.get() }, header.version.load(SeqCst));
            if memo.version != version {
                memo.forget(version, header.shared.load(Relaxed));
            }
            return Some(Visit {
                directory: self,
                mappings,
                memo,
                seat,
                end: free.wrapping_add(2),
            });
        }
        None
    }
}

/// Threads differ in their stacks, and so tend to keep seats of their own.
#[inline(always)]
fn preferred_seat() -> usize {
    let marker = std::mem::MaybeUninit::<u8>::uninit();
    let stack = (marker.as_ptr().addr() >> 20) as u64;
    (stack.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SEATS.ilog2())) as usize
}

impl Memo {
    #[cold]
    fn forget(&mut self, version: usize, shared: usize) {
        (self.version, self.last) = (version, None);
        if self.views.len() > SPARE_VIEWS + 2 * shared {
            self.views = FxHashMap::default();
        }
    }
}

/// While it lasts, no withdrawal of a region that it has found ends.
pub struct Visit<'a> {
    directory: &'a Directory,
    mappings: &'a Mappings,
    /// Not a reference, which would have to outlast the release of the seat.
    memo: *mut Memo,
    seat: &'a Seat,
    end: u32,
}

impl Visit<'_> {
    #[inline(always)]
    fn memo(&mut self) -> &mut Memo {
        // SAFETY: it lies in the directory's claim to the seat, which this visit has.
        unsafe { &mut *self.memo }
    }

    #[cfg(test)]
    pub(super) fn mappings_kept(&mut self) -> usize {
        self.memo().views.len()
    }

    /// How `bytes`, which are at least one, can be reached. They may run through regions that touch.
    #[inline(always)]
    pub fn reach(&mut self, bytes: Range<usize>) -> Reach {
        self.recall(&bytes).unwrap_or_else(|| self.walk(bytes))
    }

    /// The same, if they lie in one region.
    #[inline]
    pub fn reach_in_one(&mut self, bytes: Range<usize>) -> Option<Reach> {
        self.recall(&bytes).or_else(|| self.enter(bytes.start).and_then(|_| self.recall(&bytes)))
    }

    #[inline(always)]
    fn recall(&mut self, bytes: &Range<usize>) -> Option<Reach> {
        let (region, reach) = self.memo().last.as_ref()?;
        (region.start <= bytes.start && bytes.end <= region.end).then_some(*reach)
    }

    #[inline(never)]
    fn walk(&mut self, bytes: Range<usize>) -> Reach {
        let Some((mut next, mut whole)) = self.enter(bytes.start) else { return Reach::Unknown };
        while next < bytes.end && whole != Reach::Unknown {
            let Some((end, reach)) = self.enter(next) else { return Reach::Unknown };
            (next, whole) = (end, whole.and(reach));
        }
        whole
    }

    /// Remembers the region around `address`, and returns its end and its reach.
    fn enter(&mut self, address: usize) -> Option<(usize, Reach)> {
        let Entry { start, end, is_closed, share } = self.search(address)?;
        let (directory, mappings) = (self.directory, self.mappings);
        let reach = match &directory.owner {
            _ if is_closed != 0 => Reach::Closed,
            Owner::This { .. } => Reach::Mapped(0),
            Owner::Neighbour { .. } if !share.is_some() => Reach::Private,
            Owner::Neighbour { process, .. } => {
                let (part, offset) = share.split();
                let view = match self.memo().views.entry(part) {
                    hash_map::Entry::Occupied(known) => known.into_mut(),
                    hash_map::Entry::Vacant(new) => new.insert(mappings.view(process, part).ok()?),
                };
                Reach::Mapped((view.base().expose_provenance() + offset).wrapping_sub(start))
            }
        };
        self.memo().last = Some((start..end, reach));
        Some((end, reach))
    }

    /// Reads the list until no change comes between.
    fn search(&mut self, address: usize) -> Option<Entry> {
        let (directory, mappings, backoff) = (self.directory, self.mappings, Backoff::new());
        let (header, memo) = (directory.front.header(), self.memo());
        loop {
            let version = header.version.load(Acquire);
            let (location, found) =
                (header.table.get(), memo.table.find(address, header.classes.load(Relaxed)));
            fence(Acquire);
            if version % 2 == 1 || header.version.load(Relaxed) != version {
                backoff.snooze();
                continue;
            }
            if location.slots == memo.table.slots() {
                return found.map(|(_, entry)| entry);
            }
            let base = match &directory.owner {
                Owner::This { .. } => std::ptr::with_exposed_provenance_mut(location.address),
                Owner::Neighbour { process, .. } => {
                    memo.table_view.insert(mappings.view(process, location.share).ok()?).base()
                }
            };
            // SAFETY: the owner keeps every table that it has published, and the memo keeps its view.
            memo.table = unsafe { Table::new(base, location.slots) };
        }
    }
}

impl Drop for Visit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.seat.0.store(self.end, Release);
    }
}
