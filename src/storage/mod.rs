//! Files: as the memory of a window, and as the other side of a transfer. Nothing here knows about
//! ranks or epochs.

use std::fs::{File, OpenOptions};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::{fmt, io};

use farside_fabric::stdio;
use rustix::fs::{Mode, OFlags, fcntl_getfl, fcntl_setfl};

use crate::{Error, ErrorClass};

mod direct;
mod mapped_file;
mod paging;
mod pipeline;

pub(crate) use direct::{Direction, StoredFile};
pub(crate) use mapped_file::MappedFile;
pub(crate) use paging::unmap_pages;
pub(crate) use pipeline::Piece;

/// What a program declares about a region of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// It will use the region soon.
    Soon,
    /// It has finished with the region for now.
    Done,
}

/// Moves the pages of a part that is not all in memory. It never changes a byte.
pub(crate) trait Pager: Send + Sync {
    /// Starts to bring in or let go of `bytes` of the part, which are in bounds, and returns how
    /// many it will prefetch. The engine calls this, so it must not wait.
    fn declare(&self, bytes: Range<usize>, need: Need) -> usize;
}

/// What a transfer between a file and a window did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileTransfer {
    /// The bytes that moved. They are fewer than the target describes if a read met the file's end.
    pub bytes: usize,
    /// The way that they took.
    pub route: FileRoute,
}

/// The way that bytes took between a file and a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileRoute {
    /// Straight between the storage and the window, but for a partial block at either end.
    Direct,
    /// Through a buffer of Farside's, or through the kernel's page cache.
    Staged(Staging),
    /// The system took a request for a direct transfer, but does not say whether it made one.
    Unknown,
}

/// Why a transfer between a file and a window was not direct.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Staging {
    /// The file system has no direct I/O.
    NoDirectIo,
    /// The range holds no whole block of the file, or the blocks land on unaligned addresses.
    Misaligned,
    /// The target's layout has gaps.
    Gaps,
    /// The target's memory is not mapped here: it is on another host, say.
    Unmapped,
    /// The window's memory is itself a file.
    FileWindow,
    /// The window is in a GPU's memory, and neither cuFile nor hipFile is installed.
    NoGpuLibrary,
    /// The window is in a GPU's memory, and cuFile or hipFile has refused the transfer.
    GpuLibraryRefused,
}

impl fmt::Display for Staging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoDirectIo => "the file system has no direct I/O",
            Self::Misaligned => "no block of the file lands on an aligned address",
            Self::Gaps => "the target's layout has gaps",
            Self::Unmapped => "the target's memory is not mapped in this process",
            Self::FileWindow => "the window's memory is a file",
            Self::NoGpuLibrary => "the GPU's library for storage is not installed",
            Self::GpuLibraryRefused => "the GPU's library for storage has refused the transfer",
        })
    }
}

impl fmt::Display for FileRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Direct => f.write_str("direct"),
            Self::Staged(why) => write!(f, "staged, because {why}"),
            Self::Unknown => f.write_str("unknown"),
        }
    }
}

/// The error for a failure to `action` the file at `path`.
fn failure(action: impl fmt::Display, path: &Path, cause: impl Into<io::Error>) -> Error {
    let cause: io::Error = cause.into();
    let class = match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorClass::NoSpace,
        _ => ErrorClass::Io,
    };
    Error::new(class, format!("cannot {action} {}: {cause}", path.display()))
}

/// Opens a regular file. Anything else is refused, and a pipe does not make it wait.
fn open_regular(options: &mut OpenOptions, path: &Path) -> io::Result<File> {
    stdio::occupy_closed();
    let file = options.custom_flags(libc::O_NONBLOCK).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    fcntl_setfl(&file, OFlags::empty())?;
    Ok(file)
}

/// Opens `file` anew, with the same access and with `flags`, whatever has become of its name.
fn reopen(file: &File, flags: OFlags) -> io::Result<File> {
    stdio::occupy_closed();
    let access = fcntl_getfl(file)? & OFlags::ACCMODE;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok(rustix::fs::open(path, access | flags | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// Fails if a file may not grow to `len` bytes, since trying would kill the process by a signal.
fn check_size_limit(len: u64) -> io::Result<()> {
    match rustix::process::getrlimit(rustix::process::Resource::Fsize).current {
        Some(limit) if len > limit => {
            Err(io::Error::other(format!("`ulimit -f` limits files to {limit} bytes")))
        }
        _ => Ok(()),
    }
}

/// Makes the name of a new file durable, where its folder can be read and synchronised.
fn sync_folder(path: &Path) {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    if let Ok(folder) = File::open(folder.unwrap_or(Path::new("."))) {
        let _ = folder.sync_all();
    }
}
