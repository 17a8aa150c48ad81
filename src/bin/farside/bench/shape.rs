//! The datatypes that are timed, each with its blocks worked out by hand for checking.

use std::ops::Range;

use farside::{Datatype, Layout, Primitive, Result};

/// Bytes in a word, which is the element of every shape.
pub const WORD: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Contiguous {
        words: usize,
    },
    /// Equal blocks. The gap is as long as a block, up to 4 KiB.
    Strided {
        blocks: usize,
        words_each: usize,
    },
    /// One long block, and then some single words.
    Skewed {
        words_in_first: usize,
        singles: usize,
    },
}

impl Shape {
    pub fn contiguous(bytes: usize) -> Self {
        Self::Contiguous { words: bytes / WORD }
    }

    pub fn strided(bytes: usize, block_bytes: usize) -> Self {
        Self::Strided { blocks: bytes / block_bytes, words_each: block_bytes / WORD }
    }

    /// The words of each block.
    pub fn blocks(self) -> impl DoubleEndedIterator<Item = Range<usize>> {
        let count = match self {
            Self::Contiguous { .. } => 1,
            Self::Strided { blocks, .. } => blocks,
            Self::Skewed { singles, .. } => 1 + singles,
        };
        (0..count).map(move |index| {
            let (start, len) = match self {
                Self::Contiguous { words } => (0, words),
                Self::Strided { words_each, .. } => (index * stride(words_each), words_each),
                Self::Skewed { words_in_first, .. } if index == 0 => (0, words_in_first),
                Self::Skewed { words_in_first, .. } => (words_in_first + 2 * index, 1),
            };
            start..start + len
        })
    }

    pub fn bytes(self) -> usize {
        self.blocks().map(|block| WORD * block.len()).sum()
    }

    /// The words from the first to the last.
    pub fn span(self) -> usize {
        self.blocks().next_back().map_or(0, |last| last.end)
    }

    /// A count and a layout, spelled as a program would.
    pub fn describe(self) -> Result<(usize, Layout)> {
        let word = Datatype::of(Primitive::U64);
        let (count, datatype) = match self {
            Self::Contiguous { words } => (words, word),
            Self::Strided { blocks, words_each } => {
                (1, Datatype::vector(blocks, words_each, stride(words_each), &word)?)
            }
            Self::Skewed { .. } => {
                let (starts, lens): (Vec<_>, Vec<_>) =
                    self.blocks().map(|b| (b.start, b.len())).unzip();
                (1, Datatype::indexed(&lens, &starts, &word)?)
            }
        };
        Ok((count, datatype.commit()))
    }
}

fn stride(words_each: usize) -> usize {
    words_each + words_each.min(4096 / WORD)
}
