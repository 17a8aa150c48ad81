//! Collective operations.
//!
//! A [`Collective`] is a value that holds its arguments. A communicator runs it, starts it, or prepares it to be
//! started many times; `calls` has those three forms, and `kinds` the collectives.
//!
//! Those that every rank gains from sharing run in `Tiers`: on each host, and between one leader for each.
//! On a host, a blocking call works in shared memory, as a `Meeting`. All else goes by the messages of a
//! `Team`. On an intercommunicator, each of the two `Sides` runs those same algorithms.
//!
//! Each algorithm by messages is an `async fn`, written once: a blocking call runs it with `block_on`, and a
//! nonblocking one hands it to `spawn`. All take O(log P) rounds, except where every pair of ranks has
//! its own data to move. An algorithm never returns, even with an error, while a message that it started
//! may still touch a buffer, and one that panics stops the engine.

mod alltoall;
mod arguments;
mod calls;
mod data;
mod gather;
mod hosts;
mod kinds;
mod meeting;
mod reduce;
mod sides;
mod team;
mod tiers;
mod tree;

pub use arguments::{Parts, Terms};
pub use calls::Persistent;
pub(super) use hosts::Hosts;
pub use kinds::*;
pub(super) use meeting::{Meeting, Seat};
pub use reduce::{Reduction, UserFunction};
pub(super) use sides::Sides;
pub(crate) use team::Team;
pub(crate) use tiers::Tiers;
