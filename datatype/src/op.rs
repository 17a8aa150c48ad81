//! MPI's predefined reduction operations.

use std::fmt;

use crate::primitive::{Family, Primitive};

/// How an incoming element is combined with the one in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Op {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Prod,
    /// The smaller value.
    Min,
    /// The larger value.
    Max,
    /// 1 if both are nonzero, else 0.
    LogicalAnd,
    /// 1 if either is nonzero, else 0.
    LogicalOr,
    /// 1 if exactly one is nonzero, else 0.
    LogicalXor,
    /// Bitwise and.
    BitAnd,
    /// Bitwise or.
    BitOr,
    /// Bitwise exclusive or.
    BitXor,
    /// The pair with the smaller value; on a tie, the one with the smaller index.
    MinLoc,
    /// The pair with the larger value; on a tie, the one with the smaller index.
    MaxLoc,
    /// The incoming element.
    Replace,
    /// The element in memory.
    NoOp,
}

impl Op {
    /// Every operation, in the order of their codes.
    pub const ALL: &'static [Self] = {
        use Op::*;
        &[
            Sum, Prod, Min, Max, LogicalAnd, LogicalOr, LogicalXor, BitAnd, BitOr, BitXor, MinLoc,
            MaxLoc, Replace, NoOp,
        ]
    };

    /// Whether the MPI standard defines this operation on that primitive.
    #[inline]
    pub const fn fits(self, primitive: Primitive) -> bool {
        // One bit for each primitive, so that the check on an atomic's fast path is one load.
        const FITS: [u64; Op::ALL.len()] = {
            let mut fits = [0; Op::ALL.len()];
            let mut i = 0;
            while i < Op::ALL.len() * Primitive::ALL.len() {
                let (op, code) = (i % Op::ALL.len(), i / Op::ALL.len());
                fits[op] |= (Op::ALL[op].accepts(Primitive::ALL[code].family()) as u64) << code;
                i += 1;
            }
            fits
        };
        FITS[self as usize] >> primitive.code() & 1 == 1
    }

    const fn accepts(self, family: Family) -> bool {
        use Family::*;
        match self {
            Self::Sum | Self::Prod => matches!(family, Integer | Real | Complex),
            Self::Min | Self::Max => matches!(family, Integer | Real),
            Self::LogicalAnd | Self::LogicalOr | Self::LogicalXor => {
                matches!(family, Integer | Logical)
            }
            Self::BitAnd | Self::BitOr | Self::BitXor => matches!(family, Integer | Byte),
            Self::MinLoc | Self::MaxLoc => matches!(family, Pair),
            Self::Replace | Self::NoOp => true,
        }
    }

    /// The number that stands for this operation on the wire.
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
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Prod => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::LogicalAnd => "logical and",
            Self::LogicalOr => "logical or",
            Self::LogicalXor => "logical xor",
            Self::BitAnd => "bitwise and",
            Self::BitOr => "bitwise or",
            Self::BitXor => "bitwise xor",
            Self::MinLoc => "minloc",
            Self::MaxLoc => "maxloc",
            Self::Replace => "replace",
            Self::NoOp => "no-op",
        })
    }
}
