//! Attributes as Fortran sees them: integers of an address's size, or of the default size in MPI-1's calls.

use std::ffi::c_int;

use crate::abi::*;
use crate::argument::{self, Integer, Out};
use crate::attribute::{self, Annotated, Value};
use crate::error::Result;
use crate::handle::to_int;

type CopyFunction<N> =
    unsafe extern "C" fn(*mut c_int, *mut c_int, *mut N, *mut N, *mut N, *mut c_int, *mut c_int);
type DeleteFunction<N> = unsafe extern "C" fn(*mut c_int, *mut c_int, *mut N, *mut N, *mut c_int);

/// The low bits of `value`, as many as fit.
fn truncate<N: Integer>(value: Aint) -> N {
    let fitting = N::try_from(value as Count).or(N::try_from((value as c_int).into()));
    fitting.ok().expect("every integer holds an int")
}

pub fn set(object: impl Annotated, key: c_int, value: impl Integer) -> Result {
    attribute::store(object, key, Value::integer(value.wide() as Aint))
}

pub fn get<H: Annotated, N: Integer>(
    object: H,
    key: c_int,
    value: Out<N>,
    flag: Out<c_int>,
) -> Result {
    let key = key_in_c(key);
    let found = match H::predefined_attribute(object.get()?, key) {
        // SAFETY: C is given the address of a value of this type, which lasts as long as the object.
        Some(found) => found.map(|address| unsafe {
            match key {
                WIN_BASE => address.expose_provenance() as Aint,
                WIN_SIZE => *address.cast::<Aint>(),
                _ => *address.cast::<c_int>() as Aint,
            }
        }),
        None => attribute::value(object, key)?.map(|value| value.in_fortran()),
    };
    if let Some(found) = found {
        value.set(truncate(found));
    }
    flag.give(found.is_some())
}

pub fn create_keyval<H: Annotated, N: Integer + PartialEq>(
    copy: Option<CopyFunction<N>>,
    delete: Option<DeleteFunction<N>>,
    keyval: Out<c_int>,
    state: N,
) -> Result {
    let (copy, delete) = copy.zip(delete).ok_or_else(|| argument::null("a callback"))?;
    let copy = move |object: H, mut key, value: &Value| {
        let (old, mut new) = (truncate::<N>(value.in_fortran()), N::from(0));
        let (mut flag, mut code) = (0, SUCCESS);
        // SAFETY: the program registered the subroutine for this key and type of object.
        unsafe {
            copy(
                &mut to_int(object),
                &mut key,
                &mut { state },
                &mut { old },
                &mut new,
                &mut flag,
                &mut code,
            )
        };
        let copy = || if new == old { value.clone() } else { Value::integer(new.wide() as Aint) };
        (code, (flag != 0).then(copy))
    };
    let delete = move |object: H, mut key, value: &Value| {
        let (mut value, mut code) = (truncate(value.in_fortran()), SUCCESS);
        // SAFETY: the program registered the subroutine for this key and type of object.
        unsafe { delete(&mut to_int(object), &mut key, &mut value, &mut { state }, &mut code) };
        code
    };
    keyval.give(attribute::new_key(copy, delete))
}
