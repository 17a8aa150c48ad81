//! Messages: those that wait, those of a scope, and futures that own their buffers.

#![allow(unsafe_code)]

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::sync::Mutex;

use bytemuck::Pod;
use farside_datatype::Buffer;
use rustc_hash::FxHashMap;

use super::buffer::sealed::Describe;
use super::guarded::Guarded;
use super::request::Purpose;
use super::sync::first_error;
use super::{Comm, Receive, Request, Sink, Source};
use crate::comm;
use crate::error::{Error, Result};
use crate::mutex::lock;
use crate::progress::{AbortOnPanic, FutureId};
use crate::protocol::{self, SendMode, Status};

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

impl Message {
    pub(super) fn of(Status { source, tag, bytes, .. }: Status) -> Self {
        Self { source, tag, bytes }
    }
}

/// Where a message goes, or which it may be.
#[derive(Clone, Copy)]
pub(super) enum Ends {
    Send { to: u32, tag: i32, mode: SendMode },
    Receive { from: Option<u32>, tag: Option<i32> },
}

impl Ends {
    pub fn peer(self) -> Option<u32> {
        match self {
            Self::Send { to, .. } => Some(to),
            Self::Receive { from, .. } => from,
        }
    }

    /// # Safety
    /// `buffer` is readable until the request is complete. For a receive it is also writable, and otherwise unused.
    unsafe fn start(
        self,
        comm: &Guarded<comm::Comm>,
        buffer: Buffer<'_>,
    ) -> Result<protocol::Request> {
        // SAFETY: as the caller promises.
        unsafe {
            match self {
                Self::Send { to, tag, mode } => {
                    comm.timed("isend", |it| it.send(buffer, to, tag, mode))
                }
                Self::Receive { from, tag } => comm.timed("irecv", |it| it.recv(buffer, from, tag)),
            }
        }
    }

    fn on(self, comm: &Guarded<comm::Comm>) -> Purpose<'_> {
        Purpose::Message { comm, ends: self, scope: None }
    }
}

impl fmt::Display for Ends {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Send { to, tag, .. } => write!(f, "a send to rank {to} with tag {tag}"),
            Self::Receive { from, tag } => {
                let from = from.map_or("any rank".into(), |rank| format!("rank {rank}"));
                let tag = tag.map_or("any tag".into(), |tag| format!("tag {tag}"));
                write!(f, "a receive from {from} with {tag}")
            }
        }
    }
}

impl Comm {
    /// Sends `data` to rank `to` under `tag`, which is not negative. It may wait until the message
    /// is received; two ranks that send to each other use [`send_recv`](Self::send_recv).
    ///
    /// Messages from one rank to another that a receive could both match arrive in order.
    pub fn send<'a, T: Pod>(&self, mut data: impl Source<'a, T>, to: u32, tag: i32) -> Result<()> {
        let (ends, _call) =
            (Ends::Send { to, tag, mode: SendMode::Standard }, self.raw.time("send"));
        // SAFETY: the source is borrowed until the request has been waited for.
        let request = unsafe { ends.start(&self.raw, data.describe()?) }?;
        ends.on(&self.raw).wait(&request).map(drop)
    }

    /// Waits for a message, and receives it into the start of `into`. A source or tag of `None`
    /// matches any. A message that is longer than `into` is an error.
    pub fn recv<'a, T: Pod>(
        &self,
        mut into: impl Sink<'a, T>,
        from: Option<u32>,
        tag: Option<i32>,
    ) -> Result<Message> {
        let (ends, _call) = (Ends::Receive { from, tag }, self.raw.time("recv"));
        // SAFETY: the sink is borrowed until the request has been waited for.
        let request = unsafe { ends.start(&self.raw, into.describe()?) }?;
        ends.on(&self.raw).wait(&request).map(Message::of)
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
        let (ends, _call) = (Ends::Receive { from, tag: Some(tag) }, self.raw.time("send_recv"));
        let into = into.describe()?;
        self.raw.call(|comm| {
            // SAFETY: the sink is borrowed until the request has been waited for, on every path.
            let request = unsafe { ends.start(&self.raw, into) }?;
            let sent = self.send(data, to, tag);
            if sent.is_err() {
                comm.runtime().cancel(&request)?;
            }
            sent.and(ends.on(&self.raw).wait(&request).map(Message::of))
        })
    }

    /// Waits for a message that [`recv`](Self::recv) would match, and leaves it to be received.
    pub fn probe(&self, from: Option<u32>, tag: Option<i32>) -> Result<Message> {
        self.raw.timed("probe", |comm| comm.probe(from, tag)).map(Message::of)
    }

    /// As [`probe`](Self::probe), but does not wait.
    pub fn try_probe(&self, from: Option<u32>, tag: Option<i32>) -> Result<Option<Message>> {
        Ok(self.raw.timed("try_probe", |comm| comm.try_probe(from, tag))?.map(Message::of))
    }

    /// Runs `body`, which may start messages and compute while they travel. When this returns, all are complete.
    ///
    /// The error of a message that `body` has not waited for is returned here. If `body` itself returns an error,
    /// the messages that have not been matched are cancelled, so that no wait for a peer hides it.
    ///
    /// ```
    /// farside::run(|world| {
    ///     let (rank, size) = (world.rank(), world.size());
    ///     let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    ///     let mut heard = 0;
    ///     world.scope(|scope| {
    ///         let receive = scope.irecv(&mut heard, Some(previous), Some(0))?;
    ///         let _send = scope.isend(&rank, next, 0)?;
    ///         // Compute here.
    ///         let (heard, _) = receive.wait()?;
    ///         assert_eq!(*heard, previous);
    ///         Ok(())
    ///     })?;
    ///     Ok(())
    /// });
    /// ```
    pub fn scope<'env, R>(&'env self, body: impl FnOnce(&Scope<'env>) -> Result<R>) -> Result<R> {
        self.try_scope(body)
    }

    /// As [`scope`](Self::scope), for a `body` with an error type of its own.
    pub fn try_scope<'env, R, E: From<Error>>(
        &'env self,
        body: impl FnOnce(&Scope<'env>) -> Result<R, E>,
    ) -> Result<R, E> {
        let scope = Scope { comm: &self.raw, unfinished: Unfinished::default(), env: PhantomData };
        let (result, closed) = self.raw.abort_on_panic(|| {
            let result = body(&scope);
            let closed = scope.close(result.is_err());
            (result, closed)
        });
        first_error(result, closed)
    }

    /// Starts to send `data`, and gives it back once it is free. The future borrows nothing, so it can be spawned
    /// on any executor. Dropping it cancels the message, or waits for it if it has been matched.
    ///
    /// ```
    /// farside::run(|world| {
    ///     let send = world.send_owned(vec![1.5, 2.5], world.rank(), 0);
    ///     let receive = world.recv_owned(vec![0.0; 2], None, Some(0));
    ///     let (_, (values, _)) = futures::executor::block_on(async { futures::try_join!(send, receive) })?;
    ///     assert_eq!(values, [1.5, 2.5]);
    ///     Ok(())
    /// });
    /// ```
    pub fn send_owned<T: Pod + Send>(
        &self,
        data: Vec<T>,
        to: u32,
        tag: i32,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
        let send = Owned::start(self, data, Ends::Send { to, tag, mode: SendMode::Nonblocking });
        async { Ok(send?.finish().await?.0) }
    }

    /// As [`send_owned`](Self::send_owned), for a [`recv`](Self::recv) into the start of `into`.
    pub fn recv_owned<T: Pod + Send>(
        &self,
        into: Vec<T>,
        from: Option<u32>,
        tag: Option<i32>,
    ) -> impl Future<Output = Result<(Vec<T>, Message)>> + Send + use<T> {
        let receive = Owned::start(self, into, Ends::Receive { from, tag });
        async { receive?.finish().await }
    }
}

/// The right to start messages, lent to the closure of [`Comm::scope`].
///
/// Like an [`Epoch`](crate::Epoch), it borrows buffers for `'env`, which outlasts the closure, and any number of
/// threads may share it.
pub struct Scope<'env> {
    comm: &'env Guarded<comm::Comm>,
    unfinished: Unfinished,
    /// Makes `'env` invariant, so that it cannot shrink to let in a buffer that dies sooner.
    env: PhantomData<fn(&'env ()) -> &'env ()>,
}

impl<'env> Scope<'env> {
    /// Starts a [`send`](Comm::send), whose request completes when `data` is free again.
    pub fn isend<T: Pod, B: Source<'env, T>>(
        &self,
        data: B,
        to: u32,
        tag: i32,
    ) -> Result<Request<'_, B>> {
        // SAFETY: the source is borrowed until the request completes or the scope has closed.
        unsafe { self.start(data, Ends::Send { to, tag, mode: SendMode::Nonblocking }) }
    }

    /// Starts a [`recv`](Comm::recv), whose request completes when the message is in `into`.
    pub fn irecv<T: Pod, B: Sink<'env, T>>(
        &self,
        into: B,
        from: Option<u32>,
        tag: Option<i32>,
    ) -> Result<Receive<'_, B>> {
        // SAFETY: the sink is borrowed until the request completes or the scope has closed.
        unsafe { self.start(into, Ends::Receive { from, tag }) }.map(Receive)
    }

    /// # Safety
    /// As for [`Ends::start`], of the memory that `buffer` describes.
    unsafe fn start<T, B: Describe<T>>(&self, buffer: B, ends: Ends) -> Result<Request<'_, B>> {
        let purpose = Purpose::Message { comm: self.comm, ends, scope: Some(&self.unfinished) };
        Request::start(purpose, buffer, |buffer| {
            // SAFETY: as the caller promises.
            let request = unsafe { ends.start(self.comm, buffer.describe()?) }?;
            self.unfinished.add(&request, ends);
            Ok(request)
        })
    }

    /// Waits for every message, whatever becomes of the others, and returns the first error.
    fn close(&self, cancels: bool) -> Result<()> {
        let (_call, mut outcome) = (self.comm.time("scope"), Ok(()));
        let messages = std::mem::take(&mut lock(&self.unfinished.0).messages);
        for (request, _) in
            messages.values().filter(|(request, _)| cancels && !request.is_complete())
        {
            outcome = outcome.and(self.comm.runtime().cancel(request));
        }
        for (request, ends) in messages.values() {
            outcome = outcome.and(ends.on(self.comm).wait(request).map(drop));
        }
        outcome
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("comm", self.comm).finish_non_exhaustive()
    }
}

/// The messages of a scope that are in progress, or have failed without the program's knowing.
#[derive(Default)]
pub(super) struct Unfinished(Mutex<Messages>);

#[derive(Default)]
struct Messages {
    /// By the request's number.
    messages: FxHashMap<usize, (protocol::Request, Ends)>,
    /// How many were left when those that had succeeded were last taken out.
    swept: usize,
}

impl Unfinished {
    fn add(&self, request: &protocol::Request, ends: Ends) {
        if request.has_succeeded() {
            return;
        }
        let Messages { messages, swept } = &mut *lock(&self.0);
        if messages.len() > 2 * *swept + 16 {
            messages.retain(|_, (request, _)| !request.has_succeeded());
            *swept = messages.len();
        }
        messages.insert(request.id(), (request.clone(), ends));
    }

    /// The program has been told how `request` has ended.
    pub fn remove(&self, request: &protocol::Request) {
        if request.id() != 0 && request.is_complete() {
            lock(&self.0).messages.remove(&request.id());
        }
    }
}

/// A message in progress, which keeps its elements until it is complete.
struct Owned<T> {
    comm: Guarded<comm::Comm>,
    request: protocol::Request,
    ends: Ends,
    elements: Vec<T>,
}

impl<T: Pod> Owned<T> {
    fn start(comm: &Comm, mut elements: Vec<T>, ends: Ends) -> Result<Self> {
        let comm = Guarded::new(comm.raw.call(comm::Comm::clone));
        let buffer = Buffer::bytes(elements.as_mut_ptr().cast(), elements.len() * size_of::<T>());
        // SAFETY: the result leaves the elements alone until the request is complete, or else leaks them.
        let request = unsafe { ends.start(&comm, buffer) }?;
        Ok(Self { comm, request, ends, elements })
    }

    async fn finish(mut self) -> Result<(Vec<T>, Message)> {
        let (purpose, mut id) = (self.ends.on(&self.comm), FutureId::default());
        let request = &self.request;
        let status = poll_fn(|context| purpose.poll(request, &mut id, context)).await?;
        Ok((std::mem::take(&mut self.elements), Message::of(status)))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.request.is_complete() {
            // Either fails only if the job has, and then the engine touches no buffer again.
            let _ = self.comm.call(|comm| comm.runtime().cancel(&self.request));
            let _ = self.ends.on(&self.comm).wait(&self.request);
        }
    }
}
