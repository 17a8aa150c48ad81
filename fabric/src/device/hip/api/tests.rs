//! Compiles the declarations against the header of Debian's `libamdhip64-dev`.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::{CONSTANTS, FUNCTIONS, STRUCTS};

const PRELUDE: &str = "#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <stddef.h>
#include <hip/hip_runtime_api.h>
using c_void = void; using c_char = char; using c_int = int; using c_uint = unsigned;
using usize = size_t;
#if HIP_VERSION_MAJOR >= 6
#define memoryType type
static_assert(hipMemoryTypeDevice == 2);
#define hipMemoryTypeDevice 1
#endif
static_assert(sizeof(hipError_t) == 4 && sizeof(hipDeviceAttribute_t) == 4);
static_assert(sizeof(hipMemcpyKind) == 4 && sizeof(hipMemoryAdvise) == 4);
static_assert(sizeof(hipStream_t) == 8);
";

/// A Rust type in C++.
fn in_cpp(rust: &str) -> String {
    let Some(pointer) = rust.trim().strip_prefix('*').map(str::trim) else {
        return rust.trim().into();
    };
    match pointer.strip_prefix("const") {
        Some(inner) => format!("{} const*", in_cpp(inner)),
        None => format!("{}*", in_cpp(pointer.strip_prefix("mut").unwrap())),
    }
}

fn assertions() -> String {
    let mut lines = vec![PRELUDE.to_owned()];
    let mut assert = |claim: String| lines.push(format!("static_assert({claim});"));
    for (name, value) in CONSTANTS {
        assert(format!("{name} == {value}"));
    }
    for (name, size, fields) in STRUCTS {
        assert(format!("sizeof({name}) == {size}"));
        for (field, offset, size) in *fields {
            assert(format!("offsetof({name}, {field}) == {offset}"));
            assert(format!("sizeof({name}::{field}) == {size}"));
        }
    }
    // A pointer takes only a function of exactly its type.
    for (name, types) in FUNCTIONS {
        let types: Vec<_> = types.iter().map(|rust| in_cpp(rust)).collect();
        lines.push(format!("{} (*is_{name})({}) = {name};", types[0], types[1..].join(", ")));
    }
    lines.join("\n")
}

/// The system's headers, or those that `scripts/gpu/unpack-hip-headers` has fetched.
fn headers() -> Option<PathBuf> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/gpu/unpack-hip-headers");
    let output = Command::new(script).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().into())
}

#[test]
fn declarations_match_the_header() {
    let Some(headers) = headers() else {
        assert!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "it needs libamdhip64-dev");
        let _ = writeln!(std::io::stderr(), "skipped: the HIP test needs libamdhip64-dev");
        return;
    };
    let compile = |source: &str| {
        let mut compiler = Command::new("c++");
        compiler.args(["-std=c++17", "-fsyntax-only", "-xc++", "-", "-I"]).arg(&headers);
        let mut child = compiler.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        (output.status.success(), String::from_utf8_lossy(&output.stderr).into_owned())
    };
    let (matches, complaints) = compile(&assertions());
    assert!(matches, "{complaints}");
    let wrong = assertions().replace("(*is_hipMalloc)(c_void**, usize)", "(*wrong)(c_void**, int)");
    assert!(!compile(&wrong).0, "a wrong declaration passes too");
}
