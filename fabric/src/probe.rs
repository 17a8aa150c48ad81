//! Finds out whether a peer's host answers, without the help of the peer's process.
//!
//! Each rail keeps a TCP port bound and never listens on it, so the kernel refuses every
//! connection there, and a refusal proves that the host is alive. The provider's own port is only
//! the fallback, for firewalls that open nothing else: probes would fill the backlog of a process
//! that is stopped in a debugger.
#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// How long the beacon has to answer before the provider's port is tried too.
const BEACON_PATIENCE: Duration = Duration::from_millis(500);
/// How long the provider's port then has. TCP repeats a lost request after a second.
const PORT_PATIENCE: Duration = Duration::from_millis(1500);

/// The port that answers this rail's peers, and the NIC that this rail's probes leave from.
pub(crate) struct Beacon {
    socket: OwnedFd,
    nic: String,
    pub address: SocketAddr,
}

impl Beacon {
    pub fn new(nic: &str, ip: IpAddr) -> Result<Self, Errno> {
        let socket = bound_socket(ip)?;
        Ok(Self { address: net::getsockname(&socket)?.try_into()?, nic: nic.to_owned(), socket })
    }

    /// Whether the NIC is down, has no carrier, or is gone.
    pub fn is_down(&self) -> bool {
        // SAFETY: zeros are a valid `ifreq`, the name keeps its terminator, and this request
        // stores the flags in it.
        unsafe {
            let mut request: libc::ifreq = std::mem::zeroed();
            let name = self.nic.bytes().take(libc::IFNAMSIZ - 1);
            for (to, from) in request.ifr_name.iter_mut().zip(name) {
                *to = from as _;
            }
            let socket = self.socket.as_raw_fd();
            libc::ioctl(socket, libc::SIOCGIFFLAGS as _, &raw mut request) < 0
                || i32::from(request.ifr_ifru.ifru_flags) & libc::IFF_RUNNING == 0
        }
    }

    /// Starts to connect to `to`, unless this process is out of sockets.
    pub fn knock(&self, to: SocketAddr) -> Option<Knock> {
        let mut knock = Knock {
            socket: bound_socket(self.address.ip()).ok()?,
            to,
            started: Instant::now(),
            answer: None,
        };
        knock.answer();
        Some(knock)
    }
}

fn bound_socket(ip: IpAddr) -> Result<OwnedFd, Errno> {
    let family = match ip {
        IpAddr::V4(_) => AddressFamily::INET,
        IpAddr::V6(_) => AddressFamily::INET6,
    };
    crate::stdio::occupy_closed();
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    net::bind(&socket, &SocketAddr::new(ip, 0))?;
    Ok(socket)
}

/// One attempt to connect, which never waits.
pub(crate) struct Knock {
    socket: OwnedFd,
    to: SocketAddr,
    started: Instant,
    answer: Option<Result<(), Errno>>,
}

impl Knock {
    /// How the attempt ended, once it has.
    pub fn answer(&mut self) -> Option<Result<(), Errno>> {
        if self.answer.is_none() {
            // Connecting again reports on the attempt that is under way.
            self.answer = match net::connect(&self.socket, &self.to) {
                Err(Errno::INPROGRESS | Errno::ALREADY | Errno::INTR) => None,
                Err(Errno::ISCONN) => Some(Ok(())),
                answer => Some(answer),
            };
        }
        self.answer
    }

    fn host_answered(&mut self) -> bool {
        matches!(self.answer(), Some(Ok(()) | Err(Errno::CONNREFUSED)))
    }

    fn is_over(&self, patience: Duration) -> bool {
        self.answer.is_some() || self.started.elapsed() > patience
    }
}

/// The probes of one peer.
pub(crate) struct Probe {
    /// The provider's listening socket.
    pub listener: SocketAddr,
    beacon: SocketAddr,
    at_beacon: Option<Knock>,
    at_listener: Option<Knock>,
}

impl Probe {
    pub fn new(listener: SocketAddr, beacon_port: u16) -> Self {
        Self {
            listener,
            beacon: SocketAddr::new(listener.ip(), beacon_port),
            at_beacon: None,
            at_listener: None,
        }
    }

    /// Starts a probe, or returns the verdict of the one under way if there is one yet.
    pub fn verdict(&mut self, from: &Beacon) -> Option<bool> {
        let verdict = match from.is_down() {
            true => false,
            false => self.advance(from)?,
        };
        self.end();
        Some(verdict)
    }

    /// Closes the sockets of the probe under way.
    pub fn end(&mut self) {
        (self.at_beacon, self.at_listener) = (None, None);
    }

    fn advance(&mut self, from: &Beacon) -> Option<bool> {
        let Some(first) = &mut self.at_beacon else {
            self.at_beacon = from.knock(self.beacon);
            return None;
        };
        if first.host_answered() {
            return Some(true);
        }
        if self.at_listener.is_none() && first.is_over(BEACON_PATIENCE) {
            self.at_listener = from.knock(self.listener);
        }
        let second = self.at_listener.as_mut()?;
        match second.host_answered() {
            true => Some(true),
            false => second.is_over(PORT_PATIENCE).then_some(false),
        }
    }
}
