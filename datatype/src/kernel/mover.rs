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

/// An axis shorter than this costs more to start than to run.
const SHORT_AXIS: usize = 8;

const CACHE_LINE: usize = 64;

/// Records taken at a time when they are moved field by field: few enough to stay in the first cache.
const BATCH: usize = 64;

/// [`Mover::grid`] by means of the mover's rows and records.
pub(super) unsafe fn grid_by_rows(
    mover: impl Mover,
    ends: Ends,
    len: usize,
    inner: Axis,
    outer: Axis,
) {
    // A few places along `across` make one record, which repeats along `along`.
    let band = |ends: Ends, across: Axis, along: Axis| {
        let fields: [_; SHORT_AXIS] =
            std::array::from_fn(|i| Field { at: across.step.times(i), len });
        // SAFETY: `across` and `along` are the grid's axes, or part of one of them.
        unsafe { mover.records(ends, &fields[..across.count], along) }
    };
    let share_lines = |inner: isize, outer: isize| {
        outer.unsigned_abs() < CACHE_LINE && inner.unsigned_abs() > CACHE_LINE
    };

    if len < CACHE_LINE && inner.count < SHORT_AXIS && inner.count < outer.count {
        band(ends, inner, outer);
    } else if outer.count > 1
        && (share_lines(inner.step.dst, outer.step.dst)
            || share_lines(inner.step.src, outer.step.src))
    {
        for done in (0..outer.count).step_by(SHORT_AXIS) {
            band(
                ends.step(outer.step.times(done)),
                Axis { count: SHORT_AXIS.min(outer.count - done), ..outer },
                inner,
            );
        }
    } else {
        for i in 0..outer.count {
            // SAFETY: this is row `i`.
            unsafe { mover.row(ends.step(outer.step.times(i)), len, inner) }
        }
    }
}

/// [`Mover::records`] by means of [`Mover::row`], one field of a batch of records at a time.
pub(super) unsafe fn records_by_fields(
    mover: impl Mover,
    ends: Ends,
    fields: &[Field],
    axis: Axis,
) {
    for done in (0..axis.count).step_by(BATCH) {
        let (ends, batch) = (
            ends.step(axis.step.times(done)),
            Axis { count: BATCH.min(axis.count - done), ..axis },
        );
        for field in fields {
            // SAFETY: this is one field of some of the records.
            unsafe { mover.row(ends.step(field.at), field.len, batch) }
        }
    }
}
