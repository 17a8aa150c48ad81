use farside_datatype::{Datatype, Error, Spelling};

use crate::{blocks_in, commit, for_each_seed, parse};

#[test]
fn the_text_form_builds_the_same_type_as_the_calls() {
    for_each_seed(300, |mut generator, _| {
        let sample = generator.sample();
        let parsed = parse(&sample.text);
        assert_eq!(parsed.commit(), sample.layout, "{sample:?}");
        assert_eq!(parsed.lower_bound(), sample.datatype.lower_bound(), "{sample:?}");
    });
}

#[test]
fn every_word_may_be_spelled_as_in_mpi() {
    for (theirs, ours) in [
        ("MPI_DOUBLE", "f64"),
        ("mpi_double_precision", "f64"),
        ("int", "i32"),
        ("MPI_LONG_LONG", "i64"),
        ("MPI_2INT", "two_int"),
        ("MPI_COMPLEX16", "c64"),
        ("MPI_Type_vector(4, 1, 2, MPI_FLOAT)", "vector(4, 1, 2, f32)"),
        (
            "MPI_Type_create_darray(2, 1, [8], [MPI_DISTRIBUTE_CYCLIC], [2], MPI_ORDER_FORTRAN, MPI_BYTE)",
            "darray(2, 1, [8], [cyclic], [2], fortran, byte)",
        ),
    ] {
        assert_eq!(commit(theirs), commit(ours), "{theirs}");
    }
    assert!("MPI_".parse::<Datatype>().is_err() && "MPI_F64".parse::<Datatype>().is_err());
}

#[test]
fn a_spelled_layout_has_the_same_blocks_or_at_least_the_same_density() {
    let mut exact = [0, 0];
    for_each_seed(500, |mut generator, _| {
        let sample = generator.sample();
        let Spelling { text, is_exact } = Spelling::new(&sample.layout, sample.count);
        let (spelled, blocks) = (commit(&text), blocks_in(&sample.layout, sample.count));
        assert_eq!(spelled.size(), sample.count * sample.layout.size(), "{text}: {sample:?}");
        assert_eq!(spelled.blocks(1), blocks.len(), "{text}: {sample:?}");
        let from_first = blocks.iter().map(|&(offset, len)| (offset - blocks[0].0, len));
        assert!(!is_exact || from_first.eq(blocks_in(&spelled, 1)), "{text}: {sample:?}");
        assert!(text.len() < 1000, "{text}");
        exact[usize::from(is_exact)] += 1;
    });
    assert!(exact[0] > 0 && exact[1] > exact[0], "{exact:?}");
}

#[test]
fn a_mistake_is_placed_and_explained() {
    for (text, message) in [
        ("", "at column 1: expected a primitive such as"),
        (
            "vector(4,1,f64)",
            "column 12: expected a 64-bit integer, but found `f64`; the form is vector(count, block length, stride, type)",
        ),
        ("contiguous(4, f64", "column 18: expected `)`, but the text ends"),
        ("indexed([1 2], [0], f64)", "column 12: expected `,` or `]`, but found `2`"),
        ("subarray([1], [1], [0], rows, f64)", "expected `c` or `fortran`, but found `rows`"),
        ("f64 →", "column 5: expected nothing more, but found `→`"),
    ] {
        let error = text.parse::<Datatype>().unwrap_err().to_string();
        assert!(error.contains(message), "{text}: {error}");
    }
    let endless = "dup(".repeat(2 * Datatype::MAX_NESTING);
    assert_eq!(endless.parse::<Datatype>().unwrap_err(), Error::TooDeep);
}

#[test]
fn extreme_numbers_give_an_error_or_a_type_that_fits() {
    let extremes =
        [0, 1, -1, 1 << 31, 1 << 61, 1 << 62, -(1 << 62), i64::MAX, i64::MAX - 7, i64::MIN];
    for_each_seed(300, |generator, rng| {
        let text = generator.max_len(64).sample().text;
        for _ in 0..20 {
            let words =
                text.as_bytes().chunk_by(|a, b| !b"()[], ".contains(a) && !b"()[], ".contains(b));
            let mangled: String = words
                .map(|word| match str::from_utf8(word).unwrap() {
                    word if word.parse::<i64>().is_err() || rng.u8(..6) > 0 => word.to_string(),
                    _ => rng.choice(extremes).unwrap().to_string(),
                })
                .collect();
            if let Ok(datatype) = mangled.parse::<Datatype>() {
                let span = datatype.commit().span(1).unwrap_or_else(|| panic!("{mangled}"));
                assert_eq!(span.len() as isize, datatype.true_extent(), "{mangled}");
            }
        }
    });
}
