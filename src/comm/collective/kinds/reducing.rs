//! The collectives that combine data.

use std::ops::Range;

use super::{Collective, Root, check_in_place};
use crate::comm::Comm;
use crate::comm::collective::meeting::Sum;
use crate::comm::collective::{Meeting, Reduction, Sides, Terms, Tiers};
use crate::error::Result;

/// Leaves the reduction of every rank's terms in the root's result.
pub struct Reduce {
    /// Only the root has a result. On an intercommunicator, only the other side has terms.
    pub terms: Terms,
    /// The receiver.
    pub root: Root,
}

impl Collective for Reduce {
    const NAME: &str = "reduce";

    #[inline(always)]
    fn check(&self, comm: &Comm) -> Result<()> {
        self.root.check(comm)
    }

    fn reduction(&self) -> Option<&Reduction> {
        Some(self.terms.op())
    }

    #[inline(always)]
    fn meet(&self, meeting: Meeting<'_>) -> Option<Result<()>> {
        let Self { terms, root } = self;
        let result = (root.rank() == meeting.rank()).then(|| terms.result());
        Some(meeting.reduce(Sum::new(terms.op(), terms.mine(), result)?, false))
    }

    async fn within(&self, tiers: &Tiers<'_>) -> Result<()> {
        let Self { terms, root } = self;
        tiers.reduce(terms.mine(), terms.result(), terms.op(), root.rank()).await
    }

    async fn across(&self, sides: &Sides<'_>) -> Result<()> {
        sides.reduce(&self.terms, self.root).await
    }
}

/// Leaves the reduction of every rank's terms in every rank's result.
pub struct Allreduce(pub Terms);

impl Collective for Allreduce {
    const NAME: &str = "allreduce";

    #[inline(always)]
    fn check(&self, comm: &Comm) -> Result<()> {
        check_in_place(comm, self.0.is_in_place())
    }

    fn reduction(&self) -> Option<&Reduction> {
        Some(self.0.op())
    }

    #[inline(always)]
    fn meet(&self, meeting: Meeting<'_>) -> Option<Result<()>> {
        Some(meeting.reduce(Sum::new(self.0.op(), self.0.mine(), Some(self.0.result()))?, true))
    }

    async fn within(&self, tiers: &Tiers<'_>) -> Result<()> {
        tiers.allreduce(self.0.mine(), self.0.result(), self.0.op()).await
    }

    async fn across(&self, sides: &Sides<'_>) -> Result<()> {
        sides.allreduce(&self.0).await
    }
}

/// Reduces every rank's terms, and leaves a part of the elements at the start of each rank's result.
pub struct ReduceScatter<F> {
    /// The result has room for this rank's part.
    pub terms: Terms,
    /// The elements of a rank of this side. The parts follow each other, from the first element to the last.
    pub part: F,
}

impl<F: Fn(u32) -> Range<usize> + Send + Sync + 'static> Collective for ReduceScatter<F> {
    const NAME: &str = "reduce and scatter";

    fn check(&self, comm: &Comm) -> Result<()> {
        check_in_place(comm, self.terms.is_in_place())
    }

    fn reduction(&self) -> Option<&Reduction> {
        Some(self.terms.op())
    }

    async fn within(&self, tiers: &Tiers<'_>) -> Result<()> {
        let Self { terms, part } = self;
        let result = terms.result().elements(0..part(tiers.all.rank()).len());
        tiers.reduce_scatter(terms.mine(), part, result, terms.op()).await
    }

    async fn across(&self, sides: &Sides<'_>) -> Result<()> {
        sides.reduce_scatter(&self.terms, &self.part).await
    }
}

/// Leaves in each rank's result the reduction over the lower ranks.
pub struct Scan {
    /// An exclusive scan leaves rank 0's result alone.
    pub terms: Terms,
    /// Whether a rank's own terms count too.
    pub inclusive: bool,
}

impl Collective for Scan {
    const NAME: &str = "scan";

    fn check(&self, comm: &Comm) -> Result<()> {
        comm.ensure_intra(Self::NAME)
    }

    fn reduction(&self) -> Option<&Reduction> {
        Some(self.terms.op())
    }

    fn uses_board(&self) -> bool {
        false
    }

    async fn within(&self, tiers: &Tiers<'_>) -> Result<()> {
        let Self { terms, inclusive } = self;
        tiers.all.scan(terms.mine(), terms.result(), terms.op(), *inclusive).await
    }
}
