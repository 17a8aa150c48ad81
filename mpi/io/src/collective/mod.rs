//! Collective access: small pieces that interleave are gathered into large requests.
//!
//! The ranks first tell each other their spans. The bytes from the lowest to the highest are cut
//! into *windows*, and each *aggregator* gets a run of them, its *domain*. A rank whose pieces are
//! long stays out of the exchange, and if no spans overlap there is none.
#![allow(unsafe_code)]

mod coverage;
mod exchange;
mod window;

use std::ops::Range;

use farside::raw::{Buffer, Comm};

use crate::hints::Gathering;
use crate::storage::Storage;
use crate::view::Region;
use crate::{Direction, Result};

/// Pieces of this length on average are large requests already.
const LONG_PIECE: usize = 128 << 10;

/// The least range that holds the bytes of all `spans`.
fn hull(spans: impl Iterator<Item = Range<usize>>) -> Range<usize> {
    let both = |a: Range<usize>, b: Range<usize>| a.start.min(b.start)..a.end.max(b.end);
    spans.filter(|span| !span.is_empty()).reduce(both).unwrap_or_default()
}

/// Which rank reads or writes which bytes. Every rank works out the same.
#[derive(Debug)]
struct Plan {
    /// Of each rank. That of one which stays out is empty.
    spans: Vec<Range<usize>>,
    /// Where the first domain starts. Like the length of a domain, it is a multiple of the window.
    start: usize,
    domain: usize,
    window: usize,
    aggregators: usize,
}

impl Plan {
    /// `None` if no `spans` overlap.
    fn new(
        spans: Vec<Range<usize>>,
        Gathering { window, aggregators, .. }: Gathering,
    ) -> Option<Self> {
        let mut sorted: Vec<_> = spans.iter().filter(|span| !span.is_empty()).collect();
        sorted.sort_unstable_by_key(|span| span.start);
        sorted.windows(2).find(|pair| pair[1].start < pair[0].end)?;
        let Range { start, end } = hull(spans.iter().cloned());
        let start = start - start % window;
        let domain = (end - start).div_ceil(aggregators).next_multiple_of(window);
        Some(Self { spans, start, domain, window, aggregators })
    }

    /// Each aggregator whose domain meets the span of `rank`, with that domain. They are spread evenly over the ranks.
    fn domains_of(&self, rank: u32) -> impl Iterator<Item = (u32, Range<usize>)> {
        self.indices_of(&self.spans[rank as usize]).map(|index| {
            let start = self.start + index * self.domain;
            ((index * self.spans.len() / self.aggregators) as u32, start..start + self.domain)
        })
    }

    /// Each rank whose span meets the domain of `rank`, if that is an aggregator.
    fn clients_of(&self, rank: u32) -> impl Iterator<Item = u32> {
        let (rank, ranks) = (rank as usize, self.spans.len());
        let index = (rank * self.aggregators).div_ceil(ranks);
        let is_aggregator = index * ranks / self.aggregators == rank;
        let meets = move |span| is_aggregator && self.indices_of(span).contains(&index);
        (0..).zip(&self.spans).filter(move |(_, span)| meets(span)).map(|(client, _)| client)
    }

    fn indices_of(&self, span: &Range<usize>) -> Range<usize> {
        match span.is_empty() {
            true => 0..0,
            false => {
                (span.start - self.start) / self.domain
                    ..(span.end - self.start).div_ceil(self.domain)
            }
        }
    }

    /// The round in which the byte at `offset` moves, and the end of its window.
    fn round_of(&self, offset: usize) -> (usize, usize) {
        (
            (offset - self.start) % self.domain / self.window,
            (offset + 1).next_multiple_of(self.window),
        )
    }
}

/// Takes part in a collective access. Returns the bytes of `memory` that have moved, or `None` if
/// this rank is to move them itself.
///
/// # Safety
/// As for [`Access::run`](crate::Access::run).
pub unsafe fn transfer(
    comm: &Comm,
    gathering: Gathering,
    storage: &Storage,
    direction: Direction,
    region: &Region,
    memory: Buffer,
) -> Result<Option<usize>> {
    let (joins, span) = (region.ascends() && region.density() < LONG_PIECE, region.span());
    let all = comm.allgather_pod(&[[span.start, span.end, region.len(), joins.into()]])?;
    if direction == Direction::Write && comm.rank() == 0 {
        let bytes = all.iter().fold(0, |sum: usize, &[_, _, len, _]| sum.saturating_add(len));
        storage.reserve(bytes, || hull(all.iter().map(|&[start, end, ..]| start..end)));
    }
    let spans =
        all.iter().map(|&[start, end, _, joins]| if joins == 0 { 0..0 } else { start..end });
    let Some(plan) = Plan::new(spans.collect(), gathering) else { return Ok(None) };
    let joining = if joins { region } else { &Region::empty() };
    // SAFETY: as the caller promises.
    let moved = unsafe { exchange::run(comm, &plan, storage, direction, joining, memory) }?;
    Ok(joins.then_some(moved))
}
