//! No unwind passes memory that an operation holds: the job ends first.
//!
//! A panic can start anywhere in the library, since a `tracing` subscriber runs inside it, and the
//! program may catch it. So a frame that lends memory to an operation starts and completes that
//! operation inside [`abort_on_panic`](AbortOnPanic::abort_on_panic), and declares the memory outside. Every wait runs
//! there too, and so does every call from the safe API.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::Runtime;
use crate::error::error;

/// The exit status of a rank that panics, as of a `main` that does.
const PANICKED: i32 = 101;

/// Where the engine is found once a panic has been caught, so that no other call pays for finding it.
pub(crate) trait AbortOnPanic {
    fn engine(&self) -> &Runtime;

    /// Runs `body`, and ends the job if it unwinds. Whatever `body` borrows is then still alive.
    ///
    /// Unlike a guard that asks [`std::thread::panicking`], this works during another unwind too.
    #[inline(always)]
    fn abort_on_panic<R>(&self, body: impl FnOnce() -> R) -> R {
        match catch_unwind(AssertUnwindSafe(body)) {
            Ok(result) => result,
            Err(payload) => self.engine().end_with_panic(payload),
        }
    }
}

impl AbortOnPanic for Runtime {
    #[inline(always)]
    fn engine(&self) -> &Runtime {
        self
    }
}

impl Runtime {
    #[cold]
    #[inline(never)]
    fn end_with_panic(&self, payload: Box<dyn Any + Send>) -> ! {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let reason = match text.or(payload.downcast_ref::<&str>().copied()) {
            Some(text) => format!("the program panicked: {text}"),
            None => "the program panicked".into(),
        };
        // Its destructor could start to unwind again.
        std::mem::forget(payload);
        if self.node().simulated {
            // A simulated rank aborts by unwinding further.
            self.abandon_operations();
        }
        self.abort(PANICKED, &reason)
    }

    /// Stops the engine, so that it touches no buffer again. It is for a frame that is already
    /// being unwound.
    #[cold]
    pub(crate) fn abandon_operations(&self) {
        self.core().fail(error!(Internal, "a call panicked with operations in progress"));
    }

    /// Whether a panic has left the engine halfway through a change.
    pub fn is_poisoned(&self) -> bool {
        self.0.core.is_poisoned()
    }
}
