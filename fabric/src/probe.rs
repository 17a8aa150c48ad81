//! Finds out whether a peer's host answers, without the help of the peer's process.
//!
//! Each rail keeps a TCP port bound and never listens on it, so the kernel refuses every connection
//! there, and a refusal proves that the host is alive. Over tcp the provider's own port must accept
//! too: a firewall, or another host with the same address, refuses as well. That port is tried
//! seldom, since probes fill the backlog of a process that is stopped in a debugger.
#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::flow::Flows;
use crate::sockets::{self, Patience};
use crate::topology::{Kind, Nic};
use crate::transport::Flow;
use crate::{Error, Result, descriptors};

/// How long the beacon has to answer before the provider's port is tried too.
const BEACON_PATIENCE: Duration = Duration::from_millis(500);
/// How long the last port that is tried has. TCP repeats a lost request after a second.
const PATIENCE: Duration = Duration::from_millis(1500);
/// For so many probes after the provider's port has accepted one, the beacon's answer is enough.
const CREDIT: u32 = 8;

/// The port that answers this rail's peers, and the interface that this rail's probes leave from.
pub(crate) struct Beacon {
    socket: OwnedFd,
    nic: String,
    pub address: SocketAddr,
    flows: Flows,
}

impl Beacon {
    /// On the interface that has `ip`. A rail that has none gets the host's best interface.
    pub fn new(ip: Option<IpAddr>) -> Option<Self> {
        let interfaces = if_addrs::get_if_addrs().ok()?.into_iter();
        let chosen = interfaces.filter(|it| ip.is_none_or(|ip| it.ip() == ip));
        let chosen = chosen.min_by_key(|interface| {
            let Nic { up, kind, .. } = Nic::interface(&interface.name);
            (kind == Kind::Loopback || !up, interface.ip().is_ipv6(), kind)
        })?;
        let socket = bound_socket(chosen.ip()).ok()?;
        let address = net::getsockname(&socket).ok()?.try_into().ok()?;
        Some(Self { address, flows: Flows::new(chosen.ip()), nic: chosen.name, socket })
    }

    /// The rail is about to get another connection.
    pub fn expect_connection(&mut self) {
        self.flows.has_changed = true;
    }

    /// What the rail's tcp connections show about the path to `theirs`, without any probe.
    pub fn flow(&mut self, theirs: IpAddr) -> Flow {
        if self.is_down() { Flow::Stuck } else { self.flows.to(theirs) }
    }

    /// Whether the NIC is down, has no carrier, or is gone.
    fn is_down(&self) -> bool {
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

    /// Starts to connect to `to`.
    pub fn knock(&self, to: SocketAddr) -> Knock {
        let socket = bound_socket(self.address.ip()).and_then(|socket| {
            sockets::claim(&socket, Patience::Connected)?;
            // libfabric 1.17 never closes a connection that ends in good order before it has said a word.
            sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).map(|()| socket)
        });
        let mut knock = Knock { socket, to, started: Instant::now(), answer: None };
        knock.answer();
        knock
    }
}

fn bound_socket(ip: IpAddr) -> Result<OwnedFd, Errno> {
    let socket = new_socket(ip, SocketType::STREAM)?;
    net::bind(&socket, &SocketAddr::new(ip, 0))?;
    Ok(socket)
}

fn new_socket(like: IpAddr, kind: SocketType) -> Result<OwnedFd, Errno> {
    let family = if like.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    crate::stdio::occupy_closed();
    net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
}

/// Fails if connecting to `to` would fail at once, for want of a route or a descriptor. Nothing is sent.
pub(crate) fn check_route(to: SocketAddr) -> Result<()> {
    let routed = new_socket(to.ip(), SocketType::DGRAM).and_then(|it| net::connect(it, &to));
    routed.map_err(|error| failure(to, error))
}

fn failure(to: SocketAddr, error: Errno) -> Error {
    match error {
        Errno::MFILE => descriptors::exhausted(),
        Errno::TIMEDOUT => Error::Link(format!("{} does not answer", to.ip())),
        _ => Error::Link(format!("cannot connect to {to}: {error}")),
    }
}

/// One attempt to connect, which never waits.
pub(crate) struct Knock {
    socket: Result<OwnedFd, Errno>,
    to: SocketAddr,
    started: Instant,
    answer: Option<Result<(), Errno>>,
}

impl Knock {
    /// How the attempt ended, once it has.
    pub fn answer(&mut self) -> Option<Result<(), Errno>> {
        if self.answer.is_none() {
            // Connecting again reports on the attempt that is under way.
            let socket = self.socket.as_ref().map_err(|&error| error);
            self.answer = match socket.and_then(|socket| net::connect(socket, &self.to)) {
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

    /// As [`answer`](Self::answer), and a time-out once `patience` is up.
    fn outcome(&mut self, patience: Duration) -> Option<Result<(), Errno>> {
        self.answer().or((self.started.elapsed() > patience).then_some(Err(Errno::TIMEDOUT)))
    }
}

/// The probes of one peer.
pub(crate) struct Probe {
    beacon: SocketAddr,
    /// The provider's listening socket, over tcp.
    listener: Option<SocketAddr>,
    at_beacon: Option<Knock>,
    at_listener: Option<Knock>,
    /// What is left of the [`CREDIT`], once the listener has accepted.
    credit: Option<u32>,
}

impl Probe {
    pub fn new(beacon: SocketAddr, listener: Option<SocketAddr>) -> Self {
        Self { beacon, listener, at_beacon: None, at_listener: None, credit: None }
    }

    /// Starts a probe, or returns the verdict of the one under way if there is one yet.
    pub fn verdict(&mut self, from: &Beacon) -> Option<Result<()>> {
        let verdict = match from.is_down() {
            true => Err(Error::Link(format!("{} is down", from.nic))),
            false => self.advance(from)?,
        };
        (self.at_beacon, self.at_listener) = (None, None);
        Some(verdict)
    }

    /// Closes the sockets of the probe under way, and forgets the earlier ones.
    pub fn end(&mut self) {
        *self = Self::new(self.beacon, self.listener);
    }

    fn advance(&mut self, from: &Beacon) -> Option<Result<()>> {
        let Some(first) = &mut self.at_beacon else {
            self.at_beacon = Some(from.knock(self.beacon));
            return None;
        };
        let host_answered = first.host_answered();
        let Some(listener) = self.listener else {
            let outcome = first.outcome(PATIENCE)?;
            return Some(
                outcome
                    .or_else(|error| host_answered.then_some(()).ok_or(failure(first.to, error))),
            );
        };
        if let Some(credit @ 1..) = &mut self.credit {
            if host_answered {
                *credit -= 1;
                return Some(Ok(()));
            }
            let _not_by_the_beacon = first.outcome(BEACON_PATIENCE)?;
        }
        let second = self.at_listener.get_or_insert_with(|| from.knock(listener));
        match second.outcome(PATIENCE)? {
            Ok(()) => {}
            // Its backlog is full.
            Err(Errno::TIMEDOUT) if host_answered && self.credit.is_some() => {}
            Err(error) => return Some(Err(failure(listener, error))),
        }
        self.credit = Some(CREDIT);
        Some(Ok(()))
    }
}

/// The bytes in which a rail's address gives a socket's, if it has one.
pub(crate) const ADDRESS: usize = 18;

pub(crate) fn encode(address: Option<SocketAddr>) -> [u8; ADDRESS] {
    let (ip, port) = address.map_or((0, 0), |address| match address.ip() {
        IpAddr::V4(ip) => (ip.to_ipv6_mapped().to_bits(), address.port()),
        IpAddr::V6(ip) => (ip.to_bits(), address.port()),
    });
    let mut bytes = [0; ADDRESS];
    bytes[..2].copy_from_slice(&port.to_be_bytes());
    bytes[2..].copy_from_slice(&ip.to_be_bytes());
    bytes
}

pub(crate) fn decode([high, low, ip @ ..]: [u8; ADDRESS]) -> Option<SocketAddr> {
    let address = SocketAddr::new(IpAddr::from(ip).to_canonical(), u16::from_be_bytes([high, low]));
    (address.port() != 0).then_some(address)
}
