//! Tells, with one branch, that this process has no GPU driver.
//!
//! A program may load a driver at any time without telling Farside. The dynamic linker appends
//! each library to a public list, so the `l_next` of the last one stays null until another comes.
//! That word is watched, and the libraries are looked through only when it has changed.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use super::vendors;

const HAS_DRIVERS: bool = cfg!(any(feature = "cuda", feature = "hip", feature = "test-device"));

/// Points at a word that is zero for as long as no library has been loaded since the last look.
static NEWS: AtomicPtr<AtomicUsize> = AtomicPtr::new(ptr::from_ref(&UNSEEN).cast_mut());
static UNSEEN: AtomicUsize = AtomicUsize::new(1);
static IN_USE: AtomicBool = AtomicBool::new(false);
/// Points at `UNSEEN` once a driver is in use, and else where `NEWS` does. The fast path reads it.
static ALARM: AtomicPtr<AtomicUsize> = AtomicPtr::new(ptr::from_ref(&UNSEEN).cast_mut());

/// The public head of `struct link_map`, from `<link.h>`.
#[repr(C)]
struct LinkMap {
    address: usize,
    name: *const c_char,
    dynamic: *const c_void,
    next: AtomicUsize,
}

/// Whether any address may be a device's.
#[inline(always)]
pub fn in_use() -> bool {
    HAS_DRIVERS && is_raised(&ALARM) && look()
}

#[inline(always)]
fn is_raised(word: &AtomicPtr<AtomicUsize>) -> bool {
    // SAFETY: it points at a static, or into the entry of a library that is never unloaded.
    unsafe { &*word.load(Acquire) }.load(Relaxed) != 0
}

pub(super) fn mark_in_use() {
    IN_USE.store(true, Release);
    ALARM.swap(ptr::from_ref(&UNSEEN).cast_mut(), AcqRel);
}

/// It takes no lock of its own, since the dynamic linker may be holding its lock around a caller.
#[cold]
#[inline(never)]
fn look() -> bool {
    if is_raised(&NEWS) {
        // The end of the list is found first, so that whatever this look misses comes after it.
        let end = end_of_list();
        vendors::adopt(|name| !hold(name).is_null());
        if let Some(end) = end {
            NEWS.store(end, Release);
        }
    }
    if !IN_USE.load(Acquire) {
        ALARM.swap(NEWS.load(Acquire), AcqRel);
        // If that has overwritten the mark of another thread, it has also seen that thread's flag.
        if !IN_USE.load(Acquire) {
            return false;
        }
        mark_in_use();
    }
    true
}

/// The handle of the library `name`, which then stays loaded. It is null unless it is loaded now.
fn hold(name: &CStr) -> *mut c_void {
    // SAFETY: with `RTLD_NOLOAD` no code is loaded or run. `dlerror` only forgets a failure, which
    // the program would take for its own.
    unsafe {
        let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        libc::dlerror();
        handle
    }
}

/// The word that the next library to be loaded will set.
fn end_of_list() -> Option<*mut AtomicUsize> {
    unsafe extern "C" fn note(
        entry: *mut libc::dl_phdr_info,
        _: usize,
        last: *mut c_void,
    ) -> c_int {
        // SAFETY: the linker passes a valid entry with a name, and the pointer that it was given.
        unsafe { CStr::from_ptr((*entry).dlpi_name).clone_into(&mut *last.cast::<CString>()) };
        0
    }
    let (mut last, mut entry) = (CString::default(), ptr::null_mut::<LinkMap>());
    // SAFETY: `note` takes a `CString`, and `RTLD_DI_LINKMAP` stores the handle's entry, which
    // lasts as long as the library.
    unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut last).cast());
        let handle = hold(&last);
        let found = !handle.is_null()
            && libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut entry).cast()) == 0;
        found.then(|| &raw mut (*entry).next)
    }
}
