//! The regular pieces of work that the walkers find, and the trait of what carries them out.
#![allow(unsafe_code)]

/// An address in the destination and the matching one in the source.
#[derive(Clone, Copy)]
pub(super) struct Ends {
    pub dst: *mut u8,
    pub src: *const u8,
}

/// A distance in the destination and the matching one in the source.
#[derive(Clone, Copy, Default)]
pub(super) struct Step {
    pub dst: isize,
    pub src: isize,
}

impl Ends {
    #[inline(always)]
    pub fn step(self, step: Step) -> Self {
        Self { dst: self.dst.wrapping_offset(step.dst), src: self.src.wrapping_offset(step.src) }
    }

    #[inline(always)]
    pub fn skip(self, bytes: usize) -> Self {
        Self { dst: self.dst.wrapping_add(bytes), src: self.src.wrapping_add(bytes) }
    }
}

impl Step {
    #[inline(always)]
    pub fn plus(self, bytes: usize) -> Self {
        Self { dst: self.dst + bytes as isize, src: self.src + bytes as isize }
    }

    #[inline(always)]
    pub fn times(self, count: usize) -> Self {
        Self {
            dst: self.dst.wrapping_mul(count as isize),
            src: self.src.wrapping_mul(count as isize),
        }
    }
}

/// `count` places, a fixed step apart.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub count: usize,
    pub step: Step,
}

impl Axis {
    /// The first `count` places, and the others.
    pub fn split(self, count: usize) -> (Self, Self) {
        (Self { count, ..self }, Self { count: self.count - count, ..self })
    }
}

/// How the blocks of one end are spaced.
#[derive(Clone, Copy)]
pub(super) enum Spacing<'a> {
    Stride(isize),
    Offsets(&'a [isize]),
}

impl Spacing<'_> {
    #[inline(always)]
    pub fn offset(self, index: usize) -> isize {
        match self {
            Self::Stride(stride) => stride.wrapping_mul(index as isize),
            Self::Offsets(offsets) => offsets[index],
        }
    }
}

/// One block of a record.
#[derive(Clone, Copy, Default)]
pub(super) struct Field {
    pub at: Step,
    pub len: usize,
}

/// The most fields that [`Mover::records`] is given.
pub(super) const MAX_FIELDS: usize = 16;

/// Does one thing, a copy or a reduction, to blocks of `len > 0` bytes.
///
/// Every method is unsafe for the same reason: each block that its arguments describe must be valid
/// at both ends for what the mover does.
pub(super) trait Mover: Copy {
    unsafe fn block(self, ends: Ends, len: usize);

    unsafe fn row(self, ends: Ends, len: usize, axis: Axis);

    /// `count` blocks, of which one end at least is irregular.
    unsafe fn listed(
        self,
        ends: Ends,
        len: usize,
        count: usize,
        dst: Spacing<'_>,
        src: Spacing<'_>,
    ) {
        for i in 0..count {
            // SAFETY: this is block `i`.
            unsafe { self.block(ends.step(Step { dst: dst.offset(i), src: src.offset(i) }), len) }
        }
    }

    /// A row along `inner` at each place along `outer`.
    unsafe fn grid(self, ends: Ends, len: usize, inner: Axis, outer: Axis) {
        // SAFETY: the same blocks.
        unsafe { grid_by_rows(self, ends, len, inner, outer) }
    }

    /// All `fields` at each place along `axis`.
    unsafe fn records(self, ends: Ends, fields: &[Field], axis: Axis) {
        // SAFETY: the same blocks.
        unsafe { records_by_fields(self, ends, fields, axis) }
    }
}

/// Rows shorter than this cost more to start than to run.
const SHORT_ROW: usize = 8;

/// Places taken at a time when a loop is turned inside out: few enough to stay in the first cache.
const BATCH: usize = 64;

/// Calls `visit` with each batch of the places along `axis`.
#[inline(always)]
fn in_batches(ends: Ends, axis: Axis, mut visit: impl FnMut(Ends, Axis)) {
    for done in (0..axis.count).step_by(BATCH) {
        visit(
            ends.step(axis.step.times(done)),
            Axis { count: BATCH.min(axis.count - done), ..axis },
        );
    }
}

/// [`Mover::grid`] by means of [`Mover::row`], along the outer axis if the inner one is short.
pub(super) unsafe fn grid_by_rows(
    mover: impl Mover,
    ends: Ends,
    len: usize,
    inner: Axis,
    outer: Axis,
) {
    let rows = |ends: Ends, along: Axis, across: Axis| {
        for i in 0..across.count {
            // SAFETY: `along` and `across` are the grid's axes, or a batch of one of them.
            unsafe { mover.row(ends.step(across.step.times(i)), len, along) }
        }
    };
    if inner.count < SHORT_ROW && inner.count < outer.count && len <= 64 {
        in_batches(ends, outer, |ends, batch| rows(ends, batch, inner));
    } else {
        rows(ends, inner, outer);
    }
}

/// [`Mover::records`] by means of [`Mover::row`], one field of a batch of records at a time.
pub(super) unsafe fn records_by_fields(
    mover: impl Mover,
    ends: Ends,
    fields: &[Field],
    axis: Axis,
) {
    in_batches(ends, axis, |ends, batch| {
        for field in fields {
            // SAFETY: this is one field of some of the records.
            unsafe { mover.row(ends.step(field.at), field.len, batch) }
        }
    });
}
