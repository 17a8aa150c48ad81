//! What a caller remembers while it waits to issue an operation, so that no later one can starve it.
//!
//! Room is taken by whoever looks first, and another thread may always look first. So a wait also ends
//! once what was ahead of it has gone. Nothing can undo that, and each waiter then exceeds a limit by
//! one operation at most. The engine keeps nothing for a waiter, which may thus give up at any time.

use std::collections::VecDeque;

use crate::link::{Link, Links, PeerId};

/// A wait for room for one record.
#[derive(Clone, Copy, Default)]
pub struct RoomWait {
    /// The link's last frame when the record was first refused.
    mark: Option<u64>,
}

impl RoomWait {
    /// The record has been refused. Returns whether another has been written since its first refusal.
    pub fn is_overtaken(&mut self, link: &Link) -> bool {
        *self.mark.get_or_insert(link.mark()) < link.mark()
    }

    /// Whether a reply of `len` bytes may be asked for. Short fetches could keep the replies so near their
    /// limit that no long one ever fits below it.
    #[inline]
    pub fn may_await(&mut self, link: &Link, len: usize) -> bool {
        link.may_await(len) || (self.is_overtaken(link) && link.may_await(0))
    }

    /// Whether a record of `len` bytes may be written now.
    #[inline]
    pub fn pursue(&mut self, links: &mut Links, peer: PeerId, len: usize) -> bool {
        links.has_room(peer, len) || self.pursue_turn(links, peer)
    }

    fn pursue_turn(&mut self, links: &mut Links, peer: PeerId) -> bool {
        let (true, Some(mark)) = (self.is_overtaken(&links[peer]), self.mark) else { return false };
        links.ask_receipt(peer, mark);
        links[peer].has_applied(mark)
    }
}

/// What was ahead of one operation, for each thing that it has had to wait for.
#[derive(Default)]
pub struct Ticket {
    pub(super) room: RoomWait,
    /// The number of its target's atomic streams so far, and the generation of its target's operations.
    pub(super) atomic_streams: Option<u64>,
    pub(super) generation: Option<u64>,
    /// Its numbers in a queue of transfers, and among the injected puts.
    queued: Number,
    pub injected: Number,
}

/// A waiter's number: how many had entered something of limited size when it was first refused.
#[derive(Default)]
pub struct Number(Option<u64>);

impl Number {
    /// Whether fewer than `limit` are ahead of it, where `present` are inside and `gone` have left.
    #[inline]
    pub fn is_within(&mut self, limit: usize, present: usize, gone: u64) -> bool {
        present < limit || *self.0.get_or_insert(gone + present as u64) < gone + limit as u64
    }
}

/// Transfers to one peer that are not wholly issued, the oldest first.
pub struct TransferQueue<T> {
    items: VecDeque<T>,
    gone: u64,
}

impl<T> Default for TransferQueue<T> {
    fn default() -> Self {
        Self { items: VecDeque::new(), gone: 0 }
    }
}

impl<T> TransferQueue<T> {
    /// The transfers that may be ahead of a new operation.
    const LIMIT: usize = 256;

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    #[inline]
    pub fn admits(&self, ticket: &mut Ticket) -> bool {
        ticket.queued.is_within(Self::LIMIT, self.items.len(), self.gone)
    }

    #[inline]
    pub fn push_back(&mut self, item: T) {
        self.items.push_back(item);
    }

    #[inline]
    pub fn front_mut(&mut self) -> Option<&mut T> {
        self.items.front_mut()
    }

    #[inline]
    pub fn pop_front(&mut self) -> Option<T> {
        self.items.pop_front().inspect(|_| self.gone += 1)
    }
}
