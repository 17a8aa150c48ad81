//! Communicators. `collectives`, `reductions` and `messages` have what they do.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

use super::exposure::Exposures;
use super::guarded::Guarded;
use crate::error::{Result, ensure};
use crate::progress::{AbortOnPanic, Runtime};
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
    pub(super) raw: Guarded<comm::Comm>,
    pub(super) exposures: Arc<Exposures>,
}

impl Comm {
    pub(super) fn new(raw: comm::Comm, exposures: Arc<Exposures>) -> Self {
        Self { raw: Guarded::new(raw), exposures }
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

    /// Names it on this rank, for errors and for the reports of `farside run`.
    pub fn set_name(&self, name: &str) {
        self.raw.set_name(name);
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
        self.collectively("dup", comm::Comm::dup).map(|raw| self.child(raw))
    }

    /// A communicator of the ranks that give the same `colour`, in the order of their `key` and
    /// then of their rank. Collective.
    pub fn split(&self, colour: u32, key: i32) -> Result<Self> {
        let raw = self.collectively("split", |comm| comm.split(Some(colour), key))?;
        Ok(self.child(raw.expect("a rank with a colour joins a communicator")))
    }

    /// A communicator of the ranks on this host, which can share memory. Collective.
    pub fn split_shared(&self) -> Result<Self> {
        let raw = self.collectively("split_shared", |comm| comm.split_shared(true, 0))?;
        Ok(self.child(raw.expect("every rank joins its host's communicator")))
    }

    /// A communicator of `group` for its members, and `None` for the other ranks. Collective; any
    /// two ranks give groups that are equal or disjoint.
    pub fn create(&self, group: &Group) -> Result<Option<Self>> {
        Ok(self.collectively("create", |comm| comm.create(group))?.map(|raw| self.child(raw)))
    }

    /// Runs the collective `name`, while no other thread runs one.
    pub(super) fn collectively<R>(
        &self,
        name: &'static str,
        call: impl FnOnce(&comm::Comm) -> Result<R>,
    ) -> Result<R> {
        thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });
        ensure!(
            !IS_INSIDE.replace(true),
            Communicator,
            "the closure of a reduction cannot call {name}"
        );
        let result = self.raw.timed(name, |comm| {
            let _turn = comm.take_turn();
            call(comm)
        });
        IS_INSIDE.set(false);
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

/// The communicator under `comm`, for the C library.
pub fn untyped(comm: &Comm) -> comm::Comm {
    comm.raw.call(comm::Comm::clone)
}

/// The other way round, within the job of `world`.
///
/// # Panics
/// If `comm` is an intercommunicator.
pub fn typed(comm: comm::Comm, world: &Comm) -> Comm {
    assert!(!comm.is_inter(), "the safe API has no intercommunicators");
    world.child(comm)
}
