//! Short ways for the commonest calls: a few elements of one predefined type.
//!
//! Each does the whole call or nothing, and raises no error; whatever they all turn down takes the
//! general way, which has all the checks. Each is a function of its own, so that one that calls
//! nothing needs no stack frame. A negative rank or count becomes one that no short way takes,
//! and none takes 0 bytes.
#![allow(unsafe_code)]

use std::ffi::c_int;

use crate::abi::*;
use crate::handle::Handle;

/// Defines a module with a put, a get and an accumulate that try one method of the window.
macro_rules! ways {
    ($($module:ident $method:ident;)+) => {$(
        #[allow(clippy::too_many_arguments, dead_code, reason = "those of MPI, for every way alike")]
        pub mod $module {
            use std::ffi::{c_int, c_void};

            use farside::Primitive;
            use farside::raw::Few;

            use crate::abi::*;
            use crate::argument::Integer;
            use crate::datatype::FIRST_PAGE;
            use crate::handle::Handle;

            /// Tries the operation that `turn` makes of a put, if both sides are the same elements.
            #[inline(always)]
            unsafe fn alike<N: Integer>(
                (address, count, datatype): (*const c_void, N, Datatype),
                (rank, displacement, target_count, target_type): (c_int, Aint, N, Datatype),
                win: Win,
                turn: impl FnOnce(Few, Primitive) -> Few,
            ) -> bool {
                if datatype == target_type
                    && count.wide() == target_count.wide()
                    && address.addr() >= FIRST_PAGE
                    && let (Some((primitive, size)), Some(count)) = (datatype.unpadded(), count.unsigned())
                    && let Some(object) = win.find()
                {
                    let len = usize::from(size) * count as usize;
                    let put = Few::put(address.cast(), len, rank as u32, displacement);
                    // SAFETY: the caller's promise.
                    return unsafe { object.window.$method(turn(put, primitive)) };
                }
                false
            }

            #[inline(always)]
            pub unsafe fn put<N: Integer>(
                address: *const c_void, count: N, datatype: Datatype,
                rank: c_int, displacement: Aint, target_count: N, target_type: Datatype, win: Win,
            ) -> bool {
                let target = (rank, displacement, target_count, target_type);
                // SAFETY: the caller's promise.
                unsafe { alike((address, count, datatype), target, win, |put, _| put) }
            }

            #[inline(always)]
            pub unsafe fn get<N: Integer>(
                address: *mut c_void, count: N, datatype: Datatype,
                rank: c_int, displacement: Aint, target_count: N, target_type: Datatype, win: Win,
            ) -> bool {
                let target = (rank, displacement, target_count, target_type);
                // SAFETY: the caller's promise.
                unsafe { alike((address, count, datatype), target, win, |put, _| put.reversed()) }
            }

            #[inline(always)]
            pub unsafe fn accumulate<N: Integer>(
                address: *const c_void, count: N, datatype: Datatype,
                rank: c_int, displacement: Aint, target_count: N, target_type: Datatype, op: Op, win: Win,
            ) -> bool {
                let target = (rank, displacement, target_count, target_type);
                // SAFETY: the caller's promise.
                op == SUM && unsafe { alike((address, count, datatype), target, win, Few::summed) }
            }
        }
    )+};
}

ways! {
    mapped try_mapped;
    burst try_burst;
    unmapped try_unmapped;
}

#[inline(always)]
pub fn flush(rank: c_int, win: Win) -> bool {
    !crate::op::is_in_use() && win.find().is_some_and(|object| object.window.try_flush(rank as u32))
}
