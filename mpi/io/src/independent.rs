//! Moves one rank's buffer to or from a region of the file.
//!
//! Long blocks of the host's memory go straight to the system. Short ones, and a GPU's memory, are
//! packed a stage at a time.
#![allow(unsafe_code)]

use std::ops::Range;
use std::{iter, ptr, slice};

use farside::raw::{self, Buffer};
use farside_datatype::Cursor;

use crate::Result;
use crate::storage::Storage;
use crate::view::Region;

/// The bytes that are packed at a time, and the length from which a block is not packed.
const STAGE: usize = 1 << 20;

/// The first `len` bytes of the stream of `memory` in parts, each with its address unless it must be packed.
fn parts(memory: Buffer, len: usize) -> impl Iterator<Item = (Range<usize>, Option<*mut u8>)> {
    let is_direct =
        memory.layout.density(memory.count) >= len.min(STAGE) && !raw::is_on_device(memory);
    let (mut cursor, mut end) = (Cursor::new(memory.layout, memory.count), 0);
    iter::from_fn(move || {
        let (start, mut address) = (end, None);
        if is_direct {
            let (offset, block) = cursor.next_block(len - start)?;
            let at = memory.base.expose_provenance().wrapping_add_signed(offset);
            (end, address) = (start + block, Some(ptr::with_exposed_provenance_mut(at)));
        } else {
            end = len.min(start + STAGE);
        }
        (start < end).then_some((start..end, address))
    })
}

/// # Safety
/// `memory` is readable, and at least as long as `region`.
pub unsafe fn write(storage: &Storage, region: &Region, memory: Buffer) -> Result<usize> {
    let mut stage = Vec::new();
    storage.reserve(region.len(), || region.span());
    for (part, address) in parts(memory, region.len()) {
        // SAFETY: the part is within `memory`, and the stage has room for it.
        let bytes = unsafe {
            let address = address.unwrap_or_else(|| {
                stage.reserve(part.len());
                raw::pack(memory, part.start, stage.as_mut_ptr(), part.len());
                stage.as_mut_ptr()
            });
            slice::from_raw_parts(address, part.len())
        };
        storage.write(bytes, region.part(part).pieces())?;
    }
    Ok(region.len())
}

/// # Safety
/// `memory` is writable and otherwise unused, and at least as long as `region`.
pub unsafe fn read(storage: &Storage, region: &Region, memory: Buffer) -> Result<usize> {
    let mut stage = Vec::new();
    for (part, address) in parts(memory, region.len()) {
        let bytes = match address {
            // SAFETY: the block is within `memory`.
            Some(block) => unsafe { slice::from_raw_parts_mut(block, part.len()) },
            None => {
                stage.resize(part.len(), 0);
                &mut stage
            }
        };
        let found = storage.read(bytes, region.part(part.clone()).pieces())?;
        if address.is_none() {
            // SAFETY: no more was found than the part, which is within `memory`.
            unsafe { raw::unpack(memory, part.start, bytes.as_ptr(), found) };
        }
        if found < part.len() {
            return Ok(part.start + found);
        }
    }
    Ok(region.len())
}
