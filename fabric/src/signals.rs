//! Signals: the program's are kept away from the library's threads, and one is raised for a debugger.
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

/// Whether a debugger, or a tool such as strace, is attached to this thread.
pub fn is_traced() -> bool {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    status.lines().any(|line| line.strip_prefix("TracerPid:").is_some_and(|pid| pid.trim() != "0"))
}

/// Stops this thread in its debugger. The process is about to end, so `SIGTRAP` stays ignored.
///
/// A tracer sees even a signal that is ignored. One that only passes it on therefore does no harm.
pub fn stop_in_debugger() {
    // SAFETY: zeros are a valid `sigset_t`, and ignoring a signal installs no code.
    unsafe {
        let mut trap = std::mem::zeroed();
        libc::sigaddset(&raw mut trap, libc::SIGTRAP);
        libc::signal(libc::SIGTRAP, libc::SIG_IGN);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const trap, std::ptr::null_mut());
        libc::raise(libc::SIGTRAP);
    }
}
