//! A layout from the wire is refused, or its cursor and kernels agree and stay within its span.

#![no_main]

use farside_datatype::{Buffer, Cursor, Layout, pack, unpack};

/// How much of the packed stream one input exercises, and the largest span that gets memory.
const STREAM: usize = 2048;
const MEMORY: usize = 1 << 16;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [count, start, wire @ ..] = input else { return };
    let Ok(layout) = Layout::decode(wire) else { return };
    let count = usize::from(*count);
    let Some(span) = layout.span(count) else { return };
    let size = count * layout.size();
    let start = size / 255 * usize::from(*start);
    let length = STREAM.min(size - start);

    let mut cursor = Cursor::at(&layout, count, start);
    let mut indices = Vec::new();
    while let Some((offset, len)) = cursor.next_block(length - indices.len()) {
        let end = offset.checked_add_unsigned(len).unwrap();
        assert!(span.start <= offset && end <= span.end);
        indices.extend(offset.abs_diff(span.start)..end.abs_diff(span.start));
    }
    assert_eq!(indices.len(), length);

    if span.len() <= MEMORY {
        let before: Vec<u8> = (0..span.len()).map(|index| (index % 251) as u8).collect();
        let (mut memory, mut packed) = (before.clone(), vec![0; length]);
        let base = memory.as_mut_ptr().wrapping_offset(span.start.wrapping_neg());
        let buffer = Buffer::new(base, count, &layout);
        // SAFETY: `memory` covers the span, and `packed` has `length` bytes, all within the stream.
        unsafe {
            pack(buffer, start, packed.as_mut_ptr(), length);
            unpack(buffer, start, packed.as_ptr(), length);
        }
        assert!(indices.iter().map(|&index| &before[index]).eq(&packed));
        assert!(memory == before);
    }
});
