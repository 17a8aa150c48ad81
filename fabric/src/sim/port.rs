//! The part of a rail that other threads reach: its inbox and the memory that it exposes.
//!
//! Memory is touched only under the lock that deregistering and closing take too.
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rustix::event::{EventfdFlags, eventfd};

use super::{Network, lock};
use crate::transport::AtomicOp;
use crate::{Error, Result};

/// The slot of a request that has failed. No operation has it, so the reply is dropped.
pub(super) const STRAY: usize = 0;

/// What travels between rails.
pub(super) enum Packet {
    Message(Vec<u8>),
    Request(Request),
    /// The outcome of the origin's operation in this slot.
    Reply(usize, Result<Outcome>),
    /// One that is held up for long.
    Late(Box<Packet>),
}

/// An access to the target's memory.
pub(super) struct Request {
    pub origin: Arc<Port>,
    /// How often the origin had severed its connection to the target.
    pub connection: u32,
    pub slot: usize,
    pub key: u64,
    pub offset: usize,
    pub action: Action,
}

pub(super) enum Action {
    Write(Vec<u8>),
    Read(usize),
    Atomic { width: usize, op: AtomicOp },
}

pub(super) enum Outcome {
    Done,
    Read(Vec<u8>),
    Fetched(u64),
}

pub(super) struct Port {
    pub id: u64,
    pub index: u32,
    /// The number of messages that this rail has accepted for sending.
    pub sent: AtomicU64,
    /// The number of requests that are held up on their way to it.
    pub late_requests: AtomicU64,
    /// Whether its whole network has failed, and whether its own cable has.
    cut: Arc<AtomicBool>,
    unplugged: AtomicBool,
    /// The rails that it cannot send to.
    cut_off: Mutex<HashSet<u64>>,
    /// For each origin, the first connection that has not been shut out.
    admitted: Mutex<HashMap<u64, u32>>,
    /// Held for reading while one of this rail's requests is served.
    open: RwLock<bool>,
    inbox: Mutex<Inbox>,
    /// The first byte of each region, by key.
    exposed: Mutex<HashMap<u64, usize>>,
    /// Missing if the process is out of descriptors.
    bell: Option<OwnedFd>,
}

#[derive(Default)]
struct Inbox {
    packets: Vec<Packet>,
    armed: bool,
    rung: bool,
    closed: bool,
}

impl Port {
    pub fn new(id: u64, index: u32, cut: Arc<AtomicBool>) -> Self {
        Self {
            id,
            index,
            sent: AtomicU64::new(0),
            late_requests: AtomicU64::new(0),
            cut,
            unplugged: false.into(),
            cut_off: Mutex::default(),
            admitted: Mutex::default(),
            open: RwLock::new(true),
            inbox: Mutex::default(),
            exposed: Mutex::default(),
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok(),
        }
    }

    pub fn address(&self) -> Vec<u8> {
        self.id.to_le_bytes().to_vec()
    }

    pub fn is_cut(&self) -> bool {
        self.cut.load(SeqCst) || self.unplugged.load(SeqCst)
    }

    pub fn set_cable(&self, is_cut: bool) {
        self.unplugged.store(is_cut, SeqCst);
    }

    pub fn set_way(&self, to: u64, is_cut: bool) {
        let cut_off = &mut lock(&self.cut_off);
        _ = if is_cut { cut_off.insert(to) } else { cut_off.remove(&to) };
    }

    /// Whether what it sends gets to `other`.
    pub fn reaches(&self, other: &Self) -> bool {
        !(self.is_cut() || other.is_cut() || lock(&self.cut_off).contains(&other.id))
    }

    pub fn is_open(&self) -> bool {
        !lock(&self.inbox).closed
    }

    /// `request` has failed on its way here.
    pub fn expect_stray(&self, request: &Request, network: &Network) {
        let first = lock(&self.admitted).get(&request.origin.id).copied().unwrap_or(0);
        if let Some(&base) = lock(&self.exposed).get(&request.key)
            && request.connection >= first
        {
            lock(&network.0.strays).add(request, self.id, base);
        }
    }

    pub fn shut_out(&self, origin: u64, before: u32, network: &Network) {
        lock(&self.admitted).insert(origin, before);
        lock(&network.0.strays).shut_out(origin, self.id, before);
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.bell.as_ref().map(AsFd::as_fd)
    }

    /// Queues a packet for this rail's next poll, and wakes the rail if it sleeps.
    pub fn deliver(&self, packet: Packet) {
        let mut inbox = lock(&self.inbox);
        if inbox.closed {
            drop(inbox);
            return self.bounce(packet);
        }
        inbox.packets.push(packet);
        if let (true, Some(bell)) = (std::mem::take(&mut inbox.armed), &self.bell) {
            inbox.rung = rustix::io::write(bell, &1u64.to_ne_bytes()).is_ok();
        }
    }

    /// Tells the origin of a request that this rail has closed, if word can still get through.
    pub fn bounce(&self, packet: Packet) {
        if let (Packet::Request(request), false) = (packet, self.is_cut()) {
            let reply = Packet::Reply(request.slot, Err(self.closed()));
            request.origin.deliver(reply);
        }
    }

    pub fn backlog(&self) -> usize {
        lock(&self.inbox).packets.len()
    }

    pub fn collect(&self) -> Vec<Packet> {
        std::mem::take(&mut lock(&self.inbox).packets)
    }

    /// Asks for the bell to ring at the next packet. Returns false if one is here already.
    pub fn arm(&self) -> bool {
        let mut inbox = lock(&self.inbox);
        if let (true, Some(bell)) = (inbox.rung, &self.bell) {
            inbox.rung = rustix::io::read(bell, &mut [0; 8]).is_err();
        }
        inbox.armed = inbox.packets.is_empty();
        inbox.armed
    }

    pub fn expose(&self, key: u64, base: usize) {
        lock(&self.exposed).insert(key, base);
    }

    pub fn hide(&self, key: u64) {
        lock(&self.exposed).remove(&key);
    }

    /// Stops all access to this rail's memory and on its behalf.
    pub fn close(&self) {
        *self.open.write().unwrap_or_else(PoisonError::into_inner) = false;
        lock(&self.inbox).closed = true;
        *lock(&self.exposed) = HashMap::new();
    }

    fn closed(&self) -> Error {
        Error::Link(format!("the peer has closed its rail sim{}", self.index))
    }

    /// Carries out a request, whose bounds and alignment its origin has checked.
    pub fn serve(&self, request: &Request, network: &Network) -> Result<Outcome> {
        let origin = &request.origin;
        let origin_open = origin.open.read().unwrap_or_else(PoisonError::into_inner);
        if !*origin_open {
            return Err(origin.closed());
        }
        let admitted = lock(&self.admitted);
        if admitted.get(&origin.id).is_some_and(|&first| request.connection < first) {
            return Err(Error::Link("the connection has been severed".into()));
        }
        let exposed = lock(&self.exposed);
        let Some(base) = exposed.get(&request.key) else {
            if self.is_cut() || !self.is_open() {
                return Err(self.closed());
            }
            return Err(network.violation(format!(
                "an access at offset {} reached key {} after its target deregistered it",
                request.offset, request.key
            )));
        };
        if request.slot != STRAY && lock(&network.0.strays).could_undo(request, *base) {
            return Err(network.violation(format!(
                "offset {} of key {} is written while a write that has failed may still land there",
                request.offset, request.key
            )));
        }
        let at = std::ptr::with_exposed_provenance_mut::<u8>(base + request.offset);
        // SAFETY: the origin checked the range against the region of this key. Keys are never
        // reused, and the region stays registered, so mapped, while `exposed` is locked.
        Ok(unsafe {
            match request.action {
                Action::Write(ref data) => {
                    at.copy_from_nonoverlapping(data.as_ptr(), data.len());
                    Outcome::Done
                }
                Action::Read(len) => Outcome::Read(snapshot(at, len)),
                Action::Atomic { width, op } => Outcome::Fetched(update(at, width, op)),
            }
        })
    }
}

/// Copies bytes without forming a reference to them, since others may be writing there.
///
/// # Safety
/// `len` bytes from `from` are readable.
pub(super) unsafe fn snapshot(from: *const u8, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    // SAFETY: the caller vouches for the source, and `bytes` is new and as long.
    unsafe { from.copy_to_nonoverlapping(bytes.as_mut_ptr(), len) };
    bytes
}

/// Applies `op` to a word, and returns its former value.
///
/// # Safety
/// `word` is writable for `width` bytes, 4 or 8, and aligned to as many.
unsafe fn update(word: *mut u8, width: usize, op: AtomicOp) -> u64 {
    let mask = u64::MAX >> (64 - 8 * width);
    let next = |old: u64| match op {
        AtomicOp::Add(value) => old.wrapping_add(value),
        AtomicOp::Swap(value) => value,
        AtomicOp::CompareSwap { expected, new } if old == expected & mask => new,
        AtomicOp::CompareSwap { .. } => old,
    };
    // SAFETY: the caller vouches for size and alignment.
    let (Ok(old) | Err(old)) = unsafe {
        if width == 8 {
            AtomicU64::from_ptr(word.cast()).fetch_update(SeqCst, SeqCst, |old| Some(next(old)))
        } else {
            AtomicU32::from_ptr(word.cast())
                .fetch_update(SeqCst, SeqCst, |old| Some(next(old.into()) as u32))
                .map(u64::from)
                .map_err(u64::from)
        }
    };
    old
}
