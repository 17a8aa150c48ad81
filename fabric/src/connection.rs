//! The tcp connection between a rail and one of its peers. It is ended by aborting its socket at both
//! ends: libfabric has no call for that, and UCX's waits for room in the socket.
//!
//! Only the end that has opened a connection can tell whose it is. It names it to the other by its port.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use crate::descriptors;
use crate::sockets::{Patience, Socket};
use crate::transport::Severed;

/// The least time between two searches that find nothing.
const SEARCH_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Connection {
    /// The listeners of this rail and of the peer's.
    ours: SocketAddr,
    theirs: SocketAddr,
    patience: Patience,
    /// The latest socket that it has opened, and when a search for that last found nothing.
    outgoing: Option<Socket>,
    missed: Option<Instant>,
    /// The port of the last such socket that took work, or 0. The peer may still hold its other end.
    used_port: u16,
    /// Until the provider has closed a socket, it may still apply what it has read from it.
    aborted: Vec<Socket>,
    /// What is being shut out.
    shut: Option<Severed>,
}

impl Connection {
    pub fn new(ours: SocketAddr, theirs: SocketAddr, patience: Patience) -> Self {
        Self {
            ours,
            theirs,
            patience,
            outgoing: None,
            missed: None,
            used_port: 0,
            aborted: Vec::new(),
            shut: None,
        }
    }

    pub fn peer(&self) -> IpAddr {
        self.theirs.ip()
    }

    /// The provider may just have begun to connect.
    pub fn connecting(&mut self) {
        self.outgoing.take_if(|socket| !socket.is_open());
        if self.outgoing.is_none() && self.missed.is_none_or(|when| when.elapsed() > SEARCH_PAUSE) {
            self.search(descriptors::newest_first());
            self.missed = self.outgoing.is_none().then(Instant::now);
        }
    }

    /// The provider has given up its socket, and will close it some time.
    pub fn disconnected(&mut self) {
        (self.outgoing, self.missed) = (None, None);
    }

    /// The provider has taken work, so it is connected. It has no socket of its own if the peer was first.
    pub fn connected(&mut self) {
        if self.missed.take().is_some() || self.outgoing.is_some_and(|socket| !socket.is_open()) {
            self.search(descriptors::all());
        }
        self.used_port = self.outgoing.map_or(0, |socket| socket.local.port());
        self.set_patience(self.patience);
    }

    pub fn set_patience(&mut self, patience: Patience) {
        self.patience = patience;
        self.outgoing.filter(Socket::is_open).inspect(|socket| socket.tune(patience));
    }

    /// The local address is no guide: UCX 1.13 connects from any.
    fn search(&mut self, among: impl Iterator<Item = RawFd>) {
        let found = Socket::connected_to(self.theirs, among).find(|socket| !socket.is_claimed());
        self.outgoing = found.inspect(|socket| socket.tune(Patience::Connecting));
    }

    /// As [`Transport::sever`](crate::transport::Transport::sever).
    pub fn sever(&mut self) -> Severed {
        if self.missed.is_some() {
            self.search(descriptors::all());
        }
        let latest = self.outgoing.filter(Socket::is_open).inspect(|&socket| self.abort(socket));
        let ports = [std::mem::take(&mut self.used_port), latest.map_or(0, |it| it.local.port())];
        Severed(bytemuck::cast(ports))
    }

    /// As [`Transport::shut_out`](crate::transport::Transport::shut_out).
    pub fn shut_out(&mut self, severed: Severed) -> bool {
        if self.shut.replace(severed) != Some(severed) {
            self.abort_accepted(severed);
        }
        self.aborted.retain(Socket::is_open);
        self.shut.take_if(|_| self.aborted.is_empty()).is_some()
    }

    /// Aborts this end of the connections that the peer has opened and severed.
    pub fn abort_accepted(&mut self, Severed(ports): Severed) {
        let mut ports = Vec::from(bytemuck::cast::<_, [u16; 2]>(ports));
        ports.dedup();
        for port in ports.into_iter().filter(|&port| port != 0) {
            let remote = SocketAddr::new(self.theirs.ip(), port);
            let mut sockets = Socket::connected_to(remote, descriptors::all());
            sockets.find(|socket| socket.local == self.ours).inspect(|&socket| self.abort(socket));
        }
    }

    fn abort(&mut self, socket: Socket) {
        socket.abort();
        self.aborted.retain(Socket::is_open);
        self.aborted.push(socket);
    }
}
