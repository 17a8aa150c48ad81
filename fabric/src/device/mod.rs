//! GPUs: one small interface to a vendor's driver. Layouts, staging and windows stay above it.
//!
//! A driver is loaded only when a program asks for its memory, or has loaded it itself. A build
//! with none of the features `cuda`, `hip` and `test-device` has no drivers, and [`in_use`] is then
//! the constant `false`.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use crate::Result;
use crate::transport::Interface;

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod files;
#[cfg(feature = "hip")]
mod hip;
#[cfg(feature = "test-device")]
pub mod pretend;
mod vendors;
mod watch;

pub use vendors::{Vendor, choose, locate, vendors};
pub use watch::in_use;

/// The largest pitch that every driver takes.
pub const MAX_PITCH: usize = i32::MAX as usize;

/// The memory that a driver allocates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// On the device, where the CPU cannot touch it.
    Device,
    /// In pages that the driver moves between the host and the device.
    Managed,
    /// On the host, where the device's copy engines can reach it.
    Pinned,
}

impl Kind {
    /// Its name after the vendor's in MPI's memory allocation kinds.
    pub fn name(self) -> &'static str {
        match self {
            Self::Device => "device",
            Self::Managed => "managed",
            Self::Pinned => "host",
        }
    }
}

/// What a device is, and what it can do.
#[derive(Clone, Debug)]
pub struct Abilities {
    /// The vendor's name for the model.
    pub name: String,
    /// The bytes of its memory.
    pub memory: usize,
    /// Whether it has managed memory.
    pub managed: bool,
    /// Whether managed pages move on demand, so that they may outnumber those that it holds.
    pub oversubscribes: bool,
}

/// One device of one driver.
#[derive(Clone, Copy)]
pub struct Device {
    /// Its driver.
    pub driver: &'static dyn Driver,
    /// Its number there.
    pub index: u32,
}

impl Device {
    /// Whether one driver copies between the two.
    pub fn is_akin(self, other: Self) -> bool {
        self.driver.name() == other.driver.name()
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.index == other.index && self.is_akin(*other)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} device {}", self.driver.name(), self.index)
    }
}

/// Where an address of device or managed memory lies.
#[derive(Clone, PartialEq)]
pub struct Location {
    /// The device that it was allocated for.
    pub device: Device,
    /// Never [`Kind::Pinned`], which counts as the host's.
    pub kind: Kind,
    /// The addresses of its allocation.
    pub allocation: Range<usize>,
}

/// One end of a [`Grid`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End {
    /// Its first byte.
    pub address: usize,
    /// The bytes from one row to the next: from the width to [`MAX_PITCH`], unless there is one row.
    pub pitch: usize,
    /// The pitches from one slice to the next: no fewer than the height.
    pub rows: usize,
    /// Whether it is the host's memory.
    pub on_host: bool,
}

impl End {
    /// The address of a row.
    pub fn row(&self, slice: usize, row: usize) -> usize {
        self.address + (slice * self.rows + row) * self.pitch
    }
}

/// A 1-D, 2-D or 3-D copy: `depth` slices of `height` rows of `width` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// What is written.
    pub to: End,
    /// What is read.
    pub from: End,
    /// The bytes in a row.
    pub width: usize,
    /// The rows in a slice.
    pub height: usize,
    /// The slices.
    pub depth: usize,
}

impl Grid {
    /// Whether it is a single row.
    pub fn is_row(&self) -> bool {
        self.height == 1 && self.depth == 1
    }

    /// The bytes that it moves.
    pub fn bytes(&self) -> usize {
        self.width * self.height * self.depth
    }

    /// Each of its rows, as a copy of its own.
    pub fn rows(self) -> impl Iterator<Item = Self> {
        (0..self.depth * self.height).map(move |index| {
            let at = |end: End| End {
                address: end.row(index / self.height, index % self.height),
                ..end
            };
            Self { to: at(self.to), from: at(self.from), height: 1, depth: 1, ..self }
        })
    }
}

/// What another process needs to open an allocation.
pub type Handle = [u8; 64];

/// A range of a file that is open for direct I/O, and the device memory at its other end.
#[derive(Clone, Copy, Debug)]
pub struct FileCopy<'a> {
    /// The file.
    pub file: BorrowedFd<'a>,
    /// The start of the range.
    pub offset: u64,
    /// The first byte on the device.
    pub address: usize,
    /// The bytes to move.
    pub len: usize,
    /// Whether the file is written, rather than read.
    pub writes: bool,
}

/// A vendor's driver. Any thread may call it, and is left with the current device that it had.
///
/// Addresses are numbers here, since the CPU must not follow them.
pub trait Driver: Send + Sync {
    /// The vendor's name in MPI's memory allocation kinds.
    fn name(&self) -> &'static str;

    /// The number of devices.
    fn count(&self) -> Result<u32>;

    /// The device that the calling thread has chosen, or else the first.
    fn current(&self) -> u32;

    /// What a device can do.
    fn abilities(&self, device: u32) -> Result<Abilities>;

    /// The bytes of a device's memory that are not in use.
    fn available(&self, device: u32) -> Result<usize>;

    /// Allocates `len` bytes, at least one, which are aligned to 64 and hold anything.
    fn allocate(&self, device: u32, kind: Kind, len: usize) -> Result<usize>;

    /// Frees an allocation.
    ///
    /// # Safety
    /// [`allocate`](Self::allocate) returned it for these arguments, and nothing uses it any more.
    unsafe fn free(&self, device: u32, kind: Kind, address: usize) -> Result<()>;

    /// The device, kind and allocation of any address, unless it is the host's.
    fn locate(&self, address: usize) -> Option<(u32, Kind, Range<usize>)>;

    /// Waits for the program's *synchronous* copies and fills of the allocation around `address`.
    /// Despite their name, these may return before their bytes have landed.
    fn await_program(&self, device: u32, address: usize) -> Result<()>;

    /// Starts to set `len` bytes of device or managed memory to zero.
    ///
    /// # Safety
    /// They may be written until [`wait`](Self::wait) returns.
    unsafe fn zero(&self, device: u32, address: usize, len: usize) -> Result<()>;

    /// Starts a copy that has at least one end on a device. If this fails, nothing has started.
    ///
    /// # Safety
    /// Its rows may be read and written until [`wait`](Self::wait) returns.
    unsafe fn copy(&self, device: u32, grid: &Grid) -> Result<()>;

    /// Waits for what the calling thread has started on a device, but not for the program's kernels.
    fn wait(&self, device: u32) -> Result<()>;

    /// The handle of the allocation of device memory that begins at `address`.
    fn export(&self, device: u32, address: usize) -> Result<Handle>;

    /// Opens another process's allocation for `device`, and returns where it begins here.
    fn import(&self, device: u32, handle: &Handle) -> Result<usize>;

    /// Closes an allocation of another process.
    ///
    /// # Safety
    /// [`import`](Self::import) returned it for `device`, and nothing uses it any more.
    unsafe fn close(&self, device: u32, address: usize) -> Result<()>;

    /// Readies the allocation of device memory around `address` for RDMA. Returns how a NIC reaches
    /// it, and the address that this one has there.
    fn open_to_nics(&self, device: u32, address: usize) -> Result<(Interface, usize)>;

    /// Runs `work` with `device` as the calling thread's, for another library that calls the driver.
    fn lend_thread(&self, device: u32, work: &mut dyn FnMut()) -> Result<()>;

    /// Starts to move managed pages to `device`, or from it to the host. Nothing waits for that.
    fn prefetch(&self, device: u32, bytes: Range<usize>, to_host: bool) -> Result<()>;

    /// Has both `device` and the host map managed pages wherever they are, rather than fetch them.
    fn map_remotely(&self, device: u32, bytes: Range<usize>) -> Result<()>;

    /// The name of the vendor's library for storage, which this loads.
    fn storage_library(&self) -> Result<&'static str>;

    /// Moves a range of a file with that library. If this fails, any of the bytes may have moved.
    ///
    /// # Safety
    /// The device memory may be read or written.
    unsafe fn copy_file(&self, device: u32, copy: FileCopy<'_>) -> Result<()>;
}
