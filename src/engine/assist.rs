//! Lets a neighbour that is only waiting do half of a large cross-memory copy.
//!
//! One core cannot keep up with memory while the kernel pins each page, and a target inside a wait
//! has a core to spare.
#![allow(unsafe_code)]

use bytemuck::{Pod, Zeroable};

use farside_fabric::shm::cross_memory::{self, Direction, MAX_SEGMENTS, Segment};
use smallvec::SmallVec;

use super::core::PeerId;
use super::ops::Sink;
use super::{AccessId, Core, Request, WindowKey};

use crate::wire::{HEADER, Header, Kind, Malformed, Record};

/// Bytes that are contiguous both in the window and in the origin's process.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Overlap {
    pub offset: usize,
    pub address: usize,
    pub len: usize,
}

impl Core {
    /// Asks the target to copy `overlaps`, in `direction` as the origin sees it. When the request
    /// is complete, `copied` says whether it did. Returns `None` if it cannot be asked now.
    ///
    /// # Safety
    /// The origin's bytes, and `copied`, stay valid until the request is complete.
    pub(crate) unsafe fn ask_assistance(
        &mut self,
        id: AccessId,
        direction: Direction,
        overlaps: &[Overlap],
        copied: *mut u8,
    ) -> Option<Request> {
        let (access, payload) = (&self.accesses[id.0], bytemuck::cast_slice(overlaps));
        let (peer, window, len) = (access.peer, access.window_id, HEADER + payload.len());
        if len > self.peers[peer.0].link.capacity() || !self.has_room(peer, len) {
            return None;
        }
        let request = Request::pending();
        let op = self.begin_op(id, 1, Sink::Block(copied), Some(&request));
        self.expect_reply(op, 1);
        let header = Header::new(Kind::Assist, window, op.0);
        self.send_record(
            peer,
            Header { op: u8::from(direction == Direction::Write), ..header },
            payload,
            true,
        );
        self.seal(peer, false);
        Some(request)
    }

    pub(super) fn assist(
        &mut self,
        peer: PeerId,
        key: WindowKey,
        record: &Record<'_>,
    ) -> Result<(), Malformed> {
        let seat = self.node.seat_of(self.peers[peer.0].rank);
        let origin = seat.and_then(|seat| self.node.mailbox(seat).ok());
        let pid = origin.ok_or(Malformed("only a neighbour can be assisted"))?.pid();
        let part = self.windows[key].exposure.part;
        let (mut ours, mut theirs) = (SmallVec::<[_; 16]>::new(), SmallVec::<[_; 16]>::new());
        for bytes in record.payload.chunks_exact(size_of::<Overlap>()) {
            let Overlap { offset, address, len } = bytemuck::pod_read_unaligned(bytes);
            if offset > part.size || len > part.size - offset || ours.len() == MAX_SEGMENTS {
                return Err(Malformed("assistance outside the window"));
            }
            ours.push(Segment { iov_base: part.base.wrapping_add(offset).cast(), iov_len: len });
            theirs.push(Segment {
                iov_base: std::ptr::without_provenance_mut(address),
                iov_len: len,
            });
        }
        let direction = if record.header.op == 1 { Direction::Read } else { Direction::Write };
        // SAFETY: this side is in bounds, the origin has asked for its own, and the reply is a byte.
        unsafe {
            let copied = cross_memory::copy(direction, pid, &ours, &theirs).is_ok();
            self.reply(peer, record.header.id, 1, |to| to.write(copied.into()))
        }
    }
}
