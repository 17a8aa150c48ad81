//! What a Rust program needs to share its job with a C or Fortran library.
#![allow(unsafe_code)]

use std::error::Error as StdError;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;
use std::sync::{PoisonError, RwLock};

use farside::raw::{self, Object};

use crate::abi::{COMM_WORLD, Comm, THREAD_MULTIPLE};
use crate::argument::Out;
use crate::error::{Error, Result};
use crate::{comm, environment};

/// Keeps the safe functions here, which use handles, from meeting the end of [`run`], which frees them.
static HANDLES: RwLock<()> = RwLock::new(());

/// As [`farside::run`], between `MPI_Init_thread` with `MPI_THREAD_MULTIPLE` and `MPI_Finalize`.
///
/// If the program or its library makes those two calls itself, use `farside::run`, before, between or after them.
pub fn run<R>(rank: impl FnOnce(&farside::Comm) -> Result<R, Box<dyn StdError>>) -> R {
    let or_fail = |call, outcome: Result| {
        outcome.unwrap_or_else(|Error(it)| environment::fail(it.class, &it.describe(call)));
    };
    or_fail("MPI_Init_thread", environment::start("MPI_Init_thread", THREAD_MULTIPLE));
    let result = farside::run(rank);
    let _handles = HANDLES.write().unwrap_or_else(PoisonError::into_inner);
    let _call = environment::runtime().ok().and_then(|it| it.time("MPI_Finalize", || None));
    or_fail("MPI_Finalize", environment::finalize());
    result
}

fn with_handles<T>(work: impl FnOnce() -> Result<T>) -> farside::Result<T> {
    let _handles = HANDLES.read().unwrap_or_else(PoisonError::into_inner);
    let outcome = environment::runtime().and_then(|_| work());
    outcome.map_err(|Error(it)| farside::Error::new(farside::ErrorClass::Communicator, it.message))
}

/// An `MPI_Comm` for a [`farside::Comm`], which is freed when this is dropped.
///
/// Both are the same communicator: a message that one sends, the other can receive, and their collectives count
/// as one sequence. That of all ranks is `MPI_COMM_WORLD`.
#[derive(Debug)]
pub struct MpiComm {
    handle: Comm,
    /// A callback of its attributes may count on its thread.
    thread: PhantomData<*const ()>,
}

impl MpiComm {
    /// It is not collective, and fails unless MPI is initialised.
    pub fn new(comm: &farside::Comm) -> farside::Result<Self> {
        let comm = raw::untyped(comm);
        let handle = with_handles(|| match comm.object() {
            Object::WORLD => Ok(COMM_WORLD),
            _ => COMM_WORLD.child(Some(comm), None),
        })?;
        Ok(Self { handle, thread: PhantomData })
    }

    /// The `MPI_Comm`, to pass to C. A library that keeps it needs this to live as long.
    pub fn as_raw(&self) -> *mut c_void {
        ptr::without_provenance_mut(self.handle.bits())
    }

    /// Its number in Fortran, as from `MPI_Comm_c2f`.
    pub fn as_fortran(&self) -> std::ffi::c_int {
        crate::handle::to_int(self.handle)
    }
}

impl Drop for MpiComm {
    fn drop(&mut self) {
        if self.handle != COMM_WORLD {
            // SAFETY: the pointer is to a field. If C has freed the handle, or MPI has ended, nothing is left to do.
            let _ = with_handles(|| comm::free(unsafe { Out::new(&raw mut self.handle, "comm") }?));
        }
    }
}

/// The communicator behind an `MPI_Comm`, in the job of `world`. It stays usable if the handle is freed.
///
/// It is not collective. An intercommunicator is an error, as is a handle that is null, freed or made up.
///
/// # Safety
/// No other thread frees `handle` during the call.
pub unsafe fn comm_from_raw(
    world: &farside::Comm,
    handle: *mut c_void,
) -> farside::Result<farside::Comm> {
    with_handles(|| Ok(raw::typed(Comm::from(handle.addr()).intra()?, world)))
}
