//! Memory that the other ranks of a host can map.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr;

use bytemuck::Pod;

use super::Comm;
use super::builder::element_size;
use crate::error::Result;
use crate::progress::Runtime;

/// A boxed slice in memory that the other ranks of this host can map, as from `MPI_Alloc_mem`.
///
/// Fill it like any slice, and then give it to [`WindowBuilder::over_shareable`]. Ranks on one host
/// reach such a window by plain loads and stores, and one over a `Vec` only through the kernel.
///
/// [`WindowBuilder::over_shareable`]: crate::WindowBuilder::over_shareable
pub struct Shareable<T> {
    runtime: Runtime,
    pub(super) elements: *mut [T],
}

// SAFETY: it owns its elements, as a `Box<[T]>` does.
unsafe impl<T: Send> Send for Shareable<T> {}

// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for Shareable<T> {}

impl<T: Pod> Shareable<T> {
    /// `len` elements of all zero bytes. This is not collective, and any communicator will do.
    pub fn zeroed(comm: &Comm, len: usize) -> Result<Self> {
        let runtime = comm.runtime().clone();
        let base = runtime.alloc_mem(len.max(1).saturating_mul(element_size::<T>()))?.cast::<T>();
        Ok(Self { runtime, elements: ptr::slice_from_raw_parts_mut(base, len) })
    }
}

impl<T> Deref for Shareable<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the elements are initialised, and no window exposes them until it owns `self`.
        unsafe { &*self.elements }
    }
}

impl<T> DerefMut for Shareable<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { &mut *self.elements }
    }
}

impl<T> Drop for Shareable<T> {
    fn drop(&mut self) {
        // SAFETY: this owns the memory.
        if let Err(error) = unsafe { self.runtime.free_mem(self.elements.cast()) } {
            tracing::warn!("shareable memory was not freed: {error}");
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for Shareable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}
