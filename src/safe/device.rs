//! Buffers and windows in a GPU's memory. No slice of it ever exists.

#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ptr;

use bytemuck::Pod;
use farside_fabric::device::Kind;

use super::builder::element_size;
use super::window::elements_at;
use super::{Mode, Window, WindowBuilder};
use crate::error::{Result, ensure};
use crate::memory::{Allocation, DriverRequest, Residence};

/// A kind of memory that a GPU's driver allocates, on the calling thread's current device.
///
/// It needs the feature `cuda` or `hip`, and the driver. Without them, asking for it is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuMemory {
    /// The device's own.
    Device,
    /// Pages that the driver moves. On most devices they may be more than the device holds.
    Managed,
}

impl GpuMemory {
    fn kind(self) -> Kind {
        match self {
            Self::Device => Kind::Device,
            Self::Managed => Kind::Managed,
        }
    }
}

/// Elements in a GPU's memory. A reference to it is the local side of any operation.
///
/// ```no_run
/// use farside::{Active, GpuBuffer, GpuMemory, Window};
///
/// farside::run(|world| {
///     let mine = GpuBuffer::from_slice(GpuMemory::Device, &[world.rank(); 4])?;
///     let mut window = Window::<u32, Active>::builder(world).on_gpu(GpuMemory::Device, 4)?;
///     window.fence(|epoch| epoch.put(&mine, (world.rank(), 0)))?;
///     assert_eq!(window.into_vec()?, [world.rank(); 4]);
///     Ok(())
/// });
/// ```
pub struct GpuBuffer<T> {
    memory: Allocation,
    len: usize,
    elements: PhantomData<T>,
}

impl<T: Pod> GpuBuffer<T> {
    /// `len` elements of all zero bytes.
    pub fn zeroed(memory: GpuMemory, len: usize) -> Result<Self> {
        let memory = DriverRequest::new(memory.kind())
            .allocate(len.saturating_mul(element_size::<T>()), align_of::<T>())?;
        Ok(Self { memory, len, elements: PhantomData })
    }

    /// A copy of `elements`.
    pub fn from_slice(memory: GpuMemory, elements: &[T]) -> Result<Self> {
        let mut buffer = Self::zeroed(memory, elements.len())?;
        buffer.copy_from_slice(elements).map(|()| buffer)
    }

    /// Replaces the elements with as many others.
    pub fn copy_from_slice(&mut self, elements: &[T]) -> Result<()> {
        let (len, given) = (self.len, elements.len());
        ensure!(given == len, Count, "a buffer of {len} elements cannot be filled with {given}");
        ensure_known(self.memory.base())?;
        let bytes: &[u8] = bytemuck::cast_slice(elements);
        // SAFETY: both have these bytes, and the buffer is borrowed exclusively.
        unsafe { Residence::Any.copy_bytes(self.memory.base(), bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// A copy of the elements on the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        ensure_known(self.memory.base())?;
        // SAFETY: the buffer owns them.
        Ok(unsafe { read(self.as_ptr()) })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the elements are, for a kernel that reads them.
    pub fn as_ptr(&self) -> *const [T] {
        ptr::slice_from_raw_parts(self.memory.base().cast(), self.len)
    }

    /// The same, for a kernel that writes them. It must have finished before Farside next uses them.
    pub fn as_mut_ptr(&mut self) -> *mut [T] {
        self.as_ptr().cast_mut()
    }
}

/// Fails if the driver no longer knows its memory at `base`, which would pass for the host's.
pub(super) fn ensure_known(base: *mut u8) -> Result<()> {
    let known = farside_fabric::device::locate(base.addr()).is_some();
    ensure!(
        known,
        Other,
        "the GPU's driver has failed, and no longer knows its memory at {base:p}"
    );
    Ok(())
}

impl<T> fmt::Debug for GpuBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GpuBuffer({} elements on {})", self.len, self.memory.device())
    }
}

/// A copy of `elements`, which may be in any kind of memory. No slice is made of them.
///
/// # Safety
/// They are valid.
pub(super) unsafe fn read<T: Pod>(elements: *const [T]) -> Vec<T> {
    let mut copy = bytemuck::zeroed_vec::<T>(elements.len());
    let len = size_of_val(copy.as_slice());
    // SAFETY: both have these bytes, and any bytes are a valid `T`.
    unsafe { Residence::Any.copy_bytes(copy.as_mut_ptr().cast(), elements.cast(), len) };
    copy
}

impl<T: Pod, M: Mode> WindowBuilder<'_, T, M> {
    /// As [`allocate`](Self::allocate), in a GPU's memory. Other ranks may call `allocate` itself.
    ///
    /// The window gives no slice. Its elements are reached by operations, and by kernels through
    /// [`Window::gpu_part`]. Managed pages stay where they are until they are
    /// [declared](Window::will_need), unless the window [migrates](Self::migrate).
    pub fn on_gpu(self, memory: GpuMemory, len: usize) -> Result<Window<T, M>> {
        self.with("farside_memory", memory.kind().name().into()).allocate(len)
    }
}

impl<T: Pod, M: Mode> Window<T, M> {
    /// Where this rank's part lies in a [GPU's memory](WindowBuilder::on_gpu), for a kernel.
    ///
    /// The pointer is valid until the window is dropped. A kernel keeps the rules of loads and
    /// stores: it has finished before the call that lets peers at its elements.
    pub fn gpu_part(&self) -> Result<*mut [T]> {
        let window = self.raw();
        ensure!(
            window.is_on_device() || self.is_empty(),
            RmaFlavor,
            "this rank's part of the window is not in a GPU's memory"
        );
        Ok(elements_at(window.base(), window.size()))
    }
}
