//! The datatype functions that MPI 3.0 removed, and that MPICH still has. The `narrow` ones are Fortran's.

use std::ffi::{c_int, c_void};

use crate::abi::*;
use crate::argument::{Integer, Out, array};
use crate::datatype::construct::{self, Listed};
use crate::error::{Result, error};
use crate::handle::Handle;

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

/// A struct among whose fields `MPI_LB` and `MPI_UB` may be. Then it is the struct of the others, resized.
pub unsafe fn structure<N: Listed, A: Listed>(
    count: N,
    lengths: *const N,
    bytes: *const A,
    types: *const Datatype,
    new: Out<Datatype>,
) -> Result {
    // SAFETY: the caller's promise.
    let fields = unsafe { array(types, count.count("count")?, "types") }?;
    let is_marker = |field: &Datatype| matches!(*field, LB | UB);
    if !fields.iter().any(is_marker) {
        // SAFETY: the caller's promise.
        return unsafe { construct::structure(count, lengths, bytes, types, new) };
    }
    // SAFETY: the caller's promise.
    let (lengths, bytes) = unsafe { construct::blocks(count, lengths, bytes) }?;
    let all = || lengths.iter().zip(bytes).zip(fields).map(|((n, at), field)| (*n, *at, *field));
    let marks = |marker| {
        let given = all().filter(move |&(length, _, field)| field == marker && length.wide() > 0);
        given.map(|(_, at, _)| at.wide() as Aint)
    };
    let (lengths, bytes, types): (Vec<_>, Vec<_>, Vec<_>) =
        all().filter(|(.., field)| !is_marker(field)).collect();
    let (count, mut data) = (N::or_undefined(types.len()), DATATYPE_NULL);
    // SAFETY: each array has `count` values, and `data` outlives the call.
    unsafe {
        let data = Out::new(&raw mut data, "newtype")?;
        construct::structure(count, lengths.as_ptr(), bytes.as_ptr(), types.as_ptr(), data)?;
    }
    let shape = data.definition()?.shape();
    let lower = marks(LB).min().unwrap_or(shape.lower_bound());
    let upper = marks(UB).max().unwrap_or(shape.lower_bound() + shape.extent());
    let extent = upper.checked_sub(lower);
    let resized = extent
        .ok_or_else(|| error!(ERR_ARG, "the bounds {lower} and {upper} are too far apart"))
        .and_then(|extent| construct::resized(data, lower, extent, new));
    data.remove().and(resized)
}

pub fn narrow_address(location: *const c_void, address: Out<c_int>) -> Result {
    give(address, location.expose_provenance() as Aint, "address")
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
    unsafe { structure(count, lengths, widen(count, bytes)?.as_ptr(), types, new) }
}
