#![allow(unsafe_code)]

use farside_datatype::testing::Sample;
use farside_datatype::{
    Buffer, Datatype, Primitive, copy, copy_bytes, copy_in, copy_out, pack, unpack,
};
use fastrand::Rng;

use crate::{blocks_in, buffer, for_each_seed, noise, parse, some_range};

/// Checks all three kernels on the whole stream and on parts of it, gaps included.
fn check(to: &Sample, from: &Sample, rng: &mut Rng) {
    let (to_indices, from_indices) = (to.indices(), from.indices());
    let mut source = noise(from.room(), rng);
    let stream: Vec<_> = from_indices.iter().map(|&index| source[index]).collect();
    for range in [0..stream.len(), some_range(stream.len(), rng), some_range(stream.len(), rng)] {
        let mut packed = noise(range.len(), rng);
        let mut expected = noise(to.room(), rng);
        let (mut unpacked, mut copied) = (expected.clone(), expected.clone());
        range.clone().for_each(|i| expected[to_indices[i]] = stream[i]);
        // SAFETY: each memory has the room that its sample needs, and `packed` holds the range.
        unsafe {
            pack(buffer(from, &mut source), range.start, packed.as_mut_ptr(), range.len());
            unpack(buffer(to, &mut unpacked), range.start, packed.as_ptr(), range.len());
            copy(buffer(to, &mut copied), buffer(from, &mut source), range.clone());
        }
        assert!(packed == stream[range.clone()], "pack {range:?} of {from:?}");
        assert!(unpacked == expected, "unpack {range:?} of {to:?}");
        assert!(copied == expected, "copy {range:?} of {to:?} from {from:?}");
    }
}

/// A chosen type of bytes. Its blocks come from a cursor, which is itself checked against the oracle.
fn chosen(count: usize, text: &str) -> Sample {
    let (datatype, text) = (parse(text), text.to_string());
    let layout = datatype.commit();
    let bytes = blocks_in(&layout, count).into_iter().flat_map(|(at, len)| (at..).take(len));
    Sample {
        elements: bytes.map(|at| (at, Primitive::Byte)).collect(),
        text,
        datatype,
        layout,
        count,
        bounds: (0, 0),
    }
}

fn check_both_ways(a: &Sample, b: &Sample, rng: &mut Rng) {
    check(a, b, rng);
    check(b, a, rng);
}

#[test]
fn random_pairs_move_exactly_their_bytes() {
    for_each_seed(1000, |generator, rng| {
        let (to, from) = generator.disjoint(true).pair();
        check(&to, &from, rng);
        check(&to, &to, rng);
    });
}

#[test]
fn a_source_may_cover_a_byte_twice() {
    for_each_seed(300, |mut generator, rng| {
        let from = generator.sample();
        check(&generator.disjoint(true).sample_of_len(from.len()), &from, rng);
    });
}

#[test]
fn every_block_length_has_a_correct_loop() {
    let rng = &mut Rng::with_seed(1);
    let lens = (1..=140).chain([255, 256, 257, 511, 512, 1023, 2047, 2048, 4097, 40_001]);
    for len in lens {
        let strided = chosen(1, &format!("hvector(11, {len}, {}, byte)", -len - 3));
        let at = [0, 2, 9, 4, 6, 11, 13, 20, 15, 17, 23];
        let listed = chosen(1, &format!("indexed_block(1, {at:?}, contiguous({len}, byte))"));
        check_both_ways(&strided, &listed, rng);
        check(&listed, &listed, rng);
    }
}

#[test]
fn transposes_of_any_size_are_exact() {
    for_each_seed(150, |_, rng| {
        let (rows, columns, pad) = (rng.usize(1..70), rng.usize(1..70), rng.usize(..3));
        let len = rng.choice([1, 2, 4, 4, 8, 8, 8, 12, 16]).unwrap();
        let column = format!("vector({rows}, 1, {}, contiguous({len}, byte))", columns + pad);
        let by_columns = chosen(columns, &format!("resized(0, {len}, {column})"));
        let by_rows =
            chosen(1, &format!("hvector({columns}, {}, {}, byte)", rows * len, rows * len + pad));
        check_both_ways(&by_columns, &by_rows, rng);
        check(&by_columns, &by_columns, rng);
    });
}

#[test]
fn records_of_any_fields_are_exact() {
    for_each_seed(200, |_, rng| {
        let (grain, fields) = (1 << rng.usize(..6), rng.usize(2..7));
        let lens: Vec<_> =
            (0..fields).map(|_| grain * rng.usize(1..4) + rng.usize(..5) / 4).collect();
        let count = rng.usize(1..150);
        let [a, b] = [1, 3].map(|gap| {
            let at: Vec<_> =
                (0..fields).map(|i| lens[..i].iter().sum::<usize>() + i * gap).collect();
            chosen(
                count,
                &format!("resized(0, {}, hindexed({lens:?}, {at:?}, byte))", at[fields - 1] + 100),
            )
        });
        check(&a, &a, rng);
        check(&a, &b, rng);
    });
}

#[test]
fn grids_and_long_blocks_meet_exactly() {
    for_each_seed(150, |_, rng| {
        let (len, columns, rows) =
            (rng.choice([3, 8, 16]).unwrap(), rng.usize(2..200), rng.usize(2..9));
        let (row, all) = (len * columns, len * columns * rows);
        let grid = |gap| {
            format!(
                "hvector({rows}, 1, {}, hvector({columns}, {len}, {}, byte))",
                3 * row + gap,
                len + gap
            )
        };
        let shapes = [
            grid(1),
            grid(2),
            format!("hvector({}, {len}, {}, byte)", columns * rows, 2 * len),
            format!("hvector({rows}, {row}, {}, byte)", row + 5),
            format!("hindexed([{}, {}], [{all}, 0], byte)", all / 3, all - all / 3),
        ];
        let [to, from] = [0, 1].map(|_| chosen(1, rng.choice(&shapes).unwrap()));
        check(&to, &from, rng);
    });
}

#[test]
fn offsets_may_be_addresses() {
    let (mut low, mut high, mut packed) = ([1_u8, 2], [3_u8, 4], [0_u8; 4]);
    let addresses = [high.as_mut_ptr(), low.as_mut_ptr()].map(|at| at.expose_provenance());
    let layout =
        Datatype::hindexed_block(2, &addresses, &Datatype::of(Primitive::Byte)).unwrap().commit();
    // SAFETY: the layout covers exactly the two arrays.
    unsafe { pack(Buffer::new(std::ptr::null_mut(), 1, &layout), 0, packed.as_mut_ptr(), 4) };
    assert_eq!(packed, [3, 4, 1, 2]);
}

#[test]
fn every_copy_of_bytes_is_memmove() {
    let rng = &mut Rng::with_seed(2);
    let lens = (0..300)
        .chain((9..=20).flat_map(|bits| [(1 << bits) - 1, (1 << bits) + 33]))
        .chain([(16 << 20) + 97]);
    for len in lens {
        let apart = [0, rng.usize(..=len), len, len + rng.usize(..70), len.next_multiple_of(64)];
        let before = noise(2 * len + 140, rng);
        for (from, to) in
            apart.into_iter().flat_map(|apart| [(len % 64, len % 64 + apart), (5 + apart, 5)])
        {
            let mut expected = before.clone();
            expected.copy_within(from..from + len, to);
            for kernel in [copy_bytes, copy_in, copy_out] {
                let mut memory = before.clone();
                let base = memory.as_mut_ptr();
                // SAFETY: `copy_within` has checked both ranges.
                unsafe { kernel(base.add(to), base.add(from), len) };
                assert!(memory == expected, "{len} bytes from {from} to {to}");
            }
        }
    }
}
