//! Who a neighbour is, and how its open files get here.
//!
//! They open through `/proc` where that is allowed. Across a user or PID namespace it is not, and
//! they come from the neighbour's [`Lender`](super::Lender).

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use rustix::fs::{Mode, OFlags};

use super::lender::borrow;
use crate::{Error, Result, stdio};

/// A process on this host. It holds that process's key, so it is for the job's ranks alone.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Process {
    /// Random. Unlike a process id, it differs between containers.
    name: u64,
    key: [u64; 2],
    /// Its id, and the inode of the namespace in which that is valid, or 0 if that is unknown.
    pid: u64,
    pid_namespace: u64,
}

impl Process {
    /// The calling process.
    pub fn this() -> &'static Self {
        static THIS: LazyLock<Process> = LazyLock::new(|| {
            let mut this = Process::zeroed();
            let random = bytemuck::bytes_of_mut(&mut this);
            rustix::io::retry_on_intr(|| {
                rustix::rand::getrandom(&mut *random, rustix::rand::GetRandomFlags::empty())
            })
            .expect("the kernel has random numbers");
            let pid_namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |file| file.ino());
            Process { pid: std::process::id().into(), pid_namespace, ..this }
        });
        &THIS
    }

    /// The process `pid` of this namespace, which has no lender.
    #[cfg(feature = "test-device")]
    pub(crate) fn with_pid(pid: u32) -> Self {
        Self { name: pid.into(), pid: pid.into(), ..*Self::this() }
    }

    /// A number that no other process has.
    pub(super) fn name(&self) -> u64 {
        self.name
    }

    pub(super) fn key(&self) -> [u64; 2] {
        self.key
    }

    /// Whether it is the calling process.
    pub fn is_this(&self) -> bool {
        self.name == Self::this().name
    }

    /// Its id, unless that would name another process here, or none.
    pub fn pid(&self) -> Option<u32> {
        let same = self.pid_namespace != 0 && self.pid_namespace == Self::this().pid_namespace;
        same.then_some(self.pid as u32)
    }

    /// Opens what it has open as `fd`, and checks that this is the file that was meant.
    pub(super) fn open(&self, fd: i32, inode: u64) -> Result<OwnedFd> {
        stdio::occupy_closed();
        self.open_in_proc(fd, inode).or_else(|by_proc| {
            borrow(self, fd, inode).map_err(|by_socket| {
                Error::Memory(format!(
                    "cannot open a neighbour's memory through /proc ({by_proc}) or through a socket \
                     ({by_socket}); ranks in containers must share a network namespace, or \
                     inherit the descriptor that `farside run` names in FARSIDE_JOB_SOCKET"
                ))
            })
        })
    }

    fn open_in_proc(&self, fd: i32, inode: u64) -> io::Result<OwnedFd> {
        // A process in a new PID namespace may still see the `/proc` of the old one.
        static PROC_IS_OURS: LazyLock<bool> = LazyLock::new(|| {
            let id = std::process::id().to_string();
            std::fs::read_link("/proc/self").is_ok_and(|link| link == Path::new(&id))
        });
        let path = match self.pid() {
            _ if self.is_this() => format!("/proc/self/fd/{fd}"),
            Some(pid) if *PROC_IS_OURS => format!("/proc/{pid}/fd/{fd}"),
            _ => return Err(io::Error::other("it shows another PID namespace")),
        };
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK;
        expect_inode(rustix::fs::open(path, flags, Mode::empty())?, inode)
    }
}

pub(super) fn expect_inode(file: OwnedFd, inode: u64) -> io::Result<OwnedFd> {
    let is_right = rustix::fs::fstat(&file)?.st_ino == inode;
    is_right.then_some(file).ok_or_else(|| io::Error::other("it is another file"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_from_another_namespace_is_never_used() {
        let this = *Process::this();
        assert_eq!(this.pid(), Some(std::process::id()));
        for pid_namespace in [0, this.pid_namespace + 1] {
            assert_eq!(Process { pid_namespace, ..this }.pid(), None);
        }
    }
}
