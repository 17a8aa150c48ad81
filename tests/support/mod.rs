//! What the test binaries share. Each takes it in with `#[path = "../support/mod.rs"] pub mod support;`.

mod placement;

use std::io::Write;

pub use placement::Placement;

/// Whether a test can go on. Without its prerequisite it says that it skipped, or fails under `CI=true`.
#[must_use]
pub fn require(present: bool, prerequisite: &str) -> bool {
    if !present {
        let thread = std::thread::current();
        let test = thread.name().unwrap_or("a test");
        let in_ci = std::env::var_os("CI").is_some_and(|value| value == "true");
        assert!(!in_ci, "{test} needs {prerequisite}");
        // Unlike `eprintln!`, this is not swallowed when the test passes.
        let _ = writeln!(std::io::stderr(), "skipped {test}: it needs {prerequisite}");
    }
    present
}
