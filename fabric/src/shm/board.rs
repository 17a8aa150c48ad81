//! Memory on which the members of a group on one host post data for each other, step by step.
//!
//! Each member has a few *slots*, which it fills in turn and which all others may read. This has the
//! memory alone; [`Desk`] has the rules.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};

use crossbeam_utils::CachePadded;

use super::desk::{Desk, INLINE, SLOTS};
use super::{Block, Contents, Heap, Mappings, Process, Share, View};
use crate::{Error, Result};

/// The bytes of a slot. A few of them fit a core's second cache, beside the buffers that they serve.
pub const SLOT: usize = 64 << 10;
/// The boards that one process has made take no more addresses than these. Only slots in use take memory.
const MOST_BYTES: usize = 1 << 30;
const PAGE: usize = 4096;

/// How many guests have left. The desks follow it, then the watchers of each, and from the next page on
/// the slots.
type Header = CachePadded<AtomicU32>;

enum Memory {
    /// It is absent only while the board is being dropped.
    Own(Option<Block>, Arc<Boards>),
    Guest(#[expect(dead_code, reason = "it keeps the memory mapped")] View),
}

/// One member's view of a board.
pub struct Board {
    base: *mut u8,
    members: usize,
    slots: *mut u8,
    memory: Memory,
}

// SAFETY: all that is shared is atomic, or handed over by the rules of the desks.
unsafe impl Send for Board {}
// SAFETY: as above.
unsafe impl Sync for Board {}

/// The boards that this process has made and left, with the number of their guests, until those have left too.
#[derive(Default)]
pub struct Boards {
    left: Mutex<VecDeque<(Block, u32)>>,
    /// In those, and in the ones that it still uses.
    bytes: AtomicUsize,
}

/// The words that have a bit for each of `members`, in whole cache lines.
fn watcher_words(members: usize) -> usize {
    members.div_ceil(512) * 8
}

/// The bytes before the slots, which begin as zeros.
fn control_size(members: usize) -> usize {
    size_of::<Header>() + members * (size_of::<Desk>() + 8 * watcher_words(members))
}

/// # Safety
/// `base` is that of a board, and stays mapped during `'a`.
unsafe fn header<'a>(base: *mut u8) -> &'a Header {
    // SAFETY: as the caller promises, and the header is atomic.
    unsafe { &*base.cast() }
}

impl Boards {
    /// Makes a board for so many `members`. Each of the others must [open](Board::open) it, or be
    /// [excused](Board::excuse).
    pub fn create(self: &Arc<Self>, heap: &Arc<Heap>, members: usize) -> Result<(Board, Share)> {
        self.sweep();
        let control = control_size(members);
        let len = control.next_multiple_of(PAGE) + members * SLOTS * SLOT;
        if self.bytes.load(Relaxed) + len > MOST_BYTES {
            return Err(Error::Memory(format!(
                "a process keeps at most {MOST_BYTES} bytes of boards"
            )));
        }
        // Each member is the first to touch its slots, so they lie in its NUMA domain.
        let block = heap.allocate(len, PAGE, Contents::Any)?;
        self.bytes.fetch_add(block.size(), Relaxed);
        let (base, share) = (block.base(), block.share());
        // SAFETY: the block has these bytes, and nobody else has it yet.
        unsafe { base.write_bytes(0, control) };
        Ok((Board::new(base, members, Memory::Own(Some(block), Arc::clone(self))), share))
    }

    /// Frees those of the two oldest that every guest has left, which outpaces their making.
    fn sweep(&self) {
        let mut left = self.left.lock().unwrap_or_else(PoisonError::into_inner);
        for _ in 0..2 {
            let Some((block, guests)) = left.pop_front() else { break };
            // SAFETY: the block is a board's.
            if unsafe { header(block.base()) }.load(Acquire) < guests {
                left.push_back((block, guests));
            } else {
                self.bytes.fetch_sub(block.size(), Relaxed);
            }
        }
    }
}

impl Board {
    fn new(base: *mut u8, members: usize, memory: Memory) -> Self {
        let slots = base.wrapping_add(control_size(members).next_multiple_of(PAGE));
        Self { base, members, slots, memory }
    }

    /// Opens the board that `owner` has made for the same number of `members`.
    pub fn open(
        mappings: &Mappings,
        owner: &Process,
        share: Share,
        members: usize,
    ) -> Result<Self> {
        let view = mappings.view(owner, share)?;
        Ok(Self::new(view.base(), members, Memory::Guest(view)))
    }

    /// Counts so many `guests` as having left.
    pub fn excuse(&self, guests: u32) {
        // SAFETY: this keeps the board mapped.
        unsafe { header(self.base) }.fetch_add(guests, Release);
    }

    /// The desk of each member.
    #[inline(always)]
    pub fn desks(&self) -> &[Desk] {
        let first = self.base.wrapping_add(size_of::<Header>());
        // SAFETY: they follow the header, and are valid when zeroed.
        unsafe { std::slice::from_raw_parts(first.cast(), self.members) }
    }

    /// A bit for each member that may sleep until `member` takes a step.
    #[inline(always)]
    pub fn watchers(&self, member: usize) -> &[AtomicU64] {
        let (first, words) = (self.desks().as_ptr_range().end, watcher_words(self.members));
        let first = self.base.with_addr(first.addr()).cast::<AtomicU64>();
        // SAFETY: they follow the desks.
        let all = unsafe { std::slice::from_raw_parts(first, self.members * words) };
        &all[member * words..][..self.members.div_ceil(64)]
    }

    /// Where the `len` bytes lie that `member` posts in `step`.
    #[inline(always)]
    pub fn slot(&self, member: usize, step: u64, len: usize) -> *mut u8 {
        let desk = &self.desks()[member];
        if len <= INLINE {
            return desk.inline(step);
        }
        assert!(len <= SLOT);
        self.slots.wrapping_add((member * SLOTS + step as usize % SLOTS) * SLOT)
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        let Memory::Own(block, boards) = &mut self.memory else { return self.excuse(1) };
        let block = block.take().map(|block| (block, self.members as u32 - 1));
        boards.left.lock().unwrap_or_else(PoisonError::into_inner).extend(block);
        boards.sweep();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shm::OnFork;

    #[test]
    fn boards_count_against_a_limit_until_all_their_members_have_left() {
        let (boards, heap) = (Arc::new(Boards::default()), Heap::new(OnFork::Share).unwrap());
        let mappings = Mappings::default();
        let made = Vec::from_iter(std::iter::from_fn(|| boards.create(&heap, 128).ok()));
        assert_eq!(made.len(), MOST_BYTES / (128 * SLOTS * SLOT) - 1);
        let open = |(board, share): (Board, Share)| {
            board.excuse(126);
            Board::open(&mappings, Process::this(), share, 128).unwrap()
        };
        let guests = Vec::from_iter(made.into_iter().map(open));
        assert!(boards.create(&heap, 128).is_err());
        drop(guests);
        assert!(boards.create(&heap, 128).is_ok());
    }
}
