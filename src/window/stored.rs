//! Transfers between a range of a file and a target.
//!
//! A read is a put and a write is a get: each needs an epoch, and is checked as a whole before a
//! byte moves. One mapped block goes to the storage as it lies. Anything else is staged.
#![allow(unsafe_code)]

use std::fmt::Write;
use std::path::Path;

use farside_datatype::Buffer;
use farside_fabric::device;

use super::transfer::bytes;
use super::{Flavor, Target, Window};
use crate::Result;
use crate::engine::{AbortOnPanic, Transfer, Verb, out_of_bounds};
use crate::memory::nothing;
use crate::part::Place;
use crate::storage::{Direction, FileRoute, FileTransfer, Piece, Staging, StoredFile};

impl Window {
    /// Reads the file at `path`, from `offset`, into `target`, as far as the file goes. As with a
    /// put, the bytes are complete at the target after the next flush or the end of the epoch.
    pub fn read_file(&self, path: &Path, offset: u64, target: Target<'_>) -> Result<FileTransfer> {
        self.transfer_file(Direction::Read, path, offset, target)
    }

    /// Writes `target` to the file at `path`, from `offset`, and makes it durable. A missing file
    /// is created, and the rest of an existing one is kept.
    pub fn write_file(&self, path: &Path, offset: u64, target: Target<'_>) -> Result<FileTransfer> {
        self.transfer_file(Direction::Write, path, offset, target)
    }

    fn transfer_file(
        &self,
        direction: Direction,
        path: &Path,
        offset: u64,
        target: Target<'_>,
    ) -> Result<FileTransfer> {
        let name = if direction == Direction::Read { "read_file" } else { "write_file" };
        let _span = tracing::trace_span!("file", name, rank = target.rank).entered();
        let len = bytes(target.count, target.layout)?;
        self.open(name, target.rank)?;
        let place = self.locate(name, target)?;
        if self.flavor == Flavor::Dynamic && len > 0 {
            self.check_attached(name, target.rank, place, len)?;
        }
        let file = StoredFile::open(path, direction, offset, len)?;
        let part = self.near(target.rank).map(|(_, near)| near.part.base.addr());
        let device = part.and_then(device::locate).map(|location| location.device);
        // SAFETY: the block is in bounds, and no shorter than the file's range.
        let unstaged = unsafe {
            match (self.block_at(target.rank, place), device.filter(|_| file.len > 0)) {
                (Ok(base), None) => Ok(file.move_all(base)?),
                (Ok(base), Some(device)) => file.move_on_device(device, base),
                (Err(why), _) => Err(why),
            }
        };
        let route = match unstaged {
            Ok(route) => route,
            Err(why) => {
                file.stage(device, |piece| self.move_piece(name, direction, piece, target))?;
                FileRoute::Staged(why)
            }
        };
        let (bytes, moved) = (file.len, &self.tally.moved);
        file.close()?;
        match direction {
            Direction::Read => moved.bytes_from_storage.add(bytes),
            Direction::Write => moved.bytes_to_storage.add(bytes),
        }
        Ok(FileTransfer { bytes, route })
    }

    /// The address of `place`, if the storage can be given it.
    fn block_at(&self, rank: u32, place: Place<'_>) -> Result<*mut u8, Staging> {
        // Another thread could detach the memory of a dynamic window.
        let near =
            self.near(rank).filter(|(_, near)| near.mapped && self.flavor != Flavor::Dynamic);
        let (_, near) = near.ok_or(Staging::Unmapped)?;
        let first = place.layout.as_block(place.count).ok_or(Staging::Gaps)?;
        if near.is_file {
            return Err(Staging::FileWindow);
        }
        Ok(near.part.buffer(place).base.wrapping_offset(first))
    }

    /// Puts or gets one piece, and waits until its buffer is free.
    fn move_piece(
        &self,
        name: &str,
        direction: Direction,
        piece: &Piece,
        whole: Target<'_>,
    ) -> Result<()> {
        let layout = &whole.layout.slice(whole.count, piece.range.clone());
        let target = Target { count: 1, layout, ..whole };
        let buffer = Buffer::bytes(piece.memory, piece.range.len());
        self.runtime().abort_on_panic(|| {
            // SAFETY: the wait ends early only if the job has failed, and then no buffer is touched.
            let request = unsafe {
                match direction {
                    Direction::Read => self.rput(buffer, target)?,
                    Direction::Write => self.rget(buffer, target)?,
                }
            };
            let what = self.describe(name, |f| write!(f, "rank {}", whole.rank));
            self.runtime().wait(&what, &request).map(drop)
        })
    }

    /// Fails unless all of `place` is attached at `rank`, which is open.
    fn check_attached(&self, name: &str, rank: u32, place: Place<'_>, len: usize) -> Result<()> {
        let mut core = self.live_core()?;
        let missing = || out_of_bounds(name, rank, place.span(), None);
        if rank == self.comm.rank() {
            let attached = core.regions(self.key).is_some_and(|regions| regions.cover(place));
            return attached.then_some(()).ok_or_else(missing);
        }
        place.span().filter(|span| span.start >= 0).ok_or_else(missing)?;
        let (source, sink, path) = (nothing(), nothing(), crate::Path::PackActiveMessage);
        let check = Transfer { verb: Verb::Check, source, sink, target: place, len, notify: None };
        let id = self.access(&mut core, rank)?;
        let mut core = self.until(core, name, id, |core| core.admits(id, &check, path))?;
        // SAFETY: a check touches no buffer.
        unsafe { core.submit(id, &check, path, false) };
        self.flush_accesses(core, name, &[id], true)
    }
}
