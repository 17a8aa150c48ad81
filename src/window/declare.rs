//! Declared access.
//!
//! A declaration is advice, and changes no byte. It goes to the pager of the target's part,
//! wherever that is, and to this rank's cache if the window migrates pages.

use std::ops::Range;

use rustix::param::page_size;

use super::Target;
use super::backing::Backing;
use super::targets::Targets;
use crate::Result;
use crate::part::Place;
use crate::protocol::RoomWait;
use crate::storage::Need;
use crate::wire::ToServer;

const CALL: &str = "a declaration";

/// Tells the pager of `target`, if it has one. Returns the bytes that were declared.
pub(super) fn to_pager<'a>(
    targets: &Targets,
    backing: &Backing,
    target: Target<'a>,
    need: Need,
) -> Result<Place<'a>> {
    let (rank, place) = (target.rank, targets.locate(CALL, target)?);
    let what = targets.describe(CALL, || format!("room to send to rank {rank}"));
    for run in backing.any_is_paged.then(|| runs(place, need, page_size())).into_iter().flatten() {
        if rank == targets.comm().rank() {
            backing.declare.iter().for_each(|declare| declare(run.clone(), need));
            continue;
        }
        if let (Some(local), Need::Done) = (targets.local(rank), need) {
            local.unmap_file_pages(run.clone());
        }
        let id = targets.touch(&mut targets.engine()?, rank)?;
        let head =
            ToServer::Declare { window: targets.id(), need, start: run.start, len: run.len() };
        let (runtime, wait) = (targets.runtime(), &mut RoomWait::default());
        runtime.wait_until(&what, || runtime.engine().target(id).send_advice(head, wait))?;
    }
    Ok(place)
}

/// The bytes of `place`, which is in bounds, in as few ranges as matter to pages of `page` bytes.
/// Ranges that are needed take in the gaps that hold no whole page.
pub(super) fn runs(
    place: Place<'_>,
    need: Need,
    page: usize,
) -> impl Iterator<Item = Range<usize>> {
    let mut blocks = place.blocks(usize::MAX).peekable();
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
