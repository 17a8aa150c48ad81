//! Shortcuts to the window's fast paths, for the commonest calls: elements of one predefined type.
//!
//! Each does the whole call or nothing, and raises no error; whatever they all turn down takes the
//! general way, which has all the checks. Each is a function of its own, so that one that calls
//! nothing needs no stack frame. A negative rank or count becomes one that no fast path takes,
//! and none takes 0 bytes.
#![allow(unsafe_code)]

use std::ffi::c_int;

use crate::abi::*;
use crate::handle::Handle;

/// Defines a module with a put, a get and an accumulate that hand their block to the window.
macro_rules! ways {
    ($($module:ident $checks:literal |$window:ident, $rank:ident, $op:ident| $attempt:expr;)+) => {$(
        #[allow(clippy::too_many_arguments, reason = "those of MPI, for every way alike")]
        pub mod $module {
            use std::ffi::{c_int, c_void};

            use farside::Primitive;
            use farside::raw::{BlockOp, Update, Verb};

            use crate::abi::*;
            use crate::argument::Integer;
            use crate::datatype::FIRST_PAGE;
            use crate::handle::Handle;

            /// Tries the `verb` that suits the elements, if both sides have the same.
            #[inline(always)]
            unsafe fn alike<N: Integer>(
                (address, count, datatype): (*const c_void, N, Datatype),
                (rank, displacement, target_count, target_type): (c_int, Aint, N, Datatype),
                win: Win,
                verb: impl FnOnce(Primitive) -> Option<Verb>,
            ) -> bool {
                if datatype == target_type
                    && count.wide() == target_count.wide()
                    && address.addr() >= FIRST_PAGE
                    && let (Some((primitive, size)), Some(count)) = (datatype.unpadded(), count.unsigned())
                    && let Some(object) = win.find()
                    && let Some(verb) = verb(primitive)
                {
                    let len = usize::from(size) * count as usize;
                    // SAFETY: the caller's promise.
                    let $op = unsafe { BlockOp::new(verb, address.cast(), address.cast_mut().cast(), displacement, len) };
                    let ($window, $rank) = (&object.window, rank as u32);
                    return $attempt;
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
                unsafe { alike((address, count, datatype), target, win, |_| Some(Verb::Put)) }
            }

            #[inline(always)]
            pub unsafe fn get<N: Integer>(
                address: *mut c_void, count: N, datatype: Datatype,
                rank: c_int, displacement: Aint, target_count: N, target_type: Datatype, win: Win,
            ) -> bool {
                let target = (rank, displacement, target_count, target_type);
                // SAFETY: the caller's promise.
                unsafe { alike((address, count, datatype), target, win, |_| Some(Verb::Get)) }
            }

            #[inline(always)]
            pub unsafe fn accumulate<N: Integer>(
                address: *const c_void, count: N, datatype: Datatype,
                rank: c_int, displacement: Aint, target_count: N, target_type: Datatype, op: Op, win: Win,
            ) -> bool {
                let target = (rank, displacement, target_count, target_type);
                let sum = |primitive| {
                    let how = Update { op: farside::Op::Sum, primitive };
                    (!$checks || how.op.fits(primitive)).then_some(Verb::Accumulate(how))
                };
                // SAFETY: the caller's promise.
                op == SUM && unsafe { alike((address, count, datatype), target, win, sum) }
            }
        }
    )+};
}

ways! {
    // It takes only the sums of a few common numbers, so it needs no check of the operation.
    leaf false |window, rank, op| window.try_mapped::<true>(rank, op);
    block true |window, rank, op| window.try_mapped::<false>(rank, op) || window.try_unmapped(rank, op);
}

#[inline(always)]
pub fn flush(rank: c_int, win: Win) -> bool {
    !crate::op::is_in_use() && win.find().is_some_and(|object| object.window.try_flush(rank as u32))
}
