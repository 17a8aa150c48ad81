//! The datatype functions that MPI 3.0 removed, and that MPICH still has. The `narrow` ones are Fortran's.

use std::ffi::{c_int, c_void};

use crate::abi::*;
use crate::argument::{Integer, Out, array};
use crate::datatype::construct;
use crate::errhandler::Scope;
use crate::error::{Result, error};

fn give<N: Integer>(variable: Out<N>, bytes: Aint, name: &str) -> Result {
    variable.give(N::try_from(bytes as Count).map_err(|_| {
        error!(
            ERR_VALUE_TOO_LARGE,
            "the {name} is {bytes}, which a default integer cannot hold; MPI_GET_ADDRESS and \
             MPI_TYPE_GET_EXTENT take a wider one"
        )
    })?)
}

pub fn extent(datatype: Datatype, extent: Out<impl Integer>) -> Result {
    give(extent, datatype.definition()?.shape().extent(), "extent")
}

pub fn lower_bound(datatype: Datatype, bound: Out<impl Integer>) -> Result {
    give(bound, datatype.definition()?.shape().lower_bound(), "lower bound")
}

pub fn upper_bound(datatype: Datatype, bound: Out<impl Integer>) -> Result {
    let shape = datatype.definition()?.shape();
    give(bound, shape.lower_bound() + shape.extent(), "upper bound")
}

/// Few addresses fit. As with MPICH, the program gets the low bits, whose differences are right, and an
/// error that no handler hears of.
pub fn narrow_address(location: *const c_void, address: Out<c_int>) -> Result {
    let wide = location.expose_provenance() as Aint;
    address.set(wide as c_int);
    give(address, wide, "address").map_err(|error| error.on(Scope::Tool))
}

pub fn narrow_hvector(
    count: c_int,
    length: c_int,
    stride: c_int,
    old: Datatype,
    new: Out<Datatype>,
) -> Result {
    construct::hvector(count, length, stride as Aint, old, new)
}

unsafe fn widen(count: c_int, bytes: *const c_int) -> Result<Vec<Aint>> {
    // SAFETY: the caller's promise.
    let bytes = unsafe { array(bytes, count.count("count")?, "displacements") }?;
    Ok(bytes.iter().map(|&at| at as Aint).collect())
}

pub unsafe fn narrow_hindexed(
    count: c_int,
    lengths: *const c_int,
    bytes: *const c_int,
    old: Datatype,
    new: Out<Datatype>,
) -> Result {
    // SAFETY: the caller's promise, and the copy is as long as its original.
    unsafe { construct::hindexed(count, lengths, widen(count, bytes)?.as_ptr(), old, new) }
}

pub unsafe fn narrow_structure(
    count: c_int,
    lengths: *const c_int,
    bytes: *const c_int,
    types: *const Datatype,
    new: Out<Datatype>,
) -> Result {
    // SAFETY: the caller's promise, and the copy is as long as its original.
    unsafe { construct::structure(count, lengths, widen(count, bytes)?.as_ptr(), types, new) }
}
