//! Atomics that a NIC applies, on a window whose ranks have all asked for that.
//!
//! Two NICs, or a NIC and a CPU, are not atomic with each other. So every rank, a neighbour and the
//! target itself included, reaches a target through the same one rail, past the links. Each word is
//! one round trip, and is complete before the next starts, which keeps their order.

use std::sync::{Arc, OnceLock};

use farside_datatype::{Op, Primitive};
use farside_fabric::transport::{Atomic, AtomicOp, RailInfo};

use super::{Rails, Rdma};
use crate::Result;
use crate::error::{ensure, error};
use crate::link::Lane;
use crate::part::{Reduction, Transfer, Verb};
use crate::protocol::TargetMut;
use crate::stats::Traffic;

/// Receives the old value of the word, or `None` if the atomic has failed.
pub(super) type Fetched = Arc<OnceLock<Option<u64>>>;

/// One word of a transfer.
pub struct NicAtomic {
    /// Where it lies in the packed stream, and in the target's part.
    position: usize,
    offset: usize,
    width: usize,
    op: AtomicOp,
    fetched: Option<Fetched>,
}

/// The words of `transfer`, which is in bounds, if a NIC can update them all.
pub fn nic_words<'a>(transfer: &'a Transfer<'a>) -> Result<impl Iterator<Item = NicAtomic> + 'a> {
    use Primitive::{I32, I64, U32, U64};
    let Transfer { verb, source, place, len, .. } = *transfer;
    let Reduction { op, primitive } = match verb {
        Verb::Accumulate(how) | Verb::GetAccumulate(how) => how,
        _ => Reduction {
            op: Op::Replace,
            primitive: place.layout.primitive().unwrap_or(Primitive::Byte),
        },
    };
    ensure!(
        matches!((op, primitive), (Op::Sum | Op::Replace | Op::NoOp, I32 | I64 | U32 | U64)),
        Op,
        "under farside_nic_atomics a window takes only sum, replace, no-op and compare-and-swap on \
         32- and 64-bit integers, not {op} on {primitive}"
    );
    let width = primitive.size();
    let offsets = move || place.blocks(width).take(len / width).map(|word| word.start);
    for offset in offsets() {
        ensure!(
            offset % width == 0,
            Displacement,
            "a NIC atomic needs an offset that is a multiple of {width}, not {offset}"
        );
    }
    let operand = move |position| {
        let mut bytes = [0; 8];
        source.read(position, &mut bytes[..width]);
        u64::from_le_bytes(bytes)
    };
    Ok(offsets().zip((0..).step_by(width)).map(move |(offset, position)| {
        let op = match (verb, op) {
            (Verb::CompareSwap, _) => {
                AtomicOp::CompareSwap { new: operand(0), expected: operand(width) }
            }
            (_, Op::NoOp) => AtomicOp::Add(0),
            (_, Op::Sum) => AtomicOp::Add(operand(position)),
            _ => AtomicOp::Swap(operand(position)),
        };
        NicAtomic { position, offset, width, op, fetched: None }
    }))
}

impl NicAtomic {
    /// The rail for atomics and its network: the first close one on the lowest network, which all
    /// ranks can agree on.
    pub fn rail(rails: &[RailInfo]) -> Option<(u16, u64)> {
        let (rail, info) = (0..)
            .zip(rails)
            .filter(|(_, info)| !info.spare)
            .min_by_key(|(_, info)| info.network)?;
        info.limits.atomics.then_some((rail, info.network))
    }

    /// Posts it if it has not been, and returns the word's old value once that is here. The target's
    /// descriptor and cards are known. If it `is_overdue`, the target's host is probed.
    pub fn pursue(
        &mut self,
        target: &mut TargetMut<'_>,
        rdma: &mut Rdma,
        rails: &mut Rails,
        is_overdue: bool,
    ) -> Result<Option<u64>> {
        let (peer, rank) = (target.peer(), target.link().rank());
        // An atomic is never sent again, since it may have been applied.
        let lost = || {
            error!(
                PeerLost,
                "the rail for NIC atomics to rank {rank} is lost; the last may or may not have been applied"
            )
        };
        let (rail, network) = Self::rail(rails.infos()).ok_or_else(lost)?;
        let peer_rail = rails
            .cards_of(peer)
            .iter()
            .position(|card| !card.spec.spare && card.spec.network == network);
        let lane = Lane { rail, peer_rail: peer_rail.ok_or_else(lost)? as u16 };
        if let Some(old) = self.fetched.as_ref().and_then(|fetched| fetched.get()) {
            rdma.count(target, lane, true, Traffic::one(self.width), rails);
            return old.map(Some).ok_or_else(lost);
        }
        if rails.nics().is_none() {
            return Ok(None);
        }
        let part = target.remote_or(|keys| rails.add_remote(keys));
        let (endpoint, remote) = rails.reach(peer, part, lane).ok_or_else(lost)?;
        target.link_mut().channel_mut().into_iter().for_each(|channel| channel.want(lane));
        let connection = rails.connection(peer, lane).filter(|_| is_overdue);
        if let Some(Err(_)) = connection.and_then(|(transport, _)| transport.host_answers(endpoint))
        {
            return Err(lost());
        }
        if self.fetched.is_none() {
            self.fetched = rails.post_atomic(
                peer,
                lane,
                Atomic { endpoint, remote, offset: self.offset, width: self.width, op: self.op },
            )?;
        }
        Ok(None)
    }

    /// Stores the word's `old` value, if its transfer fetches.
    pub fn store(&self, transfer: &Transfer<'_>, old: u64) {
        if transfer.verb.fetches() {
            transfer.sink.write(self.position, &old.to_le_bytes()[..self.width]);
        }
    }
}
