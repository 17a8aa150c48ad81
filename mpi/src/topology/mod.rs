//! Process topologies. A communicator shares its topology with its duplicates, and no rank is ever reordered.
#![allow(unsafe_code)]

pub mod cartesian;
pub mod distributed;
pub mod graph;

use std::ffi::c_int;
use std::sync::Arc;

use farside::raw;

use crate::abi::*;
use crate::argument::{Integer, Out, fill};
use crate::error::{Error, Result, ensure, error};
use crate::handle::Handle;

pub struct Topology {
    shape: Shape,
    neighbourhood: Arc<Neighbourhood>,
}

enum Shape {
    Grid(cartesian::Grid),
    Graph(graph::Graph),
    /// Its edges are the neighbourhood.
    Distributed(Option<distributed::Weights>),
}

/// The ranks with which this one exchanges blocks, in MPI's order. `None` is `MPI_PROC_NULL`.
pub struct Neighbourhood {
    pub sources: Vec<Option<u32>>,
    pub destinations: Vec<Option<u32>>,
    pub is_cartesian: bool,
}

impl Comm {
    /// The neighbours of this rank, if the communicator has a topology.
    pub fn neighbourhood(self) -> Result<Arc<Neighbourhood>> {
        Ok(Arc::clone(&self.topology("process")?.neighbourhood))
    }

    fn topology<'call>(self, wanted: &str) -> Result<&'call Topology> {
        self.get()?.topology.as_deref().ok_or_else(|| lacks(wanted))
    }

    /// A handle for `comm`, which was made from this communicator, with a topology.
    fn shaped(
        self,
        comm: raw::Comm,
        shape: Shape,
        [sources, destinations]: [Vec<Option<u32>>; 2],
    ) -> Result<Self> {
        let is_cartesian = matches!(shape, Shape::Grid(_));
        let neighbourhood = Arc::new(Neighbourhood { sources, destinations, is_cartesian });
        self.child(Some(comm), Some(Arc::new(Topology { shape, neighbourhood })))
    }
}

fn lacks(wanted: &str) -> Error {
    error!(ERR_TOPOLOGY, "the communicator has no {wanted} topology")
}

/// `name[place]`, which must be the rank of one of so many `nodes`.
fn node(name: &str, place: usize, rank: c_int, nodes: usize) -> Result<u32> {
    ensure!(
        (0..nodes).contains(&(rank as usize)),
        ERR_RANK,
        "{name}[{place}] is {rank}, but the graph has {nodes} nodes"
    );
    Ok(rank as u32)
}

/// Writes as many of `values` as an array of the program has room for.
unsafe fn fill_some(array: *mut c_int, room: c_int, values: &[c_int], name: &str) -> Result {
    let fitting = values.len().min(room.natural(ERR_ARG, &format!("the length of {name}"))?);
    // SAFETY: the caller's promise.
    unsafe { fill(array, room, &values[..fitting], name) }
}

pub fn test(comm: Comm, kind: Out<c_int>) -> Result {
    kind.give(comm.get()?.topology.as_ref().map_or(UNDEFINED, |topology| match topology.shape {
        Shape::Grid(_) => CART,
        Shape::Graph(_) => GRAPH,
        Shape::Distributed(_) => DIST_GRAPH,
    }))
}
