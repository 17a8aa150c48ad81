//! Arithmetic on every primitive, including those that Rust has no type for.
//!
//! Each type here has the size of a packed element, and any bit pattern is a value of it.
#![allow(unsafe_code)]

use rustc_apfloat::{Float, ieee};

/// What sums and products need.
pub(super) trait Number: Copy {
    /// Whether vector instructions can do its arithmetic.
    const NATIVE: bool;
    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
}

/// What minima and maxima need. A NaN compares as in IEEE 754.
pub(super) trait Ordered: Number + PartialOrd {}

impl<T: Number + PartialOrd> Ordered for T {}

/// A component of a complex number.
pub(super) trait Real: Number {
    fn sub(self, other: Self) -> Self;
}

macro_rules! integers {
    ($($rust:ty),*) => {$(
        impl Number for $rust {
            const NATIVE: bool = size_of::<$rust>() <= 8;
            #[inline(always)]
            fn add(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn mul(self, other: Self) -> Self { self.wrapping_mul(other) }
        }
    )*};
}

integers!(i8, i16, i32, i64, i128, u8, u16, u32, u64, u128);

/// Implements [`Real`], given how to apply each of the three operators.
macro_rules! real {
    ($type:ty, native: $native:literal, |$a:ident, $b:ident| $add:expr, $sub:expr, $mul:expr) => {
        impl Number for $type {
            const NATIVE: bool = $native;
            #[inline]
            fn add(self, $b: Self) -> Self {
                let $a = self;
                $add
            }
            #[inline]
            fn mul(self, $b: Self) -> Self {
                let $a = self;
                $mul
            }
        }
        impl Real for $type {
            #[inline]
            fn sub(self, $b: Self) -> Self {
                let $a = self;
                $sub
            }
        }
    };
}

real!(f32, native: true, |a, b| a + b, a - b, a * b);
real!(f64, native: true, |a, b| a + b, a - b, a * b);

/// A floating-point format that is computed in software.
macro_rules! soft_float {
    ($name:ident($bits:ty), $format:ty) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub(super) struct $name($bits);

        impl $name {
            fn value(self) -> $format {
                <$format>::from_bits(self.0.into())
            }

            #[inline(never)]
            fn apply(self, other: Self, op: fn($format, $format) -> rustc_apfloat::StatusAnd<$format>) -> Self {
                Self(op(self.value(), other.value()).value.to_bits() as $bits)
            }
        }

        real!($name, native: false, |a, b|
            a.apply(b, |a, b| a + b), a.apply(b, |a, b| a - b), a.apply(b, |a, b| a * b));
        ordered_by_value!($name);
    };
}

macro_rules! ordered_by_value {
    ($name:ident) => {
        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.value() == other.value()
            }
        }

        impl PartialOrd for $name {
            #[inline(never)]
            fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
                self.value().partial_cmp(&other.value())
            }
        }
    };
}

soft_float!(F16(u16), ieee::Half);
soft_float!(F128(u128), ieee::Quad);

#[cfg(target_arch = "x86_64")]
pub(super) use x87::LongDouble;
#[cfg(all(target_vendor = "apple", target_arch = "aarch64"))]
pub(super) type LongDouble = f64;
#[cfg(not(any(target_arch = "x86_64", all(target_vendor = "apple", target_arch = "aarch64"))))]
pub(super) type LongDouble = F128;

#[cfg(target_arch = "x86_64")]
mod x87 {
    use std::mem::MaybeUninit;

    use super::{Float, Number, Real, ieee};

    /// The 80-bit format, in the 16 bytes that C gives it.
    #[derive(Clone, Copy)]
    #[repr(C)]
    pub struct LongDouble {
        significand: u64,
        sign_and_exponent: u16,
        unused: MaybeUninit<[u8; 6]>,
    }

    impl LongDouble {
        fn value(self) -> ieee::X87DoubleExtended {
            Float::from_bits(
                u128::from(self.sign_and_exponent) << 64 | u128::from(self.significand),
            )
        }
    }

    macro_rules! x87 {
        ($a:ident, $instruction:literal, $b:ident) => {{
            let mut result = $a;
            // SAFETY: it accesses ten bytes of two locals, and leaves the x87 stack empty.
            unsafe {
                std::arch::asm!(
                    "fld tbyte ptr [{b}]",
                    "fld tbyte ptr [{a}]",
                    concat!($instruction, " st, st(1)"),
                    "fstp tbyte ptr [{a}]",
                    "fstp st(0)",
                    a = in(reg) &raw mut result,
                    b = in(reg) &raw const $b,
                    out("st(0)") _, out("st(1)") _, out("st(2)") _, out("st(3)") _,
                    out("st(4)") _, out("st(5)") _, out("st(6)") _, out("st(7)") _,
                    options(nostack),
                );
            }
            result
        }};
    }

    real!(LongDouble, native: false, |a, b| x87!(a, "fadd", b), x87!(a, "fsub", b), x87!(a, "fmul", b));
    ordered_by_value!(LongDouble);
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Complex<T>(T, T);

impl<T: Real> Number for Complex<T> {
    const NATIVE: bool = T::NATIVE;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0.add(other.0), self.1.add(other.1))
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Self(
            self.0.mul(other.0).sub(self.1.mul(other.1)),
            self.0.mul(other.1).add(self.1.mul(other.0)),
        )
    }
}

/// A value and its index, as they lie in a packed stream.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(super) struct Pair<V: Copy, I: Copy> {
    pub value: V,
    pub index: I,
}
