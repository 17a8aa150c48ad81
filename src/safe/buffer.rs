//! The local side of an operation.
//!
//! The traits are sealed, so a buffer can come to say what kind of memory it is in. A buffer gives
//! the untyped layer only bytes that lie within the memory that it borrows.

#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ptr;

use bytemuck::Pod;
use farside_datatype::{Buffer, Layout, Member, Record};

use super::GpuBuffer;
use crate::error::{Result, error};
use sealed::{Array, Describe, DescribeElements};

/// Memory with elements of type `T` that an operation may read for as long as `'a`.
///
/// That is a reference to a slice, an array, a `Vec`, a [`GpuBuffer`] or a single [`Record`]; a
/// [`Local`] part of a window; or a [`View`] or a [`Cast`] of one of those. The trait is sealed.
pub trait Source<'a, T>: Describe<T> {}

/// Memory with elements of type `T` that an operation may write for as long as `'a`.
///
/// That is any [`Source`] but a shared reference. The trait is sealed.
pub trait Sink<'a, T>: Source<'a, T> + sealed::Writable {}

/// A buffer whose primitive type is known, so that it can take part in a reduction.
///
/// That is a buffer of [`Record`]s or of arrays of them, or any [`View`], whose layout then gives the
/// type: a pair, say. An [`Op`](crate::Op) refuses records with numbers of several types. The trait is sealed.
pub trait Typed<T>: DescribeElements<T> {}

pub(super) mod sealed {
    use super::{Buffer, Result};

    /// Keeps other crates from making a sink of a shared reference to their own element type.
    pub trait Writable {}

    impl<T: ?Sized> Writable for &mut T {}
    impl<T> Writable for super::Local<'_, T> {}
    impl<B: Writable> Writable for super::View<'_, B> {}
    impl<B: Writable, U> Writable for super::Cast<B, U> {}

    /// Consecutive elements.
    pub trait Array<T> {
        #[doc(hidden)]
        fn as_raw(&mut self) -> *mut [T];
    }

    pub trait Describe<T> {
        /// The bytes to move.
        #[doc(hidden)]
        fn describe(&mut self) -> Result<Buffer<'_>>;
    }

    pub trait DescribeElements<T> {
        /// The same bytes as `describe`, with their primitive type.
        #[doc(hidden)]
        fn describe_elements(&mut self) -> Result<Buffer<'_>>;
    }
}

/// Implements the traits for types that hold consecutive elements for as long as `'b`.
macro_rules! arrays {
    ($([$bound:ident $($extra:tt)*] $type:ty, |$this:ident| $raw:expr;)*) => {$(
        impl<'b, T: $bound $($extra)*> Array<T> for $type {
            #[inline]
            fn as_raw(&mut self) -> *mut [T] {
                let $this = self;
                $raw
            }
        }

        impl<'b, T: $bound $($extra)*> Describe<T> for $type {
            #[inline]
            fn describe(&mut self) -> Result<Buffer<'_>> {
                let raw: *mut [T] = self.as_raw();
                Ok(Buffer::bytes(raw.cast(), raw.len() * size_of::<T>()))
            }
        }

        impl<'b, T: $bound + Member $($extra)*> DescribeElements<T> for $type {
            #[inline]
            fn describe_elements(&mut self) -> Result<Buffer<'_>> {
                numbers::<T>(self.as_raw())
            }
        }

        impl<'b, T: $bound + Member $($extra)*> Typed<T> for $type {}
        impl<'a, 'b: 'a, T: $bound $($extra)*> Source<'a, T> for $type {}
    )*};
}

arrays! {
    [Pod] &'b [T], |slice| ptr::from_ref(*slice).cast_mut();
    [Pod, const N: usize] &'b [T; N], |array| ptr::from_ref(array.as_slice()).cast_mut();
    [Pod] &'b Vec<T>, |vec| ptr::from_ref(vec.as_slice()).cast_mut();
    [Pod] &'b mut [T], |slice| ptr::from_mut(*slice);
    [Pod, const N: usize] &'b mut [T; N], |array| ptr::from_mut(array.as_mut_slice());
    [Pod] &'b mut Vec<T>, |vec| ptr::from_mut(vec.as_mut_slice());
    [Pod] &'b GpuBuffer<T>, |buffer| buffer.as_ptr().cast_mut();
    [Pod] &'b mut GpuBuffer<T>, |buffer| buffer.as_mut_ptr();
    [Record] &'b T, |one| ptr::slice_from_raw_parts_mut(ptr::from_ref(*one).cast_mut(), 1);
    [Record] &'b mut T, |one| ptr::slice_from_raw_parts_mut(ptr::from_mut(*one), 1);
    [Pod] Local<'b, T>, |local| local.elements;
}

impl<'a, 'b: 'a, T: Pod> Sink<'a, T> for &'b mut [T] {}
impl<'a, 'b: 'a, T: Pod, const N: usize> Sink<'a, T> for &'b mut [T; N] {}
impl<'a, 'b: 'a, T: Pod> Sink<'a, T> for &'b mut Vec<T> {}
impl<'a, 'b: 'a, T: Pod> Sink<'a, T> for &'b mut GpuBuffer<T> {}
impl<'a, 'b: 'a, T: Record> Sink<'a, T> for &'b mut T {}
impl<'a, 'b: 'a, T: Pod> Sink<'a, T> for Local<'b, T> {}

/// The numbers that `elements` consist of. Whatever `T` claims, they lie within them.
#[inline]
fn numbers<T: Member>(elements: *mut [T]) -> Result<Buffer<'static>> {
    let primitive = T::ELEMENTS.ok_or_else(|| {
        let name = std::any::type_name::<T>();
        error!(
            Type,
            "{name} has numbers of several types; reduce it with a closure, or take a view of some of its fields"
        )
    })?;
    let count = elements.len() * (size_of::<T>() / primitive.extent());
    Ok(Buffer::new(elements.cast(), count, Layout::of(primitive)))
}

/// Elements of this rank's own part of a window, as the local side of an operation. From
/// [`Epoch::local`](crate::Epoch::local).
///
/// Peers may be writing to them, so this is no slice: only operations read or write through it.
#[derive(Clone, Copy)]
pub struct Local<'a, T> {
    elements: *mut [T],
    window: PhantomData<&'a ()>,
}

// SAFETY: the memory is a window's, which any thread's operations may use at any time.
unsafe impl<T: Pod> Send for Local<'_, T> {}

// SAFETY: as for `Send`.
unsafe impl<T: Pod> Sync for Local<'_, T> {}

impl<T> Local<'_, T> {
    /// `elements` lie in a window, which the result's lifetime borrows.
    pub(super) fn new(elements: *mut [T]) -> Self {
        Self { elements, window: PhantomData }
    }
}

impl<T> fmt::Debug for Local<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Local").field(&self.elements).finish()
    }
}

/// The bytes of a buffer that some copies of a [`Layout`] select.
///
/// The layout's offsets count from the buffer's first element. An operation refuses a view that
/// reaches outside its buffer, and needs the layout only until it has started.
///
/// ```
/// use farside::{Active, Datatype, Primitive, View, Window};
///
/// farside::run(|world| {
///     let matrix = [1, 2, 3, 4, 5, 6];
///     let column = Datatype::vector(2, 1, 3, &Datatype::of(Primitive::I32))?.commit();
///
///     let mut window = Window::<i32, Active>::allocate(world, 2)?;
///     window.fence(|epoch| epoch.put(View::new(&matrix[1..], 1, &column), (world.rank(), 0)))?;
///     assert_eq!(window.local()?, [2, 5]);
///     Ok(())
/// });
/// ```
#[derive(Clone, Copy, Debug)]
pub struct View<'l, B> {
    buffer: B,
    count: usize,
    layout: &'l Layout,
}

impl<'l, B> View<'l, B> {
    /// `count` copies of `layout` in `buffer`.
    #[inline]
    pub fn new(buffer: B, count: usize, layout: &'l Layout) -> Self {
        Self { buffer, count, layout }
    }

    /// The whole buffer again.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

impl<T: Pod, B: Array<T>> Describe<T> for View<'_, B> {
    #[inline]
    fn describe(&mut self) -> Result<Buffer<'_>> {
        let raw = self.buffer.as_raw();
        within(Buffer::new(raw.cast(), self.count, self.layout), raw.len() * size_of::<T>())
    }
}

impl<T: Pod, B: Array<T>> DescribeElements<T> for View<'_, B> {
    #[inline]
    fn describe_elements(&mut self) -> Result<Buffer<'_>> {
        self.describe()
    }
}

impl<T: Pod, B: Array<T>> Typed<T> for View<'_, B> {}
impl<'a, T: Pod, B: Array<T> + Source<'a, T>> Source<'a, T> for View<'_, B> {}
impl<'a, T: Pod, B: Array<T> + Sink<'a, T>> Sink<'a, T> for View<'_, B> {}

/// A buffer of elements `U`, where one of any other type is wanted. From [`cast`].
#[derive(Clone, Copy, Debug)]
pub struct Cast<B, U>(B, PhantomData<fn() -> U>);

/// Lets the same bytes serve a window of another type of element. So one [field](crate::fields) of many structs
/// moves to or from an array of numbers.
#[inline]
pub fn cast<'a, U, B: Source<'a, U>>(buffer: B) -> Cast<B, U> {
    Cast(buffer, PhantomData)
}

// Without `T: Pod`, another crate could make this a source for its own `T`, with any lifetime.
impl<T: Pod, U, B: Describe<U>> Describe<T> for Cast<B, U> {
    #[inline]
    fn describe(&mut self) -> Result<Buffer<'_>> {
        self.0.describe()
    }
}

impl<T: Pod, U, B: DescribeElements<U>> DescribeElements<T> for Cast<B, U> {
    #[inline]
    fn describe_elements(&mut self) -> Result<Buffer<'_>> {
        self.0.describe_elements()
    }
}

impl<T: Pod, U, B: Typed<U>> Typed<T> for Cast<B, U> {}
impl<'a, T: Pod, U, B: Source<'a, U>> Source<'a, T> for Cast<B, U> {}
impl<'a, T: Pod, U, B: Sink<'a, U>> Sink<'a, T> for Cast<B, U> {}

/// `buffer`, if it touches only the `len` bytes from its base.
fn within(buffer: Buffer, len: usize) -> Result<Buffer> {
    let count = buffer.count;
    match buffer.layout.span(count) {
        Some(span) if span.start >= 0 && span.end as usize <= len => Ok(buffer),
        Some(span) => {
            Err(error!(Buffer, "a view covers bytes {span:?}, but its buffer has {len} bytes"))
        }
        None => Err(error!(Count, "a view of {count} copies of its layout is larger than memory")),
    }
}
