//! Two ranks that work together, an origin and a target, and transfers between them that end before
//! they return.
#![allow(unsafe_code)]

use anyhow::Result;
use farside::raw::{Assert, Buffer, Comm, Hints, SendMode, Target, Window};
use farside::{Layout, Primitive};

use super::site::Site;

pub const WORD: usize = 8;
/// The words in a mebibyte.
pub const MIB: usize = (1 << 20) / WORD;

pub struct Pair {
    /// The origin is its rank 0.
    pub comm: Comm,
    /// The origin's and the target's.
    pub sites: [Site; 2],
}

impl Pair {
    /// Collective.
    pub fn new(comm: Comm, site: &Site) -> Result<Self> {
        let site_of = |root| -> Result<Site> {
            let mut bytes = serde_json::to_vec(site)?;
            let mut length = [bytes.len()];
            comm.broadcast_pod(&mut length, root)?;
            bytes.resize(length[0], 0);
            comm.broadcast_pod(&mut bytes, root)?;
            Ok(serde_json::from_slice(&bytes)?)
        };
        Ok(Self { sites: [site_of(0)?, site_of(1)?], comm })
    }

    pub fn is_origin(&self) -> bool {
        self.comm.rank() == 0
    }

    fn peer(&self) -> u32 {
        1 - self.comm.rank()
    }

    pub fn barrier(&self) -> Result<()> {
        Ok(self.comm.barrier()?)
    }

    /// Collective: the origin's `value`.
    pub fn origins(&self, value: u64) -> Result<u64> {
        let mut values = [value];
        self.comm.broadcast_pod(&mut values, 0)?;
        Ok(values[0])
    }

    pub fn send(&self, words: &[u64]) -> Result<()> {
        // SAFETY: `words` outlives the wait.
        let sent = unsafe { self.comm.send(source(words), self.peer(), 0, SendMode::Standard)? };
        Ok(self.comm.runtime().wait(&"a send", &sent).map(drop)?)
    }

    pub fn receive(&self, words: &mut [u64]) -> Result<()> {
        // SAFETY: `words` outlives the wait.
        let received = unsafe { self.comm.recv(sink(words), Some(self.peer()), Some(0))? };
        Ok(self.comm.runtime().wait(&"a receive", &received).map(drop)?)
    }

    /// Puts `words` at `displacement` of the other rank, and flushes.
    pub fn put(&self, window: &Window, words: &[u64], displacement: isize) -> Result<()> {
        // SAFETY: `words` outlives the flush.
        unsafe { window.put(source(words), self.there(displacement, words.len()))? };
        Ok(window.flush(self.peer())?)
    }

    /// Gets `words` from `displacement` of the other rank, and flushes.
    pub fn get(&self, window: &Window, words: &mut [u64], displacement: isize) -> Result<()> {
        let target = self.there(displacement, words.len());
        // SAFETY: `words` outlives the flush.
        unsafe { window.get(sink(words), target)? };
        Ok(window.flush(self.peer())?)
    }

    /// `count` words of the other rank.
    pub fn there(&self, displacement: isize, count: usize) -> Target<'static> {
        Target { rank: self.peer(), displacement, count, layout: Layout::of(Primitive::U64) }
    }
}

pub fn source(words: &[u64]) -> Buffer<'static> {
    Buffer::new(words.as_ptr().cast_mut().cast(), words.len(), Layout::of(Primitive::U64))
}

fn sink(words: &mut [u64]) -> Buffer<'static> {
    Buffer::new(words.as_mut_ptr().cast(), words.len(), Layout::of(Primitive::U64))
}

/// An allocated window in which the target has words, inside one epoch of `lock_all`.
pub struct Stage {
    pub window: Window,
}

impl Stage {
    /// Collective.
    pub fn new(pair: &Pair, words: usize) -> Result<Self> {
        let size = if pair.is_origin() { WORD } else { words * WORD };
        let window = Window::allocate(&pair.comm, size, WORD, &Hints::new())?;
        window.lock_all(Assert::default())?;
        Ok(Self { window })
    }

    /// Lends this rank's words to `access`. Barriers must keep the other rank away meanwhile.
    pub fn local<T>(&mut self, access: impl FnOnce(&mut [u64]) -> T) -> Result<T> {
        self.window.sync()?;
        let (base, len) = (self.window.base().cast(), self.window.size() / WORD);
        // SAFETY: the window is aligned and lasts until `free`, and this is the only slice of it.
        let result = access(unsafe { std::slice::from_raw_parts_mut(base, len) });
        self.window.sync()?;
        Ok(result)
    }

    /// Collective.
    pub fn free(self) -> Result<()> {
        self.window.unlock_all()?;
        Ok(self.window.free()?)
    }
}

/// Data in which each word says which transfer it belongs to, and where.
#[derive(Clone, Copy)]
pub struct Pattern(pub u32);

impl Pattern {
    fn word(self, index: usize) -> u64 {
        u64::from(self.0) << 32 | index as u64
    }

    pub fn fill(self, words: &mut [u64]) {
        words.iter_mut().enumerate().for_each(|(index, word)| *word = self.word(index));
    }

    /// What is wrong with `words`, if anything.
    pub fn mismatch(self, words: &[u64]) -> Option<String> {
        let mut wrong = (0..words.len()).filter(|&index| words[index] != self.word(index));
        let first = wrong.next()?;
        let (found, expected) = (words[first], self.word(first));
        let origin = match (found as u32 == first as u32 && found < expected, found) {
            (_, 0) => ", so nothing arrived",
            (true, _) => ", which is an earlier transfer's",
            (false, _) => "",
        };
        Some(format!(
            "{} of {} words are wrong; word {first} is {found:#x}, not {expected:#x}{origin}",
            1 + wrong.count(),
            words.len()
        ))
    }
}
