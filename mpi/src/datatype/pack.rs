//! Packing into a buffer of the program, natively or as external32. Packed data has no header.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};

use farside::raw::{self, Buffer};

use super::external32;
use crate::abi::*;
use crate::argument::{Integer, Out};
use crate::error::{Result, ensure, error};
use crate::handle::Handle;

/// Calls `transfer` with the address of the next `length` bytes of a packed buffer. If it
/// succeeds, moves `position` past them.
fn advance<N: Integer>(
    packed: *const c_void,
    size: N,
    position: Out<N>,
    length: usize,
    transfer: impl FnOnce(*mut u8) -> Result,
) -> Result {
    let (size, start) = (
        size.count("the size of the packed buffer")?,
        position.get().natural(ERR_ARG, "position")?,
    );
    let end = start + length;
    ensure!(
        end <= size,
        ERR_TRUNCATE,
        "the data covers bytes {start}..{end}, but the packed buffer has {size}"
    );
    ensure!(
        length == 0 || super::is_memory(packed.cast()),
        ERR_BUFFER,
        "the packed buffer is a null pointer or MPI_IN_PLACE"
    );
    transfer(packed.cast::<u8>().cast_mut().wrapping_add(start))?;
    position.give(N::exactly(end, "position")?)
}

pub unsafe fn pack<N: Integer>(
    data: *const c_void,
    count: N,
    datatype: Datatype,
    packed: *mut c_void,
    size: N,
    position: Out<N>,
    comm: Comm,
) -> Result {
    let data = comm.get().and(datatype.buffer(data, count))?;
    advance(packed, size, position, data.len(), |next| {
        // SAFETY: the caller's promise, and `advance` keeps within the packed buffer.
        unsafe { raw::pack(data, 0, next, data.len()) };
        Ok(())
    })
}

pub unsafe fn unpack<N: Integer>(
    packed: *const c_void,
    size: N,
    position: Out<N>,
    data: *mut c_void,
    count: N,
    datatype: Datatype,
    comm: Comm,
) -> Result {
    let data = comm.get().and(datatype.buffer(data, count))?;
    advance(packed, size, position, data.len(), |next| {
        // SAFETY: the caller's promise, and `advance` keeps within the packed buffer.
        unsafe { raw::unpack(data, 0, next, data.len()) };
        Ok(())
    })
}

/// `MPI_UNDEFINED` if it does not fit.
fn total<N: Integer>(count: impl Integer, each: usize) -> Result<N> {
    Ok(N::or_undefined(count.count("incount")?.saturating_mul(each)))
}

pub fn pack_size<N: Integer>(count: N, datatype: Datatype, comm: Comm, size: Out<N>) -> Result {
    comm.get()?;
    size.give(total::<N>(count, datatype.definition()?.size())?)
}

/// The size of one copy in the representation.
fn external_size(representation: &CStr, datatype: Datatype) -> Result<usize> {
    ensure!(
        representation == c"external32",
        ERR_UNSUPPORTED_DATAREP,
        "datarep is {representation:?}, but must be \"external32\""
    );
    Ok(datatype.definition()?.external_size())
}

pub fn pack_external_size<A: Integer>(
    representation: &CStr,
    count: impl Integer,
    datatype: Datatype,
    size: Out<A>,
) -> Result {
    size.give(total::<A>(count, external_size(representation, datatype)?)?)
}

/// Room for the packed stream of `data`.
pub fn room_for(data: Buffer) -> Result<Vec<u8>> {
    let mut room = Vec::new();
    room.try_reserve_exact(data.len())
        .map_err(|_| error!(ERR_NO_MEM, "there is no room for a copy of {} bytes", data.len()))?;
    room.resize(data.len(), 0);
    Ok(room)
}

/// A copy of the packed stream of `data`.
pub unsafe fn packed(data: Buffer) -> Result<Vec<u8>> {
    let mut copy = room_for(data)?;
    // SAFETY: the caller's promise, and the copy is as long as the stream.
    unsafe { raw::pack(data, 0, copy.as_mut_ptr(), copy.len()) };
    Ok(copy)
}

pub unsafe fn pack_external<A: Integer>(
    representation: &CStr,
    data: *const c_void,
    count: impl Integer,
    datatype: Datatype,
    external: *mut c_void,
    size: A,
    position: Out<A>,
) -> Result {
    let data = datatype.buffer(data, count)?;
    let length = data.count * external_size(representation, datatype)?;
    advance(external, size, position, length, |next| {
        // SAFETY: the caller's promise.
        let mut stream = unsafe { packed(data) }?;
        external32::encode(datatype.definition()?, data.count, &mut stream)?;
        // SAFETY: the caller's promise, and `advance` keeps within the external buffer.
        unsafe { raw::unpack(Buffer::bytes(next, length), 0, stream.as_ptr(), length) };
        Ok(())
    })
}

pub unsafe fn unpack_external<A: Integer>(
    representation: &CStr,
    external: *const c_void,
    size: A,
    position: Out<A>,
    data: *mut c_void,
    count: impl Integer,
    datatype: Datatype,
) -> Result {
    let data = datatype.buffer(data, count)?;
    let length = data.count * external_size(representation, datatype)?;
    advance(external, size, position, length, |next| {
        // SAFETY: the caller's promise, and `advance` keeps within the external buffer.
        let (external, mut native) =
            (unsafe { packed(Buffer::bytes(next, length)) }?, room_for(data)?);
        external32::decode(datatype.definition()?, data.count, &external, &mut native)?;
        // SAFETY: the caller's promise, and `native` is as long as the stream.
        unsafe { raw::unpack(data, 0, native.as_ptr(), native.len()) };
        Ok(())
    })
}
