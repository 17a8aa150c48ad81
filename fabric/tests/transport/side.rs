//! A rail under test, with what it has received and completed. One thread polls all sides in
//! turn, so a test knows exactly what each has had the chance to do.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::time::{Duration, Instant};

use farside_fabric::transport::*;
use farside_fabric::{Error, Result};

use crate::hosts::Host;

/// Makes rails that reach each other.
pub type Rails = Box<dyn Fn() -> Box<dyn Transport>>;

/// How long a test waits before it calls something a hang.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Side {
    rail: Box<dyn Transport>,
    host: Option<Host>,
    pub received: Vec<Vec<u8>>,
    /// The operations that have ended, with the value that an atomic fetched.
    pub ended: HashMap<Token, Result<u64, Error>>,
    tokens: u64,
}

impl Side {
    pub fn new(rail: Box<dyn Transport>) -> Self {
        Self { rail, host: None, received: Vec::new(), ended: HashMap::new(), tokens: 0 }
    }

    /// A side whose rail is always called from within `host`.
    pub fn on(host: &Host, open: impl FnOnce() -> Box<dyn Transport>) -> Self {
        host.enter();
        let mut side = Self::new(open());
        side.host = Some(host.clone());
        side
    }

    pub fn rail(&mut self) -> &mut dyn Transport {
        self.host.iter().for_each(Host::enter);
        &mut *self.rail
    }

    pub fn limits(&self) -> Limits {
        self.rail.info().limits
    }

    pub fn connect(&mut self, peer: &Side) -> Endpoint {
        self.rail().connect(&peer.rail.address()).unwrap()
    }

    /// Polls until the rail has nothing more to say.
    pub fn poll(&mut self) {
        while let Some(event) = self.rail().poll().unwrap() {
            let (token, outcome) = match event {
                Event::Received(message) => {
                    self.received.push(bytes(&message));
                    self.rail.recycle(message);
                    continue;
                }
                Event::Completed(token) => (token, Ok(0)),
                Event::Fetched(token, value) => (token, Ok(value)),
                Event::Failed(token, error) => (token, Err(error)),
            };
            self.end(token, outcome);
        }
    }

    fn end(&mut self, token: Token, outcome: Result<u64>) {
        assert!((1..=self.tokens).contains(&token.0), "{token:?} is unknown");
        let earlier = self.ended.insert(token, outcome);
        assert!(earlier.is_none(), "{token:?} ended twice");
    }

    /// Offers an operation once. Returns its token unless it would block.
    pub fn offer(&mut self, work: Work) -> Option<Token> {
        let token = Token(self.tokens + 1);
        let rail = self.rail();
        // SAFETY: each test keeps its buffers until the operation has ended or the rail is gone.
        let posted = unsafe {
            match work {
                Work::Send(to, head, tail) => rail.send(to, head, tail, token),
                Work::Write(rdma) => rail.write(rdma, token),
                Work::Read(rdma) => rail.read(rdma, token),
                Work::Atomic(atomic) => rail.atomic(atomic, token),
            }
        };
        if posted == Ok(Posted::WouldBlock) {
            return None;
        }
        self.tokens += 1;
        if posted != Ok(Posted::Pending) {
            self.end(token, posted.map(|_| 0));
        }
        Some(token)
    }

    /// Offers an operation until it is taken.
    pub fn post(&mut self, peer: &mut Side, work: Work) -> Token {
        let mut token = self.offer(work);
        self.until(peer, |side, _| {
            token = token.or_else(|| side.offer(work));
            token.is_some()
        });
        token.unwrap()
    }

    /// Runs an operation to its end. `peer` is not polled after that.
    pub fn run(&mut self, peer: &mut Side, work: Work) -> Result<u64> {
        let token = self.post(peer, work);
        self.until(peer, |side, _| side.ended.contains_key(&token));
        self.ended[&token].clone()
    }

    /// Polls both sides until `done`, which is asked right after this side's turn. This side gets
    /// several turns to each of the peer's, to bring out completions that come too early.
    pub fn until(&mut self, peer: &mut Side, mut done: impl FnMut(&mut Side, &mut Side) -> bool) {
        let mut turn = 0u64;
        wait(|| {
            if done(self, peer) {
                return true;
            }
            turn += 1;
            if turn.is_multiple_of(4) {
                peer.poll();
            }
            self.poll();
            false
        });
    }

    pub fn is_idle(&self) -> bool {
        self.ended.len() as u64 == self.tokens
    }

    pub fn all_succeeded(&self) -> bool {
        self.is_idle() && self.ended.values().all(Result::is_ok)
    }

    pub fn register(&mut self, memory: &Memory, access: Access) -> Region {
        // SAFETY: each test declares its memory before its rails, or deregisters it first.
        unsafe { self.rail().register(memory.base, memory.len, access) }.unwrap()
    }

    /// Registers `here` on this side and `there` on `peer`, and describes a transfer of it all.
    pub fn link(&mut self, here: &Memory, peer: &mut Side, there: &Memory) -> Rdma {
        let endpoint = self.connect(peer);
        let exposed = peer.register(there, Access::Remote);
        let key = peer.rail().export(exposed).unwrap();
        assert!(key.len() <= MAX_KEY_SIZE);
        Rdma {
            endpoint,
            local: here.base,
            region: Some(self.register(here, Access::Local)),
            remote: self.rail().import(endpoint, &key).unwrap(),
            offset: 0,
            len: here.len.min(self.limits().max_rdma),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Work<'a> {
    Send(Endpoint, &'a [u8], &'a [u8]),
    Write(Rdma),
    Read(Rdma),
    Atomic(Atomic),
}

/// `len` bytes of a transfer, from `offset` on both sides.
pub fn part(whole: Rdma, offset: usize, len: usize) -> Rdma {
    Rdma { local: whole.local.wrapping_add(offset), offset, len, ..whole }
}

pub fn pair(rails: &Rails) -> (Side, Side) {
    (Side::new(rails()), Side::new(rails()))
}

pub fn wait(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "the transport hangs");
    }
}

pub fn bytes(message: &Message) -> Vec<u8> {
    // SAFETY: a message is valid until it is recycled, which takes it by value.
    unsafe { std::slice::from_raw_parts(message.data, message.len) }.to_vec()
}

/// Bytes that differ by seed, and do not repeat at any power of two.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut period = [0; 1021];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// Pages of their own that a transport may write to at any time.
pub struct Memory {
    pub base: *mut u8,
    pub len: usize,
}

impl Memory {
    pub fn new(bytes: &[u8]) -> Self {
        let (base, len) = (std::ptr::null_mut(), bytes.len());
        let mut memory = Self { base, len };
        memory.map(0);
        memory.set(bytes);
        memory
    }

    /// Puts fresh pages at the same address.
    pub fn replace_pages(&mut self) {
        self.map(libc::MAP_FIXED);
    }

    fn map(&mut self, flags: i32) {
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the mapping is new, or replaces the one that `self` owns.
        let base = unsafe { libc::mmap(self.base.cast(), self.len, access, flags, -1, 0) };
        assert_ne!(base, libc::MAP_FAILED);
        self.base = base.cast();
    }

    pub fn make_read_only(&self) {
        // SAFETY: `self` owns the mapping.
        let status = unsafe { libc::mprotect(self.base.cast(), self.len, libc::PROT_READ) };
        assert_eq!(status, 0);
    }

    pub fn set(&self, bytes: &[u8]) {
        assert!(bytes.len() <= self.len);
        // SAFETY: the mapping is long enough.
        unsafe { self.base.copy_from(bytes.as_ptr(), bytes.len()) }
    }

    pub fn get(&self) -> Vec<u8> {
        // SAFETY: the mapping has `len` bytes, and no rail is being polled.
        unsafe { std::slice::from_raw_parts(self.base, self.len) }.to_vec()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mapping.
        unsafe { libc::munmap(self.base.cast(), self.len) };
    }
}
