//! Copies and reductions that may have an end on a device. Each is complete when it returns.
//!
//! Regular blocks go to the driver as they lie. Tiny or disorderly ones are rearranged by the CPU
//! in pinned memory, so that the device sees them in the order of its addresses.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;

use farside_datatype::{self as host, Buffer, Cursor, Op, Primitive};
use farside_fabric::device::{Device, Grid, Location, locate};

use super::grids::{self, OnHost, Segment};
use super::pinned::{PINNED_SIZE, PinnedBuffer};
use super::{COUNTERS, give_up};

/// A batch ends after so many blocks or bytes. A block of [`LARGE`] bytes joins none.
const BATCH_BLOCKS: usize = 4096;
const BATCH_BYTES: usize = 1 << 20;
const LARGE: usize = 256 << 10;
/// Where in a pinned buffer the bytes that are read begin. Those to be written come before.
const READ_AT: usize = BATCH_BYTES + LARGE;
/// The widest gap that is read with its blocks. It is less than a page, and so it is mapped.
const MAX_GAP: usize = 2048;
/// The CPU moves rows narrower than this faster than a copy engine does.
const NARROW: usize = 256;
/// More copies than these are worth staging, unless each has about [`WORTHWHILE`] bytes.
const FEW: usize = 4;
const WORTHWHILE: usize = 32 << 10;

/// Where the bytes of a buffer lie.
enum Site {
    Host,
    Device(Location),
    /// Its blocks are looked up one by one. This holds the allocation of the last.
    Mixed(Option<Location>),
}

impl Site {
    fn of(buffer: Buffer<'_>) -> Self {
        let span = buffer.layout.span(buffer.count).filter(|span| !span.is_empty());
        let Some(span) = span else { return Self::Host };
        let [low, high] = [span.start, span.end - 1].map(|at| buffer.base.wrapping_offset(at));
        match locate(low.addr()) {
            Some(found) if found.allocation.contains(&high.addr()) => Self::Device(found),
            None if buffer.layout.as_block(buffer.count).is_some() => Self::Host,
            // Absolute addresses may name any memory between the two ends.
            None if !buffer.base.is_null() && locate(high.addr()).is_none() => Self::Host,
            found => Self::Mixed(found),
        }
    }

    /// The allocation of `address`, unless it is the host's.
    fn at(&mut self, address: usize) -> Option<&Location> {
        match self {
            Self::Host => None,
            Self::Device(location) => Some(location),
            Self::Mixed(last) => {
                if !last.as_ref().is_some_and(|last| last.allocation.contains(&address)) {
                    *last = locate(address);
                }
                last.as_ref()
            }
        }
    }

    fn device(&self) -> Option<Device> {
        match self {
            Self::Host | Self::Mixed(None) => None,
            Self::Device(location) | Self::Mixed(Some(location)) => Some(location.device),
        }
    }
}

/// Whether any of `buffer` may be on a device.
#[inline(never)]
pub fn is_on_device(buffer: Buffer<'_>) -> bool {
    !matches!(Site::of(buffer), Site::Host)
}

/// The devices at the two ends of a copy, and `None` for the host.
#[derive(Clone, Copy)]
struct Ends {
    to: Option<Device>,
    from: Option<Device>,
}

impl Ends {
    fn on_host(self) -> OnHost {
        OnHost { to: self.to.is_none(), from: self.from.is_none() }
    }

    fn need_two_drivers(self) -> bool {
        self.to.zip(self.from).is_some_and(|(to, from)| !to.is_akin(from))
    }

    /// Whether the driver should be given rows of `width` bytes as they lie.
    fn take_rows(self, width: usize) -> bool {
        !self.need_two_drivers() && (width >= NARROW || self.to.and(self.from).is_some())
    }

    /// Has the driver do `grids`, and waits for them.
    unsafe fn run(self, grids: &[Grid]) {
        let device = self.to.or(self.from).expect("one end is a device");
        let start = |grid: &Grid| {
            // SAFETY: the caller vouches for the rows, and this waits for them.
            unsafe { device.driver.copy(device.index, grid) }.map(|()| COUNTERS.count(grid))
        };
        let start_somehow = |grid: &Grid| match start(grid) {
            // Drivers have limits on pitches that they do not tell.
            Err(_) if !grid.is_row() => grid.rows().try_for_each(|row| start(&row)),
            started => started,
        };
        let started = grids.iter().try_for_each(start_somehow);
        started.and_then(|()| device.driver.wait(device.index)).unwrap_or_else(|e| give_up(&e));
    }

    /// Copies a batch whose ends lie in one allocation each.
    unsafe fn run_batch(self, segments: &mut [Segment]) {
        let bytes: usize = segments.iter().map(|segment| segment.len).sum();
        // SAFETY: the caller vouches for the segments. A pinned buffer has space for all that a batch stages.
        unsafe {
            let Some(device) = self.to.or(self.from) else { return copy_on_host(segments) };
            if self.take_rows(bytes / segments.len()) {
                let grids = grids::cover(segments, self.on_host());
                if grids.len() <= FEW.max(bytes / WORTHWHILE) {
                    return self.run(&grids);
                }
            }
            let mut pinned = PinnedBuffer::pinned(device);
            let pinned = pinned.base().expose_provenance();
            if self.from.is_some() {
                let gap = MAX_GAP.min((PINNED_SIZE - 2 * READ_AT) / segments.len());
                let reads = divert(segments, |segment| &mut segment.from, pinned + READ_AT, gap);
                Self { to: None, ..self }
                    .run(&grids::cover(&reads, OnHost { to: true, from: false }));
            }
            if self.to.is_none() {
                return copy_on_host(segments);
            }
            let mut writes = divert(segments, |segment| &mut segment.to, pinned, 0);
            writes.iter_mut().for_each(|write| std::mem::swap(&mut write.to, &mut write.from));
            copy_on_host(segments);
            Self { from: None, ..self }
                .run(&grids::cover(&writes, OnHost { to: false, from: true }));
        }
    }
}

/// Points one `end` of the segments into `pinned`, where they lie in the order of their addresses and
/// with no gap wider than `gap`. Returns the copies from the old addresses to the new.
fn divert(
    segments: &mut [Segment],
    end: fn(&mut Segment) -> &mut usize,
    mut pinned: usize,
    gap: usize,
) -> Vec<Segment> {
    segments.sort_unstable_by_key(|&(mut segment)| *end(&mut segment));
    let mut runs = Vec::<Segment>::new();
    for segment in segments {
        let (len, address) = (segment.len, end(segment));
        if runs.last().is_none_or(|run| *address > run.from + run.len + gap) {
            runs.push(Segment { to: pinned, from: *address, len });
        }
        let run = runs.last_mut().expect("there is one now");
        let offset = *address - run.from;
        run.len = run.len.max(offset + len);
        (*address, pinned) = (run.to + offset, run.to + run.len);
    }
    runs
}

unsafe fn copy_on_host(segments: &[Segment]) {
    for &Segment { to, from, len } in segments {
        let (to, from) = (ptr::with_exposed_provenance_mut(to), ptr::with_exposed_provenance(from));
        // SAFETY: the caller vouches for both ends, which are the host's.
        unsafe { host::copy_bytes(to, from, len) };
    }
}

/// A buffer, from a position in its packed stream on.
pub struct Stream<'a> {
    buffer: Buffer<'a>,
    position: usize,
    site: Site,
}

impl<'a> Stream<'a> {
    pub fn new(buffer: Buffer<'a>, position: usize) -> Self {
        Self { buffer, position, site: Site::of(buffer) }
    }

    pub fn bytes(base: *const u8, len: usize) -> Self {
        Self::new(Buffer::bytes(base.cast_mut(), len), 0)
    }

    fn staged(base: *mut u8, len: usize) -> Self {
        Self { buffer: Buffer::bytes(base, len), position: 0, site: Site::Host }
    }

    fn is_host(&self) -> bool {
        matches!(self.site, Site::Host)
    }

    fn cursor(&self) -> Cursor<'a> {
        Cursor::at(self.buffer.layout, self.buffer.count, self.position)
    }

    /// The `len` bytes from the position as a buffer, if they are one block or all of it.
    fn exactly(&self, len: usize) -> Option<Buffer<'a>> {
        let Buffer { base, count, layout } = self.buffer;
        let block = |first| base.wrapping_offset(first).wrapping_add(self.position);
        let block = layout.as_block(count).map(|first| Buffer::bytes(block(first), len));
        block.or((len == self.buffer.len()).then_some(self.buffer))
    }

    /// Moves the position past its next `len` bytes, after copying them from `from`.
    ///
    /// # Safety
    /// Both streams are valid for those bytes. If both are the host's, one is a block or their
    /// positions agree.
    pub unsafe fn fill(&mut self, from: &mut Stream<'_>, len: usize) {
        let ends = Ends { to: self.site.device(), from: from.site.device() };
        let is_mixed = [&self.site, &from.site].iter().any(|site| matches!(site, Site::Mixed(_)));
        let (to_part, from_part) = (self.exactly(len), from.exactly(len));
        let is_block = |part: &Buffer<'_>| part.layout.is_gapless();
        // SAFETY: as the caller promises.
        unsafe {
            if self.is_host() && from.is_host() {
                match (to_part.filter(is_block), from_part.filter(is_block)) {
                    (Some(to), _) => host::pack(from.buffer, from.position, to.base, len),
                    (_, Some(part)) => host::unpack(self.buffer, self.position, part.base, len),
                    _ => host::copy(self.buffer, from.buffer, self.position..self.position + len),
                }
            } else if let Some((to, from)) = to_part.zip(from_part).filter(|_| !is_mixed)
                && let Some(grid) = grids::whole(to, from, ends.on_host())
                && ends.take_rows(if grid.is_row() { NARROW } else { grid.width })
            {
                ends.run(&[grid]);
            } else {
                self.fill_by_blocks(from, len);
            }
        }
        (self.position, from.position) = (self.position + len, from.position + len);
    }

    unsafe fn fill_by_blocks(&mut self, source: &mut Stream<'_>, mut left: usize) {
        let (mut ours, mut theirs) = (self.cursor(), source.cursor());
        let next = |cursor: &mut Cursor<'_>, base: *mut u8, block: &mut Range<usize>, most| {
            if block.start == block.end {
                let (offset, len) = cursor.next_block(most).expect("the stream has these bytes");
                let start = base.expose_provenance().wrapping_add_signed(offset);
                *block = start..start + len;
            }
        };
        let (mut to, mut from, mut batch) = (0..0, 0..0, Batch::default());
        // SAFETY: the segments are the caller's bytes, and the batch is flushed before this returns.
        unsafe {
            while left > 0 {
                next(&mut ours, self.buffer.base, &mut to, left);
                next(&mut theirs, source.buffer.base, &mut from, left);
                let whole =
                    Segment { to: to.start, from: from.start, len: to.len().min(from.len()) };
                let len = batch.add(whole, self.site.at(to.start), source.site.at(from.start));
                (to.start, from.start, left) = (to.start + len, from.start + len, left - len);
            }
            batch.flush();
        }
    }
}

/// Segments between the same two allocations.
#[derive(Default)]
struct Batch {
    segments: Vec<Segment>,
    bytes: usize,
    to: Option<Location>,
    from: Option<Location>,
}

impl Batch {
    fn ends(&self) -> Ends {
        let device = |end: &Option<Location>| end.as_ref().map(|location| location.device);
        Ends { to: device(&self.to), from: device(&self.from) }
    }

    /// Takes on as much of `segment` as it can, and returns how much.
    unsafe fn add(
        &mut self,
        mut segment: Segment,
        to: Option<&Location>,
        from: Option<&Location>,
    ) -> usize {
        let start = |end: Option<&Location>| end.map(|location| location.allocation.start);
        let rest = |end: Option<&Location>, at| end.map_or(usize::MAX, |l| l.allocation.end - at);
        segment.len = segment.len.min(rest(to, segment.to)).min(rest(from, segment.from));
        // SAFETY: the caller vouches for the segments.
        unsafe {
            if (start(to), start(from)) != (start(self.to.as_ref()), start(self.from.as_ref())) {
                self.flush();
                (self.to, self.from) = (to.cloned(), from.cloned());
            }
            if segment.len >= LARGE && !self.ends().need_two_drivers() {
                self.ends().run_batch(&mut [segment]);
                return segment.len;
            }
            segment.len = segment.len.min(LARGE);
            self.segments.push(segment);
            self.bytes += segment.len;
            if self.bytes >= BATCH_BYTES || self.segments.len() == BATCH_BLOCKS {
                self.flush();
            }
        }
        segment.len
    }

    unsafe fn flush(&mut self) {
        if std::mem::take(&mut self.bytes) > 0 {
            // SAFETY: whoever added the segments vouches for them.
            unsafe { self.ends().run_batch(&mut self.segments) };
            self.segments.clear();
        }
    }
}

/// Copies the next `len` bytes of `from` to `to`.
///
/// # Safety
/// As for [`Stream::fill`].
#[inline(never)]
pub unsafe fn copy(mut to: Stream<'_>, mut from: Stream<'_>, len: usize) {
    if len > 0 {
        // SAFETY: as the caller promises.
        unsafe { to.fill(&mut from, len) }
    }
}

/// As [`copy`], between the user's memory and a block of a message. A device works with pinned
/// memory only, and so the driver has no pages to lock.
///
/// # Safety
/// As for [`Stream::fill`].
#[inline(never)]
pub unsafe fn copy_through_pinned(mut to: Stream<'_>, mut from: Stream<'_>, len: usize) {
    // SAFETY: as the caller promises, and each piece fits in the buffer.
    unsafe {
        let Some(device) = to.site.device().or(from.site.device()) else {
            return copy(to, from, len);
        };
        let mut pinned = PinnedBuffer::pinned(device);
        for piece in pieces(len, PINNED_SIZE) {
            Stream::staged(pinned.base(), piece).fill(&mut from, piece);
            to.fill(&mut Stream::staged(pinned.base(), piece), piece);
        }
    }
}

/// The lengths of the pieces of `len` bytes, with at most `most` in each.
fn pieces(len: usize, most: usize) -> impl Iterator<Item = usize> {
    (0..len).step_by(most).map(move |start| most.min(len - start))
}

/// Combines the next `len` bytes of `from` into `to`, with the CPU.
///
/// # Safety
/// As for [`host::reduce`]. If both are the host's, `from` is a block or their positions agree.
#[inline(never)]
pub unsafe fn reduce(
    op: Op,
    primitive: Primitive,
    mut to: Stream<'_>,
    mut from: Stream<'_>,
    len: usize,
) {
    // SAFETY: as the caller promises, and each piece fits in a half of the buffer.
    unsafe {
        match op {
            Op::NoOp => return,
            Op::Replace => return copy(to, from, len),
            _ => {}
        }
        if to.is_host() && from.is_host() {
            let (to, start) = (to.buffer, to.position);
            return match from.exactly(len).filter(|part| part.layout.is_gapless()) {
                Some(block) => host::reduce_packed(op, primitive, to, start, block.base, len),
                None => host::reduce(op, primitive, to, from.buffer, start..start + len),
            };
        }
        let mut pinned = PinnedBuffer::near(
            to.site.device().or(from.site.device()),
            2 * len.min(PINNED_SIZE / 2),
        );
        let (ours, theirs) = (pinned.base(), pinned.base().add(len.min(PINNED_SIZE / 2)));
        for piece in pieces(len, PINNED_SIZE / 2 - PINNED_SIZE / 2 % primitive.size()) {
            Stream::staged(ours, piece).fill(&mut to, piece);
            Stream::staged(theirs, piece).fill(&mut from, piece);
            host::reduce_block(op, primitive, ours, theirs, piece);
            to.position -= piece;
            to.fill(&mut Stream::staged(ours, piece), piece);
        }
    }
}
