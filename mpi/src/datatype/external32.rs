//! MPI's portable representation: big-endian numbers of fixed sizes, with no padding.
//!
//! A `long` has 4 bytes there and a `wchar_t` 2, and they lose their high bytes. A `long double`
//! is IEEE binary128.

use farside::Primitive;
use rustc_apfloat::ieee::{Quad, X87DoubleExtended as X87};
use rustc_apfloat::{Float, FloatConvert};

use super::Definition;
use super::predefined::Named;
use crate::abi::*;

/// The rest of an x87 number's 16 bytes is padding.
const X87_BITS: u128 = (1 << 80) - 1;

/// The size of one element in external32.
pub fn size(named: &Named) -> usize {
    match named.handle {
        LONG | UNSIGNED_LONG => 4,
        WCHAR => 2,
        _ => named.primitive.size(),
    }
}

/// How each number of an element is converted. A complex element has two.
struct Format {
    numbers: usize,
    native: usize,
    external: usize,
    signed: bool,
    x87: bool,
}

impl Format {
    fn of(named: &Named) -> Self {
        use Primitive::*;
        let numbers =
            if matches!(named.primitive, C16 | C32 | C64 | C128 | CLongDouble) { 2 } else { 1 };
        Self {
            numbers,
            native: named.primitive.size() / numbers,
            external: size(named) / numbers,
            signed: named.handle == LONG,
            x87: cfg!(target_arch = "x86_64")
                && matches!(named.primitive, LongDouble | CLongDouble),
        }
    }

    fn encode(&self, native: &[u8], external: &mut [u8]) {
        let mut bytes = [0; 16];
        bytes[..self.native].copy_from_slice(native);
        let bits = u128::from_le_bytes(bytes);
        let bits = if self.x87 { recode::<X87, Quad>(bits & X87_BITS) } else { bits };
        external.copy_from_slice(&bits.to_be_bytes()[16 - self.external..]);
    }

    fn decode(&self, external: &[u8], native: &mut [u8]) {
        let mut bytes = [if self.signed && external[0] >= 0x80 { 0xff } else { 0 }; 16];
        bytes[16 - self.external..].copy_from_slice(external);
        let bits = u128::from_be_bytes(bytes);
        let bits = if self.x87 { recode::<Quad, X87>(bits) } else { bits };
        native.copy_from_slice(&bits.to_le_bytes()[..self.native]);
    }
}

const _: () = assert!(cfg!(target_endian = "little"), "native numbers are read as little-endian");

/// The nearest number of another floating-point format.
fn recode<From: FloatConvert<To>, To: Float>(bits: u128) -> u128 {
    From::from_bits(bits).convert(&mut false).value.to_bits()
}

/// Calls `convert` with the format of each number in `count` copies, and its offsets in the packed
/// stream and in external32.
fn for_each_number(
    definition: &Definition,
    count: usize,
    mut convert: impl FnMut(&Format, usize, usize),
) {
    let (mut native, mut external) = (0, 0);
    definition.for_each_run(count, &mut |named, elements| {
        let format = Format::of(named);
        for _ in 0..elements * format.numbers {
            convert(&format, native, external);
            native += format.native;
            external += format.external;
        }
    });
}

pub fn encode(definition: &Definition, count: usize, packed: &[u8], external: &mut [u8]) {
    for_each_number(definition, count, |format, from, to| {
        format.encode(&packed[from..][..format.native], &mut external[to..][..format.external]);
    });
}

pub fn decode(definition: &Definition, count: usize, external: &[u8], packed: &mut [u8]) {
    for_each_number(definition, count, |format, to, from| {
        format.decode(&external[from..][..format.external], &mut packed[to..][..format.native]);
    });
}
