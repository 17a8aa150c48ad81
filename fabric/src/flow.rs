//! Tells a path that is busy from one that is cut, by what the kernel knows of a rail's tcp sockets.
//!
//! A peer's answer may wait behind megabytes, or for a core. Its kernel's acknowledgements do not. All
//! ranks of a host share the path to its NIC, so any of their connections can vouch for it.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::sockets::{Flow, Socket};

/// How long the list of the sockets is kept: if connections have come or gone, and otherwise.
const SHORTEST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(4);

/// The connections of the rail at one address.
pub(crate) struct Flows {
    ours: IpAddr,
    /// By the address of the other end.
    sockets: Vec<(IpAddr, Socket)>,
    listed: Option<Instant>,
    pub has_changed: bool,
}

impl Flows {
    pub fn new(ours: IpAddr) -> Self {
        Self { ours, sockets: Vec::new(), listed: None, has_changed: false }
    }

    /// Whether the kernel has just heard from `theirs`, or has delivered all that it was given for there.
    pub fn is_moving(&mut self, theirs: IpAddr) -> bool {
        let life = if self.has_changed { SHORTEST } else { LONGEST };
        if self.listed.is_none_or(|when| when.elapsed() > life) {
            self.sockets = Socket::connected_from(self.ours).collect();
            self.sockets.sort_unstable_by_key(|&(ip, _)| ip);
            (self.listed, self.has_changed) = (Some(Instant::now()), false);
        }
        let first = self.sockets.partition_point(|&(ip, _)| ip < theirs);
        let mut is_delivered = None;
        for (_, socket) in self.sockets[first..].iter().take_while(|&&(ip, _)| ip == theirs) {
            match socket.flow() {
                Flow::Moving => return true,
                Flow::Closed => {
                    self.has_changed = true;
                    return false;
                }
                flow => *is_delivered.get_or_insert(true) &= flow == Flow::Delivered,
            }
        }
        is_delivered == Some(true)
    }
}
