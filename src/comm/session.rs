//! The one runtime of a process, which the Rust API and the C library share.
//!
//! The first to join starts it, and the last to leave finishes it. So `MPI_Init` and `MPI_Finalize` may each come
//! inside `farside::run` or outside it.

use std::sync::Mutex;

use super::Comm;
use crate::Result;
use crate::mutex::lock;
use crate::progress::{AbortOnPanic, Runtime};

/// The world, and how many sessions have it.
static SHARED: Mutex<Option<(Comm, usize)>> = Mutex::new(None);

/// One face's part in the job.
pub struct Session {
    world: Comm,
}

impl Session {
    /// Reports name it `call`. Unless the face `has_threads`, no two of them will be inside its calls at once.
    pub fn join(call: &'static str, has_threads: bool) -> Result<Self> {
        let mut shared = lock(&SHARED);
        if let Some((world, sessions)) = &mut *shared {
            *sessions += 1;
            world.runtime().expect_threads(true);
            return Ok(Self { world: world.clone() });
        }
        let world = Comm::world(&Runtime::start_in(call)?);
        world.runtime().expect_threads(has_threads);
        *shared = Some((world.clone(), 1));
        Ok(Self { world })
    }

    /// The runtime, while any session has it.
    pub fn runtime() -> Option<Runtime> {
        Some(SHARED.try_lock().ok()?.as_ref()?.0.runtime().clone())
    }

    /// The communicator of all ranks, which is the same in every session.
    pub fn world(&self) -> &Comm {
        &self.world
    }

    /// Returns once what this rank has sent needs no buffer any more. It is called once. If no other session is
    /// left, it also finishes the runtime, which is collective, and returns true.
    pub fn leave(&self) -> Result<bool> {
        let (mut shared, runtime) = (lock(&SHARED), self.world.runtime());
        shared.iter_mut().for_each(|(_, sessions)| *sessions -= 1);
        let last = shared.take_if(|(_, sessions)| *sessions == 0);
        drop(shared);
        runtime
            .abort_on_panic(|| if last.is_some() { runtime.finish() } else { runtime.drain() })?;
        Ok(last.is_some())
    }
}
