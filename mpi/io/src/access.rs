//! A read or write that has its place in the file, and needs only its buffer.
#![allow(unsafe_code)]

use std::sync::Arc;

use farside::raw::{Buffer, Comm};

use crate::hints::Gathering;
use crate::storage::Storage;
use crate::view::Region;
use crate::{Result, collective, independent};

/// Which way data moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the file to memory.
    Read,
    /// From memory to the file.
    Write,
}

/// Where in the view an access begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    /// After so many units.
    At(i64),
    /// At this rank's own pointer.
    Individual,
    /// At the pointer that the ranks share. A collective access takes them in the order of their ranks.
    Shared,
}

/// What tells MPI's calls for data access apart, but for when they return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    /// Which way data moves.
    pub direction: Direction,
    /// Where it begins.
    pub position: Position,
    /// Whether all ranks call.
    pub collective: bool,
}

/// What [`File::prepare`](crate::File::prepare) returns.
#[must_use = "other ranks may wait for it"]
pub struct Access {
    pub(crate) storage: Arc<Storage>,
    pub(crate) form: Form,
    pub(crate) region: Region,
    pub(crate) atomic: bool,
    /// The ranks with which it exchanges pieces, if it may.
    pub(crate) exchange: Option<(Comm, Gathering)>,
}

impl Access {
    /// Moves the data, and returns how many bytes: fewer than asked if a read meets the end of the file.
    ///
    /// # Safety
    /// `memory` has the length that the access was prepared for. It is readable for a write and
    /// writable for a read, and is otherwise unused during the call.
    pub unsafe fn run(self, memory: Buffer) -> Result<usize> {
        let Self { storage, form: Form { direction, .. }, region, atomic, exchange } = self;
        // SAFETY: as the caller promises, and the region is no longer than was prepared.
        unsafe {
            if let Some((comm, gathering)) = exchange
                && let Some(moved) =
                    collective::transfer(&comm, gathering, &storage, direction, &region, memory)?
            {
                return Ok(moved);
            }
            let _lock = storage.lock(direction, atomic, || region.span())?;
            match direction {
                Direction::Read => independent::read(&storage, &region, memory),
                Direction::Write => independent::write(&storage, &region, memory),
            }
        }
    }
}
