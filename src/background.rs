//! Starts the library's own threads, on which none of the program's code runs, except the wakers of its futures.
//!
//! They take no signal, so a handler cannot run there, and they do not call a `tracing` subscriber
//! that is the program's. The work that they are given holds no callback: see
//! [`Pollers`](crate::progress::Pollers).

use std::io;
use std::thread::{Builder, JoinHandle, Scope, ScopedJoinHandle};

use farside_fabric::signals;

use crate::log;

/// As [`Builder::spawn`].
pub(crate) fn spawn<T: Send + 'static>(
    thread: Builder,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    signals::blocked_for(|| thread.spawn(|| log::without_foreign_subscriber(work)))
}

/// As [`Builder::spawn_scoped`].
pub(crate) fn spawn_scoped<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> io::Result<ScopedJoinHandle<'scope, T>> {
    signals::blocked_for(|| {
        Builder::new().spawn_scoped(scope, || log::without_foreign_subscriber(work))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What `look` sees on this thread afterwards, and on each kind of the library's.
    fn here_and_in_background(look: fn() -> bool) -> (bool, [bool; 2]) {
        let own = spawn(Builder::new(), look).unwrap().join().unwrap();
        let scoped = std::thread::scope(|scope| spawn_scoped(scope, look).unwrap().join().unwrap());
        (look(), [own, scoped])
    }

    #[test]
    fn signals_go_only_to_the_programs_threads() {
        let takes_signals = || {
            let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
            let blocked = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
            u64::from_str_radix(blocked.trim(), 16).unwrap() & 1 << (libc::SIGUSR1 - 1) == 0
        };
        assert_eq!(here_and_in_background(takes_signals), (true, [false; 2]));
    }

    #[test]
    fn the_programs_subscriber_hears_only_the_programs_threads() {
        tracing::subscriber::set_global_default(tracing_subscriber::registry()).unwrap();
        let is_heard = || tracing::enabled!(tracing::Level::ERROR);
        assert_eq!(here_and_in_background(is_heard), (true, [false; 2]));
    }
}
