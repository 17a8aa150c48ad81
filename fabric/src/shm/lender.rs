//! Passes open files between neighbours that cannot open each other's through `/proc`.
//!
//! Each has a datagram socket with an abstract name. A request carries one end of a socket pair, on
//! which the file comes back, and which closes if the lender dies. Anybody on the host can reach the
//! name, so a request must have the lender's random key, which travels only through the launcher.
//!
//! Such names belong to the network namespace in which a socket was made. `farside run` makes each
//! rank's socket itself, so that its ranks may have network namespaces of their own too.
#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bytemuck::{Pod, Zeroable};
use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::Process;
use super::process::expect_inode;
use crate::stdio;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Request {
    key: [u64; 2],
    fd: i64,
    inode: u64,
}

/// Sends this process's files to its neighbours. While it exists, the process can borrow theirs.
pub struct Lender {
    socket: OwnedFd,
    stopped: AtomicBool,
}

fn current() -> MutexGuard<'static, Weak<Lender>> {
    static CURRENT: Mutex<Weak<Lender>> = Mutex::new(Weak::new());
    CURRENT.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Lender {
    /// The variable through which a launcher names the socket that a rank inherits.
    pub const VARIABLE: &str = "FARSIDE_JOB_SOCKET";

    /// A socket for a rank to inherit, and the value of [`VARIABLE`](Self::VARIABLE) that names it.
    pub fn new_socket() -> io::Result<(OwnedFd, String)> {
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let name = format!("{}:{}", socket.as_raw_fd(), rustix::fs::fstat(&socket)?.st_ino);
        Ok((socket, name))
    }

    /// Opens it on the launcher's socket, or else on a new one. A process has one at a time.
    pub fn open() -> io::Result<Arc<Self>> {
        let address = address_of(Process::this())?;
        let bind = |socket: OwnedFd| net::bind(&socket, &address).map(|()| socket);
        let socket = match inherited().map(bind) {
            Some(Ok(socket)) => socket,
            _ => bind(Self::new_socket()?.0)?,
        };
        let lender = Arc::new(Self { socket, stopped: AtomicBool::new(false) });
        *current() = Arc::downgrade(&lender);
        Ok(lender)
    }

    /// Answers requests until it is [stopped](Self::stop). No request can make it wait.
    pub fn serve(&self) {
        while !self.stopped.load(SeqCst) {
            // Peeking opens no descriptor, so the standard streams can be seen to before one arrives.
            let _ = net::recv(&self.socket, &mut [0; 1], RecvFlags::PEEK);
            stdio::occupy_closed();
            let mut request = Request::zeroed();
            if let Ok(Some(back)) =
                receive(self.socket.as_fd(), bytemuck::bytes_of_mut(&mut request))
                && request.key == Process::this().key()
                && let Some(file) = duplicate(request.fd as RawFd, request.inode)
            {
                let _ = with_attached(file.as_fd(), |attached| {
                    net::sendmsg(
                        &back,
                        &[IoSlice::new(&[0])],
                        attached,
                        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
                    )
                });
            }
        }
    }

    /// Ends [`serve`](Self::serve).
    pub fn stop(&self) {
        self.stopped.store(true, SeqCst);
        let _ = net::shutdown(&self.socket, net::Shutdown::Read);
    }
}

/// Gets what `owner` has open as `fd`. It waits for as long as that process lives, since it may be
/// stopped in a debugger.
pub(super) fn borrow(owner: &Process, fd: RawFd, inode: u64) -> io::Result<OwnedFd> {
    let ours = current().upgrade().ok_or_else(|| io::Error::other("this rank has none"))?;
    let (back, theirs) =
        net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let (request, address) =
        (Request { key: owner.key(), fd: fd.into(), inode }, address_of(owner)?);
    with_attached(theirs.as_fd(), |attached| {
        let body = [IoSlice::new(bytemuck::bytes_of(&request))];
        retry_on_intr(|| {
            net::sendmsg_addr(&ours.socket, &address, &body, attached, SendFlags::NOSIGNAL)
        })
    })?;
    drop(theirs);
    let file = receive(back.as_fd(), &mut [0])?;
    expect_inode(file.ok_or_else(|| io::Error::other("no file came"))?, inode)
}

fn address_of(process: &Process) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("farside-{:016x}", process.name()).as_bytes())?)
}

/// The launcher's socket, unless a wrapper has closed it.
fn inherited() -> Option<OwnedFd> {
    let name = std::env::var(Lender::VARIABLE).ok()?;
    let (fd, inode) = name.split_once(':')?;
    let fd = fd.parse().ok()?;
    let socket = duplicate(fd, inode.parse().ok()?)?;
    // SAFETY: it is the socket that the launcher meant for this, and the program's children must not get it.
    drop(unsafe { OwnedFd::from_raw_fd(fd) });
    Some(socket)
}

/// A new descriptor for `fd`, if that is open and is the file `inode`.
fn duplicate(fd: RawFd, inode: u64) -> Option<OwnedFd> {
    // SAFETY: the kernel checks the number, and a result that is not negative is a new descriptor.
    let file = unsafe {
        let new = libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, libc::STDERR_FILENO + 1);
        (new >= 0).then(|| OwnedFd::from_raw_fd(new))?
    };
    expect_inode(file, inode).ok()
}

fn with_attached<T>(file: BorrowedFd<'_>, send: impl FnOnce(&mut SendAncillaryBuffer) -> T) -> T {
    let (files, mut space) = ([file], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&files));
    send(&mut attached)
}

/// Waits for a message, and returns the file that came with it.
fn receive(socket: BorrowedFd<'_>, body: &mut [u8]) -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut attached, mut body) = (RecvAncillaryBuffer::new(&mut space), [IoSliceMut::new(body)]);
    retry_on_intr(|| net::recvmsg(socket, &mut body, &mut attached, RecvFlags::CMSG_CLOEXEC))?;
    Ok(attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    }))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_file_is_lent_only_for_the_key() {
        let (this, file) = (*Process::this(), tempfile::tempfile().unwrap());
        let (fd, inode) = (file.as_raw_fd(), file.metadata().unwrap().ino());
        let mut stranger = this;
        bytemuck::bytes_of_mut(&mut stranger)[size_of::<u64>()] ^= 1;
        assert!(stranger.name() == this.name() && stranger.key() != this.key());
        let lender = Lender::open().unwrap();
        let answers = std::thread::scope(|scope| {
            scope.spawn(|| lender.serve());
            let asked =
                [(this, fd, inode), (stranger, fd, inode), (this, fd, !inode), (this, -1, 0)];
            let answers = asked.map(|(owner, fd, inode)| borrow(&owner, fd, inode).is_ok());
            lender.stop();
            answers
        });
        assert_eq!(answers, [true, false, false, false]);
        assert!(borrow(&this, fd, inode).is_err(), "a lender that has stopped is not waited for");
    }
}
