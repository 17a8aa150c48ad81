use farside_datatype::Cursor;

use crate::{blocks_in, blocks_of, commit, for_each_seed};

#[test]
fn a_cursor_names_the_merged_blocks_of_the_type_map() {
    for_each_seed(1000, |mut generator, _| {
        let sample = generator.sample();
        assert_eq!(
            blocks_in(&sample.layout, sample.count),
            blocks_of(&sample.offsets()),
            "{sample:?}"
        );
    });
}

#[test]
fn a_cursor_resumes_from_anywhere() {
    for_each_seed(500, |mut generator, rng| {
        let sample = generator.sample();
        let offsets = sample.offsets();
        let mut position = rng.usize(..=offsets.len());
        let mut cursor = Cursor::at(&sample.layout, sample.count, position);
        for _ in 0..40 {
            let max_len = rng.usize(..100);
            let ahead = &offsets[position..offsets.len().min(position + max_len)];
            let expected = blocks_of(ahead).first().copied();
            assert_eq!(cursor.next_block(max_len), expected, "{position} of {sample:?}");
            position += expected.map_or(0, |(_, len)| len);
            assert_eq!(cursor.position(), position);
            if rng.u8(..4) == 0 {
                position = rng.usize(..=offsets.len());
                cursor.seek(position);
            }
        }
    });
}

#[test]
fn a_seek_does_not_walk_the_blocks_before_it() {
    let layout = commit("vector(1000000000000000, 1, 3, i16)");
    let mut cursor = Cursor::at(&layout, 1, layout.size() - 1);
    assert_eq!(cursor.next_block(8), Some((5_999_999_999_999_995, 1)));
    assert_eq!(cursor.next_block(8), None);
}
