//! Turns the tables in `abi/` into the header, the exported symbols, the Fortran bindings and the list of functions.

mod fortran;
mod header;
mod manual;
mod rust;
mod table;

use std::{env, fs, io, path::PathBuf};

use table::{Abi, Table};

fn main() -> io::Result<()> {
    let (abi, soname) = match env!("CARGO_PKG_NAME") {
        "farside-mpich" => (Abi::Mpich, "libmpi.so.12"),
        _ => (Abi::Standard, "libmpi_abi.so.1"),
    };
    let table = Table::read(abi);
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out.join("mpi.h"), header::render(&table))?;
    fs::write(out.join("constants.rs"), rust::constants(&table))?;
    fs::write(out.join("exports.rs"), rust::exports(&table))?;
    fs::write(out.join("entries.c"), fortran::entries::render(&table, ""))?;
    fs::write(out.join("twins.c"), fortran::entries::render(&table, "P"))?;
    fs::write(out.join("aliases.h"), fortran::entries::library_aliases(&table))?;
    match abi {
        Abi::Standard => {
            fs::write(out.join("mpif.h"), fortran::interfaces::include_file(&table))?;
            fs::write(out.join("modules.f90"), fortran::interfaces::modules(&table))?;
            fs::write(out.join("mpi-functions.md"), manual::render(&table))?;
        }
        Abi::Mpich => println!("cargo::rustc-cfg=mpich"),
    }

    println!("cargo::rustc-check-cfg=cfg(mpich)");
    // The tables are compiled into this program, so a change to them runs it again.
    println!("cargo::rerun-if-changed=Cargo.toml");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname}");
    // Calls within the library bind at link time: no PLT hop, and no profiler sees them.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic-functions");
    Ok(())
}
