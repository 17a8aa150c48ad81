//! Page migration: gets from other hosts are served from a local cache.
//!
//! The program has promised that nobody else writes what this rank reads, from the start of the
//! epoch or the last `sync`. So only this rank's own writes can make a page stale, and all of them
//! pass through here. A get that misses goes to the target as usual, and the fetch of its pages
//! goes beside it. A fetch is a plain get, so it waits for the lock, and the epoch waits for it.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use farside_datatype::{Datatype, Op, Primitive};
use smallvec::SmallVec;

use super::Target;
use super::cache::{Cache, Found, PAGE};
use super::declare::runs;
use super::issue::{Call, Issuer};
use super::targets::Targets;
use crate::memory::{HostBlock, ValidBuffer};
use crate::mutex::lock;
use crate::part::{Place, Verb};
use crate::protocol::Request;
use crate::storage::Need;
use crate::{ErrorClass, Result};

/// A get is small, and brings its pages, if it has at most a page of data in this many pages.
const SPREAD: usize = 4;

/// A window's cache, and the memory of its slots.
pub(super) struct Migration {
    cache: Mutex<Cache>,
    slots: HostBlock,
}

impl Migration {
    pub fn new(slots: HostBlock) -> Self {
        Self { cache: Mutex::new(Cache::new(slots.len() / PAGE)), slots }
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        lock(&self.cache)
    }

    /// The first `len` bytes of the slots from `index` on.
    fn slots(&self, index: usize, len: usize) -> HostBlock {
        self.slots.slice(index * PAGE..index * PAGE + len)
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
    fn serve(
        &self,
        cache: &mut Cache,
        rank: u32,
        place: Place<'_>,
        sink: ValidBuffer<'_>,
    ) -> Result<(), Option<Request>> {
        let mut find = |page| match cache.find(rank, page) {
            Found::Ready(index) => Ok(self.slots(index, PAGE)),
            Found::Coming(request) => Err(Some(request)),
            Found::Missing => Err(None),
        };
        let pages = pages_of(place);
        if pages.len() == 1 {
            let source = find(pages.start)?.view(
                place.offset - (pages.start * PAGE) as isize,
                place.count,
                place.layout,
            );
            sink.copy_from(source, 0..source.len());
            return Ok(());
        }
        // A miss leaves the sink alone, and costs no copying.
        runs(place, Need::Soon, PAGE)
            .flat_map(touched)
            .try_for_each(|page| find(page).map(drop))?;
        let mut position = 0;
        for block in place.blocks(usize::MAX) {
            for page in touched(block.clone()) {
                let within =
                    block.start.saturating_sub(page * PAGE)..(block.end - page * PAGE).min(PAGE);
                sink.unpack(position, find(page)?.slice(within.clone()));
                position += within.len();
            }
        }
        Ok(())
    }

    /// Starts an operation on a rank of another host.
    #[inline(never)]
    pub fn issue(
        &self,
        issuer: Issuer<'_>,
        call: &Call<'_>,
        len: usize,
    ) -> Result<Option<Request>> {
        let reads = matches!(call.verb, Verb::GetAccumulate(how) if how.op == Op::NoOp);
        match call.verb {
            _ if len == 0 || reads => issuer.unmapped(call, len),
            // Its counter must rise at the target, once the target's memory has been read.
            Verb::Get if call.notify.is_some() => issuer.unmapped(call, len),
            Verb::Get => self.get(issuer, call, len),
            _ => self.write(issuer, call, len),
        }
    }

    /// The locked cache, and the bytes of `call`, which are in bounds.
    fn enter<'a>(
        &self,
        issuer: Issuer<'_>,
        call: &Call<'a>,
        len: usize,
    ) -> Result<(MutexGuard<'_, Cache>, Place<'a>)> {
        let (name, rank) = (call.verb.name(), call.target.rank);
        issuer.targets.check_rank(rank)?;
        let mut cache = self.cache();
        let extent = match cache.remote(rank).extent {
            Some(extent) => extent,
            None => {
                drop(cache);
                let extent =
                    issuer.open(name, rank).and_then(|()| issuer.targets.extent(name, rank))?;
                cache = self.cache();
                *cache.remote(rank).extent.insert(extent)
            }
        };
        Ok((cache, issuer.targets.place(name, call.target, len, extent)?))
    }

    fn get(&self, issuer: Issuer<'_>, call: &Call<'_>, len: usize) -> Result<Option<Request>> {
        let (targets, rank, (mut cache, place)) =
            (issuer.targets, call.target.rank, self.enter(issuer, call, len)?);
        loop {
            let outcome = self.serve(&mut cache, rank, place, call.sink);
            drop(cache);
            match outcome {
                Ok(()) => {
                    targets.tally().moved.cache_hits.add(1);
                    return Ok(None);
                }
                Err(None) => break,
                Err(Some(fetch)) => targets
                    .runtime()
                    .wait(&targets.describe("get", || format!("a page of rank {rank}")), &fetch)?,
            };
            cache = self.cache();
        }
        let pages = || runs(place, Need::Soon, PAGE).flat_map(touched);
        if len <= PAGE && pages().nth(SPREAD).is_none() {
            self.fetch(issuer, rank, &mut pages())?;
        }
        issuer.unmapped(call, len)
    }

    fn write(&self, issuer: Issuer<'_>, call: &Call<'_>, len: usize) -> Result<Option<Request>> {
        let (rank, (mut cache, place)) = (call.target.rank, self.enter(issuer, call, len)?);
        review_writes(issuer.targets, &mut cache, rank);
        cache.mark_written(rank, pages_of(place));
        cache.remote(rank).writers += 1;
        drop(cache);
        let request = issuer.unmapped(call, len);
        self.cache().remote(rank).writers -= 1;
        request
    }

    /// Starts to fetch those of `pages` that may be cached, and returns their bytes.
    fn fetch(
        &self,
        issuer: Issuer<'_>,
        rank: u32,
        pages: &mut dyn Iterator<Item = usize>,
    ) -> Result<usize> {
        let size = issuer.targets.extent("get", rank)?.size;
        // Pages that follow each other, in slots that do too, make one get.
        let mut gets = SmallVec::<[(usize, Range<usize>); SPREAD]>::new();
        let mut cache = self.cache();
        review_writes(issuer.targets, &mut cache, rank);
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
            let get =
                |_| get_bytes(issuer, rank, bytes.start, self.slots(slots.start, bytes.len()));
            let fetch = total.clone().and_then(get);
            self.cache().fill(slots.clone(), fetch.as_ref().ok());
            if fetch.is_ok() {
                issuer.targets.tally().moved.pages_migrated.add(slots.len());
            }
            total = fetch.and(total).map(|total| total + bytes.len());
        }
        total
    }

    /// Fetches or forgets the pages of `place`, which is in bounds, on `rank` of another host.
    pub fn declare(
        &self,
        issuer: Issuer<'_>,
        rank: u32,
        place: Place<'_>,
        need: Need,
    ) -> Result<()> {
        let mut runs = runs(place, need, PAGE);
        if need == Need::Done {
            let mut cache = self.cache();
            runs.for_each(|run| cache.discard(rank, run.start.div_ceil(PAGE)..run.end / PAGE));
            return Ok(());
        }
        match issuer.open("a declaration", rank) {
            Err(outside_epoch) if outside_epoch.class() == ErrorClass::RmaSync => return Ok(()),
            opened => opened?,
        }
        let bytes = self.fetch(issuer, rank, &mut runs.by_ref().flat_map(touched))?;
        issuer.targets.tally().moved.bytes_prefetched.add(bytes);
        Ok(())
    }
}

/// Lets the pages that this rank has written be cached again, if all its writes are complete.
fn review_writes(targets: &Targets, cache: &mut Cache, rank: u32) {
    let remote = cache.remote(rank);
    if remote.writers == 0
        && !remote.written.is_empty()
        && let Ok(mut engine) = targets.engine()
        && engine.find_target(targets.id(), rank).is_some_and(|id| engine.target(id).is_complete())
    {
        remote.written.clear();
    }
}

/// Gets the bytes from `start` of `rank`, which need not be a whole unit, into slots that have been
/// claimed. Nothing else uses those until the request is complete.
fn get_bytes(issuer: Issuer<'_>, rank: u32, start: usize, slots: HostBlock) -> Result<Request> {
    let layout =
        &Datatype::hindexed_block(slots.len(), &[start as isize], &Datatype::of(Primitive::Byte))?
            .commit();
    let (source, target) =
        (ValidBuffer::empty(), Target { rank, displacement: 0, count: 1, layout });
    let call = Call { wants_request: true, ..Call::new(Verb::Get, source, slots.into(), target) };
    Ok(issuer.unmapped(&call, slots.len())?.unwrap_or(Request::DONE))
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
