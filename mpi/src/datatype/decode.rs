//! Envelope and contents: the call that made a datatype.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use super::construct::Constructor;
use super::{Definition, Origin, TypeObject, predefined};
use crate::abi::*;
use crate::argument::{Integer, Out, check_room, fill};
use crate::error::{Result, bail, ensure};
use crate::handle::Handle;

impl Definition {
    /// The call, and the types that were passed to it.
    fn call(&self) -> Option<(&Constructor, &[Arc<Definition>])> {
        match &self.origin {
            Origin::Named(_) => None,
            Origin::Built(call) if self.is_predefined() => Some((call, &[])),
            Origin::Built(call) => Some((call, &call.types)),
        }
    }

    /// The handle of a predefined type, or a new one that the program frees.
    pub fn handle(self: &Arc<Self>) -> Result<Datatype> {
        match &self.origin {
            Origin::Named(named) => Ok(named.handle),
            Origin::Built(call) if self.is_predefined() => {
                predefined::f90(call.combiner, &call.integers)
            }
            Origin::Built(_) => Datatype::new(TypeObject::new(Arc::clone(self), true)),
        }
    }
}

/// The numbers of integers, addresses, large counts and datatypes.
fn lengths(definition: &Definition) -> [usize; 4] {
    definition.call().map_or([0; 4], |(call, types)| {
        [call.integers.len(), call.addresses.len(), call.counts.len(), types.len()]
    })
}

fn without_large_counts<'call>(datatype: Datatype) -> Result<&'call Definition> {
    let definition = datatype.definition()?;
    ensure!(
        lengths(definition)[2] == 0,
        ERR_TYPE,
        "the datatype was made with large counts; use the _c form of this function"
    );
    Ok(definition)
}

pub fn envelope(
    datatype: Datatype,
    integers: Out<c_int>,
    addresses: Out<c_int>,
    types: Out<c_int>,
    combiner: Out<c_int>,
) -> Result {
    let definition = without_large_counts(datatype)?;
    let [integer_count, address_count, _, type_count] = lengths(definition);
    integers.set(c_int::exactly(integer_count, "the number of integers")?);
    addresses.set(address_count as c_int);
    types.set(type_count as c_int);
    combiner.give(definition.combiner())
}

pub fn envelope_c(
    datatype: Datatype,
    integers: Out<Count>,
    addresses: Out<Count>,
    counts: Out<Count>,
    types: Out<Count>,
    combiner: Out<c_int>,
) -> Result {
    let definition = datatype.definition()?;
    for (out, length) in [integers, addresses, counts, types].into_iter().zip(lengths(definition)) {
        out.set(length as Count);
    }
    combiner.give(definition.combiner())
}

pub unsafe fn contents(
    datatype: Datatype,
    max_integers: c_int,
    max_addresses: c_int,
    max_types: c_int,
    integers: *mut c_int,
    addresses: *mut Aint,
    types: *mut Datatype,
) -> Result {
    without_large_counts(datatype)?;
    let [max_integers, max_addresses, max_types] =
        [max_integers, max_addresses, max_types].map(Count::from);
    // SAFETY: the caller's promise, and there are no large counts.
    unsafe {
        contents_c(
            datatype,
            max_integers,
            max_addresses,
            0,
            max_types,
            integers,
            addresses,
            ptr::null_mut(),
            types,
        )
    }
}

pub unsafe fn contents_c(
    datatype: Datatype,
    max_integers: Count,
    max_addresses: Count,
    max_counts: Count,
    max_types: Count,
    integers: *mut c_int,
    addresses: *mut Aint,
    counts: *mut Count,
    types: *mut Datatype,
) -> Result {
    let Some((call, inner)) = datatype.definition()?.call() else {
        bail!(
            ERR_TYPE,
            "a named datatype has no contents; look at the combiner from MPI_Type_get_envelope first"
        );
    };
    check_room(types, max_types, inner.len(), "datatypes")?;
    // SAFETY: the caller's promise.
    unsafe {
        fill(integers, max_integers, &call.integers, "integers")?;
        fill(addresses, max_addresses, &call.addresses, "addresses")?;
        fill(counts, max_counts, &call.counts, "large_counts")?;
        fill(
            types,
            max_types,
            &inner.iter().map(Definition::handle).collect::<Result<Vec<_>>>()?,
            "datatypes",
        )
    }
}
