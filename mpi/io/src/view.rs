//! Which bytes of a file a rank sees. A *position* counts bytes of a view's packed stream, and an
//! *offset* counts bytes of the file.

use std::iter;
use std::ops::Range;

use farside::Layout;
use farside::raw::Buffer;
use farside_datatype::Cursor;

use crate::error::{Result, ensure, error};
use crate::storage::Piece;

/// Copies of a layout, end to end from a displacement on.
#[derive(Clone, Debug)]
pub struct View {
    displacement: usize,
    unit: usize,
    tile: Layout,
    /// The most copies in a row whose bytes ascend: none, one or all.
    ascending: usize,
}

impl View {
    /// The view of `tile` from byte `displacement`, in which places count `unit`s of bytes.
    ///
    /// Unlike MPI, this accepts a tile whose blocks overlap or do not ascend.
    pub fn new(displacement: usize, unit: usize, tile: Layout) -> Result<Self> {
        let (size, extent) = (tile.size(), tile.extent());
        let lowest = tile.span(1).map_or(0, |span| span.start);
        ensure!(unit > 0, General(Type), "the etype has no data");
        ensure!(
            size.is_multiple_of(unit),
            General(Type),
            "the filetype has {size} bytes of data, which is not a whole number of etypes of {unit}"
        );
        ensure!(lowest >= 0, General(Type), "the filetype has a negative displacement, {lowest}");
        ensure!(
            extent > 0 || size == 0,
            General(Type),
            "the filetype has extent {extent}, but must have a positive one"
        );
        let ascending = tile.ascending_copies();
        Ok(Self { displacement, unit, tile, ascending })
    }

    /// The view of every byte.
    pub(crate) fn whole() -> Self {
        Self { displacement: 0, unit: 1, tile: Layout::bytes().clone(), ascending: usize::MAX }
    }

    pub(crate) fn unit(&self) -> usize {
        self.unit
    }

    pub(crate) fn has_data(&self) -> bool {
        self.tile.size() > 0
    }

    /// The units in `len` bytes.
    pub(crate) fn units(&self, len: usize) -> Result<usize> {
        let unit = self.unit;
        ensure!(
            len.is_multiple_of(unit),
            General(Type),
            "the buffer has {len} bytes of data, which is not a whole number of etypes of {unit}"
        );
        Ok(len / unit)
    }

    /// The `len` bytes from unit `start` on. A view with no data has none.
    pub(crate) fn region(&self, start: usize, len: usize) -> Result<Region> {
        let size = self.tile.size();
        if len == 0 || size == 0 {
            return Ok(Region::empty());
        }
        let region = || {
            let start = start.checked_mul(self.unit)?;
            let stream = start..start.checked_add(len)?;
            let tiles = stream.end.div_ceil(size);
            self.tile.span(tiles)?.end.checked_add_unsigned(self.displacement)?;
            let ascends = tiles - start / size <= self.ascending;
            let (origin, tile) = (self.displacement, self.tile.clone());
            Some(Region { origin, tile, tiles, stream, ascends })
        };
        region().ok_or_else(|| {
            error!(
                General(Argument),
                "{len} bytes from etype {start} of the view lie beyond byte 2^63 of the file"
            )
        })
    }

    /// The offset of unit `at`.
    pub(crate) fn offset_of(&self, at: usize) -> Result<usize> {
        Ok(self.region(at, 1)?.first().unwrap_or(self.displacement))
    }

    /// The first unit that lies wholly at or beyond `offset`.
    pub(crate) fn unit_at(&self, offset: usize) -> Result<usize> {
        let extent = self.tile.extent().max(1) as usize;
        let tiles = offset.saturating_sub(self.displacement).div_ceil(extent);
        let before = self.region(0, tiles.saturating_mul(self.tile.size()))?;
        Ok(before.position_of(offset).div_ceil(self.unit))
    }
}

/// A range of a view's stream, whose offsets are known to fit in a file.
#[derive(Clone, Debug)]
pub struct Region {
    origin: usize,
    tile: Layout,
    tiles: usize,
    stream: Range<usize>,
    ascends: bool,
}

impl Region {
    pub fn empty() -> Self {
        Self { origin: 0, tile: Layout::bytes().clone(), tiles: 0, stream: 0..0, ascends: true }
    }

    pub fn len(&self) -> usize {
        self.stream.len()
    }

    /// Whether each byte lies after the one before it.
    pub fn ascends(&self) -> bool {
        self.ascends
    }

    /// About how long its pieces are.
    pub fn density(&self) -> usize {
        self.tile.density(self.tiles).min(self.len())
    }

    /// The bytes at these `positions` among its own.
    pub fn part(&self, positions: Range<usize>) -> Self {
        let start = self.stream.start;
        Self { stream: start + positions.start..start + positions.end, ..self.clone() }
    }

    /// Each run of adjacent bytes, in order.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        let mut cursor = Cursor::at(&self.tile, self.tiles, self.stream.start);
        iter::from_fn(move || {
            let position = cursor.position();
            let (offset, len) = cursor.next_block(self.stream.end - position)?;
            let at = position - self.stream.start;
            Some(Piece { offset: self.origin + offset as usize, at, len })
        })
    }

    fn offset_at(&self, position: usize) -> usize {
        let block = Cursor::at(&self.tile, self.tiles, self.stream.start + position).next_block(1);
        self.origin + block.expect("the position is within the region").0 as usize
    }

    /// The offset of its first byte, if it has one.
    pub fn first(&self) -> Option<usize> {
        (self.len() > 0).then(|| self.offset_at(0))
    }

    /// Offsets that include all of its own. If it ascends, they are the fewest that do.
    pub fn span(&self) -> Range<usize> {
        match self.first() {
            None => 0..0,
            Some(first) if self.ascends => first..self.offset_at(self.len() - 1) + 1,
            Some(_) => {
                let tiles = self.tile.span(self.tiles).expect("a region has a span");
                self.origin..self.origin + tiles.end as usize
            }
        }
    }

    /// How many of its bytes lie before `offset`, if it ascends.
    pub fn position_of(&self, offset: usize) -> usize {
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            if self.offset_at(middle) < offset { low = middle + 1 } else { high = middle }
        }
        low
    }

    /// Calls `lend` with its bytes in a copy of the file whose byte 0 would lie at `image`.
    pub fn within<T>(&self, image: *mut u8, lend: impl FnOnce(Buffer) -> T) -> T {
        lend(Buffer::new(image.wrapping_add(self.origin), 1, &self.layout()))
    }

    fn layout(&self) -> Layout {
        self.tile.slice(self.tiles, self.stream.clone())
    }

    /// The form in which a region that ascends goes to another rank.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = self.origin.to_le_bytes().to_vec();
        self.layout().encode(&mut bytes);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let decoded = bytes.split_first_chunk().and_then(|(origin, layout)| {
            let (origin, tile) = (usize::from_le_bytes(*origin), Layout::decode(layout).ok()?);
            Some(Self { origin, stream: 0..tile.size(), tile, tiles: 1, ascends: true })
        });
        decoded.ok_or_else(|| error!(General(Internal), "a rank's part of its view is malformed"))
    }
}
