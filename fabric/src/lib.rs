//! Moves bytes between processes. Datatypes, epochs, locks and striping stay above this crate.
//!
//! This is an internal layer of the `farside` crate, and its items may change in any release.

pub mod bootstrap;

mod environment;

mod error;

pub mod ofi;
mod hash;

pub mod sim;

pub mod rails;

pub mod topology;

pub mod shm;
pub mod transport;

pub mod ucx;

pub use error::{Error, Result};
