//! The work that a rail has posted, each piece with the context that the provider knows it by.
//!
//! A slot is taken from its posting until its event, and neither allocates.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::mem::MaybeUninit;

use farside_libfabric_sys::fi_context2;

use super::buffers::Buffer;
use crate::transport::{Endpoint, Token};

/// A power of two, so that a slot needs no check of bounds.
pub(super) const SLOTS: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slot(u32);

impl Slot {
    /// Ends a list.
    pub const NONE: Self = Self(u32::MAX);

    #[inline(always)]
    fn index(self) -> usize {
        self.0 as usize % SLOTS
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Vacant,
    Receive(Buffer),
    /// With the copy of the message, if one was made.
    Send(Option<Buffer>),
    /// A send whose event has been given before its completion.
    Abandoned(Buffer),
    /// With its operands, and the width of the word.
    Atomic(Buffer, u8),
    /// A read, or a write that its completion ends.
    Transfer,
    /// A write that needs its completion and a [`Confirmation`](Self::Confirmation), and has neither.
    Unconfirmed,
    /// Such a write with one of the two, which may have failed.
    HalfEnded {
        has_failed: bool,
    },
    /// The read behind a burst of writes, the newest of which is its `next`.
    Confirmation,
}

impl Kind {
    pub fn buffer(self) -> Option<Buffer> {
        match self {
            Self::Send(buffer) => buffer,
            Self::Receive(buffer) | Self::Abandoned(buffer) | Self::Atomic(buffer, _) => {
                Some(buffer)
            }
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Work {
    pub kind: Kind,
    pub token: Token,
    pub to: Endpoint,
    /// The write before this one in its burst, or the next vacant slot.
    pub next: Slot,
}

impl Work {
    #[inline(always)]
    pub fn new(kind: Kind, token: Token, to: Endpoint) -> Self {
        Self { kind, token, to, next: Slot::NONE }
    }

    /// Work that is not for a peer, and has no token.
    pub fn own(kind: Kind) -> Self {
        Self::new(kind, Token(0), Endpoint(0))
    }
}

#[repr(C, align(128))]
struct Entry {
    context: UnsafeCell<MaybeUninit<fi_context2>>,
    work: Work,
}

/// It must outlive the endpoint, which writes to the contexts.
pub(super) struct Table {
    entries: Box<[Entry; SLOTS]>,
    vacant: Slot,
}

impl Table {
    pub fn new() -> Self {
        let vacant = |index: usize| {
            let next = if index + 1 < SLOTS { Slot(index as u32 + 1) } else { Slot::NONE };
            let work = Work { next, ..Work::own(Kind::Vacant) };
            Entry { context: MaybeUninit::uninit().into(), work }
        };
        let entries: Box<[Entry]> = (0..SLOTS).map(vacant).collect();
        Self { entries: entries.try_into().ok().expect("it has that many"), vacant: Slot(0) }
    }

    /// The context of the slot that the next [`insert`](Self::insert) takes.
    #[inline(always)]
    pub fn next_context(&self) -> *mut c_void {
        self.entries[self.vacant.index()].context.get().cast()
    }

    /// The rail's limits leave a slot for it.
    #[inline(always)]
    pub fn insert(&mut self, work: Work) -> Slot {
        debug_assert_ne!(self.vacant, Slot::NONE);
        let slot = self.vacant;
        self.vacant = std::mem::replace(&mut self.entries[slot.index()].work, work).next;
        slot
    }

    /// The slot that has this context. A failed injection has none of ours.
    #[inline(always)]
    pub fn find(&self, context: *mut c_void) -> Option<Slot> {
        let offset = context.addr().checked_sub(self.entries.as_ptr().addr())?;
        let index = offset / size_of::<Entry>();
        (self.entries.get(index)?.work.kind != Kind::Vacant).then_some(Slot(index as u32))
    }

    #[inline(always)]
    pub fn get(&mut self, slot: Slot) -> &mut Work {
        &mut self.entries[slot.index()].work
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: Slot) {
        let work = &mut self.entries[slot.index()].work;
        (work.kind, work.next) = (Kind::Vacant, std::mem::replace(&mut self.vacant, slot));
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Work> {
        self.entries.iter_mut().map(|entry| &mut entry.work)
    }
}
