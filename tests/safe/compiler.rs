//! The programs in `misuse/` must not compile. Each names its one error in its first line.
//!
//! The wording of errors changes with the compiler, so `trybuild` only records it, beside copies
//! of the programs, and the error codes are compared here.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/safe/misuse");
const COPIES: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/misuse");

#[test]
fn misuse_does_not_compile() {
    if env::var_os("TRYBUILD").is_some() {
        return trybuild::TestCases::new().compile_fail(format!("{COPIES}/*.rs"));
    }
    let _ = fs::remove_dir_all(COPIES);
    fs::create_dir_all(COPIES).unwrap();
    let mut copies = Vec::new();
    for program in fs::read_dir(PROGRAMS).unwrap().map(Result::unwrap) {
        let copy = Path::new(COPIES).join(program.file_name());
        fs::copy(program.path(), &copy).unwrap();
        copies.push(copy);
    }
    assert!(!copies.is_empty());

    let mut recorder = Command::new(env::current_exe().unwrap());
    recorder.args(["--exact", std::thread::current().name().unwrap()]).env("TRYBUILD", "overwrite");
    let output = recorder.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    for copy in copies {
        let program = fs::read_to_string(&copy).unwrap();
        let expected = program.lines().next().unwrap().trim_start_matches("// ");
        let report = fs::read_to_string(copy.with_extension("stderr")).unwrap();
        let errors = report.lines().filter(|line| line.starts_with("error"));
        let codes: Vec<_> = errors.filter_map(|line| line.split(':').next()).collect();
        assert_eq!(codes, [expected], "{copy:?}: {report}");
    }
}
