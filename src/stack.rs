//! The program's call stack, for the message of a fatal error.

use std::backtrace::Backtrace;
use std::cell::{Cell, RefCell};

/// How the functions of Farside and of the languages' runtimes begin. Nobody's mistake is found in them.
const OUR_FUNCTIONS: [&str; 12] = [
    "farside::",
    "farside_",
    "mpi::",
    "MPI_",
    "PMPI_",
    "MPIX_",
    "std::",
    "core::",
    "alloc::",
    "__rust",
    "__libc_",
    "_start",
];
/// Parts of their places, for builds whose debug information has only the short names of functions.
const OUR_PLACES: [&str; 2] = ["/rustc/", "/out/exports.rs:"];
/// The most frames that are shown.
const DEEPEST: usize = 32;

thread_local! {
    static REMEMBERS: Cell<bool> = const { Cell::new(false) };
    /// The message of this thread's last error, and where it arose.
    static LAST_ERROR: RefCell<Option<(String, Backtrace)>> = const { RefCell::new(None) };
}

/// Runs `work`, during which this thread remembers where its last error arose. In Rust an error becomes fatal only
/// after those frames are gone, and inside any type of the program's.
pub(crate) fn remembering_errors<R>(work: impl FnOnce() -> R) -> R {
    let before = REMEMBERS.replace(true);
    let result = work();
    REMEMBERS.set(before);
    result
}

pub(crate) fn note_error(message: &str) {
    if REMEMBERS.get() {
        LAST_ERROR.set(Some((message.into(), Backtrace::force_capture())));
    }
}

/// The [`call_stack`] of that error, if `reason` quotes it.
pub(crate) fn behind(reason: &str) -> String {
    let quoted = LAST_ERROR.take().filter(|(message, _)| reason.contains(message));
    quoted.map(|(_, backtrace)| programs_frames(&backtrace.to_string())).unwrap_or_default()
}

/// The program's frames on this thread, the innermost first, each after a newline.
pub fn call_stack() -> String {
    programs_frames(&Backtrace::force_capture().to_string())
}

/// In `text`, a frame is a line with its number and function, and perhaps one with its place.
fn programs_frames(text: &str) -> String {
    let mut frames = Vec::new();
    for line in text.lines().map(str::trim) {
        match (line.strip_prefix("at "), frames.last_mut()) {
            (Some(at), Some((_, place))) => *place = at,
            _ => frames.extend(line.split_once(": ").map(|(_, function)| (function, ""))),
        }
    }
    // The backtrace was taken in this file, which shows where the rest of Farside is.
    let root =
        frames.iter().find_map(|(_, place)| place.split_once("src/stack.rs:")).map(|it| it.0);
    let is_of_no_use = |(function, place): &(&str, &str)| {
        let within = root.and_then(|root| place.strip_prefix(root)).unwrap_or_default();
        (*function, *place) == ("<unknown>", "")
            || OUR_FUNCTIONS
                .iter()
                .any(|it| function.trim_start_matches(['<', '&']).starts_with(it))
            || OUR_PLACES.iter().any(|it| place.contains(it))
            || ["src/", "mpi/"].iter().any(|it| within.starts_with(it))
    };
    let line = |(function, place): (&str, &str)| match place {
        "" => format!("\n    in {function}"),
        _ => format!("\n    in {function} at {place}"),
    };
    frames.into_iter().filter(|frame| !is_of_no_use(frame)).take(DEEPEST).map(line).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_programs_frames_are_kept_each_with_its_place() {
        let text = "0: call_stack\n  at /a/src/stack.rs:9:1\n1: raise\n  at /a/mpi/src/errhandler.rs:9:1\n\
                    2: <farside::Comm as core::fmt::Debug>::fmt\n3: PMPI_Put\n4: exchange\n  \
                    at /my code: new/halo.c:12:5\n5: main\n6: __libc_start_main\n7: _start\n";
        let expected = "\n    in exchange at /my code: new/halo.c:12:5\n    in main";
        assert_eq!(super::programs_frames(text), expected);
    }
}
