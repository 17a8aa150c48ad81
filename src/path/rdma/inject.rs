//! The fast path of a small put: one copy into a slot, from which it can be sent again, and one write.
//!
//! All that it needs is in one [`Way`], which its target's rank finds, and it changes nothing else. The
//! puts that have taken a way since the engine was last used otherwise are a *run*. That is *booked* as
//! one operation, while its writes are on the wire, and has landed when they all have. Only if its rail
//! has no quick way or something goes wrong is each put *promoted* to a [`Piece`], which recovery knows how to move.

use farside_fabric::transport::{RemoteRegion, Token};
use slab::Slab;

use super::{MAX_PIECES, Owner, Piece, Queue, Rdma, RdmaContext};
use crate::Path;
use crate::link::{Lane, PeerId};
use crate::memory::HostBlock;
use crate::part::{Extent, SmallOp};
use crate::path::Rails;
use crate::path::staging::{INJECTED, INJECTED_SLOTS};
use crate::protocol::{RemoteId, TargetId, TargetSpec};
use crate::stats::Traffic;

/// Targets whose ranks are equal modulo this take each other's place.
const WAYS: usize = u64::BITS as usize;

/// The planner's answer for small puts to one target, and what carrying it out takes.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Way {
    window: u64,
    rank: u32,
    extent: Extent,
    /// Its bit among the [unbooked](Rdma::unbooked). It is closed if that is 0.
    bit: u64,
    rail: u16,
    remote: RemoteRegion,
    /// The run that is not yet booked, and its bytes so far.
    run: u16,
    bytes: u32,
    /// How many more puts the run may have, and how many it could at first.
    room: u32,
    first_room: u32,
}

const CLOSED: Way = Way {
    window: 0,
    rank: 0,
    extent: Extent { size: 0, unit: 1 },
    bit: 0,
    rail: 0,
    remote: RemoteRegion(0),
    run: 0,
    bytes: 0,
    room: 0,
    first_room: 0,
};

impl Way {
    /// Its run is empty.
    fn refill(&mut self, queue: &Queue) {
        self.room = MAX_PIECES.saturating_sub(queue.injected) as u32;
        self.first_room = self.room;
    }
}

#[derive(Clone, Copy)]
struct Run {
    target: TargetId,
    peer: PeerId,
    lane: Lane,
    remote: RemoteId,
    /// Once it is booked: its generation, its puts, and those that have not landed.
    generation: u64,
    puts: usize,
    left: usize,
    /// Those that have landed without being promoted.
    landed: Traffic,
}

#[derive(Clone, Copy)]
struct Put {
    slot: HostBlock,
    offset: usize,
    /// 0 if the slot is free, or the put has been promoted.
    len: u16,
    run: u16,
    next_free: u32,
}

#[repr(C)]
pub(super) struct Injector {
    /// By slot.
    puts: [Put; INJECTED_SLOTS],
    ways: [Way; WAYS],
    first_free: u32,
    runs: Slab<Run>,
}

impl Injector {
    fn new(slots: HostBlock) -> Box<Self> {
        let puts = std::array::from_fn(|index| {
            let slot = slots.slice(index * INJECTED..(index + 1) * INJECTED);
            Put { slot, offset: 0, len: 0, run: 0, next_free: index as u32 + 1 }
        });
        Box::new(Self { ways: [CLOSED; WAYS], puts, first_free: 0, runs: Slab::new() })
    }

    /// Its run is empty.
    fn close(&mut self, index: usize) {
        if let Way { bit: 1.., run, .. } = std::mem::replace(&mut self.ways[index], CLOSED) {
            self.runs.remove(run.into());
        }
    }

    fn promote(&mut self, slot: usize) -> (PeerId, Lane, Piece) {
        let put = &mut self.puts[slot];
        let Run { peer, lane, remote, .. } = self.runs[put.run.into()];
        let local = put.slot.slice(0..std::mem::take(&mut put.len).into());
        let (owner, offset) = (Owner::Injected(slot as u16), put.offset);
        (
            peer,
            lane,
            Piece { owner, writes: true, local, remote, offset, slot: None, failures: (0, 0) },
        )
    }
}

impl Rdma {
    /// Takes the put `op`, if it is short and in bounds, and its target has a way with room. If its rail
    /// has not, the error is its slot, which must be [posted](Self::post_slot).
    #[inline(always)]
    pub fn inject(
        &mut self,
        window: u64,
        rank: u32,
        SmallOp { source, displacement, len, .. }: SmallOp,
        rails: &mut Rails,
    ) -> Option<Result<(), u32>> {
        let Injector { ways, puts, first_free, .. } = self.injector.as_deref_mut()?;
        let (way, index) = (&mut ways[rank as usize % WAYS], *first_free);
        if way.window != window || way.rank != rank || way.room == 0 || len > INJECTED {
            return None;
        }
        let (offset, put) = (way.extent.block(displacement, len)?, puts.get_mut(index as usize)?);
        let local = put.slot.slice(0..len);
        (put.offset, put.len, put.run) = (offset, len as u16, way.run);
        *first_free = put.next_free;
        way.room -= 1;
        way.bytes += len as u32;
        self.unbooked |= way.bit;
        local.copy_from(source);
        let is_posted = rails.inject(way.rail, local, (way.remote, offset), Token(index.into()));
        Some(if is_posted { Ok(()) } else { Err(index) })
    }

    /// Posts the put in `slot` in the ordinary way. Its run is booked.
    pub fn post_slot(&mut self, slot: u32, cx: &mut RdmaContext<'_>) {
        let injector = self.injector.as_mut().expect("it has injected");
        let (peer, _, piece) = injector.promote(slot as usize);
        // No transfer is cut while pieces wait, so each put lets one of their pieces in before it.
        let earlier = self.cut(peer, cx);
        self.queues.entry(peer).waiting.extend(earlier.into_iter().chain([piece]));
        self.advance(peer, cx);
    }

    /// Gives an open target a way, if the plan for its small puts is RDMA and nothing holds that up.
    pub fn open_way(&mut self, id: TargetId, cx: &mut RdmaContext<'_>) -> Option<()> {
        let (staging, mut target) = (self.staging.as_ref()?, cx.origin.target(id, cx.links));
        let TargetSpec { window, rank, peer, extent, .. } = *target.spec();
        let (extent, memory) =
            extent.zip(target.remote()).filter(|_| target.has_direct_access())?;
        let lane = target.link_mut().channel_mut()?.lane_for_short_rdma()?;
        let (_, remote) = cx.rails.reach(peer, memory, lane)?;
        let injector = self.injector.get_or_insert_with(|| Injector::new(staging.injected_slots()));
        let (index, traffic) = (rank as usize % WAYS, Traffic::default());
        injector.close(index);
        let run = Run {
            target: id,
            peer,
            lane,
            remote: memory,
            generation: 0,
            puts: 0,
            left: 0,
            landed: traffic,
        };
        let (run, rail) = (injector.runs.insert(run) as u16, lane.rail);
        injector.ways[index] =
            Way { window, rank, extent, bit: 1 << index, rail, remote, run, ..CLOSED };
        injector.ways[index].refill(self.queues.entry(peer));
        Some(())
    }

    /// The epoch of a target ends.
    #[inline]
    pub fn close_way(&mut self, window: u64, rank: u32) {
        let index = rank as usize % WAYS;
        if let Some(injector) = &mut self.injector
            && injector.ways[index].window == window
        {
            injector.close(index);
        }
    }

    /// Something has changed that any way may rest on.
    pub fn close_ways(&mut self) {
        self.injector.iter_mut().for_each(|it| (0..WAYS).for_each(|index| it.close(index)));
    }

    #[inline(always)]
    pub fn has_unbooked(&self) -> bool {
        self.unbooked != 0
    }

    /// Enters the open runs in the books of their targets and their lanes.
    #[inline(never)]
    pub fn book(&mut self, cx: &mut RdmaContext<'_>) {
        let Some(Injector { ways, runs, .. }) = self.injector.as_deref_mut() else { return };
        while self.unbooked != 0 {
            let way = &mut ways[self.unbooked.trailing_zeros() as usize];
            self.unbooked &= self.unbooked - 1;
            let (puts, bytes) = (way.first_room - way.room, std::mem::take(&mut way.bytes));
            let traffic = Traffic { operations: puts.into(), bytes: bytes.into() };
            let next = runs.insert(runs[way.run.into()]);
            let run = &mut runs[std::mem::replace(&mut way.run, next as u16).into()];
            let (queue, mut target) =
                (self.queues.entry(run.peer), cx.origin.target(run.target, cx.links));
            (run.generation, run.puts) = (target.begin_rdma(), puts as usize);
            run.left = run.puts;
            queue.injected += run.puts;
            way.refill(queue);
            target.add_traffic(Path::Rdma, traffic);
            cx.links.channel(run.peer).begin_rdma(run.lane, 0);
            cx.rails.polling.note(run.lane.rail, true);
        }
    }

    /// A put that has not been promoted is in its target's memory. Returns whether its run has ended.
    #[inline]
    pub fn landed(&mut self, Token(slot): Token, cx: &mut RdmaContext<'_>) -> bool {
        let injector = self.injector.as_mut().expect("it has injected");
        let Put { len, run, .. } = injector.puts[slot as usize];
        injector.runs[run.into()].landed += Traffic::one(len.into());
        self.longest = self.longest.max(len.into());
        self.end_put(slot as u16, cx)
    }

    /// The same for one that has been promoted, and has landed over `lane`.
    pub(super) fn landed_as_piece(
        &mut self,
        slot: u16,
        lane: Lane,
        len: usize,
        cx: &mut RdmaContext<'_>,
    ) {
        let injector = self.injector.as_ref().expect("it has injected");
        let Run { target, peer, .. } = injector.runs[injector.puts[usize::from(slot)].run.into()];
        cx.links.channel(peer).end_rdma(lane, len, true);
        self.count(
            &mut cx.origin.target(target, cx.links),
            lane,
            true,
            Traffic::one(len),
            cx.rails,
        );
        self.end_put(slot, cx);
    }

    #[inline]
    fn end_put(&mut self, slot: u16, cx: &mut RdmaContext<'_>) -> bool {
        let Injector { ways, puts, first_free, runs, .. } =
            self.injector.as_deref_mut().expect("it has injected");
        let put = &mut puts[usize::from(slot)];
        (put.len, put.next_free) = (0, std::mem::replace(first_free, slot.into()));
        let run = &mut runs[put.run.into()];
        run.left -= 1;
        if run.left > 0 {
            return false;
        }
        let Run { target, peer, lane, generation, puts, landed, .. } = runs.remove(put.run.into());
        cx.links.channel(peer).end_rdma(lane, 0, landed.operations == puts as u64);
        let (queue, mut target) = (self.queues.entry(peer), cx.origin.target(target, cx.links));
        queue.injected -= puts;
        queue.landed += puts as u64;
        let way = &mut ways[target.spec().rank as usize % WAYS];
        if way.bit != 0 && runs[way.run.into()].peer == peer {
            way.refill(queue);
        }
        target.end_rdma(generation, None);
        if landed.operations > 0 {
            self.count(&mut target, lane, true, landed, cx.rails);
        }
        true
    }

    /// Makes a piece of each put in flight.
    pub fn promote(&mut self, cx: &mut RdmaContext<'_>) {
        let Some(injector) = &mut self.injector else { return };
        for slot in 0..INJECTED_SLOTS {
            if injector.puts[slot].len > 0 {
                let (peer, lane, piece) = injector.promote(slot);
                cx.links.channel(peer).begin_rdma(lane, piece.local.len());
                cx.rails.adopt(Token(slot as u64), peer, lane, piece);
            }
        }
    }
}
