//! Point-to-point messages, addressed by a communicator's ranks.
//!
//! This checks ranks and tags, and translates; the engine matches and moves. A source or tag of
//! `None` matches any.

#![allow(unsafe_code)]

use farside_datatype::Buffer;

use super::{Comm, Subcontext};
use crate::error::{Result, ensure, error};
use crate::group::Group;
use crate::memory::{HostBlock, Residence, ValidBuffer};
use crate::progress::Receipt;
use crate::protocol::{Claimed, Envelope, Pattern, Request, SendMode, Status};

impl Comm {
    /// The group that ranks name in messages: of an intercommunicator, the other side.
    #[inline]
    pub fn peers(&self) -> &Group {
        &self.0.members.peers
    }

    /// Starts to send `data` to rank `to`.
    ///
    /// # Safety
    /// `data` is readable, and unchanged, until the request completes.
    pub unsafe fn send(&self, data: Buffer, to: u32, tag: i32, mode: SendMode) -> Result<Request> {
        check_tag(tag)?;
        let envelope =
            Envelope { context: self.subcontext(Subcontext::Messages), source: self.rank(), tag };
        self.runtime().await_deferred_lock()?;
        // SAFETY: the caller keeps `data` readable until the request completes.
        self.runtime().send(self.peer(to)?, envelope, unsafe { ValidBuffer::new(data) }, mode)
    }

    /// Starts to receive a message into `into`.
    ///
    /// # Safety
    /// `into` is writable, and otherwise unused, until the request completes.
    pub unsafe fn recv(
        &self,
        into: Buffer,
        from: Option<u32>,
        tag: Option<i32>,
    ) -> Result<Request> {
        // A synchronous send tells its sender of the receive.
        self.runtime().await_deferred_lock()?;
        // SAFETY: the caller keeps `into` writable until the request completes.
        self.runtime().recv(self.pattern(from, tag)?, unsafe { ValidBuffer::new(into) })
    }

    /// The fast path of a standard send of `len` adjacent bytes. It completes the send and returns true, or
    /// does nothing, and leaves every error to [`send`](Self::send).
    ///
    /// # Safety
    /// The bytes are readable.
    #[inline(always)]
    pub unsafe fn try_send(
        &self,
        data: *const u8,
        len: usize,
        to: u32,
        tag: i32,
        mode: SendMode,
    ) -> bool {
        let (runtime, context) = (self.runtime(), self.subcontext(Subcontext::Messages));
        if let (Some(to), 0..) = (self.peers().world_rank(to), tag)
            && !runtime.deferred_lock().note_call()
            // SAFETY: as the caller promises.
            && let Some(block) = unsafe { HostBlock::new(data.cast_mut(), len, Residence::Any) }
        {
            return runtime.try_send(
                to,
                Envelope { context, source: self.rank(), tag },
                block,
                mode,
            );
        }
        false
    }

    /// The fast path of a receive into `len` adjacent bytes. It leaves every error to [`recv`](Self::recv).
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub unsafe fn try_recv(
        &self,
        into: *mut u8,
        len: usize,
        source: Option<u32>,
        tag: Option<i32>,
    ) -> Option<Request> {
        // SAFETY: as the caller promises.
        let (pattern, block) = unsafe { self.quick_receive(into, len, source, tag) }?;
        self.runtime().try_recv(pattern, block)
    }

    /// As [`try_recv`](Self::try_recv), for a caller that will wait.
    ///
    /// # Safety
    /// As for [`recv`](Self::recv).
    #[inline(always)]
    pub unsafe fn try_recv_at_once(
        &self,
        into: *mut u8,
        len: usize,
        source: Option<u32>,
        tag: Option<i32>,
    ) -> Option<Receipt> {
        // SAFETY: as the caller promises.
        let (pattern, block) = unsafe { self.quick_receive(into, len, source, tag) }?;
        self.runtime().try_recv_at_once(pattern, block)
    }

    /// # Safety
    /// As for [`recv`](Self::recv).
    #[inline(always)]
    unsafe fn quick_receive(
        &self,
        into: *mut u8,
        len: usize,
        source: Option<u32>,
        tag: Option<i32>,
    ) -> Option<(Pattern, HostBlock)> {
        if !self.can_match(source, tag) || self.runtime().deferred_lock().note_call() {
            return None;
        }
        // SAFETY: as the caller promises.
        let block = unsafe { HostBlock::new(into, len, Residence::Any) }?;
        Some((Pattern { context: self.subcontext(Subcontext::Messages), source, tag }, block))
    }

    /// Describes the message that a receive would match now, after making progress.
    pub fn try_probe(&self, from: Option<u32>, tag: Option<i32>) -> Result<Option<Status>> {
        let pattern = self.pattern(from, tag)?;
        self.runtime().progress()?;
        Ok(self.runtime().probe(pattern))
    }

    /// As [`try_probe`](Self::try_probe), and keeps the message from every other receive.
    pub fn try_claim(&self, from: Option<u32>, tag: Option<i32>) -> Result<Option<Claimed>> {
        let pattern = self.pattern(from, tag)?;
        self.runtime().progress()?;
        Ok(self.runtime().claim(pattern))
    }

    /// Waits for a message, and describes it.
    pub fn probe(&self, from: Option<u32>, tag: Option<i32>) -> Result<Status> {
        let pattern = self.pattern(from, tag)?;
        self.wait_for(pattern, || self.runtime().probe(pattern))
    }

    /// Waits for a message, and keeps it from every other receive.
    pub fn claim(&self, from: Option<u32>, tag: Option<i32>) -> Result<Claimed> {
        let pattern = self.pattern(from, tag)?;
        self.wait_for(pattern, || self.runtime().claim(pattern))
    }

    fn wait_for<T>(&self, pattern: Pattern, mut find: impl FnMut() -> Option<T>) -> Result<T> {
        let Pattern { source, tag, .. } = pattern;
        let what = format_args!("a probe for source {source:?} and tag {tag:?} on {self}");
        let (mut found, _wait) = (None, self.runtime().time_wait(|| self.awaiting(source)));
        self.runtime().wait_until(&what, || {
            found = found.take().or_else(&mut find);
            found.is_some()
        })?;
        Ok(found.expect("the wait ends when a message is found"))
    }

    /// Whether a receive may have this source and tag.
    #[inline(always)]
    pub fn can_match(&self, source: Option<u32>, tag: Option<i32>) -> bool {
        source.is_none_or(|it| it < self.peers().len()) && tag.is_none_or(|it| it >= 0)
    }

    /// What a receive with this source and tag matches, if both are valid.
    #[inline(always)]
    pub fn pattern(&self, source: Option<u32>, tag: Option<i32>) -> Result<Pattern> {
        source.map(|rank| self.peer(rank)).transpose()?;
        tag.map(check_tag).transpose()?;
        Ok(Pattern { context: self.subcontext(Subcontext::Messages), source, tag })
    }

    /// The world rank that `rank` names in a message.
    #[inline(always)]
    pub(super) fn peer(&self, rank: u32) -> Result<u32> {
        let peers = self.peers();
        peers.world_rank(rank).ok_or_else(|| {
            let size = peers.len();
            error!(Rank, "there is no rank {rank} in a communicator of {size}")
        })
    }
}

#[inline(always)]
pub(super) fn check_tag(tag: i32) -> Result<()> {
    ensure!(tag >= 0, Tag, "the tag is {tag}, but must not be negative");
    Ok(())
}
