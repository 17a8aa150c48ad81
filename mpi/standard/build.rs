//! Links the shared library.

#[path = "../build/link.rs"]
mod link;

fn main() {
    println!("cargo::rerun-if-changed=Cargo.toml");
    link::as_shared_library("libmpi_abi.so.1");
}
