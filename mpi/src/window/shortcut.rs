//! Short ways for the commonest calls: a few elements of one type, on a mapped target.
//!
//! Each does the whole call or nothing. It raises no error and calls out to nothing else, so it
//! needs no stack frame; whatever it turns down takes the general way, which has all the checks.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use farside::raw::{Buffer, Target, Window};

use crate::abi::*;
use crate::argument::Integer;
use crate::handle::Handle;

/// The sides of a transfer that has the same type and count on both. A negative rank or count
/// becomes one that no window has.
#[inline(always)]
fn sides<'call, N: Integer>(
    origin: (*const c_void, N, Datatype),
    (rank, displacement, count, datatype): (c_int, Aint, N, Datatype),
    win: Win,
) -> Option<(&'call Window, Buffer<'call>, Target<'call>)> {
    let window = &win.find()?.window;
    if !window.is_open_and_mapped(rank as u32)
        || origin.2 != datatype
        || origin.1.wide() != count.wide()
    {
        return None;
    }
    let buffer = datatype.plainly_at(origin.0, count.wide() as usize)?;
    let target =
        Target { rank: rank as u32, displacement, count: buffer.count, layout: buffer.layout };
    Some((window, buffer, target))
}

macro_rules! transfers {
    ($($name:ident $method:ident $address:ty $(, $op:ident)?;)+) => {$(
        #[inline(always)]
        pub unsafe fn $name<N: Integer>(
            address: $address, count: N, datatype: Datatype,
            rank: c_int, displacement: Aint, target_count: N, target_type: Datatype,
            $($op: Op,)? win: Win,
        ) -> bool {
            $(let Some($op) = $op.predefined() else { return false };)?
            let target = (rank, displacement, target_count, target_type);
            let Some((window, origin, target)) = sides((address, count, datatype), target, win) else {
                return false;
            };
            // SAFETY: the caller's promise.
            unsafe { window.$method(origin, target $(, $op)?) }
        }
    )+};
}

transfers! {
    put try_put *const c_void;
    get try_get *mut c_void;
    accumulate try_accumulate *const c_void, op;
}

#[inline(always)]
pub fn flush(rank: c_int, win: Win) -> bool {
    win.find().is_some_and(|object| object.window.try_flush(rank as u32))
}
