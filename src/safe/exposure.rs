//! The life of memory that peers can reach.
//!
//! A rank that lets go of a window enters a barrier that nothing else uses, and releases the
//! memory only when that barrier is over. It need not wait for that, so dropping a window waits
//! for no other program, and a rank that bails out gets as far as ending the job. Failing that, the memory leaks.

#![allow(unsafe_code)]

use std::any::Any;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use farside_datatype::Op;

use super::guarded::Guarded;
use crate::comm::Comm;
use crate::comm::collective::Barrier;
use crate::error::Result;
use crate::mutex::lock;
use crate::profile::Awaited;
use crate::progress::{AbortOnPanic, Described};
use crate::protocol::Request;
use crate::window::{Flavor, Window};

/// The owners of a window's memory, by the address of that memory.
pub(super) type Owners = BTreeMap<usize, Box<dyn Any + Send>>;

/// A window, and the memory that the program has given to it.
pub(super) struct Exposure {
    pub window: Guarded<Window>,
    farewell: Guarded<Comm>,
    owners: ManuallyDrop<Mutex<Owners>>,
    all: Arc<Exposures>,
}

impl Exposure {
    /// `farewell` has the window's ranks, and no other use.
    pub fn new(window: Window, farewell: Comm, all: &Arc<Exposures>) -> Arc<Self> {
        all.held.fetch_add(1, Ordering::Relaxed);
        let (window, farewell) = (Guarded::new(window), Guarded::new(farewell));
        Arc::new(Self { window, farewell, owners: ManuallyDrop::default(), all: Arc::clone(all) })
    }

    pub fn owners(&self) -> MutexGuard<'_, Owners> {
        lock(&self.owners)
    }

    /// Lets go of the window, and waits for every other rank to. Then `last_look` has its memory
    /// to itself, and may take the owners.
    ///
    /// # Safety
    /// This rank has no epoch open, and does not use the window again.
    pub unsafe fn close<R>(&self, last_look: impl FnOnce(&mut Owners) -> R) -> Result<R> {
        let (_call, request) = (self.window.time("free"), self.let_go()?);
        let what = Described(|| format!("every rank to free {}", self.window.label()));
        let _wait = self.farewell.runtime().time_wait(|| Awaited::peer(None, None));
        self.farewell.runtime().wait(&what, &request)?;
        let mut owners = std::mem::take(&mut *self.owners());
        let result = last_look(&mut owners);
        if let Some(request) = self.last_look_barrier()? {
            self.farewell.runtime().wait(&"every rank to read its part of a window", &request)?;
        }
        // SAFETY: every rank has let go of the window.
        self.window.call(|raw| unsafe { raw.release() });
        self.window.call(Window::persist).map(|()| result)
    }

    /// Lets go of the window, and leaves its release to a later call.
    ///
    /// # Safety
    /// As for [`close`](Self::close).
    pub unsafe fn close_later(self: &Arc<Self>) {
        let _call = self.window.time("drop");
        let last = |request| Ok(self.last_look_barrier()?.unwrap_or(request));
        if let Ok(request) = self.let_go().and_then(last) {
            lock(&self.all.closing).push((request, Arc::clone(self)));
        }
    }

    /// One rank owns all parts of a shared window, and must keep them while the others read theirs.
    fn last_look_barrier(&self) -> Result<Option<Request>> {
        (self.window.flavor() == Flavor::Shared)
            .then(|| self.farewell.call(|comm| comm.start(Barrier)))
            .transpose()
    }

    fn let_go(&self) -> Result<Request> {
        self.window.call(Window::quiesce)?;
        self.all.held.fetch_sub(1, Ordering::Relaxed);
        self.farewell.call(|comm| comm.start(Barrier))
    }
}

/// All of one rank's exposures.
#[derive(Default)]
pub(super) struct Exposures {
    held: AtomicUsize,
    closing: Mutex<Vec<(Request, Arc<Exposure>)>>,
}

impl Exposures {
    /// Releases the dropped windows that every other rank has let go of too.
    pub fn sweep(&self) {
        lock(&self.closing).retain(|(farewell, exposure)| {
            let outcome = farewell.result();
            if let Some(Ok(_)) = outcome {
                // SAFETY: every rank has let go of the window.
                exposure.window.call(|raw| unsafe { raw.release() });
                exposure.owners().clear();
                if let Err(error) = exposure.window.call(Window::persist) {
                    eprintln!("farside: a dropped window is not durable: {error}");
                }
            }
            outcome.is_none()
        });
    }

    /// Releases all dropped windows, unless some rank has kept one, which would never end.
    /// Collective over `world`.
    pub fn finish(&self, world: &Comm) -> Result<()> {
        let mut held = [self.held.load(Ordering::Relaxed)];
        world.allreduce_pod(&mut held, Op::Max)?;
        if held == [0] {
            world.runtime().wait_until(&"every rank to drop its windows", || {
                lock(&self.closing).iter().all(|(farewell, _)| farewell.is_complete())
            })?;
        }
        self.sweep();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use crate::progress::Simulation;
    use crate::safe::run_on;
    use crate::{Active, Op, Window};

    #[test]
    fn memory_is_released_once_every_rank_has_dropped_its_window() {
        Simulation::new(vec![0, 0, 1]).run(|runtime, _| {
            let witness = Arc::new(());
            run_on(&runtime, |world| {
                let watched = || -> crate::Result<_> {
                    let window = Window::<u8, Active>::allocate(world, 1)?;
                    window.exposure.owners().insert(0, Box::new(Arc::clone(&witness)));
                    Ok(window)
                };
                let kept = Some(watched()?).filter(|_| world.rank() == 0);
                world.barrier()?;
                assert_eq!(Arc::strong_count(&witness), 2);
                world.barrier()?;

                drop(kept);
                let released = (0..10_000).any(|_| {
                    let mut holders = [Arc::strong_count(&witness)];
                    world.allreduce(&mut holders, Op::Max).is_ok() && holders == [1]
                });
                assert!(released);

                watched()?.free()?;
                assert_eq!(Arc::strong_count(&witness), 1);
                Ok(watched().map(drop)?)
            });
            assert_eq!(Arc::strong_count(&witness), 1);
        });
    }
}
