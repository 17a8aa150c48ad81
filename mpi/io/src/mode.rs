//! What a file is opened for.

use crate::Direction;
use crate::error::{Result, ensure};

/// MPI's access modes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mode {
    /// The file may be read.
    pub read: bool,
    /// The file may be written.
    pub write: bool,
    /// The file is created if it does not exist.
    pub create: bool,
    /// It is an error if the file to create exists.
    pub exclusive: bool,
    /// The file pointers start at the end of the file.
    pub append: bool,
    /// Only the shared pointer is used, and only forwards.
    pub sequential: bool,
    /// Closing the file deletes it.
    pub delete_on_close: bool,
}

impl Mode {
    /// A number that only equal modes share.
    pub(crate) fn number(self) -> usize {
        let Self { read, write, create, exclusive, append, sequential, delete_on_close } = self;
        let flags = [read, write, create, exclusive, append, sequential, delete_on_close];
        flags.into_iter().fold(0, |number, flag| 2 * number + usize::from(flag))
    }

    pub(crate) fn check(self) -> Result {
        ensure!(
            self.read || self.write,
            Mode,
            "the mode must have exactly one of read-only, write-only and read-write"
        );
        ensure!(
            self.write || !(self.create || self.exclusive),
            Mode,
            "a read-only file cannot be created"
        );
        ensure!(
            !(self.sequential && self.read && self.write),
            Mode,
            "a sequential file is opened for reading or for writing, not for both"
        );
        Ok(())
    }

    pub(crate) fn allow(self, direction: Direction) -> Result {
        match direction {
            Direction::Read => ensure!(self.read, WriteOnly, "the file is open only for writing"),
            Direction::Write => ensure!(self.write, ReadOnly, "the file is open only for reading"),
        }
        Ok(())
    }

    pub(crate) fn allow_random_access(self) -> Result {
        ensure!(
            !self.sequential,
            General(Unsupported),
            "the file is sequential, so it can only be read or written at the shared pointer"
        );
        Ok(())
    }
}
