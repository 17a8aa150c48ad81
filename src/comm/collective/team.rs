//! The ranks that run one collective, and the messages between them.
//!
//! A message names its sender by world rank, so teams drawn from one communicator can share its
//! context. Messages between two ranks keep their order, so one tag serves a whole collective.
//!
//! Algorithms borrow their team, because a future is copied whole into the one that awaits it.

use std::fmt::Display;
use std::future::poll_fn;
use std::task::Poll;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::data;
use crate::error::{Error, Result, ensure};
use crate::group::Group;
use crate::memory::ValidBuffer;
use crate::profile::Awaited;
use crate::progress::Runtime;
use crate::protocol::{Envelope, Pattern, Request, SendMode, Status};

/// One rank's view of a collective in progress. Ranks are positions in `group`.
#[derive(Clone, Copy)]
pub(crate) struct Team<'a> {
    runtime: &'a Runtime,
    group: &'a Group,
    rank: u32,
    context: u64,
    tag: i32,
    /// The name of a call whose rounds wait in place, so that its future is ready when first polled.
    blocking: Option<&'a dyn Display>,
}

impl<'a> Team<'a> {
    pub fn new(runtime: &'a Runtime, group: &'a Group, rank: u32, context: u64) -> Self {
        Self { runtime, group, rank, context, tag: 0, blocking: None }
    }

    pub fn tagged(self, tag: i32) -> Self {
        Self { tag, ..self }
    }

    pub(super) fn in_context(self, context: u64) -> Self {
        Self { context, ..self }
    }

    /// For a call that goes by the name `what`, and waits in place.
    #[inline(always)]
    pub fn blocking(self, what: &'a dyn Display) -> Self {
        Self { blocking: Some(what), ..self }
    }

    /// That name.
    #[inline(always)]
    pub(super) fn call(&self) -> Option<&'a dyn Display> {
        self.blocking
    }

    /// Some of its members, of which this one is `rank`.
    #[inline(always)]
    pub(in crate::comm) fn among(self, group: &'a Group, rank: u32) -> Self {
        Self { group, rank, ..self }
    }

    pub fn runtime(&self) -> &'a Runtime {
        self.runtime
    }

    pub fn group(&self) -> &'a Group {
        self.group
    }

    pub fn rank(&self) -> u32 {
        self.rank
    }

    pub fn size(&self) -> u32 {
        self.group.len()
    }

    /// The rank `distance` places after this one, going round.
    pub(super) fn after(&self, distance: u32) -> u32 {
        (self.rank + distance) % self.size()
    }

    /// The rank `distance` places before this one, going round.
    pub(super) fn before(&self, distance: u32) -> u32 {
        self.after(self.size() - distance)
    }

    /// The other ranks, from the next on, going round.
    pub(super) fn others(&self) -> impl Iterator<Item = u32> + use<> {
        (self.rank + 1..self.size()).chain(0..self.rank)
    }

    /// The powers of two below the team's size, ascending.
    pub(super) fn distances(&self) -> impl Iterator<Item = u32> + use<> {
        (0..self.size().next_power_of_two().ilog2()).map(|bit| 1 << bit)
    }

    pub(super) fn round(&self) -> Round<'_> {
        Round { team: self, transfers: SmallVec::new(), ended: 0, failure: None, gives_up: true }
    }

    /// Returns when every rank has called it. This is the dissemination barrier.
    pub async fn barrier(&self) -> Result<()> {
        for distance in self.distances() {
            let nothing = ValidBuffer::empty();
            let (to, from) = (self.after(distance), self.before(distance));
            self.exchange(to, nothing, from, nothing).await?;
        }
        Ok(())
    }

    /// Sends `ours` to `peer`, and receives `theirs` from it.
    pub async fn swap_pod<T: Pod>(&self, peer: u32, ours: &[T], theirs: &mut [T]) -> Result<()> {
        self.exchange(peer, data::of(ours), peer, data::of_mut(theirs)).await
    }

    pub(super) async fn send(&self, to: u32, data: ValidBuffer<'_>) -> Result<()> {
        let mut round = self.round();
        round.send(to, data);
        round.finish().await
    }

    pub(super) async fn recv(&self, from: u32, into: ValidBuffer<'_>) -> Result<()> {
        let mut round = self.round();
        round.recv(from, into);
        round.finish().await
    }

    /// Sends each block to its rank, and receives each from its rank, which sends whatever happens. So even after a
    /// failure no message is left for the next collective, and no sender waiting.
    pub(super) async fn exchange_each<'s, 'r>(
        &self,
        send: impl IntoIterator<Item = (u32, ValidBuffer<'s>)>,
        recv: impl IntoIterator<Item = (u32, ValidBuffer<'r>)>,
    ) -> Result<()> {
        let mut round = self.round();
        round.gives_up = false;
        recv.into_iter().for_each(|(from, into)| round.recv(from, into));
        send.into_iter().for_each(|(to, data)| round.send(to, data));
        round.finish().await
    }

    pub(super) async fn exchange(
        &self,
        to: u32,
        data: ValidBuffer<'_>,
        from: u32,
        into: ValidBuffer<'_>,
    ) -> Result<()> {
        let mut round = self.round();
        round.send(to, data);
        round.recv(from, into);
        round.finish().await
    }
}

/// Messages that are in flight together.
#[must_use = "a round's messages use their buffers until it is finished"]
pub(super) struct Round<'a> {
    team: &'a Team<'a>,
    transfers: SmallVec<[Transfer; 2]>,
    /// How many of those are known to have ended.
    ended: usize,
    failure: Option<Error>,
    /// Whether a failure cancels its receives, since their senders may have failed too.
    gives_up: bool,
}

/// Only a panic or the failure of the job cuts a round short. The staging areas of its algorithm
/// are freed next, before any caller can catch the panic.
impl Drop for Round<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.ended < self.transfers.len() {
            self.team.runtime.abandon_operations();
        }
    }
}

struct Transfer {
    request: Request,
    /// The other end, in the job.
    peer: u32,
    /// Of a receive, the number of bytes that must come.
    expected: Option<usize>,
}

impl Round<'_> {
    pub fn send(&mut self, to: u32, data: ValidBuffer) {
        let team = self.team;
        let envelope =
            Envelope { context: team.context, source: team.runtime.rank(), tag: team.tag };
        let to = team.group.member(to);
        let (runtime, mode) = (team.runtime, SendMode::Standard);
        if !data.as_host_block().is_some_and(|block| runtime.try_send(to, envelope, block, mode)) {
            self.add(runtime.send(to, envelope, data, mode), to, None);
        }
    }

    pub fn recv(&mut self, from: u32, into: ValidBuffer) {
        let (team, from) = (self.team, self.team.group.member(from));
        let pattern = Pattern { context: team.context, source: Some(from), tag: Some(team.tag) };
        let posted = into.as_host_block().and_then(|block| team.runtime.try_recv(pattern, block));
        self.add(
            posted.map_or_else(|| team.runtime.recv(pattern, into), Ok),
            from,
            Some(into.len()),
        );
    }

    fn add(&mut self, request: Result<Request>, peer: u32, expected: Option<usize>) {
        match request {
            Ok(request) => self.transfers.push(Transfer { request, peer, expected }),
            Err(error) => self.fail(error),
        }
    }

    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    /// Waits for every message, and returns the first failure.
    #[inline(always)]
    pub fn finish(&mut self) -> impl Future<Output = Result<()>> {
        poll_fn(|_| self.poll())
    }

    fn poll(&mut self) -> Poll<Result<()>> {
        let Team { runtime, blocking, .. } = *self.team;
        while let Some(Transfer { request, peer, expected }) = self.transfers.get(self.ended) {
            if self.failure.is_some() && self.gives_up && expected.is_some() {
                runtime.cancel(request)?;
            }
            let status = match blocking {
                Some(what) => {
                    let _wait = runtime.time_wait(|| Awaited::peer(None, Some(*peer)));
                    runtime.wait(what, request)
                }
                None => match request.result() {
                    Some(status) => status,
                    None => return Poll::Pending,
                },
            };
            if let Err(error) = status.and_then(|status| check_length(status, *expected)) {
                self.fail(error);
            }
            self.ended += 1;
        }
        Poll::Ready(self.failure.take().map_or(Ok(()), Err))
    }
}

#[inline(always)]
fn check_length(status: Status, expected: Option<usize>) -> Result<()> {
    let expected = expected.unwrap_or(status.bytes);
    ensure!(
        status.bytes == expected,
        Truncate,
        "a collective got {} bytes from world rank {} where it needs {expected}; \
         all ranks must describe the same amounts of data",
        status.bytes,
        status.source
    );
    Ok(())
}
