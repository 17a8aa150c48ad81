//! Put and get, and the route that every operation takes when it is not a small mapped one.
#![allow(unsafe_code)]

use std::fmt::Write;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use farside_datatype::{Buffer, Layout};

use super::small::worth_batching;
use super::{Flavor, Near, Target, Window};
use crate::engine::{AccessId, Core, Locked, Request, Status, Transfer, Verb, out_of_bounds};
use crate::error::{ensure, error};
use crate::memory::{self, nothing};
use crate::part::Place;
use crate::plan::{Demand, Route, Tuning, plan};
use crate::{Error, Path, Result};

/// An operation as its caller gave it.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub verb: Verb,
    pub source: Buffer<'a>,
    pub sink: Buffer<'a>,
    pub target: Target<'a>,
    pub notify: Option<u32>,
    pub wants_request: bool,
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub fn new(verb: Verb, source: Buffer<'a>, sink: Buffer<'a>, target: Target<'a>) -> Self {
        Self { verb, source, sink, target, notify: None, wants_request: false }
    }

    /// The transfer of `len` bytes to a target whose displacements are in `unit`s.
    #[inline]
    pub fn transfer(&self, len: usize, unit: usize) -> Transfer<'a> {
        let Self {
            verb,
            source,
            sink,
            notify,
            target: Target { displacement, count, layout, .. },
            ..
        } = *self;
        // An offset that saturates is out of bounds.
        let target = Place { offset: displacement.saturating_mul(unit as isize), count, layout };
        Transfer { verb, source, sink, target, len, notify }
    }

    /// The bytes that it moves, once its sides are known to agree.
    #[inline]
    fn measure(&self) -> Result<usize> {
        let (source, sink) = (
            bytes(self.source.count, self.source.layout)?,
            bytes(self.sink.count, self.sink.layout)?,
        );
        let target = bytes(self.target.count, self.target.layout)?;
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

    #[cold]
    pub fn out_of_bounds(&self, place: Place<'_>, size: Option<usize>) -> Error {
        let span = place.span().filter(|_| !matches!(place.offset, isize::MIN | isize::MAX));
        out_of_bounds(self.verb.name(), self.target.rank, span, size)
    }
}

/// The packed size of `count` copies of `layout`.
#[inline]
pub(super) fn bytes(count: usize, layout: &Layout) -> Result<usize> {
    let len = count.checked_mul(layout.size()).filter(|&len| len <= isize::MAX as usize);
    let len = len.filter(|_| layout.is_gapless() || layout.span(count).is_some());
    len.ok_or_else(|| error!(Count, "{count} copies of {layout} overflow 64-bit offsets"))
}

impl Window {
    /// The target, its offset and the length, if both sides are one block of the same length, in
    /// bounds, and the target is mapped and open. The operation is then counted.
    #[inline(always)]
    pub(super) fn mapped_block(
        &self,
        origin: Buffer<'_>,
        target: Target<'_>,
        most: usize,
    ) -> Option<(&Near, usize, usize)> {
        let near = self.open_and_mapped(target.rank)?;
        if !origin.layout.is_gapless() || !target.layout.is_gapless() {
            return None;
        }
        let len = target.count.checked_mul(target.layout.size())?;
        // A negative displacement is a huge one here, and out of bounds.
        let offset = (target.displacement as usize).checked_mul(near.part.unit)?;
        if origin.count.checked_mul(origin.layout.size())? != len
            || offset.checked_add(len)? > near.part.size
            || len.wrapping_sub(1) >= most
        {
            return None;
        }
        near.meter.count(len);
        Some((near, offset, len))
    }

    /// Puts or gets at once, if it is one block on an open, mapped target.
    #[inline(always)]
    unsafe fn copy_block(&self, verb: Verb, origin: Buffer<'_>, target: Target<'_>) -> bool {
        let Some((near, offset, len)) = self.mapped_block(origin, target, usize::MAX) else {
            return false;
        };
        let block = near.part.base.wrapping_add(offset);
        let (to, from) =
            if verb == Verb::Put { (block, origin.base) } else { (origin.base, block) };
        // SAFETY: the block is in bounds, and the caller vouches for the origin.
        unsafe { memory::copy_block(self.on_host, to, from, len) };
        true
    }

    /// Writes `origin` to `target`.
    ///
    /// # Safety
    /// `origin` stays valid and unchanged until the operation is locally complete.
    #[inline(always)]
    pub unsafe fn put(&self, origin: Buffer<'_>, target: Target<'_>) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            if self.copy_block(Verb::Put, origin, target) {
                Ok(())
            } else {
                self.put_elsewhere(origin, target)
            }
        }
    }

    /// Reads `target` into `origin`.
    ///
    /// # Safety
    /// `origin` stays valid, and is not used otherwise, until the operation is locally complete.
    #[inline(always)]
    pub unsafe fn get(&self, origin: Buffer<'_>, target: Target<'_>) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            if self.copy_block(Verb::Get, origin, target) {
                Ok(())
            } else {
                self.get_elsewhere(origin, target)
            }
        }
    }

    #[inline(never)]
    unsafe fn put_elsewhere(&self, origin: Buffer<'_>, target: Target<'_>) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.batch_or_issue(Verb::Put, origin, nothing(), target) }
    }

    #[inline(never)]
    unsafe fn get_elsewhere(&self, origin: Buffer<'_>, target: Target<'_>) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.batch_or_issue(Verb::Get, nothing(), origin, target) }
    }

    /// As [`put`](Self::put), with a request for its local completion.
    ///
    /// # Safety
    /// As for `put`.
    pub unsafe fn rput(&self, origin: Buffer<'_>, target: Target<'_>) -> Result<Request> {
        // SAFETY: as the caller promises.
        unsafe { self.issue_with_request(Call::new(Verb::Put, origin, nothing(), target)) }
    }

    /// As [`get`](Self::get), with a request for its completion.
    ///
    /// # Safety
    /// As for `get`.
    pub unsafe fn rget(&self, origin: Buffer<'_>, target: Target<'_>) -> Result<Request> {
        // SAFETY: as the caller promises.
        unsafe { self.issue_with_request(Call::new(Verb::Get, nothing(), origin, target)) }
    }

    pub(super) unsafe fn issue_with_request(&self, call: Call<'_>) -> Result<Request> {
        // SAFETY: as the caller promises.
        let request = unsafe { self.issue(&Call { wants_request: true, ..call })? };
        Ok(request.unwrap_or_else(|| Request::completed(Status::default())))
    }

    /// Checks an operation and starts it. It gets a request only if it wants one and is not complete.
    ///
    /// # Safety
    /// Its buffers stay valid until it is locally complete.
    #[inline(never)]
    pub(super) unsafe fn issue(&self, call: &Call<'_>) -> Result<Option<Request>> {
        let (rank, len) = (call.target.rank, call.measure()?);
        let _span =
            tracing::trace_span!("operation", name = %call.verb.name(), rank, len).entered();
        // SAFETY: as the caller promises.
        unsafe {
            match self.near(rank) {
                _ if self.options.nic_atomics && call.verb.is_atomic() => {
                    self.issue_on_nic(call, len).map(|()| None)
                }
                Some((index, near)) if near.mapped => {
                    self.issue_mapped(call, len, index).map(|()| None)
                }
                near => match (near, &self.migration) {
                    (None, Some(migration)) => self.issue_migrating(migration, call, len),
                    _ => self.issue_unmapped(call, len, near.map(|(_, near)| near)),
                },
            }
        }
    }

    unsafe fn issue_mapped(&self, call: &Call<'_>, len: usize, index: usize) -> Result<()> {
        let (near, Call { source, sink, .. }) = (&self.near[index], *call);
        if near.open_for.load(Acquire) != near.rank {
            self.open(call.verb.name(), near.rank)?;
        }
        let (part, place) = (&near.part, call.transfer(len, near.part.unit).target);
        if len > 0 {
            // On a dynamic window, the core's lock keeps the memory attached.
            let mut attached = (self.flavor == Flavor::Dynamic).then(|| self.runtime().core());
            match attached.as_mut().and_then(|core| core.regions(self.key)) {
                Some(regions) if !regions.cover(place) => {
                    return Err(call.out_of_bounds(place, None));
                }
                None if !place.fits(part.size) => {
                    return Err(call.out_of_bounds(place, Some(part.size)));
                }
                _ => {}
            }
            // SAFETY: the place is in bounds, and every side has `len` bytes.
            unsafe {
                match call.verb {
                    Verb::Put => memory::copy_laid(self.on_host, part.buffer(place), source, len),
                    Verb::Get => memory::copy_laid(self.on_host, sink, part.buffer(place), len),
                    Verb::Accumulate(how) => part.update(place, len, how, source, None),
                    Verb::GetAccumulate(how) => part.update(place, len, how, source, Some(sink)),
                    Verb::CompareSwap => {
                        let operands = std::slice::from_raw_parts(source.base, 2 * len);
                        part.compare_swap(place.offset as usize, operands, sink.base);
                    }
                    Verb::Check => {}
                }
            }
        }
        near.meter.count(len);
        near.notify(call.notify);
        Ok(())
    }

    #[inline(always)]
    pub(super) unsafe fn issue_unmapped(
        &self,
        call: &Call<'_>,
        len: usize,
        near: Option<&Near>,
    ) -> Result<Option<Request>> {
        let rank = call.target.rank;
        let mut core = self.live_core()?;
        let opened = core.find_access(self.key, rank).filter(|&id| core.access(id).open);
        let (id, (size, unit)) = match opened.and_then(|id| Some((id, core.access(id).extent?))) {
            Some(known) => known,
            None => {
                drop(core);
                let known = self.meet(call)?;
                core = self.runtime().core();
                known
            }
        };
        let transfer = call.transfer(len, unit);
        if self.flavor == Flavor::Dynamic {
            core = self.check_dynamic(core, id, call, &transfer)?;
        } else if len > 0 && !transfer.target.fits(size) {
            return Err(call.out_of_bounds(transfer.target, Some(size)));
        }

        let path = self.path(&mut core, id, &transfer, near);
        // SAFETY: the transfer is in bounds, and the caller vouches for its buffers.
        unsafe {
            match near.filter(|_| path == Path::CrossMemory) {
                Some(near) => self.issue_across(core, near, id, call, &transfer),
                None => self.submit(core, id, call, &transfer, path),
            }
        }
    }

    /// Hands a transfer that is in bounds to the engine, once that has room for it.
    ///
    /// # Safety
    /// As for [`issue`](Self::issue).
    #[inline(always)]
    pub(super) unsafe fn submit<'a>(
        &'a self,
        core: Locked<'a>,
        id: AccessId,
        call: &Call<'_>,
        transfer: &Transfer<'_>,
        path: Path,
    ) -> Result<Option<Request>> {
        let mut core =
            self.until(core, call.verb.name(), id, |core| core.admits(id, transfer, path))?;
        core.count(id, path, transfer.len);
        // SAFETY: as the caller promises.
        Ok(unsafe { core.submit(id, transfer, path, call.wants_request) })
    }

    /// Opens a target that is not mapped, and learns its size and unit.
    #[cold]
    fn meet(&self, call: &Call<'_>) -> Result<(AccessId, (usize, usize))> {
        self.open(call.verb.name(), call.target.rank)?;
        let mut core = self.runtime().core();
        let id = self.access(&mut core, call.target.rank)?;
        let known =
            |core: &mut Core| core.access(id).extent.is_some() || core.pursue_descriptor(id);
        let extent = self.until(core, call.verb.name(), id, known)?.access(id).extent;
        Ok((id, extent.expect("a descriptor gives the extent")))
    }

    /// The target checks a whole transfer with each piece, unless it only ever sees slices of the
    /// layout. Then it must have checked them all before the first is applied.
    fn check_dynamic<'a>(
        &'a self,
        core: Locked<'a>,
        id: AccessId,
        call: &Call<'_>,
        transfer: &Transfer<'_>,
    ) -> Result<Locked<'a>> {
        if transfer.len > 0 && transfer.target.span().is_none_or(|span| span.start < 0) {
            return Err(call.out_of_bounds(transfer.target, None));
        }
        if crate::engine::fits_cache(transfer.target.layout) {
            return Ok(core);
        }
        let (check, path) =
            (Transfer { verb: Verb::Check, notify: None, ..*transfer }, Path::PackActiveMessage);
        let mut core =
            self.until(core, call.verb.name(), id, |core| core.admits(id, &check, path))?;
        // SAFETY: a check touches no buffer.
        unsafe { core.submit(id, &check, path, false) };
        self.flush_accesses(core, call.verb.name(), &[id], true)?;
        Ok(self.runtime().core())
    }

    #[inline]
    fn path(
        &self,
        core: &mut Core,
        id: AccessId,
        transfer: &Transfer<'_>,
        near: Option<&Near>,
    ) -> Path {
        let route = match near {
            _ if self.by_messages => Route::Messages,
            Some(near) if near.refused.load(Relaxed) => Route::Messages,
            Some(_) => Route::CrossMemory,
            None => core.net_route(transfer.verb == Verb::Get),
        };
        let (mut tuning, access) = (Tuning::new(route, self.options.threshold), core.access(id));
        if !worth_batching(access, near) {
            tuning.eager = 0;
        }
        let Transfer { verb, source, sink, target, len, .. } = *transfer;
        let origin = if verb == Verb::Get { sink } else { source };
        let demand = Demand {
            len,
            origin_dense: tuning.is_dense(origin.layout, origin.count),
            target_dense: tuning.is_dense(target.layout, target.count),
            atomic: verb.is_atomic(),
        };
        let path = plan(route, tuning, demand);
        // Only RDMA can take a device's memory as it lies. On every other path it is packed.
        let packs = demand.origin_dense
            && !self.on_host
            && memory::is_on_device(origin)
            && !(path == Path::Rdma && core.registers_device_buffer(origin, len));
        if packs { plan(route, tuning, Demand { origin_dense: false, ..demand }) } else { path }
    }

    /// Returns the core, locked, once `ready` holds.
    #[inline]
    pub(super) fn until<'a>(
        &'a self,
        mut core: Locked<'a>,
        call: &str,
        id: AccessId,
        ready: impl Fn(&mut Core) -> bool,
    ) -> Result<Locked<'a>> {
        while !ready(&mut core) {
            drop(core);
            let what =
                self.describe(call, |f| write!(f, "{}", self.runtime().core().describe_access(id)));
            self.runtime().wait_for_core(&what, &ready)?;
            core = self.runtime().core();
        }
        Ok(core)
    }
}
