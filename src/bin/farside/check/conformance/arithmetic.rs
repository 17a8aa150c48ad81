//! The oracle for accumulates: every predefined operation on every primitive, element by element.
//!
//! Floating-point values are small whole numbers, so every format holds every result exactly, and
//! one encoder serves all formats.

use farside::{Op, Primitive};
use fastrand::Rng;

use super::memory::noise;

/// Reals stay within this, so that even in binary16 a product with a new operand is exact.
const LARGEST_REAL: f64 = 500.0;

/// A number within a primitive.
#[derive(Clone, Copy, PartialEq)]
pub enum Field {
    Truth,
    Signed(usize),
    Unsigned(usize),
    /// Bytes, bits of exponent, and bits below the exponent.
    Real(usize, u32, u32),
}

const HALF: Field = Field::Real(2, 5, 10);
const SINGLE: Field = Field::Real(4, 8, 23);
const DOUBLE: Field = Field::Real(8, 11, 52);
const QUAD: Field = Field::Real(16, 15, 112);
/// The one format that stores the leading 1 of its significand.
const X87: Field = Field::Real(16, 15, 64);
const LONG_DOUBLE: Field = if cfg!(target_arch = "x86_64") { X87 } else { QUAD };

pub fn fields(primitive: Primitive) -> &'static [Field] {
    use Field::*;
    use Primitive::*;
    match primitive {
        Bool => &[Truth],
        Char | I8 => &[Signed(1)],
        I16 => &[Signed(2)],
        I32 => &[Signed(4)],
        I64 => &[Signed(8)],
        I128 => &[Signed(16)],
        Byte | U8 => &[Unsigned(1)],
        U16 => &[Unsigned(2)],
        U32 => &[Unsigned(4)],
        U64 => &[Unsigned(8)],
        U128 => &[Unsigned(16)],
        F16 => &[HALF],
        F32 => &[SINGLE],
        F64 => &[DOUBLE],
        F128 => &[QUAD],
        LongDouble => &[LONG_DOUBLE],
        C16 => &[HALF, HALF],
        C32 | TwoF32 => &[SINGLE, SINGLE],
        C64 | TwoF64 => &[DOUBLE, DOUBLE],
        C128 => &[QUAD, QUAD],
        CLongDouble => &[LONG_DOUBLE, LONG_DOUBLE],
        FloatInt => &[SINGLE, Signed(4)],
        DoubleInt => &[DOUBLE, Signed(4)],
        LongInt => &[Signed(8), Signed(4)],
        TwoInt => &[Signed(4), Signed(4)],
        ShortInt => &[Signed(2), Signed(4)],
        LongDoubleInt => &[LONG_DOUBLE, Signed(4)],
        _ => panic!("the oracle does not know {primitive}"),
    }
}

impl Field {
    pub fn size(self) -> usize {
        match self {
            Self::Truth => 1,
            Self::Signed(size) | Self::Unsigned(size) | Self::Real(size, ..) => size,
        }
    }

    /// The field at the start of `bytes`, with its sign extended.
    fn load(self, bytes: &[u8]) -> u128 {
        let size = self.size();
        let negative = matches!(self, Self::Signed(_)) && bytes[size - 1] >= 0x80;
        let mut wide = [if negative { 0xFF } else { 0 }; 16];
        wide[..size].copy_from_slice(&bytes[..size]);
        u128::from_le_bytes(wide)
    }

    fn store(self, bits: u128, stream: &mut Vec<u8>) {
        stream.extend_from_slice(&bits.to_le_bytes()[..self.size()]);
    }

    fn encode(self, whole: f64) -> u128 {
        let Self::Real(_, exponent, fraction) = self else {
            return whole as i128 as u128;
        };
        let sign = u128::from(whole.is_sign_negative()) << (exponent + fraction);
        let magnitude = whole.abs() as u128;
        let Some(power) = magnitude.checked_ilog2() else {
            return sign;
        };
        let biased = u128::from((1 << (exponent - 1)) - 1 + power);
        let leading_bit = fraction - u32::from(self == X87);
        sign | biased << fraction | (magnitude << (leading_bit - power)) & ((1 << fraction) - 1)
    }

    fn decode(self, bits: u128) -> f64 {
        let Self::Real(_, exponent, fraction) = self else {
            return bits as i128 as f64;
        };
        let biased = (bits >> fraction) as u32 & ((1 << exponent) - 1);
        let leading_bit = fraction - u32::from(self == X87);
        let significand = bits & ((1 << fraction) - 1) | 1 << leading_bit;
        let power = biased.checked_sub((1 << (exponent - 1)) - 1);
        let magnitude = power.map_or(0, |power| significand >> (leading_bit - power)) as f64;
        if bits >> (exponent + fraction) == 1 { -magnitude } else { magnitude }
    }
}

/// A packed stream of `elements` random values.
pub fn values(rng: &mut Rng, primitive: Primitive, elements: usize) -> Vec<u8> {
    let fields = fields(primitive);
    if let [Field::Signed(size) | Field::Unsigned(size)] = *fields {
        // The logical operations need some zeros.
        let mut stream = noise(rng, elements * size);
        for _ in 0..rng.usize(..=elements.min(64)) {
            stream[size * rng.usize(..elements)..][..size].fill(0);
        }
        return stream;
    }
    let mut stream = Vec::new();
    for &field in fields.iter().cycle().take(elements * fields.len()) {
        // No operand is zero, so min and max never have to choose between the two zeros.
        let whole = match field {
            Field::Truth => f64::from(rng.u8(..2)),
            _ => [-4.0, -3.0, -1.0, 1.0, 2.0, 3.0][rng.usize(..6)],
        };
        field.store(field.encode(whole), &mut stream);
    }
    stream
}

/// The stream that `op` makes of two streams, or `None` if a real would grow too large to be exact.
pub fn combine(op: Op, primitive: Primitive, old: &[u8], operand: &[u8]) -> Option<Vec<u8>> {
    match op {
        Op::Replace => return Some(operand.to_vec()),
        Op::NoOp => return Some(old.to_vec()),
        _ => {}
    }
    let fields = fields(primitive);
    let (first, last) = (fields[0], fields[fields.len() - 1]);
    let size = fields.iter().map(|field| field.size()).sum();
    let decode = |element: &[u8]| {
        let second = last.load(&element[size - last.size()..]);
        [first.decode(first.load(element)), last.decode(second)]
    };
    let mut stream = Vec::with_capacity(old.len());
    for (a, b) in old.chunks(size).zip(operand.chunks(size)) {
        if fields.len() == 1 && !matches!(first, Field::Real(..)) {
            let signed = matches!(first, Field::Signed(_));
            first.store(integers(op, signed, first.load(a), first.load(b)), &mut stream);
            continue;
        }
        for (field, whole) in fields.iter().zip(reals(op, fields.len(), decode(a), decode(b))) {
            if whole.abs() > LARGEST_REAL {
                return None;
            }
            field.store(field.encode(whole), &mut stream);
        }
    }
    Some(stream)
}

fn integers(op: Op, signed: bool, a: u128, b: u128) -> u128 {
    let less = if signed { (a as i128) < b as i128 } else { a < b };
    match op {
        Op::Sum => a.wrapping_add(b),
        Op::Prod => a.wrapping_mul(b),
        Op::Min | Op::Max if less == (op == Op::Min) => a,
        Op::Min | Op::Max => b,
        Op::LogicalAnd => u128::from(a != 0 && b != 0),
        Op::LogicalOr => u128::from(a != 0 || b != 0),
        Op::LogicalXor => u128::from((a != 0) != (b != 0)),
        Op::BitAnd => a & b,
        Op::BitOr => a | b,
        Op::BitXor => a ^ b,
        _ => panic!("{op} does not apply to integers"),
    }
}

/// Combines reals (one field), complex numbers, or values with their indices (two fields).
fn reals(op: Op, fields: usize, a: [f64; 2], b: [f64; 2]) -> [f64; 2] {
    match op {
        Op::Sum => [a[0] + b[0], a[1] + b[1]],
        Op::Prod if fields == 1 => [a[0] * b[0], 0.0],
        Op::Prod => [a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]],
        Op::MinLoc | Op::MaxLoc if a[0] == b[0] => [a[0], a[1].min(b[1])],
        Op::Min | Op::MinLoc if a[0] < b[0] => a,
        Op::Max | Op::MaxLoc if a[0] > b[0] => a,
        Op::Min | Op::MinLoc | Op::Max | Op::MaxLoc => b,
        _ => panic!("{op} does not apply to reals"),
    }
}

#[test]
fn the_encoder_agrees_with_the_hardware() {
    for whole in (-500..=500).map(f64::from).chain([-0.0]) {
        assert_eq!(DOUBLE.encode(whole), whole.to_bits().into());
        assert_eq!(SINGLE.encode(whole), (whole as f32).to_bits().into());
        for field in [HALF, SINGLE, DOUBLE, QUAD, X87] {
            assert_eq!(field.decode(field.encode(whole)).to_bits(), whole.to_bits());
        }
    }
    assert_eq!(X87.encode(-3.0), 0xC000_C000_0000_0000_0000);
    assert_eq!(HALF.encode(-3.0), 0xC200);
}
