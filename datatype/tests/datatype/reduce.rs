#![allow(unsafe_code)]

use farside_datatype::{
    Buffer, Op, Primitive as P, pack, reduce, reduce_block, reduce_packed, unpack,
};
use fastrand::Rng;

use crate::{buffer, commit, for_each_seed, noise, some_range};

/// An element as small whole numbers, which every format holds exactly: a value, and an imaginary
/// part or an index.
type Value = (i32, i32);

fn parts(primitive: P) -> (P, Option<P>) {
    match primitive {
        P::C16 => (P::F16, Some(P::F16)),
        P::C32 | P::TwoF32 => (P::F32, Some(P::F32)),
        P::C64 | P::TwoF64 => (P::F64, Some(P::F64)),
        P::C128 => (P::F128, Some(P::F128)),
        P::CLongDouble => (P::LongDouble, Some(P::LongDouble)),
        P::FloatInt => (P::F32, Some(P::I32)),
        P::DoubleInt => (P::F64, Some(P::I32)),
        P::LongInt => (P::I64, Some(P::I32)),
        P::TwoInt => (P::I32, Some(P::I32)),
        P::ShortInt => (P::I16, Some(P::I32)),
        P::LongDoubleInt => (P::LongDouble, Some(P::I32)),
        scalar => (scalar, None),
    }
}

fn scalar_bytes(primitive: P, value: i32) -> Vec<u8> {
    let (exponent_bits, fraction_bits, hidden_bit) = match primitive {
        P::F16 => (5, 10, true),
        P::F32 => (8, 23, true),
        P::LongDouble if cfg!(target_arch = "x86_64") => (15, 64, false),
        P::F64 | P::LongDouble if primitive.size() == 8 => (11, 52, true),
        P::F128 | P::LongDouble => (15, 112, true),
        _ => return i128::from(value).to_le_bytes()[..primitive.size()].to_vec(),
    };
    let magnitude = u128::from(value.unsigned_abs());
    let bits = magnitude.checked_ilog2().map_or(0, |top| {
        let fraction =
            (magnitude << (fraction_bits - top - u32::from(!hidden_bit))) % (1 << fraction_bits);
        let exponent = u128::from(top) + (1 << (exponent_bits - 1)) - 1;
        (u128::from(value < 0) << exponent_bits | exponent) << fraction_bits | fraction
    });
    bits.to_le_bytes()[..primitive.size()].to_vec()
}

fn packed(primitive: P, values: &[Value]) -> Vec<u8> {
    let (first, second) = parts(primitive);
    let bytes = |&(a, b): &Value| {
        [scalar_bytes(first, a), second.map_or(vec![], |second| scalar_bytes(second, b))]
    };
    values.iter().flat_map(bytes).flatten().collect()
}

fn combine(op: Op, primitive: P, old: Value, new: Value) -> Value {
    let unsigned = matches!(primitive, P::U8 | P::U16 | P::U32 | P::U64 | P::U128);
    let rank = |value: &Value| (unsigned && value.0 < 0, value.0);
    let ((a, i), (b, j)) = (old, new);
    match op {
        Op::Sum => (a + b, i + j),
        Op::Prod => (a * b - i * j, a * j + i * b),
        Op::Min => std::cmp::min_by_key(old, new, rank),
        Op::Max => std::cmp::max_by_key(old, new, rank),
        Op::LogicalAnd => (i32::from(a != 0 && b != 0), 0),
        Op::LogicalOr => (i32::from(a != 0 || b != 0), 0),
        Op::LogicalXor => (i32::from((a != 0) != (b != 0)), 0),
        Op::BitAnd => (a & b, 0),
        Op::BitOr => (a | b, 0),
        Op::BitXor => (a ^ b, 0),
        Op::MinLoc => old.min(new),
        Op::MaxLoc => std::cmp::min_by_key(old, new, |&(value, index)| (-value, index)),
        Op::Replace => new,
        Op::NoOp => old,
        _ => panic!("{op} has no oracle"),
    }
}

/// Packed elements in memory, packed incoming ones, and what they combine to.
fn case(op: Op, primitive: P, count: usize, rng: &mut Rng) -> [Vec<u8>; 3] {
    // Zero is left out where a product could give it a sign.
    let logical = Op::LogicalAnd.fits(primitive);
    let mut number =
        || std::iter::repeat_with(|| rng.i32(-4..=13)).find(|&n| n != 0 || logical).unwrap();
    let mut value = || (number(), parts(primitive).1.map_or(0, |_| number()));
    let (old, new): (Vec<_>, Vec<_>) = (0..count).map(|_| (value(), value())).unzip();
    let result: Vec<_> =
        old.iter().zip(&new).map(|(&old, &new)| combine(op, primitive, old, new)).collect();
    [old, new, result].map(|values| packed(primitive, &values))
}

fn fitting_pairs() -> Vec<(Op, P)> {
    let all = Op::ALL.iter().flat_map(|&op| P::ALL.iter().map(move |&primitive| (op, primitive)));
    all.filter(|&(op, primitive)| op.fits(primitive)).collect()
}

#[test]
fn every_operation_is_right_for_every_primitive_that_it_fits() {
    let rng = &mut Rng::with_seed(3);
    for (op, primitive) in fitting_pairs() {
        for count in [0, 1, 2, 7, 37, 300] {
            let [old, new, result] = case(op, primitive, count, rng);
            let fenced = |bytes: &[u8]| [&[0xa5], bytes, &[0x5a; 64]].concat();
            let mut memory = fenced(&old);
            // SAFETY: both hold `new.len()` bytes.
            unsafe {
                reduce_block(op, primitive, memory[1..].as_mut_ptr(), new.as_ptr(), new.len())
            };
            assert_eq!(memory, fenced(&result), "{op} of {count} {primitive}");
        }
    }
}

#[test]
fn random_pairs_reduce_exactly_their_elements() {
    let mut pairs = fitting_pairs();
    pairs.extend([(Op::Sum, P::F64), (Op::MinLoc, P::ShortInt)].repeat(50));
    for_each_seed(700, |generator, rng| {
        let (op, primitive) = *rng.choice(&pairs).unwrap();
        let (to, from) = generator.primitive(primitive).disjoint(true).pair();
        let from = if rng.u8(..5) == 0 { to.clone() } else { from };
        let [old, new, result] = case(op, primitive, to.elements.len(), rng);
        let elements = some_range(to.elements.len(), rng);
        let range = elements.start * primitive.size()..elements.end * primitive.size();

        let (mut expected, mut source, indices) =
            (noise(to.room(), rng), noise(from.room(), rng), to.indices());
        indices.iter().zip(&old).for_each(|(&index, &byte)| expected[index] = byte);
        from.indices().iter().zip(&new).for_each(|(&index, &byte)| source[index] = byte);
        let (mut direct, mut staged) = (expected.clone(), expected.clone());
        range.clone().for_each(|i| expected[indices[i]] = result[i]);
        // SAFETY: each memory has the room that its sample needs, and `new` is the whole stream.
        unsafe {
            reduce(
                op,
                primitive,
                buffer(&to, &mut direct),
                buffer(&from, &mut source),
                range.clone(),
            );
            let incoming = new[range.clone()].as_ptr();
            reduce_packed(
                op,
                primitive,
                buffer(&to, &mut staged),
                range.start,
                incoming,
                range.len(),
            );
        }
        assert!(direct == expected, "{op} {range:?} of {to:?} from {from:?}");
        assert!(staged == expected, "{op} {range:?} of {to:?} from packed data");
    });
}

#[test]
fn an_element_may_straddle_blocks_of_bytes() {
    let layout = commit("vector(4, 3, 4, byte)");
    let mut memory = [0xff, 0xff, 0xff, 9, 0, 1, 0, 9, 0, 0, 2, 9, 0, 0, 0];
    // SAFETY: the layout spans the 15 bytes of `memory`, and holds the 12 that come in.
    unsafe {
        let dst = Buffer::new(memory.as_mut_ptr(), 1, &layout);
        reduce_packed(Op::Sum, P::U32, dst, 0, [1_u32; 3].as_ptr().cast(), 12);
    }
    assert_eq!(memory, [0, 0, 0, 9, 1, 2, 0, 9, 0, 0, 3, 9, 0, 0, 0]);
}

#[test]
fn irregular_pairs_never_split_an_element_between_batches() {
    let rng = &mut Rng::with_seed(4);
    for primitive in [P::DoubleInt, P::LongDoubleInt, P::ShortInt, P::TwoF64] {
        let lens: Vec<_> = (0..1000).map(|_| rng.usize(1..4)).collect();
        let [old, mut new, result] = case(Op::MaxLoc, primitive, lens.iter().sum(), rng);
        let [to, from] = [5, 4].map(|stride| {
            commit(&format!(
                "indexed({lens:?}, {:?}, {primitive})",
                (0..1000).map(|i| i * stride).collect::<Vec<_>>()
            ))
        });
        let (mut target, mut source, len) = (vec![0; 5000 * 32], vec![0; 5000 * 32], old.len());
        let (dst, src) =
            (Buffer::new(target.as_mut_ptr(), 1, &to), Buffer::new(source.as_mut_ptr(), 1, &from));
        // SAFETY: both layouts lie within 5,000 elements of at most 32 bytes, and hold `len` bytes.
        unsafe {
            unpack(dst, 0, old.as_ptr(), len);
            unpack(src, 0, new.as_ptr(), len);
            reduce(Op::MaxLoc, primitive, dst, src, 0..len);
            pack(dst, 0, new.as_mut_ptr(), len);
        }
        assert!(new == result, "{primitive}");
    }
}

#[test]
fn operations_fit_the_types_that_the_standard_lists() {
    let count = |op: Op| P::ALL.iter().filter(|&&primitive| op.fits(primitive)).count();
    assert_eq!(
        Op::ALL.iter().map(|&op| count(op)).collect::<Vec<_>>(),
        [21, 21, 16, 16, 12, 12, 12, 12, 12, 12, 8, 8, 31, 31]
    );
    assert!(Op::BitOr.fits(P::Byte) && !Op::Sum.fits(P::Byte) && !Op::BitOr.fits(P::Bool));
    assert!(Op::ALL.iter().all(|&op| Op::from_code(op.code()) == Some(op)));
    assert_eq!(P::ALL.iter().filter(|primitive| primitive.can_compare_and_swap()).count(), 13);
}
