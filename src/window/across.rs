//! Sees a put or a get through on the cross-memory path, with the neighbour's help if it can spare a core.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use farside_fabric::shm::cross_memory::Failure;

use super::issue::admit;
use super::targets::Targets;
use crate::engine::Engine;
use crate::part::Transfer;
use crate::path::{Crossing, LocalTarget};
use crate::plan::{PathTuner, Route};
use crate::progress::Locked;
use crate::protocol::{Completeness, Request, TargetId};
use crate::{Path, Result};

/// From this size on, a target that is waiting anyway copies half.
const ASSISTED: usize = 64 << 10;
/// The bytes of one round, which bounds how long the target is kept from its other work.
const ROUND: usize = 8 << 20;

/// Starts `transfer`: by the kernel, unless that cannot, or it `is_tunable` and messages have proved faster.
pub fn issue(
    targets: &Targets,
    mut engine: Locked<'_>,
    id: TargetId,
    target: &LocalTarget,
    transfer: &Transfer<'_>,
    is_tunable: bool,
) -> Result<Option<Request>> {
    let (name, len, runtime) = (transfer.verb.name(), transfer.len, targets.runtime());
    let choice = (is_tunable && has_spare_core(targets, target))
        .then(|| tuner(&mut engine, id, transfer).choose());
    let timed = choice.filter(|choice| choice.timed).map(|choice| (choice, Instant::now()));
    let mut copied = None;
    if choice.is_none_or(|choice| !choice.by_messages) {
        targets.until(&mut engine, name, id, |target| target.pursue_direct_access())?;
        engine.target(id).note_copy();
        drop(engine);
        let mut rounds = (0..len).step_by(ROUND).map(|start| start..len.min(start + ROUND));
        copied =
            Some(rounds.try_for_each(|range| {
                copy_round(targets, id, Crossing { target, transfer }, range)
            }));
    } else {
        drop(engine);
    }
    let mut request = None;
    if let Some(Ok(())) = copied {
        target.count(len);
        target.notify(transfer.notify);
    } else {
        let mut engine = runtime.engine();
        if let Some(Err(Failure::Refused)) = copied {
            engine.target(id).reroute(Route::Messages);
        }
        admit(targets, &mut engine, id, transfer, Path::ActiveMessage)?;
        request = engine.submit(id, transfer, Path::ActiveMessage);
    }
    if let Some((choice, start)) = timed {
        targets.flush(runtime.engine(), name, &[id], Completeness::Remote)?;
        tuner(&mut runtime.engine(), id, transfer).report(choice, len, start.elapsed());
    }
    Ok(request)
}

fn tuner<'a>(engine: &'a mut Engine, id: TargetId, transfer: &Transfer<'_>) -> &'a mut PathTuner {
    let (origin, place) = (transfer.local().raw(), transfer.place);
    let density = origin.layout.density(origin.count).min(place.layout.density(place.count));
    engine.tuners(id).of(transfer.verb.fetches(), transfer.len, density)
}

/// Whether the neighbour is only waiting, on a core of its own.
fn has_spare_core(targets: &Targets, target: &LocalTarget) -> bool {
    !targets.runtime().node().crowded && target.mailbox().bell().is_attended()
}

fn copy_round(
    targets: &Targets,
    id: TargetId,
    crossing: Crossing<'_>,
    range: Range<usize>,
) -> Result<(), Failure> {
    let (runtime, rank) = (targets.runtime(), crossing.target.rank());
    let copy = |range| {
        crossing
            .copy(range)
            .inspect_err(|failure| tracing::debug!(?failure, rank, "falling back on messages"))
    };
    if range.len() < ASSISTED || !has_spare_core(targets, crossing.target) {
        return copy(range);
    }
    let (middle, assisted) =
        (range.start + (range.len() / 2).next_multiple_of(4096), Arc::new(AtomicBool::new(false)));
    let (overlaps, end) = crossing.overlaps(middle..range.end);
    let request = runtime.engine().ask_assistance(
        id,
        crossing.direction(),
        bytemuck::cast_slice(&overlaps),
        &assisted,
    );
    let ours = copy(range.start..middle).and_then(|()| copy(end..range.end));
    if let Some(request) = request
        && let Err(error) = runtime
            .wait(&targets.describe("a copy", || format!("rank {rank} to do its half")), &request)
    {
        // The neighbour cannot be stopped from copying, so the buffer must not be freed.
        runtime.abort(1, &error.to_string());
    }
    ours.and_then(|()| if assisted.load(Relaxed) { Ok(()) } else { copy(middle..end) })
}
