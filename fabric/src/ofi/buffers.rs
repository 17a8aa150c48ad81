//! The rail's own buffers, each with room for one message.
//!
//! On hardware the first are cut from an *arena*: one mapping, which is the first thing that the rail
//! registers and the last that it lets go of. So messages pin nothing, also where the provider looks
//! their buffers up in its cache, of which the arena [has the only entry](super::settings::prepare).
#![allow(unsafe_code)]

use std::collections::VecDeque;

use slab::Slab;

use super::endpoint::{Domain, Endpoint, Local};
use super::memory::Registration;
use crate::pages::Pages;
use crate::transport::Access;
use crate::{Error, Result};

/// The buffers in the arena: those for receives, and the messages in flight to three peers.
const IN_ARENA: usize = 256;
/// The most buffers kept spare where they cost no registration.
const SPARE: usize = 64;
/// Buffers start at multiples of this.
const ALIGNMENT: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Buffer(pub u32);

/// It must be dropped after the endpoint, and before the [`Domain`].
pub(super) struct Buffers {
    /// Each with its block, unless it lies in the arena.
    all: Slab<(Local, Option<Block>)>,
    /// Taken from the back, where those of the arena are.
    spare: VecDeque<Buffer>,
    arena: Option<Block>,
    len: usize,
}

/// Registered pages. They are touched only by use, or by a provider that pins them.
struct Block {
    /// Comes first, so that it ends before the pages are unmapped.
    registration: Option<Registration>,
    pages: Pages,
}

impl Block {
    fn new(domain: &Domain, endpoint: &Endpoint, len: usize) -> Result<Self> {
        let pages = Pages::new(len)
            .map_err(|error| Error::Memory(format!("no {len} bytes for messages: {error}")))?;
        // SAFETY: the block unmaps the pages after the registration has ended.
        let registration = unsafe {
            Registration::new(domain, endpoint, (pages.base(), len), None, Access::Local)
        }?;
        Ok(Self { registration: Some(registration), pages })
    }

    fn part(&self, offset: usize, len: usize) -> Local {
        let data = self.pages.base().wrapping_add(offset);
        self.registration.as_ref().and_then(|it| it.part(data, len)).expect("it is within")
    }
}

impl Buffers {
    /// Buffers of `len` bytes.
    pub fn new(domain: &Domain, endpoint: &Endpoint, len: usize) -> Result<Self> {
        let (mut all, stride) = (Slab::new(), len.next_multiple_of(ALIGNMENT));
        let arena =
            domain.registers_locally.then(|| Block::new(domain, endpoint, IN_ARENA * stride));
        let arena = arena.transpose()?;
        let parts = arena.iter().flat_map(|it| (0..IN_ARENA).map(|at| it.part(at * stride, len)));
        let spare = parts.map(|part| Buffer(all.insert((part, None)) as u32)).collect();
        Ok(Self { all, spare, arena, len })
    }

    #[inline(always)]
    pub fn take(&mut self, domain: &Domain, endpoint: &Endpoint) -> Result<Buffer> {
        self.spare.pop_back().map_or_else(|| self.add(domain, endpoint), Ok)
    }

    #[cold]
    fn add(&mut self, domain: &Domain, endpoint: &Endpoint) -> Result<Buffer> {
        // At the start of a page, a message could lie just before the place of its data in a window that
        // is aligned to a cache line. Such a copy is slow on Zen 3, as `ROTATION` in `endpoint.rs` tells.
        let block = Block::new(domain, endpoint, ALIGNMENT + self.len)?;
        Ok(Buffer(self.all.insert((block.part(ALIGNMENT, self.len), Some(block))) as u32))
    }

    #[inline(always)]
    pub fn release(&mut self, buffer: Buffer) {
        match &self.arena {
            Some(_) if buffer.0 as usize >= IN_ARENA => self.spare.push_front(buffer),
            None if self.spare.len() >= SPARE => _ = self.all.remove(buffer.0 as usize),
            _ => self.spare.push_back(buffer),
        }
    }

    /// Whether the arena lies among the `len` bytes from `base`, as it may in the gap of a datatype.
    pub fn lie_within(&self, (base, len): (*mut u8, usize)) -> bool {
        let is_within = |arena: &Block| arena.pages.base().addr().wrapping_sub(base.addr()) < len;
        self.arena.as_ref().is_some_and(is_within)
    }

    /// Ends the registrations of a rail that is closing. The pages stay.
    pub fn deregister(&mut self) {
        let others = self.all.iter_mut().filter_map(|(_, (_, block))| block.as_mut());
        others.chain(&mut self.arena).for_each(|block| block.registration = None);
    }

    /// The whole buffer.
    #[inline(always)]
    pub fn local(&self, buffer: Buffer) -> Local {
        self.all[buffer.0 as usize].0
    }

    /// # Safety
    /// The bytes are readable, and the provider has let go of the buffer.
    pub unsafe fn store(&mut self, buffer: Buffer, offset: usize, bytes: *const [u8]) {
        let Local { data, len, .. } = self.local(buffer);
        assert!(offset + bytes.len() <= len);
        // SAFETY: the range is within the buffer, and the caller vouches for the bytes.
        unsafe { data.add(offset).copy_from_nonoverlapping(bytes.cast(), bytes.len()) }
    }

    /// Stores the low 4 or all 8 bytes of `value`.
    ///
    /// # Safety
    /// The provider has let go of the buffer.
    pub unsafe fn store_word(&mut self, buffer: Buffer, offset: usize, width: usize, value: u64) {
        // SAFETY: as the caller promises.
        unsafe {
            match width {
                4 => self.store(buffer, offset, &(value as u32).to_ne_bytes()),
                _ => self.store(buffer, offset, &value.to_ne_bytes()),
            }
        }
    }

    /// # Safety
    /// The provider has let go of the buffer, which has 8 bytes at `offset`, a multiple of 8.
    pub unsafe fn word(&self, buffer: Buffer, offset: usize, width: usize) -> u64 {
        // SAFETY: the caller vouches for the word, and the buffer is aligned.
        unsafe {
            let word = self.local(buffer).data.add(offset);
            match width {
                4 => word.cast::<u32>().read().into(),
                _ => word.cast::<u64>().read(),
            }
        }
    }
}
