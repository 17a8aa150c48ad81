use farside_datatype::{Datatype, Error, Layout, Primitive};

use crate::{blocks_in, commit, for_each_seed, parse};

fn bounds(text: &str) -> [isize; 5] {
    let t = parse(text);
    [t.size() as isize, t.lower_bound(), t.extent(), t.true_lower_bound(), t.true_extent()]
}

fn error(text: &str) -> Error {
    text.parse::<Datatype>().unwrap_err()
}

#[test]
fn bounds_agree_with_the_type_map() {
    for_each_seed(1000, |mut generator, _| {
        let mut sample = generator.sample();
        sample.elements.truncate(sample.elements.len() / sample.count);
        let (t, span) = (&sample.datatype, sample.span());
        assert_eq!(t.size(), sample.len(), "{sample:?}");
        assert_eq!((t.lower_bound(), t.lower_bound() + t.extent()), sample.bounds, "{sample:?}");
        assert_eq!(
            t.true_lower_bound()..t.true_lower_bound() + t.true_extent(),
            span,
            "{sample:?}"
        );
    });
}

#[test]
fn a_struct_is_padded_unless_a_field_was_resized() {
    assert_eq!(bounds("struct([1, 1], [0, 8], [f64, char])"), [9, 0, 16, 0, 9]);
    assert_eq!(bounds("struct([1, 1], [0, 8], [f64, resized(0, 3, char)])"), [9, 8, 3, 0, 9]);
    assert_eq!(bounds("struct([1, 0], [0, 64], [char, f64])"), [1, 0, 1, 0, 1]);
}

#[test]
fn markers_travel_with_their_type() {
    assert_eq!(bounds("contiguous(2, resized(-3, 9, i32))"), [8, -3, 18, 0, 13]);
    assert_eq!(bounds("vector(3, 1, -2, f64)"), [24, -32, 40, -32, 40]);
    assert_eq!(bounds("contiguous(3, resized(0, 8, contiguous(0, f64)))"), [0, 0, 24, 0, 0]);
}

#[test]
fn pairs_have_the_padding_of_c() {
    assert_eq!(bounds("double_int"), [12, 0, 16, 0, 12]);
    assert_eq!(bounds("short_int"), [6, 0, 8, 0, 8]);
    assert_eq!(blocks_in(Layout::of(Primitive::ShortInt), 2), [(0, 2), (4, 6), (12, 4)]);
    for &primitive in Primitive::ALL {
        let (predefined, built) =
            (Layout::of(primitive), commit(&format!("struct([1], [0], [{primitive}])")));
        assert_eq!(*predefined, built);
        assert_eq!(predefined.is_gapless(), built.is_gapless());
        assert_eq!((predefined.blocks(3), predefined.span(3)), (built.blocks(3), built.span(3)));
        assert_eq!(Primitive::from_code(primitive.code()), Some(primitive));
    }
    assert_eq!(Primitive::from_code(Primitive::ALL.len() as u8), None);
}

#[test]
fn a_cyclic_darray_ends_with_a_short_block() {
    let share = commit("darray(2, 1, [11], [cyclic(3)], [2], c, byte)");
    assert_eq!((blocks_in(&share, 1), share.extent()), (vec![(3, 3), (9, 2)], 11));
}

#[test]
fn counts_may_need_all_their_bits() {
    let huge = commit("vector(1099511627776, 2, 3, f64)");
    assert_eq!((huge.size(), huge.max_contig_blocks()), (1 << 44, 1 << 40));
    assert_eq!(huge.span(1 << 20), None);
}

#[test]
fn a_negative_length_is_named() {
    for (text, what) in [
        ("contiguous(-2, f64)", "count"),
        ("vector(1, -2, 1, f64)", "block length"),
        ("indexed([1, -2], [0, 4], f64)", "block length"),
        ("hindexed_block(-2, [], f64)", "block length"),
        ("struct([-2], [0], [f64])", "block length"),
        ("subarray([4], [1], [-2], c, f64)", "start"),
        ("darray(1, 0, [4], [cyclic(-2)], [1], c, f64)", "block length"),
    ] {
        assert!(
            matches!(error(text), Error::Negative { what: named, value: -2, .. } if named == what),
            "{text}"
        );
    }
}

#[test]
fn overflow_is_an_error() {
    for text in [
        "contiguous(MAX, i16)",
        "vector(2, 1, MAX, i16)",
        "hvector(2, 1, MAX, byte)",
        "hvector(2, 1, -MAX, byte)",
        "hvector(MAX, 2, 0, byte)",
        "indexed([1], [MAX], i16)",
        "hindexed([MAX, MAX], [0, 0], byte)",
        "hindexed([1, 1], [-MAX, 8], byte)",
        "struct([1], [MAX], [byte])",
        "subarray([MAX, 2], [1, 1], [0, 0], c, byte)",
        "darray(2, 0, [MAX], [block], [2], c, i16)",
        "resized(1, MAX, byte)",
    ] {
        let text = text.replace("MAX", &i64::MAX.to_string());
        assert!(matches!(error(&text), Error::Overflow { .. }), "{text}");
    }
    let too_many = Datatype::contiguous(usize::MAX, &Datatype::of(Primitive::Byte));
    assert!(too_many.unwrap_err().to_string().contains("the count 18446744073709551615"));
}

#[test]
fn contradictory_arguments_are_explained() {
    for (text, message) in [
        ("indexed([1, 2], [0], f64)", "2 block lengths but 1 displacements"),
        ("struct([1], [0], [])", "1 block lengths but 0 types"),
        ("subarray([4, 4], [2, 3], [0, 2], c, f64)", "indices 2..5 of axis 1, but the array has 4"),
        ("subarray([], [], [], c, f64)", "at least one axis"),
        ("darray(4, 0, [8], [block], [3], c, f64)", "grid [3]"),
        ("darray(2, 2, [8], [block], [2], c, f64)", "the rank is 2"),
        ("darray(2, 0, [8], [block(3)], [2], c, f64)", "do not cover the 8 indices"),
    ] {
        assert!(error(text).to_string().contains(message), "{text}: {}", error(text));
    }
}
