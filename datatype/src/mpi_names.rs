//! MPI's names for the primitives. Fortran's have gfortran's sizes.

use crate::Primitive;

/// C's `wchar_t`.
pub const WIDE_CHAR: Primitive =
    if cfg!(target_arch = "aarch64") { Primitive::U32 } else { Primitive::I32 };

/// Calls a macro with each primitive and its names, which lack the prefix `MPI_`. Pairs follow their halves.
#[macro_export]
#[doc(hidden)]
macro_rules! with_mpi_names {
    ($callback:ident) => {
        $callback! {
            Byte: BYTE PACKED;
            Char: CHAR CHARACTER;
            WIDE_CHAR: WCHAR;
            Bool: C_BOOL CXX_BOOL LOGICAL1;
            I8: SIGNED_CHAR INT8_T INTEGER1;
            I16: SHORT INT16_T INTEGER2 LOGICAL2;
            I32: INT INT32_T INTEGER INTEGER4 LOGICAL LOGICAL4;
            I64: LONG LONG_LONG_INT INT64_T AINT COUNT OFFSET INTEGER8 LOGICAL8;
            I128: INTEGER16 LOGICAL16;
            U8: UNSIGNED_CHAR UINT8_T;
            U16: UNSIGNED_SHORT UINT16_T;
            U32: UNSIGNED UINT32_T;
            U64: UNSIGNED_LONG UNSIGNED_LONG_LONG UINT64_T;
            F16: REAL2;
            F32: FLOAT REAL REAL4;
            F64: DOUBLE DOUBLE_PRECISION REAL8;
            F128: REAL16;
            LongDouble: LONG_DOUBLE;
            C16: COMPLEX4;
            C32: C_FLOAT_COMPLEX CXX_FLOAT_COMPLEX COMPLEX COMPLEX8;
            C64: C_DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX DOUBLE_COMPLEX COMPLEX16;
            C128: COMPLEX32;
            CLongDouble: C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX;
            FloatInt: FLOAT_INT;
            DoubleInt: DOUBLE_INT;
            LongInt: LONG_INT;
            ShortInt: SHORT_INT;
            LongDoubleInt: LONG_DOUBLE_INT;
            TwoInt: _2INT _2INTEGER;
            TwoF32: _2REAL;
            TwoF64: _2DOUBLE_PRECISION;
        }
    };
}

/// The primitive that MPI calls `name`, in any case and without its prefix.
pub(crate) fn primitive(name: &str) -> Option<Primitive> {
    use Primitive::*;
    macro_rules! table {
        ($($primitive:ident: $($name:ident)+;)+) => { [$($((stringify!($name), $primitive),)+)+] };
    }
    let synonyms = [("LONG_LONG", I64), ("C_COMPLEX", C32)];
    let mut names = with_mpi_names!(table).into_iter().chain(synonyms);
    names.find(|(known, _)| known.trim_start_matches('_').eq_ignore_ascii_case(name)).map(|it| it.1)
}
