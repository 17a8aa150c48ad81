//! The datatype engine against its oracle: type maps expanded the slow way, and plain loops.

mod constructors;
mod copy;
mod cursor;
mod layout;
mod memory;
mod nesting;
mod parse;
mod reduce;
mod wire;

use std::ops::Range;

use farside_datatype::testing::{Generator, Sample};
use farside_datatype::{Buffer, Cursor, Datatype, Layout};
use fastrand::Rng;

/// Calls `check` for `cases` seeds, of which a few get large types. `DATATYPE_TEST_SCALE`
/// multiplies the number of seeds, for a longer search.
fn for_each_seed(cases: u64, mut check: impl FnMut(Generator, &mut Rng)) {
    let scale = std::env::var("DATATYPE_TEST_SCALE").map_or(1, |scale| scale.parse().unwrap());
    for seed in 0..cases * scale {
        let max_len = if seed % 50 == 49 { 1 << 17 } else { 4096 };
        check(Generator::new(seed).max_len(max_len), &mut Rng::with_seed(!seed));
    }
}

fn parse(text: &str) -> Datatype {
    text.parse().unwrap_or_else(|error| panic!("{text}: {error}"))
}

fn commit(text: &str) -> Layout {
    parse(text).commit()
}

fn noise(len: usize, rng: &mut Rng) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

/// The whole of `0..len`, or a random part of it.
fn some_range(len: usize, rng: &mut Rng) -> Range<usize> {
    let start = if rng.u8(..3) == 0 { 0 } else { rng.usize(..=len) };
    start..if rng.u8(..3) == 0 { len } else { rng.usize(start..=len) }
}

fn buffer<'a>(sample: &'a Sample, memory: &mut [u8]) -> Buffer<'a> {
    Buffer::new(memory.as_mut_ptr().wrapping_add(sample.base()), sample.count, &sample.layout)
}

/// The blocks that these byte offsets form.
fn blocks_of(offsets: &[isize]) -> Vec<(isize, usize)> {
    offsets.chunk_by(|a, b| a + 1 == *b).map(|block| (block[0], block.len())).collect()
}

/// The blocks that a cursor names.
fn blocks_in(layout: &Layout, count: usize) -> Vec<(isize, usize)> {
    let mut cursor = Cursor::new(layout, count);
    std::iter::from_fn(|| cursor.next_block(usize::MAX)).collect()
}
