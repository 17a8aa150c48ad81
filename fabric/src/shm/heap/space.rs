//! The free stretches of a range of numbers. Every operation takes logarithmic time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Stretches, of which no two touch.
#[derive(Debug, Default)]
pub struct FreeSpace {
    /// The end of each, by its start.
    ends: BTreeMap<usize, usize>,
    /// The length and start of each.
    by_length: BTreeSet<(usize, usize)>,
}

impl FreeSpace {
    /// Takes `len` numbers that start at a multiple of `align`, from a stretch that fits them closely.
    pub fn take(&mut self, len: usize, align: usize) -> Option<usize> {
        let shortest = |least| {
            let &(room, first) = self.by_length.range((least, 0)..).next()?;
            let start = first.checked_next_multiple_of(align)?;
            (start - first <= room - len).then_some((first..first + room, start))
        };
        // The shortest may be badly aligned. One with room for any padding cannot be.
        let (stretch, start) = shortest(len).or_else(|| shortest(len.checked_add(align - 1)?))?;
        self.remove(stretch.clone());
        self.add(stretch.start..start);
        self.add(start + len..stretch.end);
        Some(start)
    }

    /// Makes `range` free, none of which is.
    pub fn insert(&mut self, mut range: Range<usize>) {
        if let Some(before) = range.start.checked_sub(1).and_then(|last| self.around(last)) {
            range.start = before.start;
            self.remove(before);
        }
        if let Some(&end) = self.ends.get(&range.end) {
            self.remove(range.end..end);
            range.end = end;
        }
        self.add(range);
    }

    /// The stretch that holds `number`.
    pub fn around(&self, number: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.ends.range(..=number).next_back()?;
        (number < end).then_some(start..end)
    }

    /// Removes a whole stretch.
    pub fn remove(&mut self, stretch: Range<usize>) {
        self.ends.remove(&stretch.start);
        self.by_length.remove(&(stretch.len(), stretch.start));
    }

    fn add(&mut self, stretch: Range<usize>) {
        if !stretch.is_empty() {
            self.ends.insert(stretch.start, stretch.end);
            self.by_length.insert((stretch.len(), stretch.start));
        }
    }
}
