//! The datatype constructors. Each keeps its arguments, for `MPI_Type_get_contents`.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::{Arc, atomic::Ordering::Relaxed};

use farside::{Datatype as Shape, Distribution, Order};
use smallvec::SmallVec;

use super::{Definition, Origin, Signature, TypeObject};
use crate::abi::*;
use crate::argument::{Integer, Out, array};
use crate::attribute;
use crate::error::{Result, bail};
use crate::handle::Handle;

/// A call of a constructor. MPI returns its arguments in order, sorted into lists by their C type.
#[derive(Default)]
pub struct Constructor {
    pub combiner: c_int,
    pub integers: SmallVec<[c_int; 4]>,
    pub addresses: SmallVec<[Aint; 2]>,
    pub counts: SmallVec<[Count; 3]>,
    pub types: SmallVec<[Arc<Definition>; 1]>,
}

/// An integer type, with its list in a [`Constructor`].
pub trait Listed: Integer + farside::Integer {
    fn append(arguments: &[Self], constructor: &mut Constructor);
}

macro_rules! listed {
    ($($integer:ty => $list:ident),+) => {$(
        impl Listed for $integer {
            #[inline(always)]
            fn append(arguments: &[Self], constructor: &mut Constructor) {
                match *arguments {
                    [one] => constructor.$list.push(one),
                    _ => constructor.$list.extend_from_slice(arguments),
                }
            }
        }
    )+};
}

listed!(c_int => integers, Aint => addresses, Count => counts);

impl Constructor {
    #[inline(always)]
    pub fn of(combiner: c_int, old: &Arc<Definition>) -> Self {
        Self { combiner, types: [Arc::clone(old)].into(), ..Self::default() }
    }

    #[inline(always)]
    pub fn with<T: Listed>(mut self, arguments: &[T]) -> Self {
        T::append(arguments, &mut self);
        self
    }

    /// The block length and type of each field of a struct.
    fn fields(&self) -> impl Iterator<Item = (usize, &Definition)> {
        self.types.iter().zip(1..).map(|(field, at)| {
            let length = self.counts.get(at).copied().unwrap_or_else(|| self.integers[at].wide());
            (length as usize, &**field)
        })
    }

    /// The shape of this struct, if its fields have these `shapes`.
    pub fn structure(
        &self,
        lengths: &[impl Listed],
        bytes: &[impl Listed],
        shapes: &[Shape],
    ) -> Result<Shape> {
        let shape = Shape::structure(lengths, bytes, shapes).map_err(farside::Error::from)?;
        #[cfg(mpich)]
        let shape = super::mpich::bound(&shape, (lengths, bytes), &self.types, shapes)?;
        Ok(shape)
    }

    #[inline(always)]
    pub fn handle(self, datatype: Shape, committed: bool) -> Result<Datatype> {
        let signature = match self.combiner {
            COMBINER_STRUCT => Signature::of_fields(self.fields()),
            _ => self.types[0].signature.clone(),
        };
        let definition = Arc::new(Definition { datatype, signature, origin: Origin::Built(self) });
        Datatype::new(TypeObject::new(definition, committed))
    }

    #[inline(always)]
    fn give(self, built: Result<Shape, impl Into<farside::Error>>, new: Out<Datatype>) -> Result {
        new.give(self.handle(built.map_err(Into::into)?, false)?)
    }
}

pub fn contiguous(count: impl Listed, old: Datatype, new: Out<Datatype>) -> Result {
    let old = old.definition()?;
    let built = Shape::contiguous(count, &old.datatype);
    Constructor::of(COMBINER_CONTIGUOUS, old).with(&[count]).give(built, new)
}

pub fn vector<N: Listed>(
    count: N,
    length: N,
    stride: N,
    old: Datatype,
    new: Out<Datatype>,
) -> Result {
    let old = old.definition()?;
    let built = Shape::vector(count, length, stride, &old.datatype);
    Constructor::of(COMBINER_VECTOR, old).with(&[count, length, stride]).give(built, new)
}

pub fn hvector<N: Listed>(
    count: N,
    length: N,
    stride: impl Listed,
    old: Datatype,
    new: Out<Datatype>,
) -> Result {
    let old = old.definition()?;
    let built = Shape::hvector(count, length, stride, &old.datatype);
    Constructor::of(COMBINER_HVECTOR, old).with(&[count, length]).with(&[stride]).give(built, new)
}

/// The lengths and displacements of `count` blocks.
unsafe fn blocks<'a, N: Listed, D>(
    count: N,
    lengths: *const N,
    displacements: *const D,
) -> Result<(&'a [N], &'a [D])> {
    // SAFETY: the caller's promise.
    unsafe {
        Ok((array(lengths, count.count("count")?, "blocklengths")?, offsets(count, displacements)?))
    }
}

unsafe fn offsets<'a, D>(count: impl Listed, displacements: *const D) -> Result<&'a [D]> {
    // SAFETY: the caller's promise.
    unsafe { array(displacements, count.count("count")?, "displacements") }
}

pub unsafe fn indexed<N: Listed>(
    count: N,
    lengths: *const N,
    displacements: *const N,
    old: Datatype,
    new: Out<Datatype>,
) -> Result {
    // SAFETY: the caller's promise.
    let ((lengths, displacements), old) =
        (unsafe { blocks(count, lengths, displacements) }?, old.definition()?);
    let built = Shape::indexed(lengths, displacements, &old.datatype);
    Constructor::of(COMBINER_INDEXED, old)
        .with(&[count])
        .with(lengths)
        .with(displacements)
        .give(built, new)
}

pub unsafe fn hindexed<N: Listed>(
    count: N,
    lengths: *const N,
    bytes: *const impl Listed,
    old: Datatype,
    new: Out<Datatype>,
) -> Result {
    // SAFETY: the caller's promise.
    let ((lengths, bytes), old) = (unsafe { blocks(count, lengths, bytes) }?, old.definition()?);
    let built = Shape::hindexed(lengths, bytes, &old.datatype);
    Constructor::of(COMBINER_HINDEXED, old)
        .with(&[count])
        .with(lengths)
        .with(bytes)
        .give(built, new)
}

pub unsafe fn indexed_block<N: Listed>(
    count: N,
    length: N,
    displacements: *const N,
    old: Datatype,
    new: Out<Datatype>,
) -> Result {
    // SAFETY: the caller's promise.
    let (displacements, old) = (unsafe { offsets(count, displacements) }?, old.definition()?);
    let built = Shape::indexed_block(length, displacements, &old.datatype);
    Constructor::of(COMBINER_INDEXED_BLOCK, old)
        .with(&[count, length])
        .with(displacements)
        .give(built, new)
}

pub unsafe fn hindexed_block<N: Listed>(
    count: N,
    length: N,
    bytes: *const impl Listed,
    old: Datatype,
    new: Out<Datatype>,
) -> Result {
    // SAFETY: the caller's promise.
    let (bytes, old) = (unsafe { offsets(count, bytes) }?, old.definition()?);
    let built = Shape::hindexed_block(length, bytes, &old.datatype);
    Constructor::of(COMBINER_HINDEXED_BLOCK, old)
        .with(&[count, length])
        .with(bytes)
        .give(built, new)
}

pub unsafe fn structure<N: Listed>(
    count: N,
    lengths: *const N,
    bytes: *const impl Listed,
    types: *const Datatype,
    new: Out<Datatype>,
) -> Result {
    // SAFETY: the caller's promise.
    let (lengths, bytes) = unsafe { blocks(count, lengths, bytes) }?;
    // SAFETY: the caller's promise.
    let handles = unsafe { array(types, lengths.len(), "types") }?;
    let types = handles.iter().map(|field| field.definition().cloned()).collect::<Result<_>>()?;
    let call = Constructor { combiner: COMBINER_STRUCT, types, ..Constructor::default() };
    let fields: Vec<_> = call.types.iter().map(|field| field.datatype.clone()).collect();
    let built = call.structure(lengths, bytes, &fields)?;
    new.give(call.with(&[count]).with(lengths).with(bytes).handle(built, false)?)
}

pub(super) fn storage_order(order: c_int) -> Result<Order> {
    match order {
        ORDER_C => Ok(Order::C),
        ORDER_FORTRAN => Ok(Order::Fortran),
        _ => bail!(ERR_ARG, "order is {order}, but must be MPI_ORDER_C or MPI_ORDER_FORTRAN"),
    }
}

pub unsafe fn subarray<N: Listed>(
    ndims: c_int,
    sizes: *const N,
    subsizes: *const N,
    starts: *const N,
    order: c_int,
    old: Datatype,
    new: Out<Datatype>,
) -> Result {
    let (axes, old) = (ndims.natural(ERR_DIMS, "ndims")?, old.definition()?);
    // SAFETY: the caller's promise.
    let list = |pointer, name| unsafe { array(pointer, axes, name) };
    let (sizes, subsizes, starts) =
        (list(sizes, "sizes")?, list(subsizes, "subsizes")?, list(starts, "starts")?);
    let built = Shape::subarray(sizes, subsizes, starts, storage_order(order)?, &old.datatype);
    let call = Constructor::of(COMBINER_SUBARRAY, old).with(&[ndims]);
    call.with(sizes).with(subsizes).with(starts).with(&[order]).give(built, new)
}

pub(super) fn distribution((&kind, &length): (&c_int, &c_int)) -> Result<Distribution> {
    let length = (length != DISTRIBUTE_DFLT_DARG).then_some(length.into());
    match kind {
        DISTRIBUTE_NONE => Ok(Distribution::None),
        DISTRIBUTE_BLOCK => Ok(Distribution::Block(length)),
        DISTRIBUTE_CYCLIC => Ok(Distribution::Cyclic(length)),
        _ => bail!(
            ERR_ARG,
            "{kind} is not MPI_DISTRIBUTE_NONE, MPI_DISTRIBUTE_BLOCK or MPI_DISTRIBUTE_CYCLIC"
        ),
    }
}

pub unsafe fn darray(
    size: c_int,
    rank: c_int,
    ndims: c_int,
    gsizes: *const impl Listed,
    distribs: *const c_int,
    dargs: *const c_int,
    psizes: *const c_int,
    order: c_int,
    old: Datatype,
    new: Out<Datatype>,
) -> Result {
    let (axes, old) = (ndims.natural(ERR_DIMS, "ndims")?, old.definition()?);
    // SAFETY: the caller's promise.
    let (gsizes, list) =
        unsafe { (array(gsizes, axes, "gsizes")?, |pointer, name| array(pointer, axes, name)) };
    let (distribs, dargs, psizes) =
        (list(distribs, "distribs")?, list(dargs, "dargs")?, list(psizes, "psizes")?);
    let distributions: Vec<_> =
        distribs.iter().zip(dargs).map(distribution).collect::<Result<_>>()?;
    let built = Shape::darray(
        size,
        rank,
        gsizes,
        &distributions,
        psizes,
        storage_order(order)?,
        &old.datatype,
    );
    let call = Constructor::of(COMBINER_DARRAY, old).with(&[size, rank, ndims]).with(gsizes);
    call.with(distribs).with(dargs).with(psizes).with(&[order]).give(built, new)
}

pub fn resized<A: Listed>(old: Datatype, lower_bound: A, extent: A, new: Out<Datatype>) -> Result {
    let old = old.definition()?;
    let built = Shape::resized(lower_bound, extent, &old.datatype);
    Constructor::of(COMBINER_RESIZED, old).with(&[lower_bound, extent]).give(built, new)
}

pub fn dup(old: Datatype, new: Out<Datatype>) -> Result {
    let TypeObject { definition, committed, .. } = old.get()?;
    let copy = Constructor::of(COMBINER_DUP, definition)
        .handle(definition.datatype.dup(), committed.load(Relaxed))?;
    new.give(attribute::inherit(old, copy)?)
}
