//! Point-to-point messages: the [`Outbox`] sends them, and the [`Matcher`] pairs them with receives.
//!
//! A message and a receive each cost constant time, with or without wildcards, however many wait.

use std::sync::Arc;

use smallvec::SmallVec;

use super::request::Spares;
use super::{Completion, LayoutCache, Outcome, Request, Slow, Status};
use crate::Result;
use crate::error::error;
use crate::link::{Links, PeerId, PerPeer};
use crate::memory::{HeldBuffer, HostBlock, ValidBuffer};
use crate::part::{HeldPlace, Place};
use crate::wire::{Malformed, SendId, ToMatcher, ToOutbox};

mod envelope;
mod fragments;
mod outbox;
mod queue;
#[cfg(test)]
mod tests;

pub use envelope::{Envelope, Pattern};
use fragments::Partial;
pub use outbox::{Access, Outbox, SendMode};
use queue::{Keyed, Queue};

/// The eager bytes that a receiver may have to hold for one sender.
const CREDIT: usize = 1 << 20;
/// The least credit that is returned with a message.
const RIDING_CREDIT: usize = CREDIT / 16;
/// What a held message costs beyond its bytes.
const OVERHEAD: usize = 128;

const CANCELLED: Status = Status { source: 0, tag: 0, bytes: 0, cancelled: true };

#[derive(Clone, Copy, Debug)]
struct Arrival {
    peer: PeerId,
    envelope: Envelope,
    len: usize,
}

impl Arrival {
    /// That of a record which is a whole message.
    #[inline(always)]
    fn whole(peer: PeerId, head: ToMatcher, bytes: &[u8]) -> Option<Self> {
        let ToMatcher::Eager { context, source, tag } = head else { return None };
        Some(Self { peer, envelope: Envelope { context, source, tag }, len: bytes.len() })
    }

    #[inline(always)]
    fn suits(&self, pattern: Pattern, sink: HostBlock) -> bool {
        pattern.matches(&self.envelope) && self.len <= sink.len()
    }

    #[inline(always)]
    fn status(&self) -> Status {
        let Envelope { source, tag, .. } = self.envelope;
        Status { source, tag, bytes: self.len, cancelled: false }
    }

    /// How its receive ends, which has `room` for so many bytes.
    #[inline(always)]
    fn outcome(&self, room: usize) -> Result<Status> {
        if self.len <= room { Ok(self.status()) } else { Err(self.truncation(room)) }
    }

    #[cold]
    fn truncation(&self, room: usize) -> crate::Error {
        let Status { source, tag, bytes, .. } = self.status();
        error!(
            Truncate,
            "the message from rank {source} with tag {tag} has {bytes} bytes, but the receive describes only {room}"
        )
    }
}

#[derive(Debug)]
enum Body {
    Here(SmallVec<[u8; 32]>),
    /// It is still with its sender, under this name.
    Offered(SendId, Source),
}

/// A message that has arrived, and that no pattern can match any more.
#[derive(Debug)]
pub struct Claimed {
    arrival: Arrival,
    body: Body,
}

impl Claimed {
    /// Who sent it, and how long it is.
    pub fn status(&self) -> Status {
        self.arrival.status()
    }

    fn offer(&self) -> Option<Key> {
        let Body::Offered(SendId(send), _) = self.body else { return None };
        Some(Key::Offer(self.arrival.peer, send))
    }
}

/// Where an offer lies, as far as its sender has said.
#[derive(Debug)]
pub enum Source {
    Unknown,
    /// In one block, at this address of a neighbour.
    Address(usize),
    Readable(Arc<Readable>),
}

/// Where RDMA finds an offer: its place under the sender's keys.
#[derive(Debug)]
pub struct Readable {
    pub place: HeldPlace,
    pub keys: Box<[u8]>,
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
    pub source: Source,
    pub completion: Completion,
}

struct Receive {
    pattern: Pattern,
    sink: Sink,
    request: Request,
}

/// The buffer of a receive, which is small enough to be moved about.
enum Sink {
    Block(HostBlock),
    Other(Box<HeldBuffer>),
}

impl Sink {
    #[inline(always)]
    fn new(buffer: ValidBuffer<'_>) -> Self {
        buffer.as_host_block().map_or_else(|| Self::Other(Box::new(buffer.hold())), Self::Block)
    }

    #[inline(always)]
    fn get(&self) -> ValidBuffer<'_> {
        match self {
            Self::Block(block) => (*block).into(),
            Self::Other(buffer) => buffer.get(),
        }
    }
}

/// What is looked for: a match, or else what is being cancelled.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key {
    Pattern(Pattern),
    Request(usize),
    Offer(PeerId, u32),
}

impl Keyed<2> for Receive {
    type Key = Key;

    fn keys(&self) -> [Option<Key>; 2] {
        [Key::Pattern(self.pattern), Key::Request(self.request.id())].map(Some)
    }
}

impl Keyed<5> for Claimed {
    type Key = Key;

    fn keys(&self) -> [Option<Key>; 5] {
        let [a, b, c, d] = self.arrival.envelope.patterns().map(|it| Some(Key::Pattern(it)));
        [a, b, c, d, self.offer()]
    }
}

#[derive(Default)]
struct Sender {
    /// The eager bytes that it has not been told are gone.
    owed: usize,
    partial: Option<Partial>,
}

#[derive(Default)]
pub struct Matcher {
    posted: Queue<Receive, 2>,
    unexpected: Queue<Claimed, 5>,
    senders: PerPeer<Sender>,
    requests: Spares,
}

impl Matcher {
    /// Starts to receive the first message that matches `pattern`, of which none can be [claimed](Self::claim).
    pub fn post(&mut self, pattern: Pattern, sink: ValidBuffer<'_>) -> Request {
        let request = self.requests.pending();
        self.posted.push(Receive { pattern, sink: Sink::new(sink), request: request.clone() });
        request
    }

    /// Posts a receive if no message at all is waiting, which is the quickest to tell.
    #[inline(always)]
    pub fn try_post(&mut self, pattern: Pattern, sink: HostBlock) -> Option<Request> {
        if !self.unexpected.is_empty() {
            return None;
        }
        let request = self.requests.pending();
        self.posted.push_with(
            #[inline(always)]
            || Receive { pattern, sink: Sink::Block(sink), request: request.clone() },
        );
        Some(request)
    }

    pub fn receive_claimed(
        &mut self,
        Claimed { arrival, body }: Claimed,
        sink: ValidBuffer<'_>,
        links: &mut Links,
    ) -> (Request, Delivery) {
        let request = self.requests.pending();
        let delivery = match &body {
            Body::Here(bytes) if takes_at_once(sink, arrival.len) => {
                sink.write(0, bytes);
                self.finish(arrival, request.clone(), links);
                Delivery::Done
            }
            _ => self.deliver(Claimed { arrival, body }, sink, request.clone(), links),
        };
        (request, delivery)
    }

    /// Whether a receive waits for its message.
    #[inline(always)]
    pub fn has_receives(&self) -> bool {
        !self.posted.is_empty()
    }

    /// Whether it has neither receives nor messages.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.posted.is_empty() && self.unexpected.is_empty()
    }

    /// While it [is empty](Self::is_empty), takes a record if that is a whole message which matches `pattern` and
    /// fits `sink`.
    #[inline(always)]
    pub fn receive_at_once(
        &mut self,
        (peer, head, bytes): (PeerId, ToMatcher, &[u8]),
        pattern: Pattern,
        sink: HostBlock,
        links: &mut Links,
    ) -> Option<Status> {
        let arrival = Arrival::whole(peer, head, bytes).filter(|it| it.suits(pattern, sink))?;
        sink.slice(0..bytes.len()).write(bytes);
        self.return_credit(arrival, links);
        Some(arrival.status())
    }

    /// Describes the first message that has arrived and matches `pattern`.
    pub fn probe(&mut self, pattern: Pattern) -> Option<Status> {
        let matches = |message: &Claimed| pattern.matches(&message.arrival.envelope);
        self.unexpected.peek(|| [Key::Pattern(pattern)], matches).map(Claimed::status)
    }

    /// Takes the message that [`probe`](Self::probe) would describe.
    pub fn claim(&mut self, pattern: Pattern) -> Option<Claimed> {
        let matches = |message: &Claimed| pattern.matches(&message.arrival.envelope);
        self.unexpected.take(|| [Key::Pattern(pattern)], matches)
    }

    /// Cancels a receive, unless it has been matched.
    pub fn cancel(&mut self, request: &Request) {
        let id = request.id();
        if self.posted.take(|| [Key::Request(id)], |it| it.request.id() == id).is_some() {
            request.complete(Ok(CANCELLED));
        }
    }

    /// Delivers a whole message to the oldest receive, if that matches and is a block with room. Returns whether
    /// it did.
    #[inline(always)]
    pub fn try_deliver(
        &mut self,
        peer: PeerId,
        head: ToMatcher,
        bytes: &[u8],
        links: &mut Links,
    ) -> bool {
        let Some(arrival) = Arrival::whole(peer, head, bytes) else { return false };
        let block = match self.posted.front() {
            Some(&Receive { pattern, sink: Sink::Block(block), .. })
                if arrival.suits(pattern, block) =>
            {
                block
            }
            _ => return false,
        };
        block.slice(0..bytes.len()).write(bytes);
        if let Some(Receive { request, sink, .. }) = self.posted.pop_front() {
            // A block has nothing to drop.
            std::mem::forget(sink);
            self.finish(arrival, request, links);
        }
        true
    }

    fn arrive_whole(&mut self, arrival: Arrival, bytes: &[u8], links: &mut Links) -> Delivery {
        let receive = self.take_receive(arrival.envelope);
        match receive {
            Some(Receive { sink, request, .. }) if takes_at_once(sink.get(), arrival.len) => {
                sink.get().write(0, bytes);
                self.finish(arrival, request, links);
                Delivery::Done
            }
            _ => {
                let body = Body::Here(SmallVec::from_slice(bytes));
                self.arrive(Claimed { arrival, body }, receive, links)
            }
        }
    }

    #[inline(never)]
    pub fn handle(
        &mut self,
        peer: PeerId,
        head: ToMatcher,
        payload: &[u8],
        layouts: &LayoutCache,
        links: &mut Links,
    ) -> Result<Delivery, Malformed> {
        let (envelope, len, body) = match head {
            ToMatcher::Eager { context, source, tag } => {
                let (envelope, len) = (Envelope { context, source, tag }, payload.len());
                return Ok(self.arrive_whole(Arrival { peer, envelope, len }, payload, links));
            }
            ToMatcher::Begin { context, source, tag, len } => {
                let envelope = Envelope { context, source, tag };
                self.begin(Arrival { peer, envelope, len: len as usize }, payload.len())?;
                return self.take_fragment(peer, payload, links);
            }
            ToMatcher::Continue {} => return self.take_fragment(peer, payload, links),
            ToMatcher::Offer { context, source, tag, send, len, address } => {
                let place = if address == 0 { Source::Unknown } else { Source::Address(address) };
                (Envelope { context, source, tag }, len, Body::Offered(send, place))
            }
            ToMatcher::ReadableOffer { context, source, tag, send, offset, count, layout } => {
                let place = Place { offset, count, layout: layouts.get(peer, layout)? };
                let len = count.checked_mul(place.layout.size());
                let len = len.filter(|_| place.span().is_some_and(|span| span.start >= 0));
                let readable = Arc::new(Readable { place: place.hold(), keys: payload.into() });
                let len = len.ok_or(Malformed("no such place"))?;
                (
                    Envelope { context, source, tag },
                    len,
                    Body::Offered(send, Source::Readable(readable)),
                )
            }
            ToMatcher::Withdraw { send } => {
                let key = Key::Offer(peer, send.0);
                if self.unexpected.take(|| [key], |it| it.offer() == Some(key)).is_some() {
                    links.send_now(peer, ToOutbox::Withdrawn { send });
                }
                return Ok(Delivery::Done);
            }
        };
        let receive = self.take_receive(envelope);
        Ok(self.arrive(Claimed { arrival: Arrival { peer, envelope, len }, body }, receive, links))
    }

    fn take_receive(&mut self, envelope: Envelope) -> Option<Receive> {
        let keys = || envelope.patterns().map(Key::Pattern);
        self.posted.take(keys, |receive| receive.pattern.matches(&envelope))
    }

    /// Gives `message` to the `receive` that has matched it, or else keeps it.
    #[inline(never)]
    fn arrive(
        &mut self,
        message: Claimed,
        receive: Option<Receive>,
        links: &mut Links,
    ) -> Delivery {
        match receive {
            Some(Receive { sink, request, .. }) => {
                self.deliver(message, sink.get(), request, links)
            }
            None => {
                self.unexpected.push(message);
                Delivery::Done
            }
        }
    }

    /// All of an eager message is in the buffer of `request`.
    #[inline(always)]
    fn finish(&mut self, arrival: Arrival, request: Request, links: &mut Links) {
        self.requests.complete(request, arrival.status());
        self.return_credit(arrival, links);
    }

    fn deliver(
        &mut self,
        Claimed { arrival, body }: Claimed,
        sink: ValidBuffer<'_>,
        request: Request,
        links: &mut Links,
    ) -> Delivery {
        let (room, sink) = (sink.len(), sink.hold());
        let (peer, len, outcome) = (arrival.peer, arrival.len.min(room), arrival.outcome(room));
        let bytes = match body {
            Body::Here(bytes) => bytes,
            Body::Offered(send, source) => {
                let completion = Completion { request, outcome };
                let fetch = Fetch { peer, send, len, sink, source, completion };
                return Delivery::Fetch(Box::new(fetch));
            }
        };
        self.return_credit(arrival, links);
        let is_slow = sink.get().needs_driver();
        let write = move || {
            sink.get().write(0, &bytes[..len]);
            request.complete(outcome);
            Outcome::Nothing
        };
        if is_slow {
            return Delivery::Slow(Slow::new(write));
        }
        write();
        Delivery::Done
    }

    #[inline(always)]
    fn return_credit(&mut self, Arrival { peer, len, .. }: Arrival, links: &mut Links) {
        let owed = &mut self.senders.entry(peer).owed;
        *owed += len + OVERHEAD;
        if *owed >= CREDIT / 4 {
            send_credit(peer, owed, links);
        }
    }

    /// A message to `peer` is about to be written. Over the rails it takes the credit along, which would
    /// otherwise soon cost a frame of its own.
    #[inline(always)]
    pub fn add_credit(&mut self, peer: PeerId, links: &mut Links) {
        if links[peer].channel().is_some()
            && let Some(Sender { owed: owed @ RIDING_CREDIT.., .. }) = self.senders.get_mut(peer)
        {
            send_credit(peer, owed, links);
        }
    }
}

#[inline(never)]
fn send_credit(peer: PeerId, owed: &mut usize, links: &mut Links) {
    links.send(peer, ToOutbox::Credit { bytes: std::mem::take(owed) as u32 }, false);
}

/// Whether `len` bytes can be written to `sink` under the engine's lock, and all of them.
#[inline(always)]
fn takes_at_once(sink: ValidBuffer<'_>, len: usize) -> bool {
    len <= sink.len() && !sink.needs_driver()
}
