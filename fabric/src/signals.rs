//! Keeps the program's signals away from the library's threads.
#![allow(unsafe_code)]

/// Runs `start` with all signals blocked but faults. A new thread inherits that, so it has no
/// moment in which one could reach it.
pub fn blocked_for<R>(start: impl FnOnce() -> R) -> R {
    // SAFETY: zeros are a valid `sigset_t`, and each call gets valid sets or null.
    unsafe {
        let [mut blocked, mut before] = std::mem::zeroed::<[libc::sigset_t; 2]>();
        libc::sigfillset(&raw mut blocked);
        for fault in [libc::SIGSEGV, libc::SIGBUS] {
            libc::sigdelset(&raw mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const blocked, &raw mut before);
        let started = start();
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut());
        started
    }
}
