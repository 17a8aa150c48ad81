//! Issues transfers. Those on the two active-message paths are cut into records here.
//!
//! Every record stands alone: it names the window, the layout and its piece of the packed stream.
//! So a target keeps no state for a transfer, and applies each record as it comes.
#![allow(unsafe_code)]

use std::ops::Range;

use farside_datatype::{Buffer, Cursor, Layout};

use super::access::{Access, AccessId, Locking, MAX_PARKED};
use super::core::PeerId;
use super::layouts::{self, fits_cache};
use super::link::{BULK, Tail};
use super::ops::{Advance, Job, OpId, Sink};
use super::{Core, Request, Status, Verb};
use crate::Path;
use crate::memory::{self, Held};
use crate::part::Place;
use crate::plan::BATCHED;
use crate::wire::{self, Extent, HEADER, Header, Kind, LONG_HEADER};

/// From this size on, a block is sent from where it lies.
const GATHERED: usize = 16 << 10;

/// An operation that has passed every check at its origin.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub verb: Verb,
    /// What is sent, and what is fetched into. Either may be empty.
    pub source: Buffer<'a>,
    pub sink: Buffer<'a>,
    pub target: Place<'a>,
    /// The packed bytes of the target that it reads or writes.
    pub len: usize,
    /// The counter to raise at the target afterwards.
    pub notify: Option<u32>,
}

/// Decides where each chunk of a stream ends.
#[derive(Clone, Copy)]
pub(super) struct Cutter<'a> {
    /// The most bytes in a record, and the bytes that none may split.
    pub largest: usize,
    pub grain: usize,
    /// The source, if its long blocks are sent from where they lie.
    pub gathered: Option<Buffer<'a>>,
}

impl Cutter<'_> {
    /// The length of the first chunk of `remaining`, and its offset if it is sent from the source.
    pub fn cut(&self, remaining: Range<usize>, preferred: usize) -> (usize, Option<isize>) {
        let (whole, chunk) = (|len| len - len % self.grain, preferred.min(self.largest));
        // A short rest joins the last chunk, since a message costs more than its bytes.
        let last = remaining.len() <= self.largest.min(chunk + chunk / 8);
        let len = if last { remaining.len() } else { whole(chunk) };
        let block = self.gathered.and_then(|source| {
            Cursor::at(source.layout, source.count, remaining.start).next_block(len)
        });
        match block {
            Some((offset, block)) if block >= GATHERED => (whole(block), Some(offset)),
            _ => (len, None),
        }
    }
}

/// A transfer by messages, part of which is still to be issued.
pub struct StreamJob {
    access: AccessId,
    op: OpId,
    verb: Verb,
    source: Held,
    target: (isize, usize, Layout),
    notify: Option<u32>,
    /// Whether long blocks are sent from where they lie.
    gathers: bool,
    remaining: Range<usize>,
}

impl Core {
    /// Whether a transfer is one record, which is written before its call returns.
    #[inline]
    fn is_short(&self, peer: PeerId, transfer: &Transfer<'_>) -> bool {
        transfer.len <= BATCHED
            && LONG_HEADER + transfer.len.max(transfer.verb.carried(transfer.len))
                <= self.peers[peer.0].link.capacity()
            && (transfer.target.layout.is_gapless() || fits_cache(transfer.target.layout))
    }

    /// Works towards issuing `transfer`, and returns whether it may be [submitted](Self::submit).
    #[inline]
    pub(crate) fn admits(&mut self, id: AccessId, transfer: &Transfer<'_>, path: Path) -> bool {
        let peer = self.accesses[id.0].peer;
        if matches!(path, Path::Rdma | Path::PackRdma) {
            return self.pursue_descriptor(id) & self.pursue_direct_access(id)
                && self.may_queue(peer);
        }
        let locked = self.has_lock(id);
        if !self.is_short(peer, transfer) {
            return locked && self.may_queue(peer);
        }
        let (access, fetches) = (&self.accesses[id.0], transfer.verb.fetches());
        !matches!(access.locking, Locking::Requested(MAX_PARKED..))
            && self.has_room(peer, LONG_HEADER + transfer.len)
            && (!fetches || self.peers[peer.0].may_await(transfer.len))
            && (!transfer.verb.is_atomic() || access.queued == 0)
    }

    /// Issues or queues a transfer that the access [admits](Self::admits).
    ///
    /// # Safety
    /// Its buffers stay valid until it is locally complete.
    #[inline]
    pub(crate) unsafe fn submit(
        &mut self,
        id: AccessId,
        transfer: &Transfer<'_>,
        path: Path,
        wants_request: bool,
    ) -> Option<Request> {
        let Transfer { verb, len, .. } = *transfer;
        let peer = self.accesses[id.0].peer;
        self.soil(id);
        let by_rdma = matches!(path, Path::Rdma | Path::PackRdma);
        if by_rdma || !self.is_short(peer, transfer) {
            let request = wants_request.then(Request::pending);
            // SAFETY: as the caller promises.
            unsafe { self.submit_job(id, transfer, path, request.as_ref()) };
            return request;
        }
        let (mut op, mut request) = (OpId::NONE, None);
        if verb.fetches() && len > 0 {
            request = wants_request.then(Request::pending);
            op = self.begin_op(id, len, Sink::new(transfer.sink), request.as_ref());
        } else if wants_request {
            request = Some(Request::completed(Status::default()));
        }
        if len > 0 {
            // SAFETY: as the caller promises.
            unsafe { self.emit(id, op, verb, transfer.source, transfer.target, 0..len, None) };
        }
        if let Locking::Requested(parked) = &mut self.accesses[id.0].locking {
            *parked += 2 * LONG_HEADER + verb.carried(len).max(len);
        }
        self.notify(id, transfer.notify, len > 0);
        request
    }

    unsafe fn submit_job(
        &mut self,
        id: AccessId,
        transfer: &Transfer<'_>,
        path: Path,
        request: Option<&Request>,
    ) {
        let Transfer { verb, source, sink, target, len, notify } = *transfer;
        let op = self.begin_op(
            id,
            len + 1,
            if verb.fetches() { Sink::new(sink) } else { Sink::None },
            request,
        );
        let access = &mut self.accesses[id.0];
        access.queued += 1;
        let peer = access.peer;
        let job = if matches!(path, Path::Rdma | Path::PackRdma) {
            // SAFETY: as the caller of `submit` promises.
            Job::Rdma(unsafe { self.begin_rdma(id, op, transfer, path == Path::PackRdma) })
        } else {
            let gathers = path == Path::ActiveMessage
                && matches!(verb, Verb::Put | Verb::Accumulate(_))
                && !self.peers[peer.0].link.is_ring();
            let (source, target) =
                (Held::new(source), (target.offset, target.count, target.layout.clone()));
            Job::Stream(StreamJob {
                access: id,
                op,
                verb,
                source,
                target,
                notify,
                gathers,
                remaining: 0..len,
            })
        };
        self.queue(peer, job);
    }

    /// Raises a counter at the target, behind everything that is in the link.
    #[inline]
    pub(super) fn notify(&mut self, id: AccessId, counter: Option<u32>, moved_data: bool) {
        if let Some(counter) = counter {
            self.send_marked(id, Kind::Notify, counter, moved_data.into());
        }
    }

    /// Writes the record for the packed bytes `range`, whose data is in `source` or is the `tail`.
    #[inline]
    #[expect(clippy::too_many_arguments, reason = "the fields of a record")]
    unsafe fn emit(
        &mut self,
        id: AccessId,
        op: OpId,
        verb: Verb,
        source: Buffer<'_>,
        target: Place<'_>,
        range: Range<usize>,
        tail: Option<Tail>,
    ) {
        let Access { peer, window_id, passive, dynamic, .. } = self.accesses[id.0];
        let (carried, fetches) = (verb.carried(range.len()), verb.fetches());
        let mut header = verb.header(window_id, if fetches { op } else { OpId::NONE });
        (header.payload, header.len) = (carried as u32, range.len() as u32);
        let mut extent = Extent::default();
        if target.layout.is_gapless() && !dynamic {
            header.offset = (target.offset + range.start as isize) as i64;
        } else {
            (header.slot, header.offset, extent) = self.describe(peer, target, &range, dynamic);
        }
        let head = if header.slot == wire::BLOCK { HEADER } else { LONG_HEADER };
        let inline = if tail.is_some() { 0 } else { carried };
        if tail.is_some() {
            self.make_room(peer, head + carried);
        }
        // SAFETY: the record has room for these three, and the source has the bytes.
        unsafe {
            self.write(peer, head + inline, passive || fetches, |record| {
                record.cast::<Header>().write_unaligned(header);
                if head == LONG_HEADER {
                    record.add(HEADER).cast::<Extent>().write_unaligned(extent);
                }
                if inline > 0 {
                    memory::gather(source, range.start, record.add(head), inline);
                }
            });
        }
        if fetches {
            self.expect_reply(op, range.len());
        } else {
            self.accesses[id.0].mark = self.peers[peer.0].link.mark();
        }
    }

    /// The slot, offset and extent by which the target finds the packed bytes `range`.
    fn describe(
        &mut self,
        peer: PeerId,
        target: Place<'_>,
        range: &Range<usize>,
        dynamic: bool,
    ) -> (u8, i64, Extent) {
        let Place { offset, count, layout } = target;
        let extent = |count: usize| Extent { count: count as u64, position: range.start as u64 };
        match layout.as_block(count) {
            // A dynamic target checks the whole transfer before it applies any piece.
            Some(first) if dynamic => {
                (wire::BYTES, (offset + first) as i64, extent(count * layout.size()))
            }
            Some(first) => (wire::BLOCK, (offset + first + range.start as isize) as i64, extent(0)),
            None if fits_cache(layout) => (self.define(peer, layout), offset as i64, extent(count)),
            None => {
                let slot = self.define_slice(peer, &layout.slice(count, range.clone()));
                (slot, offset as i64, Extent { count: 1, position: 0 })
            }
        }
    }

    pub(super) fn advance_stream(&mut self, peer: PeerId, job: &mut StreamJob) -> Advance {
        let StreamJob { access, op, verb, .. } = *job;
        let (source, grain) = (job.source.buffer(), verb.grain());
        let target = Place { offset: job.target.0, count: job.target.1, layout: &job.target.2 };
        let mut largest = self.peers[peer.0].link.capacity() - LONG_HEADER;
        if !fits_cache(target.layout) {
            largest = largest.min(layouts::MAX_SLICE);
        }
        let cutter = Cutter { largest, grain, gathered: job.gathers.then_some(source) };
        let (mut advance, mut tail) = (Advance::Stuck, None);
        while !job.remaining.is_empty() {
            let (start, preferred) =
                (job.remaining.start, self.peers[peer.0].link.chunk(job.remaining.len()));
            let (len, in_place) = cutter.cut(job.remaining.clone(), preferred);
            if !self.has_room(peer, LONG_HEADER + verb.carried(len))
                || (verb.fetches() && !self.peers[peer.0].may_await(len))
            {
                return advance;
            }
            tail =
                in_place.map(|offset| Tail { data: source.base.wrapping_offset(offset), len, op });
            // SAFETY: the buffers are valid until the operation completes.
            unsafe { self.emit(access, op, verb, source, target, start..start + len, tail) };
            job.remaining.start += len;
            advance = Advance::Moved;
            if tail.is_some() {
                self.send_frame(peer, job.remaining.is_empty(), tail);
                continue;
            }
            if verb.carried(len) >= BULK && !job.remaining.is_empty() {
                self.seal(peer, false);
            }
            if !verb.fetches() {
                self.advance_op(op, len);
            }
        }
        self.notify(access, job.notify, true);
        // A flush that follows then needs no message of its own.
        self.seal(peer, !verb.fetches() && tail.is_none());
        self.accesses[access.0].queued -= 1;
        self.advance_op(op, 1);
        Advance::Done
    }
}
