//! Datatype handles, and the buffers that they describe.

pub mod construct;
pub mod decode;
pub mod external32;
mod external_shape;
#[cfg(mpich)]
mod mpich;
pub mod pack;
pub mod predefined;
mod signature;

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use farside::raw::Buffer;
use farside::{Layout, Primitive};

use crate::abi::*;
use crate::argument::{Integer, Out};
use crate::attribute::{self, Annotated, NotesCell};
use crate::error::{Error, Result, ensure, error};
use crate::handle::{Handle, handle};
use construct::Constructor;
use signature::Signature;

/// No data lies below this address.
const FIRST_PAGE: isize = 4096;

/// Whether data can lie at `base`. `MPI_BOTTOM` and `MPI_IN_PLACE` are next to null, on either side.
#[inline(always)]
pub fn is_memory(base: *const c_void) -> bool {
    base.addr().cast_signed() >= FIRST_PAGE
}

pub struct TypeObject {
    definition: Arc<Definition>,
    committed: AtomicBool,
    notes: NotesCell<Datatype>,
}

/// What a type passes on to those built from it. It does not depend on the type's handle.
pub struct Definition {
    datatype: farside::Datatype,
    signature: Signature,
    origin: Origin,
}

impl Drop for Definition {
    /// Frees the types that only this one keeps, in a loop, since their chain may be long.
    fn drop(&mut self) {
        let Origin::Built(call) = &mut self.origin else { return };
        while let Some(inner) = call.types.pop() {
            if let Some(Self { origin: Origin::Built(unshared), .. }) = &mut Arc::into_inner(inner)
            {
                call.types.append(&mut unshared.types);
            }
        }
    }
}

enum Origin {
    Named(&'static predefined::Named),
    Built(Constructor),
}

handle!(Datatype => TypeObject, DATATYPE_NULL, ERR_TYPE, "datatype");

impl Annotated for Datatype {
    const NULL_NAME: &str = "MPI_DATATYPE_NULL";

    fn cell(object: &TypeObject) -> &NotesCell<Self> {
        &object.notes
    }
}

impl TypeObject {
    #[inline]
    pub fn new(definition: Arc<Definition>, committed: bool) -> Self {
        Self { definition, committed: committed.into(), notes: NotesCell::new() }
    }

    pub fn has(&self, definition: &Arc<Definition>) -> bool {
        Arc::ptr_eq(&self.definition, definition)
    }

    #[inline(always)]
    fn layout(&self) -> &Layout {
        self.definition.datatype.layout()
    }
}

impl Definition {
    #[inline]
    fn combiner(&self) -> c_int {
        match &self.origin {
            Origin::Named(_) => COMBINER_NAMED,
            Origin::Built(constructor) => constructor.combiner,
        }
    }

    /// Named types, and those from the Fortran 90 constructors, count as predefined.
    #[inline]
    fn is_predefined(&self) -> bool {
        matches!(
            self.combiner(),
            COMBINER_NAMED | COMBINER_F90_REAL | COMBINER_F90_COMPLEX | COMBINER_F90_INTEGER
        )
    }

    pub fn shape(&self) -> &farside::Datatype {
        &self.datatype
    }

    pub fn size(&self) -> usize {
        self.datatype.size()
    }
}

impl Datatype {
    /// The shape and history of a type, which need not be committed.
    #[inline]
    pub fn definition<'call>(self) -> Result<&'call Arc<Definition>> {
        Ok(&self.get()?.definition)
    }

    /// The layout of a committed type.
    #[inline(always)]
    pub fn layout<'call>(self) -> Result<&'call Layout> {
        match self.find() {
            Some(object) if object.committed.load(Relaxed) => Ok(object.layout()),
            _ => Err(self.unusable("is not committed; call MPI_Type_commit first")),
        }
    }

    /// The element of a predefined type.
    #[inline(always)]
    pub fn primitive(self) -> Result<Primitive> {
        let predefined = self.find().filter(|object| object.definition.is_predefined());
        let primitive = predefined.and_then(|object| object.layout().primitive());
        primitive
            .ok_or_else(|| self.unusable("is derived, but this call takes only predefined types"))
    }

    #[cold]
    #[inline(never)]
    fn unusable(self, reason: &str) -> Error {
        self.get().map_or_else(
            |refusal| refusal,
            |_| error!(ERR_TYPE, "the datatype {:#x} {reason}", self.bits()),
        )
    }

    /// `count` copies of the type at `base`. Their length is left for the layer below to check.
    #[inline(always)]
    pub fn at<'call>(self, base: *const c_void, count: usize) -> Result<Buffer<'call>> {
        let layout = match self.layout() {
            // MPICH does not look at the datatype of nothing.
            Err(_) if cfg!(mpich) && (self, count) == (DATATYPE_NULL, 0) => Layout::bytes(),
            found => found?,
        };
        if !is_memory(base) {
            check_absolute(base.addr(), count, layout)?;
        }
        Ok(Buffer::new(base.cast_mut().cast(), count, layout))
    }

    /// The bytes of `count` copies at `base`, if the type is predefined and has no padding, and all is in order.
    #[inline(always)]
    pub fn block(self, base: *const c_void, count: impl Integer) -> Option<usize> {
        let (size, count) = (self.unpadded()?.1, i32::try_from(count.wide()).ok()?);
        (size > 0 && count >= 0 && is_memory(base)).then(|| usize::from(size) * count as usize)
    }

    /// `count` copies of the type at `base`, with a length that does not overflow.
    #[inline(always)]
    pub fn buffer<'call>(self, base: *const c_void, count: impl Integer) -> Result<Buffer<'call>> {
        let buffer = self.at(base, count.count("the count")?)?;
        ensure!(
            buffer.layout.span(buffer.count).is_some(),
            ERR_COUNT,
            "{count} copies of a datatype with extent {} do not fit in 63 bits",
            buffer.layout.extent()
        );
        Ok(buffer)
    }
}

/// A null base is `MPI_BOTTOM`, which is right only if the type holds addresses.
#[cold]
#[inline(never)]
fn check_absolute(base: usize, count: usize, layout: &Layout) -> Result {
    ensure!(
        base != IN_PLACE.addr() || count == 0,
        ERR_BUFFER,
        "MPI_IN_PLACE is not allowed for this buffer"
    );
    let usable = layout.span(count).is_none_or(|span| span.is_empty() || span.start >= FIRST_PAGE);
    ensure!(
        usable,
        ERR_BUFFER,
        "the buffer is at address {base:#x}, but has {} bytes of data",
        count * layout.size()
    );
    Ok(())
}

pub fn commit(datatype: Out<Datatype>) -> Result {
    datatype.get().get()?.committed.store(true, Relaxed);
    Ok(())
}

pub fn free(datatype: Out<Datatype>) -> Result {
    let handle = datatype.get();
    ensure!(
        !handle.definition()?.is_predefined(),
        ERR_TYPE,
        "a predefined datatype cannot be freed"
    );
    attribute::delete_all(handle)?;
    handle.remove()?;
    datatype.give(DATATYPE_NULL)
}

pub fn size<N: Integer>(datatype: Datatype, size: Out<N>) -> Result {
    size.give(N::or_undefined(datatype.definition()?.size()))
}

pub fn extent<A: Address>(datatype: Datatype, lower_bound: Out<A>, extent: Out<A>) -> Result {
    let datatype = &datatype.definition()?.datatype;
    lower_bound.set(A::of(datatype.lower_bound()));
    extent.give(A::of(datatype.extent()))
}

pub fn true_extent<A: Address>(datatype: Datatype, lower_bound: Out<A>, extent: Out<A>) -> Result {
    let datatype = &datatype.definition()?.datatype;
    lower_bound.set(A::of(datatype.true_lower_bound()));
    extent.give(A::of(datatype.true_extent()))
}

/// `MPI_Aint` or `MPI_Count`, either of which holds any offset.
pub trait Address: Copy {
    fn of(offset: isize) -> Self;
}

impl Address for Aint {
    fn of(offset: isize) -> Self {
        offset
    }
}

impl Address for Count {
    fn of(offset: isize) -> Self {
        offset as Self
    }
}

pub fn get_address(location: *const c_void, address: Out<Aint>) -> Result {
    address.give(location.expose_provenance() as Aint)
}

pub fn aint_add(base: Aint, displacement: Aint) -> Aint {
    base.wrapping_add(displacement)
}

pub fn aint_diff(first: Aint, second: Aint) -> Aint {
    first.wrapping_sub(second)
}
