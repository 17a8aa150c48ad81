//! The operations that every epoch offers. Each borrows its buffers until the epoch closes.

#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::ptr;

use bytemuck::Pod;
use farside_datatype::{Element, Op};

use super::guarded::Guarded;
use super::request::Purpose;
use super::target::displacement;
use super::window::elements_at;
use super::{Local, Mode, Sink, Source, Target, Typed};
use crate::error::{Error, Result, ensure, error};
use crate::{protocol, window};

/// The right to start operations on a [`Window`](crate::Window), lent to the closure of an epoch.
///
/// Most operations only start when they are called, and complete, in any order, by the time that
/// the epoch closes. They borrow their buffers for `'env`, which outlasts the closure, so a buffer
/// is declared outside it, and a result is read after it. Those that end in `_copy` take data that is
/// computed inside. A [`Passive`](crate::Passive) epoch also has operations that end in `_now` and complete before they return, and requests.
///
/// Any number of threads may share an epoch. An operation that returns an error has changed
/// nothing, and the epoch goes on. On a dynamic window an access outside attached memory may be
/// reported only by the next flush, or when the epoch closes. The epoch closes in good order
/// whatever its closure returns, but a panic in it, or in an operation on any thread, ends the job.
///
/// Accumulates, fetches and compare-and-swaps are atomic for each element, and those from one rank
/// to the same element take effect in order. A put that races with another operation on the same
/// bytes leaves them with unspecified values, and harms nothing else: the copy kernels derive no
/// address and no length from the bytes that they move.
pub struct Epoch<'env, T, M> {
    pub(super) window: &'env Guarded<window::Window>,
    /// The one rank whose operations the epoch's close completes, if it does not complete all.
    only: Option<u32>,
    /// Makes `'env` invariant, so that it cannot shrink to let in a buffer that dies sooner.
    types: PhantomData<fn(&'env (), T, M) -> &'env ()>,
}

impl<'env, T: Pod, M: Mode> Epoch<'env, T, M> {
    #[inline]
    pub(super) fn new(window: &'env Guarded<window::Window>, only: Option<u32>) -> Self {
        Self { window, only, types: PhantomData }
    }

    /// Starts to copy `data` to `target`.
    #[inline]
    pub fn put<'l>(
        &self,
        mut data: impl Source<'env, T>,
        target: impl Into<Target<'l>>,
    ) -> Result<()> {
        let (data, target) = (data.describe()?, self.admit(target)?);
        // SAFETY: the source is borrowed until the epoch has closed.
        self.window.attempt(|raw| unsafe { raw.put(data, target.for_bytes(data)) })
    }

    /// Starts to copy `target` into `into`.
    #[inline]
    pub fn get<'l>(
        &self,
        mut into: impl Sink<'env, T>,
        target: impl Into<Target<'l>>,
    ) -> Result<()> {
        let (into, target) = (into.describe()?, self.admit(target)?);
        // SAFETY: the sink is borrowed until the epoch has closed.
        self.window.attempt(|raw| unsafe { raw.get(into, target.for_bytes(into)) })
    }

    /// Starts to combine each element of `data` into its element of `target`.
    #[inline]
    pub fn accumulate<'l>(
        &self,
        mut data: impl Source<'env, T> + Typed<T>,
        target: impl Into<Target<'l>>,
        op: Op,
    ) -> Result<()> {
        let (data, target) = (data.describe_elements()?, self.admit(target)?);
        // SAFETY: the source is borrowed until the epoch has closed.
        self.window.attempt(|raw| unsafe { raw.accumulate(data, target.for_elements(data), op) })
    }

    /// A [`put`](Self::put) that has finished with `data` when it returns, so that may be a temporary. Short data
    /// is copied. Long data is sent from where it lies, which this waits for.
    ///
    /// ```
    /// use farside::{Active, Window};
    ///
    /// farside::run(|world| {
    ///     let mut window = Window::<u32, Active>::allocate(world, 3)?;
    ///     window.fence(|epoch| (0..3).try_for_each(|i| epoch.put_copy(&(i * i), (world.rank(), i as usize))))?;
    ///     assert_eq!(window.local()?, [0, 1, 4]);
    ///     Ok(())
    /// });
    /// ```
    #[inline]
    pub fn put_copy<'a, 'l>(
        &self,
        mut data: impl Source<'a, T>,
        target: impl Into<Target<'l>>,
    ) -> Result<()> {
        let (data, target) = (data.describe()?, self.admit(target)?);
        // SAFETY: the source is borrowed until the request has been waited for.
        let request =
            self.window.attempt(|raw| unsafe { raw.rput(data, target.for_bytes(data)) })?;
        self.await_release(&request, target.rank)
    }

    /// An [`accumulate`](Self::accumulate) that has finished with `data` when it returns.
    #[inline]
    pub fn accumulate_copy<'a, 'l>(
        &self,
        mut data: impl Source<'a, T> + Typed<T>,
        target: impl Into<Target<'l>>,
        op: Op,
    ) -> Result<()> {
        let (data, target) = (data.describe_elements()?, self.admit(target)?);
        // SAFETY: the source is borrowed until the request has been waited for.
        let request = self
            .window
            .attempt(|raw| unsafe { raw.raccumulate(data, target.for_elements(data), op) })?;
        self.await_release(&request, target.rank)
    }

    /// Any wait would also be for a lock that is deferred, so one is begun only if it is needed.
    #[inline]
    fn await_release(&self, request: &protocol::Request, rank: u32) -> Result<()> {
        if request.has_succeeded() {
            return Ok(());
        }
        Purpose::OneSided { window: self.window, rank }.wait(request).map(drop)
    }

    /// As [`accumulate`](Self::accumulate), and fetches the elements as they were `before`. With
    /// [`Op::NoOp`] it is an atomic read, and `data` may be empty.
    #[inline]
    pub fn get_accumulate<'l>(
        &self,
        mut data: impl Source<'env, T> + Typed<T>,
        mut before: impl Sink<'env, T> + Typed<T>,
        target: impl Into<Target<'l>>,
        op: Op,
    ) -> Result<()> {
        let (data, before) = (data.describe_elements()?, before.describe_elements()?);
        let target = self.admit(target)?.for_elements(before);
        // SAFETY: the source and the sink are borrowed until the epoch has closed.
        self.window.attempt(|raw| unsafe { raw.get_accumulate(data, before, target, op) })
    }

    /// This rank's elements in `range`, to use as the local buffer of an operation. So data can go
    /// from window to window with no copy between.
    pub fn local(&self, range: impl RangeBounds<usize>) -> Result<Local<'env, T>> {
        let all = elements_at::<T>(self.window.base(), self.window.size());
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => all.len(),
        };
        ensure!(
            start <= end && end <= all.len(),
            RmaRange,
            "elements {start}..{end} are not among the {} of this rank's window",
            all.len()
        );
        let first = all.cast::<T>().wrapping_add(start);
        Ok(Local::new(ptr::slice_from_raw_parts_mut(first, end - start)))
    }

    /// `target`, if this epoch's close will complete an operation on it. Another epoch, on another
    /// thread perhaps, could otherwise carry the operation past the end of `'env`.
    #[inline]
    pub(super) fn admit<'l>(&self, target: impl Into<Target<'l>>) -> Result<Target<'l>> {
        let target = target.into();
        match self.only {
            Some(only) if only != target.rank => Err(not_locked(only, target.rank)),
            _ => Ok(target),
        }
    }
}

impl<'env, T: Element, M: Mode> Epoch<'env, T, M> {
    /// Starts to combine `value` into one element, and to fetch it as it was `before`.
    #[inline]
    pub fn fetch_and_op(
        &self,
        value: T,
        before: &'env mut T,
        target: (u32, usize),
        op: Op,
    ) -> Result<()> {
        // SAFETY: `before` is borrowed until the epoch has closed.
        unsafe { self.start_fetch_and_op(value, before, target, op) }
    }

    /// Starts to replace one integer with `new` if it equals `current`, and to fetch it as it was
    /// `before`.
    #[inline]
    pub fn compare_and_swap(
        &self,
        current: T,
        new: T,
        before: &'env mut T,
        target: (u32, usize),
    ) -> Result<()> {
        // SAFETY: `before` is borrowed until the epoch has closed.
        unsafe { self.start_compare_and_swap(current, new, before, target) }
    }

    /// # Safety
    /// `before` is writable, and otherwise unused, until the operation completes.
    #[inline]
    pub(super) unsafe fn start_fetch_and_op(
        &self,
        value: T,
        before: *mut T,
        (rank, index): (u32, usize),
        op: Op,
    ) -> Result<()> {
        self.admit((rank, index))?;
        let (value, at) = (ptr::from_ref(&value).cast(), displacement(index));
        // SAFETY: `value` is read before the call returns, and the caller keeps `before`.
        self.window.attempt(|raw| unsafe {
            raw.fetch_and_op(value, before.cast(), T::PRIMITIVE, rank, at, op)
        })
    }

    /// # Safety
    /// `before` is writable, and otherwise unused, until the operation completes.
    #[inline]
    pub(super) unsafe fn start_compare_and_swap(
        &self,
        current: T,
        new: T,
        before: *mut T,
        (rank, index): (u32, usize),
    ) -> Result<()> {
        self.admit((rank, index))?;
        let (new, current) = (ptr::from_ref(&new).cast(), ptr::from_ref(&current).cast());
        let (before, at) = (before.cast(), displacement(index));
        // SAFETY: `new` and `current` are read before the call returns, and the caller keeps `before`.
        self.window.attempt(|raw| unsafe {
            raw.compare_and_swap(new, current, before, T::PRIMITIVE, rank, at)
        })
    }
}

impl<T, M: Mode> fmt::Debug for Epoch<'_, T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Epoch")
            .field("mode", &M::NAME)
            .field("only", &self.only)
            .finish_non_exhaustive()
    }
}

#[cold]
fn not_locked(locked: u32, rank: u32) -> Error {
    error!(RmaSync, "this epoch has locked rank {locked}, so it cannot reach rank {rank}")
}
