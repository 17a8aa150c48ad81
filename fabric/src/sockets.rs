//! The sockets of a tcp provider. Neither fabric hands them out, so they are found among the
//! process's descriptors by their addresses, to be tuned and to be aborted.
//!
//! BBR is made for the internet. It paces each burst at the rate that it saw last, which inside a
//! cluster halves the speed of a large transfer. A socket that connected under BBR stays paced by the
//! kernel, at Reno's rate, and no option undoes that.
//!
//! The kernel's own timeouts are minutes. All that time, a connection whose path has returned would
//! sit out its backoff, and libfabric would refuse a peer whose old connection it still holds.
#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use rustix::net::{self, SocketAddrAny, sockopt};

use crate::descriptors;
use crate::transport::Flow;

/// The one algorithm that every kernel has and lets every user choose.
const UNPACED: &str = "reno";
/// After so long without traffic, the kernel asks whether the other end still has the connection.
const IDLE: Duration = Duration::from_secs(4);

/// How long the other end may take nothing before the kernel gives up on a socket.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    /// So that the provider's next try starts afresh.
    Connecting = 2,
    /// The kernel's tries are then never more than about 3 s apart. It also gives up on a process that is
    /// stopped and has full buffers, which only costs a new connection.
    Connected = 8,
    /// Where a connection that is lost would cost its rail.
    Endless = 20 * 24 * 3600,
}

/// A socket that its provider may close at any call. The inode tells it from the next with its number.
#[derive(Clone, Copy)]
pub(crate) struct Socket {
    descriptor: RawFd,
    inode: u64,
    pub local: SocketAddr,
}

impl Socket {
    fn at(descriptor: RawFd) -> Option<Self> {
        let local = net::getsockname(borrow(descriptor)).ok()?.try_into().ok()?;
        Some(Self { descriptor, inode: inode(descriptor)?, local })
    }

    /// The sockets on which this process listens.
    pub fn listeners() -> impl Iterator<Item = Self> {
        let listens = |&number: &RawFd| sockopt::socket_acceptconn(borrow(number)) == Ok(true);
        descriptors::all().filter(listens).filter_map(Self::at)
    }

    /// The socket that listens at `address`, and the connections that it has accepted.
    pub fn at_listener(address: SocketAddr) -> impl Iterator<Item = Self> {
        descriptors::all().filter_map(Self::at).filter(move |socket| socket.local == address)
    }

    /// Those `among` some descriptors whose other end is at `remote`.
    pub fn connected_to(
        remote: SocketAddr,
        among: impl Iterator<Item = RawFd>,
    ) -> impl Iterator<Item = Self> {
        among.filter(move |&number| other_end(number) == Some(remote)).filter_map(Self::at)
    }

    /// The connections from `ours`, each with the address of its other end.
    pub fn connected_from(ours: IpAddr) -> impl Iterator<Item = (IpAddr, Self)> {
        let sockets =
            descriptors::all().filter_map(Self::at).filter(move |it| it.local.ip() == ours);
        sockets.filter_map(|socket| Some((other_end(socket.descriptor)?.ip(), socket)))
    }

    /// Unless it has been closed.
    pub fn flow(&self) -> Option<Flow> {
        const ESTABLISHED: u8 = 1;
        // SAFETY: zeros are a valid `tcp_info`, and the call stores at most `len` bytes of one.
        let info = unsafe {
            let (mut info, mut len) =
                (std::mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as _);
            libc::getsockopt(
                self.descriptor,
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut len,
            );
            info
        };
        // The kernel counts times in milliseconds, as coarsely as in tens, and round trips in microseconds.
        let round_trip = info.tcpi_rtt / 1000;
        let (lately, waited) =
            (10 + 2 * round_trip, info.tcpi_last_ack_recv.min(info.tcpi_last_data_sent));
        self.is_open().then_some(match info.tcpi_state {
            ESTABLISHED if info.tcpi_last_data_recv <= lately => Flow::Moving,
            // A full window is no fault of the path.
            ESTABLISHED if info.tcpi_unacked == 0 && info.tcpi_probes == 0 => Flow::Delivered,
            ESTABLISHED if info.tcpi_last_ack_recv <= lately => Flow::Moving,
            ESTABLISHED if info.tcpi_retransmits > 0 => Flow::Stuck,
            // An acknowledgement may be put off for 40 ms.
            ESTABLISHED if info.tcpi_unacked > 0 && waited > 60 + 4 * round_trip => Flow::Stuck,
            _ => Flow::Unknown,
        })
    }

    pub fn is_open(&self) -> bool {
        inode(self.descriptor) == Some(self.inode)
    }

    /// Drops what it has queued in both directions, and resets the other end if that can be reached.
    /// Its provider then finds an error, and closes it.
    pub fn abort(&self) {
        if self.is_open() {
            let socket = borrow(self.descriptor);
            if let Err(error) = net::connect_unspec(socket) {
                tracing::debug!(%error, %self.local, "a connection cannot be aborted");
            }
            // This fails, and yet makes it readable, without which libfabric would never look.
            let _ = net::shutdown(socket, net::Shutdown::Both);
        }
    }

    /// A listener passes this on to every connection that it accepts.
    pub fn tune(&self, patience: Patience) {
        let socket = borrow(self.descriptor);
        let is_paced = sockopt::tcp_congestion(socket).is_ok_and(|name| name.starts_with("bbr"));
        let tuned = claim(socket, patience)
            .and_then(|()| sockopt::set_socket_keepalive(socket, true))
            .and_then(|()| sockopt::set_tcp_keepidle(socket, IDLE))
            .and_then(|()| sockopt::set_tcp_keepintvl(socket, Duration::from_secs(1)))
            .and_then(
                |()| if is_paced { sockopt::set_tcp_congestion(socket, UNPACED) } else { Ok(()) },
            );
        if let Err(error) = tuned {
            tracing::debug!(%error, %self.local, "a socket keeps its defaults");
        }
    }

    /// Whether it is known to be a probe, or some rail's connection.
    pub fn is_claimed(&self) -> bool {
        sockopt::tcp_user_timeout(borrow(self.descriptor)) != Ok(0)
    }
}

/// No provider sets this option by default, so it also marks the sockets that are accounted for.
pub(crate) fn claim(socket: impl AsFd, patience: Patience) -> rustix::io::Result<()> {
    sockopt::set_tcp_user_timeout(socket, 1000 * patience as u32)
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.descriptor
    }
}

/// Unlike `getpeername`, this also knows a socket that is still connecting, or has been reset.
fn other_end(descriptor: RawFd) -> Option<SocketAddr> {
    // The kernel refuses a length beyond that of the address.
    [size_of::<libc::sockaddr_in6>(), size_of::<libc::sockaddr_in>()].into_iter().find_map(|len| {
        // SAFETY: zeros are a valid `sockaddr_storage`, which has room for `len` bytes. If the call
        // succeeds, they are an address.
        unsafe {
            let (mut name, mut len) = (std::mem::zeroed::<libc::sockaddr_storage>(), len as _);
            let room = &raw mut name;
            let status = libc::getsockopt(
                descriptor,
                libc::SOL_SOCKET,
                libc::SO_PEERNAME,
                room.cast(),
                &mut len,
            );
            (status == 0).then(|| SocketAddrAny::read(room.cast(), len).try_into().ok())?
        }
    })
}

fn inode(descriptor: RawFd) -> Option<u64> {
    rustix::fs::fstat(borrow(descriptor)).ok().map(|status| status.st_ino)
}

fn borrow(descriptor: RawFd) -> BorrowedFd<'static> {
    // SAFETY: a descriptor that is someone else's, or closed by now, is only asked about itself. One
    // that has a provider's addresses is the provider's, and is never closed here.
    unsafe { BorrowedFd::borrow_raw(descriptor) }
}
