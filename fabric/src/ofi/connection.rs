//! The tcp connection between a rail and one of its peers. libfabric has no call that ends it, so
//! its socket is aborted at both ends.
//!
//! Only the end that has opened a connection can tell whose it is. It names it to the other by its port.

use std::net::SocketAddr;

use crate::sockets::{Outgoing, Socket};
use crate::transport::Severed;

pub(super) struct Connection {
    /// This rail's listener.
    ours: SocketAddr,
    outgoing: Outgoing,
    /// The port of the last outgoing connection that took work, or 0. The peer may still hold that.
    used_port: u16,
    /// The sockets that have been aborted. Until the provider has closed one, it may still apply what it
    /// has read from it.
    aborted: Vec<Socket>,
}

impl Connection {
    pub fn new(ours: SocketAddr, theirs: SocketAddr) -> Self {
        Self { ours, outgoing: Outgoing::new(theirs), used_port: 0, aborted: Vec::new() }
    }

    /// The provider has refused work. It opens a connection in no other call.
    pub fn connecting(&mut self) {
        self.outgoing.connecting(|local| local.ip() == self.ours.ip());
    }

    /// The provider has taken work again.
    pub fn connected(&mut self) {
        self.used_port =
            self.outgoing().inspect(Socket::tune).map_or(0, |socket| socket.local.port());
    }

    fn outgoing(&mut self) -> Option<Socket> {
        self.outgoing.find(|local| local.ip() == self.ours.ip())
    }

    pub fn sever(&mut self) -> Severed {
        let latest = self.outgoing().inspect(|&socket| self.abort(socket));
        let ports = [std::mem::take(&mut self.used_port), latest.map_or(0, |it| it.local.port())];
        Severed(bytemuck::cast(ports))
    }

    pub fn shut_out(&mut self, Severed(ports): Severed) -> bool {
        for port in bytemuck::cast::<_, [u16; 2]>(ports).into_iter().filter(|&port| port != 0) {
            let remote = SocketAddr::new(self.outgoing.listener.ip(), port);
            Socket::accepted(self.ours, remote).inspect(|&socket| self.abort(socket));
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
