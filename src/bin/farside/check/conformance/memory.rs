//! The only way in which the suite touches a window or an origin buffer.
//!
//! To run the suite on a new kind of memory, implement [`Kind`] and name it in a [`Kinds`].
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::sync::LazyLock;

use farside::ErrorClass;
use farside::raw::Hints;
use fastrand::Rng;

use super::window::Flavor;

/// A kind of memory: the host's, a file's, a device's.
pub trait Kind: Sync {
    /// Returns `len` bytes, one or more, aligned to 64.
    fn allocate(&self, len: usize) -> *mut u8 {
        // SAFETY: the size is not zero.
        unsafe { alloc::alloc(Layout::from_size_align(len, 64).unwrap()) }
    }

    /// # Safety
    /// `allocate(len)` returned `base`, and nothing uses the bytes any more.
    unsafe fn free(&self, base: *mut u8, len: usize) {
        // SAFETY: `allocate` used the same layout.
        unsafe { alloc::dealloc(base, Layout::from_size_align(len, 64).unwrap()) }
    }

    /// Copies between this kind of memory and the host's, in either direction.
    ///
    /// # Safety
    /// Both ranges are valid, and they do not overlap.
    unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { from.copy_to_nonoverlapping(to, len) }
    }

    /// The flavours of window that can lie in it.
    fn flavors(&self) -> &'static [Flavor] {
        &Flavor::ALL
    }

    /// The error for a window that is too large for it.
    fn exhausted(&self) -> ErrorClass {
        ErrorClass::NoMemory
    }

    /// The hints that put a new window in it.
    fn hints(&self) -> Hints {
        Hints::new()
    }
}

/// Ordinary memory.
pub struct Host;

impl Kind for Host {}

/// Where a run of the suite keeps its data.
#[derive(Clone, Copy)]
pub struct Kinds {
    pub window: &'static dyn Kind,
    pub origin: &'static dyn Kind,
}

impl Kinds {
    pub const HOST: Self = Self { window: &Host, origin: &Host };
}

/// A range of bytes of some kind.
pub struct Memory {
    kind: &'static dyn Kind,
    base: *mut u8,
    len: usize,
    owned: bool,
}

// SAFETY: it is only an address; the cases order their accesses by synchronising.
unsafe impl Sync for Memory {}

impl Memory {
    /// New memory that holds `bytes`.
    pub fn holding(kind: &'static dyn Kind, bytes: &[u8]) -> Self {
        let memory =
            Self { kind, base: kind.allocate(bytes.len().max(1)), len: bytes.len(), owned: true };
        memory.write(0, bytes);
        memory
    }

    pub fn holding_words(kind: &'static dyn Kind, words: &[u64]) -> Self {
        Self::holding(kind, bytemuck::cast_slice(words))
    }

    /// # Safety
    /// The bytes are of that kind, and stay valid for as long as they are read or written.
    pub unsafe fn borrowed(kind: &'static dyn Kind, base: *mut u8, len: usize) -> Self {
        Self { kind, base, len, owned: false }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn address(&self, offset: usize) -> *mut u8 {
        self.base.wrapping_add(offset)
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= self.len);
        let mut bytes = vec![0; len];
        if len > 0 {
            // SAFETY: the range is within this memory, and the vector is new.
            unsafe { self.kind.copy(self.address(offset), bytes.as_mut_ptr(), len) }
        }
        bytes
    }

    pub fn read_words(&self, first: usize, count: usize) -> Vec<u64> {
        let bytes = self.read(8 * first, 8 * count);
        let mut words = vec![0; count];
        bytemuck::cast_slice_mut(&mut words).copy_from_slice(&bytes);
        words
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        if !bytes.is_empty() {
            let to = self.address(offset);
            // SAFETY: the range is within this memory, of which no slice exists.
            unsafe { self.kind.copy(bytes.as_ptr(), to, bytes.len()) }
        }
    }

    /// Fails unless every byte is as `expected`.
    #[track_caller]
    pub fn expect(&self, expected: &[u8], what: impl FnOnce(usize) -> String) {
        let found = self.read(0, self.len);
        if found == expected {
            return;
        }
        assert_eq!(found.len(), expected.len());
        let wrong = || (0..found.len()).filter(|&at| found[at] != expected[at]);
        let (first, last) = (wrong().next().unwrap(), wrong().next_back().unwrap());
        let shown = first..(first + 16).min(found.len());
        panic!(
            "{}: {} of {} bytes are wrong, from {first} to {last}\n   found {:02x?}\nexpected {:02x?}",
            what(first),
            wrong().count(),
            found.len(),
            &found[shown.clone()],
            &expected[shown],
        );
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: `holding` allocated it, and the cases complete their operations first.
            unsafe { self.kind.free(self.base, self.len.max(1)) }
        }
    }
}

/// Random bytes. They are cut from a table, which is fast even without optimisation.
pub fn noise(rng: &mut Rng, len: usize) -> Vec<u8> {
    static TABLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut table = vec![0; 1 << 17];
        Rng::with_seed(0).fill(&mut table);
        table
    });
    let mut bytes = Vec::with_capacity(len);
    while bytes.len() < len {
        let piece = (len - bytes.len()).min(TABLE.len() / 2);
        bytes.extend_from_slice(&TABLE[rng.usize(..TABLE.len() / 2)..][..piece]);
    }
    bytes
}
