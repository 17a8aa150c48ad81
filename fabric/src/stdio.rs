//! Keeps the descriptors of Farside and its libraries off the numbers 0, 1 and 2.
//!
//! A new descriptor gets the lowest free number. If the program has closed a standard stream, its
//! next `printf` would then write into a window or a connection.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, IntoRawFd, RawFd};

use rustix::fs::{Mode, OFlags};
use smallvec::SmallVec;

use crate::sockets::Socket;

const STREAMS: [libc::c_int; 3] = [libc::STDIN_FILENO, libc::STDOUT_FILENO, libc::STDERR_FILENO];

/// Puts a stand-in at each standard stream that is closed. It comes before whatever may open a
/// descriptor, and costs one system call.
///
/// A write to a stand-in fails as it did before, and a program that is started finds the stream closed.
pub fn occupy_closed() {
    for _ in 0..count_with(libc::POLLNVAL, STREAMS) {
        if let Ok(null) =
            rustix::fs::open("/dev/null", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
            && STREAMS.contains(&null.as_raw_fd())
        {
            let _kept_for_good = null.into_raw_fd();
        }
    }
}

/// The sockets on which the rails' libraries accept connections.
pub struct Listeners(Vec<RawFd>);

impl Listeners {
    /// Those that the process has now.
    pub fn find() -> Self {
        Self(Socket::listeners().map(|socket| socket.as_raw_fd()).collect())
    }

    /// As [`occupy_closed`], if a connection is waiting. It is for a thread of Farside's, which must
    /// otherwise leave the program to close a stream and open another in its place.
    pub fn prepare_to_accept(&self) {
        if self.has_connection_waiting() {
            occupy_closed();
        }
    }

    /// Whether any has a connection to accept.
    pub fn has_connection_waiting(&self) -> bool {
        count_with(libc::POLLIN, self.0.iter().copied()) > 0
    }
}

/// How many of `descriptors` have `event` now.
fn count_with(event: libc::c_short, descriptors: impl IntoIterator<Item = RawFd>) -> usize {
    let watch = |fd| libc::pollfd { fd, events: event, revents: 0 };
    let mut list: SmallVec<[_; 8]> = descriptors.into_iter().map(watch).collect();
    // SAFETY: the list has as many entries as stated, and the call does not wait.
    unsafe { libc::poll(list.as_mut_ptr(), list.len() as _, 0) };
    list.iter().filter(|entry| entry.revents & event != 0).count()
}
