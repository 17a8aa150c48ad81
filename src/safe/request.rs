//! Operations in progress, which a program waits for, tests or awaits.
//!
//! An epoch or a scope borrows a request's buffer until it closes. The request hands that borrow back once its
//! operation is complete, so dropping or forgetting one is harmless.

#![allow(unsafe_code)]

use std::fmt;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::Message;
use super::guarded::Guarded;
use super::messages::{Ends, Unfinished};
use crate::error::{Result, error};
use crate::profile::{Awaited, Cause};
use crate::progress::{AbortOnPanic, FutureId, Runtime, poll_request};
use crate::protocol::{self, Status};
use crate::{comm, window};

/// What an operation does.
#[derive(Clone, Copy)]
pub(super) enum Purpose<'e> {
    OneSided {
        window: &'e Guarded<window::Window>,
        rank: u32,
    },
    /// A scope would report its error, if nothing else did.
    Message {
        comm: &'e Guarded<comm::Comm>,
        ends: Ends,
        scope: Option<&'e Unfinished>,
    },
}

impl<'e> Purpose<'e> {
    fn runtime(self) -> &'e Runtime {
        match self {
            Self::OneSided { window, .. } => window.runtime(),
            Self::Message { comm, .. } => comm.runtime(),
        }
    }

    fn awaited(self) -> Awaited {
        match self {
            Self::OneSided { window, rank } => Awaited {
                cause: Cause::Transfers,
                object: Some(window.object()),
                peer: window.group().world_rank(rank),
            },
            Self::Message { comm, ends, .. } => comm.call(|comm| comm.awaiting(ends.peer())),
        }
    }

    /// The other end of `request`, in the job. That of a receive from any rank is known once it has succeeded.
    fn peer_of(self, request: &protocol::Request) -> Option<u32> {
        match self {
            Self::Message { comm, ends, .. }
                if ends.peer().is_none() && request.has_succeeded() =>
            {
                comm.group().world_rank(request.status().source)
            }
            _ => self.awaited().peer,
        }
    }

    /// Waits for `request`, which has this purpose.
    pub fn wait(self, request: &protocol::Request) -> Result<Status> {
        let runtime = self.runtime();
        runtime.abort_on_panic(|| {
            let _call = runtime.time("wait", || self.awaited().object);
            let wait = runtime.time_wait(|| self.awaited());
            let outcome = runtime.wait(&self, request);
            wait.into_iter().for_each(|wait| wait.blame(self.peer_of(request)));
            self.report(request, outcome)
        })
    }

    /// As [`wait`](Self::wait), for the future `id`.
    pub fn poll(
        self,
        request: &protocol::Request,
        id: &mut FutureId,
        context: &Context<'_>,
    ) -> Poll<Result<Status>> {
        let runtime = self.runtime();
        let _call = runtime.time("poll", || self.awaited().object);
        let poll = runtime.abort_on_panic(|| poll_request(runtime, request, id, context.waker()));
        poll.map(|outcome| self.report(request, outcome))
    }

    /// The program is about to learn the `outcome` of `request`.
    #[inline]
    fn report(self, request: &protocol::Request, outcome: Result<Status>) -> Result<Status> {
        match self {
            Self::OneSided { window, .. } => outcome.map_err(|error| window.blame(error)),
            Self::Message { comm, scope, .. } => {
                scope.into_iter().for_each(|scope| scope.remove(request));
                outcome.map_err(|error| comm.blame(error))
            }
        }
    }
}

impl fmt::Display for Purpose<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OneSided { window, rank } => {
                write!(f, "a one-sided request to rank {rank} on {}", window.label())
            }
            Self::Message { comm, ends, .. } => comm.call(|comm| write!(f, "{ends} on {comm}")),
        }
    }
}

/// An operation in progress, which holds its buffer `B`. [Wait](Self::wait) for it, or `.await` it on any
/// executor, to get that back.
///
/// If the request is dropped, the operation goes on, and the buffer is free when its epoch or scope has closed. A
/// waker is called on a thread of Farside's, which it must not block.
///
/// ```
/// use farside::{Passive, Window};
///
/// farside::run(|world| {
///     let window = Window::<u8, Passive>::builder(world).over_vec(*b"abcd")?;
///     let mut chunk = [0; 2];
///     window.lock_all(|epoch| {
///         let first = epoch.rget(&mut chunk, (0, 0))?.wait()?;
///         assert_eq!(first, b"ab");
///         assert_eq!(epoch.rget(first, (0, 2))?.wait()?, b"cd");
///         Ok(())
///     })?;
///     Ok(())
/// });
/// ```
#[must_use = "the buffer comes back from `wait`"]
pub struct Request<'e, B> {
    operation: sealed::Operation<'e>,
    future: FutureId,
    /// Initialised until it is handed back. Moving a bare `&mut` would claim that nothing else is using its memory.
    buffers: Option<MaybeUninit<B>>,
}

impl<'e, B> Request<'e, B> {
    /// Has `start` start an operation on `buffers`, which the result then holds.
    #[inline]
    pub(super) fn start(
        purpose: Purpose<'e>,
        buffers: B,
        start: impl FnOnce(&mut B) -> Result<protocol::Request>,
    ) -> Result<Self> {
        let mut buffers = MaybeUninit::new(buffers);
        // SAFETY: it was initialised on the line above.
        let raw = start(unsafe { buffers.assume_init_mut() })?;
        let operation = sealed::Operation { raw, purpose };
        Ok(Self { operation, future: FutureId::default(), buffers: Some(buffers) })
    }

    /// Makes progress, and says whether [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> Result<bool> {
        let sealed::Operation { raw, purpose } = &self.operation;
        let _call = purpose.runtime().time("test", || purpose.awaited().object);
        purpose.runtime().progress()?;
        Ok(raw.is_complete())
    }

    /// Waits until the operation has finished with its buffer, and gives the buffer back.
    pub fn wait(mut self) -> Result<B> {
        self.operation.purpose.wait(&self.operation.raw).map(|_| self.take())
    }

    fn poll_status(&mut self, context: &Context<'_>) -> Poll<Result<Status>> {
        self.operation.purpose.poll(&self.operation.raw, &mut self.future, context)
    }

    /// The operation is complete.
    fn take(&mut self) -> B {
        let buffers = self.buffers.take().expect("a request gives its buffer back only once");
        // SAFETY: it is initialised while it is there.
        unsafe { buffers.assume_init() }
    }
}

impl<B> Future for Request<'_, B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        self.poll_status(context).map_ok(|_| self.take())
    }
}

impl<B> Unpin for Request<'_, B> {}

impl<B> fmt::Debug for Request<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let complete = self.operation.raw.is_complete();
        f.debug_struct("Request").field("complete", &complete).finish_non_exhaustive()
    }
}

/// A [`Request`] for a message, which also tells what has arrived. From [`Scope::irecv`](crate::Scope::irecv).
#[must_use = "the buffer comes back from `wait`"]
pub struct Receive<'s, B>(pub(super) Request<'s, B>);

impl<B> Receive<'_, B> {
    /// As [`Request::test`].
    pub fn test(&self) -> Result<bool> {
        self.0.test()
    }

    /// Waits until the message is in the buffer, and gives that back.
    pub fn wait(mut self) -> Result<(B, Message)> {
        let status = self.0.operation.purpose.wait(&self.0.operation.raw)?;
        Ok((self.0.take(), Message::of(status)))
    }
}

impl<B> Future for Receive<'_, B> {
    type Output = Result<(B, Message)>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_status(context).map_ok(|status| (self.0.take(), Message::of(status)))
    }
}

impl<B> fmt::Debug for Receive<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receive").field(&self.0).finish()
    }
}

/// A [`Request`] or a [`Receive`], or a reference to one. The trait is sealed.
pub trait Pending: sealed::Pending {}

mod sealed {
    pub struct Operation<'e> {
        pub(super) raw: crate::protocol::Request,
        pub(super) purpose: super::Purpose<'e>,
    }

    pub trait Pending {
        #[doc(hidden)]
        fn operation(&self) -> &Operation<'_>;
    }

    impl<B> Pending for super::Request<'_, B> {
        fn operation(&self) -> &Operation<'_> {
            &self.operation
        }
    }

    impl<B> Pending for super::Receive<'_, B> {
        fn operation(&self) -> &Operation<'_> {
            &self.0.operation
        }
    }

    impl<P: Pending + ?Sized> Pending for &P {
        fn operation(&self) -> &Operation<'_> {
            P::operation(self)
        }
    }
}

impl<P: sealed::Pending + ?Sized> Pending for P {}

/// Waits until one of `requests` is complete, and returns the first such index. Its `wait` then returns at once.
///
/// Requests of different types go in as `&dyn Pending`. An empty list is an error.
///
/// ```
/// farside::run(|world| {
///     let (mine, mut all) = (world.rank(), vec![0; world.size() as usize]);
///     world.scope(|scope| {
///         let mut receives = Vec::new();
///         for (rank, slot) in (0..).zip(&mut all) {
///             receives.push(scope.irecv(slot, Some(rank), Some(0))?);
///             drop(scope.isend(&mine, rank, 0)?);
///         }
///         while !receives.is_empty() {
///             let (value, message) = receives.swap_remove(farside::wait_any(&receives)?).wait()?;
///             assert_eq!(*value, message.source);
///         }
///         Ok(())
///     })?;
///     Ok(())
/// });
/// ```
pub fn wait_any(requests: &[impl Pending]) -> Result<usize> {
    let first =
        requests.first().ok_or_else(|| error!(Argument, "there is no request to wait for"))?;
    let (purpose, others) = (first.operation().purpose, requests.len() - 1);
    let find = || requests.iter().position(|request| request.operation().raw.is_complete());
    let _call = purpose.runtime().time("wait_any", || purpose.awaited().object);
    let what = format_args!("{purpose}, or one of {others} other requests");
    let wait = purpose.runtime().time_wait(|| Awaited { peer: None, ..purpose.awaited() });
    purpose.runtime().wait_for_requests(&what, || find().is_some())?;
    let index = find().expect("the wait ends when one is complete");
    let sealed::Operation { raw, purpose } = requests[index].operation();
    wait.into_iter().for_each(|wait| wait.blame(purpose.peer_of(raw)));
    Ok(index)
}
