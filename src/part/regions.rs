//! The memory that is attached to a dynamic window.
//!
//! An empty region overlaps nothing, so any number of them may lie anywhere. A detach names only
//! an address, so where an empty region and another begin together it may mean either. It takes
//! the empty one, which leaves every byte that may still be in use attached. If it meant the
//! other, that shows when the same memory is attached again, and is put right then.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Weak};

use super::{Extent, Place};
use crate::Result;
use crate::error::{ensure, error};
use crate::memory::Residence;

/// The id of a layout, its offset and its count.
type PlaceKey = (u64, isize, usize);

/// Attached address ranges, which do not overlap.
#[derive(Debug, Default)]
pub struct Regions {
    /// The regions that have bytes, by their start.
    filled: BTreeMap<usize, Region>,
    /// How many empty regions lie at each address that has any.
    empty: BTreeMap<usize, usize>,
    /// The last place whose blocks were walked, and whether they were all attached. Each chunk of
    /// a transfer asks about the whole of it.
    walked: Cell<Option<(PlaceKey, bool)>>,
    /// Whether device memory has ever been attached.
    has_device: bool,
    users: Users,
}

/// Accesses that have been checked under the engine's lock, and go on outside it.
#[derive(Clone, Debug, Default)]
#[must_use = "the memory is in use until they have ended"]
pub struct Users(Vec<Weak<()>>);

impl Users {
    pub fn have_ended(&mut self) -> bool {
        self.0.retain(|user| user.strong_count() > 0);
        fence(Ordering::Acquire);
        self.0.is_empty()
    }
}

#[derive(Debug)]
struct Region {
    end: usize,
    /// Whether a detach has taken an empty region at its start, and may have meant this one.
    maybe_detached: bool,
}

impl Regions {
    pub fn residence(&self) -> Residence {
        if self.has_device { Residence::Any } else { Residence::Host }
    }

    /// Notes whether what has just been attached `is_on_device`.
    pub fn note_device(&mut self, is_on_device: bool) {
        self.has_device |= is_on_device;
    }

    /// Holds back the end of every later detach until the result is dropped.
    pub fn keep_attached(&mut self) -> impl Send + use<> {
        let user = Arc::new(());
        self.users.have_ended();
        self.users.0.push(Arc::downgrade(&user));
        user
    }

    /// The accesses that [keep memory attached](Self::keep_attached) now. Later ones do not count.
    pub fn users(&self) -> Users {
        self.users.clone()
    }

    /// Adds the `size` bytes from address `start`. Returns the starts of the regions that this shows to
    /// have been detached.
    pub fn attach(&mut self, start: usize, size: usize) -> Result<Vec<usize>> {
        if size == 0 {
            *self.empty.entry(start).or_default() += 1;
            return Ok(Vec::new());
        }
        let end = start.checked_add(size).filter(|&end| isize::try_from(end).is_ok());
        let end =
            end.ok_or_else(|| error!(RmaAttach, "cannot attach {size} bytes at {start:#x}"))?;
        let mut detached = Vec::new();
        for (&first, region) in self.filled.range(..end).rev() {
            if region.end <= start {
                break;
            }
            ensure!(
                region.maybe_detached,
                RmaAttach,
                "cannot attach {start:#x}..{end:#x}: it overlaps {first:#x}..{:#x}, which is \
                 attached already",
                region.end
            );
            detached.push(first);
        }
        for &first in &detached {
            self.filled.remove(&first);
            *self.empty.entry(first).or_default() += 1;
        }
        self.walked.set(None);
        self.filled.insert(start, Region { end, maybe_detached: false });
        Ok(detached)
    }

    /// Removes a region that begins at address `start`. Returns whether it had any bytes.
    pub fn detach(&mut self, start: usize) -> Result<bool> {
        if let Some(count) = self.empty.remove(&start) {
            if count > 1 {
                self.empty.insert(start, count - 1);
            }
            self.filled.entry(start).and_modify(|region| region.maybe_detached = true);
            return Ok(false);
        }
        self.walked.set(None);
        let found = self.filled.remove(&start).map(|_| true);
        found.ok_or_else(|| {
            error!(Base, "cannot detach {start:#x}: no attached region begins there")
        })
    }

    /// The region that has `address`.
    pub fn around(&self, address: usize) -> Option<Range<usize>> {
        let (&start, &Region { end, .. }) = self.filled.range(..=address).next_back()?;
        (address < end).then_some(start..end)
    }

    /// Whether every byte of `range` is attached. It may run through regions that touch.
    fn contains(&self, range: Range<isize>) -> bool {
        let Ok(mut next) = usize::try_from(range.start) else { return false };
        while next < range.end as usize {
            match self.filled.range(..=next).next_back() {
                Some((_, &Region { end, .. })) if end > next => next = end,
                _ => return false,
            }
        }
        true
    }

    /// Whether the `len` bytes from each of `starts` are attached.
    pub fn cover_blocks(&self, mut starts: impl Iterator<Item = isize>, len: usize) -> bool {
        let mut region = 0..0;
        starts.all(|start| {
            let Some(start) = Extent::ADDRESSES.block(start, len) else { return false };
            if !region.contains(&start) {
                region = self.around(start).unwrap_or_default();
            }
            start + len <= region.end || self.contains(start as isize..(start + len) as isize)
        })
    }

    /// Whether every block of `place` is attached. Its gaps need not be.
    pub fn cover(&self, place: Place<'_>) -> bool {
        let Some(span) = place.span().filter(|span| span.start >= 0) else { return false };
        if self.contains(span) {
            return true;
        }
        let key = (place.layout.id(), place.offset, place.count);
        if let Some((_, covered)) = self.walked.get().filter(|&(last, _)| last == key) {
            return covered;
        }
        let mut blocks = place.blocks(usize::MAX);
        let covered = blocks.all(|block| self.contains(block.start as isize..block.end as isize));
        self.walked.set(Some((key, covered)));
        covered
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorClass;

    /// The program knows which region each detach means, and attaches no byte twice.
    #[test]
    fn empty_regions_come_and_go_in_any_order() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut regions, mut meant) = (Regions::default(), Vec::<Range<usize>>::new());
            for _ in 0..60 {
                let (start, size) = (rng.usize(..8), rng.usize(..6).saturating_sub(2));
                let taken = |byte| meant.iter().any(|region| region.contains(&byte));
                if rng.bool() && !meant.is_empty() {
                    regions.detach(meant.swap_remove(rng.usize(..meant.len())).start).unwrap();
                } else if !(start..start + size).any(taken) {
                    regions.attach(start, size).unwrap();
                    meant.push(start..start + size);
                }
                for region in &meant {
                    assert!(regions.contains(region.start as isize..region.end as isize), "{seed}");
                }
            }
            meant.iter().for_each(|region| _ = regions.detach(region.start).unwrap());
            assert!(regions.filled.is_empty() && regions.empty.is_empty(), "{seed}");
        }
    }

    #[test]
    fn an_empty_region_hides_no_mistake() {
        let mut regions = Regions::default();
        for (start, size) in [(8, 0), (8, 8), (12, 0), (16, 0)] {
            regions.attach(start, size).unwrap();
        }
        assert!(regions.contains(8..16) && !regions.contains(16..17));
        assert_eq!(regions.attach(14, 4).unwrap_err().class(), ErrorClass::RmaAttach);
        regions.detach(12).unwrap();
        assert_eq!(regions.detach(12).unwrap_err().class(), ErrorClass::Base);
    }
}
