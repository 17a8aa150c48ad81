//! Which calls a window's epochs allow. This is a state machine with no I/O.

use crate::Result;
use crate::error::{ensure, error};
use crate::part::LockKind;
use crate::part::gate::Demand;
use crate::window::Assert;

/// How a lock is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    /// A call is still taking it, or is releasing it.
    InTransit,
    /// The caller has promised that there is no need.
    ByPromise,
    /// In the target's control block.
    Directly,
    /// With a place in the host's gate: all that `lock_all` has, and a writer's beside the part's lock.
    InGate,
    /// By the target's engine.
    ByMessage,
}

/// A lock of this origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Held {
    pub rank: u32,
    pub kind: LockKind,
    pub hold: Hold,
}

/// What must happen before the first operation of an epoch goes to a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Active,
    Passive,
    AfterPost,
}

#[derive(Debug, Default)]
enum Mode {
    #[default]
    Idle,
    /// A fence opens an epoch only if an operation follows it.
    Fenced {
        used: bool,
    },
    Started,
    Locked,
    LockedAll(Hold),
    Freed,
}

#[derive(Debug, Default)]
pub struct EpochState {
    mode: Mode,
    /// The targets of `start`, ascending, each with whether its post has come.
    targets: Vec<(u32, bool)>,
    locks: Vec<Held>,
    /// The targets that have been opened, unless under a lock of their own.
    opened: Vec<u32>,
    /// Whether the window is posted, and how many origins all its posts have named.
    posted: bool,
    origins: u32,
    fences: u32,
}

impl EpochState {
    fn state(&self) -> String {
        match self.mode {
            Mode::Idle | Mode::Fenced { used: false } if self.posted => {
                "the window is posted; wait first".into()
            }
            Mode::Idle | Mode::Fenced { used: false } => "no epoch is open".into(),
            Mode::Fenced { used: true } => "a fence epoch has operations; fence first".into(),
            Mode::Started => "a start epoch is open; complete it first".into(),
            Mode::Locked => {
                let ranks: Vec<_> =
                    self.locks.iter().take(8).map(|lock| lock.rank.to_string()).collect();
                format!("the only epochs open are locks on rank {}", ranks.join(", "))
            }
            Mode::LockedAll(_) => "a lock_all epoch is open; unlock_all first".into(),
            Mode::Freed => "the window has been freed".into(),
        }
    }

    #[inline]
    fn require(&self, allowed: bool, call: &str) -> Result<()> {
        ensure!(allowed, RmaSync, "{call} is not allowed now: {}", self.state());
        Ok(())
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        matches!(self.mode, Mode::Idle | Mode::Fenced { used: false })
    }

    #[inline]
    fn position(&self, rank: u32) -> Option<usize> {
        self.locks.iter().rposition(|lock| lock.rank == rank)
    }

    #[inline]
    pub fn is_passive(&self) -> bool {
        matches!(self.mode, Mode::Locked | Mode::LockedAll(_))
    }

    /// `rank` has been opened. Unless it has a lock of its own, it is closed with all the others.
    #[inline]
    pub fn note_opened(&mut self, rank: u32) {
        if !matches!(self.mode, Mode::Locked) {
            self.opened.push(rank);
        }
    }

    /// The targets to close at the end of a fence, start or lock_all epoch.
    #[inline]
    pub fn take_opened(&mut self) -> impl Iterator<Item = u32> {
        self.opened.drain(..)
    }

    pub fn check_closed(&self, call: &str) -> Result<()> {
        self.require(self.is_idle() && !self.posted, call)
    }

    pub fn free(&mut self) {
        self.mode = Mode::Freed;
    }

    /// Whether, and after what, the operation `verb` may go to `rank`.
    pub fn admit(&mut self, verb: &str, rank: u32) -> Result<Admission> {
        let held = self.position(rank).map(|index| self.locks[index].hold);
        let admission = match &mut self.mode {
            Mode::Fenced { used } => {
                *used = true;
                Some(Admission::Active)
            }
            Mode::Started => {
                let index = self.targets.binary_search_by_key(&rank, |&(rank, _)| rank);
                let outside = |_| {
                    error!(
                        RmaSync,
                        "{verb} names rank {rank}, which is not in the group given to start"
                    )
                };
                Some(if self.targets[index.map_err(outside)?].1 {
                    Admission::Active
                } else {
                    Admission::AfterPost
                })
            }
            Mode::Locked => {
                held.filter(|&hold| hold != Hold::InTransit).map(|_| Admission::Passive)
            }
            Mode::LockedAll(hold) => (*hold != Hold::InTransit).then_some(Admission::Passive),
            Mode::Idle | Mode::Freed => None,
        };
        admission.ok_or_else(|| match self.mode {
            Mode::Idle => error!(
                RmaSync,
                "{verb} on rank {rank} is outside an epoch; call fence, start or lock first"
            ),
            _ => error!(RmaSync, "{verb} on rank {rank} is outside an epoch: {}", self.state()),
        })
    }

    /// Returns the number of fences so far, this one included.
    pub fn fence(&mut self, assert: Assert) -> Result<u32> {
        self.require(
            matches!(self.mode, Mode::Idle | Mode::Fenced { .. }) && !self.posted,
            "fence",
        )?;
        self.mode = if assert.no_succeed { Mode::Idle } else { Mode::Fenced { used: false } };
        self.fences = self.fences.wrapping_add(1);
        Ok(self.fences)
    }

    pub fn start(&mut self, ranks: &[u32], assert: Assert) -> Result<()> {
        self.require(self.is_idle(), "start")?;
        self.mode = Mode::Started;
        self.targets.clear();
        self.targets.extend(ranks.iter().map(|&rank| (rank, assert.no_check)));
        self.targets.sort_unstable();
        Ok(())
    }

    /// The targets of an open `start` epoch whose post has not been taken.
    pub fn unposted(&self) -> impl Iterator<Item = u32> {
        let targets = self.targets.iter().filter(|_| matches!(self.mode, Mode::Started));
        targets.filter(|&&(_, posted)| !posted).map(|&(rank, _)| rank)
    }

    /// Whether the post of `rank` has been taken. If not, `take` tries to.
    pub fn has_post(&mut self, rank: u32, take: impl FnOnce() -> bool) -> bool {
        let Ok(index) = self.targets.binary_search_by_key(&rank, |&(rank, _)| rank) else {
            return true;
        };
        self.targets[index].1 = self.targets[index].1 || take();
        self.targets[index].1
    }

    /// Ends the epoch of `start`. Returns its targets, each with whether its post has been taken.
    pub fn complete(&mut self) -> Result<&[(u32, bool)]> {
        self.require(matches!(self.mode, Mode::Started), "complete without start")?;
        self.mode = Mode::Idle;
        Ok(&self.targets)
    }

    pub fn unlock_all(&mut self) {
        self.mode = Mode::Idle;
    }

    pub fn post(&mut self, origins: u32) -> Result<()> {
        self.require(
            !self.posted && !matches!(self.mode, Mode::Fenced { used: true } | Mode::Freed),
            "post",
        )?;
        if self.is_idle() {
            self.mode = Mode::Idle;
        }
        (self.posted, self.origins) = (true, self.origins.wrapping_add(origins));
        Ok(())
    }

    /// The count of completions at which the exposure epoch ends.
    pub fn completions_due(&self, call: &str) -> Result<u32> {
        ensure!(self.posted, RmaSync, "{call} is not allowed now: the window is not posted");
        Ok(self.origins)
    }

    pub fn end_exposure(&mut self) {
        self.posted = false;
    }

    /// Returns how much the lock is needed: pressingly, if it follows an exclusive one.
    #[inline]
    pub fn lock(&mut self, lock: Held) -> Result<Demand> {
        self.require(self.is_idle() || matches!(self.mode, Mode::Locked), "lock")?;
        ensure!(
            self.position(lock.rank).is_none(),
            RmaSync,
            "rank {} is locked already",
            lock.rank
        );
        let excludes =
            |held: &Held| held.kind == LockKind::Exclusive && held.hold != Hold::InTransit;
        let demand = if self.locks.iter().any(excludes) { Demand::Pressing } else { Demand::Plain };
        self.lock_first(lock);
        Ok(demand)
    }

    /// As [`lock`](Self::lock), where the window [is idle](Self::is_idle) and so nothing can fail.
    #[inline(always)]
    pub fn lock_first(&mut self, lock: Held) {
        self.mode = Mode::Locked;
        self.locks.push(lock);
    }

    /// Ends the epoch on `rank`, if that is the only one and its lock is held directly.
    #[inline(always)]
    pub fn unlock_only(&mut self, rank: u32) -> Option<LockKind> {
        let (Mode::Locked, &[only]) = (&self.mode, &self.locks[..]) else { return None };
        (only.rank == rank && only.hold == Hold::Directly).then(|| {
            self.locks.clear();
            self.mode = Mode::Idle;
            only.kind
        })
    }

    /// The lock on `rank` that `lock` has taken, or is taking.
    #[inline]
    pub fn held(&mut self, rank: u32) -> Option<&mut Held> {
        self.position(rank).map(|index| &mut self.locks[index])
    }

    /// Gives the caller, and no other, the lock on `rank` to release.
    #[inline]
    pub fn begin_unlock(&mut self, rank: u32) -> Result<Held> {
        let lock = self.held(rank).filter(|lock| lock.hold != Hold::InTransit);
        let lock =
            lock.map(|lock| std::mem::replace(lock, Held { hold: Hold::InTransit, ..*lock }));
        lock.ok_or_else(|| {
            error!(RmaSync, "unlock of rank {rank} has no lock to release: {}", self.state())
        })
    }

    #[inline]
    pub fn unlock(&mut self, rank: u32) {
        self.position(rank).map(|index| self.locks.swap_remove(index));
        if self.locks.is_empty() {
            self.mode = Mode::Idle;
        }
    }

    /// Begins an epoch that admits nothing until its lock [is held](Self::hold_all).
    pub fn lock_all(&mut self) -> Result<()> {
        self.require(self.is_idle(), "lock_all")?;
        self.mode = Mode::LockedAll(Hold::InTransit);
        Ok(())
    }

    pub fn hold_all(&mut self, hold: Hold) {
        self.mode = Mode::LockedAll(hold);
    }

    /// Gives the caller, and no other, the lock of `lock_all` to release.
    pub fn begin_unlock_all(&mut self) -> Result<Hold> {
        let hold = if let Mode::LockedAll(hold) = self.mode { hold } else { Hold::InTransit };
        self.require(hold != Hold::InTransit, "unlock_all without lock_all")?;
        self.mode = Mode::LockedAll(Hold::InTransit);
        Ok(hold)
    }

    /// Fails unless a passive epoch covers `rank`, or any target if there is none.
    pub fn check_flush(&self, rank: Option<u32>) -> Result<()> {
        let covered = match (&self.mode, rank) {
            (Mode::Locked, Some(rank)) => self.position(rank).is_some(),
            _ => self.is_passive(),
        };
        let whom = || rank.map_or_else(|| "all ranks".into(), |rank| format!("rank {rank}"));
        ensure!(covered, RmaSync, "flush of {} needs a lock, but {}", whom(), self.state());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shared(rank: u32) -> Held {
        Held { rank, kind: LockKind::Shared, hold: Hold::Directly }
    }

    #[test]
    fn a_fence_opens_an_epoch_only_once_it_is_used() {
        let mut epochs = EpochState::default();
        assert!(epochs.admit("put", 0).is_err());
        epochs.fence(Assert::default()).unwrap();
        epochs.check_closed("free").unwrap();
        assert_eq!(epochs.admit("put", 0), Ok(Admission::Active));
        assert!(epochs.check_closed("free").is_err());
        assert!(epochs.lock(shared(0)).is_err());
        epochs.fence(Assert { no_succeed: true, ..Assert::default() }).unwrap();
        assert!(epochs.admit("put", 0).is_err());
    }

    #[test]
    fn a_lock_covers_its_own_rank_alone() {
        let mut epochs = EpochState::default();
        epochs.lock(shared(1)).unwrap();
        epochs.lock(shared(2)).unwrap();
        assert!(epochs.lock(shared(1)).is_err());
        epochs.unlock(1);
        assert!(epochs.admit("put", 1).is_err() && epochs.check_flush(Some(1)).is_err());
        assert_eq!(epochs.admit("put", 2), Ok(Admission::Passive));
        assert!(epochs.fence(Assert::default()).is_err());
    }

    #[test]
    fn start_admits_its_group_after_their_posts() {
        let mut epochs = EpochState::default();
        epochs.start(&[3, 1], Assert::default()).unwrap();
        assert_eq!(epochs.admit("put", 3), Ok(Admission::AfterPost));
        assert!(epochs.admit("put", 2).is_err());
    }
}
