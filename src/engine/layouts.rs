//! The layouts that a target holds for an origin.
//!
//! The origin alone decides what is in each slot. A definition travels in the same ordered link as
//! the records that use it, so it is never missing and needs no acknowledgement.

use farside_datatype::Layout;

use super::Core;
use super::core::PeerId;
use crate::wire::{FIRST_LAYOUT, HEADER, Header, Kind, Malformed, Record};

/// The encoded bytes that a target holds for one origin, and for its slice slot on top.
const BUDGET: usize = 1 << 20;
const SLOTS: usize = 32;
/// The slot for one slice of a layout that is too large to hold.
const SLICE: usize = SLOTS;
/// The packed bytes of a slice. Even in blocks of one byte, it fits the budget.
pub const MAX_SLICE: usize = 16 << 10;

/// Whether a target can hold all of `layout`.
#[inline]
pub fn fits_cache(layout: &Layout) -> bool {
    layout.encoded_len() <= BUDGET
}

#[derive(Clone, Copy)]
struct Entry {
    id: u64,
    len: usize,
    slot: usize,
}

/// At the origin: what the target holds, the least recently used first.
#[derive(Default)]
pub struct Defined {
    entries: Vec<Entry>,
    scratch: Vec<u8>,
}

/// At the target: each slot's layout and encoded length, and a definition that is on its way.
#[derive(Default)]
pub struct Known {
    slots: Vec<Option<(Layout, usize)>>,
    partial: Vec<u8>,
}

impl Known {
    pub fn get(&self, slot: u8) -> Option<&Layout> {
        let (layout, _) = self.slots.get(usize::from(slot.checked_sub(FIRST_LAYOUT)?))?.as_ref()?;
        Some(layout)
    }

    /// Handles a `Define`.
    pub fn define(&mut self, record: &Record<'_>) -> Result<(), Malformed> {
        let slot = usize::from(record.header.slot.wrapping_sub(FIRST_LAYOUT));
        let (len, mut bytes) = (record.header.len as usize, std::mem::take(&mut self.partial));
        if slot > SLICE || len > BUDGET || bytes.len() + record.payload.len() > len {
            return Err(Malformed("a layout that does not fit"));
        }
        self.slots.resize(self.slots.len().max(slot + 1), None);
        self.slots[slot] = None;
        let whole = if record.payload.len() == len {
            record.payload
        } else {
            bytes.extend_from_slice(record.payload);
            &bytes
        };
        if whole.len() < len {
            self.partial = bytes;
        } else if len > 0 {
            if self.slots.iter().flatten().map(|(_, len)| len).sum::<usize>() + len > 2 * BUDGET {
                return Err(Malformed("layouts beyond the budget"));
            }
            let layout = Layout::decode(whole).map_err(|_| Malformed("a bad layout"))?;
            self.slots[slot] = Some((layout, len));
        }
        Ok(())
    }
}

impl Core {
    /// The slot in which `peer` holds `layout`, which is sent if it does not.
    pub(super) fn define(&mut self, peer: PeerId, layout: &Layout) -> u8 {
        let entries = &mut self.peers[peer.0].defined.entries;
        if let Some(index) = entries.iter().rposition(|entry| entry.id == layout.id()) {
            let slot = entries[index].slot;
            entries[index..].rotate_left(1);
            return FIRST_LAYOUT + slot as u8;
        }
        let len = layout.encoded_len();
        if entries.len() == SLOTS {
            // Its slot is the only free one, so the definition below replaces it.
            let slot = entries.remove(0).slot;
            return self.define_in(peer, layout, Entry { id: layout.id(), len, slot });
        }
        let taken = entries.iter().fold(0_u64, |taken, entry| taken | 1 << entry.slot);
        self.define_in(
            peer,
            layout,
            Entry { id: layout.id(), len, slot: taken.trailing_ones() as usize },
        )
    }

    fn define_in(&mut self, peer: PeerId, layout: &Layout, entry: Entry) -> u8 {
        while let entries = &mut self.peers[peer.0].defined.entries
            && entries.iter().map(|entry| entry.len).sum::<usize>() + entry.len > BUDGET
        {
            let slot = FIRST_LAYOUT + entries.remove(0).slot as u8;
            self.send_record(peer, Header { slot, ..Header::new(Kind::Define, 0, 0) }, &[], false);
        }
        self.peers[peer.0].defined.entries.push(entry);
        self.send_layout(peer, entry.slot, layout)
    }

    /// Sends a slice for the next record alone, and returns its slot.
    pub(super) fn define_slice(&mut self, peer: PeerId, slice: &Layout) -> u8 {
        self.send_layout(peer, SLICE, slice)
    }

    fn send_layout(&mut self, peer: PeerId, slot: usize, layout: &Layout) -> u8 {
        let slot = FIRST_LAYOUT + slot as u8;
        let mut bytes = std::mem::take(&mut self.peers[peer.0].defined.scratch);
        bytes.clear();
        layout.encode(&mut bytes);
        self.send_in_pieces(peer, Header { slot, ..Header::new(Kind::Define, 0, 0) }, &bytes);
        if bytes.capacity() <= 1 << 10 {
            self.peers[peer.0].defined.scratch = bytes;
        }
        slot
    }

    /// Sends `bytes` in as many records as it takes, each with their total in `len`.
    pub(super) fn send_in_pieces(&mut self, peer: PeerId, header: Header, bytes: &[u8]) {
        for piece in bytes.chunks(self.peers[peer.0].link.capacity() - HEADER) {
            self.send_record(peer, Header { len: bytes.len() as u32, ..header }, piece, false);
        }
    }
}
