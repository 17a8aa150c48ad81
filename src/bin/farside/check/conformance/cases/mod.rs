//! The cases. Each is collective, works with any number of ranks, and is listed in the suite's `cases`.

pub mod bursts;
pub mod contention;
pub mod locks;
pub mod mistakes;
pub mod programs;
pub mod threads;
pub mod transfers;
pub mod windows;
