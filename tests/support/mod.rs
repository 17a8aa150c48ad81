//! What the test binaries share. Each takes it in with `#[path = "../support/mod.rs"] pub mod support;`.

mod imitation;
mod job;
mod placement;
mod process;
mod words;

use std::io::Write;

pub use imitation::Imitation;
pub use job::Job;
pub use placement::Placement;
pub use process::{
    available_bytes, cpu_time, huge_bytes, open_descriptors, peak_growth, resident_bytes,
};
pub use words::{Words, all_gather, word_at};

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

/// The value of an environment variable that tunes a test.
pub fn tuning<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    let value = text.parse();
    Some(value.unwrap_or_else(|_| panic!("{name} has the bad value {text:?}")))
}
