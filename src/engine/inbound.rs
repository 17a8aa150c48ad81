//! Routes what arrives: letters, the events of rails, and the records in both.

use farside_datatype::prefetch;
use farside_fabric::shm::cross_memory::Direction;
use farside_fabric::shm::{Reader, huge};
use farside_fabric::transport::Token;

use super::{Engine, offers};
use crate::error::error;
use crate::link::{BULK, Doorbell, PeerId, Stamp};
use crate::memory::HostBlock;
use crate::part::Place;
use crate::path::{BlockCopy, RailEvent, assist};
use crate::protocol::{Delivery, Event, Handled, Outcome, Pattern, Slow, Status, reply};
use crate::wire::{self, Malformed, Record, ToOrigin, ToPath};

/// The letters, and the events of each rail, that one step of progress takes.
const LETTERS: usize = 16;
const EVENTS: usize = 32;
const LINE: usize = 64;

/// Or else the head of a long letter, its payload and the next letter would miss the cache one after the other.
#[inline(always)]
fn prefetch_letter(inbox: &Reader, frame: &[u8]) {
    if frame.len() > 2 * LINE {
        prefetch(frame.as_ptr(), frame.len().min(32 * LINE));
        prefetch(frame.as_ptr_range().end, 1);
        prefetch(inbox.next_cell(), 1);
    }
}

impl Engine {
    /// Returns whether there were any letters.
    #[inline(always)]
    pub fn read_inbox(&mut self) -> bool {
        let Some(mut inbox) = self.inbox.take() else { return false };
        let mut letters = 0;
        while letters < LETTERS
            && !self.is_paused
            && let Some((stamp, frame)) = inbox.peek()
        {
            letters += 1;
            prefetch_letter(&inbox, frame);
            let rank = self.membership.neighbours[Stamp(stamp).seat()];
            let Some(peer) = self.links.find(rank) else {
                self.meet(rank, move |engine, peer| _ = engine.require(rank, peer));
                break;
            };
            self.links.receive_letter(peer, Stamp(stamp), frame.len());
            self.apply_frames(peer, frame);
            let is_long = frame.len() >= BULK;
            inbox.pop();
            self.flush_links();
            // The peer would run out of requests while this rank read all its replies.
            let starves = || !self.streams.is_idle(peer);
            // A long letter that asks for no receipt is a message. The next may have no receive yet.
            let runs_ahead = || !Stamp(stamp).is_awaited() && !self.matcher.has_receives();
            if is_long && (starves() || runs_ahead()) {
                break;
            }
        }
        self.inbox = Some(inbox);
        letters > 0
    }

    /// Whether no receive waits for a message, and no message for a receive, and letters may be read.
    #[inline(always)]
    pub fn awaits_no_message(&self) -> bool {
        self.matcher.is_empty() && !self.is_paused && !self.has_failed()
    }

    /// While [that](Self::awaits_no_message) holds, receives the next letter if it is one whole message that
    /// matches `pattern` and fits `sink`.
    #[inline(always)]
    pub fn take_lone_message(&mut self, pattern: Pattern, sink: HostBlock) -> Option<Status> {
        let inbox = self.inbox.as_mut()?;
        let (stamp, frame) = inbox.peek()?;
        prefetch_letter(inbox, frame);
        let (peer, mut rest) =
            (self.links.find(self.membership.neighbours[Stamp(stamp).seat()])?, frame);
        let lone = wire::take_record(
            &mut rest,
            #[inline(always)]
            |record, payload| {
                Ok(if let Record::Matcher(head) = record {
                    Some((head, frame.len() - payload.len()))
                } else {
                    None
                })
            },
        );
        let (head, start) = lone.ok().flatten().filter(|_| rest.is_empty())?;
        let status = self.matcher.receive_at_once(
            (peer, head, &frame[start..]),
            pattern,
            sink,
            &mut self.links,
        )?;
        self.links.receive_letter(peer, Stamp(stamp), frame.len());
        self.links.end_frame(peer);
        inbox.pop();
        Some(status)
    }

    /// Fails the engine unless `rank` has been met.
    fn require(&mut self, rank: u32, peer: crate::Result<PeerId>) -> Option<PeerId> {
        peer.map_err(|cause| self.fail(error!(PeerLost, "rank {rank} cannot be reached: {cause}")))
            .ok()
    }

    /// Returns whether any rail had an event.
    #[inline(always)]
    pub(super) fn poll_rails(&mut self) -> bool {
        !self.rails.infos().is_empty() && self.poll_each_rail()
    }

    #[inline(never)]
    fn poll_each_rail(&mut self) -> bool {
        let (polls_all, mut worked) = (self.rails.polling.begin_step(), false);
        for rail in 0..self.rails.infos().len() as u16 {
            worked |= (polls_all || !self.rails.polling.is_idle(rail)) && self.poll_rail(rail);
        }
        if self.recovery.has_work() {
            self.recover();
        }
        worked | (self.rails.has_faults() && self.recover())
    }

    /// Stops at the first message or completion that a caller may be waiting for, since a poll that
    /// finds nothing may cost a system call.
    fn poll_rail(&mut self, rail: u16) -> bool {
        for handled in 0..EVENTS {
            match if self.is_paused { None } else { self.rails.poll(rail) } {
                None => return handled > 0,
                Some(RailEvent::Received(message)) => {
                    self.receive(rail, message.bytes());
                    self.flush_links();
                    self.rails.recycle(rail, message);
                    break;
                }
                Some(RailEvent::Piece(peer, lane, piece)) => {
                    let is_emulated = self.rails.infos()[usize::from(rail)].limits.emulated;
                    let (rdma, mut context) = self.rdma();
                    rdma.completed(lane, piece, &mut context);
                    if is_emulated || !rdma.has_transfers(peer) {
                        break;
                    }
                }
                Some(RailEvent::Injected(token, failure)) => {
                    if self.end_injection(token, failure) {
                        break;
                    }
                }
                Some(RailEvent::Released(peer, packet)) => {
                    self.links.release(peer, packet);
                    self.retire_frames(peer);
                }
                Some(RailEvent::Fetched) => break,
                Some(RailEvent::Other) => {}
            }
        }
        true
    }

    /// An injected put has landed or failed. Returns whether a caller may have been waiting for it.
    #[inline]
    fn end_injection(&mut self, token: Token, failure: Option<Box<farside_fabric::Error>>) -> bool {
        let (rdma, mut context) = self.rdma();
        let Some(cause) = failure else { return rdma.landed(token, &mut context) };
        rdma.promote(&mut context);
        self.rails.failed(token, *cause);
        false
    }

    #[inline]
    fn retire_frames(&mut self, peer: PeerId) {
        self.links.retire(peer, |op| self.origin.release(op));
    }

    /// Handles a message that anyone may have sent to `rail`.
    pub(crate) fn receive(&mut self, rail: u16, message: &[u8]) {
        if let Err(Malformed(reason)) = self.accept(rail, message) {
            tracing::debug!(reason, rail, "dropped a message");
        }
    }

    #[inline(always)]
    fn accept(&mut self, rail: u16, message: &[u8]) -> Result<(), Malformed> {
        let mut records = message;
        let header = self.links.open(&mut records)?;
        let Some(peer) = self.links.find(header.source) else {
            if header.source >= self.membership.size
                || self.membership.neighbours.binary_search(&header.source).is_ok()
            {
                return Err(Malformed("from no rank on another host"));
            }
            let message = message.to_vec();
            self.meet(header.source, move |engine, peer| {
                peer.into_iter().for_each(|_| engine.receive(rail, &message))
            });
            return Ok(());
        };
        let in_turn = self
            .following_lanes(peer, |engine| engine.links.receive(peer, rail, &header, records))?;
        if in_turn {
            self.rails.polling.note(rail, true);
            self.apply_frames(peer, records);
        }
        self.retire_frames(peer);
        Ok(())
    }

    /// Makes a `change` after which other lanes may lead to `peer`, and has its plans follow them.
    #[inline(always)]
    fn following_lanes<R>(&mut self, peer: PeerId, change: impl FnOnce(&mut Self) -> R) -> R {
        let costs = |engine: &Self| engine.links[peer].channel().map(|channel| channel.costs());
        let (before, result) = (costs(self), change(self));
        if let Some(after) = costs(self).filter(|&after| Some(after) != before) {
            self.origin.replan(peer, after);
            self.rdma.close_ways();
        }
        result
    }

    /// Applies the `records` that are left of the frame in turn, and then the frames that came early.
    #[inline(always)]
    fn apply_frames(&mut self, peer: PeerId, records: &[u8]) {
        let mut is_applied = self.apply_records(peer, records);
        while is_applied && let Some(next) = self.links.end_frame(peer) {
            is_applied = self.apply_records(peer, &next);
        }
    }

    /// Returns false if it has paused. A malformed record is dropped, with the rest of its frame.
    fn apply_records(&mut self, peer: PeerId, mut records: &[u8]) -> bool {
        while !records.is_empty() {
            let handled = wire::take_record(
                &mut records,
                #[inline(always)]
                |head, payload| self.apply(peer, head, payload),
            );
            match handled {
                Ok(None) if !records.is_empty() => self.flush_links(),
                Ok(None) => {}
                Ok(Some(slow)) => {
                    self.pause_for_handler(peer, slow, Some(records.to_vec()));
                    return false;
                }
                Err(Malformed(reason)) => {
                    tracing::debug!(reason, rank = self.links[peer].rank(), "dropped a record");
                    break;
                }
            }
        }
        true
    }

    /// Unoptimised, a copy for each kind of record would take much stack.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn apply(&mut self, peer: PeerId, record: Record, payload: &[u8]) -> Handled {
        match record {
            Record::Server(head) => {
                self.server.handle(peer, head, payload, &mut self.layouts, &mut self.links)
            }
            Record::Origin(head) => {
                if let ToOrigin::Grant { window, was_queued: true } = head {
                    self.surroundings.lock_was_taken(window, self.links[peer].rank());
                }
                self.origin.handle(peer, head, payload, &mut self.links)
            }
            Record::Matcher(head)
                if self.matcher.try_deliver(peer, head, payload, &mut self.links) =>
            {
                Ok(None)
            }
            Record::Matcher(head) => self
                .matcher
                .handle(peer, head, payload, &self.layouts, &mut self.links)
                .map(|delivery| self.deliver(delivery)),
            Record::Outbox(head) => self.outbox.handle(peer, head, &mut self.links),
            Record::Path(head) => self.serve_path(peer, head, payload),
        }
    }

    #[inline]
    pub(super) fn deliver(&mut self, delivery: Delivery) -> Option<Slow> {
        match delivery {
            Delivery::Done => {}
            Delivery::Slow(slow) => return Some(slow),
            Delivery::Fetch(fetch) => offers::fetch(self, *fetch),
        }
        None
    }

    /// Finishes a handler's work outside the lock, and then the `rest` of its frame, if it is in one.
    #[cold]
    fn pause_for_handler(&mut self, peer: PeerId, slow: Slow, rest: Option<Vec<u8>>) {
        self.pause_for(
            move || slow.run(),
            move |engine, outcome| {
                match outcome {
                    Outcome::Nothing => {}
                    Outcome::Reply(op, bytes) => {
                        reply(&mut engine.links, peer, op, bytes.len(), |to| {
                            to.copy_from_slice(&bytes)
                        })
                    }
                    Outcome::Release(op) => engine.origin.release(op),
                }
                rest.into_iter().for_each(|rest| engine.apply_frames(peer, &rest));
            },
        );
    }

    #[inline(never)]
    fn serve_path(&mut self, peer: PeerId, head: ToPath, payload: &[u8]) -> Handled {
        let (link, rails) = (&mut self.links[peer], self.rails.infos().len());
        match (head, link.ring().map(|ring| ring.mailbox().pid())) {
            (ToPath::Assist { window, direction, reply }, Some(pid)) => {
                let part = *self.server.part(window).ok_or(Malformed("no such window"))?;
                return assist(
                    (&part, self.server.regions(window)),
                    pid,
                    direction,
                    payload,
                    reply,
                )
                .map(Some);
            }
            (ToPath::Push { send, reply, start, len, address }, Some(pid)) => {
                let here = self.outbox.part_of_offer(peer, send, start, len)?;
                let copy = BlockCopy { direction: Direction::Write, pid, here, there: address };
                offers::push(self, peer, reply, copy)
            }
            (ToPath::Pushed { op, copied }, Some(_)) => {
                let next = self.cross_fetches.end_push(peer, op, copied, &mut self.links)?;
                offers::follow(self, next)
            }
            (ToPath::Collapse { address }, Some(_)) => {
                self.later(move || huge::collapse(address), |_, _| ())
            }
            (ToPath::WindowRdma { window, transactions }, _) => match self.tallies.get(&window) {
                Some(tally) => tally.moved.rdma_in.add(transactions as usize),
                None => self.totals.rdma_in += u64::from(transactions),
            },
            (ToPath::RailRdma { rail, written, read }, _) if usize::from(rail) < rails => {
                self.rails.polling.note(rail, true);
                self.rails.count(rail, read, written)
            }
            (ToPath::LaneSilent { rail, peer_rail }, None) => {
                let lane = self.links.channel(peer).lane(rail, peer_rail)?;
                self.repair(|repair| {
                    repair.take_out(peer, lane, false);
                    Ok(())
                });
            }
            (ToPath::Sever { rail, peer_rail, step, severed }, None) => {
                let lane = self.links.channel(peer).lane(rail, peer_rail)?;
                self.recovery.take_step(peer, lane, step, severed);
            }
            (ToPath::Lease { window, address }, None) => self.serve_lease(peer, window, address)?,
            (ToPath::Leased { window, grant, start, end, offset }, None) => {
                let (lessor, grant) = ((peer, window), grant.map(|grant| (grant, start..end)));
                self.rdma.leases.take_answer(lessor, grant, (offset, payload), &mut self.rails)?
            }
            (ToPath::Recall { window, start }, None) => {
                self.rdma.leases.recall((peer, window), start, &mut self.links, &mut self.rails)?
            }
            (ToPath::Returned { grant }, None) => self.grants.take_return(peer, grant)?,
            _ => return Err(Malformed("not for this kind of link")),
        }
        Ok(None)
    }

    /// Leases the region around `address` to `peer`. The first time, an errand registers it.
    fn serve_lease(&mut self, peer: PeerId, window: u64, address: usize) -> Result<(), Malformed> {
        let part = self.server.part(window).copied();
        let (part, regions) =
            part.zip(self.server.regions(window)).ok_or(Malformed("no such window"))?;
        let bytes = regions.around(address);
        let Some(bytes) = bytes.clone().filter(|it| self.grants.lack(window, it.start)) else {
            self.grants.answer(peer, window, bytes.map(|it| it.start), &mut self.links);
            return Ok(());
        };
        let site = part.site(Place::bytes(bytes.start, bytes.len()), Some(regions));
        let (memory, attached) =
            (site.expect("it is attached").memory().hold(), regions.keep_attached());
        self.later_with_nics(
            move |nics| (nics.expose_attached(memory.get().located()), attached),
            move |engine, (local, _attached)| {
                // A detach may have begun meanwhile, which has found nothing to recall.
                let now = engine.server.regions(window).and_then(|it| it.around(address));
                let start = now.filter(|now| *now == bytes).map(|now| now.start);
                if start.is_some() {
                    engine.grants.add(window, bytes, local);
                }
                engine.grants.answer(peer, window, start, &mut engine.links);
            },
        );
        Ok(())
    }

    /// Returns whether anything happened.
    #[inline(never)]
    pub(super) fn advance_server(&mut self) -> bool {
        if self.is_paused || self.has_failed() {
            return false;
        }
        let (mut worked, slow) =
            self.server.advance(self.surroundings.wall_clock(), &mut self.links);
        slow.into_iter().for_each(|(peer, slow)| self.pause_for_handler(peer, slow, None));
        while !self.is_paused
            && let Some(event) = self.server.take_event()
        {
            worked = true;
            match event {
                Event::Wake(neighbours, Doorbell::Sleepers) => {
                    neighbours.iter().for_each(|it| it.mailbox.wake_sleepers())
                }
                Event::Wake(neighbours, Doorbell::AnyThread) => {
                    neighbours.iter().for_each(|it| it.mailbox.summon())
                }
                Event::Send(rank, head) => match self.links.find(rank) {
                    Some(peer) => self.signal(peer, head, true),
                    None => self.meet(rank, move |engine, peer| {
                        engine
                            .require(rank, peer)
                            .into_iter()
                            .for_each(|peer| engine.signal(peer, head, true));
                    }),
                },
            }
        }
        worked
    }
}
