//! Turns the tables in `abi/` into the header, the exported symbols, the Fortran bindings and the list of functions.

mod fortran;
mod header;
mod manual;
mod rust;
mod table;

use std::{env, fs, io, path::PathBuf};

fn main() -> io::Result<()> {
    let table = table::Table::read();
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out.join("mpi.h"), header::render(&table))?;
    fs::write(out.join("constants.rs"), rust::constants(&table))?;
    fs::write(out.join("exports.rs"), rust::exports(&table))?;
    fs::write(out.join("mpif.h"), fortran::interfaces::include_file(&table))?;
    fs::write(out.join("modules.f90"), fortran::interfaces::modules(&table))?;
    fs::write(out.join("entries.c"), fortran::entries::render(&table, ""))?;
    fs::write(out.join("twins.c"), fortran::entries::render(&table, "P"))?;
    fs::write(out.join("mpi-functions.md"), manual::render(&table))?;

    println!("cargo::rerun-if-changed=abi");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmpi_abi.so.1");
    // Calls within the library bind at link time: no PLT hop, and no profiler sees them.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic-functions");
    Ok(())
}
