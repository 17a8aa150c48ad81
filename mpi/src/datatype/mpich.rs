//! Where the datatypes of MPICH's ABI are not the standard's: more named ones, and the bounds of a struct.

use std::sync::Arc;

use farside::{Datatype as Shape, Primitive};

use super::predefined::Named;
use super::{Definition, Origin};
use crate::abi::*;
use crate::argument::Integer;
use crate::error::{Result, error};

static FLOAT16: Named =
    Named { handle: X_C_FLOAT16, name: "MPIX_C_FLOAT16", primitive: Primitive::F16 };
static MARKERS: [Named; 2] = [
    Named { handle: LB, name: "MPI_LB", primitive: Primitive::Byte },
    Named { handle: UB, name: "MPI_UB", primitive: Primitive::Byte },
];

pub fn define() -> Result {
    let nothing = Shape::contiguous(0, &Primitive::Byte.into()).expect("it is small");
    MARKERS.iter().try_for_each(|marker| marker.define(nothing.clone()))?;
    FLOAT16.define(FLOAT16.primitive.into())
}

fn marker(definition: &Definition) -> Option<Datatype> {
    match definition.origin {
        Origin::Named(&Named { handle: handle @ (LB | UB), .. }) => Some(handle),
        _ => None,
    }
}

/// Gives a struct the bounds that MPICH would, on which a program that was built with it may rely.
///
/// Every field counts, resized or not. The extent is padded unless all fields have one type. The last
/// `MPI_LB` and `MPI_UB` then set their bound, in this struct only. `shapes` are those of `types`.
pub fn bound(
    plain: &Shape,
    (lengths, starts): (&[impl Integer], &[impl Integer]),
    types: &[Arc<Definition>],
    shapes: &[Shape],
) -> Result<Shape> {
    let (mut span, mut marked) = (None::<(i128, i128)>, (None, None));
    for (at, shape) in shapes.iter().enumerate() {
        let (length, start) = (i128::from(lengths[at].wide()), i128::from(starts[at].wide()));
        match marker(&types[at]) {
            Some(LB) => marked.0 = Some(start),
            Some(_) => marked.1 = Some(start),
            None if length > 0 => {
                let (first, extent) = (start + shape.lower_bound() as i128, shape.extent() as i128);
                let last = first + (length - 1) * extent;
                let (lower, upper) = (first.min(last), first.max(last) + extent);
                span = Some(span.map_or((lower, upper), |it| (it.0.min(lower), it.1.max(upper))));
            }
            None => {}
        }
    }
    let (lower, mut upper) = span.unwrap_or_default();
    let mut data = types.iter().filter(|it| marker(it).is_none());
    let is_mixed = data.next().is_some_and(|first| data.any(|it| !Arc::ptr_eq(it, first)));
    let excess = (upper - lower) % plain.alignment() as i128;
    if is_mixed && excess != 0 {
        upper += plain.alignment() as i128 - excess;
    }
    let (lower, upper) = (marked.0.unwrap_or(lower), marked.1.unwrap_or(upper));
    let (lower, extent) = (isize::try_from(lower).ok().zip(isize::try_from(upper - lower).ok()))
        .ok_or_else(|| error!(ERR_ARG, "the bounds {lower} and {upper} do not fit in 63 bits"))?;
    Ok(Shape::resized(lower, extent, plain).map_err(farside::Error::from)?)
}
