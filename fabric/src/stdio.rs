//! Keeps the descriptors of Farside and its libraries off the numbers 0, 1 and 2.
//!
//! A new descriptor gets the lowest free number. If the program has closed a standard stream, its
//! next `printf` would then write into a window or a connection.

use std::os::fd::{AsRawFd, IntoRawFd};

use rustix::fs::{Mode, OFlags};

const STREAMS: [libc::c_int; 3] = [libc::STDIN_FILENO, libc::STDOUT_FILENO, libc::STDERR_FILENO];

/// Puts a stand-in at each standard stream that is closed. It comes before whatever may open a
/// descriptor, and costs one system call.
///
/// A write to a stand-in fails as it did before, and a program that is started finds the stream closed.
pub fn occupy_closed() {
    let mut streams = STREAMS.map(|fd| libc::pollfd { fd, events: 0, revents: 0 });
    // SAFETY: the list has as many entries as stated, and the call does not wait.
    #[allow(unsafe_code)]
    unsafe {
        libc::poll(streams.as_mut_ptr(), streams.len() as _, 0)
    };
    for _ in streams.iter().filter(|stream| stream.revents & libc::POLLNVAL != 0) {
        if let Ok(null) =
            rustix::fs::open("/dev/null", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
            && STREAMS.contains(&null.as_raw_fd())
        {
            let _kept_for_good = null.into_raw_fd();
        }
    }
}
