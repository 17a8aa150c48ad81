//! Applies the records that arrive. No handler waits, and each checks all that it is told.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::Release;

use farside_datatype::Layout;

use super::core::PeerId;
use super::link::BULK;
use super::ops::OpId;
use super::{Core, Verb, WindowKey, out_of_bounds};
use crate::memory;
use crate::part::{MAX_SWAPPED, Part, Place};
use crate::wire::{self, HEADER, Header, Kind, Malformed, Record};

impl Core {
    /// Applies a frame's records in order. A malformed one is dropped, with the rest of its frame.
    #[inline]
    pub(super) fn apply_frame(&mut self, peer: PeerId, mut frame: &[u8]) {
        // The last window that needed neither parking nor a look at what is attached.
        let mut plain: Option<(u64, Part)> = None;
        while !frame.is_empty() {
            let applied = Record::take(&mut frame).and_then(|record| {
                let Header { slot, window, offset, len, .. } = record.header;
                if record.kind as u8 <= Kind::CompareSwap as u8 && slot == wire::BLOCK && len > 0 {
                    if plain.is_none_or(|(id, _)| id != window) {
                        plain = self.windows.plain(window).map(|part| (window, part));
                    }
                    let (offset, len) = (offset as usize, len as usize);
                    if let Some((_, part)) = &plain
                        && offset <= part.size
                        && len <= part.size - offset
                    {
                        let place =
                            Place { offset: offset as isize, count: len, layout: Layout::bytes() };
                        return self.serve_piece(peer, part, &record, place, 0..len);
                    }
                } else if record.kind == Kind::Reply {
                    return self.take_reply(
                        peer,
                        OpId(record.header.id),
                        record.payload.len(),
                        Ok(record.payload),
                    );
                }
                plain = None;
                self.apply(peer, &record)
            });
            if let Err(Malformed(reason)) = applied {
                return tracing::debug!(reason, rank = self.peers[peer.0].rank, "dropped a record");
            }
        }
    }

    #[inline(never)]
    fn apply(&mut self, peer: PeerId, record: &Record<'_>) -> Result<(), Malformed> {
        let Record { kind, header, .. } = *record;
        let window =
            |core: &Self| core.windows.find(header.window).ok_or(Malformed("no such window"));
        match kind {
            Kind::Put
            | Kind::Get
            | Kind::Accumulate
            | Kind::GetAccumulate
            | Kind::CompareSwap
            | Kind::Check
            | Kind::Notify
            | Kind::Sync
            | Kind::Unlock => {
                let (key, defined);
                let mut layout = Layout::bytes();
                key = window(self)?;
                if header.slot >= wire::FIRST_LAYOUT {
                    let known = self.peers[peer.0].known.get(header.slot);
                    defined = known.ok_or(Malformed("no such layout"))?.clone();
                    layout = &defined;
                }
                let state = &mut self.windows[key];
                if !state.queue.is_empty()
                    && let Some(request) = state.requests.get_mut(&peer.0)
                {
                    return request.park(record, layout);
                }
                self.serve_access(peer, key, record, layout)
            }
            Kind::Reply => unreachable!("a reply is taken in `apply_frame`"),
            Kind::Assist => self.assist(peer, window(self)?, record),
            Kind::Lock => self.take_lock_request(peer, window(self)?, header),
            Kind::Permit => self.take_note(header),
            Kind::Grant | Kind::Queued | Kind::Synced | Kind::Descriptor => {
                self.answer_access(peer, record)
            }
            Kind::Fault => self.take_fault_record(peer, window(self)?, record),
            Kind::Define => self.peers[peer.0].known.define(record),
            Kind::Describe => {
                self.send_descriptor(peer, window(self)?, header.id);
                Ok(())
            }
            Kind::Arrive | Kind::Post | Kind::Complete => self.take_signal(window(self)?, record),
            Kind::Eager
            | Kind::Offer
            | Kind::Pull
            | Kind::Taken
            | Kind::Withdraw
            | Kind::Withdrawn
            | Kind::Credit => self.take_mail(peer, record),
            Kind::Declare => self.take_declaration(record),
            Kind::WindowTally | Kind::RailTally => self.take_tally(record),
            Kind::RailDown | Kind::RailClosed => {
                let channel = self.peers[peer.0].link.channel_mut().ok_or(Malformed("no rails"))?;
                if kind == Kind::RailClosed {
                    channel.watch.closing = channel.watch.closing.saturating_sub(1);
                } else if (header.id as usize) < self.net.rails.len() {
                    self.rail_down(peer, header.id as usize);
                }
                Ok(())
            }
        }
    }

    fn take_signal(&mut self, key: WindowKey, record: &Record<'_>) -> Result<(), Malformed> {
        let (state, id) = (&mut self.windows[key], record.header.id);
        let control = &state.exposure.part.control;
        let counter = match record.kind {
            Kind::Arrive => control.arrivals().get(id as usize),
            Kind::Complete => Some(control.completions()),
            _ if id < self.node.size => {
                *state.posts.entry(id).or_default() += 1;
                return Ok(());
            }
            _ => None,
        };
        counter.ok_or(Malformed("no such signal"))?.fetch_add(1, Release);
        Ok(())
    }

    /// Applies a record of an origin that is not waiting for the lock.
    #[inline]
    pub(super) fn serve_access(
        &mut self,
        peer: PeerId,
        key: WindowKey,
        record: &Record<'_>,
        layout: &Layout,
    ) -> Result<(), Malformed> {
        let header = record.header;
        match record.kind {
            Kind::Notify if header.op == 1 && self.windows[key].refused.contains(&peer.0) => {}
            Kind::Notify => {
                let counters = self.windows[key].exposure.part.control.counters();
                counters
                    .get(header.id as usize)
                    .ok_or(Malformed("no such counter"))?
                    .fetch_add(1, Release);
            }
            Kind::Sync => {
                let synced = Header::new(Kind::Synced, header.window, header.id);
                self.send_record(peer, Header { offset: header.offset, ..synced }, &[], false);
            }
            Kind::Unlock => self.release_lock(peer, key)?,
            // A dynamic window has size 0 here, and gets no runs.
            _ if header.slot == wire::RUN => {
                let part = self.windows[key].exposure.part;
                self.serve_run(peer, &part, record)?;
            }
            _ => self.serve_data(peer, key, record, layout)?,
        }
        Ok(())
    }

    #[inline]
    fn serve_data(
        &mut self,
        peer: PeerId,
        key: WindowKey,
        record: &Record<'_>,
        layout: &Layout,
    ) -> Result<(), Malformed> {
        let Record { header, extent, .. } = *record;
        let (count, start, len) =
            (extent.count as usize, extent.position as usize, header.len as usize);
        let place = Place { offset: header.offset as isize, count, layout };
        let end =
            start.checked_add(len).filter(|&end| Some(end) <= count.checked_mul(layout.size()));
        let range =
            start..end.filter(|_| len > 0).ok_or(Malformed("a piece outside its layout"))?;

        let state = &mut self.windows[key];
        let part = state.exposure.part;
        if !state
            .regions
            .as_ref()
            .map_or_else(|| place.fits(part.size), |regions| regions.cover(place))
        {
            state.refused.insert(peer.0);
            self.refuse(peer, record, place);
            return Ok(());
        }
        if !state.refused.is_empty() {
            state.refused.remove(&peer.0);
        }
        self.serve_piece(peer, &part, record, place, range)
    }

    /// Carries out `record` on the packed bytes `range` of `place`, which is in bounds.
    #[inline(always)]
    fn serve_piece(
        &mut self,
        peer: PeerId,
        part: &Part,
        record: &Record<'_>,
        place: Place<'_>,
        range: Range<usize>,
    ) -> Result<(), Malformed> {
        let Record { header, payload, .. } = *record;
        let (verb, start, len) = (Verb::decode(record)?, range.start, range.len());
        let whole = |bytes: usize| {
            bytes == 0 || bytes == verb.grain() || bytes.is_multiple_of(verb.grain())
        };
        if payload.len() != verb.carried(len) || !whole(start) || !whole(len) {
            return Err(Malformed("a payload of the wrong length"));
        }
        let (target, data, id) = (part.buffer(place), payload.as_ptr(), header.id);
        // SAFETY: the place is in bounds and has the bytes `range`, for which the payload is right.
        unsafe {
            match verb {
                Verb::Put => memory::scatter(target, start, payload),
                Verb::Get => {
                    self.reply(peer, id, len, |to| memory::gather(target, start, to, len))?
                }
                Verb::Accumulate(how) => part.update_packed(place, range, how, data, None),
                Verb::GetAccumulate(how) => self.reply(peer, id, len, |to| {
                    part.update_packed(place, range, how, data, Some(to))
                })?,
                Verb::CompareSwap if len <= MAX_SWAPPED && place.layout.is_gapless() => {
                    let offset = place.offset as usize + start;
                    self.reply(peer, id, len, |to| part.compare_swap(offset, payload, to))?;
                }
                Verb::CompareSwap => return Err(Malformed("not one element")),
                Verb::Check => {}
            }
        }
        Ok(())
    }

    /// Sends the next `len` bytes of the peer's operation `id`.
    ///
    /// # Safety
    /// `fill` writes exactly `len` bytes at the pointer that it gets.
    #[inline(always)]
    pub(super) unsafe fn reply(
        &mut self,
        peer: PeerId,
        id: u32,
        len: usize,
        fill: impl FnOnce(*mut u8),
    ) -> Result<(), Malformed> {
        if HEADER + len > self.peers[peer.0].link.capacity() {
            return Err(Malformed("a reply too long to send"));
        }
        let header = Header { payload: len as u32, ..Header::new(Kind::Reply, 0, id) };
        // SAFETY: the header and `fill` write the whole record.
        unsafe {
            self.write(peer, HEADER + len, len >= BULK, |record| {
                record.cast::<Header>().write_unaligned(header);
                fill(record.add(HEADER));
            });
        }
        if len >= BULK {
            self.seal(peer, false);
        }
        Ok(())
    }

    /// Tells an origin that its access is out of bounds: once for a write, for each piece of a fetch.
    #[cold]
    fn refuse(&mut self, peer: PeerId, record: &Record<'_>, place: Place<'_>) {
        let Header { window, id, len, .. } = record.header;
        if id != OpId::NONE.0 || record.extent.position == 0 {
            let span = place.span().unwrap_or(isize::MIN..isize::MAX);
            let header =
                Header { len, op: record.kind as u8, ..Header::new(Kind::Fault, window, id) };
            self.send_record(peer, header, bytemuck::bytes_of(&[span.start, span.end]), false);
        }
    }

    #[cold]
    fn take_fault_record(
        &mut self,
        peer: PeerId,
        key: WindowKey,
        record: &Record<'_>,
    ) -> Result<(), Malformed> {
        let Record { header, mut payload, .. } = *record;
        let [start, end]: [isize; 2] = wire::take(&mut payload)?;
        let mut accesses = self.windows[key].accesses.iter();
        let found = accesses.find(|(_, id)| self.accesses[id.0].peer == peer);
        let (&rank, &access) = found.ok_or(Malformed("a fault without an access"))?;
        let verb = match header.op {
            op if op == Kind::Put as u8 => "put",
            op if op == Kind::Get as u8 => "get",
            op if op == Kind::Check as u8 => "access",
            _ => "accumulate",
        };
        let error = out_of_bounds(verb, rank, Some(start..end), None);
        self.soil(access);
        if header.id == OpId::NONE.0 {
            self.accesses[access.0].fault.get_or_insert(error);
            return Ok(());
        }
        self.take_reply(peer, OpId(header.id), header.len as usize, Err(error))
    }
}
