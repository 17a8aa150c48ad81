//! The file behind one rank's part of a window: its raw bytes, from offset 0, with no header.
//!
//! Every block is reserved before the file is mapped, so a store cannot meet a full disk. Until the
//! window exists on all ranks, dropping the backing puts the file back as it was found.

use std::fs::{File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use farside_fabric::shm::{Mapping, Share};
use rustix::fs::{FallocateFlags, OFlags, fallocate, fstatvfs};
use rustix::io::{Errno, retry_on_intr};

use super::paging::PagingThread;
use super::{Need, Pager, check_size_limit, failure, open_regular, reopen, sync_folder};
use crate::Result;
use crate::error::error;

/// A mapped file that no other part of any window uses.
pub struct MappedFile {
    /// It starts with the first declaration.
    paging: OnceLock<Option<PagingThread>>,
    /// An empty part has none.
    mapping: Option<Arc<Mapping>>,
    file: File,
    path: PathBuf,
    /// The length that the file was found with, unless it was missing.
    found: Option<u64>,
    kept: AtomicBool,
}

impl MappedFile {
    /// Maps the first `size` bytes of the file at `path`, which is created or grown if need be,
    /// at a multiple of `align`.
    pub fn open(path: &Path, size: usize, align: usize) -> Result<Self> {
        let cannot_open = |cause| failure("open", path, cause);
        let (file, created) = open_or_create(path).map_err(cannot_open)?;
        // Some parallel file systems are mounted without locks. They go unchecked.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            let path = path.display();
            return Err(error!(
                Io,
                "{path} backs another part of a window; give each rank its own"
            ));
        }
        let mut backing = Self {
            paging: OnceLock::new(),
            mapping: None,
            found: (!created).then_some(file.metadata().map_err(cannot_open)?.len()),
            file,
            path: path.into(),
            kept: AtomicBool::new(false),
        };
        if size > 0 {
            reserve(&backing.file, size as u64)
                .map_err(|cause| failure(format_args!("reserve {size} bytes in"), path, cause))?;
            backing.mapping = Some(Arc::new(Mapping::new(backing.file.as_fd(), 0, size, align)?));
        }
        Ok(backing)
    }

    /// The first byte, and what neighbours need to map it.
    pub fn memory(&self) -> (*mut u8, Share) {
        let empty = (std::ptr::null_mut(), Share::default());
        self.mapping.as_ref().map_or(empty, |mapping| (mapping.base(), mapping.share()))
    }

    /// Keeps the file from now on, whatever happens.
    pub fn keep(&self) {
        self.kept.store(true, Relaxed);
        if self.found.is_none() {
            sync_folder(&self.path);
        }
    }

    /// Lets another window use the file.
    pub fn unlock(&self) {
        let _ = self.file.unlock();
    }

    /// Returns once every store so far, through any mapping on this host, is on the storage.
    pub fn persist(&self) -> Result<()> {
        self.file.sync_data().map_err(|cause| failure("persist", &self.path, cause))
    }
}

impl Pager for MappedFile {
    fn declare(&self, bytes: Range<usize>, need: Need) -> usize {
        // Each opening of a file hears of a failed write once, and that news is for `persist`.
        let start = || {
            PagingThread::start(reopen(&self.file, OFlags::empty()).ok()?, self.mapping.clone()?)
        };
        self.paging.get_or_init(start).as_ref().map_or(0, |paging| paging.declare(bytes, need))
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        if !*self.kept.get_mut() {
            let changed = |len| self.file.metadata().is_ok_and(|now| now.len() != len);
            let _ = match self.found {
                None => std::fs::remove_file(&self.path),
                Some(len) if changed(len) => self.file.set_len(len),
                Some(_) => Ok(()),
            };
        }
        self.unlock();
    }
}

/// Returns the file, and whether it is new.
fn open_or_create(path: &Path) -> io::Result<(File, bool)> {
    let open = |new| open_regular(File::options().read(true).write(true).create_new(new), path);
    match open(true) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok((open(false)?, false)),
        file => Ok((file?, true)),
    }
}

/// Gives each of the first `size` bytes of `file` a block on the disk.
fn reserve(file: &File, size: u64) -> io::Result<()> {
    check_size_limit(size)?;
    // An attempt that is bound to fail would fill the disk for everybody else meanwhile.
    let needed = size.saturating_sub(file.metadata()?.blocks() * 512);
    if let Ok(disk) = fstatvfs(file)
        && disk.f_blocks > 0
        && let free = disk.f_bfree.saturating_mul(disk.f_frsize)
        && needed > free
    {
        let message = format!("{needed} more bytes are needed, and the disk has {free} free");
        return Err(io::Error::new(io::ErrorKind::StorageFull, message));
    }
    match retry_on_intr(|| fallocate(file, FallocateFlags::empty(), 0, size)) {
        Err(Errno::OPNOTSUPP | Errno::NOSYS) => fill(file, size),
        result => Ok(result?),
    }
}

/// Reserves blocks by writing: whatever may be a hole is written back as it reads.
fn fill(file: &File, size: u64) -> io::Result<()> {
    const STEP: usize = 1 << 20;
    let (len, mut buffer) = (file.metadata()?.len(), vec![0; STEP]);
    for offset in (0..size).step_by(STEP) {
        let bytes = &mut buffer[..STEP.min((size - offset) as usize)];
        let present = bytes.len().min(len.saturating_sub(offset) as usize);
        file.read_exact_at(&mut bytes[..present], offset)?;
        bytes[present..].fill(0);
        let is_blank = |sector: &[u8]| sector.iter().all(|&byte| byte == 0);
        if present < bytes.len() || bytes.chunks(512).any(is_blank) {
            file.write_all_at(bytes, offset)?;
        }
    }
    // A network file system reports a full disk only now.
    file.sync_data()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filling_keeps_the_bytes_and_leaves_no_hole() {
        let (file, size) = (tempfile::tempfile().unwrap(), (3 << 20) + 5);
        file.write_all_at(b"island", 1 << 20).unwrap();
        fill(&file, size).unwrap();
        let (mut expected, mut found) = (vec![0; size as usize], vec![1; size as usize]);
        expected[1 << 20..][..6].copy_from_slice(b"island");
        file.read_exact_at(&mut found, 0).unwrap();
        assert!(found == expected);
        assert!(file.metadata().unwrap().blocks() * 512 >= size);
    }
}
