//! Dynamic windows: operations on the memory that the ranks of this host have attached.
//!
//! Each rank lists its regions in a [directory](farside_fabric::shm::directory). An origin maps those
//! that it can, and has the kernel copy to the rest, while it visits that directory. What it does not
//! find there goes by message, so that the target names every mistake.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use farside_fabric::shm::directory::{Directory, Publisher, Reach, Visit};

use super::Window;
use super::issue::{Call, Issuer};
use crate::part::BlockOp;
use crate::path::LocalTarget;
use crate::plan::BATCHED;
use crate::protocol::Request;
use crate::{Path, Result};

/// What a dynamic window has beyond any other.
pub struct Dynamic {
    pub publisher: Arc<Publisher>,
    /// The ranks on this host, in order.
    pub neighbours: Box<[DynamicTarget]>,
}

/// A rank of a dynamic window on this host.
pub struct DynamicTarget {
    directory: Directory,
    /// Another rank as a mapped target, which is open whenever the engine's is. This rank is one anyway.
    mapped: Option<LocalTarget>,
    /// Whether the engine may have work for a flush. It is set after an operation has been handed
    /// over, and cleared under the engine's lock, so it is never clear too early.
    needs_flush: AtomicBool,
}

impl DynamicTarget {
    pub fn new(directory: Directory, mapped: Option<LocalTarget>) -> Self {
        Self { directory, mapped, needs_flush: false.into() }
    }

    #[inline]
    pub fn set_open(&self, is_open: bool) {
        self.mapped.iter().for_each(|mapped| mapped.set_open(is_open));
    }

    /// Whether it is `rank` and open, and a flush has nothing to ask of the engine.
    #[inline(always)]
    pub fn is_open_and_complete(&self, rank: u32) -> bool {
        self.mapped.as_ref().is_some_and(|mapped| mapped.is_open_as(rank))
            && !self.needs_flush.load(Acquire)
    }

    /// The caller has the engine, in which the target is complete and has no fault left to report.
    #[inline]
    pub fn note_complete(&self) {
        self.needs_flush.store(false, Release);
    }

    #[inline(always)]
    fn through_engine<T>(&self, issue: impl FnOnce() -> T) -> T {
        let outcome = issue();
        self.needs_flush.store(true, Release);
        outcome
    }

    #[inline(always)]
    fn visit<'a>(&'a self, issuer: Issuer<'a>) -> Option<Visit<'a>> {
        self.directory.visit(&issuer.targets.runtime().node().mappings)
    }
}

/// The fast paths of a dynamic window. Returns whether one has started `op`.
#[inline(never)]
pub fn try_block(window: &Window, rank: u32, op: BlockOp) -> bool {
    let (issuer, residence) = (window.issuer(), window.residence);
    if issuer.targets.terms().no_fast_path {
        return false;
    }
    let small = |may_copy| try_small(window, rank, &op, may_copy);
    let Some((local, target)) = issuer.targets.attaching(rank) else { return small(false) };
    // This comes first, since a target may attach memory until it posts or grants its lock.
    let mapped = target.mapped.as_ref().unwrap_or(local);
    let open = || op.size() > 0 && issuer.open(op.verb().name(), rank).is_ok();
    if !(mapped.is_open_as(rank) || open()) {
        return false;
    }
    // Where nothing is mapped, no operation can overtake a message, so that needs no visit.
    let is_unmapped = target.mapped.is_some() && !target.directory.has_shared();
    if is_unmapped && target.through_engine(|| small(false)) {
        return true;
    }
    let Some(mut visit) = target.visit(issuer) else { return false };
    match mapped.part().apply_visited(&mut visit, op, residence) {
        Ok(()) => {
            mapped.count(op.size());
            true
        }
        Err(Reach::Private) => target.through_engine(|| small(true)),
        Err(_) => false,
    }
}

#[inline(never)]
fn try_small(window: &Window, rank: u32, op: &BlockOp, may_copy: bool) -> bool {
    let Some(op) = op.small(BATCHED, window.residence) else { return false };
    window.issuer().try_small_attached(rank, op, may_copy)
}

/// The general path to a rank on this host.
pub fn issue(
    issuer: Issuer<'_>,
    call: &Call<'_>,
    len: usize,
    (local, target): (&LocalTarget, &DynamicTarget),
) -> Result<Option<Request>> {
    let (name, rank) = (call.verb.name(), local.rank());
    let mapped = target.mapped.as_ref().unwrap_or(local);
    if !mapped.is_open_as(rank) {
        issuer.open(name, rank)?;
    }
    let place = issuer.targets.place(name, call.target, len, local.part().extent())?;
    let (mut visit, mut reach) = (target.visit(issuer).filter(|_| len > 0), Reach::Unknown);
    if let Some(visit) = &mut visit {
        match mapped.part().visited_site(visit, place) {
            Ok(site) => {
                site.apply(&call.transfer(place, len));
                mapped.count(len);
                call.path.set(Some(Path::Mapped));
                mapped.notify(call.notify);
                return Ok(None);
            }
            Err(found) => reach = found,
        }
    }
    // Only a copy by the kernel needs the visit to last.
    let visit = visit.filter(|_| reach == Reach::Private && !call.verb.is_atomic());
    if local.is_mapped() {
        return issuer.mapped(call, len, local).map(|()| None);
    }
    let request = target.through_engine(|| issuer.by_plan(call, len, visit.is_some()))?;
    if reach == Reach::Unknown && call.verb.is_atomic() && len > 0 {
        // The next accumulate may find some of these bytes mapped, and must not overtake this one.
        let id = issuer.targets.touch(&mut issuer.targets.engine()?, rank)?;
        issuer.targets.await_completion(name, id)?;
    }
    Ok(request)
}
