//! A window's operations. Here the caller's promise about its buffers becomes a type.
//!
//! An operation on one block tries two fast paths: to a mapped target, and to any other. Each does the
//! whole operation or nothing, and leaves every error to the general path.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use farside_datatype::{Buffer, Layout, Op, Primitive};

use super::issue::Call;
use super::targets::bytes;
use super::{Target, Window, dynamic, timed};
use crate::Result;
use crate::error::{ensure, error};
use crate::memory::ValidBuffer;
use crate::part::{BlockOp, INLINE_LIMIT, MAX_SWAPPED, Reduction, Verb};
use crate::path::INJECTED;
use crate::profile::Cause;
use crate::protocol::Request;

/// An operation and its buffers: the source, and then the sink.
type Parts<'a> = (Verb, Buffer<'a>, Buffer<'a>);

#[inline(always)]
fn nothing() -> Buffer<'static> {
    ValidBuffer::empty().raw()
}

/// The operation, if each of its sides is one block of the same length.
///
/// # Safety
/// Its buffers stay valid until it is locally complete.
#[inline(always)]
unsafe fn as_block((verb, source, sink): Parts<'_>, target: Target<'_>) -> Option<BlockOp> {
    let block = |count: usize, layout: &Layout| {
        count.checked_mul(layout.size()).filter(|_| layout.is_gapless())
    };
    let len = block(target.count, target.layout)?;
    let agree = (verb == Verb::Get || block(source.count, source.layout)? == verb.bytes_sent(len))
        && (!verb.fetches() || block(sink.count, sink.layout)? == len);
    // SAFETY: as the caller promises, and the buffers have the verb's lengths.
    agree.then(|| unsafe { BlockOp::new(verb, source.base, sink.base, target.displacement, len) })
}

/// How `op` combines the elements of `target`, if every side that has any holds the same kind.
#[inline(always)]
fn reduction(op: Op, target: Target<'_>, sides: &[Buffer<'_>]) -> Result<Reduction> {
    let name = |layout: &Layout| layout.primitive().map_or("mixed types".into(), |p| p.to_string());
    // With no elements, every operation fits.
    if target.count == 0 || target.layout.size() == 0 {
        return Ok(Reduction { op: Op::Replace, primitive: Primitive::Byte });
    }
    let primitive = target.layout.primitive().ok_or_else(|| {
        error!(Type, "an accumulate needs elements of one type, but its target has mixed types")
    })?;
    for side in sides.iter().filter(|side| side.count > 0 && side.layout.size() > 0) {
        ensure!(
            side.layout.primitive() == Some(primitive),
            Type,
            "an accumulate needs elements of one type, but has {} here and {primitive} at the target",
            name(side.layout)
        );
    }
    ensure!(op.fits(primitive), Op, "{op} is not defined for {primitive}");
    Ok(Reduction { op, primitive })
}

#[inline(always)]
fn accumulation(origin: Buffer<'_>, target: Target<'_>, op: Op) -> Result<Reduction> {
    ensure!(op != Op::NoOp, Op, "{op} is only for operations that fetch");
    reduction(op, target, &[origin])
}

impl Window {
    /// The fast path to a mapped target. Returns whether it has carried out `op`.
    ///
    /// A `LEAF` call calls nothing, so its caller needs no stack frame. It takes only a few bytes, and
    /// of the atomic verbs only the sum of one common number.
    #[inline(always)]
    pub fn try_mapped<const LEAF: bool>(&self, rank: u32, op: BlockOp) -> bool {
        self.targets
            .open_and_mapped(rank)
            .is_some_and(|local| local.try_block::<LEAF>(op, self.residence))
    }

    /// As a `LEAF` call of [`try_mapped`](Self::try_mapped), which serves only the thread that made the window.
    #[inline(always)]
    pub fn try_mapped_as_guest(&self, rank: u32, op: BlockOp) -> bool {
        self.targets
            .open_and_mapped(rank)
            .is_some_and(|local| local.try_as_guest(op, self.residence))
    }

    /// The fast path to any other target. Returns whether it has started `op`.
    ///
    /// A `LEAF` call takes only a few bytes, which can join the last record to that target.
    #[inline(always)]
    pub fn try_unmapped<const LEAF: bool>(&self, rank: u32, op: BlockOp) -> bool {
        let most = (self.most_small as usize).min(if LEAF { INLINE_LIMIT } else { usize::MAX });
        matches!(op.small(most, self.residence), Some(op) if self.issuer().try_small::<LEAF>(rank, op))
    }

    /// Whether `op` is worth [trying to inject](Self::try_inject).
    #[inline(always)]
    pub fn may_inject(&self, op: BlockOp) -> bool {
        matches!(op.verb(), Verb::Put) && self.injects
    }

    /// The fast path of a short put over an RDMA NIC. Returns whether it has started `op`.
    #[inline(always)]
    pub fn try_inject(&self, rank: u32, op: BlockOp) -> bool {
        matches!(op.small(INJECTED, self.residence), Some(op) if self.issuer().try_inject(rank, op))
    }

    /// A put of one block, which is injected if it can be. Its arguments fit the registers.
    ///
    /// # Safety
    /// As for [`put`](Self::put).
    #[inline(never)]
    unsafe fn put_block(
        &self,
        source: *mut u8,
        len: usize,
        rank: u32,
        displacement: isize,
    ) -> Result<()> {
        #[inline(never)]
        unsafe fn otherwise(
            window: &Window,
            source: *mut u8,
            count: usize,
            rank: u32,
            displacement: isize,
        ) -> Result<()> {
            let target = Target { rank, displacement, count, layout: Layout::bytes() };
            // SAFETY: as the caller promises.
            unsafe {
                window.fast_or_general((Verb::Put, Buffer::bytes(source, count), nothing()), target)
            }
        }
        // SAFETY: as the caller promises.
        unsafe {
            let op = BlockOp::new(Verb::Put, source, source, displacement, len);
            if self.try_inject(rank, op) {
                Ok(())
            } else {
                otherwise(self, source, len, rank, displacement)
            }
        }
    }

    /// Whichever other fast path leads to `rank`, also for the first operation of an epoch. It may open the
    /// target and still turn `op` down, as the general path does before it checks the bounds.
    #[inline(always)]
    pub fn try_block(&self, rank: u32, op: BlockOp) -> bool {
        match self.targets.mapped_as_expected(rank) {
            Some(local) => {
                let open = || op.size() > 0 && self.issuer().open(op.verb().name(), rank).is_ok();
                (local.is_open_as(rank) || open())
                    && (local.try_block::<false>(op, self.residence) || self.try_dynamic(rank, op))
            }
            None => self.try_dynamic(rank, op) || self.try_unmapped::<false>(rank, op),
        }
    }

    #[inline(always)]
    fn try_dynamic(&self, rank: u32, op: BlockOp) -> bool {
        self.targets.terms().is_dynamic && dynamic::try_block(self, rank, op)
    }

    /// # Safety
    /// The buffers stay valid until the operation is locally complete.
    #[inline(always)]
    unsafe fn mapped_or(
        &self,
        parts: Parts<'_>,
        target: Target<'_>,
        otherwise: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        let op = unsafe { as_block(parts, target) };
        match op {
            Some(op) if self.try_mapped::<false>(target.rank, op) => Ok(()),
            // SAFETY: as the caller promises.
            Some(op) if self.may_inject(op) => unsafe {
                self.put_block(parts.1.base, op.size(), target.rank, target.displacement)
            },
            _ => otherwise(),
        }
    }

    /// # Safety
    /// As for [`mapped_or`](Self::mapped_or).
    #[inline(always)]
    unsafe fn fast_or_general(&self, parts: Parts<'_>, target: Target<'_>) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            let is_started =
                as_block(parts, target).is_some_and(|op| self.try_block(target.rank, op));
            if is_started { Ok(()) } else { self.issue(&self.call(parts, target)).map(drop) }
        }
    }

    /// # Safety
    /// As for [`mapped_or`](Self::mapped_or).
    #[inline(always)]
    unsafe fn call<'a>(&self, (verb, source, sink): Parts<'a>, target: Target<'a>) -> Call<'a> {
        // SAFETY: as the caller promises.
        let [source, sink] =
            [source, sink].map(|side| unsafe { ValidBuffer::new(side) }.residing(self.residence));
        Call::new(verb, source, sink, target)
    }

    /// The general path. The operation gets a request only if it wants one and is not complete.
    #[inline(never)]
    fn issue(&self, call: &Call<'_>) -> Result<Option<Request>> {
        let len = call.measure()?;
        match self.runtime().profile() {
            None => self.route(call, len),
            Some(profile) => timed::issue(self, profile, call, len),
        }
    }

    /// Starts an operation of `len` bytes on whichever way leads to its target.
    #[inline(always)]
    pub(super) fn route(&self, call: &Call<'_>, len: usize) -> Result<Option<Request>> {
        let (issuer, rank) = (self.issuer(), call.target.rank);
        if let Some(target) = self.targets.attaching(rank) {
            return dynamic::issue(issuer, call, len, target);
        }
        match (self.targets.local(rank), &self.migration) {
            _ if self.options.nic_atomics && call.verb.is_atomic() => {
                issuer.on_nic(call, len).map(|()| None)
            }
            (Some(local), _) if local.is_mapped() => issuer.mapped(call, len, local).map(|()| None),
            (None, Some(migration)) => migration.issue(issuer, call, len),
            _ => issuer.unmapped(call, len),
        }
    }

    /// # Safety
    /// As for [`mapped_or`](Self::mapped_or).
    #[inline(always)]
    unsafe fn with_request(&self, parts: Parts<'_>, target: Target<'_>) -> Result<Request> {
        #[inline(never)]
        unsafe fn elsewhere(
            window: &Window,
            parts: Parts<'_>,
            target: Target<'_>,
        ) -> Result<Request> {
            // SAFETY: as the caller promises.
            let (op, call) = unsafe { (as_block(parts, target), window.call(parts, target)) };
            let small = op.and_then(|op| op.small(window.most_small as usize, window.residence));
            let mut request = small.and_then(|op| window.issuer().try_request(target.rank, op));
            if request.is_none() {
                request = window.issue(&Call { wants_request: true, ..call })?;
            }
            Ok(request.unwrap_or(Request::DONE))
        }
        // SAFETY: as the caller promises.
        unsafe {
            match as_block(parts, target) {
                Some(op) if self.try_mapped::<false>(target.rank, op) => Ok(Request::DONE),
                _ => elsewhere(self, parts, target),
            }
        }
    }

    /// Writes `origin` to `target`.
    ///
    /// # Safety
    /// `origin` stays valid and unchanged until the operation is locally complete.
    #[inline(always)]
    pub unsafe fn put(&self, origin: Buffer<'_>, target: Target<'_>) -> Result<()> {
        #[inline(never)]
        unsafe fn elsewhere(window: &Window, origin: Buffer<'_>, target: Target<'_>) -> Result<()> {
            // SAFETY: as the caller promises.
            unsafe { window.fast_or_general((Verb::Put, origin, nothing()), target) }
        }
        // SAFETY: as the caller promises.
        unsafe {
            self.mapped_or((Verb::Put, origin, nothing()), target, || {
                elsewhere(self, origin, target)
            })
        }
    }

    /// Reads `target` into `origin`.
    ///
    /// # Safety
    /// `origin` stays valid, and is not used otherwise, until the operation is locally complete.
    #[inline(always)]
    pub unsafe fn get(&self, origin: Buffer<'_>, target: Target<'_>) -> Result<()> {
        #[inline(never)]
        unsafe fn elsewhere(window: &Window, origin: Buffer<'_>, target: Target<'_>) -> Result<()> {
            // SAFETY: as the caller promises.
            unsafe { window.fast_or_general((Verb::Get, nothing(), origin), target) }
        }
        // SAFETY: as the caller promises.
        unsafe {
            self.mapped_or((Verb::Get, nothing(), origin), target, || {
                elsewhere(self, origin, target)
            })
        }
    }

    /// Combines each element of `target` with that of `origin`, atomically.
    ///
    /// # Safety
    /// As for [`put`](Self::put).
    #[inline(always)]
    pub unsafe fn accumulate(&self, origin: Buffer<'_>, target: Target<'_>, op: Op) -> Result<()> {
        #[inline(never)]
        unsafe fn elsewhere(
            window: &Window,
            origin: Buffer<'_>,
            target: Target<'_>,
            op: Op,
        ) -> Result<()> {
            // SAFETY: as the caller promises.
            unsafe {
                window.fast_or_general(
                    (Verb::Accumulate(accumulation(origin, target, op)?), origin, nothing()),
                    target,
                )
            }
        }
        let fits = |&primitive: &Primitive| {
            origin.layout.primitive() == Some(primitive) && op != Op::NoOp && op.fits(primitive)
        };
        // SAFETY: as the caller promises.
        unsafe {
            let elsewhere = || elsewhere(self, origin, target, op);
            let Some(primitive) = target.layout.primitive().filter(fits) else {
                return elsewhere();
            };
            self.mapped_or(
                (Verb::Accumulate(Reduction { op, primitive }), origin, nothing()),
                target,
                elsewhere,
            )
        }
    }

    /// As [`accumulate`](Self::accumulate), and fetches the old elements of the whole target
    /// into `result`.
    ///
    /// # Safety
    /// `origin` as for [`put`](Self::put), unless `op` is `NoOp`; `result` as for [`get`](Self::get).
    #[inline(never)]
    pub unsafe fn get_accumulate(
        &self,
        origin: Buffer<'_>,
        result: Buffer<'_>,
        target: Target<'_>,
        op: Op,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            let parts = self.begin_get_accumulate(origin, result, target, op)?;
            self.mapped_or(parts, target, || self.fast_or_general(parts, target))
        }
    }

    /// Checks a get-accumulate, and returns the operation that is left to issue.
    ///
    /// MPI fetches the whole target, though it updates only as many elements as the origin has. So
    /// a shorter origin starts with an atomic read of the target. The call that follows fetches its
    /// elements again as it updates them, and completes last, since atomics keep their order.
    ///
    /// # Safety
    /// As for [`get_accumulate`](Self::get_accumulate).
    #[inline]
    unsafe fn begin_get_accumulate<'a>(
        &self,
        origin: Buffer<'a>,
        result: Buffer<'a>,
        target: Target<'a>,
        op: Op,
    ) -> Result<Parts<'a>> {
        let origin = if op == Op::NoOp { nothing() } else { origin };
        let how = reduction(op, target, &[origin, result])?;
        let (sent, described) =
            (bytes(origin.count, origin.layout)?, bytes(target.count, target.layout)?);
        ensure!(
            sent <= described,
            Truncate,
            "get-accumulate to rank {} sends {sent} bytes, but its target describes {described}",
            target.rank
        );
        if sent < described && op != Op::NoOp {
            let read = (Verb::GetAccumulate(Reduction { op: Op::NoOp, ..how }), nothing(), result);
            if sent == 0 {
                return Ok(read);
            }
            // SAFETY: as the caller promises.
            self.issue(&unsafe { self.call(read, target) })?;
        }
        Ok((Verb::GetAccumulate(how), origin, result))
    }

    /// [`get_accumulate`](Self::get_accumulate) on one element. `origin` is read before it returns.
    ///
    /// # Safety
    /// `origin` has an element, unless `op` is `NoOp`; `result` as for [`get`](Self::get).
    #[inline(always)]
    pub unsafe fn fetch_and_op(
        &self,
        origin: *const u8,
        result: *mut u8,
        primitive: Primitive,
        rank: u32,
        displacement: isize,
        op: Op,
    ) -> Result<()> {
        let (layout, verb) =
            (Layout::of(primitive), Verb::GetAccumulate(Reduction { op, primitive }));
        let (element, mut operand) = (|base| Buffer::new(base, 1, layout), [0_u128; 2]);
        // SAFETY: as the caller promises. One element on the host is sent before the call returns.
        unsafe {
            let is_block = op.fits(primitive) && layout.is_gapless() && origin != result;
            let block = || BlockOp::new(verb, origin, result, displacement, layout.size());
            if is_block
                && (self.try_mapped::<false>(rank, block()) || self.try_dynamic(rank, block()))
            {
                return Ok(());
            }
            let copy = element(operand.as_mut_ptr().cast());
            match (op, layout.is_gapless()) {
                (Op::NoOp, _) => {}
                (_, true) => self.residence.copy_bytes(copy.base, origin, layout.size()),
                _ => self.residence.copy(copy, element(origin.cast_mut()), 0..layout.size()),
            }
            let block = BlockOp::new(verb, copy.base, result, displacement, layout.size());
            if op.fits(primitive) && layout.is_gapless() && self.try_unmapped::<false>(rank, block)
            {
                return Ok(());
            }
            self.get_accumulate(
                copy,
                element(result),
                Target { rank, displacement, count: 1, layout },
                op,
            )
        }
    }

    /// Fetches an element into `result`, and replaces it with `origin` if it equals `compare`.
    /// Those two are read before it returns.
    ///
    /// # Safety
    /// `origin` and `compare` have an element each; `result` as for [`get`](Self::get).
    #[inline]
    pub unsafe fn compare_and_swap(
        &self,
        origin: *const u8,
        compare: *const u8,
        result: *mut u8,
        primitive: Primitive,
        rank: u32,
        displacement: isize,
    ) -> Result<()> {
        ensure!(
            primitive.can_compare_and_swap(),
            Type,
            "compare-and-swap needs an integer, not {primitive}"
        );
        let (layout, len, mut operands) =
            (Layout::of(primitive), primitive.size(), [0; 2 * MAX_SWAPPED]);
        let (source, target) =
            (operands[..2 * len].as_mut_ptr(), Target { rank, displacement, count: 1, layout });
        let parts =
            (Verb::CompareSwap, Buffer::bytes(source, 2 * len), Buffer::new(result, 1, layout));
        // SAFETY: as the caller promises. One element on the host is sent before the call returns.
        unsafe {
            self.residence.copy_bytes(source, origin, len);
            self.residence.copy_bytes(source.add(len), compare, len);
            self.mapped_or(parts, target, || self.fast_or_general(parts, target))
        }
    }

    /// As [`put`](Self::put), with a request for its local completion.
    ///
    /// # Safety
    /// As for `put`.
    #[inline(always)]
    pub unsafe fn rput(&self, origin: Buffer<'_>, target: Target<'_>) -> Result<Request> {
        // SAFETY: as the caller promises.
        unsafe { self.with_request((Verb::Put, origin, nothing()), target) }
    }

    /// As [`get`](Self::get), with a request for its completion.
    ///
    /// # Safety
    /// As for `get`.
    #[inline(always)]
    pub unsafe fn rget(&self, origin: Buffer<'_>, target: Target<'_>) -> Result<Request> {
        // SAFETY: as the caller promises.
        unsafe { self.with_request((Verb::Get, nothing(), origin), target) }
    }

    /// As [`accumulate`](Self::accumulate), with a request for its local completion.
    ///
    /// # Safety
    /// As for `accumulate`.
    pub unsafe fn raccumulate(
        &self,
        origin: Buffer<'_>,
        target: Target<'_>,
        op: Op,
    ) -> Result<Request> {
        let verb = Verb::Accumulate(accumulation(origin, target, op)?);
        // SAFETY: as the caller promises.
        unsafe { self.with_request((verb, origin, nothing()), target) }
    }

    /// As [`get_accumulate`](Self::get_accumulate), with a request that completes once the target
    /// has been updated.
    ///
    /// # Safety
    /// As for `get_accumulate`.
    pub unsafe fn rget_accumulate(
        &self,
        origin: Buffer<'_>,
        result: Buffer<'_>,
        target: Target<'_>,
        op: Op,
    ) -> Result<Request> {
        // SAFETY: as the caller promises.
        unsafe { self.with_request(self.begin_get_accumulate(origin, result, target, op)?, target) }
    }

    /// As [`put`](Self::put), and raises the target's `counter` once the data is in its memory.
    ///
    /// # Safety
    /// As for `put`.
    pub unsafe fn put_notify(
        &self,
        origin: Buffer<'_>,
        target: Target<'_>,
        counter: u32,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        self.issue_notified(unsafe { self.call((Verb::Put, origin, nothing()), target) }, counter)
    }

    /// As [`get`](Self::get), and raises the target's `counter` once its memory has been read.
    ///
    /// # Safety
    /// As for `get`.
    pub unsafe fn get_notify(
        &self,
        origin: Buffer<'_>,
        target: Target<'_>,
        counter: u32,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        self.issue_notified(unsafe { self.call((Verb::Get, nothing(), origin), target) }, counter)
    }

    fn issue_notified(&self, call: Call<'_>, counter: u32) -> Result<()> {
        self.counter(counter)?;
        self.issue(&Call { notify: Some(counter), ..call }).map(drop)
    }

    /// The number of counters that each rank has.
    pub fn notify_counters(&self) -> u32 {
        self.options.counters
    }

    fn counter(&self, counter: u32) -> Result<&AtomicU64> {
        self.part().control().counters().get(counter as usize).ok_or_else(|| {
            let count = self.notify_counters();
            error!(Argument, "the window has {count} counters, and no counter {counter}; raise farside_notify_counters")
        })
    }

    /// Makes progress, and returns the value of this rank's `counter`.
    pub fn notify_test(&self, counter: u32) -> Result<u64> {
        let counter = self.counter(counter)?;
        self.runtime().progress()?;
        Ok(counter.load(Acquire))
    }

    /// Waits until this rank's `counter` has reached `at_least`, and returns its value.
    pub fn notify_wait(&self, counter: u32, at_least: u64) -> Result<u64> {
        let (value, mut seen) = (self.counter(counter)?, 0);
        let what = self.targets.describe("notify_wait", || {
            format!("counter {counter} to go from {} to {at_least}", value.load(Relaxed))
        });
        let _wait = self.targets.time_wait(Cause::Peer, None);
        self.runtime().wait_until(&what, || {
            seen = value.load(Acquire);
            seen >= at_least
        })?;
        Ok(seen)
    }

    /// Sets this rank's `counter` to 0, and returns the value that it had.
    pub fn notify_reset(&self, counter: u32) -> Result<u64> {
        self.runtime().await_deferred_lock()?;
        Ok(self.counter(counter)?.swap(0, AcqRel))
    }
}
