//! The promise that a buffer is valid, as a type.
//!
//! A face makes the promise once, for as long as its operation takes. Everything below then moves
//! the bytes in safe code. What stays with that code is never to keep such a value past the
//! completion of its operation, or past the failure of the engine.
#![allow(unsafe_code)]

use std::ops::Range;

use farside_datatype::{Buffer, Cursor, Layout, Op, Primitive};
use farside_fabric::device;

use super::{Residence, mover};

/// A buffer in any kind of memory, which its operation may use.
#[derive(Clone, Copy, Debug)]
pub struct ValidBuffer<'a> {
    buffer: Buffer<'a>,
    residence: Residence,
}

impl<'a> ValidBuffer<'a> {
    /// # Safety
    /// Until the operation that is given the result is locally complete, `buffer` is readable on any
    /// thread. If it is a destination there, it is also writable and not used otherwise.
    #[inline(always)]
    pub unsafe fn new(buffer: Buffer<'a>) -> Self {
        Self { buffer, residence: Residence::Any }
    }

    #[inline(always)]
    pub fn empty() -> Self {
        Self { buffer: Buffer::bytes(std::ptr::null_mut(), 0), residence: Residence::Host }
    }

    /// The same buffer, where `residence` is known already.
    #[inline(always)]
    pub fn residing(self, residence: Residence) -> Self {
        Self { residence, ..self }
    }

    /// Asks the drivers where it lies, unless it is known to be on the host. This comes before the
    /// engine is locked.
    #[inline(always)]
    pub fn located(self) -> Self {
        let on_device = self.needs_driver() && mover::is_on_device(self.buffer);
        self.residing(if on_device { Residence::Any } else { Residence::Host })
    }

    #[inline(always)]
    pub fn residence(self) -> Residence {
        self.residence
    }

    /// Whether its bytes may be a GPU's, so that moving them is slow.
    #[inline(always)]
    pub fn needs_driver(self) -> bool {
        self.residence.needs_driver()
    }

    #[inline(always)]
    pub fn raw(self) -> Buffer<'a> {
        self.buffer
    }

    /// The length of the packed stream.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.buffer.len()
    }

    #[inline(always)]
    pub fn count(self) -> usize {
        self.buffer.count
    }

    /// The copies `range` of its layout.
    pub fn elements(self, range: Range<usize>) -> Self {
        let Buffer { base, count, layout } = self.buffer;
        assert!(range.start <= range.end && range.end <= count);
        let first = base.wrapping_offset(layout.extent().wrapping_mul(range.start as isize));
        Self { buffer: Buffer::new(first, range.len(), layout), ..self }
    }

    /// Its bytes, if it has no gaps.
    pub fn as_bytes(self) -> Option<Self> {
        let first = self.buffer.layout.as_block(self.buffer.count)?;
        Some(Self {
            buffer: Buffer::bytes(self.buffer.base.wrapping_offset(first), self.len()),
            ..self
        })
    }

    /// Packs the bytes from `position` on into `to`.
    #[inline(always)]
    pub fn read(self, position: usize, to: &mut [u8]) {
        self.check(position, to.len());
        // SAFETY: the buffer has these bytes.
        unsafe { self.residence.gather(self.buffer, position, to.as_mut_ptr(), to.len()) }
    }

    /// Unpacks `from` into the bytes from `position` on.
    #[inline(always)]
    pub fn write(self, position: usize, from: &[u8]) {
        self.check(position, from.len());
        // SAFETY: the buffer has these bytes.
        unsafe { self.residence.scatter(self.buffer, position, from.as_ptr(), from.len()) }
    }

    /// As [`read`](Self::read), into a block.
    pub fn pack(self, position: usize, to: HostBlock) {
        self.check(position, to.len);
        // SAFETY: both have these bytes.
        unsafe { self.residence.gather(self.buffer, position, to.base, to.len) }
    }

    /// As [`write`](Self::write), from a block.
    pub fn unpack(self, position: usize, from: HostBlock) {
        self.check(position, from.len);
        // SAFETY: both have these bytes.
        unsafe { self.residence.scatter(self.buffer, position, from.base, from.len) }
    }

    /// A copy of the packed bytes `range`.
    pub fn to_vec(self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        self.read(range.start, &mut bytes);
        bytes
    }

    /// Copies the packed bytes `range` of `from` to the same positions here.
    #[inline]
    pub fn copy_from(self, from: ValidBuffer<'_>, range: Range<usize>) {
        assert!(range.end <= self.len().min(from.len()));
        // SAFETY: both have these bytes.
        unsafe { self.residence.and(from.residence).copy(self.buffer, from.buffer, range) }
    }

    /// Combines the packed bytes `range` of `from`, which are whole elements, into those here.
    #[inline]
    pub fn reduce_from(
        self,
        op: Op,
        primitive: Primitive,
        from: ValidBuffer<'_>,
        range: Range<usize>,
    ) {
        assert!(range.end <= self.len().min(from.len()));
        // SAFETY: both have these bytes.
        unsafe {
            self.residence.and(from.residence).reduce(
                op,
                primitive,
                self.buffer,
                from.buffer,
                range,
            )
        }
    }

    /// Combines the whole elements in `from` into the packed bytes from `position` on.
    #[inline]
    pub fn reduce_block(self, op: Op, primitive: Primitive, position: usize, from: HostBlock) {
        self.check(position, from.len);
        // SAFETY: both have these bytes.
        unsafe {
            self.residence.reduce_packed(op, primitive, self.buffer, position, from.base, from.len)
        }
    }

    /// Walks its blocks from `position` on. It is on the host, or else as a NIC knows it.
    #[inline]
    pub fn blocks(self, position: usize) -> impl FnMut(usize) -> Option<HostBlock> + use<'a> {
        let Buffer { base, count, layout } = self.buffer;
        let mut cursor = Cursor::at(layout, count, position);
        move |most| {
            let (offset, len) = cursor.next_block(most)?;
            Some(HostBlock { base: base.wrapping_offset(offset), len })
        }
    }

    /// All of it, if it is on the host and has no gaps.
    #[inline(always)]
    pub fn as_host_block(self) -> Option<HostBlock> {
        let fits = self.buffer.layout.is_gapless() && !self.needs_driver();
        fits.then(|| HostBlock { base: self.buffer.base, len: self.len() })
    }

    #[inline(always)]
    pub fn hold(self) -> HeldBuffer {
        let Buffer { base, count, layout } = self.buffer;
        HeldBuffer { base, count, layout: layout.clone(), residence: self.residence }
    }

    #[inline(always)]
    fn check(self, position: usize, len: usize) {
        assert!(self.len().checked_sub(position).is_some_and(|rest| len <= rest));
    }
}

/// A valid buffer that keeps its layout alive, for an operation that outlives its call.
#[derive(Clone, Debug)]
pub struct HeldBuffer {
    base: *mut u8,
    count: usize,
    layout: Layout,
    residence: Residence,
}

// SAFETY: the promise of a `ValidBuffer` holds on any thread.
unsafe impl Send for HeldBuffer {}
// SAFETY: a shared reference only reads the fields.
unsafe impl Sync for HeldBuffer {}

impl HeldBuffer {
    /// Keeps the layout of `buffer`, but not its memory.
    ///
    /// # Safety
    /// Whenever the operation that is given the result is running, `buffer` is readable on any thread. If it is a
    /// destination there, it is also writable and not used otherwise.
    #[inline(always)]
    pub unsafe fn new(buffer: Buffer) -> Self {
        // SAFETY: the same condition.
        unsafe { ValidBuffer::new(buffer) }.hold()
    }

    /// One with no data.
    #[inline]
    pub fn empty() -> Self {
        ValidBuffer::empty().hold()
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> ValidBuffer<'_> {
        ValidBuffer {
            buffer: Buffer::new(self.base, self.count, &self.layout),
            residence: self.residence,
        }
    }
}

/// Adjacent bytes on the host, with the promise of a [`ValidBuffer`].
#[derive(Clone, Copy, Debug)]
pub struct HostBlock {
    base: *mut u8,
    len: usize,
}

// SAFETY: the promise of a `ValidBuffer` holds on any thread.
unsafe impl Send for HostBlock {}
// SAFETY: as above.
unsafe impl Sync for HostBlock {}

impl HostBlock {
    /// The `len` bytes from `base`, unless they are on a device.
    ///
    /// # Safety
    /// As for [`ValidBuffer::new`].
    #[inline(always)]
    pub unsafe fn new(base: *mut u8, len: usize, known: Residence) -> Option<Self> {
        let on_device = len > 0 && known.needs_driver() && device::locate(base.addr()).is_some();
        (!on_device).then_some(Self { base, len })
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.base, self.len)
    }

    /// The addresses of its bytes, for the kernel or a NIC.
    #[inline(always)]
    pub fn addresses(self) -> Range<usize> {
        self.base.expose_provenance()..self.base.addr() + self.len
    }

    /// Its bytes `range`.
    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { base: self.base.wrapping_add(range.start), len: range.len() }
    }

    /// The `count` copies of `layout` at `offset`, which lie inside it.
    pub fn view(self, offset: isize, count: usize, layout: &Layout) -> ValidBuffer<'_> {
        let span = layout.span(count).expect("the layout lies inside the block");
        self.slice(
            span.start.saturating_add(offset) as usize..span.end.saturating_add(offset) as usize,
        );
        let buffer = Buffer::new(self.base.wrapping_offset(offset), count, layout);
        ValidBuffer { buffer, residence: Residence::Host }
    }

    /// Copies all of it to `to`.
    #[inline(always)]
    pub fn read(self, to: &mut [u8]) {
        assert!(to.len() == self.len);
        // SAFETY: both have so many bytes.
        unsafe { farside_datatype::copy_out(to.as_mut_ptr(), self.base, self.len) }
    }

    /// Fills all of it from another block.
    #[inline(always)]
    pub fn copy_from(self, from: Self) {
        assert!(from.len == self.len);
        // SAFETY: both have so many bytes.
        unsafe { farside_datatype::copy_bytes(self.base, from.base, self.len) }
    }

    /// Fills all of it from `from`.
    #[inline(always)]
    pub fn write(self, from: &[u8]) {
        assert!(from.len() == self.len);
        // SAFETY: both have so many bytes.
        unsafe { farside_datatype::copy_in(self.base, from.as_ptr(), self.len) }
    }
}

impl From<HostBlock> for ValidBuffer<'_> {
    #[inline(always)]
    fn from(HostBlock { base, len }: HostBlock) -> Self {
        Self { buffer: Buffer::bytes(base, len), residence: Residence::Host }
    }
}
