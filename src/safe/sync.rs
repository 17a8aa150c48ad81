//! The two modes of a window: how each opens epochs, and when each keeps its peers out.
//!
//! A peer of an active window reaches this rank only inside this rank's own `fence` or
//! `post_start`. Both borrow the window exclusively, as a slice does. A peer of a passive window
//! holds this rank's lock, so a slice needs that lock exclusively.

#![allow(unsafe_code)]

use bytemuck::Pod;

use super::guarded::Guarded;
use super::job::is_job_failure;
use super::{Epoch, Window};
use crate::Group;
use crate::error::{Error, Result, error};
use crate::part::LockKind;
use crate::progress::AbortOnPanic;
use crate::window::{self, Assert};

/// How the ranks of a [`Window`] synchronise: [`Active`] or [`Passive`]. The trait is sealed.
pub trait Mode: sealed::Mode {}

mod sealed {
    pub trait Mode: 'static {
        const NAME: &'static str;
        const LOCKS: bool;
    }
}

/// The mode in which targets take part: ranks open epochs together, with [`Window::fence`] or
/// [`Window::post_start`]. Between epochs, each rank has its elements as a [slice](Window::local).
#[derive(Debug)]
#[non_exhaustive]
pub struct Active;

/// The mode in which targets do nothing: an origin opens epochs alone, with [`Window::lock_all`],
/// [`Window::lock_shared`] or [`Window::lock_exclusive`], even while its targets compute. A rank has
/// its elements as a slice [under its own lock](Window::lock_local).
#[derive(Debug)]
#[non_exhaustive]
pub struct Passive;

impl Mode for Active {}
impl Mode for Passive {}

impl sealed::Mode for Active {
    const NAME: &'static str = "active";
    const LOCKS: bool = false;
}

impl sealed::Mode for Passive {
    const NAME: &'static str = "passive";
    const LOCKS: bool = true;
}

impl<T: Pod> Window<T, Active> {
    /// This rank's elements. A [shared](crate::WindowBuilder::shared) window refuses.
    pub fn local(&mut self) -> Result<&mut [T]> {
        self.ensure_in_step()?;
        // SAFETY: no peer reaches the elements until this rank's next epoch, which needs `self`.
        Ok(unsafe { &mut *self.private_elements()? })
    }

    /// Runs `body` in an epoch between two fences, in which any rank may be a target. Collective.
    /// When it returns, all operations from this rank and to it are complete.
    ///
    /// ```
    /// use farside::{Active, Op, Window};
    ///
    /// farside::run(|world| {
    ///     let mut window = Window::<u32, Active>::allocate(world, 1)?;
    ///     window.fence(|epoch| epoch.accumulate(&[1], (0, 0), Op::Sum))?;
    ///     if world.rank() == 0 {
    ///         assert_eq!(window.local()?, [world.size()]);
    ///     }
    ///     Ok(())
    /// });
    /// ```
    pub fn fence<'env, R>(
        &'env mut self,
        body: impl FnOnce(&Epoch<'env, T, Active>) -> Result<R>,
    ) -> Result<R> {
        self.try_fence(body)
    }

    /// As [`fence`](Self::fence), for a `body` with an error type of its own. Each kind of epoch has such a form.
    ///
    /// ```
    /// use farside::{Active, Window};
    ///
    /// farside::try_run(|world| {
    ///     let mut window = Window::<u32, Active>::allocate(world, 1)?;
    ///     window.try_fence(|epoch| {
    ///         let value: u32 = "17".parse()?;
    ///         anyhow::Ok(epoch.put_copy(&value, (world.rank(), 0))?)
    ///     })
    /// });
    /// ```
    pub fn try_fence<'env, R, E: From<Error>>(
        &'env mut self,
        body: impl FnOnce(&Epoch<'env, T, Active>) -> Result<R, E>,
    ) -> Result<R, E> {
        self.active_epoch(
            "fence",
            |window| window.fence(Assert { no_precede: true, ..Assert::default() }),
            body,
            |window| window.fence(Assert { no_succeed: true, ..Assert::default() }),
        )
    }

    /// Runs `body` in an epoch that involves only some ranks: `origins` may reach this rank, and
    /// this rank may reach `targets`. Each of them makes a matching call. Either group may be empty.
    /// When it returns, the origins' operations are complete here, and this rank's buffers are free.
    ///
    /// This is MPI's post and start, and then its complete and wait.
    ///
    /// ```
    /// use farside::{Active, Window};
    ///
    /// farside::run(|world| {
    ///     let (rank, size) = (world.rank(), world.size());
    ///     let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    ///     let origins = world.group().include(&[previous])?;
    ///     let targets = world.group().include(&[next])?;
    ///
    ///     let (mut window, mine) = (Window::<u32, Active>::allocate(world, 1)?, [rank]);
    ///     window.post_start(&origins, &targets, |epoch| epoch.put(&mine, (next, 0)))?;
    ///     assert_eq!(window.local()?, [previous]);
    ///     Ok(())
    /// });
    /// ```
    pub fn post_start<'env, R>(
        &'env mut self,
        origins: &Group,
        targets: &Group,
        body: impl FnOnce(&Epoch<'env, T, Active>) -> Result<R>,
    ) -> Result<R> {
        self.try_post_start(origins, targets, body)
    }

    /// As [`post_start`](Self::post_start), for a `body` with an error type of its own.
    pub fn try_post_start<'env, R, E: From<Error>>(
        &'env mut self,
        origins: &Group,
        targets: &Group,
        body: impl FnOnce(&Epoch<'env, T, Active>) -> Result<R, E>,
    ) -> Result<R, E> {
        if let Some(stranger) = origins.iter().chain(targets.iter()).find(|&r| !self.group().has(r))
        {
            return Err(error!(Group, "world rank {stranger} has no part in the window").into());
        }
        self.active_epoch(
            "post_start",
            |window| {
                window.post(origins, Assert::default())?;
                window.start(targets, Assert::default())
            },
            body,
            |window| {
                let (completed, waited) = (window.complete(), window.wait());
                waited.and(completed)
            },
        )
    }

    fn active_epoch<'env, R, E: From<Error>>(
        &'env mut self,
        name: &'static str,
        open: impl FnOnce(&window::Window) -> Result<()>,
        body: impl FnOnce(&Epoch<'env, T, Active>) -> Result<R, E>,
        close: impl FnOnce(&window::Window) -> Result<()>,
    ) -> Result<R, E> {
        self.ensure_in_step()?;
        self.out_of_step = true;
        let window = &self.exposure.window;
        window.timed(name, open)?;
        let result = run_body(window, None, body);
        let closed = window.timed(name, close);
        self.out_of_step = closed.as_ref().is_err_and(is_job_failure);
        first_error(result, closed)
    }
}

impl<T: Pod> Window<T, Passive> {
    /// Runs `body` in an epoch that holds a shared lock on every rank, from start to end. This is
    /// not collective. When it returns, all of the epoch's operations are complete at their targets.
    ///
    /// A rank holds a lock once only, so its threads share one such epoch:
    ///
    /// ```
    /// use farside::{Op, Passive, Window};
    ///
    /// farside::run(|world| {
    ///     let window = Window::<u64, Passive>::allocate(world, 1)?;
    ///     let tickets = window.lock_all(|epoch| {
    ///         std::thread::scope(|threads| {
    ///             let take = || epoch.fetch_and_op_now(1, (0, 0), Op::Sum);
    ///             let other = threads.spawn(take);
    ///             Ok([take()?, other.join().unwrap()?])
    ///         })
    ///     })?;
    ///     assert_ne!(tickets[0], tickets[1]);
    ///     Ok(())
    /// });
    /// ```
    #[inline]
    pub fn lock_all<'env, R>(
        &'env self,
        body: impl FnOnce(&Epoch<'env, T, Passive>) -> Result<R>,
    ) -> Result<R> {
        self.try_lock_all(body)
    }

    /// As [`lock_all`](Self::lock_all), for a `body` with an error type of its own.
    #[inline]
    pub fn try_lock_all<'env, R, E: From<Error>>(
        &'env self,
        body: impl FnOnce(&Epoch<'env, T, Passive>) -> Result<R, E>,
    ) -> Result<R, E> {
        self.lock_all_asserting(Assert::default(), body)
    }

    /// As [`lock_all`](Self::lock_all), but takes no locks: MPI's `MPI_MODE_NOCHECK`.
    ///
    /// # Safety
    /// No rank may hold an exclusive lock on this window, or ask for one, during the epoch. That
    /// includes [`lock_local`](Self::lock_local) and [`detach`](Self::detach).
    #[inline]
    pub unsafe fn lock_all_unchecked<'env, R>(
        &'env self,
        body: impl FnOnce(&Epoch<'env, T, Passive>) -> Result<R>,
    ) -> Result<R> {
        self.lock_all_asserting(Assert { no_check: true, ..Assert::default() }, body)
    }

    /// Runs `body` in an epoch whose only target is `rank`, whose lock other ranks may share. When
    /// it returns, the epoch's operations are complete there. Epochs on different ranks may nest,
    /// or run on different threads.
    ///
    /// On another host the request travels with the first operations, which saves a round trip. So
    /// `body` may begin before the grant, and every call in it behaves as if the lock were held. To
    /// guard something else with it, such as a file, call [`flush`](Epoch::flush) first.
    #[inline]
    pub fn lock_shared<'env, R>(
        &'env self,
        rank: u32,
        body: impl FnOnce(&Epoch<'env, T, Passive>) -> Result<R>,
    ) -> Result<R> {
        self.try_lock_shared(rank, body)
    }

    /// As [`lock_shared`](Self::lock_shared), for a `body` with an error type of its own.
    #[inline]
    pub fn try_lock_shared<'env, R, E: From<Error>>(
        &'env self,
        rank: u32,
        body: impl FnOnce(&Epoch<'env, T, Passive>) -> Result<R, E>,
    ) -> Result<R, E> {
        self.lock(LockKind::Shared, rank, body)
    }

    /// As [`lock_shared`](Self::lock_shared), while no other rank has an epoch on `rank`. The lock
    /// is held before `body` begins.
    #[inline]
    pub fn lock_exclusive<'env, R>(
        &'env self,
        rank: u32,
        body: impl FnOnce(&Epoch<'env, T, Passive>) -> Result<R>,
    ) -> Result<R> {
        self.try_lock_exclusive(rank, body)
    }

    /// As [`lock_exclusive`](Self::lock_exclusive), for a `body` with an error type of its own.
    #[inline]
    pub fn try_lock_exclusive<'env, R, E: From<Error>>(
        &'env self,
        rank: u32,
        body: impl FnOnce(&Epoch<'env, T, Passive>) -> Result<R, E>,
    ) -> Result<R, E> {
        self.lock(LockKind::Exclusive, rank, body)
    }

    /// Runs `body` on this rank's elements, under their exclusive lock. So it waits for the peers'
    /// epochs on this rank, those of `lock_all` included. A [shared](crate::WindowBuilder::shared)
    /// window refuses.
    pub fn lock_local<R>(&mut self, body: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        let elements = self.private_elements()?;
        // SAFETY: the lock keeps out the peers, and the borrow of `self` the other threads.
        self.without_peers(|_| body(unsafe { &mut *elements }))
    }

    /// Waits until this rank's `counter` is `at_least`, and returns its value. The data of the
    /// operations that [raised it](Epoch::put_notify) is then complete, and
    /// [`get_now`](Epoch::get_now) from this rank reads it.
    pub fn notify_wait(&self, counter: u32, at_least: u64) -> Result<u64> {
        self.raw().timed("notify_wait", |raw| raw.notify_wait(counter, at_least))
    }

    /// The value of this rank's `counter` now.
    pub fn notify_test(&self, counter: u32) -> Result<u64> {
        self.raw().timed("notify_test", |raw| raw.notify_test(counter))
    }

    /// Sets this rank's `counter` to zero and returns its value, in one atomic step.
    pub fn notify_reset(&self, counter: u32) -> Result<u64> {
        self.raw().timed("notify_reset", |raw| raw.notify_reset(counter))
    }

    #[inline]
    fn lock_all_asserting<'env, R, E: From<Error>>(
        &'env self,
        assert: Assert,
        body: impl FnOnce(&Epoch<'env, T, Passive>) -> Result<R, E>,
    ) -> Result<R, E> {
        self.raw().timed("lock_all", |raw| raw.lock_all(assert))?;
        let result = run_body(self.raw(), None, body);
        first_error(result, self.raw().timed("unlock_all", |raw| raw.unlock_all()))
    }

    #[inline]
    fn lock<'env, R, E: From<Error>>(
        &'env self,
        kind: LockKind,
        rank: u32,
        body: impl FnOnce(&Epoch<'env, T, Passive>) -> Result<R, E>,
    ) -> Result<R, E> {
        self.raw().timed("lock", |raw| {
            raw.lock(kind, rank, Assert::default())?;
            // The body of an exclusive lock may guard anything with it, such as a file.
            if kind == LockKind::Exclusive {
                raw.comm().runtime().await_deferred_lock()
            } else {
                Ok(())
            }
        })?;
        let result = run_body(self.raw(), Some(rank), body);
        first_error(result, self.raw().timed("unlock", |raw| raw.unlock(rank)))
    }
}

impl<T: Pod, M: Mode> Window<T, M> {
    /// Runs `body` while no peer can reach this rank's memory.
    pub(super) fn without_peers<R>(&mut self, body: impl FnOnce(&Self) -> R) -> Result<R> {
        self.ensure_in_step()?;
        if !M::LOCKS {
            return Ok(body(self));
        }
        let (window, rank) = (self.raw(), self.raw().call(|raw| raw.comm().rank()));
        window.timed("lock", |raw| raw.lock(LockKind::Exclusive, rank, Assert::default()))?;
        let result = window.abort_on_panic(|| body(self));
        window.timed("unlock", |raw| raw.unlock(rank)).map(|()| result)
    }
}

/// Runs the body of an epoch that is open on `only` that rank, or on all. The caller closes the
/// epoch next, whatever the body returns.
#[inline]
fn run_body<'env, T: Pod, M: Mode, R>(
    window: &'env Guarded<window::Window>,
    only: Option<u32>,
    body: impl FnOnce(&Epoch<'env, T, M>) -> R,
) -> R {
    window.abort_on_panic(|| body(&Epoch::new(window, only)))
}

/// The `result` of a body, unless that is a success and what it ran in has not `closed` well.
#[inline]
pub(super) fn first_error<R, E: From<Error>>(
    result: Result<R, E>,
    closed: Result<()>,
) -> Result<R, E> {
    result.and_then(|result| Ok(closed.map(|()| result)?))
}
