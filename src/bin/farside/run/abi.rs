//! Programs that were built for another MPI: how they get Farside's libraries, and what is said when they cannot.

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use elf::{ElfStream, abi::DT_NEEDED, endian::AnyEndian};
use serde::{Deserialize, Serialize};

use super::os;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Abi {
    /// The program finds its own MPI library
    #[default]
    Standard,
    /// A program that was built with MPICH or one of its kin gets Farside's
    Mpich,
}

/// The loader ignores a longer path in `LD_AUDIT`.
const LONGEST_PATH: usize = 254;

/// Under an audit module, libraries that need static thread-local storage get only what is spare, even
/// at the start of a program. This is room for jemalloc and OpenMP, and little enough for a small stack.
const SPARE_STORAGE: &str = "glibc.rtld.optional_static_tls=8192";

/// Has the loader give `command` the libraries with MPICH's ABI that are installed beside this program.
/// `mpi/mpich/audit.c` says how.
pub fn offer_mpich(command: &mut Command) -> Result<()> {
    let program = os::this_program()?;
    let folder = program.ancestors().nth(2).unwrap_or(&program).join("lib/mpich-abi");
    let module = folder.join("farside-audit.so");
    ensure!(module.is_file(), "--abi mpich needs {}, which `make install` makes", module.display());
    let path = module.as_os_str().as_encoded_bytes();
    ensure!(
        path.len() <= LONGEST_PATH && !path.iter().any(|byte| b":;".contains(byte)),
        "the loader cannot take {}: it has more than {LONGEST_PATH} bytes, a colon or a semicolon",
        module.display()
    );
    prepend(command, "LD_AUDIT", module.into());
    prepend(command, "LD_LIBRARY_PATH", folder.into());
    prepend(command, "GLIBC_TUNABLES", SPARE_STORAGE.into());
    // An older loader would take part in every call between libraries that it has bound lazily.
    if os::glibc_version() < [2, 35] && !command.get_envs().any(|it| it.0 == "LD_BIND_NOW") {
        command.env("LD_BIND_NOW", "1");
    }
    Ok(())
}

fn prepend(command: &mut Command, name: &str, mut list: OsString) {
    let given = command.get_envs().find(|it| it.0 == name).and_then(|it| it.1);
    // An empty entry in a search path would mean the working folder.
    if let Some(rest) = given.filter(|it| !it.is_empty()) {
        list.extend([":".as_ref(), rest]);
    }
    command.env(name, list);
}

const FOR_OPEN_MPI: &str = "was built for Open MPI, whose ABI Farside does not have; build it with \
                            Farside's mpicc or mpifort, or with MPICH and use --abi mpich";

fn is_open_mpis(name: &str) -> bool {
    ["libmpi.so.40", "libmpi_mpifh.", "libmpi_usempi", "ompi_"]
        .iter()
        .any(|it| name.starts_with(it))
}

/// Refuses a `program` that is linked with Open MPI. Each of its processes would take itself for a whole job.
pub fn refuse_open_mpi(program: &Path) -> Result<()> {
    let needs_open_mpi = || {
        let mut file = ElfStream::<AnyEndian, _>::open_stream(File::open(program).ok()?).ok()?;
        let needed = file.dynamic().ok()??.iter().filter(|entry| entry.d_tag == DT_NEEDED);
        let places: Vec<_> = needed.map(|entry| entry.d_val() as usize).collect();
        let (_, names) = file.dynamic_symbol_table().ok()??;
        Some(places.into_iter().any(|place| names.get(place).is_ok_and(is_open_mpis)))
    };
    ensure!(needs_open_mpi() != Some(true), "{} {FOR_OPEN_MPI}", program.display());
    Ok(())
}

/// What it means, if a rank's standard error has the loader's complaint about a part of an MPI library.
pub fn explain_loader(abi: Abi, text: &[u8]) -> Option<String> {
    String::from_utf8_lossy(text).lines().find_map(|line| {
        let library = line.split_once(": cannot open shared object file").and_then(|it| it.0.rsplit(' ').next());
        let symbol = line.split_once("undefined symbol: ").and_then(|it| it.1.split([' ', ',']).next());
        let name = library.or(symbol).filter(|name| name.to_lowercase().contains("mpi"))?;
        let is_mpichs = library.is_some() && name.starts_with("libmpi") && name.ends_with(".so.12");
        let meaning = match abi {
            _ if is_open_mpis(name) => FOR_OPEN_MPI.into(),
            _ if is_mpichs && name.contains("cxx") => {
                format!("needs {name}, MPICH's C++ bindings, which Farside does not have")
            }
            Abi::Standard if is_mpichs => "was built for MPICH; run it with --abi mpich".into(),
            Abi::Mpich if symbol.is_some() && name.to_lowercase().contains("f08") => {
                "uses MPICH's mpi_f08, and --abi mpich serves only mpif.h and `use mpi`; build it with \
                 Farside's mpifort".into()
            }
            Abi::Mpich if is_from_mpi(name) => format!("needs {name}, which Farside's MPICH ABI does not have"),
            _ => return None,
        };
        Some(format!("the program {meaning}"))
    })
}

fn is_from_mpi(symbol: &str) -> bool {
    symbol.trim_start_matches(['_', 'P', 'p']).to_lowercase().starts_with("mpi")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loaders_complaints_about_mpi_are_explained_and_no_others() {
        let missing = |name| {
            format!(
                "./a: error while loading shared libraries: {name}: cannot open shared object file: No such file\n"
            )
        };
        let undefined =
            |name| format!("warming up\n./a: symbol lookup error: ./a: undefined symbol: {name}\n");
        let cases = [
            (Abi::Standard, missing("libmpich.so.12"), Some("--abi mpich")),
            (Abi::Standard, missing("libmpi.so.40"), Some("built for Open MPI")),
            (Abi::Mpich, missing("libmpi_usempif08.so.40"), Some("built for Open MPI")),
            (Abi::Mpich, undefined("ompi_mpi_comm_world"), Some("built for Open MPI")),
            (Abi::Mpich, missing("libmpichcxx.so.12"), Some("C++ bindings")),
            (Abi::Mpich, undefined("MPIR_F08_MPI_IN_PLACE"), Some("mpi_f08")),
            (Abi::Mpich, undefined("__mpi_f08_types_MOD_mpi_comm_eq"), Some("mpi_f08")),
            (Abi::Mpich, undefined("MPIR_Err_create_code"), Some("needs MPIR_Err_create_code")),
            (Abi::Mpich, undefined("compile_pattern"), None),
            (Abi::Mpich, missing("libhdf5_mpich.so.103"), None),
            (Abi::Standard, missing("libblas.so.3"), None),
        ];
        for (abi, text, expected) in cases {
            let found = explain_loader(abi, text.as_bytes());
            let agrees = found.as_ref().zip(expected).is_some_and(|(it, words)| it.contains(words));
            assert!(agrees || (found.is_none() && expected.is_none()), "{text}: {found:?}");
        }
    }
}
