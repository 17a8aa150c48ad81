//! An aggregator's copy of one window of the file.

use std::ops::Range;

use farside::raw::Buffer;

use super::coverage::Coverage;
use crate::storage::{Piece, Storage};
use crate::view::Region;
use crate::{Direction, Result};

#[derive(Default)]
pub struct Window {
    /// Each client, with its bytes in the window.
    parts: Vec<(u32, Region)>,
    /// The offsets that the parts span. `bytes` begins with those.
    span: Range<usize>,
    bytes: Vec<u8>,
    coverage: Coverage,
}

impl Window {
    /// Makes it the window that holds these `parts`.
    pub fn reset(&mut self, parts: Vec<(u32, Region)>) {
        self.span = super::hull(parts.iter().map(|(_, region)| region.span()));
        self.bytes.resize(self.bytes.len().max(self.span.len()), 0);
        self.parts = parts;
    }

    pub fn clients(&self) -> impl Iterator<Item = u32> {
        self.parts.iter().map(|&(client, _)| client)
    }

    /// Calls `lend` with each client and its bytes, which stay in place until the next [`reset`](Self::reset).
    pub fn lend(&mut self, mut lend: impl FnMut(u32, Buffer) -> Result) -> Result {
        let image = self.bytes.as_mut_ptr().wrapping_sub(self.span.start);
        let mut parts = self.parts.iter();
        parts.try_for_each(|(client, region)| region.within(image, |data| lend(*client, data)))
    }

    /// Reads or writes the clients' bytes. Each is then left with those that have moved.
    pub fn access(&mut self, storage: &Storage, direction: Direction) -> Result {
        let moved = if self.parts.is_empty() { Ok(0) } else { self.transfer(storage, direction) };
        let end = self.span.start + moved.as_ref().unwrap_or(&0);
        if end < self.span.end {
            for (_, region) in &mut self.parts {
                *region = region.part(0..region.position_of(end));
            }
        }
        moved.map(drop)
    }

    /// Returns how far into the span it has got.
    fn transfer(&mut self, storage: &Storage, direction: Direction) -> Result<usize> {
        let (start, len) = (self.span.start, self.span.len());
        let regions = self.parts.iter().map(|(_, region)| region);
        self.coverage.reset(len);
        if direction == Direction::Read && regions.clone().map(Region::len).sum::<usize>() > len / 2
        {
            // The gaps cost less to read than to find.
            self.coverage.cover(0..len);
        } else {
            for Piece { offset, len, .. } in regions.flat_map(Region::pieces) {
                self.coverage.cover(offset - start..offset - start + len);
            }
        }
        let piece = |Range { start: at, end }| Piece { offset: start + at, at, len: end - at };
        let (pieces, bytes) = (self.coverage.runs().map(piece), &mut self.bytes[..len]);
        let _lock = storage.lock(direction, false, || self.span.clone())?;
        match direction {
            Direction::Read => storage.read(bytes, pieces),
            Direction::Write => storage.write(bytes, pieces).map(|()| len),
        }
    }
}
