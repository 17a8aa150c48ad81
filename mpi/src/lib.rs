//! MPI's C functions on Farside, with the MPI 5.0 standard ABI or with MPICH's.
//!
//! The shared libraries are made from this crate. A Rust program that depends on it has those functions in its own
//! executable, so the C and Fortran libraries that it links share its runtime. `docs/rust.md` says how to link them.
//!
//! ```no_run
//! unsafe extern "C" {
//!     fn solve(comm: *mut std::ffi::c_void);
//! }
//! # #[unsafe(export_name = "solve")] extern "C" fn stand_in(_: *mut std::ffi::c_void) {}
//!
//! farside_mpi::run(|world| {
//!     let row = farside_mpi::MpiComm::new(&world.split(world.rank() / 4, 0)?)?;
//!     // SAFETY: `solve` takes a communicator, and keeps it only for the call.
//!     unsafe { solve(row.as_raw()) };
//!     Ok(())
//! });
//! ```
//!
//! # For people who change it
//!
//! This crate checks arguments, keeps handles and reports errors; the work is done in
//! `farside::raw`. The table in `abi/functions.txt` names the Rust function behind each C function,
//! and the build makes the exported symbols and `mpi.h` from it. To support another function, write
//! it in the module of its chapter and add `= module::name` to its line.
//!
//! An `unsafe fn` here asks of its caller what MPI asks of a program: that each buffer and array is
//! as large as its count says, and stays valid for as long as the operation uses it. `SAFETY`
//! comments call this *the caller's promise*.
#![allow(clippy::too_many_arguments, reason = "MPI sets the signatures")]

#[doc(hidden)]
pub mod abi;

mod abi_query;
mod argument;
mod attribute;
mod collective;
mod comm;
mod counter;
mod datatype;
mod environment;
mod errhandler;
mod error;
mod error_code;
mod exports;
mod file;
mod fortran;
mod group;
mod handle;
mod hardware;
mod info;
mod message;
#[cfg(mpich)]
mod mpich;
mod op;
mod request;
#[cfg(not(mpich))]
mod rust;
mod status;
mod topology;
mod window;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(not(mpich))]
pub use rust::{MpiComm, comm_from_raw, run};

/// Locks `mutex` even after a panic, which has already been reported as `MPI_ERR_INTERN`.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(all(test, not(mpich)))]
mod tests {
    use std::{env, fs};

    #[test]
    fn the_manual_lists_the_functions_of_the_table() {
        let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/mpi-functions.md");
        let generated = include_str!(concat!(env!("OUT_DIR"), "/mpi-functions.md"));
        if env::var_os("UPDATE_DOCS").is_some() {
            fs::write(page, generated).unwrap();
        }
        assert!(fs::read_to_string(page).unwrap() == generated, "run this test with UPDATE_DOCS=1");
    }
}
