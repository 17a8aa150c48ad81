//! Covers a list of blocks with few of a driver's 1-D, 2-D and 3-D copies. This does no I/O.
//!
//! The grids hold every byte of the blocks and no other, so no gap is ever written.

use farside_datatype::{Buffer, Dimension};
use farside_fabric::device::{End, Grid, MAX_PITCH};

/// The most blocks in a pattern that is recognised when it repeats, as the fields of a struct do.
const MAX_PERIOD: usize = 32;

/// `len` bytes to copy between two addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub to: usize,
    pub from: usize,
    pub len: usize,
}

/// Which ends of a copy are the host's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OnHost {
    pub to: bool,
    pub from: bool,
}

impl Segment {
    /// The copy of `height` such segments, with these pitches at the two ends.
    pub fn repeated(self, height: usize, [to, from]: [usize; 2], on_host: OnHost) -> Grid {
        let end = |address, pitch, on_host| End { address, pitch, rows: height, on_host };
        let (to, from) = (end(self.to, to, on_host.to), end(self.from, from, on_host.from));
        Grid { to, from, width: self.len, height, depth: 1 }
    }

    /// How far `next` lies after it at both ends, if the rows of one copy can.
    fn pitches(self, next: Self) -> Option<[usize; 2]> {
        let pitches = [next.to.wrapping_sub(self.to), next.from.wrapping_sub(self.from)];
        let fit = pitches.iter().all(|pitch| (self.len..=MAX_PITCH).contains(pitch));
        (fit && next.len == self.len).then_some(pitches)
    }
}

/// How often the first `period` segments repeat at fixed pitches, and those pitches.
fn repeats(segments: &[Segment], period: usize) -> Option<(usize, [usize; 2])> {
    let pitches = segments[0].pitches(*segments.get(period)?)?;
    let pairs = segments.iter().zip(&segments[period..]);
    let regular = pairs.take_while(|&(one, &next)| one.pitches(next) == Some(pitches)).count();
    Some((1 + regular / period, pitches))
}

/// Adds the 2-D copy `slice` to `grid` as its next slice, if it is one.
fn stack(grid: &mut Grid, slice: &Grid) -> bool {
    let rows = |end: End, next: End| {
        let step = next.address.checked_sub(end.address)?;
        let rows = if grid.depth == 1 { step / end.pitch } else { end.rows };
        let fits = end.pitch == next.pitch && (grid.height..=MAX_PITCH).contains(&rows);
        (fits && step == grid.depth * rows * end.pitch).then_some(rows)
    };
    let alike = (grid.width, grid.height) == (slice.width, slice.height) && grid.height > 1;
    match (alike, rows(grid.to, slice.to), rows(grid.from, slice.from)) {
        (true, Some(to), Some(from)) => {
            (grid.to.rows, grid.from.rows, grid.depth) = (to, from, grid.depth + 1);
            true
        }
        _ => false,
    }
}

/// Copies that together move `segments`, none of which is empty.
pub fn cover(mut segments: &[Segment], on_host: OnHost) -> Vec<Grid> {
    let mut grids = Vec::<Grid>::new();
    while let Some(first) = segments.first() {
        let (mut period, mut height, mut pitches) = (1, 1, [first.len; 2]);
        for candidate in 1..=MAX_PERIOD {
            match repeats(segments, candidate) {
                Some(found) if found.0 > height => (period, (height, pitches)) = (candidate, found),
                _ => {}
            }
            if height >= MAX_PERIOD {
                break;
            }
        }
        for segment in &segments[..period] {
            let slice = segment.repeated(height, pitches, on_host);
            if !grids.last_mut().is_some_and(|grid| stack(grid, &slice)) {
                grids.push(slice);
            }
        }
        segments = &segments[period * height..];
    }
    grids
}

/// The one copy that moves all of `from` to all of `to`, if there is one. It walks no block.
pub fn whole(to: Buffer<'_>, from: Buffer<'_>, on_host: OnHost) -> Option<Grid> {
    let strides = [to.layout.strides(to.count)?, from.layout.strides(from.count)?];
    let guide = strides.iter().max_by_key(|strides| strides.dimensions().len())?;
    let count = |axis: usize| guide.dimensions().get(axis).map_or(1, |axis| axis.count);
    let (width, height, depth) = (guide.block_len, count(0), count(1));
    let end = |index: usize, buffer: Buffer<'_>, on_host| {
        let own = &strides[index];
        let (pitch, rows) = match *own.dimensions() {
            [] => (width, height),
            _ if own.block_len != width => return None,
            [Dimension { stride, .. }] => (stride as usize, height),
            [row, slice] if row.count == height && slice.stride.checked_rem(row.stride)? == 0 => {
                (row.stride as usize, (slice.stride / row.stride) as usize)
            }
            _ => return None,
        };
        let fits = (width..=MAX_PITCH).contains(&pitch) && (height..=MAX_PITCH).contains(&rows);
        let address = buffer.base.expose_provenance().wrapping_add_signed(own.offset);
        (fits || height == 1).then_some(End { address, pitch, rows, on_host })
    };
    let (to, from) = (end(0, to, on_host.to)?, end(1, from, on_host.from)?);
    Some(Grid { to, from, width, height, depth })
}
