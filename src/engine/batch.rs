//! The short way into a batch, for the commonest operation: one small block on an open target.
//!
//! It takes only what the general way would put into the same batch, and leaves every other case,
//! and every error, to that way.
#![allow(unsafe_code)]

use farside_datatype::Buffer;

use super::access::{Access, Locking};
use super::ops::OpId;
use super::{Core, Verb, WindowKey};
use crate::Path;
use crate::memory::{self, Held};
use crate::plan::BATCHED;
use crate::stats::Traffic;
use crate::wire::{HEADER, Header, LONG_HEADER};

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
        let Access { peer, window_id, passive, dirty, .. } = *access;
        let (carried, fetches, state) = (verb.carried(len), verb.fetches(), &self.peers[peer.0]);
        if (verb.is_atomic() && access.queued > 0)
            || LONG_HEADER + len.max(carried) > state.link.capacity()
            || (fetches && !state.may_await(len))
            || !(state.link.joins(HEADER + carried)
                || (worth_starting(access) && state.link.has_room(&self.net, HEADER + carried)))
        {
            return false;
        }

        access.traffic[Path::ActiveMessage as usize] += Traffic::one(len);
        if !dirty {
            self.soil(id);
        }
        let mut op = OpId::NONE;
        if fetches {
            op = self.begin_op(id, len, Some(Held::new(Buffer::bytes(sink, len))), None);
            self.expect_reply(op, len);
        }
        let (payload, offset, len) = (carried as u32, offset as i64, len as u32);
        let header = Header { payload, offset, len, ..verb.header(window_id, op) };
        // SAFETY: the header and the source's bytes fill the record.
        unsafe {
            self.write(
                peer,
                HEADER + carried,
                passive || fetches,
                #[inline(always)]
                move |record| {
                    record.cast::<Header>().write_unaligned(header);
                    if carried > 0 {
                        memory::copy_bytes(record.add(HEADER), source, carried);
                    }
                },
            );
        }
        if !fetches {
            self.accesses[id.0].mark = self.peers[peer.0].link.mark();
        }
        true
    }
}
