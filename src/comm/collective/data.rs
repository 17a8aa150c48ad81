//! Parts of buffers, and staging areas.
//!
//! A message matches by its bytes, not by its layout, so a staging area can stand in for any
//! buffer with as much data. An algorithm ends its messages before it gives up a buffer that it has
//! borrowed here.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytemuck::Pod;
use farside_datatype::{Buffer, Element, Layout};
use farside_fabric::shm::Board;

use crate::error::{Result, ensure, error};
use crate::memory::{HeldBuffer, HostBlock, Residence, ValidBuffer};

/// The bytes of `values`, to be read.
pub(super) fn of<T: Pod>(values: &[T]) -> ValidBuffer<'_> {
    // SAFETY: they stay borrowed.
    unsafe {
        ValidBuffer::new(Buffer::bytes(values.as_ptr().cast_mut().cast(), size_of_val(values)))
    }
}

/// The bytes of `values`, to be written.
pub(super) fn of_mut<T: Pod>(values: &mut [T]) -> ValidBuffer<'_> {
    // SAFETY: they stay borrowed, and any bytes are a valid `T`.
    unsafe { ValidBuffer::new(Buffer::bytes(values.as_mut_ptr().cast(), size_of_val(values))) }
}

/// As [`of_mut`], with the layout of the elements.
pub(super) fn of_elements<T: Element>(values: &mut [T]) -> ValidBuffer<'_> {
    // SAFETY: as there.
    unsafe {
        ValidBuffer::new(Buffer::new(
            values.as_mut_ptr().cast(),
            values.len(),
            Layout::of(T::PRIMITIVE),
        ))
    }
}

/// The `len` bytes that `member` posts on `board` in `step`.
#[inline(always)]
pub(super) fn slot(board: &Board, member: u32, step: u64, len: usize) -> HostBlock {
    // SAFETY: the board outlives its meetings, whose steps keep a slot's writer and its readers apart.
    unsafe { HostBlock::new(board.slot(member as usize, step, len), len, Residence::Host) }
        .expect("it is on the host")
}

/// Equal blocks that lie one after another.
#[derive(Clone, Copy)]
pub(super) struct Blocks<'a> {
    pub all: ValidBuffer<'a>,
    /// The copies of the layout in each.
    pub each: usize,
}

impl<'a> Blocks<'a> {
    pub fn of(self, ranks: Range<u32>) -> ValidBuffer<'a> {
        self.all.elements(self.each * ranks.start as usize..self.each * ranks.end as usize)
    }

    pub fn one(self, rank: u32) -> ValidBuffer<'a> {
        self.of(rank..rank + 1)
    }
}

/// The items that fall to `shares`, when `count` items are cut evenly into `total` shares.
pub(super) fn share(count: usize, shares: Range<u32>, total: u32) -> Range<usize> {
    let (each, extra) = (count / total as usize, count % total as usize);
    let start = |share: u32| share as usize * each + extra.min(share as usize);
    start(shares.start)..start(shares.end)
}

/// Whether two buffers of one length are the very same.
pub(super) fn is_same(one: ValidBuffer, other: ValidBuffer) -> bool {
    let [one, other] = [one, other].map(|side| (side.raw().base, side.raw().layout.id()));
    one == other
}

/// Refuses a rank's data that does not fill its own block.
#[inline(always)]
pub(super) fn check_lengths(to: ValidBuffer, from: ValidBuffer) -> Result<()> {
    ensure!(
        to.len() == from.len(),
        Truncate,
        "a collective has {} bytes from this rank for a block of {}",
        from.len(),
        to.len()
    );
    Ok(())
}

/// Copies a rank's data to itself, unless it is already there.
#[inline]
pub(super) fn copy(to: ValidBuffer, from: ValidBuffer) -> Result<()> {
    check_lengths(to, from).map(|()| copy_part(to, from, 0..to.len()))
}

/// The same for the packed bytes `part`.
#[inline(always)]
pub(super) fn copy_part(to: ValidBuffer, from: ValidBuffer, part: Range<usize>) {
    if !part.is_empty() && !is_same(to, from) {
        to.copy_from(from, part);
    }
}

/// A buffer in memory of its own, which holds anything and is aligned for any C type.
pub(super) struct Scratch {
    memory: Vec<u128>,
    buffer: HeldBuffer,
}

/// A thread keeps so many staging areas, of up to so many bytes each. New ones would have to be cleared,
/// faulted in, and on an RDMA NIC registered.
const SPARES: usize = 3;
const LARGEST_SPARE: usize = 16 << 20;

thread_local! {
    static SPARE_MEMORY: RefCell<Vec<Vec<u128>>> = const { RefCell::new(Vec::new()) };
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // A thread that is ending keeps none.
        _ = SPARE_MEMORY.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            if spares.len() < SPARES && size_of_val(&self.memory[..]) <= LARGEST_SPARE {
                spares.push(std::mem::take(&mut self.memory));
            }
        });
    }
}

impl Scratch {
    /// The most padding that is kept around the data of a buffer with gaps.
    const MARGIN: usize = 1024;

    /// `len` bytes.
    pub fn new(len: usize) -> Result<Self> {
        Self::holding(len, 0, len, Layout::bytes())
    }

    /// `size` bytes, with `count` copies of `layout` at `offset`, which lie inside them.
    fn holding(size: usize, offset: isize, count: usize, layout: &Layout) -> Result<Self> {
        let words = size.div_ceil(size_of::<u128>());
        let spare = SPARE_MEMORY.try_with(|spares| spares.borrow_mut().pop()).ok().flatten();
        let mut memory = match spare.filter(|spare| spare.len() >= words) {
            Some(spare) => spare,
            None => bytemuck::try_zeroed_vec(words)
                .map_err(|()| error!(NoMemory, "a collective cannot allocate {size} bytes"))?,
        };
        let buffer =
            Buffer::new(memory.as_mut_ptr().cast::<u8>().wrapping_offset(offset), count, layout);
        // SAFETY: it is only lent out while this keeps the memory, which never moves.
        let buffer = unsafe { ValidBuffer::new(buffer) }.residing(Residence::Host).hold();
        Ok(Self { memory, buffer })
    }

    /// A buffer with the count and layout of `model`.
    pub fn like(model: ValidBuffer) -> Result<Self> {
        let Buffer { count, layout, .. } = model.raw();
        let span = layout
            .span(count)
            .ok_or_else(|| error!(Count, "{count} elements do not fit in memory"))?;
        // A C function may assign whole structs, with padding that lies outside the span.
        let margin = layout.extent().unsigned_abs().min(Self::MARGIN);
        let lead = margin.next_multiple_of(16) + span.start.rem_euclid(16) as usize;
        Self::holding(
            lead + span.len() + margin,
            (lead as isize).wrapping_sub(span.start),
            count,
            layout,
        )
    }

    pub fn get(&self) -> ValidBuffer<'_> {
        self.buffer.get()
    }
}

/// Room for blocks of any lengths, end to end.
pub(super) struct Staged {
    memory: Scratch,
    /// The offset of each, and of the end.
    offsets: Vec<usize>,
}

impl Staged {
    pub fn new(lengths: impl Iterator<Item = usize>) -> Result<Self> {
        let mut end = 0_usize;
        let ends = lengths.map(|len| {
            end = end.saturating_add(len);
            end
        });
        let offsets = [0].into_iter().chain(ends).collect();
        Ok(Self { memory: Scratch::new(end)?, offsets })
    }

    pub fn of(&self, ranks: Range<u32>) -> ValidBuffer<'_> {
        self.memory
            .get()
            .elements(self.offsets[ranks.start as usize]..self.offsets[ranks.end as usize])
    }

    pub fn one(&self, rank: u32) -> ValidBuffer<'_> {
        self.of(rank..rank + 1)
    }
}

/// A nonblocking collective, which may take its buffers and staging areas from one thread to another.
pub(super) struct Detached(pub Pin<Box<dyn Future<Output = Result<()>>>>);

// SAFETY: only `Comm::spawn` makes one, from the algorithms of the collectives. All that keeps those
// from being `Send` is pointers to staging areas that they own and to buffers lent to them.
unsafe impl Send for Detached {}

impl Future for Detached {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        self.0.as_mut().poll(context)
    }
}
