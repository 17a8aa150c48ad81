//! The fast path of a small put: one copy into a slot, from which it can be sent again, and one write.
//!
//! All that it needs is in one [`Way`], which its target's rank finds, and it changes nothing else. The
//! puts that have taken a way since the engine was last used otherwise are a *run*. That is *booked* as
//! one operation, while its writes are on the wire, and has landed when they all have. Only if something
//! goes wrong is each put *promoted* to a [`Piece`], which recovery knows how to move.

use farside_fabric::transport::{self, Endpoint, Posted, Region, RemoteRegion, Token};
use slab::Slab;

use super::{MAX_PIECES, Owner, Piece, Rdma, RdmaContext};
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
/// The token of a put is its slot, above this.
pub const FIRST_TOKEN: u64 = 1 << 32;

/// The planner's answer for small puts to one target, and what carrying it out takes.
struct Way {
    window: u64,
    rank: u32,
    extent: Extent,
    rail: u16,
    endpoint: Endpoint,
    region: Option<Region>,
    remote: RemoteRegion,
    /// The run that is not yet booked, what it has so far, and the most puts that it may have.
    run: u16,
    traffic: Traffic,
    room: u64,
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
    offset: usize,
    /// 0 if the slot is free, or the put has been promoted.
    len: u16,
    run: u16,
    next_free: u16,
}

pub(super) struct Injector {
    ways: [Option<Way>; WAYS],
    /// By slot.
    puts: [Put; INJECTED_SLOTS],
    first_free: u16,
    slots: HostBlock,
    runs: Slab<Run>,
}

impl Injector {
    pub fn new(slots: HostBlock) -> Box<Self> {
        let free = |slot| Put { offset: 0, len: 0, run: 0, next_free: slot as u16 + 1 };
        let (ways, puts) = ([const { None }; WAYS], std::array::from_fn(free));
        Box::new(Self { ways, puts, first_free: 0, slots, runs: Slab::new() })
    }

    /// Its run is empty.
    fn close(&mut self, index: usize) {
        self.ways[index].take().into_iter().for_each(|way| _ = self.runs.remove(way.run.into()));
    }
}

#[inline(always)]
fn slot_bytes(slots: HostBlock, slot: usize, len: usize) -> HostBlock {
    slots.slice(slot * INJECTED..slot * INJECTED + len)
}

/// A put that has ended as it was injected, and why if it has failed.
pub struct Surprise(pub Token, pub Option<Box<farside_fabric::Error>>);

impl Rdma {
    /// Starts the put `op`, if it is short and in bounds, and its target has a way with room.
    #[inline(always)]
    pub fn inject(
        &mut self,
        window: u64,
        rank: u32,
        SmallOp { source, displacement, len, .. }: SmallOp,
        rails: &mut Rails,
    ) -> Option<Result<(), Surprise>> {
        let Injector { ways, puts, first_free, slots, .. } = self.injector.as_deref_mut()?;
        let (index, slot) = (rank as usize % WAYS, usize::from(*first_free));
        let way = ways[index].as_mut().filter(
            #[inline(always)]
            |way| way.window == window && way.rank == rank && way.traffic.operations < way.room,
        )?;
        if len > INJECTED {
            return None;
        }
        let offset = way.extent.block(displacement, len)?;
        let (put, local) = (puts.get_mut(slot)?, slot_bytes(*slots, slot, len));
        local.copy_from(source);
        put.offset = offset;
        let (&Way { endpoint, region, remote, .. }, token) =
            (&*way, Token(FIRST_TOKEN + slot as u64));
        let write =
            transport::Rdma { endpoint, local: local.as_ptr().cast(), region, remote, offset, len };
        let outcome = match rails.inject(way.rail, write, token)? {
            Ok(Posted::Pending) => Ok(()),
            Ok(Posted::WouldBlock) => return None,
            Ok(Posted::Done) => Err(Surprise(token, None)),
            Err(cause) => Err(Surprise(token, Some(cause.into()))),
        };
        (put.len, put.run, *first_free) = (len as u16, way.run, put.next_free);
        way.traffic += Traffic::one(len);
        self.unbooked |= 1 << index;
        Some(outcome)
    }

    /// Gives an open target a way, if the plan for its small puts is RDMA and nothing holds that up.
    pub fn open_way(&mut self, id: TargetId, cx: &mut RdmaContext<'_>) -> Option<()> {
        let (staging, mut target) = (self.staging.as_ref()?, cx.origin.target(id, cx.links));
        let TargetSpec { window, rank, peer, extent, .. } = *target.spec();
        let (extent, memory) =
            extent.zip(target.remote()).filter(|_| target.has_direct_access())?;
        let lane = target.link_mut().channel_mut()?.lane_for_short_rdma()?;
        let (endpoint, remote) = cx.rails.reach(peer, memory, lane)?;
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
        let (run, room) = (injector.runs.insert(run) as u16, self.queues.entry(peer).room());
        let (rail, region) = (lane.rail, staging.region(lane.rail));
        injector.ways[index] =
            Some(Way { window, rank, extent, rail, endpoint, region, remote, run, traffic, room });
        Some(())
    }

    /// The epoch of a target ends.
    #[inline]
    pub fn close_way(&mut self, window: u64, rank: u32) {
        let index = rank as usize % WAYS;
        if let Some(injector) = &mut self.injector
            && injector.ways[index].as_ref().is_some_and(|way| way.window == window)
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
            let way = ways[self.unbooked.trailing_zeros() as usize].as_mut().expect("it has a run");
            self.unbooked &= self.unbooked - 1;
            let (traffic, next) =
                (std::mem::take(&mut way.traffic), runs.insert(runs[way.run.into()]));
            let run = &mut runs[std::mem::replace(&mut way.run, next as u16).into()];
            let (queue, mut target) =
                (self.queues.entry(run.peer), cx.origin.target(run.target, cx.links));
            (run.generation, run.puts) = (target.begin_rdma(), traffic.operations as usize);
            run.left = run.puts;
            queue.injected += run.puts;
            way.room = queue.room();
            target.add_traffic(Path::Rdma, traffic);
            cx.links.channel(run.peer).begin_rdma(run.lane, 0);
            cx.rails.polling.note(run.lane.rail, true);
        }
    }

    /// A put that has not been promoted is in its target's memory. Returns whether its run has ended.
    #[inline]
    pub fn landed(&mut self, Token(token): Token, cx: &mut RdmaContext<'_>) -> bool {
        let (injector, slot) =
            (self.injector.as_mut().expect("it has injected"), token - FIRST_TOKEN);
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
        (put.len, put.next_free) = (0, std::mem::replace(first_free, slot));
        let run = &mut runs[put.run.into()];
        run.left -= 1;
        if run.left > 0 {
            return false;
        }
        let Run { target, peer, lane, generation, puts, landed, .. } = runs.remove(put.run.into());
        cx.links.channel(peer).end_rdma(lane, 0, landed.operations == puts as u64);
        let (queue, mut target) = (self.queues.entry(peer), cx.origin.target(target, cx.links));
        queue.injected -= puts;
        let way = ways[target.spec().rank as usize % WAYS].as_mut();
        way.filter(|way| runs[way.run.into()].peer == peer)
            .into_iter()
            .for_each(|way| way.room = queue.room());
        target.end_rdma(generation, None);
        if landed.operations > 0 {
            self.count(&mut target, lane, true, landed, cx.rails);
        }
        true
    }

    /// Makes a piece of each put in flight.
    pub fn promote(&mut self, cx: &mut RdmaContext<'_>) {
        let Some(Injector { puts, slots, runs, .. }) = self.injector.as_deref_mut() else { return };
        for (slot, put) in puts.iter_mut().enumerate().filter(|(_, put)| put.len > 0) {
            let (Run { peer, lane, remote, .. }, len) =
                (runs[put.run.into()], std::mem::take(&mut put.len).into());
            let piece = Piece {
                owner: Owner::Injected(slot as u16),
                writes: true,
                local: slot_bytes(*slots, slot, len),
                remote,
                offset: put.offset,
                slot: None,
                failures: (0, 0),
            };
            cx.links.channel(peer).begin_rdma(lane, len);
            cx.rails.adopt(Token(FIRST_TOKEN + slot as u64), peer, lane, piece);
        }
    }
}

impl super::Queue {
    /// How many more puts may be injected.
    fn room(&self) -> u64 {
        MAX_PIECES.saturating_sub(self.injected) as u64
    }
}
