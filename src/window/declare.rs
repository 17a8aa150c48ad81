//! Declared access, and the durability of file windows.
//!
//! A declaration is advice, and changes no byte. It goes to the pager of the target's part,
//! wherever that is, and to this rank's cache if the window migrates pages.
#![allow(unsafe_code)]

use std::fmt::Write;
use std::ops::Range;

use farside_datatype::Cursor;
use rustix::param::page_size;

use super::transfer::bytes;
use super::{Flavor, Target, Window};
use crate::Result;
use crate::engine::{Core, out_of_bounds};
use crate::part::Place;
use crate::storage::{Need, unmap_pages};

impl Window {
    /// Declares that this rank will soon use `target`, or has finished with it. It needs no epoch,
    /// but only inside one does a migrating window fetch the pages, which counts as a get.
    pub fn declare(&self, target: Target<'_>, need: Need) -> Result<()> {
        let place = self.declare_to_pager(target, need)?;
        self.declare_to_cache(target.rank, place, need)
    }

    /// The half of [`declare`](Self::declare) that has nothing to do with epochs.
    pub(crate) fn declare_to_pager<'a>(&self, target: Target<'a>, need: Need) -> Result<Place<'a>> {
        let (rank, place) = (target.rank, self.locate("a declaration", target)?);
        if !self.paged {
            return Ok(place);
        }
        let file = self.near(rank).map(|(_, near)| near).filter(|near| near.is_file);
        let what = self.describe("a declaration", |f| write!(f, "room to send to rank {rank}"));
        for run in runs(place, need, page_size()) {
            if rank == self.comm.rank() {
                self.live_core()?.page(self.key, run, need);
                continue;
            }
            if let (Some(near), Need::Done) = (file, need) {
                // SAFETY: the part is a file's mapping, and the run is in bounds.
                unsafe { unmap_pages(near.part.base, near.part.size, run.clone()) };
            }
            let id = self.access(&mut *self.live_core()?, rank)?;
            let send = || self.runtime().core().send_declaration(id, &run, need);
            self.runtime().wait_until(&what, send)?;
        }
        Ok(place)
    }

    /// Returns once this rank's part is durable, with every operation that is complete there. It
    /// does nothing unless the part is a file.
    pub fn persist(&self) -> Result<()> {
        self.runtime().await_deferred_lock()?;
        self.file.as_ref().map_or(Ok(()), |file| file.persist())
    }

    /// Whether this rank's part is a file.
    pub fn is_file(&self) -> bool {
        self.file.is_some()
    }

    /// The bytes of `target`, which are in bounds unless the window is dynamic. It needs no epoch.
    pub(super) fn locate<'a>(&self, name: &str, target: Target<'a>) -> Result<Place<'a>> {
        let Target { rank, displacement, count, layout } = target;
        self.check_rank(rank)?;
        let (len, (size, unit)) = (bytes(count, layout)?, self.extent(name, rank)?);
        let place = Place { offset: displacement.saturating_mul(unit as isize), count, layout };
        if len > 0 && self.flavor != Flavor::Dynamic && !place.fits(size) {
            return Err(out_of_bounds(name, rank, place.span(), Some(size)));
        }
        Ok(place)
    }

    /// The size and the unit of `rank`'s part.
    pub(super) fn extent(&self, name: &str, rank: u32) -> Result<(usize, usize)> {
        let mut core = self.live_core()?;
        if let Some((_, near)) = self.near(rank) {
            return Ok((near.part.size, near.part.unit));
        }
        let id = self.access(&mut core, rank)?;
        let known =
            |core: &mut Core| core.access(id).extent.is_some() || core.pursue_descriptor(id);
        let extent = self.until(core, name, id, known)?.access(id).extent;
        Ok(extent.expect("a descriptor gives the extent"))
    }
}

/// The bytes of `place`, which is in bounds, in as few ranges as matter to pages of `page` bytes.
/// Ranges that are needed take in the gaps that hold no whole page.
pub(super) fn runs(
    place: Place<'_>,
    need: Need,
    page: usize,
) -> impl Iterator<Item = Range<usize>> {
    let mut cursor = Cursor::new(place.layout, place.count);
    let mut blocks = std::iter::from_fn(move || {
        let (offset, len) = cursor.next_block(usize::MAX)?;
        let start = place.offset.wrapping_add(offset) as usize;
        Some(start..start + len)
    })
    .peekable();
    let slack = if need == Need::Soon { page - 1 } else { 0 };
    let merged = std::iter::from_fn(move || {
        let mut run = blocks.next()?;
        while let Some(block) =
            blocks.next_if(|block| block.start <= run.end + slack && run.start <= block.end + slack)
        {
            run = run.start.min(block.start)..run.end.max(block.end);
        }
        Some(run)
    });
    merged.filter(move |run| need == Need::Soon || run.len() >= page)
}
