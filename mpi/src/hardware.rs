//! The hardware under a rank, and communicators of the ranks that share a part of it.

use std::ffi::c_int;

use crate::abi::*;
use crate::argument::Out;
use crate::environment;
use crate::error::{Result, bail};

/// Shared memory is the one resource that Farside splits by. As MPI allows, any other gives `MPI_COMM_NULL`.
pub fn split_type(comm: Comm, kind: c_int, key: c_int, info: Info, new: Out<Comm>) -> Result {
    let hints = info.hints()?;
    let joins = match kind {
        COMM_TYPE_SHARED => true,
        COMM_TYPE_HW_GUIDED | COMM_TYPE_RESOURCE_GUIDED => hints
            .get("mpi_hw_resource_type")
            .is_some_and(|resource| resource == "mpi_shared_memory"),
        COMM_TYPE_HW_UNGUIDED | UNDEFINED => false,
        _ => bail!(
            ERR_ARG,
            "split_type is {kind}, but must be MPI_UNDEFINED or one of the MPI_COMM_TYPE_ constants"
        ),
    };
    new.give(comm.child(comm.raw()?.split_shared(joins, key)?, None)?)
}

pub fn resource_info(info: Out<Info>) -> Result {
    environment::runtime()?;
    info.give(Info::of([("mpi_shared_memory", "true")])?)
}
