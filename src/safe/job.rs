//! The start and the end of a job. A rank ends together with all the others, or ends them all.

use std::error::Error as StdError;
use std::fmt::Debug;
use std::sync::Arc;

use farside_fabric::bootstrap::Abort;

use super::Comm;
use super::exposure::Exposures;
use crate::comm::{self, Session};
use crate::error::{Error, ErrorClass};
use crate::progress::{AbortOnPanic, Runtime, abort_alone};
use crate::stack;

/// The exit status of a rank that returns an error, as of a `main` that does.
const FAILED: i32 = 1;

/// Joins the job, runs `rank` with the communicator of all ranks, and leaves the job together
/// with the others. Call it once in a process, or any number of times between `MPI_Init` and `MPI_Finalize`.
///
/// A program that no launcher started is a job of one rank.
///
/// If `rank` returns an error or panics, the other ranks might wait for it for ever. So the whole
/// job is ended instead, with the reason on standard error and an exit status of 1 for an error or
/// 101 for a panic. A job that cannot start or finish ends in the same way. An error that Farside
/// has returned on this thread is shown with the call stack at that time.
///
/// ```
/// let ranks = farside::run(|world| {
///     let mut count = 1;
///     world.allreduce(&mut count, farside::Op::Sum)?;
///     Ok(count)
/// });
/// # assert_eq!(ranks, 1);
/// ```
pub fn run<R>(rank: impl FnOnce(&Comm) -> Result<R, Box<dyn StdError>>) -> R {
    in_session(|world| rank(world).map_err(|error| error.to_string()))
}

/// As [`run`], for a `rank` with an error type of its own. The job ends with that error as a `main` would show it.
///
/// ```
/// fn solve(world: &farside::Comm) -> anyhow::Result<()> {
///     anyhow::ensure!(world.size() < 1000, "too many ranks");
///     Ok(world.barrier()?)
/// }
///
/// farside::try_run(solve);
/// ```
pub fn try_run<R, E: Debug>(rank: impl FnOnce(&Comm) -> Result<R, E>) -> R {
    in_session(|world| rank(world).map_err(|error| format!("{error:?}")))
}

/// As [`run`], on a runtime that the caller starts and finishes, and uses for nothing else.
pub fn run_on<R>(runtime: &Runtime, rank: impl FnOnce(&Comm) -> Result<R, Box<dyn StdError>>) -> R {
    in_world(&comm::Comm::world(runtime), |world| rank(world).map_err(|error| error.to_string()))
}

fn in_session<R>(rank: impl FnOnce(&Comm) -> Result<R, String>) -> R {
    let session = Session::join("run", true).unwrap_or_else(|error| {
        abort_alone(Abort { status: FAILED, reason: &error.to_string(), stack: "" })
    });
    let result = stack::remembering_errors(|| in_world(session.world(), rank));
    let runtime = session.world().runtime();
    let _call = runtime.time("run", || None);
    if let Err(error) = session.leave() {
        runtime.abort(FAILED, &error.to_string());
    }
    result
}

/// An error's text and its destructor are the program's code too, so `rank` has made it text.
fn in_world<R>(world: &comm::Comm, rank: impl FnOnce(&Comm) -> Result<R, String>) -> R {
    let (runtime, exposures) = (world.runtime(), Arc::<Exposures>::default());
    let world = Comm::new(world.clone(), Arc::clone(&exposures));
    let outcome = runtime.abort_on_panic(|| {
        let result = rank(&world)?;
        world
            .collectively("run", |world| exposures.finish(world))
            .map_err(|error| error.to_string())?;
        Ok(result)
    });
    outcome.unwrap_or_else(|reason: String| {
        runtime.abort_with(Abort {
            status: FAILED,
            reason: &reason,
            stack: &stack::behind(&reason),
        })
    })
}

/// Whether a collective call that gave `error` may have ended before the other ranks' did.
pub(super) fn is_job_failure(error: &Error) -> bool {
    matches!(error.class(), ErrorClass::PeerLost | ErrorClass::Internal | ErrorClass::Other)
}
