//! The memory that is attached to a dynamic window.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

use farside_datatype::Cursor;

use super::Place;
use crate::Result;
use crate::error::{ensure, error};

/// The id of a layout, its offset and its count.
type PlaceKey = (u64, isize, usize);

/// Attached address ranges, which do not overlap.
#[derive(Debug, Default)]
pub struct Regions {
    /// The end of each region, by its start.
    ends: BTreeMap<usize, usize>,
    /// The last place whose blocks were walked, and whether they were all attached. Each chunk of
    /// a transfer asks about the whole of it.
    walked: Cell<Option<(PlaceKey, bool)>>,
}

impl Regions {
    /// Adds the `size` bytes from address `start`.
    pub fn attach(&mut self, start: usize, size: usize) -> Result<()> {
        let end = start.checked_add(size).filter(|&end| isize::try_from(end).is_ok());
        let end =
            end.ok_or_else(|| error!(RmaAttach, "cannot attach {size} bytes at {start:#x}"))?;
        if let Some((&first, &last)) = self.ends.range(..end.max(start + 1)).next_back() {
            ensure!(
                last <= start && first != start,
                RmaAttach,
                "cannot attach {start:#x}..{end:#x}: it overlaps {first:#x}..{last:#x}, which is \
                 attached already"
            );
        }
        self.walked.set(None);
        self.ends.insert(start, end);
        Ok(())
    }

    /// Removes the region that begins at address `start`.
    pub fn detach(&mut self, start: usize) -> Result<()> {
        self.walked.set(None);
        let found = self.ends.remove(&start).map(drop);
        found.ok_or_else(|| {
            error!(Base, "cannot detach {start:#x}: no attached region begins there")
        })
    }

    /// Whether every byte of `range` is attached. It may run through regions that touch.
    fn contains(&self, range: Range<isize>) -> bool {
        let Ok(mut next) = usize::try_from(range.start) else { return false };
        while next < range.end as usize {
            match self.ends.range(..=next).next_back() {
                Some((_, &end)) if end > next => next = end,
                _ => return false,
            }
        }
        true
    }

    /// Whether every block of `place` is attached. Its gaps need not be.
    pub fn cover(&self, place: Place<'_>) -> bool {
        let Some(span) = place.span() else { return false };
        if self.contains(span) {
            return true;
        }
        let key = (place.layout.id(), place.offset, place.count);
        if let Some((_, covered)) = self.walked.get().filter(|&(last, _)| last == key) {
            return covered;
        }
        let mut cursor = Cursor::new(place.layout, place.count);
        let covered = std::iter::from_fn(|| cursor.next_block(usize::MAX)).all(|(offset, len)| {
            let start = place.offset + offset;
            self.contains(start..start + len as isize)
        });
        self.walked.set(Some((key, covered)));
        covered
    }
}
