//! Buffered ends of pipes and sockets that never block, and the wait for them.
//!
//! An error counts as the end of the stream: the exit of the process at the other end says why.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread, read, write};

/// The most that one read takes.
pub const CHUNK: usize = 64 << 10;

/// The reading end. The default one has no descriptor, and is [fed](Self::feed).
#[derive(Default)]
pub struct Inbox {
    fd: Option<OwnedFd>,
    bytes: Vec<u8>,
    taken: usize,
}

impl Inbox {
    pub fn new(fd: impl Into<OwnedFd>) -> io::Result<Self> {
        let fd = fd.into();
        ioctl_fionbio(&fd, true)?;
        Ok(Self { fd: Some(fd), bytes: Vec::new(), taken: 0 })
    }

    pub fn is_open(&self) -> bool {
        self.fd.is_some()
    }

    pub fn close(&mut self) {
        self.fd = None;
    }

    /// What has been read and not taken.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[self.taken..]
    }

    pub fn take(&mut self, length: usize) -> &[u8] {
        self.taken += length;
        &self.bytes[self.taken - length..self.taken]
    }

    /// Takes one line with its newline, if there is one.
    pub fn take_line(&mut self) -> Option<&[u8]> {
        let end = self.bytes().iter().position(|&byte| byte == b'\n')?;
        Some(self.take(end + 1))
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        self.bytes.extend(bytes);
    }

    /// Reads once if the wait said so, and tells whether that brought bytes.
    pub fn fill(&mut self, ready: &Ready) -> bool {
        self.fd.as_ref().is_some_and(|fd| ready.has(fd)) && self.read(CHUNK)
    }

    /// Reads all that has been written until now.
    pub fn drain(&mut self) {
        if let Some(Ok(length @ 1..)) = self.fd.as_ref().map(ioctl_fionread) {
            self.read(length as usize);
        }
    }

    fn read(&mut self, room: usize) -> bool {
        let Some(fd) = &self.fd else { return false };
        self.bytes.drain(..std::mem::take(&mut self.taken));
        self.bytes.reserve(room);
        match read(fd, spare_capacity(&mut self.bytes)) {
            Ok(1..) => return true,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => self.close(),
        }
        false
    }
}

/// The writing end. Its user bounds the backlog.
pub struct Outbox {
    fd: Option<OwnedFd>,
    bytes: VecDeque<u8>,
}

impl Outbox {
    pub fn new(fd: impl Into<OwnedFd>) -> io::Result<Self> {
        let fd = fd.into();
        ioctl_fionbio(&fd, true)?;
        Ok(Self { fd: Some(fd), bytes: VecDeque::new() })
    }

    pub fn is_open(&self) -> bool {
        self.fd.is_some()
    }

    pub fn close(&mut self) {
        self.fd = None;
        self.bytes.clear();
    }

    /// The descriptor, if all that was pushed has been written to it.
    pub fn idle_fd(&self) -> Option<BorrowedFd<'_>> {
        self.fd.as_ref().filter(|_| self.bytes.is_empty()).map(AsFd::as_fd)
    }

    pub fn backlog(&self) -> usize {
        self.bytes.len()
    }

    pub fn push(&mut self, bytes: &[u8]) {
        if self.is_open() {
            self.bytes.extend(bytes);
        }
    }

    /// Writes as much as the other end has room for.
    pub fn flush(&mut self) {
        while let (Some(fd), 1..) = (&self.fd, self.bytes.len()) {
            match write(fd, self.bytes.as_slices().0) {
                Ok(written) => drop(self.bytes.drain(..written)),
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(_) => self.close(),
            }
        }
    }
}

/// What an event loop is about to wait for.
#[derive(Default)]
pub struct Interest<'a>(Vec<PollFd<'a>>);

impl<'a> Interest<'a> {
    pub fn readable(&mut self, fd: &'a impl AsFd) {
        self.0.push(PollFd::new(fd, PollFlags::IN));
    }

    pub fn inbox(&mut self, inbox: &'a Inbox) {
        inbox.fd.iter().for_each(|fd| self.readable(fd));
    }

    /// Waits for room, if there is a backlog.
    pub fn outbox(&mut self, outbox: &'a Outbox) {
        if let (Some(fd), 1..) = (&outbox.fd, outbox.backlog()) {
            self.0.push(PollFd::new(fd, PollFlags::OUT));
        }
    }

    pub fn wait(mut self, timeout: Duration) -> io::Result<Ready> {
        let timeout = Timespec::try_from(timeout).ok();
        match poll(&mut self.0, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let ready = self.0.iter().filter(|fd| !fd.revents().is_empty());
        Ok(Ready(ready.map(|fd| fd.as_fd().as_raw_fd()).collect()))
    }
}

/// The descriptors that ended a wait.
pub struct Ready(HashSet<RawFd>);

impl Ready {
    pub fn has(&self, fd: impl AsFd) -> bool {
        self.0.contains(&fd.as_fd().as_raw_fd())
    }
}
