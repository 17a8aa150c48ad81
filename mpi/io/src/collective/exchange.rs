//! The messages of a collective access, between each aggregator and its *clients*.
//!
//! A client sends its part of the domain once, as a layout. So both know which bytes move in which
//! round, and each message goes straight between the client's buffer and its places in the window.
//! Last, the aggregator tells the client whether all of its bytes were read or written.
//!
//! No round is synchronised, and a rank skips those in which it has no part. It starts a round
//! before it waits for the one before, so the lowest round in progress can always end, and two
//! windows are all the memory that it needs.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::mem::{self, ManuallyDrop};
use std::ops::Range;

use farside::raw::{Buffer, Comm, Request, SendMode};

use super::Plan;
use super::coverage::Coverage;
use crate::storage::{Piece, Storage};
use crate::view::Region;
use crate::{Direction, Error, Result};

#[derive(Clone, Copy)]
enum Tag {
    Places,
    Data,
    Verdict,
}

/// Bytes of one client in one domain.
struct Share {
    /// The other end: the aggregator for the client, and the client for the aggregator.
    peer: u32,
    region: Region,
    /// For the client, where the region begins in its buffer's stream.
    position: Option<usize>,
}

impl Share {
    fn part(&self, positions: Range<usize>) -> Self {
        let position = self.position.map(|position| position + positions.start);
        Self { peer: self.peer, region: self.region.part(positions), position }
    }
}

/// A round that has started.
#[derive(Default)]
struct Round {
    /// With the positions that each moves, if this rank is its client.
    messages: Vec<(Request, Option<Range<usize>>)>,
    /// What this rank's clients have in the window.
    shares: Vec<Share>,
    /// The part of the window that they span, and its bytes.
    span: Range<usize>,
    window: Vec<u8>,
}

struct Exchange<'a> {
    comm: &'a Comm,
    plan: &'a Plan,
    storage: &'a Storage,
    direction: Direction,
    memory: Buffer<'a>,
    /// What is left of each share, under the next round in which it has bytes.
    schedule: BTreeMap<usize, Vec<Share>>,
    /// The round that is starting, and the one before it.
    rounds: [Round; 2],
    coverage: Coverage,
    /// The layouts that this rank has sent, which their messages borrow.
    places: Vec<Vec<u8>>,
    /// An `errno` or 0, from each of this rank's aggregators and for each of its clients.
    heard: Vec<(u32, i32)>,
    verdicts: BTreeMap<u32, i32>,
    /// The position at which a read has met the end of the file, or else the end of the region.
    end: usize,
}

/// Moves `region`, which is empty if this rank only serves others. Returns how many bytes have moved.
///
/// # Safety
/// As for [`Access::run`](crate::Access::run).
pub unsafe fn run(
    comm: &Comm,
    plan: &Plan,
    storage: &Storage,
    direction: Direction,
    region: &Region,
    memory: Buffer,
) -> Result<usize> {
    // Messages borrow its memory, so it is not dropped if the engine fails with some under way.
    let mut exchange = ManuallyDrop::new(Exchange {
        comm,
        plan,
        storage,
        direction,
        memory,
        schedule: BTreeMap::new(),
        rounds: Default::default(),
        coverage: Coverage::default(),
        places: Vec::new(),
        heard: Vec::new(),
        verdicts: BTreeMap::new(),
        end: region.len(),
    });
    exchange.share_places(region)?;
    while let Some((_, shares)) = exchange.schedule.pop_first() {
        exchange.start_round(shares)?;
        exchange.end_earlier_round()?;
    }
    exchange.end_earlier_round()?;
    exchange.share_verdicts()?;

    let Exchange { heard, end, .. } = ManuallyDrop::into_inner(exchange);
    let Some((rank, errno)) = heard.into_iter().find(|&(_, errno)| errno != 0) else {
        return Ok(end);
    };
    let (verb, path) =
        (if direction == Direction::Read { "read" } else { "write" }, storage.path().display());
    Err(Error::system(errno, format_args!("rank {rank} cannot {verb} this rank's part of {path}")))
}

impl Exchange<'_> {
    /// Starts to send `data`, or to receive it.
    fn post(&self, sends: bool, data: Buffer, peer: u32, tag: Tag) -> Result<Request> {
        // SAFETY: `data` is the caller's buffer in its role, or is owned by the exchange. That leaves
        // it alone until it has waited for the request, and is never dropped before.
        Ok(unsafe {
            match sends {
                true => self.comm.send(data, peer, tag as i32, SendMode::Standard),
                false => self.comm.recv(data, Some(peer), Some(tag as i32)),
            }
        }?)
    }

    /// Returns the bytes that it has received.
    fn wait(&self, request: &Request) -> Result<usize> {
        let what = format_args!("a collective access to {}", self.storage.path().display());
        Ok(self.comm.runtime().wait(&what, request)?.bytes)
    }

    fn schedule(&mut self, share: Share) {
        if let Some(offset) = share.region.first() {
            self.schedule.entry(self.plan.round_of(offset).0).or_default().push(share);
        }
    }

    fn share_places(&mut self, region: &Region) -> Result {
        let (rank, mut sent) = (self.comm.rank(), Vec::new());
        for (peer, domain) in self.plan.domains_of(rank) {
            let positions = region.position_of(domain.start)..region.position_of(domain.end);
            let (position, region) = (Some(positions.start), region.part(positions));
            let mut places = region.encode();
            let data = Buffer::bytes(places.as_mut_ptr(), places.len());
            self.places.push(places);
            sent.push(self.post(true, data, peer, Tag::Places)?);
            self.heard.extend((region.len() > 0).then_some((peer, 0)));
            self.schedule(Share { peer, region, position });
        }
        for peer in self.plan.clients_of(rank) {
            let len = self.comm.probe(Some(peer), Some(Tag::Places as i32))?.bytes;
            let mut places = ManuallyDrop::new(vec![0; len]);
            self.wait(&self.post(
                false,
                Buffer::bytes(places.as_mut_ptr(), len),
                peer,
                Tag::Places,
            )?)?;
            let region = Region::decode(&ManuallyDrop::into_inner(places))?;
            self.verdicts.extend((region.len() > 0).then_some((peer, 0)));
            self.schedule(Share { peer, region, position: None });
        }
        sent.iter().try_for_each(|request| self.wait(request).map(drop))?;
        self.places.clear();
        Ok(())
    }

    fn start_round(&mut self, shares: Vec<Share>) -> Result {
        let writes = self.direction == Direction::Write;
        for share in shares {
            let first = share.region.first().expect("a share on the schedule has bytes");
            let len = share.region.position_of(self.plan.round_of(first).1);
            self.schedule(share.part(len..share.region.len()));
            let Some(position) = share.position else {
                self.rounds[0].shares.push(share.part(0..len));
                continue;
            };
            let Buffer { base, count, layout } = self.memory;
            let part = layout.slice(count, position..position + len);
            let request = self.post(writes, Buffer::new(base, 1, &part), share.peer, Tag::Data)?;
            self.rounds[0].messages.push((request, Some(position..position + len)));
        }

        let round = &mut self.rounds[0];
        round.span = super::hull(round.shares.iter().map(|share| share.region.span()));
        round.window.resize(round.window.len().max(round.span.len()), 0);
        let end = if writes { usize::MAX } else { self.access_window() };
        let image = self.rounds[0].window.as_mut_ptr().wrapping_sub(self.rounds[0].span.start);
        for index in 0..self.rounds[0].shares.len() {
            let Share { peer, region, .. } = &self.rounds[0].shares[index];
            let found = if end < self.rounds[0].span.end {
                &region.part(0..region.position_of(end))
            } else {
                region
            };
            let request = found.within(image, |data| self.post(!writes, data, *peer, Tag::Data))?;
            self.rounds[0].messages.push((request, None));
        }
        Ok(())
    }

    /// Also makes the round that has just started the earlier one.
    fn end_earlier_round(&mut self) -> Result {
        self.rounds.swap(0, 1);
        for (request, positions) in mem::take(&mut self.rounds[0].messages) {
            let received = self.wait(&request)?;
            if let (Direction::Read, Some(positions)) = (self.direction, positions)
                && received < positions.len()
            {
                self.end = self.end.min(positions.start + received);
            }
        }
        if self.direction == Direction::Write {
            self.access_window();
        }
        self.rounds[0].shares.clear();
        Ok(())
    }

    /// Reads or writes the clients' bytes of the first round's window. Returns the offset up to which it has.
    fn access_window(&mut self) -> usize {
        let Round { shares, span, window, .. } = &mut self.rounds[0];
        if shares.is_empty() {
            return span.end;
        }
        let (window, bytes) =
            (&mut window[..span.len()], shares.iter().map(|it| it.region.len()).sum::<usize>());
        self.coverage.reset(span.len());
        if self.direction == Direction::Read && 2 * bytes >= span.len() {
            // The gaps cost less to read than to find.
            self.coverage.cover(0..span.len());
        } else {
            for Piece { offset, len, .. } in shares.iter().flat_map(|share| share.region.pieces()) {
                self.coverage.cover(offset - span.start..offset - span.start + len);
            }
        }
        let piece = |run: Range<usize>| Piece {
            offset: span.start + run.start,
            at: run.start,
            len: run.len(),
        };
        let pieces = self.coverage.runs().map(piece);
        let outcome =
            self.storage.lock(self.direction, false, || span.clone()).and_then(|_lock| match self
                .direction
            {
                Direction::Read => self.storage.read(window, pieces),
                Direction::Write => self.storage.write(window, pieces).map(|()| window.len()),
            });
        let lost = |error: Error| {
            self.verdicts.extend(shares.iter().map(|share| (share.peer, error.number())));
            0
        };
        span.start + outcome.unwrap_or_else(lost)
    }

    fn share_verdicts(&mut self) -> Result {
        let word = |errno: &mut i32| Buffer::bytes((&raw mut *errno).cast(), size_of::<i32>());
        let told = self.verdicts.iter_mut().map(|(&peer, errno)| (true, word(errno), peer));
        let heard = self.heard.iter_mut().map(|(peer, errno)| (false, word(errno), *peer));
        let messages: Vec<_> = told.chain(heard).collect();
        let post = |(sends, data, peer)| self.post(sends, data, peer, Tag::Verdict);
        let requests = messages.into_iter().map(post).collect::<Result<Vec<_>>>()?;
        requests.iter().try_for_each(|request| self.wait(request).map(drop))
    }
}
