//! Takes BBR off the sockets of a TCP provider, on hosts where it is the default.
//!
//! BBR is made for the internet. It paces each burst at the rate that it saw last, which inside a
//! cluster halves the speed of a large transfer. Neither fabric has an option for this or
//! hands out its sockets, so they are found among the process's descriptors by their addresses. A
//! socket that is not found keeps BBR, and is only slower. One that connected under BBR stays paced
//! by the kernel, at Reno's rate, and no option undoes that.
#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::net::{self, SocketAddrAny, sockopt};

/// The one algorithm that every kernel has and lets every user choose.
const UNPACED: &str = "reno";

/// Whether new sockets of this host are paced.
pub(crate) fn is_default() -> bool {
    let algorithm = std::fs::read("/proc/sys/net/ipv4/tcp_congestion_control");
    algorithm.is_ok_and(|name| name.starts_with(b"bbr"))
}

/// Frees the socket that listens at `address`, and with it every connection that it accepts.
pub(crate) fn free_listener(address: SocketAddr) {
    free(|socket| net::getsockname(socket).ok(), address);
}

/// Frees this process's connection to the listener at `address`, if there is one.
pub(crate) fn free_connection(address: SocketAddr) {
    free(|socket| net::getpeername(socket).ok().flatten(), address);
}

/// The addresses at which this process listens.
pub(crate) fn listeners() -> Vec<SocketAddr> {
    listening_sockets().into_iter().map(|(_, address)| address).collect()
}

/// The same, with their descriptors.
pub(crate) fn listening_sockets() -> Vec<(RawFd, SocketAddr)> {
    let mut found = Vec::new();
    each_descriptor(|socket| {
        if sockopt::socket_acceptconn(socket) == Ok(true) {
            let address = net::getsockname(socket).and_then(SocketAddr::try_from);
            found.extend(address.map(|address| (socket.as_raw_fd(), address)));
        }
    });
    found
}

fn free(name: impl Fn(BorrowedFd) -> Option<SocketAddrAny>, address: SocketAddr) {
    each_descriptor(|socket| {
        if name(socket) == Some(address.into())
            && let Err(error) = sockopt::set_tcp_congestion(socket, UNPACED)
        {
            tracing::debug!(%error, %address, "a socket keeps BBR");
        }
    });
}

fn each_descriptor(mut visit: impl FnMut(BorrowedFd)) {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    for number in entries.filter_map(|it| it.file_name().to_str()?.parse::<RawFd>().ok()) {
        // SAFETY: a descriptor that is someone else's, or closed by now, is only asked about
        // itself. One that has a provider's address is the provider's, and only gets an option set.
        visit(unsafe { BorrowedFd::borrow_raw(number) });
    }
}
