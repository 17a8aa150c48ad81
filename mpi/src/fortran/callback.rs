//! Error handlers and generalized requests whose callbacks are Fortran's subroutines.

use std::ffi::{c_int, c_void};

use crate::abi::*;
use crate::argument::{self, Out};
use crate::errhandler;
use crate::error::Result;
use crate::handle::{Handle, to_int};
use crate::request::generalized;

pub fn create_errhandler<H: Handle>(
    subroutine: Option<unsafe extern "C" fn(*mut c_int, *mut c_int)>,
    handler: Out<Errhandler>,
) -> Result {
    let subroutine = subroutine.ok_or_else(|| argument::null("the function"))?;
    // SAFETY: the program registered the subroutine as a handler for this type of object.
    let call = move |object: H, mut code| unsafe { subroutine(&mut to_int(object), &mut code) };
    handler.give(errhandler::calling(call)?)
}

type Query = unsafe extern "C" fn(*mut Aint, *mut Status, *mut c_int);
type Free = unsafe extern "C" fn(*mut Aint, *mut c_int);
type Cancel = unsafe extern "C" fn(*mut Aint, *mut c_int, *mut c_int);

/// The state of the C callbacks that stand in for the subroutines. It is freed with the request.
struct Subroutines {
    query: Query,
    free: Free,
    cancel: Cancel,
    state: Aint,
}

/// The `ierror` that a subroutine sets.
fn ierror(call: impl FnOnce(&mut c_int)) -> c_int {
    let mut code = SUCCESS;
    call(&mut code);
    code
}

unsafe extern "C" fn query(state: *mut c_void, status: *mut Status) -> c_int {
    let it = state.cast::<Subroutines>();
    // SAFETY: `start_grequest` gave this state, and `free` comes last.
    ierror(|code| unsafe { ((*it).query)(&raw mut (*it).state, status, code) })
}

unsafe extern "C" fn cancel(state: *mut c_void, mut complete: c_int) -> c_int {
    let it = state.cast::<Subroutines>();
    // SAFETY: `start_grequest` gave this state, and `free` comes last.
    ierror(|code| unsafe { ((*it).cancel)(&raw mut (*it).state, &mut complete, code) })
}

unsafe extern "C" fn free(state: *mut c_void) -> c_int {
    // SAFETY: `start_grequest` made this state from a box, and a request is freed once.
    ierror(|code| unsafe {
        let mut it = Box::from_raw(state.cast::<Subroutines>());
        (it.free)(&mut it.state, code)
    })
}

pub fn start_grequest(
    query_fn: Option<Query>,
    free_fn: Option<Free>,
    cancel_fn: Option<Cancel>,
    state: Aint,
    request: Out<Request>,
) -> Result {
    let given =
        || Some(Subroutines { query: query_fn?, free: free_fn?, cancel: cancel_fn?, state });
    let state = Box::into_raw(given().ok_or_else(|| argument::null("a callback"))?.into());
    generalized::start(Some(query), Some(free), Some(cancel), state.cast(), request)
        // SAFETY: there is no request, so nothing else has the box.
        .inspect_err(|_| drop(unsafe { Box::<Subroutines>::from_raw(state) }))
}
