//! Files that the ranks of a communicator open together, with the semantics of MPI-IO.
//!
//! A [`View`] is a layout that tiles a file, so the bytes that a rank sees are a packed stream, as
//! those of a buffer are. An [`Access`] moves a buffer's stream to or from a range of the view's.
//! **No access writes a byte that it was not given**, so ranks cannot undo each other's writes.
//!
//! Each line uses only those below it.
//!
//! | Module | Owns |
//! | --- | --- |
//! | `file` | Opening, views, sizes, and where an access lies |
//! | `access`, `agreement` | An access that has its place; how a failure reaches every rank |
//! | `pointer`, `worker` | The shared pointer; the threads of nonblocking calls |
//! | `collective` | The exchange that gathers small interleaved pieces |
//! | `independent` | One rank's buffer, to or from the file |
//! | `storage`, `view`, `hints`, `mode` | System calls; positions and offsets; settings |
//!
//! This crate serves Farside's MPI library, and may change in any release.

mod access;
mod agreement;
mod collective;
mod error;
mod file;
mod hints;
mod independent;
mod mode;
mod pointer;
mod storage;
mod view;
mod worker;

pub use access::{Access, Direction, Form, Position};
pub use error::{Cause, Error, Result};
pub use file::{File, Whence};
pub use mode::Mode;
pub use storage::delete;
pub use view::View;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex` even after a panic, which ends the job.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
