//! Communicators: a group, and a context that keeps its messages apart from all others.
//!
//! A context is four consecutive numbers, one for each [`Subcontext`]. Duplicates share everything
//! but the context, so a communicator costs nothing per rank unless its group does.

pub mod collective;
mod derive;
mod messages;
mod session;
mod tags;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use self::collective::{Hosts, Meeting, Seat, Sides, Team, Tiers};
pub use self::collective::{Reduction, UserFunction};
pub use self::session::Session;
use self::tags::Tags;
use crate::error::{Result, ensure};
use crate::group::{Group, Likeness};
use crate::mutex::lock;
use crate::names::Object;
use crate::profile::Awaited;
use crate::progress::Runtime;

const WORLD_CONTEXT: u64 = Object::WORLD.context();
const SOLO_CONTEXT: u64 = 4;

/// The kinds of traffic on a communicator, none of which may match another.
#[derive(Clone, Copy)]
enum Subcontext {
    /// The application's messages.
    Messages = 0,
    /// Collectives, under their [`Tags`].
    Collectives = 1,
    /// The making of communicators: `create_group` under the application's tag, and the other
    /// calls under negative ones.
    Contexts = 2,
    /// The leaders of a new intercommunicator, under the application's tag.
    Leaders = 3,
}

/// The members that take part in a collective together.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Among {
    All,
    Neighbours,
}

/// A group of ranks that exchange messages and run collectives.
///
/// All members call a communicator's collectives in the same order, and each from one thread at a
/// time. Clones are the same communicator.
#[derive(Clone)]
pub struct Comm(Arc<Inner>);

struct Inner {
    members: Arc<Members>,
    /// It changes only while a nonblocking duplication is under way, and so before any use.
    context: AtomicU64,
    tags: Tags,
    /// At the board of the members on this host, which the first blocking collective sets up.
    seat: OnceLock<Option<Seat>>,
    turn: Mutex<()>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.members.runtime.node().forget(*self.context.get_mut());
    }
}

struct Members {
    runtime: Runtime,
    group: Group,
    rank: u32,
    /// The other side of an intercommunicator, or else the same group.
    peers: Group,
    is_inter: bool,
    host: OnceLock<Host>,
    hosts: OnceLock<Hosts>,
}

/// The members on this host, in the communicator's order.
struct Host {
    ranks: Box<[u32]>,
    group: Group,
    position: u32,
}

impl Comm {
    /// The communicator of all ranks. Make it once, and clone it.
    pub fn world(runtime: &Runtime) -> Self {
        Self::new(runtime, Group::run(0..runtime.size()), None, WORLD_CONTEXT)
    }

    /// The communicator of this rank alone.
    pub fn solo(runtime: &Runtime) -> Self {
        Self::new(runtime, Group::of([runtime.rank()]), None, SOLO_CONTEXT)
    }

    fn new(runtime: &Runtime, group: Group, remote: Option<Group>, context: u64) -> Self {
        let members = Members {
            runtime: runtime.clone(),
            rank: group.rank_of(runtime.rank()).expect("only a member makes a communicator"),
            is_inter: remote.is_some(),
            peers: remote.unwrap_or_else(|| group.clone()),
            group,
            host: OnceLock::new(),
            hosts: OnceLock::new(),
        };
        Self::with_members(Arc::new(members), context)
    }

    fn with_members(members: Arc<Members>, context: u64) -> Self {
        let (tags, seat, turn) = Default::default();
        Self(Arc::new(Inner { members, context: context.into(), tags, seat, turn }))
    }

    /// This rank's engine.
    #[inline]
    pub fn runtime(&self) -> &Runtime {
        &self.0.members.runtime
    }

    /// This rank's position in [`group`](Self::group).
    #[inline]
    pub fn rank(&self) -> u32 {
        self.0.members.rank
    }

    /// The number of ranks in [`group`](Self::group).
    #[inline]
    pub fn size(&self) -> u32 {
        self.group().len()
    }

    /// The members; of an intercommunicator, those on this side.
    #[inline]
    pub fn group(&self) -> &Group {
        &self.0.members.group
    }

    /// The other side, if this is an intercommunicator.
    #[inline]
    pub fn remote_group(&self) -> Option<&Group> {
        self.is_inter().then(|| self.peers())
    }

    /// Whether this joins two groups.
    #[inline]
    pub fn is_inter(&self) -> bool {
        self.0.members.is_inter
    }

    /// The number that all members know this communicator by.
    #[inline]
    pub fn context(&self) -> u64 {
        self.0.context.load(Ordering::Relaxed)
    }

    /// What names and reports know it by.
    #[inline]
    pub fn object(&self) -> Object {
        Object::Comm(self.context())
    }

    /// A wait for its peer `rank`, or for any.
    pub fn awaiting(&self, rank: Option<u32>) -> Awaited {
        Awaited::peer(Some(self.object()), rank.and_then(|rank| self.peers().world_rank(rank)))
    }

    /// Keeps other threads that take it out of the collectives, for a face that cannot leave that to the program.
    pub(crate) fn take_turn(&self) -> MutexGuard<'_, ()> {
        lock(&self.0.turn)
    }

    /// The ranks on this host, ascending, this one included.
    pub fn neighbours(&self) -> &[u32] {
        &self.host().ranks
    }

    /// Compares the contexts, the members and their order.
    pub fn compare(&self, other: &Self) -> Likeness {
        let remote = match (self.remote_group(), other.remote_group()) {
            _ if self.context() == other.context() => return Likeness::Identical,
            (None, None) => Likeness::Identical,
            (Some(ours), Some(theirs)) => ours.compare(theirs),
            _ => Likeness::Unequal,
        };
        let local = self.group().compare(other.group());
        local.max(remote).max(Likeness::Congruent)
    }

    fn host(&self) -> &Host {
        self.0.members.host.get_or_init(|| {
            let (group, on_host) = (self.group(), self.runtime().neighbours());
            let mut ranks: Box<[u32]> = on_host.iter().filter_map(|&n| group.rank_of(n)).collect();
            ranks.sort_unstable();
            Host {
                group: Group::of(ranks.iter().map(|&rank| group.member(rank))),
                position: ranks.partition_point(|&rank| rank < self.rank()) as u32,
                ranks,
            }
        })
    }

    #[inline]
    fn subcontext(&self, which: Subcontext) -> u64 {
        self.context() + which as u64
    }

    /// The member at `rank` of `group`, ready for a blocking collective among `group`.
    fn team_of<'a>(&'a self, group: &'a Group, rank: u32) -> Team<'a> {
        Team::new(self.runtime(), group, rank, self.subcontext(Subcontext::Collectives))
    }

    /// This side's members, ready for a blocking collective.
    #[inline(always)]
    pub(crate) fn team(&self) -> Team<'_> {
        self.team_of(self.group(), self.rank())
    }

    fn group_among(&self, among: Among) -> &Group {
        if among == Among::All { self.group() } else { &self.host().group }
    }

    /// The members on this host: the lower of the `tiers`, unless each rank counts as having its own host.
    fn among_neighbours<'a>(&'a self, tiers: Tiers<'a>) -> Tiers<'a> {
        let Host { group, position, .. } = self.host();
        let is_lower = tiers.near().group() == group;
        if is_lower { tiers.lower() } else { Tiers::flat(tiers.all.among(group, *position)) }
    }

    /// The tiers of `team`, which has all of this side's members. They use messages alone.
    #[inline(always)]
    pub(crate) fn tiers<'a>(&'a self, team: Team<'a>) -> Tiers<'a> {
        Tiers::new(team, self.hosts())
    }

    #[inline(always)]
    fn hosts(&self) -> &Hosts {
        self.0.members.hosts.get_or_init(|| Hosts::new(self.runtime(), self.group()))
    }

    /// Runs a blocking collective among this side's members, who meet in shared memory where they can.
    #[inline(never)]
    pub(crate) fn meet<T>(
        &self,
        call: &str,
        algorithm: impl AsyncFnOnce(Tiers<'_>) -> Result<T>,
    ) -> Result<T> {
        let seat = self.0.seat.get().map_or_else(|| self.take_seat(call), Ok)?;
        let what = Call(call, self);
        let tiers = self.tiers(self.team().blocking(&what)).seated(seat.as_ref());
        self.runtime().block_on(&what, algorithm(tiers))
    }

    /// Runs a blocking collective on an intercommunicator.
    #[inline(never)]
    fn across<T>(
        &self,
        call: &str,
        algorithm: impl AsyncFnOnce(&Sides<'_>) -> Result<T>,
    ) -> Result<T> {
        self.meet(call, async |own| algorithm(&Sides::new(own, self.peers())).await)
    }

    /// Runs a blocking collective that has no use for shared memory.
    #[inline(never)]
    pub(crate) fn by_messages(
        &self,
        call: &str,
        algorithm: impl AsyncFnOnce(Tiers<'_>) -> Result<()>,
    ) -> Result<()> {
        let what = Call(call, self);
        self.runtime().block_on(&what, algorithm(self.tiers(self.team().blocking(&what))))
    }

    /// Runs a blocking collective as one meeting, if all members have their seats at one board and the
    /// `algorithm` suits that.
    #[inline(always)]
    fn try_meeting(
        &self,
        call: &str,
        algorithm: impl FnOnce(Meeting<'_>) -> Option<Result<()>>,
    ) -> Option<Result<()>> {
        let seat = self.0.seat.get()?.as_ref().filter(|seat| seat.members() == self.size())?;
        let what = Call(call, self);
        let outcome = self.runtime().block_in(
            &what,
            #[inline(always)]
            || algorithm(Meeting::new(self.team(), seat, &what)).transpose(),
        );
        outcome.transpose()
    }

    #[cold]
    fn take_seat(&self, call: &str) -> Result<&Option<Seat>> {
        let near = self.tiers(self.team()).near();
        let seat = match self.hosts() {
            Hosts::One | Hosts::Several(_) if near.size() > 1 => {
                self.block_on(call, Seat::take(near))?
            }
            _ => None,
        };
        Ok(self.0.seat.get_or_init(|| seat))
    }

    /// Refuses a `call` that has no meaning on an intercommunicator.
    #[inline]
    pub fn ensure_intra(&self, call: &str) -> Result<()> {
        ensure!(
            !self.is_inter(),
            Communicator,
            "{call} needs an intracommunicator; merge the intercommunicator first"
        );
        Ok(())
    }

    /// Runs `future` to its end. `call` names it in reports of what each rank waits for.
    pub(crate) fn block_on<T>(
        &self,
        call: &str,
        future: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let _wait = self.runtime().time_wait(|| self.awaiting(None));
        self.runtime().block_on(&Call(call, self), future)
    }
}

/// The name of a call on a communicator.
struct Call<'a>(&'a str, &'a Comm);

impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.0, self.1)
    }
}

impl fmt::Display for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.runtime().node().names.label(self.object()))?;
        if self.context() == WORLD_CONTEXT {
            Ok(())
        } else {
            write!(f, " of {} ranks", self.size())
        }
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Comm")
            .field("context", &self.context())
            .field("rank", &self.rank())
            .field("group", self.group())
            .finish_non_exhaustive()
    }
}
