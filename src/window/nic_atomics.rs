//! The atomic operations of a window whose ranks have all asked for NIC atomics, and all have them.
//!
//! Each element is one round trip, and is complete before the next starts, which keeps their order.
#![allow(unsafe_code)]

use std::fmt::Write;

use farside_datatype::{Cursor, Op, Primitive};
use farside_fabric::transport::AtomicOp;

use super::Window;
use super::transfer::Call;
use crate::engine::{AccessId, Core, NicAtomic, Transfer, Verb};
use crate::error::ensure;
use crate::part::{Place, Reduction};
use crate::{Path, Result, memory};

/// The bytes in each word of `transfer`, if a NIC can do it.
fn width(transfer: &Transfer<'_>) -> Result<usize> {
    use Primitive::{I32, I64, U32, U64};
    let (op, primitive) = match transfer.verb {
        Verb::Accumulate(Reduction { op, primitive })
        | Verb::GetAccumulate(Reduction { op, primitive }) => (op, primitive),
        _ => (Op::Replace, transfer.target.layout.primitive().unwrap_or(Primitive::Byte)),
    };
    ensure!(
        matches!((op, primitive), (Op::Sum | Op::Replace | Op::NoOp, I32 | I64 | U32 | U64)),
        Op,
        "under farside_nic_atomics a window takes only sum, replace, no-op and compare-and-swap on \
         32- and 64-bit integers, not {op} on {primitive}"
    );
    Ok(primitive.size())
}

/// The offsets of the first `words` words at `place`.
fn offsets(place: Place<'_>, width: usize, words: usize) -> impl Iterator<Item = usize> {
    let mut cursor = Cursor::new(place.layout, place.count);
    std::iter::from_fn(move || cursor.next_block(width))
        .take(words)
        .map(move |(offset, _)| (place.offset + offset) as usize)
}

impl Window {
    /// # Safety
    /// The call's buffers are valid, and have `len` bytes.
    #[inline(never)]
    pub(super) unsafe fn issue_on_nic(&self, call: &Call<'_>, len: usize) -> Result<()> {
        let (name, rank) = (call.verb.name(), call.target.rank);
        self.open(name, rank)?;
        let mut core = self.runtime().core();
        let id = self.access(&mut core, rank)?;
        let ready = |core: &mut Core| core.pursue_descriptor(id) & core.pursue_direct_access(id);
        let (size, unit) =
            self.until(core, name, id, ready)?.access(id).extent.expect("it is described");
        let transfer = call.transfer(len, unit);
        if len > 0 {
            let (width, place) = (width(&transfer)?, transfer.target);
            if !place.fits(size) {
                return Err(call.out_of_bounds(place, Some(size)));
            }
            for offset in offsets(place, width, len / width) {
                ensure!(
                    offset % width == 0,
                    Displacement,
                    "a NIC atomic needs an offset that is a multiple of {width}, not {offset}"
                );
            }
            for (index, offset) in offsets(place, width, len / width).enumerate() {
                // SAFETY: the word is one of the transfer's.
                unsafe { self.update_word(id, &transfer, index * width, offset, width)? };
            }
        }
        self.runtime().core().count(id, Path::Rdma, len);
        Ok(())
    }

    /// Updates the word at `offset` of the target, which is at `position` of the packed stream.
    unsafe fn update_word(
        &self,
        id: AccessId,
        transfer: &Transfer<'_>,
        position: usize,
        offset: usize,
        width: usize,
    ) -> Result<()> {
        let operand = |position| {
            let mut bytes = [0; 8];
            // SAFETY: the source has a word there for each operation that asks for one.
            unsafe { memory::gather(transfer.source, position, bytes.as_mut_ptr(), width) };
            u64::from_le_bytes(bytes)
        };
        let op = match transfer.verb {
            Verb::Accumulate(how) | Verb::GetAccumulate(how) => match how.op {
                Op::NoOp => AtomicOp::Add(0),
                Op::Sum => AtomicOp::Add(operand(position)),
                _ => AtomicOp::Swap(operand(position)),
            },
            _ => AtomicOp::CompareSwap { new: operand(0), expected: operand(width) },
        };
        let (mut atomic, mut outcome) = (NicAtomic::new(id, offset, width, op), None);
        let what = self.describe(transfer.verb.name(), |f| write!(f, "a NIC atomic"));
        self.runtime().wait_until(&what, || {
            outcome = self.runtime().core().pursue_atomic(&mut atomic).transpose();
            outcome.is_some()
        })?;
        let old = outcome.expect("the wait ends with an outcome")?;
        if transfer.verb.fetches() {
            // SAFETY: the sink has a word there.
            unsafe { memory::scatter(transfer.sink, position, &old.to_le_bytes()[..width]) };
        }
        Ok(())
    }
}
