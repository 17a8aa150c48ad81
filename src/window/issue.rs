//! Starts operations that the mapped fast path has turned down: by the other fast path, or else by the
//! general one, which has every check and names any mistake. Both follow the target's plan.

use std::cell::Cell;

use super::epochs::Epochs;
use super::targets::{Targets, bytes};
use super::{Target, across};
use crate::error::ensure;
use crate::memory::ValidBuffer;
use crate::part::{Place, SmallOp, Transfer, Verb, out_of_bounds};
use crate::path::{Crossing, INJECTED, LeaseQuery, LocalTarget, Role, copy_block, nic_words};
use crate::plan::{
    ASSISTED_IF_MAPPED, BATCHED, Demand, Memory, Plan, Route, UNBATCHED, is_assisted_though_mapped,
};
use crate::progress::{Held, Locked};
use crate::protocol::{Completeness, Request, TargetId, TargetMut, TargetSpec, Ticket, fits_cache};
use crate::{Path, Result};

/// An operation as its caller gave it.
pub struct Call<'a> {
    pub verb: Verb,
    pub source: ValidBuffer<'a>,
    pub sink: ValidBuffer<'a>,
    pub target: Target<'a>,
    pub notify: Option<u32>,
    pub wants_request: bool,
    /// The path under which it has been counted, for the profile.
    pub path: Cell<Option<Path>>,
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub fn new(
        verb: Verb,
        source: ValidBuffer<'a>,
        sink: ValidBuffer<'a>,
        target: Target<'a>,
    ) -> Self {
        Self {
            verb,
            source,
            sink,
            target,
            notify: None,
            wants_request: false,
            path: Cell::new(None),
        }
    }

    /// The bytes that it moves, once its sides are known to agree.
    #[inline]
    pub fn measure(&self) -> Result<usize> {
        let len = |side: ValidBuffer<'_>| bytes(side.count(), side.raw().layout);
        let (source, sink, target) =
            (len(self.source)?, len(self.sink)?, bytes(self.target.count, self.target.layout)?);
        let (name, rank) = (self.verb.name(), self.target.rank);
        if self.verb.fetches() {
            ensure!(
                target <= sink,
                Truncate,
                "{name} on rank {rank} fetches {target} bytes, but its buffer describes only {sink}"
            );
            // An update covers only the elements that its origin has.
            let updates = matches!(self.verb, Verb::GetAccumulate(_)) && source > 0;
            return Ok(if updates { source.min(target) } else { target });
        }
        ensure!(
            source <= target,
            Truncate,
            "{name} to rank {rank} sends {source} bytes, but its target describes only {target}"
        );
        Ok(source)
    }

    #[inline]
    pub fn transfer(&self, place: Place<'a>, len: usize) -> Transfer<'a> {
        let Self { verb, source, sink, notify, wants_request, .. } = *self;
        Transfer { verb, source, sink, place, len, notify, wants_request }
    }
}

/// Adds to `demand` what its `target` is doing just now.
#[inline(always)]
fn in_context(demand: Demand, target: &TargetMut<'_>, local: Option<&LocalTarget>) -> Demand {
    let wakes_target = local.is_some_and(|local| {
        !demand.verb.is_atomic()
            && demand.len <= BATCHED
            && target.is_passive()
            && target.copies() < UNBATCHED
            && !target.link().has_batch()
            && !local.mailbox().is_attended_soon(target.copies() == 0)
    });
    Demand { wakes_target, awaits_lock: target.awaits_grant(), ..demand }
}

/// What it takes to start an operation.
#[derive(Clone, Copy)]
pub struct Issuer<'a> {
    pub targets: &'a Targets,
    pub epochs: &'a Epochs,
}

impl<'a> Issuer<'a> {
    pub fn open(self, call: &str, rank: u32) -> Result<()> {
        self.epochs.open(self.targets, call, rank)
    }

    /// The fast path of a put on a window whose puts are injected. Returns whether it has started `op`.
    #[inline(always)]
    pub fn try_inject(self, rank: u32, op: SmallOp) -> bool {
        let (window, held) = (self.targets.id(), self.targets.runtime().try_hold_unbooked());
        let Some(mut held) = held else { return false };
        if held.engine.try_inject(window, rank, op) {
            held.leave_busy();
            return true;
        }
        false
    }

    /// The fast path to a target that is not mapped. Returns whether it has started `op`.
    #[inline(always)]
    pub fn try_small<const LEAF: bool>(self, rank: u32, op: SmallOp) -> bool {
        let (runtime, window) = (self.targets.runtime(), self.targets.id());
        let held = if LEAF { runtime.try_hold_unbooked() } else { Some(runtime.hold_engine()) };
        let Some(mut held) = held else { return false };
        held.engine.try_join(window, rank, op)
            || (!LEAF && self.start_small(held, rank, op, None, true))
    }

    /// The same on a dynamic window, where the kernel `may_copy` only during a visit.
    #[inline(always)]
    pub fn try_small_attached(self, rank: u32, op: SmallOp, may_copy: bool) -> bool {
        let mut held = self.targets.runtime().hold_engine();
        held.engine.try_join(self.targets.id(), rank, op)
            || self.start_small(held, rank, op, None, may_copy)
    }

    /// As [`try_small`](Self::try_small), with a request. Operations that share a record share that too.
    #[inline(always)]
    pub fn try_request(self, rank: u32, op: SmallOp) -> Option<Request> {
        let (mut held, mut request) = (self.targets.runtime().hold_engine(), Request::DONE);
        if held.engine.try_join(self.targets.id(), rank, op) {
            return Some(if op.verb.fetches() {
                held.engine.request_of_burst(rank)
            } else {
                request
            });
        }
        self.start_small(held, rank, op, Some(&mut request), true).then_some(request)
    }

    /// The `request` is complete, and is replaced unless `op` is too.
    #[inline(always)]
    fn start_small(
        self,
        mut held: Held<'a>,
        rank: u32,
        op: SmallOp,
        request: Option<&mut Request>,
        may_copy: bool,
    ) -> bool {
        let Some(id) = held.engine.find_target(self.targets.id(), rank) else { return false };
        if !held.engine.target(id).is_open() {
            drop(held);
            let Ok(()) = self.open(op.verb.name(), rank) else { return false };
            held = self.targets.runtime().hold_engine();
            // A mapped target is open elsewhere, and another thread may have ended the epoch.
            if !held.engine.target(id).is_open() {
                return false;
            }
        }
        let target = held.engine.target(id);
        let TargetSpec { extent, plan, is_dynamic, .. } = target.spec();
        let Some(offset) = extent.and_then(|extent| extent.block(op.displacement, op.len)) else {
            return false;
        };
        let local =
            (plan.route() == Route::CrossMemory).then(|| self.targets.local(rank)).flatten();
        let path = plan.path(&in_context(Demand::block(op.verb, op.len), &target, local));
        if path.is_rdma() && *is_dynamic {
            return false;
        }
        if path == Path::Rdma
            && matches!(op.verb, Verb::Put)
            && op.len <= INJECTED
            && held.engine.open_way(id)
            && held.engine.try_inject(self.targets.id(), rank, op)
        {
            held.leave_busy();
            return true;
        }
        let mut engine = Locked::from(held);
        match (path, local) {
            (Path::CrossMemory, Some(local))
                if may_copy && engine.target(id).has_direct_access() =>
            {
                engine.target(id).note_copy();
                drop(engine);
                copy_block(local, op, offset).then(|| local.count(op.len)).is_some()
            }
            (Path::CrossMemory | Path::Mapped, _) => false,
            (path, _) => engine.try_small(id, op, offset, path, request),
        }
    }

    /// The general path to a mapped target.
    #[inline]
    pub fn mapped(self, call: &Call<'_>, len: usize, local: &LocalTarget) -> Result<()> {
        let (name, rank, part) = (call.verb.name(), local.rank(), local.part());
        if !local.is_open_as(rank) {
            self.open(name, rank)?;
        }
        let place =
            part.extent().place(call.target.displacement, call.target.count, call.target.layout);
        if len > 0 {
            let mut engine =
                self.targets.terms().is_dynamic.then(|| self.targets.runtime().engine());
            let regions =
                engine.as_mut().and_then(|engine| engine.server().regions(self.targets.id()));
            let size = regions.is_none().then_some(part.extent().size);
            let (site, _attached) = (
                part.site(place, regions.as_deref()),
                regions.map(|regions| regions.keep_attached()),
            );
            drop(engine);
            let site = site.ok_or_else(|| out_of_bounds(name, rank, place.span(), size))?;
            let transfer = &call.transfer(place, len);
            if len >= ASSISTED_IF_MAPPED && self.is_assisted(transfer, local) {
                across::copy_mapped(self.targets, Crossing { target: local, transfer }, site)?;
            } else {
                site.apply(transfer);
            }
        }
        local.count(len);
        call.path.set(Some(Path::Mapped));
        local.notify(call.notify);
        Ok(())
    }

    #[inline(never)]
    fn is_assisted(self, transfer: &Transfer<'_>, local: &LocalTarget) -> bool {
        let Transfer { verb, len, place: Place { count, layout, .. }, .. } = *transfer;
        local.rank() != self.targets.comm().rank()
            && local.placement().is_in_reach
            && is_assisted_though_mapped(&Demand::between(
                verb,
                len,
                transfer.local().located(),
                (layout, count),
            ))
    }

    /// The general path to any other. The operation gets a request if it wants one and is not complete.
    #[inline(always)]
    pub fn unmapped(self, call: &Call<'_>, len: usize) -> Result<Option<Request>> {
        self.by_plan(call, len, true)
    }

    /// The same, but only by messages unless the operation `may_bypass` the target.
    pub fn by_plan(self, call: &Call<'_>, len: usize, may_bypass: bool) -> Result<Option<Request>> {
        let (Self { targets, .. }, name, rank) = (self, call.verb.name(), call.target.rank);
        let [source, sink] = [call.source, call.sink].map(ValidBuffer::located);
        let mut engine = targets.engine()?;
        let open = engine.find_target(targets.id(), rank).filter(|&id| engine.target(id).is_open());
        let (id, extent) = match open.and_then(|id| Some((id, engine.target(id).spec().extent?))) {
            Some(known) => known,
            None => {
                let extent = engine
                    .unlocked(|| self.open(name, rank).and_then(|()| targets.extent(name, rank)))?;
                (targets.touch(&mut engine, rank)?, extent)
            }
        };
        let transfer = Transfer {
            source,
            sink,
            ..call.transfer(targets.place(name, call.target, len, extent)?, len)
        };
        // A dynamic target checks a whole transfer with each piece, unless it only ever sees slices of
        // the layout. Then it must have checked them all before the first is applied.
        if targets.terms().is_dynamic && !fits_cache(transfer.place.layout) {
            engine.unlocked(|| self.check_attached(name, rank, transfer.place, len))?;
        }
        let (Place { count, layout, .. }, local) = (transfer.place, targets.local(rank));
        let demand = Demand::between(call.verb, len, transfer.local(), (layout, count));
        let target = engine.target(id);
        let (plan, demand) = (target.spec().plan, in_context(demand, &target, local));
        let plan = if may_bypass { plan } else { plan.rerouted(Route::Messages) };
        let mut path = plan.path(&demand);
        if let (Path::CrossMemory, Some(local)) = (path, local) {
            let (path, request) =
                across::issue(targets, engine, id, local, &transfer, plan.is_tunable(&demand))?;
            call.path.set(Some(path));
            return Ok(request);
        }
        if let Some(role) = Role::on(path, call.verb) {
            if let Some((path, request)) =
                self.try_rdma(&mut engine, id, &transfer, (plan, demand), role)?
            {
                call.path.set(Some(path));
                return Ok(request);
            }
            path = plan.rerouted(Route::Messages).path(&demand);
        }
        call.path.set(Some(path));
        admit(targets, &mut engine, id, &transfer, path)
            .map(|()| engine.submit(id, &transfer, path))
    }

    /// Starts a transfer by RDMA, unless its window is dynamic and no lease covers it.
    #[inline]
    fn try_rdma(
        self,
        engine: &mut Locked<'_>,
        id: TargetId,
        transfer: &Transfer<'_>,
        (plan, mut demand): (Plan, Demand),
        role: Role,
    ) -> Result<Option<(Path, Option<Request>)>> {
        let (targets, name) = (self.targets, transfer.verb.name());
        if targets.terms().is_dynamic {
            let query = &mut LeaseQuery::default();
            targets.until_engine(engine, name, id, |it| it.pursue_lease(id, transfer, query))?;
            if !engine.may_reach(id, transfer.place) {
                return Ok(None);
            }
        }
        let local = engine.local(transfer.local(), transfer.len, role)?;
        if transfer.local().needs_driver() && local.is_copied() {
            demand.memory = Memory::Device;
        }
        let path = plan.path(&demand);
        let ticket = &mut Ticket::default();
        targets.until_engine(engine, name, id, |it| it.admits(id, transfer, path, ticket))?;
        // The lease may have been recalled while the engine was unlocked.
        Ok(engine.may_reach(id, transfer.place).then(|| {
            engine.target(id).count(path, transfer.len);
            (path, engine.submit_rdma(id, transfer, local))
        }))
    }

    /// Fails unless all `len` bytes of `place` are attached at `rank`, which is open.
    #[cold]
    pub fn check_attached(self, call: &str, rank: u32, place: Place<'_>, len: usize) -> Result<()> {
        let (targets, mut engine) = (self.targets, self.targets.engine()?);
        if rank == targets.comm().rank() {
            let is_attached =
                engine.server().regions(targets.id()).is_some_and(|regions| regions.cover(place));
            return is_attached
                .then_some(())
                .ok_or_else(|| out_of_bounds(call, rank, place.span(), None));
        }
        let (id, check, path) = (
            targets.touch(&mut engine, rank)?,
            Transfer::check(place, len),
            Path::PackActiveMessage,
        );
        let ticket = &mut Ticket::default();
        targets.until_engine(&mut engine, call, id, |it| it.admits(id, &check, path, ticket))?;
        engine.submit(id, &check, path);
        targets.flush(engine, call, &[id], Completeness::Remote)
    }

    /// Has the NICs apply an atomic operation, word by word.
    #[inline(never)]
    pub fn on_nic(self, call: &Call<'_>, len: usize) -> Result<()> {
        let (targets, name, rank) = (self.targets, call.verb.name(), call.target.rank);
        self.open(name, rank)?;
        let (runtime, mut engine) = (targets.runtime(), targets.engine()?);
        let (node, id) = (runtime.node(), targets.touch(&mut engine, rank)?);
        let peer = engine.target(id).peer();
        if !engine.has_cards(peer) {
            let cards = engine.unlocked(|| node.cards(targets.comm().group().member(rank)))?;
            engine.add_cards(peer, cards);
        }
        targets.until(&mut engine, name, id, |target| {
            target.pursue_descriptor() & target.pursue_direct_access()
        })?;
        drop(engine);
        let place = targets.place(name, call.target, len, targets.extent(name, rank)?)?;
        let transfer = call.transfer(place, len);
        for mut word in (len > 0).then(|| nic_words(&transfer)).transpose()?.into_iter().flatten() {
            let (deadline, mut old) = (node.now() + node.settings.peer_timeout, None);
            runtime.wait_until(&targets.describe(name, || "a NIC atomic".into()), || {
                old = runtime
                    .engine()
                    .pursue_atomic(id, &mut word, node.now() > deadline)
                    .transpose();
                old.is_some()
            })?;
            word.store(&transfer, old.expect("the wait ends with an outcome")?);
        }
        runtime.engine().target(id).count(Path::Rdma, len);
        call.path.set(Some(Path::Rdma));
        Ok(())
    }
}

/// Waits until `transfer` may be submitted on `path`, and counts it.
#[inline]
pub fn admit(
    targets: &Targets,
    engine: &mut Locked<'_>,
    id: TargetId,
    transfer: &Transfer<'_>,
    path: Path,
) -> Result<()> {
    let (name, ticket) = (transfer.verb.name(), &mut Ticket::default());
    targets.until_engine(engine, name, id, |engine| engine.admits(id, transfer, path, ticket))?;
    engine.target(id).count(path, transfer.len);
    Ok(())
}
