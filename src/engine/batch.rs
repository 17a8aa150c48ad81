//! The short way into a batch, for the commonest operation: one small block on an open target.
//!
//! It takes only what the general way would put into the same batch, and leaves every other case,
//! and every error, to that way.
#![allow(unsafe_code)]

use super::access::{Access, AccessId, Locking};
use super::ops::OpId;
use super::{Core, Verb, WindowKey};
use crate::plan::BATCHED;
use crate::stats::Traffic;
use crate::wire::{HEADER, Header, LONG_HEADER};
use crate::{Path, memory};

/// The most bytes of a block that is appended in line. It fits the smallest frame.
const JOINED: usize = 32;

/// An operation whose sides are each one block of `len` bytes.
#[derive(Clone, Copy)]
pub struct Block {
    pub verb: Verb,
    /// What is sent, and what is fetched into. The verb says which it uses.
    pub source: *const u8,
    pub sink: *mut u8,
    pub rank: u32,
    pub displacement: isize,
    pub len: usize,
}

impl Core {
    /// Adds `block` to its target's batch, and returns whether it did. `worth_starting` decides
    /// whether it may be the first of a batch.
    ///
    /// # Safety
    /// The source is valid now, and the sink until the operation is complete.
    #[inline(always)]
    pub(crate) unsafe fn batch(
        &mut self,
        window: WindowKey,
        block: Block,
        worth_starting: impl FnOnce(&Access) -> bool,
    ) -> bool {
        let Block { verb, source, sink, rank, displacement, len } = block;
        let Some(id) = self.find_access(window, rank) else { return false };
        let access = &mut self.accesses[id.0];
        let (Some((size, unit)), true, Locking::None | Locking::Granted) =
            (access.extent, access.open, access.locking)
        else {
            return false;
        };
        let Some(offset) = (displacement as usize).checked_mul(unit) else { return false };
        if len.wrapping_sub(1) >= BATCHED || offset > size || len > size - offset {
            return false;
        }
        let (carried, fetches, peer) =
            (verb.carried(len), verb.fetches(), &mut self.peers[access.peer.0]);
        if (verb.is_atomic() && access.queued > 0) || (fetches && !peer.may_await(len)) {
            return false;
        }
        let op = if fetches { OpId(self.ops.vacant_key() as u32) } else { OpId::NONE };
        let header = Header {
            payload: carried as u32,
            offset: offset as i64,
            len: len as u32,
            ..verb.header(access.window_id, op)
        };
        let joined = access.dirty
            && len <= JOINED
            // SAFETY: the caller vouches for the source.
            && unsafe { peer.link.join(header, source, access.passive || fetches) };
        // SAFETY: as above.
        if !joined && !unsafe { self.write_block(id, header, source, fetches, worth_starting) } {
            return false;
        }

        let access = &mut self.accesses[id.0];
        access.traffic[Path::ActiveMessage as usize] += Traffic::one(len);
        if fetches {
            self.begin_fetch(id, sink, len);
        } else {
            access.mark = self.peers[access.peer.0].link.mark();
        }
        true
    }

    /// Writes a block's record where that takes more than appending it.
    #[inline(never)]
    unsafe fn write_block(
        &mut self,
        id: AccessId,
        header: Header,
        source: *const u8,
        fetches: bool,
        worth_starting: impl FnOnce(&Access) -> bool,
    ) -> bool {
        let (access, carried) = (&self.accesses[id.0], header.payload as usize);
        let (peer, link, urgent) =
            (access.peer, &self.peers[access.peer.0].link, access.passive || fetches);
        if LONG_HEADER + header.len as usize > link.capacity()
            || !(link.joins(HEADER + carried)
                || (worth_starting(access) && link.has_room(&self.net, HEADER + carried)))
        {
            return false;
        }
        self.soil(id);
        // SAFETY: the header and the source's bytes, for which the caller vouches, fill the record.
        unsafe {
            self.write(peer, HEADER + carried, urgent, |record| {
                record.cast::<Header>().write_unaligned(header);
                if carried > 0 {
                    memory::copy_bytes(record.add(HEADER), source, carried);
                }
            });
        }
        true
    }
}
