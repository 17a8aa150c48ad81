//! What only a passive epoch offers: the ways to complete an operation before the epoch closes.
//!
//! The `_now` forms wait, so they borrow their buffers for the call only. A request borrows them
//! for the whole epoch, like any operation.

#![allow(unsafe_code)]

use bytemuck::Pod;
use farside_datatype::{Element, Op};

use super::request::Purpose;
use super::{Epoch, Passive, Request, Sink, Source, Target, Typed};
use crate::error::Result;

impl<'env, T: Pod> Epoch<'env, T, Passive> {
    /// Waits until this rank's operations so far are complete at `rank`.
    #[inline]
    pub fn flush(&self, rank: u32) -> Result<()> {
        self.window.attempt(|raw| raw.flush(rank))
    }

    /// Waits until this rank's operations so far are complete at all their targets.
    #[inline]
    pub fn flush_all(&self) -> Result<()> {
        self.window.attempt(|raw| raw.flush_all())
    }

    /// Waits until this rank's operations on `rank` so far have finished with their local buffers.
    #[inline]
    pub fn flush_local(&self, rank: u32) -> Result<()> {
        self.window.attempt(|raw| raw.flush_local(rank))
    }

    /// Waits until all this rank's operations so far have finished with their local buffers.
    #[inline]
    pub fn flush_local_all(&self) -> Result<()> {
        self.window.attempt(|raw| raw.flush_local_all())
    }

    /// Orders this rank's loads and stores through [pointers](crate::Window::shared_part) with the
    /// window's other accesses.
    #[inline]
    pub fn sync(&self) -> Result<()> {
        self.window.timed("sync", |raw| raw.sync())
    }

    /// A [`put`](Self::put) that is complete at the target when it returns.
    #[inline]
    pub fn put_now<'a, 'l>(
        &self,
        mut data: impl Source<'a, T>,
        target: impl Into<Target<'l>>,
    ) -> Result<()> {
        let (data, target) = (data.describe()?, self.admit(target)?);
        // SAFETY: the source is borrowed until the flush has completed the operation.
        self.window.attempt(|raw| unsafe { raw.put(data, target.for_bytes(data)) })?;
        self.flush(target.rank)
    }

    /// A [`get`](Self::get) that has filled `into` when it returns.
    #[inline]
    pub fn get_now<'a, 'l>(
        &self,
        mut into: impl Sink<'a, T>,
        target: impl Into<Target<'l>>,
    ) -> Result<()> {
        let (into, target) = (into.describe()?, self.admit(target)?);
        // SAFETY: the sink is borrowed until the flush has completed the operation.
        self.window.attempt(|raw| unsafe { raw.get(into, target.for_bytes(into)) })?;
        self.flush_local(target.rank)
    }

    /// An [`accumulate`](Self::accumulate) that is complete at the target when it returns.
    #[inline]
    pub fn accumulate_now<'a, 'l>(
        &self,
        mut data: impl Source<'a, T> + Typed<T>,
        target: impl Into<Target<'l>>,
        op: Op,
    ) -> Result<()> {
        let (data, target) = (data.describe_elements()?, self.admit(target)?);
        // SAFETY: the source is borrowed until the flush has completed the operation.
        unsafe { self.window.attempt(|raw| raw.accumulate(data, target.for_elements(data), op)) }?;
        self.flush(target.rank)
    }

    /// A [`get_accumulate`](Self::get_accumulate) that is complete when it returns.
    #[inline]
    pub fn get_accumulate_now<'a, 'l>(
        &self,
        mut data: impl Source<'a, T> + Typed<T>,
        mut before: impl Sink<'a, T> + Typed<T>,
        target: impl Into<Target<'l>>,
        op: Op,
    ) -> Result<()> {
        let (data, before) = (data.describe_elements()?, before.describe_elements()?);
        let target = self.admit(target)?.for_elements(before);
        // SAFETY: the source and the sink are borrowed until the flush has completed the operation.
        self.window.attempt(|raw| unsafe { raw.get_accumulate(data, before, target, op) })?;
        self.flush_local(target.rank)
    }

    /// A [`put`](Self::put) whose request completes when `data` is free again.
    pub fn rput<'l, B: Source<'env, T>>(
        &self,
        data: B,
        target: impl Into<Target<'l>>,
    ) -> Result<Request<'_, B>> {
        let target = self.admit(target)?;
        Request::start(self.on(target), data, |data| {
            let data = data.describe()?;
            // SAFETY: the source is borrowed until the request completes or the epoch has closed.
            self.window.attempt(|raw| unsafe { raw.rput(data, target.for_bytes(data)) })
        })
    }

    /// A [`get`](Self::get) whose request completes when `into` has been filled.
    pub fn rget<'l, B: Sink<'env, T>>(
        &self,
        into: B,
        target: impl Into<Target<'l>>,
    ) -> Result<Request<'_, B>> {
        let target = self.admit(target)?;
        Request::start(self.on(target), into, |into| {
            let into = into.describe()?;
            // SAFETY: the sink is borrowed until the request completes or the epoch has closed.
            self.window.attempt(|raw| unsafe { raw.rget(into, target.for_bytes(into)) })
        })
    }

    /// An [`accumulate`](Self::accumulate) whose request completes when `data` is free again.
    pub fn raccumulate<'l, B: Source<'env, T> + Typed<T>>(
        &self,
        data: B,
        target: impl Into<Target<'l>>,
        op: Op,
    ) -> Result<Request<'_, B>> {
        let target = self.admit(target)?;
        Request::start(self.on(target), data, |data| {
            let data = data.describe_elements()?;
            // SAFETY: the source is borrowed until the request completes or the epoch has closed.
            self.window
                .attempt(|raw| unsafe { raw.raccumulate(data, target.for_elements(data), op) })
        })
    }

    /// A [`get_accumulate`](Self::get_accumulate) whose request completes when `before` has been
    /// filled, and gives back both buffers.
    pub fn rget_accumulate<'l, B: Source<'env, T> + Typed<T>, C: Sink<'env, T> + Typed<T>>(
        &self,
        data: B,
        before: C,
        target: impl Into<Target<'l>>,
        op: Op,
    ) -> Result<Request<'_, (B, C)>> {
        let target = self.admit(target)?;
        Request::start(self.on(target), (data, before), |(data, before)| {
            let (data, before) = (data.describe_elements()?, before.describe_elements()?);
            // SAFETY: both are borrowed until the request completes or the epoch has closed.
            self.window.attempt(|raw| unsafe {
                raw.rget_accumulate(data, before, target.for_elements(before), op)
            })
        })
    }

    /// A [`put`](Self::put) that adds one to the target's `counter` once its data is complete there.
    ///
    /// ```
    /// use farside::{Passive, Window};
    ///
    /// farside::run(|world| {
    ///     let (rank, next) = (world.rank(), (world.rank() + 1) % world.size());
    ///     let window = Window::<f64, Passive>::allocate(world, 2)?;
    ///     window.lock_all(|epoch| {
    ///         epoch.put_notify(&[0.5, 1.5], (next, 0), 3)?;
    ///         window.notify_wait(3, 1)?;
    ///         let mut received = [0.0; 2];
    ///         epoch.get_now(&mut received, (rank, 0))?;
    ///         assert_eq!(received, [0.5, 1.5]);
    ///         Ok(())
    ///     })?;
    ///     Ok(())
    /// });
    /// ```
    #[inline]
    pub fn put_notify<'l>(
        &self,
        mut data: impl Source<'env, T>,
        target: impl Into<Target<'l>>,
        counter: u32,
    ) -> Result<()> {
        let (data, target) = (data.describe()?, self.admit(target)?);
        // SAFETY: the source is borrowed until the epoch has closed.
        self.window.attempt(|raw| unsafe { raw.put_notify(data, target.for_bytes(data), counter) })
    }

    /// A [`put_notify`](Self::put_notify) that has finished with `data` when it returns. Unlike
    /// [`put_now`](Self::put_now) it need not wait for the target, which has its counter.
    #[inline]
    pub fn put_notify_now<'a, 'l>(
        &self,
        mut data: impl Source<'a, T>,
        target: impl Into<Target<'l>>,
        counter: u32,
    ) -> Result<()> {
        let (data, target) = (data.describe()?, self.admit(target)?);
        // SAFETY: the source is borrowed until the flush has completed the operation.
        unsafe {
            self.window.attempt(|raw| raw.put_notify(data, target.for_bytes(data), counter))
        }?;
        self.flush_local(target.rank)
    }

    /// A [`get`](Self::get) that adds one to the target's `counter` once its data has been read there.
    #[inline]
    pub fn get_notify<'l>(
        &self,
        mut into: impl Sink<'env, T>,
        target: impl Into<Target<'l>>,
        counter: u32,
    ) -> Result<()> {
        let (into, target) = (into.describe()?, self.admit(target)?);
        // SAFETY: the sink is borrowed until the epoch has closed.
        self.window.attempt(|raw| unsafe { raw.get_notify(into, target.for_bytes(into), counter) })
    }

    /// A [`get_notify`](Self::get_notify) that has filled `into` when it returns.
    #[inline]
    pub fn get_notify_now<'a, 'l>(
        &self,
        mut into: impl Sink<'a, T>,
        target: impl Into<Target<'l>>,
        counter: u32,
    ) -> Result<()> {
        let (into, target) = (into.describe()?, self.admit(target)?);
        // SAFETY: the sink is borrowed until the flush has completed the operation.
        unsafe {
            self.window.attempt(|raw| raw.get_notify(into, target.for_bytes(into), counter))
        }?;
        self.flush_local(target.rank)
    }

    fn on(&self, target: Target<'_>) -> Purpose<'_> {
        Purpose::OneSided { window: self.window, rank: target.rank }
    }
}

impl<T: Element> Epoch<'_, T, Passive> {
    /// Combines `value` into one element, and returns it as it was before.
    #[inline]
    pub fn fetch_and_op_now(&self, value: T, target: (u32, usize), op: Op) -> Result<T> {
        let mut before = T::zeroed();
        // SAFETY: `before` is left alone until the flush has completed the operation.
        unsafe { self.start_fetch_and_op(value, &raw mut before, target, op) }?;
        self.flush_local(target.0)?;
        Ok(before)
    }

    /// Replaces one integer with `new` if it equals `current`, and returns it as it was before.
    #[inline]
    pub fn compare_and_swap_now(&self, current: T, new: T, target: (u32, usize)) -> Result<T> {
        let mut before = T::zeroed();
        // SAFETY: `before` is left alone until the flush has completed the operation.
        unsafe { self.start_compare_and_swap(current, new, &raw mut before, target) }?;
        self.flush_local(target.0)?;
        Ok(before)
    }
}
