//! Wakes a peer whose provider has no descriptor to sleep on, by a UDP datagram beside the NIC's traffic.
//!
//! A rail that has been rung looks at its provider every [`NAP`] for a while, and otherwise only every
//! [`REST`]. A sender rings often enough for that while to cover all its work, and never from within the
//! call that posts it. A datagram that is lost, or stopped by a firewall, costs only time.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::transport::Endpoint;

/// The time between two polls of a rail that has been rung or has work of its own, and of any other.
const NAP: Duration = Duration::from_micros(50);
const REST: Duration = Duration::from_millis(10);
/// The least time between two rings for one peer, and the time for which each keeps it awake.
const INTERVAL: Duration = Duration::from_millis(1);
const AWAKE: Duration = Duration::from_micros(1500);
/// What completes within this needs no ring. Nor does a ring delay the answer of a peer that polls.
const GRACE: Duration = Duration::from_micros(10);
/// The most datagrams that are read at once.
const BATCH: usize = 64;

/// Where a doorbell is, and what a ring must say, so that a stranger cannot keep the rail awake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Button {
    pub address: SocketAddr,
    pub secret: [u8; 8],
}

pub(super) struct Doorbell {
    pub button: Button,
    socket: UdpSocket,
    timer: OwnedFd,
    /// Readable when one of those two is.
    both: OwnedFd,
    awake_until: Instant,
    /// Whether a message has come since the last sleep. That counts as a ring, which may have been lost.
    pub has_received: bool,
    calls: Calls,
}

impl Doorbell {
    pub fn open(ip: IpAddr) -> std::io::Result<Self> {
        crate::stdio::occupy_closed();
        let socket = UdpSocket::bind((ip, 0))?;
        socket.set_nonblocking(true)?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        let both = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for source in [socket.as_fd(), timer.as_fd()] {
            epoll::add(&both, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        let mut button = Button { address: socket.local_addr()?, secret: [0; 8] };
        getrandom(&mut button.secret, GetRandomFlags::empty())?;
        let now = Instant::now();
        Ok(Self {
            button,
            socket,
            timer,
            both,
            awake_until: now,
            has_received: false,
            calls: Calls::new(now),
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.both.as_fd()
    }

    /// Takes in the rail's next peer.
    pub fn add_peer(&mut self, button: Option<Button>) {
        self.calls.peers.push(Callee { button, ..Callee::default() });
    }

    /// Work for `to` has been posted or refused. If it `is_unseen`, nothing will show its arrival.
    #[inline(never)]
    pub fn note(&mut self, to: Endpoint, is_unseen: bool) {
        self.calls.note(to, is_unseen);
    }

    /// Rings the peers that are due. `is_awaited` says whether one has operations in flight.
    #[inline(always)]
    pub fn ring(&mut self, is_awaited: impl Fn(Endpoint) -> bool) {
        if !self.calls.listed.is_empty() {
            self.ring_at(Instant::now(), false, is_awaited);
        }
    }

    fn ring_at(&mut self, now: Instant, is_urgent: bool, is_awaited: impl Fn(Endpoint) -> bool) {
        let send = |Button { address, secret }| _ = self.socket.send_to(&secret, address);
        self.calls.look(now, is_urgent, is_awaited, send);
    }

    /// Rings all who need it, and prepares the descriptor for a sleep. Returns whether it could.
    pub fn arm(&mut self, is_awaited: impl Fn(Endpoint) -> bool) -> bool {
        let (now, mut datagram) = (Instant::now(), [0; 9]);
        self.ring_at(now, true, is_awaited);
        let mut is_rung = std::mem::take(&mut self.has_received);
        for _ in 0..BATCH {
            let Ok(len) = self.socket.recv(&mut datagram) else { break };
            is_rung |= datagram[..len] == self.button.secret;
        }
        if is_rung {
            self.awake_until = now + AWAKE;
        }
        let is_awake = now < self.awake_until || !self.calls.listed.is_empty();
        let pause = if is_awake { NAP } else { REST };
        let it_value = Timespec { tv_sec: 0, tv_nsec: pause.subsec_nanos().into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).is_ok()
    }
}

/// Who must be rung, and when.
struct Calls {
    peers: Vec<Callee>,
    /// Those that may have work.
    listed: Vec<Endpoint>,
    next_look: Instant,
}

#[derive(Default)]
struct Callee {
    button: Option<Button>,
    is_listed: bool,
    /// Whether it was listed at the last look already.
    is_overdue: bool,
    has_unseen_work: bool,
    rung: Option<Instant>,
}

impl Calls {
    fn new(now: Instant) -> Self {
        Self { peers: Vec::new(), listed: Vec::new(), next_look: now }
    }

    #[inline(always)]
    fn note(&mut self, to: Endpoint, is_unseen: bool) {
        let peer = &mut self.peers[to.0 as usize];
        peer.has_unseen_work |= is_unseen;
        if !peer.is_listed {
            (peer.is_listed, peer.is_overdue) = (true, false);
            self.listed.push(to);
        }
    }

    fn look(
        &mut self,
        now: Instant,
        is_urgent: bool,
        is_awaited: impl Fn(Endpoint) -> bool,
        mut ring: impl FnMut(Button),
    ) {
        if now < self.next_look && !is_urgent {
            return;
        }
        self.next_look = now + GRACE;
        self.listed.retain(|&to| {
            let (peer, is_awaited) = (&mut self.peers[to.0 as usize], is_awaited(to));
            let is_due = std::mem::replace(&mut peer.is_overdue, true) || is_urgent;
            if is_due && (std::mem::take(&mut peer.has_unseen_work) || is_awaited) {
                // A peer that was rung more lately is still awake.
                if peer.rung.is_none_or(|rung| now >= rung + INTERVAL) {
                    peer.rung = Some(now);
                    peer.button.into_iter().for_each(&mut ring);
                }
            }
            peer.is_listed = is_awaited || peer.has_unseen_work;
            peer.is_listed
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: Endpoint = Endpoint(0);

    /// Polls once a microsecond for 3 ms, and returns when it rang. Messages are sent at the times in
    /// `sends`, and an operation is in flight during `flight`.
    fn rings(sends: &[u64], flight: std::ops::Range<u64>) -> Vec<u64> {
        let (start, mut rings) = (Instant::now(), Vec::new());
        let button = Button { address: ([10, 0, 0, 1], 1).into(), secret: [0; 8] };
        let mut calls = Calls::new(start);
        calls.peers.push(Callee { button: Some(button), ..Callee::default() });
        for micros in 0..3000 {
            if sends.contains(&micros) || (micros == flight.start && !flight.is_empty()) {
                calls.note(PEER, sends.contains(&micros));
            }
            if !calls.listed.is_empty() {
                let now = start + Duration::from_micros(micros);
                calls.look(now, false, |_| flight.contains(&micros), |_| rings.push(micros));
            }
        }
        assert!(calls.listed.is_empty());
        rings
    }

    #[test]
    fn an_operation_that_completes_promptly_rings_nobody() {
        assert_eq!(rings(&[], 100..105), []);
    }

    #[test]
    fn a_slow_operation_keeps_its_target_awake() {
        assert_eq!(rings(&[], 100..2500), [110, 1110, 2110]);
    }

    #[test]
    fn messages_ring_unless_the_peer_is_still_awake() {
        assert_eq!(rings(&[100, 200, 900, 1200], 0..0), [110, 1210]);
    }
}
