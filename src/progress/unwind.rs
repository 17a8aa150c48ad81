//! No unwind passes memory that an operation holds: the job ends first.
//!
//! A panic can start anywhere in the library, since a `tracing` subscriber runs inside it, and the
//! program may catch it. So a frame that lends memory to an operation starts and completes that
//! operation inside [`abort_on_panic`](AbortOnPanic::abort_on_panic), and declares the memory outside. Every wait runs
//! there too, and so does every call from the safe API.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::Runtime;

/// The exit status of a rank that panics, as of a `main` that does.
const PANICKED: i32 = 101;

/// Where the runtime is found once a panic has been caught, so that no other call pays for finding it.
pub(crate) trait AbortOnPanic {
    fn runtime(&self) -> &Runtime;

    /// Runs `body`, and ends the job if it unwinds. Whatever `body` borrows is then still alive.
    ///
    /// Unlike a guard that asks [`std::thread::panicking`], this works during another unwind too.
    #[inline(always)]
    fn abort_on_panic<R>(&self, body: impl FnOnce() -> R) -> R {
        match catch_unwind(AssertUnwindSafe(body)) {
            Ok(result) => result,
            Err(payload) => end_with_panic(self.runtime(), payload),
        }
    }
}

impl AbortOnPanic for Runtime {
    #[inline(always)]
    fn runtime(&self) -> &Runtime {
        self
    }
}

#[cold]
#[inline(never)]
fn end_with_panic(runtime: &Runtime, payload: Box<dyn Any + Send>) -> ! {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let reason = match text.or(payload.downcast_ref::<&str>().copied()) {
        Some(text) => format!("the program panicked: {text}"),
        None => "the program panicked".into(),
    };
    // Its destructor could start to unwind again.
    std::mem::forget(payload);
    if runtime.node().simulated {
        // A simulated rank aborts by unwinding further.
        runtime.abandon_operations();
    }
    runtime.abort(PANICKED, &reason)
}
