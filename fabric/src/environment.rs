//! Settings for the libraries that are loaded at run time, which take them only from the environment.
//!
//! `setenv` would free the list of variables while the program's other threads may be reading it.
//! So a new list takes its place in one step, and no list or string is changed or freed.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, PoisonError};

unsafe extern "C" {
    /// The C library's list of variables, which a null pointer ends. The list itself may be null.
    safe static environ: AtomicPtr<*mut c_char>;
}

/// Every list that was made here. Leak checkers then know that they are kept on purpose.
static LISTS: Mutex<Vec<Vec<AtomicPtr<c_char>>>> = Mutex::new(Vec::new());

/// Sets each variable that the user has not set.
pub(crate) fn set_defaults(defaults: &[(&str, &str)]) {
    set(defaults, |name, _| std::env::var_os(name).is_none());
}

/// Sets each variable, since any other value could corrupt data.
pub(crate) fn set_over_the_users(variables: &[(&str, &str)]) {
    set(variables, |name, value| match std::env::var_os(name) {
        Some(theirs) if theirs == value => false,
        theirs => {
            theirs.inspect(|theirs| tracing::warn!("{name} is set to {value}, not to {theirs:?}"));
            true
        }
    });
}

fn set(variables: &[(&str, &str)], is_wanted: impl Fn(&str, &str) -> bool) {
    let mut lists = LISTS.lock().unwrap_or_else(PoisonError::into_inner);
    let wanted: Vec<_> = variables.iter().filter(|(name, value)| is_wanted(name, value)).collect();
    if wanted.is_empty() {
        return;
    }
    let added = wanted.iter().flat_map(|(name, value)| CString::new(format!("{name}={value}")));
    let is_kept = |&entry: &*mut c_char| {
        // SAFETY: an entry is a C string.
        let mut parts = unsafe { CStr::from_ptr(entry) }.to_bytes().split(|&byte| byte == b'=');
        parts.next().is_none_or(|its| wanted.iter().all(|(name, _)| name.as_bytes() != its))
    };
    let old = environ.load(Acquire);
    // SAFETY: the list is read as far as its end. Whoever changes it must keep all readers out.
    let present = (0..).map_while(|at| unsafe { old.wrapping_add(at).as_ref() }.copied());
    let kept = present.take_while(|entry| !entry.is_null()).filter(is_kept);
    let entries = kept.chain(added.map(CString::into_raw)).chain([ptr::null_mut()]);
    let list: Vec<_> = entries.map(AtomicPtr::new).collect();
    environ.store(list.as_ptr().cast_mut().cast(), Release);
    lists.push(list);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_of_the_old_list_is_undisturbed_and_the_users_value_wins() {
        // SAFETY: the list ends with a null pointer, and nothing frees it.
        let read = |list: *mut *mut c_char| unsafe {
            (0..).map(|at| *list.add(at)).take_while(|entry| !entry.is_null()).collect::<Vec<_>>()
        };
        set_defaults(&[("DEFAULT_FOR_A_TEST", "first")]);
        let list = environ.load(Acquire);
        let before = read(list);
        set_defaults(&[("DEFAULT_FOR_A_TEST", "second"), ("ANOTHER_FOR_A_TEST", "")]);
        assert_eq!(read(list), before);
        assert!(read(environ.load(Acquire)).starts_with(&before));
        assert_eq!(std::env::var("DEFAULT_FOR_A_TEST").unwrap(), "first");
        assert_eq!(std::env::var("ANOTHER_FOR_A_TEST").unwrap(), "");

        set_over_the_users(&[("DEFAULT_FOR_A_TEST", "third")]);
        assert_eq!(read(list), before);
        let values = std::env::vars().filter(|(name, _)| name == "DEFAULT_FOR_A_TEST");
        assert_eq!(values.map(|(_, value)| value).collect::<Vec<_>>(), ["third"]);
        assert_eq!(std::env::var("ANOTHER_FOR_A_TEST").unwrap(), "");
    }
}
