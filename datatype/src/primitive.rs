//! The predefined types that every datatype is built from.

use std::fmt;

/// Size and alignment of C's `long double`.
const LONG_DOUBLE: usize =
    if cfg!(all(target_vendor = "apple", target_arch = "aarch64")) { 8 } else { 16 };

/// The groups by which the MPI standard says what can be reduced with what.
#[derive(Clone, Copy)]
pub(crate) enum Family {
    Byte,
    Logical,
    Integer,
    Real,
    Complex,
    Pair,
}

macro_rules! primitives {
    ($($(#[$doc:meta])* $variant:ident $name:literal $family:ident $size:expr, $align:expr;)*) => {
        /// A predefined type. Complex types are named after one component; pairs are a value and
        /// an index, padded as C pads them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum Primitive {
            $($(#[$doc])* $variant,)*
        }

        impl Primitive {
            /// Every primitive, in the order of their codes.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// Bytes of data in one element, without the padding of a pair.
            #[inline]
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $size,)* }
            }

            /// The alignment that C gives this type.
            #[inline]
            pub const fn align(self) -> usize {
                match self { $(Self::$variant => $align,)* }
            }

            pub(crate) const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            #[inline]
            pub(crate) const fn family(self) -> Family {
                match self { $(Self::$variant => Family::$family,)* }
            }
        }
    };
}

primitives! {
    /// An uninterpreted byte.
    Byte "byte" Byte 1, 1;
    /// C's `char`, which reduces like `I8`.
    Char "char" Integer 1, 1;
    /// A one-byte truth value.
    Bool "bool" Logical 1, 1;
    /// `i8`
    I8 "i8" Integer 1, 1;
    /// `i16`
    I16 "i16" Integer 2, 2;
    /// `i32`
    I32 "i32" Integer 4, 4;
    /// `i64`
    I64 "i64" Integer 8, 8;
    /// `i128`
    I128 "i128" Integer 16, 16;
    /// `u8`
    U8 "u8" Integer 1, 1;
    /// `u16`
    U16 "u16" Integer 2, 2;
    /// `u32`
    U32 "u32" Integer 4, 4;
    /// `u64`
    U64 "u64" Integer 8, 8;
    /// `u128`
    U128 "u128" Integer 16, 16;
    /// IEEE 754 binary16.
    F16 "f16" Real 2, 2;
    /// `f32`
    F32 "f32" Real 4, 4;
    /// `f64`
    F64 "f64" Real 8, 8;
    /// IEEE 754 binary128.
    F128 "f128" Real 16, 16;
    /// C's `long double`: the x87 format on x86-64.
    LongDouble "long_double" Real LONG_DOUBLE, LONG_DOUBLE;
    /// A complex number of two `F16`.
    C16 "c16" Complex 4, 2;
    /// A complex number of two `F32`.
    C32 "c32" Complex 8, 4;
    /// A complex number of two `F64`.
    C64 "c64" Complex 16, 8;
    /// A complex number of two `F128`.
    C128 "c128" Complex 32, 16;
    /// A complex number of two `LongDouble`.
    CLongDouble "c_long_double" Complex 2 * LONG_DOUBLE, LONG_DOUBLE;
    /// An `F32` and an `I32`.
    FloatInt "float_int" Pair 8, 4;
    /// An `F64` and an `I32`.
    DoubleInt "double_int" Pair 12, 8;
    /// An `I64` and an `I32`.
    LongInt "long_int" Pair 12, 8;
    /// Two `I32`.
    TwoInt "two_int" Pair 8, 4;
    /// An `I16` and an `I32`, with a gap of two bytes between them.
    ShortInt "short_int" Pair 6, 4;
    /// A `LongDouble` and an `I32`.
    LongDoubleInt "long_double_int" Pair LONG_DOUBLE + 4, LONG_DOUBLE;
    /// Two `F32`.
    TwoF32 "two_f32" Pair 8, 4;
    /// Two `F64`.
    TwoF64 "two_f64" Pair 16, 8;
}

impl Primitive {
    /// Bytes from one element of an array to the next, padding included.
    #[inline]
    pub const fn extent(self) -> usize {
        self.size().next_multiple_of(self.align())
    }

    /// The number that stands for this primitive on the wire.
    #[inline]
    #[doc(hidden)]
    pub const fn code(self) -> u8 {
        self as u8
    }

    /// The inverse of [`code`](Self::code).
    #[inline]
    #[doc(hidden)]
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).copied()
    }

    /// Whether MPI allows compare-and-swap on it: integers, `Bool`, `Byte` and `Char`.
    #[inline]
    pub const fn can_compare_and_swap(self) -> bool {
        matches!(self.family(), Family::Byte | Family::Logical | Family::Integer)
    }
}

impl fmt::Display for Primitive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A Rust number with the same bytes as a [`Primitive`]: an integer, a float, or a `Complex` of
/// `num-complex`. The trait is sealed.
pub trait Element: bytemuck::Pod + sealed::Sealed {
    /// The primitive that describes one value.
    const PRIMITIVE: Primitive;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $primitive:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const PRIMITIVE: Primitive = Primitive::$primitive;
        }
        const _: () = assert!(size_of::<$rust>() == Primitive::$primitive.extent());
    )*};
}

elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, i128 => I128, isize => I64);
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, u128 => U128, usize => U64);
elements!(f32 => F32, f64 => F64);
#[cfg(feature = "num-complex")]
elements!(num_complex::Complex32 => C32, num_complex::Complex64 => C64);
