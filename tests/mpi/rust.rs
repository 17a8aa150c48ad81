//! A Rust program with a C library, on one runtime.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{ONE_HOST_AND_TWO, PREFIX, ROOT, job, stdout_of, tool};

/// Builds a program of `rust/` against the crates that the install has built, with `libraries` from there or from `folder`.
fn build(name: &str, folder: &Path, libraries: &[&str]) -> PathBuf {
    let (mut rustc, program) = (Command::new("rustc"), folder.join(name));
    rustc
        .args(["--edition=2024", "-Dwarnings", "-o"])
        .arg(&program)
        .arg(format!("{ROOT}/tests/mpi/rust/{name}.rs"));
    let built = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    for name in ["farside", "farside_mpi"] {
        rustc.arg(format!("--extern={name}={}/lib{name}.rlib", built.display()));
    }
    rustc.arg("-L").arg(built.join("deps"));
    for folder in [folder, &PREFIX.join("lib")] {
        rustc.arg("-L").arg(folder).arg(format!("-Clink-arg=-Wl,-rpath,{}", folder.display()));
    }
    stdout_of(rustc.args(libraries.iter().map(|it| format!("-l{it}"))));
    program
}

#[test]
fn rust_and_c_share_one_runtime_whoever_starts_it() {
    let folder = tempfile::tempdir().unwrap();
    let flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", "liblibrary.so"];
    stdout_of(
        tool("mpicc")
            .current_dir(&folder)
            .args(flags)
            .arg(format!("{ROOT}/tests/mpi/rust/library.c")),
    );
    let program = build("program", folder.path(), &["library", "mpi_abi"]);
    for order in ["around", "inside", "across", "by farside_mpi::run"] {
        for hosts in ONE_HOST_AND_TWO {
            let Some(mut job) = job(hosts, &program) else { continue };
            assert_eq!(
                stdout_of(job.arg(order)),
                "ok\n".repeat(hosts.iter().sum::<u32>() as usize),
                "{order}"
            );
        }
    }
}

#[test]
fn a_program_with_two_copies_of_farside_is_told_what_it_needs() {
    let folder = tempfile::tempdir().unwrap();
    let output =
        job(&[2], build("two_copies", folder.path(), &["mpi_abi"])).unwrap().output().unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && text.contains("needs the crate farside-mpi"), "{text}");
}
