//! Sees a put or a get through to a neighbour, with its help if it can spare a core: on the cross-memory path,
//! and on the mapped one.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use farside_fabric::shm::cross_memory::Failure;

use super::issue::admit;
use super::targets::Targets;
use crate::engine::Engine;
use crate::part::{Site, Transfer};
use crate::path::{Crossing, LocalTarget, ROUND};
use crate::plan::{ASSISTED, PathTuner, Route, ShareTuner};
use crate::progress::Locked;
use crate::protocol::{Request, TargetId};
use crate::{Path, Result, memory};

/// Starts `transfer`: by the kernel, unless that cannot, or it `is_tunable` and messages have proved faster.
pub fn issue(
    targets: &Targets,
    mut engine: Locked<'_>,
    id: TargetId,
    target: &LocalTarget,
    transfer: &Transfer<'_>,
    is_tunable: bool,
) -> Result<(Path, Option<Request>)> {
    let (name, len, runtime) = (transfer.verb.name(), transfer.len, targets.runtime());
    let choice = (is_tunable && has_spare_core(targets, target))
        .then(|| tuner(&mut engine, id, transfer).choose());
    engine.note_neighbours_copy(id, Crossing { target, transfer }.targets_span(), len);
    if choice.is_some() && len >= ASSISTED {
        engine.note_own_copy(memory::addresses(transfer.local().raw()), len);
    }
    let timed = choice.filter(|choice| choice.timed).map(|choice| (choice, Instant::now()));
    let mut copied = None;
    if choice.is_none_or(|choice| !choice.by_messages) {
        targets.until(&mut engine, name, id, |target| target.pursue_direct_access())?;
        engine.target(id).note_copy();
        drop(engine);
        copied =
            Some(rounds(len).try_for_each(|range| {
                copy_round(targets, id, Crossing { target, transfer }, range)
            }));
    } else {
        drop(engine);
    }
    let mut outcome = (Path::CrossMemory, None);
    if let Some(Ok(())) = copied {
        target.count(len);
        target.notify(transfer.notify);
    } else {
        let mut engine = runtime.engine();
        if let Some(Err(Failure::Refused)) = copied {
            engine.target(id).reroute(Route::Messages);
        }
        admit(targets, &mut engine, id, transfer, Path::ActiveMessage)?;
        outcome = (Path::ActiveMessage, engine.submit(id, transfer, Path::ActiveMessage));
    }
    if let Some((choice, start)) = timed {
        targets.await_completion(name, id)?;
        tuner(&mut runtime.engine(), id, transfer).report(choice, len, start.elapsed());
    }
    Ok(outcome)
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

fn rounds(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(ROUND).map(move |start| start..len.min(start + ROUND))
}

fn copy_round(
    targets: &Targets,
    id: TargetId,
    crossing: Crossing<'_>,
    range: Range<usize>,
) -> Result<(), Failure> {
    let rank = crossing.target.rank();
    let copy = |range| {
        crossing
            .copy(range)
            .inspect_err(|failure| tracing::debug!(?failure, rank, "falling back on messages"))
    };
    if range.len() < ASSISTED || !has_spare_core(targets, crossing.target) {
        return copy(range);
    }
    let half = range.len() / 2;
    share(targets, id, crossing, range, half, copy).map(drop)
}

/// Carries out a long and dense put or get on the `site` of a mapped neighbour.
///
/// Unless that is awake, waking it would take longer than its share.
pub fn copy_mapped(targets: &Targets, crossing: Crossing<'_>, site: Site<'_>) -> Result<()> {
    let (Crossing { target, transfer }, runtime) = (crossing, targets.runtime());
    let copy = |range| {
        site.copy(transfer, range);
        Ok::<_, Infallible>(())
    };
    for range in rounds(transfer.len) {
        if runtime.node().crowded || !target.mailbox().bell().is_polled() {
            site.copy(transfer, range);
            continue;
        }
        let mut engine = targets.engine()?;
        let id = targets.touch(&mut engine, target.rank())?;
        let theirs = share_tuner(&mut engine, id, transfer).share(range.len());
        if range.start == 0 {
            engine.note_own_copy(memory::addresses(transfer.local().raw()), transfer.len);
        }
        drop(engine);
        let Ok(had_to_wait) = share(targets, id, crossing, range, theirs, copy);
        share_tuner(&mut runtime.engine(), id, transfer).report(had_to_wait);
    }
    Ok(())
}

fn share_tuner<'a>(
    engine: &'a mut Engine,
    id: TargetId,
    transfer: &Transfer<'_>,
) -> &'a mut ShareTuner {
    engine.tuners(id).of_mapped(transfer.verb.fetches())
}

/// Asks the neighbour to have the kernel copy about the last `theirs` bytes of `range`, and has `copy` do all
/// that it does not. Returns whether the neighbour was the slower, or failed.
fn share<E>(
    targets: &Targets,
    id: TargetId,
    crossing: Crossing<'_>,
    range: Range<usize>,
    theirs: usize,
    copy: impl Fn(Range<usize>) -> Result<(), E>,
) -> Result<bool, E> {
    let (runtime, rank, assisted) = (targets.runtime(), crossing.target.rank(), Arc::default());
    let middle = range.end.min(range.start + (range.len() - theirs).next_multiple_of(4096));
    let (overlaps, end) = crossing.overlaps(middle..range.end);
    let (direction, overlaps) = (crossing.direction(), bytemuck::cast_slice(&overlaps));
    let request = runtime.engine().ask_assistance(id, direction, overlaps, &assisted);
    let ours = copy(range.start..middle).and_then(|()| copy(end..range.end));
    runtime.read_letters();
    let is_late = request.as_ref().is_some_and(|request| !request.is_complete());
    if let Some(request) = request
        && let Err(error) = runtime
            .wait(&targets.describe("a copy", || format!("rank {rank} to do its share")), &request)
    {
        // The neighbour cannot be stopped from copying, so the buffer must not be freed.
        runtime.abort(1, &error.to_string());
    }
    ours?;
    if assisted.load(Relaxed) { Ok(is_late) } else { copy(middle..end).map(|()| true) }
}
