//! Transfers between a range of a file and a target.
//!
//! A read is a put and a write is a get: each needs an epoch, and is checked as a whole before a
//! byte moves. One mapped block goes to the storage as it lies. Anything else is staged.
#![allow(unsafe_code)]

use std::path::Path;

use farside_datatype::Buffer;
use farside_fabric::device;

use super::targets::{Targets, bytes};
use super::{Target, Window};
use crate::Result;
use crate::part::Place;
use crate::progress::AbortOnPanic;
use crate::storage::{Direction, FileRoute, FileTransfer, Piece, Staging, StoredFile};

pub(super) fn transfer(
    window: &Window,
    direction: Direction,
    path: &Path,
    offset: u64,
    target: Target<'_>,
) -> Result<FileTransfer> {
    let (name, rank) =
        (if direction == Direction::Read { "read_file" } else { "write_file" }, target.rank);
    let _call = window.targets.time(name);
    let (issuer, len) = (window.issuer(), bytes(target.count, target.layout)?);
    let targets = issuer.targets;
    issuer.open(name, rank)?;
    let place = targets.locate(name, target)?;
    if targets.terms().is_dynamic && len > 0 {
        issuer.check_attached(name, rank, place, len)?;
    }
    let file = StoredFile::open(path, direction, offset, len)?;
    let device = targets
        .local(rank)
        .and_then(|local| device::locate(local.part().base().addr()))
        .map(|location| location.device);
    // SAFETY: the block is in bounds, and no shorter than the file's range.
    let unstaged = unsafe {
        match (block_at(targets, rank, place), device.filter(|_| file.len > 0)) {
            (Ok(base), None) => Ok(file.move_all(base)?),
            (Ok(base), Some(device)) => file.move_on_device(device, base),
            (Err(why), _) => Err(why),
        }
    };
    let route = match unstaged {
        Ok(route) => route,
        Err(why) => {
            file.stage(device, |piece| move_piece(window, name, direction, piece, target))?;
            FileRoute::Staged(why)
        }
    };
    let (bytes, moved) = (file.len, &targets.tally().moved);
    file.close()?;
    match direction {
        Direction::Read => moved.bytes_from_storage.add(bytes),
        Direction::Write => moved.bytes_to_storage.add(bytes),
    }
    Ok(FileTransfer { bytes, route })
}

/// The address of `place`, if the storage can be given it.
fn block_at(targets: &Targets, rank: u32, place: Place<'_>) -> Result<*mut u8, Staging> {
    // Another thread could detach the memory of a dynamic window.
    let local =
        targets.mapped(rank).filter(|_| !targets.terms().is_dynamic).ok_or(Staging::Unmapped)?;
    let first = place.layout.as_block(place.count).ok_or(Staging::Gaps)?;
    if local.placement().is_file {
        return Err(Staging::FileWindow);
    }
    Ok(local.part().base().wrapping_offset(place.offset).wrapping_offset(first))
}

/// Puts or gets one piece, and waits until its buffer is free.
fn move_piece(
    window: &Window,
    name: &str,
    direction: Direction,
    piece: &Piece,
    whole: Target<'_>,
) -> Result<()> {
    let layout = &whole.layout.slice(whole.count, piece.range.clone());
    let (target, buffer) =
        (Target { count: 1, layout, ..whole }, Buffer::bytes(piece.memory, piece.range.len()));
    let targets = window.issuer().targets;
    targets.runtime().abort_on_panic(|| {
        // SAFETY: the wait ends early only if the job has failed, and then no buffer is touched.
        let request = unsafe {
            match direction {
                Direction::Read => window.rput(buffer, target)?,
                Direction::Write => window.rget(buffer, target)?,
            }
        };
        targets
            .runtime()
            .wait(&targets.describe(name, || format!("rank {}", whole.rank)), &request)
            .map(drop)
    })
}
