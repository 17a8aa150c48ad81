use farside_datatype::{Dimension, Primitive};

use crate::{blocks_in, blocks_of, commit, for_each_seed, parse, some_range};

#[test]
fn figures_agree_with_the_type_map() {
    for_each_seed(1000, |mut generator, _| {
        let sample = generator.sample();
        let (layout, count, blocks) = (&sample.layout, sample.count, blocks_of(&sample.offsets()));
        assert_eq!(layout.blocks(count), blocks.len(), "{sample:?}");
        assert_eq!(layout.density(count), sample.len() / blocks.len().max(1), "{sample:?}");
        assert_eq!(layout.span(count), Some(sample.span()), "{sample:?}");
        let only = (blocks.len() < 2).then(|| sample.span().start);
        assert_eq!(layout.as_block(count), only, "{sample:?}");
        assert_eq!(
            layout.is_gapless(),
            blocks_in(layout, 2) == [(0, 2 * layout.size())],
            "{sample:?}"
        );
        assert_eq!(layout.bytes_in_blocks_below(count, usize::MAX), sample.len(), "{sample:?}");
        if let Some(&(_, first)) = sample.elements.first() {
            let uniform = sample.elements.iter().all(|&(_, primitive)| primitive == first);
            assert_eq!(layout.primitive(), uniform.then_some(first), "{sample:?}");
        }
    });
}

#[test]
fn strides_name_the_same_bytes() {
    let mut regular = 0;
    for_each_seed(500, |mut generator, _| {
        let sample = generator.sample();
        let Some(strides) = sample.layout.strides(sample.count) else {
            return;
        };
        let block = (strides.offset..).take(strides.block_len).collect();
        let offsets = strides.dimensions().iter().fold(
            block,
            |inner: Vec<_>, &Dimension { count, stride }| {
                (0..count as isize)
                    .flat_map(|i| inner.iter().map(move |at| at + i * stride))
                    .collect()
            },
        );
        assert_eq!(offsets, sample.offsets(), "{sample:?}");
        regular += 1;
    });
    assert!(regular > 0);
}

#[test]
fn equal_shapes_are_equal_however_they_are_spelled() {
    let spellings: [&[&str]; 5] = [
        &[
            "contiguous(6, f64)",
            "vector(3, 2, 2, f64)",
            "indexed([1, 0, 5], [0, 9, 1], f64)",
            "subarray([2, 3], [2, 3], [0, 0], c, f64)",
        ],
        &[
            "vector(4, 2, 5, f64)",
            "hvector(2, 1, 80, vector(2, 1, 5, resized(0, 8, contiguous(2, f64))))",
            "indexed_block(1, [0, 1, 5, 6, 10, 11, 15, 16], f64)",
            "struct([1, 2], [0, 120], [vector(3, 2, 5, f64), f64])",
            "subarray([4, 5], [4, 2], [0, 0], c, f64)",
            "darray(3, 0, [5, 4], [block, none], [3, 1], fortran, f64)",
        ],
        &[
            "hvector(2, 1, 100, vector(3, 1, -2, i32))",
            "indexed_block(1, [0, -2, -4, 25, 23, 21], i32)",
        ],
        &[
            "contiguous(3, resized(0, 80, struct([3, 1], [0, 56], [f64, f64])))",
            "indexed([3, 1, 3, 1, 3, 1], [0, 7, 10, 17, 20, 27], f64)",
        ],
        &["indexed_block(3, [3, 9, 12, 30], f64)", "hindexed([3, 6, 3], [24, 72, 240], f64)"],
    ];
    let layouts = spellings.map(|group| {
        group.iter().map(|text| commit(&format!("resized(0, 999, {text})"))).collect::<Vec<_>>()
    });
    for (i, group) in layouts.iter().enumerate() {
        group.iter().for_each(|layout| assert_eq!(*layout, group[0]));
        layouts[..i].iter().for_each(|other| assert_ne!(other[0], group[0]));
    }
}

#[test]
fn a_slice_is_that_part_of_the_stream_and_is_short_on_the_wire() {
    for_each_seed(1000, |mut generator, rng| {
        let sample = generator.sample();
        let offsets = sample.offsets();
        for _ in 0..4 {
            let range = some_range(offsets.len(), rng);
            let (slice, blocks) = (
                sample.layout.slice(sample.count, range.clone()),
                blocks_of(&offsets[range.clone()]),
            );
            assert_eq!(blocks_in(&slice, 1), blocks, "{range:?} of {sample:?}");
            assert!(slice.encoded_len() <= 64 + 24 * blocks.len(), "{range:?} of {sample:?}");
        }
    });
}

#[test]
fn a_slice_of_a_vector_keeps_its_stride() {
    let slice = commit("vector(1000000000, 1, 2, f64)").slice(1, 4..4_000_000_004);
    assert_eq!(
        (slice.max_contig_blocks(), slice.primitive()),
        (500_000_001, Some(Primitive::Byte))
    );
    assert!(slice.encoded_len() < 40);
}

#[test]
fn tiny_blocks_are_seen_beside_a_huge_one() {
    let skewed = commit("struct([1000000, 1], [0, 2000000], [byte, vector(100, 1, 2, f64)])");
    assert_eq!(skewed.density(1), 1_000_800 / 101);
    assert_eq!(
        [8, 9, 1_000_001].map(|below| skewed.bytes_in_blocks_below(1, below)),
        [0, 800, 1_000_800]
    );
    assert_eq!(commit("f64").bytes_in_blocks_below(1000, 256), 0);
}

#[test]
fn only_clones_share_an_id() {
    let (one, other) = (parse("vector(2, 1, 2, f64)"), parse("vector(2, 1, 2, f64)"));
    assert_eq!(one.commit().id(), one.dup().commit().id());
    assert_ne!(one.commit().id(), other.commit().id());
    assert_ne!(commit("i64").id(), commit("f64").id());
}

#[test]
fn a_layout_reads_as_one_short_line() {
    let face = commit("subarray([6, 6, 6], [4, 4, 1], [1, 1, 1], c, f64)");
    assert_eq!(face.to_string(), "4 x (4 x (8 bytes) every 48) every 288, from 344, extent 1728");
    let list = commit("indexed_block(1, [0, 2, 5, 9, 14, 20, 27, 35], byte)");
    assert_eq!(list.to_string(), "8 x (1 byte) at [0, 2, 5, 9, 14, 20, ... 2 more], extent 36");
}
