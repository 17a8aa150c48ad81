//! Applies the operations of origins to this rank's part of one window.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use farside_datatype::Layout;
use farside_fabric::shm::Mailbox;
use rustc_hash::FxHashSet;

use super::lock_queue::LockQueue;
use crate::link::{Links, PeerId};
use crate::part::{AttachedBlocks, Blocks, Control, Part, Place, Regions};
use crate::protocol::{Descriptor, Handled, Outcome, Slow, check_reply, reply};
use crate::storage::Need;
use crate::wire::{Malformed, OFFSET, OpId, ToOrigin, ToServer};

const REFUSED: Malformed = Malformed("blocks that do not fit their window");

/// Hands bytes of a part, which are in bounds, to what moves its pages.
pub type Declare = Arc<dyn Fn(Range<usize>, Need) + Send + Sync>;

/// This rank's side of a window.
pub struct Exposure {
    pub part: Part,
    pub is_dynamic: bool,
    pub descriptor: Descriptor,
    /// The window's ranks on this host, in order. The first is the host's leader.
    pub neighbours: Arc<[Neighbour]>,
    /// The job ranks of that leader, and of the rank through which it reaches the parent host.
    pub leader: u32,
    pub parent: Option<u32>,
    pub declare: Option<Declare>,
}

/// One of a window's ranks on this host, which may hold its locks or wait for them.
pub struct Neighbour {
    pub control: Control,
    pub mailbox: Arc<Mailbox>,
}

pub struct ServedPart {
    pub exposure: Exposure,
    /// What is attached, if the window is dynamic.
    pub regions: Option<Regions>,
    pub locks: LockQueue,
    /// The origins whose last access was out of bounds.
    refused: FxHashSet<PeerId>,
}

impl ServedPart {
    pub fn new(exposure: Exposure) -> Self {
        let locks = LockQueue::new(*exposure.part.control(), exposure.neighbours[0].control);
        Self {
            regions: exposure.is_dynamic.then(Regions::default),
            exposure,
            locks,
            refused: FxHashSet::default(),
        }
    }

    /// Applies a record of one of the kinds that wait behind a lock request.
    #[inline(always)]
    pub fn apply(
        &mut self,
        peer: PeerId,
        head: ToServer,
        payload: &[u8],
        layout: &Layout,
        links: &mut Links,
    ) -> Handled {
        match head {
            ToServer::Blocks { verb, len, reply, offset, window } => {
                return self.apply_blocks(
                    (peer, window),
                    Blocks { verb, len: len as usize, offset },
                    reply,
                    payload,
                    links,
                );
            }
            ToServer::Piece { .. } => return self.apply_piece(peer, head, payload, layout, links),
            ToServer::Notify { follows_data: true, .. } if self.refused.contains(&peer) => {}
            ToServer::Notify { counter, .. } => {
                let counters = self.exposure.part.control().counters();
                counters
                    .get(counter as usize)
                    .ok_or(Malformed("no such counter"))?
                    .fetch_add(1, Release);
            }
            ToServer::Sync { window, mark } => {
                links.send(peer, ToOrigin::Synced { window, mark }, false)
            }
            ToServer::Unlock { .. } => self.locks.release(peer)?,
            _ => unreachable!("the server handles the other kinds"),
        }
        Ok(None)
    }

    #[inline(always)]
    fn apply_blocks(
        &mut self,
        (peer, window): (PeerId, u64),
        blocks: Blocks,
        op: Option<OpId>,
        payload: &[u8],
        links: &mut Links,
    ) -> Handled {
        let (Blocks { verb, len, .. }, part) = (blocks, &self.exposure.part);
        let further = payload
            .len()
            .checked_sub(verb.bytes_sent(len))
            .filter(|_| op.is_some() == verb.fetches());
        let fetched = match further.ok_or(REFUSED)? {
            0 => verb.bytes_fetched(len),
            further => (1 + further / (OFFSET + verb.bytes_sent(len))) * verb.bytes_fetched(len),
        };
        check_reply(links, peer, fetched)?;
        if self.regions.is_some() {
            return self.apply_attached((peer, window), blocks, (op, fetched), payload, links);
        }
        if part.needs_driver() {
            let (part, payload) = (*part, payload.to_vec());
            let apply = move || {
                Outcome::replying(op, fetched, |bytes| _ = blocks.apply(&part, &payload, bytes))
            };
            return Ok(Some(Slow::new(apply)));
        }
        let mut fitted = false;
        match op {
            None => fitted = blocks.apply(part, payload, &mut []),
            Some(op) => {
                reply(links, peer, op, fetched, |bytes| fitted = blocks.apply(part, payload, bytes))
            }
        }
        fitted.then_some(None).ok_or(REFUSED)
    }

    /// Applies blocks to a dynamic window. Each is an operation, so a fault in one spares the others.
    #[inline(never)]
    fn apply_attached(
        &mut self,
        (peer, window): (PeerId, u64),
        blocks: Blocks,
        (op, fetched): (Option<OpId>, usize),
        payload: &[u8],
        links: &mut Links,
    ) -> Handled {
        let (part, regions) = (&self.exposure.part, self.regions.as_mut().ok_or(REFUSED)?);
        let apply = |links: &mut Links, attached: AttachedBlocks<'_>, fetched| {
            let mut fitted = false;
            match op {
                None => fitted = attached.apply(&mut []),
                Some(op) => reply(links, peer, op, fetched, |bytes| fitted = attached.apply(bytes)),
            }
            fitted.then_some(None).ok_or(REFUSED)
        };
        if let Some(attached) = part.attached_blocks(regions, blocks, payload) {
            if !regions.residence().needs_driver() {
                return apply(links, attached, fetched);
            }
            let (attached, user) = (attached.into_owned(), regions.keep_attached());
            return Ok(Some(Slow::new(move || {
                let _user = user;
                Outcome::replying(op, fetched, |bytes| _ = attached.apply(bytes))
            })));
        }
        // Replies and faults must leave in order, so after a mistake even a device is served here.
        let Blocks { verb, len, .. } = blocks;
        for (start, sent) in blocks.each(payload) {
            if let Some(one) =
                part.attached_blocks(regions, Blocks { offset: start, ..blocks }, sent)
            {
                apply(links, one, verb.bytes_fetched(len))?;
            } else {
                let (end, len) = (start.saturating_add_unsigned(len), len as u32);
                links.send(
                    peer,
                    ToOrigin::Fault { window, verb, start, end, reply: op, len },
                    false,
                );
            }
        }
        Ok(None)
    }

    #[inline(never)]
    fn apply_piece(
        &mut self,
        peer: PeerId,
        head: ToServer,
        sent: &[u8],
        layout: &Layout,
        links: &mut Links,
    ) -> Handled {
        let ToServer::Piece { verb, len, reply: op, window, offset, count, position, .. } = head
        else {
            unreachable!()
        };
        let (place, range) =
            (Place { offset, count, layout }, position..position.saturating_add(len as usize));
        let Some(site) = self.exposure.part.site(place, self.regions.as_ref()) else {
            self.refused.insert(peer);
            // A write is refused once, and a fetch for each piece that it awaits.
            if op.is_some() || position == 0 {
                let Range { start, end } = place.span().unwrap_or(isize::MIN..isize::MAX);
                links.send(
                    peer,
                    ToOrigin::Fault { window, verb, start, end, reply: op, len },
                    false,
                );
            }
            return Ok(None);
        };
        if !self.refused.is_empty() {
            self.refused.remove(&peer);
        }
        let fetched = verb.bytes_fetched(range.len());
        if !site.admits(verb, &range)
            || sent.len() != verb.bytes_sent(range.len())
            || op.is_some() != verb.fetches()
        {
            return Err(Malformed("a piece that does not fit its layout"));
        }
        check_reply(links, peer, fetched)?;
        if site.memory().needs_driver() {
            let (sent, attached) =
                (sent.to_vec(), self.regions.as_mut().map(Regions::keep_attached));
            return Ok(Some(Slow::new(site.later(move |site| {
                let _attached = attached;
                Outcome::replying(op, fetched, |bytes| site.apply_packed(verb, range, &sent, bytes))
            }))));
        }
        match op {
            None => site.apply_packed(verb, range, sent, &mut []),
            Some(op) => {
                reply(links, peer, op, fetched, |bytes| site.apply_packed(verb, range, sent, bytes))
            }
        }
        Ok(None)
    }
}
