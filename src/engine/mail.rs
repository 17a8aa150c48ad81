//! Tagged point-to-point messages.
//!
//! A short message travels whole, within a credit that bounds what the receiver must hold. Any
//! other is offered, and the receiver pulls it once it has a buffer. Sending never waits.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use farside_datatype::Buffer;
use slab::Slab;
use smallvec::SmallVec;

use super::core::PeerId;
use super::ops::{Extras, Job, Op, OpId, Sink};
use super::{Core, Request, Runtime, Status};
use crate::Result;
use crate::error::{ensure, error};
use crate::memory::{self, Held};
use crate::wire::{self, HEADER, Header, Kind, Malformed, Record};

/// A message of up to so many bytes, or of one chunk, is sent before its receive is known. A longer
/// one gains more by being pipelined or striped than its offer costs.
const EAGER: usize = 32 << 10;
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

/// A message that has arrived, and that no pattern can match any more.
#[derive(Debug)]
pub struct Claimed {
    peer: PeerId,
    envelope: Envelope,
    len: usize,
    body: Body<SmallVec<[u8; 32]>>,
}

#[derive(Debug)]
enum Body<B> {
    Here(B),
    /// With the sender's send of this number.
    Offered(i64),
}

impl Claimed {
    /// Who sent it, and how long it is.
    pub fn status(&self) -> Status {
        status(self.envelope, self.len)
    }
}

fn status(envelope: Envelope, bytes: usize) -> Status {
    Status { source: envelope.source, tag: envelope.tag, bytes, cancelled: false }
}

struct Receive {
    pattern: Pattern,
    sink: Held,
    request: Request,
}

struct Offer {
    peer: PeerId,
    source: Held,
    position: usize,
    request: Request,
}

#[derive(Default)]
pub struct Mail {
    posted: VecDeque<Receive>,
    unexpected: VecDeque<Claimed>,
    offers: Slab<Offer>,
}

/// The eager bytes that a peer may be holding, and those that it has not been told are gone.
#[derive(Default)]
pub struct Credits {
    spent: usize,
    owed: usize,
}

impl Runtime {
    /// Starts to send `data` to `rank` of the job.
    ///
    /// # Safety
    /// `data` stays valid and unchanged until the request is complete.
    pub unsafe fn send(
        &self,
        rank: u32,
        envelope: Envelope,
        data: Buffer<'_>,
        mode: SendMode,
    ) -> Result<Request> {
        ensure!(rank < self.size(), Rank, "the job has {} ranks, and no rank {rank}", self.size());
        let len = checked_len(data)?;
        let mut core = self.core();
        let peer = core.peer(rank)?;
        let header = |kind| Header {
            len: envelope.tag as u32,
            ..Header::new(kind, envelope.context, envelope.source)
        };
        let state = &mut core.peers[peer.0];
        let request = if mode == SendMode::Standard
            && len <= EAGER.max(state.link.chunk(len)).min(state.link.capacity() - HEADER)
            && state.credits.spent + len + OVERHEAD <= CREDIT
        {
            state.credits.spent += len + OVERHEAD;
            // SAFETY: the header and the data fill the record.
            unsafe {
                core.write(peer, HEADER + len, false, |record| {
                    record
                        .cast::<Header>()
                        .write_unaligned(Header { payload: len as u32, ..header(Kind::Eager) });
                    if len > 0 {
                        memory::gather(data, 0, record.add(HEADER), len);
                    }
                });
            }
            Request::completed(Status::default())
        } else {
            let request = Request::pending();
            let offer =
                Offer { peer, source: Held::new(data), position: 0, request: request.clone() };
            let number = core.mail.offers.insert(offer) as i64;
            core.send_record(
                peer,
                Header { offset: len as i64, ..header(Kind::Offer) },
                &number.to_ne_bytes(),
                true,
            );
            request
        };
        core.seal(peer, false);
        Ok(request)
    }

    /// Starts to receive the first message that matches `pattern`.
    ///
    /// # Safety
    /// `sink` stays valid, and is not used otherwise, until the request is complete.
    pub unsafe fn recv(&self, pattern: Pattern, sink: Buffer<'_>) -> Result<Request> {
        checked_len(sink)?;
        let (mut core, request) = (self.core(), Request::pending());
        match core.claim(pattern) {
            // SAFETY: as the caller promises.
            Some(message) => unsafe { core.deliver_claimed(&message, sink, &request) },
            None => core.mail.posted.push_back(Receive {
                pattern,
                sink: Held::new(sink),
                request: request.clone(),
            }),
        }
        Ok(request)
    }

    /// Describes the first message that has arrived and matches `pattern`. This makes no progress.
    pub fn probe(&self, pattern: Pattern) -> Option<Status> {
        let core = self.core();
        core.mail
            .unexpected
            .iter()
            .find(|message| pattern.matches(&message.envelope))
            .map(Claimed::status)
    }

    /// Takes the message that [`probe`](Self::probe) would describe.
    pub fn claim(&self, pattern: Pattern) -> Option<Claimed> {
        self.core().claim(pattern)
    }

    /// Starts to receive a claimed message.
    ///
    /// # Safety
    /// As for [`recv`](Self::recv).
    pub unsafe fn recv_claimed(&self, message: Claimed, sink: Buffer<'_>) -> Result<Request> {
        checked_len(sink)?;
        self.await_deferred_lock()?;
        let request = Request::pending();
        // SAFETY: as the caller promises.
        unsafe { self.core().deliver_claimed(&message, sink, &request) };
        Ok(request)
    }

    /// Cancels a receive or a send, unless it has been matched. Its status says whether it was.
    ///
    /// A send is complete once its receiver has answered, which needs no call there.
    pub fn cancel(&self, request: &Request) -> Result<()> {
        self.await_deferred_lock()?;
        let mut core = self.core();
        let index = core.mail.posted.iter().position(|receive| receive.request.is_same(request));
        if let Some(receive) = index.and_then(|index| core.mail.posted.remove(index)) {
            receive.request.complete(Ok(CANCELLED));
            self.node().inbox.wake_sleepers();
        } else if let Some((number, &Offer { peer, .. })) =
            core.mail.offers.iter().find(|(_, offer)| offer.request.is_same(request))
        {
            core.send_about_offer(peer, Kind::Withdraw, number as i64);
        }
        Ok(())
    }
}

fn checked_len(buffer: Buffer<'_>) -> Result<usize> {
    let Buffer { count, layout, .. } = buffer;
    ensure!(
        layout.span(count).is_some(),
        Count,
        "{count} copies of {layout} overflow 64-bit offsets"
    );
    Ok(buffer.len())
}

impl Core {
    fn claim(&mut self, pattern: Pattern) -> Option<Claimed> {
        let index =
            self.mail.unexpected.iter().position(|message| pattern.matches(&message.envelope))?;
        self.mail.unexpected.remove(index)
    }

    unsafe fn deliver_claimed(&mut self, message: &Claimed, sink: Buffer<'_>, request: &Request) {
        let body = match &message.body {
            Body::Here(bytes) => Body::Here(&**bytes),
            Body::Offered(send) => Body::Offered(*send),
        };
        // SAFETY: as the caller promises.
        unsafe { self.deliver(message.peer, message.status(), body, sink, request) };
    }

    /// # Safety
    /// `sink` is valid until `request` is complete.
    unsafe fn deliver(
        &mut self,
        peer: PeerId,
        status: Status,
        body: Body<&[u8]>,
        sink: Buffer<'_>,
        request: &Request,
    ) {
        let Status { source, tag, bytes, .. } = status;
        let len = bytes.min(sink.len());
        let outcome = if len == bytes {
            Ok(status)
        } else {
            Err(error!(
                Truncate,
                "the message from rank {source} with tag {tag} has {bytes} bytes, but the receive describes only {len}"
            ))
        };
        match body {
            Body::Here(data) => {
                if len > 0 {
                    // SAFETY: the sink has `len` bytes.
                    unsafe { memory::scatter(sink, 0, &data[..len]) };
                }
                request.complete(outcome);
                let owed = &mut self.peers[peer.0].credits.owed;
                *owed += bytes + OVERHEAD;
                if *owed >= CREDIT / 4 {
                    let len = std::mem::take(owed) as u32;
                    self.send_record(
                        peer,
                        Header { len, ..Header::new(Kind::Credit, 0, 0) },
                        &[],
                        false,
                    );
                }
            }
            Body::Offered(send) => {
                let (sink, extras) = (Sink::new(sink), Some(Extras::completing(request, outcome)));
                let op =
                    Op { peer, access: None, remaining: len + 1, sink, expected: 0..0, extras };
                let op = OpId(self.ops.insert(op) as u32);
                self.queue(peer, Job::Pull { op, send, len });
            }
        }
    }

    pub(super) fn take_mail(&mut self, peer: PeerId, record: &Record<'_>) -> Result<(), Malformed> {
        let Record { kind, header, mut payload, .. } = *record;
        let (len, body) = match kind {
            Kind::Eager => (payload.len(), Body::Here(payload)),
            Kind::Offer => {
                let len =
                    usize::try_from(header.offset).map_err(|_| Malformed("a negative length"))?;
                (len, Body::Offered(wire::take(&mut payload)?))
            }
            Kind::Credit => {
                let spent = &mut self.peers[peer.0].credits.spent;
                *spent = spent.saturating_sub(header.len as usize);
                return Ok(());
            }
            Kind::Withdraw => {
                self.drop_offer(peer, header.offset);
                return Ok(());
            }
            _ => return self.serve_offer(peer, record),
        };
        let envelope =
            Envelope { context: header.window, source: header.id, tag: header.len as i32 };
        let index = self.mail.posted.iter().position(|receive| receive.pattern.matches(&envelope));
        if let Some(Receive { sink, request, .. }) =
            index.and_then(|index| self.mail.posted.remove(index))
        {
            // SAFETY: a posted receive's sink is valid until its request is complete.
            unsafe { self.deliver(peer, status(envelope, len), body, sink.buffer(), &request) };
        } else {
            let body = match body {
                Body::Here(bytes) => Body::Here(SmallVec::from_slice(bytes)),
                Body::Offered(send) => Body::Offered(send),
            };
            self.mail.unexpected.push_back(Claimed { peer, envelope, len, body });
        }
        Ok(())
    }

    /// Forgets the peer's send `number` and tells it so, if nothing has matched that.
    fn drop_offer(&mut self, peer: PeerId, number: i64) {
        let index = self.mail.unexpected.iter().position(|message| {
            message.peer == peer && matches!(message.body, Body::Offered(send) if send == number)
        });
        if index.and_then(|index| self.mail.unexpected.remove(index)).is_some() {
            self.send_about_offer(peer, Kind::Withdrawn, number);
        }
    }

    fn send_about_offer(&mut self, peer: PeerId, kind: Kind, number: i64) {
        self.send_record(peer, Header { offset: number, ..Header::new(kind, 0, 0) }, &[], true);
        self.seal(peer, false);
    }

    fn serve_offer(&mut self, peer: PeerId, record: &Record<'_>) -> Result<(), Malformed> {
        let (number, len) = (record.header.offset as usize, record.header.len as usize);
        let offer = self.mail.offers.get_mut(number).filter(|offer| offer.peer == peer);
        let offer = offer.ok_or(Malformed("no such send"))?;
        if record.kind != Kind::Pull {
            let status = if record.kind == Kind::Taken { Status::default() } else { CANCELLED };
            self.mail.offers.remove(number).request.complete(Ok(status));
            return Ok(());
        }
        let (source, start) = (offer.source.clone(), offer.position);
        if len == 0 || start + len > source.buffer().len() {
            return Err(Malformed("a pull beyond the message"));
        }
        offer.position += len;
        // SAFETY: the source has these bytes, and is valid until the send is taken.
        unsafe {
            self.reply(peer, record.header.id, len, |to| {
                memory::gather(source.buffer(), start, to, len)
            })
        }
    }
}
