//! The Fortran bindings: the programs in `fortran/` on one host and two, and the ways to build one.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::harness::{ONE_HOST_AND_TWO, PREFIX, ROOT, job, stdout_of, tool};
use crate::support::require;

const STRICT: [&str; 5] = ["-O2", "-Wall", "-Wextra", "-Werror", "-std=f2018"];

fn has_fortran() -> bool {
    require(PREFIX.join("bin/mpifort").exists(), "gfortran 12 or later")
}

fn has(program: &str) -> bool {
    has_fortran() && require(Command::new(program).arg("--version").output().is_ok(), program)
}

/// A folder with the `a.out` of these files of the repository.
fn build(flags: &[&str], sources: &[&str]) -> Option<TempDir> {
    let folder = has_fortran().then(|| tempfile::tempdir().unwrap())?;
    let sources = sources.iter().map(|source| Path::new(ROOT).join(source));
    stdout_of(tool("mpifort").current_dir(&folder).args(flags).args(sources));
    Some(folder)
}

fn passes(flags: &[&str], names: &[&str]) {
    let sources: Vec<_> =
        ["checks.f90"].iter().chain(names).map(|it| format!("tests/mpi/fortran/{it}")).collect();
    let Some(folder) = build(flags, &sources.iter().map(String::as_str).collect::<Vec<_>>()) else {
        return;
    };
    let jobs = ONE_HOST_AND_TWO.iter().filter_map(|hosts| job(hosts, folder.path().join("a.out")));
    for mut command in jobs {
        assert_eq!(stdout_of(command.arg(folder.path())), "ok\n");
    }
}

#[test]
fn every_kind_of_argument_crosses_to_c_and_back() {
    passes(&STRICT, &["arguments.f90"]);
}

#[test]
fn a_call_on_array_sections_does_what_it_does_on_their_copies() {
    passes(&[&STRICT[..], &["-O0"]].concat(), &["sections.f90"]);
}

/// Old code draws warnings with any MPI.
#[test]
fn both_modules_the_include_file_and_c_mix_in_one_program() {
    passes(&["-O2"], &["mixed.f90", "old.f", "mixed.c"]);
}

#[test]
fn the_halo_exchange_gets_every_cell_right() {
    let Some(folder) = build(&STRICT, &["examples/halo.f90"]) else { return };
    for mut command in
        [&[4][..], &[2, 1]].iter().filter_map(|it| job(it, folder.path().join("a.out")))
    {
        assert!(stdout_of(command.args(["6", "9"])).ends_with(" 0 cells wrong\n"));
    }
}

#[test]
fn the_benchmark_compiles_without_warnings() {
    build(&[&STRICT[..], &["-fsyntax-only"]].concat(), &["benches/fortran/sections.f90"]);
}

/// Builds the halo exchange by `commands`, in a folder with one `file`.
fn build_system_finds_it(file: &str, text: &str, commands: &[&[&str]]) {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(format!("{ROOT}/examples/halo.f90"), folder.path().join("halo.f90")).unwrap();
    fs::write(folder.path().join(file), text).unwrap();
    let path = format!("{}/bin:{}", PREFIX.display(), std::env::var("PATH").unwrap());
    for words in commands {
        let mut command = Command::new(words[0]);
        command
            .current_dir(&folder)
            .env("PATH", &path)
            .env("PKG_CONFIG_LIBDIR", PREFIX.join("lib/pkgconfig"));
        stdout_of(command.args(&words[1..]));
    }
    let output = stdout_of(Command::new(folder.path().join("build/halo")).args(["6", "2"]));
    assert!(output.ends_with(" 0 cells wrong\n"));
}

#[test]
fn cmake_finds_all_three_methods() {
    let project = "cmake_minimum_required(VERSION 3.12)\nproject(halo Fortran)\nfind_package(MPI 5.0 REQUIRED)\n\
         if(NOT (MPI_Fortran_HAVE_F77_HEADER AND MPI_Fortran_HAVE_F90_MODULE AND MPI_Fortran_HAVE_F08_MODULE))\n\
         message(FATAL_ERROR missing)\nendif()\n\
         add_executable(halo halo.f90)\ntarget_link_libraries(halo MPI::MPI_Fortran)\n";
    if has("cmake") {
        build_system_finds_it(
            "CMakeLists.txt",
            project,
            &[&["cmake", "-B", "build"], &["cmake", "--build", "build"]],
        );
    }
}

#[test]
fn meson_finds_it() {
    let project = "project('halo', 'fortran')\n\
         executable('halo', 'halo.f90', dependencies: dependency('mpi', language: 'fortran'))\n";
    if has("meson") {
        build_system_finds_it(
            "meson.build",
            project,
            &[&["meson", "setup", "build"], &["meson", "compile", "-C", "build"]],
        );
    }
}

#[test]
fn pkg_config_finds_it() {
    let script =
        "mkdir build && gfortran halo.f90 -o build/halo $(pkg-config --cflags --libs mpi-fort)";
    if has("pkg-config") {
        build_system_finds_it("make.sh", script, &[&["sh", "make.sh"]]);
    }
}

#[test]
fn without_a_compiler_the_rest_is_installed() {
    let (_built, folder) = (&*PREFIX, tempfile::tempdir().unwrap());
    let output =
        crate::harness::install(folder.path()).env("FC", "no-such-compiler").output().unwrap();
    assert!(output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("Installed without Fortran"));
    assert!(
        folder.path().join("bin/mpicc").exists() && !folder.path().join("bin/mpifort").exists()
    );
}
