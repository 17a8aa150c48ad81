//! MPICH's ABI, without MPICH. `make test-interop` has the rest: MPICH's own headers, and every C
//! program of these tests under `TEST_ABI=mpich`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::harness::{Abi, ONE_HOST_AND_TWO, PREFIX, Program, passes_on, stdout_of};

#[test]
fn what_only_this_abi_has_works_or_is_named() {
    passes_on(Abi::Mpich, "mpich", ONE_HOST_AND_TWO, &[]);
}

#[test]
fn handles_of_32_bits_are_checked() {
    passes_on(Abi::Mpich, "handles", &[&[1]], &[]);
}

#[test]
fn statuses_and_wildcards_have_their_other_forms() {
    passes_on(Abi::Mpich, "messages", &[&[2]], &[]);
}

/// An installation whose name has a space, beside a library that stands for MPICH and programs that use it.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        let site = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        let prefix = site.path("far side");
        fs::create_dir_all(prefix.join("bin")).unwrap();
        fs::hard_link(env!("CARGO_BIN_EXE_farside"), prefix.join("bin/farside")).unwrap();
        symlink(PREFIX.join("lib"), prefix.join("lib")).unwrap();
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Compiles C into `name`. The libraries of this site are found by an RPATH.
    fn compile(&self, name: &str, source: &str, flags: &str) {
        let source = format!("#include <dlfcn.h>\n#include <mpi.h>\n#include <stdio.h>\n{source}");
        fs::write(self.path("source.c"), source).unwrap();
        let mut cc = Command::new("cc");
        cc.current_dir(&self.0).args(["source.c", "-fPIC", "-o", name, "-L.", "-I"]);
        cc.arg(Abi::Mpich.headers()).arg("-Wl,--no-as-needed,--disable-new-dtags,-rpath,$ORIGIN");
        stdout_of(cc.args(flags.split_whitespace()));
    }

    /// A library with this soname, which knows two functions.
    fn other_mpi(&self, name: &str) {
        let source = r#"int MPI_Get_library_version(char *text, int *length) { *length = sprintf(text, "Other"); return 0; }
            int MPIR_Err_create_code(void) { return 0; }"#;
        self.compile(name, source, &format!("-shared -Wl,-soname,{name}"));
    }

    fn run(&self, words: &[&str]) -> Command {
        let mut command = Command::new(self.path("far side/bin/farside"));
        command.current_dir(&self.0).args(["run", "--timeout", "60"]).args(words);
        command
    }

    fn is_refused(&self, words: &[&str], reason: &str) {
        let output = self.run(words).output().unwrap();
        let text = String::from_utf8_lossy(&output.stderr);
        let says = |line: &str| line.starts_with("farside") && line.contains(reason);
        assert!(!output.status.success() && text.lines().any(says), "{words:?}: {text}");
    }
}

const WHICH: &str = r#"int main(void) {
    char text[MPI_MAX_LIBRARY_VERSION_STRING]; int length;
    MPI_Get_library_version(text, &length);
    printf("%.5s\n", text);
}"#;

#[test]
fn the_option_wins_over_an_rpath_a_script_and_a_path_in_dlopen() {
    let site = Site::new();
    for name in ["libmpi.so.12", "libmpich.so.12", "libmpifort.so.12", "libmpichfort.so.12"] {
        site.other_mpi(name);
        site.compile("which", WHICH, &format!("-l:{name}"));
        assert_eq!(stdout_of(&mut site.run(&["./which"])), "Other\n");
        assert_eq!(stdout_of(&mut site.run(&["--abi", "mpich", "./which"])), "Farsi\n");
    }
    let script = ["--abi", "mpich", "sh", "-c", "LD_LIBRARY_PATH=$PWD ./which"];
    assert_eq!(stdout_of(&mut site.run(&script)), "Farsi\n");

    let open = r#"((int (*)(char *, int *))dlsym(dlopen("./libmpi.so.12", RTLD_NOW), "MPI_Get_library_version"))"#;
    site.compile("opens", &WHICH.replace("MPI_Get_library_version", open), "-ldl");
    assert_eq!(stdout_of(&mut site.run(&["--abi", "mpich", "./opens"])), "Farsi\n");
}

#[test]
fn the_option_leaves_other_libraries_as_they_were() {
    let site = Site::new();
    // A serial solver with stubs of MPI, and an allocator with much thread-local storage.
    site.other_mpi("libstubs.so");
    site.compile("libsolver.so", "", "-shared -lstubs");
    let storage = "_Thread_local char cache[4000]; char *mine(void) { return cache; }";
    site.compile("libheap.so", storage, "-shared -ftls-model=initial-exec");
    site.compile("serial", WHICH, "-Wl,--copy-dt-needed-entries -lsolver -lheap");
    assert_eq!(stdout_of(&mut site.run(&["--abi", "mpich", "./serial"])), "Other\n");

    let standard = Program::build_for(Abi::Standard, "tests/mpi/c/freed.c");
    let mpich = Program::build_for(Abi::Mpich, "tests/mpi/c/freed.c");
    let [standard, mpich] = [&standard, &mpich].map(|program| program.path.to_str().unwrap());
    let both = ["--abi", "mpich", "-n", "1", standard, ":", "-n", "1", mpich];
    assert_eq!(stdout_of(&mut site.run(&both)), "ok\n");
}

#[test]
fn a_program_that_cannot_run_is_told_why() {
    let site = Site::new();
    site.other_mpi("libmpi.so.40");
    site.compile("open", WHICH, "-l:libmpi.so.40");
    site.is_refused(&["-n", "2", "open"], "built for Open MPI");
    site.is_refused(&["--abi", "mpich", "sh", "-c", "./open"], "built for Open MPI");

    site.other_mpi("libmpich.so.12");
    let source = "int MPIR_Err_create_code(void); int main(void) { MPIR_Err_create_code(); }";
    site.compile("inside", source, "-l:libmpich.so.12");
    site.is_refused(&["--abi", "mpich", "./inside"], "needs MPIR_Err_create_code");

    fs::remove_file(site.path("far side/lib")).unwrap();
    site.is_refused(&["--abi", "mpich", "./inside"], "`make install`");
}
