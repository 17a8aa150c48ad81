//! The sender's side of messages. Sending never waits.
//!
//! A short message travels at once, within a credit that bounds what its receiver must hold. Any other
//! is offered, and stays here until the receiver has fetched it.

use std::any::Any;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::{CANCELLED, CREDIT, Envelope, OVERHEAD};
use crate::link::{Haste, Link, Links, PeerId, PerPeer};
use crate::memory::{HeldBuffer, HostBlock, ValidBuffer};
use crate::part::Place;
use crate::plan::{ALWAYS_EAGER, EAGER_ON_HOST, UNBATCHED_SENDS, eager_over_rails};
use crate::protocol::{Handled, LayoutCache, Outcome, Request, Slow, Status, check_reply, reply};
use crate::wire::{MAX_HEAD, Malformed, OpId, SendId, ToMatcher, ToOutbox};

/// When a send is complete, and when it leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendMode {
    /// When its buffer is free.
    Standard,
    /// The same, but its caller goes on to start more. In a burst to one peer, it waits in the batch for
    /// the next wait, test or tick.
    Nonblocking,
    /// When, besides, a receive has taken it.
    Synchronous,
}

/// How the receiver of an offer may fetch it, besides by messages.
pub enum Access<'a> {
    None,
    /// By the kernel's copy from this block, which is all of it.
    Block(HostBlock),
    /// By RDMA: its base lies at `offset` under `keys`, for as long as `keeper` lives. Its layout
    /// [fits](crate::protocol::fits_cache).
    Registered {
        keys: &'a [u8],
        offset: isize,
        keeper: Arc<dyn Any + Send + Sync>,
    },
}

struct Offer {
    peer: PeerId,
    source: HeldBuffer,
    position: usize,
    request: Request,
    _keeper: Option<Arc<dyn Any + Send + Sync>>,
}

#[derive(Default)]
struct Receiver {
    /// The eager bytes that it may be holding.
    spent: usize,
    /// Whether it had no room for the last message that has asked, and has returned no credit since.
    is_behind: bool,
    /// The nonblocking sends to it in the burst with this number.
    sends: u64,
    burst: u64,
}

impl Receiver {
    #[inline(always)]
    fn may_hold(&self, len: usize, mode: SendMode) -> bool {
        mode != SendMode::Synchronous && self.spent + len + OVERHEAD <= CREDIT
    }

    /// Counts an eager message during `burst`, and returns whether it may wait for others.
    #[inline(always)]
    fn take(&mut self, len: usize, mode: SendMode, burst: u64) -> bool {
        self.spent += len + OVERHEAD;
        if mode != SendMode::Nonblocking {
            return false;
        }
        self.sends =
            if std::mem::replace(&mut self.burst, burst) == burst { self.sends + 1 } else { 1 };
        self.sends > UNBATCHED_SENDS
    }
}

#[derive(Default)]
pub struct Outbox {
    receivers: PerPeer<Receiver>,
    burst: u64,
    offers: Slab<Offer>,
    /// By the [id](Request::id) of their requests.
    offer_ids: FxHashMap<usize, SendId>,
}

impl Outbox {
    /// This rank has made progress, which sends every batch.
    #[inline(always)]
    pub fn end_burst(&mut self) {
        self.burst += 1;
    }

    /// Whether a message of `len` bytes would travel at once now.
    pub fn is_eager(&mut self, peer: PeerId, len: usize, mode: SendMode, links: &Links) -> bool {
        let link = &links[peer];
        self.receivers.entry(peer).may_hold(len, mode)
            && len <= longest_eager(link, len)
            && (len <= ALWAYS_EAGER || link.takes_at_once(len))
    }

    /// Whether it would cost less once the receiver has caught up.
    pub fn lacks_room(&mut self, peer: PeerId, len: usize, mode: SendMode, links: &Links) -> bool {
        let link = &links[peer];
        !(self.receivers.entry(peer).may_hold(len, mode) && link.takes_at_once(len))
            && mode != SendMode::Synchronous
            && len <= longest_eager(link, len)
    }

    /// Whether a wait for room has been in vain.
    pub fn is_behind(&mut self, peer: PeerId) -> &mut bool {
        &mut self.receivers.entry(peer).is_behind
    }

    /// Sends a message that [is eager](Self::is_eager). `data` is on the host.
    pub fn send(
        &mut self,
        peer: PeerId,
        envelope: Envelope,
        data: ValidBuffer<'_>,
        mode: SendMode,
        links: &mut Links,
    ) {
        let (receiver, len) = (self.receivers.entry(peer), data.len());
        if len <= links[peer].longest_whole() {
            let waits = receiver.take(len, mode, self.burst);
            return send_whole(peer, envelope, (len, waits), links, |to| data.read(0, to));
        }
        receiver.take(len, mode, self.burst);
        let Envelope { context, source, tag } = envelope;
        send_fragments(
            peer,
            ToMatcher::Begin { context, source, tag, len: len as u32 },
            data,
            links,
        );
    }

    /// Whether a message of `len` bytes is eager on any link, and one record on this one.
    #[inline(always)]
    pub fn is_short(&self, peer: PeerId, len: usize, mode: SendMode, links: &Links) -> bool {
        let link = &links[peer];
        len <= ALWAYS_EAGER
            && len <= link.longest_whole()
            && link.takes_at_once(len)
            && self.receivers.get(peer).is_some_and(|it| it.may_hold(len, mode))
    }

    /// Sends a `block` that [is short](Self::is_short).
    #[inline(always)]
    pub fn send_short(
        &mut self,
        peer: PeerId,
        envelope: Envelope,
        block: HostBlock,
        mode: SendMode,
        links: &mut Links,
    ) {
        let waits = self.receivers.entry(peer).take(block.len(), mode, self.burst);
        send_whole(
            peer,
            envelope,
            (block.len(), waits),
            links,
            #[inline(always)]
            |to| block.read(to),
        );
    }

    /// Offers `data`. The request is complete once the receiver has taken it.
    pub fn offer(
        &mut self,
        peer: PeerId,
        Envelope { context, source, tag }: Envelope,
        data: ValidBuffer<'_>,
        access: Access<'_>,
        layouts: &mut LayoutCache,
        links: &mut Links,
    ) -> Request {
        let (send, request) = (SendId(self.offers.vacant_key() as u32), Request::pending());
        let keeper = match access {
            Access::Registered { keys, offset, keeper }
                if MAX_HEAD + keys.len() <= links[peer].capacity() =>
            {
                let place = Place { offset, count: data.count(), layout: data.raw().layout };
                let (offset, count, layout) = layouts.name(peer, place, links);
                let head =
                    ToMatcher::ReadableOffer { context, source, tag, send, offset, count, layout };
                links.write(peer, head, keys.len(), true, |to| to.copy_from_slice(keys));
                links.seal(peer, false);
                Some(keeper)
            }
            _ => {
                let address =
                    if let Access::Block(block) = access { block.addresses().start } else { 0 };
                links.send_now(
                    peer,
                    ToMatcher::Offer { context, source, tag, send, len: data.len(), address },
                );
                None
            }
        };
        self.offer_ids.insert(request.id(), send);
        self.offers.insert(Offer {
            peer,
            source: data.hold(),
            position: 0,
            request: request.clone(),
            _keeper: keeper,
        });
        request
    }

    /// Starts to cancel the offer that has `request`. Returns whether there is one.
    pub fn cancel(&mut self, request: &Request, links: &mut Links) -> bool {
        let Some(&send) = self.offer_ids.get(&request.id()) else { return false };
        links.send_now(self.offers[send.0 as usize].peer, ToMatcher::Withdraw { send });
        true
    }

    pub fn handle(&mut self, peer: PeerId, head: ToOutbox, links: &mut Links) -> Handled {
        match head {
            ToOutbox::Pull { send, reply, len } => {
                return self.serve_pull(peer, send, reply, len as usize, links);
            }
            ToOutbox::Taken { send } => self.end_offer(peer, send, Status::default())?,
            ToOutbox::Withdrawn { send } => self.end_offer(peer, send, CANCELLED)?,
            ToOutbox::Credit { bytes } => {
                let Receiver { spent, is_behind, .. } = self.receivers.entry(peer);
                (*spent, *is_behind) = (spent.saturating_sub(bytes as usize), false);
            }
        }
        Ok(None)
    }

    /// The `len` bytes from `start` of an offer that is one block.
    pub fn part_of_offer(
        &mut self,
        peer: PeerId,
        send: SendId,
        start: usize,
        len: usize,
    ) -> Result<HostBlock, Malformed> {
        let block = self.offer_to(peer, send)?.source.get().as_host_block();
        let block = block.filter(|it| it.len().checked_sub(start).is_some_and(|rest| len <= rest));
        Ok(block.ok_or(Malformed("a push beyond the message"))?.slice(start..start + len))
    }

    fn offer_to(&mut self, peer: PeerId, SendId(key): SendId) -> Result<&mut Offer, Malformed> {
        self.offers
            .get_mut(key as usize)
            .filter(|offer| offer.peer == peer)
            .ok_or(Malformed("no such send"))
    }

    fn end_offer(&mut self, peer: PeerId, send: SendId, status: Status) -> Result<(), Malformed> {
        self.offer_to(peer, send)?;
        let Offer { request, .. } = self.offers.remove(send.0 as usize);
        self.offer_ids.remove(&request.id());
        request.complete(Ok(status));
        Ok(())
    }

    fn serve_pull(
        &mut self,
        peer: PeerId,
        send: SendId,
        op: OpId,
        len: usize,
        links: &mut Links,
    ) -> Handled {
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
            return Ok(Some(Slow::new(read)));
        }
        reply(links, peer, op, len, |bytes| source.get().read(start, bytes));
        Ok(None)
    }
}

/// The most bytes that may travel at once, if a message has about `len`.
fn longest_eager(link: &Link, len: usize) -> usize {
    match link.channel() {
        Some(channel) => eager_over_rails(
            channel.costs(),
            link.chunk(len).max(ALWAYS_EAGER).min(link.longest_whole()),
        ),
        None => EAGER_ON_HOST,
    }
}

/// Sends a message of `len` bytes, which `fill` writes. If it `waits`, it does so only where another could join it.
#[inline(always)]
fn send_whole(
    peer: PeerId,
    Envelope { context, source, tag }: Envelope,
    (len, waits): (usize, bool),
    links: &mut Links,
    fill: impl FnOnce(&mut [u8]),
) {
    let head = ToMatcher::Eager { context, source, tag };
    if waits && 2 * (MAX_HEAD + len) <= links[peer].burst_limit() {
        links.write_in_burst(peer, head, len, fill);
    } else {
        links.write_now(peer, head, len, Haste::None, fill);
    }
}

/// Sends `data` in several frames, so that its receiver copies one out while the next is copied in.
#[inline(never)]
fn send_fragments(peer: PeerId, begin: ToMatcher, data: ValidBuffer<'_>, links: &mut Links) {
    let (len, link) = (data.len(), &links[peer]);
    let longest = link.chunk(len).min(link.capacity() - MAX_HEAD);
    let fragment = len.div_ceil(len.div_ceil(longest)).next_multiple_of(64).min(longest);
    for start in (0..len).step_by(fragment) {
        let head = if start == 0 { begin } else { ToMatcher::Continue {} };
        links.write_now(peer, head, fragment.min(len - start), Haste::None, |to| {
            data.read(start, to)
        });
    }
}
