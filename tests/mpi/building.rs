//! The ways in which a program finds the library: wrappers, pkg-config and CMake.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::harness::{PREFIX, Program, ROOT, stdout_of, tool};
use crate::support::require;

fn has(program: &str) -> bool {
    require(Command::new(program).arg("--version").output().is_ok(), program)
}

fn runs_the_halo_exchange(program: &Path) {
    assert!(stdout_of(Command::new(program).args(["6", "2"])).contains("0 cells wrong"));
}

#[test]
fn show_prints_the_command_and_links_only_when_asked() {
    let prefix = fs::canonicalize(&*PREFIX).unwrap().display().to_string();
    let compile =
        stdout_of(tool("mpicc").env("MPI_CC", "my-cc -m64").args(["-show", "-c", "a b.c"]));
    assert_eq!(compile, format!("my-cc -m64 -I{prefix}/include -c \"a b.c\"\n"));
    let link = stdout_of(tool("mpicxx").arg("-show"));
    assert!(link.starts_with("c++ -I") && link.ends_with(" -lmpi_abi\n"), "{link}");
}

#[test]
fn the_wrappers_answer_the_questions_of_mpich_and_open_mpi() {
    let prefix = fs::canonicalize(&*PREFIX).unwrap().display().to_string();
    let answer = |words: &[&str]| stdout_of(tool("mpicc").args(words));
    assert_eq!(answer(&["-compile_info", "-cc=my-cc"]), format!("my-cc -I{prefix}/include\n"));
    assert_eq!(answer(&["-link_info"]), answer(&["-show"]));
    let questions = ["incdirs", "libdirs", "libs", "command"];
    let answers = questions.map(|it| answer(&[&format!("--showme:{it}"), "-cc=my-cc"])).concat();
    assert_eq!(answers, format!("{prefix}/include\n{prefix}/lib\nmpi_abi\nmy-cc\n"));
    assert!(!tool("mpicc").arg("--showme:colour").output().unwrap().status.success());
}

#[test]
fn a_program_that_converts_handles_needs_only_the_abi() {
    let folder = tempfile::tempdir().unwrap();
    let source = "#include <mpi.h>\nint f(MPI_Status *s, int *f) { return MPI_Status_c2f(s, f) + MPI_Win_c2f(MPI_Win_f2c(*f)); }";
    fs::write(folder.path().join("a.c"), source).unwrap();
    let code = stdout_of(tool("mpicc").current_dir(&folder).args(["-S", "a.c", "-o", "-"]));
    assert!(
        code.contains("MPI_Win_toint") && !code.contains("c2f") && !code.contains("f2c"),
        "{code}"
    );
}

#[test]
fn a_program_lets_the_library_path_choose_its_library() {
    let dynamic =
        stdout_of(Command::new("readelf").arg("--dynamic").arg(&Program::test("profiler").path));
    assert!(dynamic.contains("[libmpi_abi.so.1]") && dynamic.contains("(RUNPATH)"), "{dynamic}");
    assert!(!dynamic.contains("(RPATH)"), "{dynamic}");
}

#[test]
fn the_header_is_strict_c89_and_cxx() {
    let strict = ["-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror"];
    let header = PREFIX.join("include/mpi.h");
    stdout_of(tool("mpicc").args(strict).args(["-std=c89", "-xc"]).arg(&header));
    if has("c++") {
        stdout_of(tool("mpicxx").args(strict).arg("-xc++").arg(&header));
    }
}

#[test]
fn the_benchmarks_compile_without_warnings() {
    let folders = fs::read_dir(Path::new(ROOT).join("benches")).unwrap().flatten();
    let files = folders.flat_map(|it| fs::read_dir(it.path())).flatten().flatten();
    let sources = files.map(|it| it.path()).filter(|it| it.extension().is_some_and(|it| it == "c"));
    stdout_of(tool("mpicc").args(["-fsyntax-only", "-Wall", "-Wextra", "-Werror"]).args(sources));
}

#[test]
fn pkg_config_gives_flags_that_build_a_program() {
    if has("pkg-config") {
        let mut query = Command::new("pkg-config");
        query
            .env("PKG_CONFIG_LIBDIR", PREFIX.join("lib/pkgconfig"))
            .args(["--cflags", "--libs", "mpi"]);
        let (flags, folder) = (stdout_of(&mut query), tempfile::tempdir().unwrap());
        stdout_of(
            Command::new("cc")
                .current_dir(&folder)
                .arg(format!("{ROOT}/examples/halo.c"))
                .args(flags.split_whitespace()),
        );
        runs_the_halo_exchange(&folder.path().join("a.out"));
    }
}

#[test]
fn cmake_finds_mpi_5() {
    if has("cmake") && has("c++") {
        let folder = tempfile::tempdir().unwrap();
        let project = format!(
            "cmake_minimum_required(VERSION 3.12)\nproject(halo C CXX)\nfind_package(MPI 5.0 REQUIRED)\n\
             add_executable(halo \"{ROOT}/examples/halo.c\")\ntarget_link_libraries(halo MPI::MPI_C)\n"
        );
        fs::write(folder.path().join("CMakeLists.txt"), project).unwrap();
        stdout_of(
            Command::new("cmake").current_dir(&folder).arg(".").env("CMAKE_PREFIX_PATH", &*PREFIX),
        );
        stdout_of(Command::new("cmake").current_dir(&folder).args(["--build", "."]));
        runs_the_halo_exchange(&folder.path().join("halo"));
    }
}
