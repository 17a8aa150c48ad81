//! Reads and writes a range of a file, past the page cache where the file system allows.
//!
//! Direct I/O takes only whole blocks at aligned addresses. The partial blocks at the ends of a
//! range go through the page cache, so bytes outside the range are never written.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use farside_fabric::device::{Device, FileCopy};
use rustix::fs::{AtFlags, OFlags, StatxFlags, fstatfs, statx};
use rustix::param::page_size;

use super::{FileRoute, Staging, check_size_limit, failure, open_regular, reopen, sync_folder};
use crate::Result;
use crate::error::ensure;

/// The bytes in one request to the storage.
pub(super) const CHUNK: usize = 4 << 20;
/// The requests in flight. A thread first faults in its pages, and the device must not idle then.
const THREADS: usize = 4;

/// Which way the bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// The file opened for direct I/O, and what that takes.
struct Direct {
    file: File,
    /// What offsets and lengths must be multiples of, and what addresses must.
    block: usize,
    alignment: usize,
    /// `Unknown` if the file system does not say that it honours the request.
    route: FileRoute,
}

impl Direct {
    fn open(file: &File) -> Option<Self> {
        let told = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
        let told = told.filter(|status| status.stx_mask & StatxFlags::DIOALIGN.bits() != 0);
        let (block, alignment, route) = match told {
            Some(told) if told.stx_dio_offset_align == 0 => return None,
            Some(told) => {
                let block = page_size().max(told.stx_dio_offset_align as usize);
                (block, told.stx_dio_mem_align.max(1) as usize, FileRoute::Direct)
            }
            // It takes the flag, and copies from the page cache all the same.
            None if fstatfs(file).is_ok_and(|disk| disk.f_type == libc::TMPFS_MAGIC) => {
                return None;
            }
            None => (page_size(), page_size(), FileRoute::Unknown),
        };
        Some(Self { file: reopen(file, OFlags::DIRECT).ok()?, block, alignment, route })
    }
}

/// A range of a file that is open for one transfer. Positions count from the start of the range.
pub struct StoredFile {
    pub direction: Direction,
    pub offset: u64,
    pub len: usize,
    cached: File,
    direct: Option<Direct>,
    path: PathBuf,
}

impl StoredFile {
    /// Opens `len` bytes from `offset`. A read stops at the end of the file; a write creates it.
    pub fn open(path: &Path, direction: Direction, offset: u64, len: usize) -> Result<Self> {
        let end = offset.checked_add(len as u64).filter(|&end| i64::try_from(end).is_ok());
        ensure!(end.is_some(), Argument, "no file has {len} bytes from offset {offset}");
        let writes = direction == Direction::Write;
        let open = || {
            if writes {
                check_size_limit(offset + len as u64)?;
            }
            let file =
                open_regular(File::options().read(!writes).write(writes).create(writes), path)?;
            let left = file.metadata()?.len().saturating_sub(offset) as usize;
            io::Result::Ok((file, if writes { len } else { len.min(left) }))
        };
        let (cached, len) = open().map_err(|cause| failure("open", path, cause))?;
        Ok(Self {
            direction,
            offset,
            len,
            direct: Direct::open(&cached),
            cached,
            path: path.into(),
        })
    }

    /// The file's block, which is a power of two.
    pub(super) fn block(&self) -> usize {
        self.direct.as_ref().map_or(page_size(), |direct| direct.block)
    }

    /// The range in pieces of at most [`CHUNK`] bytes, which meet on boundaries of blocks.
    pub(super) fn chunk(&self, index: usize) -> Option<Range<usize>> {
        let skew = self.offset as usize % self.block().min(CHUNK);
        let edge = |index: usize| (index * CHUNK).saturating_sub(skew).min(self.len);
        Some(edge(index)..edge(index + 1)).filter(|chunk| !chunk.is_empty())
    }

    /// The whole blocks in `range`, if they can go directly to and from `range` at `address`.
    fn direct_part(
        &self,
        address: usize,
        range: &Range<usize>,
    ) -> Result<(&Direct, Range<usize>), Staging> {
        let direct = self.direct.as_ref().ok_or(Staging::NoDirectIo)?;
        let start = self.offset as usize + range.start;
        let head = start.next_multiple_of(direct.block) - start;
        let len = range.len().saturating_sub(head) / direct.block * direct.block;
        if len == 0 || !(address + head).is_multiple_of(direct.alignment) {
            return Err(Staging::Misaligned);
        }
        Ok((direct, range.start + head..range.start + head + len))
    }

    /// Moves the whole range to or from `base`, with no buffer of Farside's between.
    ///
    /// # Safety
    /// `base` has [`len`](Self::len) bytes.
    pub unsafe fn move_all(&self, base: *mut u8) -> Result<FileRoute> {
        let (address, next) = (base.expose_provenance(), AtomicUsize::new(0));
        let work = || {
            while let Some(chunk) = self.chunk(next.fetch_add(1, Relaxed)) {
                let memory = std::ptr::with_exposed_provenance_mut(address + chunk.start);
                // SAFETY: the chunk lies in the caller's bytes, and only this thread has it.
                unsafe { self.move_range(memory, chunk)? };
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let spawn = |_| crate::background::spawn_scoped(scope, work).ok();
            let others: Vec<_> =
                (1..THREADS.min(self.len.div_ceil(CHUNK))).filter_map(spawn).collect();
            others.into_iter().fold(work(), |result: Result<()>, thread| {
                result.and(thread.join().expect("moving a range does not panic"))
            })
        })?;
        let direct = self.direct_part(address, &(0..self.len));
        Ok(direct.map_or_else(FileRoute::Staged, |(direct, _)| direct.route))
    }

    /// Has the library of `device` move the whole range to or from `base`, or says why it has not.
    /// The library may stage the bytes itself without saying so.
    ///
    /// # Safety
    /// `base` has [`len`](Self::len) bytes, on `device`.
    pub unsafe fn move_on_device(
        &self,
        device: Device,
        base: *mut u8,
    ) -> Result<FileRoute, Staging> {
        device.driver.storage_library().map_err(|_| Staging::NoGpuLibrary)?;
        let file = self.direct.as_ref().ok_or(Staging::NoDirectIo)?.file.as_fd();
        let (offset, len, writes) = (self.offset, self.len, self.direction == Direction::Write);
        let copy = FileCopy { file, offset, address: base.addr(), len, writes };
        // SAFETY: as the caller promises.
        unsafe { device.driver.copy_file(device.index, copy) }.map_err(|cause| {
            tracing::debug!(%cause, "staging a file");
            Staging::GpuLibraryRefused
        })?;
        Ok(FileRoute::Unknown)
    }

    /// Moves `range` to or from `memory`.
    ///
    /// # Safety
    /// `memory` has as many bytes as `range`.
    pub(super) unsafe fn move_range(&self, memory: *mut u8, range: Range<usize>) -> Result<()> {
        let (file, body) = match self.direct_part(memory.addr(), &range) {
            Ok((direct, body)) => (&direct.file, body),
            Err(_) => (&self.cached, range.clone()),
        };
        let (head, tail) = (range.start..body.start, body.end..range.end);
        for (file, part) in [(&self.cached, head), (file, body), (&self.cached, tail)] {
            // SAFETY: the part lies in the range.
            let moved = unsafe { self.repeat(file, memory.add(part.start - range.start), part) };
            let action = if self.direction == Direction::Read { "read" } else { "write" };
            moved.map_err(|cause| failure(action, &self.path, cause))?;
        }
        Ok(())
    }

    /// Calls the system until all of `range` has moved. Peers may be using the memory, so no
    /// slice is ever made of it.
    unsafe fn repeat(&self, file: &File, memory: *mut u8, range: Range<usize>) -> io::Result<()> {
        let (mut done, fd) = (0, file.as_raw_fd());
        while let left @ 1.. = range.len() - done {
            let offset = (self.offset as usize + range.start + done) as i64;
            // SAFETY: as the caller of `move_range` promises.
            let moved = unsafe {
                match self.direction {
                    Direction::Read => libc::pread(fd, memory.add(done).cast(), left, offset),
                    Direction::Write => libc::pwrite(fd, memory.add(done).cast(), left, offset),
                }
            };
            match moved {
                1.. => done += moved as usize,
                0 => return Err(io::Error::other(format!("it has been cut at byte {offset}"))),
                _ => match io::Error::last_os_error() {
                    cause if cause.kind() == io::ErrorKind::Interrupted => {}
                    cause => return Err(cause),
                },
            }
        }
        Ok(())
    }

    /// Makes what was written durable.
    pub fn close(self) -> Result<()> {
        if self.direction == Direction::Write {
            self.cached.sync_data().map_err(|cause| failure("write", &self.path, cause))?;
            sync_folder(&self.path);
        }
        Ok(())
    }
}
