//! Communicators, with their collectives and their messages.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use farside_datatype::Op;

use super::exposure::Exposures;
use super::guarded::Guarded;
use super::{Sink, Source, Typed};
use crate::comm::Reduction;
use crate::comm::collective::{Allreduce, Broadcast, Root, Terms};
use crate::error::Result;
use crate::memory::HeldBuffer;
use crate::mutex::lock;
use crate::progress::{AbortOnPanic, Runtime};
use crate::protocol::{Request, SendMode, Status};
use crate::{Group, Stats, comm};

/// A group of ranks that make windows, run collectives and exchange messages together.
///
/// [`run`](crate::run) provides the first, of all ranks. Every member of a communicator must call
/// its *collective* methods, and make its windows, in the same order. Traffic on one communicator
/// never meets that on another, so give each library, and each thread that runs collectives, a
/// [`dup`](Self::dup).
///
/// ```
/// farside::run(|world| {
///     let (rank, size) = (world.rank(), world.size());
///     let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
///
///     let mut received = [0];
///     world.send_recv(&[rank], next, &mut received, Some(previous), 0)?;
///     assert_eq!(world.allgather(&received)?[next as usize], rank);
///     Ok(())
/// });
/// ```
pub struct Comm {
    raw: Guarded<comm::Comm>,
    pub(super) exposures: Arc<Exposures>,
    turn: Mutex<()>,
}

/// What is known about a message that has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// The sender's rank.
    pub source: u32,
    /// The sender's tag.
    pub tag: i32,
    /// The length of its data.
    pub bytes: usize,
}

impl Comm {
    pub(super) fn new(raw: comm::Comm, exposures: Arc<Exposures>) -> Self {
        Self { raw: Guarded::new(raw), exposures, turn: Mutex::new(()) }
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> u32 {
        self.raw.call(comm::Comm::rank)
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> u32 {
        self.raw.call(comm::Comm::size)
    }

    /// The members.
    pub fn group(&self) -> &Group {
        self.raw.group()
    }

    /// The name of the host that this rank runs on.
    pub fn host(&self) -> &str {
        self.runtime().host()
    }

    /// The counters of this whole rank, over all its communicators and windows.
    pub fn stats(&self) -> Stats {
        self.runtime().stats()
    }

    /// Ends every rank of the job, with this exit status, and prints the reason.
    pub fn abort(&self, status: i32, reason: &str) -> ! {
        self.runtime().abort(status, reason)
    }

    /// A new communicator of the same ranks. Collective.
    pub fn dup(&self) -> Result<Self> {
        self.collectively(comm::Comm::dup).map(|raw| self.child(raw))
    }

    /// A communicator of the ranks that give the same `colour`, in the order of their `key` and
    /// then of their rank. Collective.
    pub fn split(&self, colour: u32, key: i32) -> Result<Self> {
        let raw = self.collectively(|comm| comm.split(Some(colour), key))?;
        Ok(self.child(raw.expect("a rank with a colour joins a communicator")))
    }

    /// A communicator of the ranks on this host, which can share memory. Collective.
    pub fn split_shared(&self) -> Result<Self> {
        let raw = self.collectively(|comm| comm.split_shared(true, 0))?;
        Ok(self.child(raw.expect("every rank joins its host's communicator")))
    }

    /// A communicator of `group` for its members, and `None` for the other ranks. Collective; any
    /// two ranks give groups that are equal or disjoint.
    pub fn create(&self, group: &Group) -> Result<Option<Self>> {
        Ok(self.collectively(|comm| comm.create(group))?.map(|raw| self.child(raw)))
    }

    /// Returns when every rank has called it. Collective.
    pub fn barrier(&self) -> Result<()> {
        self.collectively(comm::Comm::barrier)
    }

    /// Copies the root's `buffer` into every other rank's, which holds as much data. Collective.
    pub fn broadcast<'a, T: Pod>(&self, mut buffer: impl Sink<'a, T>, root: u32) -> Result<()> {
        let buffer = buffer.describe()?;
        // SAFETY: the sink is borrowed for the call.
        let buffer = unsafe { HeldBuffer::new(buffer) };
        self.collectively(|comm| comm.run(&Broadcast { buffer, root: Root::Rank(root) }))
    }

    /// Every rank's `mine`, which are equally long, end to end in rank order. Collective.
    pub fn allgather<T: Pod>(&self, mine: &[T]) -> Result<Vec<T>> {
        self.collectively(|comm| comm.allgather_pod(mine))
    }

    /// Replaces each element of `buffer` with its reduction over all ranks. Collective. Every rank
    /// gets exactly the same values, however they are rounded.
    pub fn allreduce<'a, T: Pod>(
        &self,
        mut buffer: impl Sink<'a, T> + Typed<T>,
        op: Op,
    ) -> Result<()> {
        let (buffer, op) = (buffer.describe_elements()?, Reduction::Predefined(op));
        // SAFETY: the sink is borrowed for the call.
        let terms = unsafe { Terms::new(buffer, buffer.base, op) };
        self.collectively(|comm| comm.run(&Allreduce(terms?)))
    }

    /// Sends `data` to rank `to` under `tag`, which is not negative. It may wait until the message
    /// is received; two ranks that send to each other use [`send_recv`](Self::send_recv).
    ///
    /// Messages from one rank to another that a receive could both match arrive in order.
    pub fn send<'a, T: Pod>(&self, mut data: impl Source<'a, T>, to: u32, tag: i32) -> Result<()> {
        let data = data.describe()?;
        self.raw.call(|comm| {
            // SAFETY: the source is borrowed until the request has been waited for.
            let request = unsafe { comm.send(data, to, tag, SendMode::Standard) }?;
            let what = format_args!("a send to rank {to} with tag {tag} on {comm}");
            comm.runtime().wait(&what, &request).map(drop)
        })
    }

    /// Waits for a message, and receives it into the start of `into`. A source or tag of `None`
    /// matches any. A message that is longer than `into` is an error.
    pub fn recv<'a, T: Pod>(
        &self,
        mut into: impl Sink<'a, T>,
        from: Option<u32>,
        tag: Option<i32>,
    ) -> Result<Message> {
        let into = into.describe()?;
        self.raw.call(|comm| {
            // SAFETY: the sink is borrowed until the request has been waited for.
            let request = unsafe { comm.recv(into, from, tag) }?;
            finish_recv(comm, &request, from, tag)
        })
    }

    /// A [`send`](Self::send) and a [`recv`](Self::recv) at once, under one tag.
    pub fn send_recv<'a, T: Pod, U: Pod>(
        &self,
        data: impl Source<'a, T>,
        to: u32,
        mut into: impl Sink<'a, U>,
        from: Option<u32>,
        tag: i32,
    ) -> Result<Message> {
        let into = into.describe()?;
        self.raw.call(|comm| {
            // SAFETY: the sink is borrowed until the request has been waited for, on every path.
            let request = unsafe { comm.recv(into, from, Some(tag)) }?;
            let sent = self.send(data, to, tag);
            if sent.is_err() {
                comm.runtime().cancel(&request)?;
            }
            sent.and(finish_recv(comm, &request, from, Some(tag)))
        })
    }

    /// Waits for a message that [`recv`](Self::recv) would match, and leaves it to be received.
    pub fn probe(&self, from: Option<u32>, tag: Option<i32>) -> Result<Message> {
        self.raw.call(|comm| comm.probe(from, tag)).map(message)
    }

    /// As [`probe`](Self::probe), but does not wait.
    pub fn try_probe(&self, from: Option<u32>, tag: Option<i32>) -> Result<Option<Message>> {
        Ok(self.raw.call(|comm| comm.try_probe(from, tag))?.map(message))
    }

    /// Runs a collective, while no other thread does.
    pub(super) fn collectively<R>(&self, call: impl FnOnce(&comm::Comm) -> R) -> R {
        let _turn = lock(&self.turn);
        let result = self.raw.call(call);
        self.exposures.sweep();
        result
    }

    pub(super) fn runtime(&self) -> &Runtime {
        self.raw.runtime()
    }

    fn child(&self, raw: comm::Comm) -> Self {
        Self::new(raw, Arc::clone(&self.exposures))
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}

fn finish_recv(
    comm: &comm::Comm,
    request: &Request,
    from: Option<u32>,
    tag: Option<i32>,
) -> Result<Message> {
    let what = format_args!("a receive from {from:?} with tag {tag:?} on {comm}");
    comm.runtime().wait(&what, request).map(message)
}

fn message(status: Status) -> Message {
    Message { source: status.source, tag: status.tag, bytes: status.bytes }
}
