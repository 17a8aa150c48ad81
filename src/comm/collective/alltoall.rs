//! Collectives in which every rank has a block for every other.
//!
//! With no blocks to send, those received replace them in place.

use std::ops::Range;

use super::data::{Blocks, Scratch, copy};
use super::gather::FAN_OUT;
use super::{Parts, Team};
use crate::error::Result;
use crate::memory::ValidBuffer;

/// Blocks of up to this many bytes cost less to forward than to send in messages of their own.
const SMALL_BLOCK: usize = 256;

impl Team<'_> {
    pub(super) async fn alltoall(&self, send: Option<&Parts>, recv: &Parts) -> Result<()> {
        if let (Some(send), Some(recv)) = (send.unwrap_or(recv).as_equal(), recv.as_equal())
            && recv.one(0).len() <= SMALL_BLOCK
            && self.size() >= 8
        {
            return self.forward_blocks(send, recv).await;
        }
        let saved = send.is_none().then(|| recv.staging()).transpose()?;
        if let Some(saved) = &saved {
            (0..).zip(recv.iter()).try_for_each(|(rank, block)| copy(saved.one(rank), block))?;
        }
        let send = |rank| match &saved {
            Some(saved) => saved.one(rank),
            None => send.unwrap_or(recv).one(rank),
        };
        copy(recv.one(self.rank()), send(self.rank()))?;
        self.exchange_blocks(1..self.size(), send, |rank| recv.one(rank)).await
    }

    /// Sends each block that is not empty straight to its rank. It is for the ranks at these `distances` on a
    /// ring, which has as many places as the last one reaches.
    pub(super) async fn exchange_blocks<'s, 'r>(
        &self,
        distances: Range<u32>,
        send: impl Fn(u32) -> ValidBuffer<'s>,
        recv: impl Fn(u32) -> ValidBuffer<'r>,
    ) -> Result<()> {
        let places = distances.end;
        let after =
            |distance| Some((self.rank() + distance) % places).filter(|&it| it < self.size());
        for first in distances.step_by(FAN_OUT) {
            let mut round = self.round();
            for distance in (first..places).take(FAN_OUT) {
                if let Some(from) = after(places - distance).filter(|&it| recv(it).len() > 0) {
                    round.recv(from, recv(from));
                }
                if let Some(to) = after(distance).filter(|&it| send(it).len() > 0) {
                    round.send(to, send(to));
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
