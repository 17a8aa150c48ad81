//! The layouts that a target holds for an origin.
//!
//! The origin alone decides what is in each slot. A definition travels in the same ordered link as
//! the records that use it, so it is never missing and needs no acknowledgement.

use farside_datatype::Layout;

use crate::link::{Links, PeerId, PerPeer};
use crate::part::Place;
use crate::wire::{Malformed, Slot, ToServer};

/// The encoded bytes that a target holds for one origin, and for its slice slot on top.
const BUDGET: usize = 1 << 20;
const SLOTS: u8 = 32;
/// The slot for one slice of a layout that is too large to hold.
const SLICE: Slot = Slot(SLOTS);
/// The packed bytes of a slice. Even in blocks of one byte, it fits the budget.
pub const MAX_SLICE: usize = 16 << 10;

/// Whether a target can hold all of `layout`.
#[inline]
pub fn fits_cache(layout: &Layout) -> bool {
    layout.is_gapless() || layout.encoded_len() <= BUDGET
}

struct Sent {
    id: u64,
    len: usize,
    slot: Slot,
}

#[derive(Default)]
struct Received {
    /// Each slot's layout and encoded length.
    slots: Vec<Option<(Layout, usize)>>,
    /// The start of a definition that is on its way.
    partial: Vec<u8>,
}

#[derive(Default)]
pub struct LayoutCache {
    /// What each peer holds for this rank, the least recently used first.
    sent: PerPeer<Vec<Sent>>,
    received: PerPeer<Received>,
    scratch: Vec<u8>,
}

impl LayoutCache {
    /// The offset, the count and the slot by which a record names `place`, whose layout [fits](fits_cache).
    #[inline]
    pub fn name(
        &mut self,
        peer: PeerId,
        place: Place<'_>,
        links: &mut Links,
    ) -> (isize, usize, Option<Slot>) {
        let Place { offset, count, layout } = place;
        match layout.as_block(count) {
            Some(first) => (offset + first, count * layout.size(), None),
            None => (offset, count, Some(self.slot_for(peer, layout, links))),
        }
    }

    /// The slot in which `peer` holds `layout`, which is sent if it does not. It [fits](fits_cache).
    pub fn slot_for(&mut self, peer: PeerId, layout: &Layout, links: &mut Links) -> Slot {
        let sent = self.sent.entry(peer);
        if let Some(index) = sent.iter().rposition(|entry| entry.id == layout.id()) {
            let slot = sent[index].slot;
            sent[index..].rotate_left(1);
            return slot;
        }
        let taken = sent.iter().fold(0_u32, |taken, entry| taken | 1 << entry.slot.0);
        let slot = if sent.len() == usize::from(SLOTS) {
            sent.remove(0).slot
        } else {
            Slot(taken.trailing_ones() as u8)
        };
        let len = layout.encoded_len();
        while sent.iter().map(|entry| entry.len).sum::<usize>() + len > BUDGET {
            links.send(peer, ToServer::Define { slot: sent.remove(0).slot, total: 0 }, false);
        }
        sent.push(Sent { id: layout.id(), len, slot });
        self.send(peer, slot, layout, links)
    }

    /// Sends a slice for the next record alone, and returns its slot.
    pub fn slot_for_slice(&mut self, peer: PeerId, slice: &Layout, links: &mut Links) -> Slot {
        self.send(peer, SLICE, slice, links)
    }

    fn send(&mut self, peer: PeerId, slot: Slot, layout: &Layout, links: &mut Links) -> Slot {
        layout.encode(&mut self.scratch);
        links.send_in_pieces(
            peer,
            ToServer::Define { slot, total: self.scratch.len() as u32 },
            &self.scratch,
        );
        self.scratch.clear();
        self.scratch.shrink_to(1 << 10);
        slot
    }

    /// The layout that `peer` has put in `slot`. Without a slot, that of bytes.
    #[inline]
    pub fn get(&self, peer: PeerId, slot: Option<Slot>) -> Result<&Layout, Malformed> {
        let Some(Slot(slot)) = slot else { return Ok(Layout::bytes()) };
        let held = self
            .received
            .get(peer)
            .and_then(|received| received.slots.get(usize::from(slot))?.as_ref());
        held.map(|(layout, _)| layout).ok_or(Malformed("no such layout"))
    }

    /// Takes the next `bytes` of a layout that has `total` in all.
    pub fn define(
        &mut self,
        peer: PeerId,
        slot: Slot,
        total: usize,
        bytes: &[u8],
    ) -> Result<(), Malformed> {
        let Received { slots, partial } = self.received.entry(peer);
        let (index, mut whole) = (usize::from(slot.0), std::mem::take(partial));
        if slot.0 > SLICE.0 || total > BUDGET || whole.len() + bytes.len() > total {
            return Err(Malformed("a layout that does not fit"));
        }
        slots.resize(slots.len().max(index + 1), None);
        slots[index] = None;
        whole.extend_from_slice(bytes);
        if whole.len() < total {
            *partial = whole;
        } else if total > 0 {
            if slots.iter().flatten().map(|(_, len)| len).sum::<usize>() + total > 2 * BUDGET {
                return Err(Malformed("layouts beyond the budget"));
            }
            slots[index] =
                Some((Layout::decode(&whole).map_err(|_| Malformed("a bad layout"))?, total));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
