//! Settings for the libraries that are loaded at run time, which read them from the environment.
#![allow(unsafe_code)]

/// Sets each variable that the user has not set. Call it once, before loading a library.
pub(crate) fn set_defaults(defaults: &[(&str, &str)]) {
    for (name, value) in defaults {
        if std::env::var_os(name).is_none() {
            // SAFETY: Rust's own readers are locked out, and no thread of Farside's is in C code
            // before its rails are open. The libraries have no other way to take these settings.
            unsafe { std::env::set_var(name, value) };
        }
    }
}
