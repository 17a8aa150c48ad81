//! The collectives that combine data, with one of MPI's operations or with a closure. All work in place.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use bytemuck::Pod;
use farside_datatype::{Buffer, Datatype, Op, Primitive};

use super::{Comm, Sink, Typed};
use crate::comm::collective::{Allreduce, Reduce, Root, Scan, Terms};
use crate::comm::{Reduction, UserFunction};
use crate::error::{Result, error};
use crate::memory;

/// Which rank gets the reduction over which.
#[derive(Clone, Copy)]
enum Kind {
    All,
    Root(u32),
    Scan,
    ExclusiveScan,
}

impl Comm {
    /// Replaces each element of `buffer` with its reduction over all ranks. Collective. Every rank
    /// gets exactly the same values, however they are rounded.
    pub fn allreduce<'a, T: Pod>(&self, buffer: impl Sink<'a, T> + Typed<T>, op: Op) -> Result<()> {
        self.by_op(Kind::All, buffer, op)
    }

    /// As [`allreduce`](Self::allreduce) at the `root`. The other ranks' buffers do not change.
    pub fn reduce<'a, T: Pod>(
        &self,
        buffer: impl Sink<'a, T> + Typed<T>,
        op: Op,
        root: u32,
    ) -> Result<()> {
        self.by_op(Kind::Root(root), buffer, op)
    }

    /// Replaces each element of `buffer` with its reduction over this rank and the lower ones. Collective.
    pub fn scan<'a, T: Pod>(&self, buffer: impl Sink<'a, T> + Typed<T>, op: Op) -> Result<()> {
        self.by_op(Kind::Scan, buffer, op)
    }

    /// As [`scan`](Self::scan), over the lower ranks alone. Rank 0 gets zeros, so a sum turns counts into offsets.
    pub fn exclusive_scan<'a, T: Pod>(
        &self,
        buffer: impl Sink<'a, T> + Typed<T>,
        op: Op,
    ) -> Result<()> {
        self.by_op(Kind::ExclusiveScan, buffer, op)
    }

    /// An [`allreduce`](Self::allreduce) whose operation is a closure. Each reduction has such a form.
    ///
    /// The closure must be associative, and need not commute: its first argument comes from the lower ranks. It
    /// runs on the calling thread, and cannot call a collective. The elements must follow each other, so a
    /// [`View`](crate::View) with gaps is refused.
    ///
    /// ```
    /// farside::run(|world| {
    ///     let mut nearest = [[1.0 / f64::from(world.rank() + 1), world.rank().into()]];
    ///     world.allreduce_with(&mut nearest, |a, b| if a[0] <= b[0] { a } else { b })?;
    ///     assert_eq!(nearest[0][1], f64::from(world.size() - 1));
    ///     Ok(())
    /// });
    /// ```
    pub fn allreduce_with<'a, T: Pod>(
        &self,
        buffer: impl Sink<'a, T>,
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        self.by_closure(Kind::All, buffer, &op)
    }

    /// A [`reduce`](Self::reduce) [with a closure](Self::allreduce_with).
    pub fn reduce_with<'a, T: Pod>(
        &self,
        buffer: impl Sink<'a, T>,
        op: impl Fn(T, T) -> T + Sync,
        root: u32,
    ) -> Result<()> {
        self.by_closure(Kind::Root(root), buffer, &op)
    }

    /// A [`scan`](Self::scan) [with a closure](Self::allreduce_with).
    pub fn scan_with<'a, T: Pod>(
        &self,
        buffer: impl Sink<'a, T>,
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        self.by_closure(Kind::Scan, buffer, &op)
    }

    /// An [`exclusive_scan`](Self::exclusive_scan) [with a closure](Self::allreduce_with).
    pub fn exclusive_scan_with<'a, T: Pod>(
        &self,
        buffer: impl Sink<'a, T>,
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        self.by_closure(Kind::ExclusiveScan, buffer, &op)
    }

    #[inline]
    fn by_op<'a, T>(
        &self,
        kind: Kind,
        mut buffer: impl Sink<'a, T> + Typed<T>,
        op: Op,
    ) -> Result<()> {
        // SAFETY: the sink is borrowed for the call.
        unsafe { self.combine(kind, buffer.describe_elements()?, Reduction::Predefined(op)) }
    }

    fn by_closure<'a, T: Pod>(
        &self,
        kind: Kind,
        mut buffer: impl Sink<'a, T>,
        op: &(impl Fn(T, T) -> T + Sync),
    ) -> Result<()> {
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
        let function = move |left: *const u8, right: *mut u8, count: usize| {
            // SAFETY: each has `count` elements. They may be staged, and so not aligned.
            (0..count).for_each(|index| unsafe {
                let (left, right) = (left.cast::<T>().add(index), right.cast::<T>().add(index));
                right.write_unaligned(op(left.read_unaligned(), right.read_unaligned()));
            })
        };
        type Borrowing<'f> = Arc<dyn Fn(*const u8, *mut u8, usize) + Send + Sync + 'f>;
        // SAFETY: the sink is borrowed for the call, and a blocking collective keeps no clone of its function.
        unsafe {
            let function = std::mem::transmute::<Borrowing<'_>, UserFunction>(Arc::new(function));
            self.combine(kind, elements, Reduction::User(function))
        }
    }

    /// # Safety
    /// `buffer` is writable, and otherwise unused, during the call. Any bytes are valid in it.
    #[inline]
    unsafe fn combine(&self, kind: Kind, buffer: Buffer<'_>, op: Reduction) -> Result<()> {
        let has_result = !matches!(kind, Kind::Root(root) if root != self.rank());
        // SAFETY: as the caller promises, and the terms are dropped before this returns.
        let terms = unsafe {
            Terms::new(buffer, if has_result { buffer.base } else { ptr::null_mut() }, op)
        };
        match kind {
            Kind::All => self.collectively("allreduce", |comm| comm.run(&Allreduce(terms?))),
            Kind::Root(root) => self.collectively("reduce", |comm| {
                comm.run(&Reduce { terms: terms?, root: Root::Rank(root) })
            }),
            Kind::Scan => {
                self.collectively("scan", |comm| comm.run(&Scan { terms: terms?, inclusive: true }))
            }
            Kind::ExclusiveScan => self.collectively("exclusive_scan", |comm| {
                comm.run(&Scan { terms: terms?, inclusive: false })?;
                let zeros = vec![0; if comm.rank() == 0 { buffer.len() } else { 0 }];
                // SAFETY: as the caller promises, and both have so many bytes.
                unsafe { memory::unpack(buffer, 0, zeros.as_ptr(), zeros.len()) };
                Ok(())
            }),
        }
    }
}
