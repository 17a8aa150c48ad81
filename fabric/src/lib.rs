//! Moves bytes between processes. Datatypes, epochs, locks and striping stay above this crate.
//!
//! This is an internal layer of the `farside` crate, and its items may change in any release.

pub mod bootstrap;
pub mod descriptors;
pub mod device;
pub mod monitor;
pub mod ofi;
pub mod pages;
pub mod rails;
pub mod shm;
pub mod signals;
pub mod sim;
pub mod stdio;
pub mod topology;
pub mod transport;
pub mod ucx;

mod connection;
mod environment;
mod error;
mod flow;
mod hash;
mod probe;
mod sockets;

pub use error::{Error, Result};
