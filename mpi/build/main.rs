//! Turns the tables in `abi/` into the header, the exported symbols, the Fortran bindings and the list of functions.

mod fortran;
mod header;
mod link;
mod manual;
mod rust;
mod table;

use std::{env, fs, io, path::PathBuf};

use table::{Abi, Table};

fn main() -> io::Result<()> {
    let abi = if env!("CARGO_PKG_NAME") == "farside-mpich" { Abi::Mpich } else { Abi::Standard };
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
        Abi::Mpich => {
            println!("cargo::rustc-cfg=mpich");
            link::as_shared_library("libmpi.so.12");
        }
    }

    println!("cargo::rustc-check-cfg=cfg(mpich)");
    // The tables are compiled into this program, so a change to them runs it again.
    println!("cargo::rerun-if-changed=Cargo.toml");
    Ok(())
}
