//! Notified access: a put or get that raises a counter at the target once it is complete there.
#![allow(unsafe_code)]

use std::fmt::Write;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use farside_datatype::Buffer;

use super::transfer::Call;
use super::{Near, Target, Window};
use crate::Result;
use crate::engine::Verb;
use crate::error::error;
use crate::memory::nothing;

impl Near {
    /// Raises a counter after an access that this thread has carried out itself.
    #[inline]
    pub(super) fn notify(&self, counter: Option<u32>) {
        if let Some(counter) = counter {
            self.part.control.counters()[counter as usize].fetch_add(1, Release);
            self.mailbox.wake_sleepers();
        }
    }
}

impl Window {
    /// The number of counters that each rank has.
    pub fn notify_counters(&self) -> u32 {
        self.options.counters
    }

    fn counter(&self, counter: u32) -> Result<&AtomicU64> {
        self.part().control.counters().get(counter as usize).ok_or_else(|| {
            let count = self.notify_counters();
            error!(Argument, "the window has {count} counters, and no counter {counter}; raise farside_notify_counters")
        })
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
        unsafe { self.issue_notified(Call::new(Verb::Put, origin, nothing(), target), counter) }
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
        unsafe { self.issue_notified(Call::new(Verb::Get, nothing(), origin, target), counter) }
    }

    unsafe fn issue_notified(&self, call: Call<'_>, counter: u32) -> Result<()> {
        self.counter(counter)?;
        // SAFETY: as the caller promises.
        unsafe { self.issue(&Call { notify: Some(counter), ..call }).map(drop) }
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
        let what = self.describe("notify_wait", |f| {
            write!(f, "counter {counter} to go from {} to {at_least}", value.load(Relaxed))
        });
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
