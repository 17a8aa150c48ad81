//! Memory for a NIC to pin.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// A private mapping of zeros. A forked child does not get it: before Linux 5.12, a fork could leave a NIC
/// with the child's copy of a page.
pub struct Pages(Range<usize>);

impl Pages {
    /// Maps `len` bytes.
    pub fn new(len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, and the advice is for that mapping.
        unsafe {
            let base = mm::mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE)?;
            let pages = Self(base.expose_provenance()..base.addr() + len);
            mm::madvise(base, len, Advice::LinuxDontFork)?;
            Ok(pages)
        }
    }

    /// Its first byte.
    pub fn base(&self) -> *mut u8 {
        with_exposed_provenance_mut(self.0.start)
    }

    /// All its bytes.
    pub fn addresses(&self) -> Range<usize> {
        self.0.clone()
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: only this value owns the mapping.
        let _ = unsafe { mm::munmap(self.base().cast(), self.0.len()) };
    }
}
