//! Types nested as deeply as is allowed, on a thread with a small stack.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use farside_datatype::{Buffer, Datatype, Error, Layout, Primitive, copy, pack};
use fastrand::Rng;

use crate::{blocks_in, blocks_of, commit, noise, parse, some_range};

const LEVELS: usize = 10_000;

fn on_a_small_stack(test: fn()) {
    std::thread::Builder::new().stack_size(128 << 10).spawn(test).unwrap().join().unwrap();
}

fn bytes(len: usize) -> Datatype {
    Datatype::contiguous(len, &Datatype::of(Primitive::Byte)).unwrap()
}

fn over_the_wire(layout: &Layout) -> Layout {
    let mut wire = Vec::new();
    layout.encode(&mut wire);
    Layout::decode(&wire).unwrap()
}

/// Every use of `layout` finds the bytes at `offsets`, which are not negative.
fn assert_covers(layout: &Layout, offsets: &[isize], rng: &mut Rng) {
    assert!(blocks_in(layout, 1) == blocks_of(offsets));
    assert_eq!(over_the_wire(layout), *layout);
    assert_eq!(layout.bytes_in_blocks_below(1, usize::MAX), offsets.len());
    assert!(layout.to_string().len() < 1000);

    let mut memory = noise(layout.span(1).unwrap().end as usize, rng);
    let stream: Vec<_> = offsets.iter().map(|&offset| memory[offset as usize]).collect();
    let source = Buffer::new(memory.as_mut_ptr(), 1, layout);
    let every_other = commit(&format!("vector({}, 1, 2, byte)", stream.len()));
    for _ in 0..3 {
        let range = some_range(stream.len(), rng);
        assert!(
            blocks_in(&layout.slice(1, range.clone()), 1) == blocks_of(&offsets[range.clone()])
        );
        let (mut packed, mut spread) = (vec![0; range.len()], vec![0; 2 * stream.len()]);
        // SAFETY: `memory` covers the span, and the other two have room for the range.
        unsafe {
            pack(source, range.start, packed.as_mut_ptr(), range.len());
            copy(Buffer::new(spread.as_mut_ptr(), 1, &every_other), source, range.clone());
        }
        assert!(packed == stream[range.clone()]);
        assert!(range.clone().all(|at| spread[2 * at] == stream[at]));
    }
}

#[test]
fn nesting_works_up_to_the_limit_and_no_further() {
    on_a_small_stack(|| {
        let byte = Datatype::of(Primitive::Byte);
        let wrap = |inner: &Datatype| {
            Datatype::structure(&[1, 1], &[0, 2], &[byte.clone(), inner.clone()])
        };
        let deepest =
            (0..Datatype::MAX_NESTING).fold(byte.clone(), |inner, _| wrap(&inner).unwrap());
        let expected: Vec<_> = (0..=Datatype::MAX_NESTING as isize).map(|i| (2 * i, 1)).collect();
        assert!(blocks_in(&deepest.commit(), 1) == expected);
        assert_eq!(wrap(&deepest).unwrap_err(), Error::TooDeep);
        assert_eq!(Datatype::contiguous(1, &deepest).unwrap_err(), Error::TooDeep);
    });
}

#[test]
fn a_struct_may_grow_at_either_end() {
    on_a_small_stack(|| {
        for (seed, percent_at_the_front) in [(0, 0), (1, 100), (2, 50)] {
            let mut rng = Rng::with_seed(seed);
            let (mut grown, mut offsets) = (bytes(1), VecDeque::from([0]));
            for _ in 1..LEVELS {
                let (at, len) = (grown.extent() + rng.isize(0..3), rng.isize(1..5));
                let field = bytes(len as usize);
                grown = if rng.u8(..100) < percent_at_the_front {
                    (at..at + len).rev().for_each(|offset| offsets.push_front(offset));
                    Datatype::structure(&[1, 1], &[at, 0], &[field, grown])
                } else {
                    offsets.extend(at..at + len);
                    Datatype::structure(&[1, 1], &[0, at], &[grown, field])
                }
                .unwrap();
            }
            assert_covers(&grown.commit(), offsets.make_contiguous(), &mut rng);
        }
    });
}

#[test]
fn deep_types_may_be_joined_and_repeated() {
    on_a_small_stack(|| {
        let mut rng = Rng::with_seed(3);
        let mut made = vec![(bytes(1), vec![0]), (bytes(3), vec![0, 1, 2])];
        for _ in 0..600 {
            // The latest type, and mostly small ones around it.
            let mut fields = vec![made.len() - 1];
            for _ in 0..rng.usize(1..4) {
                let among = if rng.u8(..20) == 0 { made.len() } else { 2 };
                let field = rng.usize(..among);
                if made[field].1.len() < 2000 {
                    fields.insert(rng.usize(..=fields.len()), field);
                }
            }
            let (mut starts, mut offsets, mut end) = (Vec::new(), Vec::new(), 0);
            for (datatype, within) in fields.iter().map(|&field| &made[field]) {
                starts.push(end);
                offsets.extend(within.iter().map(|offset| end + offset));
                end += datatype.extent() + rng.isize(0..3);
            }
            let types: Vec<_> = fields.iter().map(|&field| made[field].0.clone()).collect();
            let joined = Datatype::structure(&vec![1; types.len()], &starts, &types).unwrap();
            made.push((joined, offsets));
        }
        for (datatype, offsets) in made.iter().step_by(100) {
            assert_covers(&datatype.commit(), offsets, &mut rng);
        }
    });
}

#[test]
fn a_grown_struct_shares_all_but_a_few_parts_with_the_one_before() {
    let (mut grown, mut steps) = (bytes(1), Vec::new());
    for level in 1..LEVELS {
        let (at, field) = (grown.extent() + 1, bytes(1 + level * level % 7));
        grown = Datatype::structure(&[1, 1], &[0, at], &[grown, field]).unwrap();
        steps.push(grown.clone());
    }
    // The wire form has each node once, so it measures what all the steps hold together.
    let apart = steps.iter().map(|step| Datatype::contiguous(2, step).unwrap());
    let all = Datatype::structure(&[1; LEVELS - 1], &[0; LEVELS - 1], &apart.collect::<Vec<_>>());
    assert!(all.unwrap().commit().encoded_len() < 200 * LEVELS);
}

#[test]
fn the_largest_tree_is_neither_too_deep_nor_expanded() {
    // Between two doublings lie enough lists to make it as deep as a tree can be.
    let build = |last_gap: isize| {
        let mut datatype = bytes(1);
        for level in 0..56 {
            for gap in [1, 2, 1, 3, 1, if level == 0 { last_gap } else { 1 }] {
                let at = [0, datatype.extent() + gap];
                datatype = Datatype::structure(&[1, 1], &at, &[datatype, bytes(1)]).unwrap();
            }
            let (at, half) = ([0, datatype.extent() + 1, datatype.extent() + 4], datatype);
            datatype = match level % 4 {
                0 => Datatype::structure(&[1, 1, 1], &at, &[half.clone(), bytes(2), half]),
                _ => Datatype::hvector(2, 1, at[1], &half),
            }
            .unwrap();
        }
        Datatype::resized(0, 1, &datatype).unwrap().commit()
    };
    let layout = build(1);
    assert!(layout.max_contig_blocks() > 1 << 58);
    assert_eq!(over_the_wire(&layout), build(1));
    assert_ne!(layout, build(2));
    assert_eq!(layout.bytes_in_blocks_below(1, 100), layout.size());
}

#[test]
fn the_text_form_nests_every_constructor() {
    on_a_small_stack(|| {
        let forms = [
            ("contiguous(1, ", ")"),
            ("vector(1, 1, 5, ", ")"),
            ("hvector(1, 1, 5, ", ")"),
            ("indexed([1], [0], ", ")"),
            ("hindexed([0, 1], [7, 0], ", ")"),
            ("indexed_block(1, [0], ", ")"),
            ("hindexed_block(1, [0], ", ")"),
            ("struct([1, 1], [0, 2], [byte, ", "])"),
            ("subarray([1], [1], [0], c, ", ")"),
            ("darray(1, 0, [1], [block], [1], c, ", ")"),
            ("resized(0, 1, ", ")"),
            ("dup(", ")"),
        ];
        let rounds = LEVELS.div_ceil(forms.len());
        let opening: String = forms.iter().map(|form| form.0).collect();
        let closing: String = forms.iter().rev().map(|form| form.1).collect();
        let nested = parse(&(opening.repeat(rounds) + "byte" + &closing.repeat(rounds)));
        let offsets: Vec<_> = (0..=rounds as isize).map(|round| 2 * round).collect();
        assert_covers(&nested.commit(), &offsets, &mut Rng::with_seed(4));
    });
}
