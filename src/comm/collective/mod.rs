//! Collective operations.
//!
//! Those that every rank gains from sharing run in [`Tiers`]: on each host, and between one leader for each.
//! On a host, a blocking call works in shared memory, as a [`Meeting`](meeting::Meeting). All else goes by
//! the messages of a [`Team`].
//!
//! Each algorithm by messages is an `async fn`, written once: a blocking call runs it with `block_on`, and a
//! nonblocking one hands it to `spawn`. All take O(log P) rounds, except where every pair of ranks has
//! its own data to move. An algorithm never returns, even with an error, while a message that it started
//! may still touch a buffer, and one that panics stops the engine.
//!
//! `calls` has the entry points, which are methods of `Comm`.

mod alltoall;
mod calls;
mod data;
mod gather;
mod hosts;
mod meeting;
mod reduce;
mod team;
mod tiers;
mod tree;

pub(super) use hosts::Hosts;
pub(super) use meeting::{Meeting, Seat};
pub use reduce::{Reduction, UserFunction};
pub(crate) use team::Team;
pub(crate) use tiers::Tiers;
