//! A mapped part of a heap's file, and what the kernel knows about its pages.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;
use rustix::param::page_size;

use super::fork::{self, OnFork};
use crate::Result;
use crate::monitor::Owned;
use crate::shm::{Mapping, Share};

/// Fewer bytes than these are cleared sooner than the kernel can say which of them need it.
const WORTH_ASKING: usize = 64 << 10;

/// Memory, and where it lies in its file.
#[derive(Clone, Debug)]
pub struct Pages {
    pub bytes: Range<usize>,
    file: Arc<File>,
    offset: usize,
}

impl Pages {
    fn offset_of(&self, address: usize) -> u64 {
        (self.offset + (address - self.bytes.start)) as u64
    }

    /// Reads from `address` through the file, since the program may have protected the memory.
    pub fn read(&self, address: usize, into: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(into, self.offset_of(address))
    }

    /// The stretches of `bytes` that have been touched, be they swapped out. The rest reads as zeros.
    pub fn touched(&self, mut bytes: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let end = bytes.end;
            let address = |offset: u64| end.min(self.bytes.start + (offset as usize - self.offset));
            let data = match seek(&self.file, SeekFrom::Data(self.offset_of(bytes.start))) {
                Err(Errno::NXIO) => end,
                found => found.map_or(bytes.start, address),
            };
            (data < end).then(|| {
                let hole = seek(&self.file, SeekFrom::Hole(self.offset_of(data)));
                bytes.start = hole.map_or(end, address);
                data..bytes.start
            })
        })
    }
}

#[derive(Debug)]
pub struct Segment {
    /// First, so that no fork meets a segment that has been unmapped.
    _copied: Option<fork::Copied>,
    owned: Owned,
    mapping: Mapping,
    pages: Pages,
    /// How much of the file is reserved for it.
    span: usize,
}

impl Segment {
    /// What a segment with `len` bytes maps. Its last page is never used: that keeps its free memory
    /// from joining another segment's, and ends every search for a hole.
    pub fn span(len: usize) -> usize {
        len + page_size()
    }

    /// Maps `len` bytes from the start of `extent`, at a multiple of `align`.
    pub fn new(
        file: &Arc<File>,
        extent: Range<usize>,
        len: usize,
        align: usize,
        on_fork: OnFork,
    ) -> Result<Self> {
        let mapping = Mapping::new(file.as_fd(), extent.start as u64, Self::span(len), align)?;
        let base = mapping.base().expose_provenance();
        let pages = Pages { bytes: base..base + len, file: Arc::clone(file), offset: extent.start };
        let _copied = (on_fork == OnFork::Copy).then(|| fork::Copied::new(pages.clone()));
        Ok(Self {
            _copied,
            owned: Owned::new(pages.bytes.clone()),
            mapping,
            pages,
            span: extent.len(),
        })
    }

    /// The addresses that blocks may have.
    pub fn bytes(&self) -> Range<usize> {
        self.pages.bytes.clone()
    }

    /// Its offsets in the file.
    pub fn extent(&self) -> Range<usize> {
        self.pages.offset..self.pages.offset + self.span
    }

    pub fn share(&self, address: usize) -> Share {
        self.mapping.share().advanced(address - self.pages.bytes.start)
    }

    /// Makes `bytes` zero. Their pages stay, and of many bytes no untouched page is touched.
    ///
    /// # Safety
    /// They lie in this segment, and nobody else uses them.
    pub unsafe fn clear(&self, bytes: Range<usize>) {
        let clear = |bytes: Range<usize>| {
            let start = self.mapping.base().with_addr(bytes.start);
            // SAFETY: as the caller promises.
            unsafe { start.write_bytes(0, bytes.len()) }
        };
        if bytes.len() < WORTH_ASKING {
            clear(bytes)
        } else {
            self.pages.touched(bytes).for_each(clear)
        }
    }

    /// Makes `bytes` zero, and gives their whole pages back to the system.
    ///
    /// # Safety
    /// As for [`clear`](Self::clear).
    pub unsafe fn discard(&self, bytes: Range<usize>) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let start = self.pages.offset_of(bytes.start);
        if fallocate(&self.pages.file, punch, start, bytes.len() as u64).is_err() {
            // SAFETY: as the caller promises.
            unsafe { self.clear(bytes.clone()) };
        }
        self.owned.report(bytes);
    }
}
