//! Signals, limits, and what a child does between `fork` and `exec`.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Context;
use libc::{SIG_IGN, SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{self, Resource, Signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

/// Signals that end the job.
pub const ENDING: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

/// Signals that are only passed on.
pub const PASSING: [i32; 2] = [SIGUSR1, SIGUSR2];

/// Caught signals, behind a descriptor that an event loop can wait for.
pub type Signals = SignalDelivery<UnixStream, SignalOnly>;

/// Catches the signals above, `SIGALRM` and `SIGCHLD`. A write to the returned socket wakes the loop too.
pub fn catch_signals() -> io::Result<(Signals, UnixStream)> {
    let (read, write) = UnixStream::pair()?;
    write.set_nonblocking(true)?;
    let waker = write.try_clone()?;
    let all = ENDING.into_iter().chain(PASSING).chain([SIGALRM, SIGCHLD]);
    let wanted = all.filter(|&signal| signal != SIGHUP || !under_nohup());
    Ok((Signals::with_pipe(read, write, SignalOnly, wanted)?, waker))
}

fn under_nohup() -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with a null new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == SIG_IGN
    }
}

pub fn signal_name(signal: i32) -> String {
    let name = signal_hook::low_level::signal_name(signal);
    name.map_or_else(|| format!("signal {signal}"), String::from)
}

/// The exit status that a shell gives to a death by `signal`.
pub fn signal_status(signal: i32) -> u8 {
    128 | signal as u8
}

/// An error's text without its number.
pub fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error").next().unwrap_or_default().into()
}

pub fn this_program() -> anyhow::Result<PathBuf> {
    std::env::current_exe().context("cannot find the path of this program")
}

/// The major and the minor number.
pub fn glibc_version() -> [u32; 2] {
    // SAFETY: it returns a constant string.
    let text = unsafe { std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()) }.to_string_lossy();
    let mut numbers = text.split('.').map(|number| number.parse().unwrap_or(0));
    [(); 2].map(|()| numbers.next().unwrap_or(0))
}

/// The CPUs that this process may run on, in ascending order.
pub fn allowed_cpus() -> Vec<usize> {
    let mask = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect()
}

/// Raises the limit on descriptors if `count` of them would not fit. Children inherit the limit,
/// and some programs loop up to it, so it goes no higher than needed.
pub fn make_room_for_descriptors(count: usize) {
    let mut limit = process::getrlimit(Resource::Nofile);
    let wanted = (count as u64 + 256).min(limit.maximum.unwrap_or(u64::MAX));
    if limit.current.is_some_and(|current| current < wanted) {
        limit.current = Some(wanted);
        let _ = process::setrlimit(Resource::Nofile, limit);
    }
}

/// What ends a remote shell, which ignores `SIGTERM`.
pub const ENDS_SHELL: Signal = Signal::ALARM;

/// Makes a remote shell end with the launcher, and outlast the signals that a terminal, `timeout` or a batch
/// system sends to all of its process group. It stays in that group so that it can ask for a password.
pub fn prepare_remote_shell(command: &mut Command) {
    let prepare = || {
        for signal in [SIGINT, SIGQUIT, SIGTERM].into_iter().chain(PASSING) {
            // SAFETY: ignoring a signal installs no code.
            unsafe { libc::signal(signal, SIG_IGN) };
        }
        Ok(process::set_parent_process_death_signal(Some(ENDS_SHELL))?)
    };
    // SAFETY: the closure only makes system calls; it takes no lock and does not allocate.
    unsafe { command.pre_exec(prepare) };
}

/// Makes a child get `SIGTERM` when this process ends.
pub fn end_with_parent(command: &mut Command) {
    let prepare = || Ok(process::set_parent_process_death_signal(Some(Signal::TERM))?);
    // SAFETY: the closure only makes a system call; it takes no lock and does not allocate.
    unsafe { command.pre_exec(prepare) };
}

/// Makes a rank inherit `sockets`, run on `cpus`, and die with its agent. The caller keeps them open
/// until it has spawned the command.
pub fn prepare_rank(command: &mut Command, sockets: [RawFd; 2], cpus: Option<CpuSet>) {
    let prepare = move || {
        for socket in sockets {
            // SAFETY: it was open at the fork, and the child has not closed it.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(socket) }, FdFlags::empty())?;
        }
        if let Some(cpus) = &cpus {
            sched_setaffinity(None, cpus)?;
        }
        Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: the closure only makes system calls; it takes no lock and does not allocate.
    unsafe { command.pre_exec(prepare) };
}
