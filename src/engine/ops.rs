//! Operations that outlive their calls, and the queue of those that are not yet wholly issued.
#![allow(unsafe_code)]

use std::ops::Range;

use farside_datatype::Buffer;

use super::access::AccessId;
use super::core::{Peer, PeerId};
use super::rdma::{RdmaJob, RdmaState};
use super::stream::StreamJob;
use super::{Core, Request, Status};
use crate::memory::{self, Held};
use crate::wire::{HEADER, Header, Kind, Malformed};
use crate::{Error, Result};

/// The transfers that may queue for one peer.
const MAX_JOBS: usize = 256;
/// What each awaited reply counts for beyond its bytes.
const REPLY_COST: usize = 2 * HEADER;

/// A position in [`Core::ops`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpId(pub u32);

impl OpId {
    /// Stands in a record that has no operation waiting on it.
    pub const NONE: Self = Self(u32::MAX);
}

/// An operation whose buffers are still in use.
pub struct Op {
    pub peer: PeerId,
    /// Its access, and its generation there. A receive has none.
    pub access: Option<(AccessId, u64)>,
    /// The bytes that are still to move, plus one while it has a job.
    pub remaining: usize,
    pub sink: Sink,
    /// Replies come in order, so these are the packed bytes asked for and not yet here.
    pub expected: Range<usize>,
    pub extras: Option<Box<Extras>>,
}

/// What a small operation does without.
#[derive(Default)]
pub struct Extras {
    pub request: Option<(Request, Result<Status>)>,
    pub rdma: Option<RdmaState>,
}

impl Extras {
    pub fn completing(request: &Request, outcome: Result<Status>) -> Box<Self> {
        Box::new(Self { request: Some((request.clone(), outcome)), rdma: None })
    }
}

/// Where fetched bytes go.
pub enum Sink {
    None,
    Block(*mut u8),
    Laid(Box<Held>),
    /// The blocks of a run, and the bytes in each.
    Run(u8, Vec<*mut u8>),
}

// SAFETY: as for `Held`.
unsafe impl Send for Sink {}

impl Sink {
    pub fn new(buffer: Buffer<'_>) -> Self {
        if buffer.layout.is_gapless() {
            Self::Block(buffer.base)
        } else {
            Self::Laid(Box::new(Held::new(buffer)))
        }
    }

    /// Stores `bytes` at `position` of the packed stream.
    ///
    /// # Safety
    /// The sink is valid, and has those bytes.
    #[inline(always)]
    pub unsafe fn fill(&self, position: usize, bytes: &[u8]) {
        // SAFETY: as the caller promises.
        unsafe {
            match self {
                Self::None => {}
                Self::Block(base) => memory::scatter(
                    Buffer::bytes(base.wrapping_add(position), bytes.len()),
                    0,
                    bytes,
                ),
                Self::Laid(held) => memory::scatter(held.buffer(), position, bytes),
                Self::Run(len, blocks) => {
                    let len = usize::from(*len);
                    for (&block, bytes) in blocks[position / len..].iter().zip(bytes.chunks(len)) {
                        memory::copy_bytes(block, bytes.as_ptr(), bytes.len());
                    }
                }
            }
        }
    }
}

/// The part of a transfer that is still to be issued.
pub enum Job {
    Stream(StreamJob),
    Rdma(RdmaJob),
    /// Fetches `len` bytes of the peer's send number `send`.
    Pull {
        op: OpId,
        send: i64,
        len: usize,
    },
}

/// How far a job got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advance {
    Stuck,
    Moved,
    Done,
}

impl Peer {
    /// Whether it may be asked for a reply of `len` more bytes.
    #[inline]
    pub fn may_await(&self, len: usize) -> bool {
        self.awaited == 0 || self.awaited + len <= self.link.reply_window()
    }
}

impl Core {
    /// Starts an operation of `access` that is complete after `remaining` bytes.
    #[inline(always)]
    pub(super) fn begin_op(
        &mut self,
        id: AccessId,
        remaining: usize,
        sink: Sink,
        request: Option<&Request>,
    ) -> OpId {
        let access = &mut self.accesses[id.0];
        OpId(self.ops.insert(Op {
            peer: access.peer,
            access: Some((id, access.generations.join())),
            remaining,
            sink,
            expected: 0..0,
            extras: request.map(|request| Extras::completing(request, Ok(Status::default()))),
        }) as u32)
    }

    /// Starts the operation whose `len` bytes are being asked for, and go to one block.
    #[inline(always)]
    pub(super) fn begin_fetch(&mut self, id: AccessId, sink: *mut u8, len: usize) -> OpId {
        let access = &mut self.accesses[id.0];
        self.peers[access.peer.0].awaited += len + REPLY_COST;
        OpId(self.ops.insert(Op {
            peer: access.peer,
            access: Some((id, access.generations.join())),
            remaining: len,
            sink: Sink::Block(sink),
            expected: 0..len,
            extras: None,
        }) as u32)
    }

    /// `bytes` more of an operation have moved.
    #[inline(always)]
    pub(super) fn advance_op(&mut self, id: OpId, bytes: usize) {
        let op = &mut self.ops[id.0 as usize];
        op.remaining -= bytes;
        if op.remaining > 0 {
            return;
        }
        if let (Some((access, generation)), None) = (op.access, &op.extras) {
            self.accesses[access.0].generations.leave(generation);
            self.ops.remove(id.0 as usize);
        } else {
            self.end_op(id);
        }
    }

    fn end_op(&mut self, id: OpId) {
        let op = self.ops.remove(id.0 as usize);
        let Extras { request, rdma } = *op.extras.unwrap_or_default();
        if let Some((access, generation)) = op.access {
            if let Some(rdma) = rdma {
                self.end_rdma(access, rdma);
            }
            self.accesses[access.0].generations.leave(generation);
        }
        if let Some((request, outcome)) = request {
            request.complete(outcome);
        }
    }

    /// The peer is being asked for the next `len` bytes of an operation.
    #[inline(always)]
    pub(super) fn expect_reply(&mut self, id: OpId, len: usize) {
        let op = &mut self.ops[id.0 as usize];
        op.expected.end += len;
        self.peers[op.peer.0].awaited += len + REPLY_COST;
    }

    /// Takes the next `len` bytes of a fetch: their values, or the reason that they do not come.
    #[inline(always)]
    pub(super) fn take_reply(
        &mut self,
        peer: PeerId,
        id: OpId,
        len: usize,
        bytes: Result<&[u8], Error>,
    ) -> Result<(), Malformed> {
        let op = self.ops.get_mut(id.0 as usize);
        let op = op.filter(|op| op.peer == peer && (1..=op.expected.len()).contains(&len));
        let op = op.ok_or(Malformed("a reply that was not asked for"))?;
        match (bytes, op.extras.as_mut().and_then(|extras| extras.request.as_mut())) {
            // SAFETY: no more was asked for than the sink holds, and it is valid until completion.
            (Ok(bytes), _) => unsafe { op.sink.fill(op.expected.start, bytes) },
            (Err(error), Some((_, outcome))) => *outcome = Err(error),
            (Err(error), None) => {
                if let Some((access, _)) = op.access {
                    self.accesses[access.0].fault.get_or_insert(error);
                }
            }
        }
        op.expected.start += len;
        let awaited = &mut self.peers[peer.0].awaited;
        *awaited = awaited.saturating_sub(len + REPLY_COST);
        self.advance_op(id, len);
        Ok(())
    }

    #[inline]
    pub(super) fn may_queue(&self, peer: PeerId) -> bool {
        self.peers[peer.0].jobs.len() < MAX_JOBS
    }

    /// Queues `job`, and issues as much of the queue as there is room for.
    pub(super) fn queue(&mut self, peer: PeerId, job: Job) {
        self.peers[peer.0].jobs.push_back(job);
        self.advance_jobs(peer);
        self.seal(peer, false);
        if !self.peers[peer.0].is_idle() {
            self.activate(peer);
        }
    }

    /// Returns whether anything was issued.
    #[inline]
    pub(super) fn advance_jobs(&mut self, peer: PeerId) -> bool {
        let mut moved = false;
        // Once the engine has stopped, the buffers of queued jobs may be gone.
        while !self.is_stopped()
            && let Some(mut job) = self.peers[peer.0].jobs.pop_front()
        {
            let advance = match &mut job {
                Job::Stream(job) => {
                    self.peers[peer.0].link.stream(true);
                    let advance = self.advance_stream(peer, job);
                    self.peers[peer.0].link.stream(false);
                    advance
                }
                Job::Rdma(job) => self.advance_rdma(peer, job),
                Job::Pull { op, send, len } => self.advance_pull(peer, *op, *send, *len),
            };
            moved |= advance != Advance::Stuck;
            if advance != Advance::Done {
                self.peers[peer.0].jobs.push_front(job);
                break;
            }
        }
        moved
    }

    fn advance_pull(&mut self, peer: PeerId, op: OpId, send: i64, len: usize) -> Advance {
        let mut advance = Advance::Stuck;
        while let remaining @ 1.. = len - self.ops[op.0 as usize].expected.end {
            let link = &self.peers[peer.0].link;
            let chunk = remaining.min(link.chunk(remaining)).min(link.capacity() - HEADER);
            if !self.has_room(peer, HEADER) || !self.peers[peer.0].may_await(chunk) {
                return advance;
            }
            let header =
                Header { offset: send, len: chunk as u32, ..Header::new(Kind::Pull, 0, op.0) };
            self.expect_reply(op, chunk);
            self.send_record(peer, header, &[], true);
            advance = Advance::Moved;
        }
        self.send_record(
            peer,
            Header { offset: send, ..Header::new(Kind::Taken, 0, 0) },
            &[],
            false,
        );
        self.advance_op(op, 1);
        Advance::Done
    }
}
