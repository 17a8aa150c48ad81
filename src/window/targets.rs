//! The ranks of a window as targets: where each is, and the waits for those that are not mapped.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use farside_datatype::Layout;
use farside_fabric::shm::directory::{Directory, Publisher};
use smallvec::SmallVec;

use super::Target;
use super::dynamic::{Dynamic, DynamicTarget};
use crate::comm::Comm;
use crate::engine::Engine;
use crate::error::{ensure, error};
use crate::names::Object;
use crate::part::{Extent, Place, out_of_bounds};
use crate::path::{LocalTarget, Placement, Tally};
use crate::plan::{Plan, Route};
use crate::profile::{Awaited, Call, Cause, Wait};
use crate::progress::{Described, Locked, Runtime};
use crate::protocol::{Completeness, Flush, TargetId, TargetMut, TargetSpec};
use crate::{Path, Result};

/// A `first` with which the fast path finds no target.
const NO_FAST_PATH: u32 = 1 << 31;

/// What the ranks have settled about reaching each other.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    /// The extent of every part, if they agree.
    pub uniform: Option<Extent>,
    pub is_dynamic: bool,
    /// Whether some part is closed to RDMA and to the kernel, so that none is reached that way.
    pub by_messages: bool,
    pub threshold: Option<usize>,
    /// Whether every operation must take the general path.
    pub no_fast_path: bool,
}

pub struct Targets {
    /// In rank order. They are usually consecutive from `first`, which the fast path tries.
    local: Box<[LocalTarget]>,
    first: u32,
    /// This rank's position in `local`.
    me: usize,
    /// Whether every target is mapped, so that the engine carries nothing for this window.
    all_mapped: bool,
    terms: Terms,
    dynamic: Option<Box<Dynamic>>,
    tally: Arc<Tally>,
    /// The window's number, which is its communicator's context.
    id: u64,
    comm: Comm,
    /// That of the communicator, two loads nearer.
    runtime: Runtime,
    is_freed: AtomicBool,
    /// Whether the profile must hear of the next flush.
    is_flush_timed: AtomicBool,
}

/// The packed size of `count` copies of `layout`.
#[inline]
pub fn bytes(count: usize, layout: &Layout) -> Result<usize> {
    let len = count.checked_mul(layout.size()).filter(|&len| len <= isize::MAX as usize);
    let len = len.filter(|_| layout.is_gapless() || layout.span(count).is_some());
    len.ok_or_else(|| error!(Count, "{count} copies of {layout} overflow 64-bit offsets"))
}

impl Targets {
    /// `placements` has one for each of the communicator's neighbours. So have the `directories` of a
    /// dynamic window.
    pub fn new(
        comm: Comm,
        placements: Vec<Placement>,
        directories: Option<(Arc<Publisher>, Vec<Directory>)>,
    ) -> Self {
        let ranks = comm.neighbours();
        let members = || ranks.iter().map(|&rank| comm.group().member(rank));
        let path = |placement: &Placement| {
            if placement.is_mapped { Path::Mapped } else { Path::CrossMemory }
        };
        // A neighbour of a dynamic window is counted a second time, for its regions that are mapped.
        let again = members().filter(|_| directories.is_some()).map(|rank| (rank, Path::Mapped));
        let tally =
            Arc::new(Tally::new(members().zip(placements.iter().map(path)).chain(again).collect()));
        let local: Box<[_]> = (0..)
            .zip(placements)
            .map(|(index, it)| LocalTarget::new(ranks[index], it, &tally, index))
            .collect();
        let as_mapped = |index: usize| {
            let placement = Placement { is_mapped: true, ..local[index].placement().clone() };
            let mapped = || LocalTarget::new(ranks[index], placement, &tally, ranks.len() + index);
            (!local[index].is_mapped()).then(mapped)
        };
        let dynamic = directories.map(|(publisher, directories)| {
            let neighbours =
                (0..).zip(directories).map(|(index, it)| DynamicTarget::new(it, as_mapped(index)));
            Box::new(Dynamic { publisher, neighbours: neighbours.collect() })
        });
        Self {
            first: ranks[0],
            me: ranks.binary_search(&comm.rank()).expect("a rank is its own neighbour"),
            all_mapped: local.len() == comm.size() as usize
                && local.iter().all(LocalTarget::is_mapped),
            local,
            terms: Terms::default(),
            dynamic,
            tally,
            id: comm.context(),
            runtime: comm.runtime().clone(),
            comm,
            is_freed: false.into(),
            is_flush_timed: false.into(),
        }
    }

    pub fn set_terms(&mut self, terms: Terms) {
        self.terms = terms;
        if terms.no_fast_path {
            self.first = NO_FAST_PATH;
        }
    }

    #[inline(always)]
    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.id
    }

    #[inline(always)]
    pub fn comm(&self) -> &Comm {
        &self.comm
    }

    #[inline(always)]
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    pub fn tally(&self) -> &Arc<Tally> {
        &self.tally
    }

    #[inline(always)]
    pub fn are_all_mapped(&self) -> bool {
        self.all_mapped
    }

    #[inline]
    pub fn span_hosts(&self) -> bool {
        self.local.len() < self.comm.size() as usize
    }

    /// Those on this host.
    #[inline(always)]
    pub fn all_local(&self) -> &[LocalTarget] {
        &self.local
    }

    /// This rank's position among them.
    #[inline(always)]
    pub fn me(&self) -> usize {
        self.me
    }

    #[inline(always)]
    fn expected(&self, rank: u32) -> Option<&LocalTarget> {
        self.local.get(rank.wrapping_sub(self.first) as usize)
    }

    /// The target `rank`, if it is mapped, open and where it is expected.
    #[inline(always)]
    pub fn open_and_mapped(&self, rank: u32) -> Option<&LocalTarget> {
        self.expected(rank).filter(|local| local.is_open_as(rank))
    }

    /// The target `rank`, if it is mapped and where it is expected.
    #[inline(always)]
    pub fn mapped_as_expected(&self, rank: u32) -> Option<&LocalTarget> {
        self.expected(rank).filter(|local| local.rank() == rank && local.is_mapped())
    }

    /// The position of `rank`, if it is on this host.
    #[inline(always)]
    pub fn position(&self, rank: u32) -> Option<usize> {
        let guess = rank.wrapping_sub(self.first) as usize;
        if self.local.get(guess).is_some_and(|local| local.rank() == rank) {
            Some(guess)
        } else {
            self.search(rank)
        }
    }

    #[inline(never)]
    fn search(&self, rank: u32) -> Option<usize> {
        self.local.binary_search_by_key(&rank, LocalTarget::rank).ok()
    }

    #[inline(always)]
    pub fn local(&self, rank: u32) -> Option<&LocalTarget> {
        self.position(rank).map(|index| &self.local[index])
    }

    #[inline]
    pub fn mapped(&self, rank: u32) -> Option<&LocalTarget> {
        self.local(rank).filter(|local| local.is_mapped())
    }

    /// The target `rank`, if the window is dynamic and it is on this host.
    #[inline(always)]
    pub fn attaching(&self, rank: u32) -> Option<(&LocalTarget, &DynamicTarget)> {
        let (dynamic, index) = (self.dynamic.as_ref()?, self.position(rank)?);
        Some((&self.local[index], &dynamic.neighbours[index]))
    }

    /// The target of a dynamic window that is where `rank` is expected. It may be another rank.
    #[inline(always)]
    pub fn attaching_as_expected(&self, rank: u32) -> Option<&DynamicTarget> {
        self.dynamic.as_ref()?.neighbours.get(rank.wrapping_sub(self.first) as usize)
    }

    /// Where this rank lists its regions, if the window is dynamic.
    pub fn publisher(&self) -> Option<&Publisher> {
        self.dynamic.as_ref().map(|dynamic| &*dynamic.publisher)
    }

    #[inline]
    pub fn check_rank(&self, rank: u32) -> Result<()> {
        let size = self.comm.size();
        ensure!(rank < size, Rank, "the window has {size} ranks, and no rank {rank}");
        Ok(())
    }

    #[inline(always)]
    pub fn engine(&self) -> Result<Locked<'_>> {
        let engine = self.runtime().engine();
        ensure!(!self.is_freed(), RmaSync, "the window has been freed");
        Ok(engine)
    }

    #[inline(always)]
    pub fn is_freed(&self) -> bool {
        self.is_freed.load(Relaxed)
    }

    /// The caller has the engine.
    pub fn set_freed(&self) {
        self.is_freed.store(true, Relaxed);
    }

    /// The engine's name for `rank`, which gets its plan when it is first touched.
    #[inline]
    pub fn touch(&self, engine: &mut Locked<'_>, rank: u32) -> Result<TargetId> {
        engine.find_target(self.id, rank).map_or_else(|| self.first_touch(engine, rank), Ok)
    }

    #[cold]
    fn first_touch(&self, engine: &mut Locked<'_>, rank: u32) -> Result<TargetId> {
        let Terms { uniform, is_dynamic, by_messages, threshold, .. } = self.terms;
        let (peer, local) = (
            engine.peer(self.comm.group().member(rank))?,
            self.local(rank).map(LocalTarget::placement),
        );
        let route = local.map(Placement::route).or(engine.net_route(peer));
        let route = route.filter(|&route| route == Route::Mapped || !by_messages);
        let (extent, plan) = (
            match local {
                _ if is_dynamic => Some(Extent::ADDRESSES),
                Some(local) => Some(local.part.extent()),
                None => uniform,
            },
            Plan::new(route.unwrap_or(Route::Messages), threshold),
        );
        Ok(engine.add_target(TargetSpec { window: self.id, rank, peer, extent, is_dynamic, plan }))
    }

    /// Lets operations through to `rank`. Returns whether it was open already.
    #[inline(always)]
    pub fn open(&self, rank: u32, is_passive: bool) -> Result<bool> {
        if let Some(local) = self.mapped(rank) {
            let was_open = local.is_open_as(rank);
            local.set_open(true);
            return Ok(was_open);
        }
        self.open_unmapped(rank, is_passive)
    }

    fn open_unmapped(&self, rank: u32, is_passive: bool) -> Result<bool> {
        let mut held = self.runtime().hold_engine();
        let was_open = if let Some(id) = held.engine.find_target(self.id, rank) {
            held.engine.target(id).open(is_passive)
        } else {
            let mut engine = Locked::from(held);
            self.first_touch(&mut engine, rank).map(|id| engine.target(id).open(is_passive))?
        };
        self.attaching(rank).into_iter().for_each(|(_, target)| target.set_open(true));
        Ok(was_open)
    }

    /// Stops letting operations through to `rank`. Returns it if it was open and is not mapped.
    #[inline(always)]
    pub fn close(&self, rank: u32) -> Option<TargetId> {
        if let Some(local) = self.mapped(rank) {
            local.set_open(false);
            return None;
        }
        self.attaching(rank).into_iter().for_each(|(_, target)| target.set_open(false));
        let engine = &mut self.runtime().hold_engine().engine;
        engine.find_target(self.id, rank).filter(|&id| engine.close_target(id))
    }

    /// The size and the unit of `rank`'s part. It needs no epoch.
    pub fn extent(&self, call: &str, rank: u32) -> Result<Extent> {
        let mut engine = self.engine()?;
        if let Some(local) = self.local(rank) {
            return Ok(local.part().extent());
        }
        let id = self.touch(&mut engine, rank)?;
        self.until(&mut engine, call, id, |target| {
            target.spec().extent.is_some() || target.pursue_descriptor()
        })?;
        Ok(engine.target(id).spec().extent.expect("a descriptor gives the extent"))
    }

    /// The bytes of `target`, which are in bounds unless the window is dynamic. It needs no epoch.
    pub fn locate<'a>(&self, call: &str, target: Target<'a>) -> Result<Place<'a>> {
        self.check_rank(target.rank)?;
        let len = bytes(target.count, target.layout)?;
        self.place(call, target, len, self.extent(call, target.rank)?)
    }

    /// Where `target` lies in a part with `extent`. Unless no byte moves, it must lie inside. Of a dynamic
    /// window, only the target knows that.
    #[inline]
    pub fn place<'a>(
        &self,
        call: &str,
        target: Target<'a>,
        len: usize,
        extent: Extent,
    ) -> Result<Place<'a>> {
        let (place, is_dynamic) =
            (extent.place(target.displacement, target.count, target.layout), self.terms.is_dynamic);
        let may_fit = if is_dynamic {
            place.span().is_some_and(|span| span.start >= 0)
        } else {
            extent.holds(place)
        };
        if len > 0 && !may_fit {
            return Err(out_of_bounds(
                call,
                target.rank,
                place.span(),
                (!is_dynamic).then_some(extent.size),
            ));
        }
        Ok(place)
    }

    /// Returns once `ready` holds of a target.
    #[inline]
    pub fn until(
        &self,
        engine: &mut Locked<'_>,
        call: &str,
        id: TargetId,
        ready: impl Fn(&mut TargetMut<'_>) -> bool,
    ) -> Result<()> {
        self.until_engine(engine, call, id, |engine| ready(&mut engine.target(id)))
    }

    /// As [`until`](Self::until), for a condition on more than the target.
    #[inline]
    pub fn until_engine(
        &self,
        engine: &mut Locked<'_>,
        call: &str,
        id: TargetId,
        mut ready: impl FnMut(&mut Engine) -> bool,
    ) -> Result<()> {
        while !ready(engine) {
            let what = self.describe(call, || self.describe_targets(&[id]));
            let (runtime, _wait) =
                (self.runtime(), self.time_targets(engine, &[id], Cause::Transfers));
            engine.unlocked(|| runtime.wait_for_engine(runtime.engine(), &what, &mut ready))?;
        }
        Ok(())
    }

    /// Waits for the operations so far on every target.
    #[inline(always)]
    pub fn flush_dirty(&self, call: &str, goal: Completeness) -> Result<()> {
        if self.all_mapped { Ok(()) } else { self.flush_unmapped(call, goal) }
    }

    #[inline(never)]
    fn flush_unmapped(&self, call: &str, goal: Completeness) -> Result<()> {
        let mut held = self.runtime().hold_engine();
        let dirty = held.engine.dirty_targets(self.id, goal);
        if dirty.is_empty() {
            return Ok(());
        }
        self.flush(held.into(), call, &dirty, goal)
    }

    /// As [`flush_dirty`](Self::flush_dirty), for `targets`. A fault that one has reported is returned
    /// only after all of them are complete.
    pub fn flush(
        &self,
        mut engine: Locked<'_>,
        call: &str,
        targets: &[TargetId],
        goal: Completeness,
    ) -> Result<()> {
        let _call = self.time("flush");
        let wait = self.time_targets(&mut engine, targets, Cause::Transfers);
        let mut several = SmallVec::<[_; 4]>::new();
        let flushes: &mut [Flush] = match *targets {
            [id] => &mut [engine.target(id).begin_flush(goal)],
            _ => {
                targets.iter().for_each(|&id| several.push(engine.target(id).begin_flush(goal)));
                &mut several
            }
        };
        let (mut pending, mut fault) = (flushes.len(), Ok(()));
        let mut poll = |engine: &mut Engine| {
            for index in (0..pending).rev() {
                let mut target = engine.target(flushes[index].target);
                if target.poll_flush(&mut flushes[index]) {
                    if fault.is_ok() {
                        fault = target.check_fault();
                    }
                    pending -= 1;
                    flushes[index] = flushes[pending];
                }
            }
            pending == 0
        };
        if !poll(&mut engine) {
            let what = self.describe(call, || self.describe_targets(targets));
            self.runtime().wait_for_engine(engine, &what, poll)?;
            if let Some(wait) = wait.filter(|_| targets.len() > 1) {
                // The last to complete has stayed in the first place.
                wait.blame(Some(self.runtime().engine().target(flushes[0].target).link().rank()));
            }
        }
        fault
    }

    /// Waits until the operations so far are complete at a target. Their faults are left for a flush.
    pub fn await_completion(&self, call: &str, id: TargetId) -> Result<()> {
        let mut engine = self.runtime().engine();
        let mut flush = engine.target(id).begin_flush(Completeness::Remote);
        self.until_engine(&mut engine, call, id, |engine| engine.target(id).poll_flush(&mut flush))
    }

    #[cold]
    fn describe_targets(&self, targets: &[TargetId]) -> String {
        let mut engine = self.runtime().engine();
        targets
            .iter()
            .take(8)
            .map(|&id| engine.target(id).describe())
            .collect::<Vec<_>>()
            .join("; ")
    }

    /// Names a wait of `call` on this window, for `detail` to explain.
    #[inline(always)]
    pub fn describe(&self, call: &str, detail: impl Fn() -> String) -> impl Display {
        Described(move || format!("{call} on {}, for {}", self.label(), detail()))
    }

    pub fn object(&self) -> Object {
        Object::Window(self.id)
    }

    pub fn label(&self) -> String {
        self.runtime.node().names.label(self.object())
    }

    #[inline(always)]
    pub fn is_flush_timed(&self) -> bool {
        self.is_flush_timed.load(Relaxed)
    }

    pub fn time_next_flush(&self, is_timed: bool) {
        self.is_flush_timed.store(is_timed, Relaxed);
    }

    /// Times the call `name` on this window, unless its face does.
    #[inline(always)]
    pub fn time(&self, name: &'static str) -> Option<Call<'_>> {
        self.runtime.time(name, || Some(self.object()))
    }

    /// Times a wait for `rank`, or for no certain one.
    #[inline(always)]
    pub fn time_wait(&self, cause: Cause, rank: Option<u32>) -> Option<Wait<'_>> {
        self.runtime.time_wait(|| {
            let peer = rank.and_then(|rank| self.comm.group().world_rank(rank));
            Awaited { cause, object: Some(self.object()), peer }
        })
    }

    /// The same for `targets`. If there is one, and its lock is not granted yet, that is the cause.
    #[inline(always)]
    pub fn time_targets(
        &self,
        engine: &mut Engine,
        targets: &[TargetId],
        cause: Cause,
    ) -> Option<Wait<'_>> {
        self.runtime.profile()?;
        let &[id] = targets else { return self.time_wait(cause, None) };
        let target = engine.target(id);
        self.time_wait(
            if target.awaits_grant() { Cause::Lock } else { cause },
            Some(target.spec().rank),
        )
    }
}
