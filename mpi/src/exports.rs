//! The exported C functions, generated from `abi/functions.txt`. None lets a panic out.
#![allow(unsafe_code)]
#![allow(unused_unsafe, unused_variables, reason = "every export has the same form")]

use std::any::Any;
use std::ffi::{c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use farside::raw::{Announced, Call};

use crate::abi::*;
use crate::argument::{self, Out};
use crate::environment::{self, is_timed};
use crate::errhandler::{Scope, raise};
use crate::error::{Error, Result, error};

/// Runs the work of `function`, and hands a failure to the error handler of `scope`.
#[inline(always)]
fn guard(function: &'static str, scope: Scope, work: impl FnOnce() -> Result) -> c_int {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => SUCCESS,
        Ok(Err(error)) => raise(function, scope, error),
        Err(panic) => panicked(function, scope, panic),
    }
}

/// Times `function` until the result is dropped.
#[inline(never)]
fn time(function: &'static str, scope: Scope) -> Option<Call<'static>> {
    environment::runtime().ok()?.time(function, || scope.object())
}

/// Runs a shortcut of `function`, and returns the call's result unless the next way must be tried.
#[inline(always)]
pub fn attempt(
    function: &'static str,
    scope: Scope,
    shortcut: impl FnOnce() -> bool,
) -> Option<c_int> {
    match catch_unwind(AssertUnwindSafe(shortcut)) {
        Ok(done) => done.then_some(SUCCESS),
        Err(panic) => Some(panicked(function, scope, panic)),
    }
}

/// As [`attempt`], for a shortcut that can fail once it has begun. It does nothing while calls are timed.
/// Nor does an attempt, since windows then have no fast path.
#[inline(always)]
pub fn shortcut(
    function: &'static str,
    scope: Scope,
    work: impl FnOnce() -> Option<Result>,
) -> Option<c_int> {
    if is_timed() {
        return None;
    }
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(None) => None,
        Ok(Some(Ok(()))) => Some(SUCCESS),
        Ok(Some(Err(error))) => Some(raise(function, scope, error)),
        Err(panic) => Some(panicked(function, scope, panic)),
    }
}

/// Reports a panic as an error, unless the call may have started an operation. The program would
/// take back its buffers on seeing the error, so then the job ends.
#[cold]
#[inline(never)]
fn panicked(function: &'static str, scope: Scope, panic: Box<dyn Any + Send>) -> c_int {
    let error = Error::from_panic(panic);
    // A matched receive names neither a communicator nor a window, but starts inside the engine.
    if matches!(scope, Scope::Comm(_) | Scope::Win(_) | Scope::File(_))
        || environment::runtime().is_ok_and(|runtime| runtime.is_poisoned())
    {
        environment::fail(ERR_INTERN, &error.0.describe(function));
    }
    raise(function, scope, error)
}

#[cold]
#[inline(never)]
fn unsupported(function: &'static str, scope: Scope) -> c_int {
    let error = error!(
        ERR_UNSUPPORTED_OPERATION,
        "Farside does not support this function; docs/mpi-functions.md lists those that it does"
    );
    raise(function, scope, error)
}

/// Has the linker take this file's functions into a Rust program, even if it has met those of `libmpi_abi` first.
#[used]
static KEPT: unsafe extern "C" fn() -> c_int = MPI_Finalize;

include!(concat!(env!("OUT_DIR"), "/exports.rs"));

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error_code::{class_of, text_of};

    #[test]
    fn a_panic_becomes_an_internal_error() {
        let code = guard("MPI_Put", Scope::Tool, || panic!("index {} is out of bounds", 7));
        let text = String::from_utf8(text_of(code).unwrap()).unwrap();
        assert_eq!(class_of(code).unwrap(), ERR_INTERN);
        assert!(text.starts_with("MPI_Put: ") && text.contains("index 7"), "{text}");
    }

    #[test]
    fn a_panic_in_a_call_that_communicates_ends_the_process() {
        if std::env::var_os("PANIC_IN_A_CALL").is_some() {
            guard("MPI_Recv", Scope::Comm(COMM_WORLD), || panic!("a fault"));
            return;
        }
        let mut this_test = std::process::Command::new(std::env::current_exe().unwrap());
        this_test.args(["--exact", std::thread::current().name().unwrap()]);
        let output = this_test.env("PANIC_IN_A_CALL", "1").output().unwrap();
        assert_eq!(output.status.code(), Some(ERR_INTERN));
    }
}
