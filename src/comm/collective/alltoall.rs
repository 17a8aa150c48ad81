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
        &self,
        send: Option<Blocks<'b>>,
        recv: Blocks<'b>,
    ) -> Result<()> {
        match send {
            _ if recv.one(0).len() <= SMALL_BLOCK && self.size() >= 8 => {
                self.forward_blocks(send.unwrap_or(recv), recv).await
            }
            Some(send) => self.exchange_blocks(|rank| send.one(rank), |rank| recv.one(rank)).await,
            None => {
                self.alltoallv(None, &Vec::from_iter((0..self.size()).map(|it| recv.one(it)))).await
            }
        }
    }

    pub(super) async fn alltoallv(
        &self,
        send: Option<&[ValidBuffer<'_>]>,
        recv: &[ValidBuffer<'_>],
    ) -> Result<()> {
        let into = |rank| recv[rank as usize];
        if let Some(send) = send {
            return self.exchange_blocks(|rank| send[rank as usize], into).await;
        }
        let (staging, offsets) = Scratch::for_blocks(recv)?;
        let saved =
            |rank| staging.get().elements(offsets[rank as usize]..offsets[rank as usize + 1]);
        (0..self.size()).try_for_each(|rank| copy(saved(rank), into(rank)))?;
        self.exchange_blocks(saved, into).await
    }

    /// Sends each block that is not empty straight to its rank.
    async fn exchange_blocks<'s, 'r>(
        &self,
        send: impl Fn(u32) -> ValidBuffer<'s>,
        recv: impl Fn(u32) -> ValidBuffer<'r>,
    ) -> Result<()> {
        copy(recv(self.rank()), send(self.rank()))?;
        for first in (1..self.size()).step_by(FAN_OUT) {
            let mut round = self.round();
            for distance in (first..self.size()).take(FAN_OUT) {
                let (to, from) = (self.after(distance), self.before(distance));
                let (data, into) = (send(to), recv(from));
                if into.len() > 0 {
                    round.recv(from, into);
                }
                if data.len() > 0 {
                    round.send(to, data);
                }
            }
            round.finish().await?;
        }
        Ok(())
    }

    /// Bruck's algorithm. Slot `i` holds a block that travels `i` ranks in all, and it hops in
    /// the round of each bit that is set in `i`.
    async fn forward_blocks(&self, send: Blocks<'_>, recv: Blocks<'_>) -> Result<()> {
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
