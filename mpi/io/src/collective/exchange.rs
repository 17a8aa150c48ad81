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
use super::window::Window;
use crate::storage::Storage;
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

/// A round that has started.
#[derive(Default)]
struct Round {
    /// With the positions that each moves, if this rank is its client.
    messages: Vec<(Request, Option<Range<usize>>)>,
    window: Window,
}

struct Exchange<'a> {
    comm: &'a Comm,
    plan: &'a Plan,
    storage: &'a Storage,
    direction: Direction,
    memory: Buffer<'a>,
    /// What is left of each share, under the next round in which it has bytes.
    schedule: BTreeMap<usize, Vec<Share>>,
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
    // What messages borrow is not dropped if the engine fails with some under way.
    let mut exchange = ManuallyDrop::new(Exchange {
        comm,
        plan,
        storage,
        direction,
        memory,
        schedule: BTreeMap::new(),
        heard: Vec::new(),
        verdicts: BTreeMap::new(),
        end: region.len(),
    });
    let mut rounds = ManuallyDrop::new(<[Round; 2]>::default());
    let [earlier, later] = &mut *rounds;
    exchange.share_places(region)?;
    while let Some((_, shares)) = exchange.schedule.pop_first() {
        exchange.start(later, shares)?;
        exchange.complete(earlier)?;
        mem::swap(earlier, later);
    }
    exchange.complete(earlier)?;
    drop(ManuallyDrop::into_inner(rounds));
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
        let bytes = |places: &mut Vec<u8>| Buffer::bytes(places.as_mut_ptr(), places.len());
        for (peer, domain) in self.plan.domains_of(rank) {
            let positions = region.position_of(domain.start)..region.position_of(domain.end);
            let (position, region) = (Some(positions.start), region.part(positions));
            let mut places = ManuallyDrop::new(region.encode());
            sent.push((self.post(true, bytes(&mut places), peer, Tag::Places)?, places));
            self.heard.extend((region.len() > 0).then_some((peer, 0)));
            self.schedule(Share { peer, region, position });
        }
        for peer in self.plan.clients_of(rank) {
            let len = self.comm.probe(Some(peer), Some(Tag::Places as i32))?.bytes;
            let mut places = ManuallyDrop::new(vec![0; len]);
            self.wait(&self.post(false, bytes(&mut places), peer, Tag::Places)?)?;
            let region = Region::decode(&ManuallyDrop::into_inner(places))?;
            self.verdicts.extend((region.len() > 0).then_some((peer, 0)));
            self.schedule(Share { peer, region, position: None });
        }
        for (request, places) in sent {
            self.wait(&request)?;
            drop(ManuallyDrop::into_inner(places));
        }
        Ok(())
    }

    /// Starts to move the bytes that `shares` have in their next windows.
    fn start(&mut self, Round { messages, window }: &mut Round, shares: Vec<Share>) -> Result {
        let (writes, mut parts) = (self.direction == Direction::Write, Vec::new());
        for Share { peer, region, position } in shares {
            let first = region.first().expect("a share on the schedule has bytes");
            let len = region.position_of(self.plan.round_of(first).1);
            if let Some(positions) = position.map(|start| start..start + len) {
                let part = self.memory.layout.slice(self.memory.count, positions.clone());
                let data = Buffer::new(self.memory.base, 1, &part);
                messages.push((self.post(writes, data, peer, Tag::Data)?, Some(positions)));
            } else {
                parts.push((peer, region.part(0..len)));
            }
            let (region, position) = (region.part(len..region.len()), position.map(|it| it + len));
            self.schedule(Share { peer, region, position });
        }
        window.reset(parts);
        if !writes {
            self.access(window);
        }
        window.lend(|client, data| {
            messages.push((self.post(!writes, data, client, Tag::Data)?, None));
            Ok(())
        })
    }

    fn complete(&mut self, Round { messages, window }: &mut Round) -> Result {
        for (request, positions) in messages.drain(..) {
            let received = self.wait(&request)?;
            if let (Direction::Read, Some(positions)) = (self.direction, positions)
                && received < positions.len()
            {
                self.end = self.end.min(positions.start + received);
            }
        }
        if self.direction == Direction::Write {
            self.access(window);
        }
        Ok(())
    }

    fn access(&mut self, window: &mut Window) {
        if let Err(error) = window.access(self.storage, self.direction) {
            self.verdicts.extend(window.clients().map(|client| (client, error.number())));
        }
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
