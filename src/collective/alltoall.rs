//! Collectives in which every rank has a block for every other.
//!
//! # Safety
//! Every `unsafe fn` here needs its buffers to be readable or writable, as their roles say, and
//! otherwise unused, until it ends. With no blocks to send, those received replace them in place.

#![allow(unsafe_code)]

use farside_datatype::Buffer;

use super::Team;
use super::data::{Scratch, blocks, copy, elements};
use super::gather::FAN_OUT;
use crate::error::Result;

/// Blocks of up to this many bytes cost less to forward than to send in messages of their own.
const SMALL_BLOCK: usize = 256;

impl Team<'_> {
    /// `send` and `recv` are each the first of a block for every rank.
    pub(super) async unsafe fn alltoall(
        self,
        send: Option<Buffer<'_>>,
        recv: Buffer<'_>,
    ) -> Result<()> {
        let each = |first| -> Vec<Buffer> {
            (0..self.size()).map(|rank| blocks(first, rank..rank + 1)).collect()
        };
        // SAFETY: the caller's promise covers every block.
        unsafe {
            if recv.len() <= SMALL_BLOCK && self.size() >= 8 {
                self.forward_blocks(send.unwrap_or(recv), recv).await
            } else {
                self.alltoallv(send.map(each).as_deref(), &each(recv)).await
            }
        }
    }

    pub(super) async unsafe fn alltoallv(
        self,
        send: Option<&[Buffer<'_>]>,
        recv: &[Buffer<'_>],
    ) -> Result<()> {
        // SAFETY: the blocks are the caller's, or disjoint stretches of `staging`.
        unsafe {
            if let Some(send) = send {
                return self.exchange_blocks(send, recv).await;
            }
            let (mut staging, offsets) = Scratch::for_blocks(recv)?;
            let packed = staging.bytes();
            let saved: Vec<Buffer> =
                (offsets.windows(2)).map(|ends| elements(packed, ends[0]..ends[1])).collect();
            for (&to, &from) in saved.iter().zip(recv) {
                copy(to, from)?;
            }
            self.exchange_blocks(&saved, recv).await
        }
    }

    /// Sends each block that is not empty straight to its rank.
    async unsafe fn exchange_blocks(self, send: &[Buffer<'_>], recv: &[Buffer<'_>]) -> Result<()> {
        // SAFETY: each copy and message uses one of the caller's blocks on each side.
        unsafe {
            copy(recv[self.rank() as usize], send[self.rank() as usize])?;
            for first in (1..self.size()).step_by(FAN_OUT) {
                let mut round = self.round();
                for distance in (first..self.size()).take(FAN_OUT) {
                    let (to, from) = (self.after(distance), self.before(distance));
                    if !recv[from as usize].is_empty() {
                        round.recv(from, recv[from as usize]);
                    }
                    if !send[to as usize].is_empty() {
                        round.send(to, send[to as usize]);
                    }
                }
                round.finish().await?;
            }
        }
        Ok(())
    }

    /// Bruck's algorithm. Slot `i` holds a block that travels `i` ranks in all, and it hops in
    /// the round of each bit that is set in `i`.
    async unsafe fn forward_blocks(self, send: Buffer<'_>, recv: Buffer<'_>) -> Result<()> {
        let (size, len) = (self.size(), recv.len());
        let mut staging = Scratch::new(2 * size as usize * len)?;
        let first = elements(staging.bytes(), 0..len);
        let one = |first, index: u32| blocks(first, index..index + 1);
        let (outbox, inbox) = (one(first, size), one(first, size + size / 2));
        // SAFETY: `staging` has `size` slots, and then two boxes for the at most `size / 2` blocks
        // that hop in a round.
        unsafe {
            for slot in 0..size {
                copy(one(first, slot), one(send, self.after(slot)))?;
            }
            for hop in self.distances() {
                let hopping = || (0..size).filter(|slot| slot & hop != 0);
                for (index, slot) in (0..).zip(hopping()) {
                    copy(one(outbox, index), one(first, slot))?;
                }
                let filled = |first| blocks(first, 0..hopping().count() as u32);
                let (to, from) = (self.after(hop), self.before(hop));
                self.exchange(to, filled(outbox), from, filled(inbox)).await?;
                for (index, slot) in (0..).zip(hopping()) {
                    copy(one(first, slot), one(inbox, index))?;
                }
            }
            for slot in 0..size {
                copy(one(recv, self.before(slot)), one(first, slot))?;
            }
        }
        Ok(())
    }
}
