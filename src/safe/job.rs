//! The start and the end of a job. A rank ends together with all the others, or ends them all.

use std::error::Error as StdError;
use std::sync::Arc;

use super::Comm;
use super::exposure::Exposures;
use crate::error::{Error, ErrorClass};
use crate::progress::{AbortOnPanic, Runtime};

/// The exit status of a rank that returns an error, as of a `main` that does.
const FAILED: i32 = 1;

/// Joins the job, runs `rank` with the communicator of all ranks, and leaves the job together
/// with the others. Call it once in a process.
///
/// A program that no launcher started is a job of one rank.
///
/// If `rank` returns an error or panics, the other ranks might wait for it for ever. So the whole
/// job is ended instead, with the reason on standard error and an exit status of 1 for an error or
/// 101 for a panic. A job that cannot start or finish ends in the same way.
///
/// ```
/// let ranks = farside::run(|world| {
///     let mut count = [1u32];
///     world.allreduce(&mut count, farside::Op::Sum)?;
///     Ok(count[0])
/// });
/// # assert_eq!(ranks, 1);
/// ```
pub fn run<R>(rank: impl FnOnce(&Comm) -> Result<R, Box<dyn StdError>>) -> R {
    let runtime = Runtime::start().unwrap_or_else(|error| {
        eprintln!("farside: {error}");
        std::process::exit(FAILED)
    });
    let result = run_on(&runtime, rank);
    if let Err(error) = runtime.abort_on_panic(|| runtime.finish()) {
        runtime.abort(FAILED, &error.to_string());
    }
    result
}

/// As [`run`], on a runtime that the caller starts and finishes, and uses for nothing else.
pub fn run_on<R>(runtime: &Runtime, rank: impl FnOnce(&Comm) -> Result<R, Box<dyn StdError>>) -> R {
    let (world, exposures) = (crate::comm::Comm::world(runtime), Arc::<Exposures>::default());
    let whole = || {
        let result = rank(&Comm::new(world.clone(), Arc::clone(&exposures)))?;
        exposures.finish(&world)?;
        Ok::<_, Box<dyn StdError>>(result)
    };
    // An error's text and its destructor are the program's code too.
    let outcome = runtime.abort_on_panic(|| whole().map_err(|error| error.to_string()));
    outcome.unwrap_or_else(|reason| runtime.abort(FAILED, &reason))
}

/// Whether a collective call that gave `error` may have ended before the other ranks' did.
pub(super) fn is_job_failure(error: &Error) -> bool {
    matches!(error.class(), ErrorClass::PeerLost | ErrorClass::Internal | ErrorClass::Other)
}
