//! The collectives, as values: each holds its arguments, checks them, and names its algorithms.
//!
//! A buffer that is `None` is MPI's "in place". One that a rank has no use for is empty there.

mod moving;
mod reducing;

pub use moving::{Allgather, Alltoall, Barrier, Broadcast, Exchange, Gather, Scatter};
pub use reducing::{Allreduce, Reduce, ReduceScatter, Scan};

use super::{Meeting, Reduction, Sides, Tiers};
use crate::comm::Comm;
use crate::error::{Result, ensure, error};

/// One rank's part in a collective. Only a communicator calls these methods.
#[expect(async_fn_in_trait, reason = "no algorithm is `Send`; see `Detached`")]
pub trait Collective: Send + Sync + 'static {
    /// What reports call it.
    const NAME: &str;

    /// Refuses arguments that do not fit `comm`. The other methods count on it.
    fn check(&self, comm: &Comm) -> Result<()>;

    /// The operation, if it combines data.
    fn reduction(&self) -> Option<&Reduction> {
        None
    }

    /// Whether a blocking call gains from a board in shared memory.
    fn uses_board(&self) -> bool {
        true
    }

    /// Does all of it at a board that every rank has a seat at, or nothing.
    fn meet(&self, _: Meeting<'_>) -> Option<Result<()>> {
        None
    }

    /// The algorithm within one group.
    async fn within(&self, tiers: &Tiers<'_>) -> Result<()>;

    /// The algorithm on an intercommunicator.
    async fn across(&self, _: &Sides<'_>) -> Result<()> {
        unreachable!("`check` refuses an intercommunicator for {}", Self::NAME)
    }
}

/// Which rank is the root of a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root {
    /// The one with this rank; on an intercommunicator, of the other side.
    Rank(u32),
    /// On an intercommunicator, this rank.
    Here,
    /// On an intercommunicator, another rank of this side. This one has nothing to do.
    Beside,
}

impl Root {
    /// Whether it is this rank of `comm`.
    #[inline]
    pub fn is_here(self, comm: &Comm) -> bool {
        self == if comm.is_inter() { Self::Here } else { Self::Rank(comm.rank()) }
    }

    /// Whether this rank is one of those that the root gives to or takes from.
    #[inline]
    pub fn serves_this_rank(self) -> bool {
        matches!(self, Self::Rank(_))
    }

    /// Its rank within one group.
    #[inline(always)]
    fn rank(self) -> u32 {
        let Self::Rank(rank) = self else { unreachable!("`check` refuses it within one group") };
        rank
    }

    #[inline(always)]
    fn check(self, comm: &Comm) -> Result<()> {
        let size = comm.peers().len();
        match self {
            Self::Rank(rank) if rank >= size => {
                Err(error!(Root, "the root is rank {rank}, but the communicator has {size} ranks"))
            }
            Self::Here | Self::Beside if !comm.is_inter() => {
                Err(error!(Root, "the root must be a rank, except on an intercommunicator"))
            }
            _ => Ok(()),
        }
    }
}

/// Refuses to work `in_place` on an intercommunicator, where what a rank gets comes from the other side.
#[inline(always)]
fn check_in_place(comm: &Comm, in_place: bool) -> Result<()> {
    ensure!(
        !(in_place && comm.is_inter()),
        Buffer,
        "no rank of an intercommunicator works in place"
    );
    Ok(())
}
