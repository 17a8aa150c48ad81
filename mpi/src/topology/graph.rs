//! Graph topologies, of which every rank holds the whole.
#![allow(unsafe_code)]

use std::ffi::c_int;

use super::{Shape, fill_some, lacks, node};
use crate::abi::*;
use crate::argument::{Integer, Out, array};
use crate::error::{Result, ensure};

pub struct Graph {
    /// For each node, where its edges end.
    index: Vec<c_int>,
    edges: Vec<c_int>,
}

impl Graph {
    /// The graph of the arguments, and the caller's rank in it.
    unsafe fn read(
        comm: Comm,
        nnodes: c_int,
        index: *const c_int,
        edges: *const c_int,
    ) -> Result<(Self, Option<c_int>)> {
        let (comm, nodes) = (comm.intra()?, nnodes.natural(ERR_ARG, "nnodes")?);
        let (rank, size) = (comm.rank() as c_int, comm.size() as c_int);
        ensure!(
            nnodes <= size,
            ERR_ARG,
            "nnodes is {nodes}, but the communicator has {size} ranks"
        );
        // SAFETY: the caller's promise.
        let (index, mut total) = (unsafe { array(index, nodes, "index") }?, 0);
        for (place, &end) in index.iter().enumerate() {
            ensure!(end >= total, ERR_ARG, "index[{place}] is {end}, but must be at least {total}");
            total = end;
        }
        // SAFETY: the caller's promise.
        let edges = unsafe { array(edges, total as usize, "edges") }?;
        for (place, &to) in edges.iter().enumerate() {
            node("edges", place, to, nodes)?;
        }
        Ok((Self { index: index.into(), edges: edges.into() }, (rank < nnodes).then_some(rank)))
    }

    fn of<'call>(comm: Comm) -> Result<&'call Self> {
        match &comm.topology("graph")?.shape {
            Shape::Graph(graph) => Ok(graph),
            _ => Err(lacks("graph")),
        }
    }

    fn neighbours(&self, rank: c_int) -> Result<&[c_int]> {
        let (at, nodes) = (rank as usize, self.index.len());
        ensure!(at < nodes, ERR_RANK, "rank is {rank}, but the graph has {nodes} nodes");
        let start = self.index[..at].last().unwrap_or(&0);
        Ok(&self.edges[*start as usize..self.index[at] as usize])
    }
}

pub unsafe fn create(
    comm: Comm,
    nnodes: c_int,
    index: *const c_int,
    edges: *const c_int,
    _reorder: c_int,
    new: Out<Comm>,
) -> Result {
    // SAFETY: the caller's promise.
    let (graph, rank) = unsafe { Graph::read(comm, nnodes, index, edges) }?;
    let Some((nodes, rank)) = comm.intra()?.split(rank.map(|_| 0), 0)?.zip(rank) else {
        return new.give(COMM_NULL);
    };
    let neighbours: Vec<_> = graph.neighbours(rank)?.iter().map(|&to| Some(to as u32)).collect();
    new.give(comm.shaped(nodes, Shape::Graph(graph), [neighbours.clone(), neighbours])?)
}

pub unsafe fn map(
    comm: Comm,
    nnodes: c_int,
    index: *const c_int,
    edges: *const c_int,
    rank: Out<c_int>,
) -> Result {
    // SAFETY: the caller's promise.
    rank.give(unsafe { Graph::read(comm, nnodes, index, edges) }?.1.unwrap_or(UNDEFINED))
}

pub fn dims_get(comm: Comm, nnodes: Out<c_int>, nedges: Out<c_int>) -> Result {
    let graph = Graph::of(comm)?;
    nnodes.set(graph.index.len() as c_int);
    nedges.give(graph.edges.len() as c_int)
}

pub unsafe fn get(
    comm: Comm,
    maxindex: c_int,
    maxedges: c_int,
    index: *mut c_int,
    edges: *mut c_int,
) -> Result {
    let graph = Graph::of(comm)?;
    // SAFETY: the caller's promise.
    unsafe {
        fill_some(index, maxindex, &graph.index, "index")?;
        fill_some(edges, maxedges, &graph.edges, "edges")
    }
}

pub fn neighbors_count(comm: Comm, rank: c_int, count: Out<c_int>) -> Result {
    count.give(Graph::of(comm)?.neighbours(rank)?.len() as c_int)
}

pub unsafe fn neighbors(comm: Comm, rank: c_int, room: c_int, neighbors: *mut c_int) -> Result {
    // SAFETY: the caller's promise.
    unsafe { fill_some(neighbors, room, Graph::of(comm)?.neighbours(rank)?, "neighbors") }
}
