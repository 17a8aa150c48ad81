//! One rank's descriptor of a file, and every system call on it. Nothing here knows of other ranks.
//!
//! Short pieces that lie close together are read with one call, gaps and all. They are never
//! written that way, since the gaps are other ranks'. Where all ranks share one page cache they are
//! stored through a mapping, and elsewhere they take a call each.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::ops::Range;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::{fmt, ptr};

use rustix::fs::{self, FallocateFlags, FileType, OFlags};
use rustix::io::{self, Errno, retry_on_intr};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{Direction, Error, Mode, Result, lock};

/// The file systems that job scripts name before a colon. Each is reached through its mount here.
const PREFIXES: [&str; 7] = ["ufs", "nfs", "xfs", "lustre", "gpfs", "panfs", "beegfs"];

/// A longer piece is worth a system call of its own.
const SHORT_PIECE: usize = 16 << 10;
/// The widest gap that a read passes over, and that a mapping does. The second leaves no page untouched.
const READ_GAP: usize = 16 << 10;
const MAPPED_GAP: usize = (4 << 10) - 1;
/// The most bytes of the file, and the most pieces, in one batch.
const BATCH_SPAN: usize = 1 << 20;
const BATCH_PIECES: usize = 16 << 10;
/// Fewer pieces do not repay a mapping.
const MAPPED_PIECES: usize = 16;
/// Fewer bytes do not repay reserving their blocks.
const RESERVED_BYTES: usize = 4 << 20;

/// `len` bytes that lie at `offset` in the file, and `at` an index in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub offset: usize,
    pub at: usize,
    pub len: usize,
}

impl Piece {
    fn end(self) -> usize {
        self.offset + self.len
    }

    fn indices(self) -> Range<usize> {
        self.at..self.at + self.len
    }
}

/// What a file system is known to do.
#[derive(Clone, Copy, PartialEq, Eq)]
enum System {
    /// ext4 or XFS. There is one page cache, and a write is faster if its blocks are reserved.
    Disk,
    /// tmpfs, which is its page cache.
    Memory,
    /// A client may keep stale pages, and write whole ones back, unless it holds a lock.
    Nfs,
    Other,
}

pub struct Storage {
    descriptor: OwnedFd,
    path: PathBuf,
    system: System,
    /// A lock on bytes belongs to the descriptor, so it does not keep this rank's threads apart.
    locking: Mutex<()>,
}

/// The path of the file with this `name`. It stays right if the program changes its folder.
pub fn path_of(name: &Path) -> PathBuf {
    let mut parts = name.as_os_str().as_bytes().splitn(2, |&byte| byte == b':');
    let is_prefix =
        |it: &[u8]| PREFIXES.iter().any(|known| it.eq_ignore_ascii_case(known.as_bytes()));
    let path = match (parts.next(), parts.next()) {
        (Some(prefix), Some(rest)) if is_prefix(prefix) => Path::new(OsStr::from_bytes(rest)),
        _ => name,
    };
    path::absolute(path).unwrap_or_else(|_| path.into())
}

/// Deletes the file with this `name`.
pub fn delete(name: &Path) -> Result {
    let path = path_of(name);
    fs::unlink(&path).map_err(|errno| failure(errno, "delete", &path))
}

fn failure(errno: Errno, what: impl fmt::Display, path: &Path) -> Error {
    Error::system(errno.raw_os_error(), format_args!("cannot {what} {}", path.display()))
}

/// Groups short `pieces` that ascend with no more than `gap` between them, and hands each group to
/// `take` with its span, until that returns something.
fn in_batches<T>(
    mut pieces: impl Iterator<Item = Piece>,
    gap: usize,
    mut take: impl FnMut(&[Piece], Range<usize>) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let (mut batch, mut next) = (Vec::new(), pieces.next());
    while let Some(first) = next {
        let mut span = first.offset..first.end();
        batch.clear();
        batch.push(first);
        next = pieces.next();
        while let Some(piece) = next
            && first.len.max(piece.len) <= SHORT_PIECE
            && piece.offset.wrapping_sub(span.end) <= gap
            && span.len() < BATCH_SPAN
            && batch.len() < BATCH_PIECES
        {
            batch.push(piece);
            (span.end, next) = (piece.end(), pieces.next());
        }
        if let Some(outcome) = take(&batch, span)? {
            return Ok(Some(outcome));
        }
    }
    Ok(None)
}

impl Storage {
    /// Opens the file at `path`. If the `mode` creates it, it gets these `permissions`.
    pub fn open(path: &Path, mode: Mode, permissions: u32) -> Result<Self> {
        let mut flags = OFlags::CLOEXEC | OFlags::NOCTTY;
        flags.set(OFlags::CREATE, mode.create);
        flags.set(OFlags::EXCL, mode.create && mode.exclusive);
        // A pipe would otherwise wait for its other end. Files ignore this flag.
        flags.set(OFlags::NONBLOCK, fs::stat(path).is_ok_and(|it| kind(&it) == FileType::Fifo));
        let open = |access| retry_on_intr(|| fs::open(path, flags | access, permissions.into()));
        farside_fabric::stdio::occupy_closed();
        // A mapping needs the right to read, even to write.
        let opened = match open(if mode.write { OFlags::RDWR } else { OFlags::RDONLY }) {
            Err(Errno::ACCESS) if !mode.read => open(OFlags::WRONLY),
            opened => opened,
        };
        let described = opened.and_then(|descriptor| {
            let system = match (kind(&fs::fstat(&descriptor)?), fs::fstatfs(&descriptor)?.f_type) {
                (FileType::Directory, _) => return Err(Errno::ISDIR),
                (FileType::RegularFile, libc::EXT4_SUPER_MAGIC | libc::XFS_SUPER_MAGIC) => {
                    System::Disk
                }
                (FileType::RegularFile, libc::TMPFS_MAGIC) => System::Memory,
                (FileType::RegularFile, libc::NFS_SUPER_MAGIC) => System::Nfs,
                _ => System::Other,
            };
            Ok(Self { descriptor, path: path.into(), system, locking: Mutex::new(()) })
        });
        described.map_err(|errno| failure(errno, "open", path))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the file is in this host's page cache, and in no other.
    pub fn is_local(&self) -> bool {
        matches!(self.system, System::Disk | System::Memory)
    }

    fn call<T>(&self, what: impl fmt::Display, call: impl FnMut() -> io::Result<T>) -> Result<T> {
        retry_on_intr(call).map_err(|errno| failure(errno, what, &self.path))
    }

    pub fn size(&self) -> Result<usize> {
        // Unlike `fstat`, this knows the size of a block device, and asks an NFS server.
        let end = || fs::seek(&self.descriptor, fs::SeekFrom::End(0));
        Ok(self.call("find the size of", end)? as usize)
    }

    pub fn set_size(&self, size: usize) -> Result {
        let what = format_args!("give {size} bytes to");
        self.call(what, || fs::ftruncate(&self.descriptor, size as u64))
    }

    /// Gives the first `size` bytes their blocks. No other rank may write meanwhile.
    pub fn preallocate(&self, size: usize) -> Result {
        self.call(format_args!("allocate {size} bytes for"), || {
            // SAFETY: it takes no pointer. Where the system cannot allocate, the C library writes.
            match unsafe { libc::posix_fallocate(self.descriptor.as_raw_fd(), 0, size as i64) } {
                errno if errno == 0 || size == 0 => Ok(()),
                errno => Err(Errno::from_raw_os_error(errno)),
            }
        })
    }

    pub fn sync(&self) -> Result {
        // A device such as /dev/null has nothing to synchronise.
        self.call("synchronise", || match fs::fdatasync(&self.descriptor) {
            Err(Errno::INVAL) => Ok(()),
            synced => synced,
        })
    }

    /// Reports what closing the descriptor would: a network file system may write only then.
    pub fn flush(&self) -> Result {
        let Ok(copy) = self.descriptor.try_clone() else { return self.sync() };
        // SAFETY: the copy is open, and is not used again.
        let closed = unsafe { io::try_close(copy.into_raw_fd()) };
        closed.map_err(|errno| failure(errno, "close", &self.path))
    }

    /// Allocates the blocks of `span` at once, if `bytes` that are about to be written fill it.
    /// If that fails, the write will say why.
    pub fn reserve(&self, bytes: usize, span: impl FnOnce() -> Range<usize>) {
        if self.system == System::Disk
            && bytes >= RESERVED_BYTES
            && let span = span()
            && bytes >= span.len()
        {
            let _ = self.allocate(&span, FallocateFlags::KEEP_SIZE);
        }
    }

    fn allocate(&self, span: &Range<usize>, flags: FallocateFlags) -> io::Result<()> {
        fs::fallocate(&self.descriptor, flags, span.start as u64, span.len() as u64)
    }

    /// Keeps conflicting accesses out of `span`, if this one is `atomic` or the file system needs it.
    pub fn lock(
        &self,
        direction: Direction,
        atomic: bool,
        span: impl FnOnce() -> Range<usize>,
    ) -> Result<Option<Lock<'_>>> {
        let needed = (atomic || self.system == System::Nfs).then(span);
        let Some(span) = needed.filter(|span| !span.is_empty()) else { return Ok(None) };
        let kind = if direction == Direction::Read { libc::F_RDLCK } else { libc::F_WRLCK };
        let held = Lock { storage: self, _threads: lock(&self.locking) };
        self.call(format_args!("lock bytes {span:?} of"), || self.set_lock(kind, &span))?;
        Ok(Some(held))
    }

    /// An empty `span` has no end.
    fn set_lock(&self, kind: i32, span: &Range<usize>) -> io::Result<()> {
        let (l_type, l_whence) = (kind as i16, libc::SEEK_SET as i16);
        let (l_start, l_len) = (span.start as i64, span.len() as i64);
        let request = libc::flock { l_type, l_whence, l_start, l_len, l_pid: 0 };
        // SAFETY: the command takes a pointer to a `flock`.
        match unsafe { libc::fcntl(self.descriptor.as_raw_fd(), libc::F_OFD_SETLKW, &request) } {
            0 => Ok(()),
            _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        }
    }

    /// Fills `pieces` of `memory`. Returns the index at which the file has ended, or else the length of `memory`.
    pub fn read(&self, memory: &mut [u8], pieces: impl Iterator<Item = Piece>) -> Result<usize> {
        let mut sieve = Vec::new();
        let end = in_batches(pieces, READ_GAP, |batch, span| {
            if let &[piece] = batch {
                let found = self.read_at(&mut memory[piece.indices()], piece.offset)?;
                return Ok((found < piece.len).then_some(piece.at + found));
            }
            sieve.resize(sieve.len().max(span.len()), 0);
            let found = self.read_at(&mut sieve[..span.len()], span.start)?;
            Ok(batch.iter().find_map(|&Piece { offset, at, len }| {
                let from = offset - span.start;
                let there = len.min(found.saturating_sub(from));
                memory[at..at + there].copy_from_slice(&sieve[from..from + there]);
                (there < len).then_some(at + there)
            }))
        })?;
        Ok(end.unwrap_or(memory.len()))
    }

    fn read_at(&self, bytes: &mut [u8], offset: usize) -> Result<usize> {
        let (span, mut done) = (offset..offset + bytes.len(), 0);
        while done < bytes.len() {
            let read = || io::pread(&self.descriptor, &mut bytes[done..], (offset + done) as u64);
            match self.call(format_args!("read bytes {span:?} of"), read)? {
                0 => break,
                more => done += more,
            }
        }
        Ok(done)
    }

    /// Writes `pieces` of `memory`, and no other byte.
    pub fn write(&self, memory: &[u8], pieces: impl Iterator<Item = Piece>) -> Result {
        let write = |batch: &[Piece], span| {
            let maps = self.is_local() && batch.len() >= MAPPED_PIECES;
            if !(maps && self.store(memory, batch, span).is_ok()) {
                batch.iter().try_for_each(|it| self.write_at(&memory[it.indices()], it.offset))?;
            }
            Ok(None::<()>)
        };
        in_batches(pieces, MAPPED_GAP, write).map(drop)
    }

    fn write_at(&self, bytes: &[u8], offset: usize) -> Result {
        let (span, mut done) = (offset..offset + bytes.len(), 0);
        while done < bytes.len() {
            done += self.call(format_args!("write bytes {span:?} of"), || {
                match io::pwrite(&self.descriptor, &bytes[done..], (offset + done) as u64) {
                    Ok(0) => Err(Errno::NOSPC),
                    written => written,
                }
            })?;
        }
        Ok(())
    }

    /// Writes a `batch` through a mapping of its `span`, or fails with none of it written.
    fn store(&self, memory: &[u8], batch: &[Piece], span: Range<usize>) -> io::Result<()> {
        // Unlike a change of size, this can only lengthen the file.
        self.allocate(&span, FallocateFlags::empty())?;
        let start = span.start - span.start % rustix::param::page_size();
        let (len, rights) = (span.end - start, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new, holds every piece, and is gone at the end. Populating it turns what
        // would be a signal into an error. Other ranks use its other bytes, so no reference is made to it.
        unsafe {
            let (anywhere, shared) = (ptr::null_mut(), MapFlags::SHARED);
            let mapping = mm::mmap(anywhere, len, rights, shared, &self.descriptor, start as u64)?;
            let stored = mm::madvise(mapping, len, Advice::LinuxPopulateWrite).map(|()| {
                for piece in batch {
                    let to = mapping.cast::<u8>().add(piece.offset - start);
                    farside_datatype::copy_bytes(to, memory[piece.indices()].as_ptr(), piece.len);
                }
            });
            let _ = mm::munmap(mapping, len);
            stored
        }
    }
}

fn kind(status: &fs::Stat) -> FileType {
    FileType::from_raw_mode(status.st_mode)
}

/// What [`Storage::lock`] holds.
pub struct Lock<'a> {
    storage: &'a Storage,
    _threads: MutexGuard<'a, ()>,
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        // Closing the file releases what this could not.
        let _ = self.storage.set_lock(libc::F_UNLCK, &(0..0));
    }
}
