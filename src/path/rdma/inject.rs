//! The fast path of a small put: one copy into a slot, and one write. It needs no transfer and no queue.

use super::{MAX_PIECES, Owner, Piece, Rdma};
use crate::link::Lane;
use crate::memory::HostBlock;
use crate::path::Rails;
use crate::protocol::{TargetId, TargetMut};

impl Rdma {
    /// Starts a put from a copy of `source`, unless anything is in its way.
    #[inline(always)]
    pub fn inject(
        &mut self,
        id: TargetId,
        target: &mut TargetMut<'_>,
        source: HostBlock,
        offset: usize,
        rails: &mut Rails,
    ) -> Option<()> {
        let (peer, remote) =
            (target.peer(), target.remote().filter(|_| target.has_direct_access())?);
        let (queue, staging) = (self.queues.get_mut(peer)?, self.staging.as_mut()?);
        let channel = target.link_mut().channel_mut()?;
        let has_room = queue.injected < MAX_PIECES && queue.waiting.is_empty();
        let lane = channel.lane_for_short_rdma().filter(|_| has_room)?;
        let (slot, local) = staging.take(source.len(), &mut queue.share)?;
        local.copy_from(source);
        channel.begin_rdma(lane, local.len());
        queue.injected += 1;
        let (owner, slot) = (Owner::Injected(id, target.begin_rdma()), Some(slot));
        let piece = Piece { owner, writes: true, local, remote, offset, slot, failures: (0, 0) };
        match rails.post(peer, lane, piece, staging.region(lane.rail)) {
            Ok(None) => {}
            Ok(Some(piece)) => self.end_injected(lane, piece, target, rails),
            Err(piece) => self.take_back(peer, lane, piece, target.links()),
        }
        Some(())
    }

    #[inline(never)]
    pub(super) fn end_injected(
        &mut self,
        lane: Lane,
        piece: Piece,
        target: &mut TargetMut<'_>,
        rails: &mut Rails,
    ) {
        let (Owner::Injected(_, generation), peer) = (piece.owner, target.peer()) else {
            unreachable!("the piece is a whole put")
        };
        target.links().channel(peer).end_rdma(lane, piece.local.len(), true);
        self.count(target, lane, true, piece.local.len(), rails);
        self.free_slot(peer, &piece).injected -= 1;
        target.end_rdma(generation, None);
    }
}
