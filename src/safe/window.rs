//! Typed windows: what they offer in either mode. `sync` has their epochs.

#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use bytemuck::Pod;

use super::exposure::{Exposure, Owners};
use super::guarded::Guarded;
use super::{Comm, Mode, WindowBuilder, device};
use crate::error::{Result, ensure, error};
use crate::window::{self, Flavor};
use crate::{Group, Stats};

/// An array of `T` on each rank of a communicator, which all of them can read, write and update.
///
/// Operations are methods of an [`Epoch`](crate::Epoch). The mode `M` says how epochs are opened:
/// by all who take part, if it is [`Active`](crate::Active), or by the origin alone, if it is
/// [`Passive`](crate::Passive).
///
/// Dropping a window does not wait. Its memory stays open to the peers until they have all dropped
/// theirs, and is released by a collective call after that. [`free`](Self::free) waits, and
/// releases it at once.
pub struct Window<T, M> {
    pub(super) exposure: Arc<Exposure>,
    /// Set while this rank may be out of step with its peers, and for good if it stays so.
    pub(super) out_of_step: bool,
    closed: bool,
    types: PhantomData<(T, M)>,
}

impl<T: Pod, M: Mode> Window<T, M> {
    /// A window with `len` elements of all zero bytes on this rank. Collective.
    pub fn allocate(comm: &Comm, len: usize) -> Result<Self> {
        Self::builder(comm).allocate(len)
    }

    /// Starts to describe a window with options, or with other memory.
    pub fn builder(comm: &Comm) -> WindowBuilder<'_, T, M> {
        WindowBuilder::new(comm)
    }

    pub(super) fn new(exposure: Arc<Exposure>) -> Self {
        Self { exposure, out_of_step: false, closed: false, types: PhantomData }
    }

    /// The number of elements on this rank. Attached memory does not count.
    pub fn len(&self) -> usize {
        self.raw().size() / size_of::<T>()
    }

    /// Whether this rank has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The ranks of the communicator that the window was made on.
    pub fn group(&self) -> &Group {
        self.raw().group()
    }

    /// Names it on this rank, for errors and for the reports of `farside run`.
    pub fn set_name(&self, name: &str) {
        self.raw().set_name(name);
    }

    /// This rank's counters for this window.
    pub fn stats(&self) -> Stats {
        self.raw().call(|raw| raw.stats())
    }

    /// Where `rank`'s part of a [shared](WindowBuilder::shared) window lies in this process.
    ///
    /// The pointer is valid until the window is dropped. Other processes use the same memory, so
    /// whoever follows it must rule out races, with epochs or with atomics.
    pub fn shared_part(&self, rank: u32) -> Result<*mut [T]> {
        let flavor = self.raw().flavor();
        ensure!(
            matches!(flavor, Flavor::Shared),
            RmaFlavor,
            "only a shared window gives pointers to its parts, and this one's flavour is {flavor:?}"
        );
        let (base, size, _) = self.raw().attempt(|raw| raw.shared_query(Some(rank)))?;
        Ok(elements_at(base, size))
    }

    /// Adds `elements` to this rank's part of a [dynamic](WindowBuilder::dynamic) window, and
    /// returns their address. A peer that has been told it finds element `i` at the
    /// [`Target`](crate::Target) index `address + i * size_of::<T>()`.
    pub fn attach(&self, elements: impl Into<Vec<T>>) -> Result<usize>
    where
        T: Send,
    {
        let mut owner = elements.into();
        ensure!(!owner.is_empty(), RmaAttach, "an empty vector has no address to attach");
        let (base, size) = (owner.as_mut_ptr().cast::<u8>(), owner.len() * size_of::<T>());
        // SAFETY: the window keeps `owner` until it is detached, or every rank has let go.
        self.raw().timed("attach", |raw| unsafe { raw.attach(base, size) })?;
        let address = base.expose_provenance();
        self.exposure.owners().insert(address, Box::new(owner));
        Ok(address)
    }

    /// Takes back the elements that were [attached](Self::attach) at `address`. Any later operation
    /// on them is an error at its origin. A passive window first takes its own exclusive lock.
    pub fn detach(&mut self, address: usize) -> Result<Vec<T>> {
        self.without_peers(|window| {
            window
                .raw()
                .timed("detach", |raw| raw.detach(ptr::with_exposed_provenance_mut(address)))?;
            take_vec(&mut window.exposure.owners(), address)
                .ok_or_else(|| error!(Base, "no vector is attached at {address:#x}"))
        })?
    }

    /// Waits until every rank has freed or dropped the window, and releases its memory.
    pub fn free(self) -> Result<()> {
        self.close(|_| ())
    }

    /// As [`free`](Self::free), and returns this rank's elements as the peers left them. They are
    /// copied unless the window was made [over a `Vec`](WindowBuilder::over_vec).
    pub fn into_vec(self) -> Result<Vec<T>> {
        let (elements, on_device) = (self.elements(), self.raw().is_on_device());
        self.close(|owners| {
            if on_device {
                device::ensure_known(elements.cast())?;
            }
            // SAFETY: the window's memory is still there, and no rank uses it any more.
            Ok(take_vec(owners, elements.addr())
                .unwrap_or_else(|| unsafe { device::read(elements) }))
        })?
    }

    fn close<R>(mut self, last_look: impl FnOnce(&mut Owners) -> R) -> Result<R> {
        self.ensure_in_step()?;
        self.closed = true;
        // SAFETY: an epoch would borrow the window, and this consumes it.
        unsafe { self.exposure.close(last_look) }
    }

    #[inline]
    pub(super) fn raw(&self) -> &Guarded<window::Window> {
        &self.exposure.window
    }

    pub(super) fn elements(&self) -> *mut [T] {
        elements_at(self.raw().base(), self.raw().size())
    }

    /// This rank's elements, unless peers can reach them outside epochs.
    pub(super) fn private_elements(&self) -> Result<*mut [T]> {
        ensure!(
            !matches!(self.raw().flavor(), Flavor::Shared),
            RmaFlavor,
            "a shared window gives no slice, since peers may store to it at any time; \
             use an operation or `shared_part`"
        );
        ensure!(
            !self.raw().is_file(),
            RmaFlavor,
            "a file window gives no slice, since any process may write to the file; \
             use an operation or `file_part`"
        );
        ensure!(
            !self.raw().is_on_device(),
            RmaFlavor,
            "a window in a GPU's memory gives no slice; use an operation or `gpu_part`"
        );
        Ok(self.elements())
    }

    pub(super) fn ensure_in_step(&self) -> Result<()> {
        ensure!(
            !self.out_of_step,
            RmaSync,
            "the window is unusable, because an epoch failed to close"
        );
        Ok(())
    }
}

impl<T, M> Drop for Window<T, M> {
    fn drop(&mut self) {
        if !self.closed && !self.out_of_step {
            // SAFETY: an epoch would borrow the window, and none was left open.
            unsafe { self.exposure.close_later() };
        }
    }
}

impl<T: Pod, M: Mode> fmt::Debug for Window<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window")
            .field("mode", &M::NAME)
            .field("flavor", &self.raw().flavor())
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}

/// The elements in `size` bytes from `base`. An empty part may have any base, even null.
pub(super) fn elements_at<T>(base: *mut u8, size: usize) -> *mut [T] {
    let base = if size == 0 { ptr::dangling_mut() } else { base.cast() };
    ptr::slice_from_raw_parts_mut(base, size / size_of::<T>())
}

fn take_vec<T: Pod>(owners: &mut Owners, address: usize) -> Option<Vec<T>> {
    owners.get_mut(&address)?.downcast_mut::<Vec<T>>().map(std::mem::take).inspect(|_| {
        owners.remove(&address);
    })
}
