//! The predefined datatypes, and the calls that choose among them.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use farside::Primitive::{self, *};
use farside::raw::{WIDE_CHAR, with_mpi_names};

use super::construct::Constructor;
use super::{Definition, Origin, Signature, TypeObject};
use crate::abi::*;
use crate::argument::Out;
use crate::attribute::Annotated;
use crate::error::{Result, bail, ensure, error};
use crate::handle::Handle;
use crate::lock;

/// The value of `MPIX_TYPECLASS_LOGICAL` in other libraries with this ABI.
const TYPECLASS_LOGICAL: c_int = 191;

pub struct Named {
    pub handle: Datatype,
    pub name: &'static str,
    pub primitive: Primitive,
}

macro_rules! named {
    ($($primitive:ident: $($handle:ident)+;)+) => {
        static NAMED: &[Named] = &[
            $($(Named { handle: $handle, name: concat!("MPI_", stringify!($handle)), primitive: $primitive },)+)+
        ];
    };
}

with_mpi_names!(named);

/// The element and the size of each predefined type, by its handle. The size is 0 if it has padding.
static UNPADDED: [(Primitive, u8); NAMED_TYPES.end - NAMED_TYPES.start] = {
    let (mut table, mut index) = ([(Primitive::Byte, 0); _], 0);
    while index < NAMED.len() {
        let Named { handle, primitive, .. } = NAMED[index];
        if primitive.size() == primitive.extent() && handle.bits() < NAMED_TYPES.end {
            table[handle.bits() - NAMED_TYPES.start] = (primitive, primitive.size() as u8);
        }
        index += 1;
    }
    table
};

impl Datatype {
    /// The element and its size, if this type is predefined and has no padding. Otherwise there is
    /// none, or its size is 0.
    #[inline(always)]
    pub(crate) fn unpadded(self) -> Option<(Primitive, u8)> {
        UNPADDED.get(self.bits().wrapping_sub(NAMED_TYPES.start)).copied()
    }
}

/// Each pair type, with the types of its value and its index.
const PAIRS: [(Datatype, [Datatype; 2]); 9] = [
    (FLOAT_INT, [FLOAT, INT]),
    (DOUBLE_INT, [DOUBLE, INT]),
    (LONG_INT, [LONG, INT]),
    (SHORT_INT, [SHORT, INT]),
    (LONG_DOUBLE_INT, [LONG_DOUBLE, INT]),
    (_2INT, [INT, INT]),
    (_2INTEGER, [INTEGER, INTEGER]),
    (_2REAL, [REAL, REAL]),
    (_2DOUBLE_PRECISION, [DOUBLE_PRECISION, DOUBLE_PRECISION]),
];

/// Fortran's kinds of integer, with their decimal range.
const INTEGERS: [(Datatype, c_int); 5] =
    [(INTEGER1, 2), (INTEGER2, 4), (INTEGER4, 9), (INTEGER8, 18), (INTEGER16, 38)];
/// Fortran's kinds of real and complex, with their decimal precision and range.
const REALS: [([Datatype; 2], c_int, c_int); 4] = [
    ([REAL4, COMPLEX8], 6, 37),
    ([REAL8, COMPLEX16], 15, 307),
    ([LONG_DOUBLE, C_LONG_DOUBLE_COMPLEX], 18, 4931),
    ([REAL16, COMPLEX32], 33, 4931),
];

impl Named {
    /// The value and index of a pair.
    fn halves(&self) -> Option<[Datatype; 2]> {
        PAIRS.iter().find(|(pair, _)| *pair == self.handle).map(|&(_, halves)| halves)
    }

    /// Makes its handle usable.
    pub(super) fn define(&'static self, datatype: farside::Datatype) -> Result {
        let signature = match self.halves() {
            // The pairs are listed after their halves.
            Some([value, index]) => {
                let halves = [value.definition()?, index.definition()?];
                Signature::of_fields(halves.into_iter().map(|half| (1, &**half)))
            }
            None => Signature::Basic(self),
        };
        let definition = Definition { datatype, signature, origin: Origin::Named(self) };
        self.handle.define(TypeObject::new(definition.into(), true));
        self.handle.notes()?.name = self.name.replace("__", "_").into();
        Ok(())
    }
}

pub fn define() -> Result {
    #[cfg(mpich)]
    super::mpich::define()?;
    NAMED.iter().try_for_each(|named| named.define(named.primitive.into()))
}

/// The type of a Fortran 90 constructor. The same arguments always give the same handle.
pub fn f90(combiner: c_int, arguments: &[c_int]) -> Result<Datatype> {
    static MADE: Mutex<BTreeMap<(c_int, Vec<c_int>), Datatype>> = Mutex::new(BTreeMap::new());
    ensure!(
        arguments.iter().any(|&wanted| wanted != UNDEFINED),
        ERR_ARG,
        "neither a precision nor a range is given"
    );
    let kind = match *arguments {
        [range] => INTEGERS.iter().find(|kind| range <= kind.1).map(|kind| kind.0),
        _ => {
            let kind = REALS.iter().find(|kind| arguments[0] <= kind.1 && arguments[1] <= kind.2);
            kind.map(|kind| kind.0[usize::from(combiner == COMBINER_F90_COMPLEX)])
        }
    };
    let kind = kind.ok_or_else(|| {
        error!(ERR_ARG, "no Fortran kind has the decimal precision and range {arguments:?}")
    })?;
    let (kind, key, mut made) = (kind.definition()?, (combiner, arguments.to_vec()), lock(&MADE));
    if let Some(&handle) = made.get(&key) {
        return Ok(handle);
    }
    let handle =
        Constructor::of(combiner, kind).with(arguments).handle(kind.datatype.clone(), true)?;
    made.insert(key, handle);
    Ok(handle)
}

pub fn f90_integer(range: c_int, new: Out<Datatype>) -> Result {
    new.give(f90(COMBINER_F90_INTEGER, &[range])?)
}

pub fn f90_real(precision: c_int, range: c_int, new: Out<Datatype>) -> Result {
    new.give(f90(COMBINER_F90_REAL, &[precision, range])?)
}

pub fn f90_complex(precision: c_int, range: c_int, new: Out<Datatype>) -> Result {
    new.give(f90(COMBINER_F90_COMPLEX, &[precision, range])?)
}

pub fn match_size(class: c_int, size: c_int, datatype: Out<Datatype>) -> Result {
    let kinds: &[Datatype] = match class {
        TYPECLASS_LOGICAL => &[LOGICAL1, LOGICAL2, LOGICAL4, LOGICAL8, LOGICAL16],
        TYPECLASS_INTEGER => &INTEGERS.map(|kind| kind.0),
        TYPECLASS_REAL => &[REAL2, REAL4, REAL8, REAL16],
        TYPECLASS_COMPLEX => &[COMPLEX4, COMPLEX8, COMPLEX16, COMPLEX32],
        _ => bail!(
            ERR_ARG,
            "{class} is not MPI_TYPECLASS_INTEGER, MPI_TYPECLASS_REAL or MPI_TYPECLASS_COMPLEX"
        ),
    };
    for &kind in kinds {
        if usize::try_from(size) == Ok(kind.definition()?.size()) {
            return datatype.give(kind);
        }
    }
    bail!(ERR_ARG, "no type of class {class} has {size} bytes")
}

/// Only the named pairs can be reduced, so any other combination gives `MPI_DATATYPE_NULL`.
pub fn value_index(value: Datatype, index: Datatype, pair: Out<Datatype>) -> Result {
    value.get().and(index.get())?;
    pair.give(
        PAIRS
            .iter()
            .find(|(_, halves)| *halves == [value, index])
            .map_or(DATATYPE_NULL, |&(pair, _)| pair),
    )
}
