//! Lets a short operation join the last record to its target, if that is like it.
//!
//! The planner's answer for the record holds for the operation, which costs only its offset and its
//! bytes. All that it needs besides the link is in one entry, which its target's rank finds.

use slab::Slab;

use super::operations::Operation;
use super::{TargetId, TargetSpec};
use crate::link::{Links, PeerId};
use crate::part::{Extent, SmallOp};
use crate::stats::Traffic;
use crate::wire::{Field, MAX_HEAD, OFFSET, OpId};

/// Targets whose ranks are equal modulo this end each other's bursts.
const BURSTS: usize = 32;

struct Burst {
    window: u64,
    extent: Extent,
    peer: PeerId,
    target: TargetId,
    /// The operation that awaits the record's reply, if it has one.
    fetch: OpId,
    /// The bytes of each block, and the number that have joined the first.
    len: usize,
    joined: u64,
}

impl Burst {
    fn traffic(&self) -> (TargetId, Traffic) {
        (self.target, Traffic { operations: self.joined, bytes: self.joined * self.len as u64 })
    }
}

#[derive(Default)]
pub struct Bursts([Option<Burst>; BURSTS]);

/// What the operations of one record have in common. Their link keeps it while the record can grow.
#[inline(always)]
fn likeness(rank: u32, op: SmallOp) -> Option<u64> {
    let [verb, how, primitive] = op.verb.to_raw();
    let what = u32::from_le_bytes([u8::try_from(op.len).ok()?, verb, how, primitive]);
    Some(u64::from(rank) << 32 | u64::from(what))
}

impl Bursts {
    /// Lets others join `op`, which has just been written as a record. Returns the traffic of the burst
    /// that this ends, which is still to be counted.
    #[inline(always)]
    pub fn begin(
        &mut self,
        target: TargetId,
        spec: TargetSpec,
        op: SmallOp,
        fetch: OpId,
        links: &mut Links,
    ) -> Option<(TargetId, Traffic)> {
        let (TargetSpec { window, rank, peer, .. }, extent) = (spec, spec.extent?);
        links.leave_open(peer, likeness(rank, op)?);
        let burst = Burst { window, extent, peer, target, fetch, len: op.len, joined: 0 };
        self.0[rank as usize % BURSTS]
            .replace(burst)
            .filter(|ended| ended.joined > 0)
            .map(|ended| ended.traffic())
    }

    /// Does nothing, and returns `None`, unless `op` is in bounds and can join.
    #[inline(always)]
    pub fn join(
        &mut self,
        window: u64,
        rank: u32,
        op: SmallOp,
        operations: &mut Slab<Operation>,
        links: &mut Links,
    ) -> Option<()> {
        let SmallOp { verb, source, sink, displacement, len } = op;
        let burst =
            self.0[rank as usize % BURSTS].as_mut().filter(|burst| burst.window == window)?;
        let (link, key) = (&mut links[burst.peer], likeness(rank, op)?);
        let offset = burst.extent.block(displacement, len).filter(|_| link.is_open_under(key))?;
        if verb.fetches() && MAX_HEAD + (burst.joined as usize + 2) * len > link.batch_limit() {
            return None;
        }
        let fetch =
            if verb.fetches() { Some(operations.get_mut(burst.fetch.0 as usize)?) } else { None };
        let (at, sent) = link.extend(OFFSET + source.len())?.split_first_chunk_mut()?;
        *at = offset.to_ne_bytes();
        source.read(sent);
        burst.joined += 1;
        if let Some(fetch) = fetch {
            link.expect_longer_reply(len);
            fetch.expected.end += len;
            fetch.sink.push(sink);
        }
        Some(())
    }

    /// What awaits the reply to the record that an operation on `rank` has just joined.
    #[inline(always)]
    pub fn fetch(&self, rank: u32) -> OpId {
        self.0[rank as usize % BURSTS].as_ref().expect("it has been joined").fetch
    }

    /// The traffic on `window` that its targets have not counted yet.
    pub fn traffic(&self, window: u64) -> impl Iterator<Item = (TargetId, Traffic)> {
        self.0.iter().flatten().filter(move |burst| burst.window == window).map(Burst::traffic)
    }

    pub fn remove_window(&mut self, window: u64) {
        self.0.iter_mut().for_each(|burst| _ = burst.take_if(|burst| burst.window == window));
    }
}
