//! Collective operations, over the engine's point-to-point messages.
//!
//! Each algorithm is an `async fn` of a [`Team`], written once: a blocking call runs it with
//! `block_on`, and a nonblocking one hands it to `spawn`. All take O(log P) rounds, except where
//! every pair of ranks has its own data to move. An algorithm never returns, even with an error,
//! while a message that it started may still touch a buffer, and one that panics stops the engine.
//!
//! `calls` has the entry points, which are methods of `Comm`.

mod alltoall;
mod calls;
mod data;
mod gather;
mod reduce;
mod team;
mod tree;

pub use reduce::{Reduction, UserFunction};
pub(crate) use team::Team;
