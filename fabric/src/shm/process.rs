//! Who a neighbour is, and how its open files get here.
//!
//! They open through `/proc` where that is allowed. Across a user or PID namespace it is not, and
//! the neighbour's [`Lender`] sends them through an abstract Unix socket. Anybody on the host can
//! reach that, so it asks for a random key, which travels only through the launcher.
#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::{Error, Result, stdio};

/// A request is repeated after so long, which shows whether the lender still lives.
const REPEAT: Duration = Duration::from_secs(1);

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

/// What a borrower asks for.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Request {
    key: [u64; 2],
    fd: i64,
    inode: u64,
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
            self.borrow(fd, inode).map_err(|by_socket| {
                Error::Memory(format!(
                    "cannot open a neighbour's memory through /proc ({by_proc}) or through a socket \
                     ({by_socket}); ranks on one host must share either their network namespace, or \
                     their user and PID namespaces"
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

    fn address(&self) -> io::Result<SocketAddrUnix> {
        Ok(SocketAddrUnix::new_abstract_name(format!("farside-{:016x}", self.name).as_bytes())?)
    }

    /// Waits for as long as the process lives, since it may be stopped in a debugger.
    fn borrow(&self, fd: i32, inode: u64) -> io::Result<OwnedFd> {
        let socket = bound_socket(&SocketAddrUnix::new_unnamed())?;
        set_socket_timeout(&socket, Timeout::Recv, Some(REPEAT))?;
        set_socket_timeout(&socket, Timeout::Send, Some(REPEAT))?;
        net::connect(&socket, &self.address()?)?;
        let request = Request { key: self.key, fd: fd.into(), inode };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attached = RecvAncillaryBuffer::new(&mut space);
        loop {
            let sent = net::send(&socket, bytemuck::bytes_of(&request), SendFlags::NOSIGNAL);
            let (mut byte, flags) = ([0], RecvFlags::CMSG_CLOEXEC);
            let body = &mut [IoSliceMut::new(&mut byte)];
            match sent.and_then(|_| net::recvmsg(&socket, body, &mut attached, flags)) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                answer => break answer.map(drop)?,
            }
        }
        let file = attached.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        expect_inode(file.ok_or_else(|| io::Error::other("no file came"))?, inode)
    }
}

fn expect_inode(file: OwnedFd, inode: u64) -> io::Result<OwnedFd> {
    let is_right = rustix::fs::fstat(&file)?.st_ino == inode;
    is_right.then_some(file).ok_or_else(|| io::Error::other("it is another file"))
}

fn bound_socket(address: &SocketAddrUnix) -> io::Result<OwnedFd> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, address)?;
    Ok(socket)
}

/// Sends this process's files to neighbours that cannot open them.
pub struct Lender {
    socket: OwnedFd,
    stopped: AtomicBool,
}

impl Lender {
    /// Opens the socket. A process has one at a time.
    pub fn open() -> io::Result<Self> {
        let socket = bound_socket(&Process::this().address()?)?;
        Ok(Self { socket, stopped: AtomicBool::new(false) })
    }

    /// Answers requests until it is [stopped](Self::stop). No request can make it wait.
    pub fn serve(&self) {
        let mut request = Request::zeroed();
        while !self.stopped.load(SeqCst) {
            let bytes = bytemuck::bytes_of_mut(&mut request);
            let Ok((_, len, Some(from))) = net::recvfrom(&self.socket, bytes, RecvFlags::empty())
            else {
                continue;
            };
            let Request { key, fd, inode } = request;
            let is_rank = len == size_of::<Request>() && key == Process::this().key;
            let file = is_rank.then(|| duplicate(fd as i32, inode)).flatten();
            let files = file.as_ref().map(AsFd::as_fd);
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut attached = SendAncillaryBuffer::new(&mut space);
            if files.is_some() {
                attached.push(SendAncillaryMessage::ScmRights(files.as_slice()));
            }
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            // The borrower asks again.
            let _ =
                net::sendmsg_addr(&self.socket, &from, &[IoSlice::new(&[0])], &mut attached, flags);
        }
    }

    /// Ends [`serve`](Self::serve).
    pub fn stop(&self) {
        self.stopped.store(true, SeqCst);
        let _ = net::shutdown(&self.socket, net::Shutdown::Read);
    }
}

fn duplicate(fd: i32, inode: u64) -> Option<OwnedFd> {
    // SAFETY: the kernel checks the number, and a result that is not negative is a new descriptor.
    let file = unsafe {
        let new = libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, libc::STDERR_FILENO + 1);
        (new >= 0).then(|| std::os::fd::FromRawFd::from_raw_fd(new))?
    };
    expect_inode(file, inode).ok()
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_file_is_lent_only_for_the_key_and_only_while_the_lender_lives() {
        let (this, file) = (*Process::this(), tempfile::tempfile().unwrap());
        let (fd, inode) = (file.as_raw_fd(), file.metadata().unwrap().ino());
        let lender = Lender::open().unwrap();
        let answers = std::thread::scope(|scope| {
            scope.spawn(|| lender.serve());
            let stranger = Process { key: [this.key[0], !this.key[1]], ..this };
            let asked =
                [(this, fd, inode), (stranger, fd, inode), (this, fd, !inode), (this, -1, 0)];
            let answers = asked.map(|(from, fd, inode)| from.borrow(fd, inode).is_ok());
            lender.stop();
            answers
        });
        assert_eq!(answers, [true, false, false, false]);
        drop(lender);
        assert!(this.borrow(fd, inode).is_err());
    }

    #[test]
    fn an_id_from_another_namespace_is_never_used() {
        let this = *Process::this();
        assert_eq!(this.pid(), Some(std::process::id()));
        for pid_namespace in [0, this.pid_namespace + 1] {
            assert_eq!(Process { pid_namespace, ..this }.pid(), None);
        }
    }
}
