//! The C library, as its users meet it: installed in a prefix, and called from C programs under the launcher.

#[path = "../support/mod.rs"]
pub mod support;

mod building;
mod files;
mod fortran;
mod harness;
mod mpich;
mod programs;
mod reports;
mod rust;
mod solvers;
