//! Farside's calls into CUDA and HIP, against the stand-in of `driver.c` with a stub beside it.

use std::ffi::{CStr, CString, c_int, c_void};
use std::process::Command;

use farside::raw::{Buffer, Comm};

use crate::support::{Job, Words, word_at};
use crate::window::PLAIN;

/// The program's own calls into the driver.
struct Program {
    allocate: extern "C" fn(c_int) -> *mut u8,
    copy: extern "C" fn(u64),
    waits: extern "C" fn() -> c_int,
}

/// Runs `rank` in a program that has loaded `driver`, and whose library path offers a `stub` first.
fn with_driver(driver: &str, stub: &str, rank: impl Fn(&Comm, &Program) + Sync) {
    let folder = tempfile::tempdir().unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/conformance/device/driver.c");
    for (name, kind) in
        [(driver, "-DREAL"), (stub, "-DSTUB")].into_iter().filter(|_| !Job::is_running())
    {
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]);
        compiler.args([kind, source, "-o"]).arg(folder.path().join(name));
        assert!(compiler.status().unwrap().success());
    }
    let path = folder.path().display().to_string();
    // A rank exits inside `run`, and would leave its folder behind.
    let _folder = (!Job::is_running()).then_some(folder);
    Job::on_hosts(&[1]).setting("LD_LIBRARY_PATH", path).run(|world| {
        // SAFETY: the library is the one built above, whose functions have these types.
        let program = unsafe {
            let library = libc::dlopen(CString::new(driver).unwrap().as_ptr(), libc::RTLD_NOW);
            let find = |name: &CStr| libc::dlsym(library, name.as_ptr());
            let found = [c"program_allocate", c"program_copy", c"program_waits"].map(find);
            assert!(!found.contains(&std::ptr::null_mut()));
            Program {
                allocate: std::mem::transmute::<*mut c_void, extern "C" fn(c_int) -> *mut u8>(
                    found[0],
                ),
                copy: std::mem::transmute::<*mut c_void, extern "C" fn(u64)>(found[1]),
                waits: std::mem::transmute::<*mut c_void, extern "C" fn() -> c_int>(found[2]),
            }
        };
        rank(world, &program);
    });
}

/// Copies to a new allocation and puts from it, three times. Returns whether each put had to wait.
fn puts_carry_the_copies(world: &Comm, program: &Program, is_virtual: bool) -> [bool; 3] {
    let (window, word) = (Words::allocate(world, 1), (program.allocate)(is_virtual.into()));
    [1, 2, 3].map(|round| {
        let value = round + 10 * u64::from(is_virtual);
        (program.copy)(value);
        window.lock_all(PLAIN).unwrap();
        // SAFETY: the word is never freed.
        unsafe { window.put(Buffer::bytes(word, 8), word_at(0, 0, 1)) }.unwrap();
        window.unlock_all().unwrap();
        assert_eq!(window.load(0), value);
        (program.waits)() > 0
    })
}

#[cfg(feature = "cuda")]
#[test]
fn a_put_carries_what_cuda_memcpy_wrote_and_waits_only_once() {
    with_driver("libcuda.so.1", "libcuda.so", |world, program| {
        for is_virtual in [false, true] {
            assert_eq!(puts_carry_the_copies(world, program, is_virtual), [true, false, false]);
        }
    });
}

#[cfg(feature = "hip")]
#[test]
fn a_put_carries_what_hip_memcpy_wrote() {
    with_driver("libamdhip64.so.6", "libamdhip64.so", |world, program| {
        assert_eq!(puts_carry_the_copies(world, program, false), [true; 3]);
    });
}
