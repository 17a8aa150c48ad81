//! The pages that a migrating window has fetched from other hosts. This does no I/O.
//!
//! A page is listed only while no write of this rank's can make it stale. A slot outlives its
//! listing for as long as its fetch is in flight, so a late reply lands where nobody looks.

use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::part::Extent;
use crate::protocol::Request;

/// The bytes in a page. Pages count from the start of a part.
pub const PAGE: usize = 4096;
/// The ranges of written pages that are told apart. Beyond that they merge.
const WRITTEN: usize = 16;
/// The slots in flight that the search for a free one passes before it gives up.
const BUSY: usize = 32;

enum Fill {
    /// A thread is about to issue the fetch.
    Claimed,
    Fetching(Request),
    Settled,
}

struct Slot {
    /// The rank and the page that it is listed for.
    owner: Option<(u32, usize)>,
    fill: Fill,
    /// Whether it has been used since the clock's hand last passed.
    used: bool,
}

impl Slot {
    fn is_busy(&self) -> bool {
        match &self.fill {
            Fill::Claimed => true,
            Fill::Fetching(request) => !request.is_complete(),
            Fill::Settled => false,
        }
    }
}

/// What is known about one target.
#[derive(Default)]
pub struct Remote {
    pub extent: Option<Extent>,
    /// The threads that are issuing writes, and the pages that incomplete writes may cover.
    pub writers: u32,
    pub written: SmallVec<[Range<usize>; 2]>,
    pages: FxHashMap<usize, usize>,
}

/// What the cache has of a page.
pub enum Found {
    Ready(usize),
    Coming(Request),
    Missing,
}

/// A bounded map from pages to slots, which evicts by the clock algorithm.
pub struct Cache {
    remotes: FxHashMap<u32, Remote>,
    slots: Vec<Slot>,
    /// Slots that have lost their page. The last goes first, to keep few of them in memory.
    vacant: Vec<usize>,
    capacity: usize,
    hand: usize,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self {
            remotes: FxHashMap::default(),
            slots: Vec::new(),
            vacant: Vec::new(),
            capacity,
            hand: 0,
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn remote(&mut self, rank: u32) -> &mut Remote {
        self.remotes.entry(rank).or_default()
    }

    #[inline]
    pub fn find(&mut self, rank: u32, page: usize) -> Found {
        let index = self.remotes.get(&rank).and_then(|remote| remote.pages.get(&page));
        let Some(&index) = index else { return Found::Missing };
        let slot = &mut self.slots[index];
        slot.used = true;
        match &slot.fill {
            Fill::Settled => Found::Ready(index),
            Fill::Claimed => Found::Missing,
            Fill::Fetching(request) => match request.result() {
                None => Found::Coming(request.clone()),
                Some(Ok(_)) => {
                    slot.fill = Fill::Settled;
                    Found::Ready(index)
                }
                Some(Err(_)) => Found::Missing,
            },
        }
    }

    /// Lists `page` and returns the slot to fetch it into, which the caller then [fills](Self::fill).
    /// `None` if it is listed or being written, or if no slot is to be had.
    pub fn claim(&mut self, rank: u32, page: usize) -> Option<usize> {
        let remote = self.remote(rank);
        if remote.pages.contains_key(&page) || remote.written.iter().any(|w| w.contains(&page)) {
            return None;
        }
        let index = self.take_slot()?;
        self.slots[index] = Slot { owner: Some((rank, page)), fill: Fill::Claimed, used: true };
        self.remote(rank).pages.insert(page, index);
        Some(index)
    }

    /// Records the fetch into claimed `slots`, or that it could not be issued.
    pub fn fill(&mut self, slots: Range<usize>, fetch: Option<&Request>) {
        for index in slots {
            self.slots[index].fill = fetch.cloned().map_or(Fill::Settled, Fill::Fetching);
            if fetch.is_none() {
                self.unlist(index);
            }
        }
    }

    fn take_slot(&mut self) -> Option<usize> {
        // One that is passed over here is left to the clock.
        while let Some(index) = self.vacant.pop() {
            if self.slots[index].owner.is_none() && !self.slots[index].is_busy() {
                return Some(index);
            }
        }
        if self.slots.len() < self.capacity {
            self.slots.push(Slot { owner: None, fill: Fill::Settled, used: false });
            return Some(self.slots.len() - 1);
        }
        let mut busy = 0;
        while busy < BUSY {
            let index = self.hand;
            self.hand = (index + 1) % self.capacity;
            if self.slots[index].is_busy() {
                busy += 1;
            } else if !std::mem::take(&mut self.slots[index].used) {
                self.unlist(index);
                return Some(index);
            }
        }
        None
    }

    fn unlist(&mut self, index: usize) {
        if let Some((rank, page)) = self.slots[index].owner.take() {
            self.remote(rank).pages.remove(&page);
        }
    }

    /// Forgets `pages` of `rank`.
    pub fn discard(&mut self, rank: u32, pages: Range<usize>) {
        let Some(remote) = self.remotes.get_mut(&rank) else { return };
        let first = self.vacant.len();
        if pages.len() <= remote.pages.len() {
            self.vacant.extend(pages.filter_map(|page| remote.pages.remove(&page)));
        } else {
            let gone = remote.pages.extract_if(|page, _| pages.contains(page));
            self.vacant.extend(gone.map(|(_, index)| index));
        }
        if remote.pages.is_empty() {
            // A walk over a table takes as long as the table was ever large.
            remote.pages.shrink_to(16);
        }
        let gone = &mut self.vacant[first..];
        gone.iter().for_each(|&index| self.slots[index].owner = None);
        // Slots that come back in order let one get fill many.
        gone.sort_unstable_by(|a, b| b.cmp(a));
    }

    /// Forgets every page.
    pub fn discard_all(&mut self) {
        let listed = self.remotes.iter().filter(|(_, remote)| !remote.pages.is_empty());
        for rank in listed.map(|(&rank, _)| rank).collect::<SmallVec<[u32; 8]>>() {
            self.discard(rank, 0..usize::MAX);
        }
    }

    /// Forgets `pages` of `rank`, and lists none of them until the remote's `written` is cleared.
    pub fn mark_written(&mut self, rank: u32, pages: Range<usize>) {
        self.discard(rank, pages.clone());
        let written = &mut self.remote(rank).written;
        let distance = |other: &Range<usize>| {
            other.start.saturating_sub(pages.end).max(pages.start.saturating_sub(other.end))
        };
        let full = written.len() == WRITTEN;
        match written.iter_mut().min_by_key(|other| distance(other)) {
            Some(nearest) if full || distance(nearest) == 0 => {
                *nearest = nearest.start.min(pages.start)..nearest.end.max(pages.end);
            }
            _ => written.push(pages),
        }
    }
}
