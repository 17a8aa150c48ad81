//! Where a window's memory lives and how it is reached: files, declared access and page migration.
//!
//! Any process may write to a file, so a file window gives no slice. Declarations change no byte,
//! and a stale page is a wrong answer like any other race, so none of this needs `unsafe`.

use std::path::Path;

use bytemuck::Pod;

use super::{Epoch, Mode, Target, Window, WindowBuilder};
use crate::FileTransfer;
use crate::error::{Result, ensure};
use crate::storage::Need;

impl<T: Pod, M: Mode> WindowBuilder<'_, T, M> {
    /// As [`allocate`](Self::allocate), with this rank's elements at the start of the file at
    /// `path`, which may be larger than memory. Each rank names a file of its own, in UTF-8, or
    /// calls `allocate` instead.
    ///
    /// The file is the raw elements, with no header. A missing one is created, a short one is grown
    /// with zeros, and what is there is kept. A full disk is an error here, and leaves the file as
    /// it was. [`Window::persist`] and [`Window::free`] make the elements durable.
    ///
    /// ```
    /// use farside::{Passive, Window};
    ///
    /// farside::run(|world| {
    ///     let folder = tempfile::tempdir()?;
    ///     let path = folder.path().join("part");
    ///     std::fs::write(&path, b"far")?;
    ///     let window = Window::<u8, Passive>::builder(world).file(&path, 7)?;
    ///     window.lock_all(|epoch| epoch.put(b"side", (world.rank(), 3)))?;
    ///     window.free()?;
    ///     assert_eq!(std::fs::read(&path)?, b"farside");
    ///     Ok(())
    /// });
    /// ```
    pub fn file(self, path: impl AsRef<Path>, len: usize) -> Result<Window<T, M>> {
        // An empty path is refused, and on all ranks together.
        self.with("farside_file", path.as_ref().to_str().unwrap_or_default().into()).allocate(len)
    }

    /// Has this rank's small gets from other hosts bring whole pages, and serves later gets from
    /// them. It keeps at most `cache_size` bytes, 4096 or more, until the epoch ends or
    /// [`Epoch::sync`] is called. A dynamic window ignores this.
    ///
    /// The program promises that, over that time, no other rank writes the elements that this one
    /// gets. If one does, a get may return old values. This rank always sees its own writes.
    pub fn migrate(self, cache_size: usize) -> Self {
        self.with("farside_access", "migrate".into())
            .with("farside_cache_size", cache_size.to_string())
    }
}

impl<T: Pod, M: Mode> Window<T, M> {
    /// Returns once this rank's elements are durable in their [file](WindowBuilder::file), with
    /// every operation that is complete here. Without a file it does nothing.
    pub fn persist(&self) -> Result<()> {
        self.raw().timed("persist", |raw| raw.persist())
    }

    /// Where this rank's elements lie, if they are in a [file](WindowBuilder::file).
    ///
    /// The pointer is valid until the window is dropped. Whoever follows it must rule out races
    /// with peers, and with anything else that writes to the file.
    pub fn file_part(&self) -> Result<*mut [T]> {
        ensure!(self.raw().is_file(), RmaFlavor, "this rank's part of the window is not a file");
        Ok(self.elements())
    }

    /// Declares that `len` elements from `target` will be used soon, or, if it has a
    /// [layout](Target::layout), `len` times what that selects. If they are in a file, the rank that
    /// has it starts to read them in. Declaring nothing is always correct.
    pub fn will_need<'l>(&self, target: impl Into<Target<'l>>, len: usize) -> Result<()> {
        let region = target.into().region::<T>(len);
        self.raw().timed("will_need", |raw| raw.declare_to_pager(region, Need::Soon)).map(drop)
    }

    /// Declares that a region, given as for [`will_need`](Self::will_need), will not be used for a
    /// while. If it is in a file, its whole pages are written back and leave memory. No value changes.
    pub fn done_with<'l>(&self, target: impl Into<Target<'l>>, len: usize) -> Result<()> {
        let region = target.into().region::<T>(len);
        self.raw().timed("done_with", |raw| raw.declare_to_pager(region, Need::Done)).map(drop)
    }
}

impl<T: Pod, M: Mode> Epoch<'_, T, M> {
    /// As [`Window::will_need`]. A [migrating](WindowBuilder::migrate) window also starts to fetch
    /// the region's pages from another host, as many as its cache holds.
    pub fn will_need<'l>(&self, target: impl Into<Target<'l>>, len: usize) -> Result<()> {
        let region = self.admit(target)?.region::<T>(len);
        self.window.timed("will_need", |raw| raw.declare(region, Need::Soon))
    }

    /// As [`Window::done_with`]. A migrating window also drops the region's pages from its cache.
    pub fn done_with<'l>(&self, target: impl Into<Target<'l>>, len: usize) -> Result<()> {
        let region = self.admit(target)?.region::<T>(len);
        self.window.timed("done_with", |raw| raw.declare(region, Need::Done))
    }

    /// Reads the file at `path`, from byte `offset`, into a region that is given as for
    /// [`Window::will_need`]. It stops at the end of the file. The file is read when this returns,
    /// and the bytes complete at the target as those of a put do. If reading fails on the way, a
    /// part of the region may have been written.
    ///
    /// ```
    /// use farside::{Active, Window};
    ///
    /// farside::run(|world| {
    ///     let file = tempfile::NamedTempFile::new()?;
    ///     std::fs::write(&file, b"farside")?;
    ///     let mut window = Window::<u8, Active>::allocate(world, 6)?;
    ///     let read = window.fence(|epoch| epoch.read_file(&file, 3, (world.rank(), 0), 6))?;
    ///     println!("{} bytes, {}", read.bytes, read.route);
    ///     assert_eq!(window.local()?, b"side\0\0");
    ///     Ok(())
    /// });
    /// ```
    pub fn read_file<'l>(
        &self,
        path: impl AsRef<Path>,
        offset: u64,
        target: impl Into<Target<'l>>,
        len: usize,
    ) -> Result<FileTransfer> {
        let (path, region) = (path.as_ref(), self.admit(target)?.region::<T>(len));
        self.window.attempt(|raw| raw.read_file(path, offset, region))
    }

    /// Gets a region, and writes it to the file at `path` from byte `offset`. It is durable when
    /// this returns. A missing file is created, and the rest of an existing one is kept.
    pub fn write_file<'l>(
        &self,
        path: impl AsRef<Path>,
        offset: u64,
        target: impl Into<Target<'l>>,
        len: usize,
    ) -> Result<FileTransfer> {
        let (path, region) = (path.as_ref(), self.admit(target)?.region::<T>(len));
        self.window.attempt(|raw| raw.write_file(path, offset, region))
    }
}
