//! A strict transport for tests, whose ranks are all in one process.
//!
//! It does the worst that [`Transport`](crate::transport::Transport) allows: it delays, reorders
//! and refuses work, reads buffers late, and fails every operation that breaks a rule. Time is
//! counted in polls, so nothing here depends on a clock.

mod agenda;
mod port;
mod rail;
mod rules;
mod strays;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use crate::{Error, Result};
use port::{Packet, Port};
pub use rail::Rail;
use strays::Strays;

/// How a [`Network`] behaves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Config {
    /// Seeds every random choice.
    pub seed: u64,
    /// The most bytes in a write, read or message. At least 256.
    pub max_msg_size: usize,
    /// Whether the local side of a write or read must be registered.
    pub local_registration: bool,
    /// Whether writes, reads and atomics wait for the target to poll.
    pub emulated: bool,
    /// Whether work is delayed by a random number of polls, and so overtakes other work.
    pub reorder: bool,
    /// The probability that an operation is refused with `WouldBlock`.
    pub refuse: f64,
    /// The probability that a message is lost without a word.
    pub lose: f64,
    /// The probability that a message arrives once more, perhaps much later.
    pub repeat: f64,
    /// The probability that an operation fails. It may still be carried out, perhaps much later.
    pub fail: f64,
    /// The same, and the failure is reported to nobody.
    pub forget: f64,
    /// Whether a connection can be severed.
    pub severs: bool,
    /// The rails from this index on are spares, and emulate RDMA.
    pub first_spare: u32,
    /// Whether the rails have NIC atomics.
    pub atomics: bool,
    /// The most bytes that one registration may pin.
    pub max_region: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            seed: 0,
            max_msg_size: 1 << 20,
            local_registration: true,
            emulated: true,
            reorder: true,
            refuse: 0.05,
            lose: 0.0,
            repeat: 0.0,
            fail: 0.0,
            forget: 0.0,
            severs: true,
            first_spare: u32::MAX,
            atomics: false,
            max_region: usize::MAX,
        }
    }
}

/// Any number of separate networks, each named by an index. Clones are the same network.
#[derive(Clone)]
pub struct Network(Arc<Shared>);

struct Shared {
    config: Config,
    /// Every rail ever made. Its place here is its address.
    ports: RwLock<Vec<Arc<Port>>>,
    cuts: Mutex<HashMap<u32, Arc<AtomicBool>>>,
    strays: Mutex<Strays>,
    violations: Mutex<Vec<String>>,
    next_key: AtomicU64,
}

impl Network {
    /// A network with no rails yet.
    ///
    /// # Panics
    /// If `max_msg_size` is below 256.
    pub fn new(config: Config) -> Self {
        let size = config.max_msg_size;
        assert!(size >= 256, "max_msg_size is {size}, but 256 is the least");
        Self(Arc::new(Shared {
            config,
            ports: RwLock::default(),
            cuts: Mutex::default(),
            strays: Mutex::default(),
            violations: Mutex::default(),
            next_key: AtomicU64::new(1),
        }))
    }

    /// A new rail on the NIC `sim<index>`. It reaches the rails of the same index, and work for
    /// any other is refused for ever.
    pub fn rail(&self, index: u32) -> Rail {
        let cut = self.cut_flag(index);
        let mut ports = self.0.ports.write().unwrap_or_else(PoisonError::into_inner);
        let port = Arc::new(Port::new(ports.len() as u64, index, cut));
        ports.push(Arc::clone(&port));
        drop(ports);
        Rail::new(self.clone(), port)
    }

    /// Turns the network `index` into a black hole. New work vanishes. Work in flight vanishes or
    /// lands late, at any time until it is shut out or either end drops its rail.
    pub fn cut(&self, index: u32) {
        self.cut_flag(index).store(true, Ordering::SeqCst);
    }

    /// Undoes a [`cut`](Self::cut). What it has swallowed stays lost.
    pub fn restore(&self, index: u32) {
        self.cut_flag(index).store(false, Ordering::SeqCst);
    }

    /// Cuts or restores the cable of the rail at `address`.
    pub fn set_cable(&self, address: &[u8], is_cut: bool) -> Result<()> {
        self.port(address).map(|port| port.set_cable(is_cut))
    }

    /// Cuts or restores the way from one rail to another, and not the way back.
    pub fn set_way(&self, from: &[u8], to: &[u8], is_cut: bool) -> Result<()> {
        self.port(from)?.set_way(self.port(to)?.id, is_cut);
        Ok(())
    }

    /// Every breach of the transport's rules so far.
    pub fn violations(&self) -> Vec<String> {
        lock(&self.0.violations).clone()
    }

    /// The number of messages that all rails have accepted for sending.
    pub fn messages(&self) -> u64 {
        self.each_port(|port| port.sent.load(Ordering::Relaxed)).iter().sum()
    }

    /// Whether a write, read or atomic is held up on its way to a rail that is open.
    pub fn has_late_requests(&self) -> bool {
        self.each_port(|port| port.is_open() && port.late_requests.load(Ordering::Relaxed) > 0)
            .contains(&true)
    }

    /// The address of every rail, in the order of their making.
    pub fn addresses(&self) -> Vec<Vec<u8>> {
        self.each_port(Port::address)
    }

    /// Makes the rail at `address` receive `bytes`, as if a stranger had sent them.
    pub fn inject(&self, address: &[u8], bytes: &[u8]) -> Result<()> {
        self.port(address)?.deliver(Packet::Message(bytes.to_vec()));
        Ok(())
    }

    fn each_port<T>(&self, read: impl Fn(&Port) -> T) -> Vec<T> {
        let ports = self.0.ports.read().unwrap_or_else(PoisonError::into_inner);
        ports.iter().map(|port| read(port)).collect()
    }

    fn port(&self, address: &[u8]) -> Result<Arc<Port>> {
        let ports = self.0.ports.read().unwrap_or_else(PoisonError::into_inner);
        let id = address.try_into().ok().map(u64::from_le_bytes);
        id.and_then(|id| ports.get(id as usize).cloned())
            .ok_or_else(|| self.violation(format!("{address:?} is not the address of a rail")))
    }

    fn cut_flag(&self, index: u32) -> Arc<AtomicBool> {
        Arc::clone(lock(&self.0.cuts).entry(index).or_default())
    }

    /// Records a breach, and returns it as an error.
    fn violation(&self, text: String) -> Error {
        lock(&self.0.violations).push(text.clone());
        Error::Violation(text)
    }
}

/// Locks even after a panic, so that one failing rank does not hide behind the others' panics.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
