//! The memory of frames, and a pool that keeps it for reuse.

/// The size of a small buffer, and the least of a large one.
const SMALL: usize = 512;
const LARGE: usize = 16 << 10;
/// The buffers of each of those two classes that are kept.
const SPARES: usize = 64;

/// The bytes of a frame. Its spare bytes hold old data, so that appending need not clear them.
#[derive(Clone, Debug, Default)]
pub struct FrameBuffer {
    bytes: Vec<u8>,
    len: usize,
}

impl FrameBuffer {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    #[inline(always)]
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }

    /// Appends `len` bytes that hold anything, if its memory has room for them below `limit`.
    #[inline(always)]
    pub(super) fn try_append(&mut self, len: usize, limit: usize) -> Option<&mut [u8]> {
        let end = self.len + len;
        let bytes = self.bytes.get_mut(self.len..end).filter(|_| end <= limit)?;
        self.len = end;
        Some(bytes)
    }

    /// Appends `len` bytes that hold anything.
    #[inline(always)]
    pub(super) fn append(&mut self, len: usize, pool: &mut Pool) -> &mut [u8] {
        self.reserve(len, pool);
        self.len += len;
        &mut self.bytes[self.len - len..self.len]
    }

    /// Makes its memory hold `len` more bytes.
    #[inline(always)]
    pub(super) fn reserve(&mut self, len: usize, pool: &mut Pool) {
        if self.len + len > self.bytes.len() {
            pool.enlarge(self, self.len + len);
        }
    }

    #[inline(always)]
    pub(super) fn clear(&mut self) {
        self.len = 0;
    }
}

#[derive(Default)]
pub struct Pool {
    small: Vec<Vec<u8>>,
    large: Vec<Vec<u8>>,
}

impl Pool {
    /// Moves `buffer` into memory of at least `size` bytes.
    #[inline(never)]
    fn enlarge(&mut self, buffer: &mut FrameBuffer, size: usize) {
        let (spares, least) =
            if size <= SMALL { (&mut self.small, SMALL) } else { (&mut self.large, LARGE) };
        let spare = spares.pop().filter(|spare| spare.len() >= size);
        let mut bytes =
            spare.unwrap_or_else(|| vec![0; size.max(2 * buffer.len).next_multiple_of(least)]);
        bytes[..buffer.len].copy_from_slice(buffer.bytes());
        let len = buffer.len;
        self.recycle(std::mem::replace(buffer, FrameBuffer { bytes, len }));
    }

    #[inline]
    pub fn recycle(&mut self, FrameBuffer { bytes, .. }: FrameBuffer) {
        let spares = if bytes.len() <= SMALL { &mut self.small } else { &mut self.large };
        if !bytes.is_empty() && spares.len() < SPARES {
            spares.push(bytes);
        }
    }
}
