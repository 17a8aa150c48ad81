//! Checks the lock-free parts, whose sources are built here on loom's atomics. Each test tries the
//! interleavings that have up to a stated number of preemptions.
#![allow(unsafe_code, missing_docs)]

use bell::Bell;
use loom::sync::atomic;

#[path = "../../fabric/src/shm/bell.rs"]
pub mod bell;
#[path = "../../src/part/claim.rs"]
pub mod claim;
#[path = "../../fabric/src/shm/desk.rs"]
pub mod desk;
#[path = "../../src/part/gate.rs"]
pub mod gate;
#[path = "../../src/part/insistence.rs"]
pub mod insistence;
#[path = "../../src/part/lock.rs"]
pub mod lock;
#[path = "../../src/progress/wakeups.rs"]
pub mod machine;
#[path = "../../fabric/src/shm/ring.rs"]
pub mod ring;
#[path = "../../src/part/stripes.rs"]
pub mod stripes;
#[path = "../../src/part/word.rs"]
pub mod word;

mod desks;
mod handoff;
mod locks;
mod rings;
mod wakeups;

/// As on the weakest CPU.
const UPDATES_ARE_FENCES: bool = false;

/// Stands in for crossbeam's, so that loom knows of the spinning.
struct Backoff;

impl Backoff {
    fn new() -> Self {
        Self
    }

    fn snooze(&self) {
        loom::thread::yield_now();
    }
}

fn model(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(test);
}

/// A plain counter, on which loom reports any access that is not ordered after the last write.
#[derive(Default)]
struct Guarded(loom::cell::UnsafeCell<u32>);

// SAFETY: loom runs one thread at a time, and fails the test on a race.
unsafe impl Sync for Guarded {}

impl Guarded {
    fn read(&self) -> u32 {
        // SAFETY: as above.
        self.0.with(|value| unsafe { *value })
    }

    fn write(&self, new: u32) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}
