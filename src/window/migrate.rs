//! Page migration: gets from other hosts are served from a local cache.
//!
//! The program has promised that nobody else writes what this rank reads, from the start of the
//! epoch or the last `sync`. So only this rank's own writes can make a page stale, and all of them
//! pass through here. A get that misses goes to the target as usual, and the fetch of its pages
//! goes beside it. A fetch is a plain get, so it waits for the lock, and the epoch waits for it.
#![allow(unsafe_code)]

use std::fmt::Write;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use farside_datatype::{Buffer, Cursor, Datatype, Op, Primitive};
use farside_fabric::shm::Block;
use smallvec::SmallVec;

use super::cache::{Cache, Found, PAGE};
use super::declare::runs;
use super::transfer::Call;
use super::{Target, Window};
use crate::engine::{Request, Verb, lock};
use crate::memory::{self, nothing};
use crate::part::Place;
use crate::storage::Need;
use crate::{ErrorClass, Result};

/// A get is small, and brings its pages, if it has at most a page of data in this many pages.
const SPREAD: usize = 4;

/// A window's cache, and the memory of its slots.
pub(super) struct Migration {
    cache: Mutex<Cache>,
    slots: Block,
}

impl Migration {
    /// `slots` has `size` bytes.
    pub fn new(slots: Block, size: usize) -> Self {
        Self { cache: Mutex::new(Cache::new(size / PAGE)), slots }
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        lock(&self.cache)
    }

    fn slot(&self, index: usize) -> *mut u8 {
        self.slots.base().wrapping_add(index * PAGE)
    }

    /// Forgets the pages of `rank`, whose epoch is ending.
    #[inline(never)]
    pub fn forget(&self, rank: u32) {
        self.cache().discard(rank, 0..usize::MAX);
    }

    /// Forgets every page.
    #[inline(never)]
    pub fn forget_all(&self) {
        self.cache().discard_all();
    }

    /// Copies `place`, which is in bounds, to `sink` if all its pages are ready. If not, returns
    /// the fetch to wait for, unless a page is missing.
    ///
    /// # Safety
    /// `sink` has room for the bytes of `place`.
    unsafe fn serve(
        &self,
        cache: &mut Cache,
        rank: u32,
        place: Place<'_>,
        sink: Buffer<'_>,
    ) -> Result<(), Option<Request>> {
        let mut find = |page| match cache.find(rank, page) {
            Found::Ready(index) => Ok(self.slot(index)),
            Found::Coming(request) => Err(Some(request)),
            Found::Missing => Err(None),
        };
        let (pages, len) = (pages_of(place), place.count * place.layout.size());
        if pages.len() == 1 {
            let base = find(pages.start)?.wrapping_sub(pages.start * PAGE);
            let source = Buffer::new(base.wrapping_offset(place.offset), place.count, place.layout);
            // SAFETY: every byte of the place is in the slot, which the lock keeps as it is.
            unsafe { memory::copy(sink, source, 0..len) };
            return Ok(());
        }
        // A miss leaves the sink alone, and costs no copying.
        runs(place, Need::Soon, PAGE)
            .flat_map(touched)
            .try_for_each(|page| find(page).map(drop))?;
        let (mut cursor, mut position) = (Cursor::new(place.layout, place.count), 0);
        while let Some((offset, len)) = cursor.next_block(usize::MAX) {
            let start = place.offset.wrapping_add(offset) as usize;
            for page in touched(start..start + len) {
                let part = start.max(page * PAGE)..(start + len).min((page + 1) * PAGE);
                // SAFETY: the part lies in the slot, which the lock keeps as it is.
                unsafe {
                    let from = find(page)?.add(part.start % PAGE);
                    memory::scatter(sink, position, std::slice::from_raw_parts(from, part.len()));
                }
                position += part.len();
            }
        }
        Ok(())
    }
}

/// The pages that `bytes` touch.
fn touched(bytes: Range<usize>) -> Range<usize> {
    bytes.start / PAGE..bytes.end.div_ceil(PAGE)
}

/// The pages from the lowest byte of `place`, which is in bounds, to the highest.
#[inline]
fn pages_of(place: Place<'_>) -> Range<usize> {
    place.span().map_or(0..0, |span| touched(span.start as usize..span.end as usize))
}

impl Window {
    /// As [`issue`](Self::issue), to a rank on another host.
    #[inline(never)]
    pub(super) unsafe fn issue_migrating(
        &self,
        migration: &Migration,
        call: &Call<'_>,
        len: usize,
    ) -> Result<Option<Request>> {
        let reads = matches!(call.verb, Verb::GetAccumulate(how) if how.op == Op::NoOp);
        // SAFETY: as the caller promises.
        unsafe {
            match call.verb {
                _ if len == 0 || reads => self.issue_remote(call, len),
                // Its counter must rise at the target, once the target's memory has been read.
                Verb::Get if call.notify.is_some() => self.issue_remote(call, len),
                Verb::Get => self.get_migrating(migration, call, len),
                _ => self.write_migrating(migration, call, len),
            }
        }
    }

    #[inline(never)]
    unsafe fn issue_remote(&self, call: &Call<'_>, len: usize) -> Result<Option<Request>> {
        // SAFETY: as the caller promises.
        unsafe { self.issue_unmapped(call, len, None) }
    }

    /// The locked cache, and the bytes of `call`, which are in bounds.
    fn enter<'m, 'a>(
        &self,
        migration: &'m Migration,
        call: &Call<'a>,
    ) -> Result<(MutexGuard<'m, Cache>, Place<'a>)> {
        let Target { rank, displacement, count, layout } = call.target;
        self.check_rank(rank)?;
        let mut cache = migration.cache();
        if let Some((size, unit)) = cache.remote(rank).extent {
            let place = Place { offset: displacement.saturating_mul(unit as isize), count, layout };
            if place.fits(size) {
                return Ok((cache, place));
            }
        }
        drop(cache);
        self.open(call.verb.name(), rank)?;
        let place = self.locate(call.verb.name(), call.target)?;
        let extent = self.extent(call.verb.name(), rank)?;
        let mut cache = migration.cache();
        cache.remote(rank).extent = Some(extent);
        Ok((cache, place))
    }

    unsafe fn get_migrating(
        &self,
        migration: &Migration,
        call: &Call<'_>,
        len: usize,
    ) -> Result<Option<Request>> {
        let (rank, (mut cache, place)) = (call.target.rank, self.enter(migration, call)?);
        loop {
            // SAFETY: the sink has been measured, and the caller vouches for it.
            let outcome = unsafe { migration.serve(&mut cache, rank, place, call.sink) };
            drop(cache);
            match outcome {
                Ok(()) => {
                    self.tally.moved.cache_hits.add(1);
                    return Ok(None);
                }
                Err(None) => break,
                Err(Some(fetch)) => {
                    let what = self.describe("get", |f| write!(f, "a page of rank {rank}"));
                    self.runtime().wait(&what, &fetch)?;
                }
            }
            cache = migration.cache();
        }
        let pages = || runs(place, Need::Soon, PAGE).flat_map(touched);
        if len <= PAGE && pages().nth(SPREAD).is_none() {
            self.fetch(migration, rank, &mut pages())?;
        }
        // SAFETY: as the caller promises.
        unsafe { self.issue_remote(call, len) }
    }

    unsafe fn write_migrating(
        &self,
        migration: &Migration,
        call: &Call<'_>,
        len: usize,
    ) -> Result<Option<Request>> {
        let (rank, (mut cache, place)) = (call.target.rank, self.enter(migration, call)?);
        self.review_writes(&mut cache, rank);
        cache.mark_written(rank, pages_of(place));
        cache.remote(rank).writers += 1;
        drop(cache);
        // SAFETY: as the caller promises.
        let request = unsafe { self.issue_remote(call, len) };
        migration.cache().remote(rank).writers -= 1;
        request
    }

    /// Lets the pages that this rank has written be cached again, if all its writes are complete.
    fn review_writes(&self, cache: &mut Cache, rank: u32) {
        let remote = cache.remote(rank);
        if remote.writers == 0
            && !remote.written.is_empty()
            && let Ok(core) = self.live_core()
            && core.find_access(self.key, rank).is_some_and(|id| core.is_complete(id))
        {
            remote.written.clear();
        }
    }

    /// Starts to fetch those of `pages` that may be cached, and returns their bytes.
    fn fetch(
        &self,
        migration: &Migration,
        rank: u32,
        pages: &mut dyn Iterator<Item = usize>,
    ) -> Result<usize> {
        let (size, _) = self.extent("get", rank)?;
        // Pages that follow each other, in slots that do too, make one get.
        let mut gets = SmallVec::<[(usize, Range<usize>); SPREAD]>::new();
        let mut cache = migration.cache();
        self.review_writes(&mut cache, rank);
        for page in pages.take(cache.capacity()) {
            match (cache.claim(rank, page), gets.last_mut()) {
                (Some(slot), Some((first, slots)))
                    if (page, slot) == (*first + slots.len(), slots.end) =>
                {
                    slots.end += 1;
                }
                (Some(slot), _) => gets.push((page, slot..slot + 1)),
                (None, _) => {}
            }
        }
        drop(cache);

        let mut total = Ok(0);
        for (first, slots) in gets {
            let bytes = first * PAGE..size.min((first + slots.len()) * PAGE);
            let get = |_| self.get_bytes(rank, bytes.clone(), migration.slot(slots.start));
            let fetch = total.clone().and_then(get);
            migration.cache().fill(slots.clone(), fetch.as_ref().ok());
            if fetch.is_ok() {
                self.tally.moved.pages_migrated.add(slots.len());
            }
            total = fetch.and(total).map(|total| total + bytes.len());
        }
        total
    }

    /// Gets `bytes` of `rank`, which need not start on a unit, into claimed slots at `into`.
    fn get_bytes(&self, rank: u32, bytes: Range<usize>, into: *mut u8) -> Result<Request> {
        let (len, byte) = (bytes.len(), Datatype::of(Primitive::Byte));
        let layout = &Datatype::hindexed_block(len, &[bytes.start as isize], &byte)?.commit();
        let target = Target { rank, displacement: 0, count: 1, layout };
        let call = Call::new(Verb::Get, nothing(), Buffer::bytes(into, len), target);
        // SAFETY: nothing else uses the slots until the request is complete, and the window keeps
        // them until it is freed, or else for ever.
        let request = unsafe { self.issue_remote(&Call { wants_request: true, ..call }, len)? };
        Ok(request.unwrap_or_else(|| Request::completed(Default::default())))
    }

    /// Fetches or forgets the pages of `place`, which is in bounds, if `rank`'s pages migrate.
    pub(super) fn declare_to_cache(&self, rank: u32, place: Place<'_>, need: Need) -> Result<()> {
        let migration = self.migration.as_ref().filter(|_| self.near(rank).is_none());
        let Some(migration) = migration else { return Ok(()) };
        let mut runs = runs(place, need, PAGE);
        if need == Need::Done {
            let mut cache = migration.cache();
            runs.for_each(|run| cache.discard(rank, run.start.div_ceil(PAGE)..run.end / PAGE));
            return Ok(());
        }
        match self.open("a declaration", rank) {
            Err(outside_epoch) if outside_epoch.class() == ErrorClass::RmaSync => return Ok(()),
            opened => opened?,
        }
        let bytes = self.fetch(migration, rank, &mut runs.by_ref().flat_map(touched))?;
        self.tally.moved.bytes_prefetched.add(bytes);
        Ok(())
    }
}
