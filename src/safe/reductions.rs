//! The collectives that combine data, with one of MPI's operations or with a closure. All work in place.

#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;
use farside_datatype::{Buffer, Datatype, Op, Primitive};

use super::buffer::sealed::{Describe, DescribeElements};
use super::{Comm, Sink, Typed};
use crate::comm::collective::{Allreduce, Reduce, Root, Scan, Terms};
use crate::comm::{Reduction, UserFunction};
use crate::error::{Result, error};
use crate::memory;

/// How a collective combines elements of type `T`: an [`Op`], or a closure `Fn(T, T) -> T`. The trait is sealed.
///
/// A closure must be associative, and need not commute: its first argument comes from the lower ranks. It runs on
/// the calling thread, and on elements that follow each other, so not on a [`View`](crate::View) with gaps.
///
/// ```
/// farside::run(|world| {
///     let mut nearest = [1.0 / f64::from(world.rank() + 1), world.rank().into()];
///     let closer = |a: [f64; 2], b: [f64; 2]| if a[0] <= b[0] { a } else { b };
///     world.allreduce(std::slice::from_mut(&mut nearest), closer)?;
///     assert_eq!(nearest[1], f64::from(world.size() - 1));
///     Ok(())
/// });
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot combine elements of type `{T}`",
    note = "give an `Op`, or a closure such as `|a: {T}, b: {T}| a`"
)]
pub trait Operation<T>: sealed::Operation<T> {}

impl<T> Operation<T> for Op {}
impl<T: Pod, F: Fn(T, T) -> T + Sync> Operation<T> for F {}

mod sealed {
    use super::{Describe, DescribeElements, Result, Terms};

    pub trait Operation<T> {
        /// The terms in `buffer`, which the result replaces if this rank `has_result`.
        ///
        /// # Safety
        /// `buffer` is writable. It and `self` stay borrowed until the terms are dropped.
        #[doc(hidden)]
        unsafe fn terms<B>(&self, buffer: &mut B, has_result: bool) -> Result<Terms>
        where
            B: Describe<T> + DescribeElements<T>;
    }
}

/// # Safety
/// As for [`Terms::new`].
unsafe fn in_place(buffer: Buffer<'_>, has_result: bool, op: Reduction) -> Result<Terms> {
    // SAFETY: as the caller promises.
    unsafe { Terms::new(buffer, if has_result { buffer.base } else { std::ptr::null_mut() }, op) }
}

impl<T> sealed::Operation<T> for Op {
    #[inline]
    unsafe fn terms<B: DescribeElements<T>>(
        &self,
        buffer: &mut B,
        has_result: bool,
    ) -> Result<Terms> {
        // SAFETY: as the caller promises.
        unsafe { in_place(buffer.describe_elements()?, has_result, Reduction::Predefined(*self)) }
    }
}

impl<T: Pod, F: Fn(T, T) -> T + Sync> sealed::Operation<T> for F {
    unsafe fn terms<B: Describe<T>>(&self, buffer: &mut B, has_result: bool) -> Result<Terms> {
        let (bytes, size) = (buffer.describe()?, size_of::<T>());
        let offset =
            bytes.layout.as_block(bytes.count).filter(|_| bytes.len().is_multiple_of(size));
        let offset = offset.ok_or_else(|| {
            error!(
                Type,
                "a closure needs whole elements of {size} bytes with no gaps, not {}", bytes.layout
            )
        })?;
        let element = Datatype::contiguous(size, &Datatype::of(Primitive::Byte))?.commit();
        let elements =
            Buffer::new(bytes.base.wrapping_offset(offset), bytes.len() / size.max(1), &element);
        let function: Arc<dyn Fn(*const u8, *mut u8, usize) + Send + Sync + '_> =
            Arc::new(move |left, right, count| {
                let (left, right) = (left.cast::<T>(), right.cast::<T>());
                // SAFETY: each has `count` elements. They may be staged, and so not aligned.
                (0..count).for_each(|index| unsafe {
                    let (left, right) = (left.add(index), right.add(index));
                    right.write_unaligned(self(left.read_unaligned(), right.read_unaligned()));
                })
            });
        // SAFETY: only the terms hold the function, and the caller keeps `self` for as long as them.
        unsafe {
            let function = std::mem::transmute::<
                Arc<dyn Fn(_, _, _) + Send + Sync + '_>,
                UserFunction,
            >(function);
            in_place(elements, has_result, Reduction::User(function))
        }
    }
}

impl Comm {
    /// Replaces each element of `buffer` with its reduction over all ranks. Collective. Every rank
    /// gets exactly the same values, however they are rounded.
    pub fn allreduce<'a, T: Pod>(
        &self,
        mut buffer: impl Sink<'a, T> + Typed<T>,
        op: impl Operation<T>,
    ) -> Result<()> {
        // SAFETY: the sink and the operation are borrowed for the call.
        let terms = unsafe { op.terms(&mut buffer, true) };
        self.collectively("allreduce", |comm| comm.run(&Allreduce(terms?)))
    }

    /// As [`allreduce`](Self::allreduce) at the `root`. The other ranks' buffers do not change.
    pub fn reduce<'a, T: Pod>(
        &self,
        mut buffer: impl Sink<'a, T> + Typed<T>,
        op: impl Operation<T>,
        root: u32,
    ) -> Result<()> {
        // SAFETY: the sink and the operation are borrowed for the call.
        let terms = unsafe { op.terms(&mut buffer, self.rank() == root) };
        self.collectively("reduce", |comm| {
            comm.run(&Reduce { terms: terms?, root: Root::Rank(root) })
        })
    }

    /// Replaces each element of `buffer` with its reduction over this rank and the lower ones. Collective.
    pub fn scan<'a, T: Pod>(
        &self,
        mut buffer: impl Sink<'a, T> + Typed<T>,
        op: impl Operation<T>,
    ) -> Result<()> {
        // SAFETY: the sink and the operation are borrowed for the call.
        let terms = unsafe { op.terms(&mut buffer, true) };
        self.collectively("scan", |comm| comm.run(&Scan { terms: terms?, inclusive: true }))
    }

    /// As [`scan`](Self::scan), over the lower ranks alone. Rank 0 gets zeros, so a sum turns counts into offsets.
    pub fn exclusive_scan<'a, T: Pod>(
        &self,
        mut buffer: impl Sink<'a, T> + Typed<T>,
        op: impl Operation<T>,
    ) -> Result<()> {
        // SAFETY: the sink and the operation are borrowed for the call.
        let terms = unsafe { op.terms(&mut buffer, true) };
        self.collectively("exclusive_scan", |comm| {
            comm.run(&Scan { terms: terms?, inclusive: false })
        })?;
        if self.rank() == 0 {
            let buffer = buffer.describe()?;
            let zeros = vec![0; buffer.len()];
            // SAFETY: both have so many bytes, and zeros are a valid `T`.
            unsafe { memory::unpack(buffer, 0, zeros.as_ptr(), zeros.len()) };
        }
        Ok(())
    }
}
