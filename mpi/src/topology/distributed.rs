//! Distributed graphs. A rank holds only its own edges, and exchanges messages only about those and the ones it names.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_int;

use farside::raw::{self, Buffer, SendMode};

use super::{Neighbourhood, Shape, fill_some, lacks, node};
use crate::abi::*;
use crate::argument::{Integer, Out, array};
use crate::error::{Result, ensure};

/// Those of the edges from the sources, and to the destinations.
pub type Weights = [Vec<c_int>; 2];

/// Its source, its destination and its weight.
type Edge = [u32; 3];

/// So many weights of the program, unless it gave `MPI_UNWEIGHTED`.
unsafe fn weights<'call>(
    first: *const c_int,
    count: usize,
    name: &str,
) -> Result<Option<&'call [c_int]>> {
    if first == UNWEIGHTED {
        return Ok(None);
    }
    ensure!(
        first != WEIGHTS_EMPTY || count == 0,
        ERR_ARG,
        "{name} is MPI_WEIGHTS_EMPTY, but there are {count} edges"
    );
    // SAFETY: the caller's promise.
    let weights = unsafe { array(first, count, name) }?;
    for (place, weight) in weights.iter().enumerate() {
        ensure!(*weight >= 0, ERR_ARG, "{name}[{place}] is {weight}, but cannot be negative");
    }
    Ok(Some(weights))
}

pub unsafe fn create_adjacent(
    comm: Comm,
    indegree: c_int,
    sources: *const c_int,
    source_weights: *const c_int,
    outdegree: c_int,
    destinations: *const c_int,
    destination_weights: *const c_int,
    info: Info,
    _reorder: c_int,
    new: Out<Comm>,
) -> Result {
    let old = info.hints().and(comm.intra())?;
    let side = |degree: c_int, ranks, first_weight, names: [&str; 3]| -> Result<(Vec<_>, _)> {
        let degree = degree.natural(ERR_ARG, names[0])?;
        // SAFETY: the caller's promise.
        let (ranks, weights) =
            unsafe { (array(ranks, degree, names[1])?, weights(first_weight, degree, names[2])?) };
        let checked = ranks.iter().enumerate().map(|(place, &rank)| {
            (rank != PROC_NULL)
                .then(|| node(names[1], place, rank, old.size() as usize))
                .transpose()
        });
        Ok((checked.collect::<Result<_>>()?, weights))
    };
    let (sources, from) =
        side(indegree, sources, source_weights, ["indegree", "sources", "sourceweights"])?;
    let (destinations, to) = side(
        outdegree,
        destinations,
        destination_weights,
        ["outdegree", "destinations", "destweights"],
    )?;
    ensure!(
        from.is_some() == to.is_some() || sources.is_empty() || destinations.is_empty(),
        ERR_ARG,
        "only one of sourceweights and destweights is MPI_UNWEIGHTED"
    );
    let weights = [from, to].map(|weights| weights.unwrap_or_default().to_vec());
    let is_weighted = from.and(to).is_some() || weights.iter().any(|side| !side.is_empty());
    let shape = Shape::Distributed(is_weighted.then_some(weights));
    new.give(comm.shaped(old.dup()?, shape, [sources, destinations])?)
}

/// Edges are in the order of the ranks that named them, and then of their arrays. So both ends of a repeated edge
/// agree on which is which.
pub unsafe fn create(
    comm: Comm,
    n: c_int,
    sources: *const c_int,
    degrees: *const c_int,
    destinations: *const c_int,
    first_weight: *const c_int,
    info: Info,
    _reorder: c_int,
    new: Out<Comm>,
) -> Result {
    let (old, n) = (info.hints().and(comm.intra())?, n.natural(ERR_ARG, "n")?);
    // SAFETY: the caller's promise.
    let (sources, degrees) =
        unsafe { (array(sources, n, "sources")?, array(degrees, n, "degrees")?) };
    let total =
        degrees.iter().map(|degree| degree.natural(ERR_ARG, "a degree")).sum::<Result<_>>()?;
    // SAFETY: the caller's promise.
    let (destinations, weights) = unsafe {
        (array(destinations, total, "destinations")?, weights(first_weight, total, "weights")?)
    };

    let (nodes, mut destinations) = (old.size() as usize, destinations.iter().enumerate());
    let mut news = BTreeMap::<u32, Vec<Edge>>::new();
    for (place, (&from, &degree)) in sources.iter().zip(degrees).enumerate() {
        let from = node("sources", place, from, nodes)?;
        for (place, &to) in destinations.by_ref().take(degree as usize) {
            let to = node("destinations", place, to, nodes)?;
            let edge = [from, to, weights.map_or(1, |weights| weights[place] as u32)];
            for end in [from].into_iter().chain((to != from).then_some(to)) {
                news.entry(end).or_default().push(edge);
            }
        }
    }
    let edges = exchange(&old.dup()?, news)?;
    let side = |own: usize| -> (Vec<_>, Vec<_>) {
        let mine = edges.values().flatten().filter(|edge| edge[own] == old.rank());
        mine.map(|edge| (Some(edge[1 - own]), edge[2] as c_int)).unzip()
    };
    let ((sources, from), (destinations, to)) = (side(1), side(0));
    let shape = Shape::Distributed(weights.map(|_| [from, to]));
    new.give(comm.shaped(old.dup()?, shape, [sources, destinations])?)
}

/// Sends some ranks their `news`, and returns what others have sent this one, by sender. `comm` serves nothing else.
///
/// No rank knows how many will write to it. So each enters a barrier once its own messages have been received, and
/// goes on receiving until that ends.
fn exchange(comm: &raw::Comm, news: BTreeMap<u32, Vec<Edge>>) -> Result<BTreeMap<u32, Vec<Edge>>> {
    const WHAT: &str = "the edges of a distributed graph";
    let bytes = |first: *mut Edge, count| Buffer::bytes(first.cast(), count * size_of::<Edge>());
    let (runtime, any, mut heard) = (comm.runtime(), comm.pattern(None, None)?, BTreeMap::new());
    let mut receive_until = |awaited: raw::Request| loop {
        let mut found = None;
        runtime.wait_until(&WHAT, || {
            found = found.take().or_else(|| runtime.claim(any));
            found.is_some() || awaited.is_complete()
        })?;
        let Some(message) = found else { return runtime.wait(&WHAT, &awaited) };
        let raw::Status { source, bytes: len, .. } = message.status();
        let edges = heard.entry(source).or_insert(vec![Edge::default(); len / size_of::<Edge>()]);
        // SAFETY: the wait ends when the receive is complete, or the engine has stopped.
        let receive =
            unsafe { runtime.recv_claimed(message, bytes(edges.as_mut_ptr(), edges.len())) }?;
        runtime.wait(&WHAT, &receive)?;
    };
    // The sends read these until they are complete, also if a later one cannot start.
    let news = std::mem::ManuallyDrop::new(news);
    // SAFETY: `news` is freed only after all of them.
    let sends = news.iter().map(|(&to, edges)| unsafe {
        comm.send(bytes(edges.as_ptr().cast_mut(), edges.len()), to, 0, SendMode::Synchronous)
    });
    for send in sends.collect::<Result<Vec<_>, _>>()? {
        receive_until(send)?;
    }
    drop(std::mem::ManuallyDrop::into_inner(news));
    receive_until(comm.start(raw::collective::Barrier)?)?;
    Ok(heard)
}

fn edges<'call>(comm: Comm) -> Result<(&'call Neighbourhood, Option<&'call Weights>)> {
    let topology = comm.topology("distributed graph")?;
    match &topology.shape {
        Shape::Distributed(weights) => Ok((&topology.neighbourhood, weights.as_ref())),
        _ => Err(lacks("distributed graph")),
    }
}

pub fn neighbors_count(
    comm: Comm,
    indegree: Out<c_int>,
    outdegree: Out<c_int>,
    weighted: Out<c_int>,
) -> Result {
    let (neighbourhood, weights) = edges(comm)?;
    indegree.set(neighbourhood.sources.len() as c_int);
    outdegree.set(neighbourhood.destinations.len() as c_int);
    weighted.give(weights.is_some())
}

pub unsafe fn neighbors(
    comm: Comm,
    maxindegree: c_int,
    sources: *mut c_int,
    source_weights: *mut c_int,
    maxoutdegree: c_int,
    destinations: *mut c_int,
    destination_weights: *mut c_int,
) -> Result {
    let (mine, weights) = edges(comm)?;
    let sides = [
        (&mine.sources, maxindegree, sources, source_weights, ["sources", "sourceweights"]),
        (
            &mine.destinations,
            maxoutdegree,
            destinations,
            destination_weights,
            ["destinations", "destweights"],
        ),
    ];
    for (side, (ranks, room, array, first_weight, names)) in sides.into_iter().enumerate() {
        let ranks: Vec<_> =
            ranks.iter().map(|rank| rank.map_or(PROC_NULL, |rank| rank as c_int)).collect();
        // SAFETY: the caller's promise.
        unsafe { fill_some(array, room, &ranks, names[0]) }?;
        if let Some(weights) =
            weights.filter(|_| ![UNWEIGHTED, WEIGHTS_EMPTY].contains(&first_weight))
        {
            // SAFETY: the caller's promise.
            unsafe { fill_some(first_weight, room, &weights[side], names[1]) }?;
        }
    }
    Ok(())
}
