//! One-sided communication.

mod error;

pub use error::{Error, ErrorClass, Result};
