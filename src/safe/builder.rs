//! The making of windows.
//!
//! Before any memory is exposed, all ranks prove that they are making the same kind of window.
//! Each rank's reasoning about what its peers can do rests on that.

#![allow(unsafe_code)]

use std::any::Any;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr;

use bytemuck::Pod;

use super::exposure::Exposure;
use super::job::is_job_failure;
use super::{Comm, Mode, Shareable, Window};
use crate::comm;
use crate::error::{Result, error};
use crate::progress::AbortOnPanic;
use crate::window::{self, Flavor, Hints};

/// The alignment of all memory that Farside allocates.
const ALIGNMENT: usize = 64;

/// Chooses a window's options, and then its memory. From [`Window::builder`].
///
/// The methods that make the window are collective. All ranks give the same mode and size of
/// element, and choose the same one of [`allocate`](Self::allocate), [`shared`](Self::shared),
/// [`dynamic`](Self::dynamic) and the `over_` methods; otherwise all get an error. Their lengths
/// may differ, and may be zero.
///
/// ```
/// use farside::{Passive, Window};
///
/// farside::run(|world| {
///     let window = Window::<u32, Passive>::builder(world).notify_counters(2).over_vec(vec![1, 2])?;
///     window.lock_all(|epoch| epoch.put_now(&[7], (world.rank(), 1)))?;
///     assert_eq!(window.into_vec()?, [1, 7]);
///     Ok(())
/// });
/// ```
#[derive(Debug)]
#[must_use = "a builder makes no window until it is told which memory to use"]
pub struct WindowBuilder<'c, T, M> {
    comm: &'c Comm,
    hints: Hints,
    window: PhantomData<fn() -> (T, M)>,
}

impl<'c, T: Pod, M: Mode> WindowBuilder<'c, T, M> {
    pub(super) fn new(comm: &'c Comm) -> Self {
        Self { comm, hints: Hints::new(), window: PhantomData }
    }

    /// Gives each rank this many counters for notified access, in place of 16. All ranks give the
    /// same number.
    pub fn notify_counters(self, count: u32) -> Self {
        self.with(NOTIFY_COUNTERS, count.to_string())
    }

    /// Lets the ranks' parts of a [`shared`](Self::shared) window lie apart.
    pub fn noncontiguous(self) -> Self {
        self.with("alloc_shared_noncontig", "true".into())
    }

    /// Sets any of MPI's info keys for windows. An unknown key is ignored.
    ///
    /// # Safety
    /// Some keys, such as `no_locks` and `same_size`, are promises. All ranks must keep them.
    pub unsafe fn hint(self, key: &str, value: &str) -> Self {
        self.with(key, value.into())
    }

    /// A window of `len` elements of all zero bytes, which Farside allocates. This is the fastest kind.
    pub fn allocate(self, len: usize) -> Result<Window<T, M>> {
        self.build(Flavor::Allocate, |comm, unit, hints| {
            window::Window::allocate(comm, len.saturating_mul(unit), unit, hints)
        })
    }

    /// As [`allocate`](Self::allocate), for ranks on one host that also want to reach each other's
    /// parts through [pointers](Window::shared_part). Each part starts where the one before ends.
    pub fn shared(self, len: usize) -> Result<Window<T, M>> {
        self.build(Flavor::Shared, |comm, unit, hints| {
            window::Window::allocate_shared(comm, len.saturating_mul(unit), unit, hints)
        })
    }

    /// A window with no memory until some is [attached](Window::attach).
    pub fn dynamic(self) -> Result<Window<T, M>> {
        self.build(Flavor::Dynamic, |comm, _, hints| window::Window::create_dynamic(comm, hints))
    }

    /// A window over a `Vec` or a boxed slice, which [`Window::into_vec`] gives back.
    pub fn over_vec(self, elements: impl Into<Vec<T>>) -> Result<Window<T, M>>
    where
        T: Send,
    {
        let mut owner = elements.into();
        let elements = ptr::slice_from_raw_parts_mut(owner.as_mut_ptr(), owner.len());
        // SAFETY: a `Vec`'s elements stay where they are when it moves.
        unsafe { self.over_owned(elements, Box::new(owner)) }
    }

    /// A window over memory that the ranks of this host can map.
    pub fn over_shareable(self, elements: Shareable<T>) -> Result<Window<T, M>>
    where
        T: Send,
    {
        // SAFETY: a `Shareable`'s elements stay where they are when it moves.
        unsafe { self.over_owned(elements.elements, Box::new(elements)) }
    }

    /// A window over memory that it does not own.
    ///
    /// # Safety
    /// `elements` must be aligned, initialised and valid for reads and writes, and must not be used
    /// except through the window. That holds until [`Window::free`] or [`Window::into_vec`] has
    /// succeeded, or else for the rest of the job: dropping the window does not wait for the peers.
    pub unsafe fn over_raw(self, elements: *mut [T]) -> Result<Window<T, M>> {
        self.build(Flavor::Create, |comm, unit, hints| {
            // SAFETY: the caller keeps the memory for as long as the window exposes it.
            unsafe {
                window::Window::create(comm, elements.cast(), elements.len() * unit, unit, hints)
            }
        })
    }

    /// # Safety
    /// `elements` are valid, and used by nothing else, for as long as `owner` is left alone.
    unsafe fn over_owned(
        self,
        elements: *mut [T],
        owner: Box<dyn Any + Send>,
    ) -> Result<Window<T, M>> {
        let owner = ManuallyDrop::new(owner);
        // SAFETY: the window keeps `owner` until no peer can reach the elements.
        let window = unsafe { self.over_raw(elements) };
        // After a failure of the job, some peer may have got its window.
        if !window.as_ref().is_err_and(is_job_failure) {
            let owner = ManuallyDrop::into_inner(owner);
            if let Ok(window) = &window {
                window.exposure.owners().insert(elements.addr(), owner);
            }
        }
        window
    }

    pub(super) fn with(mut self, key: &str, value: String) -> Self {
        self.hints.insert(key.into(), value);
        self
    }

    fn build(
        self,
        flavor: Flavor,
        make: impl FnOnce(&comm::Comm, usize, &Hints) -> Result<window::Window>,
    ) -> Result<Window<T, M>> {
        let unit = element_size::<T>();
        let kind =
            (flavor as u8, M::NAME, unit, self.hints.get(NOTIFY_COUNTERS), self.comm.group());
        let signature = BuildHasherDefault::<DefaultHasher>::default().hash_one(kind);
        let _call = self.comm.raw.time("make window");
        let agreed = self
            .comm
            .collectively("make window", |comm| comm.dup_if_agreed("making a window", signature))?;
        let comm = agreed.ok_or_else(|| {
            error!(
                Argument,
                "this rank asks for a window of flavour {flavor:?} and mode {} with {unit}-byte \
                 elements; another differs in one of these, or in its notify counters",
                M::NAME
            )
        })?;
        let window = comm.runtime().abort_on_panic(|| make(&comm, unit, &self.hints))?;
        Ok(Window::new(Exposure::new(window, comm, &self.comm.exposures)))
    }
}

const NOTIFY_COUNTERS: &str = "farside_notify_counters";

/// The size of `T`. A type that no window can hold does not compile.
pub(super) const fn element_size<T>() -> usize {
    const {
        assert!(size_of::<T>() > 0, "a window's elements cannot be empty");
        assert!(
            align_of::<T>() <= ALIGNMENT,
            "a window's elements are aligned to 64 bytes at most"
        );
    }
    size_of::<T>()
}
