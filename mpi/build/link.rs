//! How each ABI's shared library is linked.

pub fn as_shared_library(soname: &str) {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname}");
    // Calls within the library bind at link time: no PLT hop, and no profiler sees them.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic-functions");
}
