//! The two paths by messages. A short transfer is one record, and a long one a stream of them.
//!
//! Every record stands alone: it names the window, the layout and its piece of the packed stream.
//! So a target keeps no state for a transfer, and applies each record as it comes.

use std::ops::Range;

use farside_datatype::{Buffer, Cursor};

use crate::Path;
use crate::link::{BULK, Links, PeerId, PerPeer, Tail};
use crate::memory::{HeldBuffer, ValidBuffer};
use crate::part::{HeldPlace, Place, Transfer, Verb};
use crate::plan::BATCHED;
use crate::protocol::{
    Fetch, LayoutCache, MAX_SLICE, Origin, Request, RoomWait, Sink, TargetId, TargetSpec, Ticket,
    TransferQueue, fits_cache,
};
use crate::wire::{MAX_HEAD, OpId, SendId, ToOutbox, ToServer};

/// From this size on, a block is sent from where it lies.
const GATHERED: usize = 16 << 10;

/// Decides where each chunk of a stream ends.
pub(super) struct Cutter<'a> {
    /// The most bytes in a record, and the bytes that none may split.
    largest: usize,
    grain: usize,
    /// The source, if its long blocks are sent from where they lie.
    gathered: Option<Buffer<'a>>,
}

impl<'a> Cutter<'a> {
    /// For records of at most `capacity` bytes that apply `verb` to `place`.
    #[inline]
    pub fn new(
        verb: Verb,
        place: Place<'_>,
        capacity: usize,
        gathered: Option<Buffer<'a>>,
    ) -> Self {
        let largest = (capacity - MAX_HEAD).min(if fits_cache(place.layout) {
            usize::MAX
        } else {
            MAX_SLICE
        });
        Self { largest, grain: verb.element_size(), gathered }
    }

    /// The length of the first chunk of `remaining`, and whether it is sent from where it lies.
    pub fn cut(&self, remaining: &Range<usize>, preferred: usize) -> (usize, bool) {
        let (whole, chunk) = (|len| len - len % self.grain, preferred.min(self.largest));
        // A short rest joins the last chunk, since a message costs more than its bytes.
        let is_last = remaining.len() <= self.largest.min(chunk + chunk / 8);
        let len = if is_last { remaining.len() } else { whole(chunk) };
        match self.gathered.and_then(|source| {
            Cursor::at(source.layout, source.count, remaining.start).next_block(len)
        }) {
            Some((_, block @ GATHERED..)) => (whole(block), true),
            _ => (len, false),
        }
    }
}

/// A transfer, part of which is still to be issued.
struct Stream {
    target: TargetId,
    op: OpId,
    verb: Verb,
    source: HeldBuffer,
    place: HeldPlace,
    notify: Option<u32>,
    /// Whether long blocks are sent from where they lie.
    gathers: bool,
    remaining: Range<usize>,
    /// The next chunk of a source on a device. It is empty while it is being packed.
    packed: Option<Vec<u8>>,
    /// That of the next chunk, which short operations may overtake.
    wait: RoomWait,
}

enum Job {
    Stream(Box<Stream>),
    /// Asks for the `remaining` bytes of an offer.
    Pull {
        op: OpId,
        send: SendId,
        remaining: usize,
        wait: RoomWait,
    },
}

/// A chunk that must be read from a device before its stream can [go on](Streams::take_packed).
pub struct Pack(HeldBuffer, Range<usize>);

impl Pack {
    pub fn run(self) -> Vec<u8> {
        self.0.get().to_vec(self.1)
    }
}

/// What one step of a job came to.
enum Step {
    Stuck(Option<Box<Pack>>),
    Moved,
    Done,
}

/// The transfers by messages that are not wholly issued: for each peer, the oldest first.
#[derive(Default)]
pub struct Streams(PerPeer<TransferQueue<Job>>);

impl Streams {
    #[inline(always)]
    pub fn is_idle(&self, peer: PeerId) -> bool {
        self.0.get(peer).is_none_or(TransferQueue::is_empty)
    }

    /// Hands over what the peer's [`Pack`] has read.
    pub fn take_packed(&mut self, peer: PeerId, bytes: Vec<u8>) {
        if let Some(Job::Stream(stream)) = self.0.entry(peer).front_mut() {
            stream.packed = Some(bytes);
        }
    }
}

/// The parts that write transfers to the links.
pub struct Sender<'a> {
    pub origin: &'a mut Origin,
    pub layouts: &'a mut LayoutCache,
    pub links: &'a mut Links,
}

impl Sender<'_> {
    /// Whether a transfer is one record, which is written before its call returns.
    #[inline]
    fn is_short(&mut self, id: TargetId, transfer: &Transfer<'_>) -> bool {
        let Transfer { verb, source, place, len, .. } = *transfer;
        let capacity = self.origin.target(id, self.links).link().capacity();
        len == 0
            || (len <= BATCHED
                && MAX_HEAD + len.max(verb.bytes_sent(len)) <= capacity
                && fits_cache(place.layout)
                && !source.needs_driver())
    }

    /// Works towards [submitting](Self::submit) `transfer`, and returns whether it may be now.
    #[inline]
    pub fn admits(
        &mut self,
        streams: &mut Streams,
        id: TargetId,
        transfer: &Transfer<'_>,
        ticket: &mut Ticket,
    ) -> bool {
        let (is_short, Transfer { verb, len, .. }) = (self.is_short(id, transfer), *transfer);
        let mut target = self.origin.target(id, self.links);
        if is_short {
            target.pursue_record(verb, len, ticket)
        } else {
            !target.awaits_grant() && streams.0.entry(target.peer()).admits(ticket)
        }
    }

    /// Writes or queues a transfer. It gets a request if it wants one and is not complete.
    #[inline]
    pub fn submit(
        &mut self,
        streams: &mut Streams,
        id: TargetId,
        transfer: &Transfer<'_>,
        path: Path,
    ) -> Option<Request> {
        let Transfer { verb, source, sink, place, len, notify, wants_request } = *transfer;
        let (is_short, mut target) =
            (self.is_short(id, transfer), self.origin.target(id, self.links));
        let is_pending = !is_short || verb.bytes_fetched(len) > 0;
        let request = (wants_request && is_pending).then(Request::pending);
        let op = is_pending.then(|| {
            target.begin_operation(
                if verb.fetches() { Sink::new(sink) } else { Sink::None },
                request.as_ref(),
            )
        });
        if let (Some(op), false) = (op, is_short) {
            target.begin_stream(verb);
            let peer = target.peer();
            let gathers =
                path == Path::ActiveMessage && !verb.fetches() && target.link().channel().is_some();
            let (source, place) = (source.hold(), place.hold());
            let stream = Stream {
                target: id,
                op,
                verb,
                source,
                place,
                notify,
                gathers,
                remaining: 0..len,
                packed: None,
                wait: RoomWait::default(),
            };
            streams.0.entry(peer).push_back(Job::Stream(Box::new(stream)));
            // No later accumulate may pass this one by joining an earlier record.
            self.links.close_record(peer);
            return request;
        }
        if len > 0 {
            let head = self.head(id, op, verb, place, 0..len);
            self.write(id, head, op, verb, len, |sent| source.read(0, sent));
        }
        self.origin.target(id, self.links).notify(notify, len > 0);
        op.into_iter().for_each(|op| self.origin.release(op));
        request
    }

    /// Queues the fetch of an offered message.
    pub fn fetch(
        &mut self,
        streams: &mut Streams,
        Fetch { peer, send, len, sink, completion, .. }: Fetch,
    ) {
        let op = self.origin.begin_receive(peer, Sink::new(sink.get()), completion);
        streams.0.entry(peer).push_back(Job::Pull {
            op,
            send,
            remaining: len,
            wait: RoomWait::default(),
        });
    }

    /// The head of the record for the packed bytes `range` of `place`, whose layout is sent first.
    #[inline]
    fn head(
        &mut self,
        id: TargetId,
        op: Option<OpId>,
        verb: Verb,
        place: Place<'_>,
        range: Range<usize>,
    ) -> ToServer {
        let TargetSpec { window, peer, .. } = *self.origin.target(id, self.links).spec();
        let Place { offset, count, layout } = place;
        let ((offset, count, layout), position) = if fits_cache(layout) {
            // The whole place is named, so that a dynamic target applies none of it or all.
            (self.layouts.name(peer, place, self.links), range.start)
        } else {
            let slice = layout.slice(count, range.clone());
            ((offset, 1, Some(self.layouts.slot_for_slice(peer, &slice, self.links))), 0)
        };
        let (len, reply) = (range.len() as u32, op.filter(|_| verb.fetches()));
        ToServer::Piece { verb, len, reply, window, offset, count, position, layout }
    }

    /// Writes the record for `len` bytes of a target, whose payload `fill` writes.
    #[inline(always)]
    fn write(
        &mut self,
        id: TargetId,
        head: ToServer,
        op: Option<OpId>,
        verb: Verb,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let target = self.origin.target(id, self.links);
        let (peer, urgent) = (target.peer(), target.is_passive() || verb.fetches());
        self.links.write(peer, head, verb.bytes_sent(len), urgent, fill);
        self.origin.target(id, self.links).note_record(verb.fetches(), len);
        if let Some(op) = op.filter(|_| verb.fetches()) {
            self.origin.expect_reply(op, len, self.links);
        }
    }

    /// Issues the next chunk for `peer`, if there is room. Returns whether it did, or what to pack.
    pub fn advance(&mut self, streams: &mut Streams, peer: PeerId) -> Result<bool, Box<Pack>> {
        let queue = streams.0.entry(peer);
        let step = match queue.front_mut() {
            Some(Job::Stream(stream)) => self.advance_stream(peer, stream),
            Some(Job::Pull { op, send, remaining, wait }) => {
                self.advance_pull(peer, *op, *send, remaining, wait)
            }
            None => Step::Stuck(None),
        };
        match step {
            Step::Stuck(pack) => return pack.map_or(Ok(false), Err),
            Step::Moved => {}
            Step::Done => drop(queue.pop_front()),
        }
        Ok(true)
    }

    fn advance_stream(&mut self, peer: PeerId, stream: &mut Stream) -> Step {
        let Stream { target: id, op, verb, gathers, remaining: Range { start, end }, .. } = *stream;
        let (source, place, link) = (stream.source.get(), stream.place.get(), &self.links[peer]);
        let cutter = Cutter::new(verb, place, link.capacity(), gathers.then_some(source.raw()));
        let (len, in_place) = match &stream.packed {
            Some(packed) => (packed.len(), false),
            None => cutter.cut(&stream.remaining, link.chunk(end - start)),
        };
        if len == 0
            || (verb.fetches() && !stream.wait.may_await(link, len))
            || !stream.wait.pursue(self.links, peer, MAX_HEAD + verb.bytes_sent(len))
        {
            return Step::Stuck(None);
        }
        if verb.bytes_sent(len) > 0 && source.needs_driver() && stream.packed.is_none() {
            stream.packed = Some(Vec::new());
            return Step::Stuck(Some(Box::new(Pack(stream.source.clone(), start..start + len))));
        }
        let (head, is_last) =
            (self.head(id, Some(op), verb, place, start..start + len), start + len == end);
        if in_place {
            self.send_in_place(id, head, op, source, start..start + len, is_last);
        } else {
            self.write(id, head, Some(op), verb, len, |sent| match stream.packed.take() {
                Some(packed) => sent.copy_from_slice(&packed),
                None if sent.is_empty() => {}
                None => source.read(start, sent),
            });
        }
        (stream.remaining.start, stream.wait) = (start + len, RoomWait::default());
        if !is_last {
            if verb.bytes_sent(len) >= BULK {
                self.links.seal(peer, false);
            }
            return Step::Moved;
        }
        self.origin.target(id, self.links).end_stream(verb, stream.notify);
        if end > BATCHED {
            // A flush that follows then needs no message of its own.
            self.links.seal(peer, !verb.fetches() && !in_place);
        }
        self.origin.release(op);
        Step::Done
    }

    fn send_in_place(
        &mut self,
        id: TargetId,
        head: ToServer,
        op: OpId,
        source: ValidBuffer<'_>,
        range: Range<usize>,
        awaited: bool,
    ) {
        let bytes =
            source.blocks(range.start)(range.len()).expect("the cutter has found this block");
        let peer = self.origin.target(id, self.links).peer();
        self.origin.hold(op);
        self.links.send_with_tail(peer, head, Tail { bytes, owner: op }, awaited);
        self.origin.target(id, self.links).mark_sent();
    }

    fn advance_pull(
        &mut self,
        peer: PeerId,
        op: OpId,
        send: SendId,
        remaining: &mut usize,
        wait: &mut RoomWait,
    ) -> Step {
        // A letter costs a neighbour's reader more than a record, so each asks for several chunks.
        let link = &self.links[peer];
        if link.ring().is_some()
            && !wait.may_await(link, (*remaining).min(2 * link.chunk(*remaining)))
        {
            return Step::Stuck(None);
        }
        while *remaining > 0 {
            let link = &self.links[peer];
            let len = link.chunk(*remaining).min(*remaining).min(link.capacity() - MAX_HEAD);
            if !wait.may_await(link, len) || !wait.pursue(self.links, peer, MAX_HEAD) {
                self.links.seal(peer, false);
                return Step::Stuck(None);
            }
            self.origin.expect_reply(op, len, self.links);
            self.links.send(peer, ToOutbox::Pull { send, reply: op, len: len as u32 }, true);
            (*remaining, *wait) = (*remaining - len, RoomWait::default());
        }
        self.links.send(peer, ToOutbox::Taken { send }, false);
        self.links.seal(peer, false);
        self.origin.release(op);
        Step::Done
    }
}
