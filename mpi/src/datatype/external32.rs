//! MPI's portable representation: big-endian numbers of fixed sizes, with no padding.
//!
//! A `long` has 4 bytes there and a `wchar_t` 2. A `long double` is IEEE binary128. A number
//! may be rounded on its way, but one beyond the range of the other side is an error.

use farside::Primitive;
use rustc_apfloat::ieee::{Quad, X87DoubleExtended as X87};
use rustc_apfloat::{Float, FloatConvert};

use super::Definition;
use super::predefined::Named;
use crate::abi::*;
use crate::error::{Result, ensure};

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
    name: &'static str,
    numbers: usize,
    native: usize,
    external: usize,
    signed: bool,
    x87: bool,
    boolean: bool,
}

impl Format {
    fn of(named: &Named) -> Self {
        use Primitive::*;
        let numbers =
            if matches!(named.primitive, C16 | C32 | C64 | C128 | CLongDouble) { 2 } else { 1 };
        Self {
            name: named.name,
            numbers,
            native: named.primitive.size() / numbers,
            external: size(named) / numbers,
            signed: named.handle == LONG,
            boolean: named.primitive == Bool,
            x87: cfg!(target_arch = "x86_64")
                && matches!(named.primitive, LongDouble | CLongDouble),
        }
    }

    fn is_only_reversed(&self) -> bool {
        self.native == self.external && !self.x87 && !self.boolean
    }

    /// The number in the low `len` bytes of `bits`, with its sign extended if it has one.
    fn widen(&self, bits: u128, len: usize) -> u128 {
        let unused = 8 * (16 - len);
        let high = bits << unused;
        if self.signed { (high.cast_signed() >> unused).cast_unsigned() } else { high >> unused }
    }

    /// The number, in the low bytes.
    fn encode(&self, native: &[u8]) -> Result<u128> {
        let mut bytes = [0; 16];
        bytes[..self.native].copy_from_slice(native);
        let bits = self.widen(u128::from_le_bytes(bytes), self.native);
        ensure!(
            self.widen(bits, self.external) == bits,
            ERR_CONVERSION,
            "the {} {} does not fit in the {} bytes that it has in external32; use a type of \
             fixed width, such as MPI_INT64_T",
            self.name,
            bits.cast_signed(),
            self.external
        );
        Ok(if self.x87 { recode::<X87, Quad>(bits & X87_BITS).to_bits() } else { bits })
    }

    fn decode(&self, external: &[u8], native: &mut [u8]) -> Result {
        let mut bytes = [0; 16];
        bytes[16 - self.external..].copy_from_slice(external);
        let mut bits = self.widen(u128::from_be_bytes(bytes), self.external);
        if self.x87 {
            let nearest = recode::<Quad, X87>(bits);
            ensure!(
                nearest.is_finite() || !Quad::from_bits(bits).is_finite(),
                ERR_CONVERSION,
                "{} in external32 is beyond the range of {}",
                Quad::from_bits(bits),
                self.name
            );
            bits = nearest.to_bits();
        } else if self.boolean {
            // Anything but 0 is true there, and only 1 is in C.
            bits = bits.min(1);
        }
        native.copy_from_slice(&bits.to_le_bytes()[..self.native]);
        Ok(())
    }
}

const _: () = assert!(cfg!(target_endian = "little"), "native numbers are read as little-endian");

/// The nearest number of another floating-point format.
fn recode<From: FloatConvert<To>, To: Float>(bits: u128) -> To {
    From::from_bits(bits).convert(&mut false).value
}

/// Reverses the bytes of each number of `len` bytes.
fn reverse_each(numbers: &mut [u8], len: usize) {
    fn of<const LEN: usize>(numbers: &mut [u8]) {
        numbers.as_chunks_mut::<LEN>().0.iter_mut().for_each(|number| number.reverse());
    }
    match len {
        1 => {}
        4 => of::<4>(numbers),
        8 => of::<8>(numbers),
        _ => numbers.chunks_mut(len).for_each(<[u8]>::reverse),
    }
}

/// Calls `convert` for each run of like numbers in `count` copies, with their format, their offsets in the
/// packed stream and in external32, and how many they are. It stops at the first element that
/// `limit` bytes of external32 do not hold, and returns the bytes of the packed stream until there.
fn for_each_run(
    definition: &Definition,
    count: usize,
    limit: usize,
    mut convert: impl FnMut(&Format, usize, usize, usize) -> Result,
) -> Result<usize> {
    let (mut native, mut external) = (0, 0);
    for (named, elements) in definition.runs(count) {
        let (format, held) = (Format::of(named), elements.min((limit - external) / size(named)));
        let numbers = held * format.numbers;
        convert(&format, native, external, numbers)?;
        native += numbers * format.native;
        external += numbers * format.external;
        if held < elements {
            break;
        }
    }
    Ok(native)
}

/// Turns the start of a packed `stream` into external32, in place: no number is longer there.
pub fn encode(definition: &Definition, count: usize, stream: &mut [u8]) -> Result {
    let convert = |format: &Format, from: usize, to: usize, numbers: usize| {
        let &Format { native, external, .. } = format;
        if format.is_only_reversed() {
            stream.copy_within(from..from + numbers * native, to);
            reverse_each(&mut stream[to..][..numbers * native], native);
            return Ok(());
        }
        (0..numbers).try_for_each(|index| {
            let bytes = format.encode(&stream[from + index * native..][..native])?.to_be_bytes();
            stream[to + index * external..][..external].copy_from_slice(&bytes[16 - external..]);
            Ok(())
        })
    };
    for_each_run(definition, count, usize::MAX, convert).map(drop)
}

/// Converts the whole elements that `external` has. Returns their bytes in the `packed` stream.
pub fn decode(
    definition: &Definition,
    count: usize,
    external: &[u8],
    packed: &mut [u8],
) -> Result<usize> {
    for_each_run(definition, count, external.len(), |format, to, from, numbers| {
        let from = &external[from..][..numbers * format.external];
        let to = &mut packed[to..][..numbers * format.native];
        if format.is_only_reversed() {
            to.copy_from_slice(from);
            reverse_each(to, format.native);
            return Ok(());
        }
        let mut pairs = from.chunks(format.external).zip(to.chunks_mut(format.native));
        pairs.try_for_each(|(external, native)| format.decode(external, native))
    })
}
