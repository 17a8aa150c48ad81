//! Memory and parts for tests. The memory is never freed, so no pointer into it can dangle.
#![allow(unsafe_code)]

use std::cell::Cell;

use super::{Control, Extent, Part};
use crate::memory::{HostBlock, Residence};

const ARENA: usize = 64 << 20;
/// The counters of every part.
pub const COUNTERS: u32 = 8;

thread_local! {
    static BASE: *mut u8 = vec![0; ARENA].leak().as_mut_ptr();
    static USED: Cell<usize> = const { Cell::new(0) };
}

/// Lets this thread's later blocks lie where its earlier ones did.
pub fn start_over() {
    USED.set(0);
}

/// A copy of `bytes`, aligned to 64.
pub fn block(bytes: &[u8]) -> HostBlock {
    let base = BASE.with(|base| *base);
    let start = (base.addr() + USED.get()).next_multiple_of(64) - base.addr();
    USED.set(start + bytes.len());
    assert!(USED.get() <= ARENA);
    // SAFETY: the bytes are in the arena.
    let block = unsafe { HostBlock::new(base.add(start), bytes.len(), Residence::Host) };
    block.inspect(|block| block.write(bytes)).expect("it is on the host")
}

pub fn contents(block: HostBlock) -> Vec<u8> {
    let mut bytes = vec![0; block.len()];
    block.read(&mut bytes);
    bytes
}

/// A part over `memory`. If it `is_dynamic`, attach offsets of `memory` and no others.
pub fn part(memory: HostBlock, is_dynamic: bool) -> Part {
    let extent = Extent { size: if is_dynamic { 0 } else { memory.len() }, unit: 1 };
    let control = block(&vec![0; Control::size(COUNTERS, 0)]).as_ptr().cast();
    // SAFETY: both blocks stay valid, and the second is aligned and large enough.
    unsafe {
        Part::new(
            memory.as_ptr().cast(),
            extent,
            Control::new(control, COUNTERS, 0),
            Residence::Host,
        )
    }
}
