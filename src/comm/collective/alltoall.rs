//! Collectives in which every rank has a block for every other.
//!
//! With no blocks to send, those received replace them in place.

use super::Team;
use super::data::{Blocks, Scratch, copy};
use super::gather::FAN_OUT;
use crate::error::Result;
use crate::memory::ValidBuffer;

/// Blocks of up to this many bytes cost less to forward than to send in messages of their own.
const SMALL_BLOCK: usize = 256;

impl Team<'_> {
    pub(super) async fn alltoall<'b>(
        self,
        send: Option<Blocks<'b>>,
        recv: Blocks<'b>,
    ) -> Result<()> {
        let each =
            |blocks: Blocks<'b>| (0..self.size()).map(|rank| blocks.one(rank)).collect::<Vec<_>>();
        if recv.one(0).len() <= SMALL_BLOCK && self.size() >= 8 {
            self.forward_blocks(send.unwrap_or(recv), recv).await
        } else {
            self.alltoallv(send.map(each).as_deref(), &each(recv)).await
        }
    }

    pub(super) async fn alltoallv(
        self,
        send: Option<&[ValidBuffer<'_>]>,
        recv: &[ValidBuffer<'_>],
    ) -> Result<()> {
        if let Some(send) = send {
            return self.exchange_blocks(send, recv).await;
        }
        let (staging, offsets) = Scratch::for_blocks(recv)?;
        let packed = staging.get();
        let saved: Vec<ValidBuffer> =
            (offsets.windows(2)).map(|ends| packed.elements(ends[0]..ends[1])).collect();
        for (&to, &from) in saved.iter().zip(recv) {
            copy(to, from)?;
        }
        self.exchange_blocks(&saved, recv).await
    }

    /// Sends each block that is not empty straight to its rank.
    async fn exchange_blocks(
        self,
        send: &[ValidBuffer<'_>],
        recv: &[ValidBuffer<'_>],
    ) -> Result<()> {
        copy(recv[self.rank() as usize], send[self.rank() as usize])?;
        for first in (1..self.size()).step_by(FAN_OUT) {
            let mut round = self.round();
            for distance in (first..self.size()).take(FAN_OUT) {
                let (to, from) = (self.after(distance), self.before(distance));
                if recv[from as usize].len() > 0 {
                    round.recv(from, recv[from as usize]);
                }
                if send[to as usize].len() > 0 {
                    round.send(to, send[to as usize]);
                }
            }
            round.finish().await?;
        }
        Ok(())
    }

    /// Bruck's algorithm. Slot `i` holds a block that travels `i` ranks in all, and it hops in
    /// the round of each bit that is set in `i`.
    async fn forward_blocks(self, send: Blocks<'_>, recv: Blocks<'_>) -> Result<()> {
        let (size, each) = (self.size(), recv.one(0).len());
        // After the slots come two boxes, for the at most `size / 2` blocks that hop in a round.
        let staging = Scratch::new(2 * size as usize * each)?;
        let (slots, outbox, inbox) = (Blocks { all: staging.get(), each }, size, size + size / 2);
        for slot in 0..size {
            copy(slots.one(slot), send.one(self.after(slot)))?;
        }
        for hop in self.distances() {
            let hopping = || (0..size).filter(|slot| slot & hop != 0);
            for (index, slot) in (outbox..).zip(hopping()) {
                copy(slots.one(index), slots.one(slot))?;
            }
            let filled = |first| slots.of(first..first + hopping().count() as u32);
            self.exchange(self.after(hop), filled(outbox), self.before(hop), filled(inbox)).await?;
            for (index, slot) in (inbox..).zip(hopping()) {
                copy(slots.one(slot), slots.one(index))?;
            }
        }
        (0..size).try_for_each(|slot| copy(recv.one(self.before(slot)), slots.one(slot)))
    }
}
