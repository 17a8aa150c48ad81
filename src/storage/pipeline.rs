//! Stages a range of a file through a few buffers, so that the storage works on one piece while
//! the window works on another.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::mpsc::sync_channel;

use farside_fabric::device::Device;

use super::direct::{CHUNK, Direction, StoredFile};
use crate::Result;
use crate::error::error;
use crate::memory::PinnedBuffer;

const BUFFERS: usize = 3;

/// A buffer that holds some bytes of the range, placed so that the file's blocks are aligned.
pub struct Piece {
    /// Positions in the range.
    pub range: Range<usize>,
    pub memory: *mut u8,
    buffer: PinnedBuffer,
}

// SAFETY: `memory` points into the piece's own buffer.
unsafe impl Send for Piece {}

impl StoredFile {
    fn piece(&self, mut buffer: PinnedBuffer, range: Range<usize>) -> Piece {
        let (block, start) = (self.block(), buffer.base());
        let skip = (self.offset as usize + range.start).wrapping_sub(start.addr()) % block;
        Piece { range, memory: start.wrapping_add(skip), buffer }
    }

    /// Moves the range piece by piece, in order. `window` empties each piece that has been read,
    /// or fills each that is to be written, and has finished with it when it returns. The buffers
    /// are pinned if the window is on a `device`.
    pub fn stage(
        &self,
        device: Option<Device>,
        mut window: impl FnMut(&Piece) -> Result<()>,
    ) -> Result<()> {
        let (to_storage, work) = sync_channel::<Piece>(BUFFERS);
        let (to_window, done) = sync_channel(BUFFERS);
        let storage = move || {
            for piece in work {
                // SAFETY: the piece owns a buffer with room for its range.
                let moved = unsafe { self.move_range(piece.memory, piece.range.clone()) };
                if to_window.send(moved.map(|()| piece)).is_err() {
                    break;
                }
            }
        };
        std::thread::scope(move |scope| {
            let thread = crate::background::spawn_scoped(scope, storage);
            thread.map_err(|cause| error!(NoMemory, "cannot start a thread for I/O: {cause}"))?;
            let chunks = (0..).map_while(|index| self.chunk(index));
            let (mut chunks, mut out) = (chunks.peekable(), 0);
            while out > 0 || chunks.peek().is_some() {
                let buffer = if out == BUFFERS || chunks.peek().is_none() {
                    let piece = done.recv().expect("the storage returns every piece")?;
                    out -= 1;
                    if self.direction == Direction::Read {
                        window(&piece)?;
                    }
                    piece.buffer
                } else {
                    PinnedBuffer::near(device, self.len.min(CHUNK) + self.block())
                };
                if let Some(range) = chunks.next() {
                    let piece = self.piece(buffer, range);
                    if self.direction == Direction::Write {
                        window(&piece)?;
                    }
                    to_storage.send(piece).expect("the storage outlasts its queue");
                    out += 1;
                }
            }
            Ok(())
        })
    }
}
