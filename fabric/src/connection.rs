//! The tcp connection between a rail and one of its peers. It is ended by aborting its socket at both
//! ends: libfabric has no call for that, and UCX's waits for room in the socket.
//!
//! Only the end that has opened a connection can tell whose it is. It names it to the other by its port.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use crate::descriptors;
use crate::sockets::Socket;
use crate::transport::Severed;

/// The least time between two searches that find nothing.
const SEARCH_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Connection {
    /// The listeners of this rail and of the peer's.
    ours: SocketAddr,
    theirs: SocketAddr,
    /// Whether the provider connects from the address of its listener.
    binds: bool,
    /// The latest socket that it has opened, and when a search for that last found nothing.
    outgoing: Option<Socket>,
    missed: Option<Instant>,
    /// The port of the last such socket that took work, or 0. The peer may still hold its other end.
    used_port: u16,
    /// Until the provider has closed a socket, it may still apply what it has read from it.
    aborted: Vec<Socket>,
}

impl Connection {
    pub fn new(ours: SocketAddr, theirs: SocketAddr, binds: bool) -> Self {
        Self {
            ours,
            theirs,
            binds,
            outgoing: None,
            missed: None,
            used_port: 0,
            aborted: Vec::new(),
        }
    }

    /// The provider may just have begun to connect.
    pub fn connecting(&mut self) {
        self.outgoing.take_if(|socket| !socket.is_open());
        if self.outgoing.is_none() && self.missed.is_none_or(|when| when.elapsed() > SEARCH_PAUSE) {
            self.outgoing =
                self.find(descriptors::newest_first()).inspect(Socket::limit_connecting);
            self.missed = self.outgoing.is_none().then(Instant::now);
        }
    }

    /// The provider has given up its socket, and will close it some time.
    pub fn disconnected(&mut self) {
        (self.outgoing, self.missed) = (None, None);
    }

    /// The provider has taken work, so it is connected.
    pub fn connected(&mut self) {
        self.used_port =
            self.outgoing().inspect(Socket::tune).map_or(0, |socket| socket.local.port());
    }

    /// There is none if the peer has opened the connection.
    fn outgoing(&mut self) -> Option<Socket> {
        if self.missed.take().is_some() {
            self.outgoing = self.find(descriptors::all());
        }
        self.outgoing.filter(Socket::is_open)
    }

    fn find(&self, among: impl Iterator<Item = RawFd>) -> Option<Socket> {
        Socket::connected_to(self.theirs, among)
            .find(|it| !self.binds || it.local.ip() == self.ours.ip())
    }

    /// As [`Transport::sever`](crate::transport::Transport::sever).
    pub fn sever(&mut self) -> Severed {
        let latest = self.outgoing().inspect(|&socket| self.abort(socket));
        let ports = [std::mem::take(&mut self.used_port), latest.map_or(0, |it| it.local.port())];
        Severed(bytemuck::cast(ports))
    }

    /// As [`Transport::shut_out`](crate::transport::Transport::shut_out).
    pub fn shut_out(&mut self, Severed(ports): Severed) -> bool {
        let mut ports = Vec::from(bytemuck::cast::<_, [u16; 2]>(ports));
        ports.dedup();
        for port in ports.into_iter().filter(|&port| port != 0) {
            let mut sockets =
                Socket::connected_to(SocketAddr::new(self.theirs.ip(), port), descriptors::all());
            sockets.find(|socket| socket.local == self.ours).inspect(|&socket| self.abort(socket));
        }
        self.aborted.retain(Socket::is_open);
        self.aborted.is_empty()
    }

    fn abort(&mut self, socket: Socket) {
        socket.abort();
        self.aborted.retain(Socket::is_open);
        self.aborted.push(socket);
    }
}
