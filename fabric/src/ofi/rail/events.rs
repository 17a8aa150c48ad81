//! What a poll does: it posts the rail's own work, and turns completions into events.
#![allow(unsafe_code)]

use std::ffi::c_int;

use farside_libfabric_sys::FI_EAVAIL;

use super::{AGAIN, Rail};
use crate::Result;
use crate::ofi::bursts::{Bursts, Ended};
use crate::ofi::endpoint::{Failure, operands};
use crate::ofi::library::describe;
use crate::ofi::work::{Kind, Slot, Work};
use crate::transport::{Endpoint, Event, Message, Token};

const FAILURE_WAITS: isize = -(FI_EAVAIL as isize);

impl Rail {
    #[inline(always)]
    pub(super) fn next_event(&mut self) -> Result<Option<Event>> {
        loop {
            let event = if let Some(next) = self.unread.next() {
                let entry = self.completions[next];
                self.work.find(entry.op_context).and_then(|slot| self.completed(slot, entry.len))
            } else if self.bursts.are_settled() {
                self.bursts.release(&mut self.work).map(|ended| self.write_ended(ended))
            } else if let Some(token) = self.abandoned.pop() {
                Some(Event::Failed(token, self.link_error("the send was given up")))
            } else {
                self.post_own_work()?;
                if let Some(doorbell) = &mut self.doorbell {
                    doorbell.ring(|to| self.peers[to.0 as usize].is_awaited());
                }
                match self.domain.completions(&mut self.completions) {
                    0 | AGAIN if self.bursts.are_settled() => None,
                    0 | AGAIN => return Ok(None),
                    read @ 1.. => {
                        self.unread = 0..read as usize;
                        None
                    }
                    FAILURE_WAITS => match self.domain.failure() {
                        Some(failure) => self.failed(failure),
                        None => return Ok(None),
                    },
                    status => return Err(self.link_error(describe(status as c_int))),
                }
            };
            if event.is_some() {
                return Ok(event);
            }
        }
    }

    /// Whether a poll would find something without asking the provider.
    pub(super) fn has_events(&self) -> bool {
        !self.unread.is_empty() || self.bursts.are_settled() || !self.abandoned.is_empty()
    }

    #[inline(always)]
    pub(super) fn post_own_work(&mut self) -> Result<()> {
        if self.bursts.are_due() {
            self.confirm_writes();
        }
        if self.receives_wanted > 0 { self.post_receives() } else { Ok(()) }
    }

    /// Replaces the buffers that messages have taken, however many the caller still holds.
    fn post_receives(&mut self) -> Result<()> {
        while self.receives_wanted > 0 {
            let (buffer, context) = (self.buffer()?, self.work.next_context());
            // SAFETY: the slot keeps the buffer, and so the context, until the completion.
            let status = unsafe { self.endpoint.receive(self.buffers.local(buffer), context) };
            if !self.accepted(status)? {
                self.buffers.release(buffer);
                break;
            }
            self.work.insert(Work::own(Kind::Receive(buffer)));
            self.receives_wanted -= 1;
        }
        Ok(())
    }

    /// Posts a read behind each burst. One that is refused stays due.
    pub(super) fn confirm_writes(&mut self) {
        let (sink, mut index) = (self.sink.expect("only such a rail has bursts"), 0);
        while let Some(remote) =
            self.bursts.due(index).filter(|_| self.confirmations < super::CONFIRMATIONS)
        {
            let imported = self.regions.imported(remote).expect("its writes are in flight");
            let (to, context) = (imported.owner, self.work.next_context());
            // SAFETY: the sink is the rail's for good, and the context is booked if the read is taken.
            let status = unsafe { self.endpoint.rdma(false, sink, imported.start, context) };
            if status == AGAIN {
                (self.refused, index) = (true, index + 1);
                continue;
            }
            let newest = std::mem::replace(&mut imported.burst, Slot::NONE);
            self.bursts.remove_due(index);
            if status == 0 {
                self.confirmations += 1;
                self.work.insert(Work { next: newest, to, ..Work::own(Kind::Confirmation) });
            } else {
                self.peers[to.0 as usize].failure =
                    Some(self.link_error(describe(status as c_int)));
                self.bursts.settle(newest, true);
            }
        }
    }

    /// Fails the writes to `to` that no read follows yet. Their connection might never take one.
    fn fail_bursts(&mut self, to: Endpoint) {
        let mut index = 0;
        while let Some(remote) = self.bursts.due(index) {
            match self.regions.imported(remote).filter(|imported| imported.owner == to) {
                Some(imported) => {
                    self.bursts.settle(std::mem::replace(&mut imported.burst, Slot::NONE), true);
                    self.bursts.remove_due(index);
                }
                None => index += 1,
            }
        }
    }

    /// Ends what need not wait for the NIC to give up on `to`: a message that was copied, say.
    pub(super) fn give_up(&mut self, to: Endpoint) {
        self.fail_bursts(to);
        for work in self.work.iter_mut().filter(|work| work.to == to) {
            if let Kind::Send(Some(buffer)) = work.kind {
                work.kind = Kind::Abandoned(buffer);
                self.abandoned.push(work.token);
            }
        }
    }

    /// Vacates the slot of anything but a write in a burst, and lets go of all that it held but a
    /// received message.
    #[inline(always)]
    fn finish(&mut self, slot: Slot, has_failed: bool) {
        let Work { kind, to, next, .. } = *self.work.get(slot);
        self.work.remove(slot);
        match kind {
            Kind::Receive(_) => self.receives_wanted += 1,
            Kind::Confirmation => {
                self.confirmations -= 1;
                self.bursts.settle(next, has_failed);
            }
            _ => {
                let is_message = matches!(kind, Kind::Send(_) | Kind::Abandoned(_));
                self.operations -= 1;
                self.peers[to.0 as usize].finished(is_message);
                kind.buffer().into_iter().for_each(|buffer| self.buffers.release(buffer));
            }
        }
    }

    #[inline(always)]
    fn completed(&mut self, slot: Slot, len: usize) -> Option<Event> {
        let Work { kind, token, to, .. } = *self.work.get(slot);
        let event = match kind {
            Kind::Receive(buffer) => {
                self.finish(slot, false);
                self.doorbell.iter_mut().for_each(|doorbell| doorbell.has_received = true);
                let local = self.buffers.local(buffer);
                let (len, buffer) = (len.min(local.len), buffer.0 as usize);
                return Some(Event::Received(Message { data: local.data, len, buffer }));
            }
            Kind::Unconfirmed | Kind::HalfEnded { .. } => {
                return Bursts::end_half(&mut self.work, slot, false)
                    .map(|it| self.write_ended(it));
            }
            // SAFETY: a completed atomic has stored its result.
            Kind::Atomic(buffer, width) => Some(Event::Fetched(token, unsafe {
                self.buffers.word(buffer, operands::RESULT, width.into())
            })),
            Kind::Send(_) | Kind::Transfer => Some(Event::Completed(token)),
            Kind::Abandoned(_) | Kind::Confirmation | Kind::Vacant => None,
        };
        self.peers[to.0 as usize].failure = None;
        self.finish(slot, false);
        event
    }

    #[cold]
    fn failed(&mut self, Failure(context, reason): Failure) -> Option<Event> {
        tracing::debug!(nic = self.info.nic, reason, "libfabric reports a failure");
        let slot = self.work.find(context)?;
        let Work { kind, token, to, .. } = *self.work.get(slot);
        // The message was too long, or its connection broke halfway. It is dropped.
        if let Kind::Receive(buffer) = kind {
            self.finish(slot, true);
            self.buffers.release(buffer);
            return None;
        }
        self.peers[to.0 as usize].failure = Some(self.link_error(reason));
        self.fail_bursts(to);
        if let Kind::Unconfirmed | Kind::HalfEnded { .. } = kind {
            return Bursts::end_half(&mut self.work, slot, true).map(|it| self.write_ended(it));
        }
        self.finish(slot, true);
        (!matches!(kind, Kind::Abandoned(_) | Kind::Confirmation)).then(|| self.failure(token, to))
    }

    #[inline(always)]
    fn write_ended(&mut self, Ended { token, to, has_failed }: Ended) -> Event {
        self.operations -= 1;
        self.peers[to.0 as usize].finished(false);
        if has_failed { self.failure(token, to) } else { Event::Completed(token) }
    }

    #[cold]
    fn failure(&self, token: Token, to: Endpoint) -> Event {
        let known = self.peers[to.0 as usize].failure.clone();
        Event::Failed(token, known.unwrap_or_else(|| self.link_error("the write was given up")))
    }
}
