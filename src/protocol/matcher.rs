//! Matches point-to-point messages with their receives.
//!
//! A short message travels whole, within a credit that bounds what the receiver must hold. Any
//! other is offered, and the receiver fetches it once it has a buffer. Sending never waits.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;
use smallvec::SmallVec;

use super::{Completion, LayoutCache, Outcome, Request, Slow, Status, check_reply, reply};
use crate::error::error;
use crate::link::{Links, PeerId, PerPeer};
use crate::memory::{HeldBuffer, ValidBuffer};
use crate::part::{HeldPlace, Place};
use crate::plan::is_eager_message;
use crate::wire::{MAX_HEAD, Malformed, OpId, SendId, ToMatcher};

/// The eager bytes that a receiver may have to hold for one sender.
const CREDIT: usize = 1 << 20;
/// What a held message costs beyond its bytes.
const OVERHEAD: usize = 128;

const CANCELLED: Status = Status { source: 0, tag: 0, bytes: 0, cancelled: true };

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// Keeps communicators apart.
    pub context: u64,
    /// The sender's rank, as the receiver knows it.
    pub source: u32,
    /// The sender's label for the message.
    pub tag: i32,
}

/// The envelopes that a receive takes. `None` is a wildcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// Keeps communicators apart.
    pub context: u64,
    /// The sender's rank.
    pub source: Option<u32>,
    /// The sender's label for the message.
    pub tag: Option<i32>,
}

impl Pattern {
    fn matches(&self, envelope: &Envelope) -> bool {
        self.context == envelope.context
            && self.source.is_none_or(|source| source == envelope.source)
            && self.tag.is_none_or(|tag| tag == envelope.tag)
    }
}

/// When a send is complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendMode {
    /// When its buffer is free.
    Standard,
    /// When, besides, a receive has taken it.
    Synchronous,
}

#[derive(Clone, Copy, Debug)]
struct Arrival {
    peer: PeerId,
    envelope: Envelope,
    len: usize,
    /// Its name with the sender, if its bytes are still there.
    offer: Option<SendId>,
}

impl Arrival {
    fn status(&self) -> Status {
        Status {
            source: self.envelope.source,
            tag: self.envelope.tag,
            bytes: self.len,
            cancelled: false,
        }
    }
}

/// A message that has arrived, and that no pattern can match any more.
#[derive(Debug)]
pub struct Claimed {
    arrival: Arrival,
    bytes: SmallVec<[u8; 32]>,
    readable: Option<Arc<Readable>>,
}

/// Where RDMA finds an offer: its place under the sender's keys.
#[derive(Debug)]
pub struct Readable {
    pub place: HeldPlace,
    pub keys: Box<[u8]>,
}

/// What opens a buffer to RDMA: its base lies at `offset` under `keys`, for as long as `keeper` lives.
pub struct Registered<'a> {
    pub keys: &'a [u8],
    pub offset: isize,
    pub keeper: Arc<dyn Any + Send + Sync>,
}

impl Claimed {
    /// Who sent it, and how long it is.
    pub fn status(&self) -> Status {
        self.arrival.status()
    }
}

/// What is left to do for a message.
#[must_use]
pub enum Delivery {
    Done,
    Slow(Slow),
    Fetch(Box<Fetch>),
}

/// The first `len` bytes of an offer are to be brought to `sink`.
pub struct Fetch {
    pub peer: PeerId,
    pub send: SendId,
    pub len: usize,
    pub sink: HeldBuffer,
    pub readable: Option<Arc<Readable>>,
    pub completion: Completion,
}

struct Receive {
    pattern: Pattern,
    sink: HeldBuffer,
    request: Request,
}

struct Offer {
    peer: PeerId,
    source: HeldBuffer,
    position: usize,
    request: Request,
    _keeper: Option<Arc<dyn Any + Send + Sync>>,
}

/// The eager bytes that a peer may be holding, and those that it has not been told are gone.
#[derive(Default)]
struct Credits {
    spent: usize,
    owed: usize,
}

#[derive(Default)]
pub struct Matcher {
    posted: VecDeque<Receive>,
    unexpected: VecDeque<Claimed>,
    offers: Slab<Offer>,
    credits: PerPeer<Credits>,
}

impl Matcher {
    /// Whether a message of `len` bytes would travel whole now.
    #[inline]
    pub fn is_eager(&mut self, peer: PeerId, len: usize, mode: SendMode, links: &Links) -> bool {
        mode == SendMode::Standard
            && is_eager_message(len, links[peer].chunk(len))
            && MAX_HEAD + len <= links[peer].capacity()
            && self.credits.entry(peer).spent + len + OVERHEAD <= CREDIT
    }

    /// Sends a message that [is eager](Self::is_eager), whose `len` bytes `fill` writes.
    #[inline]
    pub fn send(
        &mut self,
        peer: PeerId,
        envelope: Envelope,
        len: usize,
        links: &mut Links,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let Envelope { context, source, tag } = envelope;
        self.credits.entry(peer).spent += len + OVERHEAD;
        links.write(peer, ToMatcher::Eager { context, source, tag }, len, false, fill);
        links.seal(peer, false);
    }

    /// Offers `data`, for RDMA too if it is `registered`. Its layout then [fits](super::fits_cache). The
    /// request is complete once the receiver has taken it.
    pub fn offer(
        &mut self,
        peer: PeerId,
        Envelope { context, source, tag }: Envelope,
        data: ValidBuffer<'_>,
        registered: Option<Registered<'_>>,
        layouts: &mut LayoutCache,
        links: &mut Links,
    ) -> Request {
        let (send, request) = (SendId(self.offers.vacant_key() as u32), Request::pending());
        let registered = registered.filter(|it| MAX_HEAD + it.keys.len() <= links[peer].capacity());
        match registered {
            Some(Registered { keys, offset, .. }) => {
                let place = Place { offset, count: data.count(), layout: data.raw().layout };
                let (offset, count, layout) = layouts.name(peer, place, links);
                let head =
                    ToMatcher::ReadableOffer { context, source, tag, send, offset, count, layout };
                links.write(peer, head, keys.len(), true, |to| to.copy_from_slice(keys));
                links.seal(peer, false);
            }
            None => links
                .send_now(peer, ToMatcher::Offer { context, source, tag, send, len: data.len() }),
        }
        self.offers.insert(Offer {
            peer,
            source: data.hold(),
            position: 0,
            request: request.clone(),
            _keeper: registered.map(|it| it.keeper),
        });
        request
    }

    /// Has `request` receive the first message that matches `pattern`.
    #[inline]
    pub fn receive(
        &mut self,
        pattern: Pattern,
        sink: ValidBuffer<'_>,
        request: &Request,
        links: &mut Links,
    ) -> Delivery {
        let Some(message) = self.claim(pattern) else {
            self.posted.push_back(Receive { pattern, sink: sink.hold(), request: request.clone() });
            return Delivery::Done;
        };
        self.receive_claimed(&message, sink, request, links)
    }

    pub fn receive_claimed(
        &mut self,
        message: &Claimed,
        sink: ValidBuffer<'_>,
        request: &Request,
        links: &mut Links,
    ) -> Delivery {
        self.deliver(
            message.arrival,
            &message.bytes,
            message.readable.clone(),
            sink,
            request,
            links,
        )
    }

    /// Describes the first message that has arrived and matches `pattern`.
    pub fn probe(&self, pattern: Pattern) -> Option<Status> {
        self.unexpected
            .iter()
            .find(|message| pattern.matches(&message.arrival.envelope))
            .map(Claimed::status)
    }

    /// Takes the message that [`probe`](Self::probe) would describe.
    #[inline]
    pub fn claim(&mut self, pattern: Pattern) -> Option<Claimed> {
        take_first(&mut self.unexpected, |message| pattern.matches(&message.arrival.envelope))
    }

    /// Cancels a receive, or starts to cancel a send, unless it has been matched.
    pub fn cancel(&mut self, request: &Request, links: &mut Links) {
        if take_first(&mut self.posted, |receive| receive.request.is_same(request)).is_some() {
            request.complete(Ok(CANCELLED));
        } else if let Some((key, offer)) =
            self.offers.iter().find(|(_, offer)| offer.request.is_same(request))
        {
            links.send_now(offer.peer, ToMatcher::Withdraw { send: SendId(key as u32) });
        }
    }

    pub fn handle(
        &mut self,
        peer: PeerId,
        head: ToMatcher,
        mut payload: &[u8],
        layouts: &LayoutCache,
        links: &mut Links,
    ) -> Result<Delivery, Malformed> {
        let mut readable = None;
        let (envelope, len, offer) = match head {
            ToMatcher::Eager { context, source, tag } => {
                (Envelope { context, source, tag }, payload.len(), None)
            }
            ToMatcher::Offer { context, source, tag, send, len } => {
                (Envelope { context, source, tag }, len, Some(send))
            }
            ToMatcher::ReadableOffer { context, source, tag, send, offset, count, layout } => {
                let place = Place { offset, count, layout: layouts.get(peer, layout)? };
                let len = count.checked_mul(place.layout.size());
                let len = len.filter(|_| place.span().is_some_and(|span| span.start >= 0));
                let keys = std::mem::take(&mut payload).into();
                readable = Some(Arc::new(Readable { place: place.hold(), keys }));
                (
                    Envelope { context, source, tag },
                    len.ok_or(Malformed("no such place"))?,
                    Some(send),
                )
            }
            ToMatcher::Pull { send, reply, len } => {
                return self.serve_pull(peer, send, reply, len as usize, links);
            }
            ToMatcher::Taken { send } => return self.end_offer(peer, send, Status::default()),
            ToMatcher::Withdrawn { send } => return self.end_offer(peer, send, CANCELLED),
            ToMatcher::Withdraw { send } => {
                let is_it = |Claimed { arrival, .. }: &Claimed| {
                    (arrival.peer, arrival.offer) == (peer, Some(send))
                };
                if take_first(&mut self.unexpected, is_it).is_some() {
                    links.send_now(peer, ToMatcher::Withdrawn { send });
                }
                return Ok(Delivery::Done);
            }
            ToMatcher::Credit { bytes } => {
                let spent = &mut self.credits.entry(peer).spent;
                *spent = spent.saturating_sub(bytes as usize);
                return Ok(Delivery::Done);
            }
        };
        let arrival = Arrival { peer, envelope, len, offer };
        Ok(match take_first(&mut self.posted, |receive| receive.pattern.matches(&envelope)) {
            Some(Receive { sink, request, .. }) => {
                self.deliver(arrival, payload, readable, sink.get(), &request, links)
            }
            None => {
                self.unexpected.push_back(Claimed {
                    arrival,
                    bytes: SmallVec::from_slice(payload),
                    readable,
                });
                Delivery::Done
            }
        })
    }

    #[inline]
    fn deliver(
        &mut self,
        arrival: Arrival,
        bytes: &[u8],
        readable: Option<Arc<Readable>>,
        sink: ValidBuffer<'_>,
        request: &Request,
        links: &mut Links,
    ) -> Delivery {
        let (Arrival { peer, envelope: Envelope { source, tag, .. }, len: whole, offer }, room) =
            (arrival, sink.len());
        let outcome = (whole <= room).then(|| arrival.status()).ok_or_else(|| {
            error!(Truncate, "the message from rank {source} with tag {tag} has {whole} bytes, but the receive describes only {room}")
        });
        let len = whole.min(room);
        if let Some(send) = offer {
            let completion = Completion { request: request.clone(), outcome };
            return Delivery::Fetch(Box::new(Fetch {
                peer,
                send,
                len,
                sink: sink.hold(),
                readable,
                completion,
            }));
        }
        let owed = &mut self.credits.entry(peer).owed;
        *owed += whole + OVERHEAD;
        if *owed >= CREDIT / 4 {
            links.send(peer, ToMatcher::Credit { bytes: std::mem::take(owed) as u32 }, false);
        }
        if sink.needs_driver() {
            let (sink, bytes, request) = (sink.hold(), bytes[..len].to_vec(), request.clone());
            return Delivery::Slow(Slow::new(move || {
                sink.get().write(0, &bytes);
                request.complete(outcome);
                Outcome::Nothing
            }));
        }
        sink.write(0, &bytes[..len]);
        request.complete(outcome);
        Delivery::Done
    }

    fn offer_to(&mut self, peer: PeerId, SendId(key): SendId) -> Result<&mut Offer, Malformed> {
        self.offers
            .get_mut(key as usize)
            .filter(|offer| offer.peer == peer)
            .ok_or(Malformed("no such send"))
    }

    fn end_offer(
        &mut self,
        peer: PeerId,
        send: SendId,
        status: Status,
    ) -> Result<Delivery, Malformed> {
        self.offer_to(peer, send)?;
        self.offers.remove(send.0 as usize).request.complete(Ok(status));
        Ok(Delivery::Done)
    }

    fn serve_pull(
        &mut self,
        peer: PeerId,
        send: SendId,
        op: OpId,
        len: usize,
        links: &mut Links,
    ) -> Result<Delivery, Malformed> {
        let Offer { source, position, .. } = self.offer_to(peer, send)?;
        check_reply(links, peer, len)?;
        if len == 0 || *position + len > source.get().len() {
            return Err(Malformed("a pull beyond the message"));
        }
        let start = std::mem::replace(position, *position + len);
        if source.get().needs_driver() {
            let source = source.clone();
            let read =
                move || Outcome::replying(Some(op), len, |bytes| source.get().read(start, bytes));
            return Ok(Delivery::Slow(Slow::new(read)));
        }
        reply(links, peer, op, len, |bytes| source.get().read(start, bytes));
        Ok(Delivery::Done)
    }
}

#[inline]
fn take_first<T>(queue: &mut VecDeque<T>, wanted: impl FnMut(&T) -> bool) -> Option<T> {
    queue.iter().position(wanted).and_then(|index| queue.remove(index))
}

#[cfg(test)]
mod tests;
