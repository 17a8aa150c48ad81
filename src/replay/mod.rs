//! Whole jobs of real engines on one thread, over simulated rails and on virtual time.
//!
//! Nothing here reads a clock or waits, so a seed fixes all that happens: the job, its programs, the
//! order of the ranks' steps, and every delay, loss, duplicate and failed rail.

#[cfg(test)]
mod fairness;
mod fuzz;
#[cfg(test)]
mod job;
#[cfg(test)]
mod outages;
#[cfg(test)]
mod program;
mod rank;
#[cfg(test)]
mod tests;

#[cfg(fuzzing)]
pub use fuzz::fuzz_message;
