//! The cross-memory path: the kernel copies between this process and a neighbour.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use farside_datatype::Cursor;
use farside_fabric::shm::cross_memory::{
    self, Direction, Failure, MAX_BYTES, MAX_SEGMENTS, Segment,
};
use smallvec::SmallVec;

use super::Near;
use crate::engine::{Transfer, Verb};

type Segments = SmallVec<[Segment; 16]>;

/// The next blocks under `cursor`, from `base`: up to `most` bytes, and as many as one call takes.
fn segments(cursor: &mut Cursor<'_>, base: *mut u8, most: usize) -> (Segments, usize) {
    let (mut list, mut total) = (Segments::new(), 0);
    while list.len() < MAX_SEGMENTS
        && total < most
        && let Some((offset, len)) = cursor.next_block(most - total)
    {
        list.push(Segment { iov_base: base.wrapping_offset(offset).cast(), iov_len: len });
        total += len;
    }
    (list, total)
}

impl Near {
    /// Carries out a put or a get. Returns false if the kernel cannot, so that messages must.
    ///
    /// # Safety
    /// The transfer is in bounds, and its buffer is valid.
    pub(super) unsafe fn copy_across(&self, transfer: &Transfer<'_>) -> bool {
        let (direction, buffer) = match transfer.verb {
            Verb::Put => (Direction::Write, transfer.source),
            _ => (Direction::Read, transfer.sink),
        };
        let place = transfer.target;
        let address =
            std::ptr::without_provenance_mut(self.address.wrapping_add_signed(place.offset));
        let (mut ours, mut theirs) =
            (Cursor::new(buffer.layout, buffer.count), Cursor::new(place.layout, place.count));
        let mut done = 0;
        while done < transfer.len {
            let (remote, most) = segments(&mut theirs, address, MAX_BYTES.min(transfer.len - done));
            let (local, len) = segments(&mut ours, buffer.base, most);
            // SAFETY: both lists lie in what the transfer describes. The kernel stops with the local one.
            match unsafe { cross_memory::copy(direction, self.mailbox.pid(), &local, &remote) } {
                Ok(()) => done += len,
                Err(failure) => {
                    tracing::debug!(?failure, rank = self.rank, "falling back on messages");
                    self.refused.fetch_or(matches!(failure, Failure::Refused), Relaxed);
                    return false;
                }
            }
            if len < most {
                theirs.seek(done);
            }
        }
        true
    }
}
