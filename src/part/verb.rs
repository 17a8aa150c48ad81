//! What an operation does to its target.

use farside_datatype::{Op, Primitive};

/// How an accumulate combines its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    /// The operation, which fits the primitive.
    pub op: Op,
    /// The type of every element.
    pub primitive: Primitive,
}

/// What an operation does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// Writes the target.
    Put,
    /// Reads the target.
    Get,
    /// Updates the target atomically.
    Accumulate(Reduction),
    /// Reads and updates the target atomically.
    GetAccumulate(Reduction),
    /// The origin holds the new element, then the expected one.
    CompareSwap,
    /// Has the target check the bounds.
    Check,
}

impl Verb {
    /// The name in messages to the user.
    pub fn name(self) -> &'static str {
        match self {
            Self::Put => "put",
            Self::Get => "get",
            Self::Accumulate(_) => "accumulate",
            Self::GetAccumulate(_) => "get-accumulate",
            Self::CompareSwap => "compare-and-swap",
            Self::Check => "access",
        }
    }

    /// Whether only a CPU next to the target's memory can apply it.
    #[inline(always)]
    pub fn is_atomic(self) -> bool {
        !matches!(self, Self::Put | Self::Get)
    }

    /// Whether bytes come back.
    #[inline(always)]
    pub fn fetches(self) -> bool {
        matches!(self, Self::Get | Self::GetAccumulate(_) | Self::CompareSwap)
    }

    /// The bytes that travel to the target for `len` bytes of its memory.
    #[inline(always)]
    pub fn bytes_sent(self, len: usize) -> usize {
        match self {
            Self::Get | Self::Check | Self::GetAccumulate(Reduction { op: Op::NoOp, .. }) => 0,
            Self::CompareSwap => 2 * len,
            _ => len,
        }
    }

    /// The bytes that come back for `len` bytes of the target's memory.
    #[inline(always)]
    pub fn bytes_fetched(self, len: usize) -> usize {
        if self.fetches() { len } else { 0 }
    }

    /// The bytes that no record may split.
    #[inline(always)]
    pub fn element_size(self) -> usize {
        match self {
            Self::Accumulate(how) | Self::GetAccumulate(how) => how.primitive.size(),
            _ => 1,
        }
    }
}
