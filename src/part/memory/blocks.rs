//! The blocks of a burst, as one record carries them.

use std::borrow::Cow;

use super::{Part, Verb};

/// Blocks of one length that get the same verb. A *payload* has the bytes for the first, and then the
/// offset and the bytes of each other.
#[derive(Clone, Copy)]
pub struct Blocks {
    pub verb: Verb,
    pub len: usize,
    pub offset: isize,
}

impl Blocks {
    /// The offset of each block, and the bytes that are sent for it.
    pub fn each(self, payload: &[u8]) -> impl Iterator<Item = (isize, &[u8])> {
        let sent = self.verb.bytes_sent(self.len);
        payload.split_at_checked(sent).into_iter().flat_map(move |(first, rest)| {
            let others = rest.chunks_exact(size_of::<isize>() + sent);
            let others = others.filter_map(<[u8]>::split_first_chunk);
            std::iter::once((self.offset, first))
                .chain(others.map(|(offset, bytes)| (isize::from_ne_bytes(*offset), bytes)))
        })
    }

    /// Returns whether they all fitted. If not, `fetched` is cleared, since it holds old frames.
    #[inline(never)]
    pub fn apply(self, part: &Part, payload: &[u8], fetched: &mut [u8]) -> bool {
        let fitted = part.apply_blocks(self.verb, self.len, self.offset, payload, fetched);
        if !fitted {
            fetched.fill(0);
        }
        fitted
    }
}

/// Blocks of a dynamic window that are known to be attached.
pub struct AttachedBlocks<'a> {
    pub(super) part: Part,
    pub(super) blocks: Blocks,
    pub(super) payload: Cow<'a, [u8]>,
}

impl AttachedBlocks<'_> {
    pub fn into_owned(self) -> AttachedBlocks<'static> {
        let Self { part, blocks, payload } = self;
        AttachedBlocks { part, blocks, payload: payload.into_owned().into() }
    }

    /// As [`Blocks::apply`].
    pub fn apply(&self, fetched: &mut [u8]) -> bool {
        self.blocks.apply(&self.part, &self.payload, fetched)
    }
}
