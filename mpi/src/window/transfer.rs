//! Put, get and the accumulates.
//!
//! These are the library's fast path. Everything here is inlined into the exported function, which
//! takes no lock, allocates nothing and touches no reference count on its way to the window.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use farside::raw::{self, Buffer, Target, Window};

use crate::abi::*;
use crate::argument::{self, Integer, Out};
use crate::datatype::is_memory;
use crate::errhandler::Scope;
use crate::error::{Result, ensure};
use crate::request::{Purpose, Started};

/// The arguments that every transfer has.
pub struct Transfer<N> {
    pub origin: (*const c_void, N, Datatype),
    pub target: (c_int, Aint, N, Datatype),
    pub win: Win,
}

impl<N: Integer> Transfer<N> {
    /// Checks the arguments and calls `start` with them, unless the target is `MPI_PROC_NULL`.
    #[inline(always)]
    pub fn run<T>(
        self,
        start: impl FnOnce(&Window, Buffer, Target) -> farside::Result<T>,
    ) -> Result<Option<T>> {
        let ((address, origin_count, origin_type), (rank, displacement, count, target_type)) =
            (self.origin, self.target);
        let window = self.win.window()?;
        let Some(rank) = argument::peer(rank)? else { return Ok(None) };
        let (origin_count, count) =
            (origin_count.count("origin_count")?, count.count("target_count")?);
        let origin = origin_type.at(address, origin_count)?;
        let layout =
            if target_type == origin_type { origin.layout } else { target_type.layout()? };
        Ok(Some(start(window, origin, Target { rank, displacement, count, layout })?))
    }

    /// As [`run`](Self::run), for the forms that give a request.
    fn request(
        self,
        request: Out<Request>,
        start: impl FnOnce(&Window, Buffer, Target) -> farside::Result<raw::Request>,
    ) -> Result {
        let scope = Scope::Win(self.win);
        let started = self.run(start)?.unwrap_or(raw::Request::DONE);
        Started::new(started, Purpose::OneSided, scope).hand_over(request)
    }
}

/// Defines the plain and the request-based form of a transfer from its `Window` methods.
macro_rules! transfers {
    ($($plain:ident $with_request:ident $address:ty $(, $op:ident)?;)+) => {$(
        #[inline(always)]
        pub unsafe fn $plain<N: Integer>(
            address: $address, count: N, datatype: Datatype,
            rank: c_int, displacement: Aint, target_count: N, target_type: Datatype,
            $($op: Op,)? win: Win,
        ) -> Result {
            $(let $op = $op.built_in()?;)?
            Transfer { origin: (address, count, datatype), target: (rank, displacement, target_count, target_type), win }
                // SAFETY: the caller's promise.
                .run(#[inline(always)] |window, origin, target| unsafe { window.$plain(origin, target $(, $op)?) })
                .map(drop)
        }

        pub unsafe fn $with_request<N: Integer>(
            address: $address, count: N, datatype: Datatype,
            rank: c_int, displacement: Aint, target_count: N, target_type: Datatype,
            $($op: Op,)? win: Win, request: Out<Request>,
        ) -> Result {
            $(let $op = $op.built_in()?;)?
            Transfer { origin: (address, count, datatype), target: (rank, displacement, target_count, target_type), win }
                // SAFETY: the caller's promise.
                .request(request, #[inline(always)] |window, origin, target| unsafe { window.$with_request(origin, target $(, $op)?) })
        }
    )+};
}

transfers! {
    put rput *const c_void;
    get rget *mut c_void;
    accumulate raccumulate *const c_void, op;
}

/// Defines a form of get-accumulate, whose origin is ignored under `MPI_NO_OP`.
macro_rules! get_accumulates {
    ($($name:ident $run:ident $($request:ident)?;)+) => {$(
        #[inline]
        pub unsafe fn $name<N: Integer>(
            address: *const c_void, count: N, datatype: Datatype,
            result: *mut c_void, result_count: N, result_type: Datatype,
            rank: c_int, displacement: Aint, target_count: N, target_type: Datatype,
            op: Op, win: Win $(, $request: Out<Request>)?
        ) -> Result {
            let op = op.built_in()?;
            let origin = match op {
                farside::Op::NoOp => (result.cast_const(), result_count, result_type),
                _ => (address, count, datatype),
            };
            let result = match rank {
                PROC_NULL => Buffer::bytes(result.cast(), 0),
                _ => result_type.at(result, result_count.count("result_count")?)?,
            };
            Transfer { origin, target: (rank, displacement, target_count, target_type), win }
                // SAFETY: the caller's promise.
                .$run($($request,)? |window, origin, target| unsafe { window.$name(origin, result, target, op) })
                .map(drop)
        }
    )+};
}

get_accumulates! {
    get_accumulate run;
    rget_accumulate request request;
}

#[inline(always)]
pub unsafe fn fetch_and_op(
    origin: *const c_void,
    result: *mut c_void,
    datatype: Datatype,
    rank: c_int,
    displacement: Aint,
    op: Op,
    win: Win,
) -> Result {
    let (window, op, primitive) = (win.window()?, op.built_in()?, datatype.primitive()?);
    let Some(rank) = argument::peer(rank)? else { return Ok(()) };
    let origin = if op == farside::Op::NoOp { result } else { origin };
    ensure!(
        is_memory(origin) && is_memory(result),
        ERR_BUFFER,
        "origin_addr or result_addr is a null pointer or MPI_IN_PLACE"
    );
    // SAFETY: the caller's promise.
    Ok(unsafe {
        window.fetch_and_op(origin.cast(), result.cast(), primitive, rank, displacement, op)
    }?)
}

#[inline(always)]
pub unsafe fn compare_and_swap(
    origin: *const c_void,
    compare: *const c_void,
    result: *mut c_void,
    datatype: Datatype,
    rank: c_int,
    displacement: Aint,
    win: Win,
) -> Result {
    let (window, primitive) = (win.window()?, datatype.primitive()?);
    let Some(rank) = argument::peer(rank)? else { return Ok(()) };
    ensure!(
        is_memory(origin) && is_memory(compare) && is_memory(result),
        ERR_BUFFER,
        "origin_addr, compare_addr or result_addr is a null pointer or MPI_IN_PLACE"
    );
    // SAFETY: the caller's promise.
    Ok(unsafe {
        window.compare_and_swap(
            origin.cast(),
            compare.cast(),
            result.cast(),
            primitive,
            rank,
            displacement,
        )
    }?)
}
