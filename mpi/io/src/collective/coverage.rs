//! Which bytes of a window the ranks have named. A sum of lengths cannot tell, since two may name the same.

use std::iter;
use std::ops::Range;

const BITS: usize = u64::BITS as usize;

/// A bit for each byte.
#[derive(Default)]
pub struct Coverage(Vec<u64>);

impl Coverage {
    /// Makes it `len` bytes, none of them covered.
    pub fn reset(&mut self, len: usize) {
        self.0.clear();
        self.0.resize(len / BITS + 1, 0);
    }

    #[inline]
    pub fn cover(&mut self, Range { start, end }: Range<usize>) {
        let (head, tail) = (u64::MAX << (start % BITS), !(u64::MAX << (end % BITS)));
        match &mut self.0[start / BITS..=end / BITS] {
            [only] => *only |= head & tail,
            [first, middle @ .., last] => {
                *first |= head;
                middle.fill(u64::MAX);
                *last |= tail;
            }
            [] => {}
        }
    }

    /// The first byte from `start` on that is `covered`, or that is not.
    fn find(&self, start: usize, covered: bool) -> Option<usize> {
        let (flip, index) = (if covered { 0 } else { u64::MAX }, start / BITS);
        let (index, word) = match (self.0[index] ^ flip) & (u64::MAX << (start % BITS)) {
            0 => {
                let index =
                    index + 1 + self.0[index + 1..].iter().position(|&word| word != flip)?;
                (index, self.0[index] ^ flip)
            }
            word => (index, word),
        };
        Some(index * BITS + word.trailing_zeros() as usize)
    }

    /// The longest runs of covered bytes, in order.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        iter::from_fn(move || {
            let start = self.find(end, true)?;
            end = self.find(start, false)?;
            Some(start..end)
        })
    }
}
